"""Checks JSON against the TypedDicts that describe it."""

from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints, is_typeddict

MAX_INTEGER = 2**63 - 1


class MisfitError(ValueError):
    """A value does not fit its type. Each enclosing container adds its key to `path`."""

    def __init__(self, problem: str, *path: Any) -> None:
        super().__init__()
        self.problem, self.path = problem, path

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'it'} {self.problem}"[:300]


def conform(value: Any, kind: Any) -> None:
    """Raise MisfitError unless `value` has the type `kind`.

    An integer must be from 0 to 2**63 - 1. Unknown keys are ignored, since a later release may have
    added them.
    """
    _checker(kind)(value)


@cache
def _checker(kind: Any) -> Callable[[Any], None]:
    origin, arguments = get_origin(kind), get_args(kind)
    hints = get_type_hints(kind) if is_typeddict(kind) else {}

    def record(value: Any) -> None:
        _expect(value, dict)
        for key in kind.__required_keys__ - value.keys():
            raise MisfitError("is missing", key)
        for key in hints.keys() & value.keys():
            _inside(key, value[key], _checker(hints[key]))

    def collection(value: Any) -> None:
        _expect(value, origin)
        check = _checker(arguments[-1])
        for key, item in value.items() if origin is dict else enumerate(value):
            _inside(key, item, check)

    def fixed(value: Any) -> None:
        if type(value) is not list or len(value) != len(arguments):
            raise MisfitError(f"is not a list of {len(arguments)}")
        for key, (item, each) in enumerate(zip(value, arguments, strict=True)):
            _inside(key, item, _checker(each))

    def either(value: Any) -> None:
        conform(value, type(value) if type(value) in arguments else arguments[0])

    def plain(value: Any) -> None:
        if kind is not Any and not (kind is float and type(value) is int):
            _expect(value, kind)
        if type(value) is int and kind is not Any and not 0 <= value <= MAX_INTEGER:
            raise MisfitError("is not from 0 to 2**63 - 1")

    by_origin = {list: collection, dict: collection, tuple: fixed, Union: either, UnionType: either}
    return record if hints else by_origin.get(origin, plain)


def _inside(key: Any, value: Any, check: Callable[[Any], None]) -> None:
    try:
        check(value)
    except MisfitError as error:
        error.path = key, *error.path
        raise


def _expect(value: Any, kind: Any) -> None:
    if type(value) is not kind:
        found = "null" if type(value) is NoneType else f"a {type(value).__name__}"
        raise MisfitError(f"is {found}, not a {kind.__name__}")
