"""Runs a training script with and without `jit`, and compares all that it leaves behind."""

import torch
from torch import nn
from torch.optim import Optimizer

import firebrick


def small(*middle, width=6):
    return nn.Sequential(nn.Linear(4, width), *middle, nn.Tanh(), nn.Linear(width, 2))


def batch(rows=5):
    return torch.randn(rows, 4), torch.randn(rows, 2)


def left_in(value):
    """Copies of all that training changes in a module or an optimizer."""
    if isinstance(value, nn.Module):
        gradients = {name: p.grad for name, p in value.named_parameters()}
        flags = [p.requires_grad for p in value.parameters()], value.training
        return left_in([dict(value.state_dict()), gradients, flags])
    if isinstance(value, Optimizer):
        return left_in(value.state_dict())
    if isinstance(value, dict):
        return {key: left_in(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(left_in, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def assert_same(actual, expected, path="", **tolerance):
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}", **tolerance)
    elif isinstance(expected, list):
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{number}]", **tolerance)
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, msg=lambda m: f"{path}: {m}", **tolerance)
    else:
        assert actual == expected, path


def as_in_eager(script, rtol=1e-4, atol=2e-5, **options):
    """`script(jit)` yields what to compare as it goes. Returns the last function that it jitted."""
    made = []

    def jit(function):
        made.append(firebrick.jit(function, **options))
        return made[-1]

    runs = []
    for decorator in (lambda function: function, jit):
        torch.manual_seed(0)
        runs.append([*map(left_in, script(decorator)), torch.get_rng_state().tolist()])
    assert_same(runs[1], runs[0], rtol=rtol, atol=atol)
    return made[-1]


def counts(step):
    return step.stats.hits, step.stats.misses, step.stats.fallbacks
