"""One flat graph as a function over tensors, which dispatches Firebrick's kernels."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import fx

from firebrick.compile.codegen.memory import BYTE
from firebrick.compile.codegen.values import mlir_type
from firebrick.compile.ir.expressions import BOOL, Buffer
from firebrick.compile.ir.kernel import Kernel, Loop, Statement
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.iree.standalone.float32 import Float32Context
from firebrick.compile.iree.standalone.float64 import as_bits
from firebrick.compile.lowering.context import Type
from firebrick.compile.lowering.graph import lower_graph, type_of
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.passes.pass_list import optimise_standalone
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.program import FlatProgram

# IREE's status codes.
_INVALID_ARGUMENT, _OUT_OF_RANGE = 3, 11


def quoted(text: str) -> str:
    plain = range(ord(" "), ord("~") + 1)
    escaped = (chr(b) if b in plain and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


def tensor_type(shape: Sequence[int], dtype: np.dtype) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{mlir_type(dtype)}>"


class Types:
    """The MLIR types of the tensors inside a module."""

    def __init__(self, *, native_float64: bool) -> None:
        self._native_float64 = native_float64

    def given(self, shape: Sequence[int], dtype: np.dtype) -> str:
        return tensor_type(shape, dtype if self._native_float64 else as_bits(dtype))

    def stored(self, shape: Sequence[int], dtype: np.dtype) -> str:
        """Kernels keep a bool in a byte, where a constant of i1 would pack it."""
        return self.given(shape, BYTE if dtype == BOOL else dtype)


class TensorFunction:
    """Each buffer is a tensor, and a dispatch that writes to it gives its next value."""

    def __init__(
        self, flat: FlatProgram, executable: Callable[[Kernel], str], types: Types
    ) -> None:
        self._flat, self._executable = flat, executable
        self._given, self._stored = types.given, types.stored
        self._context = Float32Context()
        self._sources: dict[fx.Node, LazyValue] = {}
        self._types: dict[Buffer, str] = {}
        self._values: dict[Buffer, str] = {}
        self._lines: list[str] = []
        self._names = (f"%v{number}" for number in itertools.count())

    def text(
        self,
        name: str,
        arguments: Mapping[str, fx.Node],
        results: Mapping[str, fx.Node],
        dtypes: Mapping[str, np.dtype],
        diagnostics: Diagnostics,
    ) -> str:
        """State that is no argument is read from globals, and written back if all checks hold.

        `dtypes` are those in which the caller gives arguments, if not the graph's.
        """
        flat, before = self._flat, len(diagnostics)
        parameters = [
            self._parameter(key, node, dtypes.get(key)) for key, node in arguments.items()
        ]
        self._read_state()
        outputs = [self._allocate(_type_of(node), self._given) for node in results.values()]
        writes = [self._allocate(_type_of(node), self._stored) for node in flat.writes.values()]
        statements = self._lower(
            name, [*results.values(), *flat.writes.values()], outputs + writes, diagnostics
        )
        if len(diagnostics) > before:
            return ""
        self._zeros(self._context.flags)
        self._run(statements)
        self._check()
        for key, buffer in zip(flat.writes, writes, strict=True):
            value, kind = self._value(buffer), self._type(buffer)
            self._lines.append(f"util.global.store {value}, @{global_name(key)} : {kind}")
        values, types = list(map(self._value, outputs)), list(map(self._type, outputs))
        self._lines.append(f"return {', '.join(values)} : {', '.join(types)}".removesuffix(" : "))
        returns = ", ".join(map(self._labelled, results, map(_type_of, results.values())))
        header = f"func.func @{quoted(name)}({', '.join(parameters)}) -> ({returns})"
        return "\n  ".join([f"{header} {{", *self._lines]) + "\n}"

    def _parameter(self, label: str, node: fx.Node, dtype: np.dtype | None) -> str:
        kind = _type_of(node) if dtype is None else Type(_type_of(node).shape, dtype)
        buffer = self._source(node, kind, self._given)
        self._values[buffer] = next(self._names)
        return f"{self._values[buffer]}: {self._labelled(label, kind)}"

    def _labelled(self, label: str, kind: Type) -> str:
        """The encoding is the type that the caller sees, and iree-compile leaves it alone."""
        inside, outside = self._given(kind.shape, kind.dtype), tensor_type(kind.shape, kind.dtype)
        encoding = f", iree.abi.encoding = {outside}" * (inside != outside)
        return f"{inside} {{iree.abi.name = {quoted(label)}{encoding}}}"

    def _read_state(self) -> None:
        for key, node in self._flat.state.items():
            if node not in self._sources:
                buffer = self._source(node, _type_of(node), self._stored)
                if buffer.size:
                    self._set(buffer, f"util.global.load @{global_name(key)}")
        if (random_key := self._flat.key) not in self._sources:
            self._zeros(self._source(random_key, _type_of(random_key), self._stored))

    def _source(self, node: fx.Node, kind: Type, typed: Callable[..., str]) -> Buffer:
        buffer = self._allocate(kind, typed)
        self._sources[node] = LazyValue.over(buffer, kind.shape).cast(_type_of(node).dtype)
        return buffer

    def _allocate(self, kind: Type, typed: Callable[..., str]) -> Buffer:
        buffer = Buffer(kind.dtype, math.prod(kind.shape))
        self._types[buffer] = typed(kind.shape, kind.dtype)
        return buffer

    def _lower(
        self,
        name: str,
        nodes: Sequence[fx.Node],
        buffers: Sequence[Buffer],
        diagnostics: Diagnostics,
    ) -> list[Statement]:
        context, destinations = self._context, defaultdict(list)
        for node, buffer in zip(nodes, buffers, strict=True):
            destinations[node].append(buffer)

        def deliver(node: fx.Node, array: LazyValue) -> LazyValue:
            for buffer in destinations.get(node, ()):
                array = context.write(LazyValue.over(buffer, array.shape), array)
            return array

        before = len(diagnostics)
        lower_graph(context, self._flat.graph, self._sources, diagnostics, deliver)
        if len(diagnostics) > before:
            return []
        inputs = list(self._types.keys() - set(buffers))
        program = Program(name, inputs, buffers, context.flags, context.statements)
        return statements_of(optimise_standalone(program).main)

    def _run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                self._loop(statement)
                continue
            values = ", ".join(map(self._value, statement.buffers))
            types = ", ".join(map(self._type, statement.buffers))
            tied = ", ".join(map(self._value, statement.writes))
            dispatch = (
                f"flow.dispatch {self._executable(statement)}({values}) : ({types}) -> ({tied})"
            )
            self._lines.append(f"{self._rename(list(statement.writes))} = {dispatch}")

    def _loop(self, loop: Loop) -> None:
        carried = list(loop.writes)
        if not carried:
            return
        for buffer in loop.reads:
            self._value(buffer)
        initial = list(map(self._value, carried))
        start, stop, step = (self._constant(n, "index") for n in (0, loop.count, 1))
        self._rename(carried)
        pairs = ", ".join(f"{self._values[b]} = {v}" for b, v in zip(carried, initial, strict=True))
        types, at = ", ".join(map(self._type, carried)), len(self._lines)
        self._run(loop.body)
        self._lines += [f"scf.yield {', '.join(map(self._value, carried))} : {types}", "}"]
        header = f"scf.for {next(self._names)} = {start} to {stop} step {step} iter_args({pairs})"
        self._lines.insert(at, f"{self._rename(carried)} = {header} -> ({types}) {{")

    def _check(self) -> None:
        flags = self._context.flags
        for number, check in enumerate(self._context.checks):
            at = self._constant(number, "index")
            flag = self._define(
                f"flow.tensor.load {self._value(flags)}[{at}] : {self._type(flags)}"
            )
            code = self._constant(_OUT_OF_RANGE if check["is_index"] else _INVALID_ARGUMENT, "i32")
            failed = self._define(f"arith.extui {flag} : i8 to i32")
            status = self._define(f"arith.muli {failed}, {code} : i32")
            self._lines.append(f"util.status.check_ok {status}, {quoted(check['message'])}")

    def _value(self, buffer: Buffer) -> str:
        if buffer not in self._values:
            # IREE would merge two of flow.tensor.empty, and a kernel's results with them.
            self._set(buffer, "flow.tensor.alloca")
        return self._values[buffer]

    def _type(self, buffer: Buffer) -> str:
        return self._types.get(buffer) or self._stored([max(buffer.size, 1)], buffer.dtype)

    def _zeros(self, buffer: Buffer) -> None:
        self._set(buffer, "arith.constant dense<0>")

    def _set(self, buffer: Buffer, operation: str) -> None:
        self._values[buffer] = self._define(f"{operation} : {self._type(buffer)}")

    def _rename(self, buffers: Sequence[Buffer]) -> str:
        self._values.update({buffer: next(self._names) for buffer in buffers})
        return ", ".join(self._values[buffer] for buffer in buffers)

    def _constant(self, value: int, kind: str) -> str:
        return self._define(f"arith.constant {value} : {kind}")

    def _define(self, text: str) -> str:
        self._lines.append(f"{(name := next(self._names))} = {text}")
        return name


def global_name(key: str) -> str:
    return quoted(f"state.{key}")


def _type_of(node: fx.Node) -> Type:
    return type_of(node.meta["val"])
