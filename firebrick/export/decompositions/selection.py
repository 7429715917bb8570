"""Reads and writes that torch places by flat positions, masks, counts or diagonals."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decompositions.ordering import positions
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten


@decomposes(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.flatten(), [index]) if index.numel() else x.new_zeros(index.shape)


@decomposes(aten.put.default)
def _put(old: Tensor, index: Tensor, new: Tensor, accumulate: bool = False) -> Tensor:
    if not index.numel():
        return old.clone()
    return old.flatten().index_put([index.flatten()], new.flatten(), accumulate).reshape(old.shape)


def listed(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """A mask, which broadcasts to `x`, of the places along `dim` that `index` names."""
    size = x.shape[dim] if x.ndim else 1
    mask = torch.zeros(size, dtype=torch.bool)
    mask = mask.index_put([index.flatten()], torch.ones((), dtype=torch.bool))
    return mask.reshape(positions(x, dim).shape if x.ndim else ())


@decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """torch's own rejects the negative indices that eager takes."""
    return x.masked_fill(listed(x, dim, index), value)


def ranks(mask: Tensor) -> Tensor:
    """How many true elements come before each true one, in row-major order."""
    return mask.flatten().cumsum(0).reshape(mask.shape) - 1


@decomposes(aten.masked_scatter.default)
def _masked_scatter(old: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    old, mask = torch.broadcast_tensors(old, mask)
    aten._assert_async.msg(mask.sum() <= source.numel(), "A mask selects more than its source has")
    if not source.numel():
        return old.clone()
    return torch.where(mask, _take(source, ranks(mask).clamp(0, source.numel() - 1)), old)


def _compacted(values: Tensor, mask: Tensor, count: int, filler: int) -> Tensor:
    """The first `count` of the selected values. All the others land in a spare place."""
    places = torch.where(mask, ranks(mask), count).clamp(0, count).flatten()
    return values.new_full([count + 1], filler).scatter(0, places, values.flatten())[:count]


@decomposes(aten.masked_scatter_backward.default)
def _masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    return _compacted(gradient, mask.expand(gradient.shape), math.prod(shape), 0).reshape(shape)


@decomposes(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, size: int, fill_value: int = -1) -> Tensor:
    if not x.numel() or not x.ndim:
        return torch.full((size, x.ndim), fill_value)
    flat = _compacted(torch.arange(x.numel()), x != 0, size, -1)
    axes = [flat // math.prod(x.shape[axis + 1 :]) % n for axis, n in enumerate(x.shape)]
    return torch.where(flat.unsqueeze(1) < 0, fill_value, torch.stack(axes, 1))


def runs(starts: Tensor, length: int) -> Tensor:
    """For each of `length` places, how many runs have begun. Both go along the last axis."""
    marks = torch.zeros(*starts.shape[:-1], length + 1, dtype=torch.int64)
    starts = starts.long()
    return marks.scatter_add(-1, starts, torch.ones_like(starts))[..., :length].cumsum(-1)


@decomposes(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, output_size: int | None = None) -> Tensor:
    if output_size is None:
        return NotImplemented
    fits = (repeats >= 0).all() & (repeats.sum() == output_size)
    aten._assert_async.msg(fits, "The repeats are negative, or do not add up to output_size")
    return runs(repeats.cumsum(0).clamp(0, output_size), output_size)


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(
    old: Tensor, new: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    if not new.numel():
        return old.clone()
    skipped = min(max(offset, 0), old.shape[dim2])
    by_column = F.pad(new.to(old.dtype), [skipped, old.shape[dim2] - skipped - new.shape[-1]])
    placed = by_column.unsqueeze(-2).movedim((-2, -1), (dim1, dim2))
    return torch.where(positions(old, dim2) - positions(old, dim1) == offset, placed, old)


@decomposes(aten.diagonal_backward.default)
def _diagonal_backward(gradient: Tensor, shape: Sequence[int], *place: int) -> Tensor:
    return _diagonal_scatter(gradient.new_zeros(shape), gradient, *place)


@decomposes(aten.resize.default)
def _resize(x: Tensor, shape: Sequence[int], memory_format: Any = None) -> Tensor:
    if memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    return F.pad(x.flatten(), [0, math.prod(shape) - x.numel()]).reshape(shape)
