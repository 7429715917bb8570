"""A check is skipped only where the same check has passed, and eager still does the same."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import firebrick
from firebrick.tools import build
from firebrick.tools.verification.verify import Verification
from tests.support.compare import batch, mse, regressor

SETTINGS = {"late": 1.0}
SCRIPT = """
import logging, sys
import firebrick
from firebrick.tools import build
from tests.tools.verification.test_remembering import recipe_of
logging.basicConfig(level=logging.INFO)
build.SMALL = 0
firebrick.build(recipe_of(), sys.argv[1])
"""


def loss(model, x, y):
    return mse(model, x, y)


def recipe_of(loss=loss, rate=0.01, **options):
    torch.manual_seed(0)
    module = regressor()
    module.tags = {"one", "two", "three", "four"}
    objective = firebrick.Objective(loss, batch(0), torch.optim.Adam(module.parameters(), rate))
    return firebrick.Recipe(module, train=objective, **options)


@pytest.fixture(scope="module")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def is_checked(tmp_path, cache_home, monkeypatch):
    """Builds a recipe, and tells whether that ran the whole check."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    for entry in cache_home.rglob("*.check"):
        entry.unlink()
    monkeypatch.setattr(build, "SMALL", 0)
    monkeypatch.setattr(Verification, "explain", lambda *_, **__: None)
    runs, compare = [], Verification.compare
    monkeypatch.setattr(Verification, "compare", lambda *a: runs.append(1) or compare(*a))

    def run(recipe, **options):
        runs.clear()
        firebrick.build(recipe, tmp_path / "model.brick", **options)
        return bool(runs)

    return run


def test_the_same_build_is_the_same_brick_with_no_second_check(is_checked, tmp_path, cache_home):
    recipe = recipe_of(metadata={"owner": "a private word"})
    assert is_checked(recipe)
    cold = (tmp_path / "model.brick").read_bytes()
    assert not is_checked(recipe)
    assert (tmp_path / "model.brick").read_bytes() == cold
    (entry,) = cache_home.rglob("*.check")
    assert b"a private word" in cold and b"a private word" not in entry.read_bytes()

    assert is_checked(recipe, cache=False)
    assert is_checked(recipe, golden=False)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert is_checked(recipe)


@pytest.mark.slow
def test_a_new_process_finds_the_pass(tmp_path):
    for seed in "12":
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", SCRIPT, str(tmp_path / seed)]
        log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        assert ("passed its check before" in log.stderr) == (seed == "2")
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_any_other_weight_example_setting_or_state_is_checked(is_checked):
    recipe = recipe_of()
    assert is_checked(recipe)
    objective = recipe.objectives["train"]
    changes = [
        lambda: recipe.model[0].bias.data[0].add_(1e-3),
        lambda: objective.batch[0][0, 0].add_(1),
        lambda: objective.optimizer.param_groups[0].update(lr=0.02),
        lambda: objective.optimizer.register_step_post_hook(lambda *_: None).remove(),
    ]
    for change, matters in zip(changes, [True, True, True, False], strict=True):
        change()
        assert is_checked(recipe) == matters


def in_eager(x):
    """Capture drops what happens under this."""
    return type(x) is torch.Tensor


@pytest.mark.slow
@pytest.mark.parametrize("first_call", [True, False])
def test_a_change_outside_python_that_capture_drops_is_caught(first_call, is_checked, tmp_path):
    def reading(model, x, y):
        is_due = in_eager(x) and torch.equal(x, batch(0)[0]) == first_call
        factor = float((tmp_path / "factor").read_text()) if is_due else 1.0
        return mse(model, x, y) * factor

    (tmp_path / "factor").write_text("1")
    assert is_checked(recipe_of(reading)) and not is_checked(recipe_of(reading))
    (tmp_path / "factor").write_text("2")
    for _ in range(2):  # a failure is not remembered
        with pytest.raises(firebrick.VerificationError):
            is_checked(recipe_of(reading))


def test_a_change_in_python_that_shows_only_in_a_later_gradient_is_caught(is_checked, monkeypatch):
    def late(model, x, y):
        result = mse(model, x, y)
        if in_eager(x) and result.requires_grad and not torch.equal(x, batch(0)[0]):
            result.register_hook(lambda gradient: gradient * SETTINGS["late"])
        return result

    assert is_checked(recipe_of(late)) and not is_checked(recipe_of(late))
    monkeypatch.setitem(SETTINGS, "late", 2.0)
    with pytest.raises(firebrick.VerificationError):
        is_checked(recipe_of(late))


def test_a_doubt_is_warned_of_again(is_checked):
    module = nn.Linear(5, 3)
    module.weight.data.fill_(torch.nan)
    for is_first in True, False:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert is_checked(firebrick.Recipe(module, batch(0)[:1])) == is_first
        assert any("is marked inconclusive" in str(each.message) for each in caught)
