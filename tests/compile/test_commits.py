"""Calls that write state in place give what eager torch gives, whatever their writes read."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.pipeline import compile_recipe, plan_recipe
from firebrick.runtime.model import Model
from tests.support.compare import GPU, TARGET, assert_same_weights, everything

SIDE = 11


class State(nn.Module):
    def __init__(self, side=SIDE):
        super().__init__()
        torch.manual_seed(0)
        for name in "weight", "mean", "square", "grad", "teacher", "fixed":
            self.register_buffer(name, torch.rand(side, side))
        self.register_buffer("narrow", torch.rand(side, side).bfloat16())
        self.register_buffer("row", torch.rand(side))
        self.register_buffer("step", torch.ones(()))
        self.register_buffer("rate", torch.tensor(0.1))


def adam(s, x, *, transposed=False):
    gradient = (x @ s.weight).tanh().T @ x
    gradient = gradient.T if transposed else gradient
    norms = torch.stack([torch.linalg.vector_norm(each) for each in (gradient, x, s.row)])
    s.grad.copy_(gradient * (1 / torch.linalg.vector_norm(norms)).clamp(max=1))
    s.step += 1
    s.mean.lerp_(s.grad, 0.1)
    s.square.mul_(0.9).addcmul_(s.grad, s.grad, value=0.1)
    s.weight -= s.rate / (1 - 0.9**s.step) * s.mean / (s.square.sqrt() + 1e-3)
    return norms


def uses_new_weight(s, x):
    adam(s, x)
    return x @ s.weight


def averages_old_and_new(s, x):
    s.teacher.lerp_(s.weight, 0.3)
    adam(s, x, transposed=True)
    s.narrow.copy_(s.narrow * 0.5 + s.weight.round())
    return s.teacher.sum()


def rotates(s, x):
    old = s.weight.clone()
    s.weight.copy_(s.mean)
    s.mean.copy_(s.grad + x.sum())
    s.grad.copy_(old)


def reads_other_elements(s, x):
    s.teacher += s.weight.T
    s.weight.copy_(s.weight.T * 0.5 + s.mean.flip(0))
    s.mean += s.mean[3] * s.fixed
    s.grad.copy_(s.grad.roll(1, 1) + s.square[:, :1])
    s.square *= x.mean()


def broadcasts_old_values(s, x):
    s.weight += s.step * s.row
    s.row.mul_(s.step).sub_(x[0])
    s.step *= 0.5
    s.mean += s.step / x.shape[0]


def repeats_scalars(s, x):
    for each, zero in (s.weight, 0.0), (s.mean, -0.0), (s.square, 0.0):
        each += (s.rate * x[0, 0]).exp() * torch.copysign(s.rate, s.rate * zero)
    s.rate *= 1.5
    s.grad += (s.rate * x[0, 0]).exp()


def patches(s, x):
    s.mean += s.weight
    s.weight[2] = x[0]
    s.grad += s.weight


METHODS = adam, uses_new_weight, averages_old_and_new, rotates
METHODS += reads_other_elements, broadcasts_old_values, repeats_scalars, patches


def checked(s, x, index):
    return adam(s, x)[index]


def recipe_of(state, functions):
    x, free = torch.randn(5, len(state.row)), {0: torch.export.Dim("rows", min=2, max=9)}
    methods = {f.__name__: firebrick.Method(f, (x,), dynamic_shapes=(free,)) for f in functions}
    methods["checked"] = firebrick.Method(checked, (x, torch.tensor([1])))
    return firebrick.Recipe(state, methods=methods)


@pytest.mark.parametrize(
    ("target", "side"),
    [
        (TARGET, SIDE),
        pytest.param(TARGET, 400, marks=pytest.mark.slow),
        pytest.param(GPU, SIDE, marks=pytest.mark.slow),
    ],
)
def test_writes_see_the_values_that_eager_sees(target, side):
    state = State(side)
    model = Model(compile_recipe(recipe_of(copy.deepcopy(state), METHODS), [target]), 2)
    for rows, function in enumerate(METHODS, 2):
        x = torch.randn(rows, side) / side
        actual, expected = model.methods[function.__name__](x), function(state, x)
        if expected is not None:
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
        found = {k: torch.tensor(v.astype(np.float32)) for k, v in model.state_dict().items()}
        torch.testing.assert_close(found, {k: v.float() for k, v in state.state_dict().items()})
    before = everything(model)
    with pytest.raises(IndexError):
        model.methods["checked"](torch.randn(5, side), torch.tensor([3]))
    assert everything(model) == before


def test_an_update_needs_no_scratch_but_its_gradient_and_is_one_call():
    state = State(1200)
    methods = plan_recipe(recipe_of(state, [adam])).manifest["methods"]
    (program,) = methods["adam"]["programs"]
    assert program["schedule"]["scratch_size"] < 1.1 * state.weight.nbytes
    assert len(program["schedule"]["commit"]) == 1


def test_more_tensors_than_a_kernel_takes_can_rotate():
    def shift(s, x):
        values = [x, *(each.clone() for each in s.buffers())]
        for each, value in zip(s.buffers(), values, strict=False):
            each.copy_(value)

    state, x = nn.Module(), torch.randn(3)
    for number in range(40):
        state.register_buffer(f"b{number}", torch.randn(3))
    recipe = firebrick.Recipe(state, methods={"shift": firebrick.Method(shift, (x,))})
    model = Model(compile_recipe(recipe, [TARGET], packed=False), 1)
    model.methods["shift"](x)
    shift(state, x)
    assert_same_weights(model, state, rtol=0, atol=0)
