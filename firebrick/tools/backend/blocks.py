"""The memory of compiled graphs. It is reused, since new memory would fault on every page."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.runtime.execution.shapes import Recent
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.manifest import ALIGNMENT
from firebrick.runtime.system.platform import OS

# A graph that every layer of a model shares has a frame and gradients alive for each layer.
MANY_BLOCKS, FEW_BLOCKS = 64, 4


class Block:
    def __init__(self, size: int, *, is_sparse: bool) -> None:
        """A sparse one is planned for larger calls than most, so it takes small pages."""
        allocate = OS.reserve_addresses if is_sparse else OS.allocate
        self.data = Memory(*allocate(size), size).data
        self.address: int = self.data.ctypes.data
        self.views = Recent()  # of an arena, by the table of sizes
        self.user: Callable[[], Any] = lambda: None

    def lend(self, array: np.ndarray) -> Tensor:
        """`array` is a new view of the block, which is in use until the tensor's storage dies."""
        self.user = weakref.ref(array)
        return torch.from_numpy(array)


class Pool:
    """Remembers the latest `kept` blocks. An older one goes when its tensor does."""

    def __init__(self, size: int, kept: int, *, is_sparse: bool) -> None:
        self._size, self._kept, self._is_sparse = max(size, ALIGNMENT), kept, is_sparse
        self._blocks: list[Block] = []

    def take(self) -> Block:
        """The first block that is not lent, so that a loop's calls see the same addresses."""
        for block in self._blocks:
            if block.user() is None:
                return block
        block = Block(self._size, is_sparse=self._is_sparse)
        self._blocks = [*self._blocks, block][-self._kept :]
        return block
