"""Chooses a matmul's register tiles, cache blocks and workgroups."""

import math
import operator
from dataclasses import dataclass

from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.values import Value
from firebrick.runtime.sizes import (
    always,
    bound,
    bounds,
)

MAX_TILE_ROWS = 8  # each may need a register for its address
MAX_K = 512
WIDEST_PANEL = 64  # on any target
# For a transposed left operand, whose cache lines (one for each k) the next tile reads again.
TRANSPOSED_K = 128
# A panel that is packed by plain copying stays in L1. Transposing wants longer runs of memory.
COPIED_PANEL_BYTES = 32 << 10
REREAD_BYTES = 256 << 10  # a left operand this small can be read again for every panel
# Small workgroups finish close together. That matters since a thread that waits over 10
# microseconds goes to sleep.
MULTIPLIES_PER_GROUP = 1 << 18
WANTED_GROUPS, FEWEST_GROUPS = 16, 4  # the thread count is not known until the brick runs
UNPACKED_ROWS, UNPACKED_BYTES = 32, 1 << 20
ROWS_PER_PACKING = 192  # packing a block takes about as long as multiplying ten rows by it
COLUMNS_PER_COPY = 64  # a packed left operand is packed again for each block of columns
ALIASING_BYTES = 4096  # rows that lie a multiple of this apart compete for one set of L1


@dataclass(frozen=True)
class Tiling:
    """A tile is `tile_rows` by one panel. A block is `block_tiles` by `block_columns`."""

    lanes: int
    vectors: int  # across a tile
    tile_rows: int  # of the first `tall_tiles`; the others have one fewer
    tall_tiles: int
    tiles: int
    block_tiles: int
    block_columns: int
    block_k: int
    prefetch_k: int  # steps of K between prefetches: the elements in a cache line
    packs_left: bool
    packs_right: bool
    groups: int

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


def choose_tiling(matrices: Matrices, unit: VectorUnit) -> Tiling:
    (batch, rows, columns, k_size), left = bounds([*matrices.shape, matrices.k_size]), matrices.left
    itemsize, lanes = matrices.dtype.itemsize, unit.lanes(matrices.dtype)
    across = _even_part(math.ceil(columns / lanes), unit.tile_vectors)
    panel, panels = lanes * across, math.ceil(columns / (lanes * across))
    # Tiles of nearly equal height: a short last one would wait on its own latency.
    tiles = math.ceil(rows / min(unit.tile_rows * unit.tile_vectors // across, MAX_TILE_ROWS))
    tile_rows = math.ceil(rows / tiles)

    # The rows of a panel that fit in a quarter of the stack. The packed operand and the partial
    # sums may each take that many.
    room = unit.stack_bytes // 4 // (panel * itemsize)
    most_k = min(TRANSPOSED_K if left.is_side_contiguous else MAX_K, room)
    packs_right = not _reads_in_place(matrices, panel * panels)
    if matrices.right.side.stride == 1 and packs_right:
        most_k = min(most_k, COPIED_PANEL_BYTES // (panel * itemsize))
    block_k = lanes * _even_part(math.ceil(k_size / lanes), most_k // lanes)

    # Splitting columns is free, while every block of rows packs the same panels again.
    multiplies = batch * rows * columns * k_size
    wanted = math.ceil(max(1, min(WANTED_GROUPS, multiplies // MULTIPLIES_PER_GROUP)) / batch)
    long_blocks = max(1, rows // ROWS_PER_PACKING)
    if left.is_side_contiguous:
        column_blocks = math.ceil(min(wanted, FEWEST_GROUPS) / long_blocks)
    else:
        left_bytes = min(rows * k_size * itemsize, left.buffer.byte_size)
        column_blocks = panels if left_bytes <= REREAD_BYTES else wanted
        if left.is_converted or _aliases(matrices):
            column_blocks = min(column_blocks, math.ceil(panels * panel / COLUMNS_PER_COPY))
    widest = min(room // max(block_k, tile_rows), math.ceil(panels / column_blocks))
    block_panels = _even_part(panels, widest)
    column_blocks = math.ceil(panels / block_panels)
    row_blocks = max(long_blocks, math.ceil(FEWEST_GROUPS / (batch * column_blocks)))
    block_tiles = math.ceil(tiles / min(row_blocks, math.ceil(wanted / column_blocks)))
    if k_size > block_k:
        block_tiles = _even_part(tiles, min(block_tiles, room // (tile_rows * block_panels)))
    return Tiling(
        lanes=lanes,
        vectors=across,
        tile_rows=tile_rows,
        tall_tiles=rows - tiles * (tile_rows - 1),
        tiles=tiles,
        block_tiles=block_tiles,
        block_columns=block_panels * panel,
        block_k=block_k,
        prefetch_k=CACHE_LINE // itemsize,
        packs_left=_packs_left(matrices, block_panels),
        packs_right=packs_right,
        groups=max(WANTED_GROUPS, multiplies // (64 * MULTIPLIES_PER_GROUP)),
    )


def _packs_left(matrices: Matrices, block_panels: int) -> bool:
    if (left := matrices.left).is_side_contiguous:
        return left.side.stride == 1 and (block_panels > 1 or left.is_converted)
    return left.is_k_contiguous and (left.is_converted or _aliases(matrices))


def _aliases(matrices: Matrices) -> bool:
    """Whether the left operand's rows evict each other, and are enough to repay a copy."""
    left, (_, rows, _) = matrices.left, matrices.shape
    pitch = left.side.address.strides[-1] * left.buffer.dtype.itemsize
    return (
        left.is_k_contiguous
        and bound(rows) > UNPACKED_ROWS
        and pitch != 0
        and pitch % ALIASING_BYTES == 0
    )


def _reads_in_place(matrices: Matrices, width: int) -> bool:
    """Whether to read the right operand unpacked.

    Packing does not pay for a few rows, but reading in place needs whole panels to lie inside the
    buffer.
    """
    (batch, rows, _), k_size, right = matrices.shape, matrices.k_size, matrices.right
    most_rows = MAX_TILE_ROWS if right.is_converted else UNPACKED_ROWS
    if right.side.stride != 1 or bound(right.k.stride or 0) <= 0 or bound(rows) > most_rows:
        return False
    end = right.at(batch - 1, width, k_size - 1) + (right.pair_gap or 0)
    assert not isinstance(end, Value)
    is_forward = all(always(stride, operator.ge, 0) for stride in right.batch.address.strides)
    is_inside = is_forward and bound(end) <= bound(right.buffer.size)
    return is_inside and bound(k_size) * width * right.buffer.dtype.itemsize <= UNPACKED_BYTES


def _even_part(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts that are at most `most`."""
    return math.ceil(total / math.ceil(total / most))
