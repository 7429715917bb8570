"""Runs a flat graph that was captured for one example on many, as vmap would.

Each op is batched on its own, so no example can reach another's results. torch.vmap has the rule
for most ops. The rules here are for those that it lacks, or makes slow.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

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


@dataclass(frozen=True)
class Each:
    """A value that differs by example, along a new first axis. A plain tensor is shared."""

    rows: Tensor


def is_among(op: Any, ops: Any) -> bool:
    return op in ops or getattr(op, "overloadpacket", None) in ops


class Vmap:
    """Runs graphs on `count` examples at once."""

    def __init__(self, count: int) -> None:
        self.count, self.location = count, SourceLocation()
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

    def of(self, value: Each | Tensor) -> Tensor:
        """The value with a first axis of examples. A shared one is broadcast."""
        return value.rows if isinstance(value, Each) else value.expand(self.count, *value.shape)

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
            args, kwargs = tree_map_only(kind, partial(_aligned, self, out), (args, kwargs))
            result = _ALIKE.get(op.overloadpacket, op)(*args, **kwargs)
        elif op.namespace == "prims" and op.overloadpacket not in _ALIKE:
            result = op(*tree_map_only(Each | Tensor, partial(_spread, self, out), args), **kwargs)
        else:
            result = _mapped(_ALIKE.get(op.overloadpacket, op), *args, **kwargs)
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


def _aligned(rows: Vmap, out: Tensor, value: Each | Tensor) -> Tensor:
    """The batched value, with axes inserted so that it broadcasts against the batched result."""
    tensor = rows.of(value)
    return tensor.reshape(rows.count, *[1] * (out.ndim + 1 - tensor.ndim), *tensor.shape[1:])


def _spread(rows: Vmap, out: Tensor, value: Each | Tensor) -> Tensor:
    return _aligned(rows, out, value).expand(-1, *out.shape)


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


def _convolution_backward(
    rows: Vmap, out: Any, gradient: Any, source: Any, weight: Any, *settings: Any
) -> list[Tensor | None]:
    """Maps each wanted gradient on its own, since vmap cannot return None."""
    *settings_, wanted = settings

    def part(at: int) -> Tensor:
        def of_one(*operands: Tensor) -> Tensor:
            return aten.convolution_backward(*operands, *settings_, [n == at for n in range(3)])[at]

        return _mapped(of_one, Each(rows.of(gradient)), Each(rows.of(source)), weight)

    return [part(at) if is_wanted else None for at, is_wanted in enumerate(wanted)]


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


def _broadcast(x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _reduction(function: Any, x: Tensor, dims: Sequence[int] | None, **options: Any) -> Tensor:
    for dim in sorted(range(x.ndim) if dims is None else dims, reverse=True):
        x = function(x, dim)
    return x


_RULES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.embedding.default: _embedding,
    aten.convolution_backward.default: _convolution_backward,
    aten.copy.default: lambda rows, out, old, new, *_: _spread(rows, out, new),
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
# Equivalents in ops that vmap knows. Any other op of prims is elementwise.
_ALIKE: dict[Any, Callable[..., Any]] = {
    primitives.uniform.overloadpacket: primitives.uniform_from_key,
    aten._unsafe_index: aten.index,
    aten._unsafe_index_put: aten.index_put,
    aten.masked_fill: lambda x, mask, value: torch.where(mask, value, x),
    prims.broadcast_in_dim: _broadcast,
    prims.transpose: torch.permute,
    prims.rev: torch.flip,
    prims.cat: torch.cat,
    prims.sum: partial(_reduction, torch.sum),
    prims.prod: partial(_reduction, torch.prod),
    prims.amax: partial(_reduction, torch.amax),
    prims.amin: partial(_reduction, torch.amin),
}
