"""What can be known about cuda without a GPU: every workload compiles, and its PTX assembles."""

import re
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import firebrick
from benchmarks.harness.workloads import WORKLOADS
from firebrick.compile.codegen.gpu.workgroup import EmulatedWorkgroup
from firebrick.compile.iree import compiler
from firebrick.compile.pipeline import compile_recipe
from firebrick.compile.targets import resolve_targets
from firebrick.runtime.format.brick import module_name, read_brick
from firebrick.runtime.system import detect
from tests.support.compare import batch, regressor
from tests.support.target_models import RECIPES


def recipe_of(name):
    if name in RECIPES:
        return RECIPES[name]()
    work = WORKLOADS[name]()
    optimizer = torch.optim.AdamW(work.model.parameters())
    return firebrick.Recipe(work.model, train=firebrick.Objective(work.loss, work.batch, optimizer))


@pytest.fixture(scope="module")
def ptxas():
    """NVIDIA's assembler, from the wheel in the dev extra. It needs no GPU and no toolkit."""
    if sys.platform == "darwin":
        pytest.skip("NVIDIA has no ptxas for macOS")
    (file,) = (each for each in metadata.files("nvidia-cuda-nvcc-cu12") if each.stem == "ptxas")
    return file.locate()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("mlp", "sm_80"),
        pytest.param("kernels", "sm_70", marks=pytest.mark.slow),
        *(
            pytest.param(name, "sm_80", marks=pytest.mark.slow)
            for name in [*WORKLOADS, "kernels", "free_kernels", "free_medley"]
            if name != "mlp"
        ),
    ],
)
def test_it_compiles_to_ptx_that_assembles(name, target, ptxas, tmp_path):
    module = compile_recipe(recipe_of(name), [target]).attachments[module_name(target)]
    pattern = rf"\.version \d+\.\d+\n\.target {target}\n[^\0]+"
    images = re.findall(pattern.encode(), module.data.tobytes())
    assert images and all(b".entry" in image for image in images)
    for image in images:
        (tmp_path / "kernels.ptx").write_bytes(image)
        command = [ptxas, f"--gpu-name={target}", "--opt-level=0", "kernels.ptx"]
        subprocess.run(command, cwd=tmp_path, check=True)


def test_a_launch_asks_for_no_more_shared_memory_than_its_own_kernel_needs(monkeypatch):
    """Together, these matmuls need more than a GPU has."""

    def lowered(text, target, cache):
        flags = ["--compile-from=stream", "--compile-to=executable-targets", *target.flags]
        return compiler.compile_str(text, input_type="none", extra_args=flags)

    monkeypatch.setattr(compiler, "compile_module", lowered)
    layers = torch.nn.Sequential(*(torch.nn.Linear(n, n + 1) for n in range(64, 72)))
    brick = compile_recipe(firebrick.Recipe(layers, (torch.ones(4, 64),)), ["cuda"])
    text = brick.attachments[module_name("sm_80")].data.tobytes()
    sizes = list(map(int, re.findall(rb"workgroup_local_memory = (\d+)", text)))
    assert len(sizes) >= 8 and max(sizes) <= 18 << 10


@pytest.mark.parametrize(("capability", "chosen"), [(75, "sm_70"), (90, "sm_80"), (120, "sm_80")])
def test_a_gpu_takes_the_newest_ptx_that_it_runs(capability, chosen, monkeypatch):
    modules = [target.module for target in resolve_targets(["h100", "t4", "cuda", "cpu"])]
    monkeypatch.setattr(detect.cuda, "count", lambda: 1)
    monkeypatch.setattr(detect.cuda, "capability", lambda index: capability)
    assert len(modules) == 3 and detect.best_module(modules, "cuda")["target"] == chosen
    monkeypatch.setattr(detect.cuda, "capability", lambda index: 61)
    with pytest.raises(
        firebrick.BrickError, match=r"sm_80 needs compute capability 8\.0, not 6\.1"
    ):
        detect.best_module(modules, "cuda")
    with pytest.raises(firebrick.BrickError, match="sm_70 needs an NVIDIA GPU number 1"):
        detect.best_module(modules, "cuda", gpu=1)


def test_a_build_checks_a_gpu_module_that_it_can_run(tmp_path, monkeypatch):
    recipe, path = firebrick.Recipe(regressor(), batch(0)[:1]), tmp_path / "model.brick"
    firebrick.build(recipe, path, ["emulated-gpu"])
    assert read_brick(path).manifest["verification"] == "verified"
    assert firebrick.verify(path, recipe, steps=1).ok
    monkeypatch.setattr(EmulatedWorkgroup, "fused", lambda self, a, b, c: a * b * 1.01 + c)
    for targets in (["emulated-gpu"], ["cpu", "emulated-gpu"]):
        with pytest.raises(firebrick.VerificationError):
            firebrick.build(recipe, tmp_path / "wrong.brick", targets)
