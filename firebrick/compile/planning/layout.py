"""Packs the model's tensors into buckets of at most a chunk's size, or of one larger tensor.

Tensors share a bucket only if every step treats them alike, so that an update, a copy or a
checksum can take a bucket as a whole.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from firebrick.export.export import Exported
from firebrick.export.ops.cached_attention import is_past
from firebrick.export.tensors.deferred import DeferredTensor, Values, Zeros, ranges, read
from firebrick.runtime.format.storage import Memory, Storage
from firebrick.runtime.manifest import ALIGNMENT, Bucket, Slot, aligned, byte_size

CHUNK_SIZE = 8 << 20
_GROWING = object()  # the kind of the tensors that `runtime.state.growing` holds


class Layout:
    def __init__(self, tensors: Mapping[str, Values], kinds: Mapping[str, Hashable]) -> None:
        """`tensors` come in order of first use. Only those of one kind share a bucket."""
        self.buckets: list[Bucket] = []
        self.places: dict[str, tuple[int, Slot]] = {}
        filling: dict[Hashable, int] = {}
        for name, tensor in tensors.items():
            kind = kinds.get(name, name)
            size, index = max(aligned(tensor.nbytes), ALIGNMENT), filling.get(kind)
            if index is None or (
                self.buckets[index]["size"] + size > CHUNK_SIZE and kind is not _GROWING
            ):
                index = filling[kind] = len(self.buckets)
                self.buckets.append({"size": 0, "tensors": []})
                if kind is _GROWING:
                    self.buckets[index]["grows"] = True
            bucket = self.buckets[index]
            shape, dtype = list(tensor.shape), tensor.dtype.name
            slot: Slot = {"name": name, "dtype": dtype, "shape": shape, "offset": bucket["size"]}
            bucket["tensors"].append(slot)
            bucket["size"] += size
            self.places[name] = index, slot


def filled_bucket(bucket: Bucket, tensors: Mapping[str, Values]) -> Storage:
    """Arrays are copied now, since their owner may change them. Others are read when needed."""
    own = [tensors[slot["name"]] for slot in bucket["tensors"]]
    if all(isinstance(tensor, Zeros) for tensor in own):
        return Storage(bucket["size"])
    if any(isinstance(tensor, DeferredTensor) for tensor in own):
        return _Deferred(
            bucket, [np.ravel(t).copy() if isinstance(t, np.ndarray) else t for t in own]
        )
    memory = Memory.zeros(bucket["size"])
    for slot, tensor in zip(bucket["tensors"], own, strict=True):
        memory.view(slot)[...] = tensor
    return memory


def layout_of(exported: Exported, *, packed: bool) -> Layout:
    """Unless `packed`, each tensor has a bucket of its own."""
    return Layout(exported.tensors, _kinds(exported) | _growing(exported) if packed else {})


def frozen_buckets(exported: Exported, layout: Layout) -> dict[int, frozenset[int]]:
    """The buckets that each entry point's programs may pack, by the ids of their graphs.

    Serving may also pack what training changes, since a model that only serves never does. Where
    most weights are frozen it packs only those, and so stays packed beside training.
    """

    def buckets(names: Iterable[str]) -> set[int]:
        return {layout.places[name][0] for name in names}

    def size(some: Iterable[int]) -> int:
        return sum(layout.buckets[bucket]["size"] for bucket in some)

    entries = [*exported.methods.values(), *filter(None, [exported.predict])]
    serving = [flat for entry in entries for flat in entry.programs]
    served = buckets(exported.tensors) - buckets(name for x in serving for name in x.writes)
    frozen = served - buckets(n for x in exported.programs() for n in (*x.gradients, *x.writes))
    # A decoder's next token reads the weights as stored, which would undo a prompt's packing.
    growing = {slot["name"] for x in layout.buckets if x.get("grows") for slot in x["tensors"]}
    packing = (flat for flat in serving if growing.isdisjoint(flat.writes))
    found = dict.fromkeys(map(id, packing), frozen if 2 * size(frozen) > size(served) else served)
    for objective in exported.objectives.values():
        for entry in (objective.gradient, objective.evaluate):
            if not isinstance(entry, str):
                found |= dict.fromkeys(map(id, entry.programs), frozen)
    return {key: frozenset(each) for key, each in found.items()}


def _kinds(exported: Exported) -> dict[str, Hashable]:
    """Everything that decides what a step does to each tensor."""
    programs = exported.programs()
    return {
        name: (
            tensor.dtype,
            tuple((name in flat.gradients, name in flat.writes) for flat in programs),
            tuple(
                objective.optimizer.treatment(name)
                for objective in exported.objectives.values()
                if name in objective.trained
            ),
        )
        for name, tensor in exported.tensors.items()
    }


def _growing(exported: Exported) -> dict[str, Hashable]:
    """The tensors that attention reads only up to a method's position."""
    return {
        name: _GROWING
        for entry in exported.methods.values()
        for flat in entry.programs
        if "position" in flat.signature.arguments
        for name, node in flat.state.items()
        if name in flat.writes and isinstance(exported.tensors[name], Zeros) and is_past(node)
    }


class _Deferred(Storage):
    def __init__(self, bucket: Bucket, tensors: Sequence[Values]) -> None:
        super().__init__(bucket["size"])
        self._tensors = list(zip(bucket["tensors"], tensors, strict=True))

    def read(self, start: int, out: np.ndarray) -> None:
        out[:] = 0
        for slot, tensor in self._tensors:
            offset, itemsize = slot["offset"], tensor.dtype.itemsize
            first, last = max(start - offset, 0), min(start + out.size - offset, byte_size(slot))
            for a, b in ranges(first // itemsize, last // itemsize) if first < last else ():
                at = offset + a * itemsize - start
                out[at : at + (b - a) * itemsize] = read(tensor, a, b).view(np.uint8)
