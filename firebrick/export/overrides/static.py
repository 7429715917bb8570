"""Functions whose results have fixed shapes, though torch reads values or selects on the way."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decompositions.selection import listed
from firebrick.export.overrides.table import overrides, overrides_if_free
from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import aten


@overrides(F.gaussian_nll_loss)
def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, **options: Any
) -> Tensor:
    if not isinstance(var, Tensor):
        var = torch.full_like(input, var)
    aten._assert_async.msg(~(var < 0).any(), "A variance is negative")
    var = var.unsqueeze(-1) if var.shape == input.shape[:-1] != input.shape else var
    # The floor changes the value and not the gradient.
    var = torch.where(var < options["eps"], var - var.detach() + options["eps"], var)
    loss = (var.log() + (input - target) ** 2 / var) * 0.5
    loss = loss + math.log(2 * math.pi) / 2 if options["full"] else loss
    reductions: dict[str, Any] = {"mean": loss.mean, "sum": loss.sum, "none": loss.clone}
    return reductions[options["reduction"]]()


@overrides(torch.index_fill, Tensor.index_fill)
def _index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return input.masked_fill(listed(input, dim, index), value)


@overrides(torch.index_put, Tensor.index_put)
def _index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """Handles indexing by one mask, where torch's gradient would have a data-dependent shape."""
    if len(indices) != 1 or (mask := indices[0]).dtype != torch.bool:
        return torch.index_put(input, tuple(indices), values, accumulate)
    row = input.shape[mask.ndim :]
    spread = mask.reshape(*mask.shape, *[1] * len(row))
    if values.ndim > len(row) and (count := values.shape[-len(row) - 1]) != 1:
        aten._assert_async.msg(mask.sum() == count, f"A mask must select {count} places")
        values = input.detach().masked_scatter(spread, values.expand(count, *row))
    return torch.where(spread, input + values if accumulate else values, input).view_as(input)


@overrides(torch.istft, Tensor.istft)
def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """When traced, torch's own divides by zero for a bad window, and needs a fixed `length`."""
    options = center, normalized, onesided, None, return_complex
    # This only checks the arguments.
    torch.istft(
        input.new_zeros(input.shape[-2], 2), n_fft, hop_length, win_length, window, *options
    )
    hop, edge = hop_length or n_fft // 4, n_fft // 2 * center
    total, norm = n_fft + hop * (input.shape[-1] - 1), "ortho" if normalized else None
    window = torch.ones(win_length or n_fft, dtype=input.real.dtype) if window is None else window
    left = (n_fft - len(window)) // 2
    window = F.pad(window, (left, n_fft - len(window) - left))

    def overlap_add(frames: Tensor) -> Tensor:
        axis = frames.ndim - 2
        added = aten.unfold_backward(frames, [*frames.shape[:axis], total], axis, n_fft, hop)
        return added[..., edge : total - edge if length is None else edge + length]

    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    overlaps = overlap_add((window**2).expand(input.shape[-1], n_fft))
    problem = "The windows of istft add up to zero at some sample, so it has no inverse"
    aten._assert_async.msg(~(overlaps.abs() < 1e-11).any(), problem)
    result = overlap_add(inverse(input.mT, n_fft, norm=norm) * window) / overlaps
    return result if length is None else F.pad(result, (0, length - result.shape[-1]))


@overrides(torch.combinations)
def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if r == 0:
        return torch.combinations(input, 0)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = torch.tensor(list(choose(range(len(input)), r)), dtype=torch.int64)
    return input[places.reshape(-1, r)]


@overrides(torch.cov, Tensor.cov)
def _cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    given = [each for each in (fweights, aweights) if each is not None]
    if not given and not is_symbolic(input):
        return torch.cov(input, correction=correction)
    input = input if input.is_floating_point() or input.is_complex() else input.float()
    given = given or [torch.ones(input.shape[-1])]
    x, weights = torch.atleast_2d(input), given[0] * given[1] if len(given) == 2 else given[0]
    total = weights.sum()
    if weights.numel():
        valid = (given[0].amin() >= 0) & (given[-1].amin() >= 0) & (total != 0)
        aten._assert_async.msg(valid, "A covariance's weights are negative or all zero")
    lost = 1 if aweights is None or not correction else (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    freedom = (total - correction * lost).clamp(min=0)
    return (centred @ (centred * weights).T.conj() / freedom).squeeze()


@overrides_if_free(torch.corrcoef, Tensor.corrcoef)
def _corrcoef(input: Tensor) -> Tensor:
    if input.is_complex():
        return NotImplemented
    if not (covariance := _cov(input)).ndim:
        return covariance / covariance
    spreads = covariance.diagonal().sqrt()
    return (covariance / spreads.unsqueeze(1) / spreads).clamp(-1, 1)
