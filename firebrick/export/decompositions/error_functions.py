"""The error function's inverses, and its scaled complement."""

import math
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from firebrick.export.decompositions.series import fitted, polynomial, wide
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

prims = torch.ops.prims

# erfinv(y) / y is smooth in log(1 + depth / KNEE), where depth is -log(1 - y * y).
KNEE, MAX_DEPTH = 3, 708
_SPAN = math.log1p(MAX_DEPTH / KNEE)


@decomposes(aten.erfinv.default, prims.erf_inv)
def _erfinv(y: Tensor) -> Tensor:
    size = wide(y).abs()
    return _inverse(size, 1 - size, y.dtype).copysign(y)


@decomposes(aten.special_ndtri.default, prims.ndtri)
def _ndtri(p: Tensor) -> Tensor:
    y = 2 * wide(p) - 1
    return (_inverse(y.abs(), 2 * torch.minimum(wide(p), 1 - wide(p)), p.dtype) * 2**0.5).copysign(
        y
    )


def _inverse(y: Tensor, rest: Tensor, dtype: torch.dtype) -> Tensor:
    """`rest` is 1 - y, with all its digits. Each of Halley's steps triples the correct ones."""
    position = (-(rest * (1 + y)).log() / KNEE).log1p() / _SPAN
    x = y * fitted(position, _log_ratio, 1e-6).exp()
    for _ in range(2 if dtype == torch.float64 else 1):
        miss = torch.where(y < 0.5, x.erf() - y, rest - x.erfc())
        step = miss * (x * x).exp() * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    return torch.where(rest == 0, math.inf, x)


def _log_ratio(position: np.ndarray) -> np.ndarray:
    depth = KNEE * np.expm1(position * _SPAN)
    y = np.sqrt(-np.expm1(-depth))
    quantiles = np.vectorize(NormalDist().inv_cdf)(np.exp(-depth) / (1 + y) / 2)
    return np.log(-quantiles / 2**0.5 / y)


@decomposes(aten.special_erfcx.default, prims.erfcx)
def _erfcx(x: Tensor) -> Tensor:
    x = wide(x)
    terms = [math.prod(0.5 - j for j in range(1, k + 1)) / math.sqrt(math.pi) for k in range(9)]
    return torch.where(x > 25, polynomial(x**-2, terms) / x, (x * x).exp() * x.erfc())


@decomposes(aten.special_log_ndtr.default)
def _log_ndtr(x: Tensor) -> Tensor:
    t = wide(x) / 2**0.5
    return torch.where(t < 0, (_erfcx(-t) / 2).log() - t * t, (t.erfc() / -2).log1p())
