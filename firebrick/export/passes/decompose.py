"""Rewrites a graph until it holds only the ops that a back end takes as they are.

Each op is traced through its decomposition once for each set of shapes, and then copied in. No op
in the result depends on how torch would lay out memory. Complex tensors become pairs of real ones,
and a 16-bit tensor becomes a float32 one with its rounding made explicit.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from firebrick.export.decompositions.complex_table import (
    complex_decompositions_for,
    complex_from_parts,
    complex_parts,
    is_complex,
)
from firebrick.export.decompositions.table import decompositions_for, is_overridden
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import unsupported
from firebrick.export.loops import primitive as loop
from firebrick.export.ops import autocast, strided
from firebrick.export.passes.decomposition_tracer import Parts, Value, trace_decomposition
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic import is_symbolic, shape_of, size_of
from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.export.torch_compat import (
    UncheckedGraph,
    aten,
    tree_flatten,
    tree_leaves,
    tree_map_only,
)
from firebrick.export.trace.size_numbers import holds_formula, tensor_of, without_formulas
from firebrick.export.trace.tracer import outputs, trace, whole_storage

prims = torch.ops.prims

Traces = dict[Hashable, fx.GraphModule | str | FreeSizeError]
"""Each decomposition's graph for some arguments, or why it has none."""

SIDE_EFFECTS = {aten._assert_async.default, aten._assert_async.msg}
_STRIDED: dict[Any, Callable[..., Tensor]] = {
    aten.as_strided.default: strided.read,
    aten.as_strided_copy.default: strided.read,
    prims.as_strided.default: strided.read,
    aten.as_strided_scatter.default: strided.write,
    prims.as_strided_scatter.default: strided.write,
}


class Decomposer:
    """Builds the decomposed `graph`. Constants become placeholders, listed in `constants`."""

    def __init__(
        self, keep: Callable[[Any], bool], traces: Traces, diagnostics: Diagnostics
    ) -> None:
        self.graph = UncheckedGraph()
        self.constants: dict[fx.Node, Tensor] = {}
        self.dtypes_16_bit: set[torch.dtype] = set()  # those that any value had
        self._keep, self._traces, self._diagnostics = keep, traces, diagnostics
        self._in_progress: set[Hashable] = set()

    def placeholder(self, example: Tensor) -> fx.Node:
        node = self.graph.placeholder("input")
        node.meta["val"] = autocast.wide_example(example)
        return node

    def inline(
        self,
        source: fx.GraphModule,
        inputs: Sequence[fx.Node],
        location: SourceLocation | None = None,
    ) -> list[Any]:
        """Copy in a functional graph, and return the nodes of its outputs."""
        results = self._inline(source, list(map(self._apart, inputs)), location)
        is_optional = lambda node: getattr(node, "target", None) is autocast.may_round  # noqa: E731
        return [self._whole(each.args[0] if is_optional(each) else each) for each in results]

    def finish(self, results: Sequence[fx.Node]) -> None:
        self.graph.output(list(results))
        live = set(live_nodes(self.graph))
        for node in reversed(self.graph.nodes):
            if node not in live and node.op != "placeholder":
                self.graph.erase_node(node)

    def _inline(
        self, source: fx.GraphModule, inputs: Sequence[Value], location: SourceLocation | None
    ) -> list[Any]:
        values: dict[fx.Node, Any] = {}
        supply, live = iter(inputs), set(live_nodes(source.graph))
        for node in source.graph.nodes:
            if node.op == "placeholder":
                values[node] = self._marked(node, next(supply), location)
            elif node.op == "output" or node not in live:
                continue
            elif node.op == "get_attr":
                constant = self._constant(operator.attrgetter(node.target)(source), location)
                values[node] = self._marked(node, constant, location)
            elif node.target is operator.getitem:
                values[node] = self._marked(node, values[node.args[0]][node.args[1]], location)
            else:
                copy = self._copy(node, values, location or node.meta["location"])
                values[node] = self._marked(node, copy, location)
        return fx.map_arg(outputs(source.graph), values.__getitem__)

    def _marked(self, node: fx.Node, value: Any, location: SourceLocation | None) -> Any:
        """Follows `value` with a rounding op if the original `node` was a 16-bit tensor."""
        example: Any = node.meta.get("val")
        if not autocast.is_half(example) or autocast.is_statistic(node):
            return value
        # State that the call only hands back, such as a cache in training, rounds nothing.
        if node.op != "placeholder" or any(user.op != "output" for user in node.users):
            self.dtypes_16_bit.add(example.dtype)
        op, location = (
            autocast.rounding_after(node),
            location or node.meta.get("location", SourceLocation()),
        )
        return self._node(op, (value, example.dtype), {}, value.meta["val"], location)

    def _exact(self, value: Any, half: torch.dtype, location: SourceLocation) -> Any:
        """Rounds a node or a number to the 16-bit type `half`."""
        if is_symbolic(value):
            (value,) = self._inline(trace(lambda: [tensor_of(size_of(value))], []), [], location)
        if not isinstance(value, fx.Node):
            return torch.tensor(float(value), dtype=torch.float64).to(half).item()
        example = torch.empty(value.meta["val"].shape, dtype=torch.float32, device="meta")
        wide = self._node(
            aten._to_copy.default, [value], {"dtype": torch.float32}, example, location
        )
        return self._node(autocast.rounded, (wide, half), {}, example, location)

    def _copy(self, node: fx.Node, values: dict[fx.Node, Any], location: SourceLocation) -> Any:
        op: Any = node.target
        example = autocast.wide_example(node.meta.get("val"))
        if op in _STRIDED:
            return self._strided(node, values, location)
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if autocast.needs_bits(node):
            self._diagnostics.add(location, "it needs the bits of a 16-bit float; use float32")
            return self._zeros(example, location)
        if getattr(example, "dtype", None) is torch.complex32:
            self._diagnostics.add(location, unsupported(torch.complex32))
            wide = torch.empty(example.shape, dtype=torch.complex64, device="meta")
            return self._zeros(wide, location)
        compared = [
            self._exact(*x, location) for x in zip(args, autocast.compared_as(node), strict=False)
        ]
        if compared and is_symbolic(args[1:2]):
            overloads = op.overloadpacket
            op = overloads.Tensor if op is getattr(overloads, "Scalar", None) else op
        args = *compared, *args[len(compared) :]
        args, kwargs = autocast.wide_arguments(node, args, kwargs)
        if op is aten.view.default or op is aten._unsafe_view.default:
            op = aten.reshape.default
        if op is complex_from_parts:
            return Parts(args[0], args[1], {"val": example, "location": location})
        if op is complex_parts:
            return [args[0].real, args[0].imaginary]
        if op is loop.scan:
            return self._loop(args, example, location)
        if holds_formula(args) or holds_formula(kwargs.values()):
            candidates = [_with_tensors(op), *decompositions_for(op)]
        elif _involves_complex(node):
            candidates = complex_decompositions_for(op)
        elif self._keep(op) and not is_overridden(op):
            return self._node(op, args, kwargs, example, location)
        else:
            candidates = decompositions_for(op)
        return self._decompose(op, candidates, args, kwargs, example, location)

    def _loop(self, args: Any, example: Any, location: SourceLocation) -> Any:
        if not self._keep(loop.scan):
            return self._decompose(loop.scan, [loop.unrolled], args, {}, example, location)
        inner = Decomposer(self._keep, self._traces, self._diagnostics)
        inner._in_progress = self._in_progress
        args = loop.expanded_arguments(args, location, inner, lambda c: self._constant(c, location))
        self.dtypes_16_bit |= inner.dtypes_16_bit
        return self._node(loop.scan, args, {}, example, location)

    def _strided(self, node: fx.Node, values: dict[fx.Node, Any], location: SourceLocation) -> Any:
        viewed, example = node.all_input_nodes[0], autocast.wide_example(node.meta["val"])
        rule = _STRIDED[node.target]
        if (base := whole_storage(viewed) if rule is strided.read else viewed) is None:
            self._diagnostics.add(
                location, "it views part of a tensor as another dtype or conjugated; clone it first"
            )
            return self._zeros(example, location)
        layout = (base.meta["val"].stride(), base.meta["val"].storage_offset())
        rest = fx.map_arg(node.args[1:], values.__getitem__)
        args = (values[base], *layout, viewed.meta["val"].storage_offset(), *rest)
        return self._decompose(node.target, [rule], args, dict(node.kwargs), example, location)

    def _decompose(
        self,
        op: Any,
        candidates: Sequence[Callable[..., Any]],
        args: Any,
        kwargs: Any,
        example: Any,
        location: SourceLocation,
    ) -> Any:
        is_one = isinstance(example, Tensor)
        results = [
            each
            for each in ([example] if is_one else tree_leaves(example))
            if isinstance(each, Tensor)
        ]
        if results and all(0 in shape_of(each.shape) for each in results):
            return tree_map_only(Tensor, lambda each: self._zeros(each, location), example)
        inputs: list[Value] = []
        structural_key, reason = _fingerprint((args, list(kwargs.items())), inputs), ""
        refusal = None
        for candidate in candidates:
            key = (op, candidate, structural_key)
            if key in self._in_progress:
                continue  # it led back to itself
            if key not in self._traces:
                leaves, structure = tree_flatten((args, kwargs))
                self._traces[key] = trace_decomposition(candidate, leaves, structure, example)
            if isinstance(traced := self._traces[key], FreeSizeError):
                refusal = refusal or FreeSizeError(
                    f"{location.op}: {traced.reason}", location, traced.ranges, traced.relation
                )
                continue
            if isinstance(traced, str):
                reason = reason or traced
                continue
            self._in_progress.add(key)
            values = iter(self._inline(traced, inputs, location))
            self._in_progress.remove(key)
            if is_one:
                return next(values)
            return tree_map_only(Tensor | None, lambda _: next(values, None), example)  # noqa: B023
        if refusal:
            raise refusal
        needs = "" if location.op == str(op.overloadpacket) else f" (it needs {op.overloadpacket})"
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(each, Parts) or is_complex(each) for each in (*leaves, *results)):
            self._diagnostics.add(
                location, (reason or "it is not supported for complex values") + needs
            )
            return tree_map_only(Tensor, lambda each: self._zeros(each, location), example)
        if not self._keep(op) or holds_formula(leaves):
            self._diagnostics.add(location, (reason or "this op is not supported") + needs)
        return self._node(op, args, kwargs, example, location)

    def _node(self, op: Any, args: Any, kwargs: Any, example: Any, location: SourceLocation) -> Any:
        node = self.graph.call_function(op, tuple(args), dict(kwargs))
        node.meta.update(val=example, location=location)
        if not isinstance(example, tuple | list):
            return node
        return [
            self._node(operator.getitem, (node, i), {}, e, location) for i, e in enumerate(example)
        ]

    def _constant(self, value: Any, location: SourceLocation | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.float() if autocast.is_half(value) else value
        if value.is_complex():
            z = value.detach().resolve_conj()
            real, imaginary = (self._constant(part, location) for part in (z.real, z.imag))
            return Parts(real, imaginary, {"val": value, "location": location or SourceLocation()})
        if value.numel() == 1:
            args = (list(value.shape), value.item())
            return self._node(
                aten.full.default, args, {"dtype": value.dtype}, value, location or SourceLocation()
            )
        node = self.placeholder(value)
        self.constants[node] = value.detach()
        return node

    def _zeros(self, example: Tensor, location: SourceLocation) -> Any:
        """A tensor of zeros. It also replaces an unsupported value, so that the pass can go on."""
        real, meta = _real(example), {"val": example, "location": location}
        args = (list(real.shape), 0)
        node = self._node(aten.full.default, args, {"dtype": real.dtype}, real, location)
        return Parts(node, node, meta) if is_complex(example) else node

    def _apart(self, node: fx.Node) -> Value:
        """Splits a complex input into `Parts`. In memory it is pairs of reals."""
        if not is_complex(example := node.meta["val"]):
            return node
        meta = {"val": example, "location": node.meta.get("location", SourceLocation())}
        pairs = self._node(
            aten.view_as_real.default, [node], {}, _real(example, 2), meta["location"]
        )
        real, imaginary = (
            self._node(aten.select.int, (pairs, -1, side), {}, _real(example), meta["location"])
            for side in (0, 1)
        )
        return Parts(real, imaginary, meta, node)

    def _whole(self, value: Any) -> Any:
        if not isinstance(value, Parts):
            return value
        if value.whole is None:
            example, location = value.meta["val"], value.meta["location"]
            columns = [
                self._node(aten.unsqueeze.default, (part, -1), {}, _real(example, 1), location)
                for part in (value.real, value.imaginary)
            ]
            pairs = self._node(aten.cat.default, (columns, -1), {}, _real(example, 2), location)
            value.whole = self._node(aten.view_as_complex.default, [pairs], {}, example, location)
        return value.whole


def live_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes that an output or a run-time check depends on, last first."""
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in needed or node.op == "output" or node.target in SIDE_EFFECTS:
            needed.update(node.all_input_nodes)
            yield node


@cache
def _with_tensors(op: Any) -> Callable[..., Any]:
    return partial(without_formulas, op)


def _involves_complex(node: fx.Node) -> bool:
    result = node.meta.get("val")
    results = result if isinstance(result, tuple | list) else [result]
    inputs = (source.meta.get("val") for source in node.all_input_nodes)
    return any(map(is_complex, (*results, *inputs, *node.args)))


def _real(z: Tensor, *last: int) -> Tensor:
    return torch.empty((*z.shape, *last), dtype=z.dtype.to_real(), device="meta")


def _fingerprint(argument: Any, values: list[Value]) -> Hashable:
    """A key from the argument's shapes, dtypes and constants. Appends its tensors to `values`."""
    if isinstance(argument, Value):
        values.append(argument)
        return shape_of(argument.meta["val"].shape), argument.meta["val"].dtype
    if isinstance(argument, list | tuple):
        return tuple(_fingerprint(part, values) for part in argument)
    return size_of(argument) if is_symbolic(argument) else repr(argument)
