"""Random weights that are quantized in groups, each with its exact values in float64."""

import numpy as np
import torch
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.export.ops import quantized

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


def recipe_of(weights):
    """It has a method for each weight, whose epilogue adds a bias."""
    model, rows = nn.ModuleList(Weight(*each) for each in weights), Dim("rows", max=max(ROWS))

    def method(number):
        def product(model, x, bias):
            return quantized.linear(x, model[number].parts, True) + bias

        example = torch.zeros(5, weights[number][2]), torch.zeros(weights[number][1])
        return firebrick.Method(product, example, dynamic_shapes=({0: rows}, None))

    methods = {str(number): method(number) for number in range(len(weights))}
    return firebrick.Recipe(model, methods=methods)
