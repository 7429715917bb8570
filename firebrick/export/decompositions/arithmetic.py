"""Elementwise ops and layers whose decomposition in torch is missing, slow or loses NaN."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.ops import primitives
from firebrick.export.torch_compat import aten

prims = torch.ops.prims

decomposes(primitives.uniform)(primitives.uniform_from_key)


@decomposes(aten.addmm.default, aten.baddbmm.default)
def _add_product(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = torch.mm(a, b) if a.ndim == 2 else torch.bmm(a, b)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


@decomposes(aten.gelu.default)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return primitives.gelu(x) if approximate == "none" else NotImplemented


@decomposes(aten.gelu_backward.default)
def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return gradient * primitives.gelu_slope(x) if approximate == "none" else NotImplemented


@decomposes(aten.sign, prims.sign)
def _sign(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@decomposes(prims.isfinite)
def _isfinite(x: Tensor) -> Tensor:
    return x.abs() < math.inf


@decomposes(aten.fmax, prims.fmax)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a > b), a, b)


@decomposes(aten.fmin, prims.fmin)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a < b), a, b)


@decomposes(aten.log2, prims.log2)
def _log2(x: Tensor) -> Tensor:
    # In float64, so that powers of two give whole numbers.
    return x.double().log() / math.log(2)


@decomposes(aten.log10, prims.log10)
def _log10(x: Tensor) -> Tensor:
    return x.double().log() / math.log(10)


@decomposes(aten.fill.Tensor)
def _fill(x: Tensor, value: Tensor) -> Tensor:
    return value.expand(x.shape)


@decomposes(aten.select_scatter)
def _select_scatter(old: Tensor, new: Tensor, dim: int, index: int) -> Tensor:
    index %= old.shape[dim]
    return old.slice_scatter(new.unsqueeze(dim), dim, index, index + 1)


@decomposes(aten.stack.default)
def _stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


@decomposes(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


@decomposes(aten._assert_tensor_metadata)
def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


@decomposes(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    along = (gradient * direction).sum(others, keepdim=True) if others else gradient * direction
    scale, norm = (length / norm).reshape(along.shape), norm.reshape(along.shape)
    return scale * (gradient - direction * along / norm**2), (along / norm).reshape(length.shape)
