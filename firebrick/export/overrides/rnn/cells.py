"""The elementwise part of each of torch's cells, and its derivative.

`x` and `r` are the projections of the input and of the hidden state. A state is (h,) or (h, c).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class Cell:
    forward: Callable[[Tensor, Tensor, Tensors], tuple[Tensors, Tensors]]
    """(x, r, state) to the new state, and what backward needs."""
    backward: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Sequence[Tensor | None]]]
    """(state, what was saved, the new state's gradient) to the gradients of (x, r) and the state.

    The state's leaves out the way through r. A cell that only uses x + r gives one for both.
    """
    adds_projections: bool = True


def _lstm(x: Tensor, r: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    i, f, g, o = (x + r).chunk(4, -1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * state[1] + i * g
    squashed = c.tanh()
    return (o * squashed, c), (i, f, g, o, squashed)


def _lstm_backward(
    state: Tensors, saved: Tensors, gradient: Tensors
) -> tuple[Tensors, Sequence[Tensor | None]]:
    i, f, g, o, squashed = saved
    dh, dc = gradient
    dc = dc + dh * o * (1 - squashed * squashed)
    gates = [
        dc * g * (i * (1 - i)),
        dc * state[1] * (f * (1 - f)),
        dc * i * (1 - g * g),
        dh * squashed * (o * (1 - o)),
    ]
    return [torch.cat(gates, -1)], (None, dc * f)


def _gru(x: Tensor, r: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    (x_reset, x_update, x_new), (r_reset, r_update, r_new) = x.chunk(3, -1), r.chunk(3, -1)
    reset, update = (x_reset + r_reset).sigmoid(), (x_update + r_update).sigmoid()
    new = (x_new + reset * r_new).tanh()
    return ((state[0] - new) * update + new,), (reset, update, new, r_new)


def _gru_backward(
    state: Tensors, saved: Tensors, gradient: Tensors
) -> tuple[Tensors, Sequence[Tensor | None]]:
    reset, update, new, r_new = saved
    (dh,) = gradient
    d_new = dh * (1 - update) * (1 - new * new)
    shared = [
        d_new * r_new * (reset * (1 - reset)),
        dh * (state[0] - new) * (update * (1 - update)),
    ]
    return [torch.cat([*shared, last], -1) for last in (d_new, d_new * reset)], (dh * update,)


def _plain(activation: Callable[[Tensor], Tensor], back: Callable[..., Tensor]) -> Cell:
    def forward(x: Tensor, r: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
        return [h := activation(x + r)], [h]

    return Cell(forward, lambda state, saved, gradient: ([back(*saved, *gradient)], [None]))


LSTM = Cell(_lstm, _lstm_backward)
GRU = Cell(_gru, _gru_backward, adds_projections=False)
TANH = _plain(torch.tanh, lambda h, dh: dh * (1 - h * h))
RELU = _plain(torch.relu, lambda h, dh: torch.where(h <= 0, 0, dh))
