"""Accumulated batches against one large batch in torch, and calls that fail on the way."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.runtime.errors import SpillError
from firebrick.runtime.model import session_of
from firebrick.runtime.training.control import MOST_SKIPPED
from firebrick.runtime.training.optimizer import Optimizer
from tests.support.cli import refusal, report
from tests.support.compare import assert_same_weights, batch, compiled, eager_step, everything, mse

IGNORED = -100


def entropy(model, x, y):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten())


def masked(model, x, y):
    """The same, but that with no labels its gradient is 0 / 0 too."""
    losses = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none")
    return (losses * (y != IGNORED).flatten()).sum() / (y != IGNORED).sum()


def tagged(*counts):
    """A row for each count of labels."""
    generator = torch.Generator().manual_seed(sum(counts))
    x = torch.randn(len(counts), 6, 5, generator=generator)
    return x, torch.where(
        torch.arange(6) < torch.tensor(counts)[:, None], x.argmax(-1) % 3, IGNORED
    )


def optimizer_for(module):
    return torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    module, one, two = nn.Linear(5, 3), tagged(6), tagged(6, 6)
    objectives = {
        "weighed": firebrick.Objective(
            masked,
            one,
            optimizer_for(module),
            batch_weight=lambda x, y: (y != IGNORED).sum(),
        ),
        "plain": firebrick.Objective(entropy, firebrick.Shapes(two, one), optimizer_for(module)),
        "masked": firebrick.Objective(masked, two, optimizer_for(module)),
    }
    path = tmp_path_factory.mktemp("tagger") / "model.brick"
    compiled(firebrick.Recipe(module, train=objectives)).save(path)
    return path, module


def rows_of(x, y):
    return list(zip(x.split(1), y.split(1), strict=True))


@pytest.mark.parametrize("rungs", [[], ["page"]])
@pytest.mark.parametrize("counts", [(1, 6, 3, 2), (0, 5, 0, 1), (4, 2, 1, 0)])
def test_four_batches_of_one_row_equal_one_of_four(tagger, counts, rungs):
    model, module = firebrick.load(tagger[0], rungs=rungs), copy.deepcopy(tagger[1])
    trainer, optimizer = model.objectives["weighed"], optimizer_for(module)
    *rows, last = rows_of(*tagged(*counts))
    for row in *rows, last:
        trainer.accumulate(*row)
    step = trainer.apply_gradients(0.25)
    expected = eager_step(module, optimizer, tagged(*counts), loss=entropy)
    assert (step.loss, step.grad_norm) == pytest.approx(expected, rel=1e-5)
    for row in rows:
        trainer.accumulate(*row)
    step = trainer.train_step(*last)
    expected = eager_step(module, optimizer, tagged(*counts), loss=lambda *a: 4 * entropy(*a))
    assert (step.loss, step.grad_norm) == pytest.approx(expected, rel=1e-5)
    assert_same_weights(model, module)


def test_the_weights_of_waiting_batches_are_saved(tagger, tmp_path):
    model, rows = firebrick.load(tagger[0]), rows_of(*tagged(1, 6, 3))
    for row in rows[:2]:
        model.objectives["weighed"].accumulate(*row)
    model.save_state(tmp_path / "state")
    resumed = firebrick.load(tagger[0], state=tmp_path / "state")
    first, second = (each.objectives["weighed"].train_step(*rows[2]) for each in (model, resumed))
    assert first == second and everything(model) == everything(resumed)


def train(tagger, objective, data, *flags, run=report):
    np.savez("data.npz", x=data[0], y=data[1])
    flags = "--objective", objective, "--no-shuffle", "--validation=data.npz", *flags
    return run("train", tagger[0], "data.npz", "-o", "out.brick", *flags)


@pytest.mark.parametrize(
    ("objective", "counts"),
    [
        ("weighed", (1, 0, 6, 2)),
        ("plain", (6, 6, 6, 6, 6)),  # in batches of 2, 2 and 1
        ("plain", (6, 6, 0, 0, 6, 6)),
        ("plain", (6, 6, 6, 6, 0)),
    ],
)
def test_the_command_accumulates_like_one_batch(tagger, objective, counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (epoch,) = train(tagger, objective, data := tagged(*counts), "--accumulate=4")["epochs"]
    module = copy.deepcopy(tagger[1])
    loss, _ = eager_step(module, optimizer_for(module), data, loss=entropy)
    assert_same_weights(firebrick.load("out.brick"), module)
    expected = loss, entropy(module, *data).item()
    assert (epoch["loss"], epoch["validation_loss"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("objective", ["plain", "masked"])
def test_validation_leaves_out_a_mean_of_nothing_and_no_other_nan(
    tagger, objective, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    x, y = tagged(6, 6, 0, 0, 6, 6, 6)
    (epoch,) = train(tagger, objective, (x, y), "--lr=0")["epochs"]
    assert epoch["validation_loss"] == pytest.approx(entropy(tagger[1], x, y).item(), rel=1e-5)
    for row in (4, 5):
        spoilt = x.index_fill(0, torch.tensor(row), math.nan)
        assert train(tagger, objective, (spoilt, y))["epochs"][0]["validation_loss"] is None


def test_a_run_without_one_label_fails(tagger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "all ignored" in train(tagger, "plain", tagged(0, 0, 0), run=refusal)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A step changes its weights, moments, batch statistics and random stream."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 3))
    objective = firebrick.Objective(mse, batch(0), optimizer_for(module))
    path = tmp_path_factory.mktemp("noisy") / "model.brick"
    compiled(firebrick.Recipe(module, train=objective)).save(path)
    return path


@pytest.mark.parametrize("rungs", [[], ["page"]])
def test_waiting_batches_go_with_files_and_clones(noisy, rungs, tmp_path):
    model = firebrick.load(noisy, rungs=rungs)
    for number in range(2):
        model.accumulate(*batch(number))
    model.save(tmp_path / "model.brick")
    model.save_state(tmp_path / "state")
    others = [firebrick.load(tmp_path / "model.brick"), model.clone()]
    others += [firebrick.load(noisy, state=tmp_path / "state")]
    step = model.train_step(*batch(2))
    for other in others:
        other.accumulate(*batch(2))
        assert other.apply_gradients() == step and everything(other) == everything(model)


def test_a_step_that_raises_leaves_the_waiting_batches(noisy, monkeypatch):
    def no_room(*_):
        raise SpillError("The disk is full.")

    model = firebrick.load(noisy)
    model.accumulate(*batch(0))
    untouched = model.clone()
    for spoil in (
        lambda patch: patch.setitem(model.param_groups[0], "lr", -1),
        lambda patch: patch.setattr(model, "clip_norm", -1),
        lambda patch: patch.setattr(Optimizer, "update", no_room),
    ):
        with monkeypatch.context() as patch:
            spoil(patch)
            for call in (lambda: model.train_step(*batch(1)), model.apply_gradients):
                with pytest.raises((firebrick.StateError, SpillError)):
                    call()
    for scale in (0, math.inf, math.nan, "half", None):
        with pytest.raises(firebrick.InputError, match="positive number"):
            model.apply_gradients(scale)
    assert model.train_step(*batch(2)) == untouched.train_step(*batch(2))
    assert everything(model) == everything(untouched)


@pytest.mark.parametrize("way", ["whole", "accumulated", "two-pass", "reloaded"])
def test_training_that_never_updates_raises(noisy, way, tmp_path):
    model = firebrick.load(noisy, optimizer_in_backward="two-pass" if way == "two-pass" else None)
    x, y = batch(0)

    def bad_step():
        if way == "accumulated":
            model.accumulate(x, y)
        return model.train_step(x, y * math.nan)

    for _ in range(2):  # one update starts the count again
        assert not model.train_step(x, y).skipped
        assert all(bad_step().skipped for _ in range(MOST_SKIPPED - 1))
    if way == "reloaded":
        model.save_state(tmp_path / "state")
        model = firebrick.load(noisy, state=tmp_path / "state")
    before, counter = everything(model), session_of(model).counter
    with pytest.raises(firebrick.StateError, match=f"{MOST_SKIPPED} steps in a row"):
        bad_step()
    assert everything(model) == before
    assert session_of(model).counter == counter + (way == "accumulated")
    assert not model.train_step(x, y).skipped


class Probe(nn.Module):
    """A trained head on four kinds of fixed tensor, of which `other` has other values."""

    def __init__(self, other=None):
        super().__init__()

        def values(kind):
            return torch.full((5,), 2.0 if kind == other else 1.0) + torch.arange(5) * len(kind)

        self.head, self.constant = nn.Linear(5, 3), values("constant")
        self.frozen = nn.Parameter(values("frozen"), requires_grad=False)
        self.register_buffer("listed", values("listed"))
        self.register_buffer("hidden", values("hidden"), persistent=False)

    def forward(self, x):
        return self.head(x * self.frozen + self.listed - self.hidden * self.constant)


def test_a_state_file_loads_only_onto_its_own_fixed_tensors(tmp_path):
    def built(other=None, rows=8):
        module = Probe(other)
        objective = firebrick.Objective(mse, batch(0, rows), optimizer_for(module))
        compiled(firebrick.Recipe(module, train=objective)).save(tmp_path / "model.brick")
        return tmp_path / "model.brick"

    model = firebrick.load(built())
    model.train_step(*batch(0))
    model.save_state(state := tmp_path / "state")
    assert everything(firebrick.load(built(rows=2), state=state)) == everything(model)
    for kind in ("frozen", "listed", "hidden", "constant"):
        with pytest.raises(firebrick.StateError, match=f"other frozen weights.*differ in.*{kind}"):
            firebrick.load(built(kind), state=state)
