"""Bricks and state files: what they keep, and what happens when they are wrong."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import firebrick
from firebrick.runtime.format import checksums, container
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.system.platform import OS
from tests.support.compare import batch, compiled, everything, mse, regressor


def network():
    layers = [nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 9), nn.Linear(9, 9)]
    module = nn.Sequential(*layers, nn.Linear(9, 3))
    module[0].requires_grad_(False)
    module[4].weight = module[3].weight
    module.register_buffer("hidden", torch.ones(2), persistent=False)
    return module


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    module = network()
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-2, amsgrad=True)
    recipe = firebrick.Recipe(
        module, batch(0)[:1], firebrick.Objective(mse, batch(0), optimizer, 1.0)
    )
    return firebrick.build(recipe, tmp_path_factory.mktemp("built") / "model.brick")


@pytest.fixture
def model(path):
    model = firebrick.load(path, seed=5)
    model.param_groups[0]["lr"] = np.float32(0.02)
    model.metadata["epoch"] = 3
    for number in range(4):
        model.train_step(*batch(number))
    return model


@pytest.mark.parametrize("whole", [True, False])
def test_training_resumes_bit_for_bit(model, path, tmp_path, whole):
    saved = tmp_path / "saved"
    model.save(saved) if whole else model.save_state(saved)
    resumed = firebrick.load(saved, threads=1) if whole else firebrick.load(path, state=saved)
    assert (resumed.step_count, resumed.metadata) == (4, {"epoch": 3})
    for number in range(4, 8):
        assert resumed.train_step(*batch(number)) == model.train_step(*batch(number))
    assert everything(resumed) == everything(model)


def test_saving_over_the_mapped_brick_harms_nobody(model, tmp_path):
    model.save(saved := tmp_path / "model.brick")
    reader, writer = firebrick.load(saved), firebrick.load(saved)
    writer.train_step(*batch(0))
    writer.save(saved)
    assert everything(reader) == everything(model)
    assert everything(firebrick.load(saved)) == everything(writer)
    assert list(tmp_path.iterdir()) == [saved]


def test_state_dict_loads_into_torch_strictly_and_back(model, path):
    module, (x, _) = network().eval(), batch(9)
    assert list(model.state_dict()) == list(module.state_dict())
    module.load_state_dict({k: torch.tensor(v) for k, v in model.state_dict().items()}, strict=True)
    np.testing.assert_allclose(model.predict(x), module(x).detach(), atol=1e-5)
    fresh = firebrick.load(path)
    fresh.load_state_dict(module.state_dict())
    np.testing.assert_array_equal(fresh.predict(x), model.predict(x))


def test_both_files_are_safetensors_with_torchs_names(model, tmp_path):
    model.save(tmp_path / "whole")
    model.save_state(tmp_path / "state")
    state = model.state_dict()
    stored = state.keys() - {"4.weight"}
    for name, expected in (("whole", stored), ("state", stored - {"0.weight", "0.bias"})):
        tensors = safetensors.numpy.load_file(tmp_path / name)
        assert {key for key in tensors if not key.startswith("__firebrick__/")} == expected
        for key in expected:
            np.testing.assert_array_equal(tensors[key], state[key], strict=True)


def test_a_state_file_keeps_frozen_weights_that_were_replaced(model, path, tmp_path):
    model.load_state_dict({"0.bias": np.arange(9)}, strict=False)
    model.clone().save_state(tmp_path / "state")
    assert everything(firebrick.load(path, state=tmp_path / "state")) == everything(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"5.bias": None, "5.offset": np.zeros(3)},
            "Missing keys: 5.bias. Unexpected keys: 5.offset",
        ),
        ({"5.bias": np.zeros(4, "f")}, r"5.bias: float32\[4\]; .* 5.bias: float32\[3\]"),
        ({"4.weight": np.ones((9, 9))}, "4.weight is tied to 3.weight"),
        ({"1.num_batches_tracked": np.array(0.5)}, "does not fit its int64"),
    ],
)
def test_a_wrong_state_is_named_and_changes_nothing(model, change, message):
    state = {key: np.zeros_like(array) for key, array in model.state_dict().items()} | change
    before = everything(model)
    with pytest.raises(firebrick.InputError, match=message):
        model.load_state_dict({key: array for key, array in state.items() if array is not None})
    assert everything(model) == before


def test_another_models_state_file_is_refused(path, tmp_path):
    module = regressor()
    objective = firebrick.Objective(mse, batch(0), torch.optim.SGD(module.parameters()))
    compiled(firebrick.Recipe(module, train=objective)).save_state(tmp_path / "state")
    with pytest.raises(firebrick.StateError, match=r"SGD of 4 tensors.*Adam of 9 tensors"):
        firebrick.load(path, state=tmp_path / "state")
    with pytest.raises(firebrick.BrickError, match="is a state file"):
        firebrick.load(tmp_path / "state")


def test_a_damaged_brick_raises_or_is_unharmed(model, tmp_path):
    model.save(saved := tmp_path / "saved")
    content, expected, random = saved.read_bytes(), everything(model), np.random.default_rng(0)
    damaged = [content[:size] for size in (0, 5, 9, 200, len(content) // 2, len(content) - 1)]
    for position in random.integers(len(content), size=150):
        flipped = bytearray(content)
        flipped[position] ^= 1 << random.integers(8)
        damaged.append(bytes(flipped))
    caught = 0
    for number, each in enumerate(damaged):
        (copy := tmp_path / str(number)).write_bytes(each)
        try:
            assert everything(firebrick.load(copy)) == expected
        except firebrick.BrickError:
            caught += 1
    assert caught > 100


def test_damage_is_found_in_every_chunk_of_a_large_tensor(tmp_path):
    table = nn.Embedding(4200, 1024)
    compiled(firebrick.Recipe(table, (torch.arange(2),))).save(path := tmp_path / "large.brick")
    content, weight = path.read_bytes(), table.weight.detach().numpy().tobytes()
    start, chunk = content.index(weight[:64]), read_brick(path).manifest["chunk_size"]
    assert len(weight) > 2 * chunk
    for position in (*range(0, len(weight), chunk), len(weight) - 1):
        (flipped := bytearray(content))[start + position] ^= 1
        (damaged := tmp_path / str(position)).write_bytes(flipped)
        with pytest.raises(firebrick.BrickError, match="has changed"):
            firebrick.load(damaged).predict([0, 1])


def test_foreign_and_newer_files_are_named(model, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("not a brick at all")
    container.write_tensors(tmp_path / "weights", model.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "FORMAT_VERSION", 3)
        model.save(tmp_path / "newer")
    for name, message in (
        ("text", "not a brick"),
        ("weights", "did not write"),
        ("newer", "version 3"),
    ):
        with pytest.raises(firebrick.BrickError, match=message):
            firebrick.load(tmp_path / name)


def test_a_brick_for_a_better_cpu_is_refused_before_it_runs(path, monkeypatch):
    monkeypatch.setattr(OS, "machine", lambda: "riscv64")
    with pytest.raises(firebrick.BrickError, match="none of the brick's targets"):
        firebrick.load(path)


def test_a_failed_save_leaves_the_old_file(model, tmp_path):
    model.save(saved := tmp_path / "saved")
    content = saved.read_bytes()
    model.metadata["bad"] = object()
    with pytest.raises(firebrick.StateError, match="JSON"):
        model.save(saved)
    assert saved.read_bytes() == content and list(tmp_path.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: setattr(model, "metadata", None), "metadata is null"),
        (lambda model: setattr(model.objectives["train"], "step_count", -1), "step_count"),
        (lambda model: model.param_groups[0].pop("params"), "has no params"),
    ],
)
def test_nothing_is_saved_that_would_not_load(model, tmp_path, spoil, message):
    spoil(model)
    for save in model.save, model.save_state:
        with pytest.raises(firebrick.StateError, match=message):
            save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_any_key_that_builds_also_loads(tmp_path):
    keyed = firebrick.Method(lambda _, x: {-1: x[-2], True: x[False]}, ({-2: 1.0, False: 2.0},))
    recipe = firebrick.Recipe(nn.Identity(), methods={"keyed": keyed})
    model = firebrick.load(firebrick.build(recipe, tmp_path / "model.brick"))
    assert model.methods["keyed"]({-2: 3.0, False: 4.0}) == {-1: 3, True: 4}
    with pytest.raises(firebrick.BuildError, match="batch_axis is True"):
        firebrick.Recipe(nn.Identity(), (torch.ones(2, 2),), batch_axis=True)


def test_a_models_settings_are_its_only_objectives(model):
    twin = model.clone()
    model.clip_norm = twin.objectives["train"].clip_norm = 1e-9
    for each in model, twin:
        each.train_step(*batch(0))
    assert everything(model) == everything(twin)
    with pytest.raises(firebrick.BrickError, match="keeps no average"):
        model.average_decay = 0.9


@pytest.mark.parametrize("targets", [["cpu"], ["cpu", "cuda"]])
def test_a_brick_with_nothing_to_compute_builds(targets, tmp_path):
    recipe = firebrick.Recipe(nn.Tanh(), (torch.ones(0, 3),))
    model = firebrick.load(firebrick.build(recipe, tmp_path / "model.brick", targets))
    assert model.predict(np.ones((0, 3))).shape == (0, 3)
