"""What a brick's methods keep between calls and no file may hold, such as a decoder's keys.

A cache is the buffers that are not persistent, and that only methods use.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.format.storage import Memory, Storage
from firebrick.runtime.manifest import (
    UNLISTED,
    Manifest,
    Program,
    Progress,
    Slot,
    byte_size,
    entries,
)
from firebrick.runtime.state.state import State
from firebrick.runtime.system.iree import DeferredCall

_DECODING = ("prefill", "decode", "score")
ENCODE = "encode"
# The caches of transformers' decoders and of the zoo's, which are empty when they are zeros.
_KEYS_AND_VALUES = re.compile(rf"{UNLISTED}key_value_cache\..*")
_CARRIED = re.compile(rf"{UNLISTED}(position|.*\.value)")
_NO_REVISION = -1


@dataclass
class Cache:
    """Tracks one model's cache.

    `filled_at` is the revision of the weights that last wrote it, or None if no call has.
    """

    empty: Mapping[int, Storage]  # what a file holds in place of each of its buckets
    filled_at: int | None = None
    note: Any = None  # a caller's record of what it holds, which the next write erases

    @staticmethod
    def of(brick: Brick) -> "Cache":
        empty: dict[int, Storage] = {}
        filled_at = None
        for index in cache_buckets(brick.manifest):
            storage = brick.buckets[index]
            if brick.manifest["spans"][index].get("grows"):
                storage = Storage(storage.size)
            if storage.is_writable:  # calls would change it in place, so keep a copy
                original, storage = storage, Memory.zeros(storage.size)
                original.copy_to(storage)
            # A brick of format 1 holds the sequence that it was saved with.
            if type(storage) is not Storage and (slots := _decoder_slots(brick.manifest, index)):
                storage, filled_at = _Zeroed(storage, slots), 0
            empty[index] = storage
        return Cache(empty, filled_at)

    def _is_written_by(self, program: Program) -> bool:
        return not self.empty.keys().isdisjoint(program["writes"])

    def require_current(
        self, method: str, program: Program, arrays: Sequence[np.ndarray], state: State
    ) -> None:
        """Refuse to continue a sequence whose cache was not saved, or came from other weights."""
        if self.filled_at in (None, state.revision) or method not in _DECODING:
            return
        position = program["arguments"].get("position", {}).get("array")
        if (
            position is not None
            and self._is_written_by(program)
            and np.any(np.asarray(arrays[position]))
        ):
            cause = (
                "a saved model does not keep its cache"
                if self.filled_at == _NO_REVISION
                else "the weights have changed since the cache was filled"
            )
            raise InputError(
                f"{method} got position {np.asarray(arrays[position])}, but {cause}. "
                "Give the sequence again, from position 0."
            )

    def require_source(self, method: str, state: State) -> None:
        """Refuse to decode from a source that is missing, or that other weights have encoded."""
        if self.filled_at != state.revision and follows_encode(state.manifest, method):
            causes = {
                None: "none has been encoded",
                _NO_REVISION: "a saved model does not keep its cache",
            }
            cause = causes.get(self.filled_at, "the weights have changed since it was encoded")
            raise InputError(f"{method} needs a source, but {cause}. Call {ENCODE} first.")

    def filling(self, state: State) -> list[DeferredCall]:
        """The calls that note the weights' revision, for a commit that writes the cache."""
        return [(setattr, self, "filled_at", state.revision), (setattr, self, "note", None)]

    def current_note(self, state: State) -> Any:
        """The `note`, or None if the weights have changed since the cache was filled."""
        return self.note if self.filled_at == state.revision else None

    def saved_brick(self, brick: Brick) -> Brick:
        """The brick as a file should hold it, with its cache empty."""
        manifest: Manifest = {**brick.manifest}
        manifest["progress"] = self.saved_progress(manifest["progress"])
        buckets = [self.empty.get(index, storage) for index, storage in enumerate(brick.buckets)]
        return replace(brick, manifest=manifest, buckets=buckets)

    def saved_progress(self, progress: Progress) -> Progress:
        return progress if self.filled_at is None else {**progress, "lost_cache": True}

    def resume(self, progress: Progress) -> None:
        if progress.get("lost_cache"):
            self.filled_at = _NO_REVISION


def cache_buckets(manifest: Manifest) -> set[int]:
    """The buckets that are a cache.

    A method that also writes persistent state has none, since the two must be saved together.
    """
    programs = {name: entry["programs"] for name, entry in entries(manifest).items()}
    methods = [each for name in manifest["methods"] for each in programs.pop(f"method {name}")]
    used = {i for each in programs.values() for p in each for i in p["reads"] + p["writes"]}

    def is_cache(index: int) -> bool:
        slots = manifest["spans"][index]["tensors"]
        return all(slot["name"].startswith(UNLISTED) for slot in slots) and (
            index not in used or bool(_decoder_slots(manifest, index))
        )

    kept = {i for each in methods if not all(map(is_cache, each["writes"])) for i in each["writes"]}
    return {index for each in methods for index in each["writes"]} - kept


def follows_encode(manifest: Manifest, method: str) -> bool:
    """Whether the method is an encoder-decoder's, which reads the cache that `encode` fills."""
    methods = manifest["methods"]
    if method not in _DECODING or not methods.keys() >= {ENCODE, method}:
        return False
    filling, reading = (methods[name]["programs"][0] for name in (ENCODE, method))
    shared = set(filling["writes"]) & set(reading["reads"]) & cache_buckets(manifest)
    return "position" in reading["arguments"] and bool(shared)


def _decoder_slots(manifest: Manifest, index: int) -> list[Slot]:
    """The tensors in a bucket that are known to be a decoder's cache."""
    decode = manifest["methods"].get("decode")
    written = decode["programs"][0]["writes"] if decode else []
    names = [slot["name"] for each in written for slot in manifest["spans"][each]["tensors"]]
    is_zoo = f"{UNLISTED}position" in names and all(map(_CARRIED.fullmatch, names))
    pattern = _CARRIED if is_zoo and index in written else _KEYS_AND_VALUES
    return [slot for slot in manifest["spans"][index]["tensors"] if pattern.fullmatch(slot["name"])]


class _Zeroed(Storage):
    """A bucket, with zeros in place of some of its tensors."""

    def __init__(self, bucket: Storage, slots: Sequence[Slot]) -> None:
        super().__init__(bucket.size)
        self._bucket, self._slots = bucket, slots

    def read(self, start: int, out: np.ndarray) -> None:
        self._bucket.read(start, out)
        for slot in self._slots:
            first = slot["offset"] - start
            out[max(first, 0) : max(first + byte_size(slot), 0)] = 0
