"""From the name of a source, as the command line takes it, to its recipe."""

import importlib
import importlib.util
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from firebrick import models
from firebrick.export.recipe import Recipe
from firebrick.runtime.errors import FirebrickError, InputError
from firebrick.tools.blame import users_lines

FORMS = "file.py:function, package.module:function, zoo:NAME, hf:REPO, model.pt2 or model.onnx"


def load_recipe(source: str, /, **options: Any) -> Recipe:
    """Returns the recipe that `source` names.

    Random generators are seeded first, so that build and verify see the same weights. `options` go
    to the recipe function of any source but a Python function.
    """
    _seed(1)
    if source.startswith("zoo:"):
        return models.recipe(source.removeprefix("zoo:"), **options)
    # Each of these takes long to import, and may not be installed.
    if source.startswith("hf:"):
        from firebrick.export.frontends.huggingface import recipes

        return recipes.from_huggingface(os.path.expanduser(source.removeprefix("hf:")), **options)
    if source.endswith(".onnx"):
        from firebrick.export.frontends import onnx

        return onnx.recipe(source, **options)
    if source.endswith(".pt2"):
        from firebrick.export.frontends import pt2

        return pt2.recipe(source, **options)
    return _function_recipe(source)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _function_recipe(source: str) -> Recipe:
    place, _, name = source.rpartition(":")
    is_module = all(part.isidentifier() for part in place.split("."))
    if not name.isidentifier() or not (place.endswith(".py") or is_module):
        raise InputError(f"{source!r} is not a source; write {FORMS}.")
    _make_importable(Path.cwd())
    with _running(source):
        module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    if not callable(function := getattr(module, name, None)):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise InputError(
            f"{place} has no function {name}; it defines {', '.join(defined) or 'none'}. "
            "Name a function that takes no arguments and returns a firebrick.Recipe."
        )
    # Seed again, since a module that was already imported has drawn nothing this time. With the
    # same seed, layers made at import and in the function would start out equal.
    _seed(0)
    with _running(source):
        recipe = function()
    if not isinstance(recipe, Recipe):
        raise InputError(
            f"{source} returned a {type(recipe).__name__}; it must return a firebrick.Recipe."
        )
    return recipe


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    _make_importable(path.resolve().parent)
    # A file called random.py must not replace the module of that name.
    name = f"_source_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"There is no module {error.name}, installed or in this folder. A source is {FORMS}."
        ) from error


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


@contextmanager
def _running(source: str) -> Iterator[None]:
    """A fault in the source is bad input, reported with the user's own line."""
    try:
        yield
    except FirebrickError:
        raise
    except (Exception, SystemExit) as error:
        where = users_lines(error)
        raise InputError(f"{source} raised {type(error).__name__}: {error}{where}") from error
