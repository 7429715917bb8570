"""Discrete Fourier transforms of any length, as matmuls with small constant matrices.

A free length has no known factors. Its matrix is computed in the call, or, if that could be large,
it becomes a convolution whose length suits the bound.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.decompositions.complex_arithmetic import bilinear
from firebrick.export.decompositions.complex_table import decomposes_complex, joined, parts
from firebrick.export.symbolic import is_symbolic, size_of
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound

# Up to these lengths, one matmul with the whole matrix does better than splitting it.
MAX_DIRECT = 128
MAX_DIRECT_REAL = 256
MAX_DIRECT_PRIME = 512

FORWARD, INVERSE = -1, 1  # the sign of the exponent


@decomposes_complex(aten._fft_c2c.default)
def _complex_to_complex(z: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    result = _along(z, dim, FORWARD if forward else INVERSE)
    return _normalised(result, z.shape, dim, normalization)


@decomposes_complex(aten._fft_r2c.default)
def _real_to_complex(x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    rows, n = x.movedim(dim[-1], -1), x.shape[dim[-1]]
    kept = n // 2 + 1 if onesided else n
    if _longest(n) <= MAX_DIRECT_REAL:
        spectrum = _times_matrix(rows, _roots(n, kept, n, FORWARD))
    else:
        real, imaginary = parts(_transform(rows, FORWARD)[..., :kept])
        # A rounding error in a bin that must be real would flip its angle between pi and -pi.
        spectrum = joined(real, torch.where(2 * torch.arange(kept) % n == 0, 0, imaginary))
    result = _along(spectrum.movedim(-1, dim[-1]), dim[:-1], FORWARD)
    return _normalised(result, x.shape, dim, normalization)


@decomposes_complex(aten._fft_c2r.default)
def _complex_to_real(z: Tensor, dim: Sequence[int], normalization: int, n: int) -> Tensor:
    kept = n // 2 + 1
    half = _along(z.narrow(dim[-1], 0, kept), dim[:-1], INVERSE).movedim(dim[-1], -1)
    # A bin also stands for its mirror image, unless it is its own.
    numbers = _library_for(n)
    copies = numbers.where(2 * numbers.arange(kept) % n == 0, 1.0, 2.0)
    if _longest(n) <= MAX_DIRECT_REAL:
        signal = _times_matrix(half, _roots(kept, n, n, INVERSE) * copies[:, None])
    else:
        signal = _transform(_padded(half * _constant(copies, half), n), INVERSE)
    result = parts(signal)[0].movedim(-1, dim[-1])
    return _normalised(result, result.shape, dim, normalization)


def _normalised(x: Tensor, shape: Sequence[int], dims: Sequence[int], normalization: int) -> Tensor:
    """`normalization` 0, 1 and 2 divide by 1, the root of the length, and the length."""
    length = math.prod(shape[dim] for dim in dims)
    return x * length ** (-normalization / 2) if normalization else x


def _along(z: Tensor, dims: Sequence[int], sign: int) -> Tensor:
    for dim in dims:
        z = _transform(z.movedim(dim, -1), sign).movedim(-1, dim)
    return z


def _transform(x: Tensor, sign: int) -> Tensor:
    """Along the last axis, by Cooley and Tukey's factoring (1965). `x` may be real."""
    n = x.shape[-1]
    p = 1 if is_symbolic(n) else max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0)
    if _longest(n) <= (MAX_DIRECT_PRIME if p == 1 else MAX_DIRECT):
        return _times_matrix(x, _roots(n, n, n, sign))
    if p == 1:
        return _by_convolution(x, sign)
    columns = _transform(x.unflatten(-1, (p, n // p)).mT, sign)
    turned = columns * _constant(_roots(n // p, p, n, sign), x)
    return _transform(turned.mT, sign).mT.flatten(-2)


def _by_convolution(x: Tensor, sign: int) -> Tensor:
    """Bluestein's method (1970), for a long prime length."""
    n = x.shape[-1]
    size = 1 << (2 * _longest(n) - 2).bit_length()
    chirp: Any
    kernel: Any
    if is_symbolic(n):
        places = torch.arange(size)
        places = places.minimum(size - places)
        turns = _turned(places * places % (2 * n), 2 * n, sign)
        chirp, kernel = turns[:n], _transform(torch.where(places < n, turns.conj(), 0), FORWARD)
    else:
        chirp = np.exp(sign * 1j * np.pi / n * (np.arange(n, dtype=np.int64) ** 2 % (2 * n)))
        kernel = np.fft.fft(
            np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
        )
    spectrum = _transform(_padded(x * _constant(chirp, x), size), FORWARD)
    convolved = _transform(spectrum * _constant(kernel / size, x), INVERSE)
    return convolved[..., :n] * _constant(chirp, x)


def _longest(n: int) -> int:
    return bound(size_of(n))


def _library_for(n: int) -> Any:
    """numpy makes constants, and torch makes ops that the call runs."""
    return torch if is_symbolic(n) else np


def _turned(powers: Tensor, n: int, sign: int) -> Tensor:
    angles, is_quarter = powers.double() * (sign * 2 * math.pi) / n, 4 * powers % n == 0
    return joined(*(torch.where(is_quarter, x.round(), x) for x in (angles.cos(), angles.sin())))


def _roots(rows: int, columns: int, n: int, sign: int) -> Any:
    """Powers of the n-th root of unity, exact at quarter turns."""
    if is_symbolic(n):
        exponents = torch.arange(rows).outer(torch.arange(columns)) % n
        return _turned(torch.arange(n), n, sign)[exponents.clamp(0, n - 1)]
    powers = np.outer(np.arange(rows, dtype=np.int64), np.arange(columns)) % n
    roots = np.exp(sign * 2j * np.pi / n * powers)
    return np.where(4 * powers % n == 0, roots.round(), roots)


def _times_matrix(x: Tensor, matrix: Any) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return bilinear(torch.mm, rows, _constant(matrix, x)).reshape(*x.shape[:-1], matrix.shape[1])


def _padded(x: Tensor, length: int) -> Tensor:
    return torch.constant_pad_nd(x, (0, length - x.shape[-1]))


def _constant(values: np.ndarray | Tensor, like: Tensor) -> Tensor:
    """Rounded once, to the precision of `like`."""
    if isinstance(values, Tensor):
        return values.to(like.dtype.to_complex() if values.is_complex() else like.dtype.to_real())
    single: Any = np.complex64 if np.iscomplexobj(values) else np.float32
    is_double = like.dtype.to_real() == torch.float64
    return torch.from_numpy(values if is_double else values.astype(single))
