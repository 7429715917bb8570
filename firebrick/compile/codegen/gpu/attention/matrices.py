"""One head's matrices, and how their rows get into shared memory and out of registers.

Rows are numbered in int32. Whatever lies outside a matrix arrives as zeros, since the garbage
there could be a NaN, which a weight of zero would not hide.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from firebrick.compile.codegen.evaluation import MemRefs, Point, offset
from firebrick.compile.codegen.gpu.attention.products import Fragment, Places, Tile
from firebrick.compile.codegen.gpu.attention.tiling import STEP
from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES, WARP
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.teams import all_of, either
from firebrick.compile.codegen.gpu.tensor_cores import copy_async
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.values import Index, Value, greatest, least, vector_of
from firebrick.compile.ir.expressions import FLOATS_16_BIT, INT32, INT64, Load
from firebrick.compile.ir.kernel import Columns
from firebrick.runtime.sizes import multiple_of

COMPUTED_ROWS = 4  # at a time, so that their loads overlap


class Stored:
    """A matrix in global memory.

    Its tiles must start at multiples of their height, unless its number of rows is a `Value`.
    """

    def __init__(
        self,
        kernel: Workgroup,
        memories: MemRefs,
        load: Load,
        batch: Sequence[Index],
        shape: tuple[Index, int],
    ) -> None:
        self._kernel, self._memory = kernel, aligned(memories[load.buffer])
        self._start, self._stride = offset(load.address, [*batch, 0, 0]), load.address.strides[-2]
        self.rows, self.width = shape
        steps = load.address.offset, *load.address.strides[:-1], self.width
        self._lanes = math.gcd(VECTOR_BYTES // load.buffer.dtype.itemsize, *map(multiple_of, steps))

    def copy(self, tile: Tile, top: Value, left: Index, span: tuple[Index, Index]) -> None:
        """Fills the rows of the tile in `span`. Its corner lies at row `top` and column `left`."""
        kernel, source, dtype = self._kernel, self._memory, tile.memory.dtype
        lanes = min(self._lanes, VECTOR_BYTES // dtype.itemsize)
        is_plain = source.dtype == dtype
        is_whole = isinstance(left, int) and tile.width == self.width
        corner = self._start + top.cast(INT64) * self._stride + left
        for row, column in _pieces(kernel, tile, lanes, span):
            is_inside = all_of(
                is_whole or left + column < self.width,
                divides(tile.rows, self.rows) or row.cast(INT32) < word(kernel, self.rows) - top,
            )
            at, target = corner + row * self._stride + column, tile.at(row, column)
            if kernel.gpu.tensor_cores and is_plain and (size := lanes * dtype.itemsize) >= 4:
                guard = is_inside if isinstance(is_inside, Value) else None
                copy_async(kernel, target, 0, source, at, guard, width=size)
                continue
            source, target = (x.bits() if is_plain else x for x in (source, target))
            value = source.load(either(is_inside, at, 0), lanes if lanes > 1 else None)
            target.store(0, either(is_inside, value, 0))

    def write(self, rows: Sequence[Value], left: Index, places: Places, values: Fragment) -> None:
        kernel, lanes = self._kernel, min(self._lanes, places.run)
        first = places.first + left
        is_whole = isinstance(left, int) and not self.width % STEP
        for row, own in zip(rows, values, strict=True):
            start = self._start + row.cast(INT64) * self._stride + first
            for _ in kernel.when(row < word(kernel, self.rows)):
                for n in range(0, len(own), lanes):
                    at = places.offsets[n]
                    for _ in kernel.when(is_whole or first + at < self.width):
                        value = vector_of(own[n : n + lanes]) if lanes > 1 else own[n]
                        replace(self._memory, start=start).store(at, value)


@dataclass(frozen=True)
class Computed:
    """A matrix of a few rows that has formulas, and would be stored as `load` says."""

    kernel: Workgroup
    memories: MemRefs
    load: Load
    batch: Sequence[Index]
    rows: int
    formulas: Sequence[Columns]

    def copy(self, tile: Tile, top: Value, left: Index, span: tuple[Index, Index]) -> None:
        kernel, bits = self.kernel, replace(tile, memory=tile.memory.bits())
        lanes = VECTOR_BYTES // tile.memory.dtype.itemsize
        for row, column in _pieces(kernel, tile, lanes, span):
            bits.at(row, column).store(0, kernel.constant(0, bits.memory.dtype, lanes))
        kernel.barrier()
        count, top = min(self.rows, tile.rows), top.cast(INT64)
        last = least(top + (tile.rows - 1), self.rows - 1)
        for each, at in self._columns():
            column = at + each.start - left
            for _ in kernel.when(isinstance(left, int) or (column >= 0) & (column < tile.width)):
                for first in kernel.each(0, count, COMPUTED_ROWS):
                    steps = range(min(count, COMPUTED_ROWS))
                    rows: list[Any] = [least(greatest(top, 0) + first + n, last) for n in steps]
                    values = [self._value(each, row, at) for row in rows]
                    for row, value in zip(rows, values, strict=True):
                        tile.at(row - top, column).store(0, value)

    def store_first_row(self) -> None:
        start = offset(self.load.address, [*self.batch, 0, 0])
        for each, at in self._columns():
            self.memories[self.load.buffer].store(start + each.start + at, self._value(each, 0, at))

    def _columns(self) -> Iterator[tuple[Columns, Value]]:
        kernel = self.kernel
        for each in self.formulas:
            for first in kernel.each(0, each.count, kernel.threads):
                at = kernel.thread + first
                for _ in kernel.when(not each.count % kernel.threads or at < each.count):
                    yield each, at

    def _value(self, formula: Columns, row: Index, at: Value) -> Value:
        point = Point(self.kernel, self.memories, [*self.batch, row, at], -1, None)
        value, stored = point.value(formula.value), self.load.buffer.dtype
        return value.rounded(stored) if stored in FLOATS_16_BIT else value


@dataclass(frozen=True)
class Joined:
    """The first `before` rows of a cache, and then a call's own."""

    kernel: Workgroup
    past: Stored
    own: Stored | Computed
    before: Value

    def copy(self, tile: Tile, top: Value, left: Index, span: tuple[Index, Index]) -> None:
        start, stop = span
        border = least(greatest((self.before - top).cast(INT64), start), stop)
        self.past.copy(tile, top, left, (start, border))
        for _ in self.kernel.when(border < stop):
            self.own.copy(tile, top - self.before, left, (border, stop))


Matrix = Stored | Computed | Joined


def _pieces(
    kernel: Workgroup, tile: Tile, lanes: int, span: tuple[Index, Index]
) -> Iterator[tuple[Value, Value]]:
    """Loops over this thread's vectors, and yields their rows and columns in the tile."""
    across = min(1 << (tile.width // lanes - 1).bit_length(), WARP)
    down, (start, stop) = kernel.threads // across, span
    for left in kernel.each(0, tile.width, across * lanes):
        column, first = kernel.thread % across * lanes + left, kernel.thread // across
        for _ in kernel.when(not tile.width % (across * lanes) or column < tile.width):
            if divides(down, stop - start):  # so that LLVM knows the count, and can unroll
                yield from ((first + top, column) for top in kernel.each(start, stop, down))
            else:
                rows: Iterator[Any] = kernel.each(first + start, stop, down)
                yield from ((row, column) for row in rows)


def word(kernel: Workgroup, number: Index) -> Value:
    return number.cast(INT32) if isinstance(number, Value) else kernel.constant(number, INT32)


def divides(factor: int, number: Index) -> bool:
    """Whether that is known to hold in every call."""
    return not isinstance(number, Value) and not multiple_of(number) % factor
