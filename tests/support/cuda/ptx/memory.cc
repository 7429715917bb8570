// Loads and stores, with the checks of bounds, alignment and races.
//
// Each word remembers its last write and its reads as stamps. An access races with a stamp unless
// a barrier, the order of launches, or being of the same thread puts the stamp first.
#include <sys/mman.h>

#include "kernel.h"

struct Cell {
  u64 write, read;
};

namespace {

// A stamp is a tick, these flags, and a thread's number.
constexpr int TICK = 16;
constexpr u64 THREAD = 0x3ff;
constexpr u64 MANY_LANES = 1 << 10, MANY_WARPS = 1 << 11;  // read it, or wrote the same value
constexpr u64 WAS_ATOMIC = 1 << 12, WAS_NONCOHERENT = 1 << 13;
// As a word's write, says that each of its bytes has a cell of its own.
constexpr u64 SPLIT = ~0ull;

u64 history_bytes(u64 size) { return (size + 3) / 4 * 5 * sizeof(Cell); }

// The race check of one instruction in one space.
struct Tracker {
  Tracker(Warp& warp, const Instruction& instruction, bool shared, u32 manner)
      : warp(warp), block(*warp.block), instruction(instruction), shared(shared),
        horizon((shared ? block.synchronized : block.horizon) << TICK),
        base(ticks << TICK | warp.index * LANES | (manner & ATOMIC ? WAS_ATOMIC : 0) |
             (manner & NONCOHERENT ? WAS_NONCOHERENT : 0)) {}

  [[gnu::always_inline]] bool ordered(u64 stamp, u32 lane) const {
    if (stamp < horizon) return true;
    u64 tick = stamp >> TICK;
    if (tick < block.started) return tick < block.launched && !concurrent(tick);
    if (tick < block.synchronized) return true;
    if (stamp & MANY_WARPS || (stamp & THREAD) / LANES != warp.index) return false;
    if (stamp & MANY_LANES) return tick < warp.synchronized[lane];
    return stamp % LANES == lane || tick < std::min(warp.synchronized[lane], warp.synchronized[stamp % LANES]);
  }

  bool concurrent(u64 tick) const {
    for (Interval other : block.watch.concurrent)
      if (tick >= other.begin && tick < other.end) return true;
    return false;
  }

  [[gnu::noinline]] void report(Text what, u64 stamp, u32 lane) {
    u64 tick = stamp >> TICK;
    warp.complain(what, instruction, lane,
                  tick < block.launched  ? " by a node that the graph does not order before it"
                  : tick < block.started ? " by another block"
                  : stamp & (MANY_LANES | MANY_WARPS) ? " by other threads"
                                         : format(" by thread %u", u32(stamp & THREAD)));
  }

  [[gnu::noinline]] void read_recent(u64 write, u32 lane) {
    // Lanes that all wrote one value may each read it back.
    bool own = write & MANY_LANES && write >> TICK >= block.started && (write & THREAD) / LANES == warp.index;
    if (!own && !ordered(write, lane) && !(write & base & WAS_ATOMIC))
      report(shared ? "a read of shared memory races with a write" : "a read of global memory races with a write",
             write, lane);
    else if (base & WAS_NONCOHERENT && write >> TICK >= block.launched)
      report("ld.global.nc reads what was written in this launch", write, lane);
  }

  [[gnu::always_inline]] void read(Cell& cell, u32 lane) {
    if (cell.write >= horizon) read_recent(cell.write, lane);
    u64 before = cell.read;
    if (ordered(before, lane)) cell.read = base | lane;
    // A read by an earlier block stays, since it races with every write that is still to come.
    else if (before >> TICK >= block.started)
      cell.read = (base & (before | ~WAS_ATOMIC)) | lane | MANY_LANES | (before & MANY_WARPS) |
                  ((before & THREAD) / LANES == warp.index ? 0 : MANY_WARPS);
  }

  // A write that changes nothing can do no harm.
  [[gnu::always_inline]] void write(Cell& cell, u32 lane, bool changes) {
    bool first = ordered(cell.write, lane);
    if (changes && !first && !(cell.write & base & WAS_ATOMIC))
      report(shared ? "a write to shared memory races with a write" : "a write to global memory races with a write",
             cell.write, lane);
    else if (changes && !ordered(cell.read, lane) && !(cell.read & base & WAS_ATOMIC))
      report(shared ? "a write to shared memory races with a read" : "a write to global memory races with a read",
             cell.read, lane);
    cell.write = base | lane | (first || base & WAS_ATOMIC ? 0 : MANY_LANES);
  }

  Warp& warp;
  const Block& block;
  const Instruction& instruction;
  const bool shared;
  const u64 horizon, base;
};

// The cells of bytes lie before those of the words, in the opposite order.
Cell* byte_cells(const Region& region, u64 word) {
  Cell& whole = region.history[word];
  Cell* bytes = region.history - 4 * (word + 1);
  if (whole.write != SPLIT) {
    std::fill_n(bytes, 4, whole);
    whole.write = SPLIT;
  }
  return bytes;
}

// Calls `visit(cell, offset, count)` for the cells that cover an aligned access.
template <u32 SIZE, class Visit>
[[gnu::always_inline]] inline void each_cell(const Region& region, u64 offset, Visit visit) {
  for (u32 done = 0; done < SIZE; done += 4) {
    u64 word = (offset + done) / 4;
    if (SIZE >= 4 && region.history[word].write != SPLIT) [[likely]] {
      visit(region.history[word], done, 4);
      continue;
    }
    Cell* bytes = byte_cells(region, word) + offset % 4;
    for (u32 i = 0; i < std::min(SIZE, 4u); i++) visit(bytes[i], done + i, 1);
  }
}

[[gnu::noinline]] Region* find_global(Warp& warp, const Instruction& instruction, u64 address, u32 size, int lane) {
  Region* region = region_at(address);
  if (!region || !region->holds(address, size))
    warp.crash(ILLEGAL_ADDRESS, format("%u bytes at %#lx are out of bounds of global memory", size, address),
               instruction, lane);
  if (region->device >= 0 && region->device != warp.block->launch.device)
    warp.crash(ILLEGAL_ADDRESS, "the address is of another device", instruction, lane);
  return warp.block->recent = region;
}

template <u32 SIZE, bool WRITES>
void access(Warp& warp, const Instruction& instruction, Space space, const u64* addresses, Mask mask,
            Packet* data, u32 manner) {
  Block& block = *warp.block;
  Tracker tracker(warp, instruction, space == Space::shared, manner);
  Region* region = space == Space::shared ? block.shared : block.recent;
  const bool races = block.watch.races;
  EACH_ACTIVE(lane, mask) {
    u64 address = space == Space::global ? addresses[lane] : u32(addresses[lane]);
    if (address % SIZE)
      warp.crash(MISALIGNED, format("%u bytes at %#lx are misaligned", SIZE, address), instruction, lane);
    u8* bytes;
    if (space == Space::local) {
      if (address + SIZE > block.kernel.local_bytes)
        warp.crash(ILLEGAL_ADDRESS, format("%#lx is out of bounds of local memory", address), instruction, lane);
      bytes = warp.local + lane * block.kernel.local_bytes + address;
    } else {
      if (!region || !region->holds(address, SIZE)) [[unlikely]] {
        if (space == Space::shared)
          warp.crash(ILLEGAL_ADDRESS, format("%lu is out of bounds of %lu bytes of shared memory", address, region->size),
                     instruction, lane);
        region = find_global(warp, instruction, address, SIZE, lane);
      }
      u64 offset = address - region->address;
      bytes = region->bytes + offset;
      if (races)
        each_cell<SIZE>(*region, offset, [&](Cell& cell, u32 at, u32 count) __attribute__((always_inline)) {
          if (WRITES) tracker.write(cell, lane, memcmp(bytes + at, data[lane].bytes + at, count));
          else tracker.read(cell, lane);
        });
    }
    if (WRITES) memcpy(bytes, data[lane].bytes, SIZE);
    else memcpy(data[lane].bytes, bytes, SIZE);
  }
}

Space space_of(u64 generic) {
  return generic >> 32 == SHARED_WINDOW >> 32 ? Space::shared
         : generic >> 32 == LOCAL_WINDOW >> 32 ? Space::local : Space::global;
}

template <bool WRITES>
void dispatch(Warp& warp, const Instruction& instruction, Space space, const u64* addresses, u32 size, Mask mask,
              Packet* data, u32 manner) {
  if (!mask) return;
  if (space == Space::generic) {
    for (Space part : {Space::global, Space::shared, Space::local}) {
      Mask lanes = 0;
      EACH_ACTIVE(lane, mask) lanes |= Mask(space_of(addresses[lane]) == part) << lane;
      dispatch<WRITES>(warp, instruction, part, addresses, size, lanes, data, manner);
    }
    return;
  }
  static constexpr decltype(&access<1, WRITES>) BY_SIZE[] = {
      access<1, WRITES>, access<2, WRITES>, access<4, WRITES>, access<8, WRITES>, access<16, WRITES>};
  BY_SIZE[__builtin_ctz(size)](warp, instruction, space, addresses, mask, data, manner);
  if (warp.block->watch.counts && !(manner & UNCOUNTED))
    count_access(warp.block->counts, space, addresses, size, mask, WRITES);
}

}  // namespace

Region::Region(u64 address, u8* bytes, u64 size, int device)
    : address(address), bytes(bytes), size(size), device(device) {
  void* cells = mmap(nullptr, history_bytes(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  history = static_cast<Cell*>(cells) + (size + 3) / 4 * 4;
}

Region::~Region() { munmap(history - (size + 3) / 4 * 4, history_bytes(size)); }

void load(Warp& warp, const Instruction& instruction, Space space, const u64* addresses, u32 size, Mask mask,
          Packet* data, u32 manner) {
  dispatch<false>(warp, instruction, space, addresses, size, mask, data, manner);
}

void store(Warp& warp, const Instruction& instruction, Space space, const u64* addresses, u32 size, Mask mask,
           const Packet* data, u32 manner) {
  dispatch<true>(warp, instruction, space, addresses, size, mask, const_cast<Packet*>(data), manner);
}

void addresses_of(const Warp& warp, Operand base, s64 offset, u64* __restrict addresses) {
  if (base.wide) EACH_LANE(lane) addresses[lane] = warp.at<u64>(base)[lane] + offset;
  else EACH_LANE(lane) addresses[lane] = u32(warp.at<u32>(base)[lane] + offset);
}

void note_transfer(Region& region, u64 address, u64 size, bool writes, const std::vector<Interval>& concurrent) {
  u64 stamp = ++ticks << TICK;
  bool races = false;
  auto visit = [&](Cell& cell, u32, u32) {
    for (Interval other : concurrent)
      for (u64 before : {cell.write, writes ? cell.read : 0})
        races |= before >> TICK >= other.begin && before >> TICK < other.end;
    (writes ? cell.write : cell.read) = stamp;
  };
  for (u64 at = address - region.address, end = at + size; at < end;) {
    bool whole = at % 4 == 0 && at + 4 <= end;
    if (whole) each_cell<4>(region, at, visit);
    else each_cell<1>(region, at, visit);
    at += whole ? 4 : 1;
  }
  if (races) fault("a copy or fill races with a node that the graph does not order before it");
}
