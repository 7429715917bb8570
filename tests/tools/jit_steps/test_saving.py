"""A saved step trains on, without torch, as the function does in eager."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import firebrick
from tests.support.cli import python, report
from tests.support.loops import assert_same, batch, left_in, small

slow = pytest.mark.slow


def assert_same_weights(brick, model, **tolerance):
    ours = {key: torch.tensor(array) for key, array in brick.state_dict().items()}
    assert_same(ours, dict(model.state_dict()), **({"rtol": 1e-4, "atol": 1e-5} | tolerance))


@slow
def test_the_usual_step_becomes_an_objective_with_its_clip_schedule_and_free_rows(tmp_path):
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 2))
    optimizer = optim.AdamW(model.parameters(), 0.02)
    scheduler, seen = optim.lr_scheduler.StepLR(optimizer, 2, 0.5), {"rows": 0}

    def plain(x, y, weight, verbose=False):
        seen["rows"] += len(x)
        loss = weight * F.mse_loss(model(x), y)
        value = loss.item()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
        return value

    step = firebrick.jit(plain)
    for rows in (5, 5, 7):
        step(*batch(rows), 2.0, verbose=False)
    model.eval()
    before = left_in([model, optimizer, scheduler.state_dict(), seen, torch.get_rng_state()])
    with pytest.raises(firebrick.UnsupportedError, match=r"Give save\(\) total_steps="):
        step.save(tmp_path / "step.brick")
    brick = firebrick.load(step.save(tmp_path / "step.brick", total_steps=10))
    after = left_in([model, optimizer, scheduler.state_dict(), seen, torch.get_rng_state()])
    assert_same(after, before, rtol=0, atol=0)
    assert brick.clip_norm == 0.3 and brick.step_count == 3 and brick.check().ok
    x = batch(3)[0]
    np.testing.assert_allclose(brick.predict(x), model(x).detach(), atol=1e-5)
    model.train()
    for rows in (4, 9, 5, 20, 6):
        data = *batch(rows), rows / 3
        assert brick.train_step(*data).loss == pytest.approx(plain(*data), rel=1e-4)
    assert_same_weights(brick, model)
    program = f"""
import sys, numpy, firebrick
firebrick.load({str(tmp_path / "step.brick")!r}).train_step(numpy.eye(4), numpy.ones((4, 2)), 1.0)
assert "torch" not in sys.modules
"""
    assert python("-c", program).returncode == 0


@slow
def test_a_gan_gets_an_objective_for_each_update(tmp_path):
    maker = nn.Sequential(nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
    judge = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 1))
    for_maker, for_judge = (optim.Adam(each.parameters(), 0.01) for each in (maker, judge))

    def plain(real, noise):
        judge.zero_grad()
        label = torch.ones(5, 1)
        F.binary_cross_entropy_with_logits(judge(real), label).backward()
        fake = maker(noise)
        F.binary_cross_entropy_with_logits(judge(fake.detach()), label.fill_(0)).backward()
        nn.utils.clip_grad_norm_(judge.parameters(), 0.5)
        for_judge.step()
        maker.zero_grad()
        F.binary_cross_entropy_with_logits(judge(fake), label.fill_(1)).backward()
        for_maker.step()

    step = firebrick.jit(plain)
    step(*batch())
    brick = firebrick.load(step.save(tmp_path / "gan.brick"))
    assert list(brick.objectives) == ["for_judge", "for_maker"]
    for _ in range(4):
        plain(*(data := batch()))
        for objective in brick.objectives.values():
            objective.train_step(*data)
    assert_same_weights(brick, nn.ModuleDict({"maker": maker, "judge": judge}))


@slow
def test_accumulation_under_autocast_with_a_scaler_and_two_optimizers(tmp_path):
    model, scaler = small(), torch.amp.GradScaler("cpu", 256.0)
    optimizers = [optim.SGD(model[i].parameters(), lr, 0.9) for i, lr in ((0, 0.1), (2, 0.05))]

    def plain(model, x, y, i):
        with torch.autocast("cpu", torch.float16):
            out = model(x)
        scaler.scale(F.mse_loss(out.float(), y) / 2).backward()
        if i % 2:
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()

    step = firebrick.jit(plain)
    for i in range(4):
        step(model, *batch(), i)
    brick = firebrick.load(step.save(tmp_path / "step.brick"))
    assert brick.loss_scale > 1
    for i in range(6):
        plain(model, *(data := batch()), i)
        (brick.train_step if i % 2 else brick.accumulate)(*data)
    assert_same_weights(brick, model, atol=1e-3)


@slow
def test_a_generator_whose_loss_rightly_ignores_the_batch_is_verified(tmp_path):
    maker, judge = nn.Linear(2, 4), nn.Linear(4, 1)
    for_maker, for_judge = (optim.SGD(each.parameters(), 0.1) for each in (maker, judge))

    @firebrick.jit
    def step(real):
        fake = maker(torch.randn(len(real), 2))
        judge.zero_grad()
        (judge(fake.detach()) - judge(real)).mean().backward()
        for_judge.step()
        maker.zero_grad()
        (-judge(fake)).mean().backward()
        for_maker.step()

    step(batch()[0])
    assert report("inspect", step.save(tmp_path / "gan.brick"))["verification"] == "verified"


def refused(name):
    model, average, loose = nn.Linear(4, 2), torch.zeros(2), nn.Parameter(torch.ones(()))
    optimizer, state = optim.SGD([*model.parameters(), loose], 0.1), {"count": 0}
    other = optim.SGD([model.bias], 0.1)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1) if name == "has a scheduler" else None

    @firebrick.jit
    def step(x, y, i):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        if name == "uses and changes state.count":
            state["count"] += 1
            loss = loss / state["count"]
        loss = loss * i if name == "integer argument" else loss
        loss = loss * loose if name == "trains loose" else loss
        loss.backward()
        if name == "changes a gradient":
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
        if name == "assigns to model.bias.grad":
            model.bias.grad = model.bias.grad * 2
        if name == "clip_grad_norm_ does something else":
            nn.utils.clip_grad_norm_([model.weight], 0.1)
        if name == "sets its optimizer's lr":
            optimizer.param_groups[0]["lr"] = 0.1 / i
        if name == "prints":
            print(scheduler)
        if name != "stepped an optimizer":
            optimizer.step()
        if name == "changes average":
            average.lerp_(model.bias.detach(), 0.1)
        if name == "uses other gradients":
            model(x).sum().backward()
            other.step()

    return step


REFUSALS = [
    "changes average",
    "prints",
    *(
        pytest.param(name, marks=slow)
        for name in (
            "has a scheduler",
            "uses and changes state.count",
            "integer argument",
            "trains loose",
            "changes a gradient",
            "assigns to model.bias.grad",
            "clip_grad_norm_ does something else",
            "sets its optimizer's lr",
            "stepped an optimizer",
            "uses other gradients",
        )
    ),
]


@pytest.mark.parametrize("name", REFUSALS)
def test_what_a_brick_would_leave_out_is_refused(name, tmp_path):
    step = refused(name)
    with pytest.raises(firebrick.StateError, match="not been called"):
        step.save(tmp_path / "step.brick")
    step(*batch(), 1)
    with pytest.raises(firebrick.UnsupportedError, match=f"cannot be saved.*{name}"):
        step.save(tmp_path / "step.brick")
    assert not list(tmp_path.iterdir())
