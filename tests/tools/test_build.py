"""What a build refuses, and what it leaves behind."""

import pytest
import torch
from torch import nn

import firebrick
from firebrick.compile.iree import compiler
from firebrick.runtime.format.brick import read_brick
from tests.support.compare import batch, mse, regressor


@torch.library.custom_op("test_build::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


class Awkward(nn.Module):
    def forward(self, x):
        first = opaque(x)
        second = torch.unique(x)
        third = x.to(torch.float8_e4m3fn)
        return first, second, third.float() if x.sum() > 0 else x


def recipe():
    module = regressor()
    objective = firebrick.Objective(mse, batch(0), torch.optim.AdamW(module.parameters()))
    return firebrick.Recipe(module, batch(0)[:1], objective)


def test_all_unsupported_ops_are_listed_at_once_with_their_lines(tmp_path):
    (path := tmp_path / "model.brick").write_text("the brick from before")
    with pytest.raises(firebrick.UnsupportedError) as caught:
        firebrick.build(firebrick.Recipe(Awkward(), batch(0)[:1]), path)
    first_line = Awkward.forward.__code__.co_firstlineno
    for number, code in enumerate(
        ["opaque(x)", "torch.unique(x)", "x.to(torch.float8_e4m3fn)", "x.sum() > 0"], 1
    ):
        assert f"test_build.py:{first_line + number}" in str(caught.value)
        assert code in str(caught.value)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "the brick from before"


def test_a_rebuild_takes_its_module_from_the_cache_unless_that_is_damaged(tmp_path, monkeypatch):
    calls, compile_str = [], compiler.compile_str
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        compiler, "compile_str", lambda *a, **k: calls.append(1) or compile_str(*a, **k)
    )
    for _ in range(2):
        firebrick.build(recipe(), tmp_path / "model.brick")
    assert len(calls) == 1
    (entry,) = (tmp_path / "cache").rglob("*.module")
    entry.write_bytes(entry.read_bytes()[:-100])
    firebrick.build(recipe(), tmp_path / "model.brick")
    assert len(calls) == 2


def test_only_a_checked_brick_is_marked_verified(tmp_path):
    for check, status in ((True, "verified"), (False, "unverified")):
        path = firebrick.build(recipe(), tmp_path / "model.brick", check=check)
        assert read_brick(path).manifest["verification"] == status


def test_names_in_the_model_are_never_read_as_code(tmp_path):
    name = 'a"} @b %c\n'
    module = nn.Sequential()
    module.add_module(name, nn.Linear(5, 3))
    objective = firebrick.Objective(mse, batch(0), torch.optim.SGD(module.parameters()))
    methods = {name: firebrick.Method(lambda m, **given: m(given[name]), {name: batch(0)[0]})}
    path = firebrick.build(
        firebrick.Recipe(module, train={name: objective}, methods=methods), tmp_path / "a"
    )
    assert firebrick.load(path).gradients(*batch(0)).gradients.keys() == module.state_dict().keys()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, x, y: m(x) - y, r"returned torch.float32\[8, 3\]"),
        (lambda m, x, y: mse(m, x, y).detach(), "gives no gradient"),
        (lambda m, x, y: mse(m, y, x), r"(?s)Tracing objective train failed.*compare\.py"),
    ],
)
def test_a_loss_that_cannot_train_is_explained(loss, message, tmp_path):
    module = regressor()
    objective = firebrick.Objective(loss, batch(0), torch.optim.SGD(module.parameters()))
    with pytest.raises(firebrick.BuildError, match=message):
        firebrick.build(firebrick.Recipe(module, train=objective), tmp_path / "model.brick")


def test_mistakes_in_a_recipe_are_explained(tmp_path):
    with pytest.raises(firebrick.BuildError, match=r"inputs is a Tensor.*\(x,\)"):
        firebrick.Recipe(regressor(), batch(0)[0])
    with pytest.raises(firebrick.BuildError, match="nothing to build"):
        firebrick.Recipe(regressor())
    with pytest.raises(firebrick.BuildError, match=r"pentium.*x86-64-v3"):
        firebrick.build(recipe(), tmp_path / "model.brick", targets=["pentium"])
    with pytest.raises(FileNotFoundError, match="does not exist"):
        firebrick.build(recipe(), tmp_path / "nowhere" / "model.brick")


def test_objectives_that_would_share_moments_are_refused(tmp_path):
    module = nn.Linear(5, 3)
    objective = firebrick.Objective(mse, batch(0), torch.optim.Adam(module.parameters()))
    recipe = firebrick.Recipe(module, train={"one": objective, "other": objective})
    with pytest.raises(firebrick.UnsupportedError, match="one and other share an optimizer"):
        firebrick.build(recipe, tmp_path / "model.brick")
