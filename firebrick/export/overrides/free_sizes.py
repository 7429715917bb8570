"""Functions whose arguments or gradients torch works out from plain numbers, for free sizes."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decompositions.resampling.grid_sample import affine_grid
from firebrick.export.overrides.table import overrides_if_free
from firebrick.export.symbolic import is_symbolic, size_of
from firebrick.export.symbolic.questions import require
from firebrick.export.torch_compat import aten
from firebrick.export.trace.size_numbers import tensor_of
from firebrick.runtime.sizes import bound

overrides_if_free(torch.affine_grid_generator)(affine_grid)


def _wide(number: Any) -> Tensor:
    return (number if isinstance(number, Tensor) else tensor_of(size_of(number))).double()


@overrides_if_free(torch.linspace)
def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    if options.get("out") is not None or any(isinstance(x, complex) for x in (start, end)):
        return NotImplemented
    start, end, number = _wide(start), _wide(end), torch.arange(steps)
    step = (end - start) / max(steps - 1, 1)
    # As in torch, each half counts from its own end, so that both ends are exact.
    is_early = number < max(steps // 2, 1)
    values = torch.where(is_early, start + step * number, end - step * (steps - 1 - number))
    values = values.detach().to(dtype or torch.get_default_dtype())
    return values.requires_grad_(options.get("requires_grad", False))


@overrides_if_free(torch.logspace)
def _logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, **options: Any
) -> Tensor:
    powers = _linspace(start, end, steps, dtype=torch.float64, **options)
    if powers is NotImplemented:
        return powers
    return (base**powers).to(dtype or torch.get_default_dtype())


def _taper(
    profile: Any, window_length: int, periodic: bool = True, *shape: float, **options: Any
) -> Tensor:
    """`profile` is a function of the place in the window, from 0 to 1."""
    named = {name: options[name] for name in ("alpha", "beta") if name in options}
    places = torch.arange(window_length).double() / max(window_length - (not periodic), 1)
    values = torch.where(_wide(window_length) == 1, 1, profile(places, *shape, **named))
    values = values.to(options.get("dtype") or torch.get_default_dtype())
    return values.requires_grad_(options.get("requires_grad", False))


def _raised_cosine(at: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * (2 * math.pi * at).cos()


def _kaiser(at: Tensor, beta: float = 12.0) -> Tensor:
    return (beta * (1 - (2 * at - 1) ** 2).sqrt()).i0() / _wide(beta).i0()


for _window, _profile in {
    torch.hann_window: lambda at: _raised_cosine(at, 0.5, 0.5),
    torch.hamming_window: _raised_cosine,
    torch.blackman_window: lambda at: (
        _raised_cosine(at, 0.42, 0.5) + 0.08 * (4 * math.pi * at).cos()
    ),
    torch.bartlett_window: lambda at: 1 - (2 * at - 1).abs(),
    torch.kaiser_window: _kaiser,
}.items():
    overrides_if_free(_window)(partial(_taper, _profile))


def _frequencies(is_real: bool, n: int, d: float = 1.0, **options: Any) -> Tensor:
    bins = torch.arange(n // 2 + 1 if is_real else n)
    bins = bins if is_real else torch.where(bins < (n + 1) // 2, bins, bins - n)
    values = (bins / (_wide(n) * d)).to(options.get("dtype") or torch.get_default_dtype())
    return values.requires_grad_(options.get("requires_grad", False))


overrides_if_free(torch.fft.fftfreq)(partial(_frequencies, False))
overrides_if_free(torch.fft.rfftfreq)(partial(_frequencies, True))


@overrides_if_free(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **named: Any) -> Any:
    if not isinstance(sections, int) or sections < 1:
        return NotImplemented
    size, longer = input.shape[dim] // sections, input.shape[dim] % sections
    edges = [number * size + min(number, longer) for number in range(sections + 1)]
    return tuple(aten.slice(input, dim, *ends) for ends in itertools.pairwise(edges))


@overrides_if_free(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    pairs = list(zip(input.shape, indices.shape, strict=True))
    shape = [other if own == 1 else own for own, other in pairs]
    shape[dim] = -1
    indices = torch.where(indices < 0, indices + input.shape[dim], indices)
    return input.expand(shape).gather(dim, indices.expand(shape))


@overrides_if_free(torch.kron, Tensor.kron)
def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    pairs = list(zip(*([1] * (rank - x.ndim) + [*x.shape] for x in (input, other)), strict=True))
    outer = input.reshape([n for size, _ in pairs for n in (size, 1)])
    inner = other.reshape([n for _, size in pairs for n in (1, size)])
    return (outer * inner).reshape([a * b for a, b in pairs])


@overrides_if_free(torch.block_diag)
def _block_diag(*tensors: Tensor) -> Tensor:
    blocks = list(map(torch.atleast_2d, tensors))
    edges = [0, *itertools.accumulate(block.shape[1] for block in blocks)]
    ends = zip(blocks, itertools.pairwise(edges), strict=True)
    return torch.cat([F.pad(block, (start, edges[-1] - stop)) for block, (start, stop) in ends])


@overrides_if_free(F.bilinear)
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


@overrides_if_free(torch.trace, Tensor.trace)
def _trace(input: Tensor) -> Tensor:
    return input.diagonal().sum() if input.ndim == 2 else NotImplemented


@overrides_if_free(torch.sgn, Tensor.sgn)
def _sgn(input: Tensor) -> Tensor:
    return NotImplemented if input.is_complex() else input.sign()


@overrides_if_free(torch.cumprod, Tensor.cumprod)
def _cumprod(input: Tensor, dim: int, *, dtype: Any = None, out: Any = None) -> Tensor:
    """Each round doubles the factors that every element holds. Its gradient is right at zeros."""
    if out is not None or not input.requires_grad or not is_symbolic(length := input.shape[dim]):
        return NotImplemented
    x = input.to(dtype or input.dtype).movedim(dim, -1)
    for power in range((bound(size_of(length)) - 1).bit_length()):
        x = x * F.pad(x, (2**power, 0), value=1)[..., :length]
    return x.movedim(-1, dim).contiguous()


@overrides_if_free(torch.gradient)
def _gradient(input: Tensor, *, spacing: Any = None, dim: Any = None, edge_order: int = 1) -> Any:
    dims = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    spacings = spacing if isinstance(spacing, Sequence) else [spacing] * len(dims)
    return tuple(
        _slopes(input.movedim(axis, -1), 1.0 if own is None else own, edge_order).movedim(-1, axis)
        for axis, own in zip(dims, spacings, strict=True)
    )


def _slopes(x: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Of the parabola through each point and its neighbours. `spacing` may hold coordinates."""
    if edge_order not in (1, 2) or not require(size_of(x.shape[-1] > edge_order)):
        raise RuntimeError(f"{x.shape[-1]} points are too few for an edge_order of {edge_order}")
    is_even = not isinstance(spacing, Tensor) or not spacing.ndim
    gaps = torch.ones(x.shape[-1] - 1, dtype=x.dtype) * spacing if is_even else spacing.diff()
    chords = x.diff() / gaps
    bends = chords.diff() / (gaps[:-1] + gaps[1:])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * gaps[0], last + bends[..., -1:] * gaps[-1]
    return torch.cat([first, chords[..., :-1] + bends * gaps[:-1], last], -1)
