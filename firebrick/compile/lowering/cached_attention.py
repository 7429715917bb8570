"""The rule for attention over a cache: tiles for many tokens, and parts of the keys for one."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import INT64, Expression, Load, Position, apply
from firebrick.compile.ir.kernel import Attention, AttentionOutput, AttentionParts, Past
from firebrick.compile.lowering.attention import in_rows, like
from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.indexing import addressed, clamped
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.ops.cached_attention import cached_attention
from firebrick.runtime.sizes import bound, ceil_div

# One token's keys are divided until threads have this many pieces of work, or into so many parts.
PIECES, MOST_PARTS = 12, 4
FEWEST_KEYS = 16  # in a part of a full cache


@lowers(cached_attention)
def _cached_attention(
    context: LoweringContext,
    out: Type,
    query: LazyValue,
    key: LazyValue,
    value: LazyValue,
    count: LazyValue,
    past_key: LazyValue | None,
    past_value: LazyValue | None,
    position: LazyValue | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: LazyValue | None,
    by_distance: LazyValue | None,
) -> LazyValue:
    rows, heads, group, tokens, width = query.shape
    keys, value_width = value.shape[2:]
    capacity, is_single = past_key.shape[2] if past_key else 0, tokens == 1
    query = in_rows(context, replace(query, half=None))
    if is_single:
        # The queries that share a key take the place of the tokens, and parts take theirs.
        reach = min(bound(keys) + capacity, window or bound(keys) + capacity)
        parts = min(ceil_div(PIECES, bound(rows * heads)), MOST_PARTS, ceil_div(reach, FEWEST_KEYS))
        batch, queries = (rows, heads, parts), group
        query = query.place((*batch, group, width), [0, 1, 3, 2, 4])
        output = context.allocate((*batch, group, value_width), out.dtype)
    else:
        batch, queries = (rows, heads, group), tokens
        output = like(context, query, out.shape)

    def shared(x: LazyValue) -> Load:
        return in_rows(context, x).place((*batch, *x.shape[2:]), [0, 1, 3, 4]).load

    def up_to(number: LazyValue, most: int) -> LazyValue:
        """A call with another number is refused, but its kernels still run."""
        return LazyValue((), clamped(context.reusable(number).cast(INT64).element, most + 1))

    past = bias = None
    if past_key and past_value and position:
        position = up_to(position, capacity)
        length = position.place(batch, []).element
        past = Past(capacity, shared(past_key), shared(past_value), length, window)
        if by_distance:
            shape = *batch, queries, keys
            bias = _by_distance(context.stored(by_distance), position, shape, is_single)
    row_max, reciprocal_sum = (context.allocate((*batch, queries, 1), out.dtype) for _ in range(2))
    sizes = queries, keys, width, value_width
    operands = query.load, shared(key), shared(value)
    attention = Attention(
        *sizes,
        scale,
        bool(past) and not is_single,
        *operands,
        bias=bias,
        dropout=None,
        row_max=row_max.load,
        reciprocal_sum=reciprocal_sum.load,
        count=up_to(count, keys).place(batch, []).element,
        past=past,
        softcap=softcap,
    )
    context.add(
        batch, (), (AttentionParts if is_single else AttentionOutput)(attention, output.load)
    )
    results = [x.place(output.shape, range(5)) for x in (output, row_max, reciprocal_sum)]
    if not is_single:
        return _joined([results], sinks) if sinks else output
    pieces = [[x.narrow(2, n, 1).permute([0, 1, 3, 2, 4]) for x in results] for n in range(parts)]
    return _joined(pieces, sinks) if sinks or parts > 1 else pieces[0][0]


def _by_distance(
    table: LazyValue, position: LazyValue, shape: Shape, is_single: bool
) -> Expression:
    """The bias at each (row, head, group or part, query, key)."""
    steps = Position(Affine(0, (0, 0, 0, int(not is_single), -1)))
    distance = clamped(apply("add", position.place(shape, []).element, steps), table.shape[2])
    axes = [None, 0, None, 1, None] if is_single else [None, 0, 1, None, None]
    return addressed(table, shape, axes, {2: distance}).element


def _joined(pieces: list[list[LazyValue]], sinks: LazyValue | None) -> LazyValue:
    """One softmax's result, from the output, row max and reciprocal sum over each set of keys."""
    shape, dtype = pieces[0][0].shape, pieces[0][0].dtype
    outputs, peaks, shares = ([x.element for x in each] for each in zip(*pieces, strict=True))
    sink = [sinks.place(shape, [1, 2]).element] if sinks else []
    peak = reduce(partial(apply, "maximum"), [*peaks, *sink, float(np.finfo(dtype).min)])

    def weight(score: Expression) -> Expression:
        return apply("exp", apply("sub", score, peak))

    weights = [apply("div", weight(x), share) for x, share in zip(peaks, shares, strict=True)]
    total = reduce(partial(apply, "add"), [*weights, *map(weight, sink)])
    summed = reduce(partial(apply, "add"), map(partial(apply, "mul"), weights, outputs))
    factor = apply("where", apply("eq", total, 0), 0, apply("div", 1, total))
    return LazyValue(shape, apply("mul", summed, factor))
