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
from firebrick.tools.narrowing import narrowing


@explaining_exhaustion()
@exclusive()
def to_mlir(recipe: Recipe, path: PathLike, *, native_float64: bool = False) -> Path:
    """Writes a recipe as one MLIR module for iree-compile, with its weights.

    `main` is predict. Methods are `method.NAME`, and each objective has `gradients.NAME`.
    Free axes are dynamic.

    Args:
        recipe: What to export. Its model is left unchanged.
        path: The file to write. It is left as it was if anything fails.
        native_float64: Compute float64 with the CPU's own instructions, for which iree-compile
            needs --iree-input-demote-f64-to-f32=false. By default integer instructions compute it,
            which is slower and needs no flag.

    Returns:
        `path`, as a Path.

    Raises:
        UnsupportedError: `build` would refuse the recipe, or it has precision, quantize or privacy.
        BuildError: `recipe` is not a valid Recipe.
        FileError: `path` cannot be written.
    """
    _require_plain("to_mlir", recipe)

    def attempt(recipe: Recipe) -> None:
        with replacing(path) as temporary, temporary.open("w") as file:
            write_mlir(recipe, file, native_float64=native_float64)

    narrowing(attempt, resolved(recipe))
    return Path(path)


@explaining_exhaustion()
@exclusive()
def to_onnx(recipe: Recipe, path: PathLike, *, check: bool = True) -> Path:
    """Writes a recipe's predict as one ONNX file, whose inputs are named as the model's arguments.

    Its free sizes, and its `batch_axis`, become named dynamic axes.

    Args:
        recipe: What to export. Its model is left unchanged.
        path: The file to write. It is left as it was if anything fails.
        check: Whether the file must equal eager torch in ONNX Runtime before it is written.

    Returns:
        `path`, as a Path.

    Raises:
        UnsupportedError: `build` would refuse the recipe, it has precision or quantize, or torch's
            exporter fixes a size that it declares free.
        VerificationError: The file's results differ from eager's.
        BuildError: `recipe` is not a valid Recipe.
        FileError: `path` cannot be written.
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
