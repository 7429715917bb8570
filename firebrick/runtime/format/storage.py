"""Runs of bytes, wherever they are kept. Compiled code can use those that are `Resident`."""

import itertools
import math
import mmap
import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from firebrick.runtime.format.container import TensorFile
from firebrick.runtime.format.encodings import EXACT
from firebrick.runtime.manifest import Slot, byte_size, chunk_ranges
from firebrick.runtime.system.iree import DeferredCall, Executor, fork_safe, import_buffer
from firebrick.runtime.system.platform import OS

PIECE = 1 << 20
"""Copies move this many bytes at a time. It divides the chunk size."""

_serials = itertools.count()
_maps: "WeakValueDictionary[TensorFile, mmap.mmap]" = WeakValueDictionary()
_mapping = fork_safe(threading.Lock())  # so that a file never has two maps


class Storage:
    """A run of bytes. This base class is all zeros and takes no memory; subclasses hold data.

    `serial` identifies it in caches of bound calls, and changes if those must be bound again.
    """

    encoding = EXACT
    is_writable = False

    def __init__(self, size: int) -> None:
        self.size, self.serial = size, next(_serials)
        self.holders: WeakSet[Any] = WeakSet()  # the states that share it

    @property
    def resident_size(self) -> int:
        return 0

    def read(self, start: int, out: np.ndarray) -> None:
        out[:] = 0

    def write(self, start: int, data: np.ndarray) -> None:
        raise NotImplementedError

    def verify(self) -> None:
        """Raise now any BrickError that a later read would, such as for a wrong checksum."""

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (start, bytes) in order. A piece may be overwritten by the next."""
        buffer = np.empty(min(PIECE, self.size), np.uint8)
        for start, stop in chunk_ranges(self.size, PIECE):
            piece = buffer[: stop - start]
            self.read(start, piece)
            yield start, piece

    def clear(self, only: np.ndarray | None = None) -> None:
        """Set it to zeros. If `only` has byte offsets, other bytes may be left as they are."""
        zeros = np.zeros(min(PIECE, self.size), np.uint8)
        for start, stop in chunk_ranges(self.size, PIECE):
            self.write(start, zeros[: stop - start])

    def changing(self) -> Iterator[np.ndarray]:
        """Yield its bytes in pieces, and keep the changes that the caller makes to each."""
        for start, piece in self.pieces():
            yield piece
            self.write(start, piece)

    def multiply(self, dtype: np.dtype, factor: float, executor: Executor) -> None:
        """Scale it in place by a factor that is not negative. A factor of 0 also clears NaN."""
        for piece in self.changing():
            values = piece.view(dtype)
            values[:] = factor and factor * values

    def copy_to(self, zeros: "Storage") -> None:
        """Copy into a storage of zeros. Pieces of zeros are skipped, so they take no memory."""
        zeros.encoding = self.encoding
        for start, piece in () if type(self) is Storage else self.pieces():
            if not is_zero(piece):
                zeros.write(start, piece)

    def elements(self, slot: Slot, start: int, stop: int) -> np.ndarray:
        """A copy of a tensor's elements from `start` to `stop`, counted as if it were flat."""
        array = np.empty(stop - start, slot["dtype"])
        self.read(slot["offset"] + start * array.itemsize, array.view(np.uint8))
        return array

    def whole(self, slot: Slot) -> np.ndarray:
        return self.elements(slot, 0, math.prod(slot["shape"])).reshape(slot["shape"])

    def view(self, slot: Slot) -> np.ndarray:
        """A tensor: a view if the bytes are in the CPU's memory, and otherwise a copy."""
        return self.whole(slot)


class Resident(Storage):
    """Bytes in the memory of the device that runs the model."""

    is_writable = True

    @property
    def resident_size(self) -> int:
        return self.size

    def buffer(self, start: int, size: int) -> Any:
        """A range of it as a kernel's argument. The caller keeps this storage alive meanwhile."""
        raise NotImplementedError

    def part(self, start: int, size: int) -> "Resident":
        """A range of it, as a storage that shares its memory."""
        raise NotImplementedError

    def fetch(self, at: int, source: Storage, start: int, size: int) -> None:
        """Copy `size` bytes from `start` in `source` to `at` in this storage."""
        raise NotImplementedError

    def send(self, at: int, target: Storage, start: int, size: int) -> None:
        """Copy `size` bytes from `at` in this storage to `start` in `target`."""
        raise NotImplementedError

    def becoming(self, other: Any, executor: Executor) -> list[DeferredCall]:
        """Calls that overwrite it with `other`, which has the same class and size."""
        raise NotImplementedError

    def release(self) -> None:
        """Let the system take its memory back. Its contents are undefined afterwards."""


class Memory(Resident):
    """Aligned bytes in the CPU's memory."""

    def __init__(self, pages: mmap.mmap, start: int, size: int) -> None:
        super().__init__(size)
        self._pages, self._start = pages, start

    @staticmethod
    def zeros(size: int) -> "Memory":
        """Page-aligned zeros, which cost nothing until they are written."""
        pages, start = OS.allocate(size)
        return Memory(pages, start, size)

    @staticmethod
    def of(content: bytes) -> "Memory":
        memory = Memory.zeros(len(content))
        memory.data[:] = np.frombuffer(content, np.uint8)
        return memory

    @cached_property
    def data(self) -> np.ndarray:
        return np.frombuffer(self._pages, np.uint8, self.size, self._start)

    def buffer(self, start: int, size: int) -> Any:
        return import_buffer(self.data[start : start + size])

    def part(self, start: int, size: int) -> "Memory":
        return Memory(self._pages, self._start + start, size)

    def read(self, start: int, out: np.ndarray) -> None:
        out[:] = self.data[start : start + out.size]

    def write(self, start: int, data: np.ndarray) -> None:
        self.data[start : start + data.size] = data

    def fetch(self, at: int, source: Storage, start: int, size: int) -> None:
        source.read(start, self.data[at : at + size])

    def send(self, at: int, target: Storage, start: int, size: int) -> None:
        target.write(start, self.data[at : at + size])

    def becoming(self, other: "Memory", executor: Executor) -> list[DeferredCall]:
        return [(np.positive, other.data, self.data)]

    def clear(self, only: np.ndarray | None = None) -> None:
        self.data[slice(None) if only is None else only] = 0

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        return ((start, self.data[start:stop]) for start, stop in chunk_ranges(self.size, PIECE))

    def changing(self) -> Iterator[np.ndarray]:
        return (piece for _, piece in self.pieces())

    def view(self, slot: Slot) -> np.ndarray:
        start = slot["offset"]
        return self.data[start : start + byte_size(slot)].view(slot["dtype"]).reshape(slot["shape"])

    def release(self) -> None:
        OS.release_pages(self._pages, self._start, self.size)


class Mapped(Memory):
    """Part of a file, whose checksums are verified on first use and after any write to the file.

    Only `data` maps it. `read` copies from the file, and leaves none of it resident.
    """

    is_writable = False
    pieces = Storage.pieces

    def __init__(
        self, file: TensorFile, first: str, size: int, chunk_size: int, expected: list[int]
    ) -> None:
        Storage.__init__(self, size)
        self.file, self._first, self._start = file, first, file.offsets[first]
        self._chunk_size, self._expected = chunk_size, expected
        self._verified_at: tuple[int, ...] | None = None
        self._opened_at, self._is_resident = stamp_of(file), False

    @property
    def data(self) -> np.ndarray:
        """The bytes in place. The whole file stays mapped until the last such array is gone."""
        self.verify()
        if (pages := _maps.get(self.file)) is None:
            with _mapping:
                fresh = mmap.mmap(self.file.descriptor, 0, access=mmap.ACCESS_READ)
                pages = _maps.setdefault(self.file, fresh)
        self._is_resident = True
        return np.frombuffer(pages, np.uint8, self.size, self._start)

    @property
    def resident_size(self) -> int:
        return self.size * self._is_resident

    def verify(self) -> None:
        if (stamp := stamp_of(self.file)) != self._verified_at:
            pieces = self.file.pieces(self._start, self.size, PIECE)
            if checksums(pieces, self._chunk_size) != self._expected:
                when = " since it was loaded" if stamp != self._opened_at else ""
                raise self.file.damaged(f"the chunk that starts at {self._first} has changed{when}")
            self._verified_at = stamp

    def read(self, start: int, out: np.ndarray) -> None:
        while True:
            stamp = self._verified_at
            self.file.read(self._start + start, out)
            if stamp == stamp_of(self.file):
                return
            self.verify()

    def copy_to(self, zeros: Storage) -> None:
        self.release()  # or the file's pages stay resident beside their copy
        super().copy_to(zeros)

    def release(self) -> None:
        if self._is_resident:
            if (pages := _maps.get(self.file)) is not None:
                OS.release_pages(pages, self._start, self.size)
            # A new serial retires its bound calls, which would read the pages back uncounted.
            self._is_resident, self.serial = False, next(_serials)


class OneTensor(Storage):
    """A read-only view of one tensor in a bucket."""

    def __init__(self, bucket: Storage, slot: Slot) -> None:
        super().__init__(byte_size(slot))
        self._bucket, self._offset = bucket, slot["offset"]

    def read(self, start: int, out: np.ndarray) -> None:
        self._bucket.read(self._offset + start, out)


def stamp_of(file: TensorFile) -> tuple[int, ...]:
    """A value that any write to the file changes, even one that sets its mtime back.

    On Windows such a write would not show, so there `OS.open_to_read` shuts writers out.
    """
    status = os.fstat(file.descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_zero(data: np.ndarray) -> bool:
    return not (data[:64].any() or data.max(initial=0))


def checksums(pieces: Iterable[tuple[int, np.ndarray]], chunk_size: int) -> list[int]:
    """The CRC-32 of each chunk."""
    sums: list[int] = []
    for start, piece in pieces:
        sums.append(zlib.crc32(piece.data, sums.pop() if start % chunk_size else 0))
    return sums
