"""The check of models that are not in memory: streamed whole, or by their distinct blocks."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.export import replica
from firebrick.export.calls import loss_calls
from firebrick.export.capture import out_of_core
from firebrick.export.decompositions import table
from firebrick.export.tensors.deferred import DeferredTensor
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime.format.brick import read_brick
from firebrick.tools import build
from firebrick.tools.verification import states
from firebrick.tools.verification.reference.eager import Situation
from firebrick.tools.verification.reference.precision import Promotion
from firebrick.tools.verification.shallow_model import without_repeats

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.linear, self.norm, self.activation = nn.Linear(24, 24), nn.BatchNorm1d(6), activation

    def forward(self, x):
        return x + F.dropout(self.activation(self.norm(self.linear(x))), 0.1, self.training)


class Tied(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.table, self.head = nn.Embedding(90, 24, padding_idx=40), nn.Linear(24, 90)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)), Block(torch.sin))
        self.head.weight, self.calls = self.table.weight, 0

    def forward(self, ids):
        self.calls += 1
        return self.head(self.blocks(self.table(ids)))


def recipe(depth=1, device="meta"):
    torch.manual_seed(0)
    with torch.device(device):
        model = Tied(depth)
    ids = torch.arange(24).reshape(4, 6) * 20 % 88

    def loss(model, ids):
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten().roll(1))

    objective = firebrick.Objective(loss, (ids,), torch.optim.AdamW(model.parameters()), 1.0)
    return firebrick.Recipe(model, (ids,), objective)


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(replica, "MOST_LOADED", 0)
    monkeypatch.setattr(out_of_core, "SLICE_BYTES", 1000)
    monkeypatch.setattr(out_of_core, "LEAST_BYTES", 200)
    monkeypatch.setattr(table, "_USERS", {})


@pytest.mark.parametrize("precision", [None, Promotion()])
def test_streamed_eager_equals_eager(precision):
    originals = tensors_of(made := recipe())
    trained = [originals.name_of(each) for each in made.model.parameters()]
    (call,) = loss_calls(made, "train", trained)

    def run(streams):
        values = {name: originals.values(name) for name in originals.by_name}
        state = {
            k: out_of_core.for_eager(originals, k, v, out_of_core=streams)
            for k, v in values.items()
        }
        return Situation(originals, call, state, call.arguments.tensors(), (0, 1)).run(precision)

    streamed, loaded = run(True).tensors, run(False).tensors
    assert isinstance(streamed["gradient", "table.weight"], DeferredTensor)
    assert streamed.keys() == loaded.keys()
    for key, expected in loaded.items():
        atol = 1e-12 if precision else 2e-6
        np.testing.assert_allclose(
            np.asarray(streamed[key]), expected, 10 * atol, atol, strict=True
        )


def test_a_streamed_check_is_marked_and_leaves_goldens(tmp_path):
    path = firebrick.build(recipe(), tmp_path / "m.brick")
    assert read_brick(path).manifest["verification"] == "verified by streaming"
    assert firebrick.load(path).check().ok
    report = firebrick.verify(path, recipe(), steps=2)
    assert report.ok and "verified by streaming" in str(report)
    assert {"gradient", "buffer", "weight", "output"} <= {c.kind for c in report.comparisons}


def test_a_real_model_streams_when_memory_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr(states, "available_memory", lambda: 1000)
    path = firebrick.build(recipe(device="cpu"), tmp_path / "m.brick")
    assert read_brick(path).manifest["verification"] == "verified by streaming"


@pytest.mark.slow
def test_a_deep_model_is_checked_by_its_distinct_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "MOST_STREAMED", 0)
    with without_repeats(deep := recipe(4)) as shallow:
        assert [name for name, _ in shallow.model.blocks.named_children()] == ["0", "1", "4"]
    path = firebrick.build(deep, tmp_path / "m.brick")
    assert (
        len(deep.model.blocks) == 5
        and "blocks.3.linear.weight" in firebrick.load(path).state_dict()
    )
    report = firebrick.verify(path, deep, steps=1)
    assert report.ok and "verified by blocks" in str(report)
    assert "blocks.3.linear.weight" in {each.name for each in report.comparisons}


def test_a_model_that_needs_all_its_blocks_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "MOST_STREAMED", 0)
    method = firebrick.Method(lambda model, x: model[3](x), (torch.ones(2, 24),))
    model = nn.ModuleList(nn.Linear(24, 24, device="meta") for _ in range(4))
    path = firebrick.build(firebrick.Recipe(model, methods={"last": method}), tmp_path / "m.brick")
    assert read_brick(path).manifest["verification"] == "verified by streaming"


@pytest.mark.slow
@pytest.mark.parametrize("most_streamed", [pytest.param(0, marks=pytest.mark.slow), 1 << 30])
def test_a_gradient_off_by_one_percent_is_caught(tmp_path, monkeypatch, most_streamed):
    monkeypatch.setattr(build, "MOST_STREAMED", most_streamed)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    firebrick.register_decomposition(aten.tanh_backward)(lambda g, y: 1.01 * g * (1 - y * y))
    with pytest.raises(firebrick.VerificationError, match=r"First bad op: aten\.tanh_backward"):
        firebrick.build(recipe(3), tmp_path / "m.brick")
    assert not (tmp_path / "m.brick").exists()


BUILD = """
import resource, sys, torch, firebrick
from torch import nn

def peak(width):
    model = nn.Sequential(*(nn.Linear(width, width, device="meta") for _ in range(6)))
    x, optimizer = torch.randn(4, width), torch.optim.AdamW(model.parameters())
    objective = firebrick.Objective(lambda model, x: model(x).square().mean(), (x,), optimizer)
    firebrick.build(firebrick.Recipe(model, (x,), objective), sys.argv[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

print(-peak(8) + peak(4096))
"""


@pytest.mark.slow
def test_a_checked_build_never_holds_the_model(tmp_path):
    command = [sys.executable, "-c", BUILD, str(tmp_path / "m.brick")]
    assert int(subprocess.check_output(command)) < 6 * 4096 * 4096 * 4 / 2
