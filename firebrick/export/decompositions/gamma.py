"""The gamma function's family: its logarithm, its derivatives, zeta and the incomplete forms."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.decompositions.series import bernoulli, polynomial, wide
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

prims = torch.ops.prims

# From here up, this many terms of the asymptotic series are exact in float64.
SHIFT = 10
ORDERS = range(2, 18, 2)
# An integrand counts as zero once it has fallen by this many powers of e.
DECAY = 37
NODES = 48


@decomposes(aten.lgamma.default, prims.lgamma)
def _lgamma(x: Tensor) -> Tensor:
    x = wide(x)
    positive = _stirling(torch.where(x < 0, 1 - x, x))
    reflected = (math.pi / _half_turns(x).sin().abs()).log() - positive
    result = torch.where((x == 1) | (x == 2), 0, torch.where(x < 0, reflected, positive))
    return torch.where(x.isinf(), math.inf, result)


def _stirling(x: Tensor) -> Tensor:
    is_small = x < SHIFT
    z, skipped = torch.where(is_small, x + SHIFT, x), math.prod(x + k for k in range(SHIFT))
    tail = polynomial(z**-2, [float(bernoulli(n) / (n * (n - 1))) for n in ORDERS]) / z
    shifted = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + tail
    return shifted - torch.where(is_small, skipped, 1).log()


def _half_turns(x: Tensor) -> Tensor:
    """pi * x, less its whole multiples of pi, which are removed exactly."""
    return math.pi * (x - x.round())


@decomposes(aten.digamma.default, prims.digamma)
def _digamma(x: Tensor) -> Tensor:
    x = wide(x)
    near = torch.where(x < 0, 1 - x, x)
    z, skipped = near + SHIFT, sum((near + k).reciprocal() for k in range(SHIFT))
    tail = polynomial(z**-2, [0, *(float(bernoulli(n) / n) for n in ORDERS)])
    positive = z.log() - 0.5 / z - tail - skipped
    pole = torch.where(x == x.round(), math.nan, math.pi / _half_turns(x).tan())
    return torch.where(x == 0, -1 / x, torch.where(x < 0, positive - pole, positive))


@decomposes(aten.polygamma.default)
def _polygamma(n: int, x: Tensor) -> Tensor:
    if n == 0:
        return _digamma(x)
    return _signed_hurwitz(n + 1, wide(x)) * ((-1) ** (n + 1) * math.gamma(n + 1))


@decomposes(aten.special_zeta, prims.zeta)
def _zeta(s: Any, q: Any) -> Tensor:
    s, q = torch.broadcast_tensors(wide(s), wide(q))
    undefined = (s < 1) | ((q < 0) & (q != q.round()) & (s != s.round()))
    return torch.where(s == 1, math.inf, torch.where(undefined, math.nan, _signed_hurwitz(s, q)))


def _signed_hurwitz(s: Any, q: Tensor) -> Tensor:
    """For a whole `s`, the terms left of zero are the difference of two more zeta values."""
    starts = torch.stack([torch.where(q < 0, q - q.floor(), q), q.ceil() - q, 1 - q])
    right, left, beyond = _hurwitz(s, starts)
    sign = 1 - 4 * (s / 2 - (s / 2).floor()) if isinstance(s, Tensor) else (-1) ** s
    result = torch.where(q < 0, right + sign * (left - beyond), right)
    return torch.where((q <= 0) & (q == q.round()), math.inf, result)


def _hurwitz(s: Any, q: Tensor) -> Tensor:
    """The first terms as they are, and the rest by the Euler-Maclaurin formula."""
    steps = torch.arange(SHIFT).reshape(-1, *[1] * q.ndim)
    z = q + SHIFT
    tail: Any = 0.0
    for n in reversed(ORDERS):
        tail = tail * ((s + n - 1) * (s + n)) / z**2 + float(bernoulli(n) / math.factorial(n))
    size = z.reciprocal() ** (s - 1)
    rest = torch.where(size == 0, 0, size * (1 / (s - 1) + (0.5 + tail * s / z) / z))
    return ((q + steps).reciprocal() ** s).sum(0) + rest


def _incomplete(upper: bool, a: Any, x: Any) -> Tensor:
    a, x = torch.broadcast_tensors(wide(a), wide(x))
    front = (a * x.log() - x - _stirling(a + 1)).exp()
    series = torch.ones_like(x)
    for k in range(24, 0, -1):
        series = 1 + series * x / (a + k)
    tail = front * torch.where(x < 2, series, a * _smaller_tail(a, x))
    tail = torch.where(a.isinf() != x.isinf(), 0, tail)
    tail, is_upper = torch.where((a == 0) & (x > 0), 0, tail), ((x >= 2) & (x >= a)) | (a == 0)
    result = torch.where(is_upper == upper, tail, 1 - tail)
    return torch.where((a >= 0) & (x >= 0), result, math.nan)


def _smaller_tail(a: Tensor, x: Tensor) -> Tensor:
    """With t = x * exp(s), the integrand falls from 1 on the side of x that faces away from a.

    Quadrature takes the same work for any `a`, where series and continued fractions do not.
    """
    gap, ratio = DECAY / (a - x).abs(), DECAY / x
    above = ((DECAY + a * torch.minimum(gap, (2 * ratio).sqrt())) / x).log1p()
    below = torch.minimum(gap, (ratio + (ratio * (ratio + 8)).sqrt()) / 2)
    reach = torch.where(x >= a, above, -below)
    nodes, weights = (
        torch.from_numpy(values).reshape(-1, *[1] * x.ndim)
        for values in np.polynomial.legendre.leggauss(NODES)
    )
    s = reach * ((nodes + 1) / 2)
    return ((a * s - x * s.expm1()).exp() * weights).sum(0) * reach.abs() / 2


decomposes(aten.igamma.default, prims.igamma)(partial(_incomplete, False))
decomposes(aten.igammac.default, prims.igammac)(partial(_incomplete, True))
