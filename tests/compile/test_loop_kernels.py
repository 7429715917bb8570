"""Loops that run as one kernel give what a dispatch for each stage gives, and what eager does."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.codegen.cpu import fused_loop, generate
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.model import Model


def linear_recurrence(model, a, x):
    return firebrick.scan(lambda h, row: (h := row[0] * h + row[1], h), x[:, 0], (a, x), dim=1)[1]


def matrix_state(model, q, k):
    def body(state, row):
        state = 0.9 * state + row[1][..., None] * row[0][..., None, :]
        return state, (row[0][..., None, :].expand(-1, -1, 2, -1) @ state).sum(-2)

    return firebrick.scan(body, q.new_zeros(*q.shape[1:], q.shape[-1]), (q, k))[1]


def rows_meet(model, x):
    def body(h, row):
        return (h := (h.roll(1, 0) + h.flip(1) + row).tanh()), h

    return firebrick.scan(body, x[0], x)[1]


def batch_mean(model, x):
    return firebrick.scan(lambda h, row: (h := (row - h.mean(0)).tanh(), h), x[0], x)[1]


def many_buffers(model, x):
    def body(parts, row):
        return [(part * 0.5 + row + n).sin() for n, part in enumerate(parts)], parts[0]

    last, ys = firebrick.scan(body, [x[0] * n for n in range(20)], x)
    return ys + sum(last)


def layer(name):
    return lambda model, x: model[name](x)[0]


def cases():
    random = np.random.default_rng(0)
    model, found = nn.ModuleDict(), {}
    for number, kind in enumerate((nn.LSTM, nn.GRU, nn.RNN, nn.LSTM)):
        rows, hidden = int(random.integers(9, 42)), int(random.integers(17, 70))
        model[name := f"{kind.__name__}{number}"] = kind(3, hidden, bidirectional=number == 1)
        found[name] = layer(name), [(41, rows, 3)], True
    return model, found | {
        "channels": (linear_recurrence, [(1, 300, 331)] * 2, True),
        "sequences": (linear_recurrence, [(7, 300, 45)] * 2, True),
        "matrix state": (matrix_state, [(60, 3, 2, 19)] * 2, True),
        "rows meet": (rows_meet, [(50, 24, 40)], False),
        "batch mean": (batch_mean, [(50, 24, 40)], None),
        "many buffers": (many_buffers, [(50, 6, 70)], True),
    }


torch.manual_seed(0)
MODEL, CASES = cases()
INPUTS = {name: [torch.rand(shape) for shape in shapes] for name, (_, shapes, _) in CASES.items()}


def with_gradients(function):
    def both(model, *inputs):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in inputs]
            y = function(model, *inputs)
            return y, *torch.autograd.grad(y.sin().sum(), inputs)

    return both


@pytest.fixture(scope="module")
def built():
    groups = {}

    def build(name):
        def spy(loop):
            groups.setdefault(name, []).append(
                (found := fused_loop.division_of(loop)) and found.groups
            )
            return found

        method = firebrick.Method(with_gradients(CASES[name][0]), INPUTS[name])
        with mock.patch.object(generate, "division_of", spy):
            brick = compile_recipe(firebrick.Recipe(MODEL, methods={name: method}), ["cpu"])
        return brick, groups[name]

    return build


@pytest.mark.parametrize("name", CASES)
def test_a_loop_kernel_equals_eager_on_any_threads(built, name):
    (brick, groups), (function, _, divides) = built(name), CASES[name]
    assert all(groups) and divides in (None, max(groups) > 1)
    expected = with_gradients(function)(MODEL.double(), *(x.double() for x in INPUTS[name]))
    MODEL.float()
    alone, shared = (Model(brick, threads).methods[name](*INPUTS[name]) for threads in (1, 3))
    for one, three, wanted in zip(alone, shared, expected, strict=True):
        np.testing.assert_array_equal(one, three)
        scale = wanted.abs().max().item()
        np.testing.assert_allclose(one, wanted.detach(), rtol=0, atol=2e-5 * scale)


def test_a_dispatch_for_each_stage_agrees(built):
    inputs, (fused, _) = INPUTS["LSTM0"], built("LSTM0")
    with mock.patch.object(fused_loop, "division_of", return_value=None):
        plain, groups = built("LSTM0")
    assert groups[-1] is None
    ours, theirs = (Model(brick, 2).methods["LSTM0"](*inputs) for brick in (fused, plain))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)
