"""The rule for a scan: its body's kernels, once, inside a loop."""

from collections.abc import Sequence
from dataclasses import replace

from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import INT64, Load, apply, loads
from firebrick.compile.ir.kernel import MAX_FUSED_BUFFERS, Loop, Store
from firebrick.compile.lowering.context import LoweringContext, Type, lowers
from firebrick.compile.lowering.graph import lower_graph
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.loops import primitive
from firebrick.export.loops.body_codec import decode
from firebrick.export.trace.tracer import outputs, placeholders
from firebrick.runtime.sizes import minimum


@lowers(primitive.scan)
def _scan(
    context: LoweringContext,
    out: Sequence[Type],
    body: str,
    init: Sequence[LazyValue],
    xs: Sequence[LazyValue],
    closed: Sequence[LazyValue],
    length: int,
    reverse: bool,
    dims: Sequence[int],
) -> list[LazyValue]:
    graph, diagnostics = decode(body, dims).graph, Diagnostics()
    results = [context.allocate(each.shape, each.dtype) for each in out]
    carry, ys = results[: len(init)], results[len(init) :]
    for target, value in zip(carry, init, strict=True):
        context.write(target, value)
    counter = context.allocate((), INT64)
    xs, closed = [context.stored(x) for x in xs], [context.reusable(x) for x in closed]

    inputs = [*carry, *(_row(x, counter) for x in xs), *closed]
    outside, context.statements = context.statements, []
    padded, context.padded = context.padded, {}  # a copy made in the body is only the body's
    values = lower_graph(
        context, graph, dict(zip(placeholders(graph), inputs, strict=True)), diagnostics
    )
    context.padded = padded
    new = [values[node] for node in outputs(graph)]
    if any(value is None for value in new) or diagnostics:
        context.statements = outside
        # An op that has no rule was reported when the body was decomposed.
        report = diagnostics.report().replace("\n", "\n  ") or "see above"
        raise NotImplementedError(f"its body cannot be compiled:\n  {report}")
    for stacked, y in zip(ys, new[len(carry) :], strict=True):
        context.write(_row(stacked, counter), y)
    _advance(context, carry, new[: len(carry)])
    context.write(counter, apply("add", counter.element, -1 if reverse else 1))
    iteration, context.statements = tuple(context.statements), outside
    _start(context, counter, length - 1 if reverse else 0, ys)
    context.statements.append(Loop(length, iteration, counter.load.buffer))
    return results


def _start(
    context: LoweringContext, counter: LazyValue, first: int, ys: Sequence[LazyValue]
) -> None:
    """Starts the counter. It also writes to each of `ys`, so that they outlive an iteration."""
    by_shape: dict[Shape, list[Store]] = {
        (): [Store(counter.load, LazyValue.full((), first, INT64).element)]
    }
    for y in (y for y in ys if y.size):
        # One that is empty in some calls gets no write in those.
        shape: Shape = () if (count := minimum(y.size, 1)) == 1 else (count,)
        zero = LazyValue.full(shape, 0, y.dtype).element
        by_shape.setdefault(shape, []).append(
            Store(LazyValue.over(y.load.buffer, shape).load, zero)
        )
    for shape, stores in by_shape.items():
        for at in range(0, len(stores), MAX_FUSED_BUFFERS):
            context.add(shape, stores[at : at + MAX_FUSED_BUFFERS])


def _row(stacked: LazyValue, counter: LazyValue) -> LazyValue:
    """stacked[counter]"""
    address = stacked.load.address
    indirect = apply("mul", counter.place(stacked.shape[1:], ()).element, address.strides[0])
    row = replace(address, strides=address.strides[1:])
    return LazyValue(stacked.shape[1:], Load(stacked.load.buffer, row, indirect))


def _advance(
    context: LoweringContext, carry: Sequence[LazyValue], new: Sequence[LazyValue]
) -> None:
    """Writes the new carry. A value that reads the old carry is first copied, so none is lost."""
    buffers = {each.load.buffer for each in carry}
    pairs = [
        pair for pair in zip(carry, new, strict=True) if pair[0].element is not pair[1].element
    ]
    safe = [
        context.copy(value) if any(x.buffer in buffers for x in loads(value.element)) else value
        for _, value in pairs
    ]
    for (target, _), value in zip(pairs, safe, strict=True):
        context.write(target, value)
