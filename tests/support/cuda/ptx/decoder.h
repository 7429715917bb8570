// Turns statements of PTX into instructions. To add one, add a row to an `Opcodes` table.
#pragma once
#include <bit>
#include <initializer_list>
#include <unordered_map>
#include <utility>

#include "kernel.h"

Text trim(Text);
// Splits at each separator that is outside brackets.
std::vector<Text> split(Text, char separator);
// Parses a declaration such as `.shared .align 4 .b8 name[16]`.
Variable parse_variable(Text);
inline u32 round_up(u32 value, u32 step) { return (value + step - 1) / step * step; }

struct Type {
  // 'b', 'u', 's', 'f', 'p' for predicates, 'h' for f16, 'g' for bf16 and 't' for tf32.
  char kind = 0;
  u8 bits = 0;
  bool pair = false;
  bool integer() const { return kind == 'b' || kind == 'u' || kind == 's'; }
  bool operator==(const Type&) const = default;
};
Type type_named(Text);
constexpr Type B32{'b', 32}, B64{'b', 64}, F32{'f', 32}, F64{'f', 64}, PRED{'p', 32};

class Decoder {
 public:
  Decoder(const Module&, const Function&, Kernel&);

  // The statement's modifiers. One that no decoder takes makes the statement unknown.
  bool has(Text modifier) const {
    return std::count(modifiers_.begin(), modifiers_.end(), modifier);
  }
  bool take(Text modifier);
  int choose(std::initializer_list<Text> modifiers);  // its index, or -1
  Type type();
  void require(bool condition) const;

  // The statement's arguments. `{a, b}` and `a|b` have several parts.
  size_t arguments() const { return arguments_.size(); }
  std::vector<Text> parts(size_t argument) const;
  Text argument(size_t index) const;
  Operand value(Text, Type);
  Operand in(size_t index, Type type) { return value(argument(index), type); }
  Operand out(size_t index) { return value(argument(index), B32); }
  s64 number(Text) const;
  std::pair<Operand, s64> address(size_t index);
  // The offset of an address among the kernel's parameters, or -1 if it is not one of them.
  s64 kernel_parameter(size_t index);

  Operand constant(u64 bits, bool wide);
  Operand temporary(bool wide);
  Instruction& emit(Handler, const std::vector<Operand>& outputs,
                    const std::vector<Operand>& inputs);
  // Emits an instruction with one result and an input of each of these types.
  Instruction& simple(Handler, std::initializer_list<Type> inputs);

  Text opcode;

 private:
  struct Symbol {
    enum { single, range, address, parameter } kind;
    Operand operand;
    u64 value = 0;
  };
  using Scope = std::unordered_map<Text, Symbol>;
  struct Frame {
    bool entry;
    std::unordered_map<Text, u32> labels;
    std::vector<std::pair<u32, Text>> branches;
    std::unordered_map<Text, std::vector<Text>> tables;
  };

  void body(const Function&);
  void declare(Text);
  void statement(Text, Frame&);
  void jump_table(Frame&);
  void call();
  Symbol place(const Variable&);
  Symbol* find(Text name);

  const Module& module_;
  Kernel& kernel_;
  std::vector<Scope> scopes_;
  std::map<std::pair<u64, bool>, Operand> constants_;
  u32 registers_ = 0;
  Text text_;
  std::vector<Text> modifiers_, arguments_;
  Operand guard_;
  bool negated_ = false, first_ = false;
};

struct Opcodes {
  Opcodes(std::initializer_list<std::pair<Text, void (*)(Decoder&)>>);
};

// How a register holds a T.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
[[gnu::always_inline]] inline T from_bits(Stored<T> bits) {
  if constexpr (std::is_floating_point_v<T>) return __builtin_bit_cast(T, bits);
  else return T(bits);
}
template <class T>
[[gnu::always_inline]] inline Stored<T> to_bits(T value) {
  if constexpr (std::is_floating_point_v<T>) return __builtin_bit_cast(Stored<T>, value);
  else return Stored<T>(value);
}

template <class F, class Result, class... Inputs, size_t... I>
[[gnu::always_inline]] inline void each_lane(Warp& warp, const Instruction& instruction, Mask mask,
                                             Result (F::*)(Inputs...) const,
                                             std::index_sequence<I...>) {
  const void* inputs[] = {warp.at<u8>(instruction.operands[I + 1])...};
  Stored<Result> scratch[LANES];
  auto* results = mask == ALL ? warp.at<Stored<Result>>(instruction.operands[0]) : scratch;
  // A result may replace an input, but only lane for lane.
#pragma GCC ivdep
  EACH_LANE(lane)
    results[lane] =
        to_bits(F{}(from_bits<Inputs>(static_cast<const Stored<Inputs>*>(inputs[I])[lane])...));
  if (mask != ALL) warp.put(instruction.operands[0], scratch, mask);
}

template <class F, class Result, class... Inputs>
constexpr auto inputs_of(Result (F::*)(Inputs...) const) {
  return std::index_sequence_for<Inputs...>{};
}

// The handler that applies a function of one lane's values to every lane, active or not.
template <class F>
Handler lanewise(F) {
  return [](Warp& warp, const Instruction& instruction, Mask mask) {
    each_lane(warp, instruction, mask, &F::operator(), decltype(inputs_of(&F::operator())){});
  };
}

// Calls `pick` with a value of the C++ type in which a type of PTX is computed.
template <class Pick>
Handler by_width(Type type, Pick pick) {
  return type.bits == 64 ? pick(u64{}) : pick(u32{});
}
template <class Pick>
Handler by_integer(Type type, Pick pick) {
  if (type.kind == 's')
    return type.bits == 64 ? pick(s64{}) : type.bits == 32 ? pick(s32{}) : pick(s16{});
  return type.bits == 64 ? pick(u64{}) : type.bits == 32 ? pick(u32{}) : pick(u16{});
}
template <class Pick>
Handler by_float(Type type, Pick pick) {
  return type.bits == 64 ? pick(double{}) : pick(float{});
}
#define FOR_TYPE(dispatch, type, ...) \
  dispatch(type, []<class T>(T) { return lanewise(__VA_ARGS__); })

// Decoders of opcodes that serve both integers and floats pass the floats on to this.
void decode_float(Decoder&, Type);
// An input as f32 or f64, from any float type. `high` picks the upper one of a pair.
Operand widened(Decoder&, Operand, Type, bool flush, bool high = false);

// These have no branches that a loop over lanes could not turn into selections.
inline float from_f16(u32 bits) {
  u32 magnitude = bits & 0x7fff;
  u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  u32 denormal = to_bits(float(s32(magnitude)) * 0x1p-24f);
  return from_bits<float>((magnitude < 0x400 ? denormal : normal) | (bits & 0x8000) << 16);
}
inline float from_bf16(u32 bits) { return from_bits<float>(bits << 16); }
inline u32 to_f16(float value) {
  u32 bits = to_bits(value), magnitude = bits & 0x7fffffff;
  u32 normal = (magnitude - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats next to one half are as far apart as denormal f16s.
  u32 denormal = to_bits(from_bits<float>(magnitude) + 0.5f) - to_bits(0.5f);
  u32 result = magnitude < 113 << 23 ? denormal : normal < 0x7c00 ? normal : 0x7c00;
  return magnitude > 0x7f800000 ? 0x7fff : result | (bits >> 16 & 0x8000);
}
inline u32 to_bf16(float value) {
  u32 bits = to_bits(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

enum Rounding { NEAREST, TO_ZERO, DOWN, UP, AWAY };
// The bits of the float of this type that `value` rounds to.
u64 rounded(long double value, Type, Rounding);
