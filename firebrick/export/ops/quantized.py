"""Ops on a weight that is quantized in groups, as `quantize="int4"` and `"int8-dynamic"` store it.

Such a weight is four tensors, its *parts*: integers, groups, scale and input_scale. Their layout
is in docs/reference/format.md. Each op also runs in eager torch, which is its reference.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.ops.primitives import primitive
from firebrick.runtime.format.quantized import GROUP, LARGEST, LEAST_PEAK, PANEL, RUN, ZERO_UNIT

_PARTS = "Tensor integers, Tensor groups, Tensor scale, Tensor input_scale"


def interleaved(
    integers: Tensor, steps: Tensor, zeros: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The first two parts, from integers[outputs, inputs] and the others [outputs, groups].

    With `zeros`, the integers have 4 bits.
    """
    outputs, inputs = integers.shape
    rows = 0, -outputs % PANEL
    whole = F.pad(integers.to(torch.int8), (0, -inputs % GROUP, *rows))
    runs = whole.view(-1, PANEL, whole.shape[1] // GROUP, GROUP // RUN, RUN)
    if zeros is not None:
        low, high = runs.view(torch.uint8).chunk(2, dim=3)
        runs = low | high << 4
    each = torch.stack([x.to(torch.uint8) for x in (steps, zeros) if x is not None], -1)
    groups = F.pad(each, (0, 0, 0, 0, *rows)).unflatten(0, (-1, PANEL))
    return runs.permute(0, 2, 3, 1, 4).contiguous(), groups.permute(0, 2, 3, 1).contiguous()


def _decoded(runs: Tensor, groups: Tensor, scale: Tensor, input_scale: Tensor) -> Tensor:
    """Rows of the weight, from runs[..., group, run, RUN] and groups[..., group, 1 or 2]."""
    values, groups = runs.flatten(-2), groups.to(scale.dtype)
    if runs.dtype == torch.uint8:
        values = torch.cat([values & 15, values >> 4], -1) - groups[..., 1:] / ZERO_UNIT
    rows = (values * groups[..., :1]).flatten(-2)[..., : len(input_scale)]
    return rows * scale.unsqueeze(-1) * input_scale


@primitive(f"({_PARTS}) -> Tensor")
def dequantize(integers: Tensor, groups: Tensor, scale: Tensor, input_scale: Tensor) -> Tensor:
    """The whole weight, [outputs, inputs], in the dtype of its scales."""
    runs, groups = (x.movedim(3, 1).flatten(0, 1)[: len(scale)] for x in (integers, groups))
    return _decoded(runs, groups, scale, input_scale).contiguous()


@primitive(f"(Tensor ids, {_PARTS}) -> Tensor")
def quantized_rows(
    ids: Tensor, integers: Tensor, groups: Tensor, scale: Tensor, input_scale: Tensor
) -> Tensor:
    """As `F.embedding`."""
    scale = F.embedding(ids, scale.unsqueeze(1)).squeeze(-1)
    runs, groups = (x.movedim(3, 1)[ids // PANEL, ids % PANEL] for x in (integers, groups))
    return _decoded(runs, groups, scale, input_scale).contiguous()


def rounded_activations(x: Tensor, input_scale: Tensor, tilt: float = 0.0) -> Tensor:
    """What is left of `x`, once `x * input_scale` has been rounded to int8 in groups.

    `tilt` is added first, in steps.
    """
    groups = F.pad(x * input_scale, (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    step = groups.abs().amax(-1, keepdim=True).clamp_min(LEAST_PEAK) / LARGEST
    rounded = ((groups / step + tilt).round() * step).flatten(-2)[..., : x.shape[-1]]
    return torch.where(input_scale == 0, x, rounded / input_scale)


@primitive(f"(Tensor x, {_PARTS}, bool transposed, bool rounds) -> Tensor")
def quantized_matmul(x: Tensor, *arguments: Any) -> Tensor:
    """x @ weight.T, or x @ weight if `transposed`. Only the first can round x."""
    *parts, transposed, rounds = arguments
    weight = dequantize(*parts).to(x.dtype)
    if rounds:
        x = rounded_activations(x, parts[-1].to(x.dtype))
    return (x @ (weight if transposed else weight.T)).contiguous()


@torch.library.register_fake(dequantize)
def _weight_type(integers: Tensor, groups: Tensor, scale: Tensor, input_scale: Tensor) -> Tensor:
    return scale.new_empty(len(scale), len(input_scale))


@torch.library.register_fake(quantized_rows)
def _rows_type(ids: Tensor, *parts: Tensor) -> Tensor:
    return parts[-1].new_empty((*ids.shape, len(parts[-1])))


@torch.library.register_fake(quantized_matmul)
def _product_type(x: Tensor, *arguments: Any) -> Tensor:
    *_, scale, input_scale, transposed, _ = arguments
    summed, kept = (scale, input_scale) if transposed else (input_scale, scale)
    if x.shape[-1] != len(summed):
        raise RuntimeError(f"a weight with {len(summed)} inputs cannot take {tuple(x.shape)}")
    return x.new_empty((*x.shape[:-1], len(kept)))


def linear(x: Tensor, parts: Sequence[Tensor], rounds: bool, *, transposed: bool = False) -> Tensor:
    """As `quantized_matmul`. The gradient of x passes straight through its rounding."""
    return _Product.apply(x, *parts, transposed, rounds)


class _Product(torch.autograd.Function):
    """It saves only the weight's parts, so that no dequantized copy waits for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        *parts, ctx.transposed, _ = arguments
        ctx.save_for_backward(*parts)
        return quantized_matmul(x, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Product.apply(gradient, *ctx.saved_tensors, not ctx.transposed, False), *[None] * 6
