"""Corners of ops that torch's op database does not reach, or that trace unlike eager."""

import pytest
import torch
import torch.nn.functional as F

import firebrick
from tests.support.compare import Functions
from tests.support.per_example import assert_batches_as_a_loop

torch.manual_seed(0)
BAGS = torch.randn(7, 3), torch.tensor([[1, 1, 1, 4], [4, 2, 5, 1], [6, 6, 2, 4]])
SPECTRUM = torch.randn(9, 6, 2)


def bag(**options):
    return lambda table, ids: F.embedding_bag(ids, table, scale_grad_by_freq=True, **options)


def inverse(hop, **options):
    def run(spectrum, window):
        return torch.istft(torch.view_as_complex(spectrum), 16, hop, len(window), window, **options)

    return run


FUNCTIONS = Functions(
    {
        "summed by frequency": (bag(mode="sum"), *BAGS),
        "averaged by frequency": (bag(mode="mean", padding_idx=2), *BAGS),
        "no distances": (lambda a, b: torch.cdist(a, b, 1), torch.ones(3, 5), torch.ones(2, 0, 5)),
        "istft": (inverse(4, length=18), SPECTRUM, torch.hann_window(12)),
        "istft from the edge": (inverse(8, center=False), SPECTRUM, torch.hamming_window(16)),
    }
)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    FUNCTIONS.check(name)


@pytest.mark.parametrize(
    ("name", "window"),
    [("istft", torch.eye(12)[5]), ("istft from the edge", torch.hann_window(16))],
)
def test_a_window_with_no_inverse_raises_as_in_eager(name, window):
    with pytest.raises(RuntimeError, match="overlap"):
        FUNCTIONS.cases[name][0](SPECTRUM, window)
    with pytest.raises(ValueError, match="windows of istft"):
        FUNCTIONS.model.methods[name](SPECTRUM, window)


def test_a_sparse_operand_is_refused_by_name():
    sparse = torch.eye(3).to_sparse()
    with pytest.raises(
        firebrick.UnsupportedError, match=r"aten.*mm: .* for sparse tensors\n.*corners.py"
    ):
        Functions({"mm": (lambda x: torch.sparse.mm(sparse, x), torch.ones(3, 3))}).check("mm")


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_dp_sgd_batches_each_case_as_a_loop_over_the_examples(name):
    assert_batches_as_a_loop(FUNCTIONS, name)
