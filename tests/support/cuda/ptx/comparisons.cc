// Comparisons and selection.
#include <cmath>

#include "decoder.h"

namespace {

template <class Pick>
Handler by_number(Type type, Pick pick) {
  return type.integer() ? by_integer(type, pick) : by_float(type, pick);
}

// A comparison is one of a few handlers, perhaps with its inputs swapped.
struct Comparison {
  Handler run;
  bool swapped;
};

Comparison comparison(Decoder& d, Type t) {
  if (d.take("eq")) return {FOR_TYPE(by_number, t, [](T a, T b) { return u32(a == b); })};
  if (t.integer() ? d.take("ne") : d.take("neu"))
    return {FOR_TYPE(by_number, t, [](T a, T b) { return u32(a != b); })};
  if (int i = d.choose({"lt", "gt", "lo", "hi"}); i >= 0)
    return {FOR_TYPE(by_number, t, [](T a, T b) { return u32(a < b); }), i % 2 == 1};
  if (int i = d.choose({"le", "ge", "ls", "hs"}); i >= 0)
    return {FOR_TYPE(by_number, t, [](T a, T b) { return u32(a <= b); }), i % 2 == 1};
  d.require(!t.integer());
  if (int i = d.choose({"ltu", "gtu"}); i >= 0)
    return {FOR_TYPE(by_float, t, [](T a, T b) { return u32(!(a >= b)); }), i == 1};
  if (int i = d.choose({"leu", "geu"}); i >= 0)
    return {FOR_TYPE(by_float, t, [](T a, T b) { return u32(!(a > b)); }), i == 1};
  if (d.take("ne")) return {FOR_TYPE(by_float, t, [](T a, T b) { return u32((a < b) | (a > b)); })};
  if (d.take("equ"))
    return {FOR_TYPE(by_float, t, [](T a, T b) { return u32(!(a < b) & !(a > b)); })};
  if (d.take("num"))
    return {FOR_TYPE(by_float, t, [](T a, T b) { return u32((a == a) & (b == b)); })};
  d.require(d.take("nan"));
  return {FOR_TYPE(by_float, t, [](T a, T b) { return u32((a != a) | (b != b)); })};
}

// Emits the comparison of arguments 1 and 2, and its combination with argument 3 if there is one.
struct Condition {
  Condition(Decoder& d, Type t)
      : d(d),
        t(t),
        flush(d.take("ftz")),
        compare(comparison(d, t)),
        join(d.choose({"and", "or", "xor"})) {
    d.require(d.arguments() == (join < 0 ? 3 : 4));
  }

  void emit(Operand result, bool high) {
    Operand a = widened(d, d.in(1, t), t, flush, high), b = widened(d, d.in(2, t), t, flush, high);
    if (compare.swapped) std::swap(a, b);
    Operand plain = join < 0 ? result : d.temporary(false);
    d.emit(compare.run, {plain}, {a, b});
    if (join < 0) return;
    Handler joins[] = {lanewise([](u32 p, u32 q) { return p & q; }),
                       lanewise([](u32 p, u32 q) { return p | q; }),
                       lanewise([](u32 p, u32 q) { return p ^ q; })};
    d.emit(joins[join], {result}, {plain, d.in(3, PRED)});
  }

  Decoder& d;
  Type t;
  bool flush;
  Comparison compare;
  int join;
};

void set_predicate(Decoder& d) {
  Condition condition(d, d.type());
  auto results = d.parts(0);
  d.require(results.size() == 1u + condition.t.pair);
  for (size_t half = 0; half < results.size(); half++)
    condition.emit(d.value(results[half], PRED), half);
}

void set_value(Decoder& d) {
  Type to = d.type(), from = d.type();
  d.require(to.bits == 32 && !from.pair);
  Operand holds = d.temporary(false);
  Condition(d, from).emit(holds, false);
  d.emit(lanewise([](u32 p, u32 truth) { return -(p & 1) & truth; }), {d.out(0)},
         {holds, d.constant(to == F32 ? to_bits(1.f) : ~0u, false)});
}

void test_property(Decoder& d) {
  Type t = d.type();
  int property = d.choose({"finite", "infinite", "number", "notanumber"});
  d.require(property >= 0);
  Handler tests[] = {FOR_TYPE(by_float, t, [](T a) { return u32(std::isfinite(a)); }),
                     FOR_TYPE(by_float, t, [](T a) { return u32(std::isinf(a)); }),
                     FOR_TYPE(by_float, t, [](T a) { return u32(a == a); }),
                     FOR_TYPE(by_float, t, [](T a) { return u32(a != a); })};
  d.simple(tests[property], {t});
}

const Opcodes COMPARISONS{
    {"setp", set_predicate},
    {"set", set_value},
    {"testp", test_property},
    {"selp",
     [](Decoder& d) {
       Type t = d.type();
       d.simple(FOR_TYPE(by_width, t, [](T a, T b, u32 p) { return b ^ ((a ^ b) & -T(p & 1)); }),
                {t, t, PRED});
     }},
};

}  // namespace
