"""What ordinary models do in Python either trains as in eager, or is refused with its line."""

import copy
import functools
import random
import types
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.jit._script import script  # neither has a public name since torch 2.16
from torch.jit._trace import trace
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import firebrick
from tests.support.compare import compiled

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Full backward hook"
)


class Net(nn.Module):
    """`body(self, x)` after a layer, with any further attributes."""

    def __init__(self, body, layer=None, **attributes):
        super().__init__()
        self.layer, self.body = nn.Linear(4, 4) if layer is None else layer, body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.body(self, x)


def plain(net, x):
    return net.layer(x)


def recipe_of(model, **options):
    x, optimizer = torch.randn(3, 4), torch.optim.SGD(model.parameters(), lr=0.05)
    objective = firebrick.Objective(lambda m, x: m(x).square().mean(), (x,), optimizer)
    return firebrick.Recipe(model, train=objective, **options)


def refusal(model, **options):
    with pytest.raises(firebrick.UnsupportedError) as caught:
        compiled(recipe_of(model, **options))
    return str(caught.value)


def hooked():
    net, features = Net(lambda net, x: net.layer(x) + net.features["seen"]), {}
    net.features = features
    net.layer.register_forward_pre_hook(lambda _, args: args[0] * 2)
    net.layer.register_forward_hook(lambda _, args, out: features.update(seen=out.tanh()))
    net.layer.register_full_backward_hook(lambda _, given, out: None)
    net.layer.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return net


def closing_over_a_parameter(reentrant):
    layer = nn.Linear(4, 4)
    weight = layer.weight

    def inner(h):
        return (h @ weight).sin() + F.one_hot(h.argmax(1), 4)

    return Net(lambda net, x: checkpoint(inner, net.layer(x), use_reentrant=reentrant), layer)


def with_teacher():
    teacher = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    return Net(lambda net, x: net.layer(x) - teacher(x))


def logs(net, x):
    net.calls += 1
    net.last = y = net.layer(x)
    net.history.append(y.detach())
    net.meter.total = net.meter.total + y.detach().mean()
    return y


def caches(net, x):
    if net.table is None or net.size < x.shape[1]:
        net.size, net.table = x.shape[1], torch.arange(x.shape[1]).cos()
    return net.layer(x) * net.table


def constrains(net, x):
    net.layer.weight.data.clamp_(-0.3, 0.3)
    net.layer.bias.data = net.layer.bias.data * 0.5
    return net.layer(x)


def never_drops(net, x):
    return x if net.training and torch.rand([]) < 0.0 else net.layer(x)


def reads_fixed_values(net, x):
    sizes = torch.arange(1, 4).tolist()
    scale = np.sqrt(net.scale.numpy()) * np.array([1.0, 2.0, 3.0, 4.0], "float32")
    return net.layer(x).reshape(x.shape[0] * 2, -1).reshape(sizes[2], -1) * torch.from_numpy(scale)


def distributions(net, x):
    y = net.layer(x)
    normal, classes = torch.distributions.Normal(y, y.exp()), torch.distributions.Categorical
    divergence = torch.distributions.kl_divergence(normal, torch.distributions.Normal(0.0, 1.0))
    chosen = classes(logits=y).log_prob(x.argmax(1))[:, None]
    return (normal.log_prob(x) + divergence + chosen) / 8


def without_autocast(net, x):
    with torch.autocast("cpu", enabled=False):
        return net.layer(x.float())


@torch.library.custom_op("capture_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() ** 3)


@torch.library.custom_op("capture_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / 2)


firebrick.register_decomposition(torch.ops.capture_tests.halve.default)(lambda x: x / 2)


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 2}


WORKING = {
    "hooks": hooked,
    "weight_norm": lambda: Net(plain, parametrizations.weight_norm(nn.Linear(4, 4))),
    "spectral_norm": lambda: Net(plain, parametrizations.spectral_norm(nn.Linear(4, 4))),
    "hooked_weight_norm": lambda: Net(plain, nn.utils.weight_norm(nn.Linear(4, 4))),
    "hooked_spectral_norm": lambda: Net(plain, nn.utils.spectral_norm(nn.Linear(4, 4))),
    "normalised_rnn": lambda: Net(
        lambda net, x: net.layer(x)[0], parametrizations.weight_norm(nn.RNN(4, 4), "weight_hh_l0")
    ),
    "checkpoint": lambda: closing_over_a_parameter(False),
    "reentrant_checkpoint": lambda: closing_over_a_parameter(True),
    "teacher": with_teacher,
    "logging": lambda: Net(logs, calls=0, history=[], meter=types.SimpleNamespace(total=0.0)),
    "lazy_cache": lambda: Net(caches, table=None, size=0),
    "data_writes": lambda: Net(constrains),
    "layer_drop_at_zero": lambda: Net(never_drops),
    "fixed_values": lambda: Net(reads_fixed_values, scale=torch.rand(4)),
    "distributions": lambda: Net(distributions),
    "autocast_off": lambda: Net(without_autocast),
    "custom_op": lambda: Net(lambda net, x: net.layer(halve(x))),
    "extra_state": lambda: Net(plain, WithExtraState(4, 4)),
    "compiled": lambda: Net(plain, torch.compile(nn.Linear(4, 4), backend="eager")),
    "scripted": lambda: Net(plain, script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))),
    "traced": lambda: Net(plain, trace(nn.Linear(4, 4), torch.ones(3, 4))),
}


@pytest.fixture(scope="module")
def all_working():
    """One model of them all, since a module takes as long to compile as a few kernels."""
    torch.manual_seed(0)
    parts = nn.ModuleDict({name: make() for name, make in WORKING.items()})
    model = Net(lambda net, x: torch.stack([part(x) for part in net.layer.values()]), parts)
    recipe = recipe_of(model)
    brick, losses = compiled(recipe), []
    for x in torch.randn(3, 3, 4):
        recipe.train.optimizer.zero_grad()
        with torch.compiler.set_stance("force_eager"):
            (loss := recipe.train.loss(model, x)).backward()
        recipe.train.optimizer.step()
        losses.append((brick.train_step(x).loss, loss.item()))
    return brick.state_dict(), model.state_dict(), losses


@pytest.mark.parametrize("name", WORKING)
def test_trains_as_eager(name, all_working):
    actual, expected, losses = all_working
    keys = [key for key in expected if key.startswith(f"layer.{name}.") and "_extra_s" not in key]
    assert keys
    for key in keys:
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-5, atol=1e-6, err_msg=key)
    np.testing.assert_allclose(*zip(*losses, strict=True), rtol=1e-5)


def test_building_changes_nothing(tmp_path):
    meter, teacher, seen = types.SimpleNamespace(total=0.0), nn.Linear(4, 4), []
    layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    model = Net(logs, layer, calls=0, history=seen, meter=meter)
    layer.register_forward_hook(lambda _, args, out: out + teacher(out))
    recipe = recipe_of(model, inputs=(torch.randn(3, 4),))
    layer[0].bias.grad, layer[2].training = torch.ones(4), False
    state, attributes = copy.deepcopy(model.state_dict()), dict(vars(model))
    generator, flags = torch.get_rng_state(), [module.training for module in model.modules()]
    firebrick.build(recipe, tmp_path / "model.brick")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (vars(model), seen, meter.total) == (attributes, [], 0.0)
    assert [module.training for module in model.modules()] == flags
    assert layer[0].bias.grad.tolist() == [1] * 4
    assert layer[0].weight.grad is None and teacher.weight.grad is None
    assert not recipe.train.optimizer.state
    assert torch.equal(torch.get_rng_state(), generator)


def warms_up(net, x):
    net.steps += 1
    return net.layer(x) * min(1, net.steps / 100)


def switches_late(net, x):
    net.schedule.steps += 1
    return net.layer(x) * (2 if net.schedule.steps > 1000 else 1)


def remembers(net, x):
    y = net.layer(x if net.hidden is None else x + net.hidden)
    net.hidden = y.detach()
    return y


def calibrates_once(net, x):
    if net.mean is None:
        net.mean = x.mean(0)
    return net.layer(x - net.mean)


def queues(net, x):
    net.queue.append(x)
    return net.layer(net.queue[0] if len(net.queue) > 50 else x)


def averages(net, x):
    net.average = 0.9 * net.average + 0.1 * x.mean()
    return net.layer(x - net.average)


def counting_in_a_closure():
    count = 0

    def body(net, x):
        nonlocal count
        count += 1
        return net.layer(x) * (count // 500 + 1)

    return Net(body)


def flips(net, x):
    y = net.layer(x)
    return -y if random.random() < 0.001 else y


def mixes(net, x):
    weight = np.random.beta(1, 1)
    return net.layer(x) * weight


def draws(net, x):
    return net.layer(x) * net.generator.normal()


def accumulates(net, x):
    net.total += x.sum()
    return net.layer(x) * net.total


REFUSED = {
    "net.steps += 1": lambda: Net(warms_up, steps=0),
    "net.schedule.steps += 1": lambda: Net(switches_late, schedule=types.SimpleNamespace(steps=0)),
    "net.hidden = y.detach()": lambda: Net(remembers, hidden=None),
    "net.mean = x.mean(0)": lambda: Net(calibrates_once, mean=None),
    "net.queue.append(x)": lambda: Net(queues, queue=deque(maxlen=64)),
    "net.average = 0.9": lambda: Net(averages, average=torch.zeros(())),
    "count += 1": counting_in_a_closure,
    "random.random() < 0.001": lambda: Net(flips),
    "np.random.beta(1, 1)": lambda: Net(mixes),
    "net.generator.normal()": lambda: Net(draws, generator=np.random.default_rng(0)),
    "net.total += x.sum()": lambda: Net(accumulates, total=torch.zeros(())),
    "torch.rand([]) < 0.1": lambda: Net(lambda n, x: x if torch.rand([]) < 0.1 else n.layer(x)),
}


@pytest.mark.parametrize("line", REFUSED)
def test_is_refused_with_its_line_and_left_as_it_was(line):
    model = REFUSED[line]()
    before = repr(vars(model)), random.getstate(), repr(np.random.get_state())
    message = refusal(model)
    assert line in message and "test_capture.py" in message
    assert (repr(vars(model)), random.getstate(), repr(np.random.get_state())) == before


def test_a_buffer_that_grows_once_builds_after_a_first_call():
    def body(net, x):
        if len(net.table) != len(x):
            net.table = torch.arange(len(x))[:, None] * 0.5
        return net.layer(x) + net.table

    net, x = Net(body), torch.randn(3, 4)
    net.register_buffer("table", torch.zeros(1, 1), persistent=False)
    message = refusal(net)
    assert "buffer table from torch.float32[1, 1] into torch.float32[3, 1]" in message
    assert "run the model before building" in message
    expected = net(x).detach()
    found = compiled(firebrick.Recipe(net, (x,))).predict(x)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_what_training_leaves_in_python_cannot_reach_predict():
    def body(net, x):
        if net.training:
            net.scale = x.std()
        return net.layer(x) / net.scale

    assert "net.scale = x.std()" in refusal(Net(body, scale=1.0), inputs=(torch.randn(3, 4),))


def test_every_kind_of_refusal_is_listed_at_once():
    def body(net, x):
        y = net.layer(x)
        cubed = cube(x)
        if cubed.sum() > 0:
            y = y + 1
        listed = x.tolist()
        array = torch.linalg.eigvals(x[:, :3]).abs().numpy()
        kept = y[x > 0]
        return kept.sum() + y * listed[0][0] * float(array[0]) + x.max().item()

    message = refusal(Net(body))
    for line in ("cube(x)", "if cubed", "x.tolist()", ".numpy()", "y[x > 0]", ".item()"):
        assert line in message
    assert "capture_tests.cube" in message and "linalg_eig" in message


@pytest.mark.parametrize("cached", [functools.cache, functools.lru_cache(4)])
def test_a_cached_function_keeps_no_tensor_of_the_trace(cached):
    ramp = cached(lambda size: {"ramp": torch.arange(size) / size})
    model, x = Net(lambda net, x: net.layer(x) * ramp(4)["ramp"]), torch.randn(3, 4)
    with pytest.raises(firebrick.UnsupportedError, match="depends on the data"):
        compiled(firebrick.Recipe(Net(lambda _, x: (x * ramp(4)["ramp"])[x > 0]), (x,)))
    brick = compiled(recipe_of(model, inputs=(x,)))
    torch.testing.assert_close(torch.from_numpy(brick.predict(x)), model(x))


def test_a_dropout_rate_can_be_an_argument():
    x = torch.ones(4000)
    method = firebrick.Method(lambda _, x, rate: F.dropout(x, rate), (x, 0.5))
    drop = compiled(firebrick.Recipe(nn.Identity(), methods={"drop": method})).methods["drop"]
    np.testing.assert_allclose(np.unique(drop(x, 0.2)), [0, 1.25])
    assert (drop(x, 0.2) == 0).mean() == pytest.approx(0.2, abs=0.03)
    assert (drop(x, 0.0) == 1).all() and (drop(x, 1.0) == 0).all()
    with pytest.raises(firebrick.InputError, match="dropout rate"):
        drop(x, 1.5)


def test_a_closure_over_the_example_is_refused():
    x = torch.randn(3, 4)
    recipe = firebrick.Recipe(Net(lambda net, _: net.layer(x)), (x,))
    with pytest.raises(firebrick.UnsupportedError, match="the example itself"):
        compiled(recipe)
