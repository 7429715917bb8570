"""nn.LSTM, nn.GRU and nn.RNN, which torch would trace into a copy of the cell for every step."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.ops.autocast import in_float32
from firebrick.export.overrides.rnn import cells
from firebrick.export.overrides.rnn.cells import Cell, Tensors
from firebrick.export.overrides.rnn.layers import Weights, run_layer
from firebrick.export.overrides.rnn.packing import BatchSizes, Data, packed_dropout, refuse_packed
from firebrick.export.overrides.table import overrides
from firebrick.export.torch_compat import aten, pack_padded, pad_packed

NONE_IS_FULL = (
    "No sequence has the full length of the input, so pad_packed_sequence would change its shape. "
    "Give it total_length"
)
"""A brick raises this on batches that eager takes."""

_check = aten._assert_async.msg


def _recurrent(cell: Cell, x: Any, *args: Any) -> tuple[Any, ...]:
    if isinstance(x, Data):
        sizes, *options = args
        output, *last = _stack(cell, x.padded, sizes.valid, *options)
        return Data(output), *last
    *options, batch_first = args
    if isinstance(options[2], list | tuple):  # the form for packed data has one more tensor
        refuse_packed()
    output, *last = _stack(cell, x.transpose(0, 1) if batch_first else x, None, *options)
    return output.transpose(0, 1) if batch_first else output, *last


@in_float32
def _stack(
    cell: Cell,
    x: Tensor,
    valid: Tensor | None,
    initial: Tensor | Tensors,
    parameters: Tensors,
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    if len(x) == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions = [False, True] if bidirectional else [False]
    each = len(parameters) // (layers * len(directions))
    states: list[Tensors] = []
    for layer in range(layers):
        if layer and training and dropout:
            x = F.dropout(x, dropout) if valid is None else packed_dropout(x, valid, dropout)
        outputs = []
        for reverse in directions:
            own: list[Any] = list(parameters[len(states) * each :][:each])
            weights = Weights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
            state = [part[len(states)] for part in initial]
            output, last = run_layer(cell, x, state, weights, valid, reverse)
            outputs.append(output)
            states.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*states, strict=True))


@in_float32
def _one_step(
    cell: Cell,
    x: Tensor,
    state: Tensor | Tensors,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    """torch's cells write into chunks of one tensor, which traces into many copies."""
    parts = [state] if isinstance(state, Tensor) else state
    for part in parts:
        if part.shape != (len(x), hidden_weight.shape[1]):
            raise RuntimeError(
                f"The cell got a state of shape {list(part.shape)}, and expected "
                f"{[len(x), hidden_weight.shape[1]]}"
            )
    r = F.linear(parts[0], hidden_weight, hidden_bias)
    new, _ = cell.forward(F.linear(x, input_weight, input_bias), r, parts)
    return new[0] if isinstance(state, Tensor) else tuple(new)


overrides(torch.lstm, aten.lstm.input)(partial(_recurrent, cells.LSTM))
overrides(torch.gru, aten.gru.input)(partial(_recurrent, cells.GRU))
overrides(torch.rnn_tanh, aten.rnn_tanh.input)(partial(_recurrent, cells.TANH))
overrides(torch.rnn_relu, aten.rnn_relu.input)(partial(_recurrent, cells.RELU))
overrides(torch.lstm_cell)(partial(_one_step, cells.LSTM))
overrides(torch.gru_cell)(partial(_one_step, cells.GRU))


@overrides(pack_padded)
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Data, BatchSizes]:
    x = x.transpose(0, 1) if batch_first else x
    if lengths.shape != x.shape[1:2]:
        raise RuntimeError(f"Expected {x.shape[1]} lengths, and got shape {list(lengths.shape)}")
    inside = ((lengths > 0) & (lengths <= len(x))).all()
    _check(inside, f"The lengths for pack_padded_sequence must be from 1 to {len(x)}")
    is_sorted = (lengths[:-1] >= lengths[1:]).all()
    _check(is_sorted, "The lengths must be in decreasing order, unless enforce_sorted is False")
    valid = torch.arange(len(x))[:, None] < lengths
    return Data(_padded_with(x, valid, 0)), BatchSizes(valid)


@overrides(pad_packed)
def _pad(
    data: Any, sizes: Any, batch_first: bool, value: float, total: int
) -> tuple[Tensor, Tensor]:
    if not isinstance(data, Data):
        refuse_packed()
    x, lengths = data.padded, sizes.valid.sum(0)
    if not total:
        total = len(x)
        _check(lengths[0] == total, NONE_IS_FULL)
    _check(lengths[0] <= total, f"A sequence is longer than the total_length of {total}")
    x = torch.cat([x[:total], x.new_zeros(max(total - len(x), 0), *x.shape[1:])])
    x = _padded_with(x, torch.arange(total)[:, None] < lengths, value)
    return x.transpose(0, 1) if batch_first else x, lengths


def _padded_with(x: Tensor, valid: Tensor, value: float) -> Tensor:
    return x.masked_fill(~valid.reshape(*valid.shape, *[1] * (x.dim() - 2)), value)
