"""Runs the recurrent layers of a transformers decoder from states in its buffers.

A *mixer* is the module that reads such a state. Only its step over one token is sure to continue
from the state (Mamba's pass over several starts from zeros), so several tokens are a scan of that
step. The projections into and out of the mixer stay outside the scan, as one matmul each.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from firebrick.export.loops.scan import scan_without_draws
from firebrick.export.symbolic import size_of
from firebrick.export.weights.decoder_caches import register_cache
from firebrick.runtime.sizes import bound

_KINDS = ("conv_states", "recurrent_states")


class _Place(NamedTuple):
    """Where transformers keeps a state: `cache.layers[layer].<kind>[index]`."""

    layer: int
    kind: str
    index_: int


class _States(nn.Module):
    """A mixer's states, and the names of its projections of the input and to the output."""

    def __init__(self, states: Mapping[_Place, Tensor], before: Sequence[str], after: str) -> None:
        super().__init__()
        self.places, self.before, self.after = tuple(states), tuple(before), after
        for number, state in enumerate(states.values()):
            register_cache(self, f"state{number}", torch.zeros(state.shape, dtype=state.dtype))


class _Watched(dict[int, Tensor]):
    def __init__(self, states: Mapping[int, Tensor], on_read: Callable[[int], None]) -> None:
        super().__init__(states)
        self._on_read = on_read

    def __getitem__(self, index: int) -> Tensor:
        self._on_read(index)
        return super().__getitem__(index)


def add_states(model: Any, cache: Cache, step: Callable[[], Any]) -> None:
    """Gives each mixer buffers like its states in `cache`. `step` runs one more token on that."""
    running: list[nn.Module] = []
    calls: dict[nn.Module, tuple[Any, Any]] = {}  # each module's first argument, and its result
    states: dict[nn.Module, dict[_Place, Tensor]] = {}

    def leave(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        calls[running.pop()] = next(iter((*args, *kwargs.values())), None), result

    def read(layer: int, kind: str, index: int) -> None:
        if (state := getattr(cache.layers[layer], kind).get(index)) is not None:
            states.setdefault(running[-1], {})[_Place(layer, kind, index)] = state

    for number, layer in enumerate(cache.layers):
        for kind in _KINDS if isinstance(layer, LinearAttentionLayer) else ():
            setattr(layer, kind, _Watched(getattr(layer, kind), partial(read, number, kind)))
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda x, _: running.append(x)))
            hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        step()
    for mixer, own in states.items():
        x, y = calls[mixer]
        linear = {
            name: calls[child]
            for name, child in mixer.named_children()
            if child in calls and hasattr(child, "in_features")  # peft's layers have it too
        }
        before = [name for name, call in linear.items() if call[0] is x]
        after = next((name for name, call in linear.items() if call[1] is y), "")
        mixer.carried_states = _States(own, before, after)


def has_states(model: nn.Module) -> bool:
    return bool(_mixers(model))


def remove_states(model: nn.Module) -> None:
    for mixer in _mixers(model):
        del mixer.carried_states


def recurrent_layer(position: Tensor, states: int = 1) -> LinearAttentionLayer:
    """A cache layer that has seen `position` tokens. Its states are yet to be put in."""
    layer = LinearAttentionLayer(number_of_states=states)
    layer.cumulative_length_linear = position.clone()
    layer.has_previous_state = dict.fromkeys(range(states), True)
    return layer


@contextmanager
def carrying_states(model: nn.Module, position: Tensor, count: Tensor) -> Iterator[None]:
    """Has the mixers continue from their buffers, and keep the states after `count` tokens."""
    with ExitStack() as stack:
        for mixer in _mixers(model):
            stack.enter_context(
                _forward(mixer, partial(_mix, mixer, mixer.forward, position, count))
            )
        yield


def _mixers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "carried_states")]


@contextmanager
def _forward(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = function
    try:
        yield
    finally:
        if own:
            module.forward = own
        else:
            del module.forward


def _mix(
    mixer: Any,
    forward: Callable[..., Any],
    position: Tensor,
    count: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    own: _States = mixer.carried_states
    given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
    input_name, x = next(iter(given.items()))
    cache_name = next(name for name, value in given.items() if isinstance(value, Cache))
    others = {name: value for name, value in given.items() if name != "attention_mask"}
    is_padded = bound(size_of(x.shape[1])) > 1

    def step(old: list[Tensor], now: Any) -> tuple[list[Tensor], Tensor]:
        number, token, projected = now
        cache = _cache_of(own.places, [state.clone() for state in old], position + number)
        with ExitStack() as stack:
            for name, y in zip(own.before, projected, strict=True):
                stack.enter_context(_forward(getattr(mixer, name), lambda _, y=y: y.unsqueeze(1)))
            if own.after:
                stack.enter_context(_forward(getattr(mixer, own.after), lambda y: y))
            mixed = forward(**others | {input_name: token.unsqueeze(1), cache_name: cache})
        new = [getattr(cache.layers[layer], kind)[index] for layer, kind, index in own.places]
        if is_padded:
            new = [torch.where(number[0] < count, *pair) for pair in zip(new, old, strict=True)]
        return new, mixed[:, 0]

    buffers = list(own.buffers())
    first = [buffer.masked_fill(position == 0, 0) for buffer in buffers]
    numbers = torch.arange(x.shape[1]).unsqueeze(0)
    projections = [getattr(mixer, name)(x) for name in own.before]
    last, mixed = scan_without_draws(step, first, (numbers, x, projections), dim=1)
    for buffer, state in zip(buffers, last, strict=True):
        buffer.copy_(state)
    return getattr(mixer, own.after)(mixed) if own.after else mixed


def _cache_of(places: Sequence[_Place], states: Sequence[Tensor], position: Tensor) -> Cache:
    """A cache that holds only these states."""
    most = max(place.index_ for place in places) + 1
    layers = {place.layer: recurrent_layer(position, most) for place in places}
    for (number, kind, index), state in zip(places, states, strict=True):
        getattr(layers[number], kind)[index] = state
        getattr(layers[number], f"is_{kind}_initialized")[index] = True
        if kind == "conv_states":
            layers[number].conv_kernel_size[index] = state.shape[-1]
    return Cache(layers=[layers.get(number) for number in range(max(layers) + 1)])
