"""Runs a graph's nodes in order, in torch."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from firebrick.export.onnx_import.graph import Definition, Graph, Node
from firebrick.export.onnx_import.table import Op, Reading
from firebrick.export.onnx_import.values import Value, compute

Scope = Mapping[str, Value | None]


class Interpreter:
    def run(self, graph: Graph, outer: Scope, inputs: Sequence[Value | None]) -> list[Any]:
        """`outer` holds the names that the graph may use and does not define."""
        local: dict[str, Value | None] = {name: Value(x) for name, x in graph.constants.items()}
        local |= dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs, strict=False))
        scope = ChainMap(local, outer)  # type: ignore[arg-type]
        for node in graph.nodes:
            local.update(zip(node.outputs, self.evaluate(node, scope), strict=False))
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
        results = self._apply(node.meaning, node.attributes, inputs, scope)
        if len(results) < len(node.outputs):
            raise NotImplementedError(f"its output {node.outputs[-1]!r} is not supported")
        return results

    def _apply(
        self, op: Op, attributes: Mapping[str, Any], inputs: Sequence[Value | None], scope: Scope
    ) -> Sequence[Value]:
        keywords = {
            name: partial(self.run, value, scope) if isinstance(value, Graph) else value
            for name, value in attributes.items()
        }
        if Reading.VALUE in op.readings:
            return op.function(*inputs, **keywords)
        arguments = [value and _read(value, op.reading(at)) for at, value in enumerate(inputs)]
        return compute(partial(op.function, **keywords), *arguments)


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
