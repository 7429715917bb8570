"""Runs exported files with the tools that they are for: IREE's own, and ONNX Runtime."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from torch import nn
from torch.utils._pytree import tree_leaves

from firebrick.tools.interchange import to_mlir

TOOLS = Path(sys.executable).parent


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_close(actual, expected, **tolerance):
    expected = [x.detach().numpy() for x in tree_leaves(expected)]
    for got, wanted in zip(tree_leaves(actual), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, **{"rtol": 1e-4, "atol": 1e-5, **tolerance})


class Iree:
    """A recipe's MLIR, through IREE's command-line tools with none but target flags."""

    def __init__(self, recipe, folder, **options):
        self.folder = folder
        to_mlir(recipe, folder / "model.mlir", **options)

    def compile(self, *flags):
        target = ["--iree-hal-target-device=local", "--iree-llvmcpu-target-cpu=generic"]
        target += ["--iree-hal-local-target-device-backends=llvm-cpu"]
        self._tool("iree-compile", "model.mlir", "-o", "model.vmfb", *target, *flags)
        return self

    def run(self, function, inputs, results):
        flags = []
        for number, x in enumerate(inputs):
            np.save(self.folder / f"in{number}.npy", x.detach().numpy())
            flags.append(f"--input=@in{number}.npy")
        flags += [f"--output=@out{number}.npy" for number in range(results)]
        self._tool("iree-run-module", "--module=model.vmfb", f"--function={function}", *flags)
        return [np.load(self.folder / f"out{number}.npy") for number in range(results)]

    def _tool(self, name, *flags):
        done = subprocess.run([TOOLS / name, *flags], cwd=self.folder, capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode()[:3000])


def without_python(brick, inputs, results, folder):
    """A brick's own `predict`, through the example script and IREE's tool."""
    words = [Path(__file__).parents[2] / "examples/without_python.sh", brick]
    for number, x in enumerate(inputs):
        np.save(folder / f"in{number}.npy", np.asarray(x))
        words.append(f"--input=@in{number}.npy")
    words += [f"--output=@out{number}.npy" for number in range(results)]
    path = {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    done = subprocess.run(["sh", *words], cwd=folder, env=os.environ | path, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return [np.load(folder / f"out{number}.npy") for number in range(results)]


def run_onnx(path, inputs):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {name: np.asarray(x) for name, x in inputs.items()})
