"""What would end the building process is an error instead."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.utils import dlpack

import firebrick
from firebrick.export.trace.unsafe_ops import CheckedOperands
from tests.support.compare import Functions

X, FAR = torch.ones(4, 4), 10**9


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone().apply_(abs),
        lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value,
        lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x)) + 1,
    ],
)
def test_reading_a_traced_tensors_memory_is_refused_at_its_line(function):
    with pytest.raises(firebrick.UnsupportedError, match=r"brick runs(.|\n)*unsafe_ops.py"):
        Functions({"read": (function, X)}, gradients=False).check("read")


def sampled(x, place):
    grid = torch.full((1, 2, 2, 2), place)
    return F.grid_sample(x[None, None], grid, padding_mode="reflection", align_corners=False)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, n: F.ctc_loss(x[:, None], tensor([[n]]), [4], [1]), 3, FAR),
        (lambda x, n: torch.segment_reduce(x, "sum", offsets=tensor([0, n, 4])), 1, FAR),
        (lambda x, n: torch.segment_reduce(x, "sum", lengths=tensor([n, 1]), unsafe=True), 3, FAR),
        (lambda x, n: x.repeat_interleave(tensor([n, -n, 1, 1]), 0, output_size=2), 0, FAR),
        (lambda x, n: x * torch.div(tensor(n), -1, rounding_mode="trunc"), 7, -(2**63)),
        (lambda x, n: F.pdist(x[:n]), 2, 0),
        (sampled, 0.5, torch.nan),
    ],
)
def test_eager_raises_on_values_that_its_kernels_would_trust(function, good, bad):
    x = X.clone().requires_grad_()
    expected = function(x, good)
    with CheckedOperands():
        (actual := function(x, good)).sum().backward()
        with pytest.raises((IndexError, ValueError, OverflowError)):
            function(x, bad).sum().backward()
    torch.testing.assert_close(actual, expected)
