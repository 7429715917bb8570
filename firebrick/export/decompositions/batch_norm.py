"""BatchNorm in few passes over its input, whatever the layout."""

import math
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.symbolic import shape_of
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound, is_free

# A large input is summed in blocks of pixels, which threads share and which stay in cache. A block
# of few pixels would leave too many sums to add up.
BLOCKS_FROM, BLOCK_ELEMENTS = 1 << 16, 1 << 14
FEWEST_PIXELS, MOST_PIXELS = 32, 256


def _per_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


class _Blocks:
    """Divides the pixels of x into blocks. It is one block if it is small or has free sides."""

    def __init__(self, x: Tensor) -> None:
        shape, self.within = shape_of(x.shape), [0, *range(2, x.ndim)]
        self.across: list[int] = []
        self.pixels, self._axis, self._length = 1, 0, 1
        if bound(math.prod(shape)) < BLOCKS_FROM or is_free(*shape[1:]):
            return
        wanted = min(max(BLOCK_ELEMENTS // shape[1], 2 * FEWEST_PIXELS), MOST_PIXELS)
        if x.ndim > 3 and 2 * shape[-1] <= MOST_PIXELS:
            wanted = max(wanted, 2 * shape[-1])  # a stride of 2 makes its gradient in pairs of rows
        for axis in reversed(self.within):
            most = 1 if is_free(shape[axis]) else wanted // self.pixels
            length = max(n for n in range(1, most + 1) if shape[axis] % n == 0)
            self.pixels, self._axis, self._length = self.pixels * length, axis, length
            if length != shape[axis]:
                break
        if 2 * self.pixels > FEWEST_PIXELS:
            axes = [axis for axis in range(x.ndim + 1) if axis != 1 + (self._axis == 0)]
            self.across = [axis for axis in axes if axis <= self._axis]
            self.within = [axis for axis in axes if axis > self._axis]

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(self._axis, (-1, self._length)) if self.across else x

    def sums(self, x: Tensor) -> Tensor:
        """Each block's sum of a tensor that has been split."""
        return x.sum(self.within, keepdim=True)

    def total(self, sums: Tensor) -> Tensor:
        return (sums.sum(self.across) if self.across else sums).flatten()

    def middle(self, x: Tensor) -> Tensor:
        """One pixel of each block of a tensor that has been split."""
        for axis in self.within:
            x = x.narrow(axis, x.shape[axis] // 2, 1)
        return x


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Plain sums: with `eps` added, the variance needs none of `var_mean`'s scaling.

    Blocks take one pass. Each is measured from a pixel of its own, so a large mean costs no digits.
    """
    blocks, count = _Blocks(x), x.numel() // x.shape[1]
    if not blocks.across:
        mean = x.mean(blocks.within)
        return mean, (x - _per_channel(x, mean)).square().sum(blocks.within) / count
    split = blocks.split(x)
    origin = blocks.middle(split)
    sums, squares = blocks.sums(split - origin), blocks.sums((split - origin).square())
    mean = blocks.total(sums + origin * blocks.pixels) / count
    centre = mean.view(
        [1 if axis in blocks.across + blocks.within else -1 for axis in range(split.ndim)]
    )
    moved = ((origin - centre) * blocks.pixels + 2 * sums) * (origin - centre)
    return mean, blocks.total(squares + moved) / count


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _folded(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """One scale and one shift for each channel, which a convolution applies in its epilogue."""
    inverse = torch.rsqrt(variance + eps)
    scale = inverse if weight is None else inverse * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return x * _per_channel(x, scale) + _per_channel(x, shift), mean, inverse


@decomposes(aten._native_batch_norm_legit_functional.default)
def _normalised(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    if not training or not x.numel():
        return NotImplemented
    (mean, variance), count = _moments(x), x.numel() // x.shape[1]
    inverse = torch.rsqrt(variance + eps)
    scale = inverse if weight is None else inverse * weight
    result = (x - _per_channel(x, mean)) * _per_channel(x, scale)
    result = result if bias is None else result + _per_channel(x, bias)
    if running_mean is None or running_variance is None:
        return [result, mean, inverse]
    pairs = (mean, running_mean), (variance * count / (count - 1), running_variance)
    return [result, mean, inverse, *(momentum * new + (1 - momentum) * old for new, old in pairs)]


@decomposes(aten._native_batch_norm_legit.no_stats)
def _without_statistics(x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    return _normalised(x, weight, bias, None, None, *settings)


@decomposes(aten.native_batch_norm_backward.default)
def _backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The two sums come one after the other, so that they are taken in one pass."""
    if not training or not x.numel():
        return NotImplemented
    blocks, count = _Blocks(x), x.numel() // x.shape[1]
    plain = blocks.sums(blocks.split(gradient))
    weighted = blocks.sums(blocks.split(gradient * (x - _per_channel(x, mean))))
    for_bias, for_weight = blocks.total(plain), blocks.total(weighted) * inverse
    shift, slope = _per_channel(x, for_bias / count), _per_channel(x, for_weight * inverse / count)
    for_x = (gradient - (x - _per_channel(x, mean)) * slope - shift) * _per_channel(x, inverse)
    return for_x if weight is None else for_x * _per_channel(x, weight), for_weight, for_bias
