"""State that a trace cannot see is followed or refused. No check against eager runs here."""

import array
import contextvars
import copy
import dataclasses
import datetime
import functools
import io
import itertools
import os
import queue
import random
import secrets
import sys
import threading
import time
import types
from collections import UserDict, deque
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.pipeline import plan_recipe
from firebrick.export.calls import loss_calls
from firebrick.export.capture import side_effects
from firebrick.export.capture.capture import capture
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.replica import ModelTensors
from tests.support.compare import compiled

STEP = contextvars.ContextVar("step", default=0)
LOCAL = threading.local()


class Net(nn.Module):
    """`body(self, x)`, with a layer. Plain tensors among the attributes become buffers."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.layer, self.body = nn.Linear(4, 4), body
        for name, value in attributes.items():
            register = self.register_buffer if type(value) is torch.Tensor else self.__setattr__
            register(name, value)

    def forward(self, x):
        return self.body(self, x)


def scaled(factor, **attributes):
    """Multiplies by `factor(net)`."""
    return Net(lambda net, x: net.layer(x) * factor(net), **attributes)


def recipe_of(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    objective = firebrick.Objective(
        lambda m, x: m(x).square().mean(), (torch.ones(3, 4),), optimizer
    )
    return firebrick.Recipe(model, train=objective)


def diagnostics_of(model):
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    (call,) = loss_calls(recipe_of(model), "train", trained)
    capture(ModelTensors(model), call, diagnostics := Diagnostics())
    return diagnostics.report()


def late(count):
    """Changes only long after any check has ended."""
    return 0.5 if count > 1000 else 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def counts_in(net):
    net.holder.count += 1
    return late(net.holder.count)


def counts_by_key(net):
    net.holder[0] += 1
    return late(net.holder[0])


def counts_in_context(_):
    STEP.set(STEP.get() + 1)
    return late(STEP.get())


def counts_in_thread(_):
    LOCAL.count = getattr(LOCAL, "count", 0) + 1
    return late(LOCAL.count)


def counts_on_itself(_):
    counts_on_itself.count = getattr(counts_on_itself, "count", 0) + 1
    return late(counts_on_itself.count)


def counts_on_a_weight(net):
    net.layer.weight.uses = getattr(net.layer.weight, "uses", 0) + 1
    return late(net.layer.weight.uses)


def counts_in_an_import(_):
    import hidden_settings

    hidden_settings.inner.count += 1
    return late(hidden_settings.inner.count)


@functools.lru_cache(2)
def cached_settings():
    return Slotted()


def counts_in_a_cached_object(_):
    cached_settings().count += 1
    return late(cached_settings().count)


def with_cached_object():
    cached_settings()
    return scaled(counts_in_a_cached_object)


def counts_in_the_environment(_):
    os.environ["HIDDEN_COUNT"] = str(int(os.environ["HIDDEN_COUNT"]) + 1)
    return late(int(os.environ["HIDDEN_COUNT"]))


def plain(net, x):
    return net.layer(x)


def hooked(register):
    net = Net(plain)
    net.kept = register(net.layer.weight)
    return net


def counting_hook():
    holder = Slotted()

    def hook(*arguments):
        holder.count += 1
        return arguments[-1] * late(holder.count)

    return hook


def on_accumulator(weight, hook, *, before):
    node = torch.autograd.graph.get_gradient_edge(weight).node
    (node.register_prehook if before else node.register_hook)(hook)
    return node


def after(hook):
    def ignoring_result(weight):
        hook(weight)

    return lambda: hooked(lambda weight: weight.register_post_accumulate_grad_hook(ignoring_result))


def adds_a_hook(net, x):
    net.layer.weight.register_hook(lambda gradient: gradient / 2)
    return net.layer(x)


def freezes(net, x):
    y = net.layer(x)
    net.layer.bias.requires_grad_(not net.layer.bias.requires_grad)
    return y


def flushing(is_full, make=list):
    def body(net, x):
        if net.pending is None:
            net.pending = []
        if isinstance(net.pending, dict):
            net.pending[object()] = x
        else:
            net.pending.append(x)
        if is_full(len(net.pending)):
            net.centre.add_(1)
            net.pending.clear()
        return net.layer(x - net.centre)

    return lambda: Net(body, pending=make(), centre=torch.zeros(4))


def counts_down(net):
    return 0.5 if net.tokens and [net.tokens.pop()] else 1.0


def caches_its_weight(net, x):
    if net.first is None:
        net.first = net.layer.weight.detach().clone()
    return net.layer(x) + x @ net.first


def unties(net, x):
    net.first = net.first + x.detach().mean(0)
    return net.layer(x) + net.first - net.second


def ties_buffers(net, x):
    net.first.add_(1)
    y = net.layer(x) + net.first - net.second
    net.second = net.first
    return y


def keeps_a_view(net, x):
    y = net.layer(x) - net.row
    net.row = net.layer.weight.detach()[0]
    return y


def ties_weights(net, x):
    y = net.other(net.layer(x))
    net.other.weight = net.layer.weight
    return y


def outgrows_its_alias():
    def body(net, x):
        net.total = net.total + 1
        return net.layer(x) + net.total - start

    return Net(body, total=(start := torch.zeros(4)))


def one_tensor_twice():
    zeros = torch.zeros(4)
    return Net(unties, first=zeros, second=zeros)


def with_entropy(_):
    generator = torch.Generator()
    generator.seed()
    return (torch.rand((), generator=generator) > 0.001).float()


def seeds_for_good(_):
    torch.manual_seed(1)
    return torch.rand(())


def filled_queue():
    (waiting := queue.Queue()).put(1.0)
    return waiting


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


def scheduled(factor):
    def make():
        net = scaled(factor, log=[])
        net.optimizer = torch.optim.Adam(net.parameters())
        net.scheduler = torch.optim.lr_scheduler.StepLR(net.optimizer, 1000)
        return net

    return make


def calibrates_once(net, x):
    y = net.norm(net.layer(x))
    net.norm.eval()
    return y


# What the refusal must say, and the model.
REFUSED = {
    "slots": ("holder.count changes", lambda: scaled(counts_in, holder=Slotted())),
    "user_dict": ("holder.data.0", lambda: scaled(counts_by_key, holder=UserDict({0: 0}))),
    "array": ("writes to holder", lambda: scaled(counts_by_key, holder=array.array("i", [0]))),
    "context_variable": ("STEP.set(", lambda: scaled(counts_in_context)),
    "thread_local": ("LOCAL.count changes", lambda: scaled(counts_in_thread)),
    "function_attribute": ("counts_on_itself.count", lambda: scaled(counts_on_itself)),
    "tensor_attribute": ("layer.weight.uses", lambda: scaled(counts_on_a_weight)),
    "imported_module": ("inner.count changes", lambda: scaled(counts_in_an_import)),
    "cached_object": ("cached_settings().count += 1", with_cached_object),
    "environment": ("HIDDEN_COUNT", lambda: scaled(counts_in_the_environment)),
    "count": ("from steps", lambda: scaled(lambda n: late(next(n.steps)), steps=itertools.count())),
    "cycle": ("from signs", lambda: scaled(lambda n: next(n.signs), signs=itertools.cycle([1, 2]))),
    "generator": ("from rate", lambda: scaled(lambda n: next(n.rate), rate=(1 for _ in range(9)))),
    "exhaustion": (
        "from left",
        lambda: scaled(lambda n: next(n.left, None) is None, left=iter(range(99))),
    ),
    "bound_next": ("from tick", lambda: scaled(lambda n: n.tick(), tick=iter([1, 1]).__next__)),
    "partial_next": (
        "from tick",
        lambda: scaled(lambda n: n.tick(), tick=functools.partial(next, iter([1, 1]))),
    ),
    "default_argument": ("next(it)", lambda: scaled(lambda _, it=iter([1, 1]): next(it))),  # noqa: B008
    "queue": ("from jobs", lambda: scaled(lambda n: n.jobs.get_nowait(), jobs=filled_queue())),
    "file": ("from f", lambda: scaled(lambda n: float(n.f.readline()), f=io.StringIO("1\n1\n"))),
    "deadline": ("time.time", lambda: scaled(lambda n: time.time() < n.end, end=time.time() + 9e4)),
    "imported_clock": ("monotonic", lambda: scaled(lambda _: monotonic() % 7)),
    "calendar": ("datetime", lambda: scaled(lambda _: datetime.datetime.now().year / 2000)),
    "new_random": ("no seed", lambda: scaled(lambda _: random.Random().random() > 1e-6)),
    "new_state": ("no seed", lambda: scaled(lambda _: np.random.RandomState().rand() > 1e-6)),
    "new_generator": ("no seed", lambda: scaled(lambda _: np.random.default_rng().random() > 1e-6)),
    "secrets": ("no seed", lambda: scaled(lambda _: secrets.randbelow(10**6) > 0)),
    "urandom": ("os.urandom", lambda: scaled(lambda _: os.urandom(3) != b"abc")),
    "system_seed": ("differs from call to call", lambda: scaled(with_entropy)),
    "kept_generator": (
        "draws from or writes to source",
        lambda: scaled(lambda net: torch.rand((), generator=net.source), source=seeded()),
    ),
    "seed_for_good": ("fork_rng", lambda: scaled(seeds_for_good)),
    "seeded_on_data": (
        "aten.poisson",
        lambda: Net(lambda net, x: net.layer(torch.poisson(x, generator=seeded()))),
    ),
    "epoch": ("from scheduler", scheduled(lambda net: late(net.scheduler.last_epoch))),
    "rate": ("from optimizer", scheduled(lambda net: net.optimizer.param_groups[0]["lr"])),
    "moments": ("from optimizer.state", scheduled(lambda net: len(net.optimizer.state))),
    "mode": ("norm.training changes", lambda: Net(calibrates_once, norm=nn.BatchNorm1d(4))),
    "exact_length": ("pending changes", flushing(lambda size: size == 300)),
    "length_in_rows": ("pending changes", flushing(lambda size: 3 * size - 1 == 59, deque)),
    "two_conditions": ("pending changes", flushing(lambda size: size > 9 and size % 7 == 0)),
    "bits_of_length": ("pending changes", flushing(lambda size: size & 63 == 63)),
    "length_of_dict": ("pending", flushing(lambda size: size in (40, 80), dict)),
    "list_made_late": ("pending changes", flushing(lambda size: size == 9, lambda: None)),
    "list_runs_out": ("tokens changes", lambda: scaled(counts_down, tokens=[0] * 50)),
    "cached_weight": ("first changes", lambda: Net(caches_its_weight, first=None)),
    "counting_hook": ("holder.count", lambda: hooked(lambda w: w.register_hook(counting_hook()))),
    "hook_each_call": ("layer.weight with other hooks", lambda: Net(adds_a_hook)),
    "requires_grad": ("layer.bias with other", lambda: Net(freezes)),
    "writes_gradient": ("hook changes layer.weight", after(lambda w: w.grad.data[0].zero_())),
    "writes_weight": ("hook changes layer.weight", after(lambda w: w.data.sub_(w.grad))),
    "drops_gradient": ("hook changes layer.weight", after(lambda w: setattr(w, "grad", None))),
    "accumulator": (
        "hook changes layer.weight",
        lambda: hooked(lambda w: on_accumulator(w, lambda *_: w.grad.mul_(2), before=False)),
    ),
    "untied": ("first and second start as one tensor", one_tensor_twice),
    "tied": (
        "first and second over the same memory",
        lambda: Net(ties_buffers, first=torch.zeros(4), second=torch.ones(4)),
    ),
    "view": ("over the same memory", lambda: Net(keeps_a_view, row=torch.zeros(4))),
    "tied_weights": ("binds other.weight", lambda: Net(ties_weights, other=nn.Linear(4, 4))),
    "old_alias": ("binds total to a new tensor", outgrows_its_alias),
}


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    outer, inner = types.ModuleType("hidden_settings"), types.ModuleType("hidden_settings.inner")
    outer.inner, inner.count = inner, 0
    monkeypatch.setitem(sys.modules, outer.__name__, outer)
    monkeypatch.setenv("HIDDEN_COUNT", "0")
    return inner


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_and_left_as_it_was(name, settings):
    expected, make = REFUSED[name]
    model = make()
    before = repr(vars(model))
    assert expected in diagnostics_of(model)
    assert repr(vars(model)) == before
    assert (STEP.get(), vars(LOCAL), vars(counts_on_itself), settings.count) == (0, {}, {}, 0)
    assert os.environ["HIDDEN_COUNT"] == "0" and not vars(model.layer.weight)


def test_a_refusal_does_not_advance_the_iterator():
    model = scaled(lambda net: next(net.rates), rates=(rate for rate in (0.1, 0.2)))
    with pytest.raises(firebrick.UnsupportedError, match=r"next\(net.rates\)"):
        compiled(recipe_of(model))
    assert list(model.rates) == [0.1, 0.2]


def test_state_behind_a_global_hook_is_refused():
    with nn.modules.module.register_module_forward_hook(counting_hook()):
        assert "holder.count += 1" in diagnostics_of(Net(plain))


def forked(draw):
    def body(net, x):
        with torch.random.fork_rng():
            torch.manual_seed(11)
            return draw(net.layer(x))

    return lambda: Net(body)


def seeds_the_default_generator(net, x):
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(2)
    noise = torch.randn(4, generator=torch.default_generator)
    torch.default_generator.set_state(state)
    return net.layer(x) * noise


def draws_in_a_row(net, x):
    y, source = net.layer(x), seeded()
    y = y[:, torch.randperm(4, generator=source)] + torch.empty(4).uniform_(-1, 1, generator=source)
    y = y * torch.bernoulli(x.sigmoid(), generator=source) + torch.normal(x, 0.5, generator=source)
    chosen = torch.multinomial(torch.arange(1.0, 5), 4, generator=source)
    return y[:, chosen] + torch.poisson(torch.full((4,), 2.0), source) / 4


def seeds_python(_):
    generator = random.Random()
    generator.seed(3)
    legacy, new = np.random.RandomState(1), copy.deepcopy(np.random.default_rng(2))
    return generator.random() + legacy.rand() + new.random()


def times_itself(net, x):
    start = time.perf_counter()
    y = net.layer(x)
    net.log.append((next(net.numbers), datetime.datetime.now(), time.perf_counter() - start))
    if time.time() - net.reported > 60:
        net.reported = 0.0
    return y


def trims_its_log(net, x):
    net.log.append(x.mean())
    while len(net.log) > 20:
        net.log.pop(0)
    net.window.append(x.mean())
    if len(net.window) == 5:
        net.window.clear()
    return net.layer(x)


def swaps_its_weight(net, x):
    kept = net.layer.weight.data
    net.layer.weight.data = kept.round(decimals=1)
    y = net.layer(x + net.layer.bias)
    net.layer.weight.data = kept
    return y + net.layer(x)


def rounds_straight_through(net, x):
    y = net.layer(x).tanh()
    y.data = y.data.sign()
    return y * net.layer(x)


def shares_memory_harmlessly(net, x):
    net.left.mul_(0.5)
    y = net.layer(x) + net.left - net.right + net.first - 2 * net.second
    net.left, net.right = y.detach()[:2].clone().unbind()
    net.first = net.second = y.detach().mean(0)
    return y


def masks_each_call(net, x):
    net.layer.weight.register_hook(lambda gradient: gradient.tril())
    return net.layer(x)


def with_marked_weight():
    net = scaled(lambda net: getattr(net.layer.weight, "gain", 1.0))
    net.layer.weight.gain = 0.25
    return net


def records_importance():
    net = Net(plain, importance=torch.zeros(4, 4))

    def record(weight):
        net.importance += weight.grad.square()

    net.layer.weight.register_post_accumulate_grad_hook(record)
    return net


SOUND = {
    "timing": lambda: Net(times_itself, log=[], numbers=itertools.count(), reported=time.time()),
    "trimmed_log": lambda: Net(trims_its_log, log=[], window=[]),
    "unused_iterator": lambda: Net(plain, batches=iter([1, 2])),
    "logged_rate": scheduled(lambda net: net.log.append(net.optimizer.param_groups[0]["lr"]) or 1),
    "same_mode_again": lambda: Net(lambda n, x: n.layer(n.drop.eval()(x)), drop=nn.Dropout()),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_no_result_depends_on_is_accepted(name):
    assert not diagnostics_of(SOUND[name]())


FOLLOWED = {
    "fork": forked(lambda y: y @ torch.randn(4, 4) + torch.rand_like(y)),
    "forked_dropout": forked(lambda y: F.dropout(y, 0.4)),
    "default_generator": lambda: Net(seeds_the_default_generator),
    "own_generator": lambda: Net(draws_in_a_row),
    "reseeded": lambda: scaled(lambda n: torch.rand(4, generator=n.g.manual_seed(1)), g=seeded()),
    "derived_seed": lambda: scaled(lambda _: torch.rand(4, generator=seeded(torch.initial_seed()))),
    "seeded_python": lambda: scaled(seeds_python),
    "swapped_weight": lambda: Net(swaps_its_weight),
    "straight_through": lambda: Net(rounds_straight_through),
    "harmless_sharing": lambda: Net(
        shares_memory_harmlessly, **{n: torch.rand(4) for n in ("left", "right", "first", "second")}
    ),
    "same_hook_again": lambda: Net(masks_each_call),
    "weight_attribute": with_marked_weight,
    "reading_hook": records_importance,
    "accumulator": lambda: hooked(lambda w: on_accumulator(w, lambda g: (g[0] * 3,), before=True)),
}


@pytest.fixture(scope="module")
def all_followed():
    """One model of them all, beside the same model in plain eager torch."""
    torch.manual_seed(0)
    parts = nn.ModuleDict({name: make() for name, make in FOLLOWED.items()})
    model = Net(lambda net, x: torch.stack([part(x) for part in net.parts.values()]), parts=parts)
    recipe = recipe_of(model)
    brick, losses = compiled(recipe), []
    for x in torch.randn(4, 3, 4):
        recipe.train.optimizer.zero_grad()
        (loss := recipe.train.loss(model, x)).backward()
        recipe.train.optimizer.step()
        losses.append((brick.train_step(x).loss, loss.item()))
    return brick.state_dict(), model.state_dict(), losses


@pytest.mark.parametrize("name", FOLLOWED)
def test_trains_as_eager(name, all_followed):
    actual, expected, losses = all_followed
    keys = [key for key in expected if key.startswith(f"parts.{name}.")]
    assert keys
    for key in keys:
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-5, atol=1e-6, err_msg=key)
    np.testing.assert_allclose(*zip(*losses, strict=True), rtol=1e-5)


def test_a_setting_that_the_first_call_notes_costs_no_eager_run():
    runs = []

    class Noting(nn.Linear):
        def forward(self, x):
            if getattr(self, "kind", None) is None:
                self.kind = "wide" if x.shape[1] > 2 else "narrow"
            return super().forward(x) * (2 if self.kind == "wide" else 3)

    with mock.patch.object(side_effects, "_run", lambda *args, **_: runs.append(args)):
        assert not diagnostics_of(Noting(4, 4))
    assert not runs


@pytest.mark.parametrize("reads_in_training", [True, False])
def test_a_flag_that_training_sets_once_is_refused_if_any_call_reads_it(reads_in_training):
    def factor(net):
        found = 2 if net.has_trained and net.training == reads_in_training else 1
        net.has_trained |= net.training
        return found

    recipe = recipe_of(scaled(factor, has_trained=False))
    with pytest.raises(firebrick.UnsupportedError, match="has_trained changes here"):
        plan_recipe(dataclasses.replace(recipe, inputs=(torch.ones(3, 4),)))


def test_another_thread_keeps_its_generator_during_a_trace():
    def draw():
        torch.manual_seed(3)
        return [*torch.rand(2, generator=torch.default_generator).tolist(), torch.rand(()).item()]

    def interrupted(x):
        assert pool.submit(draw).result() == expected
        return F.dropout(x)

    expected, following = draw(), torch.rand(2)
    with ThreadPoolExecutor(1) as pool:
        assert not diagnostics_of(Net(lambda net, x: net.layer(interrupted(x))))
    assert torch.equal(torch.rand(2), following)


def test_builds_in_two_threads_give_the_same_brick(tmp_path):
    def build(name):
        brick = firebrick.load(firebrick.build(recipe, tmp_path / name))
        return brick.train_step(torch.ones(3, 4)).loss

    recipe = recipe_of(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(build, ["first.brick", "second.brick"])
    assert first == second
