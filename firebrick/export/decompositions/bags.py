"""Reductions over runs of varying length: embedding_bag and segment_reduce."""

import math
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.selection import listed, runs
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten
from firebrick.export.torch_versions import has_torch

_SUM, _MEAN, _MAX = range(3)


def _members(index: Tensor, offsets: Tensor, bags: int, padding_idx: int) -> tuple[Tensor, Tensor]:
    """Each index's bag, and whether it counts. Those after a closing offset do not."""
    begun = runs(offsets, len(index))
    return (begun - 1).clamp(0, bags - 1), (begun <= bags) & (index != padding_idx)


def _sizes(bag: Tensor, counts: Tensor, bags: int) -> Tensor:
    return bag.new_zeros(bags).index_add(0, bag, counts.long())


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    bags, length = len(offsets) - include_last_offset, len(index)
    if not bags or not length:
        return [None] * 4
    ordered = (offsets[0] == 0) & (offsets.diff() >= 0).all()
    aten._assert_async.msg(ordered, "A bag's offsets must start at 0 and never fall")
    bag, counts = _members(index, offsets, bags, padding_idx)
    sizes, totals = _sizes(bag, counts, bags), table.new_zeros(bags, table.shape[1])
    rows = table.index_select(0, index)
    if mode != _MAX:
        rows = rows if weights is None else rows * weights.unsqueeze(1)
        totals = totals.index_add(0, bag, torch.where(counts.unsqueeze(1), rows, 0))
        return totals / sizes.clamp(min=1).unsqueeze(1) if mode else totals, bag, sizes, sizes
    # torch starts from a bag's first row and takes whatever is greater, so only that NaN stays.
    at, counts = torch.arange(length).unsqueeze(1), counts.unsqueeze(1)
    spread = bag.unsqueeze(1).expand(rows.shape)

    def first(chosen: Tensor) -> Tensor:
        places = torch.where(chosen, at, length - 1).expand(rows.shape)
        return torch.full(totals.shape, length - 1).scatter_reduce(0, spread, places, "amin")

    numbers = torch.where(counts & ~rows.isnan(), rows, -math.inf)
    best = (totals - math.inf).scatter_reduce(0, spread, numbers, "amax")
    leader, winner = first(counts), first(counts & (rows == best[bag]))
    winner = torch.where(rows.gather(0, leader).isnan(), leader, winner)
    filled = sizes.unsqueeze(1) > 0
    return torch.where(filled, rows.gather(0, winner), 0), bag, sizes, index[winner] * filled


@decomposes(aten._embedding_bag_backward.default)
def _embedding_bag_backward(
    gradient: Tensor,
    index: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    totals = gradient.new_zeros(rows, gradient.shape[1])
    if not len(gradient) or not len(index):
        return totals
    if mode == _MAX:
        return totals.scatter_add(0, winners.long(), torch.where(sizes[:, None] > 0, gradient, 0))
    bag, counts = _members(index, offsets, len(gradient), padding_idx)
    each = (gradient / sizes.clamp(min=1).unsqueeze(1) if mode else gradient)[bag]
    each = each if weights is None else each * weights.unsqueeze(1)
    each = torch.where(counts.unsqueeze(1), each, 0)
    totals = aten.embedding_dense_backward(each, index, rows, -1, False)
    if not scale_grad_by_freq:
        return totals
    uses = index.new_zeros(rows).index_add(0, index, torch.ones_like(index))
    if has_torch("2.14"):
        return totals / uses.clamp(min=1).unsqueeze(1)
    # Older kernels divide the k-th distinct row by the count of the k-th sorted index.
    ranks = ((uses > 0).cumsum(0) - 1).clamp(min=0)
    return totals / uses[index.sort().values[ranks]].unsqueeze(1)


@decomposes(aten._embedding_bag_per_sample_weights_backward.default)
def _weights_backward(
    gradient: Tensor,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor | None:
    if not len(gradient) or not len(index):
        return gradient.new_zeros(len(index))
    bag, counts = _members(index, offsets, len(gradient), padding_idx)
    return torch.where(counts, (gradient[bag] * table.index_select(0, index)).sum(1), 0)


@decomposes(aten.embedding_renorm.default)
def _renormalised(table: Tensor, index: Tensor, max_norm: float, norm_type: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, norm_type, 1, keepdim=True)
    too_long = listed(table, 0, index) & (norms > max_norm)
    return torch.where(too_long, table * (max_norm / (norms + 1e-7)), table)


def _segments(
    data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int
) -> tuple[Tensor, Tensor]:
    """Each element's segment, counted from 1 with spare ones at both ends, and their lengths."""
    if offsets is None:
        assert lengths is not None
        offsets = torch.constant_pad_nd(lengths.cumsum(-1), [1, 0])
    lengths, trailing = offsets.diff(), [1] * (data.ndim - offsets.ndim)
    aten._assert_async.msg((lengths >= 0).all(), "A segment has a negative length")
    segment = runs(offsets, data.shape[axis]).clamp(0, offsets.shape[-1])
    segment = segment.reshape(*segment.shape, *trailing).expand(data.shape)
    return segment, lengths.reshape(*lengths.shape, *trailing)


def _by_segment(
    values: Tensor, axis: int, segment: Tensor, count: int, reduce: str, start: float
) -> Tensor:
    shape = list(values.shape)
    shape[axis] = count + 2
    return values.new_full(shape, start).scatter_reduce(axis, segment, values, reduce)


_REDUCTIONS = {"sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1)}
_REDUCTIONS |= {"max": ("amax", -math.inf), "min": ("amin", math.inf)}  # type: ignore[dict-item]
_REDUCTIONS |= {"amax": _REDUCTIONS["max"], "amin": _REDUCTIONS["min"]}


@decomposes(aten.segment_reduce.default)
def _segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    if lengths is not None and not unsafe:
        fits = (lengths.sum(-1) == data.shape[axis]).all()
        aten._assert_async.msg(fits, "The segments' lengths do not add up to the data's")
    segment, lengths = _segments(data, lengths, offsets, axis)
    count, (function, start) = lengths.shape[axis], _REDUCTIONS[reduce]
    totals = _by_segment(
        data, axis, segment, count, function, start if initial is None else initial
    )
    totals = totals.narrow(axis, 1, count)
    if reduce != "mean":
        return totals
    return totals / (lengths if initial is None else lengths.clamp(min=1))


@decomposes(aten._segment_reduce_backward.default)
def _segment_reduce_backward(
    gradient: Tensor,
    result: Tensor,
    data: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Tensor:
    segment, lengths = _segments(data, lengths, offsets, axis)
    count, margins = lengths.shape[axis], [0, 0] * (data.ndim - 1 - axis % data.ndim) + [1, 1]

    def own(per_segment: Tensor) -> Tensor:
        return torch.constant_pad_nd(per_segment, margins).gather(axis, segment)

    def over_segment(values: Tensor, function: str, start: float) -> Tensor:
        return _by_segment(values, axis, segment, count, function, start).gather(axis, segment)

    if reduce in ("sum", "mean"):
        return own(gradient / lengths if reduce == "mean" else gradient)
    if reduce == "prod":
        # The product of the others, also where dividing by the element itself cannot give it.
        odd = (data == 0) | data.isnan()
        rest = over_segment(torch.where(odd, 1, data), "prod", 1 if initial is None else initial)
        nans = over_segment(data.isnan().long(), "sum", 0) - data.isnan().long()
        zeros = over_segment((data == 0).long(), "sum", 0) - (data == 0).long()
        others = torch.where(nans > 0, math.nan, rest * (zeros == 0))
        return own(gradient) * torch.where(odd, others, own(result) / data)
    chosen, each = (data == own(result)) | data.isnan(), own(gradient)
    # torch shares only a positive gradient among ties.
    shared = torch.where(each > 0, each / over_segment(chosen.to(data.dtype), "sum", 0), each)
    return torch.where(chosen, shared, 0)
