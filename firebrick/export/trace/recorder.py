"""Records the ATen ops that run on fake tensors.

It does the part of make_fx that Firebrick needs, in a fraction of the time: no proxies and no
generated Python.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic.nodes import SYMBOLIC, is_symbolic, size_of
from firebrick.export.symbolic.questions import refuse_shape
from firebrick.export.torch_compat import (
    TracerMode,
    UncheckedGraph,
    active_tracer,
    aten,
    can_decompose,
    has_kernel,
)
from firebrick.export.trace import free_sizes
from firebrick.export.trace.fake_cache import Fakes, is_fake
from firebrick.export.trace.symbolic_zeros import SymbolicZeros

EXPANDED_AT_ONCE: dict[Any, Callable[..., Any]] = {}
"""Ops decomposed while tracing: they read eager's strides, or are checks with no result."""

# These ops make a view in place or without declaring it. The graph gets the plain view op.
_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.as_strided_.default: aten.as_strided.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
}
_LAYOUT_QUERIES = {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default}
_LAYOUT_QUERIES |= {aten.sym_storage_offset.default}


class Recorder(TracerMode):
    """Builds `graph`. Tensors that come from outside it become attributes of `root`."""

    def __init__(self, find_location: Callable[[], SourceLocation]) -> None:
        super().__init__()
        self.graph, self.root = UncheckedGraph(), torch.nn.Module()
        self.find_location = find_location
        # Weak, since autograd copies a gradient that anyone else still holds.
        self._nodes = WeakIdKeyDictionary()
        self._fakes, self._zeros = Fakes(), SymbolicZeros()

    def node_of(self, tensor: Tensor) -> fx.Node | None:
        return self._nodes.get(tensor)

    def rebind(self, tensor: Tensor, node: fx.Node) -> None:
        """From now on the tensor holds this node's value, as after an assignment to its .data."""
        self._nodes[tensor] = node

    def still_held(self) -> list[fx.Node]:
        """The nodes whose tensors something keeps alive."""
        return list(self._nodes.values())

    def add_input(self, tensor: Tensor) -> None:
        self._bind(self.graph.placeholder("input"), tensor, SourceLocation())

    def add_output(self, results: list[Any]) -> None:
        self.graph.output(self._argument(results)).meta["location"] = SourceLocation()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return args[0].device
        if op in _LAYOUT_QUERIES:
            return op(*args, **kwargs)
        if op is aten.size.default:
            refuse_shape()
        # Autograd expands composite ops, but the modes above call them below autograd.
        if expand := op.decompose if _is_composite(op) else EXPANDED_AT_ONCE.get(op):
            with self:
                return expand(*args, **kwargs)
        if self._zeros.concerns(op):
            with self:
                if (zeros := self._zeros.instead(op, args, kwargs)) is not None:
                    return zeros
        op = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
        op, args = free_sizes.normalised(op, args)
        result = self._fakes.run(op, args, kwargs)
        if _is_query(op):
            return result
        named = {key: self._argument(value) for key, value in kwargs.items()}
        target = _VIEWS[op] if op in _VIEWS and is_fake(args[0]) else op
        node = self.graph.create_node("call_function", target, self._argument(args), named)
        location = self.find_location()
        self._bind(node, result, location if location.op else location.of(op_name(op)))
        return result

    def _argument(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)(map(self._argument, value))
        if type(value) in SYMBOLIC:
            return value if is_symbolic(value) else size_of(value)
        if not isinstance(value, Tensor | torch.Generator | torch.ScriptObject):
            return value
        if not isinstance(value, Tensor) or (node := self._nodes.get(value)) is None:
            name = f"constant{len(self.graph.nodes)}"
            object.__setattr__(self.root, name, value)
            node = self.graph.create_node("get_attr", name)
            node.meta.update(val=value, location=self.find_location())
            if isinstance(value, Tensor):
                self._nodes[value] = node
        return node

    def _bind(self, node: fx.Node, result: Any, location: SourceLocation) -> Any:
        example = result
        if isinstance(result, tuple | list):
            example = type(result)(
                self._bind(self.graph.call_function(operator.getitem, (node, i)), part, location)
                for i, part in enumerate(result)
            )
        elif isinstance(result, Tensor):
            self._nodes[result] = node
            example = self._fakes.example(result) if is_fake(result) else result
        node.meta.update(val=example, location=location)
        return example


def is_tracing() -> bool:
    return isinstance(active_tracer(), Recorder)


def current_tracer() -> Recorder:
    recorder = active_tracer()
    assert isinstance(recorder, Recorder)
    return recorder


@cache
def op_name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", "")) if op is not operator.getitem else ""


@cache
def _is_query(op: Any) -> bool:
    return op.namespace == "prim" or torch.Tag.data_dependent_output in op.tags


@cache
def _is_composite(op: Any) -> bool:
    return op.namespace != "prim" and can_decompose(op) and not has_kernel(op.name(), "CPU")
