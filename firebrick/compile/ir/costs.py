"""What a kernel is, in a few words, and how much it has to compute and to move."""

import math
from collections.abc import Iterator, Sequence

from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import Apply, Buffer, loads, walk
from firebrick.compile.ir.kernel import (
    AttentionGradients,
    AttentionOutput,
    FromPlanes,
    Loop,
    Matmul,
    QuantizedMatmul,
    Reduction,
    Rows,
    Statement,
    ToPlanes,
)
from firebrick.runtime.sizes import evaluate, minimum

_UNREMARKABLE = {"add", "sub", "mul", "cast", "bitcast", "where", "neg", "bfloat16", "float16"}


def summary(statement: Statement, table: Sequence[int]) -> str:
    """With the sizes that it has in the call of this `table`."""

    def text(shape: Shape) -> str:
        return "x".join(str(evaluate(size, table)) for size in shape if size != 1) or "1"

    if isinstance(statement, Loop):
        return f"loop of {text((statement.count,))} turns, {len(statement.body)} stages"
    match main_op := statement.main_op:
        case Matmul():
            kind = "quantized " * isinstance(main_op, QuantizedMatmul) + "product"
            name = f"{kind} {text(statement.shape)} over {text(main_op.extents)}"
        case Reduction():
            kind = "sum" if main_op.function == "add" else main_op.function
            name = f"{kind} {text(statement.shape)} over {text(main_op.extents)}"
        case Rows():
            shapes = (stage.shape + stage.extents for stage in main_op.stages)
            largest = max(shapes, key=lambda shape: evaluate(math.prod(shape), table))
            name = f"rows {text(largest)}, {len(main_op.stages)} stages"
        case AttentionOutput(attention=each) | AttentionGradients(attention=each):
            kind = "attention" + " gradients" * isinstance(main_op, AttentionGradients)
            name = f"{kind} {text((*statement.shape, each.queries, each.keys, each.width))}"
        case ToPlanes() | FromPlanes():
            direction = "to" if isinstance(main_op, ToPlanes) else "from"
            planes = tuple(len(m if direction == "to" else m[0]) for m in main_op.matrices)
            name = f"transform {text(statement.shape)} {direction} {text(planes)} planes"
        case _:
            kind = type(main_op).__name__.lower() if main_op else "elementwise"
            name = f"{kind} {text(statement.shape)}"
    stages = main_op.stages if isinstance(main_op, Rows) else (statement,)
    nodes = walk(*(root for stage in stages for root in stage.expressions))
    used = dict.fromkeys(x.function for x in nodes if isinstance(x, Apply) and x.dtype.kind == "f")
    remarkable = [function for function in used if function not in _UNREMARKABLE][:3]
    return name + (f" ({', '.join(remarkable)})" if remarkable else "")


def operations(statement: Statement | Dispatch) -> int:
    """The multiplications and additions of matmuls and attention. Other kernels count as 0."""
    if isinstance(statement, Dispatch):
        return operations(statement.statement)
    if isinstance(statement, Loop):
        return statement.count * sum(map(operations, statement.body))
    if isinstance(statement.main_op, Rows):
        return sum(map(operations, statement.main_op.stages))
    if isinstance(main_op := statement.main_op, AttentionOutput | AttentionGradients):
        each, is_forward = main_op.attention, isinstance(main_op, AttentionOutput)
        heads = statement.size if is_forward else math.prod(statement.shape[:-1])
        last = minimum(each.queries, each.keys) if each.causal else 0
        pairs = each.queries * each.keys - last * (2 * each.keys - last - 1) // 2
        counts = (1, 1) if is_forward else (3, 2)
        return 2 * heads * pairs * (counts[0] * each.width + counts[1] * each.value_width)
    return 2 * statement.elements if isinstance(main_op, Matmul) else 0


def traffic(statement: Statement) -> int:
    """The bytes that a statement moves, if it reads or writes each element only once."""
    touched: dict[Buffer, int] = {}
    for buffer, elements in _accesses(statement):
        touched[buffer] = minimum(buffer.size, touched.get(buffer, 0) + elements)
    both = [*statement.reads, *statement.writes]
    return sum(touched.get(buffer, buffer.size) * buffer.dtype.itemsize for buffer in both)


def _accesses(statement: Statement) -> Iterator[tuple[Buffer, int]]:
    if isinstance(statement, Loop):
        yield from ((b, n * statement.count) for each in statement.body for b, n in _accesses(each))
        return
    main_op = statement.main_op
    whole = [main_op.panels] if isinstance(main_op, Matmul) else []
    whole += main_op.parts if isinstance(main_op, QuantizedMatmul) else []
    for load in (each for each in loads(*statement.expressions) if each not in whole):
        pairs = zip(statement.shape + statement.extents, load.address.strides, strict=False)
        yield load.buffer, statement.size if load.indirect else math.prod(n for n, s in pairs if s)
