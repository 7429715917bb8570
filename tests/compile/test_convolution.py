"""Convolution's three passes, over seeded odd geometries and every tile."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.lowering import winograd
from firebrick.export.decompositions import convolution as plain
from tests.support.compare import TILES, Functions, compiled, mse, use_tile
from tests.support.per_example import assert_batches_as_a_loop

aten = torch.ops.aten


def whole(*shape):
    """Small integers, so that any order of summing is exact."""
    return torch.randint(-3, 4, shape).float()


def passes(geometry, forward=aten.convolution, backward=aten.convolution_backward):
    def run(x, weight, bias, gradient):
        gradients = backward(gradient, x, weight, bias.shape, *geometry, [True] * 3)
        return forward(x, weight, bias, *geometry), *gradients

    return run


def case(batch, inputs, outputs, groups, sizes, taps, stride, padding, dilation, extra=None):
    """With `extra`, an output padding, it is transposed."""
    geometry = (stride, padding, dilation, extra is not None, extra or [0] * len(sizes), groups)
    channels = (groups * outputs, inputs) if extra is None else (groups * inputs, outputs)
    x, weight = whole(batch, groups * inputs, *sizes), whole(*channels, *taps)
    bias = whole(groups * outputs)
    return geometry, (x, weight, bias, whole(*aten.convolution(x, weight, bias, *geometry).shape))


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


def check(cases, **reference):
    functions = Functions({n: (passes(g), *xs) for n, (g, xs) in cases.items()}, gradients=False)
    for name, (geometry, inputs) in cases.items():
        actual = tuple(map(torch.from_numpy, functions.model.methods[name](*inputs)))
        expected = passes(geometry, **reference)(*inputs)
        described = f"{name} {geometry} {[tuple(x.shape) for x in inputs]}: {{}}".format
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=described)


def random_cases(seed, count):
    torch.manual_seed(seed)
    numbers = random.Random(seed)
    return {f"case {number}": random_case(numbers) for number in range(count)}


@pytest.mark.parametrize("tile", TILES)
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


@pytest.fixture
def by_winograd(monkeypatch):
    """Makes Winograd's form pay at any size, and records the convolutions that take it."""
    monkeypatch.setattr(winograd, "SAVING", 10**6)
    monkeypatch.setattr(winograd, "convolve", spy := mock.Mock(wraps=winograd.convolve))
    return spy


def test_winograd_agrees_with_eager(by_winograd):
    torch.manual_seed(0)
    taps, one = [3, 3], [1, 1]
    check(
        {
            "padded": case(2, 19, 35, 1, [6, 10], taps, one, one, one),
            "uneven margins": case(1, 3, 17, 1, [4, 2], taps, one, [0, 3], one),
            "transposed": case(3, 9, 1, 1, [4, 6], taps, one, [1, 2], one, [0, 0]),
            "odd side": case(1, 9, 9, 1, [5, 4], taps, one, one, one),
        }
    )
    # The result and the input's gradient, of all but the case with an odd side.
    assert by_winograd.call_count == 2 * 3


def test_winograd_in_pieces_agrees_with_eager(by_winograd, monkeypatch):
    monkeypatch.setattr(winograd, "MAX_SCRATCH_ELEMENTS", 6000)
    shapes = {  # the result, the input channels, and the piece
        "images": ((5, 4, 6, 8), 9, (2, 4, 6, 8)),
        "rows": ((2, 5, 14, 12), 7, (1, 5, 8, 12)),
        "filters": ((1, 35, 4, 4), 17, (1, 12, 4, 4)),
        "rows and filters": ((1, 23, 14, 8), 19, (1, 8, 4, 8)),
    }
    cases, taps, one = {}, [3, 3], [1, 1]
    torch.manual_seed(0)
    for name, (result, inputs, piece) in shapes.items():
        assert winograd._piece(result, inputs) == piece
        batch, outputs, *sizes = result
        cases[name] = case(batch, inputs, outputs, 1, sizes, taps, one, one, one)
    check(cases)
    assert by_winograd.call_count == 2 * len(cases)


@pytest.mark.slow
def test_a_wide_network_passes_verification(tmp_path):
    """Wide enough for Winograd's form, which rounds differently."""
    torch.manual_seed(0)
    layers = (nn.Conv2d(256, 256, 3, padding=1), nn.BatchNorm2d(256), nn.Tanh())
    module, x = nn.Sequential(nn.Conv2d(3, 256, 1), *layers), torch.randn(2, 3, 24, 20) + 3
    assert winograd.pays((2, 256, 24, 20), 256)
    optimizer = torch.optim.SGD(module.parameters())
    objective = firebrick.Objective(mse, (x, torch.randn(2, 256, 24, 20)), optimizer)
    recipe = firebrick.Recipe(module, (x,), objective)
    firebrick.build(recipe, tmp_path / "wide.brick", check=False, golden=False)
    assert firebrick.verify(tmp_path / "wide.brick", recipe).ok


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
