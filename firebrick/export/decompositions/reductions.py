"""Extrema and orderings."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten


def first_position(found: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The first index along `dim` at which `found` is true."""
    length = found.shape[dim]
    positions = torch.arange(length).reshape([-1] + [1] * (found.ndim - 1 - dim % found.ndim))
    return torch.where(found, positions, length - 1).amin(dim, keepdim)


def _extreme(largest: bool, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    value = x.amax(dim, True) if largest else x.amin(dim, True)
    position = first_position((x == value) | x.isnan(), dim, keepdim)
    return value.reshape(position.shape), position


def _extreme_position(
    largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    if dim is None:
        return _extreme(largest, x.reshape(-1), 0)[1].reshape([1] * x.ndim * keepdim)
    return _extreme(largest, x, dim, keepdim)[1]


decomposes(aten.max.dim)(partial(_extreme, True))
decomposes(aten.min.dim)(partial(_extreme, False))
decomposes(aten.argmax)(partial(_extreme_position, True))
decomposes(aten.argmin)(partial(_extreme_position, False))


def _truth(every: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if dim is not None and not isinstance(dim, int) and len(dim) == 0:
        return x != 0
    dims = list(range(x.ndim)) if dim is None else dim
    return (x == 0).sum(dims, keepdim) == 0 if every else (x != 0).sum(dims, keepdim) > 0


decomposes(aten.all)(partial(_truth, True))
decomposes(aten.any)(partial(_truth, False))


@decomposes(aten.sort.default)
def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return aten.sort.stable(x, stable=True, dim=dim, descending=descending)


@decomposes(aten.topk.default)
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return [part.narrow(dim, 0, k) if x.ndim else part for part in _sort(x, dim, largest)]
