"""Distributions that are sampled by rejection, with a fixed number of attempts side by side."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from firebrick.export.torch_compat import aten

Source = Callable[[Sequence[int]], Tensor]
"""Draws a tensor of this shape."""

# Each is accepted at least 7 times in 10, so all of them fail less than once in 10**10.
ATTEMPTS = 20
# Below this mean, counts come from inverting the distribution, cut off after _TERMS.
_SMALL_MEAN, _TERMS = 10, 48


def _first_accepted(candidates: Tensor, accepted: Tensor) -> Tensor:
    return candidates.gather(0, accepted.int().argmax(0, keepdim=True))[0]


def gamma(positive: Source, normal: Source, shape: Tensor) -> Tensor:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
    size = [ATTEMPTS // 2, *shape.shape]  # here 19 in 20 are accepted
    d = torch.where(shape < 1, shape + 1, shape).double() - 1 / 3
    x = normal(size).double()
    v = (1 + x / (9 * d).sqrt()) ** 3
    accepted = positive(size).log() < x * x / 2 + d * (1 - v + v.log())
    boost = torch.where(shape < 1, positive(shape.shape).double() ** (1 / shape), 1)
    drawn = (_first_accepted(d * v, accepted) * boost).to(shape.dtype)
    return drawn.clamp(min=torch.finfo(shape.dtype).tiny)


def _inverted(uniform: Tensor, first: Tensor, ratio: Callable[[Tensor], Tensor]) -> Tensor:
    """`first` is the chance of 0, and `ratio(k)` that of k over that of k - 1."""
    counts = torch.arange(_TERMS, dtype=torch.float64).reshape(-1, *[1] * first.ndim)
    chances = torch.where(counts == 0, first, ratio(counts)).cumprod(0)
    return (chances.cumsum(0) < uniform).sum(0)


def _transformed(positive: Source, a: Tensor, b: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Candidates under Hörmann's hat function, and a uniform height below it at each."""
    u = positive([ATTEMPTS, *a.shape]).double() - 0.5
    margin = 0.5 - u.abs()
    return ((2 * a / margin + b) * u + centre).floor(), positive(u.shape) / (a / margin**2 + b)


def poisson(positive: Source, rate: Tensor) -> Tensor:
    """Hörmann, "The transformed rejection method for generating Poisson random variables"."""
    aten._assert_async.msg((rate >= 0).all(), "A Poisson rate is negative or NaN")
    mean = rate.double()
    small = _inverted(positive(mean.shape), (-mean).exp(), lambda k: mean / k)
    b = 0.931 + 2.53 * mean.sqrt()
    k, height = _transformed(positive, -0.059 + 0.02483 * b, b, mean + 0.43)
    chance = k * mean.log() - mean - (k + 1).lgamma()
    accepted = (k >= 0) & ((height * (1.1239 + 1.1328 / (b - 3.4))).log() <= chance)
    return torch.where(mean < _SMALL_MEAN, small, _first_accepted(k, accepted)).to(rate.dtype)


def binomial(positive: Source, count: Tensor, probability: Tensor) -> Tensor:
    """Hörmann, "The generation of binomial random variates" (1993)."""
    n, given = torch.broadcast_tensors(
        count.double().clamp(min=0), probability.double().clamp(0, 1)
    )
    p = given.minimum(1 - given)
    odds, spread = p / (1 - p), (n * p * (1 - p)).sqrt()
    small = _inverted(positive(n.shape), (1 - p) ** n, lambda k: odds * (n - k + 1) / k)
    b, mode = 1.15 + 2.53 * spread, ((n + 1) * p).floor()
    k, height = _transformed(positive, -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5)

    def log_chance(k: Tensor) -> Tensor:
        return k * odds.log() - (k + 1).lgamma() - (n - k + 1).lgamma()

    below = (height * (2.83 + 5.1 / b) * spread).log() <= log_chance(k) - log_chance(mode)
    large = _first_accepted(k, (k >= 0) & (k <= n) & below)
    rarer = torch.where(n * p < _SMALL_MEAN, small.minimum(n), large)
    return torch.where(p.isnan(), math.nan, torch.where(given > p, n - rarer, rarer)).to(
        count.dtype
    )
