"""A GPU's kernel as code for a CPU, on which one thread plays all of a workgroup's.

The code is cut into blocks wherever threads meet. A warp runs a block lane by lane, and goes from
block to block until it reaches a barrier. Values that outlive a block are kept for each thread.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from firebrick.compile.codegen.gpu.hardware import WARP, Gpu
from firebrick.compile.codegen.gpu.pointers import GENERIC
from firebrick.compile.codegen.gpu.workgroup import THREADS, Shuffle, Workgroup, allocation
from firebrick.compile.codegen.values import Carried, Value, select
from firebrick.compile.ir.expressions import BOOL, INT32, INT64

PARAMETER_BYTES = 4096
_NAME = re.compile(r"%v\d+")

# A warp's state is twice the number of its next block, plus 1 if it waits there. It ends at -1.
_SCHEDULER = """\
%zero = arith.constant 0 : i64
%one = arith.constant 1 : i64
%ended = arith.constant -1 : i64
%lanes = arith.constant {lanes} : i64
%warps = arith.constant {warps} : i64
scf.for %warp = %zero to %warps step %one : i64 {{
%state = llvm.getelementptr %states[%warp] : (!llvm.ptr, i64) -> !llvm.ptr, i64
llvm.store %zero, %state : i64, !llvm.ptr
}}
scf.while : () -> () {{
%all = scf.for %warp = %zero to %warps step %one iter_args(%so_far = %ended) -> i64 : i64 {{
%state = llvm.getelementptr %states[%warp] : (!llvm.ptr, i64) -> !llvm.ptr, i64
%first = arith.muli %warp, %lanes : i64
%start = llvm.load %state : !llvm.ptr -> i64
%stop = scf.while (%now = %start) : (i64) -> i64 {{
%number = arith.shrsi %now, %one : i64
%block = arith.index_cast %number : i64 to index
%next = scf.for %lane = %zero to %lanes step %one iter_args(%last = %zero) -> i64 : i64 {{
%thread = arith.addi %first, %lane : i64
{prologue}
%chosen = scf.index_switch %block -> i64
{cases}
default {{
scf.yield %ended : i64
}}
scf.yield %chosen : i64
}}
%waits = arith.andi %next, %one : i64
%runs = arith.cmpi eq, %waits, %zero : i64
scf.condition(%runs) %next : i64
}} do {{
^bb0(%again: i64):
scf.yield %again : i64
}}
llvm.store %stop, %state : i64, !llvm.ptr
%both = arith.andi %so_far, %stop : i64
scf.yield %both : i64
}}
%busy = arith.cmpi ne, %all, %ended : i64
scf.condition(%busy)
}} do {{
scf.yield
}}"""


class _Cut(str):
    """Among the lines, the end of one block and the start of the one that has this name."""

    state: str  # the name of what the block that ends gives as its warp's state
    assigned: Sequence[tuple[Value, Value]]  # variables of loops, and their new values


@dataclass
class _Block:
    number: int
    lines: list[str] = field(default_factory=list)
    end: _Cut | None = None


class EmulatedWorkgroup(Workgroup):
    """Its one binding holds the addresses of the kernel's own, and then the operands."""

    spaces = GENERIC, GENERIC

    def __init__(self, gpu: Gpu, threads: int = THREADS) -> None:
        super().__init__(gpu, threads)
        self._types: dict[str, str] = {}
        self._arrays: list[str] = []
        self._blocks = iter(range(1, 2**31))

    def barrier(self) -> None:
        self._continue(waits=True)

    def warp_barrier(self) -> None:
        self._continue()

    def _shuffle_word(self, word: Value, how: Shuffle, by: Value) -> Value:
        words, lane, step = self._array(INT32, WARP, GENERIC), self.lane, by.cast(INT64) & WARP - 1
        self._arrays += allocation(words.name, WARP * INT32.itemsize)
        words.store(lane, word)
        self._continue()
        other = {"idx": step, "up": lane - step, "down": lane + step, "bfly": lane ^ step}[how]
        return words.load(select((other >= 0) & (other < WARP), other, lane))

    def define(self, text: str, dtype: np.dtype, lanes: int | None = None) -> Value:
        value = super().define(text, dtype, lanes)
        if text.startswith("arith.constant"):
            self._prologue.append(self._lines.pop())
        return self._typed(value)

    def pure(self, text: str, dtype: np.dtype, lanes: int | None = None) -> Value:
        return self._typed(super().pure(text, dtype, lanes))

    @contextmanager
    def _branch(self, condition: Value) -> Iterator[None]:
        at = len(self._lines)
        with super()._branch(condition):
            yield
        if body := self._cut_body(at, -1):
            inside, after = next(self._blocks), next(self._blocks)
            self._choose(condition, inside, after)
            self._lines += body
            self._jump(after, after)

    @contextmanager
    def _repeating(
        self, first: Value, last: Value, stride: Value, carry: Sequence[Value]
    ) -> Iterator[tuple[Value, Carried]]:
        with super()._repeating(first, last, stride, carry) as (counter, carried):
            at, variables = len(self._lines) - 1, [*carried]
            yield counter, carried
            updated = [*carried]
        if not (body := self._cut_body(at, -1 - bool(carry))):
            # A result such as %v1#0 could not be loaded under its own name.
            carried[:] = [select(self.constant(True, BOOL), x, x) for x in carried]
            return
        test, inside, after = (next(self._blocks) for _ in range(3))
        carried[:], variables = variables, list(map(self._typed, [counter, *variables]))
        self._jump(test, test, list(zip(variables, [first, *carry], strict=True)))
        self._choose(counter < last, inside, after)
        self._lines += body
        self._jump(test, after, list(zip(variables, [counter + stride, *updated], strict=True)))

    def function(self, name: str) -> str:
        blocks = [_Block(0)]
        for line in self._lines:
            if isinstance(line, _Cut):
                blocks[-1].end = line
                blocks.append(_Block(int(line)))
            else:
                blocks[-1].lines.append(line)
        prologue = [*self._prologue, *self._size_lines]
        known = {*self._pointers, *self._operands, *_defined([*self._arrays, *prologue])}
        needs = [sorted(_used(block) - _defined(block.lines) - known) for block in blocks]
        assigned = (x.name for block in blocks if block.end for x, _ in block.end.assigned)
        kept = sorted({*assigned, *(each for names in needs for each in names)})
        cases = [self._case(block, names, kept) for block, names in zip(blocks, needs, strict=True)]
        lines = [
            f"func.func @{name}(%binding: !stream.binding) attributes {{translation_info = "
            "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} {",
            "%workgroup = stream.dispatch.workgroup.id[0] : index",
            "%group = arith.index_cast %workgroup : index to i64",
            f"%threads = arith.constant {self.threads} : i64",
            *self._parameter_lines(),
            *allocation("%shared", self.shared_bytes),
            *allocation("%states", self.threads // WARP * INT64.itemsize),
            *self._arrays,
            *(
                f"{x}_all = llvm.alloca %threads x {self._types[x]} : (i64) -> {GENERIC}"
                for x in kept
            ),
            _SCHEDULER.format(
                lanes=WARP,
                warps=self.threads // WARP,
                prologue="\n".join([*prologue, *(_own(x, self._types[x]) for x in kept)]),
                cases="\n".join(cases),
            ),
            "return\n}",
        ]
        return "\n".join(lines)

    def _case(self, block: _Block, needs: Sequence[str], kept: Sequence[str]) -> str:
        """A value is loaded under its own name, since no block sees another's."""
        types, end = self._types, block.end
        stores = [(x, x) for x in sorted(_defined(block.lines).intersection(kept))]
        stores += [(variable.name, value.name) for variable, value in end.assigned] if end else []
        return "\n".join(
            [
                f"case {block.number} {{",
                *(f"{x} = llvm.load {x}_own : {GENERIC} -> {types[x]}" for x in needs),
                *block.lines,
                *(f"llvm.store {value}, {x}_own : {types[x]}, {GENERIC}" for x, value in stores),
                f"scf.yield {end.state if end else '%ended'} : i64\n}}",
            ]
        )

    def _parameter_lines(self) -> Iterator[str]:
        table = f"memref<{PARAMETER_BYTES // INT64.itemsize}xi64>"
        yield "%origin = arith.constant 0 : index"
        yield f"%table = stream.binding.subspan %binding[%origin] : !stream.binding -> {table}"
        for number, name in enumerate([*self._pointers, *self._operands]):
            yield f"{name}_at = arith.constant {number} : index"
            yield f"{name}_word = memref.load %table[{name}_at] : {table}"
            op, kind = (
                ("arith.trunci", "i32") if name in self._operands else ("llvm.inttoptr", GENERIC)
            )
            yield f"{name} = {op} {name}_word : i64 to {kind}"

    def _allocation(self, name: str, size: int) -> list[str]:
        size += -size % 16
        self._arrays += allocation(f"{name}_all", size * self.threads)
        return [_own(name, f"!llvm.array<{size} x i8>").replace("_own", "", 1)]

    def _typed(self, value: Value) -> Value:
        self._types[value.name] = value.type
        return value

    def _cut_body(self, header: int, end: int) -> list[str]:
        """Takes out the region that starts at this line and returns its body, if it has a cut."""
        body = self._lines[header + 1 : end]
        if not any(isinstance(line, _Cut) for line in body):
            return []
        del self._lines[header:]
        return body

    def _continue(self, *, waits: bool = False) -> None:
        block = next(self._blocks)
        self._cut(self.constant(2 * block + waits, INT64), block)

    def _jump(self, to: int, then: int, assigned: Sequence[tuple[Value, Value]] = ()) -> None:
        self._cut(self.constant(2 * to, INT64), then, assigned)

    def _choose(self, condition: Value, yes: int, no: int) -> None:
        self._cut(select(condition, 2 * yes, 2 * no), yes)

    def _cut(self, state: Value, then: int, assigned: Sequence[tuple[Value, Value]] = ()) -> None:
        cut = _Cut(then)
        cut.state, cut.assigned = state.name, assigned
        self._lines.append(cut)


def _own(name: str, kind: str) -> str:
    types = f"({GENERIC}, i64) -> {GENERIC}, {kind}"
    return f"{name}_own = llvm.getelementptr {name}_all[%thread] : {types}"


def _defined(lines: Sequence[str]) -> set[str]:
    """Results, and the counters and carried values of loops, all of which stand before a `=`."""
    return {name for line in lines for name in re.findall(r"(%v\d+)(?::\d+)? =", line)}


def _used(block: _Block) -> set[str]:
    end = block.end
    ending = [end.state, *(value.name for _, value in end.assigned)] if end else []
    return {name for line in (*block.lines, *ending) for name in _NAME.findall(line)}
