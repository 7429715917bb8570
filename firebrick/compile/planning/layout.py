"""Packs the model's tensors into chunks.

Tensors share a chunk only if every step treats them alike, so that an update, a copy or a
checksum can take a chunk as a whole.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from firebrick.export.tensors.deferred import DeferredTensor, Values, ranges, read
from firebrick.runtime.format.storage import Memory, Store
from firebrick.runtime.manifest import ALIGNMENT, Slot, Span, aligned, byte_size

CHUNK_SIZE = 8 << 20


class Layout:
    def __init__(self, tensors: Mapping[str, Values], kinds: Mapping[str, Hashable]) -> None:
        """`tensors` come in order of first use. Only those of one kind share a chunk."""
        self.spans: list[Span] = []
        self.places: dict[str, tuple[int, Slot]] = {}
        filling: dict[Hashable, int] = {}
        for name, tensor in tensors.items():
            kind = kinds.get(name, name)
            size, index = max(aligned(tensor.nbytes), ALIGNMENT), filling.get(kind)
            if index is None or self.spans[index]["size"] + size > CHUNK_SIZE:
                index = filling[kind] = len(self.spans)
                self.spans.append({"size": 0, "tensors": []})
            span = self.spans[index]
            shape, dtype = list(tensor.shape), tensor.dtype.name
            slot: Slot = {"name": name, "dtype": dtype, "shape": shape, "offset": span["size"]}
            span["tensors"].append(slot)
            span["size"] += size
            self.places[name] = index, slot

    def pack(self, index: int, tensors: Mapping[str, Values]) -> Store:
        """Arrays are copied now, since their owner may change them. Others are read when needed."""
        span = self.spans[index]
        own = [tensors[slot["name"]] for slot in span["tensors"]]
        if any(isinstance(tensor, DeferredTensor) for tensor in own):
            return _Deferred(
                span, [np.ravel(t).copy() if isinstance(t, np.ndarray) else t for t in own]
            )
        memory = Memory.zeros(span["size"])
        for slot, tensor in zip(span["tensors"], own, strict=True):
            memory.view(slot)[...] = tensor
        return memory


class _Deferred(Store):
    def __init__(self, span: Span, tensors: Sequence[Values]) -> None:
        super().__init__(span["size"])
        self._tensors = list(zip(span["tensors"], tensors, strict=True))

    def read(self, start: int, out: np.ndarray) -> None:
        out[:] = 0
        for slot, tensor in self._tensors:
            offset, itemsize = slot["offset"], tensor.dtype.itemsize
            first, last = max(start - offset, 0), min(start + out.size - offset, byte_size(slot))
            for a, b in ranges(first // itemsize, last // itemsize) if first < last else ():
                at = offset + a * itemsize - start
                out[at : at + (b - a) * itemsize] = read(tensor, a, b).view(np.uint8)
