"""The inference paths of nn.Transformer's modules, in plain ops.

Without gradients these modules call fused kernels whose results differ from their general paths':
padded positions are zero, a float mask acts as a boolean one, and a query with no key gives NaN.
Any torch function mode turns those kernels off, so under Firebrick's modes they are written out.
torch's own code still decides when they apply.
"""

import copy
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function

from firebrick.export.exclusion import in_this_thread
from firebrick.export.torch_compat import (
    TorchDispatchMode,
    aten,
    function_mode_count,
    wrapping_transformer_kernels,
)

_encoder_forward = nn.TransformerEncoder.forward
_CHOOSERS = {
    module.forward.__code__
    for module in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
}


@contextmanager
def fast_path_results() -> Iterator[None]:
    """Gives what torch would give if no torch function mode were active."""
    if not function_mode_count():
        yield
        return
    patches: list[tuple[Any, str, Any]] = [
        (torch.overrides, "has_torch_function", _has_torch_function),
        (nn.TransformerEncoder, "forward", _encoder),
        (nn.MultiheadAttention, "merge_masks", _merged_masks),
    ]
    kernels = wrapping_transformer_kernels(
        nest=partial(in_this_thread, _nest),
        layer=partial(in_this_thread, fused_layer),
        attention=partial(in_this_thread, fused_attention),
    )
    with kernels, ExitStack() as stack:
        for owner, name, replacement in patches:
            ours = in_this_thread(replacement, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, ours))
        yield


class OnePath(TorchDispatchMode):
    """Rejects a batch that an encoder treats otherwise than it would some of its rows alone.

    One row that is not padded on the right takes the whole batch off the nested path. A batch that
    a check has made up must not make the model's rows seem to affect each other for that.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._nested_tensor_from_mask_left_aligned.default:
            valid = args[1]
            on_right = (_beyond(valid) != valid).all(1)
            if not on_right.all() and not valid[on_right].all():
                raise ValueError("Only some of the rows are padded on the right")
        return op(*args, **(kwargs or {}))


def _beyond(valid: Tensor) -> Tensor:
    """Where each row's padding would be, if it were all on the right."""
    return torch.arange(valid.shape[1]) >= valid.sum(1, keepdim=True)


def _has_torch_function(arguments: Sequence[Any]) -> bool:
    caller = sys._getframe(2)  # past `in_this_thread`
    return caller.f_code not in _CHOOSERS and has_torch_function(arguments)


class _NestedError(Exception):
    """The encoder has chosen nested tensors. Its arguments are the input and what is no padding."""


def _nest(x: Tensor, valid: Tensor, mask_check: bool) -> NoReturn:
    raise _NestedError(x, valid)


def _encoder(encoder: nn.TransformerEncoder, *args: Any, **kwargs: Any) -> Tensor:
    # Whether the padding is all on the right is known only at run time.
    unchecked = copy.copy(encoder)
    unchecked.mask_check = False
    try:
        return _encoder_forward(unchecked, *args, **kwargs)
    except _NestedError as chosen:
        x, valid = chosen.args
    beyond = _beyond(valid)
    if encoder.mask_check:
        padding, dropped = ~valid, beyond & (beyond != valid).all()
    else:
        padding = dropped = beyond
    x = x.masked_fill(dropped.unsqueeze(-1), 0)
    for layer in encoder.layers:
        x = layer(x, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    x = x.masked_fill(dropped.unsqueeze(-1), 0)
    return x if encoder.norm is None else encoder.norm(x)


def _merged_masks(
    module: nn.MultiheadAttention, mask: Tensor | None, padding: Tensor | None, query: Tensor
) -> tuple[Tensor | None, None]:
    """Which scores are hidden. Unlike torch's own, it is not repeated for each head."""
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (len(query), -1))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    return None if mask is None else mask != 0, None


def fused_attention(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    hidden: Tensor | None,
    need_weights: bool = False,
    average_weights: bool = True,
    mask_type: None = None,
) -> tuple[Tensor, Tensor | None]:
    """Self-attention: `key` and `value` are `x`."""
    query, key, value = (
        F.linear(x, weight, bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    )
    weights = None
    if need_weights:
        scores = query / math.sqrt(width // heads) @ key.mT
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if average_weights else weights
    elif hidden is None:
        mixed = F.scaled_dot_product_attention(query, key, value)
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, ~hidden)
        mixed = mixed.masked_fill(hidden.all(-1, keepdim=True), math.nan)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def fused_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    projections, (is_gelu, norm_first, eps), (hidden, _) = args[:4], args[4:7], args[15:]
    first_norm, second_norm, inner, outer = (args[at : at + 2] for at in (7, 9, 11, 13))

    def attend(x: Tensor) -> Tensor:
        return fused_attention(x, x, x, width, heads, *projections, hidden)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(x, *inner)), *outer)

    for block, (gain, shift) in (attend, first_norm), (feed_forward, second_norm):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
