"""Finds where one thread can take several neighbouring elements in one instruction."""

import math
from collections.abc import Sequence

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import Apply, Constant, Expression, Load, addresses, loads
from firebrick.runtime.sizes import bound, multiple_of


class VectorPoint(Point):
    """A `Point` whose vectors are single accesses wherever their addresses are sure to be aligned.

    The index along `axis` must be a multiple of `lanes`, and each memory must start at a multiple
    of 16 bytes, as bindings do.
    """

    def __init__(
        self,
        kernel: Builder,
        memories: MemRefs,
        index: Sequence[Index],
        axis: int,
        lanes: int,
        result: Value | None = None,
    ) -> None:
        super().__init__(kernel, memories, index, axis, lanes if lanes > 1 else None, result)

    def _memory(self, load: Load) -> MemRef:
        memory = self._memories[load.buffer]
        is_whole = self._lanes and is_aligned(load, self._axis, self._lanes)
        return aligned(memory) if is_whole else memory


def is_aligned(load: Load, axis: int, lanes: int) -> bool:
    """Whether each run of `lanes` along the axis is contiguous, and starts where a vector may."""
    steps = list(load.address.strides)
    if steps.pop(axis) != 1 or gathers_along(load, axis):
        return False
    unit = min(lanes, VECTOR_BYTES // load.buffer.dtype.itemsize)
    known = map(multiple_of, (load.address.offset, *steps))
    return not math.gcd(*known, _divisor(load.indirect)) % unit


def gathers_along(load: Load, axis: int) -> bool:
    """Whether the part of the address that is computed changes along the axis."""
    return bool(load.indirect) and any(x.strides[axis] for x in addresses(load.indirect))  # type: ignore[arg-type]


def moves_along(load: Load, axis: int) -> bool:
    return bool(load.address.strides[axis]) or gathers_along(load, axis)


def main_accesses(roots: Sequence[Expression], shape: Shape) -> list[Load]:
    """The loads and targets that touch about as many elements as any. The rest stay in cache."""
    counts = {
        load: bound(math.prod(n for axis, n in enumerate(shape) if moves_along(load, axis)))
        for load in loads(*roots)
    }
    most = max(counts.values(), default=0)
    return [load for load, count in counts.items() if 2 * count > most]


def lanes_along(roots: Sequence[Expression], shape: Shape, axis: int, most: float) -> int:
    """The longest vector, up to `most`, with which the main accesses are aligned and coalesced."""
    moving = [load for load in main_accesses(roots, shape) if moves_along(load, axis)]
    # A vector of over 16 bytes is not coalesced. That matters even in cache if several are so, as
    # are the float32 statistics beside a 16-bit BatchNorm's input.
    minor = [x for x in loads(*roots) if x.address.strides[axis] == 1 and x not in moving]
    counted = [*moving, *minor] if len(minor) > 2 else moving
    widest = max((load.buffer.dtype.itemsize for load in counted), default=VECTOR_BYTES)
    lanes = min(VECTOR_BYTES // widest, power_up_to(most))
    while lanes > 1 and (
        multiple_of(shape[axis]) % lanes or not all(is_aligned(x, axis, lanes) for x in moving)
    ):
        lanes //= 2
    return lanes


def power_from(least: float) -> int:
    """The first power of two that is at least this."""
    return 1 << (max(1, math.ceil(least)) - 1).bit_length()


def power_up_to(most: float) -> int:
    """The last power of two that is at most this, or else 1."""
    return 1 << max(1, int(most)).bit_length() - 1


def _divisor(offset: Expression | None) -> int:
    """A number that is sure to divide a sum of indices times strides."""
    match offset:
        case None:
            return 0
        case Apply("mul", (_, Constant(value=stride))):
            return multiple_of(stride)  # type: ignore[arg-type]
        case Apply("add", (first, second)) if first is not second:
            return math.gcd(_divisor(first), _divisor(second))
    return 1
