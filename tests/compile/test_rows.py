"""Norms and softmax, whose kernels are joined row by row, over seeded odd sizes."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import firebrick
from tests.support.compare import TILES, Functions, scratch_size, use_tile


def group_norm(x, weight, bias):
    return F.group_norm(x, 3, weight, bias)


def odd_sizes(seed):
    torch.manual_seed(seed)
    size, randn = random.Random(seed).randint, torch.randn
    rows, width, channels = (size(1, 5), size(1, 7) * size(2, 16)), size(4, 150), 3 * size(1, 7)
    x, weight, bias = randn(*rows, width) + 10, randn(width), randn(width)
    image = randn(size(1, 3), channels, size(2, 9), size(2, 9))
    found = {
        "layer": (lambda x, *affine: F.layer_norm(x + x.sin(), [width], *affine), x, weight, bias),
        "rms": (lambda x, weight: F.rms_norm(x, [width], weight), x, weight),
        "group": (group_norm, image, *randn(2, channels)),
        "softmax": (lambda x: x.tril().masked_fill(x > 12, -math.inf).softmax(-1), x),
        "two axes": (lambda x: F.layer_norm(x, x.shape[1:]), x),
        "turned": (lambda x: (x.transpose(0, 1) * 2).log_softmax(-1), x),
        "channels last": (
            lambda x, *affine: group_norm(x.permute(0, 3, 1, 2), *affine),
            image.permute(0, 2, 3, 1).contiguous(),
            *randn(2, channels),
        ),
        "plain group": (partial(F.group_norm, num_groups=1), x[0]),
    }
    return dict(list(found.items())[seed % 2 * 4 :][:4])


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 24))]
)
def test_odd_sizes_on_every_tile(seed, monkeypatch):
    use_tile(TILES[(seed + seed // 4 + 1) % len(TILES)], monkeypatch)
    functions = Functions(odd_sizes(seed))
    for name in functions:
        functions.check(name, atol=3e-4)


def centred(x):
    return x - x.mean(-1, keepdim=True)


torch.manual_seed(0)
X = torch.randn(48, 48)
CROSSINGS = Functions(
    {
        "flipped": (lambda x: centred(centred(x).flip(0)) * x.sum(1, keepdim=True).flip(0), X),
        "transposed": (lambda x: centred(y := x.softmax(1)) + y.T, X),
        "by column": (lambda x: centred(x * x.sum(1)).softmax(1), X),
        "by total": (lambda x: centred((y := centred(x).exp()) / y.sum()), X),
        "shifted": (lambda x: centred((y := x.softmax(1))[1:] - y[:-1]), X),
        "column sums": (lambda x: ((y := x.softmax(1)).sum(0), y - y.amax(0)), X),
        "many column sums": (lambda x: centred(x).square().sum((0, 1)), torch.randn(6, 480, 48)),
        "rows by index": (lambda x: centred(x.softmax(1)[x.argmax(1)]), X),
    },
    gradients=False,
)


@pytest.mark.parametrize("name", CROSSINGS)
def test_a_row_that_reads_others_waits_for_them(name):
    CROSSINGS.check(name)


def test_a_softmax_keeps_nothing_between_its_input_and_its_output():
    x = torch.zeros(512, 512)
    recipe = firebrick.Recipe(torch.nn.Softmax(-1), (x,))
    assert scratch_size(recipe) < 2.01 * x.nbytes
