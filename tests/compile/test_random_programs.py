"""Seeded random chains of views, writes, reductions and matmuls, with their gradients.

They exercise what no single op can: lazy views, fusion, and the reuse of scratch memory.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import Functions

SIZES = [1, 2, 3, 4, 6, 9, 17, 40]


def axis(r, x):
    return r.randrange(x.ndim)


def fitted(other, x):
    """The other value's elements, repeated or cut to the shape of x."""
    if other.numel() != x.numel():
        other = other.flatten().repeat(math.ceil(x.numel() / other.numel()))[: x.numel()]
    return other.reshape(x.shape)


def reshaped(r, x, other):
    first = r.choice([n for n in SIZES if x.numel() % n == 0])
    second = r.choice([n for n in SIZES if x.numel() // first % n == 0])
    return x.reshape(r.choice([(first, -1), (first, second, -1), (-1, first)]))


def sliced(r, x, other):
    dim = axis(r, x)
    return x[
        (slice(None),) * dim + (slice(r.randint(0, x.shape[dim] // 2), None, r.randint(1, 2)),)
    ]


def written(r, x, other):
    copy = x.clone()
    part = sliced(r, copy.transpose(0, -1), None)
    part.mul_(0.5).add_(fitted(other, part))
    return copy


def indices(r, x, dim):
    """Depends on the data, but never on its rounding."""
    size = x.shape[dim]
    return (torch.arange(r.randint(1, 2 * size)) * 5 + (x.sum() < 1e9)) % size


def scattered(r, x, other):
    index = indices(r, x, dim := axis(r, x))
    return x.index_add(dim, index, fitted(other, x).index_select(dim, index.flip(0)))


def multiplied(r, x, other):
    columns = r.choice(SIZES)
    weight = fitted(other, torch.empty(columns, x.shape[-1])) / x.shape[-1]
    if r.random() < 0.5:
        return F.linear(x, weight, weight[:, 0])
    return weight @ x.reshape(-1, x.shape[-1]).t()


STEPS = [
    lambda r, x, other: x.tanh(),
    lambda r, x, other: F.gelu(x) - x.sigmoid(),
    lambda r, x, other: x + fitted(other, x),
    lambda r, x, other: x * fitted(other, x).sin(),
    lambda r, x, other: x - x.mean(axis(r, x), keepdim=True),
    lambda r, x, other: x.mean(axis(r, x), keepdim=x.ndim == 1),
    lambda r, x, other: x.softmax(axis(r, x)),
    lambda r, x, other: x.cumsum(dim := axis(r, x)) / x.shape[dim],
    lambda r, x, other: x.permute(r.sample(range(x.ndim), x.ndim)),
    lambda r, x, other: x.flip(axis(r, x)),
    lambda r, x, other: x.unsqueeze(dim := axis(r, x)).expand(*x.shape[:dim], 3, *x.shape[dim:]),
    lambda r, x, other: torch.cat([x, fitted(other, x).cos()], axis(r, x)),
    lambda r, x, other: F.pad(
        x, [r.randint(0, 2), r.randint(-1, 2) if x.shape[-1] > 1 else 0], value=0.5
    ),
    lambda r, x, other: x.unfold(dim := axis(r, x), min(x.shape[dim], 3), r.randint(1, 3)),
    lambda r, x, other: x.index_select(dim := axis(r, x), indices(r, x, dim)),
    *(reshaped, reshaped, sliced, written, scattered, multiplied, multiplied),
]


def program(seed):
    def run(*inputs):
        r, values = random.Random(seed), list(inputs)
        for _ in range(12):
            x = r.choice(values[-3:])
            if x.ndim > 4 or x.numel() > 200_000:
                x = x.flatten()[:100_000]
            values.append(r.choice(STEPS)(r, x, r.choice(values)))
        return [values[-1], values[-2], r.choice(values) + 0]

    r, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [r.choices(SIZES, k=r.randint(1, 3)) for _ in range(2)]
    return run, *(torch.randn(shape, generator=generator) for shape in shapes)


@pytest.mark.parametrize(
    "group", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))]
)
@pytest.mark.sampled(2)
def test_random_programs_equal_eager(group):
    functions = Functions({str(seed): program(seed) for seed in range(12 * group, 12 * group + 12)})
    for name, (function, inputs) in functions.cases.items():
        exact = function(*(x.double() for x in inputs))
        for actual, expected in zip(functions.model.methods[name](*inputs), exact, strict=True):
            tolerance = 2e-5 * max(1, expected.abs().max().item())
            actual = torch.from_numpy(actual).double()
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=f"seed {name}")
