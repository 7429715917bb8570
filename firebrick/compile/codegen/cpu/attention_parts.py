"""One token's attention, which is bound by memory: each key is read once, where it lies.

Vectors run along a key's width, and a few queries are multiplied with it while it is in registers.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.blocks import Matrix
from firebrick.compile.codegen.cpu.dots import lane_sums
from firebrick.compile.codegen.cpu.elementwise import across_lanes
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.elementary import exp_nonpositive
from firebrick.compile.codegen.evaluation import MemRefs, Point, offset
from firebrick.compile.codegen.iteration import unravel, vectors
from firebrick.compile.codegen.keys import KeyRange, capped, finite, larger
from firebrick.compile.codegen.values import Index, Value, fma, greatest, least, select
from firebrick.compile.ir.expressions import INT32, Load
from firebrick.compile.ir.kernel import Attention, AttentionParts, Columns, Kernel, Past
from firebrick.runtime.sizes import bound, ceil_div

# Short blocks keep the keys and the values streaming together, which memory serves faster.
BLOCK_KEYS = 16
TILE_SIDE = 4  # keys in a tile of scores, and vectors in a tile of sums


def parts(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: AttentionParts, unit: VectorUnit
) -> None:
    attention, count = main_op.attention, spec.shape[-1]
    items = kernel.each(0, spec.size)
    if not kernel.is_alone:
        key_work = (attention.queries + 1) * (attention.width + attention.value_width)
        kernel.groups = bound(spec.size)
        kernel.shared_work = spec.size // count * attention.usual_keys * key_work
        items = kernel.each(kernel.group(), spec.size, kernel.groups)
    for item in items:
        batch = unravel(item, spec.shape)
        softmax = _Softmax(kernel, memories, attention, unit, batch)
        for row in kernel.each(0, attention.queries):
            query = _computed(
                kernel, memories, main_op.query_formulas, [*batch, row], softmax.lanes
            )
            softmax.start(row, query)
        for _ in kernel.when(bool(main_op.key) and kernel.unify(batch[-1])[0].eq(count - 1)):
            for at, value in _computed(kernel, memories, main_op.key, [*batch, 0], softmax.lanes):
                softmax.matrix(attention.key).write(0, at, value)
        keys = KeyRange(kernel, memories, attention, batch)
        start, stop = keys.part(batch[-1], count)
        if past := attention.past:
            softmax.add(past, past.capacity, start, least(stop, keys.before), 0)
        own = greatest(start - keys.before, 0), stop - keys.before
        softmax.add(attention, bound(attention.keys), *own, keys.before)
        softmax.finish(main_op.output)


def _computed(
    kernel: Builder,
    memories: MemRefs,
    formulas: Sequence[Columns],
    row: Sequence[Index],
    lanes: int | None,
) -> Iterator[tuple[Index, Value]]:
    """Loops over the vectors of a row that has formulas, and yields each with its first column."""
    for each in formulas:
        for at, width in vectors(kernel, 0, each.count, each.count, lanes):
            value = Point(kernel, memories, [*row, at], -1, width).value(each.value)
            yield each.start + at, value.broadcast(width)


class _Softmax:
    """The sums of the values that have been seen so far, weighted relative to their row max."""

    def __init__(
        self,
        kernel: Builder,
        memories: MemRefs,
        attention: Attention,
        unit: VectorUnit,
        batch: Sequence[Index],
    ) -> None:
        self._kernel, self._memories, self._batch = kernel, memories, batch
        self._attention, self._dtype = attention, attention.query.dtype
        self.lanes, queries = unit.lanes(self._dtype), attention.queries
        most_rows = unit.tile_rows * unit.tile_vectors // TILE_SIDE
        self._tile_rows = ceil_div(queries, ceil_div(queries, most_rows))
        self._queries, self._sums = map(self._stack, (attention.width, attention.value_width))
        self._scores, self._totals, self._row_maxima = map(self._stack, (BLOCK_KEYS, self.lanes, 1))

    def matrix(self, load: Load) -> Matrix:
        start = offset(load.address, [*self._batch, 0, 0])
        return Matrix(self._memories[load.buffer], start, load.address.strides[-2])

    def start(self, row: Index, query: Iterator[tuple[Index, Value]]) -> None:
        for at, value in query:
            self._queries.write(row, at, value * self._attention.scale)
        for at, lanes in self._columns():
            self._sums.write(row, at, self._filled(0, lanes))
        self._totals.write(row, 0, self._filled(0, self.lanes))
        self._row_maxima.write(row, 0, self._filled(-math.inf, None))

    def add(
        self, source: Attention | Past, rows: int, start: Index, stop: Index, before: Index
    ) -> None:
        """Takes those of its `rows` from `start` to `stop`. `before` keys come before its row 0."""
        keys, values = self.matrix(source.key), self.matrix(source.value)

        def add_block(first: Index, count: Index) -> None:
            # Each half of the work prefetches what the other will read next.
            self._score(keys.below(first), count, values.below(first))
            self._weigh(before + first, count)
            self._accumulate(values.below(first), count, keys.below(first + BLOCK_KEYS))

        (rest,) = self._kernel.unify(greatest(stop - start, 0) % BLOCK_KEYS)
        for first in (
            self._kernel.each(start, stop - rest, BLOCK_KEYS) if rows >= BLOCK_KEYS else ()
        ):
            add_block(first, BLOCK_KEYS)
        for _ in self._kernel.when(rest > 0):
            add_block(stop - rest, rest)

    def finish(self, output: Load) -> None:
        attention = self._attention
        for row in self._kernel.each(0, attention.queries):
            total = across_lanes("add", self._totals.read(row, 0, self.lanes))
            reciprocal = 1 / select(total.eq(0), 1, total)
            for at, lanes in self._columns():
                self.matrix(output).write(row, at, self._sums.read(row, at, lanes) * reciprocal)
            self.matrix(attention.row_max).write(row, 0, self._row_maxima.read(row, 0))
            self.matrix(attention.reciprocal_sum).write(row, 0, reciprocal)

    def _score(self, keys: Matrix, count: Index, values: Matrix) -> None:
        kernel, lanes, width = self._kernel, self.lanes, self._attention.width
        is_whole, rest = isinstance(count, int), width % lanes

        def added(sums: Sequence[Value], at: Index, length: int) -> list[Value]:
            queries = [_padded(self._queries.read(row, at, length), lanes) for row in rows]
            return _added(sums, queries, (_padded(x.read(0, at, length), lanes) for x in tile))

        for key in kernel.each(0, count, TILE_SIDE):
            values.below(key).prefetch(TILE_SIDE, self._attention.value_width, is_due=True)
            # The last tile repeats the last key.
            steps = (n if is_whole else least(count - 1 - key, n) for n in range(TILE_SIDE))
            tile = [keys.below(key).below(n) for n in steps]
            for rows in self._tiles():
                empty = [self._filled(0, lanes)] * (len(rows) * TILE_SIDE)
                with kernel.loop(0, width - rest, lanes, carry=empty) as (at, sums):
                    sums.update(added(sums, at, lanes))
                totals = lane_sums(added(sums, width - rest, rest) if rest else sums)
                for n, row in enumerate(rows):
                    vector, lane = divmod(n * TILE_SIDE, lanes)
                    pair, picks = totals[vector : vector + 2], range(lane, lane + TILE_SIDE)
                    self._scores.write(row, key, pair[0].shuffle(pair[-1], picks))

    def _weigh(self, first: Index, count: Index) -> None:
        """Turns the block's scores into weights."""
        kernel, lanes, attention = self._kernel, self.lanes, self._attention
        places = range(0, BLOCK_KEYS, lanes)

        def score(row: Index, at: int) -> Value:
            value = capped(self._scores.read(row, at, lanes), attention.softcap)
            if attention.bias:
                point = Point(kernel, self._memories, [*self._batch, row, first + at], -1, lanes)
                value = value + point.value(attention.bias)
            if isinstance(count, int):
                return value
            is_inside = kernel.constant(range(at, at + lanes), INT32, lanes) < count.cast(INT32)
            return select(is_inside, value, -math.inf)

        for row in kernel.each(0, attention.queries):
            scores = [score(row, at) for at in places]
            highest = reduce(larger, scores)
            # A row max soon stops rising, so this branch keeps it off the usual path.
            for _ in kernel.when((highest > self._row_maxima.read(row, 0)).any()):
                self._rescale(row, across_lanes("maximum", highest))
            peak, total = finite(self._row_maxima.read(row, 0)), self._totals.read(row, 0, lanes)
            for at, each in zip(places, scores, strict=True):
                weights = exp_nonpositive(each - peak)
                self._scores.write(row, at, weights)
                total = total + weights
            self._totals.write(row, 0, total)

    def _rescale(self, row: Index, row_max: Value) -> None:
        correction = exp_nonpositive(self._row_maxima.read(row, 0).broadcast(self.lanes) - row_max)
        self._row_maxima.write(row, 0, row_max)
        self._totals.write(row, 0, self._totals.read(row, 0, self.lanes) * correction)
        for at, lanes in self._columns():
            self._sums.write(row, at, self._sums.read(row, at, lanes) * correction.lane(0))

    def _accumulate(self, values: Matrix, count: Index, next_keys: Matrix) -> None:
        kernel, lanes, width = self._kernel, self.lanes, self._attention.value_width
        for first, strip in vectors(kernel, 0, width, width, TILE_SIDE * lanes):
            length, ahead = strip or 1, replace(next_keys, start=next_keys.start + first)
            columns = [(first + at, min(lanes, length - at)) for at in range(0, length, lanes)]
            for rows in self._tiles():
                cells = list(itertools.product(rows, columns))
                old = [self._sums.read(row, *place) for row, place in cells]
                with kernel.loop(0, count, carry=old) as (key, sums):
                    ahead.below(key).prefetch(1, length, is_due=True)
                    weights = [self._scores.read(row, key) for row in rows]
                    sums.update(_added(sums, weights, (values.read(key, *x) for x in columns)))
                for (row, (at, _)), new in zip(cells, sums, strict=True):
                    self._sums.write(row, at, new)

    def _stack(self, columns: int) -> Matrix:
        stride = ceil_div(columns, self.lanes) * self.lanes
        return Matrix(self._kernel.stack(self._dtype, self._attention.queries * stride), 0, stride)

    def _columns(self) -> Iterator[tuple[Index, int]]:
        """Loops over the vectors of a value."""
        width = self._attention.value_width
        return ((at, n or 1) for at, n in vectors(self._kernel, 0, width, width, self.lanes))

    def _tiles(self) -> Iterator[list[Index]]:
        """Loops over the queries, and yields those that share a tile."""
        queries = self._attention.queries
        for top, height in vectors(self._kernel, 0, queries, queries, self._tile_rows):
            yield [top + row for row in range(height or 1)]

    def _filled(self, value: float, lanes: int | None) -> Value:
        return self._kernel.constant(value, self._dtype, lanes)


def _added(sums: Sequence[Value], rows: Sequence[Value], columns: Iterable[Value]) -> list[Value]:
    """Adds an outer product to a tile. The columns are loaded in turn, so one register will do."""
    new, count = list(sums), len(sums) // len(rows)
    for column, b in enumerate(columns):
        for row, a in enumerate(rows):
            new[row * count + column] = fma(b, a, sums[row * count + column])
    return new


def _padded(vector: Value, lanes: int) -> Value:
    """With zeros after its own lanes."""
    if (own := vector.lanes or 1) == lanes:
        return vector
    zeros = vector.kernel.constant(0, vector.dtype, own)
    return vector.shuffle(zeros, [min(lane, own) for lane in range(lanes)])
