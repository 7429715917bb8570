"""Rules for max pooling. A window that overhangs is masked, so nothing is padded in memory."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from firebrick.compile.kernels.affine import Affine, inverse
from firebrick.compile.kernels.expressions import (
    BOOL,
    INT32,
    INT64,
    Constant,
    Expression,
    Load,
    Position,
    apply,
    cast,
)
from firebrick.compile.kernels.ir import Scatter
from firebrick.compile.kernels.scalars import identity
from firebrick.compile.lowering.arrays import Array
from firebrick.compile.lowering.indexing import addressed, checked, clamped
from firebrick.compile.lowering.schedule import Schedule, Type, lowers, natural_order
from firebrick.export.decompositions.convolution import per_axis

aten = torch.ops.aten
Ints = Sequence[int]


def _max_pool(
    rank: int,
    schedule: Schedule,
    out: Sequence[Type],
    x: Array,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints | int = 0,
    dilation: Ints | int = 1,
    ceil_mode: bool = False,
) -> list[Array]:
    shape, x = out[0].shape, schedule.stored(x)
    if not x.size:
        return [Array.full(shape, 0, part.dtype) for part in out]
    geometry = [per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation)]
    whole, address = (*shape, *geometry[0]), x.load.address
    offset, strides = address.offset, [*address.strides[:-rank], *[0] * 2 * rank]
    indirect: Expression | None = None
    inside: Expression = Constant(True, BOOL)
    flat: Expression = Constant(0, INT64)
    for axis, (width, step, pad, gap) in enumerate(zip(*geometry, strict=True), x.rank - rank):
        size, own, steps = x.shape[axis], address.strides[axis], {axis: step, axis + rank: gap}
        at = Position(Affine(-pad, tuple(steps.get(other, 0) for other in range(len(whole)))))
        flat = apply("add", apply("mul", flat, size), at)
        if not pad and (shape[axis] - 1) * step + (width - 1) * gap < size:
            strides[axis], strides[axis + rank] = own * step, own * gap
        else:
            inside = apply("bitwise_and", inside, apply("eq", at, safe := clamped(at, size)))
            term = apply("mul", safe, own)
            indirect = term if indirect is None else apply("add", indirect, term)
    value = Load(x.load.buffer, Affine(offset, tuple(strides)), indirect)
    order, taps = natural_order(x), range(x.rank, len(whole))

    def largest(element: Expression, lowest: float) -> Array:
        masked = element if indirect is None else apply("where", inside, element, lowest)
        in_order = Array(whole, masked).permute([*order, *taps])
        return schedule.reduce("maximum", in_order, taps).permute(inverse(order))

    values = largest(value, identity("maximum", x.dtype))
    # torch takes the last NaN or else the first of equals, so give those the highest scores.
    total = math.prod(x.shape[-rank:])
    flat = cast(flat, INT32 if total < 2**30 else INT64)
    is_best = apply("eq", value, values.place(whole, range(x.rank)).element)
    score = apply("where", is_best, apply("bitwise_not", flat), -total)
    best = largest(apply("where", apply("isnan", value), flat, score), -total).cast(INT64).element
    index = clamped(apply("maximum", best, apply("bitwise_not", best)), total)
    return [values, Array(shape, index)]


def _max_pool_backward(
    rank: int, schedule: Schedule, out: Type, gradient: Array, x: Array, *args: Any
) -> Array:
    leading = x.rank - rank
    order = [*range(leading - 1), *sorted([leading - 1, leading], key=natural_order(x).index)]
    planes = schedule.allocate((*x.shape[:leading], math.prod(x.shape[leading:])), x.dtype, order)
    schedule.write(planes, Array.full(planes.shape, 0, x.dtype))
    index = checked(schedule, args[-1], planes.shape[-1])
    axes = [*range(leading), *[None] * rank]
    target = addressed(planes, gradient.shape, axes, {leading: index.element})
    schedule.write(target, gradient, Scatter("add"))
    return schedule.reshape(planes, out.shape)


for _rank in (2, 3):
    lowers(getattr(aten, f"max_pool{_rank}d_with_indices").default)(partial(_max_pool, _rank))
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        _op = getattr(aten, f"{_name.format(_rank)}_backward").default
        lowers(_op)(partial(_max_pool_backward, _rank))
