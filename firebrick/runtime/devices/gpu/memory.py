"""A GPU model's storages: on the GPU, or paged out to the host."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from firebrick.runtime.devices.gpu.calls import COPY, MULTIPLY
from firebrick.runtime.devices.gpu.driver import BOUNCE_BYTES, WITHIN, Allocation, Copy, Range
from firebrick.runtime.format.launches import BINDING_ALIGNMENT
from firebrick.runtime.format.storage import PIECE, Memory, Resident, Storage
from firebrick.runtime.manifest import chunk_ranges
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.system.detect import available_memory
from firebrick.runtime.system.files import PathLike
from firebrick.runtime.system.iree import DeferredCall, Executor
from firebrick.runtime.system.threads import run_uninterrupted

HOST_SHARE = 0.75  # the share of the host's free memory that paging fills before the disk


class OnGpu(Resident):
    """Bytes in the GPU's memory. Only a copy to the host waits for the GPU."""

    def __init__(self, allocation: Allocation, start: int, size: int) -> None:
        super().__init__(size)
        self.driver, self._allocation, self.start = allocation.driver, allocation, start
        self.address = allocation.address + start

    def buffer(self, start: int, size: int) -> Range:
        return Range(self.address + start, size)

    def part(self, start: int, size: int) -> "OnGpu":
        return OnGpu(self._allocation, self.start + start, size)

    def read(self, start: int, out: np.ndarray) -> None:
        self.send(start, _Array(out), 0, out.size)

    def write(self, start: int, data: np.ndarray) -> None:
        self.fetch(start, _Array(data), 0, data.size)

    def fetch(self, at: int, source: Storage, start: int, size: int) -> None:
        if isinstance(source, OnGpu):
            return self.driver.copy(Copy(WITHIN, self.address + at, source.address + start, size))
        for first, stop in chunk_ranges(size, BOUNCE_BYTES):
            read = partial(source.read, start + first)
            self.driver.upload(self.address + at + first, stop - first, read)

    def send(self, at: int, target: Storage, start: int, size: int) -> None:
        if isinstance(target, OnGpu):
            return target.fetch(start, self, at, size)
        for first, stop in chunk_ranges(size, BOUNCE_BYTES):
            write = partial(target.write, start + first)
            self.driver.download(self.address + at + first, stop - first, write)

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """It reads many pieces at once, as each read waits."""
        buffer = np.empty(min(BOUNCE_BYTES, self.size), np.uint8)
        for start, stop in chunk_ranges(self.size, BOUNCE_BYTES):
            self.read(start, buffer[: stop - start])
            for first, last in chunk_ranges(stop - start, PIECE):
                yield start + first, buffer[first:last]

    def copy_to(self, zeros: Storage) -> None:
        zeros.encoding = self.encoding
        self.send(0, zeros, 0, self.size)

    def becoming(self, other: "OnGpu", executor: Executor) -> list[DeferredCall]:
        return [self._over_vectors(executor, COPY, other, 0)]

    def multiply(self, dtype: np.dtype, factor: float, executor: Any) -> None:
        if not factor:
            self.clear()
        elif dtype == np.float32 and executor.multiplies:
            bits = np.float32(factor).view(np.int32).item()
            run_uninterrupted([self._over_vectors(executor, MULTIPLY, self, bits)])
        else:
            super().multiply(dtype, factor, executor)

    def clear(self, only: np.ndarray | None = None) -> None:
        self.driver.fill(self.buffer(0, self.size), 0)

    def _over_vectors(
        self, executor: Executor, function: str, source: "OnGpu", number: int
    ) -> DeferredCall:
        """Only for a whole allocation, which has room for a last vector."""
        buffers = [each.buffer(0, self.size) for each in (self, source)]
        return executor.prepare(function, [*buffers, -(-self.size // BINDING_ALIGNMENT), number])


class _Array(Storage):
    """A caller's array, as the source or target of a copy."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data

    def read(self, start: int, out: np.ndarray) -> None:
        out[:] = self._data[start : start + out.size]

    def write(self, start: int, data: np.ndarray) -> None:
        self._data[start : start + data.size] = data


class Parked(Storage):
    """Wraps a storage on the host, so that it does not count as resident on the GPU."""

    def __init__(self, storage: Storage, *, is_writable: bool) -> None:
        super().__init__(storage.size)
        self._storage, self.encoding, self.is_writable = storage, storage.encoding, is_writable

    def read(self, start: int, out: np.ndarray) -> None:
        self._storage.read(start, out)

    def write(self, start: int, data: np.ndarray) -> None:
        self._storage.write(start, data)

    def verify(self) -> None:
        self._storage.verify()


class HostFirst(Spill):
    """Pages to the host's memory while that has room, and then to the spill file."""

    def __init__(self, folder: PathLike | None) -> None:
        super().__init__(folder)
        self._room = int(HOST_SHARE * available_memory())
        self._parked: weakref.WeakSet[Parked] = weakref.WeakSet()

    def zeros(self, size: int) -> Storage:
        with self._lock:
            if size + sum(each.size for each in self._parked) <= self._room:
                storage = Parked(Memory.zeros(size), is_writable=True)
                self._parked.add(storage)
                return storage
        return super().zeros(size)
