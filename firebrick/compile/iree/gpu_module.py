"""A GPU's module. Each function takes one more buffer, the workspace in the GPU's memory.

The host cannot read the arena. So a segment with a loop whose count is free also takes, before the
workspace, a copy of the table of sizes in the host's memory.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from firebrick.compile.codegen.bindings import Places
from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.gpu.bindings import MAX_BINDINGS, Launch, launch_of
from firebrick.compile.codegen.gpu.generate import generate, workspace_bytes
from firebrick.compile.codegen.gpu.reduction import ThreadGroups
from firebrick.compile.codegen.gpu.workgroup import THREADS, Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.optimizer import Blocks, ChunkKernel
from firebrick.compile.codegen.values import Index, Value, least
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys
from firebrick.compile.ir.expressions import FLOAT64, Buffer
from firebrick.compile.ir.kernel import Kernel, Loop, Statement
from firebrick.compile.iree.module import (
    FunctionWriter,
    IreeModule,
    Written,
    dispatch_text,
    ranges_of,
)
from firebrick.compile.planning.segments import SegmentFunction
from firebrick.runtime.format.encodings import COEFFICIENTS
from firebrick.runtime.manifest import BLOCK_ELEMENTS
from firebrick.runtime.optimizers import FIRST_COEFFICIENT
from firebrick.runtime.sizes import is_free

PER_THREAD = 4  # elements of an update, to repay converting its coefficients

# Python's binding cannot take part of a buffer.
_PART = """
util.func public @part(%whole: !hal.buffer, %start: i64, %size: i64) -> !hal.buffer
attributes {iree.abi.stub} {
%offset = arith.index_cast %start : i64 to index
%length = arith.index_cast %size : i64 to index
%part = hal.buffer.subspan<%whole : !hal.buffer>[%offset, %length] : !hal.buffer
util.return %part : !hal.buffer
}"""


class _Threads(Blocks):
    """Neighbouring threads take neighbouring elements, or each a run that has to stay whole."""

    def __init__(self, unit: VectorUnit, builder: type[Workgroup]) -> None:
        super().__init__(unit)
        self.builder = builder

    def lanes(self, dtype: np.dtype) -> int:
        return 1

    def size(self, run: int | None) -> int:
        return THREADS * (run or PER_THREAD)

    def once(self, kernel: Builder) -> Iterable[object]:
        assert isinstance(kernel, Workgroup)
        return kernel.spread(1)

    def runs(
        self, kernel: Builder, length: Value, run: int | None
    ) -> Iterator[tuple[Index, Index]]:
        assert isinstance(kernel, Workgroup)
        size, start = run or 1, kernel.group() * self.size(run)
        for thread in kernel.threads():
            stop = least(start + self.size(run), length)
            for first in kernel.each(start + thread * size, stop, THREADS * size):
                yield first, least(first + run, stop) if run else first + 1

    def sum_squares(self, kernel: Builder, gradient: MemRef, sums: MemRef, length: Value) -> None:
        assert isinstance(kernel, Workgroup)
        block = kernel.group()
        terms = least(length - block * BLOCK_ELEMENTS, BLOCK_ELEMENTS)

        def square(block: Value, number: Index) -> Value:
            value = gradient.load(block * BLOCK_ELEMENTS + number).cast(FLOAT64)
            return value * value

        thread_group = ThreadGroups(kernel, THREADS)
        for _, total in thread_group.reduce("add", FLOAT64, block, block + 1, terms, square):
            sums.store(block, total)


class GpuModule(IreeModule):
    loop_dispatches = 128  # the host waits after each submission
    joins_kernels = False
    most_apart = MAX_BINDINGS - 1  # the workspace may take one

    def __init__(
        self, unit: VectorUnit, structural_keys: StructuralKeys, builder: type[Workgroup]
    ) -> None:
        super().__init__(unit, structural_keys)
        self.blocks, self._builder = _Threads(unit, builder), builder
        self.workspace = self._wanted = COEFFICIENTS.size

    def text(self) -> str:
        return super().text() + _PART

    def add_segment(self, segment: SegmentFunction) -> None:
        launches = self._launches(segment.dispatches, segment.places)
        self._wanted = max([COEFFICIENTS.size, *(launch.workspace for launch in launches)])
        self.workspace = max(self.workspace, self._wanted)
        if any(_has_free_count(each.statement) for each in segment.dispatches):
            self.counting.append(segment.name)
        super().add_segment(segment)
        self._wanted = COEFFICIENTS.size

    def caller(self, name: str, buffers: int, callees: Sequence[str]) -> FunctionWriter:
        if set(callees) & set(self.counting):
            self.counting.append(name)
        return super().caller(name, buffers, callees)

    def call(self, function: FunctionWriter, callee: str, buffers: Sequence[str]) -> None:
        further = [self._argument - 1] * (callee in self.counting) + [self._argument]
        super().call(function, callee, [*buffers, *(f"%buffer{n}" for n in further)])

    def _function(self, name: str, buffers: int, *integers: str) -> FunctionWriter:
        buffers += name in self.counting
        function = super()._function(name, buffers + 1, *integers)
        function.import_buffer(buffers, function.constant(self._wanted))
        self._argument = buffers
        return function

    def _table_on_host(self, loop: Dispatch, places: Places) -> tuple[int, int]:
        return self._argument - 1, 0

    def _workspace(self, function: FunctionWriter, size: int, access: str = "rw") -> str:
        return function.range(access, self._argument, *map(function.constant, (0, size)))

    def _launches(self, dispatches: Sequence[Dispatch], places: Places) -> Iterator[Launch]:
        for each in dispatches:
            if isinstance(each.statement, Kernel):
                yield _launch(each, places)
            else:
                yield from self._launches(self._body(each), places)

    def _generate(self, dispatch: Dispatch, places: Places) -> Builder | None:
        if not isinstance(dispatch.statement, Kernel):
            return None
        return generate(self._builder(), dispatch.statement, _launch(dispatch, places))

    def _written(
        self, function: FunctionWriter, groups: Sequence[Sequence[Dispatch]], places: Places
    ) -> list[list[Written]]:
        """Dispatches run one at a time, as in any CUDA stream, so they can share the workspace."""
        dispatches = (each for group in groups for each in group)
        return [[each] for d in dispatches for each in self._launched(function, d, places)]

    def _launched(
        self, function: FunctionWriter, dispatch: Dispatch, places: Places
    ) -> list[Written]:
        """The kernel's dispatch, between the copies of its staged buffers."""
        launch = _launch(dispatch, places)
        ranges = ranges_of(function, dispatch, launch.bindings, places)
        ranges += [self._workspace(function, launch.workspace)] if launch.workspace else []
        before, after, table = [], [], dispatch.statement.sizes
        for buffer in (buffer for buffer in launch.staged if buffer.size):
            sizes = table if is_free(buffer.size) else None
            copy = self._copy(buffer.dtype, buffer.size, sizes)
            home, staged = places[dispatch.bound[buffer]], (self._argument, launch.staged[buffer])
            last = ranges_of(function, dispatch, [{sizes: 0}], places) if sizes else []
            # A kernel may write only part of a buffer, so its results are copied in too.
            before.append(Written(dispatch, copy, _ends(function, home, staged, buffer) + last))
            if buffer in dispatch.statement.writes:
                after.append(Written(dispatch, copy, _ends(function, staged, home, buffer) + last))
        return [*before, Written(dispatch, self._kernel(dispatch, places).symbol, ranges), *after]

    def _copy(self, dtype: np.dtype, size: int, sizes: Buffer | None = None) -> str:
        """The symbol of a kernel that copies its first binding to its second.

        If `size` is free, a third binding is the table of `sizes`.
        """
        kernel = self._builder()
        source, target = (kernel.binding(dtype, size).bits() for _ in range(2))
        if sizes:
            kernel.read_sizes_from(kernel.binding(sizes.dtype, sizes.size))
        for place in kernel.spread(size):
            target.store(place, source.load(place))
        return self._executables.symbol(kernel, kernel.groups)

    def _submit_chunk(self, function: FunctionWriter, chunk: Written) -> None:
        """A sum's factor comes in host memory, which is too far for every thread to read."""
        kernel, call, ranges, _ = chunk
        assert isinstance(kernel, ChunkKernel)
        if kernel.operands[0][0] != COEFFICIENTS:
            return super()._submit_chunk(function, chunk)
        written, read = (self._workspace(function, COEFFICIENTS.size, how) for how in ("rw", "ro"))
        fetch = dispatch_text(self._copy(FLOAT64, FIRST_COEFFICIENT), [ranges[0], written])
        function.execute([[fetch], [dispatch_text(call, [read, *ranges[1:]])]])


def _has_free_count(statement: Statement) -> bool:
    if not isinstance(statement, Loop):
        return False
    return is_free(statement.count) or any(map(_has_free_count, statement.body))


def _launch(dispatch: Dispatch, places: Places) -> Launch:
    assert isinstance(dispatch.statement, Kernel)
    return launch_of(dispatch, places, workspace_bytes(dispatch.statement))


def _ends(
    function: FunctionWriter, source: tuple[int, int], target: tuple[int, int], buffer: Buffer
) -> list[str]:
    """The ranges of a copy, from each end's argument and byte offset."""
    return [
        function.range(access, argument, *map(function.constant, (start, buffer.byte_size)))
        for access, (argument, start) in (("ro", source), ("rw", target))
    ]
