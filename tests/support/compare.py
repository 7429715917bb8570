"""Helpers that compile many functions into one module, and compare each with eager torch."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import firebrick
from firebrick.compile.codegen import integer_dots
from firebrick.compile.pipeline import compile_recipe
from firebrick.compile.targets import INTEGERS, TARGETS, resolve_targets
from firebrick.runtime.manifest import entries
from firebrick.runtime.model import Model, session_of
from tests.support import cuda
from tests.support.instructions import SpelledOutCalls, emulated

TILES = [name for name, target in TARGETS.items() if not target.parent]
BF16_TILES = ["x86-64-v4-bf16", pytest.param("aarch64-bf16", marks=pytest.mark.slow)]
# With emulated-gpu or cuda, the suites that compare functions with eager torch test that.
TARGET = os.environ.get("TEST_TARGET", "cpu")
GPU = "emulated-gpu" if cuda.unavailable() and TARGET != "cuda" else "cuda"


def use_tile(target, monkeypatch):
    """LLVM splits or widens vectors, so this machine can run any target's tile.

    Instructions for bfloat16 and for small integers are emulated.
    """
    (host,), wanted = resolve_targets(["cpu"]), TARGETS[target]
    own = vars(host.needed_for().unit.integer_dot).values()
    monkeypatch.setattr(integer_dots, "call", SpelledOutCalls(integer_dots.call, list(own)))
    for each in host, host.needed_for(INTEGERS), host.needed_for():
        monkeypatch.setitem(TARGETS, each.name, emulated(each, wanted))


def compiled(recipe, threads=2, targets=(TARGET,)):
    """A model that no verification has seen, for tests that do their own comparing."""
    return Model(compile_recipe(recipe, targets), threads)


def scratch_size(recipe):
    """The most that any program needs, found without compiling."""
    with mock.patch("firebrick.compile.iree.compiler.compile_module", return_value=b"unused"):
        calls = entries(compile_recipe(recipe, ["cpu"]).manifest).values()
    return max(each["schedule"]["scratch_size"] for call in calls for each in call["programs"])


def in_bf16(function):
    """Gives the function its floats in bfloat16, and returns its result in float32."""

    def run(*inputs):
        return function(*(x.bfloat16() if x.is_floating_point() else x for x in inputs)).float()

    return run


def with_gradients(function):
    """Returns the function's results, then the gradients of a weighted sum of them."""

    def run(*inputs):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            results = tree_leaves(function(*leaves))
            terms = [
                (result * (torch.arange(result.numel()).reshape(result.shape) % 7 - 2.5)).sum()
                for result in results
                if result.requires_grad
            ]
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            found = torch.autograd.grad(sum(terms), wanted, allow_unused=True) if terms else []
        return [*results, *(gradient for gradient in found if gradient is not None)]

    return run


class Functions:
    """`cases` maps a name to (function, *inputs). All are compiled together, on first use."""

    def __init__(self, cases, *, gradients=True, targets=(TARGET,)):
        wrap = with_gradients if gradients else lambda function: function
        self.cases = {name: (wrap(function), inputs) for name, (function, *inputs) in cases.items()}
        self._targets, self._brick, self._models = targets, None, {}

    def __iter__(self):
        return iter(self.cases)

    def __len__(self):
        return len(self.cases)

    def __contains__(self, name):
        return name in self.cases

    @property
    def model(self):
        return self._on(None)

    @property
    def recipe(self):
        methods = {
            name: firebrick.Method(lambda _, *args, function=function: function(*args), inputs)
            for name, (function, inputs) in self.cases.items()
        }
        return firebrick.Recipe(torch.nn.Identity(), methods=methods)

    def _on(self, device):
        if self._brick is None:
            self._brick = compile_recipe(self.recipe, self._targets)
        if device not in self._models:
            self._models[device] = Model(self._brick, 2, device=device)
            self._prepare(self._models[device])
        return self._models[device]

    def _prepare(self, model):
        pass

    def check(self, name, rtol=1e-4, atol=1e-5, device=None):
        function, inputs = self.cases[name]
        actual = self._on(device).methods[name](*inputs)
        actual = tree_map_only(lambda leaf: hasattr(leaf, "shape"), torch.from_numpy, actual)
        expected = function(*(x.clone() for x in inputs))
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def regressor():
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3))


def batch(number, rows=8):
    """For `regressor`."""
    generator = torch.Generator().manual_seed(number)
    return torch.randn(rows, 5, generator=generator), torch.randn(rows, 3, generator=generator)


def mse(model, x, y):
    return nn.functional.mse_loss(model(x), y)


def eager_step(module, optimizer, arguments, clip_norm=None, loss=mse):
    """Returns the loss and the norm before clipping."""
    module.zero_grad()
    value = loss(module, *arguments)
    value.backward()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    norm = nn.utils.clip_grad_norm_(parameters, clip_norm or float("inf"))
    optimizer.step()
    return value.item(), norm.item()


def assert_same_weights(model, module, rtol=1e-4, atol=1e-5):
    state = {key: torch.tensor(array) for key, array in model.state_dict().items()}
    torch.testing.assert_close(state, dict(module.state_dict()), rtol=rtol, atol=atol)


def everything(model):
    """The bytes of every weight, buffer and moment."""
    state = session_of(model).state
    arrays = {name: state.tensor(name) for name in state.places} | state.named_moments()
    return {name: array.tobytes() for name, array in arrays.items()}


def assert_attends_in_bf16(method, function, inputs):
    """`method` is the compiled `with_gradients(in_bf16(function))`, on batches of heads.

    Every other head is NaN, so that whatever one leaves on a kernel's stack would spoil the next.
    """
    heads, rest = [x.bfloat16().float() for x in inputs[:3]], inputs[3:]
    for each in heads:
        each[::2] = torch.nan
    exact = with_gradients(function)(*(x.double() for x in heads), *rest)
    for actual, expected in zip(method(*heads, *rest), exact, strict=True):
        error = (torch.tensor(actual) - expected)[1::2].abs().max()
        assert error <= 2**-6 * expected[1::2].abs().max() + 1e-6
