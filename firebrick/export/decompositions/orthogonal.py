"""Orthogonal polynomials, by their three-term recurrences."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.series import wide
from firebrick.export.decompositions.table import decomposes
from firebrick.export.loops.scan import scan
from firebrick.export.torch_compat import aten

# A loop has a fixed length, so a degree that is known only at run time needs a bound.
MAX_DEGREE = 256

Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From x, k and the polynomials of degrees k and k - 1, the one of degree k + 1."""


def _evaluate(first: Callable[[Tensor], Tensor], following: Recurrence, x: Any, n: Any) -> Tensor:
    iterations = MAX_DEGREE if isinstance(n, Tensor) else max(int(n), 1)
    x, degree = torch.broadcast_tensors(wide(x), wide(n).trunc())
    problem = f"A polynomial's degree is over {MAX_DEGREE}; give it as a Python number"
    aten._assert_async.msg((degree <= iterations).all(), problem)

    def step(pair: tuple[Tensor, Tensor], k: Tensor) -> Any:
        return (torch.where(k < degree, following(x, k, *pair), pair[0]), pair[0]), None

    (value, _), _ = scan(step, (first(x), torch.ones_like(x)), torch.arange(1, iterations).double())
    return torch.where(degree < 0, 0, torch.where(degree == 0, 1, value))


def _chebyshev(slope: int, intercept: int, shifted: bool, x: Any, n: Any) -> Tensor:
    x = 2 * wide(x) - 1 if shifted else x
    return _evaluate(lambda x: slope * x + intercept, lambda x, k, p, q: 2 * x * p - q, x, n)


for _kind, _line in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    for _prefix in ("", "shifted_"):
        _op = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}")
        decomposes(_op)(partial(_chebyshev, *_line, bool(_prefix)))


def _hermite(scale: int, x: Any, n: Any) -> Tensor:
    value = _evaluate(lambda x: scale * x, lambda x, k, p, q: scale * (x * p - k * q), x, n)
    # torch gives up beyond these degrees.
    is_double = torch.result_type(x, n) == torch.float64
    return torch.where(wide(n).trunc() > (512 if is_double else 128), math.nan, value)


decomposes(aten.special_hermite_polynomial_h)(partial(_hermite, 2))
decomposes(aten.special_hermite_polynomial_he)(partial(_hermite, 1))
decomposes(aten.special_laguerre_polynomial_l)(
    partial(_evaluate, lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
)
decomposes(aten.special_legendre_polynomial_p)(
    partial(_evaluate, lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
)
