"""Order statistics, searching, running extremes and histograms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.ops import primitives
from firebrick.export.symbolic import size_of
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound

Pair = tuple[Tensor, Tensor]


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, in a shape that broadcasts."""
    return torch.arange(x.shape[dim]).reshape([-1] + [1] * (x.ndim - 1 - dim % x.ndim))


def _at_rank(x: Tensor, dim: int, keepdim: bool, choose: Any) -> Pair:
    """The value and index at the rank that `choose` finds in the sorted values."""
    if x.ndim == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    values, indices = x.sort(dim=dim, stable=True)
    rank = choose(values).clamp(0, x.shape[dim] - 1)
    value, index = values.gather(dim, rank), indices.gather(dim, rank)
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


@decomposes(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    return _at_rank(x, dim, keepdim, lambda v: torch.full(v.narrow(dim, 0, 1).shape, k - 1))


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(skips_nan, x.flatten(), 0)[0] if x.numel() else x.new_full((), math.nan)

    def middle(values: Tensor) -> Tensor:
        numbers = (~values.isnan()).sum(dim, keepdim=True)
        rank = (numbers - 1) >> 1
        return rank if skips_nan else torch.where(numbers < x.shape[dim], numbers, rank)

    return _at_rank(x, dim, keepdim, middle)


decomposes(aten.median.default, aten.median.dim)(partial(_median, False))
decomposes(aten.nanmedian.default, aten.nanmedian.dim)(partial(_median, True))


@decomposes(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    def end_of_longest_run(values: Tensor) -> Tensor:
        at = positions(values, dim)
        starts = primitives.running_maximum(torch.where(values != values.roll(1, dim), at, 0), dim)
        return (at - starts).argmax(dim, keepdim=True)

    return _at_rank(x, dim, keepdim, end_of_longest_run)


def _running_extreme(largest: bool, x: Tensor, dim: int) -> Pair:
    if x.ndim == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    reverse = torch.neg if x.is_floating_point() else torch.bitwise_not
    best = primitives.running_maximum(x if largest else reverse(x), dim)
    best = best if largest else reverse(best)
    records = torch.where((x == best) | x.isnan(), positions(x, dim), 0)
    return best, primitives.running_maximum(records, dim)


decomposes(aten.cummax.default)(partial(_running_extreme, True))
decomposes(aten.cummin.default)(partial(_running_extreme, False))


@decomposes(aten.logcumsumexp.default, aten._logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Each round doubles the number of terms that every element holds."""
    length = x.shape[dim] if x.ndim else 1
    for power in range(max(bound(size_of(length)) - 1, 0).bit_length()):
        reach = min(2**power, length)
        sums = x.narrow(dim, reach, length - reach).logaddexp(x.narrow(dim, 0, length - reach))
        x = torch.cat([x.narrow(dim, 0, reach), sums], dim)
    return x.clone()


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    sequence: Tensor,
    x: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """The same bisection as torch's, so that NaNs in the sequence lead to the same place."""
    dtype, length = torch.result_type(sequence, x), sequence.shape[-1]
    x = x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype)
    sequence = (sequence if sorter is None else sequence.gather(-1, sorter)).to(dtype)
    sought = x.flatten() if sequence.ndim == 1 else x
    low, high = torch.zeros(sought.shape, dtype=torch.int64), torch.full(sought.shape, length)
    for _ in range(bound(size_of(length)).bit_length()):
        middle = (low + high) >> 1
        found = sequence.gather(-1, middle.clamp(0, length - 1))
        stays = (found > sought if right or side == "right" else found >= sought) | (low == high)
        low, high = torch.where(stays, low, middle + 1), torch.where(stays, middle, high)
    return low.reshape(x.shape)


@decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Any, boundaries: Tensor, **options: bool) -> Tensor:
    return _searchsorted(
        boundaries, x, options.get("out_int32", False), options.get("right", False)
    )


def _span(x: Tensor, given: Sequence[float] | None, widening: float) -> Pair:
    if given is None and x.numel():
        low, high = x.amin(), x.amax()
        aten._assert_async.msg(
            low.isfinite() & high.isfinite(), "A histogram's range is not finite"
        )
    else:
        low, high = (x.new_full((), end) for end in given or (0, 1))
    margin = (low == high).to(x.dtype) * widening
    return low - margin, high + margin


def _edges(x: Tensor, bins: int, given: Sequence[float] | None) -> Tensor:
    low, high = _span(x, given, 0.5)
    step, number = (high - low) / bins, torch.arange(bins + 1)
    return torch.where(number < (bins + 1) // 2, low + step * number, high - step * (bins - number))


def _counted(cells: Tensor, inside: Tensor, weights: Tensor, count: int) -> Tensor:
    totals = weights.new_zeros(count)
    return totals.scatter_add(0, cells.clamp(0, count - 1), torch.where(inside, weights, 0))


@decomposes(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    x = x.flatten()
    first, last = _span(x, None if low == high and x.numel() else (low, high), 1)
    cells = ((x - first) * bins / (last - first)).long()
    return _counted(cells, (x >= first) & (x <= last), torch.ones_like(x), bins)


@decomposes(aten._histogramdd_from_bin_tensors.default)
def _histogram_in(
    x: Tensor, edges: Sequence[Tensor], weight: Tensor | None = None, density: bool = False
) -> Tensor:
    points, shape = x.flatten(0, -2), [len(each) - 1 for each in edges]
    weights = torch.ones_like(points[:, 0]) if weight is None else weight.flatten()
    cells, inside = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
    volumes = x.new_ones(())
    for along, own, bins in zip(points.unbind(1), edges, shape, strict=True):
        cells = cells * bins + (_searchsorted(own, along, right=True) - 1).clamp(max=bins - 1)
        inside = inside & (along >= own[0]) & (along <= own[-1])
        volumes = volumes.unsqueeze(-1) * own.diff()
    totals = _counted(cells, inside, weights, math.prod(shape)).reshape(shape)
    return totals / totals.sum() / volumes if density else totals


@decomposes(aten._histogramdd_bin_edges.default)
def _all_edges(x: Tensor, bins: Sequence[int], **options: Any) -> list[Tensor]:
    ends = options.get("range")
    return [_edges(x[..., i], n, ends and ends[2 * i : 2 * i + 2]) for i, n in enumerate(bins)]


@decomposes(aten._histogramdd_from_bin_cts.default)
def _histogram_of(x: Tensor, bins: Sequence[int], **options: Any) -> Tensor:
    edges = _all_edges(x, bins, range=options.pop("range", None))
    return _histogram_in(x, edges, **options)


@decomposes(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def _histogram(x: Tensor, bins: Tensor | int = 100, **options: Any) -> Pair:
    edges = bins if isinstance(bins, Tensor) else _edges(x, bins, options.pop("range", None))
    return _histogram_in(x.reshape(x.numel(), 1), [edges], **options), edges.clone()
