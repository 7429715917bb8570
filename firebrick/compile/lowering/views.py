"""Rules for ops that only move elements. Most change an address, and cost nothing."""

from collections.abc import Sequence
from typing import Any

import torch

from firebrick.compile.ir.affine import Affine
from firebrick.compile.lowering.context import Schedule, Type, lowers, natural_order
from firebrick.compile.lowering.values import Array
from firebrick.export.ops import primitives

aten, prims = torch.ops.aten, torch.ops.prims


@lowers(aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.alias)
@lowers(
    aten.squeeze, aten.unsqueeze, aten.detach, aten.clone, aten.lift_fresh, aten.lift_fresh_copy
)
@lowers(prims.reshape, prims.squeeze, prims.split_dim, prims.collapse, prims.collapse_view)
@lowers(prims.view_of, prims.clone, prims.copy_strided)
def _reshape(schedule: Schedule, out: Type, x: Array, *args: Any, **options: Any) -> Array:
    return x if x.shape == out.shape else schedule.reshape(x, out.shape)


@lowers(aten.permute, prims.transpose)
def _permute(schedule: Schedule, out: Type, x: Array, dims: Sequence[int]) -> Array:
    return x.permute([x.axis(dim) for dim in dims])


@lowers(aten.transpose.int, aten.t)
def _transpose(schedule: Schedule, out: Type, x: Array, dim0: int = 0, dim1: int = -1) -> Array:
    swap = {x.axis(dim0): x.axis(dim1), x.axis(dim1): x.axis(dim0)}
    return x.permute([swap.get(axis, axis) for axis in range(x.rank)])


@lowers(aten.expand)
def _expand(schedule: Schedule, out: Type, x: Array, size: Any, implicit: bool = False) -> Array:
    return schedule.broadcast(x, out.shape)


@lowers(prims.broadcast_in_dim)
def _broadcast(schedule: Schedule, out: Type, x: Array, shape: Any, axes: Sequence[int]) -> Array:
    return schedule.broadcast(x, out.shape, axes)


def _sliced(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    chosen = range(x.shape[dim])[start:end:step]
    return x.narrow(x.axis(dim), chosen.start, len(chosen), step)


@lowers(aten.slice.Tensor)
def _slice(schedule: Schedule, out: Type, x: Array, *args: Any, **kwargs: Any) -> Array:
    return _sliced(x, *args, **kwargs)


@lowers(aten.select.int)
def _select(schedule: Schedule, out: Type, x: Array, dim: int, index: int) -> Array:
    return schedule.reshape(x.narrow(x.axis(dim), index % x.shape[dim], 1), out.shape)


@lowers(aten.flip, prims.rev)
def _flip(schedule: Schedule, out: Type, x: Array, dims: Sequence[int]) -> Array:
    for axis in map(x.axis, dims if x.rank else []):
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers(aten.unfold)
def _unfold(schedule: Schedule, out: Type, x: Array, dim: int, size: int, step: int) -> Array:
    if not x.rank:
        return schedule.broadcast(x, out.shape)
    axis = x.axis(dim)

    def windows(address: Affine) -> Affine:
        return Affine(
            address.offset, (*address.sliced(axis, 0, step).strides, address.strides[axis])
        )

    return (schedule.reusable(x) if step < size else x).view(out.shape, windows)


@lowers(aten.diagonal.default)
def _diagonal(
    schedule: Schedule, out: Type, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    rows, columns = x.axis(dim1), x.axis(dim2)

    def along(address: Affine) -> Affine:
        first = address.sliced(rows, max(-offset, 0)).sliced(columns, max(offset, 0))
        others = [step for axis, step in enumerate(first.strides) if axis not in (rows, columns)]
        return Affine(first.offset, (*others, first.strides[rows] + first.strides[columns]))

    return x.view(out.shape, along)


@lowers(aten.repeat.default)
def _repeat(schedule: Schedule, out: Type, x: Array, repeats: Sequence[int]) -> Array:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    tiled = tuple(size for pair in zip(repeats, sizes, strict=True) for size in pair)
    own = range(len(tiled) - 2 * x.rank + 1, len(tiled), 2)
    return schedule.reshape(schedule.broadcast(x, tiled, own), out.shape)


@lowers(primitives.window)
def _window(
    schedule: Schedule, out: Type, flat: Array, size: Any, strides: Sequence[int], start: int
) -> Array:
    def strided(address: Affine) -> Affine:
        (step,) = address.strides
        return Affine(address.offset + start * step, tuple(stride * step for stride in strides))

    return schedule.reusable(flat).view(out.shape, strided)


@lowers(aten.cat, prims.cat)
def _concatenate(schedule: Schedule, out: Type, parts: Sequence[Array], dim: int = 0) -> Array:
    joined, start = schedule.allocate(out.shape, out.dtype), 0
    for part in (part for part in parts if part.size):
        size = part.shape[dim]
        schedule.write(joined.narrow(joined.axis(dim), start, size), part.cast(out.dtype))
        start += size
    return joined


@lowers(aten.constant_pad_nd)
def _pad(schedule: Schedule, out: Type, x: Array, pad: Sequence[int], value: float = 0) -> Array:
    padded = schedule.allocate(out.shape, out.dtype, natural_order(x))
    before = [*pad[::2], *[0] * x.rank][: x.rank]
    write_padded(schedule, padded, x, before[::-1], value)
    return padded


def write_padded(
    schedule: Schedule, padded: Array, x: Array, before: Sequence[int], value: float
) -> Array:
    """Returns the part that holds x. It is written first, so that x's producer can do that."""
    inside, margins = padded, []
    for axis, (skip, total) in enumerate(zip(before, padded.shape, strict=True)):
        first = min(max(skip, 0), total)
        size = max(0, min(x.shape[axis] + skip, total) - first)
        if first == total - first - size == 1:
            margins.append(inside.narrow(axis, 0, 2, total - 1))
        else:
            margins.append(inside.narrow(axis, 0, first))
            margins.append(inside.narrow(axis, first + size, total - first - size))
        inside, x = inside.narrow(axis, first, size), x.narrow(axis, max(-skip, 0), size)
    schedule.write(inside, x)
    for margin in margins:
        schedule.write(margin, Array.full(margin.shape, value, padded.dtype))
    return inside


@lowers(aten.slice_scatter)
def _slice_scatter(
    schedule: Schedule, out: Type, old: Array, new: Array, *args: Any, **kwargs: Any
) -> Array:
    if new.shape == out.shape:
        return new.cast(out.dtype)
    result = schedule.copy(old)
    schedule.write(_sliced(result, *args, **kwargs), new.cast(out.dtype))
    return result
