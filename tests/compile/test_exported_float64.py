"""Exported MLIR computes float64 as a brick does, under iree-compile's default flags."""

import numpy as np
import pytest
import torch
from torch import nn

from firebrick import Method, Objective, Recipe
from tests.support.compare import compiled
from tests.support.exported import Iree, Lambda, assert_close


def run(function, inputs, results, folder):
    recipe = Recipe(nn.Identity(), methods={"all": Method(lambda _, *x: function(*x), inputs)})
    return Iree(recipe, folder).compile().run("method.all", inputs, results)


def flushed(x):
    """IREE's workers take denormals for zero."""
    return torch.where(x.abs() < torch.finfo(x.dtype).tiny, x * 0, x)


def test_every_operation_gives_the_bits_that_the_cpu_gives(tmp_path):
    def operations(x, y, single, whole):
        return (
            *(x + y, x - y, x * y, x / y, x.sqrt(), x.floor(), x.ceil(), x.trunc(), x.round()),
            *(x < y, x >= y, x == y, x != y, -x.abs(), x.float(), x.clamp(-9e18, 9e18).long()),
            *(single.double(), whole.double(), whole.to(torch.uint64).double(), (x > 0).double()),
        )

    def drawn(spread):
        scales = 2.0 ** torch.randint(-spread, spread, (4000,)).double()
        return flushed(torch.randn(4000, dtype=torch.float64) * scales)

    limits = np.finfo(np.float64)
    edges = [0, 1, 0.5, 1.5, 2**-53, 1 + 2**-52, 1 + 2**-24, 2**53, limits.max, limits.tiny * 3]
    special = torch.tensor([*edges, 3.4028235677973366e38, np.inf, np.nan], dtype=torch.float64)
    special = torch.cat([special, -special])
    near, short = drawn(4), drawn(30).float().double()
    x = torch.cat([special.repeat(26), drawn(1020), drawn(40), near, short])
    y = torch.cat([special.repeat_interleave(26), drawn(1020), drawn(40), near + drawn(20) / 2**30])
    y = torch.cat([y, drawn(30).float().double()])
    whole = torch.randint(-(2**63), 2**63 - 1, x.shape) >> torch.randint(64, x.shape)
    whole[:3] = torch.tensor([-(2**63), 2**63 - 1, 2**53 + 1])
    inputs = x, y, flushed(x.float()), whole
    expected = list(operations(*inputs))
    expected[4] = torch.from_numpy(np.sqrt(x.numpy(), where=x.numpy() >= 0, out=x.numpy() * np.nan))
    actual = run(operations, inputs, len(expected), tmp_path)
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        wanted = (flushed(wanted) if wanted.is_floating_point() else wanted).numpy()
        np.testing.assert_array_equal(got, wanted, str(number), strict=True)
        assert not (np.signbit(got) != np.signbit(wanted))[wanted == 0].any(), number


def test_running_totals_and_wide_functions_lose_nothing(tmp_path):
    def functions(many, near_one, matrix):
        return (
            many.cumsum(0),
            near_one.cumprod(0),
            (matrix.abs() * 8).round().exp2().log2(),
            torch.arange(0.5, 1000, 0.1) * near_one[0],
            ((near_one.double() + 1e9) - 1e9).float(),
            torch.linalg.inv(matrix),
        )

    hilbert = 1 / (torch.arange(1.0, 6) + torch.arange(5.0)[:, None])
    inputs = torch.full((1_000_000,), 0.1), torch.full((100_000,), 1 + 2**-20), hilbert
    expected = [*functions(*inputs)[:-1], torch.linalg.inv(hilbert.double()).float()]
    assert_close(run(functions, inputs, len(expected), tmp_path), expected, rtol=2e-7, atol=0)


@pytest.mark.slow
def test_a_float64_model_predicts_and_gives_gradients(tmp_path):
    model = nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.GELU(), nn.Linear(9, 3)).double()
    x, weights = torch.randn(5, 6, dtype=torch.float64), list(model.parameters())
    objective = Objective(
        lambda m, x: m(x).logsumexp(1).sin().sum(), (x,), torch.optim.SGD(weights)
    )
    module = Iree(Recipe(model, (x,), objective), tmp_path).compile()
    assert_close(module.run("main", [x], 1), model(x), rtol=1e-12, atol=1e-14)
    loss = objective.loss(model, x)
    expected = [loss, *torch.autograd.grad(loss, weights)]
    actual = module.run("gradients.train", [*weights, x], len(expected))
    assert_close(actual, expected, rtol=1e-11, atol=1e-13)


@pytest.mark.slow
def test_special_functions_and_draws_equal_a_bricks(tmp_path):
    def functions(model, x):
        return x.lgamma(), torch.special.i0(x), x.logcumsumexp(0), torch.empty_like(x).cauchy_()

    x = torch.rand(2000) * 20
    recipe = Recipe(nn.Identity(), methods={"all": Method(functions, (x,))})
    actual = Iree(recipe, tmp_path).compile().run("method.all", [x, torch.tensor([0, 1])], 4)
    expected = list(map(torch.tensor, compiled(recipe).methods["all"](x)))
    assert_close(actual, expected, rtol=1e-6, atol=1e-7)


def test_native_float64_is_never_narrowed(tmp_path):
    model, x = Lambda(lambda x: ((x.double() + 1e9) - 1e9).float()), torch.rand(5)
    module = Iree(Recipe(model, (x,)), tmp_path, native_float64=True)
    with pytest.raises(RuntimeError, match="--iree-input-demote-f64-to-f32=false"):
        module.compile()
    module.compile("--iree-input-demote-f64-to-f32=false")
    assert_close(module.run("main", [x], 1), model(x))
