"""Rotary factors that depend on the sequence's length, computed without a branch or a state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_RESCALED = ("dynamic", "longrope")


def _embeddings(model: nn.Module) -> Iterator[tuple[Any, str | None, str, int]]:
    """Each rescaled embedding, its type of layer and of rotation, and where its factors change."""
    for module in model.modules():
        kinds: Any = getattr(module, "rope_type", None)
        for layers, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind in _RESCALED:
                config: Any = module.config
                settings = config.rope_parameters[layers] if layers else config.rope_parameters
                limit = config.max_position_embeddings
                if kind == "longrope":
                    limit = settings["original_max_position_embeddings"]
                yield module, layers, kind, limit


def stable_length(model: nn.Module) -> int | None:
    """The most tokens in a sequence whose rotary factors are the original ones, if any change."""
    return min((limit for *_, limit in _embeddings(model)), default=None)


@contextmanager
def rotating(model: nn.Module, length: Tensor) -> Iterator[None]:
    """Within this, the model has the factors that a new one would take for `length` tokens."""
    with ExitStack() as stack:
        for module, layers, kind, limit in list(_embeddings(model)):
            prefix, at = f"{layers}_" if layers else "", length if kind == "dynamic" else limit + 1
            scaled, _ = ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=at, layer_type=layers)
            original = getattr(module, f"{prefix}original_inv_freq")
            fixed = {**module.rope_type, layers: "default"} if layers else "default"
            stack.enter_context(_replaced(module, "rope_type", fixed))
            factors = torch.where(length > limit, scaled.to(original), original)
            stack.enter_context(_replaced(module, f"{prefix}inv_freq", factors))
        yield


@contextmanager
def _replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
