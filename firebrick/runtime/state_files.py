"""State files: what changes in a model, by name. docs/format.md is the specification."""

from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

import numpy as np

from firebrick.runtime.brick import MomentKey, moment_prefix, possible_moments
from firebrick.runtime.caches import cache_spans
from firebrick.runtime.edits import Edit, check_shape, some
from firebrick.runtime.encodings import BF16, EXACT, INT8
from firebrick.runtime.errors import StateError
from firebrick.runtime.files import PathLike
from firebrick.runtime.manifest import RESERVED_PREFIX, Progress, Slot
from firebrick.runtime.schema import conform
from firebrick.runtime.sealing import SealedFile, SealedWriter
from firebrick.runtime.state import Key, State
from firebrick.runtime.stores import OneTensor, Store, checksums
from firebrick.runtime.tensorfile import Type
from firebrick.runtime.validation import check_progress

WEIGHTS_ONLY = "To take only its weights, give them to load_state_dict(..., strict=False)."

# Of the tensors in stores that cannot change, so that a large base is read only once.
_known_checksums: WeakKeyDictionary[Store, dict[str, int]] = WeakKeyDictionary()


def write_state(
    path: PathLike,
    state: State,
    changing: Collection[int],
    pending: Mapping[MomentKey, Store],
    progress: Progress,
) -> None:
    """The spans in `changing`, the tensors that were overwritten, the moments and `pending`.

    Of the other weights, it records the checksums.
    """
    writer, layouts = SealedWriter(state.manifest["chunk_size"]), {}

    def add(name: str, store: Store, slot: Slot) -> None:
        writer.add({name: Type(np.dtype(slot["dtype"]), slot["shape"])}, OneTensor(store, slot))

    cache = cache_spans(state.manifest)
    for name, (index, slot) in state.places.items():
        if index not in cache and (index in changing or name in state.overwritten):
            add(name, state.stores[index], slot)
    for (objective, moment, index), store in sorted({**state.moments(), **pending}.items()):
        slots = state.spans[index]["tensors"]
        prefix = moment_prefix(objective, moment, store.encoding)
        if store.encoding != EXACT:
            layouts[slots[0]["name"]] = slots
            writer.add_bytes(prefix + slots[0]["name"], store)
        for slot in slots if store.encoding == EXACT else ():
            add(prefix + slot["name"], store, slot)
    frozen = {name: _checksum(state, name) for name in _weights(state) if name not in writer.types}
    writer.write(path, "state", {"progress": progress, "layouts": layouts, "frozen": frozen})


def _weights(state: State) -> list[str]:
    return [name for name in state.places if not name.startswith(RESERVED_PREFIX)]


def _checksum(state: State, name: str) -> int:
    index, slot = state.places[name]
    store = state.stores[index]
    known = {} if store.is_writable else _known_checksums.setdefault(store, {})
    if name not in known:
        known[name] = sum(checksums(OneTensor(store, slot).pieces(), store.size))
    return known[name]


class StateFile(SealedFile):
    def __init__(self, path: PathLike) -> None:
        super().__init__(path, "state")
        for name in self.types.keys() - self.unclaimed.keys():
            raise self.damaged(f"{name} has been added")
        with self.checking():
            check_progress(self.manifest.get("progress"))
            conform(self.manifest.get("layouts"), dict[str, list[Slot]])
            conform(self.manifest.get("frozen", {}), dict[str, int])
        self.progress: Progress = self.manifest["progress"]

    def load(self, edit: Edit) -> None:
        """Its moments replace all of the model's."""
        state = edit.state
        for key in possible_moments(state.manifest):
            self._load_moment(edit, key)
        if unexpected := [name for name in self.unclaimed if name not in state.places]:
            raise StateError(
                f"The state file holds {some(unexpected)}, which this brick does not have; "
                f"it has {some(state.places)}."
            )
        for name in list(self.unclaimed):
            self._put(edit, name, *state.places[name])
        self._require_same_base(state)
        edit.commit(dropped=[key for key in state.stores if isinstance(key, tuple)])

    def _require_same_base(self, state: State) -> None:
        """Format 1 does not record the weights that a file leaves out."""
        if (saved := self.manifest.get("frozen")) is None:
            return
        ours = {name: _checksum(state, name) for name in _weights(state) if name not in self.types}
        if others := [name for name in ours | saved if ours.get(name) != saved.get(name)]:
            raise StateError(
                f"{self.path} was trained on other frozen weights: it and this brick differ in "
                f"{some(others)}. Load it into the brick that it was saved from. {WEIGHTS_ONLY}"
            )

    def _load_moment(self, edit: Edit, key: MomentKey) -> None:
        slots = edit.state.spans[key[2]]["tensors"]
        first = slots[0]["name"]
        for encoding in (BF16, INT8):
            if (name := moment_prefix(*key[:2], encoding) + first) in self.unclaimed:
                if self.manifest["layouts"].get(first) != slots:
                    raise StateError(
                        f"The state file's {encoding} moments are laid out for another brick. "
                        "Load it into that one with lossy=False, take a step and save it again."
                    )
                saved = self.claim(name)
                saved.encoding, edit.stores[key] = encoding, edit.allocate(saved.size)
                saved.copy_to(edit.stores[key])
        names = [moment_prefix(*key[:2]) + slot["name"] for slot in slots]
        if any(name in self.unclaimed for name in names):
            for name, slot in zip(names, slots, strict=True):
                if name not in self.unclaimed:
                    raise StateError(f"The state file lacks {name}, which this brick needs.")
                self._put(edit, name, key, slot)

    def _put(self, edit: Edit, name: str, key: Key, slot: Slot) -> None:
        dtype, shape = self.types[name]
        check_shape(name, slot, dtype, shape)
        for start, piece in self.claim(name).pieces():
            edit.put(key, slot, start // dtype.itemsize, piece.view(dtype), name)
