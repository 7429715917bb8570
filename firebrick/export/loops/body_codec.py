"""A loop's body as text, since an op's arguments cannot hold a graph.

A graph with a loop in it is thereby self-contained, and can be traced again, cached and replayed.
"""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from firebrick.export.source_location import SourceLocation
from firebrick.export.torch_compat import OpOverload, no_dispatch_modes, no_function_modes

_GETITEM = "getitem"


def encode(
    inputs: Sequence[fx.Node],
    calls: Iterable[fx.Node],
    results: Sequence[fx.Node],
    aliases: Mapping[fx.Node, fx.Node] | None = None,
) -> str:
    """`aliases` names, for a node that is neither an input nor a call, the one it stands for."""
    calls, aliases = list(calls), aliases or {}
    numbers = {node: number for number, node in enumerate([*inputs, *calls])}

    def plain(value: Any) -> Any:
        match value:
            case fx.Node():
                return {"$node": numbers[aliases.get(value, value)]}
            case Tensor():
                return {"$tensor": [value.shape, value.stride(), value.dtype]}
            case SourceLocation():
                return {"$origin": asdict(value)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"$torch": str(value).removeprefix("torch.")}
            case torch.device():
                return {"$device": str(value)}
            case complex():
                return {"$complex": [value.real, value.imag]}
            case OpOverload():
                return str(value)
            case _ if value is operator.getitem:
                return _GETITEM
        raise NotImplementedError(f"the body of a scan cannot hold a {type(value).__name__}")

    steps = [(n.target, n.args, n.kwargs, n.meta["val"], n.meta["location"]) for n in calls]
    return json.dumps([[node.meta["val"] for node in inputs], steps, results], default=plain)


@lru_cache(maxsize=16)
def decode(text: str) -> fx.GraphModule:
    """Callers share the result, and must not change it."""
    graph, nodes = fx.Graph(), list[fx.Node]()

    def rich(value: Any) -> Any:
        match value:
            case list():
                return list(map(rich, value))
            case {"$node": number}:
                return nodes[number]
            case {"$tensor": [shape, strides, dtype]}:
                return torch.empty_strided(shape, strides, dtype=rich(dtype), device="meta")
            case {"$origin": fields}:
                return SourceLocation(**fields)
            case {"$torch": name}:
                return getattr(torch, name)
            case {"$device": name}:
                return torch.device(name)
            case {"$complex": parts}:
                return complex(*parts)
            case dict():
                return {key: rich(item) for key, item in value.items()}
        return value

    inputs, steps, results = json.loads(text)
    with no_dispatch_modes(), no_function_modes():
        for example in rich(inputs):
            nodes.append(graph.placeholder(f"input{len(nodes)}"))
            nodes[-1].meta.update(val=example, location=SourceLocation())
        for name, args, kwargs, example, location in map(rich, steps):
            op = operator.getitem if name == _GETITEM else operator.attrgetter(name)(torch.ops)
            nodes.append(graph.call_function(op, tuple(args), kwargs))
            nodes[-1].meta.update(val=example, location=location)
    graph.output(rich(results))
    return fx.GraphModule(torch.nn.Module(), graph)
