"""Compares all three passes of convolutions with eager torch."""

import torch

from tests.support.compare import Functions

aten = torch.ops.aten


def whole(*shape):
    """Small integers, so that any order of summing is exact."""
    return torch.randint(-3, 4, shape).float()


def passes(geometry, forward=aten.convolution, backward=aten.convolution_backward):
    def run(x, weight, bias, gradient):
        gradients = backward(gradient, x, weight, bias.shape, *geometry, [True] * 3)
        return forward(x, weight, bias, *geometry), *gradients

    return run


def case(batch, inputs, outputs, groups, sizes, taps, stride, padding, dilation, extra=None):
    """With `extra`, an output padding, it is transposed."""
    geometry = (stride, padding, dilation, extra is not None, extra or [0] * len(sizes), groups)
    channels = (groups * outputs, inputs) if extra is None else (groups * inputs, outputs)
    x, weight = whole(batch, groups * inputs, *sizes), whole(*channels, *taps)
    bias = whole(groups * outputs)
    return geometry, (x, weight, bias, whole(*aten.convolution(x, weight, bias, *geometry).shape))


def check(cases, tolerance=0, **reference):
    """The tolerance is relative to each result's largest element."""
    named = {name: (passes(geometry), *inputs) for name, (geometry, inputs) in cases.items()}
    functions = Functions(named, gradients=False)
    for name, (geometry, inputs) in cases.items():
        found = functions.model.methods[name](*inputs)
        actual = [torch.from_numpy(each.astype("float64")) for each in found]
        expected = passes(geometry, **reference)(*(x.double() for x in inputs))
        described = f"{name} {geometry} {[tuple(x.shape) for x in inputs]}: {{}}".format
        for got, wanted in zip(actual, expected, strict=True):
            allowed = tolerance * float(wanted.abs().max())
            torch.testing.assert_close(got, wanted, rtol=0, atol=allowed, msg=described)
