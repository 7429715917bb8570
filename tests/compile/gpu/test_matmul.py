"""A GPU's matmuls against eager in float64, and what the stand-in counts of their work."""

import random
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.codegen.gpu.matmul import rule
from firebrick.export.ops import quantized
from firebrick.runtime.model import poison_arenas
from tests.support import cuda
from tests.support.compare import compiled, with_gradients
from tests.support.grouped_weights import Weight, assert_product

pytestmark = pytest.mark.standin
slow = pytest.mark.slow

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
KINDS = ["float32", "bf16", "fp16", "stored bf16", "int8", "float64"]
NN, NT, TN, TT = (False, False), (False, True), (True, False), (True, True)


class Case(NamedTuple):
    kind: str
    rows: int
    k: int
    columns: int
    turned: tuple[bool, bool] = NT  # whether each operand is stored transposed
    batch: tuple[int, ...] = ()
    skipped: int = 0  # elements before each line of the left operand, which misalign it


class Products(nn.Module):
    """Each case multiplies an input by a weight, and adds a bias."""

    def __init__(self, cases):
        super().__init__()
        self.cases, self.inputs = cases, []
        for number, case in enumerate(cases):
            dtype = torch.float64 if case.kind == "float64" else torch.float32
            height, width = (case.rows, case.k)[:: -1 if case.turned[0] else 1]
            self.inputs.append(torch.randn(*case.batch, height, width + case.skipped, dtype=dtype))
            shape = (case.k, case.columns)[:: -1 if case.turned[1] else 1]
            weight = torch.randn(*case.batch, *shape, dtype=dtype)
            if case.kind == "int8":
                weight = (weight * 40).clamp(-127, 127).to(torch.int8)
            weight = weight.bfloat16() if case.kind == "stored bf16" else weight
            self.register_buffer(f"weight{number}", weight)
            self.register_buffer(f"bias{number}", torch.randn(case.columns, dtype=dtype))

    def operands(self, number, x):
        case, weight = self.cases[number], self.get_buffer(f"weight{number}")
        dtype = HALVES.get(case.kind.removeprefix("stored "), x.dtype)
        pairs = zip((x.to(dtype)[..., case.skipped :], weight.to(dtype)), case.turned, strict=True)
        return [each.mT if is_turned else each for each, is_turned in pairs]

    def product(self, number, x):
        left, right = self.operands(number, x)
        return (left @ right).to(x.dtype) + self.get_buffer(f"bias{number}")

    def compiled(self, target="cuda", free=None, **options):
        methods = {
            str(n): firebrick.Method(lambda m, x, n=n: m.product(n, x), (x,), dynamic_shapes=free)
            for n, x in enumerate(self.inputs)
        }
        recipe = firebrick.Recipe(self, methods=methods, **options)
        poison_arenas(model := compiled(recipe, targets=[target]))
        return model

    def check(self, model, number, x=None, rounding=0.0):
        """Returns the launches of the matmul, which follow any that round its input."""
        x = self.inputs[number] if x is None else x
        left, right = (each.double() for each in self.operands(number, x))
        exact = left @ right + self.get_buffer(f"bias{number}")
        with cuda.counted() as counts:
            found = torch.from_numpy(model.methods[str(number)](x))
        allowed = (4 * torch.finfo(x.dtype).eps + rounding) * (left.abs() @ right.abs() + 4)
        assert ((found - exact).abs() <= allowed).all(), self.cases[number]
        assert torch.equal(found, torch.from_numpy(model.methods[str(number)](x)))
        return counts.launches[self.cases[number].kind.endswith("16") :]


def spread(seed, count, kinds=KINDS):
    numbers = random.Random(seed)

    def size(most):
        unit = numbers.choice([1, 2, 4, 8, 8, 32])
        return max(unit * numbers.randint(1, max(most // unit, 1)), 2)

    return [
        Case(
            kinds[number % len(kinds)],
            size(numbers.choice([8, 150, 150])),
            size(numbers.choice([20, 300, 700])),
            size(150),
            numbers.choice([NN, NT, NT, TN, TT]),
            numbers.choice([(), (), (3,)]),
            numbers.choice([0, 0, 0, 1, 4]),
        )
        for number in range(count)
    ]


@pytest.fixture
def any_tiling(monkeypatch):
    """The rule picks at random, so that small matmuls take the tilings of large ones too."""

    def time(call, tiling):
        numbers = random.Random(f"{call.rows} {call.k_size} {tiling.height} {tiling.width}")
        return numbers.random() + abs(tiling.parts - numbers.choice([1, 1, 3])) / 2

    monkeypatch.setattr(rule.Call, "time", time)


@pytest.mark.parametrize(
    ("target", "seed", "count"),
    [
        ("sm_80", 0, 12),
        pytest.param("sm_80", 1, 72, marks=slow),
        pytest.param("sm_70", 2, 36, marks=slow),
    ],
)
def test_a_spread_of_shapes_layouts_and_types(target, seed, count, any_tiling):
    products = Products(spread(seed, count))
    model = products.compiled(target)
    for number in range(count):
        products.check(model, number)


@pytest.mark.parametrize("target", ["sm_80", pytest.param("sm_70", marks=slow)])
def test_quantized_weights_in_both_directions_with_free_rows(target):
    # (bits, outputs, inputs), with ragged panels, groups and runs.
    shapes = [(4, 70, 1100), (8, 37, 164), (4, 21, 45)]
    weights, rows = nn.ModuleList(Weight(*each) for each in shapes), {0: Dim("rows", max=70)}

    def products(model, inputs, gradients):
        return [
            [
                quantized.quantized_matmul(x, *weight.parts, n == 1, False)
                for n, x in enumerate(pair)
            ]
            for weight, *pair in zip(model, inputs, gradients, strict=True)
        ]

    def operands(count):
        return tuple([torch.randn(count, each[axis]) for each in shapes] for axis in (2, 1))

    free = ([rows] * len(shapes),) * 2
    methods = {
        "free": firebrick.Method(products, operands(5), dynamic_shapes=free),
        "1": firebrick.Method(lambda m, *x: [each[:1] for each in products(m, *x)], operands(1)),
        "7": firebrick.Method(lambda m, *x: [each[:1] for each in products(m, *x)], operands(7)),
    }
    poison_arenas(model := compiled(firebrick.Recipe(weights, methods=methods), targets=[target]))
    for name, count in ("1", 1), ("7", 7), ("free", 1), ("free", 3), ("free", 70):
        found = model.methods[name](*(given := operands(count)))
        for weight, results, *inputs in zip(weights, found, *given, strict=True):
            for y, x, exact in zip(results, inputs, (weight.exact, weight.exact.T), strict=False):
                assert_product(y, x.numpy(), exact)


@pytest.mark.parametrize("half", [None, pytest.param(torch.bfloat16, marks=slow)], ids=str)
def test_all_passes_of_convolutions_with_free_sizes(half):
    """The weight gradient's K is free and has several axes, and only large calls divide it."""
    torch.manual_seed(0)
    weight, stride = torch.randint(-3, 4, (24, 8, 3, 3)).float(), (1, 2)

    def passes(x, weight, half=half):
        x, weight = (each.to(half or each.dtype) for each in (x, weight))
        return F.conv2d(x, weight, None, stride, 1).float()

    free = {0: Dim("images", max=8), 2: Dim("height", min=3, max=40)}
    example, function = (torch.zeros(2, 8, 5, 22), weight), with_gradients(passes)
    method = firebrick.Method(lambda _, *x: function(*x), example, dynamic_shapes=(free, None))
    recipe = firebrick.Recipe(nn.Identity(), methods={"passes": method})
    poison_arenas(model := compiled(recipe, targets=["cuda"]))
    for images, height in (1, 3), (3, 11), (8, 40):
        x = torch.randint(-3, 4, (images, 8, height, 22)).float()  # so that every sum is exact
        found = list(map(torch.from_numpy, model.methods["passes"](x, weight)))
        exact = with_gradients(partial(passes, half=None))(x, weight)
        torch.testing.assert_close(found, exact, rtol=2**-8 if half else 0, atol=0)
