"""A module for profiling. It reads the processor's clock between any two dispatches.

So kernels are timed where they run: on the same threads, and with the same data in the caches.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from firebrick.compile.codegen.bindings import Places
from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.optimizer import ChunkKernel
from firebrick.compile.codegen.values import fma, least
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys
from firebrick.compile.ir.expressions import FLOAT32, INT64
from firebrick.compile.ir.kernel import Statement
from firebrick.compile.iree.module import FunctionWriter, IreeModule, Written
from firebrick.compile.planning.segments import SegmentFunction

# The log is rows of 64-bit integers: label, length and clock. Its first element counts them.
LOG_ROWS, LOG_COLUMNS = 1 << 20, 3
LOG_BYTES = 8 * LOG_ROWS * LOG_COLUMNS
SEGMENT, SUBMISSION = 0, 1  # the labels of the rows that mark their starts
IDLE, MULTIPLY, STREAM = "idle", "multiply", "stream"
IDLE_STAMPS = 32
MULTIPLY_GROUPS, MULTIPLY_TURNS = 256, 1 << 14
STREAM_GROUPS, STREAM_BYTES = 256, 256 << 20


class Label(NamedTuple):
    """What has just run, and the number of the segment's statement that it is or belongs to."""

    subject: Statement | ChunkKernel | None
    position: int = 0


class TimedModule(IreeModule):
    """Every function takes the log as one more buffer. Three added ones measure the machine."""

    joins_kernels = False  # each is timed

    def __init__(self, unit: VectorUnit, structural_keys: StructuralKeys) -> None:
        super().__init__(unit, structural_keys)
        self.labels = [Label(None), Label(None)]
        self.multiply_operations = self._position = 0
        self._positions: dict[Dispatch, int] = {}
        self._stamp = self._executables.symbol(_stamping(), 1)
        self._add_probe(IDLE, None, 0)
        self._add_probe(MULTIPLY, self._multiplying(), STREAM_BYTES)
        self._add_probe(STREAM, _streaming(unit), STREAM_BYTES)

    def add_segment(self, segment: SegmentFunction) -> None:
        self._positions = {each: number for number, each in enumerate(segment.dispatches)}
        super().add_segment(segment)

    def _function(self, name: str, buffers: int, *integers: str) -> FunctionWriter:
        function = super()._function(name, buffers + 1, *integers)
        function.import_buffer(buffers, function.constant(LOG_BYTES))
        self._log, self._opening = buffers, SUBMISSION if integers else SEGMENT
        return function

    def _loop(self, function: FunctionWriter, dispatch: Dispatch, places: Places) -> int:
        self._position = self._positions.get(dispatch, self._position)
        self._submit(function, [])  # or each iteration would log the start of a segment
        return super()._loop(function, dispatch, places)

    def _submit(self, function: FunctionWriter, concurrent: Sequence[Sequence[Written]]) -> None:
        lines = [self._stamped(function, self._opening)]
        for subject, text in itertools.chain(*concurrent):
            if isinstance(subject, Dispatch):
                self._position = self._positions.get(subject, self._position)
                label, length = Label(subject.statement, self._position), None
            else:
                label, length = Label(subject), function.define("arith.trunci %length : i64 to i32")
            lines += [text, self._stamped(function, len(self.labels), length)]
            self.labels.append(label)
        function.execute([[line] for line in lines])
        self._opening = SUBMISSION

    def _stamped(self, function: FunctionWriter, label: int, length: str | None = None) -> str:
        number = function.define(f"arith.constant {label} : i32")
        log = function.range("rw", self._log, function.constant(0), function.constant(LOG_BYTES))
        return f"{self._stamp}({number}, {length or number} : i32, i32) {{{log}}}"

    def _add_probe(self, name: str, code: Builder | None, size: int) -> None:
        function = self._function(name, 1)
        function.import_buffer(0, length := function.constant(max(size, 1)))
        lines = [self._stamped(function, SUBMISSION) for _ in range(2 if code else IDLE_STAMPS)]
        if code:
            operand = function.range("rw", 0, function.constant(0), length)
            lines.insert(1, f"{self._executables.symbol(code, code.groups)} {{{operand}}}")
        function.execute([[line] for line in lines])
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
    log, operands = kernel.binding(INT64, LOG_BYTES // 8), [kernel.operand(), kernel.operand()]
    clock = kernel.define('llvm.call_intrinsic "llvm.readcyclecounter"() : () -> i64', INT64)
    log.store(0, count := log.load(0) + 1)
    for column, value in enumerate([*operands, clock]):
        log.store(LOG_COLUMNS * least(count, LOG_ROWS - 1) + column, value)
    return kernel


def _streaming(unit: VectorUnit) -> Builder:
    """Reads and writes every byte, in four runs at once as an optimizer does."""
    kernel, lanes, size = Builder(), unit.lanes(FLOAT32), STREAM_BYTES // 4
    kernel.groups, memory = STREAM_GROUPS, kernel.binding(FLOAT32, size)
    first = kernel.group() * (run := size // 4 // STREAM_GROUPS)
    for at in kernel.each(first, first + run, lanes):
        for quarter in range(0, size, size // 4):
            memory.store(at + quarter, -memory.load(at + quarter, lanes))
    return kernel
