"""Finds a data set that a private loss reaches outside its arguments, and the brick would leak.

Only its use tells a data set from a model's own tables. It has many rows, no weight has an axis of
that size, and either the loss indexes it or no module owns it.
"""

import gc
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from firebrick.export.capture.capture import Capture
from firebrick.export.dp_sgd.vmap import is_among
from firebrick.export.replica import ModelTensors
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic import shape_of
from firebrick.export.torch_compat import BUFFERS_KEY, aten
from firebrick.export.trace import tracer
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import describe
from firebrick.runtime.sizes import bounds

FEWEST_ROWS = 32  # of a data set
MOST_NUMBERS = 4  # indices that one example may hold, as a triplet does; more are a sequence
_LOOKUPS = {aten.index, aten._unsafe_index, aten.index_select, aten.embedding, aten.gather}
_LOOKUPS |= {aten.take}


class _Sources(NamedTuple):
    """What a value is computed from."""

    tables: frozenset[fx.Node] = frozenset()  # buffers and constants
    numbers: bool = False  # small arguments, or random draws
    others: bool = False  # weights, or the other arguments


def refuse_data_sets(captured: Capture, tensors: ModelTensors) -> None:
    """Raises if the call uses a data set. It applies to every call of a private recipe."""
    for name, location in _Finder(captured, tensors).data_sets():
        raise BuildError(
            f"With privacy, a call cannot use {name}: it looks like a data set, and the brick "
            "would hold all of it, with no noise. Pass each example's values as arguments. If it "
            "is public, make it a frozen weight: nn.Parameter(tensor, requires_grad=False).\n"
            f"  at {location}"
        )


class _Finder:
    def __init__(self, captured: Capture, tensors: ModelTensors) -> None:
        self._graph, self._tensors = captured.module.graph, tensors
        placeholders = tracer.placeholders(self._graph)
        self._names = dict(zip(placeholders, captured.state, strict=False))
        self._key, *self._inputs = placeholders[len(self._names) :]
        self._values = {node: tensors.by_name[name] for node, name in self._names.items()}
        for node in self._graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(captured.module)
            if isinstance(value, Tensor) and node.users:
                self._values[node] = value

    def data_sets(self) -> Iterator[tuple[str, SourceLocation]]:
        yield from self._looked_up()
        yield from self._loose()

    def _looked_up(self) -> Iterator[tuple[str, SourceLocation]]:
        sources: dict[fx.Node, _Sources] = {}
        for node in self._graph.nodes:
            sources[node] = self._sources_of(node, sources)
            if node.op != "call_function" or not is_among(node.target, _LOOKUPS):
                continue
            table, *indices = node.all_input_nodes
            found = [sources[each] for each in indices]
            if sources[table].others or any(each.others for each in found):
                continue
            picked = max((math.prod(_shape(each)) for each in indices), default=0)
            whole, taken = _shape(table), max(math.prod(_shape(node)), 1)
            rows = min(math.prod(whole) * picked // taken, max(whole, default=0))
            for each in sorted(sources[table].tables if any(x.numbers for x in found) else ()):
                is_suspect = self._are_many(rows) or self._is_only_data(each)
                if is_suspect and self._may_be_data(self._values[each]):
                    yield self._describe(each), _location(node)

    def _loose(self) -> Iterator[tuple[str, SourceLocation]]:
        """Finds constants with a long axis that no input or weight explains.

        Many constants of one shape count as such an axis too.
        """
        constants = {node: value for node, value in self._values.items() if node.op == "get_attr"}
        alike = Counter({value.data_ptr(): value.shape for value in constants.values()}.values())
        known = {size for node in self._inputs for size in _shape(node)[1:]}
        for node, value in constants.items():
            sizes = {*value.shape, alike[value.shape] if value.numel() > 1 else 1} - known
            is_long = any(map(self._are_many, sizes))
            if is_long and _memory(value) not in self._owners and not _is_curve(value):
                yield self._describe(node), _location(next(iter(node.users)))

    def _sources_of(self, node: fx.Node, sources: Mapping[fx.Node, _Sources]) -> _Sources:
        if node in self._values:
            is_weight = isinstance(self._values[node], nn.Parameter)
            return _Sources(others=True) if is_weight else _Sources(frozenset([node]))
        if node.op == "placeholder":
            is_small = node is self._key or _are_numbers(node)
            return _Sources(numbers=is_small, others=not is_small)
        parts = [sources[each] for each in node.all_input_nodes]
        if any(part.others for part in parts):
            return _Sources(others=True)
        tables = frozenset[fx.Node]().union(*(part.tables for part in parts))
        return _Sources(tables, any(part.numbers for part in parts))

    def _is_only_data(self, table: fx.Node) -> bool:
        """Whether the call takes only indices, so that `table` holds its data, however short."""
        value, given = self._values[table], [node for node in self._inputs if node.meta["val"].ndim]
        are_indices = all(_are_numbers(x) and not x.meta["val"].is_floating_point() for x in given)
        is_rows = table.op == "get_attr" and value.squeeze().ndim > 1
        return are_indices and is_rows and _memory(value) not in self._owners

    def _may_be_data(self, value: Tensor) -> bool:
        is_weight = isinstance(self._owners.get(_memory(value)), nn.Parameter)
        return value.numel() > 1 and not is_weight and not _is_curve(value)

    def _are_many(self, rows: int) -> bool:
        return rows >= FEWEST_ROWS and rows not in self._weight_sizes

    @cached_property
    def _weight_sizes(self) -> set[int]:
        """The weights' axis sizes. A table that long has a row per class, token or feature."""
        return {size for weight in self._tensors.model.parameters() for size in weight.shape}

    @cached_property
    def _owners(self) -> dict[int, Tensor]:
        """Every parameter, and the tensors of every live module, by storage address."""
        objects = gc.get_objects()
        kinds = {kind for kind in map(type, objects) if issubclass(kind, nn.Module)}
        # A captured graph holds its constants too, and does not own them.
        kinds = {kind for kind in kinds if not issubclass(kind, fx.GraphModule)}
        modules = [vars(each) for each in objects if type(each) in kinds]
        held = [
            x for each in modules for x in (*each.values(), *each.get(BUFFERS_KEY, {}).values())
        ]
        plain = [each for each in held if type(each) is Tensor]
        weights = [each for each in objects if type(each) is nn.Parameter]
        return {_memory(each): each for each in (*plain, *weights) if each.layout == torch.strided}

    def _describe(self, node: fx.Node) -> str:
        kind = describe(
            str(self._values[node].dtype).removeprefix("torch."), self._values[node].shape
        )
        if node in self._names:
            return f"the buffer {self._tensors.keys_of(self._names[node])[0]} ({kind})"
        return f"a {kind} that is not among its arguments"


def _are_numbers(argument: fx.Node) -> bool:
    return math.prod(_shape(argument)[1:]) <= MOST_NUMBERS


def _shape(node: fx.Node) -> tuple[int, ...]:
    """A free size counts at its bound."""
    return bounds(shape_of(node.meta["val"].shape))


def _location(node: fx.Node) -> SourceLocation:
    return node.meta.get("location", SourceLocation())


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_curve(value: Tensor) -> bool:
    """Whether it is a smooth row of floats, such as a noise schedule."""
    if not value.is_floating_point() or value.is_meta or value.squeeze().ndim != 1:
        return False
    row = value.detach().flatten().double()
    is_smooth = row.diff().abs().sum() <= 3 * (row.max() - row.min())
    return bool(is_smooth) and len(row.unique()) >= max(len(row) // 8, FEWEST_ROWS // 2)
