"""Seeded random chains of ops on tensors with free sizes, with their gradients.

No choice depends on a size, so a seed gives the same program in every call.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support.ragged import Ragged, floats

FREE = [Dim("rows", max=7), Dim("length", max=45), 2 * Dim("half", max=9) + 1]
FIXED = [1, 3, 16, 40]


def axis(r, x):
    return r.randrange(x.ndim)


def along(dim, part):
    return (slice(None),) * dim + (part,)


def fitted(other, *shape):
    """The other value's elements, repeated or cut to this shape."""
    positions = torch.arange(torch.empty(shape).numel()).reshape(shape)
    return other.flatten()[positions % other.numel()]


def written(r, x, other):
    copy = x.clone()
    copy[along(axis(r, x), r.choice([slice(1, None, 2), slice(-2, None), slice(5)]))] *= 0.5
    return copy


def differences(r, x, other):
    dim = axis(r, x)
    steps = x[along(dim, slice(1, None))] - x[along(dim, slice(-1))]
    return torch.cat([steps, x[along(dim, slice(1))]], dim)


def indices(x, dim):
    """Depends on the data, but never on its rounding."""
    return (torch.arange(x.shape[dim] + 1) * 5 + (x.sum() < 1e9)) % x.shape[dim]


def scattered(r, x, other):
    index = indices(x, dim := axis(r, x))
    return x.index_add(dim, index, x.index_select(dim, index.flip(0)))


def attended(r, x, other):
    rows = x.reshape(x.shape[0], -1)
    return ((rows @ rows.T / rows.shape[1]).softmax(-1) @ rows).reshape(x.shape)


def normalised(r, x, other):
    centred = x - x.mean(dim := axis(r, x), keepdim=True)
    return centred * (centred.square().mean(dim, keepdim=True) + 0.5).rsqrt()


def residual(r, x, other):
    return x + r.choice(SAME_SHAPE)(r, r.choice(SAME_SHAPE)(r, x, other), other)


def linear(r, x, other):
    weight = fitted(other, r.choice(FIXED), x.shape[-1]) / x.shape[-1]
    return F.linear(x, weight, weight[:, 0])


def merged(r, x, other):
    return x.flatten(dim := axis(r, x), min(dim + 1, x.ndim - 1))


def split(r, x, other):
    return torch.cat([x, x.cos()], dim := axis(r, x)).unflatten(dim, r.choice([(2, -1), (-1, 2)]))


SAME_SHAPE = [
    lambda r, x, other: F.gelu(x) - x.sigmoid(),
    lambda r, x, other: x * fitted(other, x.shape[-1]).sin(),
    lambda r, x, other: x + fitted(other, *x.shape),
    lambda r, x, other: x.softmax(axis(r, x)),
    lambda r, x, other: x.cumsum(dim := axis(r, x)) / x.shape[dim],
    lambda r, x, other: x.flip(axis(r, x)),
    lambda r, x, other: x - x.select(axis(r, x), -1).mean(),
    *(written, differences, scattered, normalised),
]
STEPS = [
    lambda r, x, other: x.mean(axis(r, x), keepdim=x.ndim == 1),
    lambda r, x, other: x.permute(r.sample(range(x.ndim), x.ndim)),
    lambda r, x, other: x.permute(r.sample(range(x.ndim), x.ndim)).contiguous(),
    lambda r, x, other: x[along(axis(r, x), r.choice([slice(0, None, 2), slice(-3, None)]))],
    lambda r, x, other: x.unsqueeze(dim := axis(r, x)).expand(*x.shape[:dim], 2, *x.shape[dim:]),
    lambda r, x, other: F.pad(x, [r.randint(0, 2), r.randint(0, 2)], value=0.5),
    lambda r, x, other: F.pad(x, [1, 1]).unfold(-1, 3, r.randint(1, 3)),
    *(residual, residual, linear, linear, merged, merged, split, *SAME_SHAPE),
]


def program(seed):
    def run(*inputs):
        r, values = random.Random(seed), list(inputs)
        values.append(attended(r, inputs[0], None) if r.random() < 0.3 else inputs[0].tanh())
        for _ in range(9):
            x = r.choice(values[-2:])
            values.append(r.choice(STEPS)(r, x if x.ndim < 5 else x.mean(0), r.choice(values)))
        return [values[-1], values[-2], r.choice(values) + 0]

    r = random.Random(seed)
    shapes = [[*r.sample(FREE, r.randint(1, 2)), r.choice(FIXED)] for _ in range(2)]
    return run, *(floats(*r.sample(shape, len(shape))) for shape in shapes)


@pytest.mark.parametrize(
    "group", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 16))]
)
def test_random_programs_equal_eager(group):
    programs = Ragged({str(seed): program(seed) for seed in range(5 * group, 5 * group + 5)})
    for name in programs:
        programs.check(name, count=4, tolerance=1e-4)
