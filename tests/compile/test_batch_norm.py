"""BatchNorm in training, on inputs large enough to be summed in blocks beside their neighbours."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from tests.support.compare import Functions, mse
from tests.support.ragged import Ragged, floats, tensors


def norm(x, *affine):
    return F.batch_norm(x, None, None, *affine, training=True)


def inverted(x, affine, taps, stride=1):
    """The middle of a MobileNet's block, between channels-last tensors."""
    y = F.relu6(norm(x.movedim(-1, 1), *affine[:2]) * 3)
    y = F.conv2d(y, taps, None, stride, 1, groups=len(taps))
    return norm(y, *affine[2:]).relu().movedim(1, -1)


def pointwise(x, first, second):
    y = norm(F.conv2d(x.movedim(-1, 1), first))
    return norm(F.conv2d(y, second)).movedim(1, -1)


def statistics(x):
    mean, variance = torch.zeros(2, x.shape[-1]).unbind()
    mean, variance = mean.clone(), variance.clone()
    F.batch_norm(x.movedim(-1, 1), mean, variance, training=True, momentum=1.0)
    return mean, variance


def cases():
    torch.manual_seed(0)
    normal = torch.randn
    block = normal(4, 16, 32, 43), normal(4, 43), normal(43, 1, 3, 3)
    return {
        "depthwise": (inverted, *block),
        "strided": (lambda *inputs: inverted(*inputs, stride=2), *block),
        "pointwise": (pointwise, normal(8, 64, 31, 9), normal(21, 9, 1, 1), normal(10, 21, 1, 1)),
        "rows": (norm, normal(2100, 37), *normal(2, 37)),
        "channels first": (norm, normal(3, 10, 2300) + 5),
    }


CASES = Functions(cases())


def check(cases, name, inputs):
    """Against float64, since eager's own sums of channels-last float32 lose several digits."""
    expected = cases.cases[name][0](*(x.double() for x in inputs))
    for got, wanted in zip(cases.model.methods[name](*inputs), expected, strict=True):
        tolerance = 2e-5 * wanted.abs().max().item()
        torch.testing.assert_close(torch.tensor(got).double(), wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_agree_with_eager(name):
    check(CASES, name, CASES.cases[name][1])


def test_statistics_keep_their_digits_beside_a_large_mean():
    torch.manual_seed(0)
    x = torch.randn(4, 24, 28, 35) + torch.logspace(0, 5, 35)
    x[..., 0], x[:, ::2, 0, 1] = 1e4, 300
    model = Functions({"statistics": (statistics, x)}, gradients=False).model
    mean, variance = map(torch.tensor, model.methods["statistics"](x))
    expected = torch.var_mean(x.double(), (0, 1, 2))
    torch.testing.assert_close((variance, mean), expected, rtol=5e-5, atol=1e-5, check_dtype=False)


@pytest.mark.slow
def test_a_free_batch_is_summed_in_blocks():
    rows = Dim("rows", max=9)
    inputs = floats(rows, 16, 32, 43), floats(4, 43), floats(43, 1, 3, 3)
    cases = Ragged({"depthwise": (inverted, *inputs)})
    torch.manual_seed(0)
    for count in 1, 4, 9:
        check(cases, "depthwise", tensors(inputs, {"rows": count}))


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_mobile_network_passes_verification(precision, tmp_path):
    def layer(inputs, outputs, taps=1, stride=1, groups=1):
        convolution = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU6()

    torch.manual_seed(0)
    stem = *layer(3, 32, 3), nn.MaxPool2d(3, 2, 1)
    middle = *layer(32, 96), *layer(96, 96, 3, 2, 96), *layer(96, 96, 5, 1, 96)
    module, x = nn.Sequential(*stem, *middle, *layer(96, 16)), torch.randn(8, 3, 64, 96)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    objective = firebrick.Objective(mse, (x, torch.randn(8, 16, 16, 24)), optimizer)
    recipe = firebrick.Recipe(module, (x,), objective, precision=precision)
    firebrick.build(recipe, tmp_path / "mobile.brick", check=False, golden=False)
    assert firebrick.verify(tmp_path / "mobile.brick", recipe).ok
