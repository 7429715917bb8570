"""A brick has one plan for CPUs and one for GPUs, and its state moves between them."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.runtime.format.brick import module_name, read_brick, write_brick
from firebrick.runtime.format.plans import planned_for, planned_parts
from firebrick.runtime.manifest import ARENA
from tests.support.cli import report
from tests.support.compare import GPU, everything


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 3))


def batch(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randn(16, 8, generator=generator), torch.randint(3, (16,), generator=generator)


def loss(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def optimizer(model):
    """Its update is a program too, so it has a plan for each kind."""
    return torch.optim.Adafactor(model.parameters(), 0.05)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    model, path = network(), tmp_path_factory.mktemp("plans") / "both.brick"
    objective = firebrick.Objective(loss, batch(0), optimizer(model), micro_batches=False)
    return firebrick.build(
        firebrick.Recipe(model, train=objective), path, [GPU, "cpu"], check=False
    )


def test_training_goes_back_and_forth_between_the_devices(both, tmp_path):
    eager, path = network(), both
    stepping = optimizer(eager)
    for number, device in enumerate([GPU, "cpu", GPU]):
        stepping.zero_grad()
        (expected := loss(eager, *batch(number))).backward()
        stepping.step()
        model = firebrick.load(path, device=device).clone()
        assert model.train_step(*batch(number)).loss == pytest.approx(expected.item(), 1e-5)
        model.save(path := tmp_path / f"{number}.brick")
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(value, eager.state_dict()[name], atol=1e-5)
    assert report("inspect", path)["objectives"]["train"]["step_count"] == 3
    assert report("profile", path, "--seconds", 0.01)


def test_a_trained_brick_is_retargeted_each_way_with_its_state(both, tmp_path):
    model = firebrick.load(both)
    model.train_step(*batch(0))
    model.save(path := tmp_path / "trained.brick")
    for device in GPU, "cpu":
        model = firebrick.load(tmp_path / "trained.brick", device=device)
        path = firebrick.build(path, tmp_path / f"{device}.brick", [device])
        new = firebrick.load(path, device=device)
        assert new.train_step(*batch(1)) == model.train_step(*batch(1))
        assert everything(new) == everything(model)
        direct, (module,) = read_brick(both), (again := read_brick(path)).manifest["modules"]
        code = (each.attachments[module_name(module["target"])].data for each in (direct, again))
        assert module in direct.manifest["modules"] and np.array_equal(*code)


def outside_its_arena(plan):
    plan["schedule"]["segments"][0]["arguments"][0] = ARENA, 0, plan["schedule"]["scratch_size"], 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda program: program.pop("gpu"),
        lambda program: program["gpu"].pop("schedule"),
        lambda program: program["gpu"]["reads"].append(99),
        lambda program: program["gpu"]["schedule"].update(host_size=64),
        lambda program: outside_its_arena(program["gpu"]),
    ],
)
def test_a_gpus_plan_is_checked_at_load(damage, both, tmp_path):
    brick = read_brick(both)
    brick = dataclasses.replace(brick, manifest=copy.deepcopy(brick.manifest))
    damage(brick.manifest["objectives"]["train"]["gradient"]["programs"][0])
    write_brick(tmp_path / "damaged.brick", brick)
    with pytest.raises(firebrick.BrickError):
        firebrick.load(tmp_path / "damaged.brick")


def test_what_the_host_copies_lies_together_at_the_start_of_a_gpus_arena(both):
    parts = planned_parts(planned_for(read_brick(both).manifest, GPU))
    for schedule in (each["schedule"] for each in parts if "schedule" in each):
        (x, y), (result,), flags = schedule["inputs"], schedule["outputs"], schedule["flags"]
        assert (y, x, flags, result, schedule["host_size"]) == (0, 128, 640, 704, 768)
