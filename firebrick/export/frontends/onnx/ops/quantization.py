"""Integer models. Their sums are exact, as ONNX asks, which makes them no faster than floats."""

from typing import Any

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.ops.layers import per_channel
from firebrick.export.frontends.onnx.ops.windows import WINDOW_ATTRIBUTES, conv
from firebrick.export.frontends.onnx.table import dtype_of, op


def _along(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Broadcasts scales or zero points that are per tensor, per slice or per block."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (x.ndim - 1 - range(x.ndim)[axis]))


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    """Subtracts the zero point in float64, where sums of products of small integers are exact."""
    return x.double() if zero is None else x.double() - zero.double()


def _for_rows(values: Any) -> Any:
    return values[:, None] if values is not None and values.ndim == 1 else values


@op("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    steps = (x / _along(scale, x, axis, block_size)).round()
    if zero is None:
        return _saturated(steps, dtype_of(output_dtype) if output_dtype else torch.uint8)
    return _saturated(steps + _along(zero.to(steps.dtype), x, axis, block_size), zero.dtype)


@op("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.int() if zero is None else x.int() - _along(zero.int(), x, axis, block_size)
    result = steps * _along(scale, x, axis, block_size)
    return result.to(dtype_of(output_dtype)) if output_dtype else result


@op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return (_centred(a, _for_rows(a_zero)) @ _centred(b, b_zero)).long().int()


@op("ConvInteger", forwarding=(*WINDOW_ATTRIBUTES, "group"))
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    w_zero = None if w_zero is None else _along(w_zero, w, 0)
    return conv(_centred(x, x_zero), _centred(w, w_zero), **window).long().int()


@op("QLinearMatMul")
def quantized_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    steps = matmul_integer(a, b, a_zero, b_zero) * (_for_rows(a_scale) * b_scale / _for_rows(scale))
    return _saturated(steps.round() + _for_rows(zero), zero.dtype)


@op("QLinearConv", forwarding=(*WINDOW_ATTRIBUTES, "group"))
def quantized_conv(*inputs: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = conv_integer(x, w, x_zero, w_zero, **window)
    sums = (sums + per_channel(bias[0], sums) if bias else sums).float()
    steps = sums * per_channel(x_scale * w_scale / scale, sums)
    return _saturated(steps.round() + zero, zero.dtype)
