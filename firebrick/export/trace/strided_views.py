"""The views that torch's functionalization gets wrong: as_strided, unfold and expand.

It undoes a write through the last two by their gradient formulas, which lose or add up elements.
And it changes the layouts that the first refers to. Here they are addressed by eager's layouts.
"""

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from firebrick.export.ops import strided
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic import shape_of
from firebrick.export.torch_compat import OpOverload, aten, schema_of
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.sizes import always, bound, bounds

_STRIDED_VIEWS = {aten.as_strided.default, aten.unfold.default, aten.expand.default}
_FILLS = {aten.fill_, aten.zero_}
_ELEMENTWISE = {aten.copy_, aten.masked_fill_, aten.index_fill_}
MOST_REPEATS = 64


class StridedViews(fx.Interpreter):
    """Runs a graph with these views, and all views of them, as copies that it keeps up to date."""

    location = SourceLocation()

    def __init__(self, module: fx.GraphModule, writes: Mapping[fx.Node, list[fx.Node]]) -> None:
        """`writes` has the arguments that each node writes to."""
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._writes = writes
        self._roots: dict[fx.Node, fx.Node] = {}  # what made the memory that a node views
        self._wholes: dict[fx.Node, fx.Node | None] = {}  # all of it, read as the same values
        self._sources: dict[fx.Node, fx.Node] = {}  # of the nodes that are copies here
        self._current: dict[fx.Node, set[fx.Node]] = defaultdict(set)  # those copies, by root
        for node in module.graph.nodes:
            self._follow(node)

    def run_node(self, node: fx.Node) -> Any:
        self.location = node.meta.get("location", self.location)
        written = self._writes[node]
        if node in self._sources and not written:
            return None  # it is read when it is used
        for source in node.all_input_nodes:
            self._refresh(source)
        if any(each in self._sources for each in written):
            result = self._write(node)
        elif node.target is aten.as_strided_scatter.default:
            (base, *rest), options = self.fetch_args_kwargs_from_env(node)
            layout = node.all_input_nodes[0].meta["val"]
            offset = layout.storage_offset()
            result = strided.write(base, layout.stride(), offset, offset, *rest, **options)
        else:
            result = super().run_node(node)
        for each in written:
            self._current[self._roots[each]].clear()
        return result

    def _follow(self, node: fx.Node) -> None:
        if (source := self._viewed_by(node)) is None:
            self._roots[node] = self._wholes[node] = node
            return
        root = self._roots[node] = self._roots[source]
        own, seen = node.meta["val"], source.meta["val"]
        if not isinstance(own, Tensor) or not isinstance(seen, Tensor) or _kind(own) == _kind(seen):
            self._wholes[node] = self._wholes[source]
        else:
            is_whole = source not in self._sources and _layout(seen) == _layout(root.meta["val"])
            self._wholes[node] = node if is_whole else None
        is_strided = node.target in _STRIDED_VIEWS and _layout(own) != _layout(seen)
        if is_strided or node.target is aten.as_strided.default or source in self._sources:
            self._sources[node] = source

    def _viewed_by(self, node: fx.Node) -> fx.Node | None:
        """The node whose memory this one's result shares."""
        is_part = node.target is operator.getitem
        call, position = node.args if is_part else (node, 0)
        assert isinstance(call, fx.Node) and isinstance(position, int)
        if getattr(call.target, "is_view", False):
            return next(iter(node.all_input_nodes), None)  # a number has no node
        written, own = self._writes[call][position : position + 1], node.meta.get("val")
        if (
            written
            and isinstance(own, Tensor)
            and schema_of(call.target).returns[position].alias_info
        ):
            # An op that resizes its tensor gives it new memory.
            return written[0] if _layout(own) == _layout(written[0].meta["val"]) else None
        return None

    def _refresh(self, node: fx.Node) -> None:
        stale = []
        while node in self._sources and node not in self._current[self._roots[node]]:
            stale.append(node)
            if node.target is aten.as_strided.default:
                break
            node = self._sources[node]
        for each in reversed(stale):
            call = each.all_input_nodes[0] if each.target is operator.getitem else each
            if each.target is aten.as_strided.default:
                self.env[each] = strided.read(*self._memory(each), *_layout(each.meta["val"]))
            elif self._writes[call]:
                self.env[each] = self.env[self._sources[each]]
            else:
                self.env[each] = super().run_node(each)
            self._current[self._roots[each]].add(each)

    def _memory(self, node: fx.Node) -> tuple[Tensor, Any, int, int]:
        """The first arguments of the functions in `strided`."""
        if (whole := self._wholes[node]) is None:
            raise self._refusal(
                "it views part of a tensor as another dtype or conjugated; clone it first"
            )
        _, strides, offset = _layout(whole.meta["val"])
        return self.env[whole], strides, offset, 0

    def _write(self, node: fx.Node) -> Any:
        copies = [each for each in self._writes[node] if each in self._sources]
        if any(_may_overlap(each.meta["val"]) for each in copies):
            return self._write_repeatedly(node)
        for each in copies:
            self.env[each] = self.env[each].clone()
        result = super().run_node(node)
        for each in copies:
            memory = self._memory(each)
            memory[0].copy_(strided.write(*memory, self.env[each], *_layout(each.meta["val"])))
        return result

    def _write_repeatedly(self, node: fx.Node) -> Any:
        """An element that the view shows several times is written that often, in eager's order."""
        view, op = self._writes[node][0], node.target
        assert isinstance(op, OpOverload)
        places, visits = _visits(view.meta["val"])
        repeats = 1 if op.overloadpacket in _FILLS else visits.max() + 1
        is_elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE
        if len(self._writes[node]) > 1 or repeats > (MOST_REPEATS if is_elementwise else 1):
            raise self._refusal(
                "it writes through a view in which elements share memory. Clone the view first, "
                "or add up overlapping windows with F.fold or index_add"
            )
        whole, strides, offset, _ = memory = self._memory(view)
        for visit in range(repeats):
            self.env[view] = strided.read(*memory, *_layout(view.meta["val"])).clone()
            result = super().run_node(node)
            (chosen,) = np.nonzero(visits == visit)
            values = self.env[view].flatten()[torch.tensor(chosen)]
            whole.copy_(
                strided.write_at(whole, strides, offset, torch.tensor(places[chosen]), values)
            )
        return result

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self.location.op}: {reason}.\n  at {self.location}")


def _kind(x: Tensor) -> tuple[torch.dtype, bool, bool]:
    return x.dtype, x.is_conj(), x.is_neg()


def _layout(x: Tensor) -> tuple[Any, Any, Any]:
    return x.shape, x.stride(), x.storage_offset()


def _may_overlap(x: Tensor) -> bool:
    reach = 0
    shape, strides = shape_of(x.shape), shape_of(x.stride())
    for stride, size in sorted(zip(strides, shape, strict=True), key=bounds):
        if bound(size) > 1 and not always(stride, operator.gt, reach):
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def _visits(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each element's place in memory, and how often eager's loop has been there before."""
    shape, strides, offset = _layout(x)
    places = np.tensordot(strides, np.indices(shape), 1).ravel() + offset
    slowest_first = sorted(range(x.ndim), key=lambda axis: (-strides[axis], -shape[axis]))
    loop = np.arange(x.numel()).reshape(x.shape).transpose(slowest_first).ravel()
    by_place = loop[np.argsort(places[loop], kind="stable")]
    visits = np.empty_like(places)
    visits[by_place] = np.arange(x.numel()) - np.searchsorted(places[by_place], places[by_place])
    return places, visits
