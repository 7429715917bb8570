import contextvars
import copy
import dataclasses
import functools
import itertools
import logging
import os
import sys
import threading
import time
import types
from typing import NamedTuple

import pytest
import torch
from torch import nn

import firebrick
from firebrick.export.decompositions import table
from firebrick.tools.jit import jitted as jit_module
from firebrick.tools.jit.jitted import JitStats, jit
from firebrick.tools.write_back import write_back
from tests.support.compare import compiled

OFFSET = 0.0


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Scaled(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.layer, self.settings, self.mask = nn.Linear(4, 4), {"scale": 2.0}, torch.ones(4)
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        y = (self.layer(x) * self.mask + self.shift) * self.settings["scale"] + OFFSET
        return (y if self.training else -y) ** self.power


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def agrees(fast, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), fast.module(*args, **kwargs))


def test_sees_every_change_of_weights_without_compiling_again():
    module, x = Scaled(), torch.randn(3, 4)
    fast, layer = jit(module), module.layer
    assert fast.warm_up(x)

    def step():
        layer.weight.grad = torch.ones(4, 4)
        torch.optim.AdamW(module.parameters(), lr=0.5, fused=True).step()

    changes = [
        step,
        lambda: module.load_state_dict(Scaled().state_dict()),
        lambda: layer.weight.data.mul_(2),
        lambda: layer.bias.detach().numpy().fill(3),
        lambda: module.shift.add_(1),
        lambda: setattr(layer.weight, "data", torch.randn(4, 4)),
        lambda: setattr(layer.weight, "data", layer.weight.data.t()),
        lambda: layer.weight.data.add_(1),
        lambda: setattr(layer.bias, "data", torch.randn(5)[1:]),
        lambda: layer.bias.data.add_(1),
        module.share_memory,
        lambda: module.shift.add_(1),
    ]
    for change in changes:
        change()
        agrees(fast, x)
    assert fast.stats == JitStats(hits=len(changes), misses=1)


SETTINGS = {
    "parameter": lambda fast, _: setattr(fast.layer, "bias", nn.Parameter(torch.randn(4))),
    "submodule": lambda fast, _: setattr(fast, "layer", nn.Linear(4, 4)),
    "mode": lambda fast, _: fast.eval(),
    "nested_attribute": lambda fast, _: fast.settings.update(scale=3.0),
    "plain_tensor": lambda fast, _: fast.mask.data.mul_(2),
    "hook": lambda fast, _: fast.layer.register_forward_hook(lambda _, args, out: out + 1),
    "class_attribute": lambda _, patch: patch.setattr(Scaled, "power", 2),
    "global": lambda _, patch: patch.setitem(globals(), "OFFSET", 1.0),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_compiles_again_when_a_setting_changes(name, monkeypatch):
    fast, x = jit(Scaled()), torch.randn(3, 4)
    before = fast(x)
    SETTINGS[name](fast, monkeypatch)
    assert not torch.allclose(fast(x), before)
    agrees(fast, x)
    assert fast.stats == JitStats(hits=1, misses=2)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def installed(source, monkeypatch):
    """A module that seems to belong to an installed package."""
    package = types.ModuleType("installed")
    package.__file__ = os.path.join("site-packages", "installed.py")
    exec(compile(source, package.__file__, "exec"), vars(package))
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return package


def test_sees_settings_wherever_they_are_kept(monkeypatch):
    variable, local = contextvars.ContextVar("scale", default=1.0), threading.local()
    slotted, event, data = Slotted(), threading.Event(), bytearray([1])
    prior, cached = torch.distributions.Normal(0.0, 1.0), functools.cache(lambda: Slotted())
    package = installed("GAIN = 1.0\ndef gain(): return GAIN", monkeypatch)

    def forward(x):
        numbers = [variable.get(), getattr(local, "value", 1.0), slotted.value, cached().value]
        numbers += [float(os.getenv("JIT_SCALE", "1")), event.is_set(), data[0], package.gain()]
        return torch.nn.functional.silu(x) * torch.tensor(numbers) + prior.loc

    changes = [
        lambda: variable.set(2.0),
        lambda: setattr(local, "value", 2.0),
        lambda: setattr(slotted, "value", 2.0),
        lambda: setattr(cached(), "value", 2.0),
        cached.cache_clear,
        lambda: monkeypatch.setenv("JIT_SCALE", "2"),
        event.set,
        lambda: data.__setitem__(0, 2),
        lambda: setattr(package, "GAIN", 2.0),
        lambda: prior.loc.add_(1),
        lambda: monkeypatch.setattr(torch.nn.functional, "silu", lambda x: 2 * x.sigmoid() * x),
    ]
    monkeypatch.setattr(jit_module, "MOST_RECOMPILES", len(changes))
    fast, x = jit(Function(forward)), torch.randn(8)
    for change in changes:
        before = fast(x)
        change()
        after = fast(x)
        assert not torch.allclose(after, before)
        torch.testing.assert_close(after, forward(x))
    assert fast.stats == JitStats(hits=len(changes) - 1, misses=len(changes) + 1)


def test_what_cannot_be_watched_stays_in_eager(tmp_path, monkeypatch):
    rates, numbers, file = iter([1.0, 2.0, 3.0]), itertools.count(), tmp_path / "scale"
    file.write_text("1")
    source = "import time\ndef early(): return time.time() < 1e11"
    package, x = installed(source, monkeypatch), torch.ones(2)
    by_iterator = jit(Function(lambda x: x * next(rates)))
    assert [by_iterator(x)[0] for _ in range(3)] == [1, 2, 3]
    for forward in (
        lambda x: x * float(file.read_text()),
        lambda x: x * (time.time() < 1e11),
        lambda x: x * package.early(),
        lambda x: (next(numbers), x * 2)[1],
    ):
        assert not jit(Function(forward)).warm_up(x)
    assert next(numbers) == 1


def test_a_branch_on_the_gradient_mode_is_followed():
    fast, x = jit(Function(lambda x: x * 2 if torch.is_grad_enabled() else -x)), torch.ones(2)
    assert fast.warm_up(x)
    with torch.enable_grad():
        agrees(fast, x)


def test_follows_a_module_that_it_only_closes_over():
    other, x = nn.Linear(4, 4), torch.randn(3, 4)
    inner = jit(other)
    fast = jit(Function(lambda x: inner(x)))
    assert fast.warm_up(x)
    other.bias.data.add_(1)
    agrees(fast, x)
    with torch.enable_grad():
        assert fast(x).requires_grad
    assert fast.stats == JitStats(misses=2, fallbacks=1)


def test_gives_up_on_a_setting_that_keeps_changing(monkeypatch, caplog):
    monkeypatch.setattr(jit_module, "MOST_RECOMPILES", 1)
    fast = jit(Scaled())
    for scale in range(4):
        fast.settings["scale"] = scale
        agrees(fast, torch.randn(3, 4))
    assert fast.stats == JitStats(misses=2, fallbacks=2)
    assert "settings.scale keeps changing" in caplog.text


def test_a_recurrent_layer_is_compiled():
    fast = jit(nn.GRU(3, 4))
    for x in torch.randn(2, 3, 2, 3):
        agrees(fast, x)
    assert fast.stats == JitStats(hits=1, misses=1)


def test_keeps_the_most_recently_used_programs():
    fast = jit(nn.Tanh(), cache_size=2)
    for rank in (1, 2, 1, 3, 1, 2):
        agrees(fast, torch.randn([2] * rank))
    assert fast.stats == JitStats(hits=2, misses=4)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Result:
    pair: Pair
    more: dict


def test_takes_and_returns_the_modules_own_structures():
    def forward(batch, *, scale, label):
        x = batch["x"][0] * scale
        return Result(Pair(x - 1, x + 1), {"label": label, "best": x.max(0), "none": None})

    fast, x = jit(Function(forward)), torch.randn(5)
    fast.warm_up({"x": [torch.randn(5)]}, scale=1.5, label="a")
    with torch.inference_mode():
        result = fast({"x": [x]}, scale=2.0, label="a")
        fast({"x": [x]}, scale=3.0, label="a")
    assert fast.stats == JitStats(hits=2, misses=1)
    assert type(result) is Result and type(result.pair) is Pair
    torch.testing.assert_close(result.pair, (x * 2 - 1, x * 2 + 1))
    assert (result.more["best"].indices, result.more["label"]) == (x.argmax(), "a")


def observed():
    module, seen = nn.Linear(4, 4), []
    module.register_forward_hook(lambda _, args, out: seen.append(out))
    return module


FALLBACKS = {
    "draws random numbers": nn.Dropout,
    "changes running_": lambda: nn.BatchNorm1d(4),
    "changes an argument in place": lambda: nn.ReLU(inplace=True),
    "changes seen": observed,
    "x if x.sum() > 0 else -x": lambda: Function(lambda x: x if x.sum() > 0 else -x),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_falls_back_with_the_effects_of_eager_and_says_why_once(reason, caplog):
    module = FALLBACKS[reason]()
    twin, fast = copy.deepcopy(module), jit(module)
    for seed, x in enumerate(torch.randn(3, 5, 4)):
        outcomes = []
        for call in (fast, twin):
            torch.manual_seed(seed)
            outcomes.append((call(given := x.clone()), given, call.state_dict(), torch.rand(1)))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert fast.stats == JitStats(fallbacks=3)
    (record,) = (record for record in caplog.records if record.name.startswith("firebrick"))
    assert record.levelno == logging.WARNING and reason in record.getMessage()


def test_a_float_that_is_returned_follows_its_argument():
    fast = jit(Function(lambda x, scale: (x * scale, scale + 1)))
    assert [fast(torch.ones(2), scale)[1] for scale in (1.0, 2.0)] == [2, 3]


def test_training_goes_through_eager():
    fast, x = jit(nn.Linear(4, 4)), torch.randn(3, 4)
    with torch.enable_grad():
        assert fast.warm_up(x)
        fast(x).sum().backward()
    assert fast.bias.grad.tolist() == [3] * 4
    assert fast.stats == JitStats(misses=1, fallbacks=1)
    assert copy.deepcopy(fast).bias is not fast.bias


def test_does_not_trust_code_that_differs_from_eager(monkeypatch, caplog):
    monkeypatch.setattr(table, "_USERS", {})
    firebrick.register_decomposition(torch.ops.aten.tanh.default)(lambda x: x.sigmoid())
    fast = jit(nn.Tanh())
    assert not fast.warm_up(torch.randn(4))
    agrees(fast, torch.randn(4))
    assert "does not equal eager" in caplog.text


def test_a_bad_index_raises_as_in_eager():
    fast = jit(nn.Embedding(3, 2))
    assert fast.warm_up(torch.tensor([0, 2]))
    with pytest.raises(IndexError, match="index out of range in self"):
        fast(torch.tensor([0, 3]))


def test_trained_weights_are_written_back_or_nothing_is():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(6, 4)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    objective = firebrick.Objective(lambda m, x: (m(x) - x).square().mean(), (x,), optimizer)
    brick = compiled(firebrick.Recipe(module, (x,), objective))
    fast = jit(module).eval()
    before = fast(x)
    brick.train_step(x)
    other = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(5))
    weight = other[0].weight.clone()
    with pytest.raises(firebrick.StateError, match=r"1.weight: float32\[4\].*float32\[5\]"):
        write_back(brick, other)
    assert torch.equal(other[0].weight, weight)
    write_back(brick, module)
    assert not torch.allclose(fast(x), before)
    torch.testing.assert_close(fast(x), torch.from_numpy(brick.predict(x)))
    assert fast.stats == JitStats(hits=2, misses=1)
