"""Reductions down the columns of wide rows, such as a BatchNorm's sums or a vector times a matrix.

They read memory in order, a strip of columns at a time. The strip's totals stay on the stack, and
take in a few rows in each pass. Reductions of one shape share the loop, and so their loads.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.elementwise import SIDE_BY_SIDE, lanes_for
from firebrick.compile.codegen.cpu.reduction import (
    STREAM_FROM_BYTES,
    Merged,
    running_dtype,
)
from firebrick.compile.codegen.cpu.sweeping import LARGE_BYTES
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point, cost, offset
from firebrick.compile.codegen.iteration import share, unravel, vectors
from firebrick.compile.codegen.scalars import FUNCTIONS, identity
from firebrick.compile.codegen.values import Index, Value, least
from firebrick.compile.ir.expressions import loads
from firebrick.compile.ir.kernel import Kernel, Reduction
from firebrick.runtime.sizes import bound, is_free, limits

STRIP_BYTES, STRIP_ROWS = 16 << 10, 8
PREFETCH_BYTES = 2048
# Strips are cut finer so that threads can share them, but a narrow one makes poor use of memory.
FEWEST_STRIPS, WANTED_STRIPS, NARROWEST_STRIP = 4, 32, 256
FEWEST_COLUMNS = 32  # of a reduction with no sibling


def down_columns(spec: Kernel) -> Merged | None:
    """The kernel's reduction, if its results lie side by side in what it reads."""
    if not isinstance(spec.main_op, Reduction):
        return None
    merged = Merged.of(spec, spec.main_op)
    is_across = merged.across and merged.leading.strides[len(merged.kept) - 1] == 1
    is_direct = not any(load.indirect for load in loads(merged.operand))
    return merged if is_across and is_direct and not is_free(merged.kept[-1]) else None


def is_streamed(spec: Kernel) -> bool:
    """Whether a reduction has long columns that are too large for the cache."""
    if not (merged := down_columns(spec)):
        return False
    is_large = bound(spec.elements) * merged.operand.dtype.itemsize >= STREAM_FROM_BYTES
    is_long = bound(merged.reduced[-1]) >= STRIP_ROWS
    return is_large and is_long and merged.kept[-1] >= FEWEST_COLUMNS


def are_siblings(first: Kernel, second: Kernel) -> bool:
    """Whether two reductions down columns can share a loop."""
    if not first.main_op or not second.main_op or first.extents != second.extents:
        return False
    is_independent = all(
        a.writes.keys().isdisjoint(b.buffers) for a, b in ((first, second), (second, first))
    )
    if not is_independent or not (a := down_columns(first)) or not (b := down_columns(second)):
        return False
    return (a.kept, a.reduced, a.function, a.operand.dtype) == (
        b.kept,
        b.reduced,
        b.function,
        b.operand.dtype,
    )


def columns(kernel: Builder, memories: MemRefs, specs: Sequence[Kernel], unit: VectorUnit) -> None:
    """Emits one reduction, or several that are siblings."""
    _Columns(kernel, memories, list(filter(None, map(down_columns, specs))), unit).emit()


class _Columns:
    def __init__(
        self, kernel: Builder, memories: MemRefs, parts: Sequence[Merged], unit: VectorUnit
    ) -> None:
        self.kernel, self.memories, self.parts = kernel, memories, parts
        self.kept, self.reduced, self.function = parts[0].kept, parts[0].reduced, parts[0].function
        self.operands = [part.operand for part in parts]
        self.combine, self.cost = FUNCTIONS[self.function], cost(*self.operands)
        side_by_side = SIDE_BY_SIDE if len(parts) == 1 and self.cost < 12 else 2
        self.lanes = min(lanes_for(self.operands, unit) * side_by_side, self.kept[-1])
        passes = bound(math.prod(self.reduced)) // STRIP_ROWS
        self.dtype = running_dtype(self.function, self.operands[0].dtype, passes)
        self.streams = {
            memory.name: (memory, load.address)
            for load in loads(*self.operands)
            if (memory := memories[load.buffer]).size * memory.dtype.itemsize >= LARGE_BYTES
            and load.address.strides[len(self.kept) - 1] == 1
            and load.address.strides[-1]
        }

    def emit(self) -> None:
        kernel, (*outer, size), (*planes, rows) = self.kernel, self.kept, self.reduced
        strip, dtype = self._strip(), self.operands[0].dtype
        stacks = [kernel.stack(self.dtype, strip) for _ in self.parts]
        items = (*outer, math.ceil(size / strip))
        work = math.prod(self.kept + self.reduced) * self.cost
        for item in share(kernel, math.prod(items), work):
            *index, number = unravel(item, items)
            first = number * strip
            across = partial(vectors, kernel, first, least(first + strip, size), size, self.lanes)
            for column, width in across():
                for totals in stacks:
                    totals.store(column - first, self._start(width, self.dtype))
            for plane in kernel.each(0, math.prod(planes)):
                for top in kernel.each(0, rows, STRIP_ROWS):
                    for column, width in across():
                        at = [*index, column, *unravel(plane, tuple(planes))]
                        for totals, new in zip(stacks, self._few_rows(at, top, width), strict=True):
                            old = totals.load(column - first, width)
                            totals.store(column - first, self.combine(old, new.cast(self.dtype)))
            for column, width in across():
                for totals, part in zip(stacks, self.parts, strict=True):
                    total = totals.load(column - first, width).cast(dtype)
                    point = Point(kernel, self.memories, [*index, column], -1, width, total)
                    point.run(part.epilogue)

    def _strip(self) -> int:
        *outer, size = self.kept
        others = max(limits(math.prod(outer))[0], 1)
        wanted = min(WANTED_STRIPS / others, size / NARROWEST_STRIP)
        if len(self.parts) == 1 and others >= FEWEST_STRIPS:
            wanted = 1  # a matrix from memory is read fastest in whole rows
        shared = 1 if self.kernel.is_alone else max(wanted, FEWEST_STRIPS / others)
        strips = math.ceil(max(size * self.dtype.itemsize * len(self.parts) / STRIP_BYTES, shared))
        return self.lanes * math.ceil(size / strips / self.lanes)

    def _start(self, width: int | None, dtype: np.dtype) -> Value:
        return self.kernel.constant(identity(self.function, dtype), dtype, width)

    def _few_rows(self, index: list[Index], top: Index, width: int | None) -> list[Value]:
        rows = self.reduced[-1]
        bottom = least(top + STRIP_ROWS, rows)
        empty = [self._start(width, operand.dtype) for operand in self.operands]
        with self.kernel.loop(top, bottom, carry=empty) as (row, totals):
            for memory, address in self.streams.values():
                step, itemsize = address.strides[-1], memory.dtype.itemsize
                ahead = step * (STRIP_ROWS + PREFETCH_BYTES // (bound(abs(step)) * itemsize))
                for line in range(0, width or 1, CACHE_LINE // itemsize):
                    memory.prefetch(offset(address, [*index, row]) + (ahead + line))
            point = Point(self.kernel, self.memories, [*index, row], len(self.kept) - 1, width)
            totals.update(map(self.combine, list(totals), map(point.value, self.operands)))
        return totals
