"""Kernels on weights that are quantized in groups, against float64 numpy on the same numbers."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.iree import compiler
from firebrick.compile.pipeline import compile_recipe
from firebrick.compile.targets import TARGETS
from firebrick.export.ops import quantized
from firebrick.runtime.format.brick import module_name
from tests.support.compare import GPU, compiled, use_tile
from tests.support.grouped_weights import ROWS, WEIGHTS, Weight, assert_product, recipe_of


def products(weights):
    return (recipe := recipe_of(weights)).model, compiled(recipe)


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
def test_they_are_exact_at_extreme_widths():
    check(*products([(4, 2, 1), (8, 2, 33), (4, 9000, 31), (8, 17, 30000), (4, 40, 65536)]))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni"])
def test_other_x86_instructions_give_them(target, monkeypatch):
    use_tile(target, monkeypatch)
    check(*products([WEIGHTS[0], WEIGHTS[3]]))


def test_only_a_brick_that_multiplies_integers_needs_their_instructions(monkeypatch):
    monkeypatch.setattr(compiler, "compile_module", lambda *_, **__: b"unused")
    plain = firebrick.Recipe(nn.Linear(2, 2), (torch.zeros(1, 2),))
    for recipe, wanted in (
        (plain, "x86-64-v4 x86-64-v3 aarch64"),
        (recipe_of(WEIGHTS[:1]), "x86-64-v4-vnni x86-64-v3 x86-64-v3-vnni aarch64 aarch64-dotprod"),
    ):
        modules = compile_recipe(recipe, ["sapphirerapids", "alderlake", "grace"]).manifest[
            "modules"
        ]
        assert [module["target"] for module in modules] == wanted.split()


@pytest.mark.slow
def test_every_target_compiles_its_own_instructions():
    brick = compile_recipe(recipe_of(WEIGHTS[:2]), list(TARGETS))
    codes = {
        bytes(brick.attachments[module_name(each["target"])].data)
        for each in brick.manifest["modules"]
    }
    assert len(codes) == sum(target.multiplies != "bf16" for target in TARGETS.values())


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


@pytest.mark.parametrize("target", ["eager", "cpu", GPU])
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
        assert_product(product, x if target == GPU else levels, weight.exact)
