"""Branches, loops and sequences. Loops are unrolled, so their greatest lengths must be fixed."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.ops.arithmetic import where
from firebrick.export.frontends.onnx.table import Int, Like, Reading, op
from firebrick.export.frontends.onnx.values import NotFixedError, Value, compute

MAX_ITERATIONS = 10_000

Input = Annotated[Value, Reading.VALUE]
Subgraph = Callable[..., list[Value]]
"""Takes its inputs and, if it runs under a data-dependent condition, that condition."""


@op("If")
def branch(condition: Input, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    if not condition.sources:
        return (then_branch if condition.numbers()[0] else else_branch)([])
    (otherwise,) = compute(torch.logical_not, condition)
    return _selected(condition, then_branch([], condition), else_branch([], otherwise))


def _selected(condition: Value, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    def select(holds: Tensor, yes: Any, no: Any) -> Tensor:
        if isinstance(yes, list) or isinstance(no, list) or yes.shape != no.shape:
            raise NotFixedError(condition.sources)
        return where(holds.reshape(()), yes, no)

    pairs = zip(first, second, strict=True)
    return [compute(select, condition, yes, no)[0] for yes, no in pairs]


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
    most = limit.numbers()[0] if limit else math.inf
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

    carried, iterations, slices = list(inputs[:-num_scan_inputs]), [], []
    for at, value in enumerate(inputs[-num_scan_inputs:]):
        axis, step = axis_and_step(scan_input_axes, scan_input_directions, at)
        slices.append(compute(torch.unbind, value, axis)[::step])
    for elements in zip(*slices, strict=True):
        results = body([*carried, *elements])
        iterations.append(results[len(carried) :])
        carried = results[: len(carried)]
    return carried + [
        _stacked(iterations, at, *axis_and_step(scan_output_axes, scan_output_directions, at))
        for at in range(outputs - len(carried))
    ]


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
