"""Average pooling, as sums over windows along one axis at a time."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.decompositions.convolution import per_axis
from firebrick.export.decompositions.resampling.taps import (
    Blocks,
    Gathered,
    Resampler,
    Taps,
    resample,
)
from firebrick.export.decompositions.table import decomposes
from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import aten

Ints = Sequence[int]
Side = tuple[Resampler, Any]
"""The sums along one axis, and their divisors: a number, an array or a tensor."""


def window_count(size: int, width: int, step: int, pad: int, ceil_mode: bool) -> int:
    if not ceil_mode:
        return (size + 2 * pad - width) // step + 1
    # No window starts in the padding at the end.
    return min(size + 2 * pad - width + step - 1, size + pad - 1) // step + 1


def adaptive_windows(size: int, count: int) -> tuple[Any, Any, int]:
    """Where each window of an adaptive pool starts and stops, and a width that none exceeds."""
    is_free = is_symbolic([size, count])
    edges, parts = (torch if is_free else np).arange(count + 1) * size, max(count, 1)
    starts, stops = edges[:-1] // parts, (edges[1:] + (parts - 1)) // parts
    if is_free:
        return starts, stops, min((size + 2 * parts - 2) // parts, size)
    return starts, stops, int((stops - starts).max(initial=1))


def _summing(size: int, starts: Tensor, stops: Tensor, width: int, transpose: Any = None) -> Any:
    columns = starts.unsqueeze(1) + torch.arange(width)
    return Gathered(size, columns, (columns >= 0) & (columns < stops.unsqueeze(1)), transpose)


def _sliding(
    size: int, width: int, step: int, pad: int, ceil_mode: bool, count_include_pad: bool
) -> Side:
    count, is_free = (
        window_count(size, width, step, pad, ceil_mode),
        is_symbolic([size, width, step, pad]),
    )
    if is_free and pad == 0 and (count == 1 or width == step) and not ceil_mode:
        return Blocks(size, count, width), width
    starts: Any = (torch if is_free else np).arange(count) * step - pad
    first, last = starts.clip(0), (starts + width).clip(max=size)
    padded = (starts + width).clip(max=size + pad) - starts
    divisors = padded if count_include_pad else (last - first).clip(1)
    if not is_free:
        return Taps.summing(first, last, size), divisors

    def transpose() -> Resampler:
        places = torch.arange(size) + pad
        stops = (places // step + 1).clamp(max=count)
        return _summing(count, (places - width) // step + 1, stops, (width + step - 1) // step)

    is_even = (count_include_pad or pad == 0) and not ceil_mode
    return _summing(size, starts, last, width, transpose), width if is_even else divisors


def _pooling(
    rank: int,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> list[Side]:
    geometry = (per_axis(each, rank) for each in (kernel, stride or kernel, padding))
    axes = zip(x.shape[-rank:], *geometry, strict=True)
    sides = [_sliding(n, k, step, pad, ceil_mode, count_include_pad) for n, k, step, pad in axes]
    if not divisor_override:
        return sides
    return [(sums, 1 if axis else divisor_override) for axis, (sums, _) in enumerate(sides)]


def _adaptive(size: int, count: int) -> Side:
    if not is_symbolic([size, count]):
        starts, stops, _ = adaptive_windows(size, count)
        return Taps.summing(starts, stops, size), stops - starts
    if count != 0 and size % count == 0:
        return Blocks(size, count, size // count), size // count
    starts, stops, width = adaptive_windows(size, count)
    # The windows that hold a pixel are those of a pool in the other direction.
    transpose = lambda: _summing(count, *adaptive_windows(count, size))  # noqa: E731
    return _summing(size, starts, stops, width, transpose), stops - starts


def _divided(x: Tensor, sides: Sequence[Side]) -> Tensor:
    counts = [count for _, count in sides]
    if any(isinstance(count, Tensor | torch.SymInt) for count in counts):
        divisors: Any = 1
        for axis, count in enumerate(reversed(counts)):
            count = torch.tensor(count) if isinstance(count, np.ndarray) else count
            divisors = divisors * (count.view(-1, *[1] * axis) if torch.is_tensor(count) else count)
    else:
        divisors = reduce(np.multiply.outer, map(np.atleast_1d, counts))
        is_even = divisors.size and (divisors == divisors.flat[0]).all()
        divisors = int(divisors.flat[0]) if is_even else torch.tensor(divisors)
    return torch.div(x, divisors, rounding_mode=None if x.is_floating_point() else "trunc")


def _average(x: Tensor, sides: Sequence[Side]) -> Tensor:
    return _divided(resample(x, [sums for sums, _ in sides]), sides)


def _spread(gradient: Tensor, sides: Sequence[Side]) -> Tensor:
    return resample(_divided(gradient, sides), [sums.transposed() for sums, _ in sides])


def average_pool(rank: int, x: Tensor, *args: Any) -> Tensor:
    return _average(x, _pooling(rank, x, *args))


def _average_pool_backward(rank: int, gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
    return _spread(gradient, _pooling(rank, x, *args))


@decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_pool(x: Tensor, size: Ints) -> Tensor:
    return _average(x, list(map(_adaptive, x.shape[-len(size) :], size)))


def _adaptive_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    return _spread(gradient, list(map(_adaptive, x.shape[-rank:], gradient.shape[-rank:])))


decomposes(aten.avg_pool2d.default)(partial(average_pool, 2))
decomposes(aten.avg_pool3d.default)(partial(average_pool, 3))
decomposes(aten.avg_pool2d_backward.default)(partial(_average_pool_backward, 2))
decomposes(aten.avg_pool3d_backward.default)(partial(_average_pool_backward, 3))
decomposes(aten._adaptive_avg_pool2d_backward.default)(partial(_adaptive_pool_backward, 2))
decomposes(aten._adaptive_avg_pool3d_backward.default)(partial(_adaptive_pool_backward, 3))
