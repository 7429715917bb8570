"""Copies blocks of matrices to a kernel's stack, and multiplies them there.

What is multiplied is a *word*: a float, or a pair of bfloat16 that are neighbours along K. Blocks
are padded to whole vectors and tiles, and whatever the padding holds reaches only padding.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.transposition import transpose
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.iteration import vectors
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.operands import as_pairs, interleaved, multiply_add
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import INT32
from firebrick.runtime.sizes import ceil_div

SQUARE = 8  # the side of the tile that is transposed in registers

Range = tuple[Index, Index]
Read = Callable[[Index, Index, int | None], Value]
"""Takes a row, a column and a number of lanes."""
Tiles = Iterable[tuple[Index, int | None]]
"""A loop over a product's rows, which yields each tile's first row and its height."""
Combine = Callable[[Value, Value, Index], Value]
"""Takes new sums, the old values in their place and their row, and returns what to store."""


@dataclass(frozen=True)
class Matrix:
    memory: MemRef
    start: Index
    row_stride: int

    def read(self, row: Index, column: Index, lanes: int | None = None) -> Value:
        return self.memory.load(self.start + row * self.row_stride + column, lanes)

    def read_transposed(self, row: Index, column: Index) -> Value:
        return self.read(column, row)

    def write(self, row: Index, column: Index, value: Value) -> None:
        self.memory.store(self.start + row * self.row_stride + column, value)

    def prefetch(self, rows: int, columns: int) -> None:
        for row in range(rows):
            for column in range(0, columns, CACHE_LINE // self.memory.dtype.itemsize):
                self.memory.prefetch(self.start + (row * self.row_stride + column))

    def below(self, row: Index) -> "Matrix":
        """The submatrix that starts at `row`."""
        return replace(self, start=self.start + row * self.row_stride)


class Blocks:
    """Sums are in `dtype`, and a word holds `step` elements."""

    def __init__(
        self, kernel: Builder, dtype: np.dtype, lanes: int, tile_vectors: int, step: int
    ) -> None:
        self.kernel, self.dtype, self.lanes, self.step = kernel, dtype, lanes, step
        self._tile_vectors = tile_vectors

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
        left: Callable[[Index, Index], Value],
        right: Matrix,
        tiles: Tiles,
        steps: Index,
        target: Matrix,
        combine: Combine = lambda new, old, row: new + old,
    ) -> None:
        """Sums left(row, k) * right[k, column] over `steps`, and combines that with `target`."""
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
                    factors = (left(top + row, k) for row in rows)
                    tile.update(multiply_add(a, x, next(old)) for a in factors for x in b)
                corner = replace(target, start=target.below(top).start + first)
                for (row, at), new in zip(cells, tile, strict=True):
                    corner.write(row, at, combine(new, corner.read(row, at, lanes), top + row))
