"""Variances and norms, whose sums of powers can leave float32's range when the result does not.

Eager torch takes a variance in float64, and has denormal numbers for a norm. A brick scales its
terms instead, and by exactly 1 where they are of ordinary size.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

prims = torch.ops.prims

_SMALL, _LARGE, _SCALE = 2.0**-30, 2.0**40, 2.0**80


def _statistics(
    wanted: Sequence[str],
    x: Tensor,
    dim: Any = None,
    correction: float | None = None,
    keepdim: bool = False,
    **options: Any,
) -> list[Tensor]:
    dims = list(dim or range(x.ndim))
    count = math.prod(x.shape[axis] for axis in dims) if x.ndim else 1
    scale = x.new_ones(())
    if x.dtype == torch.float32 and x.numel():
        peak = x.abs().amax(dims, keepdim=True)
        scale = torch.where(peak < _SMALL, _SCALE, torch.where(peak > _LARGE, 1 / _SCALE, scale))
    mean = (x * scale).sum(dims, keepdim=True) / count
    # What the mean's rounding adds to the squares is taken out again.
    excess = (x * scale - mean).sum(dims, keepdim=True)
    squares = (x * scale - mean).square().sum(dims, keepdim=True) - excess * (excess / count)
    variance = squares.clamp(min=0) / max(count - (1 if correction is None else correction), 0)
    found = {"var": variance / scale / scale, "std": variance.sqrt() / scale, "mean": mean / scale}
    return [found[name] if keepdim else found[name].squeeze(dims) for name in wanted]


decomposes(aten.var.correction, prims.var)(partial(_statistics, ["var"]))
decomposes(aten.std.correction)(partial(_statistics, ["std"]))
decomposes(aten.var_mean.correction)(partial(_statistics, ["var", "mean"]))
decomposes(aten.std_mean.correction)(partial(_statistics, ["std", "mean"]))


def norm(terms: Callable[[], Tensor], order: float, dims: list[int]) -> Tensor:
    """Keeps the axes. `terms` is called for each use, since a value used twice is stored."""
    sizes, scale = terms().abs(), None
    if sizes.dtype == torch.float32 and order > 1 and sizes.numel():
        peak = terms().abs().amax(dims, keepdim=True)
        least = torch.finfo(peak.dtype).tiny
        scale = torch.where(peak**order < _SMALL**2, 1 / peak.clamp(min=least), 1)
        sizes = sizes * scale
    total = (sizes**order).sum(dims, keepdim=True) ** (1 / order)
    return total if scale is None else total / scale


@decomposes(aten.linalg_vector_norm.default)
def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if (x.dtype, dtype or x.dtype) != (torch.float32, torch.float32) or not 1 < ord < math.inf:
        return NotImplemented
    dims = list(dim or range(x.ndim))
    result = _length(x) if ord == 2 and len(dims) == x.ndim else norm(lambda: x, ord, dims)
    return result if keepdim else result.squeeze(dims)


def _length(x: Tensor) -> Tensor:
    """A whole tensor's 2-norm, in one pass: float64 needs no scale. It overflows as eager's."""
    total = x.double().square().sum(list(range(x.ndim)), keepdim=True)
    return torch.where(total > torch.finfo(x.dtype).max, math.inf, total.sqrt()).to(x.dtype)
