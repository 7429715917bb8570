"""Installed outside the checkout, from a wheel or a git URL, it does its main job."""

import os
import shutil
import subprocess
import venv

import numpy as np
import pytest

from tests.support.cli import ROOT, brick, labelled, report

SCRIPT = """
import importlib.resources, importlib.util, numpy, firebrick

assert "site-packages" in firebrick.__file__
assert not any(map(importlib.util.find_spec, ["torch", "onnx", "iree.compiler"]))
assert importlib.resources.files(firebrick).joinpath("py.typed").is_file()
assert "hawk" in firebrick.models.names()
x, y = numpy.load("data.npz").values()
model = firebrick.load("model.brick")
for start in 0, 8:
    model.train_step(x[start : start + 8], y[start : start + 8])
model.save("api.brick")
numpy.save("api.npy", firebrick.load("api.brick").predict(x))
"""


@pytest.fixture(params=["wheel", "git"])
def install(request, tmp_path, monkeypatch):
    """Takes the extras, and gives a way to run the new environment's programs."""
    monkeypatch.chdir(tmp_path)
    # A copy, as pip builds inside the folder that it is given.
    shutil.copytree(ROOT / "firebrick", "source/firebrick", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    venv.create("env", with_pip=True)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(program, *words, status=0):
        done = subprocess.run(
            [f"env/bin/{program}", *words], env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr

    if request.param == "wheel":
        run("pip", "wheel", "--no-deps", "./source")
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in ["init"], ["add", "."], ["commit", "-m", "Source"]:
            subprocess.run(git + words, check=True, capture_output=True)
        url = f"git+file://localhost{tmp_path / 'source'}"  # an older pip wants a host

    def installed(extras=""):
        run("pip", "install", "--no-compile", f"firebrick{extras} @ {url}")
        return run

    yield installed
    shutil.rmtree("env")


@pytest.mark.slow
def test_with_the_build_extra_it_builds_and_verifies(install):
    run, source = install("[build]"), shutil.copy(ROOT / "examples/own_model.py", ".")
    run("python", source)
    run("firebrick", "verify", "own_model.brick", f"{source}:recipe")
    run("firebrick", "build", "own_model.brick", "-o", "arm.brick", "--target", "aarch64")
    run("firebrick", "export", f"{source}:recipe", "-o", "model.onnx")


@pytest.mark.slow
def test_without_it_it_trains_and_serves(install):
    run = install()
    shutil.copy(brick("classifier"), "model.brick")
    np.savez("data.npz", **labelled(16))
    run("python", "-c", SCRIPT)
    run("firebrick", "verify", "model.brick")
    run("firebrick", "train", "model.brick", "data.npz", "-o", "cli.brick", "--no-shuffle")
    run("firebrick", "predict", "cli.brick", "data.npz", "-o", "cli.npy")
    run("firebrick", "inspect", "cli.brick")
    run("firebrick", "export", "cli.brick", "-o", "cli.safetensors")

    report("train", "model.brick", "data.npz", "-o", "here.brick", "--no-shuffle")
    report("predict", "here.brick", "data.npz", "-o", "here.npy")
    np.testing.assert_array_equal(np.load("api.npy"), np.load("here.npy"))
    np.testing.assert_array_equal(np.load("cli.npy"), np.load("here.npy"))

    assert "[build]" in run("python", "-c", "from firebrick import Recipe", status=1)
    for words in (
        ["build", "model.py:recipe", "-o", "new.brick"],
        ["build", "zoo:hawk", "-o", "new.brick"],
        ["verify", "model.brick", "model.py:recipe"],
        ["export", "model.py:recipe", "-o", "model.onnx"],
    ):
        assert "[build]" in run("firebrick", *words, status=2)
