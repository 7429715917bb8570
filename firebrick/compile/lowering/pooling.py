"""Rules for max pooling. Windows that overhang read a copy with margins of the lowest value."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from firebrick.compile.codegen.scalars import identity
from firebrick.compile.ir.affine import Affine, inverse
from firebrick.compile.ir.expressions import (
    BOOL,
    INT32,
    INT64,
    Constant,
    Expression,
    Position,
    apply,
    cast,
)
from firebrick.compile.ir.kernel import Scatter
from firebrick.compile.lowering.context import LoweringContext, Type, lowers, natural_order
from firebrick.compile.lowering.indexing import addressed, checked, clamped
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.lowering.views import write_padded
from firebrick.export.decompositions.convolution import per_axis
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound

Ints = Sequence[int]


def _max_pool(
    rank: int,
    context: LoweringContext,
    out: Sequence[Type],
    x: LazyValue,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints | int = 0,
    dilation: Ints | int = 1,
    ceil_mode: bool = False,
) -> list[LazyValue]:
    shape, leading = out[0].shape, x.rank - rank
    if not x.size:
        return [LazyValue.full(shape, 0, part.dtype) for part in out]
    geometry = [per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation)]
    whole, room, lowest = (*shape, *geometry[0]), list(x.shape), identity("maximum", x.dtype)
    order, taps = natural_order(x), range(x.rank, len(whole))
    inside: Expression = Constant(True, BOOL)
    flat: Expression = Constant(0, INT64)
    for axis, (width, step, pad, gap) in enumerate(zip(*geometry, strict=True), leading):
        size, steps = x.shape[axis], {axis: step, axis + rank: gap}
        at = Position(Affine(-pad, tuple(steps.get(other, 0) for other in range(len(whole)))))
        flat = apply("add", apply("mul", flat, size), at)
        end = (shape[axis] - 1) * step + (width - 1) * gap + 1
        room[axis] = size + max(pad, bound(end - size))
        if room[axis] != size:
            inside = apply("bitwise_and", inside, apply("eq", at, clamped(at, size)))
    if tuple(room) == x.shape:
        source = context.stored(x)
    else:
        source = context.allocate(tuple(room), x.dtype, order)
        write_padded(context, source, x, [*[0] * leading, *geometry[2]], lowest)

    def windows(address: Affine) -> Affine:
        own = address.strides[leading:]
        scaled = (n * step for part in geometry[1::2] for n, step in zip(part, own, strict=True))
        return Affine(address.offset, (*address.strides[:leading], *scaled))

    def largest(element: Expression) -> LazyValue:
        in_order = LazyValue(whole, element).permute([*order, *taps])
        return context.reduce("maximum", in_order, taps).permute(inverse(order))

    value = source.view(whole, windows).element
    values = largest(value)
    # torch takes the last NaN or else the first of equals, so give those the highest scores.
    total = math.prod(x.shape[-rank:])
    flat = cast(flat, INT32 if bound(total) < 2**30 else INT64)
    is_best = apply("eq", value, values.place(whole, range(x.rank)).element)
    score = apply("where", is_best, apply("bitwise_not", flat), -total)
    score = apply("where", apply("isnan", value), flat, score)
    best = largest(apply("where", inside, score, -total)).cast(INT64).element
    index = clamped(apply("maximum", best, apply("bitwise_not", best)), total)
    return [values, LazyValue(shape, index)]


def _max_pool_backward(
    rank: int, context: LoweringContext, out: Type, gradient: LazyValue, x: LazyValue, *args: Any
) -> LazyValue:
    leading = x.rank - rank
    order = [*range(leading - 1), *sorted([leading - 1, leading], key=natural_order(x).index)]
    planes = context.allocate((*x.shape[:leading], math.prod(x.shape[leading:])), x.dtype, order)
    context.write(planes, LazyValue.full(planes.shape, 0, x.dtype))
    index = checked(context, args[-1], planes.shape[-1])
    axes = [*range(leading), *[None] * rank]
    target = addressed(planes, gradient.shape, axes, {leading: index.element})
    context.write(target, gradient, Scatter("add"))
    return context.reshape(planes, out.shape)


for _rank in (2, 3):
    lowers(getattr(aten, f"max_pool{_rank}d_with_indices").default)(partial(_max_pool, _rank))
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        _op = getattr(aten, f"{_name.format(_rank)}_backward").default
        lowers(_op)(partial(_max_pool_backward, _rank))
