"""Where a call's time goes, kernel by kernel, against what this machine can do."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache
from statistics import median
from typing import Any

import numpy as np

from firebrick.compile.codegen.optimizer import ChunkKernel
from firebrick.compile.ir import costs
from firebrick.compile.ir.kernel import Statement
from firebrick.compile.iree import timing
from firebrick.compile.iree.compiler import compile_module
from firebrick.compile.iree.native import timed_module
from firebrick.compile.targets import resolve_targets
from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.manifest import Table
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.sizes import evaluate
from firebrick.runtime.system.detect import best_module
from firebrick.runtime.system.iree import DeferredCall, Executor
from firebrick.tools.scaling import Overheads, Submission, Timeline, Work

WARM_UP_CALLS, FEWEST_CALLS, PROBES = 2, 3, 5
OVERHEAD_SECONDS, BUSY_TURNS = 0.05, 1000  # those turns take about a microsecond
_OPTIMIZER = "the optimizer"

Facts = tuple[str, str, int, int]
"""The first fields of `Timed`."""


@dataclass(frozen=True)
class Peak:
    """The float32 operations and the bytes of memory that these threads reach in a second."""

    operations: float
    traffic: float


@dataclass(frozen=True)
class Timed:
    """One dispatch, or several that are alike. `start` counts from the start of the call."""

    kernel: str
    origin: str
    operations: int
    traffic: int
    start: float
    seconds: float
    count: int = 1

    def share_of(self, peak: Peak) -> float:
        """Its share of peak arithmetic or bandwidth, whichever bounds it. Over 1 in cache."""
        least = max(self.operations / peak.operations, self.traffic / peak.traffic)
        return least / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Profile:
    """The median of each dispatch, and of the whole call as the brick's own module runs it."""

    dispatches: list[Timed]
    seconds: float
    calls: int

    def grouped(self, key: Callable[[Timed], Any]) -> list[Timed]:
        """The slowest first."""
        groups = defaultdict(list)
        for each in self.dispatches:
            groups[key(each)].append(each)
        return sorted(map(total_of, groups.values()), key=lambda each: -each.seconds)


def total_of(parts: Sequence[Timed]) -> Timed:
    names = ("operations", "traffic", "seconds", "count")
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in parts) for name in names}
    return replace(parts[0], **sums)


class _Logging(Executor):
    by_workgroup = False

    def __init__(self, code: np.ndarray, threads: int, module: manifest.Module) -> None:
        super().__init__(code, threads, frozenset(module["threaded"]), module.get("gains"))
        self._memory = Memory.zeros(timing.LOG_BYTES)
        self.log = self._memory.data.view(np.int64).reshape(-1, timing.LOG_COLUMNS)

    def prepare(
        self, function: str, arguments: Iterable[Any], threaded: bool = False
    ) -> DeferredCall:
        arguments = list(arguments)
        buffers = sum(not isinstance(each, int) for each in arguments)
        arguments.insert(buffers, self._memory.buffer(0, timing.LOG_BYTES))
        return super().prepare(function, arguments, threaded)

    def record(self, function: Callable[..., Any], *arguments: Any) -> np.ndarray:
        """The rows that a call adds to the log."""
        self.log[0, [timing.COUNT, timing.BY_WORKGROUP]] = 0, self.by_workgroup
        function(*arguments)
        if (count := self.log[0, timing.COUNT]) >= timing.LOG_ROWS - 1:
            parts = "workgroups" if self.by_workgroup else "dispatches"
            raise InputError(f"A call has {count} {parts}, more than a profile can hold.")
        return self.log[1 : count + 1].copy()


class _OnOneThread(_Logging):
    """Times each workgroup on the caller's thread, and notes what would have gone to a pool."""

    by_workgroup = True

    def __init__(self, code: np.ndarray, module: manifest.Module) -> None:
        super().__init__(code, 2, module)
        self.pooled: list[range] = []  # rows of the last call's log
        self.python_seconds: list[float] = []  # of each call

    def prepare(
        self, function: str, arguments: Iterable[Any], threaded: bool = False
    ) -> DeferredCall:
        return self._invoke, threaded, *super().prepare(function, arguments)

    def record(self, function: Callable[..., Any], *arguments: Any) -> np.ndarray:
        def timed() -> None:
            self.python_seconds.append(-time.perf_counter())
            function(*arguments)
            self.python_seconds[-1] += time.perf_counter()

        self.pooled.clear()
        return super().record(timed)

    def _invoke(self, threaded: bool, invoke: Callable[..., Any], *arguments: Any) -> None:
        start, first = time.perf_counter(), self.log[0, timing.COUNT]
        invoke(*arguments)
        self.pooled += [range(first, self.log[0, timing.COUNT])] * threaded
        self.python_seconds[-1] -= time.perf_counter() - start


class Profiler:
    """Profiles a brick on models of its own, so that training leaves the brick's state alone."""

    def __init__(self, brick: Brick, threads: int) -> None:
        self._module = best_module(brick.manifest["modules"])
        (target,) = resolve_targets([self._module["target"]])
        module = timed_module(brick, target)
        self._brick, self._threads, self._labels = brick, threads, module.labels
        self._segments = module.segments
        code = np.frombuffer(compile_module(module.text(), target), np.uint8)
        self._executor = _Logging(code, threads, self._module)
        self._work = module.multiply_operations, 2 * timing.STREAM_BYTES
        self._spare = Memory.zeros(timing.STREAM_BYTES)
        self._start = time.perf_counter(), self._probe(timing.IDLE)[0]
        self.peak = Peak(0, 0)
        self._measure_machine()
        self._stamp_ticks = np.median(np.diff(self._probe(timing.IDLE, threaded=False)))

    def profile(
        self,
        call: Callable[[Model], Any],
        program: manifest.Program,
        seconds: float,
        table: Table = (),
    ) -> Profile:
        """`table` has the free dimensions of the inputs that `call` gives to `program`."""
        with self._model() as plain:
            whole = [each for each, _ in _repeated(lambda: call(plain), seconds / 2)]
        logs = self._logs(self._executor, call, seconds / 2)
        self._measure_machine()
        clocks = np.array([log[:, -1] - log[0, -1] for log in logs])
        starts = np.median(clocks[:, :-1], axis=0) * self._tick
        lengths = (np.median(np.diff(clocks), axis=0) - self._stamp_ticks).clip(0) * self._tick
        triples = zip(
            self._described(logs[0], program, table), starts.tolist(), lengths.tolist(), strict=True
        )
        dispatches = [Timed(*facts, start, length) for facts, start, length in triples if facts]
        return Profile(dispatches, float(np.median(whole)), len(logs))

    def timeline(
        self,
        call: Callable[[Model], Any],
        program: manifest.Program,
        seconds: float,
        table: Table = (),
    ) -> Timeline:
        """The least time of each of the call's workgroups, on one thread.

        One workgroup that the system had interrupted would otherwise hold up all threads.
        """
        executor = _OnOneThread(self._executor.code, self._module)
        logs = self._logs(executor, call, seconds)
        lengths = np.min([np.diff(log[:, -1]) for log in logs], axis=0) * self._tick
        labels, described = logs[0][:, 0].tolist(), self._described(logs[0], program, table)
        pooled = {row for rows in executor.pooled for row in rows}
        submissions, workgroups = [Submission([], 0 in pooled)], list[float]()
        rows = zip(labels[1:], described, lengths.tolist(), strict=True)
        for row, (label, facts, length) in enumerate(rows, 1):
            if label == timing.WORKGROUP:
                workgroups.append(length)
            elif not facts:
                submissions.append(Submission([], row in pooled))
            else:
                (kernel, origin, _, traffic), groups = facts, submissions[-1].groups
                _, _, waits, gap = self._labels[label]
                groups += [[]] * waits
                # A kernel with no binding to spare for the log counts as one workgroup.
                groups[-1].append(Work(kernel, origin, traffic, workgroups or [length], gap))
                workgroups = []
        python = float(np.median(executor.python_seconds[-len(logs) :]))
        return Timeline([each for each in submissions if each.groups], python)

    def overheads(self) -> Overheads:
        """What a pool of these threads, or of two, adds to the kernels' own time."""
        executor = _Logging(self._executor.code, max(self._threads, 2), self._module)

        def seconds(name: str, turns: int) -> list[float]:
            executor.log[0, timing.TURNS] = turns
            invoke, *arguments = executor.prepare(name, [self._spare.buffer(0, 1)], True)
            return [each for each, _ in _repeated(lambda: invoke(*arguments), OVERHEAD_SECONDS)]

        once, together = (median(seconds(name, 0)) for name in (timing.ONCE, timing.TOGETHER))
        # A barrier costs something only while several threads are at work, as in the fastest runs.
        apart, busy = (min(seconds(name, BUSY_TURNS)) for name in (timing.APART, timing.TOGETHER))
        count = timing.SHORT_DISPATCHES - 1
        return Overheads(once, max(apart - busy, 0) / count, max(together - once, 0) / count)

    def _logs(
        self, executor: _Logging, call: Callable[[Model], Any], seconds: float
    ) -> list[np.ndarray]:
        with self._model() as timed:
            session_of(timed).budget.executors.append(executor)
            runs = _repeated(lambda: executor.record(call, timed), seconds)
            self._rungs = session_of(timed).placement.rungs  # these say which schedule has run
        return [log for _, log in runs]

    def _measure_machine(self) -> None:
        """The peak is the best so far, since a busy host can slow all of one round's probes."""
        shortest = [
            min(np.ptp(self._probe(name)) for _ in range(PROBES))
            for name in (timing.MULTIPLY, timing.STREAM)
        ]
        seconds, ticks = self._start
        self._tick = (time.perf_counter() - seconds) / (self._probe(timing.IDLE)[0] - ticks)
        rates = np.divide(self._work, shortest) / self._tick
        self.peak = Peak(*np.maximum(rates, astuple(self.peak)).tolist())
        self._spare.release()

    def _model(self) -> Model:
        """At a learning rate of 0 every step is alike, and none can diverge."""
        model = Model(self._brick, self._threads, rungs=[])
        model.zero_grad()
        for trainer in model.objectives.values():
            trainer.schedule_step = None
            for group in trainer.param_groups:
                group["lr"] = 0.0
        return model

    def _described(
        self, log: np.ndarray, program: manifest.Program, table: Table
    ) -> Iterator[Facts | None]:
        """What ran between each two rows of the log, if anything did."""
        schedule = self._rungs.schedule(program)
        segments = iter(manifest.fastest_segments(schedule) + schedule["commit"])

        def origins_of(number: int) -> list[int]:
            """A whole step leaves some segments out, and an optimizer's have no origins."""
            called = (each for each in segments if each["function"] == self._segments[number])
            return next((each["origins"] for each in called), [])

        origins, facts_of = origins_of(log[0, 1]), cache(_facts)
        for label, length, _ in log[1:].tolist():
            subject, position, *_ = self._labels[label]
            if label == timing.SEGMENT:
                origins = origins_of(length)
            if isinstance(subject, ChunkKernel):
                sizes = (
                    each.bytes_for(length) * (1 + (how == "rw")) for each, how in subject.operands
                )
                yield subject.summary, _OPTIMIZER, 0, sum(sizes)
            elif subject:
                name, operations, traffic = facts_of(subject, table)
                places = self._brick.manifest["origins"]
                yield (
                    name,
                    places[origins[position]] if origins else _OPTIMIZER,
                    operations,
                    traffic,
                )
            else:
                yield None

    def _probe(self, name: str, threaded: bool = True) -> np.ndarray:
        buffer = self._spare.buffer(0, timing.STREAM_BYTES)
        return self._executor.record(*self._executor.prepare(name, [buffer], threaded))[:, -1]


def _facts(step: Statement, table: Table) -> tuple[str, int, int]:
    operations, traffic = (
        evaluate(cost(step), table) for cost in (costs.operations, costs.traffic)
    )
    return costs.summary(step, table), operations, traffic


def _repeated(function: Callable[[], Any], seconds: float) -> list[tuple[float, Any]]:
    """Each call's seconds and result."""
    for _ in range(WARM_UP_CALLS):
        function()
    runs: list[tuple[float, Any]] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(runs) < FEWEST_CALLS:
        result = function()
        runs.append((time.perf_counter() - start, result))
    return runs
