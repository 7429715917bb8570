"""Writes down the ATen ops that run on fake tensors.

It does the part of make_fx that static shapes need, in a fraction of the time: no proxies, no
generated Python, and a short way to the result's type for the most common ops.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from firebrick.export.origins import Origin

aten = torch.ops.aten

EXPANDED_AT_ONCE: dict[Any, Callable[..., Any]] = {}
"""Ops that cannot wait for expansion: they read eager's strides, or are checks with no result."""

# The slot for tracers: below every other mode, and above fake tensors.
_SLOT = torch._C._TorchDispatchModeKey.PROXY
_PLAIN_VIEWS = {aten.detach.default, aten.alias.default, aten.view.default, aten.expand.default}
_PLAIN_VIEWS |= {aten.t.default, aten.transpose.int, aten.permute.default, aten.slice.Tensor}
_PLAIN_VIEWS |= {aten.select.int, aten.unsqueeze.default, aten.squeeze.dim}


class Recorder(TorchDispatchMode):
    """Builds `graph`. Tensors that come from outside it become attributes of `root`."""

    def __init__(self, find_origin: Callable[[], Origin]) -> None:
        super().__init__()
        self.graph, self.root = fx.Graph(), torch.nn.Module()
        self._find_origin, self._mode_key = find_origin, _SLOT
        # Weak, since autograd copies a gradient that anyone else still holds.
        self._nodes = WeakIdKeyDictionary()
        self._hidden: list[Any] = []

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `trace` turns dynamo off once, not for each op

    def __enter__(self) -> "Recorder":
        self._hidden.append(torch._C._unset_dispatch_mode(_SLOT))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if (outer := self._hidden.pop()) is not None:
            torch._C._set_dispatch_mode(outer)

    def node_of(self, tensor: Tensor) -> fx.Node | None:
        return self._nodes.get(tensor)

    def add_input(self, tensor: Tensor) -> None:
        self._bind(self.graph.placeholder("input"), tensor, Origin())

    def add_output(self, results: list[Any]) -> None:
        self.graph.output(self._argument(results)).meta["origin"] = Origin()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return args[0].device
        # Autograd expands composite ops, but the modes above call them below autograd.
        if expand := op.decompose if _is_composite(op) else EXPANDED_AT_ONCE.get(op):
            with self:
                return expand(*args, **kwargs)
        op = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
        result = _shortcut(op, args, kwargs)
        result = op(*args, **kwargs) if result is None else result
        if op.namespace == "prim" or torch.Tag.data_dependent_output in op.tags:
            return result
        named = {key: self._argument(value) for key, value in kwargs.items()}
        node = self.graph.create_node(
            "call_function", op, self._argument(args), named, op.overloadpacket.__name__
        )
        origin = self._find_origin()
        self._bind(node, result, replace(origin, op=origin.op or op_name(op)))
        return result

    def _argument(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)(map(self._argument, value))
        if not isinstance(value, Tensor | torch.Generator | torch.ScriptObject):
            return value
        if not isinstance(value, Tensor) or (node := self._nodes.get(value)) is None:
            name = f"constant{len(self.graph.nodes)}"
            object.__setattr__(self.root, name, value)
            node = self.graph.create_node("get_attr", name)
            node.meta.update(val=value, origin=self._find_origin())
            if isinstance(value, Tensor):
                self._nodes[value] = node
        return node

    def _bind(self, node: fx.Node, result: Any, origin: Origin) -> Any:
        example = result
        if isinstance(result, tuple | list):
            example = type(result)(
                self._bind(self.graph.call_function(operator.getitem, (node, i)), part, origin)
                for i, part in enumerate(result)
            )
        elif isinstance(result, Tensor):
            self._nodes[result] = node
            # A later op may change the tensor's shape in place, and autograd attaches to it.
            example = _viewed(aten.detach.default, result) if _is_fake(result) else result
        node.meta.update(val=example, origin=origin)
        return example


def current_tracer() -> Recorder:
    recorder = torch._C._get_dispatch_mode(_SLOT)
    assert isinstance(recorder, Recorder)
    return recorder


def op_name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", "")) if op is not operator.getitem else ""


@cache
def _is_composite(op: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return op.namespace != "prim" and op._can_decompose() and not has_kernel(op.name(), "CPU")


@cache
def _is_pointwise(op: Any) -> bool:
    schema = op._schema
    is_pure = not schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    returns_tensor = [str(returned.type) for returned in schema.returns] == ["Tensor"]
    return op.namespace == "aten" and torch.Tag.pointwise in op.tags and is_pure and returns_tensor


def _is_fake(value: Any) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided


def _shortcut(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    """None leaves the op to fake tensors, which also know the values of small constants."""
    fake = next((x for x in args if _is_fake(x) and x.constant is None), None)
    if fake is None or "memory_format" in kwargs:
        return None
    if op in _PLAIN_VIEWS:
        return _viewed(op, *args, **kwargs)
    if not _is_pointwise(op):
        return None
    try:
        shape = np.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor)))
        with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
            small = op(*map(_miniature, args), **kwargs)
            order = sorted(range(len(shape)), key=lambda axis: -small.stride(axis))
            result = torch.empty_permuted(shape, order, dtype=small.dtype, device="meta")
    except (RuntimeError, ValueError):
        return None
    return FakeTensor(fake.fake_mode, result, fake.fake_device)


def _viewed(op: Any, fake: Any, *args: Any, **kwargs: Any) -> Tensor:
    with torch._C._DisablePythonDispatcher(), in_kernel_invocation_manager(fake.fake_mode):
        view = op(fake, *args, **kwargs)
    return FakeTensor(fake.fake_mode, view, fake.fake_device)


def _miniature(value: Any) -> Any:
    """A real tensor for which torch picks the same result dtype and order of axes."""
    if not isinstance(value, Tensor):
        return value
    steps = sorted(set(value.stride()) - {0})
    strides = [stride and 1 << steps.index(stride) for stride in value.stride()]
    memory = torch.ones(sum(strides) + 1, dtype=value.dtype)
    return memory.as_strided([min(size, 2) for size in value.shape], strides)
