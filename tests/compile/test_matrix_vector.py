"""A large matrix times a vector, over seeded odd sizes, and a decoded token's use of its cache."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from tests.support.compare import TILES, Functions, compiled, scratch_size, use_tile


def odd_sizes(seed):
    generator, size = torch.Generator().manual_seed(seed), random.Random(seed).randint

    def whole(*shape):
        """Small integers, so that any order of summing is exact."""
        return torch.randint(-4, 5, shape, generator=generator).float()

    depth, columns, wide = 2 * size(250, 700) + 1, size(530, 700), size(4100, 4300)
    return {
        "rows": (F.linear, whole(1, depth), whole(columns, depth), whole(columns)),
        "columns": (torch.addmm, whole(columns), whole(1, depth), whole(depth, columns)),
        "parts": (lambda x, w: (x @ w.flip(0)).relu(), whole(1, 76), whole(76, wide)),
        "batched": (torch.matmul, whole(2, 1, depth), whole(2, depth, 300)),
        "planes": (lambda x: x[:, 1:].amax((0, 1)), whole(3, 200, columns) * whole(columns)),
        "long": (lambda x: x.sum(0), whole(size(1100, 1200), 300)),
    }


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, *range(3, 12)))]
)
def test_every_tile_is_exact(seed, monkeypatch):
    use_tile(TILES[seed % len(TILES)], monkeypatch)
    functions = Functions(odd_sizes(seed), gradients=False)
    for name in functions:
        functions.check(name, rtol=0, atol=0)


class Decoder(nn.Module):
    """Two groups of three heads, and both ways to write a row."""

    def __init__(self, length):
        super().__init__()
        self.register_buffer("keys", torch.randn(1, 2, length, 20))
        self.register_buffer("values", torch.randn(1, 2, length, 20))

    def forward(self, query, key, value, position):
        self.keys.index_copy_(2, position, key)
        self.values[:, :, position] = value
        seen = torch.arange(self.keys.shape[2]) <= position.unsqueeze(1)
        return F.scaled_dot_product_attention(query, self.keys, self.values, seen, enable_gqa=True)


def token(position):
    return torch.randn(1, 6, 1, 20), *torch.randn(2, 1, 2, 1, 20), torch.tensor([position])


def test_a_decoded_token_reads_its_cache_in_place():
    module = Decoder(1000)
    recipe = firebrick.Recipe(
        module, methods={"decode": firebrick.Method(Decoder.__call__, token(0))}
    )
    assert scratch_size(recipe) < module.keys.nbytes / 2
    model = compiled(recipe)
    for inputs in map(token, (0, 1, 999, 500)):
        actual = torch.from_numpy(model.methods["decode"](*inputs))
        torch.testing.assert_close(actual, module(*inputs))
