"""The rule for attention over a cache: tiles for many tokens, and parts of the keys for one."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import INT64, Constant, Expression, Load, Position, apply
from firebrick.compile.ir.kernel import Attention, AttentionOutput, AttentionParts, Past
from firebrick.compile.lowering.attention import in_rows, like
from firebrick.compile.lowering.columns import formulas_of, taken_over
from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.indexing import addressed, clamped
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.ops.cached_attention import cached_attention
from firebrick.runtime.sizes import bound, ceil_div

# One token's keys are divided until threads have at least this many pieces of work.
PIECES = 6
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
    query = replace(query, half=None)
    if is_single:
        # The queries that share a key take the place of the tokens, and parts take theirs.
        reach = min(bound(keys) + capacity, window or bound(keys) + capacity)
        parts = min(ceil_div(PIECES, bound(rows * heads)), ceil_div(reach, FEWEST_KEYS))
        parts = context.choose(cpu=parts, gpu=1)  # a GPU's kernel splits the keys itself
        batch, queries = (rows, heads, parts), group
        formulas = formulas_of(context, query.place((*batch, group, width), [0, 1, 3, 2, 4]))
        query = in_rows(context, query).place((*batch, group, width), [0, 1, 3, 2, 4])
        output = context.allocate((*batch, group, value_width), out.dtype, [0, 1, 3, 2, 4])
    else:
        batch, queries, query = (rows, heads, group), tokens, in_rows(context, query)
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
    order = [0, 1, 3, 2, 4] if is_single else None
    row_max, reciprocal_sum = (
        context.allocate((*batch, queries, 1), out.dtype, order) for _ in range(2)
    )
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
    if not is_single:
        context.add(batch, (), AttentionOutput(attention, output.load))
        results = [
            x.place((*batch, tokens, 1, x.shape[-1]), [0, 1, 2, 3, 5])
            for x in (output, row_max, reciprocal_sum)
        ]
        return _joined(context, sinks, *results) if sinks else output
    own_key = taken_over(context, LazyValue((*batch, 1, width), attention.key)) if past else ()
    context.add(batch, (), AttentionParts(attention, output.load, formulas, own_key))
    results = [
        x.place((rows, heads, group, 1, parts, x.shape[-1]), [0, 1, 4, 2, 5])
        for x in (output, row_max, reciprocal_sum)
    ]
    return (
        _joined(context, sinks, *results) if sinks or parts > 1 else output.permute([0, 1, 3, 2, 4])
    )


def _by_distance(
    table: LazyValue, position: LazyValue, shape: Shape, is_single: bool
) -> Expression:
    """The bias at each (row, head, group or part, query, key)."""
    steps = Position(Affine(0, (0, 0, 0, int(not is_single), -1)))
    distance = clamped(apply("add", position.place(shape, []).element, steps), table.shape[2])
    axes = [None, 0, None, 1, None] if is_single else [None, 0, 1, None, None]
    return addressed(table, shape, axes, {2: distance}).element


def _joined(
    context: LoweringContext,
    sinks: LazyValue | None,
    outputs: LazyValue,
    peaks: LazyValue,
    shares: LazyValue,
) -> LazyValue:
    """One softmax's result, from the output, row max and reciprocal sum over each part of the keys.

    Their axes are the row, the head, the group, the token, the part and the column.
    """
    shape, dtype = (*peaks.shape[:4], 1), peaks.dtype
    lowest = Constant(float(np.finfo(dtype).min), dtype)
    sink = sinks.place(shape, [1, 2]).element if sinks else lowest

    def for_parts(element: Expression) -> Expression:
        return LazyValue(shape, element).place(peaks.shape, [0, 1, 2, 3, 5]).element

    peak = apply("maximum", context.reduce("maximum", peaks, [4]).element, sink)
    weights = apply(
        "div", apply("exp", apply("sub", peaks.element, for_parts(peak))), shares.element
    )
    stored = context.stored(LazyValue(peaks.shape, weights))
    total = context.reduce("add", stored, [4]).element
    total = apply("add", total, apply("exp", apply("sub", sink, peak))) if sinks else total
    factor = LazyValue(shape, apply("where", apply("eq", total, 0), 0, apply("div", 1, total)))
    products = LazyValue(
        outputs.shape, apply("mul", stored.place(outputs.shape, range(6)).element, outputs.element)
    )
    parts = (products.narrow(4, n, 1).element for n in range(outputs.shape[4]))
    summed = LazyValue((*shape, outputs.shape[5]), reduce(partial(apply, "add"), parts))
    summed = summed.view((*shape[:4], outputs.shape[5]), lambda a: a.select_axes([0, 1, 2, 3, 5]))
    return LazyValue(
        summed.shape, apply("mul", summed.element, factor.place(summed.shape, range(5)).element)
    )
