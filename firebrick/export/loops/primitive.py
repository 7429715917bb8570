"""The op that a traced scan is, and how its body is decomposed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from firebrick.export.loops.body_codec import decode, dims_in, encode
from firebrick.export.ops.primitives import primitive
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic import is_symbolic, shape_of
from firebrick.export.trace.tracer import (
    LocationKeeper,
    functional,
    outputs,
    placeholders,
    trace,
    written_arguments,
)
from firebrick.runtime.sizes import bounds


def unrolled(
    body: str,
    carry: Sequence[Tensor],
    xs: Sequence[Tensor],
    closed: Sequence[Tensor],
    length: int,
    reverse: bool,
    dims: Sequence[int],
) -> list[Tensor]:
    """The body maps (*carry, *x, *closed) to (*carry, *y). The result is (*carry, *ys)."""
    if length == 0:
        return [
            *map(torch.clone, carry),
            *_result_types(body, carry, xs, closed, 0, reverse, dims)[len(carry) :],
        ]
    module = decode(body, dims)
    # Generated code is faster, but cannot hold a free size.
    run = fx.Interpreter(module).run if is_symbolic(dims) else module.forward
    examples = [node.meta["val"] for node in placeholders(module.graph)]
    closed = list(map(_laid_out, closed, examples[len(carry) + len(xs) :]))
    rows: list[Any] = [None] * length
    for iteration in reversed(range(length)) if reverse else range(length):
        own = map(_laid_out, [*carry, *(x[iteration] for x in xs)], examples)
        results = run(*own, *closed)
        carry, rows[iteration] = results[: len(carry)], results[len(carry) :]
    final = [each.clone(memory_format=torch.contiguous_format) for each in carry]
    return [*final, *(torch.stack(ys).contiguous() for ys in zip(*rows, strict=True))]


def _laid_out(tensor: Tensor, example: Tensor) -> Tensor:
    """A copy on which the body's views work as they did when it was traced."""
    steps = bounds(shape_of(example.stride()))
    order = sorted(range(example.dim()), key=lambda axis: -steps[axis])
    copy = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(axis) for axis in range(example.dim())])


@primitive(
    "(str body, Tensor[] carry, Tensor[] xs, Tensor[] closed, SymInt length, bool reverse, "
    "SymInt[] dims) -> Tensor[]"
)
def scan(*args: Any) -> list[Tensor]:
    return unrolled(*args)


@torch.library.register_fake(scan)
def _result_types(
    body: str, carry: Sequence[Tensor], xs: Any, closed: Any, length: int, reverse: bool, dims: Any
) -> list[Tensor]:
    results = [node.meta["val"] for node in outputs(decode(body, dims).graph)]
    return [
        torch.empty(each.shape if number < len(carry) else (length, *each.shape), dtype=each.dtype)
        for number, each in enumerate(results)
    ]


def expanded_arguments(
    args: Sequence[Any], location: SourceLocation, inner: Any, constant: Callable[[Tensor], fx.Node]
) -> tuple[Any, ...]:
    """A scan's arguments, with its body rewritten by the empty Decomposer `inner`.

    `constant` makes a node in the graph around the loop.
    """
    body, carry, xs, closed, length, reverse, dims = args
    source = _functional(decode(body, dims))
    # What a decomposition does in a loop is blamed on the op that it decomposes.
    has_lines = any(node.meta.get("location", SourceLocation()).file for node in source.graph.nodes)
    inputs = [inner.placeholder(node.meta["val"]) for node in placeholders(source.graph)]
    inner.finish(inner.inline(source, inputs, None if has_lines else location))
    constants = {node: tensor for node, tensor in inner.constants.items() if node.users}
    calls = [node for node in inner.graph.nodes if node.op == "call_function"]
    body = encode([*inputs, *constants], calls, outputs(inner.graph))
    return (
        body,
        carry,
        xs,
        [*closed, *map(constant, constants.values())],
        length,
        reverse,
        dims_in(body),
    )


def _functional(body: fx.GraphModule) -> fx.GraphModule:
    """A trace starts from contiguous inputs, so the body's own layouts are made again."""
    examples = [node.meta["val"] for node in placeholders(body.graph)]
    if not any(map(written_arguments, body.graph.nodes)):
        return body
    runner = LocationKeeper(body)

    def run(*inputs: Tensor) -> Any:
        return runner.run(*map(_laid_out, inputs, examples), enable_io_processing=False)

    return functional(trace(run, examples, lambda: runner.location))
