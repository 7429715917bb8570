"""Writes a recipe in other tools' formats. The model is not changed, nor `path` on failure."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from firebrick.compile.iree.standalone.writer import write_mlir
from firebrick.export.dtypes import as_numpy
from firebrick.export.exclusion import exclusive
from firebrick.export.recipe import Recipe
from firebrick.export.weights.sources import resolved, tensors_of
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.format.container import write_tensors
from firebrick.runtime.system.files import PathLike, replacing
from firebrick.tools.exhaustion import explaining_exhaustion


@explaining_exhaustion()
@exclusive()
def to_mlir(recipe: Recipe, path: PathLike, *, native_float64: bool = False) -> Path:
    """One module for iree-compile, weights included, in which `main` is predict.

    It computes float64 in integer instructions, which iree-compile leaves alone. With
    `native_float64` it uses the CPU's own, and needs --iree-input-demote-f64-to-f32=false.
    """
    _require_plain("to_mlir", recipe)
    with replacing(path) as temporary, temporary.open("w") as file:
        write_mlir(resolved(recipe), file, native_float64=native_float64)
    return Path(path)


@explaining_exhaustion()
@exclusive()
def to_onnx(recipe: Recipe, path: PathLike, *, check: bool = True) -> Path:
    """predict as one ONNX file, whose inputs are named as the model's arguments.

    It refuses what `build` refuses. With `check`, the file must first equal eager torch in ONNX
    Runtime, or VerificationError is raised.
    """
    # ONNX takes a while to import, and the other formats do without it.
    from firebrick.tools.onnx_files.writing import write_onnx

    _require_plain("to_onnx", recipe)
    with replacing(path) as temporary:
        write_onnx(resolved(recipe), temporary, check=check)
    return Path(path)


@explaining_exhaustion()
@exclusive()
def to_safetensors(recipe: Recipe, path: PathLike) -> Path:
    """The model's state_dict. A tied tensor is written under each of its names."""
    _require_recipe("to_safetensors", recipe)
    tensors = tensors_of(resolved(recipe))
    arrays: dict[str, Any] = {
        key: tensors.deferred.get(name) or _array(key, tensors.by_name[name])
        for key, name in tensors.state_keys.items()
    }
    write_tensors(path, arrays, {"format": "pt"})
    return Path(path)


def _array(name: str, tensor: torch.Tensor) -> np.ndarray:
    try:
        if tensor.dtype is not torch.complex128:
            return as_numpy(tensor)
    except TypeError as error:
        raise UnsupportedError(f"Firebrick cannot write {name}: {error}") from error
    raise UnsupportedError(f"{name} is complex128, which safetensors cannot hold.")


def _require_plain(function: str, recipe: Recipe) -> None:
    _require_recipe(function, recipe)
    for setting in ("precision", "quantize"):
        if value := getattr(recipe, setting):
            raise UnsupportedError(f'{function} does not support {setting}="{value}".')


def _require_recipe(function: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise BuildError(f"{function} takes a firebrick.Recipe; got a {type(recipe).__name__}.")
