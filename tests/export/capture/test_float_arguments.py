"""A float argument is an input of the brick, and acts in the model as a Python float does."""

import math
import numbers

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import firebrick
from tests.support.compare import compiled

X = torch.linspace(-2, 3, 6)


def discounted(x, a, b):
    weight, total = a, x
    for _ in range(3):
        weight *= a
        weight += b
        total = total + weight * x
    return total * a


def by_type(x, a, b):
    tests = [
        isinstance(a, float),
        isinstance(a * 2, numbers.Real),
        isinstance(a, torch.Tensor),
        torch.is_tensor(a),
        type(a) is float,
        type({"b": b}["b"]) in (int, float),
        type(a > b) is bool,
        type(x) is float,
        isinstance(float, type),
        hasattr(a, "shape"),
        np.isscalar(a),
    ]
    return x + sum(2**place * test for place, test in enumerate(tests))


def repeated(x, a, b):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = checkpoint(lambda x: (x * torch.tensor(a - b)).sin(), x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)[0]


CASES = {
    "arithmetic": lambda x, a, b: [
        x * (a - b),
        x + a % 7,
        x * (a // 4 - b // 4),
        x * ((a / b - 1) * 1e8),
        x * (abs(-a) ** 2 - b**2) / a,
        x * (a > b),
        x * (np.float64(2) * a - 2 * b + (a != b)),
    ],
    "promotion": lambda x, a, b: [
        x.sum() * a,
        x.double() * a,
        x.long() * a,
        (x > 0) * a,
        a / x.sum(),
        (a - b) ** x.abs(),
        torch.where(x > 0, a, b),
        x.clamp(max=a - b - 29),
        x.masked_fill(x > 0, a),
        x * (1j * (a - b)),
    ],
    "constructors": lambda x, a, b: [
        torch.tensor(a),
        torch.tensor([[a, 1], [2.5, b]], dtype=torch.float64),
        torch.as_tensor(a - b).long(),
        torch.full((2, 3), a - b),
        torch.full_like(x.long(), fill_value=a - b),
        x.double().new_tensor([a]),
        torch.distributions.Normal(x, a - b).log_prob(x * 2),
    ],
    "in_place": discounted,
    "by_type": by_type,
    "scan": lambda x, a, b: firebrick.scan(lambda h, x: (h / (a - b) + x, h), a - b, x),
    "checkpoint": repeated,
}


def recipe_of(cases):
    methods = {
        name: firebrick.Method(lambda _, *args, case=case: case(*args), (X, 2.0, 1.0))
        for name, case in cases.items()
    }
    return firebrick.Recipe(nn.Identity(), methods=methods)


@pytest.fixture(scope="module")
def model():
    return compiled(recipe_of(CASES))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("floats", [(0.75, -0.5), (1.7e9 + 30, 1.7e9)])
def test_a_float_acts_as_in_python(model, name, floats):
    found = torch.utils._pytree.tree_map(torch.from_numpy, model.methods[name](X, *floats))
    torch.testing.assert_close(found, CASES[name](X, *floats), rtol=1e-5, atol=1e-5)


def test_a_division_by_zero_raises(model):
    with pytest.raises(firebrick.InputError, match="divided by zero"):
        model.methods["arithmetic"](X, 1.0, 0.0)


@pytest.mark.parametrize(
    "case",
    [
        lambda x, a, b: x / max(a, 1.0) if isinstance(a, float) else x,
        lambda x, a, b: x * math.sqrt(a),
        lambda x, a, b: x * np.exp(a),
        lambda x, a, b: x * round(a),
        lambda x, a, b: x * {2.0: 3}.get(a, 1),
    ],
)
def test_python_that_needs_the_value_is_refused(case):
    with pytest.raises(firebrick.UnsupportedError, match="A float among the example's arguments"):
        compiled(recipe_of({"case": case}))


class Logging(nn.Linear):
    def forward(self, x, rate):
        self.last_rate = rate
        return super().forward(F.dropout(x, rate, self.training)) * (1 - rate)


def test_a_build_with_floats_passes_its_check(tmp_path):
    def loss(model, x, rate):
        return model(x, rate).square().mean() * rate

    net, batch = Logging(3, 2), (X.view(2, 3), np.float32(0.25))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    objective = firebrick.Objective(loss, batch, optimizer, batch_weight=lambda x, rate: len(x))
    path = firebrick.build(firebrick.Recipe(net, (batch[0], 0.5), objective), tmp_path / "a.brick")
    found = firebrick.load(path).predict(batch[0], 0.125)
    np.testing.assert_allclose(found, net.eval()(batch[0], 0.125).detach(), rtol=1e-5)
