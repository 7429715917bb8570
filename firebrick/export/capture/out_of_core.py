"""Runs eager torch on a model that is not in memory.

Weights are read for each op that needs them. Gradients, and what autograd saves, go to a temporary
file. The ops are torch's own, but the few that take a very large weight take it in slices.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from firebrick.export.dtypes import as_numpy, from_numpy
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import DeferredTensor, Values, put_away, spilled
from firebrick.export.tensors.lazy import History, LazyTensor, plain_torch
from firebrick.export.torch_compat import TorchDispatchMode, aten, running_autograd_node

SLICE_BYTES = 8 << 20
# Anything smaller stays in memory.
LEAST_BYTES = 64 << 10


@contextmanager
def running_out_of_core(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Runs eager out of core. It does nothing unless the model's `tensors` include a lazy one."""
    if not (lazy := [tensor for tensor in tensors if isinstance(tensor, LazyTensor)]):
        yield
        return

    def put_gradient_away(tensor: Tensor) -> None:
        with plain_torch():
            tensor.grad = _lazy(tensor.grad.to_dense())  # type: ignore[union-attr]

    trained = (tensor for tensor in lazy if tensor.requires_grad)
    hooks = [tensor.register_post_accumulate_grad_hook(put_gradient_away) for tensor in trained]
    try:
        with saved_tensors_hooks(_saved, _unpacked), _InSlices():
            yield
    finally:
        for hook in hooks:
            hook.remove()


def for_eager(tensors: ModelTensors, name: str, values: Values, *, out_of_core: bool) -> Values:
    """A tensor's values, deferred if eager runs out of core and it is a large parameter.

    Buffers are always loaded, since some ops write to them without declaring it.
    """
    is_parameter = isinstance(tensors.by_name[name], torch.nn.Parameter)
    if out_of_core and is_parameter and values.nbytes >= LEAST_BYTES:
        return values if isinstance(values, DeferredTensor) else History.of(values)
    return np.asarray(values)


def stand_in(values: Values, dtype: np.dtype | None = None) -> Tensor:
    """A new tensor with these values: a lazy one if they are deferred, and otherwise a copy."""
    if isinstance(values, DeferredTensor):
        return LazyTensor(History.of(values, dtype))
    return from_numpy(np.array(values, dtype, order="C"))


def values_of(tensor: Tensor) -> Values:
    if not isinstance(tensor, LazyTensor):
        return as_numpy(tensor.to_dense())
    is_whole = tensor.is_contiguous() and tensor.shape == tensor.history.shape
    return tensor.history if is_whole else as_numpy(tensor.loaded())


def _lazy(tensor: Tensor) -> Tensor:
    if isinstance(tensor, LazyTensor):
        return tensor
    return LazyTensor(History.of(put_away(as_numpy(tensor))))


def _saved(tensor: Tensor) -> Any:
    with plain_torch():
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.nbytes < LEAST_BYTES or 0 in tensor.stride():
            return tensor.detach()
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        return put_away(as_numpy(tensor.permute(order))), np.argsort(order).tolist()


def _unpacked(saved: Any) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    with plain_torch():
        return from_numpy(np.asarray(saved[0])).permute(saved[1])


class _InSlices(TorchDispatchMode):
    """Runs the ops on a very large lazy weight a slice of its rows at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._rules: dict[Any, Callable[..., Tensor | None]] = {
            aten.mm.default: self._mm,
            aten.addmm.default: self._addmm,
            aten.add.Tensor: self._add,
            aten.embedding.default: self._embedding,
            aten.embedding_dense_backward.default: self._embedding_backward,
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._rules[op](*args) if op in self._rules and not kwargs else None
        return op(*args, **(kwargs or {})) if result is None else result

    def _mm(self, a: Tensor, b: Tensor) -> Tensor | None:
        if _is_large(b) and b.stride(0) == 1:
            result = a.new_empty(len(a), b.shape[1])
            for rows in _slices(b.t()):
                result[:, rows] = a @ b[:, rows]
            return result
        if _is_large(b):
            result = a.new_zeros(len(a), b.shape[1])
            for rows in _slices(b):
                result += a[:, rows] @ b[rows]
            return result
        result = torch.empty(len(a), b.shape[1], dtype=a.dtype, device="meta")
        if running_autograd_node() is not None and result.nbytes > 2 * SLICE_BYTES:
            return self._joined(result, lambda rows: a[rows] @ b)
        return None

    def _addmm(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        return self._mm(a, b).add_(bias) if _is_large(b) else None  # type: ignore[union-attr]

    def _add(self, a: Tensor, b: Any) -> Tensor | None:
        """Sums the two large gradients of a tied weight."""
        if _is_large(a) and _is_large(b) and (a.shape, a.dtype) == (b.shape, b.dtype):
            return self._joined(a, lambda rows: a[rows] + b[rows])
        return None

    def _embedding(self, table: Tensor, ids: Tensor, *_: Any) -> Tensor | None:
        if not _is_large(table) or ((ids < 0) | (ids >= len(table))).any():
            return None
        result = torch.empty(*ids.shape, table.shape[1], dtype=table.dtype)
        for rows in _slices(table):
            if (inside := (ids >= rows.start) & (ids < rows.stop)).any():
                result[inside] = aten.embedding(table[rows], ids[inside] - rows.start)
        return result

    def _embedding_backward(
        self, gradient: Tensor, ids: Tensor, count: int, padding: int, by_frequency: bool
    ) -> Tensor | None:
        def part(rows: slice) -> Tensor:
            inside = (ids >= rows.start) & (ids < rows.stop) & (ids != padding)
            size, own = rows.stop - rows.start, ids[inside] - rows.start
            return aten.embedding_dense_backward(gradient[inside], own, size, -1, by_frequency)

        result = torch.empty(count, gradient.shape[-1], dtype=gradient.dtype, device="meta")
        return self._joined(result, part) if result.nbytes > 2 * SLICE_BYTES else None

    def _joined(self, like: Tensor, part: Callable[[slice], Tensor]) -> Tensor:
        parts = (as_numpy(part(rows)) for rows in _slices(like))
        return LazyTensor(History.of(spilled(like, parts)))


def _is_large(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.numel() * value.itemsize > 2 * SLICE_BYTES


def _slices(tensor: Tensor) -> list[slice]:
    """Slices of the tensor's rows, each of about `SLICE_BYTES`."""
    step = max(1, SLICE_BYTES * len(tensor) // (tensor.numel() * tensor.itemsize))
    return [slice(at, min(at + step, len(tensor))) for at in range(0, len(tensor), step)]
