"""State files: what changes in a model, by name. docs/reference/format.md is the specification."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

import numpy as np

from firebrick.runtime import format1
from firebrick.runtime.errors import StateError
from firebrick.runtime.format.arrays import is_inexact
from firebrick.runtime.format.brick import MomentKey, moment_prefix
from firebrick.runtime.format.checksums import ChecksummedFile, ChecksummedWriter
from firebrick.runtime.format.container import Type
from firebrick.runtime.format.encodings import BF16, EXACT, INT8
from firebrick.runtime.format.schema import conform
from firebrick.runtime.format.storage import OneTensor, Storage, checksums
from firebrick.runtime.format.validation import check_progress
from firebrick.runtime.manifest import RESERVED_PREFIX, Progress, Slot, describe
from firebrick.runtime.optimizers import family_of
from firebrick.runtime.state.caches import cache_buckets
from firebrick.runtime.state.edits import Edit, check_shape, some
from firebrick.runtime.state.state import Key, State
from firebrick.runtime.system.files import PathLike

WEIGHTS_ONLY = "To take only its weights, give them to load_state_dict(..., strict=False)."

# Checksums of the tensors in read-only storages, kept so that a large base is read only once.
_known_checksums: WeakKeyDictionary[Storage, dict[str, int]] = WeakKeyDictionary()


def write_state(
    path: PathLike,
    state: State,
    changing: Collection[int],
    pending: Mapping[MomentKey, Storage],
    progress: Progress,
) -> None:
    """Write the buckets in `changing`, the overwritten tensors, the moments and `pending`.

    The other weights are left out. Their checksums are recorded, so that the file can be loaded
    only onto the same base.
    """
    writer, layouts = ChecksummedWriter(state.manifest["chunk_size"]), {}

    def add(name: str, storage: Storage, slot: Slot) -> None:
        writer.add({name: Type(np.dtype(slot["dtype"]), slot["shape"])}, OneTensor(storage, slot))

    cache = cache_buckets(state.manifest)
    for name, (index, slot) in state.places.items():
        if index not in cache and (index in changing or name in state.overwritten):
            add(name, state.storages[index], slot)
    for key, storage in sorted({**state.moments(), **pending}.items()):
        slots, prefix = state.layout(key)["tensors"], moment_prefix(*key[:2], storage.encoding)
        if storage.encoding != EXACT:
            layouts[slots[0]["name"]] = slots
            writer.add_bytes(prefix + slots[0]["name"], storage)
        for slot in slots if storage.encoding == EXACT else ():
            add(prefix + slot["name"], storage, slot)
    frozen = {name: _checksum(state, name) for name in _weights(state) if name not in writer.types}
    base = {"frozen": frozen, "unlisted": _unlisted(state, writer.types)}
    writer.write(path, "state", {"progress": progress, "layouts": layouts, **base})


def _weights(state: State) -> list[str]:
    return [name for name in state.places if not name.startswith(RESERVED_PREFIX)]


def _checksum(state: State, name: str) -> int:
    index, slot = state.places[name]
    storage = state.storages[index]
    known = {} if storage.is_writable else _known_checksums.setdefault(storage, {})
    if name not in known:
        known[name] = sum(checksums(OneTensor(storage, slot).pieces(), storage.size))
    return known[name]


def _unlisted(state: State, stored: Collection[str]) -> dict[str, list[int]]:
    """The checksums of the tensors outside `state_dict` that a file leaves out, by their kind.

    A constant has no name, so its kind is its type and shape. Integers and single numbers are left
    out, since they often follow from the built shapes.
    """
    cache, found = cache_buckets(state.manifest), defaultdict(list)
    for name, (index, slot) in state.places.items():
        is_left_out = name.startswith(RESERVED_PREFIX) and name not in stored and index not in cache
        folder, _, key = name.removeprefix(RESERVED_PREFIX).partition("/")
        is_telling = is_inexact(np.dtype(slot["dtype"])) and math.prod(slot["shape"]) > 1
        if is_left_out and (folder != "constant" or is_telling):
            label = "a constant" if folder == "constant" else key
            kind = f"{label}: {describe(slot['dtype'], slot['shape'])}"
            found[kind].append(_checksum(state, name))
    return found


def _group_layout(progress: Progress) -> dict[str, list[str]]:
    """Enough of each objective's optimizer to tell whether another's state suits it."""
    layouts = {}
    for name, trainer in progress["trainers"].items():
        groups = trainer["param_groups"]
        kinds = trainer.get("optimizers") or [""] * len(groups)
        pairs = zip(kinds, groups, strict=False)
        named = ((kind or format1.optimizer_of(group), group["params"]) for kind, group in pairs)
        layouts[name] = [f"{family_of(kind)} of {len(own)} tensors" for kind, own in named]
    return layouts


class StateFile(ChecksummedFile):
    def __init__(self, path: PathLike) -> None:
        super().__init__(path, "state")
        for name in self.types.keys() - self.unclaimed.keys():
            raise self.damaged(f"{name} has been added")
        with self.checking():
            check_progress(self.manifest.get("progress"))
            conform(self.manifest.get("layouts"), dict[str, list[Slot]])
            conform(self.manifest.get("frozen", {}), dict[str, int])
            conform(self.manifest.get("unlisted", {}), dict[str, list[int]])
        self.progress: Progress = self.manifest["progress"]

    def require_same_training(self, ours: Progress) -> None:
        """Raise unless the file's optimizers and schedules match those in the model's progress."""
        if (saved := _group_layout(self.progress)) != (own := _group_layout(ours)):
            raise StateError(
                f"{self.path} was saved with the optimizers {saved}; this brick has {own}. "
                + WEIGHTS_ONLY
            )
        for name, trainer in self.progress["trainers"].items():
            is_scheduled = "schedule_step" in ours["trainers"][name]
            if is_scheduled and "schedule_step" not in trainer:
                problem = f"without a schedule for {name}, and this brick has one"
            elif not is_scheduled and trainer.get("schedule_step") is not None:
                problem = f"under a schedule for {name}, and this brick has none"
            else:
                continue
            raise StateError(f"{self.path} was saved {problem}. {WEIGHTS_ONLY}")

    def load(self, edit: Edit) -> None:
        """Apply the file through `edit`. Its moments replace all of the model's."""
        state = edit.state
        for key in state.catalogue.moments:
            self._load_moment(edit, key)
        if unexpected := [name for name in self.unclaimed if name not in state.places]:
            raise StateError(
                f"The state file holds {some(unexpected)}, which this brick does not have; "
                f"it has {some(state.places)}."
            )
        for name in list(self.unclaimed):
            self._put(edit, name, *state.places[name])
        self._require_same_base(state)
        edit.commit(dropped=[key for key in state.storages if isinstance(key, tuple)])

    def _require_same_base(self, state: State) -> None:
        """Raise if the weights that the file leaves out differ from the model's.

        Format 1 has no checksums of them, so its files always pass.
        """
        if (saved := self.manifest.get("frozen")) is None:
            return
        ours = {name: _checksum(state, name) for name in _weights(state) if name not in self.types}
        others = [name for name in ours | saved if ours.get(name) != saved.get(name)]
        # A brick with other calls or shapes has more or fewer of these.
        for kind, sums in _unlisted(state, self.types).items():
            own, theirs = set(sums), set(self.manifest.get("unlisted", {}).get(kind, ()))
            if own - theirs and theirs - own:
                others.append(kind)
        if others:
            raise StateError(
                f"{self.path} was trained on other frozen weights: it and this brick differ in "
                f"{some(others)}. Load it into the brick that it was saved from. {WEIGHTS_ONLY}"
            )

    def _load_moment(self, edit: Edit, key: MomentKey) -> None:
        slots = edit.state.layout(key)["tensors"]
        first = slots[0]["name"]
        for encoding in (BF16, INT8):
            if (name := moment_prefix(*key[:2], encoding) + first) in self.unclaimed:
                if self.manifest["layouts"].get(first) != slots:
                    raise StateError(
                        f"The state file's {encoding} moments are laid out for another brick. "
                        "Load it into that one with lossy=False, take a step and save it again."
                    )
                saved = self.claim(name)
                saved.encoding, edit.storages[key] = encoding, edit.allocate(saved.size)
                saved.copy_to(edit.storages[key])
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
