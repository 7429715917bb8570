"""Rules for ops that only move elements. Most change an address, and cost nothing."""

from collections.abc import Sequence
from typing import Any

import torch

from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Constant
from firebrick.compile.lowering.context import LoweringContext, Type, lowers, natural_order
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.ops import primitives
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import (
    bound,
    is_free,
    maximum,
    minimum,
)

prims = torch.ops.prims


@lowers(aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.alias)
@lowers(
    aten.squeeze, aten.unsqueeze, aten.detach, aten.clone, aten.lift_fresh, aten.lift_fresh_copy
)
@lowers(prims.reshape, prims.squeeze, prims.split_dim, prims.collapse, prims.collapse_view)
@lowers(prims.view_of, prims.clone, prims.copy_strided)
def _reshape(
    context: LoweringContext, out: Type, x: LazyValue, *args: Any, **options: Any
) -> LazyValue:
    return x if x.shape == out.shape else context.reshape(x, out.shape)


@lowers(aten.permute, prims.transpose)
def _permute(context: LoweringContext, out: Type, x: LazyValue, dims: Sequence[int]) -> LazyValue:
    return x.permute([x.axis(dim) for dim in dims])


@lowers(aten.transpose.int, aten.t)
def _transpose(
    context: LoweringContext, out: Type, x: LazyValue, dim0: int = 0, dim1: int = -1
) -> LazyValue:
    swap = {x.axis(dim0): x.axis(dim1), x.axis(dim1): x.axis(dim0)}
    return x.permute([swap.get(axis, axis) for axis in range(x.rank)])


@lowers(aten.expand)
def _expand(
    context: LoweringContext, out: Type, x: LazyValue, size: Any, implicit: bool = False
) -> LazyValue:
    return context.broadcast(x, out.shape)


@lowers(prims.broadcast_in_dim)
def _broadcast(
    context: LoweringContext, out: Type, x: LazyValue, shape: Any, axes: Sequence[int]
) -> LazyValue:
    return context.broadcast(x, out.shape, axes)


def _sliced(
    x: LazyValue, shape: Shape, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> LazyValue:
    """The slice of `x` that is known to have `shape`."""
    first = maximum(_from_start(start or 0, x.shape[dim]), 0)
    return x.narrow(x.axis(dim), first, shape[dim], step)


def _from_start(index: int, size: int) -> int:
    """A negative index counts from the end. A free one may be negative in some calls only."""
    return index + size * minimum(maximum(-index, 0), 1)


@lowers(aten.slice.Tensor)
def _slice(
    context: LoweringContext, out: Type, x: LazyValue, *args: Any, **kwargs: Any
) -> LazyValue:
    return _sliced(x, out.shape, *args, **kwargs)


@lowers(aten.select.int)
def _select(context: LoweringContext, out: Type, x: LazyValue, dim: int, index: int) -> LazyValue:
    return context.reshape(x.narrow(x.axis(dim), _from_start(index, x.shape[dim]), 1), out.shape)


@lowers(aten.flip, prims.rev)
def _flip(context: LoweringContext, out: Type, x: LazyValue, dims: Sequence[int]) -> LazyValue:
    for axis in map(x.axis, dims if x.rank else []):
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers(aten.unfold)
def _unfold(
    context: LoweringContext, out: Type, x: LazyValue, dim: int, size: int, step: int
) -> LazyValue:
    if not x.rank:
        return context.broadcast(x, out.shape)
    axis = x.axis(dim)

    def windows(address: Affine) -> Affine:
        return Affine(
            address.offset, (*address.sliced(axis, 0, step).strides, address.strides[axis])
        )

    return (context.reusable(x) if bound(step) < bound(size) else x).view(out.shape, windows)


@lowers(aten.diagonal.default)
def _diagonal(
    context: LoweringContext, out: Type, x: LazyValue, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> LazyValue:
    rows, columns = x.axis(dim1), x.axis(dim2)

    def along(address: Affine) -> Affine:
        first = address.sliced(rows, maximum(-offset, 0)).sliced(columns, maximum(offset, 0))
        others = [step for axis, step in enumerate(first.strides) if axis not in (rows, columns)]
        return Affine(first.offset, (*others, first.strides[rows] + first.strides[columns]))

    return x.view(out.shape, along)


@lowers(aten.repeat.default)
def _repeat(context: LoweringContext, out: Type, x: LazyValue, repeats: Sequence[int]) -> LazyValue:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    tiled = tuple(size for pair in zip(repeats, sizes, strict=True) for size in pair)
    own = range(len(tiled) - 2 * x.rank + 1, len(tiled), 2)
    return context.reshape(context.broadcast(x, tiled, own), out.shape)


@lowers(primitives.window)
def _window(
    context: LoweringContext,
    out: Type,
    flat: LazyValue,
    size: Any,
    strides: Sequence[int],
    start: int,
) -> LazyValue:
    def strided(address: Affine) -> Affine:
        (step,) = address.strides
        return Affine(address.offset + start * step, tuple(stride * step for stride in strides))

    return context.reusable(flat).view(out.shape, strided)


@lowers(aten.cat, prims.cat)
def _concatenate(
    context: LoweringContext, out: Type, parts: Sequence[LazyValue], dim: int = 0
) -> LazyValue:
    half = parts[0].half if len({part.half for part in parts}) == 1 else None
    # The results of convolutions stay channels-last.
    largest = max(parts, key=lambda part: bound(part.size))
    order = [axis for axis in natural_order(largest) if largest.shape[axis] != 1]
    layout = [0, *range(2, largest.rank), 1] if order[-1:] == [1] and max(order) > 1 else None
    joined, start = context.allocate(out.shape, half or out.dtype, layout), 0
    for part in (part for part in parts if part.size):
        size = part.shape[dim]
        context.write(joined.narrow(joined.axis(dim), start, size), part.cast(out.dtype))
        start += size
    if joined.axis(dim) == joined.rank - 1 and not (layout or half or is_free(*out.shape)):
        context.concatenated[joined.load.buffer] = [x.cast(out.dtype) for x in parts if x.size]
    return joined


@lowers(aten.constant_pad_nd)
def _pad(
    context: LoweringContext, out: Type, x: LazyValue, pad: Sequence[int], value: float = 0
) -> LazyValue:
    padded = context.allocate(out.shape, x.half or out.dtype, natural_order(x))
    before = [*pad[::2], *[0] * x.rank][: x.rank]
    write_padded(context, padded, x, before[::-1], value)
    return padded


def write_padded(
    context: LoweringContext, padded: LazyValue, x: LazyValue, before: Sequence[int], value: float
) -> LazyValue:
    """Writes `x` into `padded` after `before` elements on each axis, and `value` around it.

    Returns the part that holds x. That part is written first, so that it can fuse with x's
    producer.
    """
    inside, margins = padded, []
    for axis, (skip, total) in enumerate(zip(before, padded.shape, strict=True)):
        first = minimum(maximum(skip, 0), total)
        size = maximum(minimum(x.shape[axis] + skip, total) - first, 0)
        if first == total - first - size == 1:
            margins.append(inside.narrow(axis, 0, 2, total - 1))
        else:
            margins.append(inside.narrow(axis, 0, first))
            margins.append(inside.narrow(axis, first + size, total - first - size))
        inside, x = inside.narrow(axis, first, size), x.narrow(axis, maximum(-skip, 0), size)
    context.write(inside, x)
    for margin in margins:
        context.write(margin, LazyValue.full(margin.shape, value, padded.dtype))
    return inside


@lowers(aten.slice_scatter)
def _slice_scatter(
    context: LoweringContext, out: Type, old: LazyValue, new: LazyValue, *args: Any, **kwargs: Any
) -> LazyValue:
    if new.shape == out.shape:
        return new.cast(out.dtype)
    result = context.copy(old)
    target = context.write(_sliced(result, new.shape, *args, **kwargs), new.cast(out.dtype))
    is_zero = isinstance(old.element, Constant) and old.element.value == 0
    if is_zero and not is_free(*out.shape, *new.shape, target.load.address.offset):
        context.sliced[result.load.buffer] = [(target, new.cast(out.dtype))]
    return result
