"""Chooses a matmul's register tiles, cache blocks and workgroups.

A tile is compiled in. Blocks are computed from the sizes, so where those are free the kernel itself
runs the rules in `choose_blocks`. Fixed sizes have time for the search in `balancing`.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.evaluation import cost
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.values import Index, Value, greatest, least, select
from firebrick.compile.ir.kernel import store_expressions
from firebrick.runtime.format.quantized import GROUP
from firebrick.runtime.sizes import always, bound, is_free, limits

MAX_TILE_ROWS = 8  # each may need a register for its address
MAX_K = 512
WIDEST_PANEL = 64  # on any target
FREE_PANEL = 32  # for free columns, of which a call may have far fewer than the widest
# For a transposed left operand, whose cache lines (one for each k) the next tile reads again.
TRANSPOSED_K = 128
SHORT_K, SHORT_K_PANELS = 64, 6  # with so few of those lines, this many panels do not repay a copy
SHORTEST_RUN = 4 * MAX_TILE_ROWS  # of adjacent rows, so that most tiles are copied as vectors
DIRECT_COST, DIRECT_MULTIPLIES = 8, 1 << 16  # the longest epilogue, and the smallest matmul
# A panel that is packed by plain copying stays in L1. Transposing wants longer runs of memory.
COPIED_PANEL_BYTES = 32 << 10
REREAD_BYTES = 256 << 10  # a left operand this small can be read again for every panel
# Small workgroups finish close together. That matters since a thread that waits over 10
# microseconds goes to sleep.
MULTIPLIES_PER_GROUP = 1 << 18
WANTED_GROUPS, FEWEST_GROUPS = 16, 4  # the thread count is not known until the brick runs
# An IREE thread claims eight workgroups at once if every thread can have eight. With these many,
# few threads read long runs of the weights, and more take the workgroups one by one.
FREE_GROUPS, HEAVY_FREE_GROUPS, HEAVY_MULTIPLIES = 31, 63, 1 << 30
MOST_BLOCKS = 64  # that the sharing among threads asks for
UNPACKED_ROWS, UNPACKED_BYTES = 32, 1 << 20
ROWS_PER_PACKING = 192  # packing a block takes about as long as multiplying ten rows by it
COLUMNS_PER_COPY = 64  # a packed left operand is packed again for each block of columns
ALIASING_BYTES = 4096  # rows that lie a multiple of this apart compete for one set of L1
CROWDED_BYTES = 256  # and a multiple of this, for too few sets to hold a line for each k of a block
DOT_COLUMNS, DOT_K = 16, 768
DOT_VECTORS = 8  # the shortest K, in vectors, that repays the sums across lanes


class Form(Enum):
    """How a tile reads the right operand."""

    PACKED = auto()  # from panels on the stack
    IN_PLACE = auto()  # where it is, in vectors of columns
    DOTS = auto()  # where it is, in vectors along K
    REPACKED = auto()  # from panels that were packed before the call
    INTERLEAVED = auto()  # from those too, and summed in the order of DOTS, for the same bits


@dataclass(frozen=True)
class Tiling:
    """One variant of a matmul, for calls with `fewest_rows` to `most_rows`."""

    form: Form
    fewest_rows: int
    most_rows: int
    lanes: int
    vectors: int  # across a tile
    tile_rows: int
    short_rows: int  # the last few tiles have this many instead
    most_k: int  # in a block
    room: int  # the rows of a panel that the packed operand may take, and so may the partial sums
    prefetch_k: int  # steps of K between prefetches: the elements in a cache line

    @property
    def panel(self) -> int:
        return DOT_COLUMNS if self.form is Form.DOTS else self.lanes * self.vectors

    def tiles(self, rows: Any) -> tuple[Any, Any]:
        """How many tiles cover the rows, and how many of them are tall."""
        tiles = ceiling(rows, self.tile_rows)
        spare = (tiles * self.tile_rows - rows) // (self.tile_rows - self.short_rows)
        return tiles, greatest(tiles - spare, 0) if self.short_rows else tiles

    def spare_rows(self, height: int) -> int:
        """How many rows of a tile of this height may lie past the last, in any call."""
        most = 0
        for rows in range(self.fewest_rows, self.most_rows + 1)[: self.tile_rows**2]:
            tiles, tall = self.tiles(rows)
            if height == (self.tile_rows if tall == tiles else self.short_rows):
                most = max(most, tall * self.tile_rows + (tiles - tall) * self.short_rows - rows)
        return most


@dataclass(frozen=True)
class Blocks:
    """A block is `tiles` by `panels`, and is multiplied `k` steps at a time."""

    tiles: Index
    panels: Index
    k: Index


def choose_tilings(
    matrices: Matrices, unit: VectorUnit, *, is_repacked: bool = False
) -> list[Tiling]:
    """A variant for few rows, which do not repay packing, and one for more, as far as needed."""
    fewest, most = limits(matrices.shape[1])
    form, few = _unpacked_form(matrices, unit)
    ranges = [(form, fewest, min(few, most)), (Form.PACKED, max(few + 1, fewest), most)]
    ranges = [each for each in ranges if 0 < each[2] >= each[1]]
    tilings = [_tiling(matrices, unit, *each) for each in ranges]
    if not is_repacked:
        return tilings
    return [
        replace(
            _tiling(matrices, unit, Form.PACKED, fewest, most),
            form=Form.INTERLEAVED if form is Form.DOTS else Form.REPACKED,
            most_k=tiling.most_k,
        )
        for (form, fewest, most), tiling in zip(ranges, tilings, strict=True)
    ]


def _tiling(matrices: Matrices, unit: VectorUnit, form: Form, fewest: int, most: int) -> Tiling:
    itemsize, lanes = matrices.dtype.itemsize, unit.lanes(matrices.dtype)
    across = (
        unit.tile_vectors
        if form is Form.DOTS
        else vectors_across(matrices.columns, matrices.dtype, unit)
    )
    tallest = min(unit.tile_rows * unit.tile_vectors // across, MAX_TILE_ROWS)
    # Tiles of nearly equal height: a short last one would wait on its own latency. Two heights
    # that differ by two cover any number of rows but the fewest with at most one to spare.
    tile_rows = min(tallest, most) if fewest < most else _even_part(most, tallest)
    short_rows = max(tile_rows - (2 if fewest < most else 1), 0)

    panel_bytes = lanes * across * itemsize
    room = unit.stack_bytes // 4 // panel_bytes
    most_k = min(TRANSPOSED_K if matrices.left.is_side_contiguous else MAX_K, room)
    if form is Form.DOTS:
        most_k = DOT_K
    elif form is Form.PACKED and matrices.right.side.stride == 1 and not matrices.quantized:
        most_k = min(most_k, COPIED_PANEL_BYTES // panel_bytes)
    step = _k_step(matrices, lanes)
    most_k = min(most_k // step, math.ceil(bound(matrices.k_size) / step)) * step
    prefetch_k = CACHE_LINE // itemsize
    return Tiling(
        form, fewest, most, lanes, across, tile_rows, short_rows, most_k, room, prefetch_k
    )


def _k_step(matrices: Matrices, lanes: int) -> int:
    """A block's K is a multiple of this."""
    return GROUP if matrices.quantized else lanes


def choose_blocks(matrices: Matrices, tiling: Tiling, sizes: Sequence[Index]) -> Blocks:
    """`sizes` are the batch, the rows, the columns and K."""
    batch, rows, columns, k_size = (greatest(size, 1) for size in sizes)
    left, step, room = matrices.left, _k_step(matrices, tiling.lanes), tiling.room
    tiles, panels = ceiling(rows, tiling.tile_rows), ceiling(columns, tiling.panel)
    block_k = step * _even_part(ceiling(k_size, step), tiling.most_k // step)
    if tiling.form is Form.DOTS:
        return Blocks(tiles, 1, block_k)

    # Splitting columns is free, while every block of rows packs the same panels again.
    worth = batch * rows * columns * k_size // MULTIPLIES_PER_GROUP
    worth = greatest(least(worth, WANTED_GROUPS), least(worth // 64, MOST_BLOCKS))
    wanted = ceiling(greatest(worth, 1), batch)
    long_blocks = greatest(rows // ROWS_PER_PACKING, 1)
    if left.is_side_contiguous:
        column_blocks = ceiling(least(wanted, FEWEST_GROUPS), long_blocks)
    else:
        left_bytes = least(rows * k_size * matrices.dtype.itemsize, left.buffer.byte_size)
        column_blocks = either(left_bytes <= REREAD_BYTES, panels, wanted)
        if left.is_converted or _aliases(matrices, tiling):
            column_blocks = least(column_blocks, ceiling(panels * tiling.panel, COLUMNS_PER_COPY))
    widest = least(
        greatest(room // greatest(block_k, tiling.tile_rows), 1), ceiling(panels, column_blocks)
    )
    block_panels = _even_part(panels, widest)
    column_blocks = ceiling(panels, block_panels)
    row_blocks = greatest(long_blocks, ceiling(FEWEST_GROUPS, batch * column_blocks))
    block_tiles = ceiling(tiles, least(row_blocks, ceiling(wanted, column_blocks)))
    if bound(matrices.k_size) > tiling.most_k:
        fitting = _even_part(tiles, least(block_tiles, room // (tiling.tile_rows * block_panels)))
        block_tiles = either(k_size > block_k, fitting, block_tiles)
    return Blocks(block_tiles, block_panels, block_k)


def wanted_groups(multiplies: int, blocks: int) -> int:
    """A multiple of two threads' claims. A workgroup prefetches its own blocks, so it is long."""
    most = min(multiplies // (16 * MULTIPLIES_PER_GROUP), blocks)
    return max(most - most % WANTED_GROUPS, WANTED_GROUPS)


def direct_columns(matrices: Matrices, tiling: Tiling) -> int:
    """How many columns get their epilogue in a tile's registers, which repeats its code for each.

    These are the whole panels, if one pass over K completes their sums.
    """
    columns, k_size = matrices.columns, bound(matrices.k_size)
    is_one_pass = k_size <= tiling.most_k and matrices.left.pair_gap is None
    if tiling.form in (Form.DOTS, Form.INTERLEAVED) or is_free(columns) or not is_one_pass:
        return 0
    is_short = cost(*store_expressions(matrices.epilogue)) <= DIRECT_COST
    is_worthwhile = bound(math.prod(matrices.shape)) * k_size >= DIRECT_MULTIPLIES
    is_dense = all(each.target.address.strides[-1] == 1 for each in matrices.epilogue)
    return columns - columns % tiling.panel if is_short and is_worthwhile and is_dense else 0


def packs_left(matrices: Matrices, tiling: Tiling, block_panels: Any) -> bool:
    if tiling.form in (Form.DOTS, Form.INTERLEAVED):
        return False
    if (left := matrices.left).is_side_contiguous:
        rereads = SHORT_K_PANELS if tiling.most_k <= SHORT_K else 1
        has_runs = bound(left.side.shape[-1]) >= SHORTEST_RUN and not left.has_k_runs
        is_crowded = left.k.address.strides[-1] * left.buffer.dtype.itemsize % CROWDED_BYTES == 0
        pays = (has_runs or left.side.stride == 1) and is_crowded and block_panels > rereads
        return left.is_converted or pays
    return left.has_k_runs and (left.is_converted or _aliases(matrices, tiling))


def _aliases(matrices: Matrices, tiling: Tiling) -> bool:
    """Whether the left operand's rows evict each other, and are enough to repay a copy."""
    left = matrices.left
    pitch = left.side.address.strides[-1] * left.buffer.dtype.itemsize
    return (
        left.is_k_contiguous
        and tiling.most_rows > UNPACKED_ROWS
        and pitch != 0
        and pitch % ALIASING_BYTES == 0
    )


def vectors_across(columns: int, dtype: np.dtype, unit: VectorUnit) -> int:
    lanes = unit.lanes(dtype)
    most = min(unit.tile_vectors, FREE_PANEL // lanes) if is_free(columns) else unit.tile_vectors
    vectors = math.ceil(bound(columns) / lanes)
    # A wider tile with as many accumulators can save the padding of the last panel.
    fits = not (is_free(columns) or unit.tile_rows * unit.tile_vectors % (most + 1))
    is_exact = vectors % most and not vectors % (most + 1)
    return most + 1 if fits and is_exact else _even_part(vectors, most)


def _unpacked_form(matrices: Matrices, unit: VectorUnit) -> tuple[Form, int]:
    """How to read the right operand where it is, and up to how many rows that is faster."""
    left, right, lanes = matrices.left, matrices.right, unit.lanes(matrices.dtype)
    if matrices.quantized:
        return Form.PACKED, -1
    is_long = always(matrices.k_size, operator.ge, DOT_VECTORS * lanes)
    if left.is_k_contiguous and right.is_k_contiguous and is_long:
        # Each tile converts its operands again.
        converts = left.is_converted or right.is_converted
        # The shorter K is, the sooner the sums across lanes cost more than packing.
        most = min(MAX_TILE_ROWS + bound(matrices.k_size) // (2 * lanes), UNPACKED_ROWS)
        return Form.DOTS, 2 * unit.tile_rows if converts else most
    if _fits_in_place(matrices, lanes * vectors_across(matrices.columns, matrices.dtype, unit)):
        return Form.IN_PLACE, MAX_TILE_ROWS if right.is_converted else UNPACKED_ROWS
    return Form.PACKED, -1


def _fits_in_place(matrices: Matrices, panel: int) -> bool:
    """Whether whole panels of the right operand lie inside its buffer, and are few enough."""
    (batch, _, columns), k_size, right = matrices.shape, matrices.k_size, matrices.right
    if right.side.stride != 1 or bound(right.k.stride or 0) <= 0:
        return False
    width = panel * math.ceil(bound(columns) / panel)
    end = right.at(batch - 1, width, k_size - 1) + (right.pair_gap or 0)
    assert not isinstance(end, Value)
    strides = *right.batch.address.strides, *right.k.address.strides
    is_forward = all(always(stride, operator.ge, 0) for stride in strides)
    is_inside = is_forward and bound(end) <= bound(right.buffer.size)
    # Several large matrices come from memory, and only packing prefetches them.
    most = UNPACKED_BYTES if bound(batch) <= 1 else UNPACKED_BYTES // 2
    return is_inside and bound(k_size) * width * right.buffer.dtype.itemsize <= most


def ceiling(total: Index, each: Index) -> Index:
    return (total + (each - 1)) // each


def _even_part(total: Any, most: Any) -> Any:
    """The size of the fewest nearly equal parts that are at most `most`."""
    return ceiling(total, ceiling(total, most))


def either(condition: Value | bool, yes: Index, no: Index) -> Index:
    return select(condition, yes, no) if isinstance(condition, Value) else yes if condition else no
