"""Stand-ins that torch code can use as CPU tensors, but that hold values only during an op.

An elementwise write is recorded, so that any range of its result can be worked out later. Any
other write is made for real, and its result goes to a temporary file.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.dtypes import as_numpy, from_numpy, torch_dtype
from firebrick.export.tensors.deferred import PIECE, DeferredTensor, Values, put_away, ranges, read
from firebrick.export.torch_compat import (
    aten,
    make_wrapper_subclass,
    no_dispatch_modes,
    no_function_modes,
    no_torch_function,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from firebrick.runtime.format.arrays import is_inexact

_CONSTANT_FILLS = {aten.zero_.default, aten.fill_.Scalar}
_RANDOM_FILLS = {aten.normal_, aten.uniform_, aten.bernoulli_, aten.random_, aten.exponential_}
_RANDOM_FILLS |= {aten.log_normal_, aten.cauchy_, aten.geometric_}
_REINTERPRETING = {aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default}
_REINTERPRETING |= {aten._conj.default, aten._neg_view.default}


@dataclass(frozen=True)
class _Write:
    """A write to the flat elements `start:stop`: a copy of values, or an in-place op."""

    start: int
    stop: int
    source: Values | Callable[..., Any]
    overwrites: bool = True
    is_random: bool = False
    number: int = 0


class History(DeferredTensor):
    """A tensor stored as the list of writes made to it. `key` seeds its random writes."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, key: str = "") -> None:
        super().__init__(shape, dtype)
        self.write_count = 0
        self._key = key
        self._writes: list[_Write] = []
        self._unknown = [(0, self.size)] if self.size else []

    @staticmethod
    def of(values: Values, dtype: np.dtype | None = None) -> "History":
        history = History(values.shape, values.dtype if dtype is None else dtype)
        history._writes, history._unknown = [_Write(0, values.size, values)], []
        return history

    @property
    def is_known(self) -> bool:
        return not self._unknown

    def add(self, write: _Write, unknown: Sequence[tuple[int, int]] = ()) -> None:
        """Records a write. `unknown` are the ranges that it fills from unknown values."""
        self.write_count += 1
        start, stop = write.start, write.stop
        if write.overwrites:
            self._writes = [old for old in self._writes if old.start < start or old.stop > stop]
            outside = [(a, min(b, start)) for a, b in self._unknown]
            outside += [(max(a, stop), b) for a, b in self._unknown]
            self._unknown = [(a, b) for a, b in outside if a < b] + list(unknown)
        self._writes.append(replace(write, number=self.write_count))

    def store(self, start: int, values: Tensor, *, is_known: bool) -> None:
        array = as_numpy(values)
        # Floats that are not known are NaN, and so is what was computed from them.
        lacking = np.isnan(array) if is_inexact(array.dtype) else np.full(array.size, not is_known)
        edges = start + np.flatnonzero(np.diff(lacking.ravel(), prepend=False, append=False))
        unknown = list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
        self.add(_Write(start, start + array.size, put_away(array)), unknown)

    def read(self, start: int, stop: int) -> np.ndarray:
        for write in self._writes[-1:]:
            covers = write.start <= start and stop <= write.stop
            if covers and isinstance(write.source, DeferredTensor):
                values = write.source.read(start - write.start, stop - write.start)
                return values.astype(self.dtype, copy=False)
        result = np.empty(stop - start, self.dtype)
        for first, last in ranges(start, stop):
            base = first - first % PIECE
            result[first - start : last - start] = self._piece(base)[first - base : last - base]
        return result

    def _piece(self, base: int) -> np.ndarray:
        size = min(PIECE, self.size - base)
        piece = np.full(size, np.nan if is_inexact(self.dtype) else 0, self.dtype)
        for write in self._writes:
            first, last = max(write.start, base), min(write.stop, base + size)
            if first >= last:
                continue
            part = piece[first - base : last - base]
            if not callable(write.source):
                part[...] = read(write.source, first - write.start, last - write.start)
                continue
            with plain_torch():
                seed = seed_of(f"{self._key}/{write.number}/{base}")
                options = {"generator": torch.Generator().manual_seed(seed)}
                write.source(from_numpy(part), **(options if write.is_random else {}))
        return piece


class LazyTensor(Tensor):
    """A view of a `History`."""

    history: History
    meta_view: Tensor  # on the meta device, with the same shape, strides and offset

    def __new__(cls, history: History, form: Tensor | None = None) -> "LazyTensor":
        with plain_torch():
            if form is None:
                form = torch.empty(history.shape, dtype=torch_dtype(history.dtype), device="meta")
            self = make_wrapper_subclass(
                cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype
            )
        self.history, self.meta_view = history, form
        return self

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, (first, *rest) = kwargs or {}, args
        if not isinstance(first, LazyTensor):
            return _run_for_real(op, args, kwargs)
        if op.is_view and op not in _REINTERPRETING:
            views = op(first.meta_view, *rest, **kwargs)
            return tree_map_only(Tensor, partial(LazyTensor, first.history), views)
        if op is aten.copy_.default and first.meta_view.is_contiguous():
            source = _real(rest[0]).to(first.dtype).expand(first.shape)
            is_known = not isinstance(rest[0], LazyTensor) or rest[0].history.is_known
            first.history.store(first.extent[0], source, is_known=is_known)
            return first
        kwargs = {key: value for key, value in kwargs.items() if value is not None}
        is_random = op.overloadpacket in _RANDOM_FILLS
        overwrites = is_random or op in _CONSTANT_FILLS
        is_elementwise = overwrites or (schema_of(op).is_mutable and torch.Tag.pointwise in op.tags)
        has_sources = any(
            isinstance(x, Tensor | torch.Generator) for x in tree_leaves((rest, kwargs))
        )
        if is_elementwise and not has_sources and first.is_dense:

            def write(part: Tensor, **options: Any) -> None:
                op(part, *rest, **kwargs, **options)

            return first.record(write, overwrites=overwrites, is_random=is_random)
        return _run_for_real(op, args, kwargs)

    @property
    def is_dense(self) -> bool:
        """Whether it covers one gapless range of flat elements, in any order."""
        start, stop = self.extent
        return stop - start == self.meta_view.numel()

    def record(self, write: Callable[..., Any], *, overwrites: bool, is_random: bool) -> Tensor:
        """Records `write`, which must work in place on any part of this dense view.

        A random one takes a `generator`.
        """
        with plain_torch():
            # Try it now, so that a bad argument raises here and not when the tensor is read.
            options = {"generator": torch.Generator()} if is_random else {}
            write(torch.ones(1, dtype=self.meta_view.dtype), **options)
        self.history.add(_Write(*self.extent, write, overwrites, is_random))
        return self

    def loaded(self) -> Tensor:
        with plain_torch():
            return self.load()[1]

    @property
    def extent(self) -> tuple[int, int]:
        form, start = self.meta_view, int(self.meta_view.storage_offset())
        last = sum((size - 1) * step for size, step in zip(form.shape, form.stride(), strict=True))
        return start, start + last + 1 if form.numel() else start

    def load(self) -> tuple[Tensor, Tensor]:
        """The flat elements from its first to its last, and its view of them."""
        flat = from_numpy(self.history.read(*self.extent))
        return flat, flat.as_strided(self.meta_view.shape, self.meta_view.stride())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.meta_view.shape)})"


@contextmanager
def plain_torch() -> Iterator[None]:
    """Runs torch with every function mode and dispatch mode turned off."""
    with no_function_modes(), no_dispatch_modes():
        yield


def seed_of(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:4], "little")


def _real(tensor: Tensor) -> Tensor:
    return tensor.loaded() if isinstance(tensor, LazyTensor) else tensor


def _run_for_real(op: Any, args: Any, kwargs: Any) -> Any:
    if torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{op} changes the shape of one of the model's tensors")
    named = dict(zip((each.name for each in schema_of(op).arguments), args, strict=False)) | kwargs
    names = [a.name for a in schema_of(op).arguments if a.alias_info and a.alias_info.is_write]
    written = [x for x in tree_leaves([named.get(n) for n in names]) if isinstance(x, LazyTensor)]
    lazy = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, LazyTensor)}
    loaded = {key: tensor.load() for key, tensor in lazy.items()}
    is_known = all(tensor.history.is_known for tensor in lazy.values())
    args, kwargs = tree_map_only(LazyTensor, lambda x: loaded[id(x)][1], (args, kwargs))
    result = op(*args, **kwargs)
    for tensor in written:
        tensor.history.store(tensor.extent[0], loaded[id(tensor)][0], is_known=is_known)
    stand_ins = {id(loaded[id(tensor)][1]): tensor for tensor in written}
    return tree_map_only(Tensor, lambda x: stand_ins.get(id(x), x), result)
