"""Bessel and Airy functions: power series near zero, and a fit of Hankel's integral beyond."""

import cmath
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from firebrick.export.decompositions.series import fitted, polynomial, tolerance_for, wide
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

prims = torch.ops.prims

# Where each power series ends: that of I cancels nothing, and that of K cancels most.
END_I, END_J, END_K = 20, 4, 2


def _envelope(order: float, z: np.ndarray) -> np.ndarray:
    """K(z) / (sqrt(pi / 2z) * exp(-z)), by the trapezoid rule in the logarithm of the variable."""
    t = np.exp(np.arange(math.log(2 * END_I - 0.1), -80, -0.1))
    weights = np.exp(-t) * t ** (order + 0.5)
    return (1 + np.outer(0.5 / z, t)) ** (order - 0.5) @ weights / weights.sum()


def _decaying(order: float, x: Tensor, end: float, tolerance: float) -> Tensor:
    """The envelope at x from `end` up, or at -x if `end` is negative."""
    return fitted(abs(end) / x, lambda u: _envelope(order, end / u), tolerance)


def _wave(order: float, x: Tensor, end: float, phase: float, tolerance: float) -> Tensor:
    """cos(x - phase), with the corrections that fade as x grows."""

    def turned(u: np.ndarray) -> np.ndarray:
        return _envelope(order, -1j * end / u) * cmath.exp(-1j * phase)

    real = fitted(end / x, lambda u: turned(u).real, tolerance)
    return real * x.cos() - fitted(end / x, lambda u: turned(u).imag, tolerance) * x.sin()


def _power_series(
    order: int,
    x: Tensor,
    sign: int,
    end: float,
    tolerance: float,
    weight: Callable[[int], float] = lambda k: 1,
) -> Tensor:
    """J for a `sign` of -1, and I for 1."""
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(2 * END_I)]
    sizes = [term * (end / 2) ** (2 * k) for k, term in enumerate(terms)]
    count = max(k for k, size in enumerate(sizes) if size > tolerance * max(sizes) / 10) + 1
    total = polynomial(x * x / 4, [terms[k] * sign**k * weight(k) for k in range(count)])
    return total * x / 2 if order else total


def _singular(order: int, x: Tensor, sign: int, end: float, tolerance: float) -> Tensor:
    """pi / 2 times Y for a `sign` of -1. For 1, it is K with the sign of (-1) ** (order + 1)."""

    def digammas(k: int) -> float:
        return sum(1 / j for n in (k, k + order) for j in range(1, n + 1)) / 2 - np.euler_gamma

    regular = partial(_power_series, order, x, sign, end, tolerance)
    total = (x / 2).log() * regular() - regular(digammas)
    return torch.where(x == 0, 0, total) + sign / x.abs() if order else total


def _j(order: int, given: Tensor) -> Tensor:
    x, tolerance = wide(given), tolerance_for(given)
    far = _wave(order, x.abs(), END_J, (2 * order + 1) * math.pi / 4, tolerance)
    far = far * (math.pi / 2 * x.abs()).rsqrt() * (x.sign() if order else 1)
    return torch.where(x.abs() < END_J, _power_series(order, x, -1, END_J, tolerance), far)


def _y(order: int, given: Tensor) -> Tensor:
    x, tolerance = wide(given), tolerance_for(given)
    far = _wave(order, x, END_J, (2 * order + 3) * math.pi / 4, tolerance)
    near = _singular(order, x, -1, END_J, tolerance) * (2 / math.pi)
    return torch.where(x < END_J, near, far * (math.pi / 2 * x).rsqrt())


def _i(order: int, scaled: bool, given: Tensor) -> Tensor:
    x, tolerance = wide(given), tolerance_for(given)
    near, size = _power_series(order, x, 1, END_I, tolerance), x.abs()
    far = _decaying(order, size, -END_I, tolerance) * (2 * math.pi * size).rsqrt()
    far = far.copysign(x) if order else far
    near, far = (near * (-size).exp(), far) if scaled else (near, far * size.exp())
    return torch.where(size < END_I, near, far)


def _k(order: int, scaled: bool, given: Tensor) -> Tensor:
    x, tolerance = wide(given), tolerance_for(given)
    near = _singular(order, x, 1, END_K, tolerance) * (1 if order else -1)
    far = _decaying(order, x, END_K, tolerance) * (2 / math.pi * x).rsqrt()
    near, far = (near * x.exp(), far) if scaled else (near, far * (-x).exp())
    return torch.where(x < END_K, near, far)


decomposes(aten.special_bessel_j0.default, prims.bessel_j0)(partial(_j, 0))
decomposes(aten.special_bessel_j1.default, prims.bessel_j1)(partial(_j, 1))
decomposes(aten.special_bessel_y0.default)(partial(_y, 0))
decomposes(aten.special_bessel_y1.default)(partial(_y, 1))
decomposes(aten.i0, aten.special_modified_bessel_i0, prims.bessel_i0)(partial(_i, 0, False))
decomposes(aten.special_i1, aten.special_modified_bessel_i1, prims.bessel_i1)(partial(_i, 1, False))
decomposes(aten.special_i0e, prims.bessel_i0e)(partial(_i, 0, True))
decomposes(aten.special_i1e, prims.bessel_i1e)(partial(_i, 1, True))
decomposes(aten.special_modified_bessel_k0)(partial(_k, 0, False))
decomposes(aten.special_modified_bessel_k1)(partial(_k, 1, False))
decomposes(aten.special_scaled_modified_bessel_k0)(partial(_k, 0, True))
decomposes(aten.special_scaled_modified_bessel_k1)(partial(_k, 1, True))


@decomposes(aten.special_spherical_bessel_j0.default, prims.spherical_bessel_j0)
def _spherical_j0(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


@decomposes(aten.special_airy_ai.default)
def _airy(given: Tensor) -> Tensor:
    x, tolerance = wide(given), tolerance_for(given)
    # Ai'' = x * Ai links each Taylor coefficient to the third before it.
    even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [-(3 ** (-1 / 3)) / math.gamma(1 / 3)]
    for n in range(3, 36, 3):
        even.append(even[-1] / (n * (n - 1)))
        odd.append(odd[-1] / (n * (n + 1)))
    near = polynomial(x**3, even) + x * polynomial(x**3, odd)
    root = x.abs().sqrt()
    zeta = root**3 * (2 / 3)
    right = _decaying(1 / 3, zeta, END_K, tolerance) * (-zeta).exp() / 2
    far = torch.where(x > 0, right, _wave(1 / 3, zeta, END_K, math.pi / 4, tolerance))
    result = torch.where(zeta < END_K, near, far * (math.pi * root).rsqrt())
    return torch.where(x.isinf(), math.nan, result)
