"""One token's attention, which is bound by memory: each key is read once, where it lies.

Vectors run along a key's width, and a few queries are multiplied with it while it is in registers.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.blocks import Matrix, Read
from firebrick.compile.codegen.cpu.dots import lane_sums
from firebrick.compile.codegen.cpu.elementwise import across_lanes
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.elementary import exp_nonpositive
from firebrick.compile.codegen.evaluation import MemRefs, Point, offset
from firebrick.compile.codegen.iteration import unravel, vectors
from firebrick.compile.codegen.keys import KeyRange, capped, computed, finite
from firebrick.compile.codegen.values import Index, Value, fma, greatest, least, select
from firebrick.compile.ir.expressions import INT32, Expression, Load
from firebrick.compile.ir.kernel import Attention, AttentionParts, Kernel
from firebrick.runtime.sizes import bound, ceil_div

# Short blocks keep the keys and the values streaming together, which memory serves faster.
BLOCK_KEYS = 16
TILE_SIDE = 4  # keys in a tile of scores, and vectors in a tile of sums


def parts(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: AttentionParts, unit: VectorUnit
) -> None:
    attention = main_op.attention
    softmax, items = _Softmax(kernel, attention, unit), spec.size
    if not kernel.is_alone:
        key_work = (attention.queries + 1) * (attention.width + attention.value_width)
        kernel.groups = bound(items)
        kernel.shared_work = math.prod(spec.shape[:-1]) * attention.usual_keys * key_work
    for item in (
        kernel.each(0, items)
        if kernel.is_alone
        else kernel.each(kernel.group(), items, kernel.groups)
    ):
        _part(kernel, memories, main_op, softmax, unravel(item, spec.shape), spec.shape[-1])


def _part(
    kernel: Builder,
    memories: MemRefs,
    main_op: AttentionParts,
    softmax: "_Softmax",
    batch: list[Index],
    parts: int,
) -> None:
    attention = main_op.attention

    def matrix(load: Load) -> Matrix:
        start = offset(load.address, [*batch, 0, 0])
        return Matrix(memories[load.buffer], start, load.address.strides[-2])

    def reader(expression: Expression) -> Read:
        return lambda row, column, lanes: (
            Point(kernel, memories, [*batch, row, column], -1, lanes)
            .value(expression)
            .broadcast(lanes)
        )

    keys = KeyRange(kernel, memories, attention, batch)
    start, stop = keys.part(batch[-1], parts)
    for row in kernel.each(0, attention.queries):
        query = computed(kernel, memories, main_op.query_formulas, [*batch, row], softmax.lanes)
        softmax.start(row, query)
    for _ in kernel.when(bool(main_op.key) and kernel.unify(batch[-1])[0].eq(parts - 1)):
        for at, value in computed(kernel, memories, main_op.key, [*batch, 0], softmax.lanes):
            matrix(attention.key).write(0, at, value)
    softmax.bias = reader(attention.bias) if attention.bias else None
    if past := attention.past:
        softmax.add(matrix(past.key), matrix(past.value), start, least(stop, keys.before), 0)
    own = greatest(start - keys.before, 0), stop - keys.before
    softmax.add(matrix(attention.key), matrix(attention.value), *own, keys.before)
    softmax.finish(*map(matrix, (main_op.output, attention.row_max, attention.reciprocal_sum)))


class _Softmax:
    """The sums of the values that have been seen so far, weighted relative to their row max."""

    def __init__(self, kernel: Builder, attention: Attention, unit: VectorUnit) -> None:
        self._kernel, self._attention, self._dtype = kernel, attention, attention.query.dtype
        self.lanes, queries = unit.lanes(self._dtype), attention.queries
        most_rows = unit.tile_rows * unit.tile_vectors // TILE_SIDE
        self._tile_rows = ceil_div(queries, ceil_div(queries, most_rows))
        self._queries, self._sums = map(self._stack, (attention.width, attention.value_width))
        self.bias: Read | None = None
        self._scores, self._totals = self._stack(BLOCK_KEYS), self._stack(self.lanes)
        self._row_maxima, self._corrections = self._stack(1), self._stack(1)

    def _stack(self, columns: int) -> Matrix:
        stride = ceil_div(columns, self.lanes) * self.lanes
        return Matrix(self._kernel.stack(self._dtype, self._attention.queries * stride), 0, stride)

    def _columns(self, width: int) -> Iterator[tuple[Index, int]]:
        return ((at, n or 1) for at, n in vectors(self._kernel, 0, width, width, self.lanes))

    def _tiles(self) -> Iterator[list[Index]]:
        queries = self._attention.queries
        for top, height in vectors(self._kernel, 0, queries, queries, self._tile_rows):
            yield [top + row for row in range(height or 1)]

    def _filled(self, value: float, lanes: int | None) -> Value:
        return self._kernel.constant(value, self._dtype, lanes)

    def start(self, row: Index, query: Iterator[tuple[Index, Value]]) -> None:
        for at, value in query:
            self._queries.write(row, at, value * self._attention.scale)
        for at, lanes in self._columns(self._attention.value_width):
            self._sums.write(row, at, self._filled(0, lanes))
        self._totals.write(row, 0, self._filled(0, self.lanes))
        self._row_maxima.write(row, 0, self._filled(-math.inf, None))

    def add(self, keys: Matrix, values: Matrix, start: Index, stop: Index, before: Index) -> None:
        """Takes the rows from `start` to `stop`. `before` keys come before their row 0."""
        for first in self._kernel.each(start, stop, BLOCK_KEYS):
            (count,) = self._kernel.unify(least(stop - first, BLOCK_KEYS))
            # Each half of the work prefetches what the other will read next.
            self._score(keys.below(first), count, values.below(first))
            self._weigh(before + first, count)
            self._accumulate(values.below(first), count, keys.below(first + BLOCK_KEYS))

    def _score(self, keys: Matrix, count: Value, values: Matrix) -> None:
        kernel, lanes, width = self._kernel, self.lanes, self._attention.width
        whole = width - width % lanes

        def added(sums: list[Value], at: Index, n: int) -> list[Value]:
            queries = [_padded(self._queries.read(row, at, n), lanes) for row in rows]
            return _added(sums, queries, (_padded(keys.read(x, at, n), lanes) for x in tile))

        for key in kernel.each(0, count, TILE_SIDE):
            values.below(key).prefetch(TILE_SIDE, self._attention.value_width, is_due=True)
            tile = [least(key + n, count - 1) for n in range(TILE_SIDE)]
            for rows in self._tiles():
                empty = [self._filled(0, lanes)] * (len(rows) * TILE_SIDE)
                with kernel.loop(0, whole, lanes, carry=empty) as (at, sums):
                    sums.update(added(sums, at, lanes))
                totals = lane_sums(added(sums, whole, width - whole) if whole < width else sums)
                for n, row in enumerate(rows):
                    vector, at = divmod(n * TILE_SIDE, lanes)
                    pair = totals[vector : vector + 2]
                    self._scores.write(
                        row, key, pair[0].shuffle(pair[-1], range(at, at + TILE_SIDE))
                    )

    def _weigh(self, first: Index, count: Value) -> None:
        """Turns the block's scores into weights, and finds what rescales the earlier sums."""
        kernel, lanes = self._kernel, self.lanes
        places = range(0, BLOCK_KEYS, lanes)

        def score(row: Index, at: int) -> Value:
            value = capped(self._scores.read(row, at, lanes), self._attention.softcap)
            value = value + self.bias(row, first + at, lanes) if self.bias else value
            is_inside = kernel.constant(range(at, at + lanes), INT32, lanes) < count.cast(INT32)
            return select(is_inside, value, -math.inf)

        for row in kernel.each(0, self._attention.queries):
            scores, old = [score(row, at) for at in places], self._row_maxima.read(row, 0)
            highest = old.broadcast(lanes)
            for each in scores:
                highest = select(each > highest, each, highest)  # a NaN still reaches its weight
            new = across_lanes("maximum", highest)
            correction = exp_nonpositive(old.broadcast(lanes) - finite(new))
            total = self._totals.read(row, 0, lanes) * correction
            for at, each in zip(places, scores, strict=True):
                weights = exp_nonpositive(each - finite(new))
                self._scores.write(row, at, weights)
                total = total + weights
            self._totals.write(row, 0, total)
            self._row_maxima.write(row, 0, new)
            self._corrections.write(row, 0, correction.lane(0))

    def _accumulate(self, values: Matrix, count: Value, next_keys: Matrix) -> None:
        kernel, lanes, width = self._kernel, self.lanes, self._attention.value_width
        strip = TILE_SIDE * lanes
        for first, length in vectors(kernel, 0, width, width, strip):
            columns = [
                (first + at, min(lanes, (length or 1) - at)) for at in range(0, length or 1, lanes)
            ]
            ahead = replace(next_keys, start=next_keys.start + first)
            for rows in self._tiles():
                cells = list(itertools.product(rows, columns))
                old = [
                    self._sums.read(row, *at) * self._corrections.read(row, 0) for row, at in cells
                ]
                with kernel.loop(0, count, carry=old) as (key, sums):
                    ahead.below(key).prefetch(1, length or 1, is_due=True)
                    weights = [self._scores.read(row, key) for row in rows]
                    sums.update(_added(sums, weights, (values.read(key, *at) for at in columns)))
                for (row, (at, _)), new in zip(cells, sums, strict=True):
                    self._sums.write(row, at, new)

    def finish(self, output: Matrix, row_max: Matrix, reciprocal_sum: Matrix) -> None:
        for row in self._kernel.each(0, self._attention.queries):
            total = across_lanes("add", self._totals.read(row, 0, self.lanes))
            reciprocal = 1 / select(total.eq(0), 1, total)
            for at, lanes in self._columns(self._attention.value_width):
                output.write(row, at, self._sums.read(row, at, lanes) * reciprocal)
            row_max.write(row, 0, self._row_maxima.read(row, 0))
            reciprocal_sum.write(row, 0, reciprocal)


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
