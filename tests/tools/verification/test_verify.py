"""verify passes correct bricks, fails other recipes, and says what it could not see."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from benchmarks.harness.workloads import WORKLOADS
from firebrick.export.decompositions import table
from firebrick.runtime.format.brick import read_brick, write_brick
from firebrick.tools.verification import batches, states
from firebrick.tools.verification.goldens import add_goldens
from firebrick.tools.verification.tolerance import judge
from tests.support.compare import compiled
from tests.support.correct_models import CORRECT, cnn, mse, supervised
from tests.support.memory_models import Block


def passing_reports(make, seeds, folder):
    """The code does not depend on the seed, so one build takes each seed's weights and goldens."""
    model = compiled(make())
    for seed in seeds:
        torch.manual_seed(seed)
        model.load_state_dict((recipe := make()).model.state_dict())
        model.save(path := folder / "correct.brick")
        add_goldens(brick := read_brick(path), recipe)
        write_brick(path, brick)
        report, goldens = firebrick.verify(path, recipe, seed=seed), firebrick.load(path).check()
        assert report.ok, (seed, report)
        assert goldens.ok, (seed, goldens)
        yield report


@pytest.mark.parametrize("seeds", [2, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CORRECT)
@pytest.mark.sampled(2)
def test_correct_models_raise_no_alarm(name, seeds, tmp_path):
    for report in passing_reports(CORRECT[name], range(seeds), tmp_path):
        assert report.notes == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nbeats", "cnn"])
def test_deep_relu_networks_raise_no_alarm(name, tmp_path):
    def make():
        workload = WORKLOADS[name]()
        return supervised(workload.model, workload.loss, *workload.batch)

    assert all(passing_reports(make, range(5), tmp_path))


@pytest.mark.parametrize("images", [torch.zeros, torch.ones])
def test_a_dummy_example_raises_no_alarm(images, tmp_path):
    assert all(passing_reports(lambda: cnn(images), range(1), tmp_path))


@pytest.mark.slow
def test_a_small_fault_cannot_hide_among_tipped_units(tmp_path, monkeypatch):
    """Each of the 24 units is within rounding of its kink on one row, so every run tips others."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1500, 24), nn.ReLU(), nn.Linear(24, 1))
    x, y = torch.randn(24, 1500), torch.randn(24, 1)
    model[0].bias.data = -(x.double() * model[0].weight.double()).sum(1).float()
    recipe = replace(supervised(model, mse, x, y), inputs=None)

    def first_weight():
        path = firebrick.build(recipe, tmp_path / "m.brick", check=False, golden=False)
        rows = firebrick.verify(path, recipe, steps=1, reproducer=tmp_path).comparisons
        return next(row for row in rows if (row.kind, row.name) == ("gradient", "0.weight"))

    assert (row := first_weight()).ok and row.allowed <= 1e-3 and "kink" in row.remark
    monkeypatch.setattr(table, "_USERS", {})
    backward = firebrick.register_decomposition(torch.ops.aten.threshold_backward)
    backward(lambda gradient, x, limit: torch.where(x > limit, gradient * 1.01, 0))
    assert not (row := first_weight()).ok
    assert row.error == pytest.approx(0.01, rel=0.05)


def test_a_unit_that_rounding_tips_over_its_kink_is_no_alarm(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(200, 4), nn.ReLU(), nn.Linear(4, 1))
        x, y = torch.randn(6, 200), torch.randn(6, 1)
        model[0].bias.data[0] = -(x[0].double() @ model[0].weight[0].double()).item()
        return supervised(model, mse, x, y)

    reports = passing_reports(make, range(100), tmp_path)
    assert any("kink" in each.remark for report in reports for each in report.comparisons)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.used, self.spare = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(1, 1)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.used(self.frozen(x))


def small(seed=0, loss=mse, optimizer=torch.optim.AdamW, clip_norm=1.0, **settings):
    torch.manual_seed(seed)
    model, batch = Net(), (torch.randn(8, 4), torch.randn(8, 2))
    objective = firebrick.Objective(
        loss, batch, optimizer(model.parameters(), **settings), clip_norm
    )
    return firebrick.Recipe(model, batch[:1], objective)


@pytest.fixture(scope="module")
def brick(tmp_path_factory):
    return firebrick.build(small(), tmp_path_factory.mktemp("verify") / "small.brick")


def test_the_report_has_every_tensor_of_every_step(brick):
    recipe = small()
    before = {key: value.clone() for key, value in recipe.model.state_dict().items()}
    report = firebrick.verify(brick, recipe, steps=4)
    assert report.ok and report.finding is None
    for call, kind, name in [
        ("predict", "output", "output"),
        ("evaluate", "loss", "loss"),
        ("train", "loss", "loss"),
        ("train", "gradient", "used.weight"),
        ("train", "norm", "grad_norm"),
        ("train", "weight", "used.bias"),
    ]:
        rows = [c for c in report.comparisons if (c.call, c.kind, c.name) == (call, kind, name)]
        assert [row.step for row in rows] == [1, 2, 3, 4]
    assert "repeats bit for bit" in str(report) and "save and load" in str(report)
    assert report.without_gradient == ["spare.weight", "spare.bias"]
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["ok"] is True
    torch.testing.assert_close(recipe.model.state_dict(), before, rtol=0, atol=0)
    assert not recipe.train.optimizer.state
    assert all(parameter.grad is None for parameter in recipe.model.parameters())


def stepped():
    recipe = small(lr=0.0, weight_decay=0.01)
    mse(recipe.model, *recipe.train.batch).backward()
    recipe.train.optimizer.step()
    recipe.train.optimizer.param_groups[0]["lr"] = 1e-3
    return recipe


def nested():
    recipe = small()
    recipe.model.register_forward_hook(lambda module, inputs, output: [output])
    return replace(recipe, train=None)


OTHERS = {
    "weights": lambda: small(seed=1),
    "loss": lambda: small(loss=lambda model, x, y: F.l1_loss(model(x), y)),
    "aux": lambda: small(loss=lambda model, x, y: (mse(model, x, y), "tag")),
    "rate": lambda: small(lr=1.001e-3),
    "eps": lambda: small(eps=2e-8),
    "clipping": lambda: small(clip_norm=1e6),
    "optimizer": lambda: small(optimizer=torch.optim.SGD),
    "decay": lambda: small(optimizer=torch.optim.Adam, weight_decay=0.01),
    "moments": stepped,
    "nesting": nested,
    "shape": lambda: replace(small(), inputs=(torch.randn(3, 4),)),
    "method": lambda: replace(small(), methods={"m": firebrick.Method(mse, small().train.batch)}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_recipe_fails(brick, name):
    report = firebrick.verify(brick, OTHERS[name]())
    assert not report.ok
    assert report.finding.blame == "recipe", report


def test_a_float_argument_that_comes_back_is_compared(tmp_path):
    def recipe(factor):
        method = firebrick.Method(
            lambda _, x, beta: (x * beta, factor * beta), (torch.ones(2), 0.3)
        )
        return firebrick.Recipe(nn.Identity(), methods={"scaled": method})

    path = firebrick.build(recipe(0.7), tmp_path / "model.brick")
    assert firebrick.load(path).check().ok
    assert firebrick.verify(path, recipe(0.7)).ok
    assert not firebrick.verify(path, recipe(0.71)).ok


def test_a_trained_brick_is_checked_from_its_own_state(brick, tmp_path):
    model = firebrick.load(brick)
    model.param_groups[0]["lr"] = 0.05
    for _ in range(5):
        model.train_step(*small().train.batch)
    model.save(trained := tmp_path / "trained.brick")
    report = firebrick.verify(trained, small())
    assert report.ok, report
    assert "0.05 in place of 0.001" in str(report)
    for name in ("weights", "loss", "optimizer"):
        assert not firebrick.verify(trained, OTHERS[name]()).ok


def test_an_optimizer_that_has_stepped_is_followed(tmp_path):
    assert firebrick.verify(firebrick.build(stepped(), tmp_path / "a.brick"), stepped()).ok


def test_real_batches_go_to_the_calls_that_they_fit(brick):
    x, y = np.random.default_rng(0).normal(size=(8, 4)), np.zeros((8, 2))
    report = firebrick.verify(brick, small(), steps=1, batches=[(x, y), {"y": y, "x": x}, (x,)])
    steps = {c.call: c.step for c in report.comparisons if c.kind in ("loss", "output")}
    assert report.ok and steps == {"train": 3, "evaluate": 3, "predict": 2}
    with pytest.raises(firebrick.InputError, match=r"batches\[0\] fits none.*x\[8, 4\]"):
        firebrick.verify(brick, small(), batches=[(x[:3], y[:3])])
    with pytest.raises(firebrick.InputError, match="tuple"):
        firebrick.verify(brick, small(), batches=(x, y))


def test_an_input_that_cannot_be_varied_is_named(tmp_path):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.kinds = nn.Embedding(5, 3), nn.Embedding(1, 3)

        def forward(self, words, kinds):
            return self.words(words) + self.kinds(kinds)

    recipe = firebrick.Recipe(Lookup(), tuple(torch.zeros(2, 2, 4, dtype=torch.int64)))
    report = firebrick.verify(firebrick.build(recipe, tmp_path / "a.brick"), recipe)
    assert report.ok
    assert [note.split(" never")[0] for note in report.notes] == ["kinds of predict"]


def test_rows_that_affect_each_other_fail_a_batch_axis(tmp_path):
    recipe = firebrick.Recipe(nn.Softmax(0), (torch.randn(4, 3),), batch_axis=0)
    with pytest.raises(firebrick.VerificationError, match="rows affect each other"):
        firebrick.build(recipe, tmp_path / "a.brick")


def test_made_batches_keep_what_a_model_may_rely_on():
    generator = torch.Generator().manual_seed(0)

    def first(example):
        return batches.variants(example, 1, generator)[0]

    mask = first(torch.ones(5, 7, dtype=torch.int64))
    assert mask.unique().tolist() == [0, 1] and mask.any(-1).all()
    assert (first(torch.linspace(0.1, 1, 50)).diff() > 0).all()
    assert sorted(first(torch.randperm(9)).tolist()) == list(range(9))
    probabilities = first(torch.rand(100))
    assert ((probabilities >= 0) & (probabilities <= 1)).all()


def test_a_nudge_keeps_zeros_ties_and_order():
    values = torch.cat([torch.tensor([0.0, 1, 6]), torch.linspace(0.9, 0.91, 1000).repeat(2)])
    moved = batches.nudged(values, phase=1.0)
    assert moved[:3].tolist() == [0, 1, 6]
    assert torch.equal(moved[3:1003], moved[1003:])
    assert (moved[3:1003].diff() > 0).all()
    assert (moved != values).float().mean() > 0.9


@pytest.mark.parametrize("position", [0, 70_000])
@pytest.mark.parametrize("fault", [1e-3, np.nan, np.inf])
def test_one_wrong_element_fails_even_beside_a_mask(position, fault):
    exact = np.random.default_rng(0).normal(size=70_001)
    exact[5], exact[6] = -1e30, -np.inf
    actual, eager = exact.astype(np.float32), exact.astype(np.float32)
    assert judge(actual, eager, exact).ok
    actual[position] += fault
    assert not judge(actual, eager, exact).ok


@pytest.mark.parametrize(
    ("half", "eager_error", "allowed"),
    [
        (None, 0, 100 * 2**-23),
        (None, 1e-3, 8e-3 + 100 * 2**-23),
        ("bf16", 0, 2 * 2**-7),
        ("fp16", 1e-2, 3e-2 + 2 * 2**-10),
    ],
)
def test_the_tolerance_is_exactly_its_formula(half, eager_error, allowed):
    exact = np.array([4.0, 0.0])

    def off_by(share):
        return np.float32([4, 4 * share])

    assert judge(off_by(0.99 * allowed), off_by(eager_error), exact, half=half).ok
    assert not judge(off_by(1.01 * allowed), off_by(eager_error), exact, half=half).ok


def test_a_fault_in_the_recompute_schedule_alone_is_caught(tmp_path, monkeypatch):
    model = nn.Sequential(*(Block(16) for _ in range(6)), nn.BatchNorm1d(16))
    recipe = replace(supervised(model, mse, *torch.randn(2, 256, 16)), inputs=None)
    path = firebrick.build(recipe, tmp_path / "m.brick", check=False, golden=False)
    faulty = read_brick(path)
    (program,) = faulty.manifest["objectives"]["train"]["gradient"]["programs"]
    program["recompute"]["inputs"].reverse()
    write_brick(tmp_path / "faulty.brick", faulty)
    for streams in (False, True):
        monkeypatch.setattr(states, "is_out_of_core", lambda *_, streams=streams: streams)
        assert "recompute changes nothing" in str(good := firebrick.verify(path, recipe, steps=1))
        report = firebrick.verify(tmp_path / "faulty.brick", recipe, steps=1)
        assert good.ok and [each.name for each in report.failures] == ["recompute changes nothing"]
