"""Common float32 functions with no float64 inside, since that is slow in an exported module.

A brick's kernels widen long sums, powers and the reduction of angles. These forms are as accurate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from firebrick.compile.codegen import elementary
from firebrick.compile.codegen.cpu.reduction import LONGEST_SINGLE_SUM
from firebrick.compile.codegen.scalars import FUNCTIONS
from firebrick.compile.codegen.values import Value, fma, select
from firebrick.compile.ir.expressions import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Apply,
    Expression,
    apply,
    rewrite,
)
from firebrick.compile.ir.kernel import MainOp, Reduction
from firebrick.compile.iree.standalone.ieee import UINT64
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.values import LazyValue
from firebrick.runtime.sizes import bound

# 2 / pi in words of 64 bits, from its whole part on.
_TWO_OVER_PI = (0, 0xA2F9836E4E441529, 0xFC2757D1F534DDC0 - 2**64, 0xDB6295993C439041 - 2**64)


class Float32Context(LoweringContext):
    def write(
        self, target: LazyValue, value: LazyValue | Expression, main_op: MainOp | None = None
    ) -> LazyValue:
        (element,) = rewrite([value.element if isinstance(value, LazyValue) else value], _narrowed)
        if isinstance(main_op, Reduction):
            main_op = replace(main_op, operand=rewrite([main_op.operand], _narrowed)[0])
        return super().write(target, element, main_op)

    def reduce(self, function: str, array: LazyValue, axes: Sequence[int]) -> LazyValue:
        """A long sum is a sum of short sums, which keeps its rounding error small."""
        terms = math.prod(array.shape[axis] for axis in axes)
        if function != "add" or array.dtype != FLOAT32 or bound(terms) <= LONGEST_SINGLE_SUM:
            return super().reduce(function, array, axes)
        kept = [axis for axis in range(array.rank) if axis not in axes]
        shape, last = tuple(array.shape[axis] for axis in kept), len(kept)
        rows = self.reshape(array.permute([*kept, *axes]), (*shape, terms))
        blocks, left = divmod(terms, LONGEST_SINGLE_SUM)
        whole = self.reshape(
            rows.narrow(last, 0, terms - left), (*shape, blocks, LONGEST_SINGLE_SUM)
        )
        total = self.reduce("add", self.reduce("add", whole, [last + 1]), [last])
        rest = self.reduce("add", rows.narrow(last, terms - left, left), [last])
        return LazyValue(shape, apply("add", total.element, rest.element))


def _narrowed(node: Expression) -> Expression:
    if isinstance(node, Apply) and node.dtype == FLOAT32 and node.function in _NARROW:
        return replace(node, function=f"narrow_{node.function}")
    match node:
        # A float argument comes as a float32, and is often widened only to be narrowed again.
        case Apply("cast", (Apply("cast", (first,)) as wide,)) if wide.dtype == FLOAT64:
            return first if first.dtype == node.dtype == FLOAT32 else node
    return node


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: x * 2 / pi modulo 4, in fixed point with 62 bits of fraction."""
    bits = abs(x).bitcast(INT32).cast(INT64)
    mantissa, shift = (bits & (2**23 - 1)) | 2**23, (bits >> 23) - 150 + 62
    high, low = (
        select(shift < 64, first, select(shift < 128, second, third))
        for first, second, third in (_TWO_OVER_PI[:3], _TWO_OVER_PI[1:])
    )
    below = (low.cast(UINT64) >> 1) >> (63 - (shift & 63)).cast(UINT64)
    turns = mantissa * ((high << (shift & 63)) | below.cast(INT64))
    nearest = (turns + 2**61) >> 62
    is_small = abs(x) < math.pi / 4
    rest = (turns - (nearest << 62)).cast(FLOAT32) * (math.pi / 2**63)
    angle, quadrant = select(is_small, abs(x), rest), select(is_small, 0, nearest)
    even = odd = x.kernel.constant(1, FLOAT32, x.lanes)
    for k in range(10, 0, -2):
        even = fma(even * angle, angle * (-1 / (k * (k - 1))), 1)
        odd = fma(odd * angle, angle * (-1 / (k * (k + 1))), 1)

    def turned(quarters: Value) -> Value:
        size = select((quarters & 1).ne(0), even, odd * angle)
        return select(abs(x) < math.inf, select((quarters & 2).ne(0), -size, size), math.nan)

    return select(elementary.signbit(x), -turned(quadrant), turned(quadrant)), turned(quadrant + 1)


def _tangent(x: Value) -> Value:
    sine, cosine = _sine_and_cosine(x)
    return sine / cosine


def _power(x: Value, y: Value) -> Value:
    x, y = x.kernel.unify(x, y)
    is_whole = elementary.round_even(y).eq(y)
    size = select(is_whole & (abs(y) < 32), _whole_power(abs(x), y), _real_power(abs(x), y))
    is_odd = is_whole & elementary.round_even(y / 2).ne(y / 2)
    size = select(is_odd & elementary.signbit(x), -size, size)
    is_complex = (x < 0) & (abs(x) < math.inf) & ~is_whole
    is_one = x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf))
    return select(is_one, 1, select(is_complex, math.nan, size))


def _whole_power(x: Value, y: Value) -> Value:
    """By squaring, so that 3 ** 2 is exactly 9."""
    count, result = abs(y).cast(INT32), x.kernel.constant(1, FLOAT32, x.lanes)
    for bit in range(5):
        result, x = select((count & (1 << bit)).ne(0), result * x, result), x * x
    return select(y < 0, 1 / result, result)


def _real_power(x: Value, y: Value) -> Value:
    """With x = 2 ** k * m, the large part of the logarithm, y * k, is taken without rounding."""
    k = (x.bitcast(INT32) - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    small = y * elementary.log((x.bitcast(INT32) - (k << 23)).bitcast(FLOAT32)) / math.log(2)
    high = (y.bitcast(INT32) & -(1 << 12)).bitcast(FLOAT32)
    large = high * k.cast(FLOAT32)
    n = elementary.round_even(large + small)
    fraction = (large - n) + (y - high) * k.cast(FLOAT32) + small
    exact = elementary.exp(fraction * math.log(2)) * ((n.cast(INT32) + 127) << 23).bitcast(FLOAT32)
    is_ordinary = (abs(n) < 127) & (x > 0) & (x < math.inf)
    return select(is_ordinary, exact, elementary.exp(y * elementary.log(x)))


_NARROW: dict[str, Callable[..., Value]] = {
    "sin": lambda x: _sine_and_cosine(x)[0],
    "cos": lambda x: _sine_and_cosine(x)[1],
    "tan": _tangent,
    "pow": _power,
}
FUNCTIONS.update({f"narrow_{name}": function for name, function in _NARROW.items()})
