"""Bricks on processors that qemu-user emulates. `make test-arm` sets up what these need."""

import json
import os
import platform
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import firebrick
from tests.support import grouped_weights
from tests.support.cli import ROOT
from tests.support.compare import assert_same_weights, eager_step, in_bf16, with_gradients
from tests.support.target_models import medley, next_token, tokens

pytestmark = pytest.mark.slow

ARM = ROOT / "build/aarch64"
needs_arm = pytest.mark.skipif(not (ARM / ".installed").exists(), reason="run make test-arm")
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


METHODS_SCRIPT = """
import json, numpy, firebrick
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.system.detect import best_module

model = firebrick.load("model.brick", threads=2)
for name, method in model.methods.items():
    numpy.savez(f"{name}.results.npz", *method(*numpy.load(f"{name}.npz").values()))
print(json.dumps(best_module(read_brick("model.brick").manifest["modules"])["target"]))
"""


def on_arm(processor):
    return ["qemu-aarch64", "-cpu", processor, "-L", ARM, ARM / "usr/bin/python3.11"]


def emulated(folder, command, *packages, script=SCRIPT):
    np.save(folder / "batches.npy", [tokens(number) for number in range(STEPS)])
    paths = os.pathsep.join(map(str, [ROOT, *packages]))
    output = subprocess.check_output(
        [*command, "-c", script], cwd=folder, env=os.environ | {"PYTHONPATH": paths}, timeout=900
    )
    return json.loads(output)


def assert_trained_as_eager(folder, losses):
    recipe = medley()
    module, optimizer = recipe.model, recipe.train.optimizer
    steps = [eager_step(module, optimizer, [tokens(n)], 0.5, next_token) for n in range(STEPS)]
    assert losses == pytest.approx([loss for loss, _ in steps], rel=1e-5)
    assert_same_weights(firebrick.load(folder / "trained.brick"), module)


@needs_arm
def test_aarch64_meets_the_goldens_and_trains_as_eager(tmp_path):
    firebrick.build(medley(), tmp_path / "model.brick", ["cpu", "aarch64"], check=False)
    result = emulated(tmp_path, on_arm("cortex-a53"), ARM / "packages")
    assert result["machine"] == "aarch64"
    assert_trained_as_eager(tmp_path, result["losses"])


@needs_arm
def test_arm_multiplies_bfloat16_where_it_can(tmp_path):
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    shapes = {
        "packed": (lambda *x: F.gelu(F.linear(*x)), (37, 71), (50, 71), (50,)),
        "dots": (F.linear, (3, 200), (21, 200)),
        "convolution": (partial(F.conv2d, padding=1), (2, 16, 9, 9), (24, 16, 3, 3)),
        "attention": (attend, *[(2, 85, 20)] * 3),
    }
    methods, expected = {}, {}
    for name, (function, *each) in shapes.items():
        inputs = tuple(torch.randn(shape).bfloat16().float() for shape in each)
        run = with_gradients(in_bf16(function))
        methods[name] = firebrick.Method(lambda _, *x, run=run: run(*x), inputs)
        expected[name] = with_gradients(function)(*(x.double() for x in inputs))
        np.savez(tmp_path / f"{name}.npz", *inputs)
    recipe = firebrick.Recipe(torch.nn.Identity(), methods=methods)
    firebrick.build(recipe, tmp_path / "model.brick", ["neoverse-v2"], check=False, golden=False)
    for processor, target in ("max", "aarch64-bf16"), ("cortex-a76", "aarch64"):
        chosen = emulated(tmp_path, on_arm(processor), ARM / "packages", script=METHODS_SCRIPT)
        assert chosen == target
        for name, results in expected.items():
            actual = np.load(tmp_path / f"{name}.results.npz").values()
            for got, wanted in zip(actual, results, strict=True):
                assert (torch.tensor(got) - wanted).abs().max() < 2**-6 * wanted.abs().max(), name


@needs_arm
def test_arm_multiplies_integers_with_and_without_its_dot_product(tmp_path):
    recipe = grouped_weights.recipe_of(grouped_weights.WEIGHTS)
    rounded = []
    for name, weight in zip(recipe.methods, recipe.model, strict=True):
        x, levels = weight.on_the_grid(75)
        np.savez(tmp_path / f"{name}.npz", x, np.zeros(len(weight.exact), np.float32))
        rounded.append(levels)
    firebrick.build(recipe, tmp_path / "model.brick", ["cortex-a76"], check=False, golden=False)
    for processor, target in ("cortex-a76", "aarch64-dotprod"), ("cortex-a53", "aarch64"):
        chosen = emulated(tmp_path, on_arm(processor), ARM / "packages", script=METHODS_SCRIPT)
        assert chosen == target
        for name, weight, x in zip(recipe.methods, recipe.model, rounded, strict=True):
            rows = np.stack(list(np.load(tmp_path / f"{name}.results.npz").values()))
            grouped_weights.assert_product(rows, x, weight.exact)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_an_old_x86_takes_its_own_module_or_is_told_what_it_lacks(tmp_path):
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable]
    path = firebrick.build(medley(), tmp_path / "model.brick", ["x86-64-v4"], check=False)
    assert "x86-64-v4 needs AVX, AVX2" in emulated(tmp_path, command)["error"]
    firebrick.build(path, path, ["x86-64-v4", "x86-64-v2"], check=False)
    assert_trained_as_eager(tmp_path, emulated(tmp_path, command)["losses"])
