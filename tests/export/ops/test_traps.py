"""Places where torch's decompositions or IREE's own lowerings give wrong numbers silently."""

import copy
from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import firebrick
from firebrick.runtime.errors import UnsupportedError
from tests.support.compare import Functions, compiled

_generator = torch.Generator().manual_seed(0)
special = tensor([nan, inf, -inf, 0.0, -0.0, 2.0, -3.0])
heads = torch.randn(3, 1, 2, 4, 8, generator=_generator)
rows = torch.randn(5, 3, generator=_generator)

TRAPS = Functions(
    {
        "isfinite": (lambda x: (x.isfinite(), x.isinf(), x.isnan()), special),
        "clamp": (lambda x: (x.clamp(max=1), x.clamp(x.flip(0)), x.relu()), special),
        "extremes": (lambda x: (x.max(), x.argmin(), x.maximum(x.flip(0))), special),
        "large_sine": (lambda x: (x.sin(), x.cos()), tensor([131071.0, -1e10, 3e38])),
        "float64": (lambda x: (x.double() + 1e-12 - x.double()) * 1e12, tensor([1.0, 3.0])),
        "negative_index": (lambda x, i: x[i], rows, tensor([-1, -5, 4, 0])),
        "attention": (lambda x: F.scaled_dot_product_attention(*x, is_causal=True), heads),
        "cross_entropy": (F.cross_entropy, rows, tensor([0, 2, -100, 1, 1])),
        "padded_1x1": (lambda x, w: F.conv2d(x, w, padding=1), heads[0], rows[:2, :2, None, None]),
        "gather": (lambda x, i: x.gather(0, i), rows, tensor([[0, 4, 1]])),
        "scatter": (lambda x, i: x.scatter_add(0, i, x[:1]), rows, tensor([[0, 4, 1]])),
        "almost_clamped": (lambda x, i: x[i.clamp(0, 4) + 1], rows, tensor([0, 3])),
        "wrapped_around": (lambda x, i: x[i.clamp(min=0) * 2], rows, tensor([0, 2])),
        "unpool": (lambda x, i: F.max_unpool1d(x, i, 2), rows[:2, :1], tensor([[0], [1]])),
        "denormals": (lambda x: (x * 2, x.flip(0), x * 2**-10), tensor([1.0, 2.0])),
    }
)


@pytest.mark.parametrize("name", TRAPS.cases)
def test_matches_eager(name):
    TRAPS.check(name, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("negative_index", [-6, 0, 0, 0]),
        ("negative_index", [0, 0, 0, 5]),
        ("negative_index", [2**62, -(2**63), 0, 0]),
        ("cross_entropy", [0, 3, 0, 0, 0]),
        ("cross_entropy", [0, -1, 0, 0, 0]),
        ("gather", [[0, -1, 0]]),
        ("scatter", [[0, 2**40, 0]]),
        ("almost_clamped", [0, 9]),
        ("wrapped_around", [0, 2**62]),
        ("unpool", [[2], [1]]),
    ],
)
def test_index_out_of_range_raises(name, index):
    with pytest.raises(IndexError):
        TRAPS.model.methods[name](TRAPS.cases[name][1][0], tensor(index))


def test_arithmetic_flushes_denormals_and_copies_keep_them():
    x = np.array([1e-40, 1e-37], np.float32)
    doubled, flipped, shrunk, _ = TRAPS.model.methods["denormals"](x)
    assert doubled.tolist() == [0, x[1] * 2]
    assert shrunk.tolist() == [0, 0]
    assert flipped.tolist() == x[::-1].tolist()


def test_batch_norm_updates_its_statistics():
    norm = nn.BatchNorm1d(3)
    eager = copy.deepcopy(norm)
    optimizer = torch.optim.SGD(norm.parameters(), lr=0.1)
    objective = firebrick.Objective(lambda norm, x: norm(x).square().sum(), (rows,), optimizer)
    model = compiled(firebrick.Recipe(norm, train=objective))
    for batch in (rows, rows * 3 + 1):
        model.train_step(batch)
        eager(batch)
    for name, buffer in eager.named_buffers():
        np.testing.assert_allclose(model.state_dict()[name], buffer, rtol=1e-5)


def test_an_unsupported_op_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"aten\.bincount"):
        _ = Functions({"count": (torch.bincount, tensor([1, 2]))}).model
