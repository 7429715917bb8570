"""Resizing and sampling. A resize is separable, so each axis has its own taps and weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.frontends.onnx.ops.shapes import take
from firebrick.export.frontends.onnx.table import Floats, Ints, choose, op
from firebrick.runtime.manifest import describe

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


@dataclass(frozen=True)
class _Stretch:
    """One axis of a resize. `start` and `end` are the region of interest."""

    size: int
    scale: float
    count: int
    start: float = 0
    end: float = 1

    def coordinates(self, mode: str) -> np.ndarray:
        """Where each element of the result lies in the input."""
        at, length, last = np.arange(self.count), self.size * self.scale, self.size - 1
        centred = (at + 0.5) / self.scale - 0.5
        spread = at / (self.count - 1) if self.count > 1 else None
        crop = self.start + (self.end - self.start) * (at * 0 + 0.5 if spread is None else spread)
        modes = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + self.size / 2 * (1 - self.count / length),
            "pytorch_half_pixel": centred if self.count > 1 else at * 0.0,
            "align_corners": at * 0.0 if spread is None else spread * last,
            "asymmetric": at / self.scale,
            "tf_half_pixel_for_nn": centred + 0.5,
            "tf_crop_and_resize": crop * last,
        }
        return choose("coordinate_transformation_mode", mode, modes)


def _weights(distance: np.ndarray, mode: str, a: float) -> np.ndarray:
    if mode == "linear":
        return np.maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _stretches(
    old: list[int], roi: list[float], scales: list[float], sizes: list[int], policy: str
) -> list[_Stretch]:
    if not sizes:
        sizes = [int(np.float32(n) * np.float32(s)) for n, s in zip(old, scales, strict=True)]
    else:
        scales = [new / n for new, n in zip(sizes, old, strict=True)]
        common = {"stretch": None, "not_larger": min(scales), "not_smaller": max(scales)}
        if scale := choose("keep_aspect_ratio_policy", policy, common):
            scales, sizes = [scale] * len(old), [int(scale * n + 0.5) for n in old]
    rank = len(old)
    return [_Stretch(old[at], scales[at], sizes[at], *roi[at::rank]) for at in range(rank)]


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    radius = choose("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    if radius and not x.is_floating_point():
        raise NotImplementedError(f"mode={mode!r} is not supported for integers")
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    old, outside = [x.shape[axis] for axis in axes], np.zeros([1] * x.ndim, bool)
    stretches = _stretches(old, roi or [], scales or [], sizes or [], keep_aspect_ratio_policy)
    for axis, stretch in zip(axes, stretches, strict=True):
        at, last = stretch.coordinates(coordinate_transformation_mode), stretch.size - 1
        # Scales come as float32, so a tie is one only to that precision.
        rounded, trailing = at.astype(np.float32), [1] * (x.ndim - axis - 1)
        if np.array_equal(rounded, np.arange(stretch.size)):
            continue
        if coordinate_transformation_mode == "tf_crop_and_resize":
            outside = outside | ((rounded < 0) | (rounded > last)).reshape(-1, *trailing)
        if not radius:
            x = take(
                x, axis, choose("nearest_mode", nearest_mode, _ROUNDINGS)(rounded).clip(0, last)
            )
            continue
        sharpness = min(stretch.scale, 1) if antialias else 1
        reach = math.ceil(radius / sharpness)
        taps = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
        weights = _weights(abs(taps - at) * sharpness, mode, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps <= last)
        weights = (weights / weights.sum(0)).reshape(*taps.shape, *trailing)
        x = (take(x, axis, taps.clip(0, last)) * torch.tensor(weights, dtype=x.dtype)).sum(axis)
    return x.masked_fill(torch.tensor(outside), extrapolation_value) if outside.any() else x


@op("Resize", "Upsample")
def upsample(x: Tensor, scales: Floats, *, mode: str) -> Tensor:
    for axis, scale in enumerate(scales):
        x = resize(
            x,
            scales=[scale],
            axes=[axis],
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return x


@op("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if not x.is_floating_point() or x.ndim not in ((4,) if mode == "bicubic" else (4, 5)):
        raise NotImplementedError(
            f"mode={mode!r} is not supported for {describe(x.dtype, x.shape)}"
        )
    return F.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))
