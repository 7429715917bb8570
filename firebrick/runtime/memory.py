"""Aligned host memory that compiled code can use without a copy."""

import contextlib
import itertools
import mmap
import sys
import zlib
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np

from firebrick.runtime.device import import_buffer
from firebrick.runtime.manifest import Slot, byte_size, chunk_ranges
from firebrick.runtime.tensorfile import TensorFile

HUGE_PAGE = 2 << 20

_serials = itertools.count()


class Memory:
    """A run of bytes, and the states that share it."""

    def __init__(self, pages: mmap.mmap, start: int, size: int) -> None:
        self._pages, self._start, self.size = pages, start, size
        self._data = np.frombuffer(pages, np.uint8)[start : start + size]
        self.serial = next(_serials)
        self.holders: WeakSet[object] = WeakSet()

    @staticmethod
    def zeros(size: int) -> "Memory":
        """Page-aligned zeros, which cost nothing until they are written."""
        if size < HUGE_PAGE or sys.platform != "linux":
            return Memory(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE), 0, size)
        # Matrices are walked with long strides, which miss the TLB on every row of small pages.
        pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        start = -np.frombuffer(pages, np.uint8).ctypes.data % HUGE_PAGE
        with contextlib.suppress(OSError):  # a kernel may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, size)
        return Memory(pages, start, size)

    @staticmethod
    def of(content: bytes) -> "Memory":
        memory = Memory.zeros(len(content))
        memory.data[:] = np.frombuffer(content, np.uint8)
        return memory

    @property
    def data(self) -> np.ndarray:
        return self._data

    @cached_property
    def buffer(self) -> Any:
        return import_buffer(self.data)

    @property
    def is_private(self) -> bool:
        return len(self.holders) <= 1

    def view(self, slot: Slot) -> np.ndarray:
        start = slot["offset"]
        return self.data[start : start + byte_size(slot)].view(slot["dtype"]).reshape(slot["shape"])

    def copy(self) -> "Memory":
        copy = Memory.zeros(self.size)
        copy.data[:] = self.data
        return copy

    def release(self) -> None:
        """Hand the pages back. A file's are read again when needed; other contents are lost."""
        slack = self._start % mmap.PAGESIZE
        self._pages.madvise(mmap.MADV_DONTNEED, self._start - slack, self.size + slack)


class MappedMemory(Memory):
    """Part of a brick's file, checked against its checksums when it is first used."""

    def __init__(
        self, file: TensorFile, first: str, size: int, chunk_size: int, expected: list[int]
    ) -> None:
        super().__init__(file.map, file.offsets[first], size)
        self._file, self._first, self._chunk_size = file, first, chunk_size
        self._expected: list[int] | None = expected

    @property
    def data(self) -> np.ndarray:
        if self._expected is not None:
            if checksums(self._data, self._chunk_size) != self._expected:
                raise self._file.damaged(f"the chunk that starts at {self._first} has changed")
            self._expected = None
        return self._data

    @property
    def is_private(self) -> bool:
        return False

    def copy(self) -> Memory:
        copy = super().copy()
        self.release()  # or the file's pages stay resident beside their copy
        return copy


def checksums(data: np.ndarray, chunk_size: int) -> list[int]:
    return [zlib.crc32(data[a:b].data) for a, b in chunk_ranges(data.size, chunk_size)]
