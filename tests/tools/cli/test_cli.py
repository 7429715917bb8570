"""The command itself, its sources, and the verbs that need no data."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import firebrick
from firebrick.runtime.system.detect import missing_features
from firebrick.tools import cli
from firebrick.tools.sources import load_recipe
from tests.support.cli import (
    ROOT,
    brick,
    command,
    labelled,
    python,
    recipe,
    refusal,
    report,
    source,
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("verb", cli.VERBS)
def test_help_has_examples_that_parse(verb):
    examples = re.findall(r"^  firebrick (.*)", command(verb, "--help").stdout, re.MULTILINE)
    assert examples
    assert {cli._parse(shlex.split(example, True)).verb for example in examples} == {verb}


def test_usage_errors():
    assert "VERB" in refusal()
    assert "invalid choice" in refusal("bake")
    assert "--output" in refusal("build", "model.py:recipe")
    assert command("--version").stdout == f"firebrick {firebrick.__version__}\n"


def test_an_error_is_json_too():
    failed = report("inspect", "absent.brick", status=2)
    assert not failed["ok"]
    assert "absent.brick: No such file" in failed["error"]


def test_the_runtime_imports_no_build_tools():
    np.savez("data.npz", **labelled(16))
    script = """if True:
        import sys
        import firebrick
        heavy = {"torch", "iree.compiler", "onnx", "transformers"}
        assert not sys.modules.keys() & {"tqdm", *heavy}
        from firebrick.tools.cli import main
        assert main(["verify", sys.argv[1]]) == 0
        assert main(["train", sys.argv[1], "data.npz", "-o", "out.brick"]) == 0
        assert main(["predict", "out.brick", "data.npz", "-o", "out.npz"]) == 0
        assert main(["inspect", "out.brick"]) == 0
        assert main(["export", "out.brick", "-o", "out.safetensors"]) == 0
        assert not sys.modules.keys() & heavy
    """
    done = python("-c", script, brick("classifier"))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "verb", ["build", *(pytest.param(x, marks=pytest.mark.slow) for x in ("export", "verify"))]
)
def test_build_side_verbs_name_the_missing_extra(verb):
    Path("torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    rest = [brick("classifier"), "m.py:f"] if verb == "verify" else ["m.py:f", "-o", "m.onnx"]
    done = python("-m", "firebrick", verb, *rest)
    assert done.returncode == 2, done.stderr
    assert 'pip install ".[build]"' in done.stderr


def test_verify_passes_the_right_source_and_fails_another():
    passed = report("verify", brick("classifier"), "--steps=2", source("classifier"))
    assert passed["ok"]
    assert max(each["step"] for each in passed["comparisons"] if each["call"] == "train") == 2
    assert "a source may print" in passed["said"]
    failed = command("verify", brick("classifier"), source("other_classifier"), "--reproducer=miss")
    assert failed.returncode == 1
    assert re.search(r"predict .* output .* FAIL", failed.stdout)


def test_verify_on_real_data_finds_what_the_example_hides():
    np.savez("small.npz", **labelled(20))
    np.savez("large.npz", **labelled(20) | {"x": labelled(20)["x"] * 100})
    verify = ["verify", brick("classifier"), source("clamped_classifier"), "--reproducer=miss"]
    assert "objective train gets 2 batches" in report(*verify, "--data", "small.npz")["said"]
    assert not report(*verify, "--data", "large.npz", status=1)["ok"]
    np.savez("few.npz", **labelled(3) | {"x": labelled(3)["x"][:, :3]})
    assert "fits none" in refusal(*verify, "--data", "few.npz")


def test_verify_without_a_source_checks_the_goldens(monkeypatch):
    assert report("verify", brick("classifier"))["comparisons"]
    assert "needs a SOURCE" in refusal("verify", brick("classifier"), "--steps=5")
    predict = firebrick.Model.predict
    monkeypatch.setattr(firebrick.Model, "predict", lambda model, x: predict(model, x) * 1.01)
    assert not report("verify", brick("classifier"), status=1)["ok"]


def test_a_build_that_fails_its_check_exits_with_1(monkeypatch):
    monkeypatch.setattr(firebrick.Model, "predict", lambda _, x: np.zeros((len(x), 3), "float32"))
    failed = report("build", source("classifier"), "-o", "out.brick", status=1)
    assert "does not equal eager torch" in failed["error"]
    assert not all(each["ok"] for each in failed["comparisons"])
    assert not list(Path().iterdir())
    unchecked = report(
        "build", source("classifier"), "-o", "out.brick", "--no-check", "--no-golden"
    )
    assert unchecked["verification"] == "unverified"
    assert "has no goldens" in refusal("verify", "out.brick")


def test_inspect():
    facts, model = report("inspect", brick("noisy")), recipe("noisy").model
    assert facts["verification"] == "verified"
    assert facts["state"]["trained_elements"] == sum(p.numel() for p in model.parameters())
    assert facts["state"]["bytes"] == sum(t.nbytes for t in model.state_dict().values())
    assert facts["objectives"]["train"]["optimizer"] == "adamw"
    text = command("inspect", brick("awkward"), "--tensors").stdout
    assert "x: float32[batch, 4], gain: float64[], mode='raw' -> output.scores: float32[b" in text
    assert "second.bias: float32[3], trained" in text
    assert "sgd, 0 steps trained" in text


def test_a_brick_for_another_cpu_can_be_inspected_and_exported():
    is_arm = not missing_features({"device": "cpu", "machine": "aarch64", "features": []})
    target = "x86-64-v3" if is_arm else "aarch64"
    report("build", source("classifier"), "-o", "far.brick", "--target", target, "--no-cache")
    facts = report("inspect", "far.brick")
    assert facts["verification"] == "unverified"
    assert [(t["name"], bool(t["missing"])) for t in facts["targets"]] == [(target, True)]
    report("export", "far.brick", "-o", "far.safetensors")
    np.save("x.npy", labelled(8)["x"])
    assert "can run none" in refusal("predict", "far.brick", "x.npy", "-o", "out.npy")


@pytest.mark.parametrize("name", ["noisy", "awkward"])
def test_a_brick_exports_plain_weights(name):
    report("export", brick(name), "-o", "weights.safetensors")
    expected = dict(recipe(name).model.state_dict())
    actual = safetensors.torch.load_file("weights.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_source_is_planned_as_its_brick_is():
    limit = "--memory-limit", "1GB"
    planned, built = (report("inspect", x, *limit) for x in (source("noisy"), brick("noisy")))
    assert (planned["file_bytes"], planned["targets"]) == (None, [])
    for part in "memory", "calls", "state":
        assert planned[part] == built[part]
    assert "not built" in command("inspect", source("noisy")).stdout
    assert "Only zoo:" in refusal("inspect", brick("noisy"), "--preset", "paper")


def test_files_that_are_not_bricks():
    Path("text.brick").write_text("not a brick at all")
    Path("short.brick").write_bytes(brick("classifier").read_bytes()[:-100])
    for verb in ("inspect", "verify"):
        assert "not a brick" in refusal(verb, "text.brick")
        assert "truncated" in refusal(verb, "short.brick")
        assert "directory" in refusal(verb, ".")


MODEL = """
from __future__ import annotations
import dataclasses, random, numpy, torch, firebrick
from {neighbour} import WIDTH

@dataclasses.dataclass
class Config:
    width: int = WIDTH

early = torch.nn.Linear(2, 2)

def recipe():
    model = torch.nn.Sequential(early, torch.nn.Linear(2, Config().width))
    model.register_buffer("drawn", torch.tensor([random.random(), numpy.random.rand()]))
    return firebrick.Recipe(model, (torch.ones(1, 2),))
"""


@pytest.mark.parametrize(
    ("name", "path", "neighbour"),
    [
        ("some dir/random.py:recipe", "some dir/random.py", "some dir/beside.py"),
        ("nested/net.py:recipe", "nested/net.py", "in_cwd.py"),
        ("own_package.net:recipe", "own_package/net.py", "also_in_cwd.py"),
    ],
)
def test_sources_are_importable_and_seeded(name, path, neighbour):
    Path(path).parent.mkdir()
    Path(path).write_text(MODEL.format(neighbour=Path(neighbour).stem))
    Path(neighbour).write_text("WIDTH = 5")
    first, second = (load_recipe(name).model.state_dict() for _ in range(2))
    assert first["1.weight"].shape == (5, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["0.weight"][0], first["1.weight"][0])
    assert hasattr(sys.modules["random"], "seed")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("bad.py", "", "is not a source"),
        ("absent.py:recipe", "", "no file absent.py"),
        ("absent.module:recipe", "", "no module absent"),
        ("bad.py:recipe", "def make(): pass", "no function recipe; it defines make"),
        ("bad.py:recipe", "def recipe(): return 3", "must return a firebrick.Recipe"),
        ("bad.py:recipe", "def recipe(size): pass", "missing 1 required"),
        ("bad.py:recipe", "def recipe():\n    return 1 / 0", "bad.py:2: return 1 / 0"),
        ("bad.py:recipe", "def recipe(:", "SyntaxError"),
        ("bad.py:recipe", "import absent", "No module named 'absent'"),
        ("bad.py:recipe", "raise SystemExit(0)", "raised SystemExit"),
    ],
)
def test_bad_sources(name, text, message):
    Path("bad.py").write_text(text)
    assert message in refusal("build", name, "-o", "out.brick")


def test_build_refusals():
    shutil.copy(ROOT / "examples/own_model.py", "model.py")
    assert "is an input" in refusal("build", "model.py:recipe", "-o", "model.py")
    assert "aarch64" in refusal("build", "model.py:recipe", "-o", "out.brick", "--target=gpu")


@pytest.mark.parametrize(
    ("forward", "message"),
    [("x @ torch.ones(5, 5)", "model.py:4"), ("x[x > 0].sum()", "model.py:4"), ("x.typo", "typo")],
)
def test_a_model_that_cannot_be_built_is_bad_input(forward, message):
    Path("model.py").write_text(
        "import firebrick, torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        f"        return {forward}\n"
        "def recipe():\n"
        "    return firebrick.Recipe(Net(), (torch.ones(2, 3),))"
    )
    assert message in refusal("build", "model.py:recipe", "-o", "out.brick")
    assert message in refusal("export", "model.py:recipe", "-o", "out.mlir")
