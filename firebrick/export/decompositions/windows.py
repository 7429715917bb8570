"""Max pooling over uneven windows, unfolding, and the gradient of replicated padding."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decompositions.convolution import per_axis, windows
from firebrick.export.decompositions.resampling.average_pools import adaptive_windows
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

Ints = Sequence[int]


def largest(x: Tensor, places: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`places` has each spatial axis's [..., window, tap]. Ties go first, but NaNs go last."""
    rank, sizes = len(places), x.shape[-len(places) :]
    flat: Tensor = torch.zeros((), dtype=torch.int64)
    for axis, (place, size) in enumerate(zip(places, sizes, strict=True)):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = place.shape[-2:]
        flat = flat * size + place.reshape(*place.shape[:-2], *shape)
    shape, total = [*x.shape[:-rank], *flat.shape[-2 * rank : -rank]], math.prod(sizes)
    flat = flat.flatten(-rank).clamp(0, total - 1).expand(*shape, -1)
    values = x.flatten(-rank).gather(-1, flat.flatten(-rank - 1)).reshape(flat.shape)
    best = values.amax(-1)
    first = torch.where(values == best.unsqueeze(-1), flat, total).amin(-1)
    return best, torch.where(best.isnan(), (flat * values.isnan()).amax(-1), first)


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, counts: Ints) -> tuple[Tensor, Tensor]:
    places = []
    for size, count in zip(x.shape[-len(counts) :], counts, strict=True):
        starts, stops, width = adaptive_windows(size, count)
        first, last = (torch.as_tensor(each[:, None]) for each in (starts, stops - 1))
        places.append((first + torch.arange(width)).minimum(last))  # a short one repeats its last
    return largest(x, places)


@decomposes(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def _fractional_max_pool(
    x: Tensor, kernel: Ints, counts: Ints, samples: Tensor
) -> tuple[Tensor, Tensor]:
    rank, places = len(counts), []
    samples = samples[: x.shape[0]] if x.ndim == rank + 2 else samples[0]
    for axis, (size, width, count) in enumerate(zip(x.shape[-rank:], kernel, counts, strict=True)):
        # In two dimensions torch gives the first sample to the width.
        shift = samples[..., 1 - axis if rank == 2 else axis, None]
        step, number = (size - width) / max(count - 1, 1), torch.arange(count)
        starts = ((number + shift) * step).long() - (shift * step).long()
        starts = torch.where(number == count - 1, size - width, starts)
        places.append(starts.unsqueeze(-1) + torch.arange(width))
    return largest(x, places)


def _unpool(rank: int, x: Tensor, indices: Tensor, size: Ints, *geometry: Ints) -> Tensor:
    """torch's own lets an index that is out of range spill into the next channel."""
    planes = x.new_zeros(*x.shape[:-rank], math.prod(size))
    return planes.scatter(-1, indices.flatten(-rank), x.flatten(-rank)).unflatten(-1, size)


decomposes(aten.max_unpool2d.default)(partial(_unpool, 2))
decomposes(aten.max_unpool3d.default)(partial(_unpool, 3))


@decomposes(aten.im2col.default)
def _unfold(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    kernel, dilation, padding, stride = (
        per_axis(v, 2) for v in (kernel, dilation, padding, stride)
    )
    padded = F.pad(x, [padding[1]] * 2 + [padding[0]] * 2) if any(padding) else x
    patches = windows(padded, kernel, stride, dilation, x.ndim - 2)
    return patches.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2)


@decomposes(aten.replication_pad1d_backward.default, aten.replication_pad2d_backward.default)
@decomposes(aten.replication_pad3d_backward.default)
def _replication_backward(gradient: Tensor, x: Tensor, padding: Ints) -> Tensor:
    for axis, before in zip(reversed(range(x.ndim)), padding[::2], strict=False):
        shape = [*gradient.shape[:axis], *x.shape[axis:]]
        sources = torch.arange(-before, gradient.shape[axis] - before).clamp(0, x.shape[axis] - 1)
        gradient = gradient.new_zeros(shape).index_add(axis, sources, gradient)
    return gradient
