"""Arguments that several verbs share."""

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from firebrick.runtime.errors import needs_build_extra

if TYPE_CHECKING:
    from firebrick.export.recipe import Recipe

DATA_HELP = (
    ".npz, .npy or .safetensors files, keyed by argument name; "
    "or NAME=FILE.npy, NAME=FILE.npz:KEY or NAME=NUMBER"
)
SOURCE_HELP = "file.py:function or package.module:function, which returns a Recipe"


def at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"got {text}; it must be finite and at least {least}")
        return value

    parse.__name__ = kind.__name__  # argparse puts it in its message
    return parse


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="default: all cores")


def add_source_options(parser: argparse.ArgumentParser) -> None:
    pass


def source_files(source: str) -> list[str]:
    """The names under which a source may be a file."""
    return [source, source.rpartition(":")[0] or source]


def recipe_of(arguments: argparse.Namespace) -> "Recipe":
    with needs_build_extra("Reading a source"):
        from firebrick.tools.sources import load_recipe

        return load_recipe(arguments.source)
