// What the driver needs of the PTX interpreter: modules, global memory and launches.
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using Text = std::string_view;
using Dim = std::array<u32, 3>;

// Fresh memory holds this byte, which makes a NaN of every type of float.
constexpr u8 GARBAGE = 0xff;

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
// Reports what a correct program never does. The test that is running then fails.
void fault(const std::string& what);

// Thrown for PTX that is wrong, or that the interpreter does not know.
struct BadPtx {
  std::string why;
};
// Thrown when a kernel dies as it would on a GPU. The code is a CUresult.
struct Crash {
  int code;
  std::string why;
};
constexpr int ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED = 716, TRAPPED = 719;

// Memory that a kernel can address. For device memory `address` is not readable by the host.
struct Region {
  Region(u64 address, u8* bytes, u64 size, int device);
  Region(const Region&) = delete;
  ~Region();
  bool holds(u64 at, u64 count) const {
    return at - address < size && count <= address + size - at;
  }

  u64 address;
  u8* bytes;
  u64 size;
  int device;  // or -1 for the host's memory, which every device can reach
  // What the race check knows of it.
  struct Cell *words, *single_bytes;
  struct Line* lines;
};
Region* region_at(u64 address);

struct Parameter {
  Text name;
  u32 offset, size;
  u32 pointee_alignment;  // which a pointer promises, or 0
};
struct Variable {
  Text name, space;
  u32 size, alignment, pointee_alignment;
  bool external;
  std::vector<u8> initial;
  u64 address = 0;  // of one in global or constant memory, which the driver gives
};
// An `.entry` or a `.func`.
struct Function {
  Text name, body;
  bool entry = false;
  std::vector<Parameter> parameters, results;
  u32 parameter_bytes = 0;
  Dim most_threads{}, required_threads{};  // zeros if not stated
  std::shared_ptr<struct Kernel> decoded;
};
struct Module {
  explicit Module(Text source);

  std::string text;
  int version = 0, target = 0;  // 78 for PTX 7.8, and 80 for sm_80
  std::map<Text, Function> functions;
  std::map<Text, Variable> variables;
};

struct Resources {
  u32 shared_bytes, local_bytes;
};
// Decodes the function if this is its first use.
Resources resources(const Module&, Function&);

#define EACH_COUNT(X)                                                                    \
  X(blocks)                                                                              \
  X(instructions)                                                                        \
  X(mma)                                                                                 \
  X(shfl)                                                                                \
  X(barriers)                                                                            \
  X(load_requests) X(load_sectors) X(least_load_sectors) X(load_bytes) X(store_requests) \
      X(store_sectors) X(least_store_sectors) X(store_bytes) X(shared_requests)          \
          X(shared_wavefronts) X(bank_conflicts) X(local_requests) X(local_bytes)
struct Counts {
#define X(name) u64 name = 0;
  EACH_COUNT(X)
#undef X
};

// A clock that ticks at each launch, block and barrier, and a stretch of it.
extern u64 ticks;
struct Interval {
  u64 begin, end;
};

struct Launch {
  Function* function;
  Dim grid, block;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;
  int device;
};
struct Watch {
  bool races, counts;
  u64 most_blocks;
  std::vector<Interval> concurrent;  // work that has run, but that nothing orders before this
};
Counts execute(const Launch&, const Watch&);
// Tells the race check that all work so far is ordered before all that is to come.
void forget_global_reads();
// Checks a copy or a fill in a graph for races.
void check_transfer(Region&, u64 address, u64 size, bool writes,
                    const std::vector<Interval>& concurrent);
