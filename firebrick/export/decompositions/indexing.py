"""Writes at indices, brought down to one scatter, and masks that need no selection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.ops import primitives
from firebrick.export.torch_compat import aten

_FUNCTIONS = {
    None: None,
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
}
_FUNCTIONS |= {"amax": "maximum", "amin": "minimum"}


@decomposes(aten.scatter)
def _scatter(old: Tensor, dim: int, index: Tensor, new: Any, reduce: str | None = None) -> Tensor:
    if index.numel() == 0:
        return old.clone()
    index = torch.atleast_1d(index)
    if isinstance(new, Tensor):
        new = torch.atleast_1d(new)[tuple(slice(size) for size in index.shape)]
    else:
        new = old.new_full(index.shape, new)
    return primitives.scatter(torch.atleast_1d(old), dim, index, new, _FUNCTIONS[reduce]).reshape(
        old.shape
    )


@decomposes(aten.scatter_add.default)
def _scatter_add(old: Tensor, dim: int, index: Tensor, new: Tensor) -> Tensor:
    return _scatter(old, dim, index, new, "add")


@decomposes(aten.scatter_reduce.two)
def _scatter_reduce(
    old: Tensor, dim: int, index: Tensor, new: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if not include_self:
        # An extreme may start from any one of the values that it takes in.
        old = _scatter(old, dim, index, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, new))
    result = _scatter(old, dim, index, new, reduce)
    if reduce != "mean":
        return result
    counts = _scatter(torch.full_like(old, int(include_self)), dim, index, 1, "add").clamp(min=1)
    return result / counts if old.is_floating_point() else result // counts


def _spread(index: Tensor, dim: int, new: Tensor) -> Tensor:
    """A list of positions along `dim` as an index for each element of `new`."""
    new = torch.atleast_1d(new)
    return index.reshape([-1] + [1] * (new.ndim - 1 - dim % new.ndim)).expand(new.shape)


@decomposes(aten.index_add.default)
def _index_add(old: Tensor, dim: int, index: Tensor, new: Tensor, alpha: float = 1) -> Tensor:
    return _scatter(old, dim, _spread(index, dim, new), new if alpha == 1 else new * alpha, "add")


@decomposes(aten.index_copy.default)
def _index_copy(old: Tensor, dim: int, index: Tensor, new: Tensor) -> Tensor:
    return _scatter(old, dim, _spread(index, dim, new), new)


@decomposes(aten.index_reduce.default)
def _index_reduce(
    old: Tensor, dim: int, index: Tensor, new: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    return _scatter_reduce(old, dim, _spread(index, dim, new), new, *args, **kwargs)


@decomposes(aten.index_put.default)
def _masked_put(
    old: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool = False
) -> Tensor:
    """x[mask] = value has a fixed shape when every selected place gets the same value."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.bool, torch.uint8):
        return NotImplemented
    ((axis, mask),) = given
    trailing = old.ndim - axis - mask.ndim
    if new.shape[: max(new.ndim - trailing, 0)].numel() != 1:
        return NotImplemented
    new = new.reshape(new.shape[max(new.ndim - trailing, 0) :]).to(old.dtype)
    return torch.where(
        mask.bool().reshape(*mask.shape, *[1] * trailing), old + new if accumulate else new, old
    )


@decomposes(aten._index_put_impl.default)
def _index_put_impl(
    old: Tensor, indices: Any, new: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    return aten.index_put(old, indices, new, accumulate)


@decomposes(aten.embedding_dense_backward.default)
def _embedding_backward(
    gradient: Tensor, index: Tensor, rows: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    index, width = index.reshape(-1), gradient.shape[-1]
    gradient = gradient.reshape(index.numel(), width)
    if scale_grad_by_freq:
        counts = _scatter(index.new_zeros(rows), 0, index, 1, "add")
        gradient = gradient / counts[index].unsqueeze(1)
    if padding_idx >= 0:
        gradient = torch.where(index.unsqueeze(1) == padding_idx, 0, gradient)
    return _index_add(gradient.new_zeros(rows, width), 0, index, gradient)
