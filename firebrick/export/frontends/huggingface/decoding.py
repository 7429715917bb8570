"""Methods that run a transformers decoder a few tokens at a time, over a cache in its buffers."""

import inspect
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer, StaticLayer

from firebrick.export.calls import method_calls
from firebrick.export.capture.capture import capture
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.frontends.flexible import flexible
from firebrick.export.frontends.huggingface.attending import PassingLayer, SelfAttention, attending
from firebrick.export.frontends.huggingface.recurrent import (
    add_states,
    carrying_states,
    has_states,
    recurrent_layer,
    remove_states,
)
from firebrick.export.frontends.huggingface.rotary import rotating, stable_length
from firebrick.export.recipe import Method, Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.weights.decoder_caches import KeyValueCache, empty_caches, register_cache

PREFILL_TOKENS = 32
_PROBE_TOKENS = 5
_KNOWN_LAYERS = {
    DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
}


@dataclass(frozen=True)
class Decoding:
    """The methods that generate, which are none if the model cannot keep a cache."""

    methods: dict[str, Method]
    context: int  # the most tokens in a sequence
    rewinds: bool  # whether a call may start at any token that the cache holds
    # A call that ends past this many tokens takes other rotary factors, which depend on that end.
    # So a longer prompt must be one call from position 0, and its keys serve no other prompt.
    stable: int | None = None
    restarts: bool = False  # whether a sequence is read again when it grows past `stable`


@dataclass(frozen=True)
class _Form:
    """How the methods call a model."""

    context: int
    has_keys: tuple[bool, ...]  # for each layer; a recurrent one may have none
    is_recurrent: bool
    is_masked: bool  # it keeps its own attention, and so reads the whole cache through a mask


class _MaskedLayer(StaticLayer):
    """Hands a model all of the slots. It serves sliding windows too, which the mask applies."""

    def __init__(self, cache: Any, position: Tensor, count: Tensor) -> None:
        super().__init__(max_cache_len=cache.keys.shape[2])
        self.keys, self.values, self.device = cache.keys, cache.values, cache.keys.device
        self.cumulative_length, self.is_initialized = position, True
        self._cache, self._position, self._count = cache, position, count

    def update(
        self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns zeros for the later slots, since a mask would not hide an inf or NaN."""
        self._cache.store(key, value, self._position, self._count)
        is_later = (torch.arange(self.max_cache_len) >= self._position + self._count).unsqueeze(1)
        kept = self._cache.keys, self._cache.values
        keys, values = (each.to(key.dtype).masked_fill(is_later, 0) for each in kept)
        return keys, values


def decoding_methods(model: Any, context: int) -> Decoding:
    """Gives the model a KV cache for `context` tokens, and `prefill`, `decode` and `score`.

    If the model cannot use such a cache, it warns and returns no methods.
    """
    tokens = torch.randint(model.config.get_text_config().vocab_size, (1, PREFILL_TOKENS))
    try:
        methods = _working_methods(model, tokens, context)
    except Exception as error:  # each architecture rejects a fixed cache with its own error
        model.key_value_cache, methods = None, {}
        remove_states(model)
        warnings.warn(
            f"{type(model).__name__} cannot run over a cache of fixed size, so its brick has no "
            f"prefill or decode; generate with predict. {error}",
            stacklevel=3,
        )
    stable, rewinds = stable_length(model), not has_states(model)
    if stable is None or stable >= context:
        return Decoding(methods, context, rewinds)
    # Phi-3 and its relatives drop their cache there, in their own prepare_inputs_for_generation.
    restarts = hasattr(model.config, "original_max_position_embeddings")
    restarts &= "prepare_inputs_for_generation" in vars(type(model))
    return Decoding(methods, context, rewinds, stable=stable, restarts=restarts)


def _working_methods(model: Any, tokens: Tensor, context: int) -> dict[str, Method]:
    """With Firebrick's attention if that gives the model's own logits, and else with a mask."""
    with torch.no_grad():
        plain = model(input_ids=tokens[:, : min(_PROBE_TOKENS, context)], use_cache=True)
        layers = _layers_of(cache := cache_of(plain))
        if is_recurrent := any(isinstance(layer, LinearAttentionLayer) for layer in layers):
            step = cache_argument(model, cache) | {"input_ids": tokens[:, :1], "use_cache": True}
            add_states(model, cache, partial(model, **step))
    has_keys = tuple(isinstance(layer, DynamicLayer) for layer in layers)

    def tried(caches: list[KeyValueCache]) -> dict[str, Method]:
        model.key_value_cache = nn.ModuleList(caches)
        register_cache(model.key_value_cache, "filled", torch.tensor(0))
        methods = _methods(_Form(context, has_keys, is_recurrent, is_masked=bool(caches)), tokens)
        require_same_logits(model, methods, tokens, plain.logits[0])
        require_traceable(model, "decode", methods["decode"])
        return methods

    try:
        return tried([])
    except Exception:
        return tried([cache_like(layer, context) for layer in compress(layers, has_keys)])


def cache_like(layer: Any, capacity: int) -> KeyValueCache:
    """An empty cache for keys and values like those in one of transformers' layers."""
    rows, heads, _, width = layer.keys.shape
    return KeyValueCache(rows, heads, capacity, width, layer.values.shape[3])


def require_traceable(model: Any, name: str, method: Method) -> None:
    (call,) = method_calls(Recipe(model, methods={name: method}), name)
    capture(ModelTensors(model), call, diagnostics := Diagnostics())
    diagnostics.raise_if_any()


def _methods(form: _Form, tokens: Tensor) -> dict[str, Method]:
    count = min(_PROBE_TOKENS, form.context)
    piece = {1: flexible("prefill_length", 1, max(form.context, PREFILL_TOKENS), PREFILL_TOKENS)}
    scored, text = tokens[:, :count], {1: flexible("score_length", 1, form.context, PREFILL_TOKENS)}
    return {
        "prefill": Method(
            partial(_prefill, form=form),
            (tokens, torch.tensor(0), torch.tensor(count)),
            dynamic_shapes=(piece, None, None),
        ),
        "decode": Method(partial(_decode, form=form), (tokens[:, :1], torch.tensor(0))),
        "score": Method(
            partial(_score, form=form),
            (scored, torch.tensor(0), scored.roll(-1)),
            dynamic_shapes=(text, None, text),
        ),
    }


@torch.no_grad()
def require_same_logits(
    model: Any, methods: dict[str, Method], tokens: Tensor, expected: Tensor
) -> None:
    """Compares the methods with the logits of a whole pass, and then empties the caches."""
    count, (prefill, decode) = len(expected), (methods[name].fn for name in ("prefill", "decode"))
    first = max(count - 2, 1)
    logits = [prefill(model, tokens[:, :count], torch.tensor(0), torch.tensor(first))]
    logits += [decode(model, tokens[:, [i]], torch.tensor(i)) for i in range(first, count)]
    expected = expected[first - 1 :]
    if not (torch.cat(logits) - expected).abs().max() <= 1e-4 * expected.abs().max():
        raise NotImplementedError("It gives other logits with one.")
    empty_caches(model)


def cache_of(output: Any) -> Any:
    return next((value for value in output.values() if isinstance(value, Cache)), None)


def cache_argument(model: Any, cache: Cache) -> dict[str, Any]:
    """transformers renamed this argument during version 5."""
    is_new = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_new else "past_key_values": cache}


def _layers_of(cache: Any) -> list[Any]:
    layers = getattr(cache, "layers", [None])
    if not {type(layer) for layer in layers} <= _KNOWN_LAYERS:
        raise NotImplementedError("It keeps more than keys, values and recurrent states.")
    return layers


def advance(filled: Tensor, context: int, tokens: int, position: Tensor, count: Tensor) -> None:
    """Checks that `count` of the tokens fit at `position`, and notes where they end."""
    fits = (position >= 0) & (count >= 1) & (count <= tokens) & (position <= context - count)
    torch.ops.aten._assert_async.msg(
        fits,
        f"An index is out of range: the cache holds {context} tokens, and count is from 1 to the "
        "number given",
    )
    torch.ops.aten._assert_async.msg(
        position <= filled, "position is past the tokens that the cache holds; start again from 0"
    )
    filled.copy_(position + count)


def _prefill(
    model: Any, input_ids: Tensor, position: Tensor, count: Tensor, *, form: _Form
) -> Tensor:
    """Takes the first `count` tokens at `position`, and returns the logits after the last."""
    last = (count - 1).clamp(0, input_ids.shape[1] - 1).reshape(1)
    logits = _logits(model, form, input_ids, position, count, last)
    return (logits if logits.shape[1] == 1 else logits.index_select(1, last))[:, 0]


def _decode(model: Any, input_ids: Tensor, position: Tensor, *, form: _Form) -> Tensor:
    return _logits(model, form, input_ids, position, torch.ones_like(position), 0)[:, 0]


def _score(
    model: Any, input_ids: Tensor, position: Tensor, targets: Tensor, *, form: _Form
) -> Tensor:
    """Takes the tokens at `position`, and returns the log-probability of each one's target."""
    count = torch.full_like(position, input_ids.shape[1])
    logits = _logits(model, form, input_ids, position, count, 0)
    return -F.cross_entropy(logits[0], targets[0], reduction="none").unsqueeze(0)


def _logits(
    model: Any, form: _Form, input_ids: Tensor, position: Tensor, count: Tensor, kept: Tensor | int
) -> Tensor:
    """`kept` is transformers' logits_to_keep."""
    tokens, context, caches = input_ids.shape[1], form.context, model.key_value_cache
    before = caches.filled.clone()
    advance(caches.filled, context, tokens, position, count)
    places = position + torch.arange(tokens).minimum(count - 1)
    optional = {"position_ids": places.clamp(0, context - 1).unsqueeze(0), "logits_to_keep": kept}
    accepted = inspect.signature(model.forward).parameters
    if form.is_recurrent:
        torch.ops.aten._assert_async.msg(
            (position == 0) | (position == before),
            "A recurrent state cannot go back; position must be 0, or the number of tokens so far",
        )
    else:  # a recurrent layer would cut this mask to its own tokens, and needs none
        optional["attention_mask"] = torch.ones(1, context, dtype=torch.int64)
    masked = (_MaskedLayer(each, position, count) for each in caches)
    keyed = masked if form.is_masked else repeat(PassingLayer(position))
    layers = [next(keyed) if has else recurrent_layer(position) for has in form.has_keys]
    attend = SelfAttention(caches, context, position, count)
    with (
        nullcontext() if form.is_masked else attending(model, attend),
        rotating(model, position + count),
        carrying_states(model, position, count),
    ):
        return model(
            input_ids=input_ids,
            use_cache=True,
            **cache_argument(model, Cache(layers=layers)),
            **{name: value for name, value in optional.items() if name in accepted},
        ).logits
