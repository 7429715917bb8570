"""Refuses a call that keeps state in its arguments. A brick has copies, so that would be lost.

A call may still prepare its data in place, as `x /= 255` and `x += self.positions` do.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from firebrick.export.torch_compat import tree_leaves
from firebrick.export.trace.floats import Number
from firebrick.export.trace.recorder import current_tracer
from firebrick.export.trace.tracer import takes_only_shape, view_base, written_arguments
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import Tree

_ADVICE = (
    "A brick never changes its arguments, so the caller would not see that. Work on a copy, as in "
    "{copy}, and return it if the caller needs it; or keep it in a buffer, and call a Method."
)
_MODEL = ""  # among the names of arguments, it stands for the model's state and random draws
_SELECTIONS = {"masked_fill_", "clamp_", "clamp_min_", "clamp_max_", "relu_", "fill_", "zero_"}


class ArgumentWrites:
    """Judges what a call does to its arguments. Make it within the trace, before the call."""

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self._tracer = current_tracer()
        self._tensors = {name: x.tensor if type(x) is Number else x for name, x in leaves.items()}
        self._names = {memory_of(n): k for k, x in self._tensors.items() for n in self._nodes_in(x)}
        self._sources: dict[fx.Node, set[str]] = {}

    def check(
        self, trees: Mapping[str, Tree], before: Mapping[str, Any], after: Any, result: Any
    ) -> None:
        """`after` is what the call has made of the arguments `before`."""
        changes = [each for k in trees for each in _changes(trees[k], before[k], after[k], k)]
        writes = (each for node in self._tracer.graph.nodes for each in written_arguments(node))
        if changes or not self._names.keys().isdisjoint(map(memory_of, writes)):
            self._follow(result)
        for path, old, new in changes:
            if not self._is_harmless(path, old, new, result):
                advice = _ADVICE.format(copy="batch = dict(batch)")
                raise UnsupportedError(f"The call changes {path}, among its arguments. {advice}")

    def _follow(self, result: Any) -> None:
        """Finds the arguments that each node is made from, and judges the writes in place."""
        unread: dict[fx.Node, fx.Node] = {}
        for node in (each for each in self._tracer.graph.nodes if view_base(each) is each):
            written = written_arguments(node)
            inputs = [] if takes_only_shape(node.target) else node.all_input_nodes
            operands = [each for each in inputs if each not in written]
            for each in operands:
                unread.pop(memory_of(each), None)
            sources = self._sources[node] = self._of(operands)
            if node in self._names or node.op == "placeholder":
                sources = self._sources[node] = {self._names.get(node, _MODEL)}
            for memory in map(memory_of, written):
                if name := self._names.get(memory):
                    if not self._prepares(name, sources, is_sum=self._is_sum(node)):
                        raise _written(name, node)
                    unread[memory] = node
                self._sources[memory] = self._sources[memory] | sources
        for each in self._nodes_in(result):
            unread.pop(memory_of(each), None)
        for memory, node in unread.items():  # such a write can only be meant for the caller
            raise _written(self._names[memory], node)

    def _prepares(self, name: str, sources: set[str], *, is_sum: bool) -> bool:
        """A cache takes in other arguments, a hidden state passes through the model, and a position
        or a clock is added to."""
        tensor = self._tensors[name]
        may_count = tensor.numel() == 1 or not (tensor.is_floating_point() or tensor.is_complex())
        return not (may_count and is_sum) and (sources <= {name} or sources == {_MODEL})

    def _is_sum(self, write: Any) -> bool:
        """Whether the write may build on the old values, and not just replace some."""
        if (op := write.target.overloadpacket.__name__) == "index_put_":
            return any(write.args[3:4]) or bool(self._of([write.args[2]]))
        return bool(self._of([write.args[1]])) if op == "copy_" else op not in _SELECTIONS

    def _is_harmless(self, path: str, old: Any, new: Any, result: Any) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            sources, is_sum = self._of(self._nodes_in(new)), new.dtype == old.dtype
            return sources == {path} and self._prepares(path, sources, is_sum=is_sum)
        if not isinstance(old, Mapping) or not isinstance(new, Mapping):
            return False
        # A dict of features gains results and is returned, and a batch gains its own labels.
        sources = self._of(self._nodes_in([new[key] for key in new.keys() - old.keys()]))
        return result is new or (bool(sources) and all(s.startswith(f"{path}.") for s in sources))

    def _of(self, nodes: Iterable[fx.Node]) -> set[str]:
        return {name for node in nodes for name in self._sources[memory_of(node)]}

    def _nodes_in(self, value: Any) -> list[fx.Node]:
        tensors = (each for each in tree_leaves(value) if isinstance(each, Tensor))
        return list(filter(None, map(self._tracer.node_of, tensors)))


def memory_of(node: fx.Node) -> fx.Node:
    """The node that made it. An op that writes in place gives back what it wrote to."""
    while len(written := written_arguments(node := view_base(node))) == 1:
        node = written[0]
    return node


def _written(name: str, node: fx.Node) -> UnsupportedError:
    advice = _ADVICE.format(copy=f"{name} = {name}.clone()")
    return UnsupportedError(
        f"The call changes its argument {name} in place. {advice}\n  at {node.meta['location']}"
    )


def _changes(tree: Tree, before: Any, after: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf that was replaced, and each container that has grown. A dict may lose keys."""
    ((kind, content),) = tree.items()
    children: Sequence[Any] = ()
    if kind == "array" or type(before) is not type(after):
        is_same = before is after
    elif kind == "constant":
        is_same = before is after or bool(before == after)
    elif isinstance(before, tuple | list):
        trees = [child for _, child in content] if kind == "namedtuple" else content
        is_same = len(before) == len(after)
        pairs = enumerate(zip(trees, before, after, strict=False))
        children = [(*each, f"{path}[{number}]") for number, each in pairs]
    else:
        old, new = (
            each if isinstance(each, Mapping) else {key: getattr(each, key) for key, _ in content}
            for each in (before, after)
        )
        is_same = new.keys() <= old.keys()
        children = [(t, old[key], new[key], f"{path}.{key}") for key, t in content if key in new]
    if not is_same:
        yield path, before, after
    for child in children:
        yield from _changes(*child)
