"""A GPU model's storages: on the GPU, in pinned host memory, or paged out to the host."""

import weakref
from collections.abc import Iterator

import numpy as np

from firebrick.runtime.devices.gpu.driver import BOUNCE_BYTES, Allocation, Driver, Range
from firebrick.runtime.format.storage import Memory, Resident, Storage
from firebrick.runtime.manifest import chunk_ranges
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.system.detect import available_memory
from firebrick.runtime.system.files import PathLike
from firebrick.runtime.system.iree import DeferredCall

HOST_SHARE = 0.75  # the share of the host's free memory that paging fills before the disk


class OnGpu(Resident):
    """Bytes in the GPU's memory. Copies to and from the host go through a bounce buffer."""

    def __init__(self, allocation: Allocation, start: int, size: int) -> None:
        super().__init__(size)
        self.driver, self._allocation, self._start = allocation.driver, allocation, start

    def buffer(self, start: int, size: int) -> Range:
        return Range(self._allocation, self._start + start, size)

    def part(self, start: int, size: int) -> "OnGpu":
        return OnGpu(self._allocation, self._start + start, size)

    def read(self, start: int, out: np.ndarray) -> None:
        self.send(start, _Array(out), 0, out.size)

    def write(self, start: int, data: np.ndarray) -> None:
        self.fetch(start, _Array(data), 0, data.size)

    def fetch(self, at: int, source: Storage, start: int, size: int) -> None:
        driver = self.driver
        if isinstance(source, OnGpu):
            return driver.copy([(source.buffer(start, size), self.buffer(at, size))])
        for first, data, bounce in self._bounces(size):
            with driver.lock:
                source.read(start + first, data)
                driver.copy([(bounce, self.buffer(at + first, data.size))])

    def send(self, at: int, target: Storage, start: int, size: int) -> None:
        if isinstance(target, OnGpu):
            return target.fetch(start, self, at, size)
        for first, data, bounce in self._bounces(size):
            with self.driver.lock:
                self.driver.copy([(self.buffer(at + first, data.size), bounce)])
                target.write(start + first, data)

    def copy_to(self, zeros: Storage) -> None:
        zeros.encoding = self.encoding
        self.send(0, zeros, 0, self.size)

    def becoming(self, other: Resident) -> list[DeferredCall]:
        return self.driver.copying([(other.buffer(0, self.size), self.buffer(0, self.size))])

    def clear(self, only: np.ndarray | None = None) -> None:
        self.driver.clear(self.buffer(0, self.size))

    def _bounces(self, size: int) -> Iterator[tuple[int, np.ndarray, Range]]:
        for first, stop in chunk_ranges(size, BOUNCE_BYTES):
            length = stop - first
            yield first, self.driver.bounce_data[:length], Range(self.driver.bounce, 0, length)


class _Array(Storage):
    """A caller's array, as the source or target of a copy."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data

    def read(self, start: int, out: np.ndarray) -> None:
        out[:] = self._data[start : start + out.size]

    def write(self, start: int, data: np.ndarray) -> None:
        self._data[start : start + data.size] = data


class Pinned(Memory):
    """Host memory that kernels can reach too, slowly."""

    def __init__(self, allocation: Allocation, whole: np.ndarray, start: int, size: int) -> None:
        super().__init__(whole, start, size)  # type: ignore[arg-type]
        self._allocation, self._whole = allocation, whole

    @staticmethod
    def beside(driver: Driver, size: int) -> "Pinned":
        return Pinned(*driver.pinned(size), 0, size)

    def buffer(self, start: int, size: int) -> Range:
        return Range(self._allocation, self._start + start, size)

    def part(self, start: int, size: int) -> "Pinned":
        return Pinned(self._allocation, self._whole, self._start + start, size)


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
