"""Rules for max pooling. Windows that overhang read a copy with margins of the lowest value."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from firebrick.compile.codegen.scalars import identity
from firebrick.compile.ir.affine import Affine, Shape, inverse
from firebrick.compile.ir.expressions import (
    BOOL,
    INT32,
    INT64,
    Apply,
    Constant,
    Expression,
    Load,
    Position,
    apply,
    cast,
)
from firebrick.compile.ir.kernel import Scatter, Store
from firebrick.compile.lowering.context import LoweringContext, Type, lowers, natural_order
from firebrick.compile.lowering.indexing import addressed, checked, clamped
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.lowering.views import write_padded
from firebrick.export.decompositions.convolution import per_axis
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound, ceil_div, is_free

Ints = Sequence[int]

MOST_UNROLLED = 9  # taps in a window


@dataclass(frozen=True)
class _Side:
    """One spatial axis: window i has the pixels i * step + tap * gap - pad."""

    size: int
    count: int
    width: int
    step: int
    pad: int
    gap: int

    @property
    def span(self) -> int:
        return (self.width - 1) * self.gap + 1

    @property
    def room(self) -> int:
        """The size with its margins."""
        end = (self.count - 1) * self.step + self.span
        return self.size + max(self.pad, bound(end - self.size))


def _sides(
    rank: int,
    x: Shape,
    y: Shape,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints | int = 0,
    dilation: Ints | int = 1,
    ceil_mode: bool = False,
) -> tuple[_Side, ...]:
    geometry = (per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation))
    return tuple(map(_Side, x[-rank:], y[-rank:], *geometry))


def _position(rank: int, start: int, steps: dict[int, int]) -> Position:
    return Position(Affine(start, tuple(steps.get(axis, 0) for axis in range(rank))))


def _max_pool(
    rank: int,
    context: LoweringContext,
    out: Sequence[Type],
    x: LazyValue,
    *args: Any,
    **kwargs: Any,
) -> list[LazyValue]:
    shape, leading = out[0].shape, x.rank - rank
    if not x.size:
        return [LazyValue.full(shape, 0, part.dtype) for part in out]
    sides, order = _sides(rank, x.shape, shape, *args, **kwargs), natural_order(x)
    if (room := (*x.shape[:leading], *(side.room for side in sides))) == x.shape:
        source = context.stored(x)
    else:
        source = context.allocate(room, x.half or x.dtype, order)
        before = [*[0] * leading, *(side.pad for side in sides)]
        write_padded(context, source, x, before, identity("maximum", x.dtype))
    is_plain = all(side.gap == 1 and not is_free(side.width, side.step) for side in sides)
    if is_plain and math.prod(side.width for side in sides) <= MOST_UNROLLED:
        return _tap_by_tap(context, source, shape, sides, order)
    return _by_reductions(context, source, shape, sides, order)


def _tap_by_tap(
    context: LoweringContext, source: LazyValue, shape: Shape, sides: Sequence[_Side], order: Ints
) -> list[LazyValue]:
    """Values and indices in one kernel. torch takes the last NaN, or the first of equals."""
    axes, total = range(len(shape) - len(sides), len(shape)), math.prod(s.size for s in sides)
    dtype = INT32 if bound(total) < 2**30 else INT64

    def flat(taps: Ints, lowest: int | None = None) -> Expression:
        found: Expression = Constant(0, INT64)
        for axis, side, tap in zip(axes, sides, taps, strict=True):
            at: Expression = _position(len(shape), tap - side.pad, {axis: side.step})
            at = at if lowest is None else apply("maximum", at, lowest)
            found = apply("add", apply("mul", found, side.size), at)
        return cast(found, dtype)

    # A margin never wins, so the index starts at the window's first pixel.
    best, index = None, flat([0] * len(sides), 0)
    for taps in itertools.product(*(range(side.width) for side in sides)):
        tapped = source
        for axis, side, tap in zip(axes, sides, taps, strict=True):
            tapped = tapped.narrow(axis, tap, side.count, side.step)
        value = tapped.element
        if best is not None:
            wins = apply("bitwise_or", apply("gt", value, best), apply("isnan", value))
            value, index = (
                apply("where", wins, value, best),
                apply("where", wins, flat(taps), index),
            )
        best = value
    assert best is not None
    values, indices = (context.allocate(shape, each, order) for each in (source.dtype, dtype))
    context.add(shape, [Store(values.load, best), Store(indices.load, index)])
    context.ranges[indices.load.buffer] = 0, total - 1
    context.pooled[indices.load.buffer] = shape, indices.load.address, tuple(sides)
    return [values, indices.cast(INT64)]


def _by_reductions(
    context: LoweringContext, source: LazyValue, shape: Shape, sides: Sequence[_Side], order: Ints
) -> list[LazyValue]:
    whole, leading = (*shape, *(side.width for side in sides)), len(shape) - len(sides)
    taps = range(len(shape), len(whole))
    inside: Expression = Constant(True, BOOL)
    flat: Expression = Constant(0, INT64)
    for axis, side in enumerate(sides, leading):
        at = _position(len(whole), -side.pad, {axis: side.step, axis + len(sides): side.gap})
        flat = apply("add", apply("mul", flat, side.size), at)
        if side.room != side.size:
            inside = apply("bitwise_and", inside, apply("eq", at, clamped(at, side.size)))

    def windows(address: Affine) -> Affine:
        own = list(zip(sides, address.strides[leading:], strict=True))
        scaled = *(side.step * n for side, n in own), *(side.gap * n for side, n in own)
        return Affine(address.offset, (*address.strides[:leading], *scaled))

    def largest(element: Expression) -> LazyValue:
        in_order = LazyValue(whole, element).permute([*order, *taps])
        return context.reduce("maximum", in_order, taps).permute(inverse(order))

    value = source.view(whole, windows).element
    values = largest(value)
    # torch takes the last NaN or else the first of equals, so give those the highest scores.
    total = math.prod(side.size for side in sides)
    flat = cast(flat, INT32 if bound(total) < 2**30 else INT64)
    is_best = apply("eq", value, values.place(whole, range(len(shape))).element)
    score = apply("where", is_best, apply("bitwise_not", flat), -total)
    score = apply("where", apply("isnan", value), flat, score)
    best = largest(apply("where", inside, score, -total)).cast(INT64).element
    index = clamped(apply("maximum", best, apply("bitwise_not", best)), total)
    return [values, LazyValue(shape, index)]


def _windowed_backward(
    rank: int, context: LoweringContext, out: Type, gradient: LazyValue, x: LazyValue, *args: Any
) -> LazyValue:
    """Each pixel looks at the few windows that hold it, if the indices are this pool's own.

    That takes vectors of channels, so they must be the fastest axis.
    """
    sides, order = _sides(rank, x.shape, gradient.shape, *args[:-1]), natural_order(args[-1])
    match args[-1].element:
        case Apply("cast", (Load(buffer, address, None) as chosen,)) if (
            context.pooled.get(buffer) == (gradient.shape, address, sides)
            and order[-1] < x.rank - rank
            and x.shape[order[-1]] != 1
        ):
            indices = LazyValue(gradient.shape, chosen)
        case _:
            return _max_pool_backward(rank, context, out, gradient, x, *args)
    gradient, leading = context.stored(gradient), x.rank - rank
    here: Expression = Constant(0, INT64)
    holders = []
    for axis, side in enumerate(sides, leading):
        here = apply("add", apply("mul", here, side.size), _position(x.rank, 0, {axis: 1}))
        last = apply("trunc_divide", _position(x.rank, side.pad, {axis: 1}), side.step)
        holders.append([apply("sub", last, n) for n in range(ceil_div(side.span, side.step))][::-1])
    kept, terms = [*range(leading), *[None] * rank], []
    for windows in itertools.product(*holders):
        places, wanted = {}, here
        for axis, (side, window) in enumerate(zip(sides, windows, strict=True), leading):
            places[axis] = clamped(window, side.count)
            wanted = apply("where", apply("eq", places[axis], window), wanted, -1)
        index, value = (
            addressed(each, x.shape, kept, places).element for each in (indices, gradient)
        )
        terms.append(apply("where", apply("eq", index, cast(wanted, index.dtype)), value, 0))
    total = reduce(partial(apply, "add"), terms)
    return context.write(context.allocate(x.shape, x.dtype, order), total)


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
    _op = getattr(aten, f"max_pool{_rank}d_with_indices_backward").default
    lowers(_op)(partial(_windowed_backward, _rank))
    for _name in ("adaptive_max_pool{}d", "fractional_max_pool{}d"):
        _op = getattr(aten, f"{_name.format(_rank)}_backward").default
        lowers(_op)(partial(_max_pool_backward, _rank))
