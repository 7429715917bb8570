"""Setting the state from outside. New values go into new storages, swapped in all at once."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError, StateError
from firebrick.runtime.format.arrays import as_array, cast
from firebrick.runtime.format.quantized import part_names
from firebrick.runtime.format.storage import PIECE, Storage, is_zero
from firebrick.runtime.manifest import Manifest, Slot, chunk_ranges, describe
from firebrick.runtime.state.state import Key, State


class Edit:
    """New values for a state, which changes only at `commit`.

    `allocate(size)` returns a storage of zeros, in memory or in the spill file.
    """

    def __init__(self, state: State, allocate: Callable[[int], Storage]) -> None:
        self.state, self.allocate = state, allocate
        self.storages: dict[Key, Storage] = {}
        self.names: set[str] = set()  # of the tensors that it sets
        self._given: dict[Key, list[tuple[int, int]]] = defaultdict(list)  # ranges of bytes

    def put(self, key: Key, slot: Slot, start: int, values: np.ndarray, label: str) -> None:
        """Set one tensor's flat elements from `start` on, casting them a piece at a time."""
        if key not in self.storages:
            self.storages[key] = self.allocate(self.state.layout(key)["size"])
        dtype = np.dtype(slot["dtype"])
        first = slot["offset"] + start * dtype.itemsize
        flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
        for at, stop in chunk_ranges(values.size, PIECE // dtype.itemsize):
            if not is_zero(data := cast(flat[at:stop], dtype, label).view(np.uint8)):
                self.storages[key].write(first + at * dtype.itemsize, data)
        self._given[key].append((first, first + values.size * dtype.itemsize))
        if isinstance(key, int):
            self.names.add(slot["name"])

    def commit(self, dropped: Iterable[Key] = ()) -> None:
        """Swap the new storages in, and remove the `dropped` keys that were not set.

        The parts of a bucket that were not set keep their values; those of a moment become zeros.
        """
        for key, given in self._given.items():
            new, end = self.storages[key], 0
            for start, stop in [*sorted(given), (new.size, new.size)]:
                for at, until in chunk_ranges(start - end if isinstance(key, int) else 0, PIECE):
                    data = np.empty(until - at, np.uint8)
                    self.state.storages[key].read(end + at, data)
                    new.write(end + at, data)
                end = max(end, stop)
        self.state.overwritten |= self.names
        self.state.replace(self.storages.items())
        self.state.drop([key for key in dropped if key not in self.storages])


def put_state_dict(edit: Edit, given: Mapping[str, Any], strict: bool) -> None:
    if not isinstance(given, Mapping):
        raise InputError(
            f"The state is a {type(given).__name__}; it must be a dict of arrays. Read a file "
            "first, with numpy.load or safetensors.numpy.load_file."
        )
    keys = edit.state.manifest["state_keys"]
    unexpected = [key for key in given if key not in keys]
    # safetensors files hold a tied tensor under one of its names.
    covered = {keys[key] for key in given if key in keys}
    missing = [key for key, name in keys.items() if name not in covered]
    if missing and not covered:
        raise StateError(
            f"The state has none of this model's tensors. Missing keys: {some(missing)}. "
            f"Unexpected keys: {some(unexpected)}."
        )
    if strict and (missing or unexpected):
        raise StateError(
            f"The state does not fit this model. Missing keys: {some(missing)}. "
            f"Unexpected keys: {some(unexpected)}. Pass strict=False to load the rest."
        )
    _require_all_parts(edit.state.manifest, covered)
    first_keys: dict[str, str] = {}
    for key in filter(keys.__contains__, given):
        (index, slot), array = edit.state.places[keys[key]], as_array(given[key], key)
        check_shape(key, slot, array.dtype, array.shape)
        if (first := first_keys.setdefault(keys[key], key)) == key:
            edit.put(index, slot, 0, array, key)
        elif not np.array_equal(as_array(given[first], first), array, equal_nan=True):
            raise StateError(f"{key} is tied to {first}, but the state has them differ.")


def put_chunks(edit: Edit, chunks: Iterable[Any], strict: bool) -> None:
    keys = edit.state.manifest["state_keys"]
    ranges: dict[str, list[tuple[int, int]]] = {name: [] for name in keys.values()}
    for number, chunk in enumerate(chunks):
        try:
            key, offset, values = chunk
            name, start = keys[key], operator.index(offset)
        except KeyError as error:
            raise StateError(
                f"Chunk {number} is for {error}; this model has {some(keys)}."
            ) from None
        except (TypeError, ValueError) as error:
            raise StateError(f"Chunk {number} is not (name, integer offset, array).") from error
        (index, slot), array = edit.state.places[name], as_array(values, key)
        if array.ndim != 1 or not 0 <= start <= math.prod(slot["shape"]) - array.size:
            raise StateError(
                f"Chunk {number} has {describe(array.dtype, array.shape)} at offset {start}; it "
                f"must be 1-D, and lie within {key}: {describe(slot['dtype'], slot['shape'])}."
            )
        edit.put(index, slot, start, array, key)
        ranges[name].append((start, start + array.size))
    if ranges and not any(ranges.values()):
        raise StateError("There are no chunks. An iterator gives its chunks only once.")
    for name, given in ranges.items():
        end, size = 0, math.prod(edit.state.places[name][1]["shape"])
        for start, stop in [*sorted(pair for pair in given if pair[0] < pair[1]), (size, size)]:
            if start < end:
                raise StateError(f"Two chunks hold element {start} of {name}.")
            if strict and start > end:
                raise StateError(
                    f"No chunk holds elements {end} to {start - 1} of {name}. "
                    "Pass strict=False to set part of the state."
                )
            end = stop


def quantized_parts(manifest: Manifest, name: str) -> list[str]:
    """The integers and the scales that stand for a weight, or nothing if it is not quantized."""
    return part_names(name, manifest["state_keys"]) if manifest.get("quantize") else []


def _require_all_parts(manifest: Manifest, given: set[str]) -> None:
    for name in filter(given.__contains__, manifest["state_keys"]):
        if lacking := [each for each in quantized_parts(manifest, name) if each not in given]:
            raise StateError(
                f"{name} holds scaled int8 or int4 in this brick, and the state lacks "
                f"{some(lacking)}. To take float weights, build again with Recipe(weights=...)."
            )


def check_shape(key: str, slot: Slot, dtype: np.dtype, shape: Iterable[int]) -> None:
    if list(shape) != slot["shape"]:
        raise StateError(
            f"The state has {key}: {describe(dtype, shape)}; "
            f"this model has {key}: {describe(slot['dtype'], slot['shape'])}."
        )


def some(names: Iterable[str], most: int = 8) -> str:
    """The first few names as text, for a message."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more if names else "none"
