"""A module for profiling. It reads the processor's clock between any two dispatches.

So kernels are timed where they run: on the same threads, and with the same data in the caches.
On one thread it can also read the clock after each workgroup.
"""

from collections.abc import Sequence
from typing import NamedTuple

from firebrick.compile.codegen.bindings import Places
from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.optimizer import ChunkKernel
from firebrick.compile.codegen.values import Index, fma, least
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys
from firebrick.compile.ir.expressions import FLOAT32, INT64
from firebrick.compile.ir.kernel import MAX_BUFFERS, Statement
from firebrick.compile.iree.module import FunctionWriter, IreeModule, Written, dispatch_text
from firebrick.compile.planning.segments import SegmentFunction

# The log is rows of 64-bit integers: label, length and clock. The first row has their count,
# whether workgroups add rows of their own, and how long the short kernel's workgroups run.
LOG_ROWS, LOG_COLUMNS = 1 << 20, 3
LOG_BYTES = 8 * LOG_ROWS * LOG_COLUMNS
COUNT, BY_WORKGROUP, TURNS = range(3)
SEGMENT, SUBMISSION = 0, 1  # the labels of the rows that mark their starts
WORKGROUP = 2  # and of those that mark a workgroup's end
IDLE, MULTIPLY, STREAM = "idle", "multiply", "stream"
IDLE_STAMPS = 32
MULTIPLY_GROUPS, MULTIPLY_TURNS = 256, 1 << 14
STREAM_GROUPS, STREAM_BYTES = 256, 256 << 20
# These submit a short kernel: once, many times at once, and many times between barriers.
ONCE, TOGETHER, APART = "once", "together", "apart"
SHORT_DISPATCHES, SHORT_GROUPS = 64, 12


class Label(NamedTuple):
    """What has just run, and the number of the segment's statement that it is or belongs to."""

    subject: Statement | ChunkKernel | None
    position: int = 0
    waits: bool = True  # whether a barrier comes before it in the brick's own module
    gap: int = 1  # its kernel's


class TimedModule(IreeModule):
    """Every function takes the log as one more buffer. Some added ones measure the machine."""

    joins_kernels = False  # each is timed

    def __init__(self, unit: VectorUnit, structural_keys: StructuralKeys) -> None:
        super().__init__(unit, structural_keys)
        self.labels = [Label(None)] * (WORKGROUP + 1)
        self.segments: list[str] = []  # a row that starts one has its number, in place of a length
        self.multiply_operations = self._position = 0
        self._positions: dict[Dispatch, int] = {}
        self._gaps: dict[int, int] = {}  # by structural key
        self._stamp = self._executables.symbol(_stamping(), 1)
        self._add_probe(IDLE, None, 0)
        self._add_probe(MULTIPLY, self._multiplying(), STREAM_BYTES)
        self._add_probe(STREAM, _streaming(unit), STREAM_BYTES)
        self._add_short(ONCE, 1, 1)
        self._add_short(TOGETHER, 1, SHORT_DISPATCHES)
        self._add_short(APART, SHORT_DISPATCHES, 1)

    def add_segment(self, segment: SegmentFunction) -> None:
        self._positions = {each: number for number, each in enumerate(segment.dispatches)}
        super().add_segment(segment)
        self.segments.append(segment.name)

    def add_chunk_function(self, kernel: ChunkKernel) -> None:
        _log_workgroups(kernel.code)
        super().add_chunk_function(kernel)

    def caller(self, name: str, buffers: int) -> FunctionWriter:
        function = super().caller(name, buffers)
        self._opening = SUBMISSION
        return function

    def call(self, function: FunctionWriter, callee: str, buffers: Sequence[str]) -> None:
        super().call(function, callee, [*buffers, f"%buffer{self._log}"])

    def submit(self, function: FunctionWriter, groups: Sequence[Sequence[Written]]) -> None:
        segment = function.define(f"arith.constant {len(self.segments)} : i32")
        lines = [self._stamped(function, self._opening, segment)]
        for group in groups:
            for number, (subject, call, ranges, length) in enumerate(group):
                if isinstance(subject, Dispatch):
                    self._position = self._positions.get(subject, self._position)
                    gap = self._gaps.get(subject.structural_key, 1)
                    label = Label(subject.statement, self._position, not number, gap)
                else:
                    label = Label(subject, 0, not number)
                log = [self._log_range(function)] * (len(ranges) < MAX_BUFFERS)
                lines.append(dispatch_text(call, [*ranges, *log]))
                lines.append(self._stamped(function, len(self.labels), length))
                self.labels.append(label)
        function.execute([[line] for line in lines])
        self._opening = SUBMISSION

    def _function(self, name: str, buffers: int, *integers: str) -> FunctionWriter:
        function = super()._function(name, buffers + 1, *integers)
        function.import_buffer(buffers, function.constant(LOG_BYTES))
        self._log, self._opening = buffers, SUBMISSION if integers else SEGMENT
        return function

    def _generate(self, dispatch: Dispatch, places: Places) -> Builder | None:
        if code := super()._generate(dispatch, places):
            _log_workgroups(code)
            self._gaps[dispatch.structural_key] = code.gap
        return code

    def _loop(self, function: FunctionWriter, dispatch: Dispatch, places: Places) -> int:
        self._position = self._positions.get(dispatch, self._position)
        self.submit(function, [])  # or each iteration would log the start of a segment
        return super()._loop(function, dispatch, places)

    def _log_range(self, function: FunctionWriter) -> str:
        return function.range("rw", self._log, function.constant(0), function.constant(LOG_BYTES))

    def _stamped(self, function: FunctionWriter, label: int, length: str | None = None) -> str:
        number = function.define(f"arith.constant {label} : i32")
        call = f"{self._stamp}({number}, {length or number} : i32, i32)"
        return dispatch_text(call, [self._log_range(function)])

    def _add_probe(self, name: str, code: Builder | None, size: int) -> None:
        function = self._function(name, 1)
        function.import_buffer(0, length := function.constant(max(size, 1)))
        lines = [self._stamped(function, SUBMISSION) for _ in range(2 if code else IDLE_STAMPS)]
        if code:
            operand = function.range("rw", 0, function.constant(0), length)
            lines.insert(1, dispatch_text(self._executables.symbol(code, code.groups), [operand]))
        function.execute([[line] for line in lines])
        self._functions.append(function.text())

    def _add_short(self, name: str, groups: int, dispatches: int) -> None:
        function, symbol = self._function(name, 1), self._executables.symbol(_short(), SHORT_GROUPS)
        line = dispatch_text(symbol, [self._log_range(function)])
        function.execute([[line] * dispatches] * groups)
        self._functions.append(function.text())

    def _multiplying(self) -> Builder:
        """Measures peak arithmetic: a matmul's tile of accumulators, with nothing to load."""
        kernel, unit = Builder(), self.unit
        lanes, count = unit.lanes(FLOAT32), unit.tile_rows * unit.tile_vectors
        kernel.groups, memory = MULTIPLY_GROUPS, kernel.binding(FLOAT32, STREAM_BYTES // 4)
        places = [(kernel.group() * (count + 1) + n) * lanes for n in range(count + 1)]
        factor, *starts = (memory.load(at, lanes) for at in places)
        with kernel.loop(0, MULTIPLY_TURNS, carry=starts) as (_, sums):
            sums.update(fma(total, factor, factor) for total in sums)
        for at, total in zip(places, sums, strict=False):
            memory.store(at, total)
        self.multiply_operations = 2 * MULTIPLY_GROUPS * MULTIPLY_TURNS * count * lanes
        return kernel


def _stamping() -> Builder:
    kernel = Builder()
    _add_row(kernel, kernel.binding(INT64, LOG_BYTES // 8), kernel.operand(), kernel.operand())
    return kernel


def _short() -> Builder:
    """Each workgroup squares a number of its own in the log, as often as the first row says."""
    kernel = Builder()
    log, at = kernel.binding(INT64, LOG_BYTES // 8), (kernel.group() + 1) * CACHE_LINE
    with kernel.loop(0, log.load(TURNS), carry=[log.load(at)]) as (_, number):
        number.update([number[0] * number[0]])
    log.store(at, number[0])
    return kernel


def _log_workgroups(kernel: Builder) -> None:
    """Gives a finished kernel the log as its last binding, if it has room for one."""
    if kernel.bindings < MAX_BUFFERS:
        log = kernel.binding(INT64, LOG_BYTES // 8)
        for _ in kernel.when(log.load(BY_WORKGROUP).ne(0)):
            _add_row(kernel, log, WORKGROUP, 0)


def _add_row(kernel: Builder, log: MemRef, label: Index, length: Index) -> None:
    clock = kernel.define('llvm.call_intrinsic "llvm.readcyclecounter"() : () -> i64', INT64)
    log.store(COUNT, count := log.load(COUNT) + 1)
    for column, value in enumerate(kernel.unify(label, length, clock)):
        log.store(LOG_COLUMNS * least(count, LOG_ROWS - 1) + column, value)


def _streaming(unit: VectorUnit) -> Builder:
    """Reads and writes every byte, in four runs at once as an optimizer does."""
    kernel, lanes, size = Builder(), unit.lanes(FLOAT32), STREAM_BYTES // 4
    kernel.groups, memory = STREAM_GROUPS, kernel.binding(FLOAT32, size)
    first = kernel.group() * (run := size // 4 // STREAM_GROUPS)
    for at in kernel.each(first, first + run, lanes):
        for quarter in range(0, size, size // 4):
            memory.store(at + quarter, -memory.load(at + quarter, lanes))
    return kernel
