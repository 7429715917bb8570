"""Torch releases outside the tested range, and behaviour that differs within it."""

import re
import runpy
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import firebrick
from firebrick.export import torch_compat, torch_versions
from firebrick.export.torch_versions import NEWEST_TESTED, OLDEST
from tests.support.compare import Functions, compiled

ROOT = Path(__file__).parents[2]


def warnings_of_two_builds(version, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    torch_versions.warn_of_untested_torch.cache_clear()
    recipe = firebrick.Recipe(nn.Linear(2, 2), inputs=(torch.randn(3, 2),))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            firebrick.build(recipe, tmp_path / "model.brick")
    return [str(each.message) for each in caught if "tested with" in str(each.message)]


def test_a_newer_torch_builds_with_one_warning(monkeypatch, tmp_path):
    (message,) = warnings_of_two_builds("2.100.0.dev20300101+cpu", monkeypatch, tmp_path)
    assert message.startswith(f"torch 2.100.0.dev20300101+cpu is newer than {NEWEST_TESTED}")


def test_a_patch_of_the_newest_gets_no_warning(monkeypatch, tmp_path):
    assert warnings_of_two_builds(f"{NEWEST_TESTED}.3", monkeypatch, tmp_path) == []


def test_an_older_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(firebrick.BuildError, match=rf"{OLDEST} or later, and torch 2\.9\.1\+cpu"):
        runpy.run_path(torch_compat.__file__)


def test_pyproject_and_the_makefile_name_the_same_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"torch>={OLDEST}" in project["optional-dependencies"]["build"]
    (line,) = re.findall(r"^TORCH_VERSIONS \?= (.*)", (ROOT / "Makefile").read_text(), re.M)
    assert [version.rpartition(".")[0] for version in line.split()] == [OLDEST, NEWEST_TESTED]


X, LOW = torch.tensor([-2.0, -1.0, 0.0, 1.0, 2.0]), torch.tensor([-1.0, -1.0, 0.0, 0.5, 3.0])
TIES = Functions(
    {
        "clamp": (lambda x: x.clamp(-1, 1), X),
        "clamp_min": (lambda x: x.clamp_min(0), X),
        "clamp_max": (lambda x: x.clamp_max(0), X),
        "clamp_by_tensors": (torch.clamp, X, LOW, torch.ones(5)),
        "clamp_min_by_tensor": (torch.clamp_min, X, LOW),
        "hardtanh": (nn.functional.hardtanh, X),
        "fmax": (torch.fmax, X, LOW),
        "fmin": (torch.fmin, X, LOW),
    }
)


@pytest.mark.parametrize("name", TIES)
def test_gradients_at_ties_are_those_of_the_installed_torch(name):
    TIES.check(name)


class Scaled(nn.Module):
    def __init__(self, dtype, use):
        super().__init__()
        self.register_buffer("held", torch.tensor(2, dtype=dtype))
        self.use = use

    def forward(self, x, given):
        return self.use(x, self.held, given)


# A recent fake mode remembers the value of a real rank-0 tensor of these types.
REMEMBERED = [torch.int64, torch.float64]


@pytest.mark.parametrize("dtype", REMEMBERED)
@pytest.mark.parametrize("use", [lambda x, a, b: x * a.item(), lambda x, a, b: x * b.item()])
def test_the_value_of_a_buffer_or_input_is_never_baked_in(dtype, use):
    example = X, torch.tensor(3, dtype=dtype)
    with pytest.raises(firebrick.UnsupportedError, match="Python needs a tensor's value"):
        compiled(firebrick.Recipe(Scaled(dtype, use), inputs=example))


def test_rank_0_tensors_are_read_when_the_brick_runs():
    module = Scaled(torch.int64, lambda x, a, b: x[a] * b + x.masked_fill(x > 0, a) + x[b])
    model = compiled(firebrick.Recipe(module, inputs=(X, torch.tensor(3))))
    module.held.fill_(4)
    model.load_state_dict(module.state_dict())
    assert model.predict(X, torch.tensor(1)).tolist() == module(X, torch.tensor(1)).tolist()
