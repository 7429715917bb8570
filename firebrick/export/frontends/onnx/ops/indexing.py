"""Ops that read or write at positions given by data. torch's own ops check the bounds."""

import math

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.ops.arithmetic import divide, signed
from firebrick.export.frontends.onnx.table import choose, op


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices.long() + size, indices.long())


def _row_numbers(indices: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Each tuple along the last axis as one number, which is out of range if any part is."""
    rows = torch.zeros(indices.shape[:-1], dtype=torch.int64)
    for part, size in zip(indices.unbind(-1), sizes, strict=True):
        at = _from_start(part, size)
        rows = torch.where((rows >= 0) & (at >= 0) & (at < size), rows * size + at, -1)
    return rows


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = range(x.ndim)[axis]
    positions = _from_start(indices, x.shape[axis]).reshape(-1)
    taken = signed(x, ordered=False).index_select(axis, positions).to(x.dtype)
    return taken.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return signed(x, ordered=False).gather(axis, _from_start(indices, x.shape[axis])).to(x.dtype)


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    sizes, rest = x.shape[batch_dims:end], x.shape[end:]
    batches, lookups = math.prod(x.shape[:batch_dims]), math.prod(indices.shape[batch_dims:-1])
    table = x.reshape(batches, math.prod(sizes), math.prod(rest))
    rows = _row_numbers(indices, sizes).reshape(batches, lookups, 1).expand(-1, -1, table.shape[2])
    taken = signed(table, ordered=False).gather(1, rows)
    return taken.reshape([*indices.shape[:-1], *rest]).to(x.dtype)


def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    old, new = signed(x), signed(updates)
    if reduction == "none":
        return old.scatter(axis, indices, new).to(x.dtype)
    names = {"add": "sum", "mean": "sum", "mul": "prod", "max": "amax", "min": "amin"}
    result = old.scatter_reduce(axis, indices, new, choose("reduction", reduction, names))
    if reduction == "mean":
        if not x.is_floating_point():
            raise NotImplementedError("reduction='mean' is not supported for integers")
        result = divide(result, torch.ones_like(x).scatter_add(axis, indices, torch.ones_like(new)))
    return result.to(x.dtype)


@op("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    return _scatter(x, axis, _from_start(indices, x.shape[axis]), updates, reduction)


@op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    sizes, width = x.shape[: indices.shape[-1]], math.prod(x.shape[indices.shape[-1] :])
    rows = _row_numbers(indices, sizes).reshape(-1, 1).expand(-1, width)
    table = x.reshape(math.prod(sizes), width)
    return _scatter(table, 0, rows, updates.reshape(rows.shape), reduction).reshape(x.shape)


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    rows = update.movedim(axis, -1)
    positions = torch.arange(rows.shape[-1])
    if starts is not None:
        positions = positions + starts.reshape(-1, *[1] * (rows.ndim - 1))
    if choose("mode", mode, {"circular": True, "linear": False}):
        positions = positions % cache.shape[axis]
    return _scatter(cache, axis, positions.expand(rows.shape).movedim(-1, axis), update, "none")


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    times, ends = torch.arange(x.shape[time_axis]), lengths.long()[:, None]
    sources = torch.where(times < ends, ends - 1 - times, times)
    sources = sources.T if batch_axis else sources
    sources = sources.reshape(*sources.shape, *[1] * (x.ndim - 2)).expand(x.shape)
    return signed(x, ordered=False).gather(time_axis, sources).to(x.dtype)
