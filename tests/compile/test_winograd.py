"""Convolutions in Winograd's form: every tile, at the edges, in pieces and among other ops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from firebrick.compile.codegen.cpu import planes
from firebrick.compile.lowering import winograd
from tests.support.compare import Functions, mse, use_tile
from tests.support.convolutions import case, check
from tests.support.exported import Iree, assert_close
from tests.support.ragged import Ragged, floats

ONE, THREE = [1, 1], [3, 3]
TOLERANCE = 5e-6


@pytest.fixture
def plans(monkeypatch):
    """Records the plans that are chosen."""
    chosen, best_plan = [], winograd.best_plan

    def recorded(work):
        chosen.append(best_plan(work))
        return chosen[-1]

    monkeypatch.setattr(winograd, "best_plan", recorded)
    return chosen


@pytest.fixture
def forced(monkeypatch, plans):
    """Makes only multiplications count, so that small cases get the tiles of wide layers."""
    for costs in "CPU_COSTS", "GPU_COSTS":
        monkeypatch.setattr(winograd, costs, winograd.Costs(move=0, kernels=0))
    monkeypatch.setattr(winograd, "MARGIN", 10)
    yield plans
    assert plans and all(plans)


def test_every_tile_agrees_with_eager(forced, monkeypatch):
    monkeypatch.setattr(planes, "STREAM_FROM_BYTES", 0)  # for the channels that fill cache lines
    torch.manual_seed(0)
    geometry, inputs = case(1, 5, 3, 1, [2, 4], THREE, ONE, ONE, ONE)
    cases = {
        "tiles past both edges": case(2, 16, 139, 1, [7, 9], THREE, ONE, ONE, ONE),
        "uneven padding": case(1, 1, 17, 1, [6, 2], THREE, ONE, [0, 3], ONE),
        "transposed": case(3, 9, 2, 1, [4, 6], [5, 2], ONE, [1, 2], ONE, [0, 0]),
    }
    check(cases, TOLERANCE)
    check({"float64": (geometry, tuple(x.double() for x in inputs))}, 1e-14)
    assert {axis.planes for plan in forced for axis in plan.axes} == {4, 5, 6}


@pytest.mark.slow
@pytest.mark.parametrize("tile", ["x86-64-v3", "x86-64-v4-bf16", "x86-64-v4-amx"])
def test_bfloat16_is_exact_on_small_integers(forced, monkeypatch, tile):
    use_tile(tile, monkeypatch)
    torch.manual_seed(0)
    geometry, inputs = case(3, 34, 48, 1, [9, 7], THREE, ONE, ONE, ONE)
    check({"odd": (geometry, tuple(x.sign().bfloat16() for x in inputs))})


@pytest.mark.slow
def test_pieces_agree_with_eager(forced, monkeypatch):
    monkeypatch.setattr(winograd, "SCRATCH_ELEMENTS", 9000)
    torch.manual_seed(0)
    shapes = (8, 9, 4, 1, [8, 8]), (1, 7, 5, 1, [39, 16]), (1, 13, 14, 1, [39, 8])
    check({str(each): case(*each, THREE, ONE, ONE, ONE) for each in shapes}, TOLERANCE)
    cuts = [[len(each) > 1 for each in plan.pieces[:3]] for plan in forced]
    assert all(map(any, zip(*cuts, strict=True)))
    assert any(filters and rows for _, filters, rows in cuts)


@pytest.mark.slow
@pytest.mark.parametrize("scratch", [1 << 24, 12000])
def test_free_sizes_agree_with_eager(forced, monkeypatch, scratch):
    monkeypatch.setattr(winograd, "SCRATCH_ELEMENTS", scratch)
    image = floats(Dim("rows", max=2), 9, Dim("height", max=19), Dim("width", max=14))
    padded = lambda x, w: F.conv2d(x, w, padding=1).tanh()  # noqa: E731
    Ragged({"padded": (padded, image, floats(11, 9, 3, 3))}).check("padded", tolerance=1e-4)


def block(x, weight, statistics):
    y = F.conv2d(x, weight, statistics[0], padding=1)
    return (F.batch_norm(y, statistics[1], statistics[2].exp(), *statistics[3:]) + x).relu()


def test_an_epilogue_agrees_and_a_nan_stays_near_its_pixel(forced):
    torch.manual_seed(0)
    x, others = torch.randn(3, 9, 15, 11), (torch.randn(9, 9, 3, 3) / 9, torch.randn(5, 9))
    functions = Functions({"block": (block, x, *others)}, gradients=False)
    functions.check("block")
    clean = torch.from_numpy(functions.model.methods["block"](x, *others))
    x[1, 2, 0, 0], x[1, 4, 14, 10] = torch.nan, torch.inf
    found = torch.from_numpy(functions.model.methods["block"](x, *others))
    assert found[block(x, *others).isnan()].isnan().all()
    found[1, :, :4, :4], found[1, :, -4:, -4:] = clean[1, :, :4, :4], clean[1, :, -4:, -4:]
    assert torch.equal(found, clean)


def recurrence(state, frames, weight):
    def step(state, frame):
        state = (F.conv2d(state, weight, padding=1) + frame).tanh()
        return state, state

    return firebrick.scan(step, state, frames)


@pytest.mark.slow
def test_in_a_loop(forced):
    torch.manual_seed(0)
    inputs = torch.randn(2, 9, 5, 7), torch.randn(3, 2, 9, 5, 7), torch.randn(9, 9, 3, 3) / 9
    Functions({"loop": (recurrence, *inputs)}).check("loop", atol=2e-4)


@pytest.mark.slow
def test_an_export_agrees_with_eager(forced, tmp_path, monkeypatch):
    monkeypatch.setattr(planes, "STREAM_FROM_BYTES", 0)
    torch.manual_seed(0)
    module, x = nn.Conv2d(16, 11, 3, padding=1), torch.randn(2, 16, 7, 6)
    exported = Iree(firebrick.Recipe(module, (x,)), tmp_path).compile()
    assert_close(exported.run("main", [x], 1), module(x))


@pytest.mark.slow
def test_int8_weights_pass_verification(forced, tmp_path):
    torch.manual_seed(0)
    recipe = firebrick.Recipe(nn.Conv2d(17, 11, 3), (torch.randn(2, 17, 9, 6),), quantize="int8")
    firebrick.build(recipe, tmp_path / "small.brick", check=False, golden=False)
    assert firebrick.verify(tmp_path / "small.brick", recipe).ok


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_a_wide_network_passes_verification(tmp_path, plans, precision):
    torch.manual_seed(0)
    layers = (nn.Conv2d(256, 256, 3, padding=1), nn.BatchNorm2d(256), nn.Tanh())
    module, x = nn.Sequential(nn.Conv2d(3, 256, 1), *layers), torch.randn(2, 3, 24, 19) + 3
    optimizer = torch.optim.SGD(module.parameters())
    objective = firebrick.Objective(mse, (x, torch.randn(2, 256, 24, 19)), optimizer)
    recipe = firebrick.Recipe(module, (x,), objective, precision=precision)
    firebrick.build(recipe, tmp_path / "wide.brick", check=False, golden=False)
    assert any(plans)
    assert firebrick.verify(tmp_path / "wide.brick", recipe).ok
