"""Built-in schedules against the schedulers themselves, and what is added to an optimizer."""

import copy
import functools
import gc
import itertools
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler, swa_utils
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import firebrick
from firebrick.export.schedulers import tabulate
from tests.support.cli import refusal, report
from tests.support.compare import assert_same_weights, batch, compiled, eager_step, everything, mse

pytestmark = pytest.mark.filterwarnings(r"ignore:.*`optimizer\.step\(\)`")

STEPS = 12
TORCH = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, [lambda n: n / 9, lambda n: 0.8**n]),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda n: 1 - 1 / (n + 2)),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 3, 0.5),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 7, 7], 0.5),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o, 0.25, 7),
    "LinearLR": lambda o: lr_scheduler.LinearLR(o, 0.1, 1.0, 8),
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "PolynomialLR": lambda o: lr_scheduler.PolynomialLR(o, 14, 2.0),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 7, 1e-3),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3, mode="triangular2"),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.03], total_steps=17),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=7), lr_scheduler.ExponentialLR(o, 0.7)], [7]
    ),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o, 0.5, 7), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01, 8),
}
TRANSFORMERS = {
    "linear": {},
    "cosine": {},
    "cosine_with_restarts": {"num_cycles": 2},
    "polynomial": {"power": 2.0},
    "constant": {},
    "constant_with_warmup": {},
    "inverse_sqrt": {},
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2},
    "warmup_stable_decay": {"num_decay_steps": 6},
}


def from_transformers(name, optimizer):
    from transformers import get_scheduler

    return get_scheduler(name, optimizer, 3, 15, TRANSFORMERS.get(name))


def parts(make, kind=AdamW, lr=0.05):
    module = nn.Linear(5, 3)
    optimizer = kind([{"params": [module.weight]}, {"params": [module.bias], "lr": 0.02}], lr=lr)
    return module, optimizer, make(optimizer)


def recipe_of(module, optimizer, scheduler=None, total_steps=None, **options):
    objective = firebrick.Objective(
        mse, batch(0), optimizer, scheduler=scheduler, total_steps=total_steps, **options
    )
    return firebrick.Recipe(module, train=objective)


def settings(groups):
    return [(float(group["lr"]), group.get("betas"), group.get("momentum")) for group in groups]


def assert_follows(make, path, *, earlier=0, interval=1, **options):
    """For `earlier` steps in torch, then in a brick that is saved and loaded on the way."""
    module, optimizer, scheduler = parts(make, **options)
    for number in range(earlier):
        eager_step(module, optimizer, batch(100 + number))
        scheduler.step()
    model = compiled(recipe_of(module, optimizer, scheduler, STEPS, scheduler_interval=interval))
    for done in range(1, STEPS + 3):
        assert settings(model.param_groups) == settings(optimizer.param_groups)
        model.train_step(*batch(done))
        eager_step(module, optimizer, batch(done))
        if done % interval == 0 and done < STEPS:
            scheduler.step()
        if done == 5:
            model.save(path / "model.brick")
            model = firebrick.load(path / "model.brick", threads=1)
    assert (model.schedule_step, model.is_scheduled) == (STEPS, False)
    assert_same_weights(model, module)


def test_every_scheduler_of_torch_is_tried():
    assert set(lr_scheduler.__all__) - set(TORCH) == {"LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.parametrize("name", TORCH)
@pytest.mark.sampled(2)
def test_a_resumed_scheduler_of_torch(name, tmp_path):
    assert_follows(TORCH[name], tmp_path, earlier=5)


@pytest.mark.slow
@pytest.mark.parametrize("name", TORCH)
def test_a_new_scheduler_of_torch(name, tmp_path):
    assert_follows(TORCH[name], tmp_path, kind=functools.partial(SGD, momentum=0.5))


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, 5])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_scheduler_of_transformers(name, earlier, tmp_path):
    assert_follows(functools.partial(from_transformers, name), tmp_path, earlier=earlier)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reduce_lr_on_plateau", "greedy"])
def test_a_scheduler_of_transformers_that_watches_the_loss_is_refused(name):
    module, optimizer, scheduler = parts(functools.partial(from_transformers, name))
    for given in [(), (scheduler, STEPS)]:
        with pytest.raises(firebrick.BuildError, match='"manual"'):
            compiled(recipe_of(module, optimizer, *given))


def test_an_interval_and_a_rate_that_is_a_tensor(tmp_path):
    assert_follows(TORCH["ExponentialLR"], tmp_path, interval=4, lr=torch.tensor(0.05))


def test_a_scheduler_restored_from_a_checkpoint_goes_on_where_it_was():
    _, optimizer, scheduler = parts(TORCH["SequentialLR"])
    for _ in range(5):
        scheduler.step()
    module, restored, again = parts(TORCH["SequentialLR"])
    restored.load_state_dict(optimizer.state_dict())
    again.load_state_dict(scheduler.state_dict())
    for row in tabulate(recipe_of(module, restored, again, STEPS).train, module).values:
        assert row.tolist() == scheduler.get_last_lr()
        scheduler.step()


def test_one_cycle_ends_at_its_own_last_step():
    module, optimizer, scheduler = parts(TORCH["OneCycleLR"])
    assert len(tabulate(recipe_of(module, optimizer, scheduler, 1000).train, module).values) == 17


@pytest.fixture(scope="module")
def warming(tmp_path_factory):
    """A checked brick whose first rate is 0, and the rate of its first group at each step."""
    torch.manual_seed(0)
    module, optimizer, scheduler = parts(lambda o: lr_scheduler.LambdaLR(o, lambda n: n / 10))
    before = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
    path = tmp_path_factory.mktemp("warming") / "model.brick"
    firebrick.build(recipe := recipe_of(module, optimizer, scheduler, STEPS), path)
    assert (optimizer.state_dict(), scheduler.state_dict()) == before
    return path, [0.05 * (number / 10) for number in range(STEPS)], recipe


def trained(model, steps):
    for number in range(steps):
        model.train_step(*batch(number))
    return model


def test_a_warm_up_from_zero_is_verified(warming):
    path, _, recipe = warming
    assert report("inspect", path)["verification"] == "verified"
    assert firebrick.verify(path, recipe).ok
    other = recipe_of(recipe.model, recipe.train.optimizer, recipe.train.scheduler, STEPS + 1)
    assert not firebrick.verify(path, other).ok


def test_only_updates_move_the_schedule(warming):
    path, rates, _ = warming
    model, (x, y) = trained(firebrick.load(path), 2), batch(0)
    assert model.train_step(x * math.nan, y).skipped
    for call in (model.accumulate, model.accumulate, model.evaluate, model.gradients):
        call(x, y)
    model.reset_optimizer()
    assert (model.schedule_step, model.param_groups[0]["lr"]) == (2, rates[2])
    model.apply_gradients(0.5)
    assert (model.schedule_step, model.param_groups[0]["lr"]) == (3, rates[3])


def test_the_position_goes_with_state_files_clones_and_other_targets(warming, tmp_path):
    path, _, _ = warming
    model = trained(firebrick.load(path), 4)
    model.save_state(tmp_path / "state")
    model.save(tmp_path / "saved.brick")
    again = firebrick.build(tmp_path / "saved.brick", tmp_path / "again.brick", check=False)
    others = [model.clone(), firebrick.load(path, state=tmp_path / "state"), firebrick.load(again)]
    expected = everything(trained(model, 4))
    assert all(everything(trained(each, 4)) == expected for each in others)


def test_a_rate_set_by_hand_is_never_overwritten(warming, tmp_path):
    path, rates, _ = warming
    model = trained(firebrick.load(path), 2)
    before, model.param_groups[0]["lr"] = everything(model), 0.5
    with pytest.raises(firebrick.StateError, match="schedule_step = None"):
        model.train_step(*batch(0))
    assert everything(model) == before
    model.schedule_step = 7
    assert trained(model, 1).param_groups[0]["lr"] == rates[8]
    model.schedule_step, model.param_groups[0]["lr"] = None, 0.5
    model.save_state(tmp_path / "state")
    model = firebrick.load(path, state=tmp_path / "state")
    assert trained(model, 2).param_groups[0]["lr"] == 0.5
    with pytest.raises(firebrick.InputError, match="schedule_step is -1"):
        model.schedule_step = -1


def test_the_command_follows_the_bricks_schedule(warming, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = map(np.concatenate, zip(*map(batch, range(6)), strict=True))
    np.savez("data.npz", x=x, y=y)
    words = ["train", warming[0], "data.npz", "--no-shuffle", "-o"]
    assert "its own schedule" in refusal(*words, "out.brick", "--warmup=2")
    report(*words, "half.brick", "--steps=3")
    report("train", "half.brick", "data.npz", "-o", "out.brick", "--resume", "--steps=6")
    expected = trained(firebrick.load(warming[0]), 6)
    assert everything(firebrick.load("out.brick")) == everything(expected)
    schedule = report("inspect", "out.brick")["objectives"]["train"]["schedule"]
    assert schedule == {"step": 6, "steps": STEPS}


def test_a_manual_schedule_starts_at_the_present_rate(warming, tmp_path):
    module, optimizer, scheduler = parts(TORCH["ExponentialLR"])
    scheduler.step()
    with warnings.catch_warnings(action="error"):
        model = compiled(recipe_of(module, optimizer, "manual"))
    assert [group["lr"] for group in trained(model, 2).param_groups] == scheduler.get_last_lr()
    assert model.schedule_step is None
    model.save_state(tmp_path / "state")
    with pytest.raises(firebrick.StateError, match="without a schedule"):
        firebrick.load(warming[0], state=tmp_path / "state")


class HalvingScheduler:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.param_groups[0]["lr"] /= 2


@pytest.mark.parametrize(
    "make", [TORCH["StepLR"], lr_scheduler.ReduceLROnPlateau, HalvingScheduler]
)
def test_a_scheduler_that_was_not_handed_over_is_refused(make):
    module, optimizer, _scheduler = parts(make)
    with pytest.raises(firebrick.UnsupportedError, match='scheduler="manual"'):
        compiled(recipe_of(module, optimizer))


def test_a_second_scheduler_is_refused_while_it_lives():
    module, optimizer, first = parts(TORCH["StepLR"])
    recipe = recipe_of(module, optimizer, TORCH["LinearLR"](optimizer), STEPS)
    with pytest.raises(firebrick.UnsupportedError, match="also has a StepLR"):
        compiled(recipe)
    del first
    gc.collect()
    assert compiled(recipe).is_scheduled


def test_schedules_that_cannot_be_tabulated_are_refused():
    calls = itertools.count(1)
    for factor, message in [
        (lambda n: 1 - n / 5, "at step 6"),
        (lambda n: [1.0, 0.5][n], "call number 2"),
        (lambda n: 1 / next(calls), "other values each time"),
    ]:
        made = parts(functools.partial(lr_scheduler.LambdaLR, lr_lambda=factor))
        with pytest.raises(firebrick.BuildError, match=message):
            compiled(recipe_of(*made, STEPS))
    module, optimizer, scheduler = parts(TORCH["StepLR"])
    for arguments, message in [
        ((optimizer, scheduler), "needs total_steps"),
        ((optimizer, scheduler, 0), "from 1 up"),
        ((optimizer, "manual", STEPS), "need a torch scheduler"),
        ((SGD(module.parameters()), scheduler, STEPS), "another optimizer"),
    ]:
        with pytest.raises(firebrick.BuildError, match=message):
            compiled(recipe_of(module, *arguments))


def disguised(step):
    @functools.wraps(step)
    def clipping(*args):
        step(*args)

    return clipping


CHANGES = {
    "on the object": lambda o, patch: patch.setattr(o, "step", disguised(o.step)),
    "on the class": lambda o, patch: patch.setattr(SGD, "step", disguised(SGD.step)),
    "under no_grad": lambda o, patch: patch.setattr(o, "step", torch.no_grad()(disguised(o.step))),
    "a partial": lambda o, patch: patch.setattr(o, "step", functools.partial(disguised(o.step))),
    "another's": lambda o, patch: patch.setattr(o, "step", SGD([torch.ones(1)]).step),
    "zero_grad": lambda o, patch: patch.setattr(o, "zero_grad", lambda: None),
    "pre-hook": lambda o, patch: o.register_step_pre_hook(print),
    "post-hook": lambda o, patch: o.register_step_post_hook(print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_step_is_refused(change, monkeypatch):
    module, optimizer, _ = parts(lambda o: CHANGES[change](o, monkeypatch), SGD)
    with pytest.raises(firebrick.UnsupportedError, match=r"replaced|hooks"):
        compiled(recipe_of(module, optimizer))


def test_a_changed_step_is_refused_under_a_schedulers_wrapper(monkeypatch):
    _, optimizer, _ = made = parts(TORCH["StepLR"], SGD)
    monkeypatch.setattr(optimizer, "step", disguised(optimizer.step))
    with pytest.raises(firebrick.UnsupportedError, match="replaced"):
        compiled(recipe_of(*made, STEPS))


@pytest.mark.parametrize(
    "register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook]
)
def test_a_global_hook_is_refused(register):
    with register(print), pytest.raises(firebrick.UnsupportedError, match="print is a global"):
        compiled(recipe_of(*parts(lambda _: None)))
