"""Checks a decoder on the start of its cache, so that a large context costs the check nothing."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from firebrick.export.replica import ModelTensors
from firebrick.export.weights.decoder_caches import cache_buffers
from firebrick.runtime.manifest import Manifest, Program
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.state.growing import capacity_of, growing_bucket, runs_of
from firebrick.runtime.state.state import State
from firebrick.tools.verification.observation import Key

CHECKED_TOKENS = 512
LONGEST_CALL = 384  # which leaves room for the tokens before it


@contextmanager
def short_caches(model: torch.nn.Module, manifest: Manifest) -> Iterator[None]:
    """Within this the model's caches start as the brick's do, and the growing ones are short."""
    name_of, buckets = ModelTensors(model).name_of, manifest["spans"]
    slots = {slot["name"]: slot for each in buckets for slot in each["tensors"]}
    growing = {slot["name"] for each in buckets if each.get("grows") for slot in each["tensors"]}
    with ExitStack() as undo:
        for buffer in (each for each in cache_buffers(model) if not each.is_meta):
            undo.callback(setattr, buffer, "data", buffer.data)
            name = name_of(buffer)
            kept = buffer[:, :, :CHECKED_TOKENS] if name in growing else buffer
            dtype = getattr(torch, slots[name]["dtype"]) if name in slots else buffer.dtype
            buffer.data = buffer.new_zeros(kept.shape, dtype=dtype)
        yield


def first_tokens(state: State, name: str) -> np.ndarray:
    """A copy of as much of a growing tensor as eager has."""
    index, slot = state.places[name]
    rows, heads, capacity, width = slot["shape"]
    array = np.empty((rows, heads, min(capacity, CHECKED_TOKENS), width), slot["dtype"])
    runs = runs_of({"size": 0, "tensors": [slot]}, CHECKED_TOKENS)
    for (start, *_), head in zip(runs, array.reshape(rows * heads, -1), strict=True):
        state.storages[index].read(start, head.view(np.uint8))
    return array


def in_sequence(model: Model, tensors: Mapping[Key, Any]) -> dict[Key, Any]:
    """With zeros past the sequence in each growing tensor, since a copy drops what was there."""
    state, found = session_of(model).state, dict(tensors)
    for kind, name in tensors:
        if kind == "buffer" and state.places[name][0] == state.catalogue.growing:
            found[kind, name] = array = np.array(tensors[kind, name])
            array[:, :, state.filled :] = 0
    return found


def is_shortened(manifest: Manifest, program: Program) -> bool:
    """Whether the call fills a cache of which eager has only the start."""
    index = growing_bucket(manifest)
    return (
        index in program["writes"] and capacity_of(manifest["spans"][index or 0]) > CHECKED_TOKENS
    )
