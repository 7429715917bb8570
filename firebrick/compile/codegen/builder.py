"""A small typed builder, so that kernels read as loops and vectors. It writes MLIR."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import HALF_BITS, Index, Value, mlir_type
from firebrick.compile.ir.expressions import BOOL, FLOAT16, FLOAT32, INT32, INT64

# Spares IREE its tiling and bufferization, which would find nothing to do.
_SCHEDULED = "pipeline = #iree_codegen.no_pipeline"

# For floats, signed integers and unsigned ones; bools count as unsigned.
_BINARY = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "and": (None, "andi", "andi"),
    "or": (None, "ori", "ori"),
    "xor": (None, "xori", "xori"),
    "shl": (None, "shli", "shli"),
    "shr": (None, "shrsi", "shrui"),
}
_PREDICATES = {
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
    **{name: (f"o{name}", f"s{name}", f"u{name}") for name in ("lt", "le", "gt", "ge")},
}


class Carried(list[Value]):
    """Values that a loop passes from turn to turn. After it, they are the last turn's."""

    def update(self, values: Iterable[Value]) -> None:
        self[:] = [new.broadcast(old.lanes) for old, new in zip(self, list(values), strict=True)]


class Builder:
    """One kernel. `groups` copies of it run in parallel, each knowing its own `group()`."""

    keeps_denormals = False  # IREE has a CPU take them for zero
    translation = ""  # more for IREE to know about the kernel

    def __init__(self) -> None:
        self.groups = 1
        self.shared_work = 0  # instructions on single elements that threads can divide
        self.stack_bytes = 0
        self.is_alone = False
        self.origins: dict[tuple[str, np.dtype], Value] = {}  # the bits of widened halves
        self._parameters: list[str] = []
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._names = (f"%v{number}" for number in itertools.count())
        self._scopes: list[dict[str, str]] = [{}]

    def function(self, name: str) -> str:
        body = "\n".join(self._prologue + self._lines)
        info = f"translation_info = #iree_codegen.translation_info<{_SCHEDULED}{self.translation}>"
        header = f"func.func @{name}({', '.join(self._parameters)}) attributes {{{info}}}"
        return f"{header} {{\n{body}\nreturn\n}}"

    def globals(self) -> str:
        """What the function refers to. Only kernels with the same share an executable."""
        return ""

    def type_of(self, dtype: np.dtype, lanes: int | None = None) -> str:
        return mlir_type(dtype, lanes)

    def binding(self, dtype: np.dtype, size: int) -> MemRef:
        """The next buffer of the dispatch."""
        return self.views([(dtype, size, 0)])[0]

    def views(self, parts: Iterable[tuple[np.dtype, int, int]]) -> list[MemRef]:
        """Several arrays in the next buffer of the dispatch: (dtype, size, byte offset)."""
        self._parameters.append(f"{(binding := next(self._names))}: !stream.binding")
        memories = []
        for dtype, size, start in parts:
            memories.append(memory := MemRef(self, next(self._names), dtype, size))
            self.write(
                f"{memory.name} = stream.binding.subspan {binding}[{self.index(start)}]"
                f" : !stream.binding -> {memory.type}"
            )
        return memories

    def operand(self) -> Value:
        """The next integer of the dispatch."""
        self._parameters.append(f"{(name := next(self._names))}: i32")
        return Value(self, name, INT32).cast(INT64)

    def stack(self, dtype: np.dtype, size: int) -> MemRef:
        memory = MemRef(self, next(self._names), dtype, size)
        self.stack_bytes += size * dtype.itemsize + 64
        self._prologue.append(f"{memory.name} = memref.alloca() alignment = 64 : {memory.type}")
        return memory

    def group(self) -> Value:
        number = self.pure("stream.dispatch.workgroup.id[0] : index", INT64)
        return self.pure(f"arith.index_cast {number.name} : index to i64", INT64)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For work that has already fallen to one workgroup."""
        before, self.is_alone = self.is_alone, True
        yield
        self.is_alone = before

    def write(self, line: str) -> None:
        self._lines.append(line)

    def define(self, text: str, dtype: np.dtype, lanes: int | None = None) -> Value:
        self.write(f"{(name := next(self._names))} = {text}")
        return Value(self, name, dtype, lanes)

    def pure(self, text: str, dtype: np.dtype, lanes: int | None = None) -> Value:
        """Like `define`, but reuses an equal operation that is in scope."""
        name = next((scope[text] for scope in self._scopes if text in scope), None)
        if name is None:
            name = self._scopes[-1][text] = self.define(text, dtype).name
        return Value(self, name, dtype, lanes)

    def constant(self, value: Any, dtype: np.dtype, lanes: int | None = None) -> Value:
        """A number, or a sequence with one for each lane."""
        if isinstance(value, Sequence):
            literal = f"[{', '.join(_literal(each, dtype) for each in value)}]"
        else:
            literal = _literal(value, dtype)
        if lanes is not None:
            literal = f"dense<{literal}>"
        suffix = "" if dtype == BOOL and lanes is None else f" : {self.type_of(dtype, lanes)}"
        return self.pure(f"arith.constant {literal}{suffix}", dtype, lanes)

    def index(self, at: Index) -> str:
        if isinstance(at, int):
            return self.pure(f"arith.constant {at} : index", INT64).name
        return self.pure(f"arith.index_cast {at.name} : i64 to index", INT64).name

    def unify(self, *operands: Any, lanes: int | None = None) -> list[Value]:
        """Give values and Python numbers one type."""
        values = [each for each in operands if isinstance(each, Value)]
        if len(dtypes := {value.dtype for value in values} or {INT64}) > 1:
            raise TypeError(f"operands of different dtypes: {dtypes}")
        (dtype,) = dtypes
        lanes = next((value.lanes for value in values if value.lanes), lanes)
        return [
            each.broadcast(lanes) if isinstance(each, Value) else self.constant(each, dtype, lanes)
            for each in operands
        ]

    def unary(self, op: str, x: Value) -> Value:
        return self.pure(f"{op} {x.name} : {x.type}", x.dtype, x.lanes)

    def convert(self, op: str, x: Value, dtype: np.dtype) -> Value:
        """`op` is one of the arith dialect's casts."""
        if (target := self.type_of(dtype, x.lanes)) == x.type:
            return Value(self, x.name, dtype, x.lanes)
        return self.pure(f"arith.{op} {x.name} : {x.type} to {target}", dtype, x.lanes)

    def fused(self, a: Value, b: Value, c: Value) -> Value:
        if a.lanes is None:
            return a * b + c
        return self.pure(f"vector.fma {a.name}, {b.name}, {c.name} : {a.type}", a.dtype, a.lanes)

    def to_float16(self, x: Value) -> Value:
        return x.cast(FLOAT16).bitcast(HALF_BITS)

    def from_float16(self, bits: Value) -> Value:
        return bits.bitcast(FLOAT16).cast(FLOAT32)

    def binary(self, name: str, a: Any, b: Any) -> Value:
        if name in ("add", "mul"):
            value, other = (a, b) if isinstance(a, Value) else (b, a)
            if isinstance(other, int) and other == (name == "mul") and not value.is_float:
                return value
        a, b = self.unify(a, b)
        kind = {"f": 0, "i": 1}.get(a.dtype.kind, 2)
        operands = f"{a.name}, {b.name} : {a.type}"
        if name in _PREDICATES:
            op = "arith.cmpf" if a.is_float else "arith.cmpi"
            return self.pure(f"{op} {_PREDICATES[name][kind]}, {operands}", BOOL, a.lanes)
        return self.pure(f"arith.{_BINARY[name][kind]} {operands}", a.dtype, a.lanes)

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: int = 1, carry: Sequence[Value] = ()
    ) -> Iterator[tuple[Index, Carried]]:
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start, Carried(carry)
            return
        first, last, stride = (value.name for value in self.unify(start, stop, step))
        counter, result = Value(self, next(self._names), INT64), next(self._names)
        carried = Carried(Value(self, next(self._names), c.dtype, c.lanes) for c in carry)
        header = f"scf.for {counter.name} = {first} to {last} step {stride}"
        types = ", ".join(value.type for value in carry)
        if carry:
            pairs = ", ".join(f"{a.name} = {b.name}" for a, b in zip(carried, carry, strict=True))
            header = f"{result}:{len(carry)} = {header} iter_args({pairs}) -> ({types})"
        with self._region(f"{header} : i64"):
            yield counter, carried
            if carry:
                self.write(f"scf.yield {', '.join(value.name for value in carried)} : {types}")
        carried[:] = [Value(self, f"{result}#{i}", c.dtype, c.lanes) for i, c in enumerate(carry)]

    def each(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """A loop that carries nothing, as a `for` whose body Python runs once, or never."""
        if not (isinstance(start, int) and isinstance(stop, int) and start >= stop):
            with self.loop(start, stop, step) as (counter, _):
                yield counter

    def when(self, condition: Value | bool) -> Iterator[None]:
        """A branch, as a `for` whose body Python runs once, or never."""
        if isinstance(condition, Value):
            with self._region(f"scf.if {condition.name}"):
                yield
        elif condition:
            yield

    @contextmanager
    def _region(self, header: str) -> Iterator[None]:
        self.write(f"{header} {{")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.write("}")


def _literal(value: Any, dtype: np.dtype) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    bits = 8 * dtype.itemsize
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return hex(np.array(value, dtype).view(f"uint{bits}").item())
    return str((int(value) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
