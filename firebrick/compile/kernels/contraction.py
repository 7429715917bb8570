"""The matrix product, for any strides and sizes.

A workgroup takes a block of rows and columns. It packs the right operand into panels on its
stack, one register tile wide, and reads the left one in place by scalar broadcast. Each strip of
finished rows goes through the kernel's stores while it is still in cache.
"""

import itertools
import math
from dataclasses import dataclass, replace

from firebrick.compile.kernels.affine import reordered
from firebrick.compile.kernels.builder import Builder, Index, Value, fma, least, select
from firebrick.compile.kernels.evaluation import Memories, Point, offset
from firebrick.compile.kernels.expressions import Load, loads
from firebrick.compile.kernels.ir import Kernel, Product, reindex_stores, store_expressions
from firebrick.compile.kernels.iteration import share, unravel, vectors
from firebrick.compile.kernels.vector_unit import VectorUnit

PACKED_BYTES = 128 << 10  # of the right operand at a time; stays in any L2 cache
PARTIAL_BYTES = 128 << 10  # of sums that wait for the next block of depth
# A left operand this small can be read again for every panel, which then stays in L1.
REREAD_BYTES = 256 << 10
NARROW_PANELS = 1
PREFETCH_FROM_BYTES = 96 << 10  # smaller operands are likely to be in cache
CACHE_LINE = 64
MAX_DEPTH = 512
# Short groups end close together, and a worker that waits over 10 microseconds goes to sleep.
MULTIPLIES_PER_GROUP = 1 << 18
WANTED_GROUPS = 16  # the thread count is not known until the brick runs
DEPTH_UNROLL = 4


@dataclass(frozen=True)
class Tiling:
    lanes: int
    vectors: int  # across a tile
    tile_rows: int  # of the first `tall_tiles`; the others have one fewer
    tall_tiles: int
    tiles: int
    block_tiles: int
    block_columns: int
    block_depth: int
    groups: int

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


def choose_tiling(shape: tuple[int, ...], core: Product, unit: VectorUnit) -> Tiling:
    (batch, rows, columns), depth, dtype = shape, core.depth, core.left.dtype
    left_bytes = rows * depth * dtype.itemsize
    rereads_cheaply = left_bytes <= REREAD_BYTES and (
        core.left.address.strides[2] == 1 or left_bytes <= REREAD_BYTES // 16
    )
    lanes = unit.lanes(dtype)
    across = _even_part(math.ceil(columns / lanes), unit.tile_vectors)
    panel, panels = lanes * across, math.ceil(columns / (lanes * across))
    # Tiles of nearly equal height: a short last one would wait on its own latency.
    tiles = math.ceil(rows / min(unit.tile_rows * unit.tile_vectors // across, 8))
    tile_rows = math.ceil(rows / tiles)
    block_depth = lanes * _even_part(math.ceil(depth / lanes), MAX_DEPTH // lanes)
    multiplies = batch * rows * columns * depth
    wanted = math.ceil(max(1, min(WANTED_GROUPS, multiplies // MULTIPLIES_PER_GROUP)) / batch)
    # Splitting columns is free, while every block of rows packs the same panels again.
    fit = max(1, PACKED_BYTES // (block_depth * panel * dtype.itemsize))
    if rereads_cheaply:
        fit = NARROW_PANELS
    block_panels = _even_part(panels, min(fit, math.ceil(panels / wanted)))
    block_tiles = math.ceil(tiles / math.ceil(wanted / math.ceil(panels / block_panels)))
    if depth > block_depth:
        fit = PARTIAL_BYTES // (tile_rows * block_panels * panel * dtype.itemsize)
        block_tiles = _even_part(tiles, max(1, min(block_tiles, fit)))
    tall_tiles = rows - tiles * (tile_rows - 1)
    return Tiling(
        lanes,
        across,
        tile_rows,
        tall_tiles,
        tiles,
        block_tiles,
        block_panels * panel,
        block_depth,
        max(WANTED_GROUPS, multiplies // (64 * MULTIPLIES_PER_GROUP)),
    )


def _even_part(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts that are at most `most`."""
    return math.ceil(total / math.ceil(total / most))


def contraction(
    kernel: Builder, memories: Memories, spec: Kernel, core: Product, unit: VectorUnit
) -> None:
    _, row_stride, column_stride = spec.stores[0].target.address.strides
    if abs(row_stride) == 1 and abs(column_stride) != 1:
        spec, core = _transposed(spec, core)
    _Contraction(kernel, memories, spec, core, unit).emit()


def _transposed(spec: Kernel, core: Product) -> tuple[Kernel, Product]:
    """(AB)' = B'A', so that vectors run along the result's memory."""
    swap = (0, 2, 1)

    def turned(load: Load) -> Load:
        return replace(load, address=load.address.select_axes(swap))

    stores = reindex_stores(spec.stores, lambda address: address.select_axes(swap))
    core = Product(core.depth, turned(core.right), turned(core.left))
    return Kernel(reordered(spec.shape, swap), stores, core), core


class _Contraction:
    def __init__(
        self, kernel: Builder, memories: Memories, spec: Kernel, core: Product, unit: VectorUnit
    ) -> None:
        self.kernel, self.memories, self.spec, self.core = kernel, memories, spec, core
        self.dtype = core.left.dtype
        self.tiling = tiling = choose_tiling(spec.shape, core, unit)
        self.left, self.right = memories[core.left.buffer], memories[core.right.buffer]
        self.packed = kernel.stack(self.dtype, tiling.block_depth * tiling.block_columns)
        self.splits_depth = core.depth > tiling.block_depth
        strips = tiling.block_tiles if self.splits_depth else 1
        self.strip_size = tiling.tile_rows * tiling.block_columns
        self.sums = kernel.stack(self.dtype, strips * self.strip_size)

    def emit(self) -> None:
        kernel, tiling, depth = self.kernel, self.tiling, self.core.depth
        batch, _, columns = self.spec.shape
        row_blocks = math.ceil(tiling.tiles / tiling.block_tiles)
        blocks = (batch, row_blocks, math.ceil(columns / tiling.block_columns))
        work = self.spec.size * depth // 4
        for block in share(kernel, math.prod(blocks), work, most=tiling.groups):
            self.matrix, row_block, column_block = unravel(block, blocks)
            self.first_column = column_block * tiling.block_columns
            self.last_column = least(self.first_column + tiling.block_columns, columns)
            first_tile = row_block * tiling.block_tiles
            last_tile = least(first_tile + tiling.block_tiles, tiling.tiles)
            for start in kernel.each(0, depth, tiling.block_depth):
                stop = least(start + tiling.block_depth, depth)
                self._pack(start, stop)
                for tile in kernel.each(first_tile, last_tile):
                    strip = (tile - first_tile) * self.strip_size if self.splits_depth else 0
                    self.turn = (tile - first_tile) * (tiling.block_columns // tiling.panel)
                    self._strip(tile, strip, start, stop)

    def _strip(self, tile: Index, strip: Index, start: Index, stop: Index) -> None:
        """One tile's rows across the block: multiply, and store them once the depth is done."""
        kernel, tiling = self.kernel, self.tiling
        short = tiling.tile_rows - 1
        first_row = tile * short + least(tile, tiling.tall_tiles)
        last_row = (tile + 1) * short + least(tile + 1, tiling.tall_tiles)
        uneven = tiling.tall_tiles < tiling.tiles
        for _ in kernel.when(tile < tiling.tall_tiles if uneven else True):
            self._multiply(first_row, tiling.tile_rows, strip, start, stop)
        for _ in kernel.when(tile >= tiling.tall_tiles if uneven else False):
            self._multiply(first_row, short, strip, start, stop)
        for _ in kernel.when(stop >= self.core.depth):
            for row in kernel.each(first_row, last_row):
                sums = strip + (row - first_row) * tiling.block_columns - self.first_column
                ends = self.first_column, self.last_column
                for column, lanes in vectors(kernel, *ends, self.spec.shape[2], tiling.lanes):
                    total = self.sums.load(sums + column, lanes)
                    index = [self.matrix, row, column]
                    Point(kernel, self.memories, index, -1, lanes, total).run(self.spec.stores)

    def _multiply(
        self, first_row: Index, rows: int, strip: Index, start: Index, stop: Index
    ) -> None:
        kernel, tiling = self.kernel, self.tiling
        lanes, across = tiling.lanes, range(tiling.vectors)
        _, row_stride, depth_stride = self.core.left.address.strides
        left = offset(self.core.left.address, [self.matrix, first_row, start])
        zero = kernel.constant(0, self.dtype, lanes)
        unroll = math.gcd(self.core.depth, DEPTH_UNROLL)
        for column in kernel.each(0, self.last_column - self.first_column, tiling.panel):
            self._prefetch_right(self.turn + column // tiling.panel, stop)
            self._prefetch_stores(first_row, rows, self.first_column + column)
            panel = column * tiling.block_depth
            empty = [zero] * (rows * tiling.vectors)
            with kernel.loop(0, stop - start, unroll, carry=empty) as (first, tile):
                for k in (first + step for step in range(unroll)):
                    b = [
                        self.packed.load(panel + k * tiling.panel + v * lanes, lanes)
                        for v in across
                    ]
                    sums = []
                    for row in range(rows):
                        a = self.left.load(left + k * depth_stride + row * row_stride)
                        sums += [fma(a, b[v], tile[row * len(b) + v]) for v in across]
                    tile.update(sums)
            for number, total in enumerate(tile):
                row, v = divmod(number, tiling.vectors)
                at = strip + column + (row * tiling.block_columns + v * lanes)
                if isinstance(start, Value):
                    total = select(start > 0, total + self.sums.load(at, lanes), total)
                self.sums.store(at, total)

    def _prefetch_right(self, turn: Index, stop: Index) -> None:
        """Each tile asks for its share of the block that is packed next."""
        tiling, depth = self.tiling, self.core.depth
        _, depth_stride, column_stride = self.core.right.address.strides
        if depth * self.spec.shape[2] * self.dtype.itemsize < PREFETCH_FROM_BYTES:
            return
        line = CACHE_LINE // self.dtype.itemsize
        if depth_stride == 1:
            runs, run_stride, length = tiling.block_columns, column_stride, tiling.block_depth
        elif column_stride == 1:
            runs, run_stride, length = tiling.block_depth, depth_stride, tiling.block_columns
        else:
            return
        first = self._right_at(0, self.first_column + tiling.block_columns)
        if isinstance(stop, Value):
            first = select(stop < depth, self._right_at(stop, self.first_column), first)
        per_run = math.ceil(length / line)
        turns = tiling.block_tiles * tiling.block_columns // tiling.panel
        each = math.ceil(runs * per_run / turns)
        for number in self.kernel.each(turn * each, least(turn * each + each, runs * per_run)):
            self.right.prefetch(first + number // per_run * run_stride + number % per_run * line)

    def _prefetch_stores(self, first_row: Index, rows: int, column: Index) -> None:
        """Ask for what the stores will read and write, while the tile is multiplied."""
        for load in loads(*store_expressions(self.spec.stores)):
            _, row_stride, column_stride = load.address.strides
            is_large = load.buffer.byte_size >= PREFETCH_FROM_BYTES
            if is_large and load.indirect is None and row_stride and column_stride == 1:
                first = offset(load.address, [self.matrix, first_row, column])
                line = CACHE_LINE // load.dtype.itemsize
                for row, part in itertools.product(range(rows), range(0, self.tiling.panel, line)):
                    self.memories[load.buffer].prefetch(first + (row * row_stride + part))

    def _pack(self, start: Index, stop: Index) -> None:
        """packed[panel][k][column] = right[start + k][first_column + panel's first + column]"""
        kernel, tiling = self.kernel, self.tiling
        _, depth_stride, column_stride = self.core.right.address.strides
        columns, lanes = self.spec.shape[2], tiling.lanes
        if padding := -columns % tiling.panel:
            # Stale bytes past the last column could be slow to multiply.
            for _ in kernel.when(self.last_column >= columns):
                last_panel = self._packed_at(0, columns + padding - tiling.panel)
                for at in kernel.each(0, tiling.block_depth * tiling.panel, lanes):
                    self.packed.store(last_panel + at, kernel.constant(0, self.dtype, lanes))
        ends = self.first_column, self.last_column
        if depth_stride == 1 and column_stride != 1:
            side = min(lanes, 8)
            for column, width in vectors(kernel, *ends, columns, side):
                for k, height in vectors(kernel, start, stop, self.core.depth, side):
                    self._pack_transposed(start, k, height or 1, column, width or 1, side)
        else:
            for k in kernel.each(start, stop):
                for column, width in vectors(kernel, *ends, columns, lanes):
                    row = self.right.load(self._right_at(k, column), width, column_stride)
                    self.packed.store(self._packed_at(k - start, column), row)

    def _pack_transposed(
        self, start: Index, k: Index, height: int, column: Index, width: int, side: int
    ) -> None:
        stride = self.core.right.address.strides[2]
        source, target = self._right_at(k, column), self._packed_at(k - start, column)
        if height < side:
            rows = [self.right.load(source + i, width, stride) for i in range(height)]
        else:
            zero = self.kernel.constant(0, self.dtype, side)
            square = [self.right.load(source + i * stride, side) for i in range(width)]
            rows = _transpose(square + [zero] * (side - width))
        for i, row in enumerate(rows):
            self.packed.store(target + i * self.tiling.panel, row)

    def _right_at(self, k: Index, column: Index) -> Index:
        return offset(self.core.right.address, [self.matrix, k, column])

    def _packed_at(self, k: Index, column: Index) -> Index:
        panel, inside = self.tiling.panel, column - self.first_column
        return inside // panel * (panel * self.tiling.block_depth) + inside % panel + k * panel


def _transpose(rows: list[Value]) -> list[Value]:
    """Swap ever larger blocks between pairs of rows. Each shuffle is about one instruction."""
    side, rows, block = len(rows), list(rows), 1
    while block < side:
        low = [i if not i & block else side + i - block for i in range(side)]
        high = [i + block if not i & block else side + i for i in range(side)]
        for top in (i for i in range(side) if not i & block):
            a, b = rows[top], rows[top + block]
            rows[top], rows[top + block] = a.shuffle(b, low), a.shuffle(b, high)
        block *= 2
    return rows
