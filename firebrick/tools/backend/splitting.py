"""Cuts a joint graph into a forward graph, and a backward one that continues from its values."""

import operator
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import Tensor, fx

from firebrick.export.passes.decompose import SIDE_EFFECTS, live_nodes
from firebrick.export.source_location import SourceLocation
from firebrick.export.torch_compat import UncheckedGraph, aten
from firebrick.tools.backend.tracing import Joint


class Half(NamedTuple):
    graph: fx.Graph
    nodes: dict[fx.Node, fx.Node]  # its own node for each of the joint graph's
    results: dict[int, fx.Node]  # its own nodes, by the number of the result or of the argument


class Split:
    """The forward graph has what the results need. All else waits for the backward pass."""

    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        late = self._reached_by(joint.cotangents)
        early = {port.node for port in (*joint.inputs, *joint.results)}
        for node in reversed(joint.graph.nodes):
            if node in early or (node.target in SIDE_EFFECTS and node not in late):
                early.update([node, *node.all_input_nodes])
        parts = (user for node in early for user in node.users if user.target is operator.getitem)
        self._early = early.union(parts)

    def forward(self) -> Half:
        graph, nodes = UncheckedGraph(), dict[fx.Node, fx.Node]()
        for node in self._joint.graph.nodes:
            if node in self._early:
                nodes[node] = _copied(graph, node, nodes)
        results = {number: nodes[port.node] for number, port in enumerate(self._joint.results)}
        # Lowering stores a value that has several users, so those that come later must count.
        later = [n for n in nodes if any(u not in nodes and u.op != "output" for u in n.users)]
        graph.output([*results.values(), *(nodes[node] for node in later)])
        return Half(graph, nodes, results)

    def backward(self, given: Collection[int]) -> Half:
        """For when only the results numbered `given` have a gradient.

        Autograd skips what only the others lead to. Zeros in their place could give NaN, and would
        turn a gradient that is None into one that an optimizer acts on.
        """
        joint, graph, nodes = self._joint, UncheckedGraph(), dict[fx.Node, fx.Node]()
        skipped = self._reached_by(joint.cotangents.keys() - set(given)) - self._reached_by(given)
        for node in joint.graph.nodes:
            if node in skipped:
                if isinstance(example := node.meta.get("val"), Tensor):
                    args, dtype = (list(example.shape), 0), example.dtype
                    nodes[node] = graph.call_function(aten.full.default, args, {"dtype": dtype})
                    nodes[node].meta = {"location": SourceLocation(), **node.meta}
            elif node in self._early:
                nodes[node] = graph.placeholder("saved")
            elif node.op != "output":
                nodes[node] = _copied(graph, node, nodes)
        gradients = joint.gradients.items()
        results = {n: nodes[port.node] for n, port in gradients if port.node not in skipped}
        graph.output(list(results.values()))
        live = set(live_nodes(graph))
        for node in reversed(graph.nodes):
            if node not in live:
                graph.erase_node(node)
        return Half(graph, {old: new for old, new in nodes.items() if new in live}, results)

    def _reached_by(self, results: Iterable[int]) -> set[fx.Node]:
        """The nodes that depend on these results' cotangents."""
        reached = {self._joint.cotangents[number].node for number in results}
        for node in self._joint.graph.nodes:
            if node in reached:
                reached.update(node.users)
        return reached


def _copied(graph: fx.Graph, node: fx.Node, nodes: dict[fx.Node, fx.Node]) -> fx.Node:
    args, kwargs = fx.map_arg((node.args, node.kwargs), nodes.__getitem__)
    new = graph.create_node(node.op, node.target, args, kwargs)
    new.meta = node.meta
    return new
