"""A plain step as one call, against the same step taken in stages."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.runtime.model import brick_of
from firebrick.runtime.system.iree import Executor
from firebrick.runtime.training import control
from tests.support.compare import compiled, everything

STEPS = 40


def loss(model, ids, y):
    return F.mse_loss(model(ids), y)


def batch(number):
    generator = np.random.default_rng(number)
    return generator.integers(9, size=6), generator.normal(size=(6, 3)).astype("f4")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """It has a check, buffers, draws, two kinds of rule, a schedule, clipping and an average."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 3))
    rest = [p for p in module.parameters() if p is not module[3].weight]
    optimizers = [torch.optim.AdamW(rest), torch.optim.Adafactor([module[3].weight])]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 0.1, STEPS)
    example = tuple(map(torch.from_numpy, batch(0)))
    options = {"scheduler": scheduler, "total_steps": STEPS, "average_decay": 0.9}
    objective = firebrick.Objective(loss, example, optimizers, 0.5, **options)
    path = tmp_path_factory.mktemp("whole") / "model.brick"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(control, "_TABLE_NUMBERS", 10)  # so that the schedule is read in parts
        compiled(firebrick.Recipe(module, train=objective)).save(path)
        yield path


@pytest.fixture
def calls(monkeypatch):
    """The names of the compiled functions that have been called."""
    names, prepare = [], Executor.prepare

    def counted(executor, function, *arguments):
        invoke, *rest = prepare(executor, function, *arguments)
        return lambda *given: (names.append(function), invoke(*given)), *rest

    monkeypatch.setattr(Executor, "prepare", counted)
    return names


def all_of(model):
    return everything(model), brick_of(model).manifest["progress"]


def test_each_step_is_one_call_with_the_bits_of_its_stages(path, calls):
    whole, staged = firebrick.load(path), firebrick.load(path, rungs=["page"])
    group = whole.param_groups[0]
    for number in range(STEPS + 2):
        ids, y = batch(number)
        y *= math.nan if number in (0, 7) else 1
        for model in whole, staged:
            model.param_groups[1]["lr"] = 0.01 * (1 + number // 4)
            model.clip_norm = 0.5 if number < 20 else None
        calls.clear()
        step = whole.train_step(ids, y)
        assert len(calls) == 1
        np.testing.assert_equal(repr(step), repr(staged.train_step(ids, y)))
        assert step.skipped == (number in (0, 7))
        assert group == staged.param_groups[0] and all_of(whole) == all_of(staged)
    assert whole.step_count == whole.schedule_step == STEPS


def test_a_failed_step_in_a_run_of_like_ones_changes_nothing(path):
    model, untouched = firebrick.load(path), firebrick.load(path)
    for number, fault in enumerate(["index", "shape", "clip", "rate", "coefficient"]):
        for each in [model, untouched] * 3:
            each.train_step(*batch(number))
        (ids, y), group = batch(9), model.param_groups[0]
        ids, y = ids + 9 * (fault == "index"), y[: 6 - (fault == "shape")]
        before = dict(group)
        model.clip_norm = -1 if fault == "clip" else model.clip_norm
        group["lr"] += fault == "rate"
        group["weight_decay"] = math.inf if fault == "coefficient" else group["weight_decay"]
        with pytest.raises(firebrick.FirebrickError):
            model.train_step(ids, y)
        model.clip_norm = 0.5
        group.update(before)
        assert all_of(model) == all_of(untouched)


def test_a_run_of_like_steps_sees_all_that_happens_between_them(path):
    whole, staged = firebrick.load(path), firebrick.load(path, rungs=["page"])
    clones = []

    def lower_the_limit(model):
        model.memory.limit -= 1

    changes = [
        lambda model: clones.append((twin := model.clone(), everything(twin))),
        lambda model: model.load_state_dict({k: v // 2 for k, v in model.state_dict().items()}),
        lambda model: model.reset_optimizer(),
        lambda model: model.accumulate(*batch(50)),
        lambda model: model.param_groups[0].update(amsgrad=True),
        lambda model: model.param_groups[0].update(amsgrad=False, maximize=True),
        lambda model: setattr(model, "schedule_step", 2),
        lambda model: setattr(model, "average_decay", 0.5),
        lambda model: setattr(model, "schedule_step", None),
        lambda model: model.param_groups[0].update(betas=[0.5, 0.6]),
        lambda model: model.param_groups[0]["betas"].__setitem__(0, 0.1),
        lower_the_limit,
    ]
    for change in changes:
        for model in whole, staged:
            change(model)
            for number in range(4):
                model.train_step(*batch(number))
        assert all_of(whole) == all_of(staged)
    assert all(everything(twin) == before for twin, before in clones)
