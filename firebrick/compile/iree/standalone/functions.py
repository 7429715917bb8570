"""One flat graph as a function over tensors, which dispatches Firebrick's kernels."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import fx

from firebrick.compile.codegen.memory import BYTE
from firebrick.compile.codegen.values import mlir_type
from firebrick.compile.ir.expressions import BOOL, INT64, Buffer
from firebrick.compile.ir.kernel import Kernel, Loop, Statement
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.iree.host import INVALID_ARGUMENT, OUT_OF_RANGE, HostWriter, quoted
from firebrick.compile.iree.standalone.float32 import Float32Context
from firebrick.compile.iree.standalone.float64 import as_bits
from firebrick.compile.lowering.context import Type
from firebrick.compile.lowering.graph import lower_graph, type_of
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.passes.pass_list import optimise_standalone
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.program import FlatProgram
from firebrick.runtime.sizes import bound, dims_of, is_free


def tensor_type(shape: Sequence[int], dtype: np.dtype) -> str:
    axes = "".join("?x" if is_free(size) else f"{size}x" for size in shape)
    return f"tensor<{axes}{mlir_type(dtype)}>"


class Types:
    """The MLIR types of the tensors inside a module."""

    def __init__(self, *, native_float64: bool) -> None:
        self._native_float64 = native_float64

    def given(self, shape: Sequence[int], dtype: np.dtype) -> str:
        return tensor_type(shape, dtype if self._native_float64 else as_bits(dtype))

    def stored(self, shape: Sequence[int], dtype: np.dtype) -> str:
        """Kernels keep a bool in a byte, where a constant of i1 would pack it."""
        return self.given(shape, BYTE if dtype == BOOL else dtype)


class TensorFunction(HostWriter):
    """Each buffer is a tensor, and a dispatch that writes to it gives its next value.

    Kernels count on room for the bound, so a buffer of a free size is a flat tensor that has it.
    Arguments are copied to the start of such a tensor, and results are sliced from one.
    """

    def __init__(
        self, flat: FlatProgram, executable: Callable[[Kernel], str], types: Types
    ) -> None:
        super().__init__()
        self._flat, self._executable = flat, executable
        self._given, self._stored = types.given, types.stored
        self._context = Float32Context()
        self._sources: dict[fx.Node, LazyValue] = {}
        self._types: dict[Buffer, str] = {}
        self._values: dict[Buffer, str] = {}
        self._sizes = Buffer(INT64, len(flat.dims)) if flat.dims else None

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
        given = {key: next(self._names) for key in arguments}
        kinds = {key: _type_of(node) for key, node in arguments.items()}
        kinds |= {key: Type(kinds[key].shape, dtype) for key, dtype in dtypes.items()}
        self._read_sizes(given, kinds)
        for key, node in arguments.items():
            self._take(self._source(node, kinds[key], self._given), given[key], kinds[key])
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
            self.write(f"util.global.store {value}, @{global_name(key)} : {kind}")
        returned = list(map(_type_of, results.values()))
        values = ", ".join(map(self._result, outputs, returned))
        types = ", ".join(self._given(kind.shape, kind.dtype) for kind in returned)
        self.write(f"return {values} : {types}".removesuffix(" : "))
        parameters = ", ".join(f"{given[key]}: {self._labelled(key, kinds[key])}" for key in given)
        returns = ", ".join(map(self._labelled, results, returned))
        header = f"func.func @{quoted(name)}({parameters}) -> ({returns})"
        return "\n  ".join([f"{header} {{", *self.body()]) + "\n}"

    def _read_sizes(self, given: Mapping[str, str], kinds: Mapping[str, Type]) -> None:
        """Fills the table of sizes from the arguments' shapes, and refuses any that do not fit."""
        if not self._sizes:
            return
        lengths = [self._lengths(given[key], kind) for key, kind in kinds.items()]
        shapes = [kind.shape for kind in kinds.values()]
        table = self.find_dims(self._flat.dims, shapes, lambda n, axis: lengths[n][axis])
        for key, shape, own in zip(kinds, shapes, lengths, strict=True):
            for axis, length in own.items():
                (dim,) = dims_of(size := shape[axis])
                message = (
                    f"The size of axis {axis} of {key} must be {size}, where {dim.name} is from "
                    f"{dim.low} to {dim.high} and the same in all arguments."
                )
                differs = self.define(f"arith.cmpi ne, {length}, {self.size(size)} : index")
                self.fail_if(differs, "i1", INVALID_ARGUMENT, message)
        self._set(self._sizes, f"tensor.from_elements {', '.join(table)}")

    def _lengths(self, value: str, kind: Type) -> dict[int, str]:
        """What an argument really has on each free axis."""
        tensor = self._given(kind.shape, kind.dtype)
        return {
            axis: self.define(f"tensor.dim {value}, {self.constant(axis)} : {tensor}")
            for axis, size in enumerate(kind.shape)
            if is_free(size)
        }

    def _take(self, buffer: Buffer, value: str, kind: Type) -> None:
        if not is_free(*kind.shape):
            self._values[buffer] = value
            return
        # IREE believes the sizes that are written here, and would drop the checks of computed ones.
        lengths = ", ".join(self._lengths(value, kind).values())
        shaped = f"{self._given(kind.shape, kind.dtype)}{{{lengths}}}"
        flat = self._sized(Type((buffer.size,), kind.dtype))
        value = self.define(f"flow.tensor.reshape {value} : {shaped} -> {flat}")
        room, whole = self._value(buffer), self._type(buffer)
        self._values[buffer] = self.define(
            f"flow.tensor.update {value}, {room}[{self.constant(0)}] : {flat} -> {room} as {whole}"
        )

    def _result(self, buffer: Buffer, kind: Type) -> str:
        value = self._value(buffer)
        if not is_free(*kind.shape):
            return value
        shaped, flat = self._sized(kind), self._sized(Type((buffer.size,), kind.dtype))
        part = f"{value}[{self.constant(0)} for {self.size(buffer.size)}]"
        value = self.define(f"flow.tensor.slice {part} : {self._type(buffer)} -> {flat}")
        return self.define(f"flow.tensor.reshape {value} : {flat} -> {shaped}")

    def _sized(self, kind: Type) -> str:
        """The type with the values of its free axes, as the flow dialect writes it."""
        free = ", ".join(self.size(size) for size in kind.shape if is_free(size))
        return self._given(kind.shape, kind.dtype) + (f"{{{free}}}" if free else "")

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
        shape = [bound(buffer.size)] if is_free(*kind.shape) else kind.shape
        self._types[buffer] = typed(shape, kind.dtype)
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
        program = Program(
            name, inputs, buffers, context.flags, context.statements, sizes=self._sizes
        )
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
            self.write(f"{self._rename(list(statement.writes))} = {dispatch}")

    def _loop(self, loop: Loop) -> None:
        carried = list(loop.writes)
        if not carried:
            return
        for buffer in loop.reads:
            self._value(buffer)
        initial = list(map(self._value, carried))
        start, stop, step = map(self.size, (0, loop.count, 1))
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
            element = f"{self._value(flags)}[{self.constant(number)}]"
            flag = self.define(f"flow.tensor.load {element} : {self._type(flags)}")
            code = OUT_OF_RANGE if check["is_index"] else INVALID_ARGUMENT
            self.fail_if(flag, "i8", code, check["message"])

    def _value(self, buffer: Buffer) -> str:
        if buffer not in self._values:
            # IREE would merge two of flow.tensor.empty, and a kernel's results with them.
            self._set(buffer, "flow.tensor.alloca")
        return self._values[buffer]

    def _type(self, buffer: Buffer) -> str:
        return self._types.get(buffer) or self._stored([max(bound(buffer.size), 1)], buffer.dtype)

    def _zeros(self, buffer: Buffer) -> None:
        self._set(buffer, "arith.constant dense<0>")

    def _set(self, buffer: Buffer, operation: str) -> None:
        self._values[buffer] = self.define(f"{operation} : {self._type(buffer)}")

    def _rename(self, buffers: Sequence[Buffer]) -> str:
        self._values.update({buffer: next(self._names) for buffer in buffers})
        return ", ".join(self._values[buffer] for buffer in buffers)


def global_name(key: str) -> str:
    return quoted(f"state.{key}")


def _type_of(node: fx.Node) -> Type:
    return type_of(node.meta["val"])
