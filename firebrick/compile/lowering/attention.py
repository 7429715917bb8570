"""Rules for fused attention."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firebrick.compile.codegen.cpu.attention_head import group_queries
from firebrick.compile.codegen.evaluation import cost
from firebrick.compile.ir.expressions import BOOL, Constant, Expression, apply, loads
from firebrick.compile.ir.kernel import Attention, AttentionGradients, AttentionOutput
from firebrick.compile.lowering.context import LoweringContext, Type, lowers, natural_order
from firebrick.compile.lowering.inlining import inlined
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.ops import attention
from firebrick.runtime.sizes import bound

# With few heads, the backward pass also splits the queries among threads. Each part has its own
# gradients of keys and values, so many workgroups are worth only a few long parts. Each rule is
# (the workgroups wanted, the fewest queries in a part, the most parts).
PARTS = (8, 128, 8), (64, 512, 4)
MASK_LOADS, MASK_COST = 4, 24


@lowers(attention.attention)
def _output(context: LoweringContext, out: Sequence[Type], *args: Any) -> list[LazyValue]:
    query, key, value = (in_rows(context, x) for x in args[:3])
    results = [like(context, query, out[0].shape)]
    results += [context.allocate(each.shape, each.dtype) for each in out[1:]]
    output, row_max, reciprocal_sum = results
    main_op = _attention(context, row_max, reciprocal_sum, query, key, value, *args[3:])
    context.add(query.shape[:-2], (), AttentionOutput(main_op, output.load))
    return results


@lowers(attention.attention_gradients)
def _gradients(
    context: LoweringContext,
    out: Sequence[Type],
    output: LazyValue,
    row_max: LazyValue,
    reciprocal_sum: LazyValue,
    *args: Any,
) -> list[LazyValue]:
    gradient, query, key, value = (in_rows(context, x) for x in args[:4])
    *batch, queries, _ = query.shape
    rank = len(batch)
    heads = bound(math.prod(batch))
    parts = max(1, *(min(groups // heads, bound(queries) // n, most) for groups, n, most in PARTS))
    parts = context.choose(cpu=parts, gpu=1)  # a GPU divides the keys too, and sums in registers

    def shared(x: Any) -> Any:
        """Broadcasts an operand over the new axis of parts."""
        if not isinstance(x, LazyValue):
            return x
        return x.place((*batch, parts, *x.shape[-2:]), [*range(rank), rank + 1, rank + 2])

    def own(x: LazyValue) -> LazyValue:
        """A gradient that is summed in memory stays in float32."""
        is_whole = bound(queries) <= group_queries(key.shape[-1], value.shape[-1], query.dtype)
        is_whole = not x.half or context.choose(cpu=parts == 1 and is_whole, gpu=True)
        x = shared(x if is_whole else replace(x, half=None))
        return like(context, x, x.shape)

    products = LazyValue(output.shape, apply("mul", gradient.element, output.element))
    delta = context.reshape(context.reduce("add", products, [rank + 1]), row_max.shape)
    mask, kept, *numbers = args[4:]
    operands = map(context.stored, (row_max, reciprocal_sum, query, key, value))
    main_op = _attention(context, *map(shared, (*operands, mask, kept)), *numbers)
    for_query, for_key, for_value = like(context, query, query.shape), own(key), own(value)
    output_gradient, deltas, result = (
        shared(context.stored(x)).load for x in (gradient, delta, for_query)
    )
    kernel = AttentionGradients(
        main_op, output_gradient, deltas, result, for_key.load, for_value.load
    )
    context.add((*batch, parts), (), kernel)
    return [for_query, *(context.reduce("add", x, [rank]) for x in (for_key, for_value))]


def _attention(
    context: LoweringContext,
    row_max: LazyValue,
    reciprocal_sum: LazyValue,
    query: LazyValue,
    key: LazyValue,
    value: LazyValue,
    mask: LazyValue | None,
    kept: LazyValue | None,
    dropout: float,
    causal: bool,
    scale: float,
) -> Attention:
    zero, bias, factor = Constant(0, query.dtype), None, None
    if mask is not None:
        bias = _mask(context, mask)
        bias = apply("where", bias, zero, -math.inf) if bias.dtype == BOOL else bias
    if kept is not None:
        # Both passes recompute the dropout mask, since a stored one would be as large as the
        # scores.
        factor = apply("where", inlined(kept, context.formulas).element, 1 / (1 - dropout), zero)
    sizes = query.shape[-2], key.shape[-2], key.shape[-1], value.shape[-1]
    operands = query.load, key.load, value.load
    return Attention(
        *sizes, scale, causal, *operands, bias, factor, row_max.load, reciprocal_sum.load
    )


def _mask(context: LoweringContext, mask: LazyValue) -> Expression:
    """The mask as an expression, recomputed inside the kernel where that is cheap.

    That suits a mask made from positions and padding. A stored one would have to be transposed.
    """
    mask = context.reusable(mask)
    expression = inlined(mask, context.formulas).element
    runs_along_queries = all(
        load.address.strides[-2] in (0, 1) and not load.indirect for load in loads(expression)
    )
    is_small = len(loads(expression)) <= MASK_LOADS and cost(expression) <= MASK_COST
    return expression if runs_along_queries and is_small else mask.element


def in_rows(context: LoweringContext, x: LazyValue) -> LazyValue:
    """Stores `x` with contiguous rows, unless it already is.

    It is stored in 16 bits only if attention is computed in them, which tells the kernel that it
    may round the weights too.
    """
    is_ready = x.is_stored and x.load.buffer.dtype == (x.half or x.dtype)
    if is_ready and (x.load.address.strides[-1] == 1 or x.shape[-1] == 1):
        return x
    return context.write(like(context, x, x.shape), x)


def like(context: LoweringContext, x: LazyValue, shape: tuple[int, ...]) -> LazyValue:
    """Allocates a result of `x`'s type, with its heads and tokens in `x`'s memory order.

    The model will most likely merge the heads again, which then needs no copy.
    """
    order = x.load.address.slowest_first() if x.is_stored else natural_order(x)
    last = x.rank - 1
    order = [*(axis for axis in order if axis != last), last]
    return replace(context.allocate(shape, x.half or x.dtype, order), half=x.half)
