"""A model's tensors, held in buckets that are shared until someone writes."""

import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from firebrick.runtime.format.brick import (
    TOTAL,
    MomentKey,
    moment_prefix,
    moment_size,
    possible_moments,
)
from firebrick.runtime.format.encodings import EXACT, GROUP, decode, density, encode
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.manifest import (
    Bucket,
    Manifest,
    Slot,
    chunk_ranges,
    element_type,
    packed_buckets,
)
from firebrick.runtime.state.growing import Growing, filled_of, growing_bucket
from firebrick.runtime.state.spill import Spill

Key = int | MomentKey
"""A bucket's number names the model's own tensors, or packed ones; a longer key, a moment."""

Chunk = tuple[str, int, np.ndarray]
"""(tensor name, flat offset, 1-D array)"""

Loan = threading.Lock
"""A lock that a call holds while it runs. What it borrows is free again once that is released."""

_CONVERTED = 256 * GROUP  # elements at a time, since numpy makes several temporaries


class Catalogue:
    """What a model shares with its clones: where each tensor is, and how to allocate storage."""

    def __init__(
        self, manifest: Manifest, spill: Spill, zeros: Callable[[int], Resident], *, grows: bool
    ) -> None:
        """Unless `grows`, the device takes all of a bucket's memory as soon as it is allocated."""
        self.growing = growing_bucket(manifest) if grows else None
        self.manifest, self.spill, self.zeros = manifest, spill, zeros
        # Held while storages change hands, which a clone in another thread can bring about.
        self.lock = threading.RLock()
        self.places = {
            slot["name"]: (index, slot)
            for index, bucket in enumerate(manifest["spans"])
            for slot in bucket["tensors"]
        }
        self.moments = possible_moments(manifest)
        self.packed = packed_buckets(manifest)


class State:
    """Weights, buffers and moments. A moment that has no storage yet is zero."""

    def __init__(self, catalogue: Catalogue, storages: Iterable[tuple[Key, Storage]]) -> None:
        self.catalogue, self.manifest = catalogue, catalogue.manifest
        self.buckets, self.places = self.manifest["spans"], catalogue.places
        self.loan: Loan = threading.Lock()  # that of the latest call
        self.storages: dict[Key, Storage] = {}
        # Advances when a storage is replaced or becomes shared, so that plans can be reused.
        self.generation = 0
        # Advances when the weights change, which makes a decoder's cache stale.
        self.revision = 0
        # Buffer writes of accumulated batches, which wait for the update.
        self.staged: dict[int, Resident] = {}
        # Tensors that no longer equal the brick's, even if training cannot change them.
        self.overwritten: set[str] = set()
        # By key, the bytes that its plan needs for private copies. Clones must leave them free.
        self.reserved: Mapping[Key, int] = {}
        self.replace(storages)

    def clone(self) -> "State":
        self.generation += 1
        kept = ((k, s) for k, s in self.storages.items() if isinstance(k, int) or k[1] != TOTAL)
        with self.catalogue.lock:
            twin = State(self.catalogue, kept)
        twin.overwritten |= self.overwritten
        twin.revision = self.revision
        return twin

    def replace(self, pairs: Iterable[tuple[Key, Storage]]) -> None:
        """Put these storages under their keys.

        An interrupt may leave a storage with one holder too many, which only costs a copy later.
        """
        storages = dict(pairs)
        with self.catalogue.lock:
            self._unpack(storages)
            former = [self.storages[key] for key in storages if key in self.storages]
            for storage in storages.values():
                storage.holders.add(self)
            self.generation += 1
            self.storages.update(storages)
            for storage in former:
                storage.holders.discard(self)

    def exchange(self, old: Storage, new: Storage) -> None:
        """Replace `old` under every key that holds it.

        The keys can differ between holders: one model's average may be another's weights.
        """
        with self.catalogue.lock:
            self.replace(
                [(key, new) for key, storage in self.storages.copy().items() if storage is old]
            )

    def drop(self, keys: Iterable[Key]) -> None:
        with self.catalogue.lock:
            self.generation += 1
            for key in list(keys):
                self.storages.pop(key).holders.discard(self)

    def sharers(self, storage: Storage) -> list["State"]:
        with self.catalogue.lock:
            return list(storage.holders)

    def zeros(self, size: int, *, paged: bool, encoding: str = EXACT) -> Storage:
        storage = self.catalogue.spill.zeros(size) if paged else self.catalogue.zeros(size)
        storage.encoding = encoding
        return storage

    def writable(self, key: Key, *, paged: bool = False, encoding: str = EXACT) -> Storage:
        """The key's storage, made safe to write.

        It is copied first if it is shared or read-only, or differs from `paged` or `encoding`.
        """
        self._unpack([key])
        storage = self.storages[key]
        is_own = storage.is_writable and len(storage.holders) == 1
        if not is_own or isinstance(storage, Resident) == paged or storage.encoding != encoding:
            self.replace([(key, self._copy(key, paged, encoding))])
        return self.storages[key]

    @property
    def filled(self) -> int:
        """How many tokens the growing bucket holds, if there is one."""
        index = self.catalogue.growing
        return 0 if index is None else filled_of(self.storages[index], self.buckets[index])

    def copy(self, bucket: int) -> Resident:
        copy = self.catalogue.zeros(self.buckets[bucket]["size"])
        self.storages[bucket].copy_to(copy)
        return copy

    def moments(self) -> dict[MomentKey, Storage]:
        return {k: s for k, s in self.storages.items() if isinstance(k, tuple) and k[1] != TOTAL}

    def layout(self, key: Key) -> Bucket:
        """Where the tensors lie in the key's storage, unless that is rounded."""
        return self.buckets[key] if isinstance(key, int) else self.catalogue.moments[key].layout

    def place(self, name: str, moment: tuple[str, str] | None = None) -> tuple[Key, Slot]:
        """The key and the slot of a tensor, or of its `moment`: (objective, name)."""
        index, slot = self.places[name]
        if not moment:
            return index, slot
        kind = self.catalogue.moments.get(key := (*moment, index))
        if kind and kind.layout is not self.buckets[index]:
            slot = next(each for each in kind.layout["tensors"] if each["name"] == name)
        return key, slot

    def tensor(self, name: str) -> np.ndarray:
        """A view of a tensor, which the next step may change. A paged tensor is copied."""
        index, slot = self.places[name]
        return self.storages[index].view(slot)

    def read(
        self, name: str, start: int, stop: int, moment: tuple[str, str] | None = None
    ) -> np.ndarray:
        """A copy of a tensor's flat elements, or those of its `moment`: (objective, name)."""
        key, slot = self.place(name, moment)
        storage = self.storages.get(key) or Storage(0)
        if isinstance(key, int) or storage.encoding == EXACT:
            return storage.elements(slot, start, stop)
        reals = np.dtype(slot["dtype"]).itemsize // 4
        first, last = (slot["offset"] // 4 + reals * at for at in (start, stop))
        decoded = _decoded(
            storage, self.catalogue.moments[key].rounding, first - first % GROUP, last
        )
        return decoded[first % GROUP :].view(slot["dtype"])

    def named_moments(self) -> dict[str, np.ndarray]:
        return {
            moment_prefix(*key[:2]) + slot["name"]: (
                storage.view(slot) if storage.encoding == EXACT else self._whole(slot, key[:2])
            )
            for key, storage in sorted(self.moments().items())
            for slot in self.layout(key)["tensors"]
        }

    def snapshot(self) -> dict[str, np.ndarray]:
        """Read-only copies of the `state_dict` tensors. Tied keys share one array."""
        keys = self.manifest["state_keys"]
        copies = {name: self._whole(self.places[name][1]) for name in set(keys.values())}
        for copy in copies.values():
            copy.flags.writeable = False
        return {key: copies[name] for key, name in keys.items()}

    def chunks(self) -> Iterator[Chunk]:
        for name in dict.fromkeys(self.manifest["state_keys"].values()):
            slot = self.places[name][1]
            step = self.manifest["chunk_size"] // np.dtype(slot["dtype"]).itemsize
            for start, stop in chunk_ranges(math.prod(slot["shape"]), step) or [(0, 0)]:
                yield name, start, self.read(name, start, stop)

    def _unpack(self, changing: Collection[Key]) -> None:
        """Drop the packed buckets that come from these, so that none is ever out of date."""
        with self.catalogue.lock:
            held = (each for each in self.catalogue.packed.items() if each[0] in self.storages)
            if stale := [n for n, each in held if any(x in changing for x in each["sources"])]:
                self.drop(stale)

    def _whole(self, slot: Slot, moment: Any = None) -> np.ndarray:
        return self.read(slot["name"], 0, math.prod(slot["shape"]), moment).reshape(slot["shape"])

    def _copy(self, key: Key, paged: bool, encoding: str) -> Storage:
        old = self.storages[key]
        if key == self.catalogue.growing:
            return Growing(self.layout(key), old, self.filled)
        if isinstance(key, int) or old.encoding == encoding:
            new = self.zeros(old.size, paged=paged)
            old.copy_to(new)
            return new
        bucket, rounding = self.catalogue.moments[key]
        new = self.zeros(moment_size(bucket, encoding), paged=paged, encoding=encoding)
        for start, stop in chunk_ranges(bucket["size"] // 4, _CONVERTED):
            data = encode(_decoded(old, rounding, start, stop), encoding, rounding)
            new.write(density(element_type(bucket), encoding).bytes_for(start), data)
        return new


def _decoded(storage: Storage, rounding: str, start: int, stop: int) -> np.ndarray:
    """Decode elements of a float32 bucket's moment. `start` must begin an int8 group."""
    bytes_for = density(np.dtype(np.float32), storage.encoding).bytes_for
    data = np.empty(bytes_for(stop - start), np.uint8)
    storage.read(bytes_for(start), data)
    return decode(data, storage.encoding, rounding)[: stop - start]
