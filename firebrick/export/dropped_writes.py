"""Rejects a buffer write in predict that a later call would read, since predict keeps no writes.

Two kinds are harmless: a write that no call reads back, such as a log or scratch space, and one
that every call repeats with the same result, such as masking a weight before it is used.
"""

import itertools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from firebrick.export.capture.capture import Capture
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import from_numpy
from firebrick.export.graphs import ancestors
from firebrick.export.program import FlatProgram
from firebrick.export.replica import ModelTensors
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic.nodes import at_call, is_symbolic
from firebrick.export.torch_compat import aten
from firebrick.export.trace.tracer import outputs, placeholders

_MOVES = {aten.slice, aten.select, aten.slice_scatter, aten.reshape, aten.permute, aten.transpose}
_MOVES |= {aten.t, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach, aten.clone}
_LOOKUPS = {aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only}


def check_dropped_writes(
    tensors: ModelTensors,
    predict: Iterable[FlatProgram],
    programs: Sequence[FlatProgram],
    diagnostics: Diagnostics,
) -> None:
    """Adds a diagnostic for each such write. `programs` are all the brick's programs."""
    for flat in predict:
        for name in flat.dropped_writes:
            assert flat.captured
            write = _Write(flat.captured, name, flat.dropped_writes)
            is_read = any(_reads(each, name, call) for each in programs for call in _calls(each))
            if is_read and not write.is_idempotent(tensors):
                diagnostics.add(
                    write.location,
                    f"in eval mode the model writes to {tensors.keys_of(name)[0]}, and a later "
                    "call reads it. predict keeps no write, so that call would differ from "
                    "eager's. Build the call as a Method, which keeps its writes, or write only "
                    "`if self.training`.",
                )


def _calls(flat: FlatProgram) -> set[tuple[int, ...]]:
    """The sizes of the example, and of each corner of the ranges."""
    corners = itertools.product(*((dim["min"], dim["max"]) for dim in flat.dims))
    return {*corners, tuple(dim["example"] for dim in flat.dims)}


def _reads(flat: FlatProgram, name: str, call: Sequence[int]) -> bool:
    """Whether the value that the tensor has before the call reaches any other result."""
    if name not in flat.state:
        return False
    # For each value, a mask of the elements that may depend on the tensor. Ops that only move
    # elements are applied to the masks themselves.
    masks = {flat.state[name]: _all(flat.state[name], True, call)}
    for node in flat.graph.nodes:
        if node.op != "call_function" or masks.keys().isdisjoint(node.all_input_nodes):
            continue
        mask = torch.tensor(True)
        if node.target is aten.copy.default:
            mask = torch.tensor(node.args[1] in masks)
        elif getattr(node.target, "overloadpacket", None) in _MOVES:
            args = fx.map_arg(node.args, lambda each: masks.get(each, _all(each, False, call)))
            mask = node.target(*at_call(args, call), **node.kwargs)
        if mask.any():
            masks[node] = _all(node, True, call) if mask.all() else mask
    others = (new for written, new in flat.writes.items() if written != name)
    return not masks.keys().isdisjoint((*flat.outputs, *flat.gradients.values(), *others))


def _all(node: fx.Node, value: bool, call: Sequence[int]) -> Tensor:
    return torch.tensor(value).expand(at_call(tuple(getattr(node.meta["val"], "shape", ())), call))


class _Write:
    """The nodes of a captured graph that compute one state tensor's new value."""

    def __init__(self, captured: Capture, name: str, written: Collection[str]) -> None:
        self._module, graph = captured.module, captured.module.graph
        self._names = dict(zip(placeholders(graph), captured.state, strict=False))
        finals = dict(zip(captured.state, outputs(graph)[-len(captured.state) :], strict=True))
        self._outputs = outputs(graph)[: len(captured.signature.output_names)]
        self._old = next(node for node, own in self._names.items() if own == name)
        self._new, self._others = finals[name], set(written) - {name}
        while self._new.target in (aten.detach.default, aten.alias.default, aten.copy.default):
            source = self._new.all_input_nodes[-1]
            if _type(source) != _type(self._new):
                break
            self._new = source
        self._nodes = ancestors([self._new])

    @property
    def location(self) -> SourceLocation:
        nodes = reversed(self._nodes)
        last = next((n for n in nodes if not getattr(n.target, "is_view", False)), self._new)
        return last.meta["location"].of("")

    def is_idempotent(self, tensors: ModelTensors) -> bool:
        """Whether the next call would return and write the same, had this write been kept."""
        sources = [node for node in self._nodes if node.op == "placeholder"]
        if any(node not in self._names for node in sources):
            is_lookup = any(n.target is aten.embedding_renorm.default for n in self._nodes)
            return is_lookup and _is_only_looked_up(self._old)
        if any(self._names[node] in self._others for node in sources):
            return False
        if any(is_symbolic((*node.args, *node.kwargs.values())) for node in self._nodes):
            return False
        values = {
            node: from_numpy(np.array(tensors.values(self._names[node])))
            for node in {*sources, self._old}
        }
        # Training may leave any value there, not only the present one.
        present = values[self._old]
        other = 4 * torch.randn(present.shape, generator=torch.Generator().manual_seed(0))
        uses_old = self._old in ancestors(self._outputs, lambda node: node is not self._new)
        for start in present, other.to(present.dtype):
            once = self._run(values, start)
            again = start if uses_old else self._run(values, once)
            if not torch.allclose(once, again, rtol=1e-6, atol=0, equal_nan=True):
                return False
        return True

    def _run(self, state: Mapping[fx.Node, Tensor], old: Tensor) -> Tensor:
        values: dict[fx.Node, Any] = {**state, self._old: old}
        for node in self._nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(self._module)
            elif callable(node.target):
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
        return values[self._new]


def _type(node: fx.Node) -> tuple[torch.Size, torch.dtype]:
    return node.meta["val"].shape, node.meta["val"].dtype


def _is_only_looked_up(table: fx.Node) -> bool:
    """Whether an embedding table's only users are lookups and their renormalisation.

    Under max_norm, every lookup first renormalises the rows that it is about to read.
    """
    for user in table.users:
        op = getattr(user.target, "overloadpacket", None)
        if op in (aten.embedding_renorm, aten.detach, aten.alias):
            if not _is_only_looked_up(user):
                return False
        elif op not in _LOOKUPS and user.op != "output":
            return False
    return True
