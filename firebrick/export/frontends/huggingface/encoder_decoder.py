"""Methods that run a transformers encoder once, and then its decoder over the cached source."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from firebrick.export.frontends.flexible import flexible, resized
from firebrick.export.frontends.huggingface.attending import PassingLayer, SelfAttention, attending
from firebrick.export.frontends.huggingface.decoding import (
    Decoding,
    advance,
    cache_argument,
    cache_like,
    cache_of,
    require_same_logits,
    require_traceable,
)
from firebrick.export.recipe import FlexibleDim, Method
from firebrick.export.weights.decoder_caches import register_cache

_PROBE_TOKENS = 5


@dataclass(frozen=True)
class _Form:
    """How the methods call a model."""

    context: int
    layers: int
    encoded: type  # the class of the encoder's results
    width: int  # of those


def encoder_decoder_methods(
    model: Any, context: int, source: Tensor, axes: Mapping[int, FlexibleDim | None]
) -> Decoding:
    """Gives the model caches for a source and `context` tokens, and `encode`, `prefill`, `decode`.

    `source` is an example of the encoder's input, and `axes` are its free ones. If the model cannot
    use such caches, it warns and returns no methods.
    """
    try:
        methods = _working_methods(model, context, source, axes)
    except Exception as error:  # each architecture rejects a fixed cache with its own error
        model.key_value_cache, model.source_cache, methods = None, None, {}
        warnings.warn(
            f"{type(model).__name__} cannot run over a cache of fixed size, so its brick has no "
            f"encode, prefill or decode; generate with predict. {error}",
            stacklevel=3,
        )
    return Decoding(methods, context, rewinds=True)


@torch.no_grad()
def _working_methods(
    model: Any, context: int, source: Tensor, axes: Mapping[int, FlexibleDim | None]
) -> dict[str, Method]:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    tokens = torch.randint(vocabulary, (1, min(_PROBE_TOKENS, context)))
    encoded, plain = _whole_pass(model, source, tokens)
    own, crossed = cache_of(plain).self_attention_cache, cache_of(plain).cross_attention_cache
    if {type(layer) for layer in crossed.layers} != {DynamicLayer}:
        raise NotImplementedError("It keeps more of a source than keys and values.")
    capacity = _longest_source(model, source, axes, crossed.layers[0].keys.shape[2])
    model.key_value_cache = nn.ModuleList()
    model.source_cache = nn.ModuleList(cache_like(layer, capacity) for layer in crossed.layers)
    for each in (model.key_value_cache, model.source_cache):
        register_cache(each, "filled", torch.tensor(0))
    form = _Form(context, len(own.layers), type(encoded), encoded[0].shape[-1])
    start, count = torch.tensor(0), torch.tensor(max(tokens.shape[1] - 1, 1))
    piece = {1: flexible("prefill_length", 1, context, _PROBE_TOKENS)}
    encode = _ENCODERS[model.main_input_name]
    methods = {
        "encode": Method(encode, (source,), dynamic_shapes=(dict(axes),) if axes else None),
        "prefill": Method(
            partial(_prefill, form=form), (tokens, start, count), dynamic_shapes=(piece, None, None)
        ),
        "decode": Method(partial(_decode, form=form), (tokens[:, :1], start)),
    }
    _keep_source(model, crossed)
    require_same_logits(model, methods, tokens, plain.logits[0])
    require_traceable(model, "encode", Method(encode, (source,)))
    require_traceable(model, "decode", methods["decode"])
    return methods


def _longest_source(
    model: Any, source: Tensor, axes: Mapping[int, FlexibleDim | None], keys: int
) -> int:
    """The most keys that a source can have, where the example has `keys`."""
    shape = [dim.max if (dim := axes.get(n)) else size for n, size in enumerate(source.shape)]
    if shape == list(source.shape):
        return keys
    if keys == source.shape[1]:
        return shape[1]
    return model.get_encoder()(resized(source, shape))[0].shape[1]


def _whole_pass(model: Any, source: Tensor, tokens: Tensor) -> tuple[Any, Any]:
    """The results of the encoder, and of the decoder."""
    encoded = model.get_encoder()(source)
    return encoded, model(encoder_outputs=encoded, decoder_input_ids=tokens, use_cache=True)


def _encode(model: Any, source: Tensor) -> None:
    """The decoder's first step makes the source's keys and values. A brick computes only those."""
    start = torch.zeros(1, 1, dtype=torch.int64)
    _keep_source(model, cache_of(_whole_pass(model, source, start)[1]).cross_attention_cache)


# A method's arguments are named by its function's, and these take transformers' names.
_ENCODERS = {
    "input_ids": lambda model, input_ids: _encode(model, input_ids),
    "input_features": lambda model, input_features: _encode(model, input_features),
    "input_values": lambda model, input_values: _encode(model, input_values),
    "pixel_values": lambda model, pixel_values: _encode(model, pixel_values),
}


def _keep_source(model: Any, crossed: Any) -> None:
    # A check of a large model leaves layers out, and those have no keys.
    for cache, layer in zip(model.source_cache, crossed.layers, strict=False):
        if layer.is_initialized:
            cache.store(layer.keys, layer.values, torch.tensor(0))
    model.source_cache.filled.fill_(crossed.layers[0].keys.shape[2])
    model.key_value_cache.filled.zero_()


def _prefill(
    model: Any, input_ids: Tensor, position: Tensor, count: Tensor, *, form: _Form
) -> Tensor:
    """Takes the first `count` tokens at `position`, and returns the logits after the last."""
    last = (count - 1).clamp(0, input_ids.shape[1] - 1).reshape(1)
    with _only_row(model.get_output_embeddings(), last):
        return _logits(model, form, input_ids, position, count)


def _decode(model: Any, input_ids: Tensor, position: Tensor, *, form: _Form) -> Tensor:
    return _logits(model, form, input_ids, position, torch.ones_like(position))


@contextmanager
def _only_row(head: nn.Module, row: Tensor) -> Iterator[None]:
    """These models take no logits_to_keep, so the head's input is cut instead."""
    with head.register_forward_pre_hook(lambda _, args: args[0].index_select(1, row)):
        yield


def _logits(model: Any, form: _Form, input_ids: Tensor, position: Tensor, count: Tensor) -> Tensor:
    caches, length = model.key_value_cache, model.source_cache.filled
    torch.ops.aten._assert_async.msg(length > 0, "No source has been encoded; call encode first")
    advance(caches.filled, form.context, input_ids.shape[1], position, count)
    sources = [_SourceLayer(each, length) for each in model.source_cache]
    own = [PassingLayer(position) for _ in range(form.layers)]
    cache = EncoderDecoderCache(Cache(layers=own), Cache(layers=sources))
    attend = _Attention(SelfAttention(caches, form.context, position, count), sources, form.context)
    with attending(model, attend), _as_if_compiling(model):
        return model(
            # With the source's keys cached, a model reads nothing from its encoder's results.
            encoder_outputs=form.encoded(last_hidden_state=torch.zeros(1, 1, form.width)),
            decoder_input_ids=input_ids,
            decoder_attention_mask=torch.ones(1, form.context, dtype=torch.int64),
            use_cache=True,
            **cache_argument(model, cache),
        ).logits[:, 0]


def _as_if_compiling(model: Any) -> AbstractContextManager[Any]:
    """Only then does M2M100 not ask whether its table of positions must grow, which it need not."""
    source_file = inspect.getmodule(model.get_decoder())
    return mock.patch.object(source_file, "is_torchdynamo_compiling", lambda: True, create=True)


class _SourceLayer(DynamicLayer):
    """Shows a model the keys and values of a source, which has `length` of them."""

    def __init__(self, cache: Any, length: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = cache.keys, cache.values, True
        self.read = partial(cache.read, length=length)


class _Attention:
    """Sends the attentions that were given a source's keys to those, and the others to `own`."""

    def __init__(self, own: SelfAttention, sources: list[_SourceLayer], context: int) -> None:
        self._own, self._sources, self._context = own, sources, context
        self._by_distance: Tensor | None = None

    def __call__(self, module: Any, query: Tensor, key: Tensor, *args: Any, **given: Any) -> Tensor:
        for source in self._sources:
            if key is source.keys:
                return source.read(query, scale=given.get("scaling"))
        # T5's layers that have no table of biases use the last one's.
        if getattr(module, "has_relative_attention_bias", False):
            self._by_distance = module.compute_bias(self._context, 1)[0, :, :, 0]
        return self._own(module, query, key, *args, **given, by_distance=self._by_distance)
