"""Indexing by a run-time tensor of rank 0, which torch itself does through a Python int."""

import numpy as np
import pytest
import torch

import firebrick
from tests.support.compare import Functions, compiled


def stored(x, i, j):
    x = x.clone()
    x[:, i] = x[:, j] * 2
    x[j, 1:, i] += 3
    x[..., j] = 0.5
    return x


def looked_up(x, i, j):
    return firebrick.scan(lambda total, k: (total + x[k], x[0, k]), x[j], torch.stack([i, j, i]))


INPUTS = torch.randn(3, 4, 5), torch.tensor(-2), torch.tensor(1, dtype=torch.int32)
FUNCTIONS = Functions(
    {
        "first": (lambda x, i, j: x[i], *INPUTS),
        "several": (lambda x, i, j: x[None, j, 1:3, i], *INPUTS),
        "ellipsis": (lambda x, i, j: x[..., i, None, :], *INPUTS),
        "beside a list": (lambda x, i, j: x[i, :, [0, 3]], *INPUTS),
        "narrow": (lambda x, i, j: x.narrow(1, i, 2) * torch.narrow(x, 1, j, length=2), *INPUTS),
        "stored": (stored, *INPUTS),
        "in a scan": (looked_up, *INPUTS[:2], torch.tensor(1)),
    }
)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    FUNCTIONS.check(name)


def test_the_index_is_read_and_checked_at_run_time():
    first, (x, _, j) = FUNCTIONS.model.methods["first"], INPUTS
    np.testing.assert_array_equal(first(x, 2, j)[0], x[2])
    with pytest.raises(IndexError):
        first(x, 3, j)
    for start in (3, -1, -5):
        with pytest.raises(IndexError):
            FUNCTIONS.model.methods["narrow"](x, start, j)


def test_a_buffer_is_indexed_by_a_buffer():
    class Ring(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2, 3))
            self.register_buffer("cursor", torch.tensor(0))

        def push(self, x):
            self.rows[:, self.cursor] += x
            self.cursor.add_(1).remainder_(3)
            return self.rows * 1

    ring = Ring()
    methods = {"push": firebrick.Method(Ring.push, (torch.ones(2),))}
    model = compiled(firebrick.Recipe(ring, methods=methods))
    for x in torch.randn(5, 2):
        np.testing.assert_array_equal(model.methods["push"](x), ring.push(x))


def writes_through(_, x, i):
    x[i].zero_()
    return x


def writes_narrowed(_, x, i):
    x.narrow(0, i, 1).zero_()
    return x


def reads_late(_, x, i):
    row = x[i]
    x.zero_()
    return row + 1


@pytest.mark.parametrize("function", [writes_through, writes_narrowed, reads_late])
def test_use_as_a_view_is_refused(function):
    methods = {"run": firebrick.Method(function, INPUTS[:2])}
    with pytest.raises(firebrick.UnsupportedError, match="view"):
        compiled(firebrick.Recipe(torch.nn.Identity(), methods=methods))
