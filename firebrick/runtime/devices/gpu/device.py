"""A GPU as the device that runs a model. A call copies only its inputs and results."""

from collections.abc import Sequence

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.devices.gpu.driver import GpuExecutor, Range, driver_of
from firebrick.runtime.devices.gpu.memory import HostFirst, OnGpu, Parked, Pinned
from firebrick.runtime.execution.bound_program import BoundProgram, PagedProgram
from firebrick.runtime.execution.layout import Layout
from firebrick.runtime.format.storage import Memory, Storage
from firebrick.runtime.manifest import ALIGNMENT, Table, aligned, byte_size
from firebrick.runtime.system.files import PathLike
from firebrick.runtime.system.iree import Executor


class _Mirrored(BoundProgram):
    """Python cannot reach the arena, so inputs and results go through a copy in pinned memory."""

    def __init__(
        self, spec: manifest.Program, schedule: manifest.Schedule, arena: OnGpu, executor: Executor
    ) -> None:
        super().__init__(spec, schedule, arena, executor)
        self._driver, self._mirror = arena.driver, Pinned.beside(arena.driver, ALIGNMENT)
        assert isinstance(executor, GpuExecutor)
        self._counting = executor.counting & self._functions
        # Bound calls hold this copy, so it cannot move as the mirror does.
        size = 8 * len(spec.get("dims", ()))
        self._table = Pinned.beside(arena.driver, size) if self._counting else None

    def fill(
        self, arrays: Sequence[np.ndarray], seed: int, counter: int, loss_scale: float = 1.0
    ) -> None:
        super().fill(arrays, seed, counter, loss_scale)
        if self._table:
            self._table.data.data[:] = self._layout.table
        self._driver.attach_thread()
        self._driver.copy(self._layout.uploads)

    def check(self) -> None:
        self._driver.copy(self._layout.downloads)
        super().check()

    def _further(self, function: str) -> list[Range]:
        table = self._table
        return [table.buffer(0, table.size)] if table and function in self._counting else []

    def _lay_out(self, table: Table) -> Layout:
        """Pinned memory is scarce, so the mirror grows with the calls and not to their bound."""
        if (size := self._mirror_size(table)) > self._mirror.size:
            most = self._mirror_size(manifest.table_at(self.spec, "max"))
            self._by_shapes.clear()
            self._mirror = Pinned.beside(self._driver, max(size, min(2 * self._mirror.size, most)))
        uploads, downloads, used = [], [], 0

        def reach(start: int, size: int, is_input: bool) -> np.ndarray:
            nonlocal used
            at, used = used, used + aligned(size)
            here, there = self._mirror.buffer(at, size), self.arena.buffer(start, size)
            if is_input:
                uploads.append((here, there))
            else:
                downloads.append((there, here))
            return self._mirror.data[at : at + size]

        return self._layouts.at(table, reach)._replace(uploads=uploads, downloads=downloads)

    def _mirror_size(self, table: Table) -> int:
        tensors = manifest.all_inputs(self.spec) + self.spec["outputs"]
        sizes = [byte_size(tensor, table) for tensor in tensors]
        return sum(map(aligned, [*sizes, len(self.spec["checks"]), 8 * len(table), ALIGNMENT]))


class _MirroredPaged(_Mirrored, PagedProgram):
    pass


class CudaDevice(CpuDevice):
    pages_on_demand = False
    packs_weights = False
    bound_program, paged_program = _Mirrored, _MirroredPaged

    def __init__(self, module: manifest.Module, code: np.ndarray, index: int | None) -> None:
        """`index` is the GPU's number, or None for the emulated GPU."""
        super().__init__(module, code)
        self.name = module["device"] + ("" if index is None else f":{index}")
        self._driver, self.survives_fork = driver_of(index), index is None

    def executor(self, threads: int) -> Executor:
        return GpuExecutor(self._code, self._driver, self._module)

    def zeros(self, size: int) -> OnGpu:
        memory = OnGpu(self._driver.allocate(size), 0, size)
        memory.clear()
        return memory

    def visible(self, size: int) -> Pinned:
        return Pinned.beside(self._driver, size)

    def spill(self, folder: PathLike | None) -> HostFirst:
        return HostFirst(folder)

    def adopted(self, storage: Storage) -> Storage:
        return Parked(storage, is_writable=False) if isinstance(storage, Memory) else storage

    def available(self) -> int:
        return self._driver.free_memory()

    def allocatable(self, most: int) -> int:
        return min(most, self.available())

    def attach_thread(self) -> None:
        self._driver.attach_thread()
