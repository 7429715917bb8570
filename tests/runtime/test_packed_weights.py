"""Weights that the runtime packs once: the same bits, never out of date, shared, and planned."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.codegen.cpu import packing
from firebrick.compile.passes import repacking
from firebrick.compile.targets import TARGETS
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.format.container import Type
from firebrick.runtime.format.schema import MisfitError
from firebrick.runtime.format.validation import check_manifest
from firebrick.runtime.model import session_of
from tests.support.compare import mse, use_tile

ROWS = torch.export.Dim("rows", max=80)


class Mixed(nn.Module):
    """Long and short K, both layouts, ragged columns, a shared layer and a computed weight."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(48, 1040), nn.Linear(1040, 96)
        self.shared = nn.Linear(96, 96)
        self.columns = nn.Parameter(torch.randn(96, 75) / 10)
        self.scale = nn.Parameter(torch.rand(75))

    def forward(self, x):
        x = self.shared(self.shared(self.second(self.first(x).relu())).tanh())
        return x @ (self.columns * self.scale.exp())


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def built(recipe, **options):
        path = tmp_path_factory.mktemp("packed") / "model.brick"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(repacking, "LEAST_BYTES", 0)
            firebrick.build(recipe, path, **options)
        return path

    return built


@pytest.fixture(scope="module")
def mixed(build):
    torch.manual_seed(0)
    net, x, y = Mixed(), torch.randn(40, 48), torch.randn(40, 75)
    objective = firebrick.Objective(mse, (x, y), torch.optim.SGD(net.parameters(), lr=0.1))
    recipe = firebrick.Recipe(net, (x,), objective, dynamic_shapes=({0: ROWS},))
    return net, build(recipe, check=False, golden=False), x, y


def packed_of(model):
    state = session_of(model).state
    return {n: each for n, each in state.storages.items() if n in state.catalogue.packed}


def eager(net, model, x):
    net = copy.deepcopy(net).eval()
    net.load_state_dict({key: torch.tensor(each) for key, each in model.state_dict().items()})
    return net(x).detach().numpy()


def test_packed_weights_give_the_bits_of_stored_ones_at_every_number_of_rows(mixed):
    net, path, *_ = mixed
    model, paged = firebrick.load(path, threads=2), firebrick.load(path, threads=1, rungs=["page"])
    for rows in [*range(1, 36), 47, 80]:
        x = torch.randn(rows, 48)
        np.testing.assert_array_equal(model.predict(x), paged.predict(x))
        np.testing.assert_allclose(model.predict(x), net(x).detach(), atol=1e-5)
    assert packed_of(model) and not packed_of(paged)
    assert model.memory.rungs == []


@pytest.mark.parametrize(
    "tile",
    [
        name if target.unit.tiles else pytest.param(name, marks=pytest.mark.slow)
        for name, target in TARGETS.items()
        if target.multiplies != "integers"
    ],
)
def test_weights_in_bf16_keep_their_bits_with_every_tile(tile, build, monkeypatch):
    use_tile(tile, monkeypatch)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 1088), nn.ReLU(), nn.Linear(1088, 80), nn.Linear(80, 5))
    shapes = {"dynamic_shapes": ({0: ROWS},), "precision": "bf16"}
    recipe = firebrick.Recipe(net, (torch.randn(40, 64),), **shapes)
    path = build(recipe, check=False, golden=False)
    model, paged = firebrick.load(path), firebrick.load(path, rungs=["page"])
    for x in map(torch.randn, [(1, 64), (11, 64), (45, 64)]):
        np.testing.assert_array_equal(model.predict(x), paged.predict(x))
        np.testing.assert_allclose(model.predict(x), net(x).detach(), atol=0.01)
    assert packed_of(model)


def test_the_check_finds_a_fault_that_only_packed_weights_have(build, monkeypatch):
    sound, net = packing.Repack, nn.Linear(16, 64)

    def reversed_columns(extents, source, *others):
        address = source.address.sliced(1, 63, -1)
        return sound(extents, replace(source, address=address), *others)

    monkeypatch.setattr(packing, "Repack", reversed_columns)
    x, optimizer = torch.randn(40, 16), torch.optim.SGD(net.parameters())
    objective = firebrick.Objective(mse, (x, torch.randn(40, 64)), optimizer)
    with pytest.raises(firebrick.VerificationError):
        build(firebrick.Recipe(net, (x,), objective))


def test_a_shared_layer_is_packed_once_and_the_file_is_not_held(mixed):
    net, path, x, _ = mixed
    model = firebrick.load(path)
    model.predict(x)
    state, weights = session_of(model).state, 4 * sum(p.numel() for p in net.parameters())
    assert not any(state.storages[n].resident_size for n in range(len(state.buckets)))
    padded = 48 * 1088 + 1040 * 128 + 2 * 96 * 128 + 1040 + 2 * 96
    assert weights < sum(each.size for each in packed_of(model).values()) <= 4 * padded + 512


def test_new_weights_are_never_served_from_the_old_panels(mixed):
    net, path, x, y = mixed
    model = firebrick.load(path)
    before = model.predict(x)
    model.load_state_dict({"shared.bias": np.ones(96)}, strict=False)
    edited = model.predict(x)
    np.testing.assert_allclose(edited, eager(net, model, x), atol=1e-5)
    assert packed_of(model) and not np.allclose(edited, before, atol=1e-3)

    served = model.clone()
    for _ in range(3):
        model.train_step(x, y)
        twin = model.clone()
        np.testing.assert_allclose(twin.predict(x), eager(net, model, x), atol=1e-5)
        np.testing.assert_array_equal(twin.predict(x), model.predict(x))
        assert packed_of(twin) and not packed_of(model)
        twin.close()
    np.testing.assert_array_equal(served.predict(x), edited)


def test_clones_share_packed_weights_whichever_calls_first(mixed):
    _, path, x, _ = mixed
    model = firebrick.load(path)
    early = model.clone()
    expected = early.predict(x)
    for each in model, early.clone():
        np.testing.assert_array_equal(each.predict(x), expected)
        assert packed_of(each) == packed_of(early)


def test_a_limit_without_room_for_packing_reads_the_stored_weights(mixed):
    _, path, x, _ = mixed
    model = firebrick.load(path)
    expected = model.predict(x)
    roomy = session_of(model).placement.plan.peak
    model.memory.limit = roomy - 1
    np.testing.assert_array_equal(model.predict(x), expected)
    assert not packed_of(model) and model.memory.rungs == []
    assert session_of(model).budget.held() < roomy
    model.memory.limit = "1GB"
    np.testing.assert_array_equal(model.predict(x), expected)
    assert packed_of(model)


def test_a_frozen_backbone_stays_packed_while_its_head_trains(build):
    torch.manual_seed(0)
    backbone = nn.Sequential(
        nn.Conv2d(3, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)
    ).requires_grad_(False)
    backbone.train = lambda mode=True: nn.Sequential.train(backbone, False)
    net = nn.Sequential(backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4)).train()
    x, y = torch.randn(2, 3, 33, 33), torch.randn(2, 4)
    optimizer = torch.optim.SGD(net[-1].parameters(), lr=0.5)
    model = firebrick.load(
        build(firebrick.Recipe(net, (x,), firebrick.Objective(mse, (x, y), optimizer)))
    )
    model.predict(x)
    panels = packed_of(model)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := mse(net, x, y)).backward()
        optimizer.step()
        assert model.train_step(x, y).loss == pytest.approx(loss.item(), rel=1e-4)
        np.testing.assert_allclose(model.predict(x), net(x).detach(), atol=1e-5)
    assert panels and packed_of(model) == panels


@pytest.mark.parametrize("key", ["size", "scratch_size"])
def test_a_packed_bucket_that_is_too_small_is_refused(mixed, key):
    brick = read_brick(mixed[1])
    described = json.loads(json.dumps(brick.manifest))
    stored = {
        slot["name"]: Type(np.dtype(slot["dtype"]), tuple(slot["shape"]))
        for bucket in described["spans"]
        for slot in bucket["tensors"]
    }
    check_manifest(described, stored)
    described["packed"][0][key] -= 64
    with pytest.raises(MisfitError, match="outside its memory"):
        check_manifest(described, stored)
