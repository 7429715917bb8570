"""Raises where one of torch's own kernels would end the process.

A build runs eager torch on made-up batches, and these kernels trust the values that they are given.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firebrick.export.torch_compat import TorchDispatchMode, aten, is_zero_tensor, no_dispatch_modes


def _labels(log_probs: Tensor, targets: Tensor, steps: Any, lengths: Any, *_: Any) -> None:
    classes = log_probs.shape[-1]
    outside = (targets < 0) | (targets >= classes)
    if targets.dim() == 2:
        outside &= torch.arange(targets.shape[1]) < torch.as_tensor(lengths).reshape(-1, 1)
    if outside.any():
        raise IndexError(f"A label for ctc_loss is not from 0 to {classes - 1}")


def _segments(
    x: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0, **_: Any
) -> None:
    if lengths is not None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    if offsets is not None and not (
        offsets.shape[-1]
        and (offsets.diff() >= 0).all()
        and ((offsets >= 0) & (offsets <= x.shape[axis])).all()
    ):
        raise IndexError(f"The segments of segment_reduce are not in order within {x.shape[axis]}")


def _repeats(repeats: Tensor, **_: Any) -> None:
    if (repeats < 0).any():
        raise IndexError("A count for repeat_interleave is negative")


def _grid(gradient: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, *_: Any) -> None:
    if padding and not grid.isfinite().all():
        raise ValueError("grid_sample has no gradient at a place that is not finite")


def _quotient(a: Any, b: Any, *, rounding_mode: str | None = None, **_: Any) -> None:
    dtype = torch.result_type(a, b)
    if rounding_mode == "trunc" and dtype in (torch.int32, torch.int64):
        overflows = torch.as_tensor((a == torch.iinfo(dtype).min) & (b == -1))
        if overflows.any():
            raise OverflowError(f"The least {dtype} is divided by -1")


def _not_empty(first: Tensor, second: Tensor, *_: Any) -> None:
    if not second.numel() and (first.numel() or second.ndim == 2):
        raise ValueError("torch's kernel for this op cannot take an empty tensor")


_CHECKS: dict[Any, Callable[..., None]] = {
    aten._ctc_loss: _labels,
    aten.segment_reduce: _segments,
    aten.repeat_interleave: _repeats,
    aten.grid_sampler_2d_backward: _grid,
    aten.grid_sampler_3d_backward: _grid,
    aten.div: _quotient,
    aten.div_: _quotient,
    aten._pdist_backward: _not_empty,
    aten.lu_unpack: _not_empty,
}


class CheckedOperands(TorchDispatchMode):
    """A dispatch mode, because a function mode would turn off nn.Transformer's fast paths."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if check := _CHECKS.get(op.overloadpacket):
            check(*args, **kwargs)
        if op is aten._efficientzerotensor.default or any(
            map(_has_no_values, (*args, *kwargs.values()))
        ):
            with no_dispatch_modes():  # the modes below would read the result
                return op(*args, **kwargs)
        return op(*args, **kwargs)


def _has_no_values(value: Any) -> bool:
    """Autograd's symbolic zeros have no memory, and find their shapes on the meta device."""
    if isinstance(value, torch.device):
        return value.type == "meta"
    return type(value) is Tensor and (is_zero_tensor(value) or value.is_meta)
