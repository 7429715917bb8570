"""Ops that make tensors, or move elements by fixed rules."""

import math
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.frontends.onnx.ops.arithmetic import where
from firebrick.export.frontends.onnx.table import (
    Int,
    Ints,
    Like,
    Operand,
    Reading,
    choose,
    dtype_of,
    op,
)
from firebrick.export.frontends.onnx.values import Value, compute


def take(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    """Indexes `axis` with `positions`, whose axes take its place."""
    axis = range(x.ndim)[axis]
    taken = x.index_select(axis, torch.tensor(positions.ravel(), dtype=torch.int64))
    return taken.reshape([*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]])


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
def arange(*bounds: Annotated[Value, Reading.VALUE]) -> list[Value]:
    (start,), (limit,), (delta,) = (bound.numbers() for bound in bounds)
    dtype = bounds[0].content.dtype
    return compute(lambda: torch.from_numpy(np.arange(start, limit, delta)).to(dtype))


@op("EyeLike")
def eye_like(x: Like, *, k: int, dtype: int | None = None) -> Tensor:
    rows, columns = x.shape
    is_diagonal = torch.arange(rows)[:, None] + k == torch.arange(columns)
    return is_diagonal.to(x.dtype if dtype is None else dtype_of(dtype))


@op("Shape")
def shape_of(x: Like, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@op("Size")
def size_of(x: Like) -> Tensor:
    return torch.tensor(x.numel())


@op("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape(shape if allowzero else [n or x.shape[at] for at, n in enumerate(shape)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    ones = {at for at, size in enumerate(x.shape) if size == 1}
    dropped = ones if axes is None else {range(x.ndim)[axis] for axis in axes}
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
        size = x.shape[axis]
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - max(start, 0), size - 1 - end, -step
        start, end = (min(max(bound, 0), size) for bound in (start, end))
        x = torch.ops.aten.slice(x, axis, start, end, min(step, max(size, 1)))
    return x


@op("Pad")
def pad(
    x: Tensor, pads: Ints, value: Operand | None = None, axes: Ints | None = None, *, mode: Any
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for at, axis in enumerate(range(x.ndim) if axes is None else axes):
        before[axis], after[axis] = pads[at], pads[at + len(pads) // 2]
    if choose("mode", mode, {"constant": False, "edge": True, "reflect": True, "wrap": True}):
        for axis, (first, last) in enumerate(zip(before, after, strict=True)):
            kept = np.arange(max(-first, 0), x.shape[axis] + min(last, 0))
            if first or last:
                x = take(x, axis, np.pad(kept, (max(first, 0), max(last, 0)), mode))
        return x
    if not isinstance(value, Tensor):
        return padded(x, before, after, value or 0)
    is_inside = padded(torch.ones(x.shape, dtype=torch.bool), before, after)
    return where(is_inside, padded(x, before, after), value.reshape(()))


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
    at, classes = indices.long().unsqueeze(-1), torch.arange(int(depth))
    is_hot = (at == classes) | (at + int(depth) == classes)
    return where(is_hot.movedim(-1, axis), values[1], values[0])
