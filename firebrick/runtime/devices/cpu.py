"""The CPU as the device that runs a model. `gpu.device` overrides this for a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from firebrick.runtime.execution.bound_program import BoundProgram, PagedProgram
from firebrick.runtime.format.arrays import as_array
from firebrick.runtime.format.storage import Memory, Resident, Storage
from firebrick.runtime.manifest import Module
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.system import detect
from firebrick.runtime.system.files import PathLike
from firebrick.runtime.system.iree import Executor


class CpuDevice:
    name = "cpu"
    survives_fork = True
    pages_on_demand = True  # memory is taken as it is touched, and not as it is allocated
    packs_weights = True
    workspace_bytes = 0  # what a workspace takes besides the manifest's sizes
    tf32 = False  # whether its module rounds the float32 operands of matmuls to TF32
    code_bytes: int | None = None  # of a module in the device's memory, if that is not the host's
    as_input: Callable[[Any, str], Any] = staticmethod(as_array)
    bound_program: type[BoundProgram] = BoundProgram
    paged_program: type[PagedProgram] = PagedProgram

    def __init__(self, module: Module, code: np.ndarray) -> None:
        self._module, self._code = module, code

    def executor(self, threads: int) -> Executor:
        module = self._module
        return Executor(self._code, threads, frozenset(module["threaded"]), module.get("gains"))

    def zeros(self, size: int) -> Resident:
        return Memory.zeros(size)

    def arena(self, size: int) -> Resident:
        return Memory.zeros(size)

    def on_host(self, memory: Resident) -> np.ndarray:
        """An array to `read` it into and `write` it from. Here that is the memory itself."""
        assert isinstance(memory, Memory)
        return memory.data

    def spill(self, folder: PathLike | None) -> Spill:
        return Spill(folder)

    def adopted(self, storage: Storage) -> Storage:
        """The storage that a model's state keeps in place of one of its brick's."""
        return storage

    def available(self) -> int:
        """The bytes of the device's memory that are free now."""
        return detect.available_memory()

    def allocatable(self, most: int) -> int:
        """The largest allocation, up to `most` bytes, that would succeed now."""
        return detect.allocatable(most)

    def require_working(self) -> None:
        """Raises DeviceError if a fault has put the device out of use."""
