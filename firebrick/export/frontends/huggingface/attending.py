"""Runs a transformers model's attention over Firebrick's caches, in place of the model's own."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.cache_utils import StaticLayer
from transformers.masking_utils import sdpa_mask

from firebrick.export.weights.decoder_caches import KeyValueCache

_NAME = "firebrick"

Attend = Callable[..., Tensor]
"""Takes the attention's module, query, key, value and mask, and transformers' keywords.

It returns [rows, heads, tokens, width]. The mask is None, or a function from a query's position
and a number of keys to which of those it sees.
"""

_attends: list[Attend] = []


def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _attends[-1](*args, **kwargs).transpose(1, 2).contiguous(), None


def _visible(rule: Callable[..., Any], query: int, keys: int) -> Tensor:
    sizes: Any = {"batch_size": 1, "q_length": 1, "kv_length": keys, "q_offset": query}
    mask: Any = sdpa_mask(mask_function=rule, allow_is_causal_skip=False, **sizes)
    return mask.flatten()


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, lambda mask_function, **_: partial(_visible, mask_function))


def _gpt_neo(module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any) -> Any:
    window = module.config.window_size if module.attention_type == "local" else math.inf

    def visible(at: int, keys: int) -> Tensor:
        distances = at - torch.arange(keys)
        return (distances >= 0) & (distances < window)

    return _attends[-1](module, query, key, value, visible, scaling=1.0), None


def _bloom(module: Any, hidden: Tensor, residual: Tensor, alibi: Tensor, **ignored: Any) -> Any:
    """Its bias grows with the key's position, which in a softmax is to fall with the distance."""
    fused = module.query_key_value(hidden).unflatten(-1, (module.num_heads, 3, module.head_dim))
    heads = fused.transpose(1, 2).unbind(3)
    extras = {"scaling": module.inv_norm_factor, "by_distance": -alibi[:, 0]}
    return module.dense(_attention(module, *heads, **extras)[0].flatten(2)) + residual, None


# The attentions that do not use transformers' interface, and the method that is replaced in each.
_WRITTEN_OUT: dict[str, tuple[str, Callable[..., Any]]] = {
    "GPTNeoSelfAttention": ("_attn", _gpt_neo),
    "BloomAttention": ("forward", _bloom),
}


@contextmanager
def attending(model: nn.Module, attend: Attend) -> Iterator[None]:
    """Within this, the model's attention is `attend`, and it computes no masks."""
    found = (getattr(module, "config", None) for module in model.modules())
    configs = {id(each): each for each in found if isinstance(each, PreTrainedConfig)}
    before = [(each, each._attn_implementation) for each in configs.values()]
    written = [
        (x, *_WRITTEN_OUT[type(x).__name__])
        for x in model.modules()
        if type(x).__name__ in _WRITTEN_OUT
    ]
    _attends.append(attend)
    try:
        for module, name, function in written:
            setattr(module, name, partial(function, module))
        for config, _ in before:
            config._attn_implementation = {"": _NAME}  # which leaves its sub-configs as they are
        yield
    finally:
        _attends.pop()
        for module, name, _ in written:
            vars(module).pop(name, None)
        for config, name in before:
            config._attn_implementation = {"": name}


class PassingLayer(StaticLayer):
    """Tells the model its position, and keeps nothing: attention gets only the new keys."""

    def __init__(self, position: Tensor) -> None:
        super().__init__(max_cache_len=1)
        self.cumulative_length, self.is_initialized = position, True

    def update(
        self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return key, value


class SelfAttention:
    """An `Attend` for one call of a decoder, whose attentions take the `caches` in turn.

    The first call, on real tensors, makes the caches. They hold what reaches the attention, so
    they also suit a model that changes its keys after its own cache.
    """

    def __init__(
        self, caches: nn.ModuleList, capacity: int, position: Tensor, count: Tensor
    ) -> None:
        self._caches, self._capacity = caches, capacity
        self._position, self._count = position, count
        self._used = 0

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        by_distance: Tensor | None = None,
        **ignored: Any,
    ) -> Tensor:
        if self._used == len(self._caches):
            rows, heads, _, width = key.shape
            window = _window_of(attention_mask, self._capacity)
            sizes = rows, heads, self._capacity, width, value.shape[-1]
            self._caches.append(KeyValueCache(*sizes, window))
        cache: Any = self._caches[self._used]
        self._used += 1
        extras = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "by_distance": by_distance}
        return cache.attend(query, key, value, self._position, self._count, **extras)


def _window_of(mask: Any, capacity: int) -> int | None:
    """How many keys a query sees, or None for all up to its own. Raises for any other mask."""
    if mask is None:
        return None
    if not callable(mask):
        raise NotImplementedError("It makes a mask of its own.")
    window, keys = int(mask(capacity - 1, capacity).sum()), torch.arange(capacity)
    for query in {0, window - 1, min(window, capacity - 1), capacity // 2, capacity - 1}:
        if not torch.equal(mask(query, capacity), (keys <= query) & (keys > query - window)):
            raise NotImplementedError("Its mask is neither causal nor a sliding window.")
    return window if window < capacity else None
