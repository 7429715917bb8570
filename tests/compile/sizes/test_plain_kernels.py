"""Elementwise kernels, views, reductions and indexing, forward and backward, at random sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import firebrick
from tests.support.ragged import Ragged, floats, integers

R, T, S = Dim("rows", max=9), Dim("length", max=70), Dim("other", max=21)
MANY, N = Dim("many", max=3000), Dim("n", max=20)


def written(x, y):
    x = x.clone()
    x[:, 1:] = y[:, :-1] * 2
    x[:, -1] += 1
    return x


POINTWISE = Ragged(
    {
        "series": (lambda x: F.gelu(x) * x.tanh(), floats(R, T)),
        "broadcast": (lambda x, y, z: x * y + z, floats(R, T, 1), floats(S), floats(R, 1, S)),
        "threads": (lambda x, y: (x + y).sigmoid(), floats(MANY, 48), floats(48)),
        "transpose": (lambda x: x.mT.contiguous().flatten(1) * 2, floats(R, T, S)),
        "last": (lambda x: x[:, -1] * x[:, 0], floats(R, T, 3)),
        "from_the_end": (lambda x: (x[:, -3:] * 2, x[:, :10] + 1, x[:, ::2] - 1), floats(R, T)),
        "shifted": (lambda x: (x[:, 1:] - x[:, :-1]).square().sum(1), floats(R, T, 5)),
        "written": (written, floats(R, T), floats(R, T)),
        "cat": (lambda x, y: torch.cat([x, y, x[:, :1]], 1).flip(1), floats(R, T), floats(R, S)),
        "pad": (lambda x: F.pad(x, (1, 1, 2, 0), value=3.0) * 2, floats(R, T)),
        "derived": (lambda x, y: x[:, 1::2] * y + x[:, -1:], floats(R, 2 * N + 1), floats(R, N)),
        "repeat": (lambda x, y: x.repeat(2, y.shape[0]), floats(R, T), floats(S)),
        "arange": (lambda x: x * torch.arange(x.shape[1], 0, -1) / x.shape[0], floats(R, T)),
        "triangle": (lambda x: x.tril(1) + torch.eye(x.shape[1]), floats(R, T, T)),
        "integers": (lambda x: (x % x.shape[1], x > x.shape[0]), integers(R, T, below=99)),
    }
)
REDUCTIONS = Ragged(
    {
        "rows": (lambda x: (x.mean(1), x.amax(1), x.argmin(1)), floats(R, T)),
        "columns": (lambda x: (x.mean(0), x.amin(0)), floats(S, T)),
        "all": (lambda x: x.square().mean(), floats(MANY, 50)),
        "long_columns": (lambda x: x.tanh().sum(0), floats(MANY, 130)),
        "planes": (lambda x: x.mean((0, 2, 3)), floats(R, 12, T, S)),
        "softmax": (lambda x: x.softmax(-1), floats(R, 3, T)),
        "softmax_down": (lambda x: x.log_softmax(1), floats(R, T, 20)),
        "layer_norm": (
            lambda x, gain, shift: F.layer_norm(x, [96], gain, shift),
            *(floats(R, T, 96), floats(96), floats(96)),
        ),
        "group_norm": (lambda x: F.group_norm(x, 2), floats(R, 16, T)),
        "matrix_vector": (torch.mv, floats(T, S), floats(S)),
        "cumsum": (lambda x: (x.cumsum(0), x.cumsum(1)), floats(R, T)),
        "sort": (lambda x: x.sort(1, descending=True), floats(R, T)),
    }
)
INDEXING = Ragged(
    {
        "embedding": (F.embedding, integers(R, T, below=30), floats(30, 24)),
        "positions": (lambda x, p: x + p[torch.arange(x.shape[1])], floats(R, T, 4), floats(70, 4)),
        "gather": (lambda x, i: x.gather(1, i), floats(R, T), integers(R, S, below=T)),
        "rows_ends": (
            lambda x, i: x[torch.arange(x.shape[0]), i],
            *(floats(R, T, 6), integers(R, below=T)),
        ),
        "scatter": (
            lambda x, i, y: x.scatter_add(0, i, y),
            *(floats(R, T), integers(S, T, below=R), floats(S, T)),
        ),
        "index_add": (
            lambda x, i, y: x.index_add(0, i, y),
            *(floats(T, S), integers(R, below=T), floats(R, S)),
        ),
        "cross_entropy": (F.cross_entropy, floats(R, 7, T), integers(R, T, below=7)),
        "free_classes": (F.cross_entropy, floats(R, T), integers(R, below=T)),
    }
)


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_ops_and_views(name):
    POINTWISE.check(name)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name):
    REDUCTIONS.check(name)


@pytest.mark.parametrize("name", INDEXING)
def test_gathers_and_scatters(name):
    INDEXING.check(name)


def test_an_index_is_checked_against_the_size_of_the_call():
    with pytest.raises(IndexError, match="from 0 to length - 1"):
        INDEXING.model.methods["gather"](torch.zeros(2, 5), torch.full((2, 3), 5))


def test_free_rows_cannot_be_put_at_a_fixed_number_of_places():
    put = lambda x, index, rows: x.index_put([index], rows)  # noqa: E731
    case = Ragged({"put": (put, floats(5, 2), integers(5, below=5), floats(R, 2))}, gradients=False)
    with pytest.raises(firebrick.UnsupportedError, match="rows"):
        case.check("put")
