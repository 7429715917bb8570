"""Bounds on integer expressions, so that an index which is provably in range needs no check."""

import operator
from collections.abc import Callable, Mapping
from functools import cache, reduce

import numpy as np

from firebrick.compile.ir.expressions import Apply, Buffer, Constant, Expression, Load, Position
from firebrick.compile.lowering.values import LazyValue
from firebrick.runtime.sizes import Size, always, maximum, minimum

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
        fits = always(limits.min, operator.le, low) and always(high, operator.le, limits.max)
        return (low, high) if fits else (limits.min, limits.max)

    def unwrapped(node: Expression) -> Range | None:
        match node:
            case Constant(value=int() | Size() as value):
                return value, value
            case Load():
                return known.get(node.buffer)
            case Position(address=address):
                return address.reach(array.shape)
            case Apply(function="cast", operands=(source,)):
                return bounds(source)
            case Apply(function="where", operands=(_, yes, no)):
                return _hull([bounds(yes)[0], bounds(no)[0]], [bounds(yes)[1], bounds(no)[1]])
            case Apply(function=function, operands=(first, second)) if function in _MONOTONE:
                return _combined(function, bounds(first), bounds(second))
        return None

    return bounds(array.element)


def _combined(function: str, first: Range, second: Range) -> Range:
    if function == "mul":
        corners = [a * b for a in first for b in second]
        return _hull(corners, corners)
    low, high = map(_MONOTONE[function], first, reversed(second) if function == "sub" else second)
    return low, high


def _hull(lows: list[int], highs: list[int]) -> Range:
    return reduce(minimum, lows), reduce(maximum, highs)


# Each of these has its extremes at the corners of its operands' ranges.
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": minimum,
    "maximum": maximum,
}
