"""Pairwise distances, and products of three tensors."""

import math
import string
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from firebrick.export.decompositions.selection import runs
from firebrick.export.decompositions.spreads import norm
from firebrick.export.decompositions.table import decomposes
from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import aten


def _differences(a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    """Made anew for each use, because a value that is used twice is stored."""
    return lambda: a.unsqueeze(-2) - b.unsqueeze(-3)


@decomposes(aten._cdist_forward.default)
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    gaps = _differences(a, b)().abs()
    if p == 0 or not a.shape[-1]:
        return gaps.ceil().clamp(max=1).sum(-1)
    return gaps.amax(-1) if p == math.inf else norm(_differences(a, b), p, [-1]).squeeze(-1)


@decomposes(aten._cdist_backward.default)
def _cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    gaps, distances = _differences(a, b), distances.unsqueeze(-1)
    if p == 0:
        slopes = torch.zeros_like(gaps())
    elif p == 2:
        slopes = gaps() / distances
    else:
        sizes = (
            gaps().abs() == distances if p == math.inf else (gaps().abs() / distances) ** (p - 1)
        )
        slopes = torch.where(gaps() == 0, 0, sizes.to(a.dtype).copysign(gaps()))
    each = (torch.where(distances == 0, 0, slopes) * gradient.unsqueeze(-1)).sum(-2)
    return each if gaps().numel() else torch.zeros_like(a)  # eager then broadcasts nothing


def _pairs(count: int) -> list[Tensor]:
    """The rows and the columns above a square's diagonal."""
    if not is_symbolic(count):
        return list(torch.triu_indices(count, count, 1))
    total, every = count * (count - 1) // 2, torch.arange(count)
    starts = every * count - every * (every + 1) // 2
    rows = (runs(starts, total) - 1).clamp(0, count - 1)
    return [rows, torch.arange(total) - starts[rows] + rows + 1]


@decomposes(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    rows, columns = _pairs(len(x))
    return _cdist(x, x, p)[rows, columns]


@decomposes(aten._pdist_backward.default)
def _pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    def square(values: Tensor) -> Tensor:
        upper = x.new_zeros(len(x), len(x))
        upper = upper.index_put(tuple(_pairs(len(x))), values)
        return upper + upper.T

    return _cdist_backward(square(gradient), x, x, p, square(distances))


@decomposes(aten._trilinear.default)
def _trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    not_in_a: Sequence[int],
    not_in_b: Sequence[int],
    not_in_c: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int = 1,
) -> Tensor:
    rank = a.ndim + len(not_in_a)
    *operands, result = (
        "".join(string.ascii_letters[i] for i in range(rank) if not {i, i - rank} & set(absent))
        for absent in (not_in_a, not_in_b, not_in_c, summed)
    )
    return torch.einsum(f"{','.join(operands)}->{result}", a, b, c)


@decomposes(aten.addbmm.default)
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
    return aten.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)
