"""Float activations times a quantized weight, in both directions, against float64 numpy."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.targets import TARGETS
from firebrick.export.ops import quantized
from tests.support.compare import compiled, use_tile
from tests.support.grouped_weights import Weight, assert_product

# (bits, outputs, inputs): ragged panels and groups, and several blocks along each axis.
WEIGHTS = [(4, 1090, 1201), (8, 24, 72)]
OTHERS = [(8, 1153, 1100), (4, 2, 1), (4, 72, 24), (4, 128, 192), (8, 3, 7)]


def check(weights):
    model, rows = nn.ModuleList(Weight(*each) for each in weights), {0: Dim("rows", max=400)}

    def products(model, inputs, gradients):
        return [
            (
                quantized.quantized_matmul(x, *weight.parts, False, False),
                quantized.quantized_matmul(gradient, *weight.parts, True, False),
            )
            for weight, x, gradient in zip(model, inputs, gradients, strict=True)
        ]

    def operands(count):
        return tuple([torch.randn(count, each[axis]) for each in weights] for axis in (2, 1))

    method = firebrick.Method(products, operands(5), dynamic_shapes=([rows] * len(weights),) * 2)
    brick = compiled(firebrick.Recipe(model, methods={"products": method}))
    for count in 1, 5, 38, 400:
        given = operands(count)
        found = brick.methods["products"](*given)
        for weight, x, gradient, (y, back) in zip(model, *given, found, strict=True):
            assert_product(y, x.numpy(), weight.exact)
            assert_product(back, gradient.numpy(), weight.exact.T)


def test_both_directions_with_free_rows():
    check(WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_targets_tiles_give_them(target, monkeypatch):
    use_tile(target, monkeypatch)
    check(WEIGHTS + OTHERS)
