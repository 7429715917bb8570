"""A GPU's norm, deciding kernel and update, whose threads share the elements and the buckets."""

import copy

import pytest
import torch
from torch import nn

import firebrick
from tests.support.compare import assert_same_weights, compiled, eager_step
from tests.support.optimizers import Counting


def scaled_sum(model, scale):
    return sum((weight * weight).sum() for weight in model) * scale


def trained(sizes, optimizer_of):
    torch.manual_seed(0)
    module = nn.ParameterList(torch.randn(size) for size in sizes)
    objective = firebrick.Objective(scaled_sum, (torch.tensor(1.0),), optimizer_of(module), 1.0)
    model = compiled(firebrick.Recipe(module, train=objective), targets=["cuda"])
    return model, (twin := copy.deepcopy(module)), optimizer_of(twin)


def test_the_norm_holds_for_gradients_whose_squares_leave_float32():
    model, module, _ = trained([40_001], lambda x: torch.optim.SGD(x.parameters(), lr=0.0))
    for scale in 1e30, 1.0, 1e-30, 0.0:
        expected = 2 * scale * module[0].double().norm().item()
        found = model.train_step(torch.tensor(scale)).grad_norm
        assert found == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.slow
def test_more_buckets_than_the_deciding_kernel_has_threads():
    def adam(module):
        groups = [{"params": [x], "lr": 1e-3 * (1 + n % 7)} for n, x in enumerate(module)]
        return torch.optim.Adam(groups)

    model, module, optimizer = trained([3] * 260, adam)
    for scale in map(torch.tensor, (1.0, 3.0)):
        _, norm = eager_step(module, optimizer, (scale,), 1.0, scaled_sum)
        assert model.train_step(scale).grad_norm == pytest.approx(norm, rel=1e-5)
    assert_same_weights(model, module)


@pytest.mark.slow
def test_buckets_that_write_their_groups_settings_do_not_race():
    def counting(module):
        return Counting([{"params": [x]} for x in module])

    model, module, optimizer = trained([3, 50, 7], counting)
    for scale in map(torch.tensor, (1.0, 3.0, 2.0)):
        eager_step(module, optimizer, (scale,), 1.0, scaled_sum)
        model.train_step(scale)
    assert_same_weights(model, module)
