"""Matmuls and attention, forward and backward, at random sizes."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import firebrick
from firebrick.compile.pipeline import compile_recipe
from tests.support.compare import BF16_TILES, TILES, compiled, in_bf16, use_tile
from tests.support.ragged import Ragged, floats, integers, tensors

R, T, S = Dim("rows", max=5), Dim("length", max=150), Dim("other", max=80)
LONG, SHORT, K = Dim("long", max=1100), Dim("short", max=7), Dim("k", min=128, max=900)
HIGH, WIDE = Dim("high", min=3, max=40), Dim("wide", min=3, max=70)
attend = F.scaled_dot_product_attention

MATMULS = Ragged(
    {
        "linear": (F.linear, floats(R, T, 72), floats(100, 72), floats(100)),
        "all_free": (torch.bmm, floats(R, T, S), floats(R, S, T)),
        "maybe_empty": (lambda x, w: x[:, 1:] @ w, floats(R, S, 20), floats(20, 24)),
    }
)
ATTENTIONS = {
    "causal": (lambda *x: attend(*x, is_causal=True), *[floats(R, 2, T, 16)] * 3),
    "padded_keys": (
        lambda q, k, v, mask: attend(q, k, v, mask > 0),
        *(floats(R, 2, S, 24), *[floats(R, 2, T, 24)] * 2, integers(R, 1, 1, T, below=3)),
    ),
}
MORE_ATTENTIONS = {
    "bias": (
        lambda q, k, v, bias: attend(q, k, v, bias.float()),
        *(floats(1, 2, S, 40), *[floats(1, 2, T, 40)] * 2, integers(S, T, below=4)),
    ),
    "far_rows_in_parts": (
        lambda *x: attend(*(each[..., :8] for each in x)),
        *[floats(1, 1, Dim("long", min=256, max=400), 256)] * 3,
    ),
    "fixed_queries": (attend, floats(R, 1, 37, 8), *[floats(R, 1, T, 8)] * 2),
    "fixed_keys": (attend, floats(R, 1, S, 8), *[floats(R, 1, 37, 8)] * 2),
}
ATTENTION = Ragged(ATTENTIONS)


def transposed(a, b):
    return a.mT @ b


# Each reaches one form of the kernel, or a pair of them that the call's rows choose between.
FORMS = {
    "dots or packed": (F.linear, floats(LONG, 803), floats(71, 803), floats(71)),
    "in place or packed": (torch.mm, floats(LONG, 300), floats(300, 128)),
    "weight gradient": (transposed, floats(LONG, 203), floats(LONG, 150)),
    "pairs with a free K": (in_bf16(transposed), floats(LONG, 37), floats(LONG, 70)),
}
MORE_FORMS = {
    "only dots": (F.linear, floats(SHORT, 256), floats(130, 256)),
    "dots with a free K": (F.linear, floats(S, K), floats(T, K)),
    "batched dots": (lambda a, b: a @ b.mT, floats(R, S, 130), floats(R, T, 130)),
    "all transposed": (lambda a, b: (a.mT @ b.mT).mT, floats(R, LONG, S), floats(R, T, LONG)),
    "free columns and K": (F.linear, floats(S, T), floats(LONG, T)),
    "spare rows in registers": (lambda a, b: a + (a @ b).relu(), floats(T, 83), floats(83, 83)),
    "wide and shallow": (F.linear, floats(LONG, 20), floats(700, 20)),
    "aliasing rows": (torch.mm, floats(T, 1024), floats(1024, 200)),
    "empty K": (lambda a, b: a[1:].mT @ b[1:], floats(T, 20), floats(T, 24)),
    "float64": (lambda a, b: a.double() @ b.double().mT, floats(S, 131), floats(19, 131)),
    "pairs with an odd K": (in_bf16(F.linear), floats(T, 301), floats(70, 301)),
    "pairs along a free K": (in_bf16(F.linear), floats(S, LONG), floats(T, LONG)),
    "pairs in place": (in_bf16(torch.mm), floats(S, T), floats(T, 64)),
    "uneven rows": (F.conv2d, floats(R, 3, HIGH, WIDE), floats(20, 3, 3, 3)),
}


def sizes_to_try(inputs, seed):
    """Both sides of every boundary between tiles, variants and blocks, in random combinations."""
    rng = random.Random(seed)
    dims = {size for each in inputs for size in each.shape if isinstance(size, Dim)}
    edges = [*range(1, 42), *(n + d for n in (64, 128, 256, 384, 512, 768) for d in (-1, 0, 1))]
    columns = {}
    for dim in sorted(dims, key=lambda dim: dim.__name__):
        low = max(dim.min, 1)
        sizes = [low, dim.max, *(n for n in edges if low <= n <= dim.max)]
        sizes += [rng.randint(low, dim.max) for _ in range(len(edges) + 8 - len(sizes))]
        columns[dim.__name__] = rng.sample(sizes, len(sizes))
    return [dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)]


def check_exactly(cases):
    """Sums of -1, 0 and 1 are exact in any order, and small enough for bfloat16."""
    ragged = Ragged(cases, gradients=False)
    for name, (function, inputs) in ragged.cases.items():
        for chosen in sizes_to_try(inputs, name):
            given = [x.round().clamp(-1, 1) for x in tensors(inputs, chosen)]
            got = ragged.model.methods[name](*given)
            np.testing.assert_array_equal(got, function(*given), f"{name} at {chosen}")


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(name):
    MATMULS.check(name)


def test_each_form_is_exact_at_its_boundaries():
    check_exactly(FORMS)


@pytest.mark.slow
@pytest.mark.parametrize("tile", ["cpu", *TILES])
def test_every_form_is_exact_on_every_tile(tile, monkeypatch):
    if tile != "cpu":
        use_tile(tile, monkeypatch)
    check_exactly(FORMS | MORE_FORMS)


@pytest.mark.slow
@pytest.mark.parametrize("half", [torch.float32, torch.bfloat16, torch.float16])
def test_int8_weights(half):
    module = torch.nn.Module()
    module.register_buffer("values", torch.randint(-1, 2, (70, 301), dtype=torch.int8))
    module.register_buffer("scales", 2.0 ** torch.randint(-2, 3, (70, 1)))

    def multiply(module, x):
        return F.linear(x.to(half), (module.values * module.scales).to(half)).float()

    method = firebrick.Method(multiply, (torch.ones(9, 301),), dynamic_shapes=({0: T},))
    model = compiled(firebrick.Recipe(module, methods={"multiply": method}))
    for rows in *range(1, 20), 150:
        x = torch.randint(-1, 2, (rows, 301)).float()
        np.testing.assert_array_equal(model.methods["multiply"](x), multiply(module, x))


@pytest.mark.slow
def test_matmuls_inside_a_fused_loop():
    def recurrence(x, w, u):
        def step(h, row):
            h = (h @ w + F.linear(row, u)).tanh()
            return h, h

        return firebrick.scan(step, torch.zeros_like(x[0]), x)[1]

    inputs = floats(SHORT, Dim("rows", max=300), 128), floats(128, 128), floats(128, 128)
    ragged = Ragged({"loop": (lambda x, w, u: recurrence(x, w / 16, u / 16), *inputs)})
    ragged.check("loop", count=30)


@pytest.mark.slow
def test_the_number_of_threads_changes_no_bit():
    ragged = Ragged({name: FORMS[name] for name in ("dots or packed", "weight gradient")})
    brick = compile_recipe(ragged.recipe, ["cpu"])
    models = [firebrick.Model(brick, threads) for threads in (1, 3)]
    for name, (_, inputs) in ragged.cases.items():
        for rows in 5, 33, 700:
            given = tensors(inputs, {"long": rows})
            np.testing.assert_equal(*(model.methods[name](*given) for model in models))


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    ATTENTION.check(name, count=24)


@pytest.mark.slow
@pytest.mark.parametrize("tile", BF16_TILES)
def test_attention_in_pairs_of_bfloat16(tile, monkeypatch):
    use_tile(tile, monkeypatch)
    ragged = Ragged({name: (in_bf16(f), *inputs) for name, (f, *inputs) in ATTENTIONS.items()})
    for name in ragged:
        ragged.check(name, count=24, tolerance=2**-5)


@pytest.mark.slow
@pytest.mark.parametrize("tile", TILES)
def test_attention_on_every_tile(tile, monkeypatch):
    use_tile(tile, monkeypatch)
    ragged = Ragged(ATTENTIONS | MORE_ATTENTIONS)
    for name in ragged:
        ragged.check(name, count=24)
