"""Walks a flat graph, and applies each op's rule."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from firebrick.compile.lowering.context import LoweringContext, Type, rule_for
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import as_reals, numpy_dtype
from firebrick.export.symbolic import shape_of, size_of

_LITERALS = int, float, str, type(None), torch.dtype, torch.device, torch.layout


def is_primitive(op: Any) -> bool:
    return rule_for(op) is not None


def type_of(tensor: torch.Tensor) -> Type:
    return Type(*as_reals(shape_of(tensor.shape), numpy_dtype(tensor.dtype)))


def lower_graph(
    context: LoweringContext,
    graph: fx.Graph,
    inputs: Mapping[fx.Node, LazyValue],
    diagnostics: Diagnostics,
    on_value: Callable[[fx.Node, LazyValue], LazyValue] = lambda node, array: array,
) -> dict[fx.Node, Any]:
    """Returns every node's value. `on_value` may store one as soon as it exists."""
    values: dict[fx.Node, Any] = {}
    originals = _repeated_scalars(graph)
    repeated = set(originals.values())
    for node in graph.nodes:
        if node in originals:
            value = values[originals[node]]
        elif node.op == "call_function":
            value = _lower_node(context, node, values, diagnostics)
        else:
            value = inputs.get(node)
        if isinstance(value, LazyValue):
            value = on_value(node, value)
            is_shared = len(node.users) > 1 or node in repeated
            value = context.reusable(value) if is_shared else context.bounded(value)
        values[node] = value
    return values


def _repeated_scalars(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Maps each scalar that an earlier node has computed to that node.

    An optimizer converts the same coefficients again for every parameter.
    """
    originals: dict[fx.Node, fx.Node] = {}
    firsts: dict[Hashable, fx.Node] = {}

    def key_of(given: Any) -> Hashable:
        if isinstance(given, fx.Node):
            return originals.get(given, given)
        if isinstance(given, list | tuple):
            return tuple(map(key_of, given))
        # By their text, since 0.0 equals -0.0 and 1 equals True.
        return repr(given) if isinstance(given, _LITERALS) else object()

    for node in graph.nodes:
        example = node.meta.get("val")
        if node.op == "call_function" and isinstance(example, torch.Tensor) and not example.ndim:
            key = node.target, example.dtype, key_of([node.args, *node.kwargs.items()])
            if (first := firsts.setdefault(key, node)) is not node:
                originals[node] = first
    return originals


def _lower_node(
    context: LoweringContext, node: fx.Node, values: Mapping[fx.Node, Any], diagnostics: Diagnostics
) -> Any:
    if any(values[source] is None for source in node.all_input_nodes):
        return None  # it follows from something that was refused
    arguments: Any = (node.args, node.kwargs)
    args, kwargs = fx.node.map_aggregate(arguments, partial(_argument, values))
    if node.target is operator.getitem:
        return args[0][args[1]]
    if (rule := rule_for(node.target)) is None:
        return None
    location, example = node.meta["location"], node.meta["val"]
    context.location = location.brief
    try:
        if not isinstance(example, torch.Tensor):
            types = [None if part is None else type_of(part) for part in example or ()]
            return rule(context, types, *args, **kwargs)
        out = type_of(example)
        if math.prod(out.shape) == 0:
            return LazyValue.full(out.shape, 0, out.dtype)
        result = rule(context, out, *args, **kwargs)
    except NotImplementedError as error:
        diagnostics.add(location, str(error))
        return None
    assert isinstance(result, LazyValue) and Type(result.shape, result.dtype) == out, (
        node.format_node()
    )
    return result


def _argument(values: Mapping[fx.Node, Any], given: Any) -> Any:
    if isinstance(given, fx.Node):
        return values[given]
    return size_of(given) if isinstance(given, torch.SymInt) else given
