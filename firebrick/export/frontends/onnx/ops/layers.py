"""Matmuls and normalisation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.frontends.onnx.ops.arithmetic import signed
from firebrick.export.frontends.onnx.table import Int, Number, dtype_of, op


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (signed(a, ordered=False) @ signed(b, ordered=False)).to(a.dtype)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return x
        return x * factor if x.is_floating_point() else x.double() * factor

    result = scaled(matmul(a.mT if transA else a, b.mT if transB else b), alpha)
    if c is not None and beta:
        result = signed(result, ordered=False) + signed(scaled(c, beta), ordered=False)
    return result.to(a.dtype)


@op("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *inputs).to(inputs[0].dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(x)


@op("Dropout")
def dropout(
    x: Tensor, ratio: Number | None = None, training: Int | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training and ratio != 0:
        raise NotImplementedError("training_mode is not supported, as it draws random numbers")
    return x, torch.ones(x.shape, dtype=torch.bool)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2)).to(x.dtype)


@op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    running = []
    if training_mode:
        old = mean, variance
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        running = [
            new.lerp(past, momentum) for new, past in zip((mean, variance), old, strict=True)
        ]
    factor = per_channel(scale / (variance + epsilon).sqrt(), x)
    return (x - per_channel(mean, x)) * factor + per_channel(bias, x), *running


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return F.layer_norm(x, x.shape[2:], eps=epsilon) * per_channel(scale, x) + per_channel(bias, x)


@op("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float
) -> tuple[Tensor, ...]:
    y, mean, inverse = torch.native_layer_norm(x, x.shape[axis:], None, None, epsilon)
    return y * scale if bias is None else y * scale + bias, mean.float(), inverse.float()


# ONNX's definitions of the next two subtract the squared mean from the mean square, which cancels.
@op("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) / (variance.sqrt() + epsilon)


@op("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Tensor:
    """Before opset 21, a scale and a bias serve a whole group."""
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    wide = groups.to(torch.promote_types(x.dtype, dtype_of(stash_type)))
    y = F.layer_norm(wide, groups.shape[2:], eps=epsilon).to(x.dtype).reshape(x.shape)
    scale, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (scale, bias))
    return y * per_channel(scale, x) + per_channel(bias, x)


@op("LpNormalization")
def lp_normalize(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return torch.where(norm == 0, 0, x / norm)


@op("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    squares = F.pad((x * x).movedim(1, -1), [(size - 1) // 2, size // 2])
    sums = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return x / (bias + alpha / size * sums) ** beta
