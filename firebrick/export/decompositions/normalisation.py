"""Layer and group norm.

Cheap terms are written out wherever they are used, since a value with two users goes to memory.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

_FLOATS = (torch.float32, torch.float64)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.sum(list(axes)) if axes else x


@decomposes(aten.native_layer_norm.default)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    if x.dtype not in _FLOATS:
        return NotImplemented
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    scale = ((x - mean).square().mean(axes, keepdim=True) + eps).rsqrt()
    return _affine((x - mean) * scale, weight, bias), mean, scale


@decomposes(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    if x.dtype not in _FLOATS:
        return NotImplemented
    axes, rows = list(range(-len(shape), 0)), list(range(x.ndim - len(shape)))
    shift = _affine(gradient, weight).mean(axes, keepdim=True)
    slope = (_affine(gradient, weight) * (x - mean)).mean(axes, keepdim=True) * scale.square()
    for_x = (_affine(gradient, weight) - shift - (x - mean) * slope) * scale
    return for_x, _sum(gradient * ((x - mean) * scale), rows), _sum(gradient, rows)


class _Groups:
    """Sums go by channel first, which suits channels first and channels last alike."""

    def __init__(self, x: Tensor, groups: int) -> None:
        self.pixels, self._groups = list(range(2, x.ndim)), groups
        self._count, self._channels = math.prod(x.shape[1:]) // groups, x.shape[1]

    def mean(self, by_channel: Tensor) -> Tensor:
        return by_channel.unflatten(1, (self._groups, -1)).sum(2) / self._count

    def spread(self, by_group: Tensor) -> Tensor:
        return by_group.unsqueeze(2).expand(-1, -1, self._channels // self._groups).flatten(1)

    def wide(self, by_channel: Tensor) -> Tensor:
        return by_channel[(..., *[None] * len(self.pixels))]


@decomposes(aten.native_group_norm.default)
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rows: int,
    channels: int,
    pixels: int,
    count: int,
    eps: float,
) -> tuple[Tensor, ...]:
    if x.dtype not in _FLOATS or x.shape[:2] != (rows, channels) or not x.numel():
        return NotImplemented
    groups = _Groups(x, count)
    mean = groups.mean(_sum(x, groups.pixels))
    centre = groups.wide(groups.spread(mean))
    scale = (groups.mean(_sum((x - centre).square(), groups.pixels)) + eps).rsqrt()
    factor = groups.wide(_affine(groups.spread(scale), weight))
    return _affine(x - centre, factor, None if bias is None else groups.wide(bias)), mean, scale


@decomposes(aten.native_group_norm_backward.default)
def _group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    rows: int,
    channels: int,
    pixels: int,
    count: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    if not x.numel():
        return x.clone(), x.new_zeros(channels), x.new_zeros(channels)
    if x.dtype not in _FLOATS or x.shape[:2] != (rows, channels):
        return NotImplemented
    groups = _Groups(x, count)
    centre, scales = groups.wide(groups.spread(mean)), groups.spread(scale)
    total = _sum(gradient, groups.pixels)
    along = _sum(gradient * (x - centre), groups.pixels) * scales
    shift = groups.wide(groups.spread(groups.mean(_affine(total, weight)) * scale))
    slope = groups.wide(groups.spread(groups.mean(_affine(along, weight)) * scale.square()))
    for_x = gradient * groups.wide(_affine(scales, weight)) - shift - (x - centre) * slope
    return for_x, along.sum(0), total.sum(0)
