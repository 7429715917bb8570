"""The user's own model and optimizer see what capture drops, and the check leaves no trace."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import firebrick
from firebrick.tools.verification.reference.own_optimizer import OWN_STEP
from firebrick.tools.verification.verify import Verification
from tests.support.compare import batch, mse, regressor


def recipe_of(module, loss=mse, **options):
    optimizer = options.pop("optimizer", None) or torch.optim.SGD(module.parameters(), 0.1, 0.9)
    return firebrick.Recipe(module, train=firebrick.Objective(loss, batch(0), optimizer, **options))


def seeded():
    torch.manual_seed(0)
    module = regressor()
    module.register_buffer("kept", module[2].weight.detach().clone())
    return module


def with_kept(model, x, y):
    return mse(model, x, y) + (model[2].weight - 2 * model.kept).square().sum()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """What capture would build if it dropped each of the things below."""
    path = tmp_path_factory.mktemp("reference") / "plain.brick"
    return firebrick.build(recipe_of(seeded(), with_kept), path)


def failures(path, recipe):
    """Without the diagnosis, which would trace the recipe."""
    with firebrick.load(path) as model:
        (run := Verification(model, recipe)).compare(4)
    return [(each.step, each.kind, each.name) for each in run.report.failures]


def test_the_plain_recipe_passes(plain):
    assert failures(plain, recipe_of(seeded(), with_kept)) == []


def test_a_hook_on_the_gradients_accumulator_is_run(plain):
    module = seeded()
    accumulator = torch.autograd.graph.get_gradient_edge(module[0].bias).node
    accumulator.register_prehook(lambda gradients: (2 * gradients[0],))
    assert failures(plain, recipe_of(module, with_kept))[0] == (1, "gradient", "0.bias")
    assert torch.autograd.graph.get_gradient_edge(module[0].bias).node is accumulator


def test_an_alias_that_a_call_makes_lasts_into_the_update(plain):
    def aliasing(model, x, y):
        loss = with_kept(model, x, y)
        model.kept.data = model[2].weight.data
        return loss

    assert failures(plain, recipe_of(seeded(), aliasing))[0] == (1, OWN_STEP, "kept")


def test_a_loss_sees_the_optimizer_run_on(plain):
    module = seeded()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.9)

    def warming_up(model, x, y):
        return with_kept(model, x, y) * (2 if optimizer.state else 1)

    found = failures(plain, recipe_of(module, warming_up, optimizer=optimizer))
    assert found[0] == (2, "loss", "loss")
    assert not optimizer.state


def test_a_late_change_in_python_state_is_reached(plain):
    def counting(model, x, y):
        model.calls.append(None)
        return with_kept(model, x, y) * (2 if len(model.calls) == 4 else 1)

    (module := seeded()).calls = []
    assert failures(plain, recipe_of(module, counting))[0] == (4, "loss", "loss")
    assert module.calls == []


@contextmanager
def unchanged(*owners):
    def states():
        found = [owner.state_dict() for owner in owners]
        return copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.tolist, found))

    before = states()
    yield
    assert states() == before


def test_a_checked_build_leaves_the_users_objects_as_they_were(tmp_path):
    module, teacher = nn.Sequential(regressor(), nn.BatchNorm1d(3)), regressor()
    optimizer = torch.optim.AdamW(module.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)

    def distilling(model, x, y):
        return mse(model, x, teacher(x))

    mse(module, *batch(1)).backward()
    optimizer.step()
    scheduler.step()
    pending = mse(module, *batch(2))
    held = [(p.data_ptr(), p.grad, p.grad.clone()) for p in module.parameters()]
    options = {"optimizer": optimizer, "scheduler": scheduler, "total_steps": 19, "clip_norm": 0.5}
    with unchanged(module, optimizer, scheduler):
        firebrick.build(recipe_of(module, distilling, **options), tmp_path / "model.brick")
    for parameter, (address, gradient, values) in zip(module.parameters(), held, strict=True):
        assert parameter.data_ptr() == address and parameter.grad is gradient
        assert torch.equal(gradient, values)
    assert all(parameter.grad is None for parameter in teacher.parameters())
    pending.backward()  # autograd refuses this once a weight has a new version
