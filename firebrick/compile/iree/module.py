"""Writes a module in IREE's stream dialect: kernels, and functions that dispatch them in order.

Functions take plain buffers and bind ranges of them, so nothing is copied or allocated.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from firebrick.compile.codegen.bindings import Binding, Places, by_argument
from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.generate import generate, generate_loop
from firebrick.compile.codegen.cpu.sequence import as_one_kernel
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.iteration import claim_singly
from firebrick.compile.codegen.optimizer import Blocks, ChunkKernel
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys, concurrent_groups
from firebrick.compile.ir.expressions import FLOAT32, INT64
from firebrick.compile.ir.kernel import MAX_BUFFERS, Kernel, Loop
from firebrick.compile.iree.executables import Executables
from firebrick.compile.iree.host import HostWriter
from firebrick.compile.planning.segments import SegmentFunction
from firebrick.runtime.sizes import Dim, encode, is_free, limits

RESOURCE = "!stream.resource<external>"
WAKING_WORK = 1 << 18  # what the thread pool adds to a submission, in instructions on vectors
_BARRIER_WORK = 1 << 14  # what it adds to a dispatch, in instructions on single elements
_LOOP_DISPATCHES = 32  # how many of a loop's dispatches go into one submission


class Written(NamedTuple):
    """What is dispatched, and the parts of the dispatch in MLIR."""

    subject: Dispatch | ChunkKernel
    call: str
    ranges: Sequence[str]
    length: str | None = None  # of a chunk


class _Generated(NamedTuple):
    """A statement's code. A loop has no symbol if its body runs as separate dispatches."""

    symbol: str = ""
    shared_work: int = 0
    workgroups: int = 1  # those that have work


class IreeModule:
    joins_kernels = True  # whether a small program's kernels may become one

    def __init__(self, unit: VectorUnit, structural_keys: StructuralKeys) -> None:
        self.threaded: list[str] = []  # the segments that are worth running on threads
        self.gains: dict[str, Any] = {}  # for those where that depends on the call's sizes
        self.unit, self._structural_keys, self._executables = unit, structural_keys, Executables()
        self._kernels: dict[Hashable, _Generated] = {}
        self._functions: list[str] = []
        self.all_gains: dict[str, int] = {}  # of every function
        self.blocks = Blocks(unit)

    def text(self) -> str:
        # IREE cannot compile a module without functions, as when every result is empty.
        functions = self._functions or [FunctionWriter("nothing", 0).text()]
        return "\n".join([self._executables.text(), *functions])

    def add_segment(self, segment: SegmentFunction) -> None:
        function = self._function(segment.name, len(segment.sizes))
        for argument, size in enumerate(segment.sizes):
            function.import_buffer(argument, function.constant(size))
        if self.joins_kernels and segment.is_whole and self._submit_as_one(function, segment):
            gain = -WAKING_WORK * self.unit.lanes(FLOAT32)
        else:
            gain = self._schedule(function, segment.dispatches, segment.places)
        self.add_function(function, gain)

    def add_function(self, function: "FunctionWriter", gain: int) -> None:
        """`gain` is the work that threads could share, less the cost of waking them."""
        least, most = limits(gain)
        if most > 0:
            self.threaded.append(function.name)
            self.gains |= {function.name: encode(gain)} if least <= 0 else {}
        self.all_gains[function.name] = gain
        self._functions.append(function.text())

    def caller(self, name: str, buffers: int) -> "FunctionWriter":
        """Starts a function that will `call` others."""
        return self._function(name, buffers)

    def call(self, function: "FunctionWriter", callee: str, buffers: Sequence[str]) -> None:
        function.call(callee, buffers)

    def chunk_call(self, kernel: ChunkKernel, blocks: str, length: str, position: str) -> str:
        """A chunk kernel's dispatch, without its ranges."""
        symbol = self._executables.symbol(kernel.code, None)
        return f"{symbol}[{blocks}]({length}, {position} : i32, i32)"

    def add_chunk_function(self, kernel: ChunkKernel) -> None:
        """A function of the kernel's operands, their length, and their position in the bucket."""
        function = self._function(
            kernel.name, len(kernel.operands), "%length: i64", "%position: i64"
        )
        number, compute = function.constant, function.compute
        length = function.define("arith.index_cast %length : i64 to index")
        ranges = []
        for argument, (density, access) in enumerate(kernel.operands):
            groups = compute("ceildivui", length, number(density.elements))
            function.import_buffer(argument, size := compute("muli", groups, number(density.size)))
            ranges.append(function.range(access, argument, number(0), size))
        a, b = (function.define(f"arith.trunci %{n} : i64 to i32") for n in ("length", "position"))
        blocks = compute("ceildivui", length, number(kernel.block))
        call = self.chunk_call(kernel, blocks, a, b)
        self.submit(function, [[Written(kernel, call, ranges, a)]])
        self._functions.append(function.text())

    def submit(self, function: "FunctionWriter", groups: Sequence[Sequence[Written]]) -> None:
        """One submission, with a barrier between any two of the groups."""
        function.execute([[dispatch_text(x.call, x.ranges) for x in group] for group in groups])

    def _function(self, name: str, buffers: int, *integers: str) -> "FunctionWriter":
        return FunctionWriter(name, buffers, *integers)

    def _schedule(
        self, function: "FunctionWriter", dispatches: Sequence[Dispatch], places: Places
    ) -> int:
        """Returns the work that threads could share, less the cost of waking them."""
        gain = 0
        for is_loop, run in itertools.groupby(
            concurrent_groups(dispatches),
            lambda group: not self._kernel(group[0], places).symbol,
        ):
            groups = list(run)
            if is_loop:
                gain += sum(self._loop(function, each, places) for (each,) in groups)
                continue
            self.submit(function, self._written(function, groups, places))
            gain += sum(
                self._kernel(each, places).shared_work for group in groups for each in group
            )
            gain -= WAKING_WORK * self.unit.lanes(FLOAT32) + len(groups) * _BARRIER_WORK
        return gain

    def _submit_as_one(self, function: "FunctionWriter", segment: SegmentFunction) -> bool:
        """Kernels with too little work to repay the threads need only one dispatch."""
        dispatches, places = segment.dispatches, segment.places
        most_work = WAKING_WORK * self.unit.lanes(FLOAT32) * 3 // 4
        if not (found := as_one_kernel(dispatches, places, self.unit, most_work)):
            return False
        (code, bindings), written = found, {buffer for d in dispatches for buffer in d.writes}
        ranges = []
        for argument, binding in bindings.items():
            size = max(at + max(buffer.byte_size, 1) for buffer, at in binding.items())
            access = "ro" if written.isdisjoint(binding) else "rw"
            ranges.append(function.range(access, argument, *map(function.constant, (0, size))))
        function.execute([[dispatch_text(self._executables.symbol(code, 1), ranges)]])
        return True

    def _loop(self, function: "FunctionWriter", dispatch: Dispatch, places: Places) -> int:
        """Several iterations share a submission, which costs more than a small body does."""
        loop = dispatch.statement
        assert isinstance(loop, Loop)
        body = self._body(dispatch)
        is_innermost = not any(isinstance(statement, Loop) for statement in loop.body)
        unrolled = max(1, _LOOP_DISPATCHES // len(body)) if is_innermost else 1
        count, rest = divmod(loop.count, unrolled)
        gain = 0
        for _ in function.repeat(self._count(function, count, dispatch, places)) if count else ():
            gain = count * self._schedule(function, body * unrolled, places)
        if not is_free(rest):
            return gain + self._schedule(function, body * rest, places)
        # A free remainder is not left to single iterations, which would be all of a short call.
        for turns in dict.fromkeys([math.isqrt(unrolled), 1]):
            count, rest = divmod(rest, turns)
            for _ in (
                function.repeat(self._count(function, count, dispatch, places)) if count else ()
            ):
                gain += count * self._schedule(function, body * turns, places)
        return gain

    def _count(self, function: "FunctionWriter", count: int, loop: Dispatch, places: Places) -> str:
        def value_of(dim: Dim) -> str:
            assert loop.statement.sizes
            argument, start = places[loop.bound[loop.statement.sizes]]
            value = function.load_word(argument, start + dim.slot * INT64.itemsize)
            return function.define(f"arith.index_cast {value} : i64 to index")

        return function.size(count, value_of)

    def _body(self, loop: Dispatch) -> list[Dispatch]:
        assert isinstance(loop.statement, Loop)
        return [
            each.renamed(loop.bound)
            for each in self._structural_keys.dispatches(loop.statement.body)
        ]

    def _written(
        self, function: "FunctionWriter", groups: Sequence[Sequence[Dispatch]], places: Places
    ) -> list[list[Written]]:
        def written(dispatch: Dispatch) -> Written:
            ranges = ranges_of(function, dispatch, _bindings(dispatch, places), places)
            return Written(dispatch, self._kernel(dispatch, places).symbol, ranges)

        # Threads start on a kernel with few workgroups, so that the others can fill in around it.
        ordered = (
            sorted(x, key=lambda each: self._kernel(each, places).workgroups) for x in groups
        )
        return [list(map(written, group)) for group in ordered]

    def _kernel(self, dispatch: Dispatch, places: Places) -> _Generated:
        # Code that takes several buffers in one binding knows where each of them lies.
        is_placed = len(dispatch.buffers) > MAX_BUFFERS
        key = dispatch.structural_key, *(places[buffer] for buffer in dispatch.buffers if is_placed)
        if key not in self._kernels:
            self._kernels[key] = _Generated()
            if code := self._generate(dispatch, places):
                symbol = self._executables.symbol(code, code.groups)
                self._kernels[key] = _Generated(symbol, code.shared_work, code.groups // code.gap)
        return self._kernels[key]

    def _generate(self, dispatch: Dispatch, places: Places) -> Builder | None:
        code: Builder | None
        if isinstance(dispatch.statement, Kernel):
            code = generate(dispatch.statement, self.unit)
        else:
            code = generate_loop(dispatch.statement, self.unit, _bindings(dispatch, places))
        if code:
            claim_singly(code)
        return code


def dispatch_text(call: str, ranges: Sequence[str]) -> str:
    return f"{call} {{{', '.join(ranges)}}}"


def ranges_of(
    function: "FunctionWriter", dispatch: Dispatch, bindings: Sequence[Binding], places: Places
) -> list[str]:
    ranges = []
    for binding in bindings:
        argument, start = places[dispatch.bound[next(iter(binding))]]
        size = max(at + max(buffer.byte_size, 1) for buffer, at in binding.items())
        access = "ro" if dispatch.statement.writes.keys().isdisjoint(binding) else "rw"
        ranges.append(function.range(access, argument, *map(function.constant, (start, size))))
    return ranges


def _bindings(dispatch: Dispatch, places: Places) -> list[Binding]:
    if len(dispatch.buffers) <= MAX_BUFFERS:
        return [{buffer: 0} for buffer in dispatch.bound]
    return by_argument(dispatch, places)


class FunctionWriter(HostWriter):
    def __init__(self, name: str, buffers: int, *integers: str) -> None:
        super().__init__()
        parameters = [*(f"%buffer{number}: !hal.buffer" for number in range(buffers)), *integers]
        self.name, self._header = name, f"util.func public @{name}({', '.join(parameters)})"
        self._sizes: dict[int, str] = {}
        self._used: dict[int, None] = {}

    def text(self, views: Sequence[str] = ()) -> str:
        """`views` are the results."""
        types = ", ".join(["!hal.buffer_view"] * len(views))
        returned = f" {', '.join(views)} : {types}" if views else ""
        # Segments are called by `predict` too, which would otherwise compile each of them again.
        attributes = "attributes {iree.abi.stub, inlining_policy = #util.inline.never}"
        body = "\n".join(self.body())
        return f"{self._header} -> ({types}) {attributes} {{\n{body}\nutil.return{returned}\n}}"

    def import_buffer(self, argument: int, size: str) -> None:
        self._sizes[argument] = size
        self._lines.append(
            f"%resource{argument} = stream.tensor.import %buffer{argument} : !hal.buffer"
            f" -> tensor<?xi8>{{{size}}} in {self._type(argument)}"
        )

    def range(self, access: str, argument: int, start: str, length: str) -> str:
        self._used[argument] = None
        return f"{access} %bound{argument}[{start} for {length}] : {self._type(argument)}"

    def execute(self, groups: Sequence[Sequence[str]]) -> None:
        """Runs the groups in order, and waits for the last. A group's dispatches may overlap."""
        captures = ", ".join(f"%resource{a} as %bound{a}: {self._type(a)}" for a in self._used)
        regions = ("\n".join(f"stream.cmd.dispatch {each}" for each in group) for group in groups)
        body = "\n".join(f"stream.cmd.concurrent {{\n{region}\n}}" for region in regions)
        done = self.define(
            f"stream.cmd.execute with({captures}) {{\n{body}\n}} => !stream.timepoint"
        )
        first = next(iter(self._used))
        waited = self.define(
            f"stream.timepoint.await {done} => %resource{first} : {self._type(first)}"
        )
        # Nothing is returned, so IREE would otherwise drop the wait.
        self.define(f"util.optimization_barrier {waited} : {RESOURCE}")
        self._used.clear()

    def part(self, buffer: str, start: str, size: int) -> str:
        extent = f"[{start}, {self.constant(size)}]"
        return self.define(f"hal.buffer.subspan<{buffer} : !hal.buffer>{extent} : !hal.buffer")

    def call(self, callee: str, buffers: Sequence[str]) -> None:
        types = ", ".join(["!hal.buffer"] * len(buffers))
        self.write(f"util.call @{callee}({', '.join(buffers)}) : ({types}) -> ()")

    def when_equal(self, a: str, b: str, kind: str) -> Iterator[None]:
        """A branch around what is added in the body of a `for` over this."""
        body, after = (f"^{next(self._names)[1:]}" for _ in range(2))
        is_equal = self.define(f"arith.cmpi eq, {a}, {b} : {kind}")
        self._lines += [f"cf.cond_br {is_equal}, {body}, {after}", f"{body}:"]
        yield
        self._lines += [f"cf.br {after}", f"{after}:"]

    def load_word(self, argument: int, at: int) -> str:
        return self.define(
            f"hal.buffer.load<%buffer{argument} : !hal.buffer>[{self.constant(at)}] : i64"
        )

    def repeat(self, count: str) -> Iterator[str]:
        """A loop around what is added in the body of a `for` over this."""
        test, body, after = (f"^{next(self._names)[1:]}" for _ in range(3))
        counter = next(self._names)
        self._lines += [f"cf.br {test}({self.constant(0)} : index)", f"{test}({counter}: index):"]
        more = self.define(f"arith.cmpi ult, {counter}, {count} : index")
        self._lines += [f"cf.cond_br {more}, {body}, {after}", f"{body}:"]
        yield counter
        following = self.compute("addi", counter, self.constant(1))
        self._lines += [f"cf.br {test}({following} : index)", f"{after}:"]

    def _type(self, argument: int) -> str:
        return f"{RESOURCE}{{{self._sizes[argument]}}}"
