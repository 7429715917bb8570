"""Kernels that are large enough for many workgroups, and kernels that share a barrier."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from firebrick.compile.ir.affine import Affine, are_apart
from firebrick.runtime.model import Model, brick_of
from tests.support.compare import Functions, with_gradients


def overwritten(x):
    y = torch.cat([x.sin(), x.cos(), x.tanh()], 1)
    y[:, 500:900] = 2.0
    return F.pad(y, (1, 2, 3, 4), value=5.0)


def attend(query, key, value):
    """Its five heads are too few, so the backward pass takes the queries in two parts."""
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


torch.manual_seed(0)
CASES = Functions(
    {
        "elementwise": (lambda x: x.sin().exp().erf().tanh(), torch.randn(3_000_017)),
        "rows": (lambda x: x.softmax(1).tanh(), torch.randn(197, 9001)),
        "matmul": (torch.matmul, torch.randn(23, 190, 130) / 8, torch.randn(23, 130, 70)),
        "transposition": (lambda x: x.T.contiguous(), torch.randn(70_003, 9)),
        "attention": (with_gradients(attend), *torch.randn(3, 1, 5, 1030, 16)),
        "parts": (overwritten, torch.randn(700, 701)),
    },
    gradients=False,
)


@pytest.mark.parametrize("name", CASES)
def test_every_item_is_computed_and_any_number_of_threads_gives_the_same_bits(name):
    CASES.check(name)
    _, inputs = CASES.cases[name]
    one, five = (Model(brick_of(CASES.model), n).methods[name](*inputs) for n in (1, 5))
    np.testing.assert_equal(one, five)


def test_addresses_that_are_called_apart_never_meet():
    generator, found = random.Random(0), 0

    def view():
        strides = [generator.choice([-12, -1, 0, 1, 2, 3, 6, 12, 24]) for _ in range(2)]
        shape = [generator.randint(1, 4) for _ in strides]
        return Affine(generator.randrange(30), tuple(strides)), tuple(shape)

    def elements(address, shape):
        indices = itertools.product(*map(range, shape))
        return {address.offset + np.dot(index, address.strides) for index in indices}

    for first, second in ((view(), view()) for _ in range(3000)):
        if are_apart(first, second):
            ours, theirs = elements(*first), elements(*second)
            assert ours.isdisjoint(theirs)
            found += min(ours) < max(theirs) and min(theirs) < max(ours)
    assert found > 100
