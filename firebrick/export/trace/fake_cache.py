"""Caches and short cuts for ops on fake tensors, since a deep model repeats the same shapes."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from itertools import zip_longest
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from firebrick.export.symbolic.nodes import SYMBOLIC, shape_of, size_of, symint
from firebrick.export.torch_compat import (
    FakeFactory,
    FakeTensor,
    active_fake_mode,
    aten,
    has_symbolic_layout,
    in_forward_mode,
    is_alias_of,
    native_kernels,
    outside_forward_mode,
    run_as_meta,
    schema_of,
    tree_map_only,
)
from firebrick.export.trace import free_sizes
from firebrick.export.trace.probing import dense_strides, probed_result
from firebrick.runtime.sizes import bounds

_PLAIN_VIEWS = {aten.detach.default, aten.alias.default, aten.view.default, aten.expand.default}
_PLAIN_VIEWS |= {aten.t.default, aten.transpose.int, aten.permute.default, aten.slice.Tensor}
_PLAIN_VIEWS |= {aten.select.int, aten.unsqueeze.default, aten.squeeze.dim}
_PLAIN_VIEWS |= {aten._unsafe_view.default}
_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_UNREPEATABLE |= {torch.Tag.nondeterministic_seeded}
_SETTINGS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout)
_SETTINGS += (torch.memory_format,)  # type: ignore[assignment]
_shared = ContextVar[dict[Hashable, Any]]("results")


@contextmanager
def sharing_results() -> Iterator[None]:
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


class Fakes:
    """Computes the results of ops on fake tensors, with a cache that lasts for one trace.

    Those with free sizes take far longer, and are kept for all the traces in `sharing_results`.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._free_results = _shared.get({})
        self._examples: dict[Hashable, Tensor] = {}
        self._factory = FakeFactory()

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        # Fake tensors themselves also know the values of small constants.
        fake = next((x for x in args if is_fake(x) and x.constant is None), None)
        if is_free(args) or (kwargs and is_free(tuple(kwargs.values()))):
            return self._with_free_sizes(op, fake, args, kwargs)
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

    def _with_free_sizes(self, op: Any, fake: FakeTensor | None, args: Any, kwargs: Any) -> Any:
        """Here even a view takes torch's slow Python formulas, so its layout is cached too."""
        is_view = op in _PLAIN_VIEWS and fake is args[0]
        if is_view and op in (aten.detach.default, aten.alias.default):
            return self._viewed(op, fake)
        key = op, _structural_key((args, list(kwargs.items()), torch.get_default_dtype()))
        if (known := self._free_results.get(key)) is not None:
            if is_view:
                return self._viewed(aten.as_strided.default, fake, *known)
            return self._fresh(known, self._on_cpu)
        if is_view and (layout := free_sizes.view_layout(op, *args)):
            self._free_results[key] = layout
            return self._viewed(aten.as_strided.default, fake, *layout)
        with patch.object(active_fake_mode(), "cache_enabled", False):  # that needs a ShapeEnv
            result = free_sizes.checked_result(op, args, kwargs, self._first_result)
        parts = result if isinstance(result, tuple) else [result]
        if is_view:
            self._free_results[key] = result.shape, result.stride(), result.storage_offset()
        elif _is_pure(op) and all(part is None or _is_new(part, args) for part in parts):
            self._free_results[key] = _layouts(result)
        return result

    @cached_property
    def _on_cpu(self) -> FakeTensor:
        with native_kernels():
            return FakeTensor(
                active_fake_mode(), torch.empty((), device="meta"), torch.device("cpu")
            )

    def _first_result(self, op: Any, args: Any, kwargs: Any) -> Any:
        fake = next(filter(is_fake, args), None)
        result = None if fake is None else self._pointwise(op, fake, args, kwargs)
        try:
            return self._computed(op, fake, args, kwargs) if result is None else result
        except Exception:
            if not _is_pure(op) or (result := probed_result(op, args, kwargs)) is None:
                raise
            return result

    def _computed(self, op: Any, fake: Any, args: Any, kwargs: Any) -> Any:
        try:
            if not in_forward_mode():
                return op(*args, **kwargs)
            # Choosing an overload prints the arguments, which asks for tangents below autograd.
            with outside_forward_mode():
                return op(*args, **kwargs)
        except ZeroDivisionError:
            if fake is None:
                raise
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
            shape = _broadcast([shape_of(x.shape) for x in args if isinstance(x, Tensor)])
            with native_kernels():
                small = op(*map(_miniature, args), **kwargs)
                order = sorted(range(len(shape)), key=lambda axis: -small.stride(axis))
                strides = dense_strides(shape, order)
                result = torch.empty_strided(
                    list(map(symint, shape)), strides, dtype=small.dtype, device="meta"
                )
        except (RuntimeError, ValueError):
            return None
        return self._factory.wrap(result, fake)


def is_fake(value: Any) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided


def is_free(args: Any) -> bool:
    """Whether there is a symbolic number among an op's arguments, or in their layouts."""
    for each in args:
        if isinstance(each, Tensor):
            if has_symbolic_layout(each):
                return True
        elif isinstance(each, SYMBOLIC) or (isinstance(each, tuple | list) and is_free(each)):
            return True
    return False


def _broadcast(shapes: list[tuple[int, ...]]) -> list[int]:
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        (size,) = set(sizes) - {1} or {1}
        result.append(size)
    return result[::-1]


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
        layout = *value.shape, *value.stride(), value.storage_offset()
        if has_symbolic_layout(value):
            layout = tuple([size if type(size) is int else size.node for size in layout])
        return layout, value.dtype, flags
    if isinstance(value, SYMBOLIC):
        return value.node
    if isinstance(value, list | tuple):
        return tuple(map(_structural_key, value))
    return (type(value), value) if isinstance(value, _SETTINGS) else object()


def _is_new(result: Any, args: Any) -> bool:
    """Whether it is a plain tensor with its own memory. Some schemas promise that untruly."""
    if not is_fake(result) or result.is_conj() or result.is_neg():
        return False
    if size_of(result.storage_offset()) != 0:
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
        return value.node.pytype(1) if isinstance(value, SYMBOLIC) else value
    shape, own = bounds(shape_of(value.shape)), bounds(shape_of(value.stride()))
    steps = sorted(set(own) - {0})
    strides = [stride and 1 << steps.index(stride) for stride in own]
    memory = torch.ones(sum(strides) + 1, dtype=value.dtype)
    return memory.as_strided([min(size, 2) for size in shape], strides)
