"""Polynomials for the special functions, which compute in float64 and round once at the end."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import torch
from numpy.polynomial import chebyshev
from torch import Tensor

FIT_DEGREE = 48


def wide(x: Tensor | float) -> Tensor:
    return x.double() if isinstance(x, Tensor) else torch.full((), x, dtype=torch.float64)


def tolerance_for(x: Tensor) -> float:
    """Terms below this are dropped. The margin is for cancellation between series."""
    return 1e-17 if x.dtype == torch.float64 else 1e-10


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def fitted(x: Tensor, function: Callable[[Any], Any], tolerance: float) -> Tensor:
    """A smooth numpy function on [0, 1], by Chebyshev interpolation and Clenshaw's recurrence."""
    series = chebyshev.chebinterpolate(lambda t: function((t + 1) / 2), FIT_DEGREE)
    # The last coefficients are rounding noise, which never falls below a few 1e-16.
    first, *rest = chebyshev.chebtrim(series, max(tolerance, 2e-15)).tolist()
    t = 2 * x - 1
    twice, current, previous = 2 * t, 0.0, 0.0
    for coefficient in reversed(rest):
        current, previous = twice * current - previous + coefficient, current
    return t * current - previous + first


@cache
def bernoulli(n: int) -> Fraction:
    earlier = sum((math.comb(n + 1, k) * bernoulli(k) for k in range(n)), Fraction(0))
    return -earlier / (n + 1) if n else Fraction(1)
