"""Ops along axes: reductions, running totals, softmax and sorting."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.ops.arithmetic import divide, signed
from firebrick.export.frontends.onnx.table import Int, Ints, op


def extreme(dtype: torch.dtype, *, lowest: bool) -> Any:
    if dtype.is_floating_point:
        return -math.inf if lowest else math.inf
    if dtype is torch.bool:
        return not lowest
    return torch.iinfo(dtype).min if lowest else torch.iinfo(dtype).max


def _extremum(x: Tensor, axes: list[int], *, largest: bool) -> Tensor:
    if x.numel():
        return x.amax(axes) if largest else x.amin(axes)
    return torch.full(x.sum(axes).shape, extreme(x.dtype, lowest=largest), dtype=x.dtype)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis)
    return x


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "Sum": torch.sum,
    "SumSquare": lambda x, axes: (x * x).sum(axes),
    "Mean": lambda x, axes: divide(x.sum(axes), math.prod(x.shape[axis] for axis in axes)),
    "Max": lambda x, axes: _extremum(x, axes, largest=True),
    "Min": lambda x, axes: _extremum(x, axes, largest=False),
    "Prod": _product,
    "L1": lambda x, axes: x.abs().sum(axes),
    "L2": lambda x, axes: _real(x).square().sum(axes).sqrt(),
    "LogSum": lambda x, axes: _real(x).sum(axes).log(),
    "LogSumExp": lambda x, axes: _real(x).logsumexp(axes),
}


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        every = range(x.ndim)
        chosen = sorted({every[axis] for axis in axes or (() if noop_with_empty_axes else every)})
        # torch reads an empty list of axes as all of them, so an extra axis of size 1 is added.
        result = function(signed(x).unsqueeze(-1), [*chosen, x.ndim]).to(x.dtype)
        kept = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
        return result.reshape(kept) if keepdims else result

    return reduce


for _name, _function in _REDUCTIONS.items():
    op(f"Reduce{_name}")(_reduction(_function))


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(signed(x).flip(axis), axis, bool(keepdims))
        return find(signed(x), axis, bool(keepdims))

    return position


op("ArgMax")(_position(torch.argmax))
op("ArgMin")(_position(torch.argmin))


def _running(accumulate: Callable[..., Tensor], start: int) -> Callable[..., Tensor]:
    def running(x: Tensor, axis: Int, *, exclusive: int, reverse: int) -> Tensor:
        y = signed(x, ordered=False)
        y = y.flip(axis) if reverse else y
        if exclusive and y.shape[axis]:
            first = torch.full_like(y.narrow(axis, 0, 1), start)
            y = torch.cat([first, y.narrow(axis, 0, y.shape[axis] - 1)], axis)
        y = accumulate(y, axis)
        return (y.flip(axis) if reverse else y).to(x.dtype)

    return running


op("CumSum")(_running(torch.cumsum, 0))
op("CumProd")(_running(torch.cumprod, 1))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    is_first = torch.arange(x.shape[axis]) == x.argmax(axis).unsqueeze(-1)
    return is_first.movedim(-1, axis).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The largest term, 1, stays out of the sum, so that a result near zero keeps its digits."""
    if not x.numel():
        return x
    shifted = x - x.amax(axis, keepdim=True)
    is_largest = shifted == 0
    others = torch.where(is_largest, 0, shifted.exp()).sum(axis, keepdim=True)
    return shifted - (others + (is_largest.sum(axis, keepdim=True) - 1)).log1p()


def _normalising(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @op(name)
    def over_trailing_axes(x: Tensor, *, axis: int) -> Tensor:
        return function(x.flatten(axis), -1).reshape(x.shape)

    @op(name, since=13)
    def over_one_axis(x: Tensor, *, axis: int) -> Tensor:
        return function(x, axis)


_normalising("Softmax", torch.softmax)
_normalising("LogSoftmax", _log_softmax)
_normalising("Hardmax", _hardmax)


@op("TopK")
def top_k(x: Tensor, k: Int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    # Of equal elements ONNX wants the first, which torch.topk does not promise.
    values, positions = signed(x).sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k).to(x.dtype), positions.narrow(axis, 0, k)
