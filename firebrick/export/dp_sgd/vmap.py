"""Runs a flat graph that was captured for one example on many, as vmap would.

Each op is batched on its own, so no example can reach another's results. The rules are here, in
`axis_rules` and in `window_rules`. Any other op is left to torch.vmap.
"""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from firebrick.export.dp_sgd.axis_rules import AXIS_RULES, spread
from firebrick.export.dp_sgd.examples import Each, Examples
from firebrick.export.dp_sgd.window_rules import WINDOW_RULES
from firebrick.export.loops import primitive as loop
from firebrick.export.loops.body_codec import decode, dims_in, encode
from firebrick.export.ops import attention, autocast, primitives
from firebrick.export.source_location import SourceLocation
from firebrick.export.torch_compat import aten, no_dispatch_modes, tree_leaves, tree_map_only
from firebrick.export.trace import tracer

prims = torch.ops.prims

RESHAPES = {aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.alias}
RESHAPES |= {aten.squeeze, aten.unsqueeze, aten.detach, aten.clone, aten.lift_fresh_copy}
RESHAPES |= {prims.reshape, prims.squeeze, prims.split_dim, prims.collapse, prims.collapse_view}
RESHAPES |= {prims.view_of, prims.clone, prims.copy_strided}
ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor}
# These take nothing from their first argument but its type.
_FILLS = ZEROS | {aten.full_like, aten.new_full, aten.fill.Scalar, prims.fill, aten.ones_like}
_FILLS |= {aten.new_ones, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_UNTAGGED = {aten.floor_divide, aten.rsub, aten.masked_fill, aten.where, aten._to_copy}


def is_among(op: Any, ops: Any) -> bool:
    return op in ops or getattr(op, "overloadpacket", None) in ops


class Vmap(Examples):
    """Runs graphs on `count` examples at once."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.location = SourceLocation()
        self.absent: Tensor | None = None  # rows whose checks do not count

    def run(self, graph: fx.Graph, sources: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
        """Runs the graph from its placeholders' `sources`, and returns every node's value."""
        values = dict(sources)
        for node in graph.nodes:
            if node.op == "call_function":
                self.location = node.meta.get("location", self.location)
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._applied(node.target, node.meta["val"], args, dict(kwargs))
        return values

    def _applied(self, op: Any, out: Any, args: Any, kwargs: Any) -> Any:
        if op is operator.getitem:
            return op(*args)
        if is_among(op, RESHAPES):
            if isinstance(args[0], Each):
                return Each(args[0].rows.reshape(self.count, *out.shape))
            return args[0].reshape(out.shape)
        if is_among(op, _FILLS) and isinstance(args[0], Each):
            args = args[0].rows[0], *args[1:]
        if not any(isinstance(leaf, Each) for leaf in tree_leaves((args, kwargs))):
            return op(*args, **kwargs)
        if rule := _RULES.get(op) or _RULES.get(op.overloadpacket):
            result = rule(self, out, *args, **kwargs)
        elif op.namespace == "aten" and (torch.Tag.pointwise in op.tags or is_among(op, _UNTAGGED)):
            # vmap would cast a Python number as if it were a tensor.
            kind = Each if out.ndim else Each | Tensor
            args, kwargs = tree_map_only(kind, partial(self.aligned, rank=out.ndim), (args, kwargs))
            result = _ALIKE.get(op.overloadpacket, op)(*args, **kwargs)
        elif op.namespace == "prims":
            result = op(*tree_map_only(Each | Tensor, partial(spread, self, out), args), **kwargs)
        else:
            result = _mapped(op, *args, **kwargs)
        # A batched scalar has an axis, which changes type promotion, so restore the dtype.
        result = result.to(out.dtype) if isinstance(out, Tensor) else result
        return tree_map_only(Tensor, Each, result)


def _mapped(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def on_one(*tensors: Tensor) -> Any:
        supply = iter(tensors)
        own, named = tree_map_only(Each, lambda _: next(supply), (args, kwargs))
        return function(*own, **named)

    found = [leaf.rows for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Each)]
    return torch.vmap(on_one)(*found)


def _matmul(rows: Vmap, out: Tensor, left: Any, right: Any) -> Tensor:
    """If one operand is shared, the examples fold into one large matmul that reads it once."""
    if not isinstance(left, Each):
        return _matmul(rows, out, Each(right.rows.mT), left.mT).mT
    if isinstance(right, Each):
        return left.rows @ right.rows
    folded = left.rows.movedim(0, -3).flatten(-3, -2) @ right
    return folded.unflatten(-2, (rows.count, -1)).movedim(-3, 0)


def _embedding(rows: Vmap, out: Tensor, table: Any, index: Any, *options: Any) -> Tensor:
    if not isinstance(table, Each):
        return aten.embedding(table, index.rows)
    positions = rows.of(index).reshape(rows.count, -1, 1).expand(-1, -1, out.shape[-1])
    return table.rows.gather(1, positions.long()).reshape(rows.count, *out.shape)


def _check(rows: Vmap, out: None, holds: Each, message: str = "") -> None:
    every = holds.rows.reshape(rows.count).bool()
    every = every if rows.absent is None else every | rows.absent
    aten._assert_async.msg(every.all(), message)


def _scatter(rows: Vmap, out: Tensor, old: Any, dim: int, index: Any, new: Any, how: Any) -> Tensor:
    return primitives.scatter(rows.of(old), dim % out.ndim + 1, rows.of(index), rows.of(new), how)


def _slice_scatter(
    rows: Vmap, out: Tensor, old: Any, new: Any, dim: int = 0, *args: Any, **kwargs: Any
) -> Tensor:
    return aten.slice_scatter(rows.of(old), rows.of(new), dim % out.ndim + 1, *args, **kwargs)


def _window(rows: Vmap, out: Tensor, flat: Each, size: Any, strides: Any, start: int) -> Tensor:
    step = flat.rows.shape[1]
    return primitives.window(flat.rows.flatten(), [rows.count, *size], [step, *strides], start)


def _loop(rows: Vmap, out: Any, body: str, carry: Any, xs: Any, closed: Any, *options: Any) -> Any:
    """Batches a scan's body, so that each iteration handles all the examples."""
    length, reverse, dims = options
    graph, inner = decode(body, dims).graph, Vmap(rows.count)
    given = [*(Each(rows.of(each)) for each in carry), *xs, *closed]
    inputs = dict(zip(tracer.placeholders(graph), given, strict=True))

    def iteration(*tensors: Tensor) -> list[Tensor]:
        pairs = zip(inputs.items(), tensors, strict=True)
        values = inner.run(graph, {n: Each(t) if isinstance(v, Each) else t for (n, v), t in pairs})
        return [inner.of(values[node]).contiguous() for node in tracer.outputs(graph)]

    with no_dispatch_modes():
        examples = [
            rows.of(node.meta["val"]) if isinstance(value, Each) else node.meta["val"]
            for node, value in inputs.items()
        ]
        new = tracer.trace(iteration, examples, lambda: inner.location).graph
    calls = [node for node in new.nodes if node.op == "call_function"]
    body = encode(tracer.placeholders(new), calls, tracer.outputs(new))
    results = loop.scan(
        body,
        list(map(rows.of, carry)),
        [x.rows.transpose(0, 1) if isinstance(x, Each) else x for x in xs],
        [each.rows if isinstance(each, Each) else each for each in closed],
        length,
        reverse,
        dims_in(body),
    )
    return [*results[: len(carry)], *(ys.transpose(0, 1) for ys in results[len(carry) :])]


def _with_leading_axes(op: Any, rows: Vmap, out: Any, *args: Any) -> Any:
    return op(*tree_map_only(Each | Tensor, rows.of, args))


_RULES: dict[Any, Callable[..., Any]] = {
    **AXIS_RULES,
    **WINDOW_RULES,
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.embedding.default: _embedding,
    aten.copy.default: lambda rows, out, old, new, *_: spread(rows, out, new),
    aten.view.dtype: lambda rows, out, x, dtype: x.rows.view(dtype),
    aten.slice_scatter: _slice_scatter,
    aten._assert_async: _check,
    prims.xor_sum: lambda rows, out, x, dims: prims.xor_sum(x.rows, [dim + 1 for dim in dims]),
    primitives.scatter: _scatter,
    primitives.window: _window,
    primitives.running_maximum: lambda rows, out, x, dim: primitives.running_maximum(
        x.rows, dim % out.ndim + 1
    ),
    loop.scan: _loop,
    **{
        op: partial(_with_leading_axes, op)
        for op in (
            autocast.rounded,
            autocast.may_round,
            primitives.gelu,
            primitives.gelu_slope,
            attention.attention,
            attention.attention_gradients,
        )
    },
}
# Elementwise ops that cannot take every operand by example, and their equivalents.
_ALIKE: dict[Any, Callable[..., Any]] = {
    aten.masked_fill: lambda x, mask, value: torch.where(mask, value, x),
}
