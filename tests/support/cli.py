"""Running the command line, in this process or in another."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from firebrick.tools.cli import main
from firebrick.tools.sources import load_recipe

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"PYTHONPATH": str(ROOT)}
_BRICKS = TemporaryDirectory()


def source(name):
    return f"{Path(__file__).with_name('cli_models.py')}:{name}"


def recipe(name):
    return load_recipe(source(name))


@cache
def brick(name):
    path = Path(_BRICKS.name, f"{name}.brick")
    report("build", source(name), "-o", path)
    return path


def command(*words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
    return subprocess.CompletedProcess(words, status, out.getvalue(), err.getvalue())


def report(*words, status=0):
    """The command's JSON, with what it said on stderr under "said"."""
    done = command(*words, "--json")
    assert done.returncode == status, done.stderr

    def not_json(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(done.stdout, parse_constant=not_json) | {"said": done.stderr}


def refusal(*words):
    """The message of a command that must take its input as bad, and leave this folder as it was."""

    def files():
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    before, done = files(), command(*words)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert "Traceback" not in done.stderr
    assert files() == before
    return done.stderr


def python(*words):
    return subprocess.run(
        [sys.executable, *map(str, words)],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        check=False,
    )


def labelled(rows, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(1)}
