"""One direction of one layer. Only the matmul with the hidden state is inside its loop."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.loops.body_tracer import is_recording
from firebrick.export.loops.scan import scan_without_draws
from firebrick.export.overrides.rnn.cells import Cell, Tensors


@dataclass(frozen=True)
class Weights:
    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def run_layer(
    cell: Cell, x: Tensor, state: Tensors, weights: Weights, valid: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensors]:
    """Outputs and last state. `x` is [time, batch, features], and `valid` [time, batch]."""
    outside, inside = weights.input_bias, weights.hidden_bias
    if cell.adds_projections and outside is not None and inside is not None:
        inside = outside + inside
        outside = None
    x = F.linear(x, weights.input, outside)
    if weights.projection is not None or not is_recording():
        return _by_autograd(
            cell, reverse, valid, x, weights.hidden, inside, state, weights.projection
        )
    output, *last = _Recurrence.apply(cell, reverse, valid, x, weights.hidden, inside, *state)
    return output, last


def _where(valid: Tensor | None, new: Tensors, old: Tensors | None = None) -> list[Tensor]:
    """A sequence that has ended, or not yet begun, keeps its old values, or else has zeros."""
    if valid is None:
        return list(new)
    others: Any = old or [0] * len(new)
    return [torch.where(valid[:, None], a, b) for a, b in zip(new, others, strict=True)]


def _by_autograd(
    cell: Cell,
    reverse: bool,
    valid: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensors,
    projection: Tensor | None = None,
) -> tuple[Tensor, Tensors]:
    def step(state: Tensors, row: Any) -> Any:
        x, valid = row
        (h, *rest), _ = cell.forward(x, F.linear(state[0], weight, bias), state)
        h = h if projection is None else F.linear(h, projection)
        return _where(valid, [h, *rest], state), *_where(valid, [h])

    last, output = scan_without_draws(step, list(state), (x, valid), reverse=reverse)
    return output, last


class _Recurrence(torch.autograd.Function):
    """Keeps the gates in place of computing them again, and sums the weight's gradient at once."""

    @staticmethod
    def forward(
        ctx: Any,
        cell: Cell,
        reverse: bool,
        valid: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *state: Tensor,
    ) -> tuple[Tensor, ...]:
        def step(state: Tensors, row: Any) -> Any:
            x, valid = row
            new, saved = cell.forward(x, F.linear(state[0], weight, bias), state)
            return _where(valid, new, state), (*_where(valid, new[:1]), state, saved)

        last, (output, states, saved) = scan_without_draws(
            step, list(state), (x, valid), reverse=reverse
        )
        ctx.cell, ctx.reverse, ctx.parts = cell, reverse, len(state)
        ctx.save_for_backward(valid, x, weight, bias, *state, *states, *saved)
        return output.clone(), *(part.clone() for part in last)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, *d_last: Tensor) -> Any:
        valid, x, weight, bias, *rest = ctx.saved_tensors
        state, states, saved = (
            rest[: ctx.parts],
            rest[ctx.parts : 2 * ctx.parts],
            rest[2 * ctx.parts :],
        )
        if torch.is_grad_enabled():
            inputs = x, weight, bias, *state
            return None, None, None, *_differentiable(ctx, valid, inputs, (d_output, *d_last))

        def step(gradient: Tensors, row: Any) -> Any:
            d_output, valid, state, saved = row
            total = [gradient[0] + d_output, *gradient[1:]]
            projections, (direct, *others) = ctx.cell.backward(state, saved, total)
            projections = _where(valid, projections)
            dh = projections[-1] @ weight
            earlier = [dh if direct is None else dh + direct, *others]
            return _where(valid, earlier, gradient), projections

        rows = d_output, valid, states, saved
        d_state, projections = scan_without_draws(step, list(d_last), rows, reverse=not ctx.reverse)
        dr = projections[-1].flatten(0, 1)
        d_weight = dr.t() @ states[0].flatten(0, 1)
        d_bias = None if bias is None else dr.sum(0)
        return None, None, None, projections[0], d_weight, d_bias, *d_state


def _differentiable(
    ctx: Any, valid: Tensor | None, inputs: Any, gradients: Tensors
) -> list[Tensor | None]:
    """The same gradients, with a graph of their own, for a second backward pass."""
    # Views keep apart inputs of which one was computed from another.
    x, weight, bias, *state = inputs = [None if t is None else t.view_as(t) for t in inputs]
    output, last = _by_autograd(ctx.cell, ctx.reverse, valid, x, weight, bias, state)
    needed = ctx.needs_input_grad[3:]
    wanted = [tensor for tensor, is_needed in zip(inputs, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad([output, *last], wanted, gradients, create_graph=True))
    return [next(found) if is_needed else None for is_needed in needed]
