// Floating-point arithmetic. Approximate instructions give the correctly rounded result.
#include <cfenv>
#include <cmath>

#include "decoder.h"

namespace {

// Of two zeros the negative one is the lesser, and a NaN loses to a number.
template <class T>
T least(T a, T b) {
  return a == b ? from_bits<T>(to_bits(a) | to_bits(b)) : a < b || b != b ? a : b;
}

Handler operation(Decoder& d, Type t) {
  Text op = d.opcode;
  bool approximate = d.take("approx");
  if (op == "add") return FOR_TYPE(by_float, t, [](T a, T b) { return a + b; });
  if (op == "sub") return FOR_TYPE(by_float, t, [](T a, T b) { return a - b; });
  if (op == "mul") return FOR_TYPE(by_float, t, [](T a, T b) { return a * b; });
  if (op == "fma" || op == "mad")
    return FOR_TYPE(by_float, t, [](T a, T b, T c) { return std::fma(a, b, c); });
  if (op == "neg") return FOR_TYPE(by_float, t, [](T a) { return -a; });
  if (op == "abs") return FOR_TYPE(by_float, t, [](T a) { return std::fabs(a); });
  if (op == "copysign") return FOR_TYPE(by_float, t, [](T a, T b) { return std::copysign(b, a); });
  if (op == "min" && d.take("NaN"))
    return lanewise([](float a, float b) { return a != a || b != b ? NAN : least(a, b); });
  if (op == "max" && d.take("NaN"))
    return lanewise([](float a, float b) { return a != a || b != b ? NAN : -least(-a, -b); });
  if (op == "min") return FOR_TYPE(by_float, t, [](T a, T b) { return least(a, b); });
  if (op == "max") return FOR_TYPE(by_float, t, [](T a, T b) { return -least(-a, -b); });
  // This multiplies by a reciprocal that underflows.
  if (op == "div" && approximate)
    return lanewise([](float a, float b) {
      return std::fabs(b) > 0x1p126f ? a * std::copysign(0.f, b) : a / b;
    });
  if (op == "div") return d.take("full"), FOR_TYPE(by_float, t, [](T a, T b) { return a / b; });
  if (op == "rcp") return FOR_TYPE(by_float, t, [](T a) { return 1 / a; });
  if (op == "sqrt") return FOR_TYPE(by_float, t, [](T a) { return std::sqrt(a); });
  d.require(approximate);
  if (op == "rsqrt") return FOR_TYPE(by_float, t, [](T a) { return T(1 / std::sqrt(double(a))); });
  d.require(t != F64);
  if (op == "ex2") return lanewise([](float a) { return std::exp2(a); });
  if (op == "lg2") return lanewise([](float a) { return std::log2(a); });
  if (op == "sin") return lanewise([](float a) { return std::sin(a); });
  if (op == "cos") return lanewise([](float a) { return std::cos(a); });
  d.require(op == "tanh");
  return lanewise([](float a) { return std::tanh(a); });
}

void with_rounding(Warp& warp, const Instruction& instruction, Mask mask) {
  constexpr int MODES[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  fesetround(MODES[instruction.mode]);
  instruction.inner(warp, instruction, mask);
  fesetround(FE_TONEAREST);
}

Handler flush_denormal() {
  return lanewise([](u32 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; });
}

struct Modifiers {
  int rounding;
  bool flush, saturate, relu;
};

// Computes one result, or one of a pair, in f32 or f64.
void compute(Decoder& d, Type t, Handler run, Modifiers how, bool high, Operand result) {
  std::vector<Operand> inputs;
  for (size_t i = 1; i < d.arguments(); i++)
    inputs.push_back(widened(d, d.in(i, t), t, how.flush, high));
  Instruction& instruction = d.emit(how.rounding > 0 ? with_rounding : run, {result}, inputs);
  instruction.inner = run;
  instruction.mode = how.rounding;
  if (how.flush && t == F32) d.emit(flush_denormal(), {result}, {result});
  if (how.relu) d.emit(lanewise([](float a) { return a <= 0 ? 0 : a; }), {result}, {result});
  if (how.saturate)
    d.emit(lanewise([](float a) { return a > 0 ? (a < 1 ? a : 1) : 0; }), {result}, {result});
}

void any_float(Decoder& d) { decode_float(d, d.type()); }

const Opcodes FLOATS{
    {"fma", any_float},  {"rcp", any_float},      {"sqrt", any_float}, {"rsqrt", any_float},
    {"ex2", any_float},  {"lg2", any_float},      {"sin", any_float},  {"cos", any_float},
    {"tanh", any_float}, {"copysign", any_float},
};

}  // namespace

Operand widened(Decoder& d, Operand value, Type t, bool flush, bool high) {
  Handler run = t.kind == 'h'       ? (high ? lanewise([](u32 a) { return from_f16(a >> 16); })
                                            : lanewise([](u32 a) { return from_f16(a); }))
                : t.kind == 'g'     ? (high ? lanewise([](u32 a) { return from_bf16(a >> 16); })
                                            : lanewise([](u32 a) { return from_bf16(a); }))
                : flush && t == F32 ? flush_denormal()
                                    : nullptr;
  if (!run) return value;
  Operand result = d.temporary(false);
  d.emit(run, {result}, {value});
  return result;
}

void decode_float(Decoder& d, Type t) {
  Modifiers how{d.choose({"rn", "rz", "rm", "rp"}), d.take("ftz"), d.take("sat"), d.take("relu")};
  Handler run = operation(d, t);
  if (t.kind == 'f') return compute(d, t, run, how, false, d.out(0));
  // A fused sum must be rounded only once, so an inexact f32 is made odd, which breaks any tie.
  if (d.opcode == "fma")
    run = lanewise([](float a, float b, float c) {
      double exact = std::fma(double(a), double(b), double(c));
      float near = exact;
      u32 bits = to_bits(near);
      if (near == exact || bits & 1 || !std::isfinite(near)) return near;
      return from_bits<float>(std::fabs(exact) > std::fabs(near) ? bits + 1 : bits - 1);
    });
  Operand low = d.temporary(false), high = t.pair ? d.temporary(false) : d.constant(0, false);
  compute(d, t, run, how, false, low);
  if (t.pair) compute(d, t, run, how, true, high);
  d.emit(t.kind == 'h'
             ? lanewise([](float a, float b) { return u32(to_f16(b)) << 16 | to_f16(a); })
             : lanewise([](float a, float b) { return u32(to_bf16(b)) << 16 | to_bf16(a); }),
         {d.out(0)}, {low, high});
}
