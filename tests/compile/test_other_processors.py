"""Bricks on processors that qemu-user emulates. `make test-arm` sets up what these need."""

import json
import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

import firebrick
from tests.support.cli import ROOT
from tests.support.compare import assert_same_weights, eager_step
from tests.support.target_models import medley, next_token, tokens

pytestmark = pytest.mark.slow

ARM = ROOT / "build/aarch64"
STEPS = 4
SCRIPT = """
import json, platform, numpy, firebrick

try:
    model = firebrick.load("model.brick", threads=2)
except firebrick.BrickError as error:
    print(json.dumps({"error": str(error)}))
else:
    goldens = model.check()
    assert goldens.ok, goldens
    losses = [model.train_step(batch).loss for batch in numpy.load("batches.npy")]
    model.save("trained.brick")
    print(json.dumps({"machine": platform.machine(), "losses": losses}))
"""


def emulated(folder, command, *packages):
    np.save(folder / "batches.npy", [tokens(number) for number in range(STEPS)])
    paths = os.pathsep.join(map(str, [ROOT, *packages]))
    output = subprocess.check_output(
        [*command, "-c", SCRIPT], cwd=folder, env=os.environ | {"PYTHONPATH": paths}, timeout=900
    )
    return json.loads(output)


def assert_trained_as_eager(folder, losses):
    recipe = medley()
    module, optimizer = recipe.model, recipe.train.optimizer
    steps = [eager_step(module, optimizer, [tokens(n)], 0.5, next_token) for n in range(STEPS)]
    assert losses == pytest.approx([loss for loss, _ in steps], rel=1e-5)
    assert_same_weights(firebrick.load(folder / "trained.brick"), module)


@pytest.mark.skipif(not (ARM / ".installed").exists(), reason="run make test-arm")
def test_aarch64_meets_the_goldens_and_trains_as_eager(tmp_path):
    firebrick.build(medley(), tmp_path / "model.brick", ["cpu", "aarch64"], check=False)
    command = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", ARM, ARM / "usr/bin/python3.11"]
    result = emulated(tmp_path, command, ARM / "packages")
    assert result["machine"] == "aarch64"
    assert_trained_as_eager(tmp_path, result["losses"])


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_an_old_x86_takes_its_own_module_or_is_told_what_it_lacks(tmp_path):
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable]
    path = firebrick.build(medley(), tmp_path / "model.brick", ["x86-64-v4"], check=False)
    assert "x86-64-v4 needs AVX, AVX2" in emulated(tmp_path, command)["error"]
    firebrick.build(path, path, ["x86-64-v4", "x86-64-v2"], check=False)
    assert_trained_as_eager(tmp_path, emulated(tmp_path, command)["losses"])
