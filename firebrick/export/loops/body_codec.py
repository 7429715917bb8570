"""A loop's body as text, since an op's arguments cannot hold a graph.

A graph with a loop in it is thereby self-contained, and can be traced again, cached and replayed.
Free sizes are written as formulas, and the op passes in the value of each dimension in them.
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
from firebrick.export.symbolic import shape_of, size_of, symint
from firebrick.export.symbolic.formulas import Formula, formula
from firebrick.export.symbolic.nodes import symbolic
from firebrick.export.torch_compat import (
    OpOverload,
    UncheckedGraph,
    lazy_graph_module,
    no_dispatch_modes,
    no_function_modes,
)
from firebrick.runtime import sizes

_GETITEM = "getitem"
_KINDS = {"SymInt": int, "SymFloat": float, "SymBool": bool}


def encode(
    inputs: Sequence[fx.Node],
    calls: Iterable[fx.Node],
    results: Sequence[fx.Node],
    aliases: Mapping[fx.Node, fx.Node] | None = None,
) -> str:
    """`aliases` names, for a node that is neither an input nor a call, the one it stands for."""
    calls, aliases = list(calls), aliases or {}
    numbers = {node: number for number, node in enumerate([*inputs, *calls])}
    dims: set[sizes.Dim] = set()

    def plain(value: Any) -> Any:
        match value:
            case fx.Node():
                return {"$node": numbers[aliases.get(value, value)]}
            case Tensor():
                return {"$tensor": [value.shape, value.stride(), value.dtype]}
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return {"$symbolic": [size_of(value), type(value).__name__]}
            case sizes.Size():
                dims.update(sizes.dims_of(value))
                return {"$size": sizes.encode(value)}
            case Formula():
                return {"$formula": [value.function, *value.operands]}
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
    graph = json.dumps([[node.meta["val"] for node in inputs], steps, results], default=plain)
    return f"{json.dumps(sorted(dims))}\n{graph}"


def dims_in(text: str) -> list[Any]:
    """The free dimensions that a body names, as SymInts."""
    return [symint(sizes.Size.of(dim)) for dim in _dims(text)]


def _dims(text: str) -> list[sizes.Dim]:
    return [sizes.Dim(*fields) for fields in json.loads(text.partition("\n")[0])]


def decode(text: str, dims: Sequence[Any] | None = None) -> fx.GraphModule:
    """`dims` replace those of `dims_in`. Callers share the result, and must not change it."""
    return _decoded(text, shape_of(dims_in(text) if dims is None else dims))


@lru_cache(maxsize=16)
def _decoded(text: str, values: tuple[int, ...]) -> fx.GraphModule:
    graph, nodes = UncheckedGraph(), list[fx.Node]()
    table = {dim.slot: value for dim, value in zip(_dims(text), values, strict=True)}

    def rich(value: Any) -> Any:
        match value:
            case list():
                return list(map(rich, value))
            case {"$node": number}:
                return nodes[number]
            case {"$tensor": [shape, strides, dtype]}:
                layout = rich(shape), rich(strides)
                return torch.empty_strided(*layout, dtype=rich(dtype), device="meta")
            case {"$symbolic": [number, kind]}:
                return symbolic(rich(number), _KINDS[kind])
            case {"$size": terms}:
                return sizes.evaluate(sizes.decode(terms), table)
            case {"$formula": parts}:
                return formula(*rich(parts))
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

    inputs, steps, results = json.loads(text.partition("\n")[2])
    with no_dispatch_modes(), no_function_modes():
        for example in rich(inputs):
            nodes.append(graph.placeholder(f"input{len(nodes)}"))
            nodes[-1].meta.update(val=example, location=SourceLocation())
        for name, args, kwargs, example, location in map(rich, steps):
            op = operator.getitem if name == _GETITEM else operator.attrgetter(name)(torch.ops)
            nodes.append(graph.call_function(op, tuple(args), kwargs))
            nodes[-1].meta.update(val=example, location=location)
    graph.output(rich(results))
    return lazy_graph_module(torch.nn.Module(), graph)
