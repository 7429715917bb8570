// Runs a launch: one block at a time, and in a block each warp as far as its next barrier.
#include <cfenv>

#include "races.h"

u64 ticks = 1;

namespace {

template <class T>
void blend(T* __restrict to, const T* __restrict values, Mask mask) {
  EACH_LANE(lane) {
    T chosen = -T((mask & LANE_BITS.lanes[lane]) != 0);
    to[lane] = (values[lane] & chosen) | (to[lane] & ~chosen);
  }
}

std::string position(const Warp& warp, const Instruction& instruction, int lane) {
  const Block& block = *warp.block;
  return format(" in %s, block (%u, %u, %u), thread %u, at `%s`",
                std::string(block.launch.function->name).c_str(), block.index[0], block.index[1],
                block.index[2], warp.index * LANES + lane, std::string(instruction.text).c_str());
}

// Lanes that come to the same instruction go on together.
void park(Warp& warp, u32 pc, Mask lanes, bool waiting = false) {
  if (!lanes) return;
  for (Path& path : warp.paths)
    if (path.pc == pc) {
      path = {pc, path.lanes | lanes, false};
      return;
    }
  warp.paths.push_back({pc, lanes, waiting});
}

Mask awaited(Warp& warp, const Instruction& instruction, Mask active) {
  if (instruction.flow == Flow::aligned) return ALL;
  const u32* members = warp.at<u32>(instruction.operands[instruction.count - 1]);
  Mask named = 0;
  EACH_ACTIVE(lane, active) {
    if (!(members[lane] >> lane & 1))
      warp.crash(ILLEGAL_INSTRUCTION, "a lane is not in its own mask", instruction, lane);
    named |= members[lane];
  }
  return named & warp.alive;
}

// Runs these lanes until they exit, wait, diverge, or come to where other lanes may join them.
void follow(Warp& warp, u32 pc, Mask lanes) {
  const Instruction* code = warp.block->kernel.code.data();
  u64& executed = warp.block->counts.instructions;
  const bool alone = warp.paths.empty();
  do {
    const Instruction& instruction = code[pc];
    Mask active = lanes;
    if (instruction.guard.present)
      active &= warp.truth(instruction.guard) ^ -Mask(instruction.negated);
    pc++;
    if (!active) {
    } else if (instruction.flow == Flow::next) {
      instruction.run(warp, instruction, active);
    } else if (instruction.flow == Flow::branch) {
      if (active != lanes) {
        executed++;
        park(warp, instruction.offset, active);
        return park(warp, pc, lanes & ~active);
      }
      pc = instruction.offset;
    } else if (instruction.flow == Flow::exit) {
      executed++;
      warp.alive &= ~active;
      for (Path& path : warp.paths) path.waiting = false;
      return park(warp, pc, lanes & ~active);
    } else if (instruction.flow == Flow::barrier || awaited(warp, instruction, active) & ~active) {
      park(warp, pc - 1, active, true);
      return park(warp, pc, lanes & ~active);
    } else {
      instruction.run(warp, instruction, active);
    }
    executed += instruction.counted;
  } while (alone || !code[pc].leader);
  park(warp, pc, lanes);
}

// Runs a warp until every lane has exited or is at a barrier.
void advance(Warp& warp) {
  auto& code = warp.block->kernel.code;
  while (true) {
    Path* next = nullptr;
    for (Path& path : warp.paths)
      if (!path.waiting && (!next || code[path.pc].rank < code[next->pc].rank)) next = &path;
    if (!next) break;
    Path chosen = std::exchange(*next, warp.paths.back());
    warp.paths.pop_back();
    follow(warp, chosen.pc, chosen.lanes);
  }
  for (Path& path : warp.paths)
    if (code[path.pc].flow != Flow::barrier)
      warp.crash(ILLEGAL_INSTRUCTION,
                 format("only the lanes %08x arrive at a warp instruction", path.lanes),
                 code[path.pc], __builtin_ctz(path.lanes));
}

// Lets the threads past the barrier that they wait at. Returns false if all have exited.
bool release(Block& block, std::vector<Warp>& warps) {
  const Path* first = nullptr;
  for (Warp& warp : warps)
    for (Path& path : warp.paths) {
      if (!first) first = &path;
      if (path.pc != first->pc)
        warp.crash(ILLEGAL_INSTRUCTION, "threads wait at different barriers",
                   block.kernel.code[path.pc], __builtin_ctz(path.lanes));
    }
  if (!first) return false;
  for (Warp& warp : warps)
    for (Path& path : warp.paths) {
      path = {path.pc + 1, path.lanes, false};
      block.counts.instructions++;
    }
  block.counts.barriers++;
  block.synchronized = ++ticks;
  forget_shared_reads();
  return true;
}

Dim unravel(u64 index, Dim size) {
  return {u32(index % size[0]), u32(index / size[0] % size[1]), u32(index / size[0] / size[1])};
}

// Fills the special registers that are the same in every block, in the order of SPECIALS.
void number_threads(Warp& warp, const Launch& launch) {
  Slot* special = reinterpret_cast<Slot*>(warp.files[0]);
  Dim thread = unravel(warp.index * LANES, launch.block);
  EACH_LANE(lane) {
    for (int axis = 0; axis < 3; axis++) {
      special[axis].lanes[lane] = thread[axis];
      special[3 + axis].lanes[lane] = launch.block[axis];
      special[9 + axis].lanes[lane] = launch.grid[axis];
    }
    special[12].lanes[lane] = lane;
    special[13].lanes[lane] = warp.index;
    for (int axis = 0; axis < 3 && ++thread[axis] == launch.block[axis]; axis++) thread[axis] = 0;
  }
}

void run_block(Block& block, std::vector<Warp>& warps, u32 threads, bool backwards) {
  block.started = block.synchronized = ++ticks;
  forget_shared_reads();
  block.counts.blocks++;
  memset(block.shared->bytes, GARBAGE, block.shared->size);
  for (Warp& warp : warps) {
    u32 lanes = threads - warp.index * LANES;
    warp.alive = lanes >= LANES ? ALL : (1u << lanes) - 1;
    warp.paths = {{0, warp.alive, false}};
    warp.copies.clear();
    std::fill_n(warp.local, LANES * block.kernel.local_bytes, GARBAGE);
    for (int axis = 0; axis < 3; axis++)
      std::fill_n(reinterpret_cast<Slot*>(warp.files[0])[6 + axis].lanes, LANES, block.index[axis]);
  }
  // The order of warps alternates, so that no kernel can rely on it.
  do {
    for (size_t i = 0; i < warps.size(); i++) advance(warps[backwards ? warps.size() - 1 - i : i]);
    backwards = !backwards;
  } while (release(block, warps));
}

// The calling thread may flush denormals, and a GPU does not.
struct DefaultFloats {
  DefaultFloats() {
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { fesetenv(&saved); }
  fenv_t saved;
};

}  // namespace

void Warp::put(Operand to, const u32* values, Mask mask) { blend(at<u32>(to), values, mask); }
void Warp::put(Operand to, const u64* values, Mask mask) { blend(at<u64>(to), values, mask); }

Mask Warp::truth(Operand predicate) const {
  const u32* values = at<u32>(predicate);
  Mask mask = 0;
  EACH_LANE(lane) mask |= -(values[lane] & 1) & LANE_BITS.lanes[lane];
  return mask;
}

void Warp::complain(Text what, const Instruction& instruction, int lane,
                    const std::string& detail) {
  if (std::count(block->reported.begin(), block->reported.end(), what)) return;
  block->reported.push_back(what);
  fault(std::string(what) + detail + position(*this, instruction, lane));
}

void Warp::crash(int code, const std::string& what, const Instruction& instruction, int lane) {
  throw Crash{code, what + position(*this, instruction, lane)};
}

Counts execute(const Launch& launch, const Watch& watch) {
  static u8 shared_bytes[256 << 10];
  static Region* shared = new Region(0, shared_bytes, sizeof shared_bytes, -1);
  const Kernel& kernel = *launch.function->decoded;
  DefaultFloats floats;
  shared->size = kernel.shared_bytes + launch.dynamic_shared_bytes;
  Block block{launch, kernel, watch, {}, {}, shared};
  block.horizon = block.launched = ++ticks;
  for (Interval other : watch.concurrent) block.horizon = std::min(block.horizon, other.begin);
  begin_launch(block);

  u32 threads = launch.block[0] * launch.block[1] * launch.block[2];
  std::vector<Warp> warps((threads + LANES - 1) / LANES);
  static auto& registers = *new std::vector<Slot>;
  registers.resize(std::max(registers.size(), warps.size() * kernel.register_slots));
  memset(registers.data(), GARBAGE, warps.size() * kernel.register_slots * sizeof(Slot));
  std::vector<u8> local(warps.size() * LANES * kernel.local_bytes);
  for (u32 i = 0; i < warps.size(); i++) {
    Warp& warp = warps[i];
    warp.files[0] = reinterpret_cast<u8*>(&registers[i * kernel.register_slots]);
    warp.files[1] = reinterpret_cast<u8*>(const_cast<Slot*>(kernel.constants.data()));
    warp.block = &block;
    warp.index = i;
    warp.local = local.data() + size_t(i) * LANES * kernel.local_bytes;
    number_threads(warp, launch);
  }
  u64 blocks = std::min(u64(launch.grid[0]) * launch.grid[1] * launch.grid[2], watch.most_blocks);
  for (u64 i = blocks; i--;) {
    block.index = unravel(i, launch.grid);
    run_block(block, warps, threads, i & 1);
  }
  return block.counts;
}
