"""Our own translations of the ops that torch's exporter gets wrong."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import nn as torchs

from firebrick.export.torch_compat import aten


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Gives zeros for a query that sees no key, where the exporter's gives a mean or NaN."""
    result = torchs.aten_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    if attn_mask is None:
        return result
    if attn_mask.dtype != onnx_ir.DataType.BOOL:
        attn_mask = op.Not(op.Equal(attn_mask, op.CastLike(-math.inf, attn_mask)))
    seen = op.ReduceMax(op.Cast(attn_mask, to=onnx_ir.DataType.INT32), [-1], keepdims=True)
    return op.Where(op.Cast(seen, to=onnx_ir.DataType.BOOL), result, op.CastLike(0.0, result))


def _average_pool(rank: int, pool: Callable[..., Any]) -> Callable[..., Any]:
    """Supports divisor_override, which the exporter ignores."""

    def translation(
        x: Any,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        sizes, steps, before = (
            [*each] * (rank // len(each)) for each in (kernel_size, stride or kernel_size, padding)
        )
        if divisor_override is None:
            return pool(x, sizes, steps, before, ceil_mode, count_include_pad)
        # With ceil_mode a last window may overhang the padding, but may not start in it.
        triples = zip(sizes, steps, before, strict=True)
        after = [min(pad + (step - 1) * ceil_mode, size - 1) for size, step, pad in triples]
        padded = op.Pad(x, [*before, *after], axes=list(range(-rank, 0)))
        padded.shape = onnx_ir.Shape([None] * len(x.shape))
        means = pool(padded, sizes, steps, [0] * rank)
        return op.Mul(means, op.CastLike(math.prod(sizes) / divisor_override, means))

    return translation


def _atan2(y: Any, x: Any) -> Any:
    """Gives pi as the angle of a negative real number, where the exporter's gives -pi."""
    zero, pi = (op.CastLike(number, x) for number in (0.0, math.pi))
    below, left = (op.Less(op.Add(each, op.Reciprocal(each)), zero) for each in (y, x))
    angle = op.Atan(op.Where(op.Equal(y, zero), zero, op.Div(y, x)))
    return op.Where(left, op.Add(angle, op.Where(below, op.Neg(pi), pi)), angle)


def _log_add_exp(a: Any, b: Any) -> Any:
    """A stable form. The exporter's exponentials overflow."""
    gap = op.Where(op.Equal(a, b), op.CastLike(0.0, a), op.Abs(op.Sub(a, b)))
    return op.Add(op.Max(a, b), op.Log(op.Add(op.Exp(op.Neg(gap)), op.CastLike(1.0, a))))


def _log_sigmoid(x: Any) -> Any:
    """A stable form. The exporter's takes the logarithm of a sigmoid that has underflowed."""
    return op.Neg(_log_add_exp(op.Neg(x), op.CastLike(0.0, x)))


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.atan2.default: _atan2,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: _log_add_exp,
    aten.avg_pool2d.default: _average_pool(2, torchs.aten_avg_pool2d),
    aten.avg_pool3d.default: _average_pool(3, torchs.aten_avg_pool3d),
}
