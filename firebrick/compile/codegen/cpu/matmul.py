"""Matmuls and convolutions, for any strides and sizes.

A workgroup takes a block of rows and columns. It packs the right operand into panels on its stack,
one register tile wide, and reads the left one by scalar broadcast. Few rows do not repay packing,
and have a variant that reads both in place. A short epilogue runs on each tile's registers, and any
other on each strip of finished rows while that is still in cache.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.balancing import balanced
from firebrick.compile.codegen.cpu.dots import dot_products
from firebrick.compile.codegen.cpu.elementwise import interleaving
from firebrick.compile.codegen.cpu.packing import Packer, panel_start
from firebrick.compile.codegen.cpu.prefetching import Prefetcher, Span, Stream
from firebrick.compile.codegen.cpu.quantized.dequantizing import Dequantizer
from firebrick.compile.codegen.cpu.tiling import (
    FREE_GROUPS,
    HEAVY_FREE_GROUPS,
    HEAVY_MULTIPLIES,
    MAX_TILE_ROWS,
    Form,
    Tiling,
    ceiling,
    choose_blocks,
    choose_tilings,
    direct_columns,
    either,
    packs_left,
    wanted_groups,
)
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.iteration import (
    WORK_PER_GROUP,
    portion,
    unravel,
    vectors,
)
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.operands import Reader, multiply_add
from firebrick.compile.codegen.quantized import QuantizedWeight
from firebrick.compile.codegen.values import Index, Masked, Value, fma, greatest, least
from firebrick.compile.ir.expressions import INT32, INT64
from firebrick.compile.ir.kernel import Kernel, Matmul, store_expressions
from firebrick.runtime.sizes import bound, is_free, maximum, multiple_of

K_UNROLL = 2

Share = Callable[[Any], tuple[Index, Index]]
"""Takes the number of blocks, and returns this workgroup's range of them."""
Broadcasts = Callable[[Index], list[Value]]
"""Takes a k within the block, and returns the left operand's element for each row of a tile."""
Step = Callable[[Index, Sequence[Value]], list[Value]]
"""Takes a k within the block and a tile's sums, and returns them with that step's products."""


def matmul(
    kernel: Builder,
    memories: MemRefs,
    spec: Kernel,
    main_op: Matmul,
    unit: VectorUnit,
    spans: Sequence[Span] = (),
) -> None:
    """It prefetches `spans` as it goes, for the stages around it."""
    plain = Matrices.of(spec, main_op)
    matrices = (plain.in_bf16_pairs() if unit.dot else None) or plain
    panels = memories[main_op.panels.buffer] if main_op.panels else None
    tilings = choose_tilings(matrices, unit, is_repacked=bool(panels))
    rows = kernel.size(matrices.shape[1])
    applies: list[Any] = [True]
    if len(tilings) > 1:
        applies = [few := rows <= tilings[0].most_rows, ~few]
    for own in _workgroup(kernel, matrices):
        for tiling, condition in zip(tilings, applies, strict=True):
            for _ in kernel.when(condition):
                _Matmul(kernel, memories, matrices, plain, tiling, panels).emit(own, spans)


def _workgroup(kernel: Builder, matrices: Matrices) -> Iterator[Share]:
    """A branch for the workgroups that have work, so that the others choose no blocks."""
    multiplies = math.prod(matrices.shape) * matrices.k_size
    work = multiplies // 4
    if not is_free(multiplies):
        yield lambda count: portion(kernel, count, work, wanted_groups(multiplies, count))
        return
    most = HEAVY_FREE_GROUPS if bound(multiplies) >= HEAVY_MULTIPLIES else FREE_GROUPS
    groups = min(most, bound(work) // WORK_PER_GROUP)
    if kernel.is_alone or groups <= 1:
        yield lambda count: (0, count)
        return
    kernel.groups, kernel.shared_work = groups, work
    group, is_small = kernel.group(), kernel.size(work) < 2 * WORK_PER_GROUP

    def edge(number: Index, count: Index) -> Index:
        """Shares shrink evenly, so that threads take long runs first and finish close together."""
        left, whole = groups - number, groups * groups
        return (count * (whole - left * left) + whole // 2) // whole

    for _ in kernel.when(either(is_small, group, 0) < 1):
        yield lambda count: (edge(group, count), either(is_small, count, edge(group + 1, count)))


class _Matmul:
    """Emits one variant. The current block is `first_column:last_column`, and `start:stop` of K.

    `plain` is `matrices` before its K was taken in pairs. `repacked` has the right one's panels.
    """

    def __init__(
        self,
        kernel: Builder,
        memories: MemRefs,
        matrices: Matrices,
        plain: Matrices,
        tiling: Tiling,
        repacked: MemRef | None,
    ) -> None:
        self.kernel, self.memories, self.tiling = kernel, memories, tiling
        self.matrices, self.plain, self.panels = matrices, plain, repacked
        self.dtype, self.k_size = matrices.dtype, matrices.k_size
        self.left, self.right = self._readers(matrices)
        batch, self.rows, columns = matrices.shape
        sizes = batch, self.rows, columns, self.k_size
        most = bound(batch), tiling.most_rows, bound(columns), bound(self.k_size)
        largest = choose_blocks(matrices, tiling, most)
        if not (is_free(*sizes) or kernel.is_alone or 0 in sizes or tiling.form is Form.DOTS):
            largest = balanced(matrices, tiling, cast(int, largest.k))
        self.blocks = largest
        tiles, panels, block_k = largest.tiles, largest.panels, largest.k
        self.splits_k = most[3] > tiling.most_k
        # Within a fused loop there are no threads to divide blocks among, and stack is scarce.
        if is_free(*sizes) and not kernel.is_alone:
            self.blocks = choose_blocks(matrices, tiling, list(map(kernel.size, sizes)))
            tiles, panels = ceiling(most[1], tiling.tile_rows), ceiling(most[2], tiling.panel)
            block_k = tiling.most_k
        self.direct_columns = direct_columns(matrices, tiling)
        self.block_columns = self.blocks.panels * tiling.panel
        self.prefetcher = Prefetcher(memories, matrices, tiling, self.blocks)

        def stack(dtype: np.dtype, *factors: Any, each: int = 1) -> MemRef:
            return kernel.stack(dtype, min(math.prod(factors), tiling.room) * each)

        word = self.dtype if matrices.left.pair_gap is None else INT32
        strips = tiles if self.splits_k else 1
        self.sums = stack(self.dtype, strips, tiling.tile_rows, panels, each=tiling.panel)
        self.packed = self.packed_left = self.offsets = self.lane_sums = None
        if tiling.form is Form.INTERLEAVED:
            self.lane_sums = stack(self.dtype, tiling.lanes, tiling.tile_rows, each=tiling.panel)
        if tiling.form is Form.PACKED:
            # A spare row after each panel puts them in different sets of L1.
            spare = min(panels, tiling.room // tiling.tile_rows)
            rows: Any = min(block_k * panels, tiling.room) + spare
            self.packed = kernel.stack(word, rows * tiling.panel)
        if packs_left(matrices, tiling, largest.panels):
            self.packed_left = stack(word, tiling.most_k, each=MAX_TILE_ROWS)
        if matrices.left.k.stride is None:
            # A convolution's K runs over taps and channels. A table of offsets avoids nested loops.
            self.offsets = stack(INT64, tiling.most_k)

    def _readers(self, matrices: Matrices) -> list[Reader]:
        left, right = matrices.left, matrices.right
        return [
            Reader(self.memories[left.buffer], left, self.dtype),
            Reader(self.panels or self.memories[right.buffer], right, self.dtype),
        ]

    def emit(self, own: Share, spans: Sequence[Span]) -> None:
        self.spans = spans
        kernel, blocks, k_size = self.kernel, self.blocks, self.k_size
        batch, rows, columns = map(kernel.size, self.matrices.shape)
        self.tiles, self.tall_tiles = self.tiling.tiles(rows)
        counts = batch, ceiling(self.tiles, blocks.tiles), ceiling(columns, self.block_columns)
        for block in kernel.each(*own(math.prod(counts))):
            self.matrix, row_block, column_block = unravel(block, counts)
            self.first_column = column_block * self.block_columns
            self.last_column = least(self.first_column + self.block_columns, columns)
            first_tile = row_block * blocks.tiles
            last_tile = least(first_tile + blocks.tiles, self.tiles)
            for start in kernel.each(0, maximum(k_size, 1), blocks.k) if self.splits_k else [0]:
                self.start = start
                self.stop = least(start + blocks.k, k_size) if self.splits_k else k_size
                if self.packed:
                    self._pack(self.packed)
                if self.offsets:
                    for k in kernel.each(self.start, self.stop):
                        (along,) = kernel.unify(self.matrices.left.k.at(k))
                        self.offsets.store(k - self.start, along)
                for tile in kernel.each(first_tile, last_tile):
                    self._strip(tile, tile - first_tile)

    def _pack(self, packed: MemRef) -> None:
        layout = packed, self.tiling.panel, self.tiling.lanes, self.blocks.k + 1
        block = (self.first_column, self.last_column), (self.start, self.stop)
        if main_op := self.matrices.quantized:
            weight = QuantizedWeight.of(self.memories, main_op)
            Dequantizer(self.kernel, weight, main_op.transposed, *layout).pack(*block)
        else:
            Packer(self.kernel, self.right, *layout).pack(self.matrix, *block)

    def _strip(self, tile: Index, number: Index) -> None:
        """Multiplies one tile's rows by the block, and runs the epilogue after K's last block."""
        kernel, tiling, tall = self.kernel, self.tiling, self.tall_tiles
        strip = number * (tiling.tile_rows * self.block_columns) if self.splits_k else 0
        if self.splits_k and is_free(self.k_size):
            strip = either(kernel.size(self.k_size) > self.blocks.k, strip, 0)
        first_row, last_row = (
            n * tiling.short_rows + least(n, tall) * (tiling.tile_rows - tiling.short_rows)
            for n in (tile, tile + 1)
        )
        multiply = self._dots if tiling.form is Form.DOTS else self._multiply
        uneven = tall != self.tiles
        for _ in kernel.when(tile < tall if uneven else True):
            multiply(first_row, tiling.tile_rows, number, strip)
        for _ in kernel.when(tile >= tall if uneven else False):
            multiply(first_row, tiling.short_rows, number, strip)
        if self.direct_columns == self.matrices.columns:
            return
        rows = first_row, least(last_row, self.rows) if is_free(self.rows) else last_row
        for _ in kernel.when(not self.splits_k or self.stop >= kernel.size(self.k_size)):
            if self.matrices is not self.plain:
                for _ in kernel.when(kernel.size(self.plain.k_size % 2) > 0):
                    self._add_odd_step(rows, strip)
            for row in kernel.each(*rows):
                self._store(row, strip + (row - first_row) * self.block_columns)

    def _columns(self, lanes: int) -> Iterator[tuple[Index, int | None]]:
        """The block's columns whose sums wait on the stack."""
        first, last, direct = self.first_column, self.last_column, self.direct_columns
        first = greatest(first, direct) if direct else first
        return vectors(self.kernel, first, last, self.matrices.columns, lanes, masks=True)

    def _add_odd_step(self, rows: tuple[Index, Index], strip: Index) -> None:
        """Adds the last step of a K that does not divide into pairs."""
        (left, right), k = self._readers(self.plain), self.plain.k_size - 1
        (stride,) = right.operand.side.address.strides
        for column, lanes in self._columns(self.tiling.lanes):
            b = right.load(right.operand.at(self.matrix, column, k), lanes, stride)
            for row in self.kernel.each(*rows):
                at = strip + (row - rows[0]) * self.block_columns + (column - self.first_column)
                a = left.load(left.operand.at(self.matrix, row, k))
                self.sums.store(at, fma(a, b, self.sums.load(at, lanes)))

    def _store(self, row: Index, sums: Index) -> None:
        kernel, tiling, matrices = self.kernel, self.tiling, self.matrices
        overlaps = interleaving(store_expressions(matrices.epilogue), math.prod(matrices.shape)) > 1
        *outer, _ = matrices.index(self.matrix, row, 0)
        for column, lanes in self._columns(tiling.panel if overlaps else tiling.lanes):
            total = self.sums.load(sums + (column - self.first_column), lanes)
            Point(kernel, self.memories, [*outer, column], -1, lanes, total).run(matrices.epilogue)

    def _store_tile(self, first_row: Index, column: Index, tile: Sequence[Value]) -> None:
        """Runs the epilogue on a tile's registers."""
        kernel, tiling, matrices = self.kernel, self.tiling, self.matrices
        rows = len(tile) // tiling.vectors
        inside = rows - tiling.spare_rows(rows)
        for row in range(rows):
            for _ in kernel.when(row < inside or first_row + row < kernel.size(self.rows)):
                *outer, _ = matrices.index(self.matrix, first_row + row, 0)
                for v, total in enumerate(tile[row * tiling.vectors :][: tiling.vectors]):
                    at = [*outer, column + v * tiling.lanes]
                    Point(kernel, self.memories, at, -1, tiling.lanes, total).run(matrices.epilogue)

    def _keep(self, places: Sequence[Index], totals: Sequence[Value]) -> None:
        """Adds a block's sums to those of the blocks before it along K."""
        for _ in self.kernel.when(self.start > 0):
            for at, total in zip(places, totals, strict=True):
                self.sums.store(at, total + self.sums.load(at, total.lanes))
        for _ in self.kernel.when(self.start <= 0):
            for at, total in zip(places, totals, strict=True):
                self.sums.store(at, total)

    def _row_addresses(self, first_row: Index, rows: int) -> list[Index]:
        """The last tile may have more rows than are left, and then repeats the last."""
        left, inside = self.matrices.left, rows - self.tiling.spare_rows(rows)
        if (stride := left.side.stride) is None:
            firsts = [left.at(self.matrix, first_row + row) for row in range(inside)]
        else:
            firsts = [left.at(self.matrix, first_row) + row * stride for row in range(inside)]
        others = (least(first_row + row, self.rows - 1) for row in range(inside, rows))
        return firsts + [left.at(self.matrix, row) for row in others]

    def _dots(self, first_row: Index, rows: int, number: Index, strip: Index) -> None:
        tiling, right, count = self.tiling, self.matrices.right, self.matrices.columns
        firsts, k_range = self._row_addresses(first_row, rows), (self.start, self.stop)
        for column in self.kernel.each(self.first_column, self.last_column, tiling.vectors):
            columns = [column + n for n in range(tiling.vectors)]
            if count % tiling.vectors:
                columns = [least(each, count - 1) for each in columns]
            weights = [right.at(self.matrix, each) for each in columns]
            ahead = self.prefetcher.next_columns(self.matrix, column, self.stop, number)
            totals = dot_products(
                self.left, self.right, firsts, weights, k_range, tiling.lanes, ahead
            )
            first = strip + (column - self.first_column)
            self._keep([first + row * self.block_columns for row in range(rows)], totals)

    def _multiply(self, first_row: Index, rows: int, number: Index, strip: Index) -> None:
        tiling, ahead, matrix = self.tiling, self.prefetcher, self.matrix
        broadcasts = self._broadcasts(first_row, rows)
        for column in self.kernel.each(0, self.last_column - self.first_column, tiling.panel):
            tile_number = number * self.blocks.panels + column // tiling.panel
            if self.lane_sums:
                tile = self._interleaved_tile(broadcasts, rows, column, number)
            else:
                streams = [
                    *self._next_panel(column, number, tiling.prefetch_k),
                    *ahead.next_block(matrix, self.first_column, self.stop, tile_number),
                    *ahead.next_rows(matrix, first_row, self.start),
                    *ahead.spans(
                        self.spans, first_row, (self.first_column + column) // tiling.panel
                    ),
                    *ahead.epilogue(matrix, first_row, self.first_column + column, self.stop),
                ]
                tile = self._tile(broadcasts, rows, column, streams)
            is_direct = self._is_direct(column)
            for _ in self.kernel.when(is_direct):
                self._store_tile(first_row, self.first_column + column, tile)
            for _ in self.kernel.when(either(is_direct, 0, 1) > 0):
                across = range(0, tiling.panel, tiling.lanes)
                places = (row * self.block_columns + at for row in range(rows) for at in across)
                self._keep([strip + column + place for place in places], tile)

    def _is_direct(self, column: Index) -> Value | bool:
        if self.direct_columns in (0, self.matrices.columns):
            return self.direct_columns > 0
        return self.first_column + column < self.direct_columns

    def _tile(
        self, broadcasts: Broadcasts, rows: int, column: Index, streams: Sequence[Stream]
    ) -> list[Value]:
        """The microkernel: accumulates one register tile over the block's K."""
        kernel, tiling, length = self.kernel, self.tiling, self.stop - self.start
        # With free rows a call has two short tiles at most, which would not repay longer code.
        is_rare = is_free(self.rows) and rows < tiling.tile_rows
        unroll = K_UNROLL if is_free(self.k_size) or not self.k_size % K_UNROLL else 1
        unroll = 1 if is_rare else unroll
        gap: Index = tiling.prefetch_k if streams else tiling.most_k
        if streams and all(isinstance(stream.rounds, Value) for stream in streams):
            gap = either(sum(stream.rounds for stream in streams) > 0, gap, tiling.most_k)
        advance = self._stepping(broadcasts, column)

        def steps(first: Index, last: Index, count: int, tile: Sequence[Value]) -> list[Value]:
            with kernel.loop(first, last, count, tile) as (step, sums):
                for more in range(count):
                    sums.update(advance(step + more, sums))
            return sums

        empty = [kernel.constant(0, self.dtype, tiling.lanes)] * (rows * tiling.vectors)
        has_rest = bool(self.k_size % unroll)
        whole = length - length % unroll if has_rest else length
        with kernel.loop(0, whole, gap, carry=empty) as (first, tile):
            for stream in streams:
                stream.prefetch(first // tiling.prefetch_k)
            tile.update(steps(first, least(first + gap, whole), unroll, tile))
        return steps(whole, length, 1, tile) if has_rest else tile

    def _interleaved_tile(
        self, broadcasts: Broadcasts, rows: int, column: Index, number: Index
    ) -> list[Value]:
        """The sums of `dot_products`: each of its lanes takes a pass, and neighbours are added."""
        kernel, lanes, partial_sums = self.kernel, self.tiling.lanes, self.lane_sums
        assert partial_sums
        advance, count = self._stepping(broadcasts, column), rows * self.tiling.vectors
        empty, length = [kernel.constant(0, self.dtype, lanes)] * count, self.stop - self.start
        (stream,) = self._next_panel(column, number, 1)
        for lane in kernel.each(0, lanes):
            with kernel.loop(0, length // lanes, carry=empty) as (step, sums):
                stream.prefetch(lane * (length // lanes) + step)
                sums.update(advance(step * lanes + lane, sums))
            for place, total in enumerate(sums):
                partial_sums.store((place * lanes + lane) * lanes, total)
        for at in kernel.each(0, count * lanes * lanes, lanes * lanes):
            terms = [partial_sums.load(at + lane * lanes, lanes) for lane in range(lanes)]
            while len(terms) > 1:
                terms = list(map(operator.add, terms[::2], terms[1::2]))
            partial_sums.store(at, terms[0])
        return [partial_sums.load(place * lanes * lanes, lanes) for place in range(count)]

    def _stepping(self, broadcasts: Broadcasts, column: Index) -> Step:
        tiling, right, down = self.tiling, self.matrices.right, self.tiling.panel
        source = self.packed or self.panels or self.right
        if self.packed:
            first = column * (self.blocks.k + 1)
        elif self.panels:
            first = self._panel_start(column) + self.start * down
        else:
            first = right.at(self.matrix, self.first_column + column, self.start)
            (down,) = right.k.address.strides

        def advance(k: Index, sums: Sequence[Value]) -> list[Value]:
            at, old = first + k * down, iter(sums)
            row = [source.load(at + n, tiling.lanes) for n in range(0, tiling.panel, tiling.lanes)]
            if self.panels and self.panels.dtype == INT32 and right.pair_gap is None:
                row = [words.bitcast(self.dtype) for words in row]
            return [multiply_add(a, b, next(old)) for a in broadcasts(k) for b in row]

        return advance

    def _panel_start(self, column: Index) -> Index:
        sizes = self.matrices.columns, self.k_size, self.tiling.panel
        return panel_start(*sizes, self.matrix, self.first_column + column)

    def _next_panel(self, column: Index, number: Index, steps: int) -> list[Stream]:
        if not self.panels:
            return []
        first = self._panel_start(column)
        return self.prefetcher.next_panel(self.panels, first, self.stop, number, steps)

    def _broadcasts(self, first_row: Index, rows: int) -> Broadcasts:
        left, packed = self.matrices.left, self.packed_left
        firsts, lanes = self._row_addresses(first_row, rows), rows
        if is_free(self.rows):
            lanes = Masked(rows, self.kernel.unify(self.rows - first_row)[0])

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
        # A convolution's rows run over taps and channels, and a tile may have some of two taps.
        apart: Any = 0
        if left.side.stride is None:
            apart = sum(
                abs(x) for x in self.kernel.unify(*(b - a - 1 for a, b in pairwise(firsts)))
            )
        for _ in self.kernel.when(apart < 1):
            for k in self.kernel.each(0, self.stop - self.start):
                packed.store(k * MAX_TILE_ROWS, self.left.load(firsts[0] + along(k), lanes))
        for _ in self.kernel.when(apart > 0):
            for k in self.kernel.each(0, self.stop - self.start):
                for row, word in enumerate(in_place(k)):
                    packed.store(k * MAX_TILE_ROWS + row, word)
        return lambda k: [packed.load(k * MAX_TILE_ROWS + row) for row in range(rows)]

    def _copied(self, packed: MemRef, firsts: Sequence[Index]) -> Broadcasts:
        """Packs rows that are contiguous along K, converting a vector at a time."""
        tiling, along_k = self.tiling, self.matrices.left.k
        starts = range(0, len(firsts) * tiling.most_k, tiling.most_k)
        k_range = self.start, self.stop, self.k_size
        # Where K has several axes, no vector may cross the end of the last.
        width = math.gcd(tiling.lanes, multiple_of(along_k.shape[-1]) if self.offsets else 0)
        for k, lanes in vectors(self.kernel, *k_range, width if width > 1 else None, masks=True):
            distance = self.offsets.load(k - self.start) if self.offsets else along_k.at(k)
            for first, start in zip(firsts, starts, strict=True):
                words = self.left.load(first + distance, lanes, along_k.address.strides[-1])
                packed.store(k - self.start + start, words)
        return lambda k: [packed.load(k + start) for start in starts]
