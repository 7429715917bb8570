"""The floats and the conditions that Python computes from free sizes."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from firebrick.runtime import sizes
from firebrick.runtime.sizes import Dim, Size

Table = Sequence[Any] | Mapping[int, Any]
"""Each slot's value: a number, or an array of them."""

MATH = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**", "mod": "%"}
_SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "and_": "and", "or_": "or"}
_OPPOSITES = {"lt": ">=", "le": ">", "eq": "!="}
_MOST_CALLS = 1 << 22
CACHED = 1 << 16


@dataclass(frozen=True, eq=False)
class Formula:
    """A function of numbers, sizes and other formulas. Make one with `formula`.

    `function` is "float", or a name in `operator` or else one that numpy and torch share.
    """

    function: str
    operands: tuple[Any, ...]

    @cached_property
    def dims(self) -> list[Dim]:
        found = {dim for operand in self.operands for dim in dims_in(operand)}
        return sorted(found, key=lambda dim: dim.slot)

    def __repr__(self) -> str:
        first = self.operands[0]
        if self.function == "logical_not" and first.function in _OPPOSITES:
            return f" {_OPPOSITES[first.function]} ".join(map(str, first.operands))
        if self.function in _OPPOSITES:
            return f" {_SIGNS[self.function]} ".join(map(str, self.operands))
        if self.function in _SIGNS:
            words = (f"({each})" if " " in str(each) else str(each) for each in self.operands)
            return f" {_SIGNS[self.function]} ".join(words)
        return f"{self.function}({', '.join(map(str, self.operands))})"


@lru_cache(CACHED, typed=True)
def formula(function: str, *operands: Any) -> Any:
    """A plain number or bool if it plainly has the same value in every call."""
    if not any(isinstance(each, Size | Formula) for each in operands):
        return np.asarray(value_at(Formula(function, operands), ())).item()
    if function in _OPPOSITES and all(isinstance(each, int | Size) for each in operands):
        low, high = sizes.limits(operands[0] - operands[1])
        first, last = (getattr(operator, function)(end, 0) for end in (low, high))
        if first == last and not (function == "eq" and low < 0 < high):
            return first
    if function in ("and_", "or_"):
        for one, other in operands, operands[::-1]:
            if isinstance(one, bool):
                return other if one == (function == "and_") else one
    if function == "logical_not" and operands[0].function == function:
        return operands[0].operands[0]
    return Formula(function, operands)


def negated(condition: Any) -> Any:
    return formula("logical_not", condition)


def dims_in(value: Any) -> list[Dim]:
    return value.dims if isinstance(value, Formula) else sizes.dims_of(value)


def value_at(value: Any, table: Table) -> Any:
    if not isinstance(value, Formula):
        return sizes.evaluate(value, table) if isinstance(value, Size) else value
    operands = [np.asarray(value_at(operand, table)) for operand in value.operands]
    with np.errstate(all="ignore"):
        if value.function == "float":
            return operands[0].astype(np.float64)
        return function_named(value.function, np)(*operands)


def function_named(name: str, library: Any) -> Callable[..., Any]:
    return getattr(operator, name, None) or getattr(library, name)


def grid(dims: Sequence[Dim], most: int = _MOST_CALLS) -> dict[int, np.ndarray]:
    """Every call, with an axis for each dimension. Past `most` calls, long axes are sampled."""
    axes: dict[Dim, np.ndarray] = {}
    for dim in sorted(dims, key=lambda dim: dim.high - dim.low):
        share = int((most / math.prod(map(len, axes.values()))) ** (1 / (len(dims) - len(axes))))
        if dim.high - dim.low < max(share, 4):
            axes[dim] = np.arange(dim.low, dim.high + 1)
        else:
            ends = np.arange(max(share // 3, 2))
            between = np.linspace(dim.low, dim.high, len(ends)).astype(np.int64)
            axes[dim] = np.unique([dim.low + ends, between, dim.high - ends])
    return dict(zip((dim.slot for dim in dims), np.ix_(*map(axes.get, dims)), strict=True))


def is_exhaustive(dims: Sequence[Dim]) -> bool:
    """Whether their `grid` has every call."""
    return math.prod(dim.high - dim.low + 1 for dim in dims) <= _MOST_CALLS


@lru_cache(CACHED)
def only_value(value: Any) -> Any:
    """The value that it has all over its grid, or None if it has several."""
    for most in 64, _MOST_CALLS:  # most differ within a few calls
        values = np.asarray(value_at(value, grid(dims_in(value), most)))
        if (values != values.flat[0]).any():
            return None
    return values.flat[0].item()


@lru_cache(CACHED)
def is_periodic(condition: Formula) -> bool:
    """Whether it comes and goes as a size grows, as a test of a remainder does."""
    holds = np.asarray(value_at(condition, grid(condition.dims, 1 << 14)))
    return any(np.diff(holds, axis=axis).sum(axis).max() > 2 for axis in range(holds.ndim))


@lru_cache(CACHED)
def rounded(function: str, value: Formula) -> int | None:
    """The size that equals a float's "floor", "ceil", "trunc" or "rint", if there is one."""
    whole = Formula(function, (value,))
    if (ratio := _ratio(value)) is not None and sizes.limits(ratio[1])[0] > 0:
        a, b = ratio
        nearest = (2 * a + b) // (2 * b)
        is_tie = 1 - sizes.minimum((2 * a + b) % (2 * b), 1)
        for size in a // b, sizes.ceil_div(a, b), nearest, nearest - is_tie * (nearest % 2):
            # Python rounds at each step, so the exact ratio may not give its answer.
            if only_value(Formula("eq", (whole, size))) and is_exhaustive(value.dims):
                return size
    constant = only_value(whole) if is_exhaustive(value.dims) else None
    return None if constant is None else int(constant)


def _ratio(value: Any) -> tuple[int, int] | None:
    if isinstance(value, float):
        is_finite = math.isfinite(value)
        return Fraction(value).limit_denominator(1 << 20).as_integer_ratio() if is_finite else None
    if not isinstance(value, Formula):
        return value, 1
    match value.function, *map(_ratio, value.operands):
        case "float" | "float32", (a, b):
            return a, b
        case "add" | "sub", (a, b), (c, d):
            return function_named(value.function, np)(a * d, c * b), b * d
        case "mul", (a, b), (c, d):
            return a * c, b * d
        case "truediv", (a, b), (c, d):
            return a * d, b * c
    return None
