"""Layers in plain ops, for a trace in which torch's own second derivative needed fixed sizes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decompositions.convolution import per_axis
from firebrick.export.overrides.table import overrides_if_free
from firebrick.export.symbolic import is_symbolic
from firebrick.export.symbolic.questions import current_inquiry


def _is_wanted() -> bool:
    inquiry = current_inquiry()
    return bool(inquiry and inquiry.in_plain_ops)


def _norm(
    function: Any,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *settings: Any,
    **named: Any,
) -> Tensor:
    if not _is_wanted():
        return NotImplemented
    # torch's own checks the arguments, and updates the running statistics.
    with torch.no_grad():
        function(input, running_mean, running_var, weight, bias, *settings, **named)
    is_batch = function is F.batch_norm
    mode = "training" if is_batch else "use_input_stats"
    given = dict(zip((mode, "momentum", "eps"), settings, strict=False)) | named
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    shape = -1, *[1] * (x.ndim - 2)
    if given.get(mode, not is_batch):
        axes = [0] * is_batch + [*range(2, x.ndim)]
        x = x - x.mean(axes, keepdim=True)
        variance = x.square().mean(axes, keepdim=True)
    else:
        assert running_mean is not None and running_var is not None
        x, variance = x - running_mean.view(shape), running_var.view(shape)
    x = x * (variance + given.get("eps", 1e-5)).rsqrt()
    x = x if weight is None else x * weight.view(shape)
    return (x if bias is None else x + bias.view(shape)).to(input.dtype)


for _layer in F.batch_norm, F.instance_norm:
    overrides_if_free(_layer)(partial(_norm, _layer))


@overrides_if_free(F.glu)
def _glu(input: Tensor, dim: int = -1) -> Tensor:
    if not _is_wanted():
        return NotImplemented
    values, gates = input.unflatten(dim, (2, -1)).unbind(dim % input.ndim)
    return values * gates.sigmoid()


def _convolution(
    function: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    *settings: Any,
    **named: Any,
) -> Tensor:
    """Only a stride over free sides is in the way, so every position is computed and some kept."""
    rank = weight.ndim - 2
    if not _is_wanted() or not is_symbolic(input.shape[-rank:]):
        return NotImplemented
    kept = (slice(None, None, step) for step in per_axis(stride, rank))
    return function(input, weight, bias, 1, *settings, **named)[..., *kept].contiguous()


for _function in F.conv1d, F.conv2d, F.conv3d:
    overrides_if_free(_function)(partial(_convolution, _function))
