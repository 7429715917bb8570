import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import firebrick
from firebrick.compile.pipeline import compile_recipe
from tests.support.compare import Functions, compiled

torch.manual_seed(1)


def case(layer, *inputs, call=lambda layer, *inputs: layer(*inputs)):
    """The layer's parameters are inputs too, so that their gradients are compared."""
    names = [name for name, _ in layer.named_parameters()]

    def run(*tensors):
        parameters = dict(zip(names, tensors[len(inputs) :], strict=True))
        return call(lambda *a: functional_call(layer, parameters, a), *tensors[: len(inputs)])

    return run, *inputs, *(p.detach() for p in layer.parameters())


def with_pair(layer, x, h, c):
    return layer(x, (h, c))


def penalty(layer, x):
    (slope,) = torch.autograd.grad(layer(layer(x)[0])[0].sum(), x, create_graph=True)
    return slope.square()


def packed(layer, x, lengths, total_length=None):
    output, last = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, True, -1.0, total_length), last


r = torch.randn
CASES = Functions(
    {
        "lstm": case(nn.LSTM(3, 4, 2, batch_first=True), r(2, 5, 3)),
        "lstm_both_ways": case(
            nn.LSTM(3, 4, bidirectional=True, bias=False),
            *(r(5, 2, 3), r(2, 2, 4), r(2, 2, 4)),
            call=with_pair,
        ),
        "lstm_projected": case(nn.LSTM(3, 4, proj_size=2), r(5, 2, 3)),
        "lstm_unbatched": case(nn.LSTM(3, 4), r(5, 3), r(1, 4), r(1, 4), call=with_pair),
        "lstm_one_step": case(nn.LSTM(3, 4), r(1, 2, 3)),
        "lstm_penalty": case(nn.LSTM(3, 3), r(4, 2, 3), call=penalty),
        "lstm_packed": case(
            nn.LSTM(3, 4, bidirectional=True), r(3, 5, 3), torch.tensor([2, 5, 1]), call=packed
        ),
        "gru": case(nn.GRU(3, 4, bidirectional=True), r(5, 2, 3), r(2, 2, 4)),
        "gru_packed": case(
            nn.GRU(3, 4), r(3, 5, 3), torch.tensor([2, 3, 3]), call=lambda *a: packed(*a, 6)
        ),
        "tanh": case(nn.RNN(3, 4, 2), r(5, 2, 3)),
        "relu": case(nn.RNN(3, 4, nonlinearity="relu", bias=False), r(5, 2, 3), r(1, 2, 4)),
        "lstm_cell": case(nn.LSTMCell(3, 4), r(2, 3), r(2, 4), r(2, 4), call=with_pair),
        "gru_cell": case(nn.GRUCell(3, 4), r(3), r(4)),
        "rnn_cell": case(nn.RNNCell(3, 4), r(2, 3), r(2, 4)),
    }
)


@pytest.mark.parametrize("name", list(CASES))
def test_values_and_gradients_match_eager(name):
    CASES.check(name)


def test_packed_lengths_are_inputs():
    function, (x, _, *parameters) = CASES.cases["lstm_packed"]
    x, lengths = x.clone(), torch.tensor([4, 3, 5])
    x[0, 4:] = torch.nan
    actual = CASES.model.methods["lstm_packed"](x, lengths, *parameters)
    torch.testing.assert_close(list(map(torch.tensor, actual)), function(x, lengths, *parameters))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([2, 4, 1], "Give it total_length"), ([0, 5, 1], "from 1 to 5"), ([6, 5, 1], "from 1 to 5")],
)
def test_packed_lengths_are_checked(lengths, message):
    x, _, *parameters = CASES.cases["lstm_packed"][1]
    with pytest.raises(firebrick.InputError, match=message):
        CASES.model.methods["lstm_packed"](x, torch.tensor(lengths), *parameters)


@pytest.mark.parametrize(
    "use",
    [lambda p: p.data.sum(), lambda p: torch.relu(p.data), lambda p: p.batch_sizes.size(0)],
)
def test_the_inside_of_a_packed_sequence_is_refused(use):
    inputs = r(5, 2, 3), torch.tensor([5, 2])
    run = firebrick.Method(lambda _, *inputs: use(pack_padded_sequence(*inputs)), inputs)
    with pytest.raises(firebrick.UnsupportedError, match=r"PackedSequence.*with a mask"):
        compiled(firebrick.Recipe(nn.Identity(), methods={"run": run}))


@pytest.mark.slow
def test_dropout_between_layers_draws_as_in_eager(tmp_path):
    def loss(layer, x, lengths):
        whole, _ = layer(x)
        (padded, _), _ = packed(layer, x, lengths)
        return (whole * nn.functional.dropout(padded)).sum()

    layer = nn.RNN(3, 4, 2, batch_first=True, dropout=0.5)
    batch = r(3, 5, 3), torch.tensor([2, 5, 3])
    objective = firebrick.Objective(loss, batch, torch.optim.SGD(layer.parameters(), lr=0.1))
    recipe = firebrick.Recipe(layer, train=objective)
    path = firebrick.build(recipe, tmp_path / "model.brick", check=False)
    assert firebrick.verify(path, recipe).ok


def test_the_module_does_not_grow_with_the_length():
    def size(length):
        recipe = firebrick.Recipe(nn.LSTM(3, 4), (torch.ones(length, 2, 3),))
        return sum(module.size for module in compile_recipe(recipe, ["cpu"]).attachments.values())

    assert size(100_000) < 1.5 * size(100)
