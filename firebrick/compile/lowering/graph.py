"""Walks a flat graph, and applies each op's rule."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from firebrick.compile.lowering.context import LoweringContext, Type, rule_for
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import as_reals, numpy_dtype
from firebrick.export.symbolic import shape_of, size_of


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
    for node in graph.nodes:
        if node.op == "call_function":
            value = _lower_node(context, node, values, diagnostics)
        else:
            value = inputs.get(node)
        if isinstance(value, LazyValue):
            value = on_value(node, value)
            value = context.reusable(value) if len(node.users) > 1 else context.bounded(value)
        values[node] = value
    return values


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
