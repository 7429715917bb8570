"""Branches, loops and sequences. A loop is unrolled, unless a free size is its length."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.ops.arithmetic import where
from firebrick.export.frontends.onnx.shape_arithmetic import selected
from firebrick.export.frontends.onnx.table import Input, Int, Like, op
from firebrick.export.frontends.onnx.values import (
    FREE_SIZES,
    Formulas,
    NotFixedError,
    Value,
    compute,
    sources_of,
)
from firebrick.export.loops.scan import scan_without_draws
from firebrick.export.symbolic import is_symbolic, shape_of
from firebrick.export.symbolic.formulas import formula, negated
from firebrick.export.symbolic.questions import current_inquiry, require

MAX_ITERATIONS = 10_000

Subgraph = Callable[..., list[Value]]
"""Takes its inputs and, if it runs under a data-dependent condition, that condition."""


@op("If")
def branch(condition: Input, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    if not condition.sources:
        return (then_branch if condition.numbers()[0] else else_branch)([])
    (otherwise,) = compute(torch.logical_not, condition)
    try:
        return _selected(condition, then_branch([], condition), else_branch([], otherwise))
    except Exception:
        # If sizes decide, and the branches suit different ones, one must serve every call.
        if isinstance(condition, Formulas) and (inquiry := current_inquiry()):
            inquiry.refusal = None
            fact = formula("eq", condition.formulas.item(), 1)
            require(fact if inquiry.holds_for_example(fact) else negated(fact))
        raise


def _selected(condition: Value, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    def select(yes: Value, no: Value) -> Value:
        a, b = yes.content, no.content
        if isinstance(a, list) or isinstance(b, list) or shape_of(a.shape) != shape_of(b.shape):
            raise NotFixedError(condition.sources)
        if isinstance(condition, Formulas) and (formulas := selected(condition, yes, no)):
            return formulas
        return compute(lambda holds, *both: where(holds.reshape(()), *both), condition, yes, no)[0]

    return [select(yes, no) for yes, no in zip(first, second, strict=True)]


def _scanned(
    body: Callable[[list[Value], list[Value]], Sequence[Value]],
    initial: Sequence[Value],
    sequences: Sequence[Value],
) -> list[Value]:
    """Runs `body(carried, elements)` along the first axis, in a loop that is not unrolled."""
    sources = sources_of([*initial, *sequences]) | FREE_SIZES

    def values(tensors: Sequence[Tensor]) -> list[Value]:
        return [Value(each, sources) for each in tensors]

    def step(carried: list[Tensor], elements: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = [each.traced() for each in body(values(carried), values(elements))]
        return results[: len(carried)], results[len(carried) :]

    last, stacks = scan_without_draws(
        step, *([x.traced() for x in xs] for xs in (initial, sequences))
    )
    return values([*last, *stacks])


def _stacked(iterations: Sequence[Sequence[Value]], at: int, axis: int = 0, step: int = 1) -> Value:
    if not iterations:
        raise NotImplementedError("it runs no turn, so the shape of its result is unknown")
    return compute(lambda *parts: torch.stack(parts, axis), *(t[at] for t in iterations[::step]))[0]


@op("Loop")
def loop(
    limit: Input | None,
    condition: Input | None = None,
    *initial: Input,
    body: Subgraph,
    outputs: int,
) -> list[Value]:
    carried, iterations = list(initial), list[list[Value]]()
    going = condition or compute(torch.tensor, True)[0]
    most: Any = limit.numbers()[0] if limit else math.inf
    if is_symbolic(most):
        return _counted_loop(most, going, initial, body, outputs)
    # The data may end a loop early if that leaves every shape as it is.
    may_stop = most <= MAX_ITERATIONS and outputs == len(carried)
    for iteration in range(int(most)) if limit else itertools.count():
        if going.sources and may_stop:
            again, *results = body([*compute(torch.tensor, iteration), going, *carried], going)
            carried = _selected(going, results[: len(carried)], carried)
            (going,) = compute(torch.logical_and, going, again)
            continue
        if not going.numbers()[0]:
            break
        if iteration == MAX_ITERATIONS:
            raise NotImplementedError(f"it runs more than {MAX_ITERATIONS} turns")
        going, *results = body([*compute(torch.tensor, iteration), going, *carried])
        carried = results[: len(carried)]
        iterations.append(results)
    return carried + [_stacked(iterations, at) for at in range(len(carried), outputs)]


def _counted_loop(
    count: int, going: Value, initial: Sequence[Value], body: Subgraph, outputs: int
) -> list[Value]:
    def unstopped(carried: list[Value], counter: list[Value]) -> Sequence[Value]:
        again, *results = body([*counter, going, *carried])
        if not again.numbers()[0]:
            raise NotImplementedError("it stops after one turn")
        return results

    def stoppable(carried: list[Value], counter: list[Value]) -> Sequence[Value]:
        going, *carried = carried
        again, *results = body([*counter, going, *carried], going)
        (again,) = compute(lambda a, b: a & b.reshape(()), going, again)
        return [again, *_selected(going, results, carried)]

    counters = compute(torch.arange, max(count, 0))
    if outputs == len(initial):
        return _scanned(stoppable, [*compute(torch.reshape, going, ()), *initial], counters)[1:]
    if not going.numbers()[0]:
        raise NotImplementedError("it runs no turn, so the shape of its result is unknown")
    return _scanned(unstopped, initial, counters)


@op("Scan", since=9)
def scan(
    *inputs: Input,
    body: Subgraph,
    outputs: int,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    def axis_and_step(axes: Sequence[int], directions: Sequence[int], at: int) -> tuple[int, int]:
        return axes[at] if axes else 0, -1 if directions and directions[at] else 1

    carried, iterations = list(inputs[:-num_scan_inputs]), []
    scanned = [
        (value, *axis_and_step(scan_input_axes, scan_input_directions, at))
        for at, value in enumerate(inputs[-num_scan_inputs:])
    ]
    if any(is_symbolic(value.content.shape[axis]) for value, axis, _ in scanned):
        sequences = [compute(_moved, value, axis, 0, step)[0] for value, axis, step in scanned]
        results = _scanned(lambda old, elements: body([*old, *elements]), carried, sequences)
        return results[: len(carried)] + [
            compute(_moved, stack, 0, *axis_and_step(scan_output_axes, scan_output_directions, at))[
                0
            ]
            for at, stack in enumerate(results[len(carried) :])
        ]
    slices = [compute(torch.unbind, value, axis)[::step] for value, axis, step in scanned]
    for elements in zip(*slices, strict=True):
        results = body([*carried, *elements])
        iterations.append(results[len(carried) :])
        carried = results[: len(carried)]
    return carried + [
        _stacked(iterations, at, *axis_and_step(scan_output_axes, scan_output_directions, at))
        for at in range(outputs - len(carried))
    ]


def _moved(x: Tensor, source: int, destination: int, step: int) -> Tensor:
    return (x if step > 0 else x.flip(source)).movedim(source, destination)


@op("SequenceEmpty")
def empty_sequence(*, dtype: int = 0) -> list[Tensor]:
    return []


@op("SequenceConstruct")
def construct_sequence(*inputs: Tensor) -> list[Tensor]:
    return list(inputs)


@op("SequenceLength")
def sequence_length(sequence: Like) -> Tensor:
    return torch.tensor(len(sequence))


@op("SequenceAt")
def sequence_at(sequence: list[Tensor], at: Int) -> Tensor:
    return sequence[at]


@op("SequenceInsert")
def sequence_insert(sequence: list[Tensor], x: Tensor, at: Int | None = None) -> list[Tensor]:
    at = len(sequence) if at is None else at
    return [*sequence[:at], x, *sequence[at:]]


@op("SequenceErase")
def sequence_erase(sequence: list[Tensor], at: Int = -1) -> list[Tensor]:
    at = range(len(sequence))[at]
    return sequence[:at] + sequence[at + 1 :]


@op("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@op("SplitToSequence")
def split_to_sequence(
    x: Input, split: Input | None = None, *, axis: int, keepdims: int
) -> list[Value]:
    if split is None:
        return compute(lambda x: list(x.split(1, axis) if keepdims else x.unbind(axis)), x)
    sizes = split.numbers() if split.content.ndim else split.numbers()[0]
    return compute(lambda x: list(x.split(sizes, axis)), x)


@op("OptionalHasElement")
def has_element(x: Like | None = None) -> Tensor:
    return torch.tensor(x is not None)


@op("OptionalGetElement")
def get_element(x: Any) -> Any:
    return x
