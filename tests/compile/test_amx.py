"""Kernels for AMX. Where the processor lacks it, tests/support/amx.c executes the tiles' part."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from firebrick.compile.codegen.cpu import generate
from firebrick.runtime.system.platform import OS
from tests.support.compare import Functions, assert_attends_in_bf16, in_bf16, use_tile
from tests.support.convolutions import case, check
from tests.support.instructions import amx_count
from tests.support.ragged import Ragged, floats, integers, tensors

CAUSAL = partial(F.scaled_dot_product_attention, is_causal=True)


@pytest.fixture(autouse=True)
def amx(monkeypatch):
    use_tile("x86-64-v4-amx", monkeypatch)
    yield
    assert amx_count("faults") == amx_count("configured_threads") == 0


def turned(left, right, result):
    def multiply(a, b):
        product = (a.mT if left else a) @ (b.mT if right else b)
        return product.mT.contiguous() if result else product

    return multiply


def assert_exact(functions, name, inputs, *, uses_tiles=True):
    """Sums of -1, 0 and 1 are exact in any order, and small enough for bfloat16."""
    given, before = [x.round().clamp(-1, 1) for x in inputs], amx_count("products")
    actual, expected = functions.model.methods[name](*given), functions.cases[name][0](*given)
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(torch.tensor(got), wanted, rtol=0, atol=0, msg=name)
    assert OS.offers("AMX_BF16") or (amx_count("products") > before) == uses_tiles, name


def check_matmuls(sizes, layouts):
    cases = {}
    for (*batch, m, k, n), layout in zip(sizes, layouts, strict=False):
        shapes = (k, m) if layout[0] else (m, k), (n, k) if layout[1] else (k, n)
        inputs = (torch.randn(*batch, *shape) for shape in shapes)
        cases[f"{m}x{k}x{n} {layout}"] = in_bf16(turned(*layout)), *inputs
    functions = Functions(cases, gradients=False)
    for name, (_, inputs) in functions.cases.items():
        assert_exact(functions, name, inputs)


def test_matmuls():
    """Each operand in both layouts, with whole tiles, an odd K, and blocks along every axis."""
    check_matmuls([(2, 64, 96, 32), (290, 1061, 207)], [(False, True, False), (True, False, False)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_matmuls_of_random_sizes_in_every_layout(seed):
    size = random.Random(seed).randint
    sizes = [(size(1, 2), size(33, 600), size(62, 1200), size(33, 300)) for _ in range(8)]
    check_matmuls(sizes, itertools.product([False, True], repeat=3))


@pytest.mark.slow
def test_free_sizes():
    long, wide = Dim("long", max=1100), Dim("wide", max=210)
    cases = {
        "rows": (in_bf16(F.linear), floats(long, 70), floats(45, 70), floats(45)),
        "columns and K": (in_bf16(F.linear), floats(40, long), floats(wide, long)),
        "gradient": (in_bf16(turned(True, False, False)), floats(long, wide), floats(long, 64)),
        "empty K": (in_bf16(lambda a, b: a[1:].mT @ b[1:]), *[floats(wide, 32)] * 2),
    }
    ragged = Ragged(cases, gradients=False)
    for name, (_, inputs) in ragged.cases.items():
        for sizes in (1, 1), (31, 210), (32, 17), (385, 33), (513, 96), (1100, 129):
            given = tensors(inputs, dict(zip(("long", "wide"), sizes, strict=True)))
            assert_exact(ragged, name, given, uses_tiles=name != "empty K" or sizes[1] > 1)


@pytest.mark.slow
def test_every_pass_of_a_convolution(monkeypatch):
    found, suits_tiles = [], generate.suits_tiles

    def recorded(*args):
        found.append(suits_tiles(*args))
        return found[-1]

    monkeypatch.setattr(generate, "suits_tiles", recorded)
    torch.manual_seed(0)
    one, two = [1, 1], [2, 2]
    cases = {
        "odd sides": case(3, 32, 48, 1, [7, 7], [3, 3], one, one, one),
        "strided": case(2, 48, 40, 1, [14, 12], [3, 3], two, one, one),
    }
    check({n: (g, tuple(x.sign().bfloat16() for x in xs)) for n, (g, xs) in cases.items()})
    assert found and all(found)


def assert_attends(functions, name, function, inputs):
    before = amx_count("products")
    assert_attends_in_bf16(functions.model.methods[name], function, inputs)
    assert OS.offers("AMX_BF16") or amx_count("products") > before


def test_attention():
    """Two groups of queries, and lengths that end in the middle of a pair."""
    inputs = torch.randn(5, 301, 32), torch.randn(5, 283, 32), torch.randn(5, 283, 64)
    functions = Functions({"causal": (in_bf16(CAUSAL), *inputs)})
    assert_attends(functions, "causal", CAUSAL, inputs)


@pytest.mark.slow
def test_attention_with_masks_and_free_sizes():
    queries, keys = Dim("queries", max=300), Dim("keys", max=150)
    shapes = floats(3, queries, 64), floats(3, keys, 64), floats(3, keys, 96)

    def masked(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask > 0)

    cases = {
        "causal": (CAUSAL, *shapes),
        "masked": (masked, *shapes, integers(queries, keys, below=3)),
    }
    ragged = Ragged({name: (in_bf16(f), *inputs) for name, (f, *inputs) in cases.items()})
    for name, (function, *inputs) in cases.items():
        for sizes in (300, 150), (19, 5), (32, 64), (18, 17), (33, 65), (257, 31), (7, 129):
            given = tensors(inputs, dict(zip(("queries", "keys"), sizes, strict=True)))
            assert_attends(ragged, name, function, given)
