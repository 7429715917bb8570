"""Overrides for torch functions whose own code cannot be traced, or traces wrongly.

They act above autograd, so they must be differentiable. An ATen op that only lacks a lowering
belongs in `decompositions` instead.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from firebrick.export.overrides.rnn.packing import taking_free_rows
from firebrick.export.overrides.selective_scan import scanning_selectively
from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import (
    BatchNorm,
    aten,
    check_batch_norm_input,
    linear_cross_entropy,
    redispatch,
)
from firebrick.export.trace.floats import call_with_numbers, holds_number

OVERRIDES: dict[Any, Callable[..., Any]] = {}
# torch suspends a mode inside the function that it handles. These need it on, since they call
# functions that have overrides: autograd.grad does so when it recomputes a checkpoint.
_TRANSPARENT = {F.multi_head_attention_forward, linear_cross_entropy, torch.autograd.grad}
_TRANSPARENT |= {F.interpolate, F.lp_pool1d, F.lp_pool2d, F.lp_pool3d, F.affine_grid}


def overrides(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(override: Callable[..., Any]) -> Callable[..., Any]:
        OVERRIDES.update(dict.fromkeys(functions, override))
        return override

    return register


def overrides_if_free(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For calls with a free size. The override returns NotImplemented to leave one to torch."""

    def register(override: Callable[..., Any]) -> Callable[..., Any]:
        OVERRIDES.update({each: partial(_if_free, override, each) for each in functions})
        return override

    return register


def _if_free(override: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    is_free = is_symbolic([args, *kwargs.values()])
    result = override(*args, **kwargs) if is_free else NotImplemented
    return function(*args, **kwargs) if result is NotImplemented else result


def caller() -> CodeType:
    """Within an override or a mode, the code that called the torch function."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return frame.f_code


@overrides(F.one_hot)
def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """When traced, torch's own gives a row of zeros for a class that is out of range."""
    classes = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    inside = ((tensor >= 0) & (tensor < classes)).all()
    problem = f"An index is out of range: it must be from 0 to {classes - 1}"
    aten._assert_async.msg(inside, problem)
    return (tensor.unsqueeze(-1) == torch.arange(classes)).long()


@overrides(F.dropout)
def _dropout(x: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A rate that is an argument of the call arrives as a tensor, which torch's own rejects."""
    if not isinstance(p, Tensor):
        return F.dropout(x, p, training, inplace)
    aten._assert_async.msg((p >= 0) & (p <= 1), "A dropout rate is not from 0 to 1")
    if not training:
        return x
    scale = torch.bernoulli((1 - p).expand(x.shape)) * torch.where(p < 1, 1 / (1 - p), 0)
    return x.mul_(scale) if inplace else x * scale


def _cumulative_batch_norm(norm: Any, x: Tensor) -> Tensor:
    """With momentum=None, torch turns the count of batches into a Python float."""
    check_batch_norm_input(norm, x)
    mean, variance = torch.zeros_like(norm.running_mean), torch.zeros_like(norm.running_var)
    result = F.batch_norm(x, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    count = norm.num_batches_tracked.add_(1)
    norm.running_mean.add_((mean - norm.running_mean) / count)
    norm.running_var.add_((variance - norm.running_var) / count)
    return result


class _Overriding(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if holds_number([args, *kwargs.values()]):  # in a checkpoint that the backward pass repeats
            with self:
                return call_with_numbers(function, args, kwargs)
        if function in _TRANSPARENT:
            with self:
                return redispatch(function, types, args, kwargs)
        return OVERRIDES.get(function, function)(*args, **kwargs)


def overriding() -> TorchFunctionMode:
    """Turns the overrides of functions on, for code that runs after the model's own trace."""
    return _Overriding()


@contextmanager
def traceable(replica: nn.Module) -> Iterator[None]:
    """Turns the overrides on. `replica` is an active replica, so its attributes may be changed."""
    patched = []
    for module in replica.modules():
        plain = isinstance(module, BatchNorm) and type(module).forward is BatchNorm.forward
        cumulative = plain and module.momentum is None
        if cumulative and module.training and module.track_running_stats:
            module.forward = partial(_cumulative_batch_norm, module)
            patched.append(module)
    # The fused kernels have backward ops of their own, which would not match a decomposed forward.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        torch.jit.optimized_execution(False),
        taking_free_rows(),
        scanning_selectively(replica),
        _Overriding(),
    ):
        yield
    for module in patched:
        del module.forward
