"""Convolution and pooling."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.ops.layers import per_channel
from firebrick.export.frontends.onnx.ops.reductions import extreme
from firebrick.export.frontends.onnx.ops.shapes import padded
from firebrick.export.frontends.onnx.shape_arithmetic import is_less
from firebrick.export.frontends.onnx.table import Ints, choose, op
from firebrick.export.frontends.onnx.values import on_host_unless_free
from firebrick.export.symbolic import shape_of, symint
from firebrick.runtime import sizes

WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "pads", "auto_pad")
_POOL_ATTRIBUTES = (*WINDOW_ATTRIBUTES, "ceil_mode")


@dataclass(frozen=True)
class WindowAxis:
    """How a window slides along one axis. A free size here is a `Size`."""

    size: int
    width: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @property
    def span(self) -> int:
        return (self.width - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches beyond the input."""
        return (self.count - 1) * self.stride + self.span - self.before - self.size

    def positions(self) -> Tensor:
        """For each window and each place in it, the position in the input."""
        starts = torch.arange(symint(self.count)) * self.stride - symint(self.before)
        return starts[:, None] + torch.arange(self.width) * self.dilation


def axes_of(
    sides: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[WindowAxis]:
    rank, axes = len(sides), []
    same = choose("auto_pad", auto_pad, {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 1})
    for at, (size, width) in enumerate(zip(shape_of(sides), kernel_shape, strict=True)):
        stride, dilation = strides[at] if strides else 1, dilations[at] if dilations else 1
        span = (width - 1) * dilation + 1
        before, after = (pads[at], pads[at + rank]) if pads and auto_pad == "NOTSET" else (0, 0)
        if same:
            total = sizes.maximum((sizes.ceil_div(size, stride) - 1) * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        count, left = divmod(size + before + after - span + stride, stride)
        # A last, partial window counts only if it starts inside the input.
        if ceil_mode and auto_pad == "NOTSET":
            count += sizes.minimum(left, 1)
            count -= 1 - is_less((count - 1) * stride, size + before)
        axes.append(WindowAxis(size, width, stride, dilation, before, after, count))
    return axes


def windows(x: Tensor, axes: Sequence[WindowAxis], fill: Any) -> Tensor:
    """Pads with `fill` and unfolds into sliding windows, whose own axes come last."""
    after = [sizes.bound(axis.overhang) for axis in axes]
    x = padded(x, [symint(axis.before) for axis in axes], after, fill)
    for at, axis in enumerate(axes, start=x.ndim - len(axes)):
        x = x.unfold(at, axis.span, axis.stride)[..., :: axis.dilation]
        x = x.narrow(at, 0, symint(axis.count)) if sizes.is_free(axis.count) else x
    return x


def _within(axes: Sequence[WindowAxis]) -> list[int]:
    return list(range(-len(axes), 0))


def _convolution(x: Tensor, transposed: bool) -> Callable[..., Tensor]:
    if not 3 <= x.ndim <= 5:
        raise NotImplementedError(f"it has {x.ndim - 2} spatial axes, and 1 to 3 are supported")
    return getattr(torch, f"conv{'_transpose' * transposed}{x.ndim - 2}d")


@op("Conv", forwarding=WINDOW_ATTRIBUTES)
def conv(x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **window: Any) -> Tensor:
    axes = axes_of(x.shape[2:], **{"kernel_shape": w.shape[2:], **window})
    even = [sizes.limits(sizes.minimum(axis.before, axis.after))[0] for axis in axes]
    before = [symint(axis.before - n) for axis, n in zip(axes, even, strict=True)]
    after = [symint(axis.after - n) for axis, n in zip(axes, even, strict=True)]
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    return _convolution(x, False)(
        padded(x, before, after), w, bias, strides, even, dilations, group
    )


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    rank = x.ndim - 2
    strides, extra = strides or [1] * rank, output_padding or [0] * rank
    y = _convolution(x, True)(x, w, None, strides, 0, 0, group, dilations or 1)
    before, after = (pads[:rank], pads[rank:]) if pads else ([0] * rank, [0] * rank)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or list(map(operator.mul, x.shape[2:], strides))
        totals = [n + more - size for n, more, size in zip(y.shape[2:], extra, wanted, strict=True)]
        before = [max(n // 2 if auto_pad == "SAME_UPPER" else n - n // 2, 0) for n in totals]
        after = list(map(operator.sub, totals, before))
    y = padded(y, [-n for n in before], list(map(operator.sub, extra, after)))
    return y if bias is None else y + per_channel(bias, y)


@op("MaxPool", forwarding=_POOL_ATTRIBUTES)
def max_pool(x: Tensor, *, outputs: int, storage_order: int = 0, **window: Any) -> Any:
    axes = axes_of(x.shape[2:], **window)
    values = windows(x, axes, extreme(x.dtype, lowest=True))
    largest = values.amax(_within(axes), keepdim=True)
    result = largest.squeeze(_within(axes))
    if outputs == 1:
        return result
    plane = math.prod(x.shape[2:])
    places = windows(torch.arange(plane).reshape(x.shape[2:]), axes, plane)
    found = torch.where((values == largest) | values.isnan(), places, plane).amin(_within(axes))
    if storage_order:
        backwards = list(range(len(axes)))[::-1]
        found = torch.arange(plane).reshape(x.shape[:1:-1]).permute(backwards).flatten()[found]
    planes = torch.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(axes))
    return result, found + planes * plane


@op("AveragePool", forwarding=_POOL_ATTRIBUTES)
def average_pool(x: Tensor, *, count_include_pad: int, **window: Any) -> Tensor:
    def counted(axis: WindowAxis) -> Tensor:
        before, after = (axis.before, axis.after) if count_include_pad else (0, 0)
        at = axis.positions()
        return ((at >= symint(-before)) & (at < symint(axis.size + after))).sum(1)

    axes = axes_of(x.shape[2:], **window)
    if count_include_pad and any(sizes.bound(axis.overhang - axis.after) > 0 for axis in axes):
        raise NotImplementedError(
            "with count_include_pad and ceil_mode, ONNX's reference and ONNX Runtime divide a "
            "window that overhangs the padding by different counts"
        )
    with on_host_unless_free(*x.shape[2:]):
        counts = functools.reduce(lambda a, b: a[..., None] * b, map(counted, axes)).to(x.dtype)
    return windows(x, axes, 0).sum(_within(axes)) / counts


@op("LpPool", forwarding=_POOL_ATTRIBUTES)
def lp_pool(x: Tensor, *, p: int, **window: Any) -> Tensor:
    axes = axes_of(x.shape[2:], **window)
    return torch.linalg.vector_norm(windows(x, axes, 0), p, _within(axes))


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.unsqueeze(-1).mean(list(range(2, x.ndim + 1)), keepdim=True).squeeze(-1)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.unsqueeze(-1).amax(list(range(2, x.ndim + 1)), keepdim=True).squeeze(-1)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    axes = list(range(2, x.ndim + 1))
    return torch.linalg.vector_norm(x.unsqueeze(-1), p, axes, keepdim=True).squeeze(-1)


@op("Col2Im", forwarding=WINDOW_ATTRIBUTES)
def columns_to_image(x: Tensor, image: Ints, block: Ints, **window: Any) -> Tensor:
    axes, plane = axes_of(image, block, **window), math.prod(image)
    # Whatever falls on the padding is added to one spare element.
    places = windows(torch.arange(plane).reshape(image), axes, plane).reshape(x.shape[2], -1).T
    columns = x.reshape(x.shape[0], -1, places.numel())
    sums = columns.new_zeros(*columns.shape[:2], plane + 1).index_add(2, places.flatten(), columns)
    return sums[..., :plane].unflatten(2, image)


@op("MaxUnpool", forwarding=WINDOW_ATTRIBUTES)
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Ints | None = None, **window: Any
) -> Tensor:
    sides = [
        symint((axis.size - 1) * axis.stride + axis.width - axis.before - axis.after)
        for axis in axes_of(x.shape[2:], **window)
    ]
    shape = [*x.shape[:2], *sides]
    if output_shape and output_shape != shape:
        raise NotImplementedError("an output_shape of its own leaves unclear what indices count")
    flat = x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten())
    return flat.reshape(shape)
