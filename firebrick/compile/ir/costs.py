"""What a kernel is, in a few words, and how much it has to compute and to move."""

import math
from collections.abc import Iterator

from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import Apply, Buffer, loads, walk
from firebrick.compile.ir.kernel import (
    AttentionGradients,
    AttentionOutput,
    Loop,
    Product,
    Reduction,
    Rows,
    Step,
)

_UNREMARKABLE = {"add", "sub", "mul", "cast", "bitcast", "where", "neg", "bfloat16", "float16"}


def summary(step: Step) -> str:
    if isinstance(step, Loop):
        return f"loop of {step.count} turns, {len(step.body)} stages"
    match core := step.core:
        case Product():
            name = f"product {_sizes(step.shape)} over {_sizes(core.extents)}"
        case Reduction():
            kind = "sum" if core.function == "add" else core.function
            name = f"{kind} {_sizes(step.shape)} over {_sizes(core.extents)}"
        case Rows():
            largest = max((stage.shape + stage.extents for stage in core.stages), key=math.prod)
            name = f"rows {_sizes(largest)}, {len(core.stages)} stages"
        case AttentionOutput(attention=each) | AttentionGradients(attention=each):
            kind = "attention" + " gradients" * isinstance(core, AttentionGradients)
            name = f"{kind} {_sizes((*step.shape, each.queries, each.keys, each.width))}"
        case _:
            name = f"{type(core).__name__.lower() if core else 'elementwise'} {_sizes(step.shape)}"
    stages = core.stages if isinstance(core, Rows) else (step,)
    nodes = walk(*(root for stage in stages for root in stage.expressions))
    used = dict.fromkeys(x.function for x in nodes if isinstance(x, Apply) and x.dtype.kind == "f")
    remarkable = [function for function in used if function not in _UNREMARKABLE][:3]
    return name + (f" ({', '.join(remarkable)})" if remarkable else "")


def operations(step: Step) -> int:
    """Multiplications and additions of products and attention. Nothing else is bound by them."""
    if isinstance(step, Loop):
        return step.count * sum(map(operations, step.body))
    if isinstance(core := step.core, AttentionOutput | AttentionGradients):
        each, is_forward = core.attention, isinstance(core, AttentionOutput)
        heads = step.size if is_forward else math.prod(step.shape[:-1])
        last = min(each.queries, each.keys) if each.causal else 0
        pairs = each.queries * each.keys - last * (2 * each.keys - last - 1) // 2
        counts = (1, 1) if is_forward else (3, 2)
        return 2 * heads * pairs * (counts[0] * each.width + counts[1] * each.value_width)
    return 2 * step.elements if isinstance(core, Product) else 0


def traffic(step: Step) -> int:
    """In bytes, if every element is read once or written once."""
    touched: dict[Buffer, int] = {}
    for buffer, elements in _accesses(step):
        touched[buffer] = min(buffer.size, touched.get(buffer, 0) + elements)
    both = [*step.reads, *step.writes]
    return sum(touched.get(buffer, buffer.size) * buffer.dtype.itemsize for buffer in both)


def _accesses(step: Step) -> Iterator[tuple[Buffer, int]]:
    if isinstance(step, Loop):
        yield from ((b, n * step.count) for each in step.body for b, n in _accesses(each))
        return
    for load in loads(*step.expressions):
        pairs = zip(step.shape + step.extents, load.address.strides, strict=False)
        yield load.buffer, step.size if load.indirect else math.prod(n for n, s in pairs if s)


def _sizes(shape: Shape) -> str:
    return "x".join(str(size) for size in shape if size != 1) or "1"
