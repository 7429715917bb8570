"""Every mode of `interpolate`, with weights that are measured from torch's own kernels.

The kernels take short cuts where a side stays or doubles, choose those by the image's size and
layout, and do not take the same ones backward as forward. A free side cannot be measured, and
gets the formulas of `source_pixels`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.decompositions.resampling.source_pixels import resamplers
from firebrick.export.decompositions.resampling.taps import Taps, resample
from firebrick.export.decompositions.table import decomposes
from firebrick.export.symbolic import is_symbolic, size_of
from firebrick.export.symbolic.questions import require
from firebrick.export.torch_compat import (
    aten,
    decomposition_table,
    enable_python_dispatcher,
    no_dispatch_modes,
    no_function_modes,
    no_python_dispatcher,
    suggest_memory_format,
)
from firebrick.export.trace.recorder import EXPANDED_AT_ONCE

Ints = Sequence[int]

NEAREST = [f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"]
FILTERS = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]
FILTERS += [f"_upsample_{name}2d_aa" for name in ("bilinear", "bicubic", "lanczos")]
# In pixels of the coarser side, no weight lies this far from where a result's centre falls.
_REACH = 6


@contextmanager
def _measuring() -> Iterator[None]:
    with no_dispatch_modes(), no_python_dispatcher(), no_function_modes():
        yield


def _line(images: Tensor, axis: int) -> np.ndarray:
    """Of each image, the first pixels along that spatial axis."""
    index: Any = (slice(None), 0, *_sizes(slice(None), 0, axis, images.ndim - 2))
    return images.numpy()[index]


def _sizes(own: Any, others: Any, axis: int, rank: int) -> list[Any]:
    return [own if number == axis else others for number in range(rank)]


def _weights(
    op: Any, x: Tensor, counts: Ints, options: Sequence[Any], *, backward: bool
) -> Iterator[Taps]:
    """Each axis's resizing matrix, measured by running `op` on evenly spaced impulses."""
    rank, has_flag = len(counts), "nearest" not in op.name()
    scales = (*options[has_flag:], *[None] * rank)
    for axis, (size, count) in enumerate(zip(x.shape[2:], counts, strict=True)):
        period = min(size, 2 * _REACH * math.ceil(size / count))
        # Some kernels only copy when no side changes, so otherwise the other sides go from 1 to 2.
        others = 1 if list(x.shape[2:]) == list(counts) else 2
        settings = *options[:has_flag], *_sizes(scales[axis], None, axis, rank)
        with _measuring():
            shape = _sizes(size, others if backward else 1, axis, rank)
            combs = torch.zeros(period, 1, *shape, dtype=x.dtype)
            _line(combs, axis)[np.arange(size) % period, np.arange(size)] = 1
            if backward:
                images = op(combs, shape, [period, 1, *_sizes(count, 1, axis, rank)], *settings)
            else:
                images = op(combs, _sizes(count, others, axis, rank), *settings)
            responses = _line(images, axis).T
        rows, teeth = np.nonzero(responses)
        nearest = np.rint(((rows + 0.5) * size / count - 0.5 - teeth) / period).astype(np.int64)
        columns = teeth + period * nearest.clip(0, (size - 1 - teeth) // period)
        order = np.lexsort((columns, rows))
        yield Taps((count, size), rows[order], columns[order], responses[rows, teeth][order])


def _filtered(op: Any, x: Tensor, size: Ints, *options: Any) -> Tensor:
    if not x.is_floating_point():
        if "_aa" in op.name():
            raise NotImplementedError(f"it rounds {x.dtype} in fixed point; convert it to float32")
        return decomposition_table[op](x, size, *options)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if is_symbolic([x.shape[2:], size]):
        axes = resamplers(op.name(), wide, x.shape[2:], size, options, backward=False)
    else:
        axes = list(_weights(op, wide, size, options, backward=False))
    result = resample(wide, axes)
    return result.to(x.dtype, memory_format=suggest_memory_format(x), copy=True)


def _backward(op: Any, gradient: Tensor, new: Ints, old: Ints, *options: Any) -> Tensor:
    if is_symbolic([old[2:], new]):
        axes = resamplers(op.name(), gradient, old[2:], new, options, backward=True)
        return resample(gradient, [each.transposed() for each in axes])
    return resample(gradient, list(_weights(op, gradient, old[2:], options, backward=True)))


def _nearest(op: Any, x: Tensor, size: Ints, *scales: float | None) -> Tensor:
    if is_symbolic([x.shape[1:], size]):
        axes = resamplers(op.name(), x, x.shape[2:], size, scales, backward=False)
    else:
        axes = list(_sources(op, x, size, scales))
    return resample(x, axes).clone(memory_format=suggest_memory_format(x))


def _sources(op: Any, x: Tensor, size: Ints, scales: Sequence[Any]) -> Iterator[Taps]:
    """Measured at the image's own size and layout. Kernels tell apart up to four channels."""
    layout = suggest_memory_format(x)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    shape, rank = (1, min(x.shape[1], 4), *x.shape[2:]), x.ndim - 2
    for axis, (old, count) in enumerate(zip(shape[2:], size, strict=True)):
        with _measuring():
            ramp = torch.arange(old, dtype=dtype).reshape(_sizes(old, 1, axis, rank))
            image = torch.empty(shape, dtype=dtype, memory_format=layout).copy_(ramp)
            sources = _line(op(image, size, *scales), axis)[0].astype(np.int64)
        yield Taps((count, old), np.arange(count), sources, np.ones(count))


def _expanded(resize: Any, op: Any, x: Tensor, size: Ints, *options: Any) -> Tensor:
    """The override has turned off torch's Python formulas, without which no size can be free."""
    if not is_symbolic([x, size]):
        return resize(op, x, size, *options)
    if not all(require(size_of(side > 0)) for side in (*x.shape[2:], *size)):
        raise RuntimeError(f"Sides of {list(x.shape[2:])} cannot be resized to {list(size)}")
    with enable_python_dispatcher():
        return resize(op, x, size, *options)


for _name in NEAREST + FILTERS:
    _forward, _adjoint = getattr(aten, _name).default, getattr(aten, f"{_name}_backward").default
    decomposes(_adjoint)(partial(_backward, _adjoint))
    # Decomposed while tracing, since a second trace would replace the op by torch's formula.
    EXPANDED_AT_ONCE[_forward] = partial(
        _expanded, _nearest if _name in NEAREST else _filtered, _forward
    )
