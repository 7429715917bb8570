"""Resizing and sampling. A resize is separable, so each axis has its own taps and weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.frontends.onnx.shape_arithmetic import in_float32
from firebrick.export.frontends.onnx.table import Floats, Ints, choose, op
from firebrick.export.frontends.onnx.values import on_host, on_host_unless_free
from firebrick.export.symbolic import is_symbolic, shape_of, size_of
from firebrick.export.symbolic.formulas import formula
from firebrick.export.symbolic.nodes import symbolic
from firebrick.export.trace.size_numbers import tensor_of
from firebrick.runtime.manifest import describe

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda at: torch.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: torch.floor(at + 0.5),
}


@dataclass(frozen=True)
class _Stretch:
    """One axis of a resize. `start` and `end` are the region of interest."""

    size: int
    scale: float
    count: int
    start: float = 0
    end: float = 1

    def is_identity(self, mode: str) -> bool:
        """Whether each element stays where it is, in every call."""
        if is_symbolic((self.size, self.scale, self.count)):
            is_same = shape_of((self.count, self.scale)) == (size_of(self.size), 1)
            return is_same and not mode.startswith("tf_")
        with on_host():
            return self.coordinates(mode).float().equal(torch.arange(self.size).float())

    def coordinates(self, mode: str) -> Tensor:
        """Where each element of the result lies in the input."""
        size, scale, count = (
            tensor_of(size_of(each)).double() for each in (self.size, self.scale, self.count)
        )
        at = torch.arange(self.count).double()
        centred, spread = (at + 0.5) / scale - 0.5, at / (count - 1).clamp(min=1)
        crop = self.start + (self.end - self.start) * torch.where(count > 1, spread, 0.5)
        modes = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + size / 2 * (1 - count / (size * scale)),
            "pytorch_half_pixel": torch.where(count > 1, centred, 0),
            "align_corners": spread * (size - 1),
            "asymmetric": at / scale,
            "tf_half_pixel_for_nn": centred + 0.5,
            "tf_crop_and_resize": crop * (size - 1),
        }
        return choose("coordinate_transformation_mode", mode, modes)


def _weights(distance: Tensor, mode: str, a: float) -> Tensor:
    if mode == "linear":
        return (1 - distance).clamp(min=0)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


def _scaled(size: int, scale: float) -> int:
    """As ONNX computes it, in float32."""
    product = formula("mul", formula("float", size_of(size)), size_of(scale))
    return math.trunc(symbolic(in_float32(product), float))


def _stretches(
    old: list[int], roi: list[float], scales: list[float], sizes: list[int], policy: str
) -> list[_Stretch]:
    if not sizes:
        sizes = [_scaled(n, scale) for n, scale in zip(old, scales, strict=True)]
    else:
        pairs = zip(sizes, old, strict=True)
        scales = [1.0 if size_of(new) == size_of(n) else new / n for new, n in pairs]
        common = {"stretch": None, "not_larger": min, "not_smaller": max}
        if extreme := choose("keep_aspect_ratio_policy", policy, common):
            scale = extreme(scales)
            scales, sizes = [scale] * len(old), [math.trunc(scale * n + 0.5) for n in old]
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
    old, outside = [x.shape[axis] for axis in axes], []
    stretches = _stretches(old, roi or [], scales or [], sizes or [], keep_aspect_ratio_policy)
    for axis, stretch in zip(axes, stretches, strict=True):
        if stretch.is_identity(coordinate_transformation_mode):
            continue
        last, trailing, dtype = stretch.size - 1, [1] * (x.ndim - axis - 1), x.dtype
        with on_host_unless_free(stretch.size, stretch.scale, stretch.count):
            at = stretch.coordinates(coordinate_transformation_mode)
            rounded = at.float()  # scales come as float32, so a tie is one only to that precision
            if coordinate_transformation_mode == "tf_crop_and_resize":
                outside.append(((rounded < 0) | (rounded > last)).reshape(-1, *trailing))
            if radius:
                sharpness = min(stretch.scale, 1) if antialias else 1
                reach = math.ceil(radius / sharpness)
                taps = at.floor() + torch.arange(1 - reach, reach + 1)[:, None]
                weights = _weights((taps - at).abs() * sharpness, mode, cubic_coeff_a)
                if exclude_outside:
                    weights = weights * ((taps >= 0) & (taps <= last))
                weights = (weights / weights.sum(0)).reshape(*taps.shape, *trailing).to(dtype)
            else:
                taps = choose("nearest_mode", nearest_mode, _ROUNDINGS)(rounded)
            positions = taps.long().clamp(0, last).flatten()
        x = x.index_select(axis, positions)
        if radius:
            x = (x.unflatten(axis, taps.shape) * weights).sum(axis)
    for mask in outside:
        x = x.masked_fill(mask, extrapolation_value)
    return x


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
