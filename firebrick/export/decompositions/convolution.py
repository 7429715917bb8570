"""Convolutions of any rank, and their gradients, as matmuls over copies of windows.

The compiler has kernels for floats, which are tested against these.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

Ints = Sequence[int]


def per_axis(values: Ints | int, rank: int) -> list[int]:
    values = [values] if isinstance(values, int | torch.SymInt) else list(values)
    return values * rank if len(values) == 1 else values


def windows(x: Tensor, kernel: Ints, stride: Ints, dilation: Ints, first_axis: int) -> Tensor:
    """A view with the window's position in place of each spatial axis, and its taps at the end."""
    for axis, (size, step, gap) in enumerate(
        zip(kernel, stride, dilation, strict=True), first_axis
    ):
        x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    return x


def _pad_channels_last(x_ncs: Tensor, before: Ints, after: Ints) -> Tensor:
    pads = [pad for pair in zip(reversed(before), reversed(after), strict=True) for pad in pair]
    x_nsc = x_ncs.movedim(1, -1)
    return F.pad(x_nsc, [0, 0, *pads]) if any(pads) else x_nsc


def _patches(x_nsc: Tensor, kernel: Ints, stride: Ints, dilation: Ints, groups: int) -> Tensor:
    """[group, batch, *positions, *taps, channel in the group]"""
    rank = len(kernel)
    grouped = windows(x_nsc.unflatten(-1, (groups, -1)), kernel, stride, dilation, 1)
    return grouped.movedim((rank + 1, rank + 2), (0, -1))


def _correlate(x_nsc: Tensor, weight: Tensor, stride: Ints, dilation: Ints, groups: int) -> Tensor:
    kernel = weight.shape[2:]
    patches = _patches(x_nsc, kernel, stride, dilation, groups)
    positions = patches.shape[1 : 2 + len(kernel)]
    filters = weight.movedim(1, -1).reshape(groups, weight.shape[0] // groups, -1)
    products = torch.bmm(patches.reshape(groups, math.prod(positions), -1), filters.mT)
    return products.movedim(0, 1).reshape(*positions, -1).movedim(-1, 1)


def _forward(
    x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    return _correlate(_pad_channels_last(x, padding, padding), weight, stride, dilation, groups)


def _transposed(
    x: Tensor, weight: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    """The adjoint of `_forward` on an input of spatial `size`: spread out, pad, correlate."""
    rank, x_nsc = len(size), x.movedim(1, -1)
    for axis, step in enumerate(stride, 1):
        if step > 1:
            gaps = [0, 0] * (x_nsc.ndim - axis - 1) + [0, step - 1]
            x_nsc = F.pad(x_nsc.unsqueeze(axis + 1), gaps).flatten(axis, axis + 1)
    reach = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
    before = [r - pad for r, pad in zip(reach, padding, strict=True)]
    after = [n + pad - have for n, pad, have in zip(size, padding, x_nsc.shape[1:], strict=False)]
    padded = _pad_channels_last(x_nsc.movedim(-1, 1), before, after)
    flipped = (
        weight.unflatten(0, (groups, -1))
        .transpose(1, 2)
        .flatten(0, 1)
        .flip(list(range(2, rank + 2)))
    )
    return _correlate(padded, flipped, [1] * rank, dilation, groups)


def _weight_gradient(
    x: Tensor,
    gradient: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    patches = _patches(_pad_channels_last(x, padding, padding), kernel, stride, dilation, groups)
    # A transposed convolution's output padding can make room for more windows than there were.
    patches = patches[(slice(None), slice(None), *map(slice, gradient.shape[2:]))]
    rows = gradient.numel() // gradient.shape[1]
    by_filter = gradient.movedim(1, -1).reshape(rows, groups, -1).permute(1, 2, 0)
    products = torch.bmm(by_filter, patches.reshape(groups, rows, -1))
    return products.reshape(gradient.shape[1], *kernel, -1).movedim(-1, 1)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    rank = x.ndim - 2
    stride, padding, dilation, extra = (
        per_axis(v, rank) for v in (stride, padding, dilation, output_padding)
    )
    if transposed:
        size = [
            (x.shape[2 + i] - 1) * stride[i]
            - 2 * padding[i]
            + dilation[i] * (taps - 1)
            + extra[i]
            + 1
            for i, taps in enumerate(weight.shape[2:])
        ]
        result = _transposed(x, weight, size, stride, padding, dilation, groups)
    else:
        result = _forward(x, weight, stride, padding, dilation, groups)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    geometry = (per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), groups)
    if transposed:
        of_input = _forward(gradient, weight, *geometry)[tuple(map(slice, x.shape))]
        of_weight = _weight_gradient(gradient, x, kernel, *geometry)
    else:
        of_input = _transposed(gradient, weight, x.shape[2:], *geometry)
        of_weight = _weight_gradient(x, gradient, kernel, *geometry)
    return of_input, of_weight, gradient.sum([0, *range(2, x.ndim)])


def _empty_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    zeros = x.new_zeros(aten.convolution(x, weight, bias, *geometry).shape)
    return zeros if bias is None else zeros + bias.reshape(-1, *[1] * (x.ndim - 2))


def _empty_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Ints | None, *geometry: Any
) -> tuple[Tensor, Tensor, Tensor]:
    total = gradient.sum([0, *range(2, x.ndim)])
    of_bias = total if gradient.numel() or not bias_shape else total.new_zeros(bias_shape)
    return torch.zeros_like(x), torch.zeros_like(weight), of_bias


def _without_kernel(plain: Callable[..., Any], empty: Callable[..., Any], *args: Any) -> Any:
    tensors = [each for each in args if isinstance(each, Tensor)]
    if not all(each.numel() for each in tensors):
        return empty(*args)
    return NotImplemented if all(each.is_floating_point() for each in tensors) else plain(*args)


decomposes(aten.convolution.default)(partial(_without_kernel, convolution, _empty_convolution))
decomposes(aten.convolution_backward.default)(
    partial(_without_kernel, convolution_backward, _empty_backward)
)
