"""A program on a GPU. A run is an upload, a graph's launch, a download and a wait."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.devices.gpu.arrays import GpuArray
from firebrick.runtime.devices.gpu.calls import GpuExecutor
from firebrick.runtime.devices.gpu.driver import (
    WITHIN,
    Copy,
    CudaDriver,
    Pinned,
    Range,
)
from firebrick.runtime.devices.gpu.memory import OnGpu
from firebrick.runtime.devices.gpu.mirror import Mirror, Transfers
from firebrick.runtime.devices.gpu.places import Addresses, Places, Span, bridged
from firebrick.runtime.devices.gpu.results import Block, ResultPool
from firebrick.runtime.execution.bound_program import (
    BoundProgram,
    BoundSegments,
    PagedProgram,
    Storages,
)
from firebrick.runtime.execution.layout import Elsewhere, Layout
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.format.launches import BINDING_ALIGNMENT
from firebrick.runtime.format.storage import Resident
from firebrick.runtime.manifest import Table, aligned
from firebrick.runtime.system.iree import DeferredCall

_LOSS_FIRST = {"array": 0}


class GpuProgram(BoundProgram):
    """If any input is on the GPU, all results but a loss stay there, in a block of their own."""

    arena: OnGpu
    _executor: GpuExecutor

    def __init__(
        self,
        spec: manifest.Program,
        schedule: manifest.Schedule,
        arena: OnGpu,
        executor: GpuExecutor,
    ) -> None:
        super().__init__(spec, schedule, arena, executor)
        self._driver = arena.driver
        self._control_bytes = arena.start if "step" in spec else 0
        self._places = Places(spec, schedule, arena.address, self._control_bytes)
        self._pinned = Pinned(0, np.empty(0, np.uint8))
        self._pool = ResultPool(self._driver) if isinstance(self._driver, CudaDriver) else None
        # Which inputs are read on the GPU, or None if the results go to the host.
        self._on_gpu: tuple[bool, ...] | None = None
        self._block: Block | None = None
        self._offsets: dict[int, int] = {}  # of the outputs in the block, by those in the arena
        self._borrowed: Addresses = {}  # of the arrays that lie outside the arena
        self._before: list[Copy] = []
        self._after: list[Copy] = []
        self._dtypes = [np.dtype(slot["dtype"]) for slot in manifest.all_inputs(spec)]
        first = spec["result"].get("tuple", [None])[:1]
        self._has_loss = first == [_LOSS_FIRST] and not spec["outputs"][0]["shape"]

    def fill(self, arrays: Sequence[Any], seed: int, counter: int, loss_scale: float = 1.0) -> None:
        on_gpu, self._block = None, None
        if GpuArray in map(type, arrays):
            arrays = list(map(_usable, arrays, self._dtypes))
            on_gpu = tuple([type(array) is GpuArray for array in arrays])
        if on_gpu != self._on_gpu:
            self._is_laid_out = False
            self._by_shapes.clear()
            self._borrowed, self._before, self._after = {}, [], []
            self._on_gpu = on_gpu
        super().fill(arrays, seed, counter, loss_scale)
        self._places.table, self._places.addresses = self._layout.transfers[:2]
        if on_gpu:
            self._borrow(arrays)

    def run(self, storages: Storages, gradients: Any = None) -> None:
        launching = self._launching(self.segments(storages, gradients))
        self._finish(chain(self._uploading(), launching, self._downloading()))
        super().check()

    def bind_step(self, memories: Sequence[Resident], control: Resident) -> BoundSegments:
        """The control block lies beside the inputs and results, and travels with them."""
        there = self.arena.part(self._places.control.start, control.size)
        return super().bind_step([there if each is control else each for each in memories], there)

    def run_step(
        self, step: BoundSegments, control: np.ndarray, then: Iterable[DeferredCall]
    ) -> None:
        (up, down), self.is_outcome_lost = self._layout.transfers.control, False
        up[: control.size], launching = control, self._launching(step)
        self._finish(self._uploading())
        landing, awaited = (np.positive, down[: control.size], control), list[bool]()
        try:
            reading = (awaited.append, True), *self._downloading(), landing, (awaited.clear,)
            self._driver.run(chain(launching, reading, then))
        except (MemoryError, RuntimeError):
            # Only the control block can tell whether the update has begun. If no more than reading
            # it has failed, the step is whole.
            self.is_outcome_lost = True
            self._finish(chain(self._downloading(), [landing], then if awaited else ()))
            self.is_outcome_lost = False
            if not awaited:
                raise

    def commit(self, written: Storages) -> list[DeferredCall]:
        """Nothing waits for it, unless it reads an array that the caller may change afterwards."""
        calls = super().commit(written)
        bound = (self._executor.movable_arrays(call) for _, call in calls)
        if self._borrowed and any(each & self._borrowed.keys() for each in bound):
            return [*calls, *self._driver.waiting]
        return calls

    def outputs(self) -> list[Any]:
        if not self._on_gpu:
            return super().outputs()
        assert self._pool
        outputs = self._on_the_gpu()
        if self._has_loss:
            outputs[0] = GpuArray(self._pool.driver, None, 0, (), outputs[0].dtype).beside(
                outputs[0]
            )
        return outputs

    def loss_and_aux(self) -> tuple[float, Any]:
        if not self._on_gpu:
            return super().loss_and_aux()
        loss, aux = assemble(self.spec["result"], self._on_the_gpu())
        return loss.item(), aux

    def _further(self) -> list[Any]:
        return [self._places]

    def _launching(self, segments: BoundSegments) -> list[DeferredCall]:
        return self._executor.together([call for _, call in segments[self.threaded]])

    def _uploading(self) -> list[DeferredCall]:
        calls = self._layout.transfers.uploading()
        return calls + self._driver.copier(self._before)() if self._before else calls

    def _downloading(self) -> list[DeferredCall]:
        calls = self._layout.transfers.downloading()
        calls += self._driver.copier(self._after)() if self._after else ()
        return [
            *calls,
            *(self._pool.waiting() if self._pool and self._on_gpu else self._driver.waiting),
        ]

    def _finish(self, calls: Iterable[DeferredCall]) -> None:
        """After a failure, nothing may be left in the queue that uses the mirror or an input."""
        try:
            self._driver.run(calls)
        except (MemoryError, RuntimeError):
            with suppress(RuntimeError):
                self._driver.run(self._driver.waiting)
            raise

    def _borrow(self, arrays: Sequence[Any]) -> None:
        """Binds the kernels to the caller's arrays and to a new block, or else plans copies."""
        assert self._pool
        places, borrowed, before, after = self._places, {}, [], []
        for offset, array in zip(self._schedule["inputs"], arrays, strict=True):
            if type(array) is GpuArray and array.size:
                if places.is_movable and not array.address % BINDING_ALIGNMENT:
                    borrowed[offset] = array.address
                else:
                    before.append(
                        Copy(WITHIN, places.addresses[offset], array.address, array.nbytes)
                    )
        pairs = zip(self._schedule["outputs"], self._layout.outputs, strict=True)
        sizes: dict[int, int] = {}
        for offset, view in pairs:
            if type(view) is Elsewhere:
                sizes[offset] = max(view.nbytes, sizes.get(offset, 0))
        if sizes:
            self._block = self._pool.take(sum(aligned(max(n, 1)) for n in sizes.values()))
            address = self._block.memory.address
        for offset, size in sizes.items():
            self._offsets[offset] = address
            if places.is_movable and size:
                borrowed[offset] = address
            elif size:
                after.append(Copy(WITHIN, address, places.addresses[offset], size))
            address += aligned(max(size, 1))
        self._borrowed, self._before, self._after = borrowed, before, after
        places.addresses = places.addresses | borrowed

    def _on_the_gpu(self) -> list[Any]:
        assert self._pool
        return [
            GpuArray(self._pool.driver, self._block, self._offsets[offset], *view)
            if type(view) is Elsewhere
            else view.copy()
            for offset, view in zip(self._schedule["outputs"], self._layout.outputs, strict=True)
        ]

    def _lay_out(self, table: Table) -> Layout:
        """Pinned memory is scarce, so it grows with the calls and not to their bound."""
        driver, places = self._driver, self._places
        inputs, outputs = self._staying()
        homes, mirror = places.homes(table), self._mirror(table, inputs, outputs)
        if mirror.size > self._pinned.data.size:
            most = self._mirror(manifest.table_at(self.spec, "max"), inputs, outputs).size
            self._by_shapes.clear()
            self._pinned = driver.pinned(max(mirror.size, min(2 * self._pinned.data.size, most)))
        pinned = self._pinned

        def reach(offset: int, size: int, is_input: bool) -> np.ndarray:
            return mirror.view(pinned, homes[offset], size, is_input) if size else pinned.data[:0]

        copiers = mirror.uploading(driver, pinned), mirror.downloading(driver, pinned)
        control = [reach(*places.control, is_input) for is_input in (True, False)]
        layout = self._layouts.at(table, reach, inputs, outputs)
        return layout._replace(transfers=Transfers(table, homes, *copiers, control))

    def _staying(self) -> tuple[Collection[int], Collection[int]]:
        """The numbers of the inputs and of the outputs that do not go through the host."""
        if not self._on_gpu:
            return (), ()
        inputs = [number for number, stays in enumerate(self._on_gpu) if stays]
        return inputs, range(self._has_loss, len(self.spec["outputs"]))

    def _mirror(self, table: Table, inputs: Collection[int], outputs: Collection[int]) -> Mirror:
        homes, control = self._places.homes(table), self._places.control
        up, down = (
            bridged(Span(homes[offset], size) for offset, size in [*spans, control] if size)
            for spans in self._places.spans(table, inputs, outputs)
        )
        return Mirror(up, down)

    def _poison(self, table: Table) -> None:
        super()._poison(table)
        moved = self._schedule.get("host_size", 0)
        self._driver.fill(
            Range(self.arena.address - self._control_bytes, self._control_bytes + moved), 0xFF
        )
        self._driver.run(self._driver.waiting)
        self._pinned.data[:] = 0xFF


class PagedGpuProgram(GpuProgram, PagedProgram):
    """Its segments are launched one by one, between the copies that page their weights."""

    def run(self, storages: Storages, gradients: Any = None) -> None:
        self._finish(self._uploading())
        try:
            PagedProgram.run(self, storages, gradients)
        except BaseException:
            with suppress(RuntimeError):
                self._driver.run(self._driver.waiting)
            raise

    def check(self) -> None:
        self._finish(self._downloading())
        super().check()


def _usable(array: Any, dtype: np.dtype) -> Any:
    """An array that kernels cannot read as it is goes through the host, which converts it."""
    if type(array) is not GpuArray or (array.is_dense and array.dtype == dtype):
        return array
    return np.asarray(array)
