"""A program on a GPU. A run is an upload, a graph's launch, a download and a wait."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.devices.gpu.arrays import GpuArray
from firebrick.runtime.devices.gpu.calls import GpuExecutor
from firebrick.runtime.devices.gpu.driver import (
    DOWNLOAD,
    UPLOAD,
    WITHIN,
    Copy,
    CudaDriver,
    Pinned,
    Range,
)
from firebrick.runtime.devices.gpu.memory import OnGpu
from firebrick.runtime.devices.gpu.places import Places, Span, bridged
from firebrick.runtime.devices.gpu.results import Block, ResultPool
from firebrick.runtime.execution.bound_program import (
    BoundProgram,
    BoundSegments,
    PagedProgram,
    Storages,
)
from firebrick.runtime.execution.layout import SCALED_KEY, Elsewhere, Layout
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.format.launches import BINDING_ALIGNMENT
from firebrick.runtime.format.storage import Resident
from firebrick.runtime.manifest import Table, aligned, byte_size
from firebrick.runtime.system.iree import DeferredCall

_LOSS_FIRST = {"array": 0}


class _Transfers(NamedTuple):
    """How the calls of one shape reach the mirror."""

    table: Table
    uploading: Callable[[], list[DeferredCall]]
    downloading: Callable[[], list[DeferredCall]]
    control: tuple[np.ndarray, ...]  # the control block on its way up, and on its way down


class GpuProgram(BoundProgram):
    """Python cannot reach the arena, so what the host gives and takes has a pinned mirror.

    If any input is on the GPU, the results stay there, in a block of their own. A loss never does.
    """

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
        self._mirror = Pinned(0, np.empty(0, np.uint8))
        self._pool = ResultPool(self._driver) if isinstance(self._driver, CudaDriver) else None
        # Which inputs are read on the GPU, or None if the results go to the host.
        self._on_gpu: tuple[bool, ...] | None = None
        self._block: Block | None = None
        self._offsets: dict[int, int] = {}  # of the outputs in the block, by those in the arena
        self._before: list[Copy] = []
        self._after: list[Copy] = []
        first = spec["result"].get("tuple", [None])[:1]
        self._has_loss = first == [_LOSS_FIRST] and not spec["outputs"][0]["shape"]

    def fill(self, arrays: Sequence[Any], seed: int, counter: int, loss_scale: float = 1.0) -> None:
        on_gpu, self._block = None, None
        if GpuArray in map(type, arrays):
            slots = zip(arrays, manifest.all_inputs(self.spec), strict=True)
            arrays = [_usable(array, np.dtype(slot["dtype"])) for array, slot in slots]
            on_gpu = tuple([type(array) is GpuArray for array in arrays])
        if on_gpu != self._on_gpu:
            self._is_laid_out = False
            self._by_shapes.clear()
            self._places.borrowed, self._before, self._after = {}, [], []
            self._on_gpu = on_gpu
        super().fill(arrays, seed, counter, loss_scale)
        self._places.table = self._layout.transfers.table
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
        up, down = self._layout.transfers.control
        up[: control.size], launching = control, self._launching(step)
        landing = np.positive, down[: control.size], control
        self._finish(self._uploading())
        try:
            self._finish(chain(launching, self._downloading(), [landing], then))
        except (MemoryError, RuntimeError):
            # Only the control block can tell whether the update has begun.
            self.is_outcome_lost = True
            self._driver.run([*self._downloading(), landing])
            self.is_outcome_lost = False
            raise

    def commit(self, written: Storages) -> list[DeferredCall]:
        """A commit may read the caller's arrays, which are the caller's again once it returns."""
        calls = super().commit(written)
        return [*calls, *self._driver.waiting] if self._on_gpu else calls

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
        if self._pool and self._on_gpu:
            return [*calls, *self._driver.copier(self._after)(), *self._pool.waiting()]
        return [*calls, *self._driver.waiting]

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
                    before.append(Copy(WITHIN, places.home(offset), array.address, array.nbytes))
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
            else:
                after.append(Copy(WITHIN, address, places.home(offset), size))
            address += aligned(max(size, 1))
        places.borrowed, self._before, self._after = borrowed, before, after

    def _on_the_gpu(self) -> list[Any]:
        assert self._pool
        return [
            GpuArray(self._pool.driver, self._block, self._offsets[offset], *view)
            if type(view) is Elsewhere
            else view.copy()
            for offset, view in zip(self._schedule["outputs"], self._layout.outputs, strict=True)
        ]

    def _lay_out(self, table: Table) -> Layout:
        """Pinned memory is scarce, so the mirror grows with the calls and not to their bound."""
        spans = self._spans(table)
        up, down = map(bridged, spans)
        if (size := sum(aligned(span.size) for span in up + down)) > self._mirror.data.size:
            most = self._spans(manifest.table_at(self.spec, "max"))
            room = min(2 * self._mirror.data.size, sum(x.size for each in most for x in each))
            self._by_shapes.clear()
            self._mirror = self._driver.pinned(max(size, room))
            self._mirror.data[:] = 0xFF if self.poisons else 0
        mirror, starts = self._mirror, [0]
        for span in up + down:
            starts.append(starts[-1] + aligned(span.size))

        def reach(offset: int, size: int, is_input: bool) -> np.ndarray:
            if not size:
                return mirror.data[:0]
            runs, first = (up, 0) if is_input else (down, len(up))
            address = self._places.home(offset)
            number = bisect.bisect(runs, address, key=lambda span: span.start) - 1
            start = starts[first + number] + address - runs[number].start
            return mirror.data[start : start + size]

        layout = self._layouts.at(table, reach, self._staying())
        hosts = [mirror.address + start for start in starts]
        uploads = [Copy(UPLOAD, x.start, at, x.size) for x, at in zip(up, hosts, strict=False)]
        downloads = [Copy(DOWNLOAD, at, *x) for x, at in zip(down, hosts[len(up) :], strict=False)]
        control = tuple(reach(*self._places.control, x) for x in (True, False))
        copiers = self._driver.copier(uploads), self._driver.copier(downloads)
        return layout._replace(transfers=_Transfers(table, *copiers, control))

    def _staying(self) -> set[tuple[bool, int]]:
        """(Whether it is an input, its number) of each array that does not go through the host."""
        if not self._on_gpu:
            return set()
        outputs = range(self._has_loss, len(self.spec["outputs"]))
        inputs = (number for number, stays in enumerate(self._on_gpu) if stays)
        return {(True, number) for number in inputs} | {(False, number) for number in outputs}

    def _spans(self, table: Table) -> tuple[list[Span], list[Span]]:
        """The addresses that a call uploads, and those that it downloads."""
        spec, schedule, home, staying = (
            self.spec,
            self._schedule,
            self._places.home,
            self._staying(),
        )
        control = Span(home(self._places.control.start), self._control_bytes)
        up = [control, Span(home(schedule.get("sizes", 0)), 8 * len(table))]
        up += [] if schedule["key"] is None else [Span(home(schedule["key"]), SCALED_KEY.size)]
        down = [control, Span(home(schedule["flags"]), len(spec["checks"]))]
        for spans, offsets, tensors in (
            (up, schedule["inputs"], manifest.all_inputs(spec)),
            (down, schedule["outputs"], spec["outputs"]),
        ):
            for number, (offset, tensor) in enumerate(zip(offsets, tensors, strict=True)):
                if (spans is up, number) not in staying:
                    spans.append(Span(home(offset), byte_size(tensor, table)))
        return up, down

    def _poison(self, table: Table) -> None:
        super()._poison(table)
        moved = self._schedule.get("host_size", 0)
        self._driver.fill(
            Range(self.arena.address - self._control_bytes, self._control_bytes + moved), 0xFF
        )
        self._driver.run(self._driver.waiting)
        self._mirror.data[:] = 0xFF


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
