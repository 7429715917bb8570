"""torch.func's transforms and forward_ad, in results and in losses."""

import math

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import func, nn

import firebrick
from tests.support.compare import Functions, assert_same_weights, batch, eager_step, regressor

torch.manual_seed(0)
X, T = torch.randn(3, 4), torch.randn(3, 4)
WEIGHT, MASK = torch.randn(4, 4), torch.eye(3, 4, dtype=torch.bool)
GRU = nn.GRU(4, 4).requires_grad_(False)


def network(x):
    return (F.layer_norm(x @ WEIGHT, [4]).tanh() * x / 3).softmax(-1)


def energy(row):
    return network(row).square().sum()


def by_jvp(function):
    return lambda x, t: func.jvp(function, (x,), (t,)), X, T


def by_duals(function):
    def run(x, t):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, t))))

    return run, X, T


def written_in_place(x):
    h = torch.zeros(3, 4)
    h[1:] = x[:2].sin()
    return h.mul_(2).add_(x)


def smoothed(x):
    return firebrick.scan(lambda level, row: ((level + row).tanh(), level), x[0], x)[1]


FUNCTIONS = Functions(
    {
        "jvp": by_jvp(network),
        "duals": by_duals(lambda x: (x @ WEIGHT).tanh() * x / 3),
        "an infinity times a constant": by_jvp(
            lambda x: (x.masked_fill(MASK, -math.inf) * torch.tensor([2.0])).exp()
        ),
        "an infinity times a number": by_duals(
            lambda x: (x.masked_fill(MASK, -math.inf) / 2).exp()
        ),
        "in place": by_duals(written_in_place),
        "scan": by_duals(smoothed),
        "recurrent": by_duals(lambda x: GRU(x)[0]),
        "jacfwd": (func.jacfwd(network), X[0]),
        "hessian of each row": (torch.vmap(func.hessian(energy)), X),
        "jvp of jvp": by_jvp(lambda x: func.jvp(torch.sin, (x * 2,), (x,))[1]),
    }
)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_their_gradients(name):
    FUNCTIONS.check(name)


def test_a_checked_brick_trains_on_derivatives(tmp_path):
    def loss(model, x, y):
        curvature = torch.vmap(func.hessian(lambda row: model(row).sum()))(x)
        return F.mse_loss(func.jvp(model, (x,), (x,))[1], y) + curvature.square().mean()

    module = regressor()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    recipe = firebrick.Recipe(module, train=firebrick.Objective(loss, batch(0), optimizer))
    with firebrick.load(firebrick.build(recipe, tmp_path / "model.brick")) as model:
        model.train_step(*batch(1))
        eager_step(module, optimizer, batch(1), loss=loss)
        assert_same_weights(model, module)
