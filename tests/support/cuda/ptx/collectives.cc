// Barriers, and the instructions by which the lanes of a warp exchange values.
#include "decoder.h"

namespace {

// Emits an instruction that waits for the lanes which its last argument names.
void among_members(Decoder& d, Handler run, std::vector<Operand> outputs,
                   std::vector<Operand> inputs, u32 mode = 0) {
  inputs.push_back(d.in(d.arguments() - 1, B32));
  Instruction& instruction = d.emit(run, outputs, inputs);
  instruction.flow = Flow::members;
  instruction.mode = mode;
}

Mask members(const Warp& warp, const Instruction& instruction, int lane) {
  return warp.at<u32>(instruction.operands[instruction.count - 1])[lane] & warp.alive;
}

// Of the warp instructions, only this one orders accesses to memory.
void synchronize_warp(Warp& warp, const Instruction&, Mask mask) {
  ticks++;
  EACH_ACTIVE(lane, mask) warp.synchronized[lane] = ticks;
}

void barrier(Decoder& d) {
  d.take("cta");
  d.require(d.take("sync") && d.arguments() == 1);
  if (d.take("warp")) return among_members(d, synchronize_warp, {}, {});
  d.take("aligned");
  d.emit(nullptr, {}, {}).flow = Flow::barrier;
}

enum Shuffle { SHUFFLE_UP, SHUFFLE_DOWN, BUTTERFLY, INDEXED };

void shuffle_lanes(Warp& warp, const Instruction& instruction, Mask mask) {
  auto& operands = instruction.operands;
  const u32 *a = warp.at<u32>(operands[2]), *b = warp.at<u32>(operands[3]),
            *c = warp.at<u32>(operands[4]);
  const u32* named = warp.at<u32>(operands[5]);
  u32 values[LANES], valid[LANES];
  EACH_LANE(lane) {
    int step = b[lane] & 31, segment = c[lane] >> 8 & 31;
    int first = lane & segment, bound = first | (c[lane] & 31 & ~segment);
    int source = instruction.mode == SHUFFLE_UP     ? lane - step
                 : instruction.mode == SHUFFLE_DOWN ? lane + step
                 : instruction.mode == BUTTERFLY    ? lane ^ step
                                                    : first | (step & ~segment);
    valid[lane] = instruction.mode == SHUFFLE_UP ? source >= bound : source <= bound;
    if (!valid[lane]) source = lane;
    // What a lane that takes no part gives is undefined.
    values[lane] = (mask & named[lane]) >> source & 1 ? a[source] : ~0u;
  }
  warp.put(operands[0], values, mask);
  warp.put(operands[1], valid, mask);
  warp.block->counts.shfl++;
}

void shuffle(Decoder& d) {
  int mode = d.choose({"up", "down", "bfly", "idx"});
  d.require(d.take("sync") && mode >= 0 && d.type() == B32 && d.arguments() == 5);
  auto results = d.parts(0);
  among_members(d, shuffle_lanes,
                {d.value(results[0], B32), d.value(results.size() > 1 ? results[1] : "_", PRED)},
                {d.in(1, B32), d.in(2, B32), d.in(3, B32)}, mode);
}

void count_votes(Warp& warp, const Instruction& instruction, Mask mask) {
  Mask ayes = warp.truth(instruction.operands[1]);
  EACH_ACTIVE(lane, mask) {
    Mask voters = members(warp, instruction, lane), ballot = ayes & voters;
    u32 answers[] = {ballot == voters, ballot != 0, ballot == voters || !ballot, ballot};
    warp.set(instruction.operands[0], lane, answers[instruction.mode]);
  }
}

void vote(Decoder& d) {
  int mode = d.choose({"all", "any", "uni", "ballot"});
  d.require(d.take("sync") && mode >= 0 && d.type().bits == 32);
  among_members(d, count_votes, {d.out(0)}, {d.in(1, PRED)}, mode);
}

void match_lanes(Warp& warp, const Instruction& instruction, Mask mask) {
  u32 matches[LANES] = {}, unanimous[LANES] = {};
  Operand value = instruction.operands[2];
  EACH_ACTIVE(lane, mask) {
    Mask named = members(warp, instruction, lane);
    for (int other = 0; other < LANES; other++)
      matches[lane] |= Mask(warp.get(value, other) == warp.get(value, lane)) << other & named;
    unanimous[lane] = matches[lane] == named;
    if (instruction.mode && !unanimous[lane]) matches[lane] = 0;
  }
  warp.put(instruction.operands[0], matches, mask);
  warp.put(instruction.operands[1], unanimous, mask);
}

void match(Decoder& d) {
  int all = d.choose({"any", "all"});
  d.require(d.take("sync") && all >= 0);
  auto results = d.parts(0);
  among_members(d, match_lanes,
                {d.value(results[0], B32), d.value(results.size() > 1 ? results[1] : "_", PRED)},
                {d.in(1, d.type())}, all);
}

template <class T>
void reduce_lanes(Warp& warp, const Instruction& instruction, Mask mask) {
  const T* values = warp.at<T>(instruction.operands[1]);
  u32 results[LANES] = {};
  EACH_ACTIVE(lane, mask) {
    T a = values[lane];
    for (u32 other = 0; other < LANES; other++) {
      if (other == lane || !(members(warp, instruction, lane) >> other & 1)) continue;
      T b = values[other];
      T combined[] = {a + b, std::min(a, b), std::max(a, b), a & b, a | b, a ^ b};
      a = combined[instruction.mode];
    }
    results[lane] = a;
  }
  warp.put(instruction.operands[0], results, mask);
}

void reduce(Decoder& d) {
  int operation = d.choose({"add", "min", "max", "and", "or", "xor"});
  Type t = d.type();
  d.require(d.take("sync") && operation >= 0 && t.integer() && t.bits == 32);
  among_members(d, t.kind == 's' ? reduce_lanes<s32> : reduce_lanes<u32>, {d.out(0)}, {d.in(1, t)},
                operation);
}

const Opcodes COLLECTIVES{
    {"bar", barrier},
    {"barrier", barrier},
    {"shfl", shuffle},
    {"vote", vote},
    {"match", match},
    {"redux", reduce},
    {"activemask",
     [](Decoder& d) {
       d.type();
       d.emit(
           [](Warp& warp, const Instruction& instruction, Mask mask) {
             EACH_ACTIVE(lane, mask) warp.set(instruction.operands[0], lane, mask);
           },
           {d.out(0)}, {});
     }},
    {"trap",
     [](Decoder& d) {
       d.emit([](Warp& warp, const Instruction& instruction,
                 Mask mask) { warp.crash(TRAPPED, "a trap", instruction, __builtin_ctz(mask)); },
              {}, {});
     }},
};

}  // namespace
