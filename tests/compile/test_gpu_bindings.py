"""Kernels with more buffers than IREE's CUDA driver takes, run on the emulated GPU."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.iree import compiler
from firebrick.compile.iree.native import retargeted
from firebrick.compile.pipeline import compile_recipe
from firebrick.compile.targets import resolve_targets
from firebrick.runtime.model import Model, poison_arenas
from tests.support.compare import TARGET

GPU = "emulated-gpu" if TARGET == "cpu" else TARGET
DRIVER_LIMIT = 16


class Crowd(nn.Module):
    """Sums many weights, in a matmul's kernel, in a loop, and in rows too long to be shared."""

    def __init__(self, width):
        super().__init__()
        self.terms = nn.ParameterList(torch.randn(width) for _ in range(22))
        self.first = nn.Linear(4, width)
        self.register_buffer("keep", torch.rand(width) < 0.7)

    def mixed(self, h):
        for number, term in enumerate(self.terms):
            h = h * 0.9 + term if number % 2 else h - term
        return h * self.keep

    def forward(self, x):
        h = self.mixed(self.first(x))
        last, _ = firebrick.scan(lambda h, row: (self.mixed(h + row).tanh(), row), h[0], h)
        return last + self.mixed(h.softmax(-1)).log_softmax(-1)


@pytest.fixture
def bindings(monkeypatch):
    """How many each dispatch has, in the module that was compiled last."""
    counts, compile_module = [], compiler.compile_module

    def counting(text, target, cache):
        dispatches = re.findall(r"stream\.cmd\.dispatch.*", text)
        counts[:] = [line.count("%bound") for line in dispatches]
        return compile_module(text, target, cache=cache) if target.device != "cpu" else b"unused"

    monkeypatch.setattr(compiler, "compile_module", counting)
    return counts


def test_a_cpu_brick_of_many_inputs_is_retargeted(bindings):
    def weighted(model, *xs):
        return sum(x * number for number, x in enumerate(xs)).tanh()

    xs = tuple(torch.randn(24, 3, 5) / 50)
    recipe = firebrick.Recipe(nn.Identity(), methods={"sum": firebrick.Method(weighted, xs)})
    brick = compile_recipe(recipe, ["cpu"])
    assert max(bindings) > DRIVER_LIMIT
    model = Model(retargeted(brick, resolve_targets([GPU]), cache=True), 1, device=GPU)
    assert max(bindings) <= DRIVER_LIMIT
    np.testing.assert_allclose(model.methods["sum"](*xs), weighted(None, *xs), atol=1e-5)


@pytest.mark.parametrize("width", [7, pytest.param(9000, marks=pytest.mark.slow)])
def test_weights_and_gradients_that_share_no_memory_are_staged(width, bindings):
    def loss(model, x):
        return model(x).square().mean()

    module, x = Crowd(width), torch.randn(3, 4)
    objective = firebrick.Objective(loss, (x,), torch.optim.SGD(module.parameters()))
    brick = compile_recipe(firebrick.Recipe(module, train=objective), [GPU], packed=False)
    assert max(bindings) == DRIVER_LIMIT
    found = Model(brick, 1, device=GPU).gradients(x)
    (expected := loss(module, x)).backward()
    np.testing.assert_allclose(found.loss, expected.item(), rtol=1e-5)
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(found.gradients[name], weight.grad, rtol=1e-3, atol=1e-5)


def test_staged_buffers_have_the_size_of_the_call(bindings):
    """The weights are larger than the arena, so that is what is staged, with its table of sizes."""

    def mixed(model, x):
        return sum(x * weight[: x.shape[0]] for weight in model).tanh()

    module = nn.ParameterList(torch.randn(2000) / 9 for _ in range(22))
    rows = {0: torch.export.Dim("rows", max=300)}
    methods = {"mixed": firebrick.Method(mixed, (torch.randn(3),), dynamic_shapes=(rows,))}
    brick = compile_recipe(firebrick.Recipe(module, methods=methods), [GPU], packed=False)
    poison_arenas(model := Model(brick, 1, device=GPU))
    for x in map(torch.randn, [300, 1, 37]):
        np.testing.assert_allclose(model.methods["mixed"](x), mixed(module, x).detach(), atol=1e-5)
    assert max(bindings) == DRIVER_LIMIT and 3 in bindings  # a copy that takes the table
