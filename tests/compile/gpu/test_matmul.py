"""A GPU's matmuls against eager in float64, and what the stand-in counts of their work."""

import itertools
import random
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.codegen.gpu.matmul import indices, rule
from firebrick.export.ops import quantized
from firebrick.runtime.model import poison_arenas
from firebrick.tools.verification.reference.precision import Tf32Matmuls
from tests.support import cuda
from tests.support.compare import compiled, mse, with_gradients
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
        """Returns the launches of the matmul, without those that only round an operand."""
        x = self.inputs[number] if x is None else x
        left, right = (each.double() for each in self.operands(number, x))
        exact = left @ right + self.get_buffer(f"bias{number}")
        with cuda.counted() as counts:
            found = torch.from_numpy(model.methods[str(number)](x))
        allowed = (4 * torch.finfo(x.dtype).eps + rounding) * (left.abs() @ right.abs() + 4)
        assert ((found - exact).abs() <= allowed).all(), self.cases[number]
        assert torch.equal(found, torch.from_numpy(model.methods[str(number)](x)))
        return list(itertools.dropwhile(lambda launch: not launch.barriers, counts.launches))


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


@slow
def test_indices_of_64_bits(any_tiling, monkeypatch):
    monkeypatch.setattr(indices, "MOST_IN_A_WORD", 0)
    test_a_spread_of_shapes_layouts_and_types("sm_80", 3, 12, any_tiling)
    test_quantized_weights_in_both_directions_with_free_rows("sm_80")
    test_all_passes_of_convolutions_with_free_sizes(None)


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


def first_block(model, products, number):
    """What one workgroup of a matmul that is too large to run here does."""
    with cuda.configured(blocks=1, races=False), cuda.counted() as counts:
        model.methods[str(number)](products.inputs[number])
    (launch,) = (each for each in counts.launches if each.barriers)
    return launch


@pytest.mark.parametrize(
    ("kind", "precision", "layouts"),
    [
        ("float32", None, [NT]),
        ("stored bf16", None, [NN]),
        *(
            pytest.param(*each, [NN, NT, TN, TT], marks=slow)
            for each in [("float32", None), ("fp16", None), ("float32", "tf32")]
        ),
    ],
)
def test_a_large_matmul_reads_only_its_tiles_and_without_conflicts(kind, precision, layouts):
    rows, columns, size = 11 * 128, 12 * 128, 4 if kind == "float32" else 2
    products = Products([Case(kind, rows, k, columns, x) for x in layouts for k in (256, 512)])
    model = products.compiled(precision=precision)
    for number in range(0, len(products.cases), 2):
        short, long = (first_block(model, products, number + n) for n in (0, 1))
        assert long.grid[0] == 132 and long.store_sectors == 128 * 128 * 4 // 32
        # They differ only by 256 more steps of the main loop.
        assert long.load_sectors - short.load_sectors == 2 * 128 * 256 * size // 32
        assert long.load_requests - short.load_requests == 2 * 128 * 256 * size // (32 * 16)
        assert long.bank_conflicts == short.bank_conflicts
        if kind == "float32" and not precision:
            assert not long.mma
            assert long.instructions - short.instructions < 1.2 * 128 * 128 * 256 / 32
        else:
            assert long.mma == 128 * 128 * 512 * size // (16 * 8 * 32)


def test_work_is_divided_to_fill_the_gpu_and_long_sums_stay_accurate():
    small, gradient, decoding = cases = [
        Case("float32", 64, 256, 256),
        Case("float32", 24, 30_000, 40, TN),
        Case("stored bf16", 2, 1024, 1100),
    ]
    products = Products(cases)
    model = products.compiled()
    (launch,) = products.check(model, cases.index(small))
    assert launch.grid[0] >= 64

    multiplying, _ = products.check(model, number := cases.index(gradient))
    assert multiplying.grid[0] >= 66
    x = products.inputs[number]
    exact = torch.matmul(*(each.double() for each in products.operands(number, x)))
    exact += products.get_buffer(f"bias{number}")
    results = torch.from_numpy(model.methods[str(number)](x)), products.product(number, x)
    error, eager_error = ((each - exact).norm() for each in results)
    assert error < 2 * eager_error

    (launch,) = products.check(model, cases.index(decoding))
    assert launch.shfl and launch.grid[0] >= 66 and launch.load_sectors == launch.least_load_sectors
    # Each weight is read once, and each of the two rows once for four columns.
    assert launch.load_bytes < 1.05 * (1 + 2 / 4) * decoding.k * decoding.columns * 2


@slow
@pytest.mark.parametrize("kind", ["float32", "stored bf16"])
def test_a_long_sum_in_one_workgroup_is_about_as_accurate_as_eagers(kind, monkeypatch):
    monkeypatch.setattr(rule, "SIDES", (128,))
    monkeypatch.setattr(rule, "PARTS", (1,))
    products = Products([Case(kind, 100, 20_000, 100)])
    products.check(model := products.compiled(), 0)
    left, right = (each.float() for each in products.operands(0, products.inputs[0]))
    found = torch.from_numpy(model.methods["0"](products.inputs[0])) - products.bias0
    error, eager_error = (
        (x - left.double() @ right.double()).norm() for x in (found, left @ right)
    )
    assert error < 2 * eager_error


def test_a_small_call_neither_idles_the_gpu_nor_costs_what_the_bound_does():
    products = Products([Case("float32", 3, 256, 1024)])
    model = products.compiled(free=({0: Dim("rows", max=4096)},))
    for rows in 1, 37, 300:
        (launch,) = products.check(model, 0, torch.randn(rows, 256))
        assert launch.barriers >= 64
        assert launch.instructions < 2 * (rows + 32) * 256 * 1024 / 32


def test_a_free_k_may_be_empty():
    left, right, k = torch.randn(900, 21), torch.randn(900, 40), {0: Dim("k", max=900)}
    method = firebrick.Method(lambda _, a, b: a[1:].T @ b[1:], (left, right), dynamic_shapes=(k, k))
    recipe = firebrick.Recipe(nn.Identity(), methods={"product": method})
    poison_arenas(model := compiled(recipe, targets=["cuda"]))
    for count in 1, 2, 131, 900:
        a, b = left[:count], right[:count]
        found = torch.from_numpy(model.methods["product"](a, b))
        torch.testing.assert_close(found, a[1:].T @ b[1:], rtol=0, atol=1e-4)


def test_tf32_rounds_to_nearest_and_only_where_there_are_tensor_cores(any_tiling):
    products = Products([Case("float32", 70, 100, 40, NT), Case("float32", 33, 77, 130, TN)])
    model = products.compiled(precision="tf32")
    for number, x in enumerate(products.inputs):
        assert products.check(model, number, rounding=2**-10)[0].mma
        with Tf32Matmuls():
            expected = products.product(number, x)
        torch.testing.assert_close(torch.from_numpy(model.methods[str(number)](x)), expected)
    older = products.compiled("sm_70", precision="tf32")
    assert not products.check(older, 0)[0].mma


@slow
def test_a_tf32_brick_has_a_wider_tolerance_only_on_the_gpu(tmp_path):
    layers = nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 64), nn.ReLU()
    net, x, y = (
        nn.Sequential(*layers, nn.Linear(64, 20)),
        torch.randn(24, 8, 8, 8),
        torch.randn(24, 20),
    )
    objective = firebrick.Objective(mse, (x, y), torch.optim.AdamW(net.parameters()))
    recipe = firebrick.Recipe(net, (x,), objective, precision="tf32")
    first = firebrick.build(recipe, tmp_path / "cpu.brick")
    both = firebrick.build(first, tmp_path / "both.brick", ["cpu", "cuda"])
    for check in (
        (lambda d: firebrick.load(both, device=d).check()),
        lambda d: firebrick.verify(both, recipe, device=d),
    ):
        reports = list(map(check, ("cpu", "cuda")))
        assert all(report.ok for report in reports), reports
        on_cpu, on_gpu = (
            [c for c in x.comparisons if c.call == "predict" and c.kind == "output"]
            for x in reports
        )
        assert max(each.allowed for each in on_cpu) < 2e-4 < max(each.error for each in on_gpu)
    assert (
        firebrick.load(firebrick.build(recipe, tmp_path / "gpu.brick", ["cuda"]), device="cuda")
        .check()
        .ok
    )
