"""A model's settings, and the checks on those that a user overrides."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, TypeAlias, Union, get_args, get_origin

from firebrick.runtime.errors import InputError

Count: TypeAlias = Annotated[int, "or zero"]
"""A plain `int` option is at least 1."""
Share: TypeAlias = Annotated[float, "below one"]
"""A plain `float` option is finite and at least 0."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What every model has. Each family, and then each model, adds its own."""

    batch_size: int
    lr: float = 1e-3
    weight_decay: float = 0.01
    clip_norm: float | None = 1.0
    free_sizes: bool = True  # False builds for exactly the sizes that are otherwise bounds

    def overridden(self, model: str, changes: Mapping[str, Any]) -> Self:
        kinds = {field.name: field.type for field in dataclasses.fields(self)}
        for name, value in changes.items():
            if name not in kinds:
                raise InputError(f"{model} has no option {name}; it has {', '.join(kinds)}.")
            if not _fits(value, kinds[name]):
                raise InputError(f"{model}'s {name} is {value!r}; it must be {_say(kinds[name])}.")
        return dataclasses.replace(self, **{name: _plain(v) for name, v in changes.items()})


def require(condition: bool, message: str) -> None:
    """For options that are each valid, and do not go together."""
    if not condition:
        raise InputError(message)


def split_evenly(whole: int, parts: int, what: str = "heads") -> int:
    require(
        whole >= parts and whole % parts == 0,
        f"{whole} does not divide by {parts}; choose the width and the {what} so that it does.",
    )
    return whole // parts


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_fits(value, each) for each in arguments)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin is Mapping or kind is str:
        return isinstance(value, origin or kind)
    if origin is tuple:
        return isinstance(value, tuple | list) and all(_fits(v, arguments[0]) for v in value)
    if kind in (bool, NoneType) or isinstance(value, bool):
        return type(value) is kind
    if kind in (int, Count):
        return isinstance(value, numbers.Integral) and int(value) >= (kind is int)
    limit = 1 if kind == Share else math.inf
    return isinstance(value, numbers.Real) and 0 <= float(value) < limit


def _say(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return ", or ".join(map(_say, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        return f"a list, each item {_say(arguments[0])}"
    words: dict[Any, str] = {
        Mapping[str, Any]: "a dict",
        str: "a string",
        bool: "True or False",
        NoneType: "None",
        int: "an integer from 1 up",
        Count: "an integer from 0 up",
        float: "a number from 0 up",
        Share: "a number from 0 to below 1",
    }
    return words[kind]


def _plain(value: Any) -> Any:
    """Some options are saved as JSON, which takes no numpy numbers."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
