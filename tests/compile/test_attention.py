"""Fused attention against torch's plain form, over seeded odd sizes and every tile."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import firebrick
from firebrick.export.trace.rng import counter_randomness
from tests.support.compare import (
    BF16_TILES,
    TILES,
    Functions,
    assert_attends_in_bf16,
    compiled,
    in_bf16,
    scratch_size,
    use_tile,
)
from tests.support.per_example import assert_batches_as_a_loop

attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def plain_reference():
    with sdpa_kernel(SDPBackend.MATH):
        yield


def operands(queries, keys, width=8, value_width=None, batch=(2,), dtype=torch.float32):
    shapes = (queries, width), (keys, width), (keys, value_width or width)
    return [torch.randn(*batch, *shape, dtype=dtype) for shape in shapes]


def holes(queries, keys):
    """Hides one query's whole row, a whole block of keys, and others at random."""
    mask = torch.rand(queries, keys) < 0.7
    mask[3], mask[:, :72] = False, False
    return mask


def odd_sizes(seed):
    torch.manual_seed(seed)
    size = random.Random(seed).randint
    masked = size(33, 70), size(75, 150)
    return {
        "causal": (
            partial(attend, is_causal=True),
            *operands(size(65, 99), size(40, 110), size(1, 40), size(1, 70)),
        ),
        "masked": (attend, *operands(*masked, size(1, 20), batch=(2, 1)), holes(*masked)),
    }


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))]
)
def test_odd_sizes_on_every_tile(seed, monkeypatch):
    use_tile(TILES[seed % len(TILES)], monkeypatch)
    functions = Functions(odd_sizes(seed))
    for name in functions:
        functions.check(name, atol=5e-5)


@pytest.mark.parametrize("tile", [*BF16_TILES, pytest.param("x86-64-v3", marks=pytest.mark.slow)])
def test_bfloat16_is_close_to_float64(tile, monkeypatch):
    use_tile(tile, monkeypatch)
    torch.manual_seed(0)
    # Odd lengths leave half a pair. The first case has two groups, and the last an odd width.
    cases = {
        "causal": (partial(attend, is_causal=True), *operands(301, 283, 6, 34, batch=(5,))),
        "masked": (attend, *operands(45, 101, 36, 10), holes(45, 101)),
        "odd": (attend, *operands(9, 3, 3)),
    }
    functions = Functions({name: (in_bf16(f), *inputs) for name, (f, *inputs) in cases.items()})
    for name, (function, *inputs) in cases.items():
        assert_attends_in_bf16(functions.model.methods[name], function, inputs)


def biased(fill):
    return lambda q, k, v, mask: attend(q, k, v, torch.where(mask, k.detach()[0, :, 0], fill))


def penalty(q, k, v):
    (slope,) = torch.autograd.grad(
        attend(q, k, v, is_causal=True).sin().sum(), q, create_graph=True
    )
    return slope


def repeated(q, k, v):
    return torch.autograd.grad(checkpoint(attend, q, k, v, use_reentrant=False).sum(), k)


torch.manual_seed(0)
CASES = Functions(
    {
        "grouped": (
            partial(attend, enable_gqa=True, scale=-0.3),
            torch.randn(2, 6, 9, 8),
            *operands(0, 5, batch=(2, 2))[1:],
            torch.rand(6, 1, 5) < 0.8,
        ),
        "few grouped queries": (
            partial(attend, enable_gqa=True, is_causal=True),
            torch.randn(2, 6, 2, 8),
            *operands(0, 5, batch=(2, 3))[1:],
        ),
        "one long head": (partial(attend, is_causal=True), *operands(270, 270, 4, batch=())),
        "far rows": (
            lambda *x: attend(*(each.transpose(1, 2) for each in x), enable_gqa=True),
            torch.randn(1, 259, 6, 88),
            *operands(0, 3, 88, batch=(1, 21))[1:],
        ),
        "widest": (attend, *operands(35, 21, 512, 500, batch=(), dtype=torch.float64)),
        "shared keys": (attend, torch.randn(2, 3, 9, 8), *operands(0, 1, batch=(3,))[1:]),
        "minus infinity": (biased(-math.inf), *operands(16, 80), holes(16, 80)),
        "lowest float": (biased(torch.finfo().min), *operands(16, 80), holes(16, 80)),
        "learned mask": (attend, *operands(9, 8), torch.randn(9, 8)),
        "float64": (attend, *operands(11, 9, 3, dtype=torch.float64)),
        "columns": (lambda *x: attend(*(each.mT for each in x)).mul_(2), *operands(8, 8, 16)),
        "double backward": (penalty, *operands(16, 8)),
        "checkpoint": (repeated, *operands(16, 8)),
        "vmap": (torch.vmap(attend), *operands(9, 8)),
    }
)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    CASES.check(name, *((1e-12, 1e-12) if name in ("float64", "widest") else (1e-4, 5e-5)))


def test_a_nan_reaches_the_queries_that_see_it():
    q, k, v, mask = *operands(16, 80), torch.ones(16, 80, dtype=torch.bool)
    q[0, 2, 0], k[1, 75, 0], mask[3] = math.nan, math.nan, False
    Functions({"nan": (attend, q, k, v, mask)}, gradients=False).check("nan")


def test_dropout_draws_as_eager_does_on_any_number_of_threads():
    module, x = nn.MultiheadAttention(16, 2, dropout=0.3), torch.randn(150, 2, 16)

    def loss(module, x):
        return module(x, x, x, need_weights=False)[0].square().sum()

    objective = firebrick.Objective(loss, (x,), torch.optim.SGD(module.parameters()))
    recipe = firebrick.Recipe(module, train=objective)
    alone, shared = (compiled(recipe, threads).gradients(x).gradients for threads in (1, 3))
    with counter_randomness(torch.tensor([0, 1])):  # the seed, and the first call
        loss(module, x).backward()
    for name, parameter in module.named_parameters():
        assert alone[name].tobytes() == shared[name].tobytes()
        torch.testing.assert_close(torch.tensor(alone[name]), parameter.grad, rtol=1e-4, atol=1e-4)


def test_memory_is_linear_in_the_length():
    def scratch(length):
        module = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        batch = torch.randn(1, length, 16), torch.zeros(1, length, dtype=torch.bool)
        objective = firebrick.Objective(
            lambda module, x, padding: module(x, src_key_padding_mask=padding).sum(),
            batch,
            torch.optim.SGD(module.parameters()),
        )
        return scratch_size(firebrick.Recipe(module, train=objective))

    assert scratch(8192) < 4.1 * scratch(2048)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_dp_sgd_batches_each_case_as_a_loop_over_the_examples(name):
    assert_batches_as_a_loop(CASES, name)
