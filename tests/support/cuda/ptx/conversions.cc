// mov, cvt and cvta.
#include <cmath>

#include "decoder.h"

namespace {

Handler copy(Type t) {
  return FOR_TYPE(by_width, t, [](T a) { return a; });
}

void pack(Warp& warp, const Instruction& instruction, Mask mask) {
  u32 bits = instruction.mode;
  EACH_ACTIVE(lane, mask) {
    u64 whole = 0;
    for (int i = instruction.count; --i;)
      whole = whole << bits | (warp.get(instruction.operands[i], lane) & ((1ull << bits) - 1));
    warp.set(instruction.operands[0], lane, whole);
  }
}

void move(Decoder& d) {
  Type t = d.type();
  auto to = d.parts(0), from = d.parts(1);
  if (from.size() > 1) {
    std::vector<Operand> pieces;
    for (Text piece : from) pieces.push_back(d.value(piece, B32));
    Handler run = from.size() > 2 || t.bits == 16 ? pack
                  : t.bits == 64
                      ? lanewise([](u32 low, u32 high) { return u64(high) << 32 | low; })
                      : lanewise([](u16 low, u16 high) { return u32(high) << 16 | low; });
    d.emit(run, {d.out(0)}, pieces).mode = t.bits / from.size();
  } else if (to.size() > 1) {
    for (size_t i = 0; i < to.size(); i++)
      d.emit(FOR_TYPE(by_width, t, [](T whole, u32 shift) { return u32(whole >> shift); }),
             {d.value(to[i], B32)}, {d.in(1, t), d.constant(i * t.bits / to.size(), false)});
  } else {
    d.simple(copy(t), {t});
  }
}

void convert_address(Decoder& d) {
  bool to = d.take("to");
  int space = d.choose({"shared", "local", "global", "const"});
  d.require(space >= 0 && d.type().bits == 64);
  u64 window = space == 0 ? SHARED_WINDOW : space == 1 ? LOCAL_WINDOW : 0;
  d.emit(lanewise([](u64 a, u64 b) { return a + b; }), {d.out(0)},
         {d.in(1, B64), d.constant(to ? -window : window, true)});
}

// An integer in all 64 bits, from a register that may be wider than its type.
Operand extended(Decoder& d, Operand value, Type t, Operand result) {
  Handler run = value.wide
                    ? (t.kind == 's' ? lanewise([](u64 a, u64 n) { return s64(a << n) >> n; })
                                     : lanewise([](u64 a, u64 n) { return a << n >> n; }))
                : t.kind == 's' ? lanewise([](u32 a, u32 n) { return s64(s32(a << n) >> n); })
                                : lanewise([](u32 a, u32 n) { return u64(a << n >> n); });
  d.emit(run, {result}, {value, d.constant((value.wide ? 64 : 32) - t.bits, value.wide)});
  return result;
}

void between_integers(Decoder& d, Type to, Type from) {
  Operand value = d.in(1, from), result = d.out(0);
  Type kept = to.bits <= from.bits ? to : from;
  if (result.wide) {
    extended(d, value, kept, result);
    return;
  }
  Operand shift = d.constant(32 - kept.bits, false);
  d.emit(kept.kind == 's' ? FOR_TYPE(by_width, value.wide ? B64 : B32,
                                     [](T a, u32 n) { return s32(u32(a) << n) >> n; })
                          : FOR_TYPE(by_width, value.wide ? B64 : B32,
                                     [](T a, u32 n) { return u32(a) << n >> n; }),
         {result}, {value, shift});
}

long double to_integer(long double value, Rounding rounding) {
  switch (rounding) {
    case NEAREST: return std::nearbyint(value);
    case TO_ZERO: return std::trunc(value);
    case DOWN: return std::floor(value);
    case UP: return std::ceil(value);
    default: return std::round(value);
  }
}

// Any conversion to or from a float, slowly. A long double holds every input exactly.
struct Conversion {
  char from;  // 's' or 'u' in 64 bits, or 'f'
  char kind;
  u8 bits;
  u8 rounding : 3, whole : 1, saturate : 1;
};

void convert_exactly(Warp& warp, const Instruction& instruction, Mask mask) {
  auto how = std::bit_cast<Conversion>(instruction.mode);
  Type to{how.kind, how.bits};
  Operand input = instruction.operands[1];
  EACH_ACTIVE(lane, mask) {
    u64 bits = warp.get(input, lane);
    long double value = how.from == 's'   ? (long double)s64(bits)
                        : how.from == 'u' ? (long double)bits
                        : input.wide      ? from_bits<double>(bits)
                                          : from_bits<float>(bits);
    if (how.whole) value = to_integer(value, Rounding(how.rounding));
    if (to.integer()) {
      long double span = std::ldexp(1.L, to.bits - (to.kind == 's'));
      // The manual has a NaN become 0, or only the top bit if either type has 64 bits.
      if (value != value) bits = input.wide || to.bits == 64 ? 1ull << (to.bits - 1) : 0;
      else if (to.kind == 's') bits = s64(std::clamp(value, -span, span - 1));
      else bits = u64(std::clamp(value, 0.L, span - 1));
    } else {
      bits = rounded(how.saturate ? (value > 0 ? std::min(value, 1.L) : 0) : value, to,
                     Rounding(how.rounding));
    }
    warp.set(instruction.operands[0], lane, bits);
  }
}

// The conversions that inner loops use.
Handler quick_conversion(Type to, Type from, Rounding rounding, bool whole, bool saturate) {
  if (saturate)
    return to == F32 && from == F32 && !whole
               ? lanewise([](float a) { return a > 0 ? (a < 1 ? a : 1) : 0; })
               : nullptr;
  if (from == F32 && to == F32 && whole)
    return rounding == NEAREST   ? lanewise([](float a) { return std::nearbyint(a); })
           : rounding == TO_ZERO ? lanewise([](float a) { return std::trunc(a); })
           : rounding == DOWN    ? lanewise([](float a) { return std::floor(a); })
                                 : nullptr;
  if (from == F32 && to == Type{'s', 32} && rounding == TO_ZERO)
    return lanewise([](float a) {
      return a != a ? 0 : a >= 0x1p31f ? INT32_MAX : a <= -0x1p31f ? INT32_MIN : s32(a);
    });
  if (from == F32 && to.kind == 't' && rounding == AWAY)
    return lanewise([](float a) {
      return (std::isfinite(a) ? to_bits(a) + 0x1000 : a != a ? 0x7fffffff : to_bits(a)) & ~0x1fffu;
    });
  if (whole || rounding != NEAREST) return nullptr;
  if (from == F32 && to == F32) return copy(F32);
  if (from == F32 && to == F64) return lanewise([](float a) { return double(a); });
  if (from == F64 && to == F32) return lanewise([](double a) { return float(a); });
  if (from == F32 && to.kind == 'h') return lanewise([](float a) { return to_f16(a); });
  if (from == F32 && to.kind == 'g') return lanewise([](float a) { return to_bf16(a); });
  if (from.integer() && to == F32 && from != Type{'u', 64})
    return lanewise([](s64 a) { return float(a); });
  return nullptr;
}

void convert(Decoder& d) {
  Type to = d.type(), from = d.type();
  if (to.integer() && from.integer()) return between_integers(d, to, from);
  int whole = d.choose({"rni", "rzi", "rmi", "rpi"});
  auto rounding = Rounding(std::max({whole, d.choose({"rn", "rz", "rm", "rp", "rna"}), 0}));
  bool flush = d.take("ftz"), saturate = d.take("sat");
  auto one = [&](size_t argument, Operand result) {
    Operand value = d.in(argument, from);
    value = from.integer() ? extended(d, value, from, d.temporary(true))
                           : widened(d, value, from, flush);
    Type source = from.integer() || from == F64 ? from : F32;
    Handler quick = result.wide == (to.bits == 64)
                        ? quick_conversion(to, source, rounding, whole >= 0, saturate)
                        : nullptr;
    Conversion how{source.kind, to.kind, to.bits, u8(rounding), whole >= 0, saturate};
    d.emit(quick ? quick : convert_exactly, {result}, {value}).mode = std::bit_cast<u32>(how);
    return result;
  };
  if (!to.pair) {
    one(1, d.out(0));
    return;
  }
  Operand high = one(1, d.temporary(false)), low = one(2, d.temporary(false));
  d.emit(lanewise([](u16 a, u16 b) { return u32(a) << 16 | b; }), {d.out(0)}, {high, low});
}

const Opcodes CONVERSIONS{{"mov", move}, {"cvt", convert}, {"cvta", convert_address}};

}  // namespace

u64 rounded(long double value, Type type, Rounding rounding) {
  int digits = type == F64 ? 53 : type == F32 ? 24 : type.kind == 'g' ? 8 : 11;
  int top = type == F64 ? 1023 : type.kind == 'h' ? 15 : 127;
  if (std::isfinite(value) && value != 0) {
    int unit = std::max(std::ilogb(value), 1 - top) - digits + 1;
    value = std::ldexp(to_integer(std::ldexp(value, -unit), rounding), unit);
    long double largest = std::ldexp(2 - std::ldexp(1.L, 1 - digits), top);
    bool inwards = rounding == TO_ZERO || rounding == (value > 0 ? DOWN : UP);
    if (std::fabs(value) > largest) value = std::copysign(inwards ? largest : HUGE_VALL, value);
  }
  if (type == F64) return to_bits(double(value));
  return type.kind == 'h'   ? to_f16(value)
         : type.kind == 'g' ? to_bf16(value)
                            : to_bits(float(value));
}
