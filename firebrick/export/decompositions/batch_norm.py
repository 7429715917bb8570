"""BatchNorm in few passes over its input, whatever the layout."""

from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten


def _per_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _folded(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """One scale and one shift for each channel, which a convolution applies in its epilogue."""
    inverse = torch.rsqrt(variance + eps)
    scale = inverse if weight is None else inverse * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return x * _per_channel(x, scale) + _per_channel(x, shift), mean, inverse


@decomposes(aten._native_batch_norm_legit_functional.default)
def _normalised(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    """Two plain sums: with `eps` added, the variance needs none of `var_mean`'s scaling."""
    if not training or not x.numel():
        return NotImplemented
    axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    mean = x.mean(axes)
    variance = (x - _per_channel(x, mean)).square().sum(axes) / count
    inverse = torch.rsqrt(variance + eps)
    result = (x - _per_channel(x, mean)) * _per_channel(x, inverse)
    result = result if weight is None else result * _per_channel(x, weight)
    result = result if bias is None else result + _per_channel(x, bias)
    if running_mean is None or running_variance is None:
        return [result, mean, inverse]
    pairs = (mean, running_mean), (variance * count / (count - 1), running_variance)
    return [result, mean, inverse, *(momentum * new + (1 - momentum) * old for new, old in pairs)]


@decomposes(aten._native_batch_norm_legit.no_stats)
def _without_statistics(x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    return _normalised(x, weight, bias, None, None, *settings)
