"""A GPU in IREE's terms: allocations, copies between them, and calls on their parts."""

import operator
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import iree.runtime as iree
import numpy as np

from firebrick.runtime.manifest import Module
from firebrick.runtime.system.cuda import Context
from firebrick.runtime.system.detect import available_memory
from firebrick.runtime.system.iree import DeferredCall, Executor, create_device
from firebrick.runtime.system.threads import run_uninterrupted

BOUNCE_BYTES = 4 << 20
_TYPE, _USAGE = iree.MemoryType, iree.BufferUsage
_PINNED = _TYPE.HOST_LOCAL | _TYPE.HOST_CACHED | _TYPE.DEVICE_VISIBLE

_creation = threading.Lock()


class _Bound(list[Any]):
    """A bound call as a list, so that it can be emptied and weakly referenced."""


class Allocation:
    """An IREE buffer. Cached calls would keep it allocated, so they are emptied when this dies."""

    def __init__(self, driver: "Driver", buffer: Any) -> None:
        self.driver, self.buffer = driver, buffer
        self.calls: WeakValueDictionary[int, _Bound] = WeakValueDictionary()

    def __del__(self) -> None:
        self.driver.attach_thread()
        for call in list(self.calls.values()):
            call.clear()


class Range(NamedTuple):
    allocation: Allocation
    start: int
    size: int


class Driver:
    """One GPU. With no `index` it is emulated by IREE's CPU driver, whose memory we never map."""

    def __init__(self, index: int | None) -> None:
        self._context = None if index is None else Context(index)
        self.device = create_device("local-sync" if index is None else "cuda", index)
        self.lock = threading.Lock()  # guards the bounce buffer
        self.bounce, self.bounce_data = self.pinned(BOUNCE_BYTES)

    def attach_thread(self) -> None:
        if self._context:
            self._context.attach_thread()

    def free_memory(self) -> int:
        return self._context.free_memory() if self._context else available_memory()

    def allocate(self, size: int) -> Allocation:
        """Memory on the GPU, with undefined contents."""
        return self._allocate(_TYPE.DEVICE_LOCAL, _USAGE.DEFAULT, size)

    def pinned(self, size: int) -> tuple[Allocation, np.ndarray]:
        """Zeros in host memory that the GPU can reach."""
        allocation = self._allocate(_PINNED, _USAGE.DEFAULT | _USAGE.MAPPING, size)
        data = allocation.buffer.map().asarray([size], np.dtype(np.uint8))
        data[:] = 0
        return allocation, data

    def clear(self, part: Range) -> None:
        commands = self._commands()
        commands.fill(part.allocation.buffer, b"\0", part.start, max(part.size, 1))
        run_uninterrupted(self._submitting(commands))

    def copy(self, pairs: Iterable[tuple[Range, Range]]) -> None:
        run_uninterrupted(self.copying(pairs))

    def copying(self, pairs: Iterable[tuple[Range, Range]]) -> list[DeferredCall]:
        """Calls that copy each (source, target) pair in one submission. They work only once."""
        if not (pairs := [pair for pair in pairs if pair[0].size]):
            return []
        commands = self._commands()
        for (source, start, size), (target, at, _) in pairs:
            commands.copy(source.buffer, target.buffer, start, at, size)
        return self._submitting(commands)

    def _commands(self) -> Any:
        self.attach_thread()
        return iree.HalCommandBuffer(self.device)

    def _submitting(self, commands: Any) -> list[DeferredCall]:
        commands.end()
        done = self.device.create_semaphore(0)
        return [(self.device.queue_execute, commands, [], [(done, 1)]), (done.wait, 1)]

    def _allocate(self, kind: Any, usage: Any, size: int) -> Allocation:
        self.attach_thread()
        try:
            buffer = self.device.allocator.allocate_buffer(kind, usage, max(size, 1))
        except RuntimeError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            raise MemoryError(f"the GPU cannot allocate {size} bytes") from error
        return Allocation(self, buffer)


_drivers = cache(Driver)


def driver_of(index: int | None) -> Driver:
    with _creation:
        return _drivers(index)


class GpuExecutor(Executor):
    """Takes a `Range` for each buffer, and passes the module's own workspace after them."""

    def __init__(self, code: np.ndarray, driver: Driver, module: Module) -> None:
        super().__init__(code, 1, ())
        self._driver, self.counting = driver, frozenset(module.get("counting", ()))
        self._workspace = Range(driver.allocate(module["spare"]), 0, module["spare"])

    def prepare(
        self, function: str, arguments: Iterable[Any], threaded: bool = False
    ) -> DeferredCall:
        given = list(arguments)
        ranges = [*(each for each in given if isinstance(each, Range)), self._workspace]
        self._driver.attach_thread()
        call = _Bound(
            super().prepare(function, [*map(self._part, ranges), *given[len(ranges) - 1 :]])
        )
        for each in ranges:
            each.allocation.calls[id(call)] = call
        return call  # type: ignore[return-value]

    def _part(self, part: Range) -> Any:
        call = super().prepare("part", [part.allocation.buffer, part.start, max(part.size, 1)])
        operator.call(*call)
        return call[-1].get_as_object(0, iree.HalBuffer)

    def _device(self, threads: int) -> Any:
        return self._driver.device
