import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from tests.support.compare import Functions, compiled

torch.manual_seed(1)
SCORES = torch.randn(7, 4, 5).log_softmax(-1)
TARGETS = torch.tensor([[1, 1, 2], [3, 4, -1], [2, -100, -100], [9, 9, 9]])
DURATIONS, COUNTS = torch.tensor([7, 5, 1, 3]), torch.tensor([3, 2, 1, 0])
JOINED = torch.tensor([1, 1, 2, 3, 4, 2])
USUAL = SCORES, TARGETS, DURATIONS, COUNTS
each = partial(F.ctc_loss, reduction="none")

CASES = Functions(
    {
        "each": (each, *USUAL),
        "mean": (nn.CTCLoss(zero_infinity=True), *USUAL),
        "joined": (partial(F.ctc_loss, reduction="sum"), SCORES, JOINED, DURATIONS, COUNTS),
        "lists": (
            lambda x, y: F.ctc_loss(x, y, [7, 5, 1, 3], (3, 2, 1, 0), blank=4),
            *(SCORES.double(), (JOINED - 1).int()),
        ),
        "unbatched": (each, SCORES[:, 0], JOINED[:3], torch.tensor(6), torch.tensor(3)),
    }
)


@pytest.mark.parametrize("name", list(CASES))
def test_loss_and_gradient_match_eager(name):
    CASES.check(name)


def check_with(name, *inputs):
    actual = [torch.from_numpy(array) for array in CASES.model.methods[name](*inputs)]
    expected = CASES.cases[name][0](*inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", ["each", "mean"])
def test_lengths_and_labels_are_inputs(name):
    """Among them are impossible alignments, empty inputs and blanks as labels."""
    for _ in range(100):
        scores = torch.randn(7, 4, 5).log_softmax(-1)
        check_with(
            name, scores, torch.randint(5, (4, 3)), *(torch.randint(n, (4,)) for n in (8, 4))
        )


def test_joined_targets_split_where_the_lengths_say():
    for counts in ([0, 6, 0, 0], [1, 1, 1, 3], [0, 0, 2, 4]):
        check_with("joined", SCORES, JOINED, torch.tensor([7, 7, 4, 6]), torch.tensor(counts))


def test_a_class_of_probability_zero():
    check_with("each", SCORES.index_fill(2, torch.tensor([4]), -math.inf), *USUAL[1:])


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("each", 2, [8, 5, 1, 3], "input_lengths must be from 0 to 7"),
        ("each", 3, [4, 2, 1, 0], "target_lengths must be from 0 to 3"),
        ("each", 3, [3, 2, 1, -1], "target_lengths must be from 0 to 3"),
        ("each", 3, [3, 2, 1, 1], "index is out of range"),
        ("joined", 3, [3, 2, 0, 0], "must add up to 6"),
    ],
)
def test_bad_lengths_and_labels_raise(name, position, value, message):
    inputs = list(CASES.cases[name][1])
    inputs[position] = torch.tensor(value)
    with pytest.raises(firebrick.InputError, match=message):
        CASES.model.methods[name](*inputs)


def test_a_second_derivative_is_refused():
    def penalty(_, scores):
        with torch.enable_grad():
            scores = scores.detach().requires_grad_()
            loss = F.ctc_loss(scores, *USUAL[1:])
            (slope,) = torch.autograd.grad(loss, scores, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), scores)

    methods = {"penalty": firebrick.Method(penalty, (SCORES,))}
    with pytest.raises(firebrick.UnsupportedError, match="no second derivative"):
        compiled(firebrick.Recipe(nn.Identity(), methods=methods))


@pytest.mark.slow
def test_verify_never_takes_padding_for_a_label(tmp_path):
    def loss(layer, x, *rest):
        return F.ctc_loss(layer(x)[0].log_softmax(-1), *rest)

    layer = nn.utils.parametrizations.weight_norm(nn.GRU(5, 5), "weight_hh_l0")
    objective = firebrick.Objective(loss, USUAL, torch.optim.SGD(layer.parameters(), lr=0.1))
    recipe = firebrick.Recipe(layer, train=objective)
    path = firebrick.build(recipe, tmp_path / "model.brick", check=False)
    assert firebrick.verify(path, recipe).ok
