"""Caches and short cuts for ops on fake tensors, since a deep model repeats the same shapes."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.torch_compat import (
    FakeFactory,
    FakeTensor,
    aten,
    in_forward_mode,
    is_alias_of,
    native_kernels,
    outside_forward_mode,
    run_as_meta,
    schema_of,
    tree_map_only,
)

_PLAIN_VIEWS = {aten.detach.default, aten.alias.default, aten.view.default, aten.expand.default}
_PLAIN_VIEWS |= {aten.t.default, aten.transpose.int, aten.permute.default, aten.slice.Tensor}
_PLAIN_VIEWS |= {aten.select.int, aten.unsqueeze.default, aten.squeeze.dim}
_PLAIN_VIEWS |= {aten._unsafe_view.default}
_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_UNREPEATABLE |= {torch.Tag.nondeterministic_seeded}
_SETTINGS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout)
_SETTINGS += (torch.memory_format,)  # type: ignore[assignment]


class Fakes:
    """Computes the results of ops on fake tensors, with a cache that lasts for one trace."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._examples: dict[Hashable, Tensor] = {}
        self._factory = FakeFactory()

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        # Fake tensors themselves also know the values of small constants.
        fake = next((x for x in args if is_fake(x) and x.constant is None), None)
        if fake is None:
            return op(*args, **kwargs)
        if op in _PLAIN_VIEWS:
            return self._viewed(op, *args, **kwargs)
        key = (
            (op, _structural_key(args), _structural_key(list(kwargs.items())))
            if _is_pure(op)
            else None
        )
        if key in self._results:
            return self._fresh(self._results[key], fake)
        result = self._pointwise(op, fake, args, kwargs)
        result = self._computed(op, fake, args, kwargs) if result is None else result
        parts = result if isinstance(result, tuple) else [result]
        if key and all(part is None or _is_new(part, args) for part in parts):
            self._results[key] = _layouts(result)
        return result

    def example(self, fake: Tensor) -> Tensor:
        """A detached tensor of the same type, for a node: a later op may reshape the original."""
        if (key := _structural_key(fake)) not in self._examples:
            self._examples[key] = self._viewed(aten.detach.default, fake)
        return self._examples[key]

    def _computed(self, op: Any, fake: FakeTensor, args: Any, kwargs: Any) -> Any:
        try:
            if not in_forward_mode():
                return op(*args, **kwargs)
            # Choosing an overload prints the arguments, which asks for tangents below autograd.
            with outside_forward_mode():
                return op(*args, **kwargs)
        except ZeroDivisionError:
            # torch's Python formulas divide by an empty tensor's size, where its kernels do not.
            with native_kernels():
                args, kwargs = tree_map_only(Tensor, _real_zeros, (args, kwargs))
                return self._fresh(_layouts(op(*args, **kwargs)), fake)

    def _fresh(self, layouts: Any, like: FakeTensor) -> Any:
        if not isinstance(layouts, list):
            return layouts and tuple(self._fresh(layout, like) for layout in layouts)
        shape, strides, dtype = layouts
        with native_kernels():
            return self._factory.wrap(
                torch.empty_strided(shape, strides, dtype=dtype, device="meta"), like
            )

    def _viewed(self, op: Any, fake: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self._factory.wrap(run_as_meta(op, fake, *args, **kwargs), fake)

    def _pointwise(self, op: Any, fake: FakeTensor, args: Any, kwargs: Any) -> Tensor | None:
        if not _is_pointwise(op) or "memory_format" in kwargs:
            return None
        try:
            shape = np.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor)))
            with native_kernels():
                small = op(*map(_miniature, args), **kwargs)
                order = sorted(range(len(shape)), key=lambda axis: -small.stride(axis))
                result = torch.empty_permuted(shape, order, dtype=small.dtype, device="meta")
        except (RuntimeError, ValueError):
            return None
        return self._factory.wrap(result, fake)


def is_fake(value: Any) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided


@cache
def _is_pure(op: Any) -> bool:
    returns_new = not any(returned.alias_info for returned in schema_of(op).returns)
    return returns_new and not schema_of(op).is_mutable and _UNREPEATABLE.isdisjoint(op.tags)


@cache
def _is_pointwise(op: Any) -> bool:
    returns_tensor = [str(returned.type) for returned in schema_of(op).returns] == ["Tensor"]
    is_tagged = op.namespace == "aten" and torch.Tag.pointwise in op.tags
    return is_tagged and _is_pure(op) and returns_tensor


def _structural_key(value: Any) -> Hashable:
    """A key of all that a result's type can depend on. An unknown argument never matches."""
    if is_fake(value):
        flags = value.is_conj(), value.is_neg(), value.fake_device
        return value.shape, value.stride(), value.storage_offset(), value.dtype, flags
    if isinstance(value, list | tuple):
        return tuple(map(_structural_key, value))
    return (type(value), value) if isinstance(value, _SETTINGS) else object()


def _is_new(result: Any, args: Any) -> bool:
    """Whether it is a plain tensor with its own memory. Some schemas promise that untruly."""
    if not is_fake(result) or result.storage_offset() or result.is_conj() or result.is_neg():
        return False
    shares = any(is_fake(x) and is_alias_of(x, result) for x in args)
    return not shares and result.fake_device.type == "cpu"


def _layouts(result: Any) -> Any:
    if isinstance(result, Tensor):
        return [result.shape, result.stride(), result.dtype]
    return result and tuple(map(_layouts, result))


def _real_zeros(fake: Tensor) -> Tensor:
    return torch.zeros(fake.shape, dtype=fake.dtype)


def _miniature(value: Any) -> Any:
    """A real tensor for which torch picks the same result dtype and order of axes."""
    if not isinstance(value, Tensor):
        return value
    steps = sorted(set(value.stride()) - {0})
    strides = [stride and 1 << steps.index(stride) for stride in value.stride()]
    memory = torch.ones(sum(strides) + 1, dtype=value.dtype)
    return memory.as_strided([min(size, 2) for size in value.shape], strides)
