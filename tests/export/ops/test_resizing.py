"""interpolate, at the scales where torch's kernels leave their own formula."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import Functions

torch.manual_seed(0)


def resize(shape, scales, mode, layout=torch.contiguous_format, **options):
    def run(x):
        laid_out = x.contiguous(memory_format=layout)
        return F.interpolate(laid_out, scale_factor=scales, mode=mode, **options)

    return run, torch.randn(shape)


SMALL, WIDE = (1, 2, 3, 9), (1, 4, 70, 9)
FUNCTIONS = Functions(
    {
        "nearest, one side kept": resize(SMALL, (2, 1.1), "nearest"),
        "nearest, one side doubled": resize(SMALL, (1, 2.1), "nearest"),
        "nearest, large": resize(WIDE, (2, 1.1), "nearest"),
        "nearest, large and channels last": resize(WIDE, (2, 1.1), "nearest", torch.channels_last),
        "nearest-exact": resize((1, 2, 2, 3, 9), (2, 1.3, 1.1), "nearest-exact"),
        "linear": resize((1, 2, 9), 1.1, "linear"),
        "linear, long": resize((1, 1, 300), 0.37, "linear", align_corners=True),
        "bilinear": resize(SMALL, (0.7, 1.1), "bilinear"),
        "trilinear": resize((1, 1, 2, 3, 9), (2, 1.3, 1.1), "trilinear"),
        "bicubic": resize(SMALL, (2, 1.1), "bicubic"),
        "bicubic, both sides kept": resize(SMALL, (1.2, 1.1), "bicubic"),
        "antialiased": resize(WIDE, (0.3, 1.1), "bicubic", antialias=True),
    }
)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    FUNCTIONS.check(name)
