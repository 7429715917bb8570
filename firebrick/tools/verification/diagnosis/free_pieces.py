"""A piece of a graph as a module whose sizes are free, for a fault that fixed sizes do not have.

Inside a graph a size can be any formula, which `dynamic_shapes` cannot declare. So each input comes
flat and padded to its bound, and one more input for each dimension has that dimension's length.
"""

import math
import operator
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from firebrick.export.symbolic import shape_of
from firebrick.runtime import sizes
from firebrick.runtime.sizes import Dim

# If the padded inputs would have more elements, the call's own sizes serve as the bounds.
_MOST_ELEMENTS = 1 << 25


class FreeInputs:
    """The inputs of a piece, in the call where each dimension has its value in `table`."""

    def __init__(self, inputs: Mapping[fx.Node, Tensor], table: Mapping[Dim, int]) -> None:
        self._inputs, self._table = inputs, table
        self._shapes = {node: shape_of(node.meta["val"].shape) for node in inputs}
        self.dims = list(table)
        if sum(map(self._padded_size, inputs)) > _MOST_ELEMENTS:
            self.dims = [dim._replace(high=max(n, dim.low + 1)) for dim, n in table.items()]

    def tensors(self) -> tuple[Tensor, ...]:
        return *map(self._padded, self._inputs), *map(torch.zeros, self._table.values())

    def dynamic_shapes(self) -> list[Any]:
        free = [{0: torch.export.Dim(_name(dim), min=dim.low, max=dim.high)} for dim in self.dims]
        return [None] * len(self._inputs) + free

    def source(self) -> str:
        """`dynamic_shapes` as Python."""
        free = (f'{{0: Dim("{_name(d)}", min={d.low}, max={d.high})}}' for d in self.dims)
        return f"[None] * {len(self._inputs)} + [{', '.join(free)}]"

    def unpack(self, graph: fx.Graph) -> dict[Any, fx.Node]:
        """Starts `graph`, and returns its node for each input and for each dimension."""
        found: dict[Any, Any] = {n: graph.placeholder(f"x{i}") for i, n in enumerate(self._inputs)}
        lengths = {dim: graph.placeholder(_name(dim)) for dim in self._table}
        found |= {dim: graph.call_method("size", (node, 0)) for dim, node in lengths.items()}
        for node, shape in self._shapes.items():
            if sizes.is_free(*shape):
                count = computed(math.prod(shape), graph, found)
                flat = graph.call_function(operator.getitem, (found[node], slice(count)))
                view = [computed(size, graph, found) for size in shape]
                found[node] = graph.call_method("view", (flat, view))
        return found

    def _padded(self, node: fx.Node) -> Tensor:
        tensor = self._inputs[node]
        if not sizes.is_free(*self._shapes[node]):
            return tensor.clone()
        value = math.nan if tensor.is_floating_point() else 0
        return F.pad(tensor.flatten(), (0, self._padded_size(node) - tensor.numel()), value=value)

    def _padded_size(self, node: fx.Node) -> int:
        table = {dim.slot: sizes.Size.of(dim) for dim in self.dims}
        return sizes.bound(sizes.evaluate(math.prod(self._shapes[node]), table))


def computed(size: int, graph: fx.Graph, dims: Mapping[Any, fx.Node]) -> Any:
    """A fixed size as it is, or the node that computes a free one from those of `dims`."""

    def call(function: Any, *operands: Any) -> fx.Node:
        return graph.call_function(function, operands)

    def folded(function: Any, operands: Iterable[Any]) -> Any:
        return reduce(lambda a, b: call(function, a, b), operands)

    def factor(each: sizes.Factor) -> fx.Node:
        if isinstance(each, Dim):
            return dims[each]
        first, *rest = (computed(operand, graph, dims) for operand in each)
        if isinstance(each, sizes.Positive):
            return call(torch.sym_max, first, 0)
        divisor = call(torch.sym_max, rest[0], 1) if sizes.is_free(each.divisor) else rest[0]
        return call(operator.floordiv, first, divisor)

    if not isinstance(size, sizes.Size):
        return size
    terms = ([*map(factor, factors), *[n] * (n != 1 or not factors)] for factors, n in size.terms)
    return folded(operator.add, (folded(operator.mul, term) for term in terms))


def _name(dim: Dim) -> str:
    return f"size{dim.slot}"
