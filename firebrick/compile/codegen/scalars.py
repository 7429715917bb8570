"""The functions that expressions may apply, with torch's rules for NaN, signs and overflow."""

import math
import operator
from collections.abc import Callable

import numpy as np

from firebrick.compile.codegen import elementary
from firebrick.compile.codegen.elementary import bell, copysign, normal_cdf
from firebrick.compile.codegen.values import Value, fma, select
from firebrick.compile.ir.expressions import BFLOAT16, BOOL, FLOAT16, FLOAT64


def maximum(a: Value, b: Value) -> Value:
    return select((a > b) | a.ne(a), a, b)


def minimum(a: Value, b: Value) -> Value:
    return select((a < b) | a.ne(a), a, b)


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: x.unary(op) if x.is_float else x


def _divisor(b: Value) -> Value:
    """Replaces 0 and -1 by 1, since x86 can trap on both.

    Lowering adds a check that reports a zero divisor, and callers handle -1 by negation.
    """
    return select(b.eq(0) | b.eq(-1) if b.dtype.kind == "i" else b.eq(0), 1, b)


def _trunc_divide(a: Value, b: Value) -> Value:
    if a.is_float:
        return (a / b).unary("math.trunc")
    return select(b.eq(-1), -a, a // _divisor(b)) if b.dtype.kind == "i" else a // _divisor(b)


def _fmod(a: Value, b: Value) -> Value:
    if a.dtype == FLOAT64:
        return elementary.long_fmod(a, b)
    return a % (b if a.is_float else _divisor(b))


def _gcd(a: Value, b: Value) -> Value:
    a, b = a.kernel.unify(abs(a), abs(b))
    # Euclid's algorithm takes at most 1.44 steps for each bit.
    with a.kernel.loop(0, 12 * a.dtype.itemsize, carry=[a, b]) as (_, pair):
        pair.update([select(pair[1].eq(0), pair[0], pair[1]), _fmod(*pair)])
    return pair[0]


def _signs_differ(rest: Value, b: Value) -> Value:
    return rest.ne(0) & (rest < 0).ne(b < 0)


def _remainder(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    return select(_signs_differ(rest, b), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    borrow = _signs_differ(rest, b).cast(a.dtype)
    if not a.is_float:
        return _trunc_divide(a, b) - borrow
    quotient = elementary.round_even((a - rest) / b - borrow)
    return select(b.eq(0), a / b, select(quotient.eq(0), copysign(quotient, a / b), quotient))


def _power(a: Value, b: Value) -> Value:
    if a.is_float:
        return elementary.power(a, b)
    a, b = a.kernel.unify(a, b)
    start = [*a.kernel.unify(1, a), b]
    with a.kernel.loop(0, 8 * a.dtype.itemsize, carry=start) as (_, state):
        result, base, bits = state
        state.update([select((bits & 1).ne(0), result * base, result), base * base, bits >> 1])
    return select((b < 0) & abs(a).ne(1), 0, state[0])


def _shift_left(a: Value, b: Value) -> Value:
    inside = (b >= 0) & (b < 8 * a.dtype.itemsize)
    return select(inside, a << select(inside, b, 0), 0)


def _shift_right(a: Value, b: Value) -> Value:
    last = 8 * a.dtype.itemsize - 1
    inside = (b >= 0) & (b <= last)
    shifted = a >> select(inside, b, last)
    return shifted if a.dtype.kind == "i" else select(inside, shifted, 0)


def _gelu_slope(x: Value) -> Value:
    return fma(x * (1 / math.sqrt(2 * math.pi)), bell(x), normal_cdf(x))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "trunc_divide": _trunc_divide,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "gcd": _gcd,
    "pow": _power,
    "neg": operator.neg,
    "abs": abs,
    "maximum": maximum,
    "minimum": minimum,
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "isnan": lambda x: x.ne(x),
    "signbit": elementary.signbit,
    "copysign": copysign,
    "where": select,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": _shift_left,
    "bitwise_right_shift": _shift_right,
    "floor": _rounding("math.floor"),
    "ceil": _rounding("math.ceil"),
    "trunc": _rounding("math.trunc"),
    "round": lambda x: elementary.round_even(x) if x.is_float else x,
    "sqrt": lambda x: x.unary("math.sqrt"),
    "rsqrt": lambda x: 1 / x.unary("math.sqrt"),
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: select(x < 0, 0, x),
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_slope": _gelu_slope,
    "bfloat16": lambda x: x.rounded(BFLOAT16),
    "float16": lambda x: x.rounded(FLOAT16),
    **{
        name: getattr(elementary, name)
        for name in (
            *("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "erfc"),
            *("sin", "cos", "tan", "atan", "atan2"),
        )
    },
}

CHEAP = {"add", "sub", "mul", "neg", "abs", "cast", "where", "relu", "maximum", "minimum"}
CHEAP |= {"eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_not"}
CHEAP |= {"bfloat16", "float16"}
"""Functions of about one instruction."""


def identity(function: str, dtype: np.dtype) -> float | int | bool:
    """The identity element of `function`, from which a reduction starts."""
    if function in ("add", "mul", "bitwise_xor"):
        return int(function == "mul")
    if dtype == BOOL:
        return function == "minimum"
    if dtype.kind == "f":
        return math.inf if function == "minimum" else -math.inf
    return np.iinfo(dtype).max if function == "minimum" else np.iinfo(dtype).min
