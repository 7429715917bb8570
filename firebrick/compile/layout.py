"""Packs the model's tensors into chunks.

Tensors share a chunk only if every step treats them alike, so that an update, a copy or a
checksum can take a chunk as a whole.
"""

from collections.abc import Hashable, Mapping

import numpy as np

from firebrick.runtime.manifest import ALIGNMENT, Slot, Span, aligned
from firebrick.runtime.memory import Memory

CHUNK_SIZE = 8 << 20


class Layout:
    def __init__(self, tensors: Mapping[str, np.ndarray], kinds: Mapping[str, Hashable]) -> None:
        """`tensors` come in order of first use. Only those of one kind share a chunk."""
        self.spans: list[Span] = []
        self.places: dict[str, tuple[int, Slot]] = {}
        filling: dict[Hashable, int] = {}
        for name, tensor in tensors.items():
            size, index = max(aligned(tensor.nbytes), ALIGNMENT), filling.get(kinds[name])
            if index is None or self.spans[index]["size"] + size > CHUNK_SIZE:
                index = filling[kinds[name]] = len(self.spans)
                self.spans.append({"size": 0, "tensors": []})
            span = self.spans[index]
            shape, dtype = list(tensor.shape), tensor.dtype.name
            slot: Slot = {"name": name, "dtype": dtype, "shape": shape, "offset": span["size"]}
            span["tensors"].append(slot)
            span["size"] += size
            self.places[name] = index, slot

    def pack(self, index: int, tensors: Mapping[str, np.ndarray]) -> Memory:
        memory = Memory.zeros(self.spans[index]["size"])
        for slot in self.spans[index]["tensors"]:
            memory.view(slot)[...] = tensors[slot["name"]]
        return memory
