"""Gradient penalties through the layers whose second derivatives in torch need fixed sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support.ragged import Ragged, floats

IMAGES = floats(
    Dim("rows", min=2, max=5), 4, Dim("height", min=4, max=11), Dim("width", min=4, max=9)
)


def slope(layer):
    def function(x, weight):
        with torch.enable_grad():
            x = x if x.requires_grad else x.clone().requires_grad_()
            return torch.autograd.grad(layer(x, weight).sin().sum(), x, create_graph=True)[0]

    return function


def from_statistics(x, weight):
    mean, variance = torch.linspace(-1, 1, 4), torch.linspace(1, 2, 4)
    return F.batch_norm(x, mean, variance, weight, weight, eps=0.1)


SLOPES = Ragged(
    {
        "batch norm": (
            slope(lambda x, w: F.batch_norm(x, None, None, w, w, True)),
            IMAGES,
            floats(4),
        ),
        "running statistics": (slope(from_statistics), IMAGES, floats(4)),
        "instance norm": (slope(lambda x, w: F.instance_norm(x, weight=w)), IMAGES, floats(4)),
        "glu": (slope(lambda x, w: F.glu(x * w, 1)), IMAGES, floats(4, 1, 1)),
        "stride": (
            slope(lambda x, w: F.conv2d(x, w / 6, None, (2, 3), 1)),
            IMAGES,
            floats(2, 4, 3, 3),
        ),
    }
)


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOPES)
def test_a_gradient_has_its_gradient(name):
    SLOPES.check(name, count=4)
