"""A model's tensors, held in spans that are shared until someone writes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from firebrick.runtime.arrays import as_array, cast
from firebrick.runtime.brick import Brick, MomentKey, moment_prefix, possible_moments
from firebrick.runtime.errors import StateError
from firebrick.runtime.manifest import describe
from firebrick.runtime.memory import Memory

Key = int | MomentKey
"""A span's number names the model's own tensors; a longer key, one of their moments."""


class State:
    """Weights, buffers and moments. A moment that has no memory yet is zero."""

    def __init__(self, brick: Brick) -> None:
        self.manifest = brick.manifest
        self.spans = brick.manifest["spans"]
        self.places = {
            slot["name"]: (index, slot)
            for index, span in enumerate(self.spans)
            for slot in span["tensors"]
        }
        self.memories: dict[Key, Memory] = {}
        # Advances when a memory is replaced or becomes shared, so that bound calls can be reused.
        self.generation = 0
        # Buffer writes of accumulated batches, which wait for the update.
        self.staged: dict[int, Memory] = {}
        # Tensors that no longer equal the brick's, even if training cannot change them.
        self.overwritten: set[str] = set()
        self.replace(enumerate(brick.spans))
        self.replace(brick.moments.items())

    def replace(self, pairs: Iterable[tuple[Key, Memory]]) -> None:
        memories = dict(pairs)
        former = [self.memories[key] for key in memories if key in self.memories]
        for memory in memories.values():
            memory.holders.add(self)
        self.generation += 1
        self.memories.update(memories)
        for memory in former:
            memory.holders.discard(self)

    def drop(self, keys: Iterable[Key]) -> None:
        self.generation += 1
        for key in list(keys):
            self.memories.pop(key).holders.discard(self)

    def writable(self, key: Key) -> Memory:
        """The key's memory, copied first if a file or a clone shares it."""
        if not self.memories[key].is_private:
            self.replace([(key, self.memories[key].copy())])
        return self.memories[key]

    def moments(self) -> dict[MomentKey, Memory]:
        return {key: memory for key, memory in self.memories.items() if isinstance(key, tuple)}

    def tensor(self, name: str) -> np.ndarray:
        """A live view, which the next step may change."""
        index, slot = self.places[name]
        return self.memories[index].view(slot)

    def named_moments(self) -> dict[str, np.ndarray]:
        return {
            moment_prefix(objective, moment) + slot["name"]: memory.view(slot)
            for (objective, moment, index), memory in sorted(self.moments().items())
            for slot in self.spans[index]["tensors"]
        }

    def snapshot(self) -> dict[str, np.ndarray]:
        keys = self.manifest["state_keys"]
        copies = {name: self.tensor(name).copy() for name in set(keys.values())}
        for copy in copies.values():
            copy.flags.writeable = False
        return {key: copies[name] for key, name in keys.items()}

    def load_state_dict(self, given: Mapping[str, Any], strict: bool) -> None:
        keys = self.manifest["state_keys"]
        unexpected = [key for key in given if key not in keys]
        # safetensors files hold a tied tensor under one of its names.
        covered = {keys[key] for key in given if key in keys}
        missing = [key for key, name in keys.items() if name not in covered]
        if strict and (missing or unexpected):
            raise StateError(
                f"The state does not fit this model. Missing keys: {_some(missing)}. "
                f"Unexpected keys: {_some(unexpected)}. Pass strict=False to load the rest."
            )
        arrays: dict[str, np.ndarray] = {}
        for key in filter(keys.__contains__, given):
            array = self._fitted(key, keys[key], given[key])
            earlier = arrays.setdefault(keys[key], array)
            if earlier is not array and not np.array_equal(earlier, array, equal_nan=True):
                raise StateError(f"{key} is tied to {keys[key]}, but the state has them differ.")
        self._assign(arrays)

    def load_named(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Take a state file's tensors. Its moments replace all of ours."""
        remaining, moments = dict(tensors), []
        for key in possible_moments(self.manifest):
            span, prefix = self.spans[key[2]], moment_prefix(*key[:2])
            names = [prefix + slot["name"] for slot in span["tensors"]]
            if any(name in remaining for name in names):
                memory = Memory.zeros(span["size"])
                for name, slot in zip(names, span["tensors"], strict=True):
                    if name not in remaining:
                        raise StateError(f"The state file lacks {name}, which this brick needs.")
                    memory.view(slot)[...] = self._fitted(name, slot["name"], remaining.pop(name))
                moments.append((key, memory))
        if unexpected := [name for name in remaining if name not in self.places]:
            raise StateError(
                f"The state file holds {_some(unexpected)}, which this brick does not have; "
                f"it has {_some(list(self.places))}."
            )
        self._assign({name: self._fitted(name, name, array) for name, array in remaining.items()})
        self.drop(self.moments())
        self.replace(moments)

    def _fitted(self, key: str, name: str, value: Any) -> np.ndarray:
        slot, array = self.places[name][1], as_array(value, key)
        if list(array.shape) != slot["shape"]:
            raise StateError(
                f"The state has {key}: {describe(array.dtype, array.shape)}; "
                f"this model has {key}: {describe(slot['dtype'], slot['shape'])}."
            )
        return cast(array, np.dtype(slot["dtype"]), key)

    def _assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Write into copies and swap them in together, so that a failure changes nothing."""
        copies: dict[Key, Memory] = {}
        for name, array in arrays.items():
            index, slot = self.places[name]
            if index not in copies:
                copies[index] = self.memories[index].copy()
            copies[index].view(slot)[...] = array
        self.overwritten.update(arrays)
        self.replace(copies.items())


def _some(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more if names else "none"
