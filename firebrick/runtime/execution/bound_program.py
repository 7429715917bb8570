"""Running one program in one workspace: inputs in, segments, checks, outputs out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import IndexRangeError, InputError
from firebrick.runtime.execution.layout import KEY, SCALED_KEY, Footprints, Layout, Layouts
from firebrick.runtime.execution.prefetch import SegmentTransfers, Transfer, WindowPlan
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.execution.shapes import InputShapes, Recent, Shape
from firebrick.runtime.format.arrays import cast
from firebrick.runtime.format.storage import PIECE, Mapped, Memory, Resident, Storage
from firebrick.runtime.manifest import (
    ARENA,
    GRADIENT,
    STATE,
    Segment,
    Table,
    byte_size,
    chunk_ranges,
)
from firebrick.runtime.system.interrupts import stop_if_interrupted
from firebrick.runtime.system.iree import DeferredCall, Executor
from firebrick.runtime.system.threads import Helpers, run_uninterrupted

_KEPT_BINDINGS = 3
_POISONED_MARGIN = 64 << 10

T = TypeVar("T")
Storages = Mapping[Any, Storage]
Sink = Callable[[int, Resident], Callable[[], None] | None]
"""Takes a bucket's whole gradient in the window. It may return a job to do in the background."""


class Bindings(dict[Any, Any]):
    """The latest few lists of bound calls, by the serial numbers of their storages."""

    def keep(self, key: Any, calls: T) -> T:
        if len(self) >= _KEPT_BINDINGS:
            del self[next(iter(self))]
        self[key] = calls
        return calls


class BoundSegments(dict[frozenset[str], list[DeferredCall]]):
    """Segments bound to their buffers, by the set of functions that run on the thread pool."""

    def __init__(self, executor: Executor, segments: list[tuple[str, list[Any]]]) -> None:
        self._executor, self._segments = executor, segments
        self._calls: dict[tuple[int, bool], DeferredCall] = {}
        if executor.threads == 1:
            # Nothing is left to choose.
            self.__missing__(frozenset())
            self._segments = []

    def __missing__(self, threaded: frozenset[str]) -> list[DeferredCall]:
        calls = []
        for number, (function, buffers) in enumerate(self._segments):
            if (key := (number, function in threaded)) not in self._calls:
                self._calls[key] = self._executor.prepare(function, buffers, key[1])
            calls.append(self._calls[key])
        self[threaded] = calls
        return calls


class BoundProgram:
    """A program whose segments are bound to a workspace's buffers. `fill` it, and then `run` it.

    A run reads the state, and writes only the arena and the gradients. `commit` changes the state.
    """

    poisons = False
    """Whether to fill the arena with NaN before each run, so that reading stale bytes shows."""
    threaded: frozenset[str]
    """The functions that repay the thread pool at the sizes of the latest `fill`."""
    is_outcome_lost = False
    """Whether a step has failed in such a way that its control block could not be read back."""
    _layout: Layout
    _is_laid_out = False  # for every call to come, as with fixed shapes

    def __init__(
        self,
        spec: manifest.Program,
        schedule: manifest.Schedule,
        arena: Resident,
        executor: Executor,
    ) -> None:
        self.spec, self._schedule, self.arena, self._executor = spec, schedule, arena, executor
        is_packed = "packed" in spec and schedule is spec["packed"]["schedule"]
        self._reads = (spec["packed"] if is_packed else spec)["reads"]
        self._shapes, self._layouts = InputShapes(spec), Layouts(spec, schedule)
        segments = schedule["segments"] + schedule["joined"] + schedule["commit"]
        self._functions = {segment["function"] for segment in segments}
        self._functions |= {spec["step"]["function"]} if "step" in spec else set()
        self._by_shapes = Recent()
        self._is_scaled = spec["scales_loss"]
        self._maps: dict[Any, np.ndarray] = {}  # keeps files mapped for as long as the calls last
        self._bound, self._commits = Bindings(), Bindings()

    def fill(
        self, arrays: Sequence[np.ndarray], seed: int, counter: int, loss_scale: float = 1.0
    ) -> None:
        """Copies the inputs, their sizes and the random key into the arena."""
        if not self._is_laid_out:
            shapes = tuple([array.shape for array in arrays])
            self._layout, self.threaded = self._by_shapes.get(shapes) or self._resize(shapes)
            if self.poisons:
                self._poison(self._shapes.table(shapes))
            self._is_laid_out = not (self.poisons or self.spec.get("dims"))
        inputs, _, _, key, sizes, table, _ = self._layout
        for number, view in enumerate(inputs):
            if (array := arrays[number]).dtype is not view.dtype:
                array = cast(array, view.dtype, manifest.all_inputs(self.spec)[number]["name"])
            view[...] = array
        if sizes is not None:
            sizes[:] = table
        if key is not None and self._is_scaled:
            SCALED_KEY.pack_into(key, 0, seed, counter, loss_scale)
        elif key is not None:
            KEY.pack_into(key, 0, seed, counter)

    def run(self, storages: Storages, gradients: Any = None) -> None:
        """`gradients` has a storage for each bucket. A `PagedProgram` takes a `Sink` instead."""
        for invoke, function, arguments, results in self.segments(storages, gradients)[
            self.threaded
        ]:
            invoke(function, arguments, results)
        self.check()

    def segments(self, storages: Storages, gradients: Any) -> BoundSegments:
        serials = [storages[bucket].serial for bucket in self._reads]
        serials += [gradients[bucket].serial for bucket in self.spec["gradients"]]
        if (calls := self._bound.get(key := tuple(serials))) is None:
            places = {STATE: storages, GRADIENT: gradients}
            calls = self._bound.keep(
                key, self._bind(manifest.fastest_segments(self._schedule), places)
            )
        return calls

    def check(self) -> None:
        """Raises for the first of the program's run-time checks that the last run failed."""
        if any(flags := self._layout.flags):
            check = self.spec["checks"][list(flags).index(1)]
            raise (IndexRangeError if check["is_index"] else InputError)(check["message"])

    def outputs(self) -> list[np.ndarray]:
        return [output.copy() for output in self._layout.outputs]

    def result(self) -> Any:
        return assemble(self.spec["result"], self.outputs())

    def loss_and_aux(self) -> tuple[float, Any]:
        aux = self.spec["result"]["tuple"][1]
        loss = self._layout.outputs[0].item()
        return loss, aux["constant"] if "constant" in aux else self.result()[1]

    def commit(self, written: Storages) -> list[DeferredCall]:
        """The calls that write the last run's new buffer values into these storages."""
        return self.commits(written)[self.threaded]

    def commits(self, written: Storages) -> BoundSegments:
        key = tuple([storage.serial for storage in written.values()])
        if (calls := self._commits.get(key)) is None:
            calls = self._commits.keep(key, self._bind(self._schedule["commit"], {STATE: written}))
        return calls

    def bind_step(self, memories: Sequence[Resident], control: Resident) -> BoundSegments:
        """The call of the program's `step`, on the whole of each of these. One is `control`."""
        function = self.spec["step"]["function"]
        buffers = [self._buffer(each, 0, each.size) for each in memories]
        return BoundSegments(self._executor, [(function, buffers + self._further())])

    def run_step(
        self, step: BoundSegments, control: np.ndarray, then: Iterable[DeferredCall]
    ) -> None:
        """Makes the calls of `then` straight after the step. `control` is the host's view of it."""
        run_uninterrupted(chain(step[self.threaded], then))

    def _resize(self, shapes: tuple[Shape, ...]) -> tuple[Layout, frozenset[str]]:
        table = self._shapes.table(shapes)
        sized = self._lay_out(table), self._executor.threaded(self._functions, table)
        self._by_shapes.keep(shapes, sized)
        return sized

    def _lay_out(self, table: Table) -> Layout:
        arena = self.arena
        assert isinstance(arena, Memory)
        return self._layouts.at(table, lambda start, size, _: arena.data[start : start + size])

    def _poison(self, table: Table) -> None:
        """Covers what the call may touch, and a margin in which a kernel might overrun."""
        ones = np.full(PIECE, 0xFF, np.uint8)
        for start, stop in Footprints(self._schedule).at(table).tolist():
            size = min(stop + _POISONED_MARGIN, self.arena.size) - start
            for first, last in chunk_ranges(size, PIECE):
                self.arena.write(start + first, ones[: last - first])

    def _bind(
        self,
        segments: Sequence[Segment],
        places: Mapping[str, Any],
        moved: Mapping[tuple[int, int], tuple[Resident, int]] | None = None,
    ) -> BoundSegments:
        """`moved` has the (memory, offset) of arguments that are not where the manifest says.

        Its keys are the numbers of a segment and of an argument.
        """
        bound = []
        for time, segment in enumerate(segments):
            buffers = []
            for number, (kind, bucket, start, size) in enumerate(segment["arguments"]):
                if moved and (time, number) in moved:
                    memory, start = moved[time, number]
                else:
                    memory = self.arena if kind == ARENA else places[kind][bucket]
                buffers.append(self._buffer(memory, start, size))
            bound.append((segment["function"], buffers + self._further()))
        return BoundSegments(self._executor, bound)

    def _buffer(self, memory: Resident, start: int, size: int) -> Any:
        if isinstance(memory, Mapped):
            self._maps[memory.file] = memory.data
        return memory.buffer(start, size)

    def _further(self) -> list[Any]:
        """What a function takes on this device, after the buffers that the manifest lists."""
        return []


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
        size = min(self._window.size, sum(output.nbytes for output in self._layout.outputs))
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
            moved = {
                (time, number): (self._window, at)
                for time, moves in enumerate(self._transfers)
                for number, at in moves.arguments.items()
            }
            calls = self._bind(self._schedule["segments"], {STATE: storages}, moved)
            self._bound.keep(key, calls)
        return calls[self.threaded]


def _padding(bucket: manifest.Bucket) -> np.ndarray:
    """The bytes between a bucket's tensors, which the norm and the update also run over."""
    starts = [slot["offset"] + byte_size(slot) for slot in bucket["tensors"]]
    stops = [slot["offset"] for slot in bucket["tensors"][1:]] + [bucket["size"]]
    return np.concatenate(list(map(np.arange, starts, stops)))
