"""Convolutions and max pooling, forward and backward, with free rows and sides."""

import pytest
import torch.nn.functional as F
from torch.export import Dim

from tests.support.ragged import Ragged, floats

R, T = Dim("rows", max=5), Dim("length", min=5, max=90)
H, W = Dim("height", max=19), Dim("width", max=23)

QUICK = Ragged(
    {
        "strided": (
            lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1),
            *(floats(R, 8, H, W), floats(20, 8, 3, 3), floats(20)),
        ),
        "depthwise": (
            lambda x, w: F.conv1d(x, w, padding=3, groups=24)[..., : x.shape[-1]],
            *(floats(R, 24, T), floats(24, 1, 4)),
        ),
        "max_pool": (lambda x: F.max_pool2d(x.movedim(-1, 1), 3, 2, 1), floats(R, H, W, 9)),
    }
)
OTHERS = Ragged(
    {
        "plain": (
            lambda x, w: F.conv2d(x, w, padding=1).relu(),
            *(floats(R, 3, H, W), floats(16, 3, 3, 3)),
        ),
        "pointwise": (F.conv2d, floats(R, 16, H, W), floats(8, 16, 1, 1)),
        "skipping": (
            lambda x, w: F.conv2d(x, w, stride=(2, 3)),
            *(floats(R, 16, H, W), floats(8, 16, 1, 1)),
        ),
        "dilated_groups": (
            lambda x, w: F.conv1d(x, w, stride=3, dilation=2, groups=2),
            *(floats(R, 12, T), floats(10, 6, 3)),
        ),
        "transposed": (
            lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1),
            *(floats(R, 8, H, W), floats(8, 12, 3, 3)),
        ),
        "volume": (
            lambda x, w: F.conv3d(x, w, padding=1),
            *(floats(2, 4, R, H, 6), floats(8, 4, 3, 3, 3)),
        ),
        "winograd": (
            lambda x, w: F.conv2d(x, w, padding=1),
            *(floats(R, 96, Dim("side", min=8, max=24), 16), floats(96, 96, 3, 3)),
        ),
        "ceiling_pool": (lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), floats(R, 8, T, 7)),
    }
)


@pytest.mark.parametrize("name", QUICK)
def test_windows(name):
    QUICK.check(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_more_windows(name):
    OTHERS.check(name)
