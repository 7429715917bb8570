"""Nested arguments and results, described in JSON.

A tree is {"array": index}, {"constant": value}, {"tuple": [trees]}, {"list": [trees]}, or
{"dict" | "record" | "namedtuple": [[key, tree], ...]}.
"""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from firebrick.runtime.errors import ArgumentError
from firebrick.runtime.manifest import Tree


class Record(dict[str, Any]):
    """Stands for a dataclass or a similar object: its fields are both keys and attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"no field {name!r}; the fields are {list(self)}")
        return self[name]


def assemble(tree: Tree, arrays: Sequence[Any]) -> Any:
    """The value that a tree describes."""
    ((kind, content),) = tree.items()
    if kind == "array":
        return arrays[content]
    if kind == "constant":
        return content
    if kind in ("tuple", "list"):
        items = [assemble(child, arrays) for child in content]
        return tuple(items) if kind == "tuple" else items
    fields = {key: assemble(child, arrays) for key, child in content}
    if kind == "namedtuple":
        return _namedtuple(tuple(fields))(*fields.values())
    return Record(fields) if kind == "record" else fields


def collect(tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    """Append the arrays of a value that must nest as the tree does."""
    ((kind, content),) = tree.items()
    if kind == "array":
        leaves.append(value)
    elif kind == "constant":
        if not _same_constant(value, content):
            raise ArgumentError(
                f"{path} is {value!r}; this brick has {path} fixed at {content!r}. "
                "Only arrays and floats can change between calls."
            )
    elif kind in ("tuple", "list") or (kind == "namedtuple" and isinstance(value, tuple | list)):
        children = [child for _, child in content] if kind == "namedtuple" else content
        if not isinstance(value, tuple | list) or len(value) != len(children):
            found = f"{len(value)} items" if isinstance(value, tuple | list) else _kind(value)
            raise ArgumentError(f"{path} is {found}; this brick takes {len(children)} items.")
        for index, (child, item) in enumerate(zip(children, value, strict=True)):
            collect(child, item, f"{path}[{index}]", leaves)
    else:
        keys = [key for key, _ in content]
        if kind == "record" and not isinstance(value, Mapping):
            value = {key: getattr(value, key) for key in keys if hasattr(value, key)}
        if not isinstance(value, Mapping) or value.keys() != set(keys):
            found = (
                f"has keys {list(value)}" if isinstance(value, Mapping) else f"is {_kind(value)}"
            )
            raise ArgumentError(f"{path} {found}; this brick takes the keys {keys}.")
        for key, child in content:
            collect(child, value[key], f"{path}.{key}", leaves)


def _same_constant(value: Any, constant: Any) -> bool:
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        value = value.item()
    return isinstance(value, str | int | float | None) and value == constant


def _kind(value: Any) -> str:
    return f"a {type(value).__name__}"


@cache
def _namedtuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Result", fields, rename=True)
