"""Matmuls whose operands are stored in 16 or 8 bits, and the rounding to those."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.codegen.cpu.tiling import Form, choose_tilings
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.ir.expressions import BFLOAT16, FLOAT32, Buffer, Result
from firebrick.compile.ir.kernel import Kernel, Matmul, Store
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.targets import TARGETS, resolve_targets
from tests.support.compare import BF16_TILES, GPU, TARGET, TILES, Functions, compiled, use_tile

FLOATS_16_BIT = [torch.bfloat16, torch.float16]
# They split K, the columns and the rows. An odd K cannot be taken in pairs.
SIZES = [(67, 1062, 83), (131, 78, 330), (37, 41, 70), (5, 150, 64), (1, 700, 45), (70, 530, 5)]


class Weights(nn.Module):
    """Each case multiplies its input by one of these, in one of eight layouts."""

    def __init__(self, seed, kinds):
        super().__init__()
        numbers, self.cases = random.Random(seed), {}
        layouts = list(itertools.product([False, True], repeat=3))
        for kind in kinds:
            sizes = SIZES + [tuple(2 * numbers.randint(1, 30) for _ in range(3)) for _ in range(2)]
            for (m, k, n), layout in zip(sizes, numbers.sample(layouts, 8), strict=True):
                name = f"case{len(self.cases)}"
                weight = torch.randn((n, k) if layout[1] else (k, n))
                if kind == "int8":
                    weight = (weight * 40).clamp(-127, 127).to(torch.int8)
                    self.register_buffer(f"{name}_rows", torch.rand(len(weight), 1) / 40)
                self.register_buffer(name, weight.bfloat16() if kind == "stored" else weight)
                self.cases[name] = kind, layout, torch.randn((k, m) if layout[0] else (m, k))

    def multiply(self, name, x, exact=False):
        kind, (turn_x, turn_weight, turn_result), _ = self.cases[name]
        weight = self.get_buffer(name)
        if kind == "int8":
            weight = weight.float() * self.get_buffer(f"{name}_rows")
        else:
            half = torch.float16 if kind == "fp16" else torch.bfloat16
            x, weight = x.to(half), weight.to(half)
        x, weight = (x.double(), weight.double()) if exact else (x, weight)
        result = (x.mT if turn_x else x) @ (weight.mT if turn_weight else weight)
        return (result.mT if turn_result else result).float()


def check_matmuls(seed, kinds, target=TARGET):
    module = Weights(seed, kinds)
    methods = {
        name: firebrick.Method(lambda m, x, name=name: m.multiply(name, x), (x,))
        for name, (_, _, x) in module.cases.items()
    }
    model = compiled(firebrick.Recipe(module, methods=methods), targets=[target])
    for name, (*what, x) in module.cases.items():
        expected = module.multiply(name, x, exact=True)
        # Only the operands are rounded: the sums are float32.
        np.testing.assert_allclose(model.methods[name](x), expected, 1e-5, 2e-4, err_msg=str(what))


def test_matmuls_on_this_machine():
    check_matmuls(0, ["bf16", "stored", "int8"])


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.sampled(2)
def test_matmuls_on_every_tile(tile, monkeypatch):
    use_tile(tile, monkeypatch)
    number = TILES.index(tile)
    check_matmuls(1 + number, [["bf16", "int8", "fp16", "stored"][number]])


@pytest.mark.parametrize("tile", BF16_TILES)
def test_matmuls_with_every_instruction_for_bfloat16(tile, monkeypatch):
    use_tile(tile, monkeypatch)
    check_matmuls(9, ["bf16"])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", GPU])
@pytest.mark.parametrize("seed", range(5, 8))
def test_matmuls_in_other_layouts(seed, target):
    check_matmuls(seed, ["bf16", "fp16", "stored", "int8"], target)


@pytest.mark.parametrize(("columns", "is_packed"), [(64, False), (60, True)])
def test_the_last_pair_of_rows_is_not_read_past_its_buffer(columns, is_packed):
    whole, unit = (1, 4, columns, 8), TARGETS["x86-64-v4-bf16"].unit
    left = LazyValue.over(Buffer(BFLOAT16, 4 * 8), (4, 8)).place(whole, (1, 3))
    right = LazyValue.over(Buffer(BFLOAT16, 8 * columns), (8, columns)).place(whole, (3, 2))
    result = LazyValue.over(Buffer(FLOAT32, 4 * columns), whole[:3])
    main_op = Matmul((8,), left.load, right.load)
    spec = Kernel(result.shape, (Store(result.load, Result(FLOAT32)),), main_op)
    (tiling,) = choose_tilings(Matrices.of(spec, main_op).in_bf16_pairs(), unit)
    assert (tiling.form is Form.PACKED) == is_packed


def test_rounding_equals_torchs_for_every_half_and_every_tie():
    cases = {}
    for half in FLOATS_16_BIT:
        every = torch.arange(-(2**15), 2**15).short().view(half).float()
        ties = (every[:-1].double() + every[1:].double()).float() / 2
        beside = [ties.nextafter(torch.tensor(side)) for side in (-np.inf, np.inf)]
        x = torch.cat([every, ties, *beside, torch.tensor([65519.0, 65520.0, 3.4e38])])
        x = x[~(x.abs() < torch.finfo(torch.float32).tiny)]  # a brick takes these for zero
        cases[str(half)] = (lambda x, half=half: x.to(half).float(), x)
    is_x86 = resolve_targets(["cpu"])[0].machine == "x86_64"
    for target in [TARGET, GPU, *["x86-64-v2"] * is_x86]:
        functions = Functions(cases, gradients=False, targets=[target])
        for name in functions:
            functions.check(name, rtol=0, atol=0)
