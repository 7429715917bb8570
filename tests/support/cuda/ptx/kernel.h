// A decoded kernel, and the state of a warp that runs it.
#pragma once
#include "machine.h"

constexpr int LANES = 32;
using Mask = u32;
constexpr Mask ALL = ~0u;

#define EACH_LANE(lane) for (int lane = 0; lane < LANES; lane++)
#define EACH_ACTIVE(lane, mask) \
  for (Mask left_ = (mask), lane; left_ && (lane = __builtin_ctz(left_), true); left_ &= left_ - 1)

// A register or a constant, with a value for each lane. All but 64-bit values take 32 bits.
struct Operand {
  u32 at : 29 = 0;  // a register's number while decoding, and then its offset
  u32 constant : 1 = 0, wide : 1 = 0, present : 1 = 0;
};

enum class Space : u8 { generic, global, shared, local };
// Where shared and local memory appear among generic addresses.
constexpr u64 SHARED_WINDOW = 1ull << 60, LOCAL_WINDOW = 1ull << 61;

enum class Flow : u8 {
  next,
  branch,
  exit,
  barrier,
  members,  // waits for the lanes that its last operand names
  aligned,  // waits for all 32 lanes
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask);

struct Instruction {
  Handler run = nullptr;
  Flow flow = Flow::next;
  bool negated = false;  // the guard
  bool leader = false;   // starts a basic block
  bool counted = true;   // false for the further steps into which one instruction was decoded
  u8 outputs = 0, count = 0;
  Space space = Space::generic;
  u8 size = 0;  // of an access, in bytes for each lane
  Operand guard;
  Operand operands[15];  // outputs, and then inputs
  u32 mode = 0;          // whatever else the handler needs
  u32 rank = 0;          // of diverged lanes, those at the lowest rank run first
  s64 offset = 0;        // of an address, or a branch's target
  Handler inner = nullptr;
  Text text;
};

// Special registers have the first places among a warp's registers, in this order.
constexpr Text SPECIALS[] = {"%tid.x",    "%tid.y",    "%tid.z",   "%ntid.x",  "%ntid.y",
                             "%ntid.z",   "%ctaid.x",  "%ctaid.y", "%ctaid.z", "%nctaid.x",
                             "%nctaid.y", "%nctaid.z", "%laneid",  "%warpid"};

struct alignas(64) Slot {
  u32 lanes[LANES];
};
constexpr auto LANE_BITS = [] {
  Slot bits{};
  EACH_LANE(lane) bits.lanes[lane] = 1u << lane;
  return bits;
}();

struct Kernel {
  std::vector<Instruction> code;
  std::vector<Slot> constants;
  u32 register_slots = 0, local_bytes = 0;
  u32 shared_bytes = 0;  // static, after which the dynamic part starts
};
// Marks basic blocks, ranks them, and gives registers their places.
void lay_out(Kernel&, u32 registers);

// What one lane loads or stores at once.
struct alignas(16) Packet {
  u8 bytes[16];
};

struct AsyncCopy {
  const Instruction* instruction;
  Mask lanes;
  u32 group[LANES];
  u64 to[LANES];
  Packet data[LANES];
};

// Lanes that are at the same instruction.
struct Path {
  u32 pc;
  Mask lanes;
  bool waiting;
};

struct Block {
  const Launch& launch;
  const Kernel& kernel;
  const Watch& watch;
  Counts counts;
  Dim index;
  Region* shared;
  Region* recent[4];  // the global memory that was last used
  u64 horizon;        // all that came before this tick is ordered before the launch
  u64 launched, started, synchronized;
  std::vector<Text> reported;
};

struct Warp {
  template <class T>
  T* at(Operand operand) const {
    return reinterpret_cast<T*>(files[operand.constant] + operand.at);
  }
  u64 get(Operand operand, int lane) const {
    return operand.wide ? at<u64>(operand)[lane] : at<u32>(operand)[lane];
  }
  void set(Operand operand, int lane, u64 value) {
    if (operand.wide) at<u64>(operand)[lane] = value;
    else at<u32>(operand)[lane] = value;
  }
  // Writes the active lanes of a register.
  void put(Operand, const u32* values, Mask);
  void put(Operand, const u64* values, Mask);
  Mask truth(Operand predicate) const;

  // Reports a fault, once for each kind in a launch.
  void complain(Text what, const Instruction&, int lane, const std::string& detail = "");
  [[noreturn]] void crash(int code, const std::string& what, const Instruction&, int lane);

  u8* files[2];  // registers and constants
  Block* block;
  u32 index;
  Mask alive;
  u8* local;
  std::vector<Path> paths;
  u64 synchronized[LANES];  // the tick of each lane's last warp barrier
  u32 committed[LANES];     // groups of asynchronous copies
  std::vector<AsyncCopy> copies;
};

enum Manner : u32 { PLAIN = 0, NONCOHERENT = 1, ATOMIC = 2, UNCOUNTED = 4 };
// Checked and counted accesses of `size` bytes in each active lane. A load only finds the places
// to read. If any lane is active, even the others' places can be read.
void load(Warp&, const Instruction&, Space, const u64* addresses, u32 size, Mask, u8** places,
          u32 manner);
void store(Warp&, const Instruction&, Space, const u64* addresses, u32 size, Mask, const Packet*,
           u32 manner);
void count_access(Counts&, Space, const u64* addresses, u32 size, Mask, bool writes);
void addresses_of(const Warp&, Operand base, s64 offset, u64* addresses);
