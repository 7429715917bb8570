"""Runs a graph's nodes in order, in torch."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.graph import Definition, Node, OnnxGraph
from firebrick.export.frontends.onnx.ops.arithmetic import where
from firebrick.export.frontends.onnx.shape_arithmetic import followed
from firebrick.export.frontends.onnx.table import Op, Reading
from firebrick.export.frontends.onnx.values import Value, compute, sources_of
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic.ranges import FreeSizeError

Scope = Mapping[str, Value | None]


class Interpreter:
    _taken: Value | None = None  # the condition of the subgraph being run, if data decides it

    def run(self, graph: OnnxGraph, outer: Scope, inputs: Sequence[Value | None]) -> list[Any]:
        """`outer` holds the names that the graph may use and does not define."""
        local: dict[str, Value | None] = {name: Value(x) for name, x in graph.constants.items()}
        local |= dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs, strict=False))
        scope = ChainMap(local, outer)  # type: ignore[arg-type]
        last_uses = graph.last_uses()
        for at, node in enumerate(graph.nodes):
            try:
                local.update(zip(node.outputs, self.evaluate(node, scope), strict=False))
            except FreeSizeError as error:
                if not error.location.module.startswith("node "):
                    name = node.name or ", ".join(node.outputs)
                    error.location = SourceLocation(module=f"node {name!r} ({node.kind})")
                raise
            for name in last_uses.get(at, ()):
                local.pop(name, None)
        return [scope.get(name) for name in graph.outputs]

    def evaluate(self, node: Node, scope: Scope) -> Sequence[Value]:
        if missing := [name for name in node.inputs if name and name not in scope]:
            raise ValueError(f"its input {missing[0]!r} is not defined before it")
        inputs = [scope[name] if name else None for name in node.inputs]
        if isinstance(node.meaning, str):
            raise NotImplementedError(node.meaning)
        if isinstance(node.meaning, Definition):
            body = node.meaning.body([value and value.content for value in inputs])
            return self.run(body, {}, inputs)
        results: Sequence[Value] | None = followed(node.kind, node.meaning, node.attributes, inputs)
        results = results or self._apply(node.meaning, node.attributes, inputs, scope)
        if len(results) < len(node.outputs):
            raise NotImplementedError(f"its output {node.outputs[-1]!r} is not supported")
        return results

    def _run_inner(
        self, graph: OnnxGraph, outer: Scope, inputs: Sequence[Value], taken: Value | None = None
    ) -> list[Any]:
        """Runs a subgraph. It runs even where `taken` is false, and must then raise nothing."""
        before = self._taken
        if taken:
            self._taken = compute(torch.logical_and, before, taken)[0] if before else taken
        try:
            return self.run(graph, outer, inputs)
        finally:
            self._taken = before

    def _apply(
        self, op: Op, attributes: Mapping[str, Any], inputs: Sequence[Value | None], scope: Scope
    ) -> Sequence[Value]:
        keywords = {
            name: partial(self._run_inner, value, scope) if isinstance(value, OnnxGraph) else value
            for name, value in attributes.items()
        }
        if Reading.VALUE in op.readings:
            return op.function(*inputs, **keywords)
        arguments = [value and _read(value, op.reading(at)) for at, value in enumerate(inputs)]
        if self._taken:
            arguments = _disarmed(arguments, self._taken, op.harmless)
        return compute(partial(op.function, **keywords), *arguments)


def _disarmed(arguments: Sequence[Any], taken: Value, harmless: int) -> list[Any]:
    """Replaces integer arguments by `harmless` where `taken` is false.

    Only integers can make a brick raise, as indices or divisors, so an untaken branch cannot.
    """
    sources = sources_of(arguments)

    def disarmed(value: Any) -> Any:
        x = value.content if isinstance(value, Value) and sources else None
        if not isinstance(x, Tensor) or x.is_floating_point() or x.dtype is torch.bool:
            return value
        safe = torch.full((), harmless, dtype=x.dtype)
        return Value(where(taken.traced().reshape(()), value.traced(), safe), sources)

    return list(map(disarmed, arguments))


def _read(value: Value, reading: Reading) -> Any:
    match reading:
        case Reading.LIST:
            return value.numbers()
        case Reading.NUMBER:
            (number,) = value.numbers()
            return number
        case Reading.NUMBER_IF_FIXED if not value.sources and value.content.ndim == 0:
            return value.numbers()[0]
        case Reading.TYPE:
            return value.content
    return value
