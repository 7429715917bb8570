"""Weighted sums along one axis at a time, from which pooling and resizing are made.

Between fixed sizes the weights are constants. Where a size is free, the call computes them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.torch_compat import aten


class Resampler(Protocol):
    """A linear map from an axis to one of another size."""

    def apply(self, x: Tensor, axis: int) -> Tensor:
        """`axis` counts from the front."""

    def transposed(self) -> "Resampler": ...


def resample(x: Tensor, axes: Sequence[Resampler]) -> Tensor:
    """Over the last axes. Channels go innermost, where convolutions leave them."""
    channels = x.ndim - len(axes) - 1
    x = x.movedim(channels, -1)
    for axis, taps in enumerate(axes, channels):
        x = taps.apply(x, axis)
    return x.movedim(-1, channels)


@dataclass(frozen=True)
class Taps:
    """A constant sparse matrix that takes an axis of `shape[1]` to one of `shape[0]`."""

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
        count, size = self.shape
        if (self.weights == 1).all():
            if self.transposed().tiles():
                return Blocks(count, size, count // size, repeats=True).apply(x, axis)
            if self.tiles():
                return Blocks(size, count, size // count).apply(x, axis)
            if np.array_equal(self.rows, np.arange(count)):
                return Gathered(size, torch.tensor(self.columns)).apply(x, axis)
        slots = np.arange(len(self.rows)) - np.searchsorted(self.rows, self.rows)
        columns = np.zeros((count, slots.max(initial=0) + 1), np.int64)
        weights = np.zeros(columns.shape)
        columns[self.rows, slots], weights[self.rows, slots] = self.columns, self.weights
        return Gathered(size, torch.tensor(columns), torch.tensor(weights)).apply(x, axis)

    def tiles(self) -> bool:
        """Whether the rows take equal runs of the columns, one after another."""
        count, size = self.shape
        return (
            0 < count <= size
            and np.array_equal(self.columns, np.arange(size))
            and np.array_equal(self.rows, np.arange(count).repeat(size // count))
        )


@dataclass(frozen=True)
class Blocks:
    """Sums the first `count` runs of `width` in an axis of `size`. Its transpose `repeats`."""

    size: int
    count: int
    width: int
    repeats: bool = False

    def transposed(self) -> "Blocks":
        return replace(self, repeats=not self.repeats)

    def apply(self, x: Tensor, axis: int) -> Tensor:
        rest = self.size - self.count * self.width
        if not self.repeats:
            x = x if rest == 0 else x.narrow(axis, 0, self.count * self.width)
            return x.unflatten(axis, (self.count, self.width)).sum(axis + 1)
        x = x.repeat_interleave(self.width, axis)
        return x if rest == 0 else F.pad(x, [0, 0] * (x.ndim - axis - 1) + [0, rest])


@dataclass(frozen=True)
class Gathered:
    """Reads an axis of `size` at `columns`, which are clamped to it.

    Without `weights`, each result has one column. With them, both are [results, taps].
    """

    size: int
    columns: Tensor
    weights: Tensor | None = None
    transpose: Callable[[], Resampler] | None = None  # where it is known to be a gather too

    def transposed(self) -> Resampler:
        return self.transpose() if self.transpose else _Scattered(self)

    def apply(self, x: Tensor, axis: int) -> Tensor:
        taken = aten.index(x, [*[None] * axis, self.places()])
        return taken if self.weights is None else self.weighted(taken, axis).sum(axis + 1)

    def places(self) -> Tensor:
        return self.columns.clamp(0, self.size - 1)

    def weighted(self, terms: Tensor, axis: int) -> Tensor:
        """A tap without weight passes on no NaN."""
        assert self.weights is not None
        weights = self.weights.reshape(*self.weights.shape, *[1] * (terms.ndim - axis - 2))
        if weights.dtype == torch.bool:
            return torch.where(weights, terms, 0)
        weights = weights.to(terms.dtype)
        return torch.where(weights != 0, terms * weights, 0)


@dataclass(frozen=True)
class _Scattered:
    source: Gathered

    def transposed(self) -> Resampler:
        return self.source

    def apply(self, x: Tensor, axis: int) -> Tensor:
        totals = x.new_zeros(*x.shape[:axis], self.source.size, *x.shape[axis + 1 :])
        if self.source.weights is not None:
            x = self.source.weighted(x.unsqueeze(axis + 1), axis).flatten(axis, axis + 1)
        return totals.index_add(axis, self.source.places().flatten(), x)
