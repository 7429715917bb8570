"""Attention that never holds more than a block of scores (after Dao and others, FlashAttention).

A panel of queries is scored against one block of keys at a time. Scores are kept transposed, with
one query in each lane, so the softmax needs no sum across lanes. Keys and values are read in place.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.elementwise import across_lanes
from firebrick.compile.codegen.cpu.transposition import transpose
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.elementary import exp_nonpositive
from firebrick.compile.codegen.evaluation import MemRefs, Point, offset
from firebrick.compile.codegen.iteration import share, unravel, vectors
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Masked, Value, fma, least, select
from firebrick.compile.ir.expressions import INT32, Expression, Load, loads
from firebrick.compile.ir.kernel import Attention, AttentionGradients, AttentionOutput, Kernel
from firebrick.runtime.sizes import bound, bounds, ceil_div, is_free

PANEL_QUERIES = 32
BLOCK_KEYS = 64
TILE_ROWS = 8
SQUARE = 8  # the side of the tile that is transposed in registers
WIDE_HEAD = 256  # for wider heads a panel is one vector, to save stack

Range = tuple[Index, Index]
Read = Callable[[Index, Index, int | None], Value]
"""Takes a row, a column and a number of lanes."""
Write = Callable[[Index, Index, Value], None]


class _Matrix:
    def __init__(self, memory: MemRef, start: Index, row_stride: int) -> None:
        self._memory, self._start, self._row_stride = memory, start, row_stride

    def read(self, row: Index, column: Index, lanes: int | None = None) -> Value:
        return self._memory.load(self._start + row * self._row_stride + column, lanes)

    def read_transposed(self, row: Index, column: Index, lanes: None = None) -> Value:
        return self.read(column, row)

    def write(self, row: Index, column: Index, value: Value) -> None:
        self._memory.store(self._start + row * self._row_stride + column, value)

    def add(self, row: Index, column: Index, value: Value) -> None:
        self.write(row, column, self.read(row, column, value.lanes) + value)

    def read_pair(self, row: Index, lanes: int) -> Value:
        """Two rows as one vector, so that their exponentials overlap in the pipeline.

        After an odd number of keys, the second row is padding.
        """
        return _joined(self.read(row, 0, lanes), self.read(row + 1, 0, lanes))

    def write_pair(self, row: Index, pair: Value) -> None:
        for number, half in enumerate(_split_pair(pair)):
            self.write(row + number, 0, half)

    def below(self, row: Index) -> "_Matrix":
        """The submatrix that starts at `row`."""
        return _Matrix(self._memory, self._start + row * self._row_stride, self._row_stride)


class _Head:
    """The tiling, scratch and loops that the forward and backward kernels share.

    Row 0 of `scores` belongs to the first key of the current block.
    """

    def __init__(
        self, kernel: Builder, memories: MemRefs, main_op: Attention, unit: VectorUnit
    ) -> None:
        self.kernel, self.memories, self.main_op = kernel, memories, main_op
        self.dtype = main_op.query.dtype
        self.lanes = unit.lanes(self.dtype)
        is_wide = max(bounds([main_op.width, main_op.value_width])) > WIDE_HEAD
        accumulators = unit.tile_rows * unit.tile_vectors
        self.tile_rows = min(TILE_ROWS, accumulators // 2)
        self.tile_vectors = accumulators // self.tile_rows
        most = self.lanes * (1 if is_wide else self.tile_vectors)
        self.panel = min(bound(main_op.queries), PANEL_QUERIES, most)
        self.panels = ceil_div(main_op.queries, self.panel)
        self.block = BLOCK_KEYS + -BLOCK_KEYS % math.lcm(self.tile_rows, SQUARE)
        self.packed = self.stack(main_op.width, self.panel)
        self.scores = self.stack(self.block + 1, self.panel)
        self.batch: Sequence[Index] = ()

    def work(self, spec: Kernel, matmuls: int) -> int:
        main_op = self.main_op
        return spec.size * main_op.queries * main_op.keys * matmuls * (main_op.width + 16) // 4

    def stack(self, rows: int, columns: int) -> _Matrix:
        stride = ceil_div(bound(columns), self.lanes) * self.lanes
        return _Matrix(self.kernel.stack(self.dtype, rows * stride), 0, stride)

    def matrix(self, load: Load) -> _Matrix:
        start = offset(load.address, [*self.batch, 0, 0])
        return _Matrix(self.memories[load.buffer], start, load.address.strides[-2])

    def start_panel(self, number: Index) -> None:
        """Packs panel `number` of the queries, scaled and transposed.

        The last panel overlaps the one before it, so `own` is the range of rows that this one must
        write. Free queries may be too few for that, so their last panel is padded instead.
        """
        main_op = self.main_op
        if is_free(main_op.queries):
            self.first = number * self.panel
            self.own: Range = 0, least(main_op.queries - self.first, self.panel)
        else:
            self.first = least(number * self.panel, main_op.queries - self.panel)
            self.own = number * self.panel - self.first, self.panel
        query = self.matrix(main_op.query).below(self.first)
        self.pack(
            lambda *at: query.read(*at) * main_op.scale,
            self.packed,
            (0, main_op.width),
            main_op.width,
        )

    def blocks(self) -> Iterator[Range]:
        """Loops over the blocks of keys that the panel can see, with `scores` computed for each."""
        kernel, main_op, rows = self.kernel, self.main_op, self.tile_rows
        end: Index = main_op.keys
        if main_op.causal:
            end = least((self.first + (self.panel + rows - 1)) // rows * rows, main_op.keys)
        for start in kernel.each(0, end, self.block):
            keys = start, least(start + self.block, end)
            scores = self.scores.below(0 - start)
            for _ in kernel.when(
                main_op.bias is None or self._fill_bias(main_op.bias, scores, keys)
            ):
                self._score(scores, keys)
                yield keys

    def _fill_bias(self, bias: Expression, scores: _Matrix, keys: Range) -> Value:
        """Writes the bias into `scores`. Returns whether it leaves any key visible."""
        kernel = self.kernel
        if all(load.address.strides[-2] in (0, 1) for load in loads(bias)):
            for key in kernel.each(*keys):
                scores.write(key, 0, self.at(bias, 0, key, -2, self.panel))
        else:
            size = self.main_op.keys
            self.pack(lambda q, k, n: self.at(bias, q, k, -1, n), scores, keys, size, masks=True)
        with kernel.loop(*keys, carry=[kernel.constant(0, INT32, self.panel)]) as (key, seen):
            seen.update([select(scores.read(key, 0, self.panel).ne(-math.inf), 1, seen[0])])
        return across_lanes("bitwise_or", seen[0]) > 0

    def _score(self, scores: _Matrix, keys: Range) -> None:
        main_op = self.main_op

        def finish(key: Index, query: Index, score: Value) -> None:
            if main_op.bias is not None:
                score = score + scores.read(key, query, score.lanes)
            if main_op.causal:
                (lead,) = self.kernel.unify(key - self.first - query)
                lanes = self.kernel.constant(range(score.lanes or 1), INT32, score.lanes)
                score = select(lanes < lead.cast(INT32), -math.inf, score)
            scores.write(key, query, score)

        factors = self.matrix(main_op.key).read, self.packed.read
        self.multiply(*factors, (*keys, main_op.keys), (0, main_op.width), self.panel, finish)

    def at(self, expression: Expression, query: Index, key: Index, axis: int, lanes: Any) -> Value:
        index = [*self.batch, self.first + query, key]
        if axis == -2 and is_free(self.main_op.queries):
            lanes = Masked(lanes, self.kernel.unify(self.own[1])[0])
        return (
            Point(self.kernel, self.memories, index, axis, lanes).value(expression).broadcast(lanes)
        )

    def dropped(self, pair: Value, key: Index) -> Value:
        if (factor := self.main_op.dropout) is None:
            return pair
        both = key, least(key + 1, self.main_op.keys - 1)
        return pair * _joined(*(self.at(factor, 0, each, -2, self.panel) for each in both))

    def pack(
        self, read: Read, target: _Matrix, columns: Range, size: int, *, masks: bool = False
    ) -> None:
        """target[column, query] = read(query, column), for the whole panel.

        With `masks`, the target must have room for a whole square after the last column.
        """
        kernel, side = self.kernel, min(self.lanes, SQUARE)
        for column, width in vectors(kernel, *columns, size, side, masks=masks):
            for query, height in vectors(kernel, 0, self.panel, self.panel, side):
                rows = [
                    read(self._inside(query + i), column, width or 1) for i in range(height or 1)
                ]
                for i, row in enumerate(transpose(rows, side)):
                    target.write(column + i, query, row.shuffle(row, range(height or 1)))

    def _inside(self, query: Index) -> Index:
        """A panel's padding repeats its last query."""
        return least(query, self.own[1] - 1) if is_free(self.main_op.queries) else query

    def multiply(
        self,
        left: Callable[[Index, Index], Value],
        right: Read,
        rows: tuple[Index, Index, int],
        k_range: Range,
        columns: int,
        finish: Write,
    ) -> None:
        """Multiplies left(row, k) by right(k, column), and hands each result to `finish`.

        `rows` is (start, stop, size of the axis). Only the end of the axis may be a partial tile.
        That of a free axis is a whole one that repeats its last row.
        """
        (start, stop, size), is_ragged = rows, is_free(rows[2])
        kernel, count = self.kernel, math.ceil(bound(columns) / self.lanes)
        strip = self.lanes * math.ceil(count / math.ceil(count / self.tile_vectors))
        whole = size * self.tile_rows if is_ragged else size
        for first, width in vectors(kernel, 0, columns, columns, strip):
            parts = [
                (first + at, min(self.lanes, (width or 1) - at))
                for at in range(0, width or 1, self.lanes)
            ]
            for top, height in vectors(kernel, start, stop, whole, self.tile_rows):
                tops = [top + i for i in range(height or 1)]
                sources = [least(row, stop - 1) if is_ragged else row for row in tops]
                empty = [kernel.constant(0, self.dtype, n) for _ in tops for _, n in parts]
                with kernel.loop(*k_range, carry=empty) as (k, tile):
                    b, old = [right(k, *part) for part in parts], iter(tile)
                    factors = (left(row, k) for row in sources)
                    tile.update(fma(a, x, next(old)) for a in factors for x in b)
                for i, row in enumerate(tops):
                    for _ in kernel.when(not is_ragged or not i or row < kernel.size(stop)):
                        for v, (column, _) in enumerate(parts):
                            finish(row, column, tile[i * len(parts) + v])

    @property
    def query_rows(self) -> tuple[Index, Index, int]:
        """The panel's rows for `multiply`, without the tiles that hold only padding."""
        if not is_free(self.main_op.queries):
            return 0, self.panel, self.panel
        (own,) = self.kernel.unify(self.own[1])
        whole = self.panel - self.panel % self.tile_rows
        return 0, select(own > whole, self.panel, own), self.panel

    def fill(self, target: _Matrix, rows: Range, columns: int, value: Read | float) -> None:
        for row in self.kernel.each(*rows):
            for column, lanes in vectors(self.kernel, 0, columns, columns, self.lanes):
                if callable(value):
                    target.write(row, column, value(row, column, lanes))
                else:
                    target.write(row, column, self.kernel.constant(value, self.dtype, lanes))


def output(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: AttentionOutput, unit: VectorUnit
) -> None:
    attention = main_op.attention
    head = _Head(kernel, memories, attention, unit)
    panel, width = head.panel, attention.value_width
    sums = head.stack(panel, width)
    row_maxima, totals, corrections = (head.stack(1, panel) for _ in range(3))

    def online_softmax(scores: _Matrix, keys: Range) -> None:
        """Turns scores into weights relative to the row max so far, and rescales the totals."""
        scores.write(keys[1], 0, kernel.constant(-math.inf, head.dtype, panel))
        old = row_maxima.read(0, 0, panel)
        with kernel.loop(*keys, 2, carry=[_joined(old, old)]) as (key, highest):
            highest.update([_larger(scores.read_pair(key, panel), highest[0])])
        new = _larger(*_split_pair(highest[0]))
        finite, empty = _finite(new), kernel.constant(0, head.dtype, 2 * panel)
        with kernel.loop(*keys, 2, carry=[empty]) as (key, added):
            weights = exp_nonpositive(scores.read_pair(key, panel) - _joined(finite, finite))
            scores.write_pair(key, head.dropped(weights, key))
            added.update([added[0] + weights])
        row_maxima.write(0, 0, new)
        corrections.write(0, 0, correction := exp_nonpositive(old - finite))
        totals.write(
            0, 0, fma(totals.read(0, 0, panel), correction, Value.__add__(*_split_pair(added[0])))
        )

    def accumulate(query: Index, column: Index, new: Value) -> None:
        old = sums.read(query, column, new.lanes)
        sums.write(query, column, fma(old, corrections.read(0, query), new))

    items = (*spec.shape, head.panels)
    for item in share(kernel, math.prod(items), head.work(spec, matmuls=2)):
        *head.batch, number = unravel(item, items)
        head.start_panel(number)
        head.fill(sums, (0, panel), width, 0)
        head.fill(row_maxima, (0, 1), panel, -math.inf)
        head.fill(totals, (0, 1), panel, 0)
        for keys in head.blocks():
            online_softmax(weights := head.scores.below(0 - keys[0]), keys)
            factors = weights.read_transposed, head.matrix(attention.value).read
            head.multiply(*factors, head.query_rows, keys, width, accumulate)
        # A query that sees no key gives zeros, as in torch.
        totals.write(0, 0, select((total := totals.read(0, 0, panel)).eq(0), 0, 1 / total))
        results = main_op.output, attention.row_max, attention.reciprocal_sum
        result, row_max, reciprocal_sum = (head.matrix(load).below(head.first) for load in results)
        head.fill(result, head.own, width, lambda q, *at: sums.read(q, *at) * totals.read(0, q))
        head.fill(row_max, head.own, 1, lambda q, *_: _finite(row_maxima.read(0, q)))
        head.fill(reciprocal_sum, head.own, 1, lambda q, *_: totals.read(0, q))


def _joined(first: Value, second: Value) -> Value:
    return first.shuffle(second, range(2 * (first.lanes or 1)))


def _split_pair(pair: Value) -> list[Value]:
    half = (pair.lanes or 2) // 2
    return [pair.shuffle(pair, range(start, start + half)) for start in (0, half)]


def _larger(a: Value, b: Value) -> Value:
    """A maximum that may drop a NaN. That is safe, since the NaN still reaches its own weight."""
    return select(a > b, a, b)


def _finite(row_max: Value) -> Value:
    return select(row_max.eq(-math.inf), 0, row_max)


def gradients(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: AttentionGradients, unit: VectorUnit
) -> None:
    attention = main_op.attention
    head = _Head(kernel, memories, attention, unit)
    panel, width, value_width = head.panel, attention.width, attention.value_width
    packed, block = head.stack(value_width, panel), head.stack(head.block, panel)
    sums = head.stack(panel, width)

    def differentiate(weights: _Matrix, score_gradients: _Matrix, keys: Range) -> None:
        """Turns scores into weights, and the weights' gradients into the scores'."""
        rows = (
            head.at(x, 0, 0, -2, panel)
            for x in (attention.row_max, attention.reciprocal_sum, main_op.delta)
        )
        row_max, reciprocal_sum, delta = (_joined(row, row) for row in rows)
        # Where one key has all the weight, the difference below would be nothing but rounding.
        scale = select(
            reciprocal_sum.eq(1), 0, kernel.constant(attention.scale, head.dtype, 2 * panel)
        )
        for key in kernel.each(*keys, 2):
            weight = exp_nonpositive(weights.read_pair(key, panel) - row_max) * reciprocal_sum
            weight_gradient = head.dropped(score_gradients.read_pair(key, panel), key)
            weights.write_pair(key, head.dropped(weight, key))
            score_gradients.write_pair(key, weight * (weight_gradient - delta) * scale)

    parts = spec.shape[-1]
    for item in share(kernel, spec.size, head.work(spec, matmuls=5) // parts):
        head.batch = unravel(item, spec.shape)
        key, value = head.matrix(attention.key), head.matrix(attention.value)
        for_query, for_key, for_value = map(
            head.matrix, (main_op.query, main_op.key, main_op.value)
        )
        head.fill(for_key, (0, attention.keys), width, 0)
        head.fill(for_value, (0, attention.keys), value_width, 0)
        for number in kernel.each(head.batch[-1], head.panels, parts):
            head.start_panel(number)
            query, output_gradient = (
                head.matrix(x).below(head.first) for x in (attention.query, main_op.output)
            )
            head.pack(output_gradient.read, packed, (0, value_width), value_width)
            head.fill(sums, (0, panel), width, 0)
            for keys in head.blocks():
                weights, score_gradients = (x.below(0 - keys[0]) for x in (head.scores, block))
                rows = (*keys, attention.keys)
                head.multiply(
                    value.read, packed.read, rows, (0, value_width), panel, score_gradients.write
                )
                differentiate(weights, score_gradients, keys)
                head.multiply(
                    weights.read, output_gradient.read, rows, head.own, value_width, for_value.add
                )
                head.multiply(score_gradients.read, query.read, rows, head.own, width, for_key.add)
                factors = score_gradients.read_transposed, key.read
                head.multiply(*factors, head.query_rows, keys, width, sums.add)
            head.fill(for_query.below(head.first), head.own, width, sums.read)
