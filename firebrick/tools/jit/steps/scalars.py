"""Runs the scalar half of an optimizer's rule on the host, in a few microseconds."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from firebrick.export.torch_compat import aten
from firebrick.export.trace.tracer import outputs, placeholders

_ON_NUMPY: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.pow.Tensor_Tensor: operator.pow,
    aten.pow.Tensor_Scalar: operator.pow,
    aten.sqrt.default: np.sqrt,
    aten.where.self: lambda condition, a, b: a if condition else b,
    aten.isnan.default: lambda x: x != x,
    aten.logical_not.default: operator.not_,
    aten.logical_and.default: operator.and_,
    aten.logical_or.default: operator.or_,
    **{getattr(aten, n).Tensor: getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
}


class ScalarHalf:
    """numpy's scalars follow IEEE 754 as torch's do, where Python's floats would raise."""

    def __init__(self, module: fx.GraphModule) -> None:
        inputs = placeholders(module.graph)
        self._values: list[Any] = [None] * len(inputs)
        self._calls: list[tuple[int, Callable[..., Any], list[int]]] = []
        at = {node: position for position, node in enumerate(inputs)}
        for node in module.graph.nodes:
            if node.op != "call_function":
                continue
            if node.target is aten.scalar_tensor.default:
                at[node] = self._add(_as_number(node.target(*node.args, **node.kwargs)))
                continue
            if node.target in _ON_NUMPY and not node.kwargs:
                function = _ON_NUMPY[node.target]
                operands = [at[x] if isinstance(x, fx.Node) else self._add(x) for x in node.args]
            else:
                function = partial(_in_torch, node)
                operands = [at[x] for x in node.all_input_nodes]
            at[node] = self._add(None)
            self._calls.append((at[node], function, operands))
        self._results = [at[node] for node in outputs(module.graph)]

    def __call__(self, inputs: Sequence[float]) -> list[float]:
        values = self._values.copy()
        values[: len(inputs)] = np.array(inputs, np.float64)
        take = values.__getitem__
        with np.errstate(all="ignore"):
            for position, function, operands in self._calls:
                values[position] = function(*map(take, operands))
        return list(map(float, map(take, self._results)))

    def _add(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1


def _in_torch(node: Any, *operands: Any) -> Any:
    tensors = (torch.from_numpy(np.array(each)) for each in operands)
    given = dict(zip(node.all_input_nodes, tensors, strict=True))
    args: Any
    args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
    return _as_number(node.target(*args, **kwargs))


def _as_number(tensor: torch.Tensor) -> Any:
    return tensor.numpy()[()]
