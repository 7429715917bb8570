"""Scans, recurrent layers and the CTC loss, forward and backward, at random sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import firebrick
from tests.support.ragged import Ragged, floats, integers

R, T, S = Dim("rows", max=5), Dim("length", max=19), Dim("other", max=7)


def smoothed(x, weight, **options):
    def body(level, row):
        level = torch.lerp(level, row, (level @ weight).sigmoid())
        return level, level - level.mean(0)

    return firebrick.scan(body, x[:, 0], x, dim=1, **options)


def counted(x):
    """The body and the first carry use sizes as numbers, and no tensor gives the length."""

    def body(carry, _):
        total, left = carry
        return (total.tanh() + x.sum(1) * left / x.shape[1], left - 1), total

    return firebrick.scan(body, (x[:, 0], x.shape[1]), None, length=x.shape[1] + 1)


def nested(x):
    def outer(total, row):
        inner, _ = firebrick.scan(lambda a, b: ((a + b).tanh(), None), total, row, reverse=True)
        return inner, inner

    return firebrick.scan(outer, x.new_zeros(3), x)


def penalised(function):
    def run(x, *rest):
        (slope,) = torch.autograd.grad(function(x, *rest)[0].square().sum(), x, create_graph=True)
        return slope

    return run


def layer(module, *inputs, call=lambda run, *inputs: run(*inputs)):
    """A case in which the weights are inputs too, so that their gradients are compared."""
    weights = dict(module.named_parameters())

    def function(*given):
        values = {name: x / 3 for name, x in zip(weights, given[len(inputs) :], strict=True)}
        return call(lambda *args: functional_call(module, values, args), *given[: len(inputs)])

    return function, *inputs, *(floats(*each.shape) for each in weights.values())


def packed(run, x, lengths):
    sequences = pack_padded_sequence(x, lengths + 1, batch_first=True, enforce_sorted=False)
    output, state = run(sequences)
    return pad_packed_sequence(output, batch_first=True, total_length=x.shape[1]), state


def stepped(run, x):
    return firebrick.scan(lambda h, row: (run(row, h),) * 2, x.new_zeros(x.shape[1], 4), x)


def ctc(x, targets, durations, counts):
    options = {"zero_infinity": True}
    return F.ctc_loss(x.log_softmax(-1), targets + 1, durations + 1, counts + 1, **options)


QUICK = Ragged(
    {
        "reversed": (lambda x, w: smoothed(x, w, reverse=True), floats(R, T, 4), floats(4, 4)),
        "maybe_no_steps": (
            lambda x: firebrick.scan(lambda a, b: (a * b.tanh(), a), x[0], x[1:]),
            floats(S, R),
        ),
        "two_way_gru": layer(nn.GRU(3, 4, bidirectional=True, batch_first=True), floats(R, T, 3)),
    }
)
SLOW = Ragged(
    {
        "forward": (smoothed, floats(R, T, 4), floats(4, 4)),
        "fixed_length": (smoothed, floats(R, 6, 4), floats(4, 4)),
        "free_width": (smoothed, floats(2, T, S), floats(S, S)),
        "counted": (counted, floats(R, S)),
        "nested": (nested, floats(S, T, 3)),
        "second_order": (penalised(smoothed), floats(R, S, 4), floats(4, 4)),
        "lstm": layer(nn.LSTM(3, 4, 2), floats(T, R, 3)),
        "projected": layer(nn.LSTM(3, 5, proj_size=2, bidirectional=True), floats(T, R, 3)),
        "unbatched": layer(nn.RNN(3, 4, nonlinearity="relu"), floats(T, 3), floats(1, 4)),
        "packed_lstm": layer(
            nn.LSTM(3, 4, bidirectional=True), floats(R, T, 3), integers(R, below=T), call=packed
        ),
        "packed_gru": layer(nn.GRU(3, 4), floats(R, T, 3), integers(R, below=T), call=packed),
        "lstm_cell": layer(nn.LSTMCell(3, 4), floats(R, 3)),
        "rnn_cell": layer(nn.RNNCell(3, 4), floats(R, 3)),
        "gru_cell_in_a_scan": layer(nn.GRUCell(3, 4), floats(T, R, 3), call=stepped),
        "ctc": (
            ctc,
            *(floats(T, R, 6), integers(R, S, below=5), integers(R, below=T), integers(R, below=S)),
        ),
    }
)


@pytest.mark.parametrize("name", QUICK)
def test_loops(name):
    QUICK.check(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_more_loops(name):
    SLOW.check(name)
