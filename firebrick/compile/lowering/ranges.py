"""Bounds on integer expressions, so that an index which is provably in range needs no check."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from firebrick.compile.ir.expressions import Apply, Buffer, Constant, Expression, Load, Position
from firebrick.compile.lowering.values import LazyValue

Range = tuple[int, int]
"""The lowest and the highest value."""


def range_of(array: LazyValue, known: Mapping[Buffer, Range]) -> Range:
    """The bounds of the array's elements. `known` has those of buffers that are written once."""

    @cache
    def bounds(node: Expression) -> Range:
        if node.dtype.kind not in "iu":
            return (0, 1) if node.dtype.kind == "b" else (-(2**64), 2**64)
        limits = np.iinfo(node.dtype)
        low, high = unwrapped(node) or (limits.min, limits.max)
        return (low, high) if limits.min <= low and high <= limits.max else (limits.min, limits.max)

    def unwrapped(node: Expression) -> Range | None:
        match node:
            case Constant(value=int(value)):
                return value, value
            case Load():
                return known.get(node.buffer)
            case Position(address=address):
                ends = [
                    step * (n - 1) for step, n in zip(address.strides, array.shape, strict=True)
                ]
                low, high = (sum(pick(end, 0) for end in ends) for pick in (min, max))
                return address.offset + low, address.offset + high
            case Apply(function="cast", operands=(source,)):
                return bounds(source)
            case Apply(function="where", operands=(_, yes, no)):
                return min(bounds(yes) + bounds(no)), max(bounds(yes) + bounds(no))
            case Apply(function=function, operands=(first, second)) if function in _MONOTONE:
                corners = [_MONOTONE[function](a, b) for a in bounds(first) for b in bounds(second)]
                return min(corners), max(corners)
        return None

    return bounds(array.element)


# Each of these has its extremes at the corners of its operands' ranges.
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "minimum": min,
    "maximum": max,
}
