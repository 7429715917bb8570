"""Models in which padding would change the result, over steps of changing size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.passes import chunked_loss
from tests.support.compare import (
    assert_same_weights,
    compiled,
    eager_step,
    everything,
    scratch_size,
)
from tests.support.ragged import Ragged, floats, integers

R, T = Dim("rows", max=12), Dim("length", max=40)
WORDS = 53


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(6, 8, 3, padding=1, bias=False), nn.BatchNorm1d(8)
        self.recurrent = nn.GRU(8, 8, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        states, _ = self.recurrent(self.norm(self.convolution(x.mT)).mT)
        return self.head(torch.cat([states.mean(1), states[:, -1]], 1))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def test_losses_weights_and_buffers_equal_eagers():
    module = Tagger()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    batch = lambda rows, length: (torch.randn(rows, length, 6), torch.randint(3, (rows,)))  # noqa: E731
    free = {0: R, 1: T}, {0: R}
    objective = firebrick.Objective(classify, batch(4, 9), optimizer, dynamic_shapes=free)
    model = compiled(firebrick.Recipe(module, train=objective))
    for sizes in (12, 40), (1, 7), (5, 1), (7, 33), (2, 2), (11, 17):
        given = batch(*sizes)
        loss, _ = eager_step(module, optimizer, given, loss=classify)
        assert model.train_step(*given).loss == pytest.approx(loss, rel=1e-4), sizes
    assert_same_weights(model, module)
    before = everything(model)
    with pytest.raises(firebrick.InputError):  # as in eager, one value has no variance
        model.train_step(*batch(1, 1))
    assert everything(model) == before


def flat(x, head, targets):
    return F.cross_entropy(F.linear(x, head).flatten(0, 1), targets.flatten())


def shifted(x, head, tokens):
    logits = (x @ head.T)[:, :-1].reshape(-1, head.shape[0])
    return F.cross_entropy(logits, tokens[:, 1:].reshape(-1), reduction="sum")


@pytest.mark.parametrize("loss", [flat, shifted])
def test_a_vocabularys_logits_are_taken_in_pieces(loss, monkeypatch):
    losses = Ragged(
        {"loss": (loss, floats(R, T, 5), floats(WORDS, 5), integers(R, T, below=WORDS))}
    )
    whole = scratch_size(losses.recipe)
    monkeypatch.setattr(chunked_loss, "PIECE_BYTES", 0)
    assert scratch_size(losses.recipe) < whole / 2
    losses.check("loss")
