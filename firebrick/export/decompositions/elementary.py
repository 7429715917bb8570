"""Elementary functions from the few that kernels have, without overflow or cancellation."""

import math
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

prims = torch.ops.prims

# Beyond this, adding 1 to a square changes nothing, even in float64.
_LARGE = 2.0**28


def _cosine_from_sine(x: Tensor) -> Tensor:
    return ((1 - x) * (1 + x)).sqrt()


@decomposes(prims.asin)
def _asin(x: Tensor) -> Tensor:
    return torch.atan2(x, _cosine_from_sine(x))


@decomposes(prims.acos)
def _acos(x: Tensor) -> Tensor:
    return torch.atan2(_cosine_from_sine(x), x)


@decomposes(prims.sinh)
def _sinh(x: Tensor) -> Tensor:
    grown, root = x.abs().expm1(), (x.abs() * 0.5).exp()
    size = torch.where(grown < _LARGE, (grown + grown / (grown + 1)) * 0.5, root * 0.5 * root)
    return size.copysign(x)


@decomposes(prims.cosh)
def _cosh(x: Tensor) -> Tensor:
    root = (x.abs() * 0.5).exp()
    return root * 0.5 * root + (root * root).reciprocal() * 0.5


@decomposes(prims.asinh)
def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = (size + x * x / (1 + (1 + x * x).sqrt())).log1p()
    return torch.where(size < _LARGE, near, size.log() + math.log(2)).copysign(x)


@decomposes(prims.acosh)
def _acosh(x: Tensor) -> Tensor:
    near = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x < _LARGE, near, x.log() + math.log(2))


@decomposes(prims.atanh)
def _atanh(x: Tensor) -> Tensor:
    return ((2 * x.abs() / (1 - x.abs())).log1p() * 0.5).copysign(x)


@decomposes(prims.exp2)
def _exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@decomposes(prims.hypot)
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    # Scaling by a power of two is exact, and keeps the squares in range.
    step = 2.0 ** (600 if a.dtype == torch.float64 else 80)
    larger, one = torch.maximum(a.abs(), b.abs()), torch.ones_like(a)
    scale = torch.where(larger > step**0.5, 1 / step, torch.where(larger < step**-0.5, step, one))
    length = ((a * scale) ** 2 + (b * scale) ** 2).sqrt() / scale
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int64 if x.dtype == torch.float64 else torch.int32)


@decomposes(prims.nextafter)
def _nextafter(x: Tensor, towards: Tensor) -> Tensor:
    # All in integers, because kernels take a denormal float for zero.
    lowest = torch.iinfo(_bits(x).dtype).min
    start, goal = (torch.where(b < 0, lowest - b, b) for b in map(_bits, (x, towards)))
    rank = torch.where(goal > start, start + 1, start - 1)
    is_negative = (rank < 0) | (start < 0)
    moved = torch.where(
        start == goal, _bits(towards), torch.where(is_negative, lowest - rank, rank)
    )
    return torch.where(x.isnan() | towards.isnan(), math.nan, moved.view(x.dtype))


@decomposes(aten.frexp.Tensor, prims.frexp)
def _frexp(x: Tensor) -> Any:
    shift, half = (52, 1022) if x.dtype == torch.float64 else (23, 126)
    ordinary = (x != 0) & (x.abs() < math.inf)
    exponent = torch.where(ordinary, (_bits(x.abs()) >> shift) - half, 0)
    return (_bits(x) - (exponent << shift)).view(x.dtype), exponent
