"""Each sampler's draws in a brick against torch's own, by the Kolmogorov-Smirnov test."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import firebrick
from tests.support.compare import Functions
from tests.support.per_example import assert_batches_as_a_loop

COUNT = 20000
# Two samples of one distribution are further apart than this once in a million times.
LIMIT = 2.7 * (2 / COUNT) ** 0.5

# Each takes a tensor of one parameter, and is tried with these values of it.
SAMPLERS = {
    "rand": (torch.rand_like, [0]),
    "randn": (lambda x: torch.randn(x.shape, dtype=torch.float64), [0]),
    "normal": (lambda x: torch.normal(x, x), [3]),
    "randint": (lambda x: torch.randint_like(x, -3, 4), [0]),
    "random": (lambda x: x.long().random_(), [0]),
    "random_below": (lambda x: x.clone().random_(5), [0]),
    "random_from": (lambda x: x.to(torch.int8).random_(100, None), [0]),
    "bernoulli": (torch.bernoulli, [0, 0.3, 1]),
    "exponential": (lambda x: x.clone().exponential_(2), [0]),
    "cauchy": (lambda x: x.clone().cauchy_(1, 2), [0]),
    "geometric": (lambda x: x.clone().geometric_(0.2), [0]),
    "log_normal": (lambda x: x.clone().log_normal_(0.5, 1.5), [0]),
    "rrelu": (lambda x: F.rrelu(x, 0.1, 0.4, training=True), [-2, 2]),
    "multinomial": (lambda x: (x[:, None] + torch.arange(4)).multinomial(2)[:, 1], [0.5]),
    "gamma": (torch._standard_gamma, [0.1, 1, 50]),
    "dirichlet": (lambda x: torch._sample_dirichlet(x[:, None] + torch.arange(3))[:, 0], [0.5]),
    "poisson": (torch.poisson, [0, 0.5, 9.9, 10, 1e4]),
    "binomial": (lambda x: torch.binomial(torch.full_like(x, 60), x), [0, 0.1, 0.2, 0.7, 0.99, 1]),
}
FUNCTIONS = Functions(
    {name: (sampler, torch.ones(COUNT)) for name, (sampler, _) in SAMPLERS.items()}, gradients=False
)


def distance(a, b):
    both = np.concatenate([a, b])
    below_a, below_b = (np.searchsorted(np.sort(each), both, "right") for each in (a, b))
    return abs(below_a - below_b).max() / COUNT


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, (_, values) in SAMPLERS.items() for value in values]
)
def test_distribution_is_torchs(name, value):
    parameter = torch.full([COUNT], float(value))
    ours, theirs = FUNCTIONS.model.methods[name](parameter), SAMPLERS[name][0](parameter).numpy()
    assert ours.dtype == theirs.dtype
    assert distance(ours, theirs) < LIMIT


def test_draws_are_unrelated_between_calls_and_between_neighbours():
    first, second = (FUNCTIONS.model.methods["rand"](torch.ones(COUNT)) for _ in range(2))
    correlations = np.corrcoef([first, second, np.roll(first, 1), np.roll(second, 1)])
    assert abs(correlations - np.eye(4)).max() < 5 / COUNT**0.5


@pytest.mark.parametrize("name", ["normal", "bernoulli", "poisson"])
def test_a_negative_parameter_raises(name):
    with pytest.raises(ValueError, match=r"negative|not from 0 to 1"):
        FUNCTIONS.model.methods[name](-torch.ones(COUNT))


@pytest.mark.parametrize(
    ("kind", "op"),
    [("Gamma", "_standard_gamma"), ("Beta", "_dirichlet"), ("Dirichlet", "_dirichlet")],
)
def test_a_gradient_through_a_concentration_is_refused_by_name(kind, op):
    def draw(x):
        return getattr(torch.distributions, kind)(*[x] * (1 + (kind != "Dirichlet"))).rsample()

    with pytest.raises(firebrick.UnsupportedError, match=f"aten.{op}_grad: .*\n.*backward pass"):
        Functions({kind: (draw, torch.ones(3))}).check(kind)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_dp_sgd_batches_each_case_as_a_loop_over_the_examples(name):
    assert_batches_as_a_loop(FUNCTIONS, name)
