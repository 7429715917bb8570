"""Runs parts of a graph on their own, and narrows a fault down to the fewest ops that show it."""

import bisect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from firebrick.export.graphs import ancestors
from firebrick.export.symbolic.nodes import SYMBOLIC, at_call, size_of
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import Dim
from firebrick.tools.verification.diagnosis.free_pieces import FreeInputs, computed

Values = Mapping[Any, Any]
"""The values of nodes, and those of the call's free dimensions."""
# A view may fail here, since a piece's inputs are made contiguous and so change their layout.
_ANY_LAYOUT: dict[Any, Any] = dict.fromkeys(
    [aten.view.default, aten._unsafe_view.default], aten.reshape.default
)


@dataclass
class Piece:
    """A subgraph, with the values that its inputs have when the whole graph runs in eager."""

    nodes: list[fx.Node]
    inputs: dict[fx.Node, Tensor]
    outputs: list[fx.Node]
    table: dict[Dim, int]
    is_free: bool = False
    """Whether its module has the graph's free sizes. If not, they are fixed at those of `table`."""

    @staticmethod
    def cut(nodes: Sequence[fx.Node], outputs: Sequence[fx.Node], sources: Values) -> "Piece":
        """The piece of `nodes` that `outputs` need. `sources` are the whole graph's inputs."""
        kept = ancestors(outputs, set(filter(is_op, nodes)).__contains__)
        inside = set(kept)
        used = [*(source for node in kept for source in node.all_input_nodes), *outputs]
        outside = list(dict.fromkeys(node for node in used if node not in inside))
        values = (value.detach().contiguous() for value in evaluate(outside, sources))
        return Piece(kept, dict(zip(outside, values, strict=True)), list(outputs), _table(sources))

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        copies: dict[Any, Any]
        if free := self.free_inputs:
            copies = free.unpack(graph)
        else:
            copies = {node: graph.placeholder(f"x{i}") for i, node in enumerate(self.inputs)}

        def argument(value: Any) -> Any:
            if isinstance(value, fx.Node):
                return copies[value]
            if free and isinstance(value, torch.SymInt):
                return computed(size_of(value), graph, copies)
            return _argument(self.table, value)

        for node in self.nodes:
            args, kwargs = _mapped(node, argument)
            copies[node] = graph.call_function(_target(node), args, kwargs)
        graph.output([copies[node] for node in self.outputs])
        return fx.GraphModule(nn.Module(), graph)

    def tensors(self) -> tuple[Tensor, ...]:
        free = self.free_inputs
        return free.tensors() if free else tuple(each.clone() for each in self.inputs.values())

    @property
    def free_inputs(self) -> FreeInputs | None:
        return FreeInputs(self.inputs, self.table) if self.is_free else None

    @property
    def ops(self) -> list[fx.Node]:
        return [node for node in self.nodes if node.target is not operator.getitem]


def evaluate(
    wanted: Sequence[fx.Node],
    sources: Values,
    on_value: Callable[[fx.Node, Any], None] = lambda node, value: None,
) -> list[Any]:
    """Computes `wanted` in eager torch, and frees each other value after its last use."""
    values = dict(sources)
    for node in _running(wanted, values):
        on_value(node, values[node])
    return [values[node] for node in wanted]


def each_op(
    wanted: Sequence[fx.Node], sources: Values, chosen: Callable[[fx.Node], bool]
) -> Iterator[Piece]:
    """Each chosen op that `wanted` needs, as a piece of its own, from one run of the graph."""
    values, needed = dict(sources), set(ancestors(wanted, is_op))
    for node in filter(chosen, _running(wanted, values)):
        parts = [user for user in node.users if user.target is operator.getitem and user in needed]
        inputs = {source: values[source].detach().contiguous() for source in node.all_input_nodes}
        yield Piece([node, *parts], inputs, parts or [node], _table(sources))


def _running(wanted: Sequence[fx.Node], values: dict[Any, Any]) -> Iterator[fx.Node]:
    """Yields each node once `values` has its value, and still has those of its inputs."""
    nodes, kept = ancestors(wanted, is_op), set(wanted)
    last_user = {source: node for node in nodes for source in node.all_input_nodes}
    for node in nodes:
        args, kwargs = _mapped(node, partial(_argument, values))
        with torch.no_grad():
            values[node] = _target(node)(*args, **kwargs)
        yield node
        for source in node.all_input_nodes:
            if last_user[source] is node and source not in kept:
                del values[source]


def is_op(node: fx.Node) -> bool:
    return node.op == "call_function"


def narrow(
    last: fx.Node, sources: Values, wrong_outputs: Callable[[Piece], list[fx.Node]]
) -> Piece | None:
    """Bisects the ops that `last` needs, down to the first short run with a wrong output.

    Each run that is tried starts from eager's values, and its ops fuse as they would in the whole
    graph.
    """
    every = ancestors([last], is_op)
    relevant = set(every)
    groups: dict[Any, list[fx.Node]] = {}
    for node in every:
        parent = node.args[0] if node.target is operator.getitem else node
        groups.setdefault(parent, []).append(node)
    steps, tried = list(groups.values()), {}

    def shown(start: int, stop: int) -> Piece | None:
        if (start, stop) not in tried:
            nodes = [node for step in steps[start:stop] for node in step]
            beyond = relevant.difference(nodes)
            outputs = [n for n in nodes if n is last or not beyond.isdisjoint(n.users)]
            outputs = [node for node in outputs if isinstance(node.meta.get("val"), Tensor)]
            wrong = wrong_outputs(Piece.cut(nodes, outputs, sources)) if outputs else []
            tried[start, stop] = Piece.cut(nodes, wrong[:1], sources) if wrong else None
        return tried[start, stop]

    start, stop = 0, len(steps)
    while stop - start > 1:
        if shown(start, middle := (start + stop) // 2):
            stop = middle
        elif shown(middle, stop):
            start = middle
        elif not shown(start, stop):
            return None
        else:
            # The fault needs ops from both halves, so close in on it from each end.
            ends, starts = range(middle + 1, stop), range(start + 1, middle)
            stop = middle + 1 + bisect.bisect(ends, False, key=lambda e: bool(shown(start, e)))
            start += bisect.bisect(starts, False, key=lambda s: not shown(s, stop))
            break
    return shown(start, stop)


def _target(node: fx.Node) -> Any:
    return _ANY_LAYOUT.get(node.target, node.target)


def _mapped(node: fx.Node, function: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate((node.args, node.kwargs), function)


def _argument(values: Values, value: Any) -> Any:
    """The value of a node, or of a number that is computed from free sizes."""
    if isinstance(value, SYMBOLIC):
        return at_call(value, list(_table(values).values()))
    return values[value] if isinstance(value, fx.Node) else value


def _table(sources: Values) -> dict[Dim, int]:
    return {key: value for key, value in sources.items() if isinstance(key, Dim)}
