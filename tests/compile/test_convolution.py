"""Convolution's three passes, over seeded odd geometries and every tile."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.lowering import winograd
from firebrick.export.decompositions import convolution as plain
from tests.support.compare import BF16_TILES, TILES, Functions, compiled, use_tile
from tests.support.convolutions import case, check, whole
from tests.support.per_example import assert_batches_as_a_loop


@pytest.fixture(autouse=True)
def _without_winograd(monkeypatch):
    """Its roundings would spoil the exact comparisons, and it has tests of its own."""
    monkeypatch.setattr(winograd, "MARGIN", 0)


def random_case(numbers):
    rank, pick = numbers.choice([1, 2, 2, 3]), numbers.randint
    taps, stride, padding, dilation = (
        [pick(low, high) for _ in range(rank)] for low, high in ((1, 4), (1, 3), (0, 3), (1, 2))
    )
    stride = [1, 1, stride[0]] if rank == 3 else stride
    channels = [numbers.choice([1, 1, 2, 3, 9, 17, 35]) for _ in range(2)]
    sizes = [
        max(1, d * (t - 1) + 1 - 2 * p) for t, p, d in zip(taps, padding, dilation, strict=True)
    ]
    extra = None
    if pick(0, 2) == 0:
        sizes, extra = [2 * p + 1 for p in padding], [pick(0, step - 1) for step in stride]
    sizes = [size + pick(0, 12 // rank) for size in sizes]
    groups = numbers.choice([1, 1, 2, 19 if 1 in channels else 3])
    return case(pick(1, 3), *channels, groups, sizes, taps, stride, padding, dilation, extra)


def random_cases(seed, count):
    torch.manual_seed(seed)
    numbers = random.Random(seed)
    return {f"case {number}": random_case(numbers) for number in range(count)}


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.sampled(2)
def test_every_tile_agrees_with_the_plain_lowering(tile, monkeypatch):
    use_tile(tile, monkeypatch)
    cases = random_cases(TILES.index(tile), 4)
    check(cases, forward=plain.convolution, backward=plain.convolution_backward)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 12))
def test_many_geometries_agree_with_eager(seed, monkeypatch):
    use_tile(TILES[seed % len(TILES)], monkeypatch)
    check(random_cases(seed, 20))


@pytest.mark.parametrize(
    "tile", [TILES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in TILES[1:])]
)
def test_depthwise_windows_agree_with_eager(tile, monkeypatch):
    use_tile(tile, monkeypatch)
    torch.manual_seed(0)
    one = [1, 1]
    check(
        {
            "uneven tiles": case(2, 1, 1, 21, [10, 19], [7, 7], one, [3, 3], one),
            "strided": case(2, 1, 1, 40, [24, 22], [3, 3], [2, 2], one, one),
            "strided, odd and dilated": case(1, 1, 1, 9, [9, 13], [5, 3], [2, 1], [2, 1], [1, 2]),
            "long": case(3, 1, 1, 16, [45], [31], [1], [15], [1]),
        }
    )


def test_each_special_path_agrees_with_eager():
    torch.manual_seed(0)
    one, none = [1, 1], [0, 0]
    geometry, inputs = case(2, 9, 11, 1, [7, 6], [3, 2], [2, 1], one, one)
    check(
        {
            "blocks of everything": case(6, 128, 70, 1, [19, 14], [3, 3], one, one, one),
            "weight gradient in parts": case(3, 5, 9, 1, [40, 30], [3, 3], one, one, one),
            "pointwise": case(2, 40, 24, 1, [9, 7], [1, 1], one, none, one),
            "skipped positions": case(2, 9, 24, 1, [9, 8], [1, 1], [2, 2], none, one),
            "patches": case(2, 3, 20, 1, [16, 16], [4, 4], [4, 4], none, one),
            "depthwise": case(2, 1, 1, 37, [30, 21], [3, 3], one, one, one),
            "one position": case(1, 9, 9, 1, [1, 1], [3, 3], one, one, one),
            "float64": (geometry, tuple(x.double() for x in inputs)),
        }
    )


def bfloat16_cases():
    """With values of at most 1, the sums are exact in bfloat16."""
    torch.manual_seed(0)
    one, two, three = [1, 1], [2, 2], [3, 3]
    cases = {
        "odd sides": case(2, 32, 34, 1, [7, 7], three, one, one, one),
        "strided": case(1, 18, 16, 1, [12, 11], three, two, one, one),
        "stem": case(1, 3, 24, 1, [13, 12], [5, 5], two, two, one),
    }
    return {n: (g, tuple(x.sign().bfloat16() for x in xs)) for n, (g, xs) in cases.items()}


def test_all_passes_multiply_bfloat16_in_pairs(monkeypatch):
    found, in_pairs = [], Matrices.in_bf16_pairs

    def recorded(matrices):
        found.append(in_pairs(matrices))
        return found[-1]

    use_tile("x86-64-v4-bf16", monkeypatch)
    monkeypatch.setattr(Matrices, "in_bf16_pairs", recorded)
    check(bfloat16_cases())
    assert len(found) >= 9 and all(found)


@pytest.mark.slow
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile", ["x86-64-v3", *BF16_TILES])
def test_many_geometries_agree_in_16_bits(tile, half, monkeypatch):
    use_tile(tile, monkeypatch)
    cases = random_cases(len(tile) + (half == torch.float16), 6) | bfloat16_cases()
    check({n: (g, tuple(x.sign().to(half) for x in xs)) for n, (g, xs) in cases.items()})


def penalty(x, weight):
    score = F.conv2d(x, weight, None, (2, 1), 1).tanh().sum()
    return torch.autograd.grad(score, x, create_graph=True)[0].square()


def recurrence(state, frames, weight):
    def step(state, frame):
        state = (F.conv1d(state, weight, padding=1) + frame).tanh()
        return state, state

    return firebrick.scan(step, state, frames)


def folded(x, weight, statistics):
    mean, variance = statistics.detach()[:2]
    y = F.batch_norm(F.conv2d(x, weight), mean, variance.exp(), *statistics[2:])
    return F.conv2d((y + x).relu(), weight, padding=1)


def pooled(x, *geometry, **options):
    return F.max_pool2d(x.movedim(-1, 1), *geometry, return_indices=True, **options)


def neighbours():
    torch.manual_seed(0)
    normal, ties = torch.randn, whole(2, 7, 8, 19)
    ties[0, :3], ties[1, 2, 1:3] = -torch.inf, torch.nan
    return {
        "double backward": (penalty, normal(2, 3, 5, 4), normal(5, 3, 3, 3) / 4),
        "in a loop": (recurrence, normal(2, 9, 7), normal(3, 2, 9, 7), normal(9, 9, 3) / 5),
        "complex": (
            lambda x, w: torch.view_as_real(F.conv1d(*map(torch.view_as_complex, (x, w)))),
            normal(2, 3, 7, 2),
            normal(4, 3, 2, 2),
        ),
        "folded BatchNorm": (folded, normal(2, 9, 5, 4), normal(9, 9, 1, 1) / 3, normal(4, 9)),
        "BatchNorm summed in parts": (
            lambda x: F.batch_norm(x.movedim(-1, 1), None, None, training=True),
            normal(6, 33, 35, 19) + 5,
        ),
        "pool past the edges": (lambda x: pooled(x, 3, 2, 1, ceil_mode=True), ties),
        "pool with gaps": (lambda x: F.max_pool2d(x.movedim(-1, 1), (2, 3), (3, 1), (0, 1)), ties),
        "joined channels": (
            lambda x, w: F.conv2d(torch.cat([F.conv2d(x, w[:, :9]), x], 1), w),
            *(normal(2, 9, 5, 4), normal(8, 17, 1, 1)),
        ),
        "dilated pool": (lambda x: pooled(x, (2, 3), 1, (1, 0), 2), ties),
        "transposition": (lambda x, y: x.mT * y, normal(3, 49, 37), normal(37, 49)),
    }


NEIGHBOURS = Functions(neighbours())


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_values_and_gradients_among_other_ops(name):
    NEIGHBOURS.check(name, atol=1e-4)


def test_results_do_not_depend_on_the_thread_count():
    module, x = nn.Conv2d(24, 40, 3, padding=1), torch.randn(4, 24, 23, 19)
    objective = firebrick.Objective(
        lambda m, x: m(m(x).relu()[:, :24]).square().mean(),
        (x,),
        torch.optim.SGD(module.parameters()),
    )
    recipe = firebrick.Recipe(module, train=objective)
    found = (compiled(recipe, threads).gradients(x).gradients for threads in (1, 2, 5))
    assert len({each["weight"].tobytes() for each in found}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_dp_sgd_batches_each_case_as_a_loop_over_the_examples(name):
    assert_batches_as_a_loop(NEIGHBOURS, name)
