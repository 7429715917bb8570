"""IEEE arithmetic on the bits of float64 numbers, in integer instructions.

Each result is rounded to the nearest, with ties to even. Denormals count as zero, as they do in
IREE's workers.
"""

from typing import Any, NamedTuple

import numpy as np

from firebrick.compile.codegen.values import Value, select
from firebrick.compile.ir.expressions import INT64

UINT64 = np.dtype(np.uint64)


class Format(NamedTuple):
    exponent_bits: int
    fraction_bits: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.fraction_bits

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.fraction_bits)

    @property
    def nan(self) -> int:
        return self.infinity | 1 << self.fraction_bits - 1


SINGLE, DOUBLE = Format(8, 23), Format(11, 52)


class _Parts:
    """A finite number's magnitude is `digits * 2 ** exponent`."""

    def __init__(self, bits: Value, structural_key: Format = DOUBLE) -> None:
        unit, size = 1 << structural_key.fraction_bits, bits & (structural_key.sign - 1)
        self.is_negative, self.is_zero = (bits & structural_key.sign).ne(0), size < unit
        self.is_infinite, self.is_nan = (
            size.eq(structural_key.infinity),
            size > structural_key.infinity,
        )
        self.size = select(self.is_zero, 0, size)
        self.digits = select(self.is_zero, 0, size & (unit - 1) | unit)
        self.exponent = (size >> structural_key.fraction_bits).cast(INT64) - (
            structural_key.bias + structural_key.fraction_bits
        )


def _rounded(digits: Value, exponent: Any, structural_key: Format = DOUBLE) -> Value:
    """The bits of `digits * 2 ** exponent`. Its last digit is set if any beyond it were."""
    workspace = digits.unary("math.ctlz") - 1
    full, dropped = digits << workspace, 62 - structural_key.fraction_bits
    kept = (full + (full >> dropped & 1) + ((1 << dropped - 1) - 1)) >> dropped
    field = exponent - workspace.cast(INT64) + (62 + structural_key.bias)
    # The leading digit adds one to the field, or two if rounding has carried.
    bits = ((field - 1).cast(UINT64) << structural_key.fraction_bits) + kept
    field = field + (kept >> structural_key.fraction_bits + 1).cast(INT64)
    finite = select(field > 2 * structural_key.bias, structural_key.infinity, bits)
    return select((field < 1) | digits.eq(0), 0, finite)


def _signed(is_negative: Value, size: Value, structural_key: Format = DOUBLE) -> Value:
    return select(is_negative, size | structural_key.sign, size)


def _sticky(digits: Value, rest: Value) -> Value:
    return digits | rest.ne(0).cast(UINT64)


def add(x: Value, y: Value) -> Value:
    swaps = _Parts(x).size < _Parts(y).size
    large, small = _Parts(select(swaps, y, x)), _Parts(select(swaps, x, y))
    gap = (large.exponent - small.exponent).cast(UINT64)
    gap, low = select(gap < 63, gap, 63), small.digits << 9
    high, low = large.digits << 9, _sticky(low >> gap, low - (low >> gap << gap))
    cancels = large.is_negative ^ small.is_negative
    total = select(cancels, high - low, high + low)
    size = select(large.is_infinite, DOUBLE.infinity, _rounded(total, large.exponent - 9))
    is_negative = large.is_negative & ~(cancels & total.eq(0))
    is_nan = large.is_nan | (small.is_infinite & cancels)
    return select(is_nan, DOUBLE.nan, _signed(is_negative, size))


def multiply(x: Value, y: Value) -> Value:
    a, b = _Parts(x), _Parts(y)
    left, right, half = a.digits << 10, b.digits << 10, 2**32 - 1
    middle = (left >> 32) * (right & half) + (left & half) * (right >> 32)
    high = (left >> 32) * (right >> 32) + (middle + ((left & half) * (right & half) >> 32) >> 32)
    size = _rounded(_sticky(high, left * right), a.exponent + b.exponent + 44)
    is_infinite = a.is_infinite | b.is_infinite
    size = select(is_infinite, DOUBLE.infinity, size)
    is_nan = a.is_nan | b.is_nan | (is_infinite & (a.is_zero | b.is_zero))
    return select(is_nan, DOUBLE.nan, _signed(a.is_negative ^ b.is_negative, size))


def divide(x: Value, y: Value) -> Value:
    a, b = _Parts(x), _Parts(y)
    divisor, quotient, rest = select(b.is_zero, 1, b.digits), x & 0, a.digits
    for _ in range(6):
        quotient, rest = (quotient << 10) + (rest << 10) // divisor, (rest << 10) % divisor
    size = select(b.is_infinite, 0, _rounded(_sticky(quotient, rest), a.exponent - b.exponent - 60))
    size = select(a.is_infinite | b.is_zero, DOUBLE.infinity, size)
    is_nan = a.is_nan | b.is_nan | (a.is_zero & b.is_zero) | (a.is_infinite & b.is_infinite)
    return select(is_nan, DOUBLE.nan, _signed(a.is_negative ^ b.is_negative, size))


def square_root(x: Value) -> Value:
    """A digit of the root for each two of the number, which is first given an even exponent."""
    a = _Parts(x)
    digits = a.digits << (a.exponent & 1).cast(UINT64) + 10
    with x.kernel.loop(0, 56, carry=[x & 0, x & 0, digits]) as (_, state):
        root, rest, digits = state
        rest, trial = rest << 2 | digits >> 62, root << 2 | 1
        fits = rest >= trial
        state.update([root << 1 | fits.cast(UINT64), select(fits, rest - trial, rest), digits << 2])
    size = _rounded(_sticky(*state[:2]), (a.exponent >> 1) - 29)
    size = select(a.is_infinite, DOUBLE.infinity, size)
    return select(a.is_nan | (a.is_negative & ~a.is_zero), DOUBLE.nan, _signed(a.is_negative, size))


def truncate(x: Value) -> Value:
    exponent = _Parts(x).exponent
    places = select(exponent < -52, 63, select(exponent < 0, -exponent, 0)).cast(UINT64)
    return x >> places << places


def to_integer(x: Value) -> Value:
    """Truncates towards zero. The result must fit an int64."""
    a = _Parts(x)
    places = select(abs(a.exponent) < 63, abs(a.exponent), 63).cast(UINT64)
    size = select(a.exponent < 0, a.digits >> places, a.digits << places)
    return select(a.is_negative, -size, size)


def from_unsigned(number: Value) -> Value:
    excess = number >> 63
    return _rounded(_sticky(number >> excess, number & excess), excess.cast(INT64))


def from_signed(number: Value) -> Value:
    is_negative = number.cast(INT64) < 0
    return _signed(is_negative, from_unsigned(select(is_negative, -number, number)))


def from_single(x: Value) -> Value:
    return _converted(_Parts(x, SINGLE), DOUBLE)


def to_single(x: Value) -> Value:
    return _converted(_Parts(x), SINGLE)


def _converted(a: _Parts, structural_key: Format) -> Value:
    size = select(
        a.is_infinite, structural_key.infinity, _rounded(a.digits, a.exponent, structural_key)
    )
    return select(a.is_nan, structural_key.nan, _signed(a.is_negative, size, structural_key))


def compare(predicate: str, x: Value, y: Value) -> Value:
    a, b = _Parts(x), _Parts(y)
    ranks = (select(p.is_negative, -p.size, p.size).cast(INT64) for p in (a, b))
    holds, is_unordered = x.kernel.binary(predicate, *ranks), a.is_nan | b.is_nan
    return holds | is_unordered if predicate == "ne" else holds & ~is_unordered
