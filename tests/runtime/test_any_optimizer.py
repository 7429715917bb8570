"""Bricks with traced optimizers, against eager. One brick has many, each on a head of its own."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import firebrick
from firebrick.export.optimizers import operations, tracing
from firebrick.runtime.model import session_of
from tests.support.compare import (
    assert_same_weights,
    batch,
    compiled,
    eager_step,
    everything,
    mse,
    regressor,
)
from tests.support.optimizers import OPTIMIZERS, Counting, Lion, ScheduleFree

FEW = ("nadam", "adafactor", "schedule-free", "counting")
STEPS = 20


def loss(heads, x, y):
    return sum(mse(head, x, y) for head in heads.values())


class Training:
    """Eager training. The last head's AdamW has a OneCycleLR, which also moves a beta."""

    def __init__(self, names):
        torch.manual_seed(1)
        self.heads = nn.ModuleDict({name: nn.Linear(5, 3, name != "muon") for name in names})
        self.optimizers = [OPTIMIZERS[name](self.heads[name].parameters()) for name in names]
        self.heads["one cycle"] = nn.Linear(5, 3)
        self.optimizers.append(optim.AdamW(self.heads["one cycle"].parameters()))
        self.schedulers = [
            OneCycleLR(self.optimizers[-1], 0.05, total_steps=STEPS + 5),
            StepLR(self.optimizers[0], 7, 0.5),
        ]

    def recipe(self):
        objective = firebrick.Objective(
            loss, batch(0), self.optimizers, 2.0, scheduler=self.schedulers, total_steps=2 * STEPS
        )
        return firebrick.Recipe(self.heads, train=objective)

    def run(self, steps):
        for number in steps:
            self.heads.zero_grad()
            loss(self.heads, *batch(number)).backward()
            nn.utils.clip_grad_norm_(self.heads.parameters(), 2.0)
            for each in (*self.optimizers, *self.schedulers):
                each.step()
        return self

    def assert_near(self, weights, tolerance=2e-5):
        for key, wanted in self.heads.state_dict().items():
            # Muon's 16-bit roundings are a hundredth of an update, and can fall either way.
            allowed = max(tolerance, 2e-3 * key.startswith("muon"))
            np.testing.assert_allclose(weights[key], wanted, rtol=0, atol=allowed, err_msg=key)


def train(model, steps):
    for number in steps:
        assert not model.train_step(*batch(number)).skipped
    return model


@pytest.fixture(
    scope="module",
    params=[FEW, pytest.param(tuple(OPTIMIZERS), marks=pytest.mark.slow)],
    ids=["few", "all"],
)
def names(request):
    return request.param


@pytest.fixture(scope="module")
def brick(names, tmp_path_factory):
    """The build's own check runs every optimizer's real step against it."""
    return firebrick.build(Training(names).recipe(), tmp_path_factory.mktemp("any") / "a.brick")


@pytest.fixture(scope="module")
def straight(brick):
    return train(firebrick.load(brick), range(STEPS))


def test_twenty_steps_track_eager(names, straight):
    eager = Training(names).run(range(STEPS))
    eager.assert_near(straight.state_dict())
    groups = [group for each in eager.optimizers for group in each.param_groups]
    for ours, theirs in zip(straight.param_groups, groups, strict=True):
        for key in ours.keys() - {"params"}:
            assert ours[key] == pytest.approx(theirs[key]), key


@pytest.mark.parametrize("stop", [0, 2, 9])
def test_a_saved_brick_and_a_saved_state_resume_bit_for_bit(brick, straight, stop, tmp_path):
    model = train(firebrick.load(brick), range(stop))
    model.save(tmp_path / "b.brick")
    model.save_state(tmp_path / "b.state")
    resumed = firebrick.load(brick, state=tmp_path / "b.state")
    for each in (firebrick.load(tmp_path / "b.brick"), resumed):
        assert everything(train(each, range(stop, STEPS))) == everything(straight)


def test_paging_changes_no_bit(brick, straight):
    paged = train(firebrick.load(brick, rungs=["page"]), range(STEPS))
    assert everything(paged) == everything(straight)


def test_clones_go_their_own_ways(brick, straight):
    model = train(firebrick.load(brick), range(4))
    clone = model.clone()
    train(model, range(100, 103))
    assert everything(train(clone, range(4, STEPS))) == everything(straight)


def test_a_reset_optimizer_is_a_new_one(brick, straight):
    model = train(firebrick.load(brick), range(100, 104))
    model.reset_optimizer()
    model.schedule_step = 0
    model.load_state_dict(firebrick.load(brick).state_dict())
    weights = train(model, range(STEPS)).state_dict()
    np.testing.assert_equal(weights, straight.state_dict())


def test_rounded_moments_stay_near(names, brick):
    with pytest.warns(UserWarning, match="bf16-moments"):
        model = train(firebrick.load(brick, rungs=["bf16-moments"]), range(STEPS))
    encodings = {key[1]: x.encoding for key, x in session_of(model).state.moments().items()}
    assert encodings["exp_avg"] != encodings["z"] == encodings["row_var"]
    weights = model.state_dict()
    # A rounded moment may flip a sign, and so a whole step of Lion's.
    Training(names).run(range(STEPS)).assert_near(weights, 0.03 if "lion" in names else 3e-3)


def test_training_goes_on_in_eager_after_write_back(names, brick):
    model, eager = train(firebrick.load(brick), range(8)), Training(names)
    with pytest.warns(UserWarning, match="optimizer.step"):
        for _ in range(8):
            for each in eager.schedulers:
                each.step()
    firebrick.write_back(model, eager.heads, eager.optimizers)
    wanted = Training(names).run(range(8))
    for ours, theirs in zip(eager.optimizers, wanted.optimizers, strict=True):
        for got, state in zip(
            *(x.state_dict()["state"].values() for x in (ours, theirs)), strict=True
        ):
            assert got.keys() == state.keys()
            assert type(got.get("step")) is type(state.get("step"))
    wanted.run(range(8, STEPS)).assert_near(eager.run(range(8, STEPS)).heads.state_dict())


@pytest.mark.parametrize("fault", ["class", "groups", "module", "name", "type"])
def test_write_back_is_all_or_nothing(names, straight, fault):
    eager = Training(names).run(range(2))
    given, last = list(eager.optimizers), eager.heads["one cycle"]
    if fault == "class":
        given[-1] = optim.RMSprop(last.parameters())
    elif fault == "groups":
        given[-1] = optim.AdamW([last.weight])
    elif fault == "module":
        eager.heads.register_buffer("extra", torch.zeros(1))
    else:
        given = {"other": given} if fault == "name" else [*given, None]

    def contents():
        return eager.heads.state_dict(), [x.state_dict()["state"] for x in eager.optimizers]

    before = copy.deepcopy(contents())
    with pytest.raises(firebrick.StateError):
        firebrick.write_back(straight, eager.heads, given)
    torch.testing.assert_close(contents(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_a_trained_brick_still_verifies(names, brick, tmp_path):
    train(firebrick.load(brick), range(7)).save(tmp_path / "b.brick")
    assert firebrick.verify(tmp_path / "b.brick", Training(names).recipe()).ok


@pytest.mark.slow
def test_a_build_starts_from_the_state_so_far(tmp_path):
    eager = Training(tuple(OPTIMIZERS)).run(range(4))
    model = firebrick.load(firebrick.build(eager.recipe(), tmp_path / "a.brick"))
    eager.run(range(4, 12)).assert_near(train(model, range(4, 12)).state_dict())


def test_a_list_must_have_each_parameter_and_optimizer_once():
    module = regressor()
    first, second = optim.SGD(module.parameters()), optim.SGD(module[2].parameters())
    with pytest.raises(firebrick.BuildError, match="Optimizers 0 and 1 of the list share"):
        firebrick.Objective(mse, batch(0), [first, second])
    with pytest.raises(firebrick.BuildError, match="holds a str"):
        firebrick.Objective(mse, batch(0), [first, "adam"])
    with pytest.raises(firebrick.BuildError, match="same optimizer"):
        firebrick.Objective(mse, batch(0), first, scheduler=[StepLR(first, 1), StepLR(first, 2)])


def test_every_scheduler_of_a_list_must_be_handed_over():
    recipe = Training(["nadam"]).recipe()
    objective = replace(recipe.train, scheduler=recipe.train.scheduler[0])
    with pytest.raises(firebrick.UnsupportedError, match="scheduler, which the brick would leave"):
        compiled(replace(recipe, train=objective))


def build_with(make, path, module=None):
    module = module or regressor()
    objective = firebrick.Objective(mse, batch(0), make(module.parameters()))
    return firebrick.build(firebrick.Recipe(module, train=objective), path / "a.brick")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "op", "wrong"),
    [
        (Lion, "add", lambda a, b, alpha: operations._plus(a, b)),
        (ScheduleFree, "lerp", lambda a, b, weight: a),
        (OPTIMIZERS["lamb"], "clamp", lambda x, low, high: operations._times(x, x)),
        (OPTIMIZERS["adafactor"], "lerp", lambda a, b, weight: b),
        (OPTIMIZERS["muon"], "clamp", lambda x, low, high: operations._plus(x, x)),
        (OPTIMIZERS["rprop"], "masked_fill", lambda x, mask, value: x),
    ],
)
def test_a_wrong_trace_fails_the_build(make, op, wrong, tmp_path, monkeypatch):
    monkeypatch.setitem(operations._FORMULAS, op, wrong)
    monkeypatch.setattr(tracing, "_TORCHS_OWN", {})
    module = nn.Sequential(nn.Linear(5, 4, False), nn.Tanh(), nn.Linear(4, 3, False))
    with pytest.raises(firebrick.VerificationError, match="update do not equal"):
        build_with(make, tmp_path, module)


@pytest.mark.slow
def test_a_step_that_reads_a_counter_from_outside_fails_the_build(tmp_path):
    calls = []

    class Outside(Counting):
        def step(self):
            # Only real steps are counted, so every trace of it is the same.
            calls.extend(p for p in self.param_groups[0]["params"] if type(p) is nn.Parameter)
            self.decay = 0.8 if not calls else 0.8 / math.sqrt(len(calls))
            super().step()

    with pytest.raises(firebrick.VerificationError):
        build_with(Outside, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "lion", "rprop", "adafactor", "lamb"])
def test_large_updates_pass_the_check_despite_signs_and_16_bits(name, tmp_path):
    sizes = [(5, 300), (300, 300), (300, 128), (128, 128), (128, 3)]
    module = nn.Sequential(*(x for each in sizes for x in (nn.Linear(*each, False), nn.Tanh())))
    model = firebrick.load(build_with(OPTIMIZERS[name], tmp_path, module))
    before, optimizer = copy.deepcopy(module.state_dict()), OPTIMIZERS[name](module.parameters())
    eager_step(module, optimizer, batch(0))
    for key, ours in train(model, [0]).state_dict().items():
        theirs = module.state_dict()[key]
        # The gradient has a low rank, and Muon scales the noise in the other directions up.
        allowed = 0.25 if name == "muon" else 0.02
        assert (torch.tensor(ours) - theirs).norm() < allowed * (theirs - before[key]).norm()


@pytest.mark.slow
def test_a_scheduler_of_a_fixed_setting_is_refused():
    class Clipping(optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                nn.utils.clip_grad_value_(p, self.param_groups[0]["lr"])
            super().step()

    module = regressor()
    optimizer = Clipping(module.parameters())
    objective = firebrick.Objective(
        mse, batch(0), optimizer, scheduler=StepLR(optimizer, 2), total_steps=9
    )
    with pytest.raises(firebrick.UnsupportedError, match="sets lr, and the step of Clipping"):
        compiled(firebrick.Recipe(module, train=objective))


@pytest.mark.slow
def test_a_state_that_was_made_on_the_meta_device_starts_as_a_new_one(tmp_path):
    with torch.device("meta"):
        blank = regressor()
    model = firebrick.load(build_with(OPTIMIZERS["adagrad"], tmp_path, blank))
    firebrick.write_back(model, module := regressor())
    optimizer = OPTIMIZERS["adagrad"](module.parameters())
    for number in range(3):
        eager_step(module, optimizer, batch(number))
    assert_same_weights(train(model, range(3)), module)


@pytest.mark.slow
def test_write_back_takes_an_optimizer_for_each_objective():
    def made():
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 3))
        module[2].weight = module[0].weight
        first = optim.Adam(module[:3].parameters(), lr=torch.tensor(0.01), fused=True)
        return module, {"first": first, "last": optim.SGD(module[3].parameters(), momentum=0.9)}

    (module, optimizers), (eager, theirs) = made(), made()
    train = {name: firebrick.Objective(mse, batch(0), each) for name, each in optimizers.items()}
    model = compiled(firebrick.Recipe(module, train=train))
    model.objectives["first"].param_groups[0]["lr"] = 0.03125
    theirs["first"].param_groups[0]["lr"] = 0.03125
    for number, name in enumerate([*theirs] * 4):
        if number == 4:
            firebrick.write_back(model, module, optimizers)
        if number < 4:
            model.objectives[name].train_step(*batch(number))
        else:
            eager_step(module, optimizers[name], batch(number))
        eager_step(eager, theirs[name], batch(number))
    torch.testing.assert_close(module.state_dict(), eager.state_dict())
    assert isinstance(optimizers["first"].param_groups[0]["lr"], torch.Tensor)
    with pytest.raises(firebrick.StateError, match="dict of optimizers"):
        firebrick.write_back(model, module, optimizers["first"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["counting", "lookahead", "prepared"])
def test_jit_keeps_constants_and_late_moments_in_the_state(name):
    module = regressor()
    eager = copy.deepcopy(module)
    ours, theirs = (OPTIMIZERS[name](list(each.parameters())) for each in (module, eager))

    @firebrick.jit
    def step(x, y):
        ours.zero_grad()
        mse(module, x, y).backward()
        ours.step()

    for number in range(10):
        step(*batch(number))
        eager_step(eager, theirs, batch(number))
    torch.testing.assert_close(module.state_dict(), eager.state_dict())
    assert step.stats.hits and not step.stats.fallbacks


@pytest.mark.slow
def test_the_check_of_adafactor_stays_tight_where_its_epsilon_decides(tmp_path):
    module = regressor()
    optimizer = optim.Adafactor(module.parameters())
    objective = firebrick.Objective(lambda *given: 1e-7 * mse(*given), batch(0), optimizer)
    recipe = firebrick.Recipe(module, train=objective)
    report = firebrick.verify(firebrick.build(recipe, tmp_path / "a.brick"), recipe)
    assert report.ok
    assert max(each.allowed for each in report.comparisons if each.kind == "weight") < 1e-5
