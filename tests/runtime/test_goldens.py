"""A brick checks itself against eager's stored results, without torch."""

import io
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import firebrick
from firebrick.compile.lowering.context import RULES
from firebrick.compile.targets import TARGETS
from firebrick.export.decompositions import table
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.goldens import digest, distance
from firebrick.runtime.system.detect import missing_features
from tests.support.correct_models import CORRECT
from tests.support.memory_models import wide_recipe

aten = torch.ops.aten
RUNNABLE = [name for name, target in TARGETS.items() if not missing_features(target.module)]
FOREIGN = next(name for name, each in TARGETS.items() if name not in RUNNABLE and not each.parent)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(4, 3), nn.Dropout(0.3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        y = self.drop(self.layer(x).tanh())
        return {"masked": y.masked_fill(y < 0, -torch.inf), "rest": (y, y.max(-1))}


def loss(model, x, y, weight):
    output = model(x)["rest"][0]
    return weight * F.mse_loss(output, y), {"mean": output.mean()}


def sample(model, x):
    return model.total.add_(model.layer(x).sum(0) + torch.randn(3)).clone()


def recipe():
    torch.manual_seed(0)
    model, x = Net(), torch.randn(5, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return firebrick.Recipe(
        model,
        firebrick.Shapes((x,), (x[:2],)),
        firebrick.Objective(loss, (x, torch.randn(5, 3), 0.5), optimizer),
        methods={"sample": firebrick.Method(sample, {"x": x})},
    )


@pytest.fixture(scope="module")
def brick(tmp_path_factory):
    return firebrick.build(recipe(), tmp_path_factory.mktemp("goldens") / "net.brick")


def test_every_call_is_checked_and_nothing_changes(brick):
    model = firebrick.load(brick, seed=7)
    before, report = model.state_dict(), model.check()
    assert report.ok, report
    assert {(each.call, each.kind) for each in report.comparisons} == {
        *(("train", "loss"), ("train", "output"), ("train", "gradient")),
        *(("evaluate", "loss"), ("evaluate", "output")),
        *(("predict #1", "output"), ("predict #2", "output"), ("method sample", "output")),
    }
    assert "output.rest[1].indices" in str(report)
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["ok"] is True
    np.testing.assert_equal(model.state_dict(), before)
    x = np.ones((5, 4))
    fresh = firebrick.load(brick, seed=7)
    np.testing.assert_equal(model.methods["sample"](x=x), fresh.methods["sample"](x=x))


def test_the_check_needs_no_torch(brick):
    code = (
        "import sys; sys.modules['torch'] = sys.modules['iree.compiler'] = None; import firebrick;"
        "print(firebrick.load(sys.argv[1]).check().ok)"
    )
    root = Path(firebrick.__file__).parent.parent
    assert subprocess.check_output([sys.executable, "-c", code, brick], cwd=root) == b"True\n"


@pytest.mark.parametrize("threads", [1, 3])
def test_they_hold_with_other_vectors_and_threads(tmp_path, threads):
    path = firebrick.build(CORRECT["mlp"](), tmp_path / "a.brick", RUNNABLE[:1], check=False)
    assert (report := firebrick.load(path, threads=threads).check()).ok, report


def test_a_cross_build_gets_the_same_goldens(brick, tmp_path):
    crossed = read_brick(firebrick.build(recipe(), tmp_path / "other.brick", [FOREIGN]))
    assert crossed.manifest["verification"] == "unverified"

    def digests(built):
        stored = np.load(io.BytesIO(built.attachments["__firebrick__/goldens"].data.tobytes()))
        calls = json.loads(stored["calls"].tobytes())
        return [(each["name"], each["digest"]) for call in calls for each in call["tensors"]]

    assert digests(crossed) == digests(read_brick(brick)) != []


def test_they_catch_a_wrong_kernel_in_an_unchecked_build(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, aten.tanh, RULES[aten.sin])
    report = firebrick.load(firebrick.build(recipe(), tmp_path / "a.brick", check=False)).check()
    assert {"train", "evaluate", "predict #1"} <= {each.call for each in report.failures}
    assert "FAILED" in str(report)


def test_they_catch_a_gradient_off_by_one_percent(tmp_path, monkeypatch):
    monkeypatch.setitem(table._USERS, aten.tanh_backward, lambda g, y: 1.01 * g * (1 - y * y))
    report = firebrick.load(firebrick.build(recipe(), tmp_path / "a.brick", check=False)).check()
    assert {each.name for each in report.failures} == {"layer.weight", "layer.bias"}


def test_without_goldens_the_examples_stay_out(tmp_path):
    path = firebrick.build(recipe(), tmp_path / "plain.brick", check=False, golden=False)
    assert not any("golden" in name for name in read_brick(path).attachments)
    with pytest.raises(firebrick.BrickError, match="no goldens"):
        firebrick.load(path).check()


def test_saving_keeps_fresh_goldens_and_drops_stale_ones(brick, tmp_path):
    model = firebrick.load(brick)
    model.save(tmp_path / "same.brick")
    assert firebrick.load(tmp_path / "same.brick").check().ok
    original = model.state_dict()
    model.train_step(*recipe().train.batch)
    with pytest.raises(firebrick.StateError, match="changed since"):
        model.check()
    model.save(tmp_path / "trained.brick")
    saved = read_brick(tmp_path / "trained.brick")
    assert "goldens" not in saved.manifest
    assert not any("golden" in name for name in saved.attachments)
    model.load_state_dict(original)
    assert model.check().ok


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.integers(1, 200_000), st.integers(0, 2**32))
def test_digests_are_about_as_far_apart_as_their_tensors(size, seed):
    generator = np.random.default_rng(seed)
    a, noise = generator.normal(size=(2, size))
    assert 0.3 < distance(digest(a), digest(a + noise)) / np.linalg.norm(noise) < 3
    b = a.copy()
    b[generator.integers(size)] += 1
    assert distance(digest(a), digest(b)) == pytest.approx(1)
    b[generator.integers(size)] = np.nan
    assert distance(digest(a), digest(b)) == np.inf


def test_a_digest_sees_a_transposition_and_a_moved_mask():
    a = np.random.default_rng(0).normal(size=(40, 40))
    assert distance(digest(a), digest(a.T)) > 10
    masked = np.where(np.tri(40), 0, -np.inf)
    assert distance(digest(masked), digest(masked.T)) == np.inf


def test_the_check_keeps_to_the_memory_limit(tmp_path):
    """The weights take 29 MB, and so do the gradients."""
    path = firebrick.build(wide_recipe(512, 28), tmp_path / "wide.brick", check=False)
    model = firebrick.load(path, memory_limit="25MB", threads=1)
    tracemalloc.start()
    try:
        report, (_, peak) = model.check(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert report.ok and sum(each.kind == "gradient" for each in report.comparisons) == 56
    assert peak < 6e6
