"""What one element of a tensor is, as a function of its index."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from firebrick.compile.ir.affine import Affine
from firebrick.runtime.sizes import bound

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16, FLOAT16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
FLOATS_16_BIT = BFLOAT16, FLOAT16
"""Only buffers have these types. Loads widen them to float32, and stores round."""


@dataclass(eq=False)
class Buffer:
    """Storage for `size` elements. The planner finds a place in the arena for scratch ones."""

    dtype: np.dtype
    size: int
    place: tuple[str, int, int] | None = None  # (state or gradient, bucket, byte offset)

    @property
    def byte_size(self) -> int:
        """The room that it needs in any call."""
        return bound(self.size) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Constant:
    value: float | int | bool  # or a free size
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Position:
    """The value of a linear function of the index."""

    address: Affine
    dtype: np.dtype = INT64


@dataclass(frozen=True, eq=False)
class Load:
    """buffer[address + indirect]. Whoever makes `indirect` keeps it inside the buffer."""

    buffer: Buffer
    address: Affine
    indirect: "Expression | None" = None

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32 if self.buffer.dtype in FLOATS_16_BIT else self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Apply:
    """One of `scalars.FUNCTIONS`, or "cast" or "bitcast" to `dtype`."""

    function: str
    operands: "tuple[Expression, ...]"
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Result:
    """What the kernel's reduction or matmul computed for this index."""

    dtype: np.dtype


Expression = Constant | Position | Load | Apply | Result

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "signbit"}


def apply(function: str, *operands: Any) -> Expression:
    """Python numbers take the dtype of the last expression among the operands."""
    dtype = [each.dtype for each in operands if isinstance(each, Expression)][-1]
    typed = [each if isinstance(each, Expression) else Constant(each, dtype) for each in operands]
    return Apply(function, tuple(typed), BOOL if function in COMPARISONS else dtype)


def cast(expression: Expression, dtype: np.dtype) -> Expression:
    return expression if expression.dtype == dtype else Apply("cast", (expression,), dtype)


def rounded(expression: Expression, half: np.dtype) -> Expression:
    """A float32 expression, rounded to the nearest value of the 16-bit type `half`."""
    match expression:
        case Load(buffer=buffer) if buffer.dtype == half:
            return expression
        case Apply(function=half.name):
            return expression
    return Apply(half.name, (_clamping_first(expression, half),), FLOAT32)


def _clamping_first(expression: Expression, half: np.dtype) -> Expression:
    """Drops the rounding before a clamp to exact limits, for a caller that rounds after it."""
    match expression:
        case Apply("maximum" | "minimum", (x, Constant(float() | int() as limit) as constant)) if (
            abs(limit) <= 256 and float(half.type(limit)) == limit
        ):
            if isinstance(x, Apply) and x.function == half.name:
                x = x.operands[0]
            return Apply(expression.function, (_clamping_first(x, half), constant), FLOAT32)
    return expression


def walk(*roots: Expression) -> Iterator[Expression]:
    """Each distinct node once, first operands first."""
    seen, waiting = set(), list(reversed(roots))
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if isinstance(node, Apply):
                waiting += reversed(node.operands)
            elif isinstance(node, Load) and node.indirect is not None:
                waiting.append(node.indirect)


def loads(*roots: Expression) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]


def addresses(*roots: Expression) -> list[Affine]:
    return [node.address for node in walk(*roots) if isinstance(node, Load | Position)]


def rewrite(
    roots: Iterable[Expression], change: Callable[[Expression], Expression]
) -> list[Expression]:
    """Rebuild from the leaves up, keeping shared nodes shared."""
    done: dict[Expression, Expression] = {}

    def visit(node: Expression) -> Expression:
        if node not in done:
            rebuilt = node
            if isinstance(node, Apply):
                rebuilt = replace(node, operands=tuple(map(visit, node.operands)))
            elif isinstance(node, Load) and node.indirect is not None:
                rebuilt = replace(node, indirect=visit(node.indirect))
            done[node] = change(rebuilt)
        return done[node]

    return list(map(visit, roots))


class NotLinearError(Exception):
    """After a change of index, some address would not be an affine function."""


def reindex(
    roots: Iterable[Expression], change: Callable[[Affine], Affine | None]
) -> list[Expression]:
    """The same values under another index."""

    def leaf(node: Expression) -> Expression:
        if not isinstance(node, Load | Position):
            return node
        if (address := change(node.address)) is None:
            raise NotLinearError
        return replace(node, address=address)

    return rewrite(roots, leaf)
