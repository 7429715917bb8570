"""Fixed weighted sums along one axis at a time, and average pooling as such sums."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.decompositions.convolution import per_axis
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

Ints = Sequence[int]


@dataclass(frozen=True)
class Taps:
    """A sparse matrix that takes an axis of `shape[1]` to one of `shape[0]`."""

    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray

    @staticmethod
    def summing(starts: np.ndarray, stops: np.ndarray, size: int) -> "Taps":
        places = starts[:, None] + np.arange((stops - starts).max(initial=0))
        rows, taps = np.nonzero(places < stops[:, None])
        return Taps((len(starts), size), rows, places[rows, taps], np.ones(len(rows)))

    def transposed(self) -> "Taps":
        order = np.argsort(self.columns, kind="stable")
        return Taps(self.shape[::-1], self.columns[order], self.rows[order], self.weights[order])

    def apply(self, x: Tensor, axis: int) -> Tensor:
        """`axis` counts from the front."""
        count, size = self.shape
        if (self.weights == 1).all():
            if self.transposed().tiles():
                return x.repeat_interleave(count // size, axis)
            if self.tiles():
                return x.unflatten(axis, (count, size // count)).sum(axis + 1)
            if np.array_equal(self.rows, np.arange(count)):
                return aten.index(
                    x, [*[None] * axis, torch.tensor(self.columns).clamp(0, size - 1)]
                )
        slots = np.arange(len(self.rows)) - np.searchsorted(self.rows, self.rows)
        columns = np.zeros((count, slots.max(initial=0) + 1), np.int64)
        weights = np.zeros(columns.shape)
        columns[self.rows, slots], weights[self.rows, slots] = self.columns, self.weights
        factors = torch.tensor(weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)))
        factors = factors.to(x.dtype)
        # The clamp changes nothing, and spares a check at run time.
        taken = aten.index(x, [*[None] * axis, torch.tensor(columns).clamp(0, size - 1)])
        return torch.where(factors != 0, taken * factors, 0).sum(axis + 1)

    def tiles(self) -> bool:
        """Whether the rows take equal runs of the columns, one after another."""
        count, size = self.shape
        return (
            0 < count <= size
            and np.array_equal(self.columns, np.arange(size))
            and np.array_equal(self.rows, np.arange(count).repeat(size // count))
        )


def resample(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Over the last axes. Channels go innermost, where convolutions leave them."""
    channels = x.ndim - len(axes) - 1
    x = x.movedim(channels, -1)
    for axis, taps in enumerate(axes, channels):
        x = taps.apply(x, axis)
    return x.movedim(-1, channels)


def _divided(x: Tensor, counts: Sequence[np.ndarray]) -> Tensor:
    divisors: Any = reduce(np.multiply.outer, counts)
    is_even = divisors.size and (divisors == divisors.flat[0]).all()
    divisors = int(divisors.flat[0]) if is_even else torch.tensor(divisors)
    return torch.div(x, divisors, rounding_mode=None if x.is_floating_point() else "trunc")


def _pooling(
    rank: int,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[list[Taps], list[np.ndarray]]:
    axes, counts = [], []
    geometry = (per_axis(each, rank) for each in (kernel, stride or kernel, padding))
    for size, width, step, pad in zip(x.shape[-rank:], *geometry, strict=True):
        steps = (math.ceil if ceil_mode else math.floor)((size + 2 * pad - width) / step)
        starts = np.arange(steps + 1) * step - pad
        starts = starts[starts < size] if ceil_mode else starts
        first, last = starts.clip(0), (starts + width).clip(max=size)
        axes.append(Taps.summing(first, last, size))
        padded = (starts + width).clip(max=size + pad) - starts
        counts.append(padded if count_include_pad else (last - first).clip(1))
    return axes, [np.array([divisor_override])] if divisor_override else counts


def _adaptive(sizes: Ints, counts: Ints) -> tuple[list[Taps], list[np.ndarray]]:
    bounds = [adaptive_windows(size, count) for size, count in zip(sizes, counts, strict=True)]
    axes = [Taps.summing(*pair, size) for pair, size in zip(bounds, sizes, strict=True)]
    return axes, [stops - starts for starts, stops in bounds]


def adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each window of an adaptive pool starts and stops."""
    edges = np.arange(count + 1) * size
    return edges[:-1] // max(count, 1), -(-edges[1:] // max(count, 1))


def _average(x: Tensor, axes: Sequence[Taps], counts: Sequence[np.ndarray]) -> Tensor:
    return _divided(resample(x, axes), counts)


def _spread(gradient: Tensor, axes: Sequence[Taps], counts: Sequence[np.ndarray]) -> Tensor:
    return resample(_divided(gradient, counts), [taps.transposed() for taps in axes])


def _average_pool(rank: int, x: Tensor, *args: Any) -> Tensor:
    return _average(x, *_pooling(rank, x, *args))


def _average_pool_backward(rank: int, gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
    return _spread(gradient, *_pooling(rank, x, *args))


@decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_pool(x: Tensor, size: Ints) -> Tensor:
    return _average(x, *_adaptive(x.shape[-len(size) :], size))


def _adaptive_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    return _spread(gradient, *_adaptive(x.shape[-rank:], gradient.shape[-rank:]))


decomposes(aten.avg_pool2d.default)(partial(_average_pool, 2))
decomposes(aten.avg_pool3d.default)(partial(_average_pool, 3))
decomposes(aten.avg_pool2d_backward.default)(partial(_average_pool_backward, 2))
decomposes(aten.avg_pool3d_backward.default)(partial(_average_pool_backward, 3))
decomposes(aten._adaptive_avg_pool2d_backward.default)(partial(_adaptive_pool_backward, 2))
decomposes(aten._adaptive_avg_pool3d_backward.default)(partial(_adaptive_pool_backward, 3))
