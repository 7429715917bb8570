"""Ops that make tensors, or move elements by fixed rules."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.frontends.onnx.ops.arithmetic import where
from firebrick.export.frontends.onnx.shape_arithmetic import is_less
from firebrick.export.frontends.onnx.table import (
    Input,
    Int,
    Ints,
    Operand,
    choose,
    dtype_of,
    op,
)
from firebrick.export.frontends.onnx.values import (
    Value,
    compute,
    on_host_unless_free,
    sources_of,
    value_of,
)
from firebrick.export.symbolic import shape_of, size_of, symint
from firebrick.export.symbolic.questions import require
from firebrick.runtime import sizes


def padded(x: Tensor, before: list[int], after: list[int], value: Any = 0) -> Tensor:
    """Pads the last axes, or crops them where an amount is negative."""
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    for part in ([max(n, 0) for n in amounts], [min(n, 0) for n in amounts]):
        x = F.pad(x, part, value=value) if any(part) else x
    return x


@op("Identity")
def identity(x: Any) -> Any:
    return x


@op("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


@op("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Tensor | None = None) -> Tensor:
    element = torch.zeros((), dtype=torch.float32) if value is None else value.reshape(())
    return element.expand(shape)


@op("Range")
def arange(*bounds: Input) -> list[Value]:
    (start,), (limit,), (delta,) = (bound.numbers() for bound in bounds)
    dtype = bounds[0].content.dtype
    if not sources_of(bounds):
        return compute(lambda: torch.from_numpy(np.arange(start, limit, delta)).to(dtype))
    count = (
        math.ceil((limit - start) / delta)
        if dtype.is_floating_point
        else -((start - limit) // delta)
    )

    def counted(count: int, start: Tensor, delta: Tensor) -> Tensor:
        return (start.reshape(()) + torch.arange(count) * delta.reshape(())).to(dtype)

    if (size_of(start), size_of(delta)) == (0, 1):
        return compute(lambda count: torch.arange(count).to(dtype), max(count, 0))
    return compute(counted, max(count, 0), bounds[0], bounds[2])


@op("EyeLike")
def eye_like(x: Input, *, k: int, dtype: int | None = None) -> list[Value]:
    def eye(rows: int, columns: int) -> Tensor:
        is_diagonal = torch.arange(rows)[:, None] + k == torch.arange(columns)
        return is_diagonal.to(x.content.dtype if dtype is None else dtype_of(dtype))

    return compute(eye, *x.content.shape)


@op("Shape")
def shape_vector(x: Input, *, start: int = 0, end: int | None = None) -> list[Value]:
    return [value_of(np.fromiter(shape_of(x.content.shape)[start:end], object), torch.int64)]


@op("Size")
def element_count(x: Input) -> list[Value]:
    count = math.prod(shape_of(x.content.shape))
    return [value_of(np.fromiter([count], object).reshape(()), torch.int64)]


@op("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape(shape if allowzero else [n or x.shape[at] for at, n in enumerate(shape)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    asked = set(range(x.ndim)) if axes is None else {range(x.ndim)[axis] for axis in axes}
    ones = {at for at in asked if require(size_of(x.shape[at] == 1))}
    dropped = ones if axes is None else asked
    if dropped - ones:
        raise ValueError(f"it cannot squeeze axes {axes} of shape {list(x.shape)}")
    return x.reshape([size for at, size in enumerate(x.shape) if at not in dropped])


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(range(x.ndim + len(axes))[axis] for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


@op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(range(x.ndim))[::-1])


@op("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@op("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@op("Concat")
def concatenate(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@op("Split")
def split_up(
    x: Tensor, split: Ints | None = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    count, length = num_outputs or outputs, x.shape[axis]
    part = -(-length // count)
    even = [max(min(part, length - number * part), 0) for number in range(count)]
    return tuple(x.split(split or even, axis))


@op("Slice")
def slice_of(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size, start, end = shape_of((x.shape[axis], start, end))
        start, end = (bound + size * is_less(bound, 0) for bound in (start, end))
        if step < 0:
            x, start, end, step = (
                x.flip(axis),
                size - 1 - sizes.maximum(start, 0),
                size - 1 - end,
                -step,
            )
        start, end = (symint(_clamped(bound, size)) for bound in (start, end))
        x = torch.ops.aten.slice(x, axis, start, end, min(step, max(sizes.bound(size), 1)))
    return x


def _clamped(position: int, size: int) -> int:
    """Into 0 to `size`. An open end is written as the largest int64, which no formula can hold."""
    if not sizes.is_free(position):
        position = min(max(position, 0), sizes.bound(size))
    return sizes.minimum(sizes.maximum(position, 0), size)


@op("Pad")
def pad(
    x: Tensor, pads: Ints, value: Operand | None = None, axes: Ints | None = None, *, mode: Any
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for at, axis in enumerate(range(x.ndim) if axes is None else axes):
        before[axis], after[axis] = pads[at], pads[at + len(pads) // 2]
    if choose("mode", mode, {"constant": False, "edge": True, "reflect": True, "wrap": True}):
        for axis, (first, last) in enumerate(zip(before, after, strict=True)):
            if first or last:
                x = x.index_select(axis, _padded_positions(x.shape[axis], first, last, mode))
        return x
    if not isinstance(value, Tensor):
        return padded(x, before, after, value or 0)
    is_inside = padded(torch.ones(x.shape, dtype=torch.bool), before, after)
    return where(is_inside, padded(x, before, after), value.reshape(()))


def _padded_positions(size: int, before: int, after: int, mode: str) -> Tensor:
    """For each element of a padded axis, the one that it repeats. A negative amount crops."""
    start = max(-before, 0)
    kept = size + min(after, 0) - start
    with on_host_unless_free(size, before, after):
        at = torch.arange(size + before + after) - max(before, 0)
        if mode == "reflect":
            return start + kept - 1 - (at % max(2 * kept - 2, 1) - (kept - 1)).abs()
        return start + (at % kept if mode == "wrap" else at.clamp(0, kept - 1))


@op("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    diagonal = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    limit = 0 if k is None else k.reshape(())
    return where(diagonal >= limit if upper else diagonal <= limit, x, torch.zeros_like(x))


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return x


@op("OneHot")
def one_hot(indices: Tensor, depth: Int, values: Tensor, *, axis: int) -> Tensor:
    at, classes = indices.long().unsqueeze(-1), torch.arange(torch.sym_int(depth))
    is_hot = (at == classes) | (at + len(classes) == classes)
    return where(is_hot.movedim(-1, axis), values[1], values[0])
