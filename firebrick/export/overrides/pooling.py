"""Pools whose arguments torch takes as plain numbers, for when a size is free."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decompositions.convolution import per_axis
from firebrick.export.decompositions.resampling.average_pools import average_pool, window_count
from firebrick.export.decompositions.windows import adaptive_max_pool, largest
from firebrick.export.overrides.table import overrides_if_free
from firebrick.export.symbolic import is_symbolic, size_of
from firebrick.export.symbolic.questions import require
from firebrick.export.torch_compat import aten


def _geometry(rank: int, kernel: Any, stride: Any, padding: Any) -> list[list[int]]:
    has_stride = stride is not None and per_axis(stride, rank)
    return [per_axis(each, rank) for each in (kernel, has_stride or kernel, padding)]


def _needs_formula(geometry: list[list[int]], ceil_mode: bool) -> bool:
    """Whether a window is free, or the last one is dropped at only some sizes."""
    if is_symbolic(geometry):
        return True
    return ceil_mode and any(step + pad > n for n, step, pad in zip(*geometry, strict=True))


def _counts(x: Tensor, geometry: list[list[int]], ceil_mode: bool) -> list[int]:
    counts = []
    for size, width, step, pad in zip(x.shape[-len(geometry[0]) :], *geometry, strict=True):
        if not all(require(size_of(x)) for x in (width > 0, step > 0, pad >= 0, 2 * pad <= width)):
            raise RuntimeError(f"A pool cannot have size {width}, stride {step} and padding {pad}")
        counts.append(window_count(size, width, step, pad, ceil_mode))
        if not require(size_of(counts[-1] > 0)):
            raise RuntimeError(f"A window of {width} does not fit in a side of {size}")
    return counts


def _average_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    geometry = _geometry(rank, kernel_size, stride, padding)
    if not _needs_formula(geometry, ceil_mode):
        return NotImplemented
    _counts(input, geometry, ceil_mode)
    options = ceil_mode, count_include_pad, divisor_override
    return average_pool(rank, input, *geometry, *options).contiguous()


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    geometry, gaps = _geometry(rank, kernel_size, stride, padding), per_axis(dilation, rank)
    if _needs_formula(geometry, ceil_mode) and gaps == [1] * rank:
        places = []
        axes = input.shape[-rank:], _counts(input, geometry, ceil_mode), *geometry
        for size, count, width, step, pad in zip(*axes, strict=True):
            starts = torch.arange(count).unsqueeze(1) * step - pad
            places.append((starts + torch.arange(width)).clamp(0, size - 1))
        results = _chosen(input, largest(input.detach(), places)[1], rank)
    elif rank == 1:
        options = ([n, *own] for n, own in zip((1, 1, 0, 1), (*geometry, gaps), strict=True))
        planes = aten.max_pool2d_with_indices(input.unsqueeze(-2), *options, ceil_mode)
        results = tuple(each.squeeze(-2) for each in planes)
    else:
        return NotImplemented
    return results if return_indices else results[0]


def _chosen(x: Tensor, indices: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Gathered, so that the gradient goes to one element of each window."""
    return x.flatten(-rank).gather(-1, indices.flatten(-rank)).view(indices.shape), indices


def _adaptive_max_pool(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    pairs = zip(per_axis(output_size, rank), input.shape[-rank:], strict=True)
    counts = [size if count is None else count for count, size in pairs]
    results = _chosen(input, adaptive_max_pool(input.detach(), counts)[1], rank)
    return results if return_indices else results[0]


def _with_indices(pool: Any, *args: Any, **kwargs: Any) -> Any:
    return pool(*args, **kwargs | {"return_indices": True})


@overrides_if_free(F.adaptive_avg_pool1d)
def _adaptive_average_pool(input: Tensor, output_size: Any) -> Tensor:
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, per_axis(output_size, 1)[0])).squeeze(-2)


for _rank in 1, 2, 3:
    overrides_if_free(getattr(F, f"avg_pool{_rank}d"))(partial(_average_pool, _rank))
    for _name, _pool in ("max_pool", _max_pool), ("adaptive_max_pool", _adaptive_max_pool):
        overrides_if_free(getattr(F, f"{_name}{_rank}d"))(partial(_pool, _rank))
        overrides_if_free(getattr(F, f"{_name}{_rank}d_with_indices"))(
            partial(_with_indices, partial(_pool, _rank))
        )
    overrides_if_free(getattr(torch, f"max_pool{_rank}d"))(partial(_max_pool, _rank))
overrides_if_free(torch.max_pool1d_with_indices)(partial(_with_indices, partial(_max_pool, 1)))
overrides_if_free(torch.adaptive_max_pool1d)(partial(_with_indices, partial(_adaptive_max_pool, 1)))
