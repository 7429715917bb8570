"""Checks the rules that passes and generators rely on. The tests run it after every pass."""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence

from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import (
    BOOL,
    COMPARISONS,
    Apply,
    Buffer,
    Expression,
    Load,
    Position,
    Result,
    loads,
    walk,
)
from firebrick.compile.ir.kernel import (
    MAX_BUFFERS,
    FromPlanes,
    Kernel,
    Loop,
    Matmul,
    QuantizedMatmul,
    Reduction,
    Rows,
    Statement,
)
from firebrick.compile.ir.printer import Printer
from firebrick.compile.ir.program import Program
from firebrick.runtime.manifest import STATE
from firebrick.runtime.sizes import (
    dims_of,
    evaluate,
)

# Kernels never change, and most go through a pass untouched, so each is checked once.
_SOUND: weakref.WeakSet[Kernel] = weakref.WeakSet()


class InvalidIRError(Exception):
    """A fault in Firebrick: lowering or a pass has broken a rule of the IR."""


def verify(program: Program, after: str) -> None:
    """Raises InvalidIRError, which names the pass that came last and prints the statement."""
    for problem, statement in _problems(program):
        printer = Printer()
        lines = [*printer.lines([statement] if statement else []), *printer.declarations()]
        raise InvalidIRError("\n".join([f"After {after}, in {program.name}: {problem}", *lines]))


def _problems(program: Program) -> Iterator[tuple[str, Statement | Dispatch | None]]:
    # The flags are read before any pass has added the kernel that clears them.
    defined = {*program.filled, program.flags}
    for each in program.main:
        yield from ((problem, each) for problem in _statement(each, defined, {}))
        if any(_is_state(b) and b not in program.disposable for b in each.writes):
            yield "main writes the state, which only commit may do", each
    for each in program.commit:
        yield from ((problem, each) for problem in _statement(each, defined, {}))
        if any(buffer.place for buffer in set(each.reads).difference(each.writes)):
            yield "commit reads state that another of its kernels may have written", each
        if _reads_elsewhere(each.statement if isinstance(each, Dispatch) else each):
            yield "commit reads state at an index other than the one that it writes", each
    if any(buffer.size and buffer not in defined for buffer in program.outputs):
        yield "an output is never written", None


def _statement(
    each: Statement | Dispatch, defined: set[Buffer], bound: Mapping[Buffer, Buffer]
) -> Iterator[str]:
    """Adds what the statement writes to `defined`."""
    if isinstance(each, Dispatch):
        if any((a.dtype, a.size) != (b.dtype, b.size) for a, b in each.bound.items()):
            yield "a dispatch binds a buffer of another dtype or size than its statement's"
        yield from _statement(each.statement, defined, each.bound)
    elif isinstance(each, Loop):
        for statement in each.body:
            yield from _statement(statement, defined, bound)
    else:
        if each not in _SOUND:
            problems = list(_kernel(each))
            yield from problems
            _SOUND.update([] if problems else [each])
        # A group of stages also counts as reading a buffer that its stages write in parts.
        for kernel in each.main_op.stages if isinstance(each.main_op, Rows) else [each]:
            for buffer in (bound.get(own, own) for own in kernel.reads):
                if buffer.size and buffer not in defined and not _is_state(buffer):
                    yield "a buffer is read before anything has written it"
            defined.update(bound.get(own, own) for own in kernel.writes)


def _reads_elsewhere(statement: Statement) -> bool:
    if isinstance(statement, Loop):
        return any(map(_reads_elsewhere, statement.body))
    shape, stores = statement.shape, statement.epilogue
    own = {(each.target.buffer, each.target.address.normalised(shape)) for each in stores}
    return any(
        load.indirect or (load.buffer, load.address.normalised(shape)) not in own
        for load in loads(*(store.value for store in stores))
        if _is_state(load.buffer)
    )


def _is_state(buffer: Buffer) -> bool:
    return buffer.place is not None and buffer.place[0] == STATE


def _kernel(kernel: Kernel) -> Iterator[str]:
    main_op = kernel.main_op
    if len(kernel.buffers) > MAX_BUFFERS:
        yield f"a kernel has {len(kernel.buffers)} buffers, and IREE takes {MAX_BUFFERS}"
    has_result = isinstance(main_op, Reduction | Matmul | FromPlanes)
    for store in kernel.epilogue:
        if store.value.dtype != store.target.dtype:
            yield f"a {store.value.dtype} value is stored as {store.target.dtype}"
        yield from _expressions([store.target, store.value], kernel.shape, has_result=has_result)
    for _, expression, extents in [*main_op.operands, *main_op.results] if main_op else []:
        yield from _expressions([expression], kernel.shape + extents, has_result=False)
    if isinstance(main_op, Matmul):
        if main_op.left.indirect or main_op.right.indirect:
            yield "a matmul's operand has an indirect address"
        if kernel.shape[-1] != 1 and main_op.left.address.strides[len(kernel.shape) - 1]:
            yield "a matmul's left operand moves along N"
    if isinstance(main_op, QuantizedMatmul):
        sizes = [main_op.scale.buffer.size, main_op.input_scale.buffer.size]
        if [*kernel.shape[-1:], *main_op.extents] != sizes[:: -1 if main_op.transposed else 1]:
            yield "a matmul takes only part of a quantized weight"
    if isinstance(main_op, Rows):
        for stage in main_op.stages:
            if stage.shape[: len(kernel.shape)] != kernel.shape:
                yield f"a stage over {stage.shape} does not start with its rows, {kernel.shape}"
            yield from _kernel(stage)


def _expressions(roots: Sequence[Expression], shape: Shape, *, has_result: bool) -> Iterator[str]:
    for node in walk(*roots):
        if isinstance(node, Load | Position) and len(node.address.strides) != len(shape):
            yield f"an address over {len(node.address.strides)} axes has an index of {len(shape)}"
        elif isinstance(node, Load) and node.indirect:
            if node.indirect.dtype.kind != "i":
                yield f"an indirect address is {node.indirect.dtype}"
        elif isinstance(node, Load) and all(shape):
            first, last = node.address.reach(shape)
            if any(_leaves(first, last, node.buffer.size, *shape)):
                yield f"an address reaches elements {first} to {last} of {node.buffer.size}"
        elif isinstance(node, Result) and not has_result:
            yield "a result is used where there is no reduction or matmul to give one"
        elif isinstance(node, Apply):
            yield from _types(node)


def _leaves(*sizes: int) -> Iterator[bool]:
    """For the first and last address, the buffer's size and the shape: in a few calls each."""
    dims = dims_of(*sizes)
    for values in itertools.product(*({d.low, (d.low + d.high) // 2 | 1, d.high} for d in dims)):
        table = {dim.slot: min(value, dim.high) for dim, value in zip(dims, values, strict=True)}
        first, last, size, *shape = (evaluate(each, table) for each in sizes)
        yield all(shape) and (first < 0 or last >= size)


def _types(node: Apply) -> Iterator[str]:
    given = [operand.dtype for operand in node.operands]
    if node.function == "cast":
        is_sound = len(given) == 1
    elif node.function == "bitcast":
        is_sound = [dtype.itemsize for dtype in given] == [node.dtype.itemsize]
    elif node.function == "where":
        is_sound = given == [BOOL, node.dtype, node.dtype]
    elif node.function in COMPARISONS:
        is_sound = len(set(given)) == 1 and node.dtype == BOOL
    else:
        is_sound = set(given) == {node.dtype}
    if not is_sound:
        yield f"{node.function} of {', '.join(map(str, given))} cannot give {node.dtype}"
