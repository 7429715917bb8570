"""The compiled update against torch.optim."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

import firebrick
from firebrick.compile import assembly
from firebrick.compile.planning import layout
from firebrick.runtime import format1
from firebrick.runtime.format.brick import read_brick
from tests.support.compare import (
    assert_same_weights,
    batch,
    compiled,
    eager_step,
    everything,
    mse,
    regressor,
)

OPTIMIZERS = {
    "adamw": lambda p: AdamW(p, lr=1e-2, weight_decay=0.1),
    "adamw amsgrad": lambda p: AdamW(p, lr=1e-2, betas=(0.8, 0.5), amsgrad=True),
    "adamw fused": lambda p: AdamW(p, lr=1e-2, fused=True),
    "adam": lambda p: Adam(p, lr=1e-2, weight_decay=0.1, eps=1e-3),
    "adam amsgrad": lambda p: Adam(p, lr=1e-2, betas=(0.3, 0.6), amsgrad=True),
    "adam maximize": lambda p: Adam(p, lr=1e-3, weight_decay=0.1, maximize=True),
    "adam tensor rate": lambda p: Adam(p, lr=torch.tensor(1e-2), decoupled_weight_decay=True),
    "sgd": lambda p: SGD(p, lr=0.1, weight_decay=0.05),
    "sgd momentum": lambda p: SGD(p, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.05),
    "sgd nesterov": lambda p: SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    "rmsprop": lambda p: RMSprop(p, lr=1e-3, weight_decay=0.05),
    "rmsprop centered": lambda p: RMSprop(p, lr=1e-3, alpha=0.9, centered=True),
    "rmsprop momentum": lambda p: RMSprop(p, lr=1e-3, momentum=0.8, centered=True, maximize=True),
}


def trainable(module, optimizer, clip_norm=None, loss=mse):
    objective = firebrick.Objective(loss, batch(0), optimizer, clip_norm)
    return compiled(firebrick.Recipe(module, train=objective))


def assert_tracks(model, module, optimizer, clip_norm=None, steps=20, before_step=lambda n: None):
    for number in range(steps):
        before_step(number)
        step = model.train_step(*batch(number))
        loss, norm = eager_step(module, optimizer, batch(number), clip_norm)
        assert (step.loss, step.grad_norm) == pytest.approx((loss, norm), rel=1e-4)
        assert not step.skipped
    assert_same_weights(model, module)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(2)
def test_twenty_steps_track_eager(name):
    module = regressor()
    optimizer = OPTIMIZERS[name](module.parameters())
    assert_tracks(trainable(module, optimizer, clip_norm=0.7), module, optimizer, clip_norm=0.7)


@pytest.mark.parametrize("name", ["adamw amsgrad", "sgd momentum", "rmsprop momentum"])
def test_existing_state_is_imported_and_left_alone(name):
    module = regressor()
    optimizer = OPTIMIZERS[name](module.parameters())
    for number in range(5):
        eager_step(module, optimizer, batch(100 + number))
    before = copy.deepcopy(optimizer.state_dict())
    objective = firebrick.Objective(mse, batch(0), optimizer)
    model = compiled(firebrick.Recipe(module, train=objective))
    model.clone().train_step(*batch(0))
    torch.testing.assert_close(optimizer.state_dict(), before, rtol=0, atol=0)
    assert_tracks(model, module, optimizer)


def test_a_layer_unfrozen_late_keeps_its_own_step_count():
    module = regressor()
    optimizer = AdamW(module.parameters(), lr=1e-2)
    module[0].requires_grad_(False)
    for number in range(5):
        eager_step(module, optimizer, batch(100 + number))
    module[0].requires_grad_(True)
    assert_tracks(trainable(module, optimizer), module, optimizer)


def test_groups_have_their_own_hyperparameters_which_can_change():
    module = regressor()
    groups = [
        {"params": [module[0].weight, module[2].weight], "weight_decay": 0.2},
        {"params": [module[0].bias, module[2].bias], "momentum": 0.5, "lr": 0.02},
    ]
    optimizer = SGD(groups, lr=0.1)
    model = trainable(module, optimizer)
    assert [group["params"] for group in model.param_groups] == [
        ["0.weight", "2.weight"],
        ["0.bias", "2.bias"],
    ]

    def schedule(number):
        for first, second in (model.param_groups, optimizer.param_groups):
            first["lr"], second["weight_decay"] = 0.1 / (1 + number), 0.01 * number
            first.update(momentum=0.9 if number > 6 else 0, dampening=0.5)

    assert_tracks(model, module, optimizer, before_step=schedule)


def test_frozen_unused_and_unlisted_parameters_stay_bit_for_bit():
    module = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    module[0].requires_grad_(False)
    module.unused = nn.Parameter(torch.randn(3))
    optimizer = AdamW(
        [*module[0].parameters(), *module[2].parameters(), module.unused], 0.1, weight_decay=1
    )
    model = trainable(module, optimizer)
    before = model.state_dict()
    assert_tracks(model, module, optimizer, steps=3)
    changed = {k for k, v in model.state_dict().items() if not np.array_equal(v, before[k])}
    assert changed == model.gradients(*batch(0)).gradients.keys() == {"2.weight", "2.bias"}


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("accumulating", [False, True])
def test_a_step_with_a_non_finite_gradient_changes_nothing(poison, accumulating):
    module = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))
    model = trainable(module, AdamW(module.parameters()), clip_norm=1.0)
    model.train_step(*batch(0))
    untouched, before = model.clone(), everything(model)
    x, y = batch(1)
    y[2, 1] = poison
    if accumulating:
        model.accumulate(*batch(2))
    step = model.train_step(x, y)
    assert step.skipped and not math.isfinite(step.grad_norm)
    assert everything(model) == before and model.step_count == 1
    assert model.train_step(*batch(3)) == untouched.train_step(*batch(3))
    assert everything(model) == everything(untouched)


def test_a_huge_but_finite_gradient_is_clipped_not_skipped():
    module = regressor()
    model = trainable(module, SGD(module.parameters(), lr=1.0), 0.5, lambda *a: mse(*a) * 1e30)
    before = model.state_dict()
    step = model.train_step(*batch(0))
    moved = [np.sum((after - before[key]) ** 2) for key, after in model.state_dict().items()]
    assert not step.skipped and step.grad_norm > 1e28
    assert math.sqrt(sum(moved)) == pytest.approx(0.5, rel=1e-5)


def test_reset_is_like_a_new_optimizer():
    module = regressor()
    optimizer = AdamW(module.parameters(), lr=1e-2)
    model = trainable(module, optimizer)
    assert_tracks(model, module, optimizer, steps=5)
    model.reset_optimizer()
    assert model.step_count == 0
    assert_tracks(model, module, AdamW(module.parameters(), lr=1e-2), steps=5)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_tensor_over_the_cap_is_updated_across_chunks(threads, monkeypatch, tmp_path):
    for source in (layout, assembly):
        monkeypatch.setattr(source, "CHUNK_SIZE", 1 << 20)
    module = nn.Sequential(nn.Linear(5, 601), nn.Tanh(), nn.Linear(601, 997), nn.Linear(997, 3))
    optimizer = AdamW(module.parameters(), lr=1e-4, eps=1e-4)
    recipe = firebrick.Recipe(module, train=firebrick.Objective(mse, batch(0), optimizer, 0.5))
    compiled(recipe).save(tmp_path / "model.brick")
    assert read_brick(tmp_path / "model.brick").manifest["chunk_size"] < module[2].weight.nbytes
    model = firebrick.load(tmp_path / "model.brick", threads=threads)
    assert_tracks(model, module, optimizer, clip_norm=0.5, steps=3)


def test_float64_parameters_train_in_float64():
    module = regressor().double()
    optimizer = AdamW(module.parameters(), lr=1e-2)
    batches = [[part.double() / 3 for part in batch(number)] for number in range(5)]
    objective = firebrick.Objective(lambda m, x, y: F.l1_loss(m(x), y), batches[0], optimizer)
    model = compiled(firebrick.Recipe(module, train=objective))
    for each in batches:
        model.train_step(*each)
        eager_step(module, optimizer, each, loss=objective.loss)
    assert_same_weights(model, module, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("rate", [math.nan, -1.0, "fast", None])
def test_an_unusable_rate_changes_nothing(rate):
    module = regressor()
    model = trainable(module, AdamW(module.parameters()))
    before = everything(model)
    model.param_groups[0]["lr"] = rate
    with pytest.raises(firebrick.StateError, match="hyperparameters"):
        model.train_step(*batch(0))
    assert everything(model) == before and model.step_count == 0


def test_an_optimizer_that_needs_a_closure_is_refused_by_name():
    module = regressor()
    with pytest.raises(firebrick.UnsupportedError, match="LBFGS"):
        trainable(module, torch.optim.LBFGS(module.parameters()))


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(firebrick.BuildError, match="not in the recipe's model"):
        trainable(regressor(), AdamW(regressor().parameters()))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("adam", [7, 0.3, 1, 0.4, 0.75, 0.25, 2, 0.01, 0.5]),
        ("sgd", [7, 0.3, 0.2, 0.9, 0.85, 0, 1]),
        ("rmsprop", [7, 0.3, 0.2, 0.95, 0.05, 0.01, 0.9]),
    ],
)
def test_coefficients_keep_the_offsets_at_which_released_bricks_read_them(kind, expected):
    group = {"lr": 0.2, "weight_decay": 0.3, "eps": 0.01, "betas": (0.6, 0.75), "alpha": 0.95}
    group |= {"momentum": 0.9, "dampening": 0.15}
    group |= dict.fromkeys(["decoupled_weight_decay", "amsgrad", "nesterov", "centered"], False)
    coefficients = format1.KINDS[kind].rule.from_group(group, 1, 7.0, False)
    assert list(coefficients) == pytest.approx(expected)
