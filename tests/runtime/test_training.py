"""The step's two halves, and what a step leaves alone."""

import copy
import os
import signal
import threading
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.system import iree
from tests.support.compare import assert_same_weights, batch, compiled, eager_step, everything, mse


def normalised():
    return nn.Sequential(nn.Linear(5, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 3))


def optimizer_for(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-2)


@pytest.fixture(scope="module")
def built():
    torch.manual_seed(1)
    module = normalised()
    shapes = firebrick.Shapes(batch(0), batch(0, rows=5))
    objective = firebrick.Objective(mse, shapes, optimizer_for(module), clip_norm=1.0)
    return compiled(firebrick.Recipe(module, batch(0)[:1], objective)), module


@pytest.fixture
def model(built):
    return built[0].clone()


@pytest.fixture
def module(built):
    return copy.deepcopy(built[1])


def test_the_two_halves_are_a_train_step_bit_for_bit(model):
    twin = model.clone()
    for number in range(3):
        before = everything(twin)
        loss = twin.accumulate(*batch(number)).loss
        assert everything(twin) == before
        step = model.train_step(*batch(number))
        assert twin.apply_gradients() == step and loss == step.loss
        assert everything(twin) == everything(model)


def test_steps_that_reuse_their_calls_notice_every_change(model):
    poisoned = batch(0)[0] * torch.inf, batch(0)[1]
    changes = [
        lambda each: each.param_groups[0].update(lr=0.1),
        lambda each: each.param_groups[0].update(amsgrad=True),
        lambda each: setattr(each.objectives["train"], "clip_norm", 0.01),
        lambda each: each.train_step(*poisoned),
        lambda each: each.train_step(*batch(1, rows=5)),
        lambda each: each.clone().train_step(*batch(2)),
        lambda each: each.load_state_dict({k: v * 2 for k, v in each.state_dict().items()}),
        lambda each: each.reset_optimizer(),
    ]
    halves = model.clone()
    for number, change in enumerate(changes):
        steps = [model.train_step(*batch(number)) for _ in range(3)]
        for step in steps:
            halves.accumulate(*batch(number))
            assert halves.apply_gradients() == step
        for each in (model, halves):
            change(each)
        assert everything(halves) == everything(model)


def test_accumulation_sums_as_backward_does(model, module):
    optimizer = optimizer_for(module)
    for number in range(3):
        batches = [batch(number), batch(10 + number, rows=5), batch(20 + number)]
        optimizer.zero_grad()
        losses = [mse(module, *each) for each in batches]
        sum(losses).backward()
        norm = nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        for each in batches[:2]:
            model.accumulate(*each)
            model.predict(batch(7)[0])
            model.gradients(*batch(8))
        step = model.train_step(*batches[2])
        assert (step.loss, step.grad_norm) == pytest.approx(
            (sum(losses).item(), norm.item()), rel=1e-5
        )
    assert_same_weights(model, module)


def test_scale_turns_the_sum_into_a_mean(model):
    twin = model.clone()
    twin.accumulate(*batch(0))
    twin.accumulate(*batch(0))
    assert twin.apply_gradients(scale=0.5) == model.train_step(*batch(0))
    np.testing.assert_array_equal(twin.state_dict()["0.weight"], model.state_dict()["0.weight"])


def test_zero_grad_discards_what_was_accumulated(model):
    twin = model.clone()
    model.accumulate(*batch(1))
    model.zero_grad()
    with pytest.raises(firebrick.StateError, match="accumulate first"):
        model.apply_gradients()
    assert model.train_step(*batch(0)) == twin.train_step(*batch(0))
    assert everything(model) == everything(twin)


def test_gradients_are_unclipped_and_change_nothing(model, module):
    x, y = batch(0)
    before = everything(model)
    found = model.gradients(x, y * 50)
    mse(module, x, y * 50).backward()
    assert found.grad_norm > 5 and everything(model) == before
    assert list(found.gradients) == [name for name, _ in module.named_parameters()]
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(found.gradients[name], parameter.grad, rtol=1e-4, atol=1e-4)


def test_predict_and_evaluate_use_eval_mode_and_the_trained_weights(model, module):
    optimizer = optimizer_for(module)
    for number in range(3):
        model.train_step(*batch(number))
        eager_step(module, optimizer, batch(number), clip_norm=1.0)
    (x, y), before = batch(9), everything(model)
    np.testing.assert_allclose(model.predict(x), module.eval()(x).detach(), atol=1e-5)
    assert model.evaluate(x, y).loss == pytest.approx(mse(module, x, y).item(), rel=1e-5)
    assert everything(model) == before


def test_results_and_snapshots_belong_to_the_caller(model):
    prediction, state = model.predict(batch(0)[0]), model.state_dict()
    gradients = model.gradients(*batch(0)).gradients
    kept = copy.deepcopy((prediction, state, gradients))
    model.train_step(*batch(1))
    model.predict(batch(1)[0])
    model.close()
    np.testing.assert_equal((prediction, state, gradients), kept)
    assert prediction.flags.writeable and not state["0.weight"].flags.writeable
    with pytest.raises(firebrick.StateError, match="closed"):
        model.train_step(*batch(0))


def test_a_clone_and_its_source_train_apart(model):
    model.train_step(*batch(0))
    model.train_step(*batch(1))
    twin, before = model.clone(), everything(model)
    step = model.train_step(*batch(2))
    assert everything(twin) == before != everything(model)
    assert twin.train_step(*batch(2)) == step


def test_a_steady_step_allocates_and_binds_nothing(model, monkeypatch):
    arrays = [part.numpy() for part in batch(0)]
    for _ in range(3):
        model.train_step(*arrays)
    monkeypatch.delattr(Memory, "zeros")
    monkeypatch.delattr(iree.Executor, "prepare")
    allocator = iree._device(1).allocator
    statistics = allocator.statistics
    tracemalloc.start()
    for _ in range(10_000):
        model.train_step(*arrays)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocator.statistics == statistics and grown < 10_000


def test_calls_from_many_threads_are_serialised(model):
    twin = model.clone()
    threads = [
        threading.Thread(target=lambda: [model.train_step(*batch(0)) for _ in range(25)])
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for _ in range(100):
        twin.train_step(*batch(0))
    assert everything(model) == everything(twin)


def test_ctrl_c_never_leaves_half_a_step(model, request):
    # An alarm stands in for SIGINT, which a job in the background ignores.
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, previous))
    arrays, twin = [part.numpy() for part in batch(0)], model.clone()
    for attempt in range(30):
        with pytest.raises(KeyboardInterrupt):
            # It repeats, since Python drops an exception that lands in a finalizer.
            signal.setitimer(signal.ITIMER_REAL, 0.002 + attempt * 1e-4, 1.0)
            while True:
                model.train_step(*arrays)
        signal.setitimer(signal.ITIMER_REAL, 0)
        while twin.step_count < model.step_count:
            twin.train_step(*arrays)
        assert everything(model) == everything(twin)


def test_an_index_out_of_range_raises_and_changes_nothing():
    module = nn.Sequential(nn.Embedding(7, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    ids, labels = torch.tensor([0, 6, 3, 3]), torch.tensor([0, 2, -100, 1])
    objective = firebrick.Objective(
        lambda m, ids, labels: F.cross_entropy(m(ids), labels), (ids, labels), optimizer_for(module)
    )
    model = compiled(firebrick.Recipe(module, (ids,), objective))
    before = everything(model)
    for bad in (7, -1, 2**40):
        with pytest.raises(IndexError, match=r"from 0 to 6.*Embedding"):
            model.predict([0, bad, 1, 1])
        with pytest.raises(IndexError, match=r"from 0 to 2.*test_training\.py"):
            model.train_step(ids, [0, bad, 1, 1])
    assert everything(model) == before
    assert not model.train_step(ids, labels).skipped


def test_dropout_follows_the_seed_and_the_counter_but_not_the_threads(tmp_path):
    module = nn.Sequential(nn.Linear(5, 40_000), nn.Dropout(0.5), nn.Linear(40_000, 3))
    objective = firebrick.Objective(mse, batch(0, 32), torch.optim.SGD(module.parameters(), lr=0))
    compiled(firebrick.Recipe(module, train=objective)).save(path := tmp_path / "model.brick")

    def losses(**options):
        model = firebrick.load(path, **options)
        previewed = model.gradients(*batch(0, 32)).loss
        found = [model.train_step(*batch(0, 32)).loss for _ in range(3)]
        assert previewed == found[0]
        return found

    policy, first = os.sched_getscheduler(0), losses(seed=1, threads=1)
    assert first == losses(seed=1, threads=3)
    assert len({*first, *losses(seed=2)}) == 6
    assert os.sched_getscheduler(0) == policy


def test_wgan_gp_trains_as_two_objectives(tmp_path):
    critic = nn.Sequential(
        nn.Linear(3, 16), nn.LeakyReLU(0.2), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    )
    gan = nn.ModuleDict({"generator": normalised(), "critic": critic})

    def critic_loss(gan, noise, real, mix):
        fake = gan.generator(noise).detach()
        between = torch.lerp(fake, real, mix).requires_grad_()
        (slope,) = torch.autograd.grad(gan.critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return gan.critic(fake).mean() - gan.critic(real).mean() + 10 * penalty, {
            "penalty": penalty
        }

    def generator_loss(gan, noise):
        return -gan.critic(gan.generator(noise)).mean()

    optimizers = {
        name: torch.optim.Adam(part.parameters(), 1e-2, (0.0, 0.9), 1e-4)
        for name, part in gan.items()
    }
    mix = torch.rand(8, 1)
    objectives = {
        "critic": firebrick.Objective(critic_loss, (*batch(0), mix), optimizers["critic"]),
        "generator": firebrick.Objective(generator_loss, batch(0)[:1], optimizers["generator"]),
    }
    model = firebrick.load(
        firebrick.build(firebrick.Recipe(gan, train=objectives), tmp_path / "gan")
    )
    for number in range(6):
        step = model.objectives["critic"].train_step(*batch(number), mix)
        gan.zero_grad()
        loss, aux = critic_loss(gan, *batch(number), mix)
        loss.backward()
        optimizers["critic"].step()
        assert (step.loss, step.aux["penalty"]) == pytest.approx(
            (loss.item(), aux["penalty"].item()), rel=1e-4
        )
        model.objectives["generator"].train_step(batch(50 + number)[0])
        eager_step(gan, optimizers["generator"], batch(50 + number)[:1], loss=generator_loss)
    assert_same_weights(model, gan, atol=1e-4)
    with pytest.raises(firebrick.InputError, match=r"critic.*generator"):
        model.train_step(*batch(0))
