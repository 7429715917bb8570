"""Rewrites a graph until it holds only the ops that a back end takes as they are.

Each op is traced through its decomposition once for each set of shapes, and then copied in. The
result speaks of values alone: no op in it depends on how torch would lay out memory.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from firebrick.export.decompositions import strided
from firebrick.export.decompositions.table import decompositions_for, is_overridden
from firebrick.export.origins import Origin
from firebrick.export.refusals import Refusals
from firebrick.export.tracing import functional, outputs, trace, view_base

aten, prims = torch.ops.aten, torch.ops.prims

Traces = dict[Hashable, fx.GraphModule | str]
"""Each decomposition's graph for some arguments, or why it has none."""

_SIDE_EFFECTS = {aten._assert_async.default, aten._assert_async.msg}
_STRIDED: dict[Any, Callable[..., Tensor]] = {
    aten.as_strided.default: strided.read,
    aten.as_strided_copy.default: strided.read,
    prims.as_strided.default: strided.read,
    aten.as_strided_scatter.default: strided.write,
    prims.as_strided_scatter.default: strided.write,
}


class Expansion:
    """Builds `graph`. Its constants become placeholders, listed in `constants`."""

    def __init__(self, keep: Callable[[Any], bool], traces: Traces, refusals: Refusals) -> None:
        self.graph = fx.Graph()
        self.constants: dict[fx.Node, Tensor] = {}
        self._keep, self._traces, self._refusals = keep, traces, refusals
        self._open: set[Hashable] = set()

    def placeholder(self, example: Tensor) -> fx.Node:
        node = self.graph.placeholder("input")
        node.meta["val"] = example
        return node

    def inline(
        self, source: fx.GraphModule, inputs: Sequence[fx.Node], origin: Origin | None = None
    ) -> list[Any]:
        """Copy in a functional graph, and return the nodes of its outputs."""
        values: dict[fx.Node, Any] = {}
        supply, live = iter(inputs), set(live_nodes(source.graph))
        for node in source.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(supply)
            elif node.op == "output" or node not in live:
                continue
            elif node.op == "get_attr":
                values[node] = self._constant(operator.attrgetter(node.target)(source), origin)
            elif node.target is operator.getitem:
                values[node] = values[node.args[0]][node.args[1]]
            else:
                values[node] = self._copy(node, values, origin or node.meta["origin"])
        return fx.map_arg(outputs(source.graph), values.__getitem__)

    def finish(self, results: Sequence[fx.Node]) -> None:
        self.graph.output(list(results))
        live = set(live_nodes(self.graph))
        for node in reversed(self.graph.nodes):
            if node not in live and node.op != "placeholder":
                self.graph.erase_node(node)

    def _copy(self, node: fx.Node, values: dict[fx.Node, Any], origin: Origin) -> Any:
        op, example = node.target, node.meta.get("val")
        if op in _STRIDED:
            viewed = node.all_input_nodes[0]
            base = view_base(viewed) if _STRIDED[op] is strided.read else viewed
            layout = (base.meta["val"].stride(), base.meta["val"].storage_offset())
            rest = fx.map_arg(node.args[1:], values.__getitem__)
            args = (values[base], *layout, viewed.meta["val"].storage_offset(), *rest)
            return self._decompose(op, [_STRIDED[op]], args, dict(node.kwargs), example, origin)
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if op is aten.view.default or op is aten._unsafe_view.default:
            op = aten.reshape.default
        if self._keep(op) and not is_overridden(op):
            return self._node(op, args, kwargs, example, origin)
        return self._decompose(op, decompositions_for(op), args, kwargs, example, origin)

    def _decompose(
        self,
        op: Any,
        candidates: Sequence[Callable[..., Any]],
        args: Any,
        kwargs: Any,
        example: Any,
        origin: Origin,
    ) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, fx.Node)]
        reason = ""
        for candidate in candidates:
            key = (op, candidate, repr(structure), tuple(map(_fingerprint, leaves)))
            if key in self._open:
                continue  # it led back to itself
            if key not in self._traces:
                self._traces[key] = _trace(candidate, leaves, structure, example)
            if isinstance(traced := self._traces[key], str):
                reason = reason or traced
                continue
            self._open.add(key)
            results = iter(self.inline(traced, inputs, origin))
            self._open.remove(key)
            return tree_map_only(Tensor | None, lambda _: next(results, None), example)  # noqa: B023
        if not self._keep(op):
            needs = (
                "" if origin.op == str(op.overloadpacket) else f" (it needs {op.overloadpacket})"
            )
            self._refusals.add(origin, (reason or "this op is not supported") + needs)
        return self._node(op, args, kwargs, example, origin)

    def _node(self, op: Any, args: Any, kwargs: Any, example: Any, origin: Origin) -> Any:
        node = self.graph.call_function(op, tuple(args), dict(kwargs))
        node.meta.update(val=example, origin=origin)
        if not isinstance(example, tuple | list):
            return node
        return [
            self._node(operator.getitem, (node, i), {}, e, origin) for i, e in enumerate(example)
        ]

    def _constant(self, value: Any, origin: Origin | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.numel() == 1 and not value.is_complex():
            args = (list(value.shape), value.item())
            return self._node(
                aten.full.default, args, {"dtype": value.dtype}, value, origin or Origin()
            )
        self.constants[node := self.placeholder(value)] = value.detach()
        return node


def live_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    """Those that an output or a check depends on, last first."""
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in needed or node.op == "output" or node.target in _SIDE_EFFECTS:
            needed.update(node.all_input_nodes)
            yield node


def _fingerprint(leaf: Any) -> Hashable:
    if isinstance(leaf, fx.Node):
        return leaf.meta["val"].shape, leaf.meta["val"].dtype
    return repr(leaf)


def _trace(
    decomposition: Callable[..., Any], leaves: Sequence[Any], structure: Any, expected: Any
) -> fx.GraphModule | str:
    def run(*tensors: Tensor) -> list[Any]:
        supply = iter(tensors)
        filled = [next(supply) if isinstance(leaf, fx.Node) else leaf for leaf in leaves]
        args, kwargs = _mutable(tree_unflatten(filled, structure))
        if (result := decomposition(*args, **kwargs)) is NotImplemented:
            raise NotImplementedError("")
        pairs = zip(tree_leaves(result), tree_leaves(expected), strict=False)
        return [_conformed(got, wanted) for got, wanted in pairs]

    try:
        with torch.no_grad():
            examples = [leaf.meta["val"] for leaf in leaves if isinstance(leaf, fx.Node)]
            return functional(trace(run, examples))
    except NotImplementedError as error:
        return str(error).partition("\n")[0]
    except Exception as error:
        return f"its decomposition failed with {type(error).__name__}: {error}".partition("\n")[0]


def _mutable(value: Any) -> Any:
    """fx freezes lists, and some of torch's decompositions write to theirs."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_mutable, value))
    return (
        {key: _mutable(item) for key, item in value.items()} if isinstance(value, dict) else value
    )


def _conformed(got: Any, wanted: Any) -> Any:
    if not isinstance(wanted, Tensor):
        return None
    # Ops leave the results that nobody asked for empty or undefined, each in its own way.
    if got is None or wanted.numel() == 0:
        return torch.zeros(wanted.shape, dtype=wanted.dtype)
    if got.shape != wanted.shape:
        raise ValueError(f"it gave shape {list(got.shape)} in place of {list(wanted.shape)}")
    return got.to(wanted.dtype)
