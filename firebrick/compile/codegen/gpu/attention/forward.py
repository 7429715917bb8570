"""A tile of queries passes over its keys, with an online softmax. So do one token's queries."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.gpu import teams
from firebrick.compile.codegen.gpu.attention.matrices import Computed, Joined, Matrix, Stored, word
from firebrick.compile.codegen.gpu.attention.products import Fragment, Products, products_for
from firebrick.compile.codegen.gpu.attention.results import Seen, Softmax, write_results
from firebrick.compile.codegen.gpu.attention.scores import Scores, exp, larger
from firebrick.compile.codegen.gpu.attention.splits import Splits
from firebrick.compile.codegen.gpu.attention.sweep import Sweep
from firebrick.compile.codegen.gpu.attention.tiling import Job, Operand, choose
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.keys import finite
from firebrick.compile.codegen.values import Index, Value, fma, least
from firebrick.compile.ir.expressions import Load
from firebrick.compile.ir.kernel import Attention, AttentionOutput, AttentionParts, Kernel, Past
from firebrick.runtime.sizes import bound, ceil_div


def output(launches: Launches, spec: Kernel, main_op: AttentionOutput) -> None:
    attention, job = main_op.attention, _job(spec, main_op)
    tiling = choose(launches.gpu, job, is_decoding=isinstance(main_op, AttentionParts))
    tiles, chunks = ceil_div(job.rows, tiling.rows), ceil_div(attention.value_width, tiling.chunk)
    splits = Splits(launches, spec, main_op, job, tiling)
    kernel, memories = launches.begin(tiling.threads)
    products = products_for(kernel, tiling)
    places = products.sum_places(tiling.held(attention.value_width))
    for item in kernel.share(spec.size * splits.count * tiles * chunks):
        head, split, tile, chunk = teams.split(item, (spec.size, splits.count, tiles, chunks))
        # Under a causal mask the last tiles take longest, so they start first.
        batch, top = teams.split(head, spec.shape), word(kernel, (tiles - 1 - tile) * tiling.rows)
        seen, left = Seen(kernel, memories, spec, main_op, batch, top, tiling), chunk * tiling.chunk
        query, key, value = _matrices(kernel, memories, main_op, batch, seen)
        if isinstance(key, Joined) and isinstance(key.own, Computed):
            # One workgroup stores the token's key. Those that need it compute it for themselves.
            others = kernel.unify(batch[-1] + split + tile + chunk)[0]
            for _ in kernel.when(others.eq(0)):
                key.own.store_first_row()
        start, stop = splits.share(seen, word(kernel, split))
        for _ in kernel.when(splits.count == 1 or start < stop):
            sweep = Sweep(products, job, [query], [key, value], (top, left))
            scores = Scores(products, memories, attention, batch, top, seen.band)
            softmax = _softmax(products, sweep, scores, (start, stop), products.zeros(places))
            if splits.count == 1:
                write_results(kernel, memories, main_op, batch, scores.rows, left, places, softmax)
            else:
                splits.write(kernel, memories, (head, split), scores.rows, left, places, softmax)
    if splits.count > 1:
        splits.join()


def _job(spec: Kernel, main_op: AttentionOutput) -> Job:
    attention, past = main_op.attention, main_op.attention.past
    sources: list[Attention | Past] = [attention, past] if past else [attention]
    keys = bound(attention.keys) + (min(past.window or past.capacity, past.capacity) if past else 0)
    passing = [
        Operand(attention.width, [each.key for each in sources]),
        Operand(attention.value_width, [each.value for each in sources]),
    ]
    own = [Operand(attention.width, [attention.query])]
    return Job(attention, spec.size, attention.queries, keys, own, passing, [attention.value_width])


def _matrices(
    kernel: Workgroup,
    memories: MemRefs,
    main_op: AttentionOutput,
    batch: Sequence[Index],
    seen: Seen,
) -> list[Matrix]:
    """The queries, the keys and the values."""
    attention, past, end = main_op.attention, main_op.attention.past, seen.band.columns
    formulas = (main_op.query, main_op.key) if isinstance(main_op, AttentionParts) else ((), ())

    def stored(load: Load, *shape: Any) -> Stored:
        return Stored(kernel, memories, load, batch, shape)

    computed = partial(Computed, kernel, memories)
    query = (
        computed(attention.query, batch, attention.queries, formulas[0])
        if formulas[0]
        else stored(attention.query, attention.queries, attention.width)
    )
    rows = end - seen.before
    key = (
        computed(attention.key, batch, 1, formulas[1])
        if formulas[1]
        else stored(attention.key, rows, attention.width)
    )
    value = stored(attention.value, rows, attention.value_width)
    if not past:
        return [query, key, value]
    before, cached = word(kernel, seen.before), least(seen.before, end)
    return [
        query,
        Joined(kernel, stored(past.key, cached, attention.width), key, before),
        Joined(kernel, stored(past.value, cached, attention.value_width), value, before),
    ]


def _softmax(
    products: Products, sweep: Sweep, scores: Scores, keys: tuple[Value, Value], zeros: Fragment
) -> Softmax:
    """Each lane keeps the total of its own columns, and those are added only at the end."""
    kernel, tiling = products.kernel, products.tiling
    highest = partial(larger, kernel)
    empty = [kernel.unify(-math.inf, row[0]) for row in zeros]
    with sweep.over(*keys, tiling.columns, [empty, zeros]) as (first, state):
        statistics, weights, sums = [], [], []
        for row, (old, total), own in zip(scores.of(sweep.dots(0), first), *state, strict=True):
            row_max = products.along_row(highest, reduce(highest, row, old))
            correction, *found = (exp(kernel, x - finite(row_max)) for x in (old, *row))
            statistics.append([row_max, fma(total, correction, reduce(operator.add, found))])
            weights.append(found)
            sums.append([x * correction for x in own])
        state[:] = statistics, sweep.weighted(1, scores.dropout(first)(weights), sums)
    statistics, sums = state
    totals = [products.along_row(operator.add, total) for _, total in statistics]
    return Softmax([row_max for row_max, _ in statistics], totals, sums)
