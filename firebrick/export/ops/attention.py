"""Attention as a pair of primitives, and the plain ops that define them.

`mask` and `kept` (what dropout spares) have the shape of the scores.
"""

import math
from typing import Any

import torch
from torch import Tensor

from firebrick.export.ops.primitives import primitive
from firebrick.export.torch_compat import is_transformed, safe_softmax

# The kernel vectorises along the queries, so a call with few of them uses plain ops.
FEW_QUERIES = 8
_SETTINGS = "Tensor? mask, Tensor? kept, float dropout, bool causal, float scale"


def plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    kept: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float,
) -> Tensor:
    weights = safe_softmax(_scores(query, key, mask, causal, scale), -1)
    return _matmul(_dropped(weights, kept, dropout), value)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Unlike matmul, einsum does not copy the keys that several heads share."""
    return torch.einsum("...ik,...kj->...ij", a, b)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = _matmul(query * scale, key.mT)
    if causal:
        queries, keys = (torch.arange(size, device=key.device) for size in scores.shape[-2:])
        return scores.masked_fill(keys > queries.unsqueeze(1), -math.inf)
    if mask is None:
        return scores
    return scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask).to(
        scores
    )


def _dropped(x: Tensor, kept: Tensor | None, dropout: float) -> Tensor:
    return x if kept is None else x * (kept.to(x.dtype) / (1 - dropout))


def _plain_gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    kept: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = safe_softmax(_scores(query, key, mask, causal, scale), -1)
    pull = _dropped(gradient @ value.mT, kept, dropout)
    scores = weights * (pull - (weights * pull).sum(-1, keepdim=True)) * scale
    return scores @ key, scores.mT @ query, _dropped(weights, kept, dropout).mT @ gradient


@primitive(f"(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor, Tensor)")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    kept: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns each query's row max and reciprocal sum, which give its softmax again."""
    scores = _scores(query, key, mask, causal, scale)
    row_max = scores.amax(-1, keepdim=True)
    row_max = row_max.masked_fill(row_max == -math.inf, 0)
    total = (scores - row_max).exp().sum(-1, keepdim=True)
    output = plain(query, key, value, mask, kept, dropout, causal, scale)
    return output.contiguous(), row_max, torch.where(total == 0, 0, 1 / total)


@primitive(
    "(Tensor output, Tensor peak, Tensor share, Tensor gradient, Tensor query, Tensor key, "
    f"Tensor value, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
def attention_gradients(output: Tensor, row_max: Tensor, reciprocal_sum: Tensor, *args: Any) -> Any:
    return tuple(gradient.contiguous() for gradient in _plain_gradients(*args))


@torch.library.register_fake(attention)
def _output_types(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Any:
    rows, wide = query.shape[:-1], torch.promote_types(query.dtype, torch.float32)
    row_max, reciprocal_sum = (query.new_empty(*rows, 1, dtype=wide) for _ in range(2))
    return query.new_empty(*rows, value.shape[-1]), row_max, reciprocal_sum


@torch.library.register_fake(attention_gradients)
def _gradient_types(
    output: Tensor, row_max: Tensor, reciprocal_sum: Tensor, gradient: Tensor, *args: Any
) -> Any:
    return tuple(x.new_empty(x.shape) for x in args[:3])


class Fused(torch.autograd.Function):
    """`plain`, keeping only two numbers for each query. The operands have one batch shape."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        results = attention(*args)
        ctx.save_for_backward(*results, *args[:5])
        ctx.numbers = args[5:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        output, row_max, reciprocal_sum, *operands = ctx.saved_tensors
        args: Any = gradient, *operands, *ctx.numbers
        # These gradients may be differentiated in turn, or batched by vmap.
        if torch.is_grad_enabled() or _is_batched(gradient):
            return *_plain_gradients(*args), *[None] * 5
        return *attention_gradients(output, row_max, reciprocal_sum, *args), *[None] * 5


def _is_batched(x: Tensor) -> bool:
    return is_transformed(x)
