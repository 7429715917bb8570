"""A run on fake tensors that finds everything wrong with a graph at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.graph import Node, OnnxGraph
from firebrick.export.frontends.onnx.interpreter import Interpreter, Scope
from firebrick.export.frontends.onnx.values import NotFixedError, Value
from firebrick.export.torch_compat import FakeTensorMode

# The value of anything that depends on an unsupported node.
_UNKNOWN = Value(None)


class _UnknownResultError(Exception):
    pass


class Survey(Interpreter):
    def __init__(
        self,
        graph: OnnxGraph,
        state: Mapping[str, Tensor],
        inputs: Mapping[str, Tensor],
        refused: Sequence[str],
    ) -> None:
        self.problems: dict[str, list[str]] = defaultdict(list)  # each with the nodes that have it
        self.fixed_state: set[str] = set()  # initializers that decide shapes
        self._inputs, self._depth = inputs.keys(), 0
        scope = dict.fromkeys(refused, _UNKNOWN)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            for name, x in {**state, **inputs}.items():
                scope[name] = Value(torch.empty(x.shape, dtype=x.dtype), frozenset([name]))
            results = self.run(graph, scope, [scope[name] for name in graph.inputs])
        for name, result in zip(graph.outputs, results, strict=True):
            if result is None or (result.content is None and result is not _UNKNOWN):
                self.problems[f"the output {name!r} gets no value"] = []

    def run(self, graph: OnnxGraph, outer: Scope, inputs: Sequence[Value | None]) -> list[Value]:
        self._depth += 1
        try:
            results = super().run(graph, outer, inputs)
        finally:
            self._depth -= 1
        if self._depth and any(result is _UNKNOWN for result in results):
            raise _UnknownResultError
        return results

    def evaluate(self, node: Node, scope: Scope) -> Sequence[Value]:
        try:
            if not any(scope.get(name) is _UNKNOWN for name in node.inputs):
                return super().evaluate(node, scope)
            for inner in node.nested():
                if isinstance(inner.meaning, str):
                    self._add(inner, inner.meaning)
        except _UnknownResultError:
            pass
        except NotFixedError as error:
            if inputs := sorted(error.sources & self._inputs):
                names = ", ".join(map(repr, inputs))
                self._add(
                    node,
                    f"a shape or setting depends on the values of the input {names}. "
                    "It must be known when the brick is built: make it an initializer",
                )
            else:
                self.fixed_state |= error.sources
        except NotImplementedError as error:
            self._add(node, str(error).partition("\n")[0])
        except Exception as error:
            self._add(node, f"it fails with {type(error).__name__}: {error}".partition("\n")[0])
        return [_UNKNOWN] * len(node.outputs)

    def _add(self, node: Node, problem: str) -> None:
        self.problems[f"{node.kind}: {problem}"].append(node.name or ", ".join(node.outputs))
