"""Matmuls and convolutions, for any strides and sizes.

A workgroup takes a block of rows and columns. It packs the right operand into panels on its stack,
one register tile wide, and reads the left one by scalar broadcast. The epilogue runs on each strip
of finished rows while that is still in cache.
"""

import math
from collections.abc import Callable, Sequence

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.elementwise import interleaving
from firebrick.compile.codegen.cpu.prefetching import Prefetcher, Stream
from firebrick.compile.codegen.cpu.tiling import MAX_TILE_ROWS, choose_tiling
from firebrick.compile.codegen.cpu.transposition import transpose
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.iteration import share, unravel, vectors
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.operands import Reader, multiply_add
from firebrick.compile.codegen.values import Index, Masked, Value, least, select
from firebrick.compile.ir.expressions import INT32, INT64
from firebrick.compile.ir.kernel import Kernel, Matmul, store_expressions
from firebrick.runtime.sizes import (
    bound,
    ceil_div,
    is_free,
    maximum,
    multiple_of,
)

K_UNROLL = 2

Broadcasts = Callable[[Index], list[Value]]
"""Takes a k within the block, and returns the left operand's element for each row of a tile."""


def matmul(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: Matmul, unit: VectorUnit
) -> None:
    matrices = Matrices.of(spec, main_op)
    paired = matrices.in_bf16_pairs() if unit.multiplies_bf16 else None
    _Matmul(kernel, memories, paired or matrices, unit).emit()


class _Matmul:
    """Emits one matmul. The current block is `first_column:last_column`, and `start:stop` of K."""

    def __init__(
        self, kernel: Builder, memories: MemRefs, matrices: Matrices, unit: VectorUnit
    ) -> None:
        self.kernel, self.memories, self.matrices = kernel, memories, matrices
        self.dtype, self.k_size = matrices.dtype, matrices.k_size
        self.word = self.dtype if matrices.left.pair_gap is None else INT32
        self.tiling = tiling = choose_tiling(matrices, unit)
        self.prefetcher = Prefetcher(memories, matrices, tiling)
        self.left, self.right = (
            Reader(memories[each.buffer], each, self.dtype)
            for each in (matrices.left, matrices.right)
        )
        size = tiling.block_k * tiling.block_columns
        self.packed = kernel.stack(self.word, size) if tiling.packs_right else None
        self.splits_k = bound(self.k_size) > tiling.block_k
        strips = tiling.block_tiles if self.splits_k else 1
        self.strip_size = tiling.tile_rows * tiling.block_columns
        self.sums = kernel.stack(self.dtype, strips * self.strip_size)
        size = tiling.block_k * MAX_TILE_ROWS
        self.packed_left = kernel.stack(self.word, size) if tiling.packs_left else None
        # A convolution's K runs over taps and channels. A table of offsets avoids nested loops.
        is_uneven = matrices.left.k.stride is None
        self.offsets = kernel.stack(INT64, tiling.block_k) if is_uneven else None

    def emit(self) -> None:
        kernel, tiling, k_size = self.kernel, self.tiling, self.k_size
        batch, rows, columns = self.matrices.shape
        tiles = ceil_div(rows, tiling.tile_rows) if is_free(rows) else tiling.tiles
        blocks = batch, ceil_div(tiles, tiling.block_tiles), ceil_div(columns, tiling.block_columns)
        work = batch * rows * columns * k_size // 4
        for block in share(kernel, math.prod(blocks), work, most=tiling.groups):
            self.matrix, row_block, column_block = unravel(block, blocks)
            self.first_column = column_block * tiling.block_columns
            self.last_column = least(self.first_column + tiling.block_columns, columns)
            first_tile = row_block * tiling.block_tiles
            last_tile = least(first_tile + tiling.block_tiles, tiles)
            for start in kernel.each(0, maximum(k_size, 1) if self.splits_k else 1, tiling.block_k):
                self.start, self.stop = start, least(start + tiling.block_k, k_size)
                if self.packed:
                    self._pack(self.packed)
                if self.offsets:
                    for k in kernel.each(self.start, self.stop):
                        (along,) = kernel.unify(self.matrices.left.k.at(k))
                        self.offsets.store(k - self.start, along)
                for tile in kernel.each(first_tile, last_tile):
                    self._strip(tile, tile - first_tile)

    def _strip(self, tile: Index, number: Index) -> None:
        """Multiplies one tile's rows by the block, and runs the epilogue after K's last block."""
        kernel, tiling = self.kernel, self.tiling
        strip = number * self.strip_size if self.splits_k else 0
        short = tiling.tile_rows - 1
        first_row = tile * short + least(tile, tiling.tall_tiles)
        last_row = (tile + 1) * short + least(tile + 1, tiling.tall_tiles)
        uneven = tiling.tall_tiles < tiling.tiles
        if is_free(rows := self.matrices.shape[1]):
            first_row, uneven = tile * tiling.tile_rows, False
            last_row = least(first_row + tiling.tile_rows, rows)
        for _ in kernel.when(tile < tiling.tall_tiles if uneven else True):
            self._multiply(first_row, tiling.tile_rows, number, strip)
        for _ in kernel.when(tile >= tiling.tall_tiles if uneven else False):
            self._multiply(first_row, short, number, strip)
        for _ in kernel.when(self.stop == self.k_size or self.stop >= kernel.size(self.k_size)):
            for row in kernel.each(first_row, last_row):
                self._store(row, strip + (row - first_row) * tiling.block_columns)

    def _store(self, row: Index, sums: Index) -> None:
        kernel, tiling, matrices = self.kernel, self.tiling, self.matrices
        overlaps = interleaving(store_expressions(matrices.epilogue), math.prod(matrices.shape)) > 1
        width = tiling.panel if overlaps else tiling.lanes
        ends = self.first_column, self.last_column
        for column, lanes in vectors(kernel, *ends, matrices.columns, width, masks=True):
            total = self.sums.load(sums + (column - self.first_column), lanes)
            index = matrices.index(self.matrix, row, column)
            Point(kernel, self.memories, index, -1, lanes, total).run(matrices.epilogue)

    def _multiply(self, first_row: Index, rows: int, number: Index, strip: Index) -> None:
        tiling, ahead, matrix = self.tiling, self.prefetcher, self.matrix
        broadcasts = self._broadcasts(first_row, rows)
        for column in self.kernel.each(0, self.last_column - self.first_column, tiling.panel):
            tile_number = (number * tiling.block_columns + column) // tiling.panel
            streams = [
                *ahead.next_block(matrix, self.first_column, self.stop, tile_number),
                *ahead.next_rows(matrix, first_row, self.start),
                *ahead.epilogue(matrix, first_row, self.first_column + column, self.stop),
            ]
            tile = self._tile(broadcasts, rows, column, streams)
            for place, total in enumerate(tile):
                row, v = divmod(place, tiling.vectors)
                at = strip + column + (row * tiling.block_columns + v * tiling.lanes)
                if isinstance(self.start, Value):
                    total = select(self.start > 0, total + self.sums.load(at, tiling.lanes), total)
                self.sums.store(at, total)

    def _tile(
        self, broadcasts: Broadcasts, rows: int, column: Index, streams: Sequence[Stream]
    ) -> list[Value]:
        """The microkernel: accumulates one register tile over the block's K."""
        kernel, tiling, length = self.kernel, self.tiling, self.stop - self.start
        unroll = math.gcd(multiple_of(self.k_size), tiling.block_k, K_UNROLL)
        gap = tiling.prefetch_k if streams else tiling.block_k
        panel, down = column * tiling.block_k, tiling.panel
        source = self.packed or self.right
        if not self.packed:
            right = self.matrices.right
            panel = right.at(self.matrix, self.first_column + column, self.start)
            (down,) = right.k.address.strides
        empty = [kernel.constant(0, self.dtype, tiling.lanes)] * (rows * tiling.vectors)
        with kernel.loop(0, length, gap, carry=empty) as (first, tile):
            for stream in streams:
                stream.prefetch(first // gap)
            with kernel.loop(first, least(first + gap, length), unroll, tile) as (
                step,
                sums,
            ):
                for k in (step + more for more in range(unroll)):
                    at, places = panel + k * down, range(0, tiling.panel, tiling.lanes)
                    row = [source.load(at + place, tiling.lanes) for place in places]
                    old = iter(sums)
                    sums.update(multiply_add(a, b, next(old)) for a in broadcasts(k) for b in row)
            tile.update(sums)
        return tile

    def _broadcasts(self, first_row: Index, rows: int) -> Broadcasts:
        left, packed = self.matrices.left, self.packed_left
        lanes, count = rows, self.matrices.shape[1]
        if is_free(count):  # the last tile repeats its last row
            firsts = [left.at(self.matrix, least(first_row + n, count - 1)) for n in range(rows)]
            lanes = Masked(rows, self.kernel.unify(count - first_row)[0])
        elif (stride := left.side.stride) is None:
            firsts = [left.at(self.matrix, first_row + row) for row in range(rows)]
        else:
            firsts = [left.at(self.matrix, first_row) + row * stride for row in range(rows)]

        def along(k: Index) -> Index:
            distance = self.offsets.load(k) if self.offsets else left.k.at(self.start + k)
            if left.is_side_contiguous:
                ahead = firsts[0] + CACHE_LINE // left.buffer.dtype.itemsize + distance
                for gap in {0, left.pair_gap or 0}:
                    self.left.memory.prefetch(ahead + gap)
            return distance

        def in_place(k: Index) -> list[Value]:
            distance = along(k)
            return [self.left.load(first + distance) for first in firsts]

        if packed is None:
            return in_place
        if not left.is_side_contiguous:
            return self._copied(packed, firsts)
        for k in self.kernel.each(0, self.stop - self.start):
            packed.store(k * MAX_TILE_ROWS, self.left.load(firsts[0] + along(k), lanes))
        return lambda k: [packed.load(k * MAX_TILE_ROWS + row) for row in range(rows)]

    def _copied(self, packed: MemRef, firsts: Sequence[Index]) -> Broadcasts:
        """Packs rows that are contiguous along K, converting a vector at a time."""
        tiling, along_k = self.tiling, self.matrices.left.k
        starts = range(0, len(firsts) * tiling.block_k, tiling.block_k)
        for k, lanes in vectors(self.kernel, self.start, self.stop, self.k_size, tiling.lanes):
            for first, start in zip(firsts, starts, strict=True):
                words = self.left.load(first + along_k.at(k), lanes, *along_k.address.strides)
                packed.store(k - self.start + start, words)
        return lambda k: [packed.load(k + start) for start in starts]

    def _pack(self, packed: MemRef) -> None:
        """packed[panel][k][column] = right[start + k][first_column + panel's first + column]"""
        kernel, tiling, right = self.kernel, self.tiling, self.matrices.right
        (stride,), columns, lanes = right.side.address.strides, self.matrices.columns, tiling.lanes
        if padding := -columns % tiling.panel:
            # Zero the padding, since stale bytes past the last column could be slow to multiply.
            for _ in kernel.when(kernel.size(self.last_column) >= kernel.size(columns)):
                last_panel = self._packed_at(self.start, columns + padding - tiling.panel)
                for at in kernel.each(0, tiling.block_k * tiling.panel, lanes):
                    packed.store(last_panel + at, kernel.constant(0, self.word, lanes))
        ends = self.first_column, self.last_column
        if right.is_k_contiguous and stride != 1:
            (step,) = right.k.address.strides
            for column, width in vectors(kernel, *ends, columns, lanes, masks=True):
                for k, height in vectors(kernel, self.start, self.stop, self.k_size, lanes):
                    source, target = right.at(self.matrix, column, k), self._packed_at(k, column)
                    last = width.active - 1 if isinstance(width, Masked) else lanes
                    starts = (source + least(i, last) * stride for i in range(width or 1))
                    runs = [self.right.load(start, height, step) for start in starts]
                    for i, row in enumerate(transpose(runs, lanes)):
                        packed.store(target + i * tiling.panel, row)
        else:
            for k in kernel.each(self.start, self.stop):
                for column, width in vectors(kernel, *ends, columns, lanes):
                    row = self.right.load(right.at(self.matrix, column, k), width, stride)
                    packed.store(self._packed_at(k, column), row)

    def _packed_at(self, k: Index, column: Index) -> Index:
        panel, inside = self.tiling.panel, column - self.first_column
        first = inside // panel * (panel * self.tiling.block_k)
        return first + inside % panel + (k - self.start) * panel
