"""Matmuls and attention, forward and backward, at random sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support.ragged import Ragged, floats, integers

R, T, S = Dim("rows", max=5), Dim("length", max=150), Dim("other", max=80)
attend = F.scaled_dot_product_attention

MATMULS = Ragged(
    {
        "linear": (F.linear, floats(R, T, 72), floats(100, 72), floats(100)),
        "all_free": (torch.bmm, floats(R, T, S), floats(R, S, T)),
        "maybe_empty": (lambda x, w: x[:, 1:] @ w, floats(R, S, 20), floats(20, 24)),
    }
)
ATTENTION = Ragged(
    {
        "causal": (lambda *x: attend(*x, is_causal=True), *[floats(R, 2, T, 16)] * 3),
        "padded_keys": (
            lambda q, k, v, mask: attend(q, k, v, mask > 0),
            *(floats(R, 2, S, 24), *[floats(R, 2, T, 24)] * 2, integers(R, 1, 1, T, below=3)),
        ),
    }
)


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(name):
    MATMULS.check(name)


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    ATTENTION.check(name)
