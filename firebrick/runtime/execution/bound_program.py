"""Running one program in one workspace: inputs in, segments, checks, outputs out."""

import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import IndexRangeError, InputError
from firebrick.runtime.execution.prefetch import SegmentTransfers, Transfer, WindowPlan
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.format.arrays import cast
from firebrick.runtime.format.storage import Mapped, Memory, Resident, Storage
from firebrick.runtime.manifest import ARENA, GRADIENT, STATE, Segment, byte_size
from firebrick.runtime.system.interrupts import stop_if_interrupted
from firebrick.runtime.system.iree import DeferredCall, Executor
from firebrick.runtime.system.threads import Helpers

_KEY = struct.Struct("<QQ")
_SCALED_KEY = struct.Struct("<QQd")
_KEPT_BINDINGS = 3

Storages = Mapping[Any, Storage]
Sink = Callable[[int, Resident], Callable[[], None] | None]
"""Takes a bucket's whole gradient in the window. It may return a job to do in the background."""


class Bindings(dict[Any, list[DeferredCall]]):
    """The latest few lists of bound calls, by the serial numbers of their storages."""

    def keep(self, key: Any, calls: list[DeferredCall]) -> list[DeferredCall]:
        if len(self) >= _KEPT_BINDINGS:
            del self[next(iter(self))]
        self[key] = calls
        return calls


class BoundProgram:
    """A program whose segments are bound to a workspace's buffers. `fill` it, and then `run` it.

    A run reads the state, and writes only the arena and the gradients. `commit` changes the state.
    """

    def __init__(
        self,
        spec: manifest.Program,
        schedule: manifest.Schedule,
        arena: Resident,
        executor: Executor,
    ) -> None:
        self.spec, self._schedule, self._arena, self._executor = spec, schedule, arena, executor
        self._inputs = self._views(manifest.all_inputs(spec), schedule["inputs"], is_input=True)
        self._outputs = self._views(spec["outputs"], schedule["outputs"], is_input=False)
        self._flags = self._bytes(schedule["flags"], len(spec["checks"]), is_input=False).data
        key, self._is_scaled = schedule["key"], spec["scales_loss"]
        size = (_SCALED_KEY if self._is_scaled else _KEY).size
        self._key = None if key is None else self._bytes(key, size, is_input=True).data
        self._maps: dict[Any, np.ndarray] = {}  # keeps files mapped for as long as the calls last
        self._bound, self._commits = Bindings(), Bindings()

    def fill(
        self, arrays: Sequence[np.ndarray], seed: int, counter: int, loss_scale: float = 1.0
    ) -> None:
        """Copies the inputs and the random key into the arena."""
        for number, view in enumerate(self._inputs):
            if (array := arrays[number]).dtype is not view.dtype:
                array = cast(array, view.dtype, manifest.all_inputs(self.spec)[number]["name"])
            view[...] = array
        if self._key is not None and self._is_scaled:
            _SCALED_KEY.pack_into(self._key, 0, seed, counter, loss_scale)
        elif self._key is not None:
            _KEY.pack_into(self._key, 0, seed, counter)

    def run(self, storages: Storages, gradients: Any = None) -> None:
        """`gradients` has a storage for each bucket. A `PagedProgram` takes a `Sink` instead."""
        for invoke, function, arguments, results in self.calls(storages, gradients):
            invoke(function, arguments, results)
        self.check()

    def calls(self, storages: Storages, gradients: Any) -> list[DeferredCall]:
        serials = [storages[bucket].serial for bucket in self.spec["reads"]]
        serials += [gradients[bucket].serial for bucket in self.spec["gradients"]]
        if (calls := self._bound.get(key := tuple(serials))) is None:
            places = {STATE: storages, GRADIENT: gradients}
            calls = [self._bind(each, places) for each in manifest.fastest_segments(self._schedule)]
            self._bound.keep(key, calls)
        return calls

    def check(self) -> None:
        """Raises for the first of the program's run-time checks that the last run failed."""
        if any(self._flags):
            check = self.spec["checks"][list(self._flags).index(1)]
            raise (IndexRangeError if check["is_index"] else InputError)(check["message"])

    def outputs(self) -> list[np.ndarray]:
        return [output.copy() for output in self._outputs]

    def result(self) -> Any:
        return assemble(self.spec["result"], self.outputs())

    def loss_and_aux(self) -> tuple[float, Any]:
        aux = self.spec["result"]["tuple"][1]
        return self._outputs[0].item(), aux["constant"] if "constant" in aux else self.result()[1]

    def commit(self, written: Storages) -> list[DeferredCall]:
        """The calls that write the last run's new buffer values into these storages."""
        key = tuple([storage.serial for storage in written.values()])
        if (calls := self._commits.get(key)) is None:
            calls = [self._bind(segment, {STATE: written}) for segment in self._schedule["commit"]]
            self._commits.keep(key, calls)
        return calls

    def _views(
        self, kinds: list[manifest.Tensor], offsets: list[int], *, is_input: bool
    ) -> list[np.ndarray]:
        return [
            np.ndarray(
                kind["shape"], kind["dtype"], self._bytes(at, byte_size(kind), is_input=is_input)
            )
            for kind, at in zip(kinds, offsets, strict=True)
        ]

    def _bytes(self, start: int, size: int, *, is_input: bool) -> np.ndarray:
        """Where Python writes or reads that part of the arena."""
        assert isinstance(self._arena, Memory)
        return self._arena.data[start : start + size]

    def _bind(
        self, segment: Segment, places: Mapping[str, Any], moved: Mapping[int, Any] | None = None
    ) -> DeferredCall:
        """`moved` has the (memory, offset) of arguments that are not where the manifest says."""
        buffers = []
        for number, (kind, bucket, start, size) in enumerate(segment["arguments"]):
            if moved and number in moved:
                memory, start = moved[number]
            else:
                memory = self._arena if kind == ARENA else places[kind][bucket]
            if isinstance(memory, Mapped):
                self._maps[memory.file] = memory.data
            buffers.append(memory.buffer(start, size))
        return self._executor.prepare(segment["function"], buffers)


class PagedProgram(BoundProgram):
    """Paged weights and all gradients pass through a window of memory; see `prefetch`."""

    def page_through(
        self,
        plan: WindowPlan,
        window: Resident,
        buckets: Sequence[manifest.Bucket],
        helpers: Helpers,
    ) -> None:
        self._transfers, self._window, self._helpers = plan.transfers, window, helpers
        paged = {read.bucket for moves in plan.transfers for read in moves.reads}
        self._resident = [bucket for bucket in self.spec["reads"] if bucket not in paged]
        opened = [each for moves in plan.transfers for each in moves.opened]
        self.gradients = {each.bucket: window.part(each.at, each.size) for each in opened}
        self._padding = {bucket: _padding(buckets[bucket]) for bucket in self.gradients}

    def run(self, storages: Storages, gradients: Any = None) -> None:
        jobs: dict[int, list[Future[Any]]] = defaultdict(list)
        try:
            for time, (moves, call) in enumerate(
                zip(self._transfers, self._calls(storages), strict=True)
            ):
                stop_if_interrupted()
                for job in jobs[time]:
                    job.result()
                for due in sorted({read.due for read in moves.reads}, reverse=True):
                    read = partial(self._read, storages, [r for r in moves.reads if r.due == due])
                    read() if due == time else jobs[due].append(self._helpers.start(read))
                self._run_segment(moves, call, gradients, jobs)
            for job in (job for each in jobs.values() for job in each):
                job.result()
        finally:
            wait([job for each in jobs.values() for job in each])
        self.check()

    def outputs(self) -> list[np.ndarray]:
        size = min(self._window.size, sum(map(byte_size, self.spec["outputs"])))
        if size > 1 << 20:
            self._window.part(0, size).release()
        return super().outputs()

    def _run_segment(
        self,
        moves: SegmentTransfers,
        call: DeferredCall,
        sink: Sink,
        jobs: dict[int, list[Future[Any]]],
    ) -> None:
        for each in moves.opened:
            self.gradients[each.bucket].clear(only=self._padding[each.bucket])
        invoke, *arguments = call
        invoke(*arguments)
        for each in moves.finished:
            if job := sink(each.bucket, self.gradients[each.bucket]):
                jobs[each.due].append(self._helpers.start(job))

    def _read(self, storages: Storages, reads: Sequence[Transfer]) -> None:
        for bucket, start, size, at, _ in reads:
            self._window.fetch(at, storages[bucket], start, size)

    def _calls(self, storages: Storages) -> list[DeferredCall]:
        key = tuple([storages[bucket].serial for bucket in self._resident])
        if (calls := self._bound.get(key)) is None:
            calls = []
            for segment, moves in zip(self._schedule["segments"], self._transfers, strict=True):
                moved = {number: (self._window, at) for number, at in moves.arguments.items()}
                calls.append(self._bind(segment, {STATE: storages}, moved))
            self._bound.keep(key, calls)
        return calls


def _padding(bucket: manifest.Bucket) -> np.ndarray:
    """The bytes between a bucket's tensors, which the norm and the update also run over."""
    starts = [slot["offset"] + byte_size(slot) for slot in bucket["tensors"]]
    stops = [slot["offset"] for slot in bucket["tensors"][1:]] + [bucket["size"]]
    return np.concatenate(list(map(np.arange, starts, stops)))
