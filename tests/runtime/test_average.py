"""The moving average of the weights, against torch's AveragedModel."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import firebrick
from firebrick.runtime.model import session_of
from firebrick.runtime.training.control import AVERAGE_DECAY
from firebrick.runtime.training.objective_state import ObjectiveState
from tests.support.cli import refusal, report
from tests.support.compare import (
    assert_same_weights,
    batch,
    compiled,
    eager_step,
    everything,
    mse,
    regressor,
)

DECAY = 0.8


def recipe(decay=DECAY):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(5, 5), regressor(), nn.BatchNorm1d(3, affine=False))
    net[0].requires_grad_(False)
    # A bias under a batch norm has a gradient of rounding noise, which Adam would blow up.
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    objective = firebrick.Objective(mse, batch(0), optimizer, 1.0, average_decay=decay)
    return firebrick.Recipe(net, batch(0)[:1], objective)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return firebrick.build(recipe(), tmp_path_factory.mktemp("average") / "model.brick")


def trained(model, steps, first=0):
    for number in range(first, first + steps):
        model.train_step(*batch(number))
    return model


def torch_average(steps):
    made = recipe()
    average = AveragedModel(made.model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    for number in range(steps):
        eager_step(made.model, made.train.optimizer, batch(number), 1.0)
        average.update_parameters(made.model)
    return made.model, average.module.eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rungs": ["page"]},
        {"optimizer_in_backward": "two-pass"},
        {"rungs": ["page"], "optimizer_in_backward": "two-pass"},
    ],
    ids=str,
)
def test_it_equals_torchs(path, options):
    model, (net, average) = trained(firebrick.load(path, **options), 6), torch_average(6)
    assert_same_weights(model.averaged(), average)
    x = batch(9)[0]
    np.testing.assert_allclose(model.averaged().predict(x), average(x).detach(), atol=1e-5)
    assert_same_weights(model, net)
    assert np.abs(model.predict(x) - model.averaged().predict(x)).max() > 1e-2


def test_only_applied_updates_count(path):
    model, (x, y) = firebrick.load(path), batch(0)
    assert_same_weights(model.averaged(), recipe().model)
    for number in range(3):
        assert model.train_step(x, y * torch.nan).skipped
        model.accumulate(*batch(number))
        model.apply_gradients()
    assert_same_weights(model.averaged(), torch_average(3)[1])


@pytest.mark.filterwarnings("ignore:The .*-moments rung")
@pytest.mark.parametrize("rung", ["bf16-moments", "int8-moments"])
def test_the_lossy_rungs_do_not_round_it(path, rung):
    model, name = firebrick.load(path, rungs=[rung]), "1.0.weight"
    expected = trained(model, 1).state_dict()[name]
    for number in range(1, 5):
        expected = DECAY * expected + (1 - DECAY) * trained(model, 1, number).state_dict()[name]
    np.testing.assert_allclose(model.averaged().state_dict()[name], expected, atol=2e-7)


def test_the_plan_counts_it(path):
    model = trained(firebrick.load(path), 1)
    state = session_of(model).state
    assert {key[1] for key in state.moments()} == {"momentum_buffer", "average"}
    assert all(state.reserved[key] == store.size for key, store in state.moments().items())


def test_training_resumes_bit_for_bit_with_a_changed_decay(path, tmp_path):
    model = trained(firebrick.load(path), 2)
    model.objectives["train"].average_decay = 0.5
    model.save(whole := tmp_path / "saved.brick")
    model.save_state(state := tmp_path / "state.safetensors")
    others = [model.clone(), firebrick.load(whole), firebrick.load(path, state=state)]
    assert everything(others[1].averaged()) == everything(model.averaged())
    expected = everything(trained(model, 3, 2))
    assert expected != everything(trained(firebrick.load(path), 5))
    for other in others:
        assert everything(trained(other, 3, 2)) == expected


def test_the_averaged_model_and_its_source_never_change_each_other(path):
    model = trained(firebrick.load(path), 3)
    average, ours = model.averaged(), everything(model)
    theirs = everything(average)
    session_of(average).budget.page_out_others(session_of(average).state)
    assert (everything(model), everything(average)) == (ours, theirs)
    trained(model, 2, 3)
    assert everything(average) == theirs
    trained(model.averaged(), 2)
    assert_same_weights(model.averaged(), torch_average(5)[1])


def test_a_new_optimizer_starts_a_new_average(path):
    (model := trained(firebrick.load(path), 3)).reset_optimizer()
    weights = trained(model, 1).state_dict()
    np.testing.assert_equal(model.averaged().state_dict(), weights)


def test_verify_finds_a_wrong_average_and_another_decay(path, monkeypatch):
    assert "average" in {each.kind for each in firebrick.verify(path, recipe()).comparisons}
    (failure,) = firebrick.verify(path, recipe(0.9)).failures
    assert failure.name == "average_decay of train"
    push = ObjectiveState.push

    def push_another_decay(objective):
        push(objective)
        objective.block[AVERAGE_DECAY] = 0.79

    monkeypatch.setattr(ObjectiveState, "push", push_another_decay)
    found = firebrick.verify(path, recipe())
    assert {each.kind for each in found.failures} == {"average"}
    assert found.finding.blame == "optimizer"


def test_the_command_line_serves_and_exports_it(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := trained(firebrick.load(path), 4)).save("tuned.brick")
    np.save("x.npy", x := batch(9)[0].numpy())
    report("predict", "tuned.brick", "x.npy", "-o", "y.npy", "--average")
    np.testing.assert_array_equal(np.load("y.npy"), model.averaged().predict(x))
    report("export", "tuned.brick", "-o", "average.safetensors", "--average")
    np.testing.assert_equal(load_file("average.safetensors"), model.averaged().state_dict())
    assert report("inspect", "tuned.brick")["objectives"]["train"]["average_decay"] == DECAY
    assert "Only a brick" in refusal("export", "zoo:nbeats", "-o", "x.onnx", "--average")


def test_what_cannot_be_averaged_is_refused(path):
    for decay in (-0.1, 1.5, float("nan"), "0.9"):
        with pytest.raises(firebrick.BuildError, match="average_decay is"):
            recipe(decay)
    with pytest.raises(firebrick.StateError, match="from 0 to 1"):
        firebrick.load(path).objectives["train"].average_decay = 2
    made = recipe()
    with pytest.raises(firebrick.UnsupportedError, match="each keep an average of"):
        compiled(replace(made, train={"a": made.train, "b": made.train}))
    plain = compiled(recipe(None))
    with pytest.raises(firebrick.BrickError, match="keeps no moving average"):
        plain.averaged()
    with pytest.raises(firebrick.BrickError, match="keeps no average"):
        plain.objectives["train"].average_decay = 0.9


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"quantize": "qat"}], ids=str)
def test_it_averages_the_float32_weights_in_other_precisions(options, tmp_path):
    net = nn.Sequential(nn.Linear(5, 256), nn.Tanh(), nn.Linear(256, 3))
    objective = replace(recipe().train, optimizer=torch.optim.SGD(net.parameters(), lr=0.1))
    made = firebrick.Recipe(net, batch(0)[:1], objective, **options)
    model, expected = firebrick.load(firebrick.build(made, tmp_path / "model.brick")), None
    for number in range(12):
        if not model.train_step(*batch(number)).skipped:
            weight = model.state_dict()["0.weight"]
            expected = weight if expected is None else DECAY * expected + (1 - DECAY) * weight
    np.testing.assert_allclose(model.averaged().state_dict()["0.weight"], expected, atol=3e-7)
