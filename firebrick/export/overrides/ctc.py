"""The CTC loss (Graves et al., 2006), with lengths that are known only when the brick runs.

A sequence's states are its labels with a blank before, between and after them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.loops.scan import scan_without_draws
from firebrick.export.ops.autocast import in_float32
from firebrick.export.overrides.table import overrides
from firebrick.export.torch_compat import aten, reduction_code
from firebrick.runtime.manifest import describe

_check = aten._assert_async.msg
_FUNCTIONS = (F.ctc_loss, torch.ctc_loss, aten.ctc_loss.Tensor, aten.ctc_loss.IntList)
_NONE, _MEAN = map(reduction_code, ("none", "mean"))

Lengths = Tensor | Sequence[int] | int


@overrides(*_FUNCTIONS)
@in_float32
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    reduction = reduction_code(reduction) if isinstance(reduction, str) else reduction
    is_batched = log_probs.dim() == 3
    log_probs = log_probs if is_batched else log_probs.unsqueeze(1)
    steps, batch, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise RuntimeError(f"blank is {blank}; it must be from 0 to {classes - 1}")
    # No path emits more labels than it has steps.
    longest = min(steps, targets.shape[-1])
    if isinstance(target_lengths, Sequence) and all(type(n) is int for n in target_lengths):
        longest = min(longest, max(0, *target_lengths))
    durations = _lengths("input_lengths", input_lengths, batch, steps)
    counts = _lengths("target_lengths", target_lengths, batch, targets.shape[-1])
    labels = _padded(targets.long(), counts, longest)
    labels = torch.where(torch.arange(longest) < counts[:, None], labels, blank)
    pairs = torch.stack([labels, torch.full_like(labels, blank)], -1)
    states = F.pad(pairs.flatten(1), (1, 0), value=blank)
    losses = _Likelihood.apply(log_probs, states, durations, 2 * counts, zero_infinity)
    if reduction == _NONE:
        return losses if is_batched else losses[0]
    return (losses / counts.clamp(min=1)).mean() if reduction == _MEAN else losses.sum()


def _lengths(name: str, given: Lengths, batch: int, most: int) -> Tensor:
    if isinstance(given, Sequence) and any(isinstance(each, Tensor) for each in given):
        given = torch.stack([torch.as_tensor(each).reshape(()) for each in given])
    lengths = torch.as_tensor(given).flatten()
    if lengths.is_floating_point() or len(lengths) != batch:
        raise RuntimeError(
            f"{name} must be {batch} integers, and is {describe(lengths.dtype, lengths.shape)}"
        )
    lengths = lengths.long()
    _check(((lengths >= 0) & (lengths <= most)).all(), f"{name} must be from 0 to {most}")
    return lengths


def _padded(targets: Tensor, counts: Tensor, longest: int) -> Tensor:
    if targets.dim() == 2 and len(targets) == len(counts):
        return targets[:, :longest]
    if targets.dim() != 1:
        raise RuntimeError(
            f"targets has shape {list(targets.shape)}; it must be 1-D, or have {len(counts)} rows"
        )
    _check(counts.sum() == len(targets), f"target_lengths must add up to {len(targets)}")
    places = (counts.cumsum(0) - counts)[:, None] + torch.arange(longest)
    return targets[places.clamp(0, len(targets) - 1)] if longest else places


def _paths(
    emissions: Tensor, states: Tensor, running: Tensor, start: Tensor, *, reverse: bool
) -> tuple[Tensor, Tensor]:
    """The log-probability of all paths that reach each state: at the end, and at each step."""

    def neighbours(x: Tensor, outside: float) -> list[Tensor]:
        padded = F.pad(x, (0, 2) if reverse else (2, 0), value=outside)
        return [padded.narrow(1, at, x.shape[1]) for at in (1, 2 if reverse else 0)]

    may_skip = states != neighbours(states, -1)[1]

    def step(total: Tensor, row: Any) -> tuple[Tensor, Tensor]:
        emission, is_running = row
        near, far = neighbours(total, -math.inf)
        far = torch.where(may_skip, far, -math.inf)
        top = torch.maximum(torch.maximum(total, near), far)
        top = torch.where(top == -math.inf, 0, top)
        new = ((total - top).exp() + (near - top).exp() + (far - top).exp()).log() + top + emission
        return torch.where(is_running, new, total), new

    first = torch.zeros_like(emissions[0]).masked_fill(~start, -math.inf)
    return scan_without_draws(step, first, (emissions, running), reverse=reverse)


class _Likelihood(torch.autograd.Function):
    """The gradient is torch's, which is right only after it has gone through a log_softmax."""

    @staticmethod
    def forward(
        ctx: Any,
        log_probs: Tensor,
        states: Tensor,
        durations: Tensor,
        ends: Tensor,
        zero_infinity: bool,
    ) -> Tensor:
        steps = len(log_probs)
        to_end = ends[:, None] - torch.arange(states.shape[1])
        running = (torch.arange(steps)[:, None] < durations).unsqueeze(-1)
        emissions = log_probs.gather(2, states.expand(steps, -1, -1))
        emissions = emissions.masked_fill(to_end < 0, -math.inf)
        start = torch.arange(states.shape[1]) == 0
        last, alphas = _paths(emissions, states, running, start, reverse=False)
        losses = -last.masked_fill((to_end < 0) | (to_end > 1), -math.inf).logsumexp(1)
        zeroed = (losses == math.inf) & zero_infinity
        ctx.save_for_backward(log_probs, states, to_end, running, emissions, alphas, losses, zeroed)
        return losses.masked_fill(zeroed, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        log_probs, states, to_end, running, emissions, alphas, losses, zeroed = ctx.saved_tensors
        with torch.no_grad():
            _, betas = _paths(emissions, states, running, to_end == 0, reverse=True)
            shares = (alphas + betas + losses[:, None] - emissions).exp()
            # Where the last label is itself the blank, torch loses the paths that end after it.
            is_final = running & ~F.pad(running[1:], (0, 0, 0, 0, 0, 1))
            ends_blank = ((to_end == 1) & (states == states[:, :1])).any(1, keepdim=True)
            shares = shares.masked_fill((to_end < 0) | (is_final & ends_blank & (to_end == 0)), 0)
            expected = torch.zeros_like(log_probs).scatter_add(2, states.expand_as(shares), shares)
            undefined = (log_probs == -math.inf) | ~losses.isfinite()[:, None]
            slopes = (log_probs.exp() - expected).masked_fill(undefined, math.nan)
            result = torch.where(running & ~zeroed[:, None], slopes * gradient[:, None], 0)
        return _Final.apply(result, log_probs, gradient), None, None, None, None


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("ctc_loss has no second derivative, in torch or in Firebrick")
