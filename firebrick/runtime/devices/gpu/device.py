"""A GPU as the device that runs a model. A call copies only its inputs and results."""

import threading
from functools import cache, partial
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.devices.gpu.arrays import as_input
from firebrick.runtime.devices.gpu.calls import Code, GpuExecutor
from firebrick.runtime.devices.gpu.driver import CudaDriver, Driver
from firebrick.runtime.devices.gpu.emulated import EmulatedDriver, EmulatedExecutor
from firebrick.runtime.devices.gpu.format1 import Format1Executor, IreeDriver
from firebrick.runtime.devices.gpu.graphs import CudaCode, CudaExecutor
from firebrick.runtime.devices.gpu.memory import HostFirst, OnGpu, Parked
from firebrick.runtime.devices.gpu.program import GpuProgram, PagedGpuProgram
from firebrick.runtime.format.launches import MAGIC, LaunchModule
from firebrick.runtime.format.storage import Memory, Resident, Storage
from firebrick.runtime.system.files import PathLike
from firebrick.runtime.system.iree import fork_safe

_creation = fork_safe(threading.Lock())


@cache
def _driver(kind: Any, *index: int | None) -> Any:
    """All models on a GPU share one queue, so whatever one of them hands to another is in order."""
    return kind(*index)


class GpuDevice(CpuDevice):
    pages_on_demand = False
    packs_weights = False
    bound_program, paged_program = GpuProgram, PagedGpuProgram
    driver: Driver

    def __init__(
        self, module: manifest.Module, code: np.ndarray, index: int | None, control_bytes: int
    ) -> None:
        """`index` is the GPU's number, or None for the emulated GPU."""
        self.name = module["device"] + ("" if index is None else f":{index}")
        self.survives_fork, self._control_bytes = index is None, control_bytes
        self.tf32 = module.get("tf32", False)
        self._spare, self.workspace_bytes = module["spare"], module["spare"] + control_bytes
        self._executor: Any
        with _creation:
            if code[: len(MAGIC)].tobytes() != MAGIC:
                self.driver, self.code_bytes = _driver(IreeDriver, index), code.size
                self._executor = partial(Format1Executor, self.driver, code)
                return
            launches = LaunchModule.decoded(code.tobytes())
            # Machine code takes 16 bytes for an instruction, which is less than PTX's text does.
            self.code_bytes = sum(map(len, launches.images))
            if index is None:
                self.driver = _driver(EmulatedDriver)
                self._executor = partial(EmulatedExecutor, self.driver, Code(launches))
            else:
                self.driver = driver = _driver(CudaDriver, index)
                self._executor = partial(CudaExecutor, driver, CudaCode(launches, driver))
                self.as_input = partial(as_input, driver)

    def executor(self, threads: int) -> GpuExecutor:
        return self._executor(self._spare)

    def zeros(self, size: int) -> OnGpu:
        memory = OnGpu(self.driver.allocate(size), 0, size)
        memory.clear()
        return memory

    def arena(self, size: int) -> OnGpu:
        """It has room for a control block in front of it; see `places`."""
        return self.zeros(self._control_bytes + size).part(self._control_bytes, size)

    def on_host(self, memory: Resident) -> np.ndarray:
        return np.zeros(memory.size, np.uint8)

    def spill(self, folder: PathLike | None) -> HostFirst:
        return HostFirst(folder)

    def adopted(self, storage: Storage) -> Storage:
        return Parked(storage, is_writable=False) if isinstance(storage, Memory) else storage

    def available(self) -> int:
        return self.driver.free_memory()

    def allocatable(self, most: int) -> int:
        return min(most, self.available())

    def require_working(self) -> None:
        self.driver.run(self.driver.waiting)
