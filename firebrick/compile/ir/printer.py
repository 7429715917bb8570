"""The kernel IR as text, for people to read. docs/internals/passes.md explains the notation."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import (
    Apply,
    Buffer,
    Constant,
    Expression,
    Load,
    Position,
    walk,
)
from firebrick.compile.ir.kernel import (
    Attention,
    Kernel,
    Loop,
    MainOp,
    Rows,
    Statement,
    store_expressions,
)
from firebrick.compile.ir.program import Program
from firebrick.runtime.sizes import Size, dims_of, is_free

_INDENT = "  "
_SETTINGS = str, int, float, Size


def program_text(program: Program) -> str:
    """Buffers are numbered by first use, so a pass that changes nothing leaves the same text."""
    printer = Printer()
    ends = {"inputs": program.filled, "outputs": program.outputs, "flags": [program.flags]}
    header = [f"{label}: {', '.join(map(printer.name, each))}" for label, each in ends.items()]
    dims = dims_of(*(buffer.size for buffer in program.inputs))
    header += [f"size {dim.name}: from {dim.low} to {dim.high}" for dim in dims]
    body = ["main:", *_indented(printer.lines(program.main))]
    body += ["commit:", *_indented(printer.lines(program.commit))] if program.commit else []
    buffers = ["buffers:", *_indented(printer.declarations())]
    return "\n".join([f"program {program.name!r}", *header, *buffers, *body, ""])


class Printer:
    """Gives each buffer one name in all that it prints."""

    def __init__(self) -> None:
        self._names: dict[Buffer, str] = {}

    def name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"b{len(self._names)}")

    def declarations(self) -> Iterator[str]:
        for buffer, name in self._names.items():
            place = " in {} bucket {} at byte {}".format(*buffer.place) if buffer.place else ""
            yield f"{name}: {buffer.dtype.name}[{buffer.size}]{place}"

    def lines(
        self, body: Sequence[Statement | Dispatch], bound: Mapping[Buffer, Buffer] | None = None
    ) -> Iterator[str]:
        """`bound` maps the statements' own buffers to those that a dispatch gives them."""
        for each in body:
            if isinstance(each, Dispatch):
                yield from self.lines([each.statement], each.bound)
            elif isinstance(each, Loop):
                yield f"loop {each.count} times:"
                yield from _indented(self.lines(each.body, bound))
            else:
                yield from self._kernel(each, bound or {})

    def _kernel(self, kernel: Kernel, bound: Mapping[Buffer, Buffer]) -> Iterator[str]:
        main_op = kernel.main_op
        kind = _main_op_text(main_op) if main_op else "elementwise"
        location = f"  # {' '.join(kernel.location.split())}" if kernel.location else ""
        yield f"{kind} for {_axes('i', kernel.shape)}:{location}"
        if isinstance(main_op, Rows):
            local = ", ".join(self.name(buffer) for buffer in main_op.local)
            yield from _indented([f"on the stack: {local}"] if local else [])
            yield from _indented(self.lines(main_op.stages, bound))
            return
        operands = [*main_op.operands, *main_op.results] if main_op else []
        roots = [*(each.expression for each in operands), *store_expressions(kernel.epilogue)]
        scope = _Scope(self, bound, len(kernel.shape), roots)
        for number, (name, expression, extents) in enumerate(operands):
            verb = "reads" if main_op and number < len(main_op.operands) else "writes"
            scope.add(f"{verb} {name} for {_axes('k', extents)}: {scope.text(expression)}")
        for store in kernel.epilogue:
            scope.add(f"{scope.text(store.target)} = {scope.text(store.value)}")
        yield from _indented(scope.lines)


class _Scope:
    """One kernel's lines. A shared expression gets a name, or its text could grow exponentially."""

    def __init__(
        self, printer: Printer, bound: Mapping[Buffer, Buffer], rank: int, roots: list[Expression]
    ) -> None:
        self.lines: list[str] = []
        self._printer, self._bound, self._rank = printer, bound, rank
        self._named: dict[Expression, str] = {}
        self._uses = Counter(roots)
        for node in walk(*roots):
            if isinstance(node, Apply):
                self._uses.update(node.operands)
            elif isinstance(node, Load) and node.indirect:
                self._uses[node.indirect] += 1

    def add(self, line: str) -> None:
        self.lines.append(line)

    def text(self, node: Expression) -> str:
        match node:
            case Constant(value=Size()):
                return f"size({node.value})"
            case Constant():
                return repr(node.dtype.type(node.value).item())
            case Position():
                return f"index({self._address(node.address)})"
            case Load():
                indirect = f" + {self.text(node.indirect)}" if node.indirect else ""
                name = self._printer.name(self._bound.get(node.buffer, node.buffer))
                return f"{name}[{self._address(node.address)}{indirect}]"
            case Apply():
                return self._named.get(node) or self._applied(node)
        return "result"

    def _applied(self, node: Apply) -> str:
        target = f"<{node.dtype.name}>" if node.function in ("cast", "bitcast") else ""
        text = f"{node.function}{target}({', '.join(map(self.text, node.operands))})"
        if self._uses[node] == 1:
            return text
        self._named[node] = name = f"t{len(self._named)}"
        self.add(f"{name} = {text}")
        return name

    def _address(self, address: Affine) -> str:
        terms = []
        for axis, stride in enumerate(address.strides):
            index = f"i{axis}" if axis < self._rank else f"k{axis - self._rank}"
            factor = f"({stride})" if is_free(stride) else stride
            terms += [index if stride == 1 else f"{factor}*{index}"] if stride else []
        terms += [str(address.offset)] if address.offset or not terms else []
        return " + ".join(terms).replace("+ -", "- ")


def _main_op_text(main_op: MainOp) -> str:
    """Its kind, with the fields that are plain settings, such as a reduction's function."""
    settings = []
    for owner in (getattr(main_op, "attention", None), main_op):
        for field in dataclasses.fields(owner) if isinstance(owner, Attention | MainOp) else ():
            value = getattr(owner, field.name)
            if isinstance(value, _SETTINGS) or (field.name == "rounding" and value is not None):
                settings.append(f"{field.name}={value}")
    return type(main_op).__name__.lower() + (f"({', '.join(settings)})" if settings else "")


def _axes(letter: str, shape: Shape) -> str:
    return ", ".join(f"{letter}{axis} < {size}" for axis, size in enumerate(shape)) or "one index"


def _indented(lines: Iterator[str] | Sequence[str]) -> Iterator[str]:
    return (_INDENT + line for line in lines)
