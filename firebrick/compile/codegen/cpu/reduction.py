"""Reductions, which include a matrix times a vector.

Vectors run along the reduced axis, or across several results if the kept axis is the contiguous
one. The rows of a large matrix are read as several long streams at once, which the processor's own
prefetchers follow better than explicit ones. Large columns are left to `columns.py`.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.elementwise import SIDE_BY_SIDE, across_lanes, lanes_for
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point, cost
from firebrick.compile.codegen.iteration import Axes, fold, parallel
from firebrick.compile.codegen.scalars import FUNCTIONS, identity
from firebrick.compile.codegen.values import Index, Masked, Value, least, select
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import (
    FLOAT32,
    FLOAT64,
    Expression,
    Load,
    addresses,
    loads,
    reindex,
)
from firebrick.compile.ir.kernel import Kernel, Reduction, Store, reindex_stores, store_expressions
from firebrick.runtime.sizes import (
    Size,
    bound,
    is_free,
)

# Longer sums in one lane accumulate in float64. In float32 they would be less accurate than torch's
# cascade summation.
LONGEST_SINGLE_SUM = 128
STREAM_FROM_BYTES = 1 << 20
# Even a small matrix comes from memory when it is one of a model's many.
FAR_ROWS, FAR_ROWS_FROM_BYTES = 4, 1 << 17


def leading_load(operand: Expression, shape: tuple[int, ...]) -> Load | None:
    """The load that varies along the most axes. The loops follow its memory order."""

    def coverage(load: Load) -> int:
        return sum(map(bool, load.address.normalised(shape).strides))

    return max(loads(operand), key=coverage, default=None)


def running_dtype(function: str, dtype: np.dtype, terms: int) -> np.dtype:
    """The type of a total that takes in this many terms, one after another."""
    is_long = function == "add" and terms > LONGEST_SINGLE_SUM
    return FLOAT64 if is_long and dtype == FLOAT32 else dtype


class Merged(NamedTuple):
    """A reduction over the fewest axes, in the order of the `leading` address."""

    function: str
    kept: Shape
    reduced: Shape
    epilogue: tuple[Store, ...]
    operand: Expression
    leading: Affine
    across: bool  # whether vectors run across results, and not along one result's terms

    @staticmethod
    def of(spec: Kernel, main_op: Reduction) -> "Merged":
        rank, whole = len(spec.shape), spec.shape + main_op.extents
        source = leading_load(main_op.operand, whole)
        leading = source.address.normalised(whole) if source else Affine.dense(whole)
        inputs, outputs = addresses(main_op.operand), addresses(*store_expressions(spec.epilogue))
        kept = Axes.merged(whole, _moving_last(leading, range(rank)), inputs + outputs)
        reduced = Axes.merged(whole, _moving_last(leading, range(rank, len(whole))), inputs)
        sources = kept.sources + reduced.sources
        stores = reindex_stores(spec.epilogue, lambda a: a.select_axes(kept.sources))
        (operand,) = reindex([main_op.operand], lambda a: a.select_axes(sources))
        leading = leading.select_axes(sources)
        across, along = (abs(leading.strides[axis]) for axis in (len(kept.shape) - 1, -1))
        is_across = across == 1 or (bound(kept.shape[-1]) > bound(reduced.shape[-1]) and along != 1)
        return Merged(
            main_op.function, kept.shape, reduced.shape, stores, operand, leading, is_across
        )


def reduction(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: Reduction, unit: VectorUnit
) -> None:
    _Reduction(kernel, memories, spec, main_op, unit).emit()


class _Reduction:
    def __init__(
        self, kernel: Builder, memories: MemRefs, spec: Kernel, main_op: Reduction, unit: VectorUnit
    ) -> None:
        self.kernel, self.memories, self.function = kernel, memories, main_op.function
        merged = Merged.of(spec, main_op)
        _, self.kept, self.reduced, self.epilogue, self.operand, self.leading, self.across = merged
        source = leading_load(main_op.operand, spec.shape + main_op.extents)
        self.work = spec.elements * cost(main_op.operand)
        across, along = (abs(self.leading.strides[axis]) for axis in (len(self.kept) - 1, -1))
        self.lanes = lanes_for([main_op.operand], unit)
        self.streams = False
        if cost(main_op.operand) < 12 and (across if self.across else along) == 1:
            self.lanes *= SIDE_BY_SIDE
            is_large = bound(spec.elements) * main_op.operand.dtype.itemsize >= FAR_ROWS_FROM_BYTES
            is_wide = not is_free(self.kept[-1]) and self.kept[-1] >= 2 * self.lanes
            if source and is_large and not source.indirect and is_wide and not self.across:
                self.streams = True
                self.lanes //= 2
        self.lanes = min(self.lanes, bound((self.kept if self.across else self.reduced)[-1]))
        terms = bound(math.prod(self.reduced)) // (1 if self.across else self.lanes)
        self.dtype = running_dtype(self.function, main_op.operand.dtype, terms)
        self.combine = FUNCTIONS[self.function]

    def emit(self) -> None:
        kernel = self.kernel
        if self.across:
            for index, width in parallel(kernel, self.kept, self.lanes, self.work):
                self._finish(index, self._down_columns(index, width), width)
        else:
            *outer, size = self.kept
            gap = math.ceil(size / FAR_ROWS) if self.streams else size
            for (*index, first), _ in parallel(kernel, (*outer, gap), None, self.work):
                rows = [first + start for start in (range(0, size, gap) if self.streams else [0])]
                totals = self._along_rows(
                    [[*index, least(row, size - 1) if size % gap else row] for row in rows]
                )
                for row, total in zip(rows, totals, strict=True):
                    for _ in kernel.when(not size % gap or row < size):
                        self._finish([*index, row], total)

    def _start(self, width: int | None, dtype: np.dtype) -> Value:
        return self.kernel.constant(identity(self.function, dtype), dtype, width)

    def _add(self, total: Value, index: Sequence[Index], axis: int, width: int | None) -> Value:
        term = Point(self.kernel, self.memories, index, axis, width).value(self.operand)
        return self.combine(total, term.cast(total.dtype))

    def _finish(self, index: Sequence[Index], total: Value, width: int | None = None) -> None:
        total = total.cast(self.operand.dtype)
        Point(self.kernel, self.memories, index, -1, width, total).run(self.epilogue)

    def _down_columns(self, index: list[Index], width: int | None) -> Value:
        def add(rest: list[Index], totals: Sequence[Value]) -> list[Value]:
            return [self._add(totals[0], index + rest, len(index) - 1, width)]

        return fold(self.kernel, self.reduced, [self._start(width, self.dtype)], add)[0]

    def _along_rows(self, rows: Sequence[list[Index]]) -> list[Value]:
        *outer, size = self.reduced
        count, left = len(rows), size % self.lanes
        tail = Masked(self.lanes, self.kernel.free_size(left)) if isinstance(left, Size) else left

        def add(rest: list[Index], totals: Sequence[Value]) -> list[Value]:
            with self.kernel.loop(0, size - left, self.lanes, carry=totals[:count]) as (at, full):
                indices = [[*row, *rest, at] for row in rows]
                full.update(self._add(*x, -1, self.lanes) for x in zip(full, indices, strict=True))
            ends = [[*row, *rest, size - left] for row in rows]
            if isinstance(tail, Masked):
                return self._with_masked(full, ends, tail)
            return [
                *full,
                *(self._add(*x, -1, tail) for x in zip(totals[count:], ends, strict=False)),
            ]

        widths = [self.lanes] if isinstance(tail, Masked) or not tail else [self.lanes, tail]
        empty = [self._start(width, self.dtype) for width in widths for _ in rows]
        totals = fold(self.kernel, tuple(outer), empty, add)
        scalars = [across_lanes(self.function, total) for total in totals]
        return [reduce(self.combine, scalars[row::count]) for row in range(count)]

    def _with_masked(
        self, totals: Sequence[Value], ends: Sequence[list[Index]], tail: Masked
    ) -> list[Value]:
        """Takes in the end of each row, in calls that leave one."""
        with self.kernel.loop(0, least(tail.active, 1), carry=totals) as (_, new):
            pairs = zip(new, ends, strict=True)
            new.update(select(tail.mask, self._add(x, end, -1, tail), x) for x, end in pairs)
        return new


def _moving_last(address: Affine, axes: range) -> list[int]:
    """`axes` from slowest to fastest, with those along which the address is constant first."""
    order = (axis for axis in address.slowest_first() if axis in axes)
    return sorted(order, key=lambda axis: address.strides[axis] != 0)
