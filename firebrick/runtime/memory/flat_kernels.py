"""Elementwise kernels over whole buckets: the squared norm, the sum and the optimizers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from typing import NamedTuple

import numpy as np

from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.execution.bound_program import Bindings
from firebrick.runtime.format.encodings import COEFFICIENTS, SQUARES, Density, density
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.manifest import BLOCK_ELEMENTS, Manifest, aligned, chunk_ranges, element_type
from firebrick.runtime.memory.ladder import STAGED_ELEMENTS, STAGED_OPERANDS
from firebrick.runtime.system.iree import DeferredCall, Executor
from firebrick.runtime.system.threads import Helpers, run_uninterrupted

THREADED_FROM_ELEMENTS = 4 * BLOCK_ELEMENTS


class _Operand(NamedTuple):
    storage: Storage
    density: Density
    is_written: bool


class StagingArea(NamedTuple):
    """One thread's executor, and the memory that it reads pieces of paged operands into."""

    executor: Executor
    operands: list[Resident]

    @staticmethod
    def of(device: CpuDevice, size: int) -> "StagingArea":
        executor = device.executor(1)
        executor.start()
        return StagingArea(executor, [device.zeros(size) for _ in range(STAGED_OPERANDS)])


class _Bucket:
    """The small operands of one bucket's kernels, and its calls that have been bound."""

    def __init__(self, manifest: Manifest, index: int, device: CpuDevice) -> None:
        bucket = manifest["spans"][index]
        self.dtype = element_type(bucket)
        self.name, self.elements = self.dtype.name, bucket["size"] // self.dtype.itemsize
        size = SQUARES.bytes_for(self.elements)
        memory = device.visible(COEFFICIENTS.size + aligned(size))
        self.coefficients = memory.part(0, COEFFICIENTS.size)
        self.squares = memory.part(COEFFICIENTS.size, size)
        self.squares_view = self.squares.data.view(np.float64).data
        self.coefficients_view = self.coefficients.data.data
        self.bound: dict[str, Bindings] = defaultdict(Bindings)


class FlatKernels:
    """Binds the kernels to one workspace's storages, which may be resident or paged."""

    def __init__(
        self,
        manifest: Manifest,
        device: CpuDevice,
        executor: Executor,
        areas: list[StagingArea],
        helpers: Helpers | None,
    ) -> None:
        self._manifest, self._device, self._executor = manifest, device, executor
        self._areas, self._helpers = areas, helpers
        self._buckets: dict[int, _Bucket] = {}

    def dtype(self, index: int) -> np.dtype:
        return self._bucket(index).dtype

    def squared_norm(self, index: int, gradient: Storage) -> float:
        calls, squares = self.squaring(index, gradient)
        run_uninterrupted(calls)
        return sum(squares)

    def squaring(self, index: int, gradient: Storage) -> tuple[list[DeferredCall], memoryview]:
        """The calls that sum each block's squares, and where they put those sums."""
        bucket = self._bucket(index)
        function = f"squares_{bucket.name}"
        if (calls := bucket.bound[function].get((gradient.serial, bucket.squares.serial))) is None:
            operands = [(gradient, density(bucket.dtype), False), (bucket.squares, SQUARES, True)]
            calls = self._calls(bucket, function, operands)
        return calls, bucket.squares_view

    def coefficients(self, index: int) -> memoryview:
        """The memory that this bucket's kernels read their coefficients from."""
        return self._bucket(index).coefficients_view

    def add(
        self, index: int, total: Storage, term: Storage, factor: float = 1.0
    ) -> list[DeferredCall]:
        """The calls that add `factor * term` to `total`.

        Make them before asking for more of this bucket's calls, which overwrite its coefficients.
        """
        function = f"add_{self._bucket(index).name}"
        self.coefficients(index).cast("d")[0] = factor
        return self.update(index, function, term, [total])

    def update(
        self, index: int, function: str, gradient: Storage, changed: Sequence[Storage]
    ) -> list[DeferredCall]:
        """The calls that run `function` on the gradient, and write the `changed` storages."""
        bucket = self._bucket(index)
        key = (
            bucket.coefficients.serial,
            gradient.serial,
            *[storage.serial for storage in changed],
        )
        if (calls := bucket.bound[function].get(key)) is not None:
            return calls
        operands = [
            (bucket.coefficients, COEFFICIENTS, False),
            (gradient, density(bucket.dtype), False),
        ]
        operands += [
            (storage, density(bucket.dtype, storage.encoding), True) for storage in changed
        ]
        return self._calls(bucket, function, operands)

    def _bucket(self, index: int) -> _Bucket:
        if index not in self._buckets:
            self._buckets[index] = _Bucket(self._manifest, index, self._device)
        return self._buckets[index]

    def _calls(self, bucket: _Bucket, function: str, given: Sequence[tuple]) -> list[DeferredCall]:
        operands = [_Operand(*each) for each in given]
        if not all(isinstance(each.storage, Resident) for each in operands):
            return [(self._run_paged, bucket, function, operands)]
        calls = []
        step = self._manifest["chunk_size"] // bucket.dtype.itemsize
        for start, stop in chunk_ranges(bucket.elements, step):
            buffers = [each.storage.buffer(*_extent(each, start, stop)) for each in operands]  # type: ignore[attr-defined]
            threaded = stop - start >= THREADED_FROM_ELEMENTS
            calls.append(
                self._executor.prepare(function, [*buffers, stop - start, start], threaded)
            )
        return bucket.bound[function].keep(tuple(each.storage.serial for each in operands), calls)

    def _run_paged(self, bucket: _Bucket, function: str, operands: Sequence[_Operand]) -> None:
        """Run a kernel on paged operands. Each thread reads, computes and writes whole pieces."""
        assert self._helpers
        pieces = iter(chunk_ranges(bucket.elements, STAGED_ELEMENTS))
        first, *others = self._areas[: -(-bucket.elements // STAGED_ELEMENTS)]
        jobs = [
            self._helpers.start(_run_pieces, area, function, operands, pieces) for area in others
        ]
        try:
            _run_pieces(first, function, operands, pieces)
        finally:
            wait(jobs)
        for job in jobs:
            job.result()


def _run_pieces(
    area: StagingArea,
    function: str,
    operands: Sequence[_Operand],
    pieces: Iterator[tuple[int, int]],
) -> None:
    """Take pieces from the iterator that the threads share, and run the kernel on each."""
    for start, stop in pieces:
        buffers, results, free = [], [], iter(area.operands)
        for operand in operands:
            at, size = _extent(operand, start, stop)
            if isinstance(operand.storage, Resident) and at == aligned(at):
                buffers.append(operand.storage.buffer(at, size))
                continue
            memory = next(free)
            memory.fetch(0, operand.storage, at, size)
            buffers.append(memory.buffer(0, size))
            if operand.is_written:
                results.append((memory, operand.storage, at, size))
        invoke, *arguments = area.executor.prepare(function, [*buffers, stop - start, start], False)
        invoke(*arguments)
        for memory, storage, at, size in results:
            memory.send(0, storage, at, size)


def _extent(operand: _Operand, start: int, stop: int) -> tuple[int, int]:
    """The offset and size in bytes of an operand's elements from `start` to `stop`."""
    elements, size = operand.density
    return start // elements * size, operand.density.bytes_for(stop - start)
