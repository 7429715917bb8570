"""Methods that run a transformers decoder a few tokens at a time, over a cache in its buffers."""

import inspect
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from firebrick.export.calls import method_calls
from firebrick.export.capture.capture import capture
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.frontends.flexible import flexible
from firebrick.export.recipe import Method, Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.weights.decoder_caches import cache_buffers, register_cache

PREFILL_TOKENS = 32
_PROBE_TOKENS = 5


@dataclass(frozen=True)
class Decoding:
    """The methods that generate, which are none if the model cannot keep a cache."""

    methods: dict[str, Method]
    context: int  # the most tokens in a sequence
    rewinds: bool  # whether a call may start at any token that the cache holds


class _Slots(nn.Module):
    """One layer's keys and values."""

    def __init__(self, layer: Any, capacity: int) -> None:
        super().__init__()
        for name in ("keys", "values"):
            rows, heads, _, width = getattr(layer, name).shape
            register_cache(self, name, torch.zeros(rows, heads, capacity, width))


class _Layer(StaticLayer):
    """A cache layer over our buffers. It serves sliding windows too, which the mask applies."""

    def __init__(self, slots: Any, position: Tensor, end: Tensor) -> None:
        super().__init__(max_cache_len=slots.keys.shape[2])
        self.keys, self.values, self.device = slots.keys, slots.values, slots.keys.device
        self.cumulative_length, self.is_initialized = position.clone(), True
        self._end = end

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Returns zeros for the slots past `end`, since a mask would not hide an inf or NaN."""
        keys, values = super().update(*args, **kwargs)
        is_later = (torch.arange(self.max_cache_len) >= self._end).unsqueeze(1)
        return keys.masked_fill(is_later, 0), values.masked_fill(is_later, 0)


def decoding_methods(model: Any, context: int) -> Decoding:
    """Gives the model a KV cache for `context` tokens, and `prefill`, `decode` and `score`.

    If the model cannot use such a cache, it warns and returns no methods.
    """
    tokens = torch.randint(model.config.get_text_config().vocab_size, (1, PREFILL_TOKENS))
    length, count = context, min(_PROBE_TOKENS, context)
    prefill, decode = partial(_prefill, length=length), partial(_decode, length=length)
    piece = {1: flexible("prefill_length", 1, max(context, PREFILL_TOKENS), PREFILL_TOKENS)}
    scored, text = tokens[:, :count], {1: flexible("score_length", 1, context, PREFILL_TOKENS)}
    example = tokens, torch.tensor(0), torch.tensor(count)
    methods = {
        "prefill": Method(prefill, example, dynamic_shapes=(piece, None, None)),
        "decode": Method(decode, (tokens[:, :1], torch.tensor(0))),
        "score": Method(
            partial(_score, length=length),
            (scored, torch.tensor(0), scored.roll(-1)),
            dynamic_shapes=(text, None, text),
        ),
    }
    try:
        with torch.no_grad():
            _add_cache(model, tokens, count, length)
        diagnostics, (call,) = Diagnostics(), method_calls(Recipe(model, methods=methods), "decode")
        capture(ModelTensors(model), call, diagnostics)
        diagnostics.raise_if_any()
    except Exception as error:  # each architecture rejects a fixed cache with its own error
        model.key_value_cache = None
        warnings.warn(
            f"{type(model).__name__} cannot run over a cache of fixed size, so its brick has no "
            f"prefill or decode; generate with predict. {error}",
            stacklevel=3,
        )
        methods = {}
    return Decoding(methods, context, rewinds=True)


def _add_cache(model: Any, tokens: Tensor, count: int, length: int) -> None:
    """Adds buffers shaped like the model's own cache, and checks that the logits agree."""
    plain = model(input_ids=tokens[:, :count], use_cache=True)
    layers = _layers_of(plain)
    if count > 1 and "position_ids" in inspect.signature(model.forward).parameters:
        _require_lasting_keys(model, tokens[:, :count], length)
    capacity = length + -length % PREFILL_TOKENS
    model.key_value_cache = nn.ModuleList(_Slots(layer, capacity) for layer in layers)
    register_cache(model.key_value_cache, "filled", torch.tensor(0))
    first = max(count - 2, 1)
    logits = [_prefill(model, tokens, torch.tensor(0), torch.tensor(first), length=length)]
    logits += [
        _decode(model, tokens[:, [i]], torch.tensor(i), length=length) for i in range(first, count)
    ]
    expected = plain.logits[0, first - 1 :]
    if not _is_close(torch.cat(logits), expected):
        raise NotImplementedError("It gives other logits with one.")
    for buffer in cache_buffers(model):
        buffer.zero_()


def _layers_of(output: Any) -> list[Any]:
    kept = next((value for value in output.values() if isinstance(value, Cache)), None)
    layers = getattr(kept, "layers", [None])
    if not {type(layer) for layer in layers} <= {DynamicLayer, DynamicSlidingWindowLayer}:
        raise NotImplementedError("It keeps more than keys and values.")
    return layers


def _require_lasting_keys(model: Any, tokens: Tensor, length: int) -> None:
    """Raises if earlier tokens' keys depend on the last position, as with some rotary scalings."""

    def earlier_keys(last: int) -> Tensor:
        positions = torch.tensor([[*range(tokens.shape[1] - 1), last]])
        inputs = {"position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        layers = _layers_of(model(input_ids=tokens, use_cache=True, **inputs))
        return torch.cat([layer.keys[:, :, :-1].flatten() for layer in layers])

    # The short sequence comes last, since the model keeps the factors that it last used.
    if not _is_close(earlier_keys(length - 1), earlier_keys(tokens.shape[1] - 1)):
        raise NotImplementedError(
            f"Its rotary factors change within {length} tokens. A shorter length has a cache."
        )


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())


def _prefill(
    model: Any, input_ids: Tensor, position: Tensor, count: Tensor, *, length: int
) -> Tensor:
    """Takes the first `count` tokens at `position`, and returns the logits after the last.

    The others fill later slots, which the causal mask hides until real tokens overwrite them.
    """
    last = (count - 1).reshape(1)
    logits = _logits(model, input_ids, position, count, length, last)
    return (logits if logits.shape[1] == 1 else logits.index_select(1, last))[:, 0]


def _score(
    model: Any, input_ids: Tensor, position: Tensor, targets: Tensor, *, length: int
) -> Tensor:
    """Takes the tokens at `position`, and returns the log-probability of each one's target."""
    count = torch.full_like(position, input_ids.shape[1])
    logits = _logits(model, input_ids, position, count, length, 0)
    return -F.cross_entropy(logits[0], targets[0], reduction="none").unsqueeze(0)


def _logits(
    model: Any, input_ids: Tensor, position: Tensor, count: Tensor, length: int, kept: Tensor | int
) -> Tensor:
    tokens = input_ids.shape[1]
    fits = (position >= 0) & (count >= 1) & (count <= tokens) & (position + count <= length)
    torch.ops.aten._assert_async.msg(
        fits,
        f"An index is out of range: the cache holds {length} tokens, and count is from 1 to the "
        "number given",
    )
    filled = model.key_value_cache.filled
    torch.ops.aten._assert_async.msg(
        position <= filled, "position is past the tokens that the cache holds; start again from 0"
    )
    filled.copy_(position + count)
    layers = [_Layer(slots, position, position + count) for slots in model.key_value_cache]
    optional = {
        "position_ids": (position + torch.arange(tokens)).clamp(max=length - 1).unsqueeze(0),
        "logits_to_keep": kept,
    }
    accepted = inspect.signature(model.forward).parameters
    # transformers renamed this argument during version 5.
    cache = {"cache" if "cache" in accepted else "past_key_values": Cache(layers=layers)}
    return model(
        input_ids=input_ids,
        attention_mask=torch.ones(1, layers[0].max_cache_len, dtype=torch.int64),
        use_cache=True,
        **cache,
        **{name: value for name, value in optional.items() if name in accepted},
    ).logits


def _decode(model: Any, input_ids: Tensor, position: Tensor, *, length: int) -> Tensor:
    return _prefill(model, input_ids, position, torch.ones_like(position), length=length)
