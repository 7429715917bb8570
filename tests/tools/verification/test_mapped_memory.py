"""A large check keeps its copies in mapped files, and is otherwise the same check."""

import errno
import subprocess
import sys

import pytest
import torch
from torch import nn

import firebrick
from firebrick.runtime.system.platform import OS
from firebrick.tools.verification import mapped_memory, states
from tests.support.compare import batch, mse, regressor

BUILD = """
import resource, sys, torch, firebrick

def peak(width):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16)))
    x, optimizer = torch.randn(4, width), torch.optim.AdamW(model.parameters())
    objective = firebrick.Objective(lambda model, x: model(x).square().mean(), (x,), optimizer)
    firebrick.build(firebrick.Recipe(model, (x,), objective), sys.argv[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

print(-peak(8) + peak(2048))
"""


def recipe_of(loss=mse):
    torch.manual_seed(0)
    module = regressor()
    module[0].weight = nn.Parameter(module[0].weight.detach().t().contiguous().t())
    objective = firebrick.Objective(loss, batch(0), torch.optim.AdamW(module.parameters()), 1.0)
    return firebrick.Recipe(module, train=objective)


@pytest.fixture(scope="module")
def brick(tmp_path_factory):
    return firebrick.build(recipe_of(), tmp_path_factory.mktemp("mapped") / "model.brick")


def map_everything(monkeypatch):
    monkeypatch.setattr(states, "MAPPED_FROM", 0)
    monkeypatch.setattr(mapped_memory, "LEAST_BYTES", 1)


def with_a_transform(model, x, y):
    """The same loss. torch.func refuses the hooks that put activations away."""
    return mse(model, x, y) + 0 * torch.func.grad(torch.sum)(x).sum()


@pytest.mark.parametrize("loss", [mse, with_a_transform])
def test_every_comparison_is_the_same(loss, brick, monkeypatch):
    expected = firebrick.verify(brick, recipe_of(loss))
    map_everything(monkeypatch)
    maps, reserve = [], OS.reserve
    monkeypatch.setattr(OS, "reserve", lambda *given: maps.append(1) or reserve(*given))
    report = firebrick.verify(brick, recipe_of(loss))
    assert maps and report.ok
    assert report.to_json() == expected.to_json()


def test_a_full_disk_leaves_it_to_ordinary_memory(brick, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    map_everything(monkeypatch)
    monkeypatch.setattr(OS, "reserve", full)
    assert firebrick.build(recipe_of(), tmp_path / "again.brick").read_bytes() == brick.read_bytes()


@pytest.mark.slow
def test_a_checked_build_holds_few_copies_of_its_weights(tmp_path):
    command = [sys.executable, "-c", BUILD, str(tmp_path / "model.brick")]
    assert int(subprocess.check_output(command)) < 5.5 * 16 * 2048 * 2048 * 4
