"""One GPU's memory, and the queue on which all of Firebrick's copies and launches run in order."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_uint64, c_void_p
from typing import Any, NamedTuple, TypeVar

import numpy as np

from firebrick.runtime.manifest import aligned
from firebrick.runtime.system.cuda import Context, ask
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.system.threads import run_uninterrupted

T = TypeVar("T")

BOUNCE_BYTES = 8 << 20
UPLOAD, DOWNLOAD, WITHIN = "HtoD", "DtoH", "DtoD"
_NON_BLOCKING = 1  # a stream that neither waits for the default stream nor holds it up
_NO_TIMING = 2


class Range(NamedTuple):
    """A kernel's argument. It does not keep its memory allocated."""

    address: int
    size: int


class Copy(NamedTuple):
    kind: str  # UPLOAD, DOWNLOAD or WITHIN
    target: int
    source: int
    size: int


class Allocation:
    """Memory on the GPU, which is freed with this object, once the queue's work is done."""

    def __init__(self, driver: "Driver", address: int, size: int, owner: Any = None) -> None:
        self.driver, self.address, self.size, self._owner = driver, address, size, owner


class Pinned(NamedTuple):
    """Host memory that copies can reach. It lasts as long as `data` or any view of that."""

    address: int
    data: np.ndarray


class Driver(ABC):
    """The deferred calls that it returns are native, and have to be made inside `attached`."""

    waiting: Sequence[DeferredCall] = ()
    """The calls that wait until the queue is empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the bounce buffer
        self._bounce, self._used = self.pinned(BOUNCE_BYTES), 0

    @abstractmethod
    def attached(self, function: Callable[..., T], *arguments: Any) -> T: ...

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> Allocation:
        """Its contents are undefined."""

    @abstractmethod
    def pinned(self, size: int) -> Pinned:
        """Its contents are undefined."""

    @abstractmethod
    def fill(self, part: Range, byte: int) -> None: ...

    @abstractmethod
    def copier(self, copies: Sequence[Copy]) -> Callable[[], list[DeferredCall]]:
        """A function that gives the calls which queue these copies once."""

    def run(self, calls: Iterable[DeferredCall]) -> None:
        self.attached(run_uninterrupted, calls)

    def copy(self, *copies: Copy) -> None:
        self.run(self.copier(copies)())

    def upload(self, address: int, size: int, read: Callable[[np.ndarray], None]) -> None:
        """Queues a copy of at most BOUNCE_BYTES, which `read` supplies.

        Uploads take the bounce buffer's parts in turn, so they wait only once it is full.
        """
        with self._lock:
            at, data = self._bounced(size)
            read(data)
            self.copy(Copy(UPLOAD, address, at, size))

    def download(self, address: int, size: int, write: Callable[[np.ndarray], None]) -> None:
        with self._lock:
            # The queue is in order, so the uploads before this one will have read their parts.
            self._used = max(self._used, aligned(size))
            copy = Copy(DOWNLOAD, self._bounce.address, address, size)
            self.run([*self.copier([copy])(), *self.waiting])
            self._used = 0
            write(self._bounce.data[:size])

    def _bounced(self, size: int) -> tuple[int, np.ndarray]:
        if self._used + size > BOUNCE_BYTES:
            self.run(self.waiting)
            self._used = 0
        start, self._used = self._used, self._used + aligned(size)
        return self._bounce.address + start, self._bounce.data[start : start + size]


class CudaDriver(Driver):
    def __init__(self, index: int) -> None:
        self.context = context = Context(index)
        self.stream: int = self.attached(ask, context.cuStreamCreate, c_void_p, _NON_BLOCKING)
        self.waiting = [(context.cuStreamSynchronize, self.stream)]
        super().__init__()

    def attached(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.context.attached(function, *arguments)

    def free_memory(self) -> int:
        return self.context.free_memory()

    def allocate(self, size: int) -> Allocation:
        address = self.attached(ask, self.context.cuMemAlloc, c_uint64, aligned(max(size, 1)))
        self.release_with(allocation := Allocation(self, address, size), "cuMemFree", address)
        return allocation

    def pinned(self, size: int) -> Pinned:
        address = self.attached(ask, self.context.cuMemHostAlloc, c_void_p, max(size, 1), 0)
        owner: Any = (ctypes.c_char * size).from_address(address)
        self.release_with(owner, "cuMemFreeHost", address)
        return Pinned(address, np.frombuffer(owner, np.uint8))

    def fill(self, part: Range, byte: int) -> None:
        if part.size:
            self.attached(self.context.cuMemsetD8Async, part.address, byte, part.size, self.stream)

    def copier(self, copies: Sequence[Copy]) -> Callable[[], list[DeferredCall]]:
        return [
            (getattr(self.context, f"cuMemcpy{kind}Async"), target, source, size, self.stream)
            for kind, target, source, size in copies
            if size
        ].copy

    def run(self, calls: Iterable[DeferredCall]) -> None:
        self.context.attached(run_uninterrupted, calls)

    def follow(self, stream: int) -> None:
        """Makes later work in the queue wait for what another library's stream holds now."""
        context = self.context
        event = self.attached(ask, context.cuEventCreate, c_void_p, _NO_TIMING)
        try:
            self.attached(context.cuEventRecord, event, stream)
            self.attached(context.cuStreamWaitEvent, self.stream, event, 0)
        finally:
            self.attached(context.unchecked["cuEventDestroy"], event)

    def release_with(self, owner: object, function: str, handle: int) -> None:
        """Once `owner` is gone and the queue is empty, calls that function on `handle`."""
        calls = self.context.unchecked
        self.context.release_with(
            owner, [(calls["cuStreamSynchronize"], self.stream), (calls[function], handle)]
        )
