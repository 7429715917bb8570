"""Elementwise kernels over whole buckets: the squared norm, the sum and the optimizers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from functools import cached_property
from typing import NamedTuple

import numpy as np

from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.execution.bound_program import Bindings
from firebrick.runtime.format.encodings import COEFFICIENTS, SQUARES, Density, density, whole
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.manifest import (
    BLOCK_ELEMENTS,
    Bucket,
    Manifest,
    aligned,
    chunk_ranges,
    element_type,
)
from firebrick.runtime.memory.ladder import STAGED_ELEMENTS
from firebrick.runtime.optimizers import SCALE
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
    def of(device: CpuDevice, size: int, operands: int) -> "StagingArea":
        return StagingArea(device.executor(1), [device.zeros(size) for _ in range(operands)])


class _Bucket:
    """One bucket's part of the sums of squares, and its calls that have been bound."""

    def __init__(self, bucket: Bucket, squares: Resident) -> None:
        self.dtype, self.squares = element_type(bucket), squares
        self.name, self.elements = self.dtype.name, bucket["size"] // self.dtype.itemsize
        self.factor: Resident | None = None  # of a sum
        self.bound: dict[str, Bindings] = defaultdict(Bindings)


def squares_layout(manifest: Manifest) -> tuple[dict[int, tuple[int, int]], int]:
    """The (offset, size) in bytes of each trained bucket's sums of squares, and the total size."""
    trained = {x["span"] for each in manifest["objectives"].values() for x in each["updated"]}
    places, end = {}, 0
    for index in sorted(trained):
        bucket = manifest["spans"][index]
        size = SQUARES.bytes_for(bucket["size"] // element_type(bucket).itemsize)
        places[index], end = (end, size), end + aligned(size)
    return places, end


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
        self._places, self._squares_size = squares_layout(manifest)

    @cached_property
    def squares(self) -> Resident:
        """For each block of each trained bucket, the sum of its gradient's squares."""
        return self._device.zeros(self._squares_size)

    def dtype(self, index: int) -> np.dtype:
        return self._bucket(index).dtype

    def multiply(self, index: int, gradient: Storage, factor: float) -> None:
        if factor != 1:
            gradient.multiply(self.dtype(index), factor, self._executor)

    def square(self, index: int, gradient: Storage) -> None:
        """Fills in this bucket's part of `squares`."""
        bucket = self._bucket(index)
        operands = [(gradient, density(bucket.dtype), False), (bucket.squares, SQUARES, True)]
        run_uninterrupted(self._calls(bucket, f"squares_{bucket.name}", operands))

    def squared_norm(self, index: int) -> float:
        """That of the gradient which `square` last had, summed in the order that a step takes."""
        squares = self._bucket(index).squares
        squares.read(0, data := np.empty(squares.size, np.uint8))
        return float(data.view(np.float64).cumsum()[-1])

    def add(
        self, index: int, total: Storage, term: Storage, factor: float = 1.0
    ) -> list[DeferredCall]:
        """The calls that add `factor * term` to `total`. Make them before this bucket's next."""
        bucket = self._bucket(index)
        bucket.factor = bucket.factor or self._device.zeros(COEFFICIENTS.size)
        bucket.factor.write(8 * SCALE, np.array([factor], np.float64).view(np.uint8))
        return self.update(index, f"add_{bucket.name}", bucket.factor, term, [total])

    def update(
        self,
        index: int,
        function: str,
        coefficients: Resident,
        gradient: Storage,
        changed: Sequence[Storage],
    ) -> list[DeferredCall]:
        """The calls that run `function` on the gradient, and write the `changed` storages."""
        bucket = self._bucket(index)
        operands = [
            (coefficients, whole(coefficients.size), False),
            (gradient, density(bucket.dtype), False),
        ]
        operands += [
            (storage, density(bucket.dtype, storage.encoding), True) for storage in changed
        ]
        return self._calls(bucket, function, operands)

    def _bucket(self, index: int) -> _Bucket:
        if index not in self._buckets:
            squares = self.squares.part(*self._places[index])
            self._buckets[index] = _Bucket(self._manifest["spans"][index], squares)
        return self._buckets[index]

    def _calls(self, bucket: _Bucket, function: str, given: Sequence[tuple]) -> list[DeferredCall]:
        key = tuple([storage.serial for storage, _, _ in given])
        if (bound := bucket.bound[function].get(key)) is not None:
            return bound
        operands = [_Operand(*each) for each in given]
        if not all(isinstance(each.storage, Resident) for each in operands):
            for area in self._areas:  # or a failure to load would come in mid-update
                area.executor.load(function)
            return [(self._run_paged, bucket, function, operands)]
        calls = []
        step = self._manifest["chunk_size"] // bucket.dtype.itemsize
        for start, stop in chunk_ranges(bucket.elements, step):
            buffers = [each.storage.buffer(*each.density.extent(start, stop)) for each in operands]  # type: ignore[attr-defined]
            threaded = stop - start >= THREADED_FROM_ELEMENTS
            calls.append(
                self._executor.prepare(function, [*buffers, stop - start, start], threaded)
            )
        return bucket.bound[function].keep(key, calls)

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
            at, size = operand.density.extent(start, stop)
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
