"""Copies blocks of matrices to a kernel's stack, and multiplies them there.

What is multiplied is a *word*: a float, or a pair of bfloat16 that are neighbours along K. Blocks
are padded to whole vectors and tiles, and whatever the padding holds reaches only padding.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from firebrick.compile.codegen.amx import Tile, TileUnit
from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.transposition import transpose
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.iteration import vectors
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.operands import as_pairs, interleaved, multiply_add
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import FLOAT32, INT32
from firebrick.runtime.sizes import ceil_div

SQUARE = 8  # the side of the tile that is transposed in registers

Range = tuple[Index, Index]
Read = Callable[[Index, Index, int | None], Value]
"""Takes a row, a column and a number of lanes."""
Tiles = Iterable[tuple[Index, int | None]]
"""A loop over a product's rows, which yields each tile's first row and its height."""
Combine = Callable[[Value, Value, Index], Value]
"""Takes new sums, the old values in their place and their row, and returns what to store."""


def _added(new: Value, old: Value, row: Index) -> Value:
    return new + old


@dataclass(frozen=True)
class Matrix:
    memory: MemRef
    start: Index
    row_stride: int

    def read(self, row: Index, column: Index, lanes: int | None = None) -> Value:
        return self.memory.load(self.start + row * self.row_stride + column, lanes)

    def tile(self, row: Index, column: Index) -> Tile:
        return Tile(self.memory, self.start + row * self.row_stride + column, self.row_stride)

    def write(self, row: Index, column: Index, value: Value) -> None:
        self.memory.store(self.start + row * self.row_stride + column, value)

    def prefetch(self, rows: int, columns: int, *, is_due: bool = False) -> None:
        for row in range(rows):
            for column in range(0, columns, CACHE_LINE // self.memory.dtype.itemsize):
                self.memory.prefetch(self.start + (row * self.row_stride + column), is_due=is_due)

    def below(self, row: Index) -> "Matrix":
        """The submatrix that starts at `row`."""
        return replace(self, start=self.start + row * self.row_stride)


@dataclass(frozen=True)
class Transposed:
    matrix: Matrix

    def read(self, row: Index, column: Index) -> Value:
        return self.matrix.read(column, row)


class Blocks:
    """Sums are in `dtype`, and a word holds `step` elements."""

    def __init__(
        self, kernel: Builder, dtype: np.dtype, lanes: int, tile_vectors: int, step: int
    ) -> None:
        self.kernel, self.dtype, self.lanes, self.step = kernel, dtype, lanes, step
        self._tile_vectors = tile_vectors

    def configured(self) -> AbstractContextManager[None]:
        """Products are made within this."""
        return nullcontext()

    def stack(self, rows: int, columns: int, *, words: bool = False) -> Matrix:
        stride = ceil_div(columns, self.lanes) * self.lanes
        dtype = INT32 if words and self.step > 1 else self.dtype
        return Matrix(self.kernel.stack(dtype, rows * stride), 0, stride)

    def words_along(self, row: Value) -> Value:
        """Words of a matrix whose K runs along its rows."""
        return as_pairs(row) if self.step > 1 else row

    def words_down(self, two_rows: Value) -> Value:
        """Words of a matrix whose K runs down its columns."""
        return interleaved(*two_rows.halves()) if self.step > 1 else two_rows

    def reading_words(self, source: Matrix) -> Read:
        """Its columns and lanes count words along the rows."""
        step, read = self.step, self._raw(source).read
        return lambda row, at, lanes: self.words_along(read(row, at * step, (lanes or 1) * step))

    def _raw(self, source: Matrix) -> Matrix:
        return replace(source, memory=source.memory.bits()) if self.step > 1 else source

    def fill(self, target: Matrix, rows: Index, columns: int, value: Read | float) -> None:
        whole = columns - columns % self.lanes
        parts = [(at, self.lanes) for at in range(0, whole, self.lanes)]
        for row in self.kernel.each(0, rows):
            for column, lanes in parts + [(whole, columns - whole)] * (whole < columns):
                if callable(value):
                    target.write(row, column, value(row, column, lanes))
                else:
                    target.write(row, column, self.kernel.constant(value, self.dtype, lanes))

    def copy_along(self, target: Matrix, source: Matrix, rows: Index, columns: int) -> None:
        """For a product that sums over the source's columns."""
        self.fill(target, rows, columns // self.step, self.reading_words(source))

    def copy_down(self, target: Matrix, source: Matrix, rows: Index, columns: int) -> None:
        """For a product that sums over the source's rows. An odd last one is paired with zeros."""
        read, (count,) = self._raw(source).read, self.kernel.unify(rows)

        def pair(number: Index, column: Index, lanes: int | None) -> Value:
            second = read(least(2 * number + 1, count - 1), column, lanes)
            first = read(2 * number, column, lanes)
            return interleaved(first, select(count > 2 * number + 1, second, 0))

        self.fill(target, self.words(rows), columns, pair if self.step > 1 else read)

    def words(self, elements: Index) -> Index:
        return (elements + (self.step - 1)) // self.step if self.step > 1 else elements

    def copy_transposed(
        self, target: Matrix, read: Read, rows: int, columns: Iterable[tuple[Index, int | None]]
    ) -> None:
        """target[column, row] = read(row, column). `columns` are vectors of at most `side`."""
        for column, width in columns:
            for top, height in vectors(self.kernel, 0, rows, rows, self.side):
                square = [read(top + i, column, width or 1) for i in range(height or 1)]
                for i, row in enumerate(transpose(square, self.side)):
                    target.write(column + i, top, row.shuffle(row, range(height or 1)))

    @property
    def side(self) -> int:
        return min(self.lanes, SQUARE)

    def multiply(
        self,
        left: Matrix | Transposed,
        right: Matrix,
        tiles: Tiles,
        steps: Index,
        target: Matrix,
        combine: Combine = _added,
    ) -> None:
        """Sums left[row, k] * right[k, column] over `steps`, and combines that with `target`."""
        kernel, columns, lanes = self.kernel, right.row_stride, self.lanes
        count = columns // lanes
        strip = lanes * math.ceil(count / math.ceil(count / self._tile_vectors))
        for top, height in tiles:
            for first, width in vectors(kernel, 0, columns, columns, strip):
                rows, places = range(height or 1), range(0, width or 1, lanes)
                cells = list(itertools.product(rows, places))
                empty = [kernel.constant(0, self.dtype, lanes)] * len(cells)
                with kernel.loop(0, steps, carry=empty) as (k, tile):
                    b, old = [right.read(k, first + at, lanes) for at in places], iter(tile)
                    factors = (left.read(top + row, k) for row in rows)
                    tile.update(multiply_add(a, x, next(old)) for a in factors for x in b)
                corner = replace(target, start=target.below(top).start + first)
                for (row, at), new in zip(cells, tile, strict=True):
                    corner.write(row, at, combine(new, corner.read(row, at, lanes), top + row))


class TileBlocks(Blocks):
    """Multiplies in tile registers, a square block of them at a time.

    Widths must be whole blocks. K is padded with zeros, up to at most `most_k` words.
    """

    def __init__(self, kernel: Builder, unit: TileUnit, most_k: int) -> None:
        super().__init__(kernel, FLOAT32, unit.side, unit.block, 2)
        self._unit, self._strip = unit, unit.side * unit.block
        self._sums = self.stack(self._strip, self._strip)
        self._turned = self.stack(self._strip, most_k, words=True)

    def configured(self) -> AbstractContextManager[None]:
        return self._unit.configured(self.kernel)

    def copy_down(self, target: Matrix, source: Matrix, rows: Index, columns: int) -> None:
        super().copy_down(target, source, rows, columns)
        words, side = self.words(rows), self._unit.side
        zero = self.kernel.constant(0, INT32, self.lanes)
        self.fill(target.below(words), (side - words % side) % side, columns, lambda *_: zero)

    def multiply(
        self,
        left: Matrix | Transposed,
        right: Matrix,
        tiles: Tiles,
        steps: Index,
        target: Matrix,
        combine: Combine = _added,
    ) -> None:
        kernel, side, adds = self.kernel, self._unit.side, combine is _added
        places, chunks = range(0, self._strip, side), (steps + (side - 1)) // side
        for top, _ in tiles:
            rows = left.below(top) if isinstance(left, Matrix) else self._turn(left, top, steps)
            for first in kernel.each(0, right.row_stride, self._strip):
                corner = replace(target, start=target.below(top).start + first)
                sums = corner if adds else self._sums
                self._block(rows, replace(right, start=right.start + first), chunks, sums, adds)
                for row in () if adds else kernel.each(0, self._strip):
                    for at in places:
                        new, old = (each.read(row, at, side) for each in (sums, corner))
                        corner.write(row, at, combine(new, old, top + row))

    def _block(self, left: Matrix, right: Matrix, chunks: Index, sums: Matrix, adds: bool) -> None:
        side = self._unit.side
        places = range(0, self._strip, side)
        self._unit.multiply(
            lambda down, k: left.tile(down * side, k * side),
            lambda across, k: right.tile(k * side, across * side),
            chunks,
            [[sums.tile(row, column) for column in places] for row in places],
            adds,
        )

    def _turn(self, left: Transposed, top: Index, steps: Index) -> Matrix:
        """A strip of the left operand as rows, which is the only way that a tile can take it."""
        side, (count,) = self._unit.side, self.kernel.unify(steps)
        for k in self.kernel.each(0, steps, side):
            for at in self.kernel.each(0, self._strip, side):
                columns = (left.matrix.read(k + n, top + at, side) for n in range(side))
                square = [select(count > k + n, each, 0) for n, each in enumerate(columns)]
                for n, row in enumerate(transpose(square, side)):
                    self._turned.write(at + n, k, row)
        return self._turned
