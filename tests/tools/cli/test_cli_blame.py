"""The user's own mistake, or a full machine, is never called a fault in Firebrick."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import firebrick
from firebrick.tools.cli import inspect
from tests.support.cli import ENVIRONMENT, brick, command, labelled, python, refusal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe_file(forward="return x", example="torch.ones(2, 3)"):
    Path("mine.py").write_text(
        f"""import sys, torch, firebrick
class Net(torch.nn.Module):
    def forward(self, x):
        {forward}
def recipe():
    return firebrick.Recipe(Net(), ({example},))
"""
    )
    return "mine.py:recipe"


def archive(member, *, flags=0, method=zipfile.ZIP_STORED):
    """With these fields in its headers, whatever the member really holds."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as opened:
        opened.writestr("x.npy", member)
    data = bytearray(file.getvalue())
    for at in (6, data.rindex(b"PK\x01\x02") + 8):
        data[at], data[at + 2] = flags, method
    return data


def array_file(old=b"", new=b""):
    np.save(file := io.BytesIO(), labelled(8)["x"])
    return file.getvalue().replace(old + b" " * max(len(new) - len(old), 0), new, 1)


ODD_FILES = {
    "deflate64": lambda: archive(array_file(), method=9),
    "encrypted": lambda: archive(array_file(), flags=1),
    "not bzip2": lambda: archive(array_file(), method=zipfile.ZIP_BZIP2),
    "not lzma": lambda: archive(b"\t\4\5\0" + array_file(), method=zipfile.ZIP_LZMA),
    "no array": lambda: archive(b"some text"),
    "vast": lambda: archive(array_file(b"(8, 4), }", b"(%d, 4), }" % 10**15)),
    "beyond int64": lambda: archive(array_file(b"(8, 4), }", b"(%d, 4), }" % 10**30)),
    "odd header": lambda: archive(array_file(b"'<f4'", b"[(1)]")),
}


@pytest.mark.parametrize("kind", ODD_FILES)
def test_an_odd_data_file_is_named(kind):
    Path("odd.npz").write_bytes(ODD_FILES[kind]())
    assert "odd.npz" in refusal("predict", brick("classifier"), "odd.npz", "-o", "out.npy")


@pytest.mark.parametrize("size", [10**15, 2**62, 10**30])
def test_an_input_that_no_machine_holds_is_bad_input(size):
    import onnx.parser

    graph = "g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"
    onnx.save(onnx.parser.parse_model(f'<opset_import: ["": 18]> {graph}'), "m.onnx")
    assert "too little memory" in refusal("build", "m.onnx", "--shape", f"x={size},4", "-o", "b")


def test_a_check_that_runs_out_of_memory_has_not_failed():
    source = recipe_file("return x + torch.ones(10**15)[:3]")
    assert "too little memory" in refusal("build", source, "-o", "b")


def test_an_exit_in_the_model_is_blamed_on_its_line():
    assert "sys.exit(0)" in refusal("build", recipe_file("sys.exit(0)"), "-o", "b")


def test_a_real_fault_is_still_one(monkeypatch):
    monkeypatch.setattr(inspect, "run", len)
    done = command("inspect", "any.brick")
    assert done.returncode == 3 and "fault in Firebrick" in done.stderr


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("kill -KILL $$", "was killed"),
        ("kill -TERM $$", "stopped from outside"),
        ("ulimit -v 100000; exec {compiler}", "ran out of memory"),
        ("ulimit -f 0; exec {compiler}", "cannot write its temporary files"),
        ("TMPDIR=missing exec {compiler}", "cannot write its temporary files"),
        ("exec {compiler} --no-such-flag", "fault in Firebrick"),
    ],
)
def test_a_compiler_that_the_machine_stops_says_why(script, message, tmp_path, monkeypatch):
    from iree.compiler.tools.binaries import find_tool

    script = script.format(compiler=f'{find_tool("iree-compile")} "$@"')
    (tool := tmp_path / "iree-compile").write_text(f"#!/bin/sh\nulimit -c 0; {script}\n")
    tool.chmod(0o700)
    monkeypatch.setenv("IREE_TOOL_PATH", str(tmp_path))
    with pytest.raises(firebrick.BuildError, match=message):
        firebrick.build(firebrick.Recipe(torch.nn.Tanh(), (torch.ones(3),)), "model.brick")
    assert not Path("model.brick").exists()


def test_a_report_to_a_full_disk_is_bad_input():
    words = [sys.executable, "-m", "firebrick", "inspect", brick("classifier")]
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            words, stdout=full, stderr=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT
        )
    assert done.returncode == 2 and done.stderr.endswith("No space left on device.\n")


@pytest.mark.slow
def test_transformers_draws_no_bar_on_a_pipe(monkeypatch):
    import transformers

    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    source = recipe_file(
        example="__import__('transformers').AutoModel.from_pretrained('gpt').wte.weight"
    )
    done = python("-m", "firebrick", "export", source, "-o", "out.safetensors")
    assert done.returncode == 0 and "%|" not in done.stderr
