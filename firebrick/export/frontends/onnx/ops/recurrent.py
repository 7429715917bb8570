"""RNN, GRU and LSTM. Each is a cell, which `_run` takes through time and directions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.table import choose, op
from firebrick.export.loops.scan import scan_without_draws
from firebrick.export.symbolic import is_symbolic

Activation = Callable[[Tensor], Tensor]
Cell = Callable[..., list[Tensor]]
"""From (direction, activations, the input's projection, R, R's bias, *states) to new states."""

_SHARED = ("hidden_size", "direction", "layout", "clip", "activations")
_ACTIVATIONS = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softplus": torch.nn.functional.softplus,
    "softsign": torch.nn.functional.softsign,
    "tanh": torch.tanh,
}


def _run(
    cell: Cell,
    usual: list[str],
    inputs: Sequence[Any],
    state_count: int,
    *,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
) -> tuple[Tensor, ...]:
    padded: list[Any] = [*inputs, *[None] * 5]
    x, w, r, bias, lengths, *initial = padded[: 5 + state_count]
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    x = x.transpose(0, 1) if layout else x
    bias = w.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias
    sequences, finals = [], []
    for way, backwards in enumerate(choose("direction", direction, ways)):
        names = activations[way * len(usual) :][: len(usual)] or usual
        functions = [_activation(name, clip) for name in names]
        input_bias, hidden_bias = bias[way].chunk(2)
        projected, zero = x @ w[way].T + input_bias, x.new_zeros(x.shape[1], r.shape[2])
        states = [zero if state is None else state.select(layout, way) for state in initial]
        step = partial(_step, partial(cell, way, functions), r[way], hidden_bias, lengths)
        states, outputs = _through_time(step, states, projected, backwards)
        sequences.append(outputs)
        finals.append(states)
    y = torch.stack(sequences, 1)
    last = [torch.stack(parts, layout) for parts in zip(*finals, strict=True)]
    return y.permute(2, 0, 1, 3) if layout else y, *last


def _step(
    cell: Cell,
    r: Tensor,
    bias: Tensor,
    lengths: Tensor | None,
    states: list[Tensor],
    timed: tuple[Any, Tensor],
) -> tuple[list[Tensor], Tensor]:
    time, projected = timed
    new = cell(projected, r, bias, *states)
    if lengths is None:
        return new, new[0]
    is_running = (time < lengths)[:, None]
    kept = [torch.where(is_running, *pair) for pair in zip(new, states, strict=True)]
    return kept, torch.where(is_running, new[0], 0)


def _through_time(
    step: Callable[..., Any], states: list[Tensor], x: Tensor, backwards: bool
) -> tuple[list[Tensor], Tensor]:
    if is_symbolic(x.shape[0]):
        return scan_without_draws(step, states, (torch.arange(len(x)), x), reverse=backwards)
    outputs = {}
    for time in range(len(x))[:: -1 if backwards else 1]:
        states, outputs[time] = step(states, (time, x[time]))
    return states, torch.stack([outputs[time] for time in range(len(x))])


def _activation(name: str, clip: float | None) -> Activation:
    function = choose("activations", name.lower(), _ACTIVATIONS)
    return function if clip is None else lambda x: function(x.clamp(-clip, clip))


@op("RNN", forwarding=_SHARED)
def rnn(*inputs: Tensor, **attributes: Any) -> tuple[Tensor, ...]:
    def cell(_: int, f: list[Activation], x: Tensor, r: Tensor, b: Tensor, h: Tensor) -> Any:
        return [f[0](x + h @ r.T + b)]

    return _run(cell, ["tanh"], inputs, 1, **attributes)


@op("GRU", forwarding=_SHARED)
def gru(*inputs: Tensor, linear_before_reset: int, **attributes: Any) -> tuple[Tensor, ...]:
    def cell(_: int, f: list[Activation], x: Tensor, r: Tensor, b: Tensor, h: Tensor) -> Any:
        n = 2 * h.shape[1]
        update, reset = f[0](x[:, :n] + h @ r[:n].T + b[:n]).chunk(2, 1)
        if linear_before_reset:
            memory = reset * (h @ r[n:].T + b[n:])
        else:
            memory = (reset * h) @ r[n:].T + b[n:]
        return [(1 - update) * f[1](x[:, n:] + memory) + update * h]

    return _run(cell, ["sigmoid", "tanh"], inputs, 1, **attributes)


@op("LSTM", forwarding=_SHARED)
def lstm(*inputs: Tensor, **attributes: Any) -> tuple[Tensor, ...]:
    peepholes = inputs[7] if len(inputs) > 7 else None

    def cell(
        way: int, f: list[Activation], x: Tensor, r: Tensor, b: Tensor, *states: Tensor
    ) -> Any:
        def gate(number: int, memory: Tensor) -> Tensor:
            if peepholes is None:
                return f[0](gates[number])
            return f[0](gates[number] + peepholes[way].chunk(3)[number] * memory)

        h, c = states
        gates = (x + h @ r.T + b).chunk(4, 1)  # input, output, forget, cell
        c = gate(2, c) * c + gate(0, c) * f[1](gates[3])
        return [gate(1, c) * squash(way, c), c]

    def squash(way: int, c: Tensor) -> Tensor:
        """clip bounds the gates' inputs, not the cell."""
        names = attributes.get("activations")
        return _activation(names[3 * way + 2] if names else "tanh", None)(c)

    return _run(cell, ["sigmoid", "tanh", "tanh"], inputs, 2, **attributes)
