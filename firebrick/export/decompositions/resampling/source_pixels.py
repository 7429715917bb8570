"""The pixels that a resize reads and their weights, as formulas, for sides that are free.

They follow torch's CPU kernels, with the short cuts that those take where a side stays or doubles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.resampling.taps import Blocks, Gathered, Resampler

Ints = Sequence[int]

_SMALL_IMAGE = 128  # up to this sum of its sides, a result comes from the channels-last kernel
_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


@dataclass(frozen=True)
class _Side:
    old: int
    new: int
    factor: float | None
    align_corners: bool
    dtype: torch.dtype

    def step(self) -> Tensor:
        """How many old pixels a new one spans, rounded as the kernels round it."""
        if self.align_corners:
            steps = _number(self.new - 1)
            return torch.where(steps > 0, _number(self.old - 1) / steps, 0).to(self.dtype)
        if self.factor:
            return _number(1 / self.factor).to(self.dtype)
        return (_number(self.old) / _number(self.new)).to(self.dtype)

    def scaled(self, before: float, after: float = 0) -> Tensor:
        """(i + before) * step + after, rounded once as by a fused multiply-add."""
        places = (torch.arange(self.new).double() + before) * self.step().double() + after
        return places.to(self.dtype)

    def centres(self) -> Tensor:
        return self.scaled(0) if self.align_corners else self.scaled(0.5, -0.5)

    def stays(self) -> Tensor:
        return _number(self.new) == self.old


def _number(value: Any) -> Tensor:
    return torch.full((), value, dtype=torch.float64)


def resamplers(
    name: str, image: Tensor, old: Ints, new: Ints, options: Sequence[Any], *, backward: bool
) -> list[Resampler]:
    """One for each side, from `old` to `new`. `name` and `options` are those of the ATen op."""
    given: list[Any] = [False] * ("nearest" in name) + [*options] + [None] * len(old)
    align_corners, *factors = given
    dtype = torch.promote_types(image.dtype, torch.float32)
    sides = [_Side(*each, align_corners, dtype) for each in zip(old, new, factors, strict=False)]
    if "nearest" in name:
        is_last = image.shape[1] != 1 and image.movedim(1, -1).is_contiguous()
        is_deep = (_number(image.shape[1]) > 3) & is_last
        is_small = (_number(sum(new)) <= _SMALL_IMAGE) & (len(old) == 2)
        takes_short_cuts = is_small | is_deep & (len(old) > 1) | backward
        return [_nearest(side, "exact" in name, takes_short_cuts) for side in sides]
    if "_aa" in name:
        kind = next(kind for kind in _RADII if kind in name)
        return [_antialiased(s, kind, s.stays() & (not backward)) for s in sides]
    if "cubic" in name:
        all_stay = torch.stack([side.stays() for side in sides]).all()
        return [_cubic(side, all_stay & backward) for side in sides]
    return list(map(_linear, sides))


def _nearest(side: _Side, is_exact: bool, takes_short_cuts: Tensor) -> Resampler:
    for times in 1, 2, 4, 8, 16:  # at other ratios, a rounding can move a pixel
        if side.new == times * side.old and side.factor in (None, times):
            return Blocks(side.new, side.old, times, repeats=True)
    if is_exact:
        places = torch.where(takes_short_cuts, side.scaled(0.5), side.centres() + 0.5)
        return Gathered(side.old, places.floor().long())
    columns = side.scaled(0).floor().long()
    if side.factor:
        for times in 1, 2:
            applies = takes_short_cuts & (_number(side.new) == times * side.old)
            columns = torch.where(applies, torch.arange(side.new) // times, columns)
    return Gathered(side.old, columns)


def _filter(side: _Side, columns: Tensor, weights: Tensor, copies: Tensor) -> Resampler:
    """Where it `copies`, each pixel is its own source."""
    columns = torch.where(copies, torch.arange(side.new).unsqueeze(1), columns)
    only_first = (torch.arange(weights.shape[1]) == 0).to(weights.dtype)
    return Gathered(side.old, columns, torch.where(copies, only_first, weights))


def _split(side: _Side, centres: Tensor) -> tuple[Tensor, Tensor]:
    """As columns, the pixel before each centre, and how far past it the centre lies."""
    before = centres.floor().long().clamp(max=side.old - 1).unsqueeze(1)
    return before, (centres.unsqueeze(1) - before).clamp(0, 1)


def _linear(side: _Side) -> Resampler:
    before, past = _split(side, side.centres().clamp(min=0))
    taps = torch.arange(2)
    return _filter(side, before + taps, torch.where(taps == 0, 1 - past, past), side.stays())


def _cubic(side: _Side, copies: Tensor) -> Resampler:
    before, past = _split(side, side.centres())
    taps = torch.arange(-1, 3)
    return _filter(side, before + taps, _keys((taps - past).abs(), -0.75), copies)


def _keys(gap: Tensor, slope: float) -> Tensor:
    """Keys' cubic convolution kernel (1981)."""
    near = ((slope + 2) * gap - (slope + 3)) * gap * gap + 1
    far = (((gap - 5) * gap + 8) * gap - 4) * slope
    return torch.where(gap < 1, near, torch.where(gap < 2, far, 0))


def _antialiased(side: _Side, kind: str, copies: Tensor) -> Resampler:
    radius, stretch = _RADII[kind], side.step().clamp(min=1)
    # A factor rounds the new size down, so no step is longer than this.
    longest = -(-side.old // max(side.new - side.align_corners, 1))
    centres = side.scaled(0.5).unsqueeze(1)
    first = (centres - radius * stretch + 0.5).long().clamp(min=0)
    columns = first + torch.arange(min(2 * radius * longest + 1, side.old))
    gap = ((columns - centres + 0.5) / stretch).abs()
    if kind == "lanczos":
        weights = torch.where(gap < radius, gap.sinc() * (gap / radius).sinc(), 0)
    else:
        weights = _keys(gap, -0.5) if kind == "bicubic" else (1 - gap).clamp(min=0)
    weights = torch.where(columns < side.old, weights, 0)
    total = weights.sum(1, keepdim=True)
    return _filter(side, columns, weights / torch.where(total == 0, 1, total), copies)
