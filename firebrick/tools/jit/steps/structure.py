"""Splits a step's arguments and results into their leaves, and a key that says how they nest."""

import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from firebrick.export.python_state.places import SCALARS

_LEAVES = {Tensor, nn.Parameter, *SCALARS}
_MAPPINGS = (dict, OrderedDict)


def flatten(value: Any, leaves: list[Any]) -> Hashable:
    """Appends the leaves. An object is one, unless it is a record of tensors such as a batch."""
    kind: Any = type(value)
    if kind not in _LEAVES:
        if kind is list or issubclass(kind, tuple):
            return kind, None, tuple([flatten(item, leaves) for item in value])
        if (fields := value if kind in _MAPPINGS else _fields(value)) is not None:
            return kind, tuple(fields), tuple([flatten(item, leaves) for item in fields.values()])
    leaves.append(value)
    return None


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is None:
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    fields = dict(zip(keys, items, strict=True))
    if issubclass(kind, dict | UserDict):
        return kind(**fields) if hasattr(kind, "__dataclass_fields__") else kind(fields)
    record = object.__new__(kind)
    for key, item in fields.items():
        object.__setattr__(record, key, item)
    return record


def leaves_of(value: Any) -> list[Any]:
    flatten(value, leaves := list[Any]())
    return leaves


def is_batch(leaf: Any) -> bool:
    """Whether it is data for one call. A tensor that is trained is part of the state."""
    return isinstance(leaf, Tensor) and not leaf.requires_grad and type(leaf) is not nn.Parameter


def _fields(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, UserDict) or (issubclass(kind, dict) and dataclasses.is_dataclass(kind)):
        fields = dict(value)
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        fields = getattr(value, "__dict__", None) or {name: getattr(value, name) for name in names}
    else:
        return None
    is_data = not any(isinstance(item, nn.Module) for item in fields.values())
    return fields if is_data and any(isinstance(x, Tensor) for x in fields.values()) else None
