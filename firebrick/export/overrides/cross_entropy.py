"""Cross-entropy in ops whose gradients need no one-hot targets and no log-probabilities."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.ops.autocast import in_float32
from firebrick.export.overrides.table import overrides
from firebrick.export.symbolic import is_symbolic


@overrides(F.cross_entropy)
@in_float32
def _cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any
) -> Tensor:
    """torch passes the options by name."""
    if target.is_floating_point() and weight is not None and is_symbolic(input):
        return _weighted_probabilities(input, target, weight, **options)
    if not _is_ordinary(input, target, weight, **options):
        return F.cross_entropy(input, target, weight, **options)
    logits, smoothing = input.movedim(1, -1), options["label_smoothing"]
    counts = target != options["ignore_index"]
    classes = torch.where(counts, target, 0).unsqueeze(-1)
    shares = counts.to(logits.dtype)
    if weight is not None:
        shares = torch.where(counts, weight.index_select(0, classes.flatten()).view_as(counts), 0)
    # Gathering first puts its gradient last, as a scatter into the softmax's gradient.
    chosen = logits.gather(-1, classes).squeeze(-1)
    peak = logits.detach().amax(-1, keepdim=True)
    logarithm = (logits - peak).exp().sum(-1).log()
    losses = (logarithm - (chosen - peak.squeeze(-1))) * shares
    if smoothing:
        every = logarithm.unsqueeze(-1) - (logits - peak)
        spread = (every if weight is None else every * weight).mean(-1)
        losses = (1 - smoothing) * losses + smoothing * spread
    losses = torch.where(counts, losses, 0)
    if options["reduction"] == "none":
        return losses
    return losses.sum() / shares.sum() if options["reduction"] == "mean" else losses.sum()


def _weighted_probabilities(
    logits: Tensor, target: Tensor, weight: Tensor, label_smoothing: float, **options: Any
) -> Tensor:
    """torch reads plain sizes to apply the weights, so here they go into the targets."""
    axis = min(logits.ndim - 1, 1)
    smoothed = target * (1 - label_smoothing) + label_smoothing / logits.shape[axis]
    weighted = smoothed * weight.view(-1, *[1] * (logits.ndim - 1 - axis))
    return F.cross_entropy(logits, weighted, **options)


def _is_ordinary(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    size_average: Any,
    ignore_index: Any,
    reduce: Any,
    reduction: str,
    label_smoothing: Any,
) -> bool:
    """Probabilities as targets are left to torch, and so is whatever it would reject."""
    return (
        logits.ndim > 1
        and logits.numel() > 0
        and logits.dtype in (torch.float32, torch.float64)
        and (target.dtype, target.shape) == (torch.int64, (len(logits), *logits.shape[2:]))
        and (
            weight is None
            or (weight.dtype, weight.shape, weight.requires_grad)
            == (logits.dtype, logits.shape[1:2], False)
        )
        and (size_average, reduce) == (None, None)
        and reduction in ("none", "mean", "sum")
        and not isinstance(label_smoothing, Tensor)
        and 0 <= label_smoothing <= 1
    )
