"""The loops over queries and keys that attention's forward and backward kernels share.

A workgroup copies a group of queries to its stack, and then one block of keys and values after
another. Each panel of the group is scored against each block. Scores are kept transposed, with one
query in each lane, so the softmax needs no sum across lanes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.blocks import (
    SQUARE,
    Blocks,
    Matrix,
    Range,
    TileBlocks,
    Tiles,
)
from firebrick.compile.codegen.cpu.elementwise import across_lanes
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, Point, offset
from firebrick.compile.codegen.iteration import share, vectors
from firebrick.compile.codegen.keys import KeyRange, capped
from firebrick.compile.codegen.values import Index, Masked, Value, greatest, least, select
from firebrick.compile.ir.expressions import BFLOAT16, INT32, Expression, Load, loads
from firebrick.compile.ir.kernel import Attention, Past
from firebrick.runtime.sizes import bound, ceil_div, is_free

PANEL_BYTES = 128  # of one key's scores
NARROW_TILE_ROWS = 8  # where a panel has fewer vectors than the unit's tile
# A group has as many panels, and a block as many keys, as fit in this much stack. In less,
# as an MLIR export has, both shrink in proportion.
STACK_BYTES = 512 << 10
GROUP_PANELS, GROUP_COLUMNS = 8, 512
BLOCK_KEYS, BLOCK_BYTES = 72, 72 << 10

Group = tuple[Sequence[Index], Index]
"""The index of a head, and the number of one of its groups."""


def group_queries(width: int, value_width: int, dtype: np.dtype) -> int:
    """The most queries in a group, on any target.

    With no more than these, the backward pass writes each gradient once, and never reads it.
    """
    columns = ceil_div(max(width, value_width), 16) * 16
    return PANEL_BYTES // dtype.itemsize * min(GROUP_PANELS, max(GROUP_COLUMNS // columns, 1))


class Head:
    """A kernel's tiling and scratch, and its place in the loops.

    `group` is the current range of panels. The current panel has `own` queries from `first` on, and
    its padding repeats the last. The current block has `count` keys from `first_key` on.
    """

    def __init__(
        self,
        kernel: Builder,
        memories: MemRefs,
        main_op: Attention,
        unit: VectorUnit,
        most_queries: int,
        result: tuple[Load, int],
        *operands: Load,
    ) -> None:
        self.kernel, self.memories, self.main_op = kernel, memories, main_op
        self.result = result  # and its width; it has a row for each query
        self.dtype = dtype = main_op.query.dtype
        widths, shrinking = (main_op.width, main_op.value_width), STACK_BYTES // unit.stack_bytes
        fitting = max(group_queries(*widths, dtype) // shrinking, 1)
        self.lanes = lanes = min(unit.lanes(dtype), 1 << (fitting.bit_length() - 1))
        whole = min(ceil_div(bound(main_op.queries), lanes), fitting // lanes, unit.tile_vectors)
        self.panel = min(whole * lanes, PANEL_BYTES // dtype.itemsize)
        self.panels = ceil_div(main_op.queries, self.panel)
        self.is_ragged = is_free(main_op.queries) or main_op.queries % self.panel > 0
        most_panels = max(min(most_queries, fitting) // self.panel, 1)
        self.group_panels = min(most_panels, bound(self.panels))
        key_bytes = sum(ceil_div(x, lanes) * lanes for x in widths) * dtype.itemsize
        room = max(BLOCK_BYTES // shrinking // key_bytes, 1)
        operands += (main_op.past.key,) if main_op.past else ()
        stored = {x.buffer.dtype for x in (main_op.query, main_op.key, main_op.value, *operands)}
        self.blocks, self.tile_rows = self._multiplier(unit, stored == {BFLOAT16}, room)
        self.step = self.blocks.step
        most, multiple = min(room, BLOCK_KEYS), math.lcm(self.tile_rows, SQUARE)
        multiple = multiple if most >= multiple else self.tile_rows
        self.block = min(most // multiple, ceil_div(bound(main_op.usual_keys), multiple)) * multiple
        self.queries = self.transposed_stack(main_op.width)
        self.keys = self.blocks.stack(self.block, main_op.width // self.step, words=True)
        self.scores = self.blocks.stack(self.block + 1, self.panel)
        self.batch: Sequence[Index] = ()

    def _multiplier(self, unit: VectorUnit, is_bfloat16: bool, room: int) -> tuple[Blocks, int]:
        """How to multiply, and the rows of a tile. A block has `room` for so many keys."""
        widths, lanes = (self.main_op.width, self.main_op.value_width), self.lanes
        if is_bfloat16 and unit.tiles:
            strip = unit.tiles.side * unit.tiles.block
            if self.panel == strip <= room and not any(x % strip for x in widths):
                return TileBlocks(self.kernel, unit.tiles, BLOCK_KEYS // 2), strip
        step = 2 if is_bfloat16 and unit.dot and not any(x % 2 for x in widths) else 1
        rows = NARROW_TILE_ROWS if self.panel < lanes * unit.tile_vectors else unit.tile_rows
        tile_vectors = unit.tile_rows * unit.tile_vectors // rows
        return Blocks(self.kernel, self.dtype, lanes, tile_vectors, step), min(rows, room)

    def each_item(self, items: int, heads: int, matmuls: int) -> Iterator[Index]:
        """Loops over this workgroup's share of the items, which are the work of `heads`."""
        main_op = self.main_op
        work = heads * main_op.queries * main_op.usual_keys * matmuls * (main_op.width + 16) // 4
        for item in share(self.kernel, items, work):
            with self.blocks.configured():
                yield item

    def matrix(self, load: Load, batch: Sequence[Index] | None = None) -> Matrix:
        start = offset(load.address, [*(batch or self.batch), 0, 0])
        return Matrix(self.memories[load.buffer], start, load.address.strides[-2])

    def transposed_stack(self, width: int) -> Matrix:
        return self.blocks.stack(self.group_panels * width // self.step, self.panel, words=True)

    def words_down(self, rows: Matrix) -> Matrix:
        """Room for the words that pair a block's `rows`. Floats stay where they are."""
        if self.step == 1:
            return rows
        return self.blocks.stack(self.block // 2, self.panel, words=True)

    def start_group(self, current: Group, following: Group, groups: int) -> Index:
        """Packs one of `groups` even shares of a head's panels. Returns how many queries it has."""
        main_op, (self.batch, number) = self.main_op, current
        self.range = KeyRange(self.kernel, self.memories, main_op, self.batch)
        self.group: Range = number * self.panels // groups, (number + 1) * self.panels // groups
        self.following = following[0], following[1] * self.panels // groups * self.panel
        # A pair has no bits to spare for the scale, which then multiplies the scores.
        self.transpose(self.queries, main_op.query, main_op.width, scaled=self.step == 1)
        return least(self.group[1] * self.panel, main_op.queries) - self.group[0] * self.panel

    def each_panel(self) -> Iterator[Index]:
        """Loops over the group's panels, and yields their places in it."""
        queries = self.main_op.queries
        for number in self.kernel.each(*self.group):
            self.first = number * self.panel
            self.own = least(queries - self.first, self.panel) if self.is_ragged else self.panel
            self.place = number - self.group[0]
            yield self.place

    def transpose(self, target: Matrix, source: Load, width: int, *, scaled: bool = False) -> None:
        """Packs the group's rows of `source`, so that each panel has a query in each lane."""
        words, read = width // self.step, self.blocks.reading_words(self.matrix(source))

        def row(query: Index, column: Index, lanes: int | None) -> Value:
            value = read(self.first + self._inside(query), column, lanes)
            return value * self.main_op.scale if scaled else value

        for place in self.each_panel():
            columns = vectors(self.kernel, 0, words, words, self.blocks.side)
            self.blocks.copy_transposed(target.below(place * words), row, self.panel, columns)

    def _inside(self, query: Index) -> Index:
        return least(query, self.own - 1) if self.is_ragged else query

    @property
    def visible(self) -> Index:
        """How many keys the group can see."""
        return self._visible(self.group[1] * self.panel)

    def _visible(self, queries: Index) -> Index:
        rows, keys = self.tile_rows, self.range.end
        seen = (self.range.before + queries + (rows - 1)) // rows * rows
        return least(seen, keys) if self.main_op.causal else keys

    def each_block(self, end: Index) -> Iterator[None]:
        """Loops over the blocks of the first `end` keys, and copies each to the stack."""
        start = self.range.first_seen(self.group[0] * self.panel)
        for first_key in self.kernel.each(start, end, self.block):
            self.first_key, self.count = first_key, least(end - first_key, self.block)
            self.is_last_block = self.kernel.unify(end - first_key)[0] <= self.block
            self.copy_block(self.blocks.copy_along, self.keys, "key", self.main_op.width)
            yield

    def copy_block(self, copy: Callable[..., None], target: Matrix, name: str, width: int) -> None:
        """Copies the block's rows of the operand `name`: any from the cache, and then its own."""
        cached: Index = 0
        if past := self.main_op.past:
            cached = least(greatest(self.range.before - self.first_key, 0), self.count)
            copy(target, self.in_block(getattr(past, name)), cached, width)
        own = self.in_block(getattr(self.main_op, name)).below(cached - self.range.before)
        copy(target.below(cached), own, self.count - cached, width)

    def in_block(self, load: Load) -> Matrix:
        return self.matrix(load).below(self.first_key)

    def in_group(self, load: Load) -> Matrix:
        return self.matrix(load).below(self.group[0] * self.panel)

    def scored_panels(self) -> Iterator[tuple[Index, Index]]:
        """Loops over the panels that see some of the block, with `scores` computed for each.

        Yields the panel's place and how many keys it sees. The row after those is minus infinity.
        """
        kernel, main_op = self.kernel, self.main_op
        for place in self.each_panel():
            seen: Any = self.count
            if main_op.causal:
                seen = least(self._visible(self.first + self.panel) - self.first_key, seen)
            for _ in kernel.when(not main_op.causal or kernel.size(seen) > 0):
                for _ in kernel.when(main_op.bias is None or self._fill_bias(main_op.bias, seen)):
                    self._score(place, seen)
                    yield place, seen

    def _fill_bias(self, bias: Expression, seen: Index) -> Value:
        """Writes the bias into `scores`. Returns whether it leaves any key visible."""
        kernel, first = self.kernel, self.first_key
        if all(load.address.strides[-2] in (0, 1) for load in loads(bias)):
            for key in kernel.each(0, seen):
                self.scores.write(key, 0, self.across(bias, first + key))
        else:

            def row(query: Index, key: Index, lanes: int | None) -> Value:
                return self._at(bias, self._inside(query), key, -1, lanes)

            side = math.gcd(self.block, self.blocks.side)
            keys = vectors(kernel, first, first + seen, self.main_op.keys, side, masks=True)
            self.blocks.copy_transposed(self.scores.below(0 - first), row, self.panel, keys)
        with kernel.loop(0, seen, carry=[kernel.constant(0, INT32, self.panel)]) as (key, found):
            found.update([select(self.scores.read(key, 0, self.panel).ne(-math.inf), 1, found[0])])
        return across_lanes("bitwise_or", found[0]) > 0

    def _score(self, place: Index, seen: Index) -> None:
        kernel, main_op, scores = self.kernel, self.main_op, self.scores

        def finish(score: Value, bias: Value, _: Index) -> Value:
            score = score if self.step == 1 else score * main_op.scale
            score = capped(score, main_op.softcap)
            return score if main_op.bias is None else score + bias

        words = main_op.width // self.step
        queries = self.queries.below(place * words)
        tiles = self.key_tiles(seen, self._ahead)
        self.blocks.multiply(self.keys, queries, tiles, words, scores, finish)
        if main_op.causal:
            diagonal = self.range.before + self.first - self.first_key
            lanes = kernel.constant(range(self.panel), INT32, self.panel)
            for key in kernel.each(greatest(diagonal + 1, 0), seen):
                is_later = lanes < kernel.unify(key - diagonal)[0].cast(INT32)
                scores.write(key, 0, select(is_later, -math.inf, scores.read(key, 0, self.panel)))
            if window := self.range.window:
                for key in kernel.each(0, least(diagonal + (self.panel - window), seen)):
                    is_past = lanes >= kernel.unify(key - diagonal + window)[0].cast(INT32)
                    scores.write(
                        key, 0, select(is_past, -math.inf, scores.read(key, 0, self.panel))
                    )
        scores.write(seen, 0, kernel.constant(-math.inf, self.dtype, self.panel))

    def key_tiles(self, seen: Index, prefetch: Callable[[Index], None] | None = None) -> Tiles:
        """`prefetch` takes each tile's first key."""
        for top in self.kernel.each(0, seen, self.tile_rows):
            if prefetch:
                prefetch(top)
            yield top, self.tile_rows

    def _ahead(self, top: Index) -> None:
        """Prefetches a share of what will be copied next: a block, and after the last a group."""
        main_op, following = self.main_op, self.first_key + self.block
        batch, first = self.following

        def fetch(source: Attention | Past, row: Index) -> None:
            for load, width in (source.key, main_op.width), (source.value, main_op.value_width):
                here, there = self.matrix(load).below(row), self.matrix(load, batch)
                start = select(self.is_last_block, there.start, here.start)
                self.prefetch_keys(replace(here, start=start), width, top)

        own: Any = following - self.range.before
        if main_op.past:
            for _ in self.kernel.when(own < 0):
                fetch(main_op.past, following)
        for _ in self.kernel.when(not main_op.past or own >= 0):
            fetch(main_op, own)
        self.prefetch_queries(self.matrix(main_op.query, batch).below(first), main_op.width, top)
        self.prefetch_queries(self.in_group(self.result[0]), self.result[1], top)

    def prefetch_keys(self, block: Matrix, width: int, top: Index) -> None:
        """The group's panels divide the rows of each tile among them."""
        count = ceil_div(self.tile_rows, self.group_panels)
        block.below(top + self.place * count).prefetch(count, width)

    def prefetch_queries(self, group: Matrix, width: int, top: Index) -> None:
        """The tiles of the last block divide the rows of each panel among them."""
        tiles = ceil_div((bound(self.main_op.keys) - 1) % self.block + 1, self.tile_rows)
        count = min(ceil_div(self.panel, tiles), self.tile_rows)
        (row,) = self.kernel.unify(top // self.tile_rows * count)
        for _ in self.kernel.when(self.is_last_block & (row < self.panel)):
            group.below(self.place * self.panel + row).prefetch(count, width)

    def query_tiles(self) -> Tiles:
        """The panel's tiles, without those that hold only padding."""
        stop = self.own
        if self.is_ragged:
            whole = self.panel - self.panel % self.tile_rows
            stop = select(self.kernel.unify(stop)[0] > whole, self.panel, stop)
        return vectors(self.kernel, 0, stop, self.panel, self.tile_rows)

    def across(self, expression: Expression, key: Index = 0) -> Value:
        """The expression at one key, with a lane for each of the panel's queries."""
        return self._at(expression, 0, key, -2, self.own_lanes)

    @property
    def own_lanes(self) -> int:
        return Masked(self.panel, *self.kernel.unify(self.own)) if self.is_ragged else self.panel

    def _at(self, expression: Expression, query: Index, key: Index, axis: int, lanes: Any) -> Value:
        index = [*self.batch, self.first + query, key]
        value = Point(self.kernel, self.memories, index, axis, lanes).value(expression)
        return value.broadcast(lanes)

    def dropped(self, two_rows: Value, key: Index) -> Value:
        """Applies dropout to the rows of the block's `key` and of the next."""
        if (factor := self.main_op.dropout) is None:
            return two_rows
        first = self.first_key + key
        second = least(first + 1, self.main_op.keys - 1)
        return two_rows * self.across(factor, first).joined(self.across(factor, second))
