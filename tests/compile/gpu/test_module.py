"""A GPU's module: which one a GPU takes, how it is checked, and kernels with many buffers."""

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.pipeline import compile_recipe
from firebrick.compile.targets import resolve_targets
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.model import Model
from firebrick.runtime.system import detect
from tests.support import cuda
from tests.support.compare import batch, regressor

CUDA = pytest.param("cuda", marks=pytest.mark.standin)


@pytest.mark.parametrize(("capability", "chosen"), [(75, "sm_70"), (90, "sm_80"), (120, "sm_80")])
@pytest.mark.standin
def test_a_gpu_takes_the_newest_ptx_that_it_runs(capability, chosen):
    modules = [target.module for target in resolve_targets(["h100", "t4", "cuda", "cpu"])]
    with cuda.configured(capability=capability):
        assert len(modules) == 3 and detect.best_module(modules, "cuda")["target"] == chosen
    message = r"sm_80 needs compute capability 8\.0, not 6\.1"
    with cuda.configured(capability=61), pytest.raises(firebrick.BrickError, match=message):
        detect.best_module(modules, "cuda")


@pytest.mark.parametrize("target", [CUDA, "emulated-gpu"])
def test_a_build_checks_a_gpu_module_that_it_can_run(target, tmp_path, monkeypatch):
    recipe, path = firebrick.Recipe(regressor(), batch(0)[:1]), tmp_path / "model.brick"
    firebrick.build(recipe, path, [target])
    assert read_brick(path).manifest["verification"] == "verified"
    assert firebrick.verify(path, recipe, steps=1).ok
    monkeypatch.setattr(Workgroup, "fused", lambda self, a, b, c: a * b * 1.01 + c)
    with pytest.raises(firebrick.VerificationError):
        firebrick.build(recipe, tmp_path / "wrong.brick", ["cpu", target])


class Crowd(nn.Module):
    """Sums many weights, in a matmul's kernel, in a loop, and in a softmax's."""

    def __init__(self, width):
        super().__init__()
        self.terms = nn.ParameterList(torch.randn(width) for _ in range(34))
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


@pytest.mark.slow
@pytest.mark.parametrize("target", [CUDA, "emulated-gpu"])
@pytest.mark.parametrize("width", [7, 30_000])  # the longer rows do not fit in shared memory
def test_a_kernel_takes_any_number_of_buffers(width, target):
    def loss(model, x):
        return model(x).square().mean()

    module, x = Crowd(width), torch.randn(3, 4)
    objective = firebrick.Objective(loss, (x,), torch.optim.SGD(module.parameters()))
    brick = compile_recipe(firebrick.Recipe(module, train=objective), [target], packed=False)
    found = Model(brick, 1, device=target).gradients(x)
    (expected := loss(module, x)).backward()
    np.testing.assert_allclose(found.loss, expected.item(), rtol=1e-5)
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(found.gradients[name], weight.grad, rtol=1e-3, atol=1e-5)
