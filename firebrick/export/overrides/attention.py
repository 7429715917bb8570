"""Traces attention as one op, and answers nn.Transformer's test for a causal mask."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.ops import attention
from firebrick.export.overrides.table import caller, overrides
from firebrick.export.symbolic import is_symbolic, size_of
from firebrick.export.torch_compat import detect_causal_mask, in_forward_mode, in_func_transform
from firebrick.runtime.sizes import bound

MAX_WIDTH = 512  # of a head, whose queries the kernel keeps on its stack


@overrides(F.scaled_dot_product_attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        query, key, value, attn_mask = map(_autocast, (query, key, value, attn_mask))
    if not _is_ordinary(query, key, value, attn_mask, dropout_p, scale, is_causal, enable_gqa):
        options: Any = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)
    scores = (*query.shape[:-1], key.shape[-2])
    # This is the op that torch's dropout draws with, so a torch generator gives the same mask.
    kept = torch.empty(scores, dtype=torch.bool) if dropout_p else None
    kept = None if kept is None else torch.bernoulli(kept, 1 - dropout_p)
    mask = None if attn_mask is None else attn_mask.expand(scores)
    shape = (*query.shape[:-1], value.shape[-1])
    if enable_gqa:
        groups = key.shape[-3], -1
        query = query.unflatten(-3, groups)
        mask, kept = (x if x is None else x.unflatten(-3, groups) for x in (mask, kept))
        key, value = key.unsqueeze(-3), value.unsqueeze(-3)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if is_symbolic(scale):
        query, scale = query * scale, 1.0
    settings = mask, kept, float(dropout_p), is_causal, float(scale)
    learns_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    has_free_width = is_symbolic([query.shape[-1], value.shape[-1]])
    if learns_mask or has_free_width or bound(size_of(query.shape[-2])) <= attention.FEW_QUERIES:
        return attention.plain(query, key, value, *settings).reshape(shape)
    key, value = (x.expand(*query.shape[:-2], -1, -1) for x in (key, value))
    # The backward pass keeps the result, and the caller may change its own in place.
    return attention.Fused.apply(query, key, value, *settings).reshape(shape).clone()


def _autocast(x: Any) -> Any:
    is_eligible = x is not None and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if is_eligible else x


def _is_ordinary(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: Any,
    scale: Any,
    causal: bool,
    grouped: bool,
) -> bool:
    """Whether the fused kernel takes this call. Others go to torch's own ops, or its errors."""
    operands = query, key, value
    if (
        in_func_transform()
        or in_forward_mode()
        or any(x.dtype != query.dtype or not x.is_floating_point() for x in operands)
        or any(x.ndim < 2 + grouped or not x.numel() for x in operands)
        or any(bound(size_of(x.shape[-1])) > MAX_WIDTH for x in operands)
        or any(isinstance(number, Tensor) for number in (dropout, scale))
        or not 0 <= dropout < 1
        or (key.shape[:-1], key.shape[-1]) != (value.shape[:-1], query.shape[-1])
    ):
        return False
    batch = tuple(query.shape[:-2])
    if grouped and not batch[-1] % key.shape[-3]:
        batch = (*batch[:-1], key.shape[-3])
    return _expands(key.shape[:-2], batch) and (
        mask is None
        or (
            not causal
            and mask.dtype in (torch.bool, query.dtype)
            and _expands(mask.shape, (*query.shape[:-1], key.shape[-2]))
        )
    )


def _expands(shape: Sequence[int], whole: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in pairs)


@overrides(Tensor.__bool__)
def _truth(tensor: Tensor) -> bool:
    """A mask that is not known to be causal is applied as it is, with the same result."""
    return caller() is not detect_causal_mask.__code__ and bool(tensor)
