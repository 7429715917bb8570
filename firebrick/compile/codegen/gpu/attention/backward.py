"""Attention's gradients. Some workgroups own a tile of keys, and the others a tile of queries.

Both kinds compute the scores again, so that no two workgroups add to the same row.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.gpu.attention.matrices import Stored, word
from firebrick.compile.codegen.gpu.attention.products import Fragment, Products, products_for
from firebrick.compile.codegen.gpu.attention.scores import Band, Scores, each, exp
from firebrick.compile.codegen.gpu.attention.sweep import Sweep
from firebrick.compile.codegen.gpu.attention.tiling import Job, Operand, choose
from firebrick.compile.codegen.gpu.hardware import WARP
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.teams import split
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import Load
from firebrick.compile.ir.kernel import AttentionGradients, Kernel
from firebrick.runtime.sizes import bound, ceil_div


def gradients(launches: Launches, spec: Kernel, main_op: AttentionGradients) -> None:
    attention, heads = main_op.attention, spec.shape[:-1]
    queries, keys = attention.queries, attention.keys
    widths = width, value_width = attention.width, attention.value_width
    of_queries = [Operand(width, [attention.query]), Operand(value_width, [main_op.output])]
    of_keys = [Operand(width, [attention.key]), Operand(value_width, [attention.value])]
    longer = max(bound(queries), bound(keys))
    jobs = [
        Job(attention, spec.size, keys, longer, of_keys, of_queries, widths),
        Job(attention, spec.size, queries, longer, of_queries, of_keys, [width]),
    ]
    tiling = choose(launches.gpu, *jobs)
    kernel, memories = launches.begin(tiling.threads)
    products = products_for(kernel, tiling)
    key_items = *spec.shape, ceil_div(keys, tiling.rows), ceil_div(max(widths), tiling.chunk)
    query_items = *heads, ceil_div(queries, tiling.rows), ceil_div(width, tiling.chunk)
    border = math.prod(key_items)
    # Keys have more work, so they go first. So do the longest tiles under a causal mask.
    for item in kernel.share(border + math.prod(query_items)):
        (number,) = kernel.unify(item)
        for _ in kernel.when(number < border):
            *batch, tile, chunk = split(number, key_items)
            with kernel.borrowing_shared():
                _Tile(products, memories, main_op, batch, tile, chunk).keys(jobs[0], spec.shape[-1])
        for _ in kernel.when(number >= border):
            *batch, tile, chunk = split(number - border, query_items)
            tile = query_items[-2] - 1 - tile
            _Tile(products, memories, main_op, [*batch, 0], tile, chunk).queries(jobs[1])


class _Tile:
    def __init__(
        self,
        products: Products,
        memories: MemRefs,
        main_op: AttentionGradients,
        batch: Sequence[Index],
        tile: Index,
        chunk: Index,
    ) -> None:
        self._products, self._kernel, self._tiling = products, products.kernel, products.tiling
        self._memories, self._main_op, self._batch = memories, main_op, batch
        self._attention = attention = main_op.attention
        self._top = word(self._kernel, tile * self._tiling.rows)
        self._left = chunk * self._tiling.chunk
        self._statistics = attention.row_max, attention.reciprocal_sum, main_op.delta

    def queries(self, job: Job) -> None:
        kernel, attention, tiling = self._kernel, self._attention, self._tiling
        band, stop = Band(attention.queries, attention.keys), attention.keys
        if attention.causal:
            band = Band(attention.queries, attention.keys, high=word(kernel, 1))
            stop = least(self._top + tiling.rows, stop)  # type: ignore[assignment]
        sweep, scores = self._begin(job, band, transposed=False)
        rows, length = scores.inside_rows(), len(self._products.score_places.offsets)
        known = [[[scores.at(x, row)] * length for row in rows] for x in self._statistics]
        with sweep.over(0, stop, tiling.columns, self._zeros(job)) as (first, sums):
            _, slopes = self._differentiated(sweep, scores, first, iter(known))
            sums[0] = sweep.weighted(0, slopes, sums[0])
        self._write(self._main_op.query, job, 0, scores, sums[0], attention.scale)

    def keys(self, job: Job, parts: int) -> None:
        """The parts take the tiles of queries in turn."""
        kernel, attention, columns = self._kernel, self._attention, self._tiling.columns
        band = Band(attention.keys, attention.queries)
        start = word(kernel, self._batch[-1] * columns)
        if attention.causal:
            band = Band(attention.keys, attention.queries, low=word(kernel, 0))
            start = start + self._top // columns * columns
        sweep, scores = self._begin(job, band, transposed=True)
        places, lane = self._products.score_places, word(kernel, kernel.lane % columns)

        def handed_out(held: Sequence[Value]) -> Fragment:
            sources = ((held[at // WARP], places.first + at % WARP) for at in places.offsets)
            return [[kernel.shuffle(x, "idx", by) for x, by in sources]] * len(scores.rows)

        zeros = self._zeros(job)
        with sweep.over(start, attention.queries, columns * parts, zeros) as (first, sums):
            # Each lane loads a query's statistics early, and they arrive during the products.
            queries = [scores.inside_column(first + lane + at) for at in range(0, columns, WARP)]
            held = [[scores.at(x, query) for query in queries] for x in self._statistics]
            weights, slopes = self._differentiated(sweep, scores, first, map(handed_out, held))
            sums[:] = sweep.weighted(0, slopes, sums[0]), sweep.weighted(1, weights, sums[1])
        self._write(self._main_op.key, job, 0, scores, sums[0], attention.scale)
        self._write(self._main_op.value, job, 1, scores, sums[1], 1)

    def _begin(self, job: Job, band: Band, *, transposed: bool) -> tuple[Sweep, Scores]:
        own = [self._stored(x.loads[0], band.rows, x.width) for x in job.own]
        passing = [self._stored(x.loads[0], band.columns, x.width) for x in job.passing]
        place = self._memories, self._attention, self._batch, self._top, band
        sweep = Sweep(self._products, job, own, passing, (self._top, self._left))
        return sweep, Scores(self._products, *place, transposed=transposed)

    def _differentiated(
        self, sweep: Sweep, scores: Scores, first: Value, statistics: Iterator[Fragment]
    ) -> tuple[Fragment, Fragment]:
        """The weights after dropout, and the scores' gradients.

        Each of the statistics is taken only when it is needed, which saves registers.
        """

        def slope(power: Value, pull: Value, reciprocal_sum: Value, delta: Value) -> Value:
            # Where one key has all the weight, this difference is nothing but rounding.
            return power * select(reciprocal_sum.eq(1), 0, reciprocal_sum) * (pull - delta)

        found = scores.of(sweep.dots(0), first)
        powers = each(lambda score, peak: exp(self._kernel, score - peak), found, next(statistics))
        pulls, dropped = sweep.dots(1), scores.dropout(first)
        reciprocal_sum, delta = statistics
        weights = dropped(each(Value.__mul__, powers, reciprocal_sum))
        return weights, each(slope, powers, dropped(pulls), reciprocal_sum, delta)

    def _zeros(self, job: Job) -> list[Fragment]:
        products = self._products
        return [products.zeros(products.sum_places(self._tiling.held(x))) for x in job.results]

    def _stored(self, load: Load, *shape: Any) -> Stored:
        return Stored(self._kernel, self._memories, load, self._batch, shape)

    def _write(
        self, load: Load, job: Job, number: int, scores: Scores, sums: Fragment, factor: float
    ) -> None:
        width = job.results[number]
        places = self._products.sum_places(self._tiling.held(width))
        values = each(lambda x: x * factor, sums)
        self._stored(load, job.rows, width).write(scores.rows, self._left, places, values)
