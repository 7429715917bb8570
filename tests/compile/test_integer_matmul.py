"""Kernels on weights that are quantized in groups, against float64 numpy on the same numbers."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.targets import TARGETS
from firebrick.export.ops import quantized
from tests.support.compare import compiled, use_tile

# (bits, outputs, inputs): ragged panels and groups, several blocks of K, and several workgroups.
WEIGHTS = [(4, 37, 45), (8, 21, 97), (4, 290, 800), (8, 150, 641)]
ROWS = [1, 3, 4, 23, 70, 150]


class Weight(nn.Module):
    def __init__(self, bits, outputs, inputs):
        super().__init__()
        torch.manual_seed(outputs)
        low, high, groups = *((0, 16) if bits == 4 else (-127, 128)), -(-inputs // 32)
        integers = torch.randint(low, high, (outputs, inputs))
        integers[0], integers[1] = high - 1, low  # with the largest activations, the largest sums
        steps, zeros = torch.randint(256, (2, outputs, groups))
        scale, input_scale = torch.rand(outputs) / 255, 2.0 ** torch.randint(-2, 3, (inputs,))
        stored = quantized.interleaved(integers, steps, zeros if bits == 4 else None)
        for number, part in enumerate((*stored, scale, input_scale)):
            self.register_buffer(f"part{number}", part)
        steps, zeros = (x.repeat_interleave(32, 1)[:, :inputs].numpy() for x in (steps, zeros))
        levels = integers.numpy() - zeros / 16 * (bits == 4)
        self.exact = levels * steps * scale.double().numpy()[:, None] * input_scale.numpy()

    @property
    def parts(self):
        return list(self.buffers())

    def on_the_grid(self, rows):
        """Activations that lie a little way from their rounded values, and those values."""
        generator, inputs = np.random.default_rng(rows), self.exact.shape[1]
        levels = generator.integers(-126, 127, (rows, inputs)).astype(float)
        noise = generator.uniform(-0.45, 0.45, levels.shape)
        levels[:, ::32], noise[:, ::32], levels[0], noise[0] = -127, 0, 127, 0
        steps = generator.uniform(0.01, 3, (rows, inputs // 32 + 1)).repeat(32, 1)[:, :inputs]
        steps[1:2, :32] = 0
        steps = steps / self.part3.numpy()
        return ((levels + noise) * steps).astype(np.float32), levels * steps


def assert_product(found, x, weight):
    assert (abs(found - x @ weight.T) <= 2e-6 * (abs(x) @ abs(weight.T)).max(1)[:, None]).all()


def products(weights, targets=("cpu",)):
    """The weights, and a brick with a method for each, whose epilogue adds a bias."""
    model, rows = nn.ModuleList(Weight(*each) for each in weights), Dim("rows", max=max(ROWS))

    def method(number):
        def product(model, x, bias):
            return quantized.linear(x, model[number].parts, True) + bias

        example = torch.zeros(5, weights[number][2]), torch.zeros(weights[number][1])
        return firebrick.Method(product, example, dynamic_shapes=({0: rows}, None))

    methods = {str(number): method(number) for number in range(len(weights))}
    return model, compiled(firebrick.Recipe(model, methods=methods), targets=targets)


def check(model, brick):
    for number, weight in enumerate(model):
        bias = np.linspace(0, 1e-3, len(weight.exact), dtype=np.float32)
        for rows in ROWS:
            x, rounded = weight.on_the_grid(rows)
            assert_product(brick.methods[str(number)](x, bias) - bias, rounded, weight.exact)


@cache
def on_this_machine():
    return products(WEIGHTS)


def test_integer_products_are_exact_on_the_rounded_activations():
    check(*on_this_machine())


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_targets_instructions_give_them(target, monkeypatch):
    use_tile(target, monkeypatch)
    check(*products(WEIGHTS))


@pytest.mark.parametrize("number", range(len(WEIGHTS)))
def test_a_row_has_the_same_bits_alone_and_shares_no_nan(number):
    model, brick = on_this_machine()
    product, bias = brick.methods[str(number)], np.zeros(WEIGHTS[number][1], np.float32)
    x, _ = model[number].on_the_grid(70)
    x[5, -1], x[6, 3], x[69, 0] = np.nan, np.inf, -np.inf
    together = product(x, bias)
    np.testing.assert_array_equal(together, np.concatenate([product(r[None], bias) for r in x]))
    assert np.flatnonzero(~np.isfinite(together).all(1)).tolist() == [5, 6, 69]
    assert not np.isfinite(together[[5, 6, 69]]).any()


def every_op(model, ids, inputs):
    found = []
    for weight, x in zip(model, inputs, strict=True):
        with torch.enable_grad():
            y = quantized.linear(x := x.detach().requires_grad_(), weight.parts, False)
            (gradient,) = torch.autograd.grad(y, x, y.detach())
        rows = quantized.quantized_rows(ids, *weight.parts)
        rounded = quantized.linear(x.detach(), weight.parts, True)
        found.append((quantized.dequantize(*weight.parts), rows, y.detach(), gradient, rounded))
    return found


@pytest.mark.parametrize("target", ["eager", "cpu", "emulated-gpu"])
def test_every_op_on_fixed_shapes(target):
    model, ids = nn.ModuleList(Weight(*each) for each in WEIGHTS[:2]), torch.tensor([[20, 0, 17]])
    given, rounded = zip(*(weight.on_the_grid(6) for weight in model), strict=True)
    inputs = ids, list(map(torch.from_numpy, given))
    if target == "eager":
        found = [[part.numpy() for part in each] for each in every_op(model, *inputs)]
    else:
        recipe = firebrick.Recipe(model, methods={"all": firebrick.Method(every_op, inputs)})
        method = compiled(recipe, targets=[target]).methods["all"]
        found = method(*inputs)
        with pytest.raises(IndexError, match="from 0 to 20"):
            method(ids + 1, inputs[1])
    for weight, x, levels, results in zip(model, given, rounded, found, strict=True):
        whole, rows, y, gradient, product = results
        np.testing.assert_allclose(whole, weight.exact, rtol=1e-6)
        np.testing.assert_allclose(rows, weight.exact[ids], rtol=1e-6)
        assert_product(y, x, weight.exact)
        assert_product(gradient, y, weight.exact.T)
        assert_product(product, x if target == "emulated-gpu" else levels, weight.exact)
