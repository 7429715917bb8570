"""Runs the scalar half of an optimizer's rule on the host, in a few microseconds."""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from firebrick.export.torch_compat import aten
from firebrick.export.trace.tracer import outputs, placeholders

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_SYMBOLS |= {"gt": ">", "ge": ">="}
_PYTHON: dict[Any, str] = {
    **{getattr(aten, name).Tensor: f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()},
    aten.neg.default: "-{0}",
    aten.where.self: "{1} if {0} else {2}",
    aten.isnan.default: "{0} != {0}",
    aten.logical_not.default: "not {0}",
    aten.logical_and.default: "bool({0} and {1})",
    aten.logical_or.default: "bool({0} or {1})",
}
# Outside their domains these raise, where torch's give an infinity or NaN.
_PARTIAL: dict[Any, str] = {
    aten.div.Tensor: "{0} / {1}",
    aten.pow.Tensor_Tensor: "math.pow({0}, {1})",
    aten.pow.Tensor_Scalar: "math.pow({0}, {1})",
    aten.sqrt.default: "math.sqrt({0})",
}


def scalar_function(module: fx.GraphModule) -> Callable[..., list[float]]:
    """The graph as a Python function of floats. An op that Python lacks runs in torch."""
    scope: dict[str, Any] = {"math": math, "single": ctypes.c_float}

    def name(value: Any) -> str:
        if isinstance(value, fx.Node):
            return value.name
        scope[constant := f"constant_{len(scope)}"] = value
        return constant

    lines = [f"def scalar_half({', '.join(map(name, placeholders(module.graph)))}):"]
    node: Any
    for node in (each for each in module.graph.nodes if each.op == "call_function"):
        operands = list(map(name, node.args))
        in_torch = f"{name(partial(_in_torch, node))}({', '.join(map(name, node.all_input_nodes))})"
        if not node.all_input_nodes:
            lines.append(f"    {node.name} = {name(_in_torch(node))}")
        elif node.target is aten._to_copy.default and node.kwargs == {"dtype": torch.float64}:
            lines.append(f"    {node.name} = float({operands[0]})")
        elif node.target is aten._to_copy.default and node.kwargs == {"dtype": torch.float32}:
            lines.append(f"    {node.name} = single({operands[0]}).value")
        elif node.target in _PARTIAL and not node.kwargs:
            lines.append(f"    try: {node.name} = {_PARTIAL[node.target].format(*operands)}")
            lines.append(f"    except (ArithmeticError, ValueError): {node.name} = {in_torch}")
        elif node.target in _PYTHON and not node.kwargs:
            lines.append(f"    {node.name} = {_PYTHON[node.target].format(*operands)}")
        else:
            lines.append(f"    {node.name} = {in_torch}")
    lines.append(f"    return [{', '.join(map(name, outputs(module.graph)))}]")
    exec("\n".join(lines), scope)
    return scope["scalar_half"]


def _in_torch(node: Any, *operands: Any) -> Any:
    tensors = (
        torch.tensor(each, dtype=torch.bool if type(each) is bool else torch.float64, device="cpu")
        for each in operands
    )
    given = dict(zip(node.all_input_nodes, tensors, strict=True))
    args: Any
    args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
    return node.target(*args, **kwargs).item()
