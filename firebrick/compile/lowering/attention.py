"""Rules for fused attention."""

import math
from collections.abc import Sequence
from typing import Any

from firebrick.compile.codegen.evaluation import cost
from firebrick.compile.ir.expressions import BOOL, Constant, Expression, apply, loads
from firebrick.compile.ir.kernel import Attention, AttentionGradients, AttentionOutput
from firebrick.compile.lowering.context import Schedule, Type, lowers, natural_order
from firebrick.compile.lowering.inlining import inlined
from firebrick.compile.lowering.values import Array
from firebrick.export.ops import attention

# With fewer heads than this, the backward pass also splits the queries among threads.
WANTED_GROUPS = 8
QUERIES_PER_PART = 128
MASK_LOADS, MASK_COST = 4, 24
# Rows that lie this far apart use few of a cache's sets, and so many queries repay a copy.
FAR_ROWS_BYTES, MANY_QUERIES = 1024, 256


@lowers(attention.attention)
def _output(schedule: Schedule, out: Sequence[Type], *args: Any) -> list[Array]:
    query, key, value = _operands(schedule, *args[:3])
    results = [_like(schedule, query, out[0].shape)]
    results += [schedule.allocate(each.shape, each.dtype) for each in out[1:]]
    output, peak, share = results
    core = _attention(schedule, peak, share, query, key, value, *args[3:])
    schedule.add(query.shape[:-2], (), AttentionOutput(core, output.load))
    return results


@lowers(attention.attention_gradients)
def _gradients(
    schedule: Schedule, out: Sequence[Type], output: Array, peak: Array, share: Array, *args: Any
) -> list[Array]:
    gradient, (query, key, value) = _in_rows(schedule, args[0]), _operands(schedule, *args[1:4])
    *batch, queries, _ = query.shape
    rank = len(batch)
    parts = max(1, min(WANTED_GROUPS // math.prod(batch), queries // QUERIES_PER_PART))

    def shared(x: Any) -> Any:
        """By all parts."""
        if not isinstance(x, Array):
            return x
        return x.place((*batch, parts, *x.shape[-2:]), [*range(rank), rank + 1, rank + 2])

    def own(x: Array) -> Array:
        return _like(schedule, shared(x), shared(x).shape)

    products = Array(output.shape, apply("mul", gradient.element, output.element))
    overlap = schedule.reshape(schedule.reduce("add", products, [rank + 1]), peak.shape)
    mask, kept, *numbers = args[4:]
    operands = map(schedule.stored, (peak, share, query, key, value))
    core = _attention(schedule, *map(shared, (*operands, mask, kept)), *numbers)
    for_query, for_key, for_value = _like(schedule, query, query.shape), own(key), own(value)
    pull, overlaps, result = (
        shared(schedule.stored(x)).load for x in (gradient, overlap, for_query)
    )
    kernel = AttentionGradients(core, pull, overlaps, result, for_key.load, for_value.load)
    schedule.add((*batch, parts), (), kernel)
    return [for_query, *(schedule.reduce("add", x, [rank]) for x in (for_key, for_value))]


def _attention(
    schedule: Schedule,
    peak: Array,
    share: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    kept: Array | None,
    dropout: float,
    causal: bool,
    scale: float,
) -> Attention:
    zero, bias, factor = Constant(0, query.dtype), None, None
    if mask is not None:
        bias = _mask(schedule, mask)
        bias = apply("where", bias, zero, -math.inf) if bias.dtype == BOOL else bias
    if kept is not None:
        # Both passes draw again, since the stored draws would be as many as the scores.
        factor = apply("where", inlined(kept, schedule.formulas).element, 1 / (1 - dropout), zero)
    sizes = query.shape[-2], key.shape[-2], key.shape[-1], value.shape[-1]
    operands = query.load, key.load, value.load
    return Attention(*sizes, scale, causal, *operands, bias, factor, peak.load, share.load)


def _mask(schedule: Schedule, mask: Array) -> Expression:
    """One that is made of positions and padding is cheaper to make again than to store and turn."""
    mask = schedule.reusable(mask)
    formula = inlined(mask, schedule.formulas).element
    runs_along_queries = all(
        load.address.strides[-2] in (0, 1) and not load.indirect for load in loads(formula)
    )
    is_small = len(loads(formula)) <= MASK_LOADS and cost(formula) <= MASK_COST
    return formula if runs_along_queries and is_small else mask.element


def _operands(schedule: Schedule, query: Array, key: Array, value: Array) -> list[Array]:
    placed = _by_head if query.shape[-2] >= MANY_QUERIES else _in_rows
    return [_in_rows(schedule, query), placed(schedule, key), placed(schedule, value)]


def _by_head(schedule: Schedule, x: Array) -> Array:
    """With each head's rows close together. Heads that share theirs go on doing so."""
    distinct = x
    if x.is_stored:
        pitch = x.load.address.strides[-2]
        if pitch == x.shape[-1] or abs(pitch) * x.dtype.itemsize < FAR_ROWS_BYTES:
            return _in_rows(schedule, x)
        distinct = Array((*x.load.address.distinct(x.shape)[:-2], *x.shape[-2:]), x.element)
    copy = schedule.write(schedule.allocate(distinct.shape, x.dtype), distinct)
    return copy.place(x.shape, range(x.rank))


def _in_rows(schedule: Schedule, x: Array) -> Array:
    """Stored, with contiguous rows. Each pass widens halves anew, since it reads them often."""
    is_wide = x.is_stored and x.load.buffer.dtype == x.dtype
    if is_wide and (x.load.address.strides[-1] == 1 or x.shape[-1] == 1):
        return Array(x.shape, x.element)
    return schedule.write(_like(schedule, x, x.shape), x)


def _like(schedule: Schedule, x: Array, shape: tuple[int, ...]) -> Array:
    """With heads and tokens in x's order, since the model will most likely join them again."""
    order = x.load.address.slowest_first() if x.is_stored else natural_order(x)
    last = x.rank - 1
    return schedule.allocate(shape, x.dtype, [*(axis for axis in order if axis != last), last])
