"""The GPU modules of format 1, which only IREE's runtime can run.

Its buffers have no addresses, so each is given a range of made-up ones.
"""

import ctypes
import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import iree.runtime as iree
import numpy as np

from firebrick.runtime.devices.gpu.calls import COPY, Call, GpuExecutor
from firebrick.runtime.devices.gpu.driver import WITHIN, Allocation, Copy, Driver, Pinned, Range
from firebrick.runtime.manifest import aligned
from firebrick.runtime.system.cuda import Context, when_gone
from firebrick.runtime.system.detect import available_memory
from firebrick.runtime.system.iree import DeferredCall, Executor, create_device
from firebrick.runtime.system.platform import OS

T = TypeVar("T")

_TYPE, _USAGE = iree.MemoryType, iree.BufferUsage
_PINNED = _TYPE.HOST_LOCAL | _TYPE.HOST_CACHED | _TYPE.DEVICE_VISIBLE
_APART = 1 << 60  # between the addresses of two buffers


class IreeDriver(Driver):
    """With no `index`, IREE's CPU driver stands for the GPU. Each of its calls waits."""

    def __init__(self, index: int | None) -> None:
        self.context = None if index is None else Context(index)
        self.release_with = self.context.release_with if self.context else when_gone
        if self.context:
            OS.alias_library(OS.cuda_library, "libcuda.so")  # the only name that IREE tries
        self.device = self.attached(create_device, "cuda" if self.context else "local-sync", index)
        self._buffers: dict[int, tuple[Any, ...]] = {}  # each with its mapping, if it has one
        # At exit they would be freed with no context current.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._buffers))
        self._serials = itertools.count(1)
        super().__init__()

    def attached(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.context.attached(function, *arguments) if self.context else function(*arguments)

    def free_memory(self) -> int:
        return self.context.free_memory() if self.context else available_memory()

    def allocate(self, size: int) -> Allocation:
        buffer = self.attached(self._buffer, _TYPE.DEVICE_LOCAL, _USAGE.DEFAULT, size)
        allocation = Allocation(self, 0, size)
        allocation.address = self._keep(allocation, buffer)
        return allocation

    def pinned(self, size: int) -> Pinned:
        buffer = self.attached(self._buffer, _PINNED, _USAGE.DEFAULT | _USAGE.MAPPING, size)
        mapped = buffer.map().asarray([size], np.dtype(np.uint8))
        owner: Any = (ctypes.c_char * size).from_address(mapped.ctypes.data)
        return Pinned(self._keep(owner, buffer, mapped), np.frombuffer(owner, np.uint8))

    def fill(self, part: Range, byte: int) -> None:
        if part.size:
            (buffer, start), commands = self.located(part.address), self._commands()
            commands.fill(buffer, bytes([byte]), start, part.size)
            self.run(self._submitting(commands))

    def copier(self, copies: Sequence[Copy]) -> Callable[[], list[DeferredCall]]:
        return partial(self._copying, [copy for copy in copies if copy.size])

    def located(self, address: int) -> tuple[Any, int]:
        """The buffer that has this address, and the offset in it."""
        return self._buffers[address // _APART][0], address % _APART

    def _copying(self, copies: Sequence[Copy]) -> list[DeferredCall]:
        if not copies:
            return []
        commands = self._commands()
        for _, target, source, size in copies:
            (source, start), (target, at) = self.located(source), self.located(target)
            commands.copy(source, target, start, at, size)
        return self._submitting(commands)

    def _commands(self) -> Any:
        return self.attached(iree.HalCommandBuffer, self.device)

    def _submitting(self, commands: Any) -> list[DeferredCall]:
        commands.end()
        done = self.device.create_semaphore(0)
        return [(self.device.queue_execute, commands, [], [(done, 1)]), (done.wait, 1)]

    def _buffer(self, kind: Any, usage: Any, size: int) -> Any:
        try:
            return self.device.allocator.allocate_buffer(kind, usage, aligned(max(size, 1)))
        except RuntimeError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            raise MemoryError(f"the GPU cannot allocate {size} bytes") from error

    def _keep(self, owner: object, *held: Any) -> int:
        self._buffers[serial := next(self._serials)] = held
        self.release_with(owner, [(self._buffers.pop, serial)])
        return serial * _APART


class _Instance(Executor):
    def __init__(self, code: np.ndarray, driver: IreeDriver) -> None:
        super().__init__(code, 1, ())
        self._driver = driver
        driver.release_with(self, [(self._loaded.clear,)])

    def _device(self, threads: int) -> Any:
        return self._driver.device


class Format1Executor(GpuExecutor):
    """A function takes parts of buffers, which the module's `part` cuts, and then the workspace.

    Each call is bound anew, since a bound call of IREE's keeps its buffers allocated.
    """

    driver: IreeDriver

    def __init__(self, driver: IreeDriver, code: np.ndarray, spare: int) -> None:
        super().__init__(driver, spare)
        self._instance = _Instance(code, driver)

    def load(self, function: str) -> None:
        self.driver.attached(self._instance.load, function)
        _ = self.workspace

    def change(self, beginning: DeferredCall, calls: Sequence[DeferredCall]) -> None:
        """Its bound calls may be the last to hold a buffer, and freeing that needs the context."""
        self.driver.attached(super().change, beginning, calls)

    def one_by_one(self, call: Call) -> list[DeferredCall]:
        if call.function == COPY:
            return self.driver.copier([Copy(WITHIN, call.buffers[0].address, *call.buffers[1])])()
        ranges = [*call.buffers, Range(self.workspace.address, self.workspace.size)]
        parts = [self.driver.attached(self._part, each) for each in ranges]
        return [self._instance.prepare(call.function, [*parts, *call.integers])]

    def _part(self, part: Range) -> Any:
        arguments = [*self.driver.located(part.address), max(part.size, 1)]
        operator.call(*(cutting := self._instance.prepare("part", arguments)))
        return cutting[-1].get_as_object(0, iree.HalBuffer)
