"""The emulated GPU: the host's memory, and a function for each kernel that IREE runs on the CPU."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from firebrick.runtime.devices.gpu.calls import COPY, Call, Code, GpuExecutor
from firebrick.runtime.devices.gpu.driver import Allocation, Copy, Driver, Pinned, Range
from firebrick.runtime.format.launches import unrolled
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.manifest import aligned
from firebrick.runtime.system.detect import available_memory
from firebrick.runtime.system.iree import DeferredCall, Executor

T = TypeVar("T")

_PARAMETER_BYTES = 8 << 10  # CUDA's limit of 4 KB, if all of it were operands of 32 bits


class EmulatedDriver(Driver):
    """Its work is done as soon as it is queued."""

    def attached(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    def free_memory(self) -> int:
        return available_memory()

    def allocate(self, size: int) -> Allocation:
        address, data = self.pinned(aligned(max(size, 1)))
        return Allocation(self, address, size, data)

    def pinned(self, size: int) -> Pinned:
        data = Memory.zeros(size).data
        return Pinned(data.ctypes.data, data)

    def fill(self, part: Range, byte: int) -> None:
        ctypes.memset(part.address, byte, part.size)

    def copier(self, copies: Sequence[Copy]) -> Callable[[], list[DeferredCall]]:
        calls: list[DeferredCall] = [(ctypes.memmove, *copy[1:]) for copy in copies]
        return calls.copy


class EmulatedExecutor(GpuExecutor):
    """A kernel takes a buffer of its addresses and operands, as 64-bit integers, and its groups."""

    def __init__(self, driver: Driver, code: Code, spare: int) -> None:
        super().__init__(driver, spare)
        self._table, self._parameters = code.table, Memory.zeros(_PARAMETER_BYTES)
        self._instance = instance = Executor(np.frombuffer(code.images[0], np.uint8), 1, ())
        buffer = self._parameters.buffer(0, _PARAMETER_BYTES)
        self._invoking = cache(lambda name, groups: instance.prepare(name, [buffer, groups]))

    def load(self, function: str) -> None:
        self._instance.load(function)
        _ = self.workspace

    def one_by_one(self, call: Call) -> list[DeferredCall]:
        if call.function == COPY:
            return [(ctypes.memmove, call.buffers[0].address, *call.buffers[1])]
        calls: list[DeferredCall] = []
        commands, slots = (
            self._table["functions"][call.function],
            self._parameters.data.view(np.int64),
        )
        for launch in itertools.chain(*unrolled(commands, call.dims, call.integers)):
            if launch["groups"]:
                addresses = self.addresses(call, launch)
                moved = map(call.places.moved, addresses) if call.places else addresses
                values = [*moved, *launch["operands"]]
                calls.append((slots.__setitem__, slice(len(values)), values))
                name = self._table["kernels"][launch["kernel"]]["name"]
                calls.append(self._invoking(name, launch["groups"]))
        return calls
