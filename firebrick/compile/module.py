"""Writes a module in IREE's stream dialect: kernels, and functions that dispatch them in order.

Functions take plain buffers and bind ranges of them, so nothing is copied or allocated.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

from firebrick.compile.kernels.builder import Builder
from firebrick.compile.kernels.generate import generate
from firebrick.compile.kernels.ir import Kernel, Loop, Step
from firebrick.compile.kernels.updates import ChunkKernel
from firebrick.compile.kernels.vector_unit import VectorUnit
from firebrick.compile.planning import collide
from firebrick.runtime.manifest import BLOCK_ELEMENTS

_RESOURCE = "!stream.resource<external>"
# What the thread pool adds to a submission and to a dispatch, in instructions on single elements.
_WAKING_WORK = 1 << 21
_BARRIER_WORK = 1 << 14
_LOOP_DISPATCHES = 32
# IREE sets up its passes anew for each executable, and compiles several in parallel.
_KERNELS_PER_EXECUTABLE = 32


class Module:
    def __init__(self, unit: VectorUnit) -> None:
        self._generate = cache(partial(generate, unit=unit))
        self._symbols: dict[tuple[str, int | None], str] = {}
        self._executables: list[list[tuple[str, str]]] = []  # each kernel's export and code
        self._parts: list[str] = []

    def text(self) -> str:
        lines = []
        for number, kernels in enumerate(self._executables):
            exports, functions = zip(*kernels, strict=True)
            lines += [f"stream.executable private @executable{number} {{", *exports]
            lines += ["builtin.module {", *functions, "}", "}"]
        return "\n".join(lines + self._parts)

    def add_program(self, name: str, sizes: Mapping[str, int], steps: Sequence[Step]) -> bool:
        """A function of buffers with these names and byte sizes. Is it worth running on threads?"""
        function = _Function(name, [f"%{argument}: !hal.buffer" for argument in sizes])
        for argument, size in sizes.items():
            function.import_buffer(argument, function.constant(size))
        gain = self._schedule(function, steps)
        self._parts.append(function.text())
        return gain > 0

    def add_chunk_function(self, kernel: ChunkKernel) -> None:
        """A function of the kernel's operands, and a chunk's start and length in elements."""
        names = [f"operand{number}" for number in range(len(kernel.operands))]
        parameters = [f"%{name}: !hal.buffer" for name in names] + ["%start: i64", "%length: i64"]
        function = _Function(kernel.name, parameters)
        number, compute = function.constant, function.compute
        start = function.define("arith.index_cast %start : i64 to index")
        length = function.define("arith.index_cast %length : i64 to index")
        blocks = compute("ceildivui", length, number(BLOCK_ELEMENTS))
        first_block = compute("divui", start, number(BLOCK_ELEMENTS))
        ranges = []
        for name, operand in zip(names, kernel.operands, strict=True):
            itemsize = number(operand.dtype.itemsize)
            at, count = number(0), number(operand.size)
            if operand.per_block:
                at, count = (start, length) if operand.size > 1 else (first_block, blocks)
            at, count = compute("muli", at, itemsize), compute("muli", count, itemsize)
            function.import_buffer(name, compute("addi", at, count))
            ranges.append(function.range("rw" if operand.written else "ro", name, at, count))
        narrow = function.define("arith.trunci %length : i64 to i32")
        symbol = self.symbol(kernel.code, None)
        function.execute([[f"{symbol}[{blocks}]({narrow} : i32) {{{', '.join(ranges)}}}"]])
        self._parts.append(function.text())

    def _schedule(self, function: "_Function", steps: Sequence[Step]) -> int:
        """Returns the work that threads could share, less the cost of waking them."""
        gain = 0
        for is_loop, run in itertools.groupby(steps, key=lambda step: isinstance(step, Loop)):
            waves: list[list[tuple[Kernel, str]]] = []
            for step in run:
                if isinstance(step, Loop):
                    gain += self._loop(function, step)
                    continue
                if not waves or any(collide(step, other) for other, _ in waves[-1]):
                    waves.append([])
                code = self._generate(step)
                waves[-1].append((step, self._dispatch(function, step, code)))
                gain += code.shared_work
            if not is_loop:
                function.execute([[dispatch for _, dispatch in wave] for wave in waves])
                gain -= _WAKING_WORK + len(waves) * _BARRIER_WORK
        return gain

    def _loop(self, function: "_Function", loop: Loop) -> int:
        """Several turns share a submission, which costs more than a small body does."""
        is_innermost = not any(isinstance(step, Loop) for step in loop.body)
        turns = max(1, _LOOP_DISPATCHES // len(loop.body)) if is_innermost else 1
        count, rest = divmod(loop.count, turns)
        gain = 0
        for _ in function.repeat(count) if count else ():
            gain = count * self._schedule(function, loop.body * turns)
        return gain + self._schedule(function, loop.body * rest)

    def _dispatch(self, function: "_Function", kernel: Kernel, code: Builder) -> str:
        ranges = []
        for buffer in kernel.buffers:
            assert buffer.place is not None
            argument, start = buffer.place
            access = "rw" if buffer in kernel.writes else "ro"
            extent = function.constant(start), function.constant(max(buffer.byte_size, 1))
            ranges.append(function.range(access, argument, *extent))
        return f"{self.symbol(code, code.groups)} {{{', '.join(ranges)}}}"

    def symbol(self, code: Builder, groups: int | None) -> str:
        """Equal kernels compile once. With no `groups`, each dispatch gives their number."""
        key = code.function("kernel"), groups
        if key not in self._symbols:
            executable, place = divmod(len(self._symbols), _KERNELS_PER_EXECUTABLE)
            name = f"kernel{len(self._symbols)}"
            self._symbols[key] = f"@executable{executable}::@{name}"
            if not place:
                self._executables.append([])
            self._executables[-1].append((_export(name, groups), code.function(name)))
        return self._symbols[key]


def _export(name: str, groups: int | None) -> str:
    return (
        f"stream.executable.export public @{name} "
        f"workgroups({'' if groups else '%groups: index'}) -> (index, index, index) {{\n"
        + (f"%groups = arith.constant {groups} : index\n" if groups else "")
        + "%one = arith.constant 1 : index\n"
        "stream.return %groups, %one, %one : index, index, index\n}"
    )


class _Function:
    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self._header = f"util.func public @{name}({', '.join(parameters)})"
        self._constants: dict[int, str] = {}
        self._lines: list[str] = []
        self._names = (f"%v{number}" for number in itertools.count())
        self._sizes: dict[str, str] = {}
        self._used: dict[str, None] = {}

    def text(self) -> str:
        constants = [f"{name} = arith.constant {n} : index" for n, name in self._constants.items()]
        body = "\n".join(constants + self._lines)
        return f"{self._header} attributes {{iree.abi.stub}} {{\n{body}\nutil.return\n}}"

    def constant(self, value: int) -> str:
        return self._constants.setdefault(value, f"%c{value}")

    def define(self, text: str) -> str:
        self._lines.append(f"{(name := next(self._names))} = {text}")
        return name

    def compute(self, op: str, a: str, b: str) -> str:
        return self.define(f"arith.{op} {a}, {b} : index")

    def import_buffer(self, argument: str, size: str) -> None:
        self._sizes[argument] = size
        self._lines.append(
            f"%{argument}_resource = stream.tensor.import %{argument} : !hal.buffer"
            f" -> tensor<?xi8>{{{size}}} in {self._type(argument)}"
        )

    def range(self, access: str, argument: str, start: str, length: str) -> str:
        self._used[argument] = None
        return f"{access} %{argument}_bound[{start} for {length}] : {self._type(argument)}"

    def execute(self, waves: Sequence[Sequence[str]]) -> None:
        """Run waves one after another, and wait for the last. A wave's dispatches may overlap."""
        captures = ", ".join(f"%{a}_resource as %{a}_bound: {self._type(a)}" for a in self._used)
        regions = ("\n".join(f"stream.cmd.dispatch {each}" for each in wave) for wave in waves)
        body = "\n".join(f"stream.cmd.concurrent {{\n{region}\n}}" for region in regions)
        done = self.define(
            f"stream.cmd.execute with({captures}) {{\n{body}\n}} => !stream.timepoint"
        )
        first = next(iter(self._used))
        waited = self.define(
            f"stream.timepoint.await {done} => %{first}_resource : {self._type(first)}"
        )
        # Nothing is returned, so IREE would otherwise drop the wait.
        self.define(f"util.optimization_barrier {waited} : {_RESOURCE}")
        self._used.clear()

    def repeat(self, count: int) -> Iterator[None]:
        """A loop around what is added in the body of a `for` over this."""
        test, body, after = (f"^{next(self._names)[1:]}" for _ in range(3))
        turn = next(self._names)
        self._lines += [f"cf.br {test}({self.constant(0)} : index)", f"{test}({turn}: index):"]
        more = self.define(f"arith.cmpi ult, {turn}, {self.constant(count)} : index")
        self._lines += [f"cf.cond_br {more}, {body}, {after}", f"{body}:"]
        yield
        following = self.compute("addi", turn, self.constant(1))
        self._lines += [f"cf.br {test}({following} : index)", f"{after}:"]

    def _type(self, argument: str) -> str:
        return f"{_RESOURCE}{{{self._sizes[argument]}}}"
