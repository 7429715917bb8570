"""grid_sample in two and three dimensions, as one gather of all the corners."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75


def _padded(at: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = torch.where(at < low, low - at, at - low)
        rest = distance.fmod(2 * max(span, 1))
        at = torch.where(rest < span, rest, 2 * span - rest) + low
    # The gradient on the border must be 0, and clamp's is 1 there before torch 2.14.
    return torch.where(at >= size - 1, size - 1, torch.where(at > 0, at, 0))


def _taps(
    grid: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Places and weights along one axis, for a `grid` that ends in an axis of 1."""
    at = (grid + 1) * ((size - 1) / 2) if align_corners else ((grid + 1) * size - 1) / 2
    if mode == _CUBIC:
        places = at.detach().floor() + torch.arange(-1, 3)
        gap = torch.where(torch.arange(4) < 2, at - places, places - at)
        near = ((_CUBIC_SLOPE + 2) * gap - (_CUBIC_SLOPE + 3)) * gap * gap + 1
        far = (((gap - 5) * gap + 8) * gap - 4) * _CUBIC_SLOPE
        weights = torch.where(torch.arange(4) % 3 == 0, far, near)
        return _padded(places, size, padding, align_corners), weights
    at = _padded(at, size, padding, align_corners)
    if mode == _NEAREST:
        return at.detach().round(), torch.ones_like(at)
    below = at.detach().floor()
    return below + torch.arange(2), torch.cat([below + 1 - at, at - below], -1)


@decomposes(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    batch, channels, *sizes = x.shape
    points = grid.flatten(1, -2)
    corners = []
    for axis, size in enumerate(sizes):
        coordinate = points.narrow(-1, len(sizes) - 1 - axis, 1)
        places, weights = _taps(coordinate, size, mode, padding, align_corners)
        inside = (places >= 0) & (places <= size - 1)
        offsets = torch.where(inside, places, 0).long() * math.prod(sizes[axis + 1 :])
        corners.append((offsets, weights, inside))
    offsets, weights, inside = corners[0]
    for more in corners[1:]:
        offsets = (offsets.unsqueeze(-1) + more[0].unsqueeze(-2)).flatten(-2)
        weights = (weights.unsqueeze(-1) * more[1].unsqueeze(-2)).flatten(-2)
        inside = (inside.unsqueeze(-1) & more[2].unsqueeze(-2)).flatten(-2)
    index = offsets.clamp(0, math.prod(sizes) - 1).flatten(1).unsqueeze(-1).expand(-1, -1, channels)
    values = x.flatten(2).mT.gather(1, index).unflatten(1, offsets.shape[1:])
    # In three dimensions torch skips the corners that are outside, so their NaNs count for nothing.
    weights = torch.where(inside, weights, 0) if len(sizes) == 3 else weights
    terms = torch.where(inside.unsqueeze(-1), values, 0) * weights.unsqueeze(-1)
    return terms.sum(2).mT.reshape(batch, channels, *grid.shape[1:-1])


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Where each pixel of an image of `size` lands under its row's matrix."""
    sides, terms = size[2:], []
    for axis, side in enumerate(sides):
        span = max(side - 1, 1) if align_corners else side
        places = (2 * torch.arange(side) - (side - 1)).to(theta.dtype) / span
        terms.append(places.view(-1, *[1] * (len(sides) - axis)))
    *columns, grid = theta[(slice(None), *[None] * len(sides))].unbind(-1)
    for places, column in zip(reversed(terms), columns, strict=True):
        grid = grid + places * column
    return grid


@decomposes(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def _sample_backward(gradient: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    with torch.enable_grad():
        x, grid = x.detach().requires_grad_(), grid.detach().requires_grad_()
        return torch.autograd.grad(
            _sample(x, grid, *options[:3]), [x, grid], gradient, allow_unused=True
        )
