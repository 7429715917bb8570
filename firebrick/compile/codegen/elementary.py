"""Elementary functions on vectors, in float32 and float64, to a few units in the last place.

IREE has none in float64, and some of its float32 ones are far off for large arguments. Generating
our own also gives the same results on every target.
"""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce

import numpy as np

from firebrick.compile.codegen.values import Value, fma, select
from firebrick.compile.ir.expressions import FLOAT32, FLOAT64, INT32, INT64

# ln 2 in two parts, the first short enough that its product with any exponent is exact.
_LN2_HIGH = 45426 / 65536
_LN2_LOW = 1.4286068203094172321e-6
_REACH = math.log(2) / 2  # of an exponential's argument, once powers of two are taken out
# The first 208 bits of 2 / pi.
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE51
_PIECE_BITS = 26


def copysign(x: Value, sign: Value) -> Value:
    return select(signbit(sign), -abs(x), abs(x))


def signbit(x: Value) -> Value:
    return (_bits(x) if x.is_float else x) < 0


def round_even(x: Value) -> Value:
    # Adding a large power of two rounds away the fraction.
    shift = 2.0 ** np.finfo(x.dtype).nmant
    return select(abs(x) < shift, copysign(abs(x) + shift - shift, x), x)


def exp(x: Value) -> Value:
    series, power = _exp_parts(x)
    return _scale(series + 1, power)


def exp_nonpositive(x: Value) -> Value:
    """exp(x) for x <= 0. It cannot overflow, which saves a third of the instructions."""
    info = np.finfo(x.dtype)
    # At this limit the biased exponent is 0, so the power below is zero. A NaN passes.
    lowest = (1 - info.maxexp) * math.log(2)
    x = select(x < lowest, lowest, x)
    # The sum's low bits are the biased exponent of the nearest power of two.
    shift = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    shifted = fma(x, 1 / math.log(2), shift)
    count = shifted - shift
    rest = fma(count, -_LN2_LOW, fma(count, -_LN2_HIGH, x))
    terms = [1 / math.factorial(k) for k in range(1, 14)]
    if x.dtype == FLOAT32:  # a fitted polynomial needs a term fewer than Taylor's
        fitted = _interpolate(_expm1_ratio, -_REACH, _REACH, 5)
        terms = [term / _REACH**k for k, term in enumerate(fitted)]
    return _horner(rest, [1, *terms]) * (_bits(shifted) << info.nmant).bitcast(x.dtype)


def expm1(x: Value) -> Value:
    series, power = _exp_parts(x)
    return copysign(select(power.eq(0), series, _scale(series + 1, power) - 1), x)


def log(x: Value) -> Value:
    count, m = _log_parts(x)
    s = (m - 1) / (m + 1)
    small = fma(count, _LN2_LOW, _log_tail(s) + (s + s))
    result = select(x < math.inf, fma(count, _LN2_HIGH, small), x)
    return select(x < 0, math.nan, select(x.eq(0), -math.inf, result))


def log1p(x: Value) -> Value:
    # u - 1 is what was really added to 1, so dividing by it cancels the rounding of 1 + x.
    u = x + 1
    return select(u.eq(1) | u.eq(math.inf), x, log(u) * (x / (u - 1)))


def tanh(x: Value) -> Value:
    grown = expm1(select(abs(x) > 20, 20, abs(x)) * 2)
    return copysign(grown / (grown + 2), x)


def sigmoid(x: Value) -> Value:
    small = exp_nonpositive(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def erfc(x: Value) -> Value:
    largest = 10 if x.dtype == FLOAT32 else 26.55  # beyond which the result underflows
    t = 1 / fma(select(abs(x) > largest, largest, abs(x)), 0.5, 1)
    scaled = _fitted(t, _scaled_erfc, 1 / (1 + largest / 2), 1, _degree(x, 10, 24))
    tail = _gaussian(x) * t * scaled
    return select(x < 0, 2 - tail, tail)


def normal_cdf(x: Value) -> Value:
    """In float32 it loses relative precision below -5, where it is under 3e-7, to save time."""
    if x.dtype == FLOAT64:
        return erfc(x * -math.sqrt(0.5)) * 0.5
    t = 1 / fma(abs(x), math.sqrt(1 / 8), 1)
    tail = bell(x) * t * _fitted(t, _half_scaled_erfc, 0.36, 1, 7)
    return select(x < 0, tail, 1 - tail)


def bell(x: Value) -> Value:
    """exp(-x * x / 2)"""
    return exp_nonpositive(x * -0.5 * x)


def erf(x: Value) -> Value:
    scale = 2 / math.sqrt(math.pi)
    count = _degree(x, 8, 15)
    terms = [scale * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(count)]
    return select(abs(x) < 0.75, x * _horner(x * x, terms), copysign(1 - erfc(abs(x)), x))


def atan(x: Value) -> Value:
    # Measured from the nearest of 0, pi / 4 and pi / 2, the angle is small enough for a series.
    size = abs(x)
    small, large = size < math.tan(math.pi / 8), size > 1 / math.tan(math.pi / 8)
    t = select(small, size, select(large, -1, size - 1)) / select(
        small, 1, select(large, size, size + 1)
    )
    terms = [(-1) ** k / (2 * k + 1) for k in range(1, _degree(x, 9, 20))]
    angle = fma(t * t * t, _horner(t * t, terms), t)
    return copysign(
        select(small, angle, select(large, angle + math.pi / 2, angle + math.pi / 4)), x
    )


def atan2(y: Value, x: Value) -> Value:
    y, x = y.kernel.unify(y, x)
    # 0 / 0 and inf / inf would give NaN, but atan2 defines angles for them.
    ratio = select(y.eq(0) & x.eq(x), y, select(abs(y).eq(abs(x)), 1, abs(y / x)))
    angle = atan(abs(ratio))
    return copysign(select(signbit(x), math.pi - angle, angle), y)


def sin(x: Value) -> Value:
    return _sine(x, quadrants=0)


def cos(x: Value) -> Value:
    return _sine(x, quadrants=1)


def tan(x: Value) -> Value:
    wide = x.cast(FLOAT64)
    return (sin(wide) / cos(wide)).cast(x.dtype)


def power(x: Value, y: Value) -> Value:
    x, y = x.kernel.unify(x, y)
    # The logarithm's error is multiplied by the exponent, so it needs more digits than x has.
    if x.dtype == FLOAT32:
        size = exp(y.cast(FLOAT64) * log(abs(x).cast(FLOAT64))).cast(x.dtype)
    else:
        size = _long_power(abs(x), y)
    size = select(abs(x).eq(1) & y.eq(y), 1, size)
    whole = round_even(y).eq(y)
    odd = whole & round_even(y * 0.5).ne(y * 0.5)
    signed = select(odd & signbit(x), -size, size)
    defined = select((x < 0) & (x > -math.inf) & ~whole, math.nan, signed)
    return select(y.eq(0) | x.eq(1), 1, defined)


def long_fmod(a: Value, b: Value) -> Value:
    """An exact fmod of float64, by long division of the mantissas."""
    a, b = a.kernel.unify(a, b)
    divides = (abs(a) >= abs(b)) & (abs(a) < math.inf) & b.ne(0)
    top, bottom = (_bits(select(divides, abs(x), 1)) for x in (a, b))
    # A denormal has the least normal exponent, and no leading bit.
    high, low = (select(bits < 2**52, 1, bits >> 52) for bits in (top, bottom))
    rest, divisor, gap = top - ((high - 1) << 52), bottom - ((low - 1) << 52), high - low
    widest = reduce(operator.or_, map(gap.lane, range(gap.lanes or 1)))
    with a.kernel.loop(0, widest + 1, 10, carry=[rest, gap]) as (_, state):
        shift = select(state[1] < 10, state[1], 10)
        state.update([(state[0] << shift) % divisor, state[1] - shift])
    size = _scale(state[0].cast(FLOAT64), low - 1075)
    return select(divides, copysign(size, a), select(abs(a) < abs(b), a, math.nan))


def _log_parts(x: Value) -> tuple[Value, Value]:
    """(n, m) with x = 2 ** n * m, and m from sqrt(1/2) to sqrt(2)."""
    shift, lift = np.finfo(x.dtype).nmant, None
    if x.kernel.keeps_denormals:
        lift = x < np.finfo(x.dtype).tiny.item()
        x = select(lift, x * 2.0**shift, x)
    root_half = np.array(math.sqrt(0.5), x.dtype).view(_bits(x).dtype).item()
    power = (_bits(x) - root_half) >> shift
    count = power.cast(INT32).cast(x.dtype)
    if lift is not None:
        count = select(lift, count - shift, count)
    return count, (_bits(x) - (power << shift)).bitcast(x.dtype)


def _log_tail(s: Value) -> Value:
    """log((1 + s) / (1 - s)) - 2 s"""
    return s * s * s * _horner(s * s, [2 / (2 * k + 1) for k in range(1, _degree(s, 5, 12))])


def _long_power(x: Value, y: Value) -> Value:
    """x ** y in float64. For extra precision, log(x) is held as a high and a low part."""
    count, m = _log_parts(x)
    s = (m - 1) / (m + 1)
    short, m_short = _shortened(s), _shortened(m + 1)
    s_rest = ((m - 1 - short * m_short) - short * (m - (m_short - 1))) / (m + 1)
    small = count * _LN2_LOW + (_log_tail(s) + 2 * s_rest)
    high = _shortened(count * _LN2_HIGH + 2 * short + small)
    low = (count * _LN2_HIGH - high + 2 * short) + small
    exact, rest = _shortened(y) * high, (y - _shortened(y)) * high + y * low
    rough = y * select(x.eq(0), -math.inf, select(x < math.inf, high, x))
    ordinary = abs(rough) < 800
    series, power = _exp_parts(select(ordinary, exact, rough), select(ordinary, rest, 0))
    size = _scale(series + 1, power)
    # Callers often truncate a power of integers, so it must not come out just below the integer.
    whole = round_even(x).eq(x) & round_even(y).eq(y) & (y >= 0)
    return select(whole, round_even(size), size)


def _shortened(x: Value) -> Value:
    """Keeps the first 26 bits of a float64, so that multiplying two such numbers is exact."""
    return (_bits(x) & -(1 << 27)).bitcast(FLOAT64)


def _exp_parts(x: Value, small: Value | None = None) -> tuple[Value, Value]:
    """(s, n) with exp(x + small) = (1 + s) * 2 ** n."""
    limit = 1.2 * math.log(np.finfo(x.dtype).max)
    x = select(x > limit, limit, select(x < -limit, -limit, x))
    # The sum's low bits are the nearest integer. Unlike a conversion, this is safe for NaN.
    shift = x.kernel.constant(1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.dtype)
    shifted = fma(x, 1 / math.log(2), shift)
    count = shifted - shift
    rest = fma(count, -_LN2_HIGH, x)
    rest = fma(count, -_LN2_LOW, rest if small is None else rest + small)
    terms = [1 / math.factorial(k) for k in range(2, _degree(x, 8, 14))]
    return fma(rest * rest, _horner(rest, terms), rest), _bits(shifted) - _bits(shift)


def _scale(x: Value, power: Value) -> Value:
    """x * 2 ** power, in two steps since 2 ** power alone may be out of range."""
    info = np.finfo(x.dtype)
    for half in (power >> 1, power - (power >> 1)):
        x = x * ((half + (info.maxexp - 1)) << info.nmant).bitcast(x.dtype)
    return x


def _sine(x: Value, quadrants: int) -> Value:
    """sin(x + quadrants * pi / 2).

    The range reduction is exact: x and 2 / pi are cut into pieces so short that their products do
    not round in float64.
    """
    wide = x.cast(FLOAT64)
    parts = [wide]
    if x.dtype == FLOAT64:
        parts = [_shortened(wide), wide - _shortened(wide)]
    multiples = fraction = lost = wide * 0
    for number in range(1, 8 if x.dtype == FLOAT32 else 9):
        piece = (_TWO_OVER_PI >> (208 - number * _PIECE_BITS)) % 2**_PIECE_BITS
        for part in parts:
            product = part * (piece / 2 ** (number * _PIECE_BITS))
            term = product - (product * 0.25).unary("math.trunc") * 4
            before, fraction = fraction, fraction + term
            if x.dtype == FLOAT64:  # near a root, this rounding error is the whole result
                added = fraction - before
                lost = lost + ((before - (fraction - added)) + (term - added))
            whole = (fraction + 1.5 * 2**52) - 1.5 * 2**52
            multiples, fraction = multiples + whole, fraction - whole
    angle = select(abs(x) < 0.75, x, ((fraction + lost) * (math.pi / 2)).cast(x.dtype))
    quadrant = multiples.cast(INT32) + quadrants
    square, count = angle * angle, _degree(x, 6, 10)
    odd_terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(count)]
    even_terms = [(-1) ** k / math.factorial(2 * k) for k in range(count)]
    sine, cosine = angle * _horner(square, odd_terms), _horner(square, even_terms)
    result = select((quadrant & 1).ne(0), cosine, sine)
    result = select((quadrant & 2).ne(0), -result, result)
    # The bits of 2 / pi run out beyond float32's range.
    return select(abs(wide) < 2.0**128, result, math.nan)


def _scaled_erfc(t: float) -> float:
    """erfc(x) * exp(x * x) / t at x = 2 / t - 2, which is smooth enough for a polynomial in t."""
    x = 2 / t - 2
    rounded_away = float(Fraction(x) ** 2 - Fraction(x * x))
    return math.erfc(x) * math.exp(x * x) * (1 + rounded_away) / t


def _expm1_ratio(x: float) -> float:
    return math.expm1(x) / x


def _half_scaled_erfc(t: float) -> float:
    return _scaled_erfc(t) / 2


def _gaussian(x: Value) -> Value:
    """exp(-x * x), in float64 without rounding the square."""
    if x.dtype == FLOAT32:
        return exp(-(x * x))
    size = select(abs(x) > 28, 28, abs(x))
    short = _shortened(size)
    series, power = _exp_parts(-(short * short), (short - size) * (short + size))
    return _scale(series + 1, power)


def _fitted(
    x: Value, function: Callable[[float], float], low: float, high: float, degree: int
) -> Value:
    """Evaluates at `x` a polynomial that approximates `function` from `low` to `high`."""
    centred = fma(x, 2 / (high - low), -(high + low) / (high - low))
    return _horner(centred, _interpolate(function, low, high, degree))


@cache
def _interpolate(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    """The coefficients of the polynomial through `function` at Chebyshev's nodes.

    They come from Newton's divided differences in exact arithmetic, with [low, high] mapped to [-1,
    1].
    """
    # Rounding the nodes to 12 bits keeps the fractions small.
    angles = (math.pi * (k + 0.5) / (degree + 1) for k in range(degree + 1))
    nodes = [round(math.cos(angle) * 2**12) / 2**12 for angle in angles]
    values = [Fraction(function((high + low + (high - low) * node) / 2)) for node in nodes]
    for order in range(1, degree + 1):
        for k in reversed(range(order, degree + 1)):
            gap = Fraction(nodes[k]) - Fraction(nodes[k - order])
            values[k] = (values[k] - values[k - 1]) / gap
    terms: list[Fraction] = []
    for node, value in zip(map(Fraction, reversed(nodes)), reversed(values), strict=True):
        terms = [a - node * b for a, b in zip([value, *terms], [*terms, Fraction()], strict=True)]
    return list(map(float, terms))


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.kernel.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _bits(x: Value) -> Value:
    return x.bitcast(INT32 if x.dtype == FLOAT32 else INT64)


def _degree(x: Value, single: int, double: int) -> int:
    return single if x.dtype == FLOAT32 else double
