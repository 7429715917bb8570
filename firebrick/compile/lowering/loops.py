"""The rule for a scan: its body's kernels, once, inside a loop."""

import math
from collections.abc import Sequence
from dataclasses import replace

from firebrick.compile.codegen.cpu.tiling import WIDEST_PANEL
from firebrick.compile.ir.expressions import INT64, Buffer, Load, apply, loads, rounded
from firebrick.compile.ir.kernel import MAX_BUFFERS, Kernel, Loop, Product, Step, Store
from firebrick.compile.lowering.context import Schedule, Type, lowers
from firebrick.compile.lowering.graph import lower_graph
from firebrick.compile.lowering.values import Array
from firebrick.compile.passes.fusion import fuse
from firebrick.compile.passes.loop_fusion import merge_neighbours
from firebrick.export.diagnostics import Refusals
from firebrick.export.loops import primitive
from firebrick.export.loops.body_codec import decode
from firebrick.export.trace.tracer import outputs, placeholders


@lowers(primitive.scan)
def _scan(
    schedule: Schedule,
    out: Sequence[Type],
    body: str,
    init: Sequence[Array],
    xs: Sequence[Array],
    closed: Sequence[Array],
    length: int,
    reverse: bool,
) -> list[Array]:
    graph, refusals = decode(body).graph, Refusals()
    results = [schedule.allocate(each.shape, each.dtype) for each in out]
    carry, ys = results[: len(init)], results[len(init) :]
    for target, value in zip(carry, init, strict=True):
        schedule.write(target, value)
    counter = schedule.allocate((), INT64)
    xs, closed = [schedule.stored(x) for x in xs], [schedule.reusable(x) for x in closed]

    inputs = [*carry, *(_row(x, counter) for x in xs), *closed]
    outside, schedule.steps = schedule.steps, []
    values = lower_graph(
        schedule, graph, dict(zip(placeholders(graph), inputs, strict=True)), refusals
    )
    new = [values[node] for node in outputs(graph)]
    if any(value is None for value in new) or refusals:
        schedule.steps = outside
        # An op that has no rule was reported when the body was expanded.
        report = refusals.report().replace("\n", "\n  ") or "see above"
        raise NotImplementedError(f"its body cannot be compiled:\n  {report}")
    for stacked, y in zip(ys, new[len(carry) :], strict=True):
        schedule.write(_row(stacked, counter), y)
    _advance(schedule, carry, new[: len(carry)])
    schedule.steps = merge_neighbours(fuse(schedule.steps))
    schedule.write(counter, apply("add", counter.element, -1 if reverse else 1))
    turn, schedule.steps = Loop(length, tuple(schedule.steps)), outside
    steps = tuple(_transposed_once(schedule, step, turn) for step in turn.body)
    _start(schedule, counter, length - 1 if reverse else 0, ys)
    schedule.steps.append(Loop(length, steps, counter.load.buffer))
    return results


def _start(schedule: Schedule, counter: Array, first: int, ys: Sequence[Array]) -> None:
    """Touching the ys before the loop tells the planner that they outlive a turn."""
    stores = [Store(counter.load, Array.full((), first, INT64).element)]
    for y in (y for y in ys if y.size):
        stores.append(Store(Array.over(y.load.buffer, ()).load, Array.full((), 0, y.dtype).element))
    for at in range(0, len(stores), MAX_BUFFERS):
        schedule.add((), stores[at : at + MAX_BUFFERS])


def _transposed_once(schedule: Schedule, step: Step, loop: Loop) -> Step:
    """With contiguous rows, and room to read past the last, a right operand needs no packing."""
    if not isinstance(step, Kernel) or not isinstance(core := step.core, Product):
        return step
    *_, column = axes = range(len(step.shape))
    strides = core.right.address.strides
    is_ready = strides[column] == 1 and not step.shape[column] % WIDEST_PANEL
    if core.right.buffer in loop.writes or core.right.indirect or is_ready:
        return step
    whole = step.shape + core.extents
    own = core.right.address.distinct(whole)
    order = [*axes[:-1], *range(len(axes), len(whole)), column]
    buffer = Buffer(core.right.dtype, math.prod(own) + WIDEST_PANEL)
    values = rounded(core.right, core.rounding) if core.rounding else core.right
    right = schedule.write(Array.over(buffer, own, order), values)
    return replace(step, core=replace(core, right=right.load, rounding=None))


def _row(stacked: Array, counter: Array) -> Array:
    address = stacked.load.address
    indirect = apply("mul", counter.place(stacked.shape[1:], ()).element, address.strides[0])
    row = replace(address, strides=address.strides[1:])
    return Array(stacked.shape[1:], Load(stacked.load.buffer, row, indirect))


def _advance(schedule: Schedule, carry: Sequence[Array], new: Sequence[Array]) -> None:
    """Each new value is taken from the old carry, before any of that is overwritten."""
    buffers = {each.load.buffer for each in carry}
    pairs = [
        pair for pair in zip(carry, new, strict=True) if pair[0].element is not pair[1].element
    ]
    safe = [
        schedule.copy(value) if any(x.buffer in buffers for x in loads(value.element)) else value
        for _, value in pairs
    ]
    for (target, _), value in zip(pairs, safe, strict=True):
        schedule.write(target, value)
