// Each word of memory has a stamp for its last write, and one for its reads. An access races with
// a stamp unless a barrier, the order of launches, or being of the same thread puts that first.
//
// Most of what is read is not written before the next barrier or launch. So reads are only
// logged, and their stamps are made when a write comes to a line that a logged read touched.
#include "races.h"

#include <sys/mman.h>

#include <deque>

struct Cell {
  u64 write, read;
};

struct Line {
  u64 written;     // the tick of its last write
  u64 generation;  // of the log, when a read of it was last logged
};

namespace {

constexpr u64 LINE = 64;

// A stamp is a tick, these flags, and a thread's number.
constexpr int TICK = 16;
constexpr u64 THREAD = 0x3ff;
constexpr u64 MANY_LANES = 1 << 10, MANY_WARPS = 1 << 11;  // read it, or wrote the same value
constexpr u64 WAS_ATOMIC = 1 << 12;
// As a word's write, says that each of its bytes has a cell of its own.
constexpr u64 SPLIT = ~0ull;

u64 tick_of(u64 stamp) { return stamp >> TICK; }
u32 warp_of(u64 stamp) { return (stamp & THREAD) / LANES; }

bool during(const std::vector<Interval>& intervals, u64 tick) {
  for (Interval interval : intervals)
    if (tick >= interval.begin && tick < interval.end) return true;
  return false;
}

// Calls `visit(cell, offset, count)` for the cells that cover an aligned access.
template <class Visit>
[[gnu::always_inline]] inline void each_cell(const Region& region, u64 offset, u32 size,
                                             Visit visit) {
  for (u32 done = 0; done < size; done += 4) {
    u64 word = (offset + done) / 4;
    Cell& whole = region.words[word];
    if (size >= 4 && whole.write != SPLIT) {
      visit(whole, done, 4);
      continue;
    }
    Cell* bytes = region.single_bytes + 4 * word;
    if (whole.write != SPLIT) std::fill_n(bytes, 4, whole);
    whole.write = SPLIT;
    for (u32 i = 0; i < std::min(size, 4u); i++) visit(bytes[offset % 4 + i], done + i, 1);
  }
}

// Calls `visit` for each line of an access, and perhaps for some that lie between them.
template <class Visit>
[[gnu::always_inline]] inline void each_line(const Access& access, Visit visit) {
  Line* lines = access.region->lines + access.start / LINE;
  u32 first = access.low / LINE, last = access.high / LINE;
  if (last - first < LANES / 2)
    for (u32 line = first; line <= last; line++) visit(lines[line]);
  else
    EACH_LANE(lane) visit(lines[access.offsets[lane] / LINE]);
}

struct LaunchOrder {
  u64 launched;
  std::vector<Interval> concurrent;
};
// This launch, and the earlier ones whose reads may be in the log.
auto& launches = *new std::deque<LaunchOrder>;

// The place of a warp's instruction in the order of all accesses.
struct Moment {
  explicit Moment(const Access& access)
      : launch(&launches.back()),
        horizon(access.space == Space::shared ? access.warp.block->synchronized
                                              : access.warp.block->horizon),
        started(access.warp.block->started),
        synchronized(access.warp.block->synchronized),
        warp_synchronized(access.warp.synchronized[__builtin_ctz(access.lanes)]),
        stamp(ticks << TICK | access.warp.index * LANES |
              (access.manner & ATOMIC ? WAS_ATOMIC : 0)) {}

  // Whether what has this stamp is ordered before this lane's access.
  bool follows(u64 other, u32 lane) const {
    u64 tick = tick_of(other);
    if (tick < horizon) return true;
    if (tick < started) return tick < launch->launched && !during(launch->concurrent, tick);
    if (tick < synchronized) return true;
    if (other & MANY_WARPS || warp_of(other) != warp_of(stamp)) return false;
    return tick < warp_synchronized || (other % LANES == lane && !(other & MANY_LANES));
  }
  bool races(u64 other, u32 lane) const {
    return !follows(other, lane) && !(other & stamp & WAS_ATOMIC);
  }

  const LaunchOrder* launch;
  u64 horizon;  // all that came before this tick is ordered before
  u64 started, synchronized, warp_synchronized, stamp;
};

class ReadLog {
 public:
  void add(const Access& access) {
    if (reads_.size() == LONGEST) stamp_all();
    reads_.emplace_back(access);
  }
  void forget() {
    reads_.clear();
    generation++;
  }
  void stamp_all() {
    for (const Read& read : reads_)
      EACH_ACTIVE(lane, read.lanes)
        each_cell(*read.region, read.start + read.offsets[lane], read.size,
                  [&](Cell& cell, u32, u32) { cell.read = merged(cell.read, read.moment, lane); });
    forget();
  }

  u64 generation = 1;

 private:
  static constexpr size_t LONGEST = 1 << 18;
  struct Read {
    explicit Read(const Access& access)
        : moment(access),
          region(access.region),
          start(access.start),
          size(access.size),
          lanes(access.lanes) {
      memcpy(offsets, access.offsets, sizeof offsets);
    }
    Moment moment;
    Region* region;
    u64 start;
    u32 size;
    Mask lanes;
    u32 offsets[LANES];
  };

  static u64 merged(u64 before, const Moment& now, u32 lane) {
    if (now.follows(before, lane)) return now.stamp | lane;
    // A read by an earlier block stays, since it races with every write that is still to come.
    if (tick_of(before) < now.started) return before;
    u64 warps = warp_of(before) == warp_of(now.stamp) ? before & MANY_WARPS : MANY_WARPS;
    return (now.stamp & (before | ~WAS_ATOMIC)) | lane | MANY_LANES | warps;
  }

  std::vector<Read> reads_;
};
ReadLog &shared_reads = *new ReadLog, &global_reads = *new ReadLog;

ReadLog& log_of(const Access& access) {
  return access.space == Space::shared ? shared_reads : global_reads;
}

[[gnu::cold]] void report(const Access& access, Text what, u64 other, u32 lane) {
  const Block& block = *access.warp.block;
  access.warp.complain(
      what, access.instruction, lane,
      (tick_of(other) < block.launched     ? " by a node that the graph does not order before it"
       : tick_of(other) < block.started    ? " by another block"
       : other & (MANY_LANES | MANY_WARPS) ? " by other threads"
                                           : format(" by thread %u", u32(other & THREAD))) +
          (access.space == Space::shared ? ", on shared memory" : ", on global memory"));
}

void check_recent_write(const Access& access, const Moment& now, u64 write, u32 lane) {
  // Lanes that all wrote one value may each read it back.
  bool own =
      write & MANY_LANES && tick_of(write) >= now.started && warp_of(write) == warp_of(now.stamp);
  if (!own && now.races(write, lane)) report(access, "a read races with a write", write, lane);
  else if (access.manner & NONCOHERENT && tick_of(write) >= now.launch->launched)
    report(access, "ld.global.nc reads what was written in its launch", write, lane);
}

// Returns the write's stamp. A write that changes nothing can do no harm.
u64 check_recent_use(const Access& access, const Moment& now, Cell cell, u32 lane, bool changes) {
  bool after_write = now.races(cell.write, lane), after_read = now.races(cell.read, lane);
  if ((after_write || after_read) && changes)
    report(access, after_write ? "a write races with a write" : "a write races with a read",
           after_write ? cell.write : cell.read, lane);
  return now.stamp | lane | (after_write ? MANY_LANES : 0);
}

u64 words_in(u64 size) { return (size + 3) / 4; }
u64 history_bytes(u64 size) {
  return 5 * words_in(size) * sizeof(Cell) + (size / LINE + 1) * sizeof(Line);
}

}  // namespace

void check_read(const Access& access) {
  ReadLog& log = log_of(access);
  log.add(access);
  const Moment now(access);
  const u64 generation = log.generation;
  u64 written = 0;
  each_line(access, [&](Line& line) {
    line.generation = generation;
    written = std::max(written, line.written);
  });
  if (written < now.horizon) return;
  EACH_ACTIVE(lane, access.lanes)
    each_cell(*access.region, access.start + access.offsets[lane], access.size,
              [&](Cell& cell, u32, u32) {
                if (tick_of(cell.write) >= now.horizon)
                  check_recent_write(access, now, cell.write, lane);
              });
}

void check_and_write(const Access& access, const Packet* data) {
  ReadLog& log = log_of(access);
  const Moment now(access);
  const Region& region = *access.region;
  u8* const bytes = region.bytes;
  bool was_read = false;
  each_line(access, [&, generation = log.generation, tick = ticks](Line& line) {
    was_read |= line.generation == generation;
    line.written = tick;
  });
  if (was_read) log.stamp_all();
  const u64 horizon = now.horizon << TICK, stamp = now.stamp;
  EACH_ACTIVE(lane, access.lanes) {
    u64 offset = access.start + access.offsets[lane], own = stamp | lane;
    each_cell(region, offset, access.size, [&](Cell& cell, u32 at, u32 count) {
      u8* to = bytes + offset + at;
      const u8* from = data[lane].bytes + at;
      bool plain =
          (cell.write < horizon || cell.write == own) && (cell.read < horizon || cell.read == own);
      cell.write = plain ? own : check_recent_use(access, now, cell, lane, memcmp(to, from, count));
      memcpy(to, from, count);
    });
  }
}

void begin_launch(const Block& block) {
  launches.push_back({block.launched, block.watch.concurrent});
}

void forget_global_reads() {
  global_reads.forget();
  launches.clear();
}

void forget_shared_reads() { shared_reads.forget(); }

void check_transfer(Region& region, u64 address, u64 size, bool writes,
                    const std::vector<Interval>& concurrent) {
  global_reads.stamp_all();
  u64 stamp = ++ticks << TICK;
  bool races = false;
  for (u64 at = address - region.address, end = at + size, step; at < end; at += step) {
    step = at % 4 == 0 && at + 4 <= end ? 4 : 1;
    if (writes) region.lines[at / LINE].written = ticks;
    each_cell(region, at, step, [&](Cell& cell, u32, u32) {
      races |= during(concurrent, tick_of(cell.write)) ||
               (writes && during(concurrent, tick_of(cell.read)));
      (writes ? cell.write : cell.read) = stamp;
    });
  }
  if (races) fault("a copy or fill races with a node that the graph does not order before it");
}

// The history takes memory only where it is used.
Region::Region(u64 address, u8* bytes, u64 size, int device)
    : address(address), bytes(bytes), size(size), device(device) {
  words = static_cast<Cell*>(mmap(nullptr, history_bytes(size), PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  single_bytes = words + words_in(size);
  lines = reinterpret_cast<Line*>(words + 5 * words_in(size));
}

Region::~Region() {
  global_reads.forget();
  munmap(words, history_bytes(size));
}
