"""Stand-alone scripts that show a fault. Each exits with 1 for as long as the fault is there."""

import tempfile
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from firebrick.runtime.system.files import PathLike, replacing
from firebrick.tools.verification.diagnosis.bisect import Piece

_HEAD = '''"""Shows where a brick differs from eager torch, and exits with 1 while it does."""

import sys
import tempfile
from math import inf, nan
from pathlib import Path

import numpy as np
import torch
from torch import device
from torch.export import Dim

import firebrick
import firebrick.tools.build  # defines torch.ops.firebrick
from firebrick.tools.verification.states import poisoned
from firebrick.tools.verification.tolerance import judge

data = np.load(Path(__file__).with_name("data.npz"))


def tensors(prefix):
    return tuple(torch.tensor(data[name]) for name in data if name.startswith(prefix))

'''
_COMPARE = """actual, expected = np.asarray(actual), np.asarray(expected)
verdict = judge(actual, expected, None)
print("expected", expected, "actual", actual, verdict, sep="\\n")
sys.exit(0 if verdict.ok else 1)
"""
_COMPILER = """
(expected,) = Ops()(*tensors("Ops"))
with tempfile.TemporaryDirectory() as folder:
    recipe = firebrick.Recipe(Ops(), tensors("Ops"), dynamic_shapes=DYNAMIC_SHAPES)
    brick = firebrick.build(recipe, f"{folder}/ops.brick", check=False, golden=False)
    (actual,) = poisoned(firebrick.load(brick, threads=THREADS)).predict(*tensors("Ops"))
"""
_DECOMPOSITION = """
(expected,) = Ops()(*tensors("Ops"))
(actual,) = Decomposed()(*tensors("Decomposed"))
"""
_TRACING = """
expected = data["eager"]  # what the model itself gave here
(actual,) = Captured()(*tensors("Captured"))
"""
_OPTIMIZER = """
model = torch.nn.ParameterList(tensors("weight"))
optimizer = getattr(torch.optim, OPTIMIZER)(model.parameters())
optimizer.param_groups[0].update(SETTINGS)


def loss(model, gradient):
    return (model[0] * gradient).sum()


objective = firebrick.Objective(loss, tensors("gradient"), optimizer, CLIP_NORM)
recipe = firebrick.Recipe(model, train=objective)
with tempfile.TemporaryDirectory() as folder:
    brick = firebrick.build(recipe, f"{folder}/update.brick", check=False, golden=False)
    report = firebrick.verify(brick, recipe, reproducer=folder)
print(report)
sys.exit(0 if report.ok else 1)
"""


@dataclass
class Reproducer:
    script: str
    data: dict[str, Any]

    def write(self, folder: PathLike | None) -> Path:
        """Writes the script and its data, by default into a new temporary folder.

        Returns the script's path.
        """
        folder = Path(tempfile.mkdtemp(prefix="firebrick-") if folder is None else folder)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / "data.npz") as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, **self.data)
        with replacing(script := folder / "reproduce.py") as temporary:
            temporary.write_text(self.script, encoding="utf-8")
        return script


def of_compiler(piece: Piece, threads: int) -> Reproducer:
    free = piece.free_inputs
    shapes = f"DYNAMIC_SHAPES = {free and free.source()}\n"
    return _of_pieces({"Ops": piece}, _constants(THREADS=threads) + shapes + _COMPILER)


def of_decomposition(piece: Piece, decomposed: Piece) -> Reproducer:
    return _of_pieces({"Ops": piece, "Decomposed": decomposed}, _DECOMPOSITION)


def of_tracing(piece: Piece, eager: np.ndarray) -> Reproducer:
    reproducer = _of_pieces({"Captured": piece}, _TRACING)
    reproducer.data["eager"] = eager
    return reproducer


def of_optimizer(
    name: str,
    settings: Mapping[str, Any],
    clip_norm: float | None,
    weight: np.ndarray,
    gradient: np.ndarray,
) -> Reproducer:
    constants = _constants(OPTIMIZER=name, SETTINGS=settings, CLIP_NORM=clip_norm)
    return Reproducer(_HEAD + constants + _OPTIMIZER, {"weight": weight, "gradient": gradient})


def _of_pieces(pieces: Mapping[str, Piece], run: str) -> Reproducer:
    script = _HEAD
    data: dict[str, Any] = {}
    for name, piece in pieces.items():
        code = textwrap.indent(piece.module().code.strip(), "    ")
        script += f"\nclass {name}(torch.nn.Module):\n{code}\n\n"
        data |= {f"{name}{i}": x.numpy(force=True) for i, x in enumerate(piece.tensors())}
    return Reproducer(script + run + _COMPARE, data)


def _constants(**values: Any) -> str:
    return "".join(f"\n{name} = {value!r}" for name, value in values.items()) + "\n"
