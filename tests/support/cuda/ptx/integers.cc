// Integer arithmetic, logic and bit fields.
#include "decoder.h"

namespace {

template <class T>
using Twice = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 8, __int128, std::conditional_t<sizeof(T) == 4, s64, s32>>,
    std::conditional_t<sizeof(T) == 8, unsigned __int128,
                       std::conditional_t<sizeof(T) == 4, u64, u32>>>;
template <class T>
constexpr u32 BITS = 8 * sizeof(T);

// The decoder of an opcode whose inputs all have its type.
#define UNIFORM(dispatch, inputs, ...)                        \
  [](Decoder& d) {                                            \
    Type t = d.type();                                        \
    if (!t.integer() && t != PRED) return decode_float(d, t); \
    Handler run = FOR_TYPE(dispatch, t, __VA_ARGS__);         \
    inputs == 1 ? d.simple(run, {t}) : d.simple(run, {t, t}); \
  }

// Adds or subtracts with the carry flag as an input (addc, subc, madc), an output (.cc), or both.
void with_carry(Decoder& d, Type t, Operand a, Operand b) {
  bool subtracts = d.opcode.starts_with("sub");
  Operand flag = d.value("%carry", PRED), in = d.opcode.size() == 4 ? flag : d.constant(0, false);
  Operand result = d.temporary(t.bits == 64);
  d.emit(subtracts ? FOR_TYPE(by_width, t, [](T a, T b, u32 c) { return T(a - b - c); })
                   : FOR_TYPE(by_width, t, [](T a, T b, u32 c) { return T(a + b + c); }),
         {result}, {a, b, in});
  if (d.take("cc"))
    d.emit(FOR_TYPE(by_width, t,
                    [](T low, T high, u32 c) { return u32(low < high || (c && low == high)); }),
           {flag}, {subtracts ? a : result, subtracts ? b : a, in});
  d.emit(FOR_TYPE(by_width, t, [](T a) { return a; }), {d.out(0)}, {result});
}

void add_or_subtract(Decoder& d) {
  Type t = d.type();
  if (!t.integer()) return decode_float(d, t);
  if (d.opcode.size() == 4 || d.has("cc")) return with_carry(d, t, d.in(1, t), d.in(2, t));
  d.simple(d.opcode == "add" ? FOR_TYPE(by_width, t, [](T a, T b) { return a + b; })
                             : FOR_TYPE(by_width, t, [](T a, T b) { return a - b; }),
           {t, t});
}

void multiply(Decoder& d) {
  Type t = d.type();
  if (!t.integer()) return decode_float(d, t);
  bool carries = d.opcode == "madc" || d.has("cc");
  enum { LOW, HIGH, WIDE };
  int part = d.choose({"lo", "hi", "wide"});
  d.require(part >= 0 && !(part == WIDE && t.bits == 64));
  if (d.opcode == "mad" && part == LOW && !carries) {
    d.simple(FOR_TYPE(by_width, t, [](T a, T b, T c) { return a * b + c; }), {t, t, t});
    return;
  }
  Handler run = part == LOW    ? FOR_TYPE(by_width, t, [](T a, T b) { return a * b; })
                : part == HIGH ? FOR_TYPE(by_integer, t,
                                          [](T a, T b) { return T(Twice<T>(a) * b >> BITS<T>); })
                : t.bits == 16 ? (t.kind == 's' ? lanewise([](s16 a, s16 b) { return s32(a) * b; })
                                                : lanewise([](u16 a, u16 b) { return u32(a) * b; }))
                : t.kind == 's' ? lanewise([](s32 a, s32 b) { return s64(a) * b; })
                                : lanewise([](u32 a, u32 b) { return u64(a) * b; });
  if (d.opcode == "mul") {
    d.simple(run, {t, t});
    return;
  }
  Type sum = d.out(0).wide ? B64 : B32;
  Operand product = d.temporary(sum == B64);
  d.emit(run, {product}, {d.in(1, t), d.in(2, t)});
  if (carries) return with_carry(d, sum, product, d.in(3, sum));
  d.emit(FOR_TYPE(by_width, sum, [](T a, T b) { return a + b; }), {d.out(0)},
         {product, d.in(3, sum)});
}

// A GPU does not trap on division by zero. Doubles divide 32-bit integers exactly, and in vectors.
template <class T>
T quotient(T a, T b) {
  if constexpr (sizeof(T) < 8) return b ? T(s64(double(a) / double(b))) : T(-1);
  else return !b ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-u64(a)) : a / b;
}

void shift(Decoder& d) {
  Type t = d.type();
  d.simple(d.opcode == "shl"
               ? FOR_TYPE(by_width, t, [](T a, u32 n) { return n < BITS<T> ? a << n : 0; })
               : FOR_TYPE(by_integer, t,
                          [](T a, u32 n) {
                            return T(n < BITS<T>           ? a >> n
                                     : std::is_signed_v<T> ? a >> (BITS<T> - 1)
                                                           : 0);
                          }),
           {t, B32});
}

// A count of bits, which is either clamped to 32 or taken modulo 32.
Operand bit_count(Decoder& d, size_t argument, int clamp) {
  d.require(clamp >= 0);
  Operand count = d.temporary(false);
  d.emit(clamp ? lanewise([](u32 n) { return n < 32 ? n : 32; })
               : lanewise([](u32 n) { return n & 31; }),
         {count}, {d.in(argument, B32)});
  return count;
}

void funnel_shift(Decoder& d) {
  int left = d.choose({"r", "l"});
  d.require(left >= 0 && d.type() == B32);
  Handler run =
      left ? lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) << (n & 63) >> 32); })
           : lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) >> (n & 63)); });
  d.emit(run, {d.out(0)},
         {d.in(1, B32), d.in(2, B32), bit_count(d, 3, d.choose({"wrap", "clamp"}))});
}

template <class T>
T extract_field(T a, u32 start, u32 length) {
  start &= 255, length &= 255;
  if (!length) return 0;
  u32 end = std::min(start + length, BITS<T>);
  if (start >= end) return std::is_signed_v<T> ? a >> (BITS<T> - 1) : 0;
  return T(a << (BITS<T> - end)) >> (BITS<T> - end + start);
}

template <class T>
T insert_field(T field, T base, u32 start, u32 length) {
  start &= 255, length &= 255;
  if (start >= BITS<T>) return base;
  T mask = (length >= BITS<T> ? ~T(0) : (T(1) << length) - 1) << start;
  return (base & ~mask) | (field << start & mask);
}

u32 permute_bytes(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
    u32 selector = selectors >> 4 * i;
    u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; row++)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

template <class A, class B>
Handler dot_bytes() {
  return lanewise([](u32 a, u32 b, u32 sum) {
    return sum + A(a) * B(b) + A(a >> 8) * B(b >> 8) + A(a >> 16) * B(b >> 16) +
           A(a >> 24) * B(b >> 24);
  });
}

template <class T>
T reversed(T a) {
  T result = 0;
  for (u32 i = 0; i < BITS<T>; i++) result = result << 1 | (a >> i & 1);
  return result;
}

const Opcodes INTEGERS{
    {"add", add_or_subtract},
    {"addc", add_or_subtract},
    {"sub", add_or_subtract},
    {"subc", add_or_subtract},
    {"neg", UNIFORM(by_width, 1, [](T a) { return -a; })},
    {"abs", UNIFORM(by_integer, 1, [](T a) { return T(a < 0 ? -a : a); })},
    {"min", UNIFORM(by_integer, 2, [](T a, T b) { return a < b ? a : b; })},
    {"max", UNIFORM(by_integer, 2, [](T a, T b) { return a > b ? a : b; })},
    {"div", UNIFORM(by_integer, 2, [](T a, T b) { return quotient(a, b); })},
    {"rem", UNIFORM(by_integer, 2, [](T a, T b) { return T(a - u64(quotient(a, b)) * b); })},
    {"and", UNIFORM(by_width, 2, [](T a, T b) { return a & b; })},
    {"or", UNIFORM(by_width, 2, [](T a, T b) { return a | b; })},
    {"xor", UNIFORM(by_width, 2, [](T a, T b) { return a ^ b; })},
    // Only a predicate's lowest bit counts.
    {"not", UNIFORM(by_width, 1, [](T a) { return ~a; })},
    {"popc", UNIFORM(by_width, 1, [](T a) { return u32(std::popcount(a)); })},
    {"clz", UNIFORM(by_width, 1, [](T a) { return u32(std::countl_zero(a)); })},
    {"brev", UNIFORM(by_width, 1, [](T a) { return reversed(a); })},
    {"mul", multiply},
    {"mad", multiply},
    {"madc", multiply},
    {"shl", shift},
    {"shr", shift},
    {"shf", funnel_shift},
    {"bfe",
     [](Decoder& d) {
       Type t = d.type();
       d.simple(
           FOR_TYPE(by_integer, t,
                    [](T a, u32 start, u32 length) { return extract_field(a, start, length); }),
           {t, B32, B32});
     }},
    {"bfi",
     [](Decoder& d) {
       Type t = d.type();
       d.simple(FOR_TYPE(by_width, t,
                         [](T a, T b, u32 start, u32 length) {
                           return insert_field(a, b, start, length);
                         }),
                {t, t, B32, B32});
     }},
    {"bmsk",
     [](Decoder& d) {
       d.require(d.type() == B32);
       int clamp = d.choose({"wrap", "clamp"});
       d.emit(lanewise([](u32 start, u32 length) { return insert_field(~0u, 0u, start, length); }),
              {d.out(0)}, {bit_count(d, 1, clamp), bit_count(d, 2, clamp)});
     }},
    {"szext",
     [](Decoder& d) {
       d.emit(d.type().kind == 's'
                  ? lanewise([](s32 a, u32 length) { return extract_field(a, 0, length); })
                  : lanewise([](u32 a, u32 length) { return extract_field(a, 0, length); }),
              {d.out(0)}, {d.in(1, B32), bit_count(d, 2, d.choose({"wrap", "clamp"}))});
     }},
    {"bfind",
     [](Decoder& d) {
       Type t = d.type();
       d.require(t.kind == 'u');
       d.simple(d.take("shiftamt")
                    ? FOR_TYPE(by_width, t, [](T a) { return a ? u32(std::countl_zero(a)) : ~0u; })
                    : FOR_TYPE(by_width, t, [](T a) { return u32(std::bit_width(a) - 1); }),
                {t});
     }},
    {"prmt",
     [](Decoder& d) {
       d.simple(lanewise([](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); }),
                {d.type(), B32, B32});
     }},
    {"lop3",
     [](Decoder& d) {
       d.simple(lanewise([](u32 a, u32 b, u32 c, u32 table) { return look_up(a, b, c, table); }),
                {d.type(), B32, B32, B32});
     }},
    {"sad",
     [](Decoder& d) {
       Type t = d.type();
       d.simple(
           FOR_TYPE(by_integer, t,
                    [](T a, T b, T c) { return T(u64(c) + (a < b ? u64(b) - a : u64(a) - b)); }),
           {t, t, t});
     }},
    {"dp4a",
     [](Decoder& d) {
       bool a = d.type().kind == 's', b = d.type().kind == 's';
       d.simple(a ? (b ? dot_bytes<s8, s8>() : dot_bytes<s8, u8>())
                  : (b ? dot_bytes<u8, s8>() : dot_bytes<u8, u8>()),
                {B32, B32, B32});
     }},
};

}  // namespace
