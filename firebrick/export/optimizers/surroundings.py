"""What else a step can reach: the optimizer's attributes, and settings that are not numbers."""

import copy
import enum
import functools
import gc
import logging
from collections import deque
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from firebrick.export.optimizers.branches import Untraceable

_ATOMS = (str, bytes, int, float, complex, np.generic, type(None), range, enum.Enum, type)
_ATOMS += (torch.dtype, torch.device, torch.Size, logging.Logger, ModuleType)  # type: ignore[assignment]
_FUNCTIONS = (FunctionType, BuiltinFunctionType, functools.partial)
_DEEPEST = 4


class _OutOfReach(Exception):
    pass


class Barred:
    """Takes the place of something that a rule for one parameter cannot use."""

    def __init__(self, name: str) -> None:
        vars(self)["name of the barred"] = name

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(
            f"uses {vars(self)['name of the barred']}, which holds tensors, parameters or another "
            "optimizer. Keep tensors in self.state[p], and settings in the groups"
        )

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = __contains__ = __iter__ = refuse
    __len__ = __call__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __mod__ = __lt__ = __gt__ = refuse
    __le__ = __ge__ = __eq__ = __float__ = refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        given = [*args, *(kw or {}).values()]
        next((x for x in given if type(x) is Barred), Barred("an attribute")).refuse()


def isolated(value: Any, name: str, parameter_ids: set[int]) -> Any:
    """A copy that the step may change. It is Barred if it could tell parameters apart."""

    def copied(value: Any, depth: int) -> Any:
        if type(value) is int and value in parameter_ids:
            raise _OutOfReach
        if any(isinstance(each, torch.optim.Optimizer) for each in _bound_to(value)):
            raise _OutOfReach  # it would read the real counters
        if isinstance(value, _ATOMS + _FUNCTIONS):
            return value
        if depth > _DEEPEST or isinstance(value, torch.Tensor | torch.optim.Optimizer):
            raise _OutOfReach
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copied(value.__self__, depth + 1))
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, dict):
            result = copy.copy(value)
            result.update({copied(k, depth + 1): copied(v, depth + 1) for k, v in value.items()})
            return result
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [copied(each, depth + 1) for each in value]
            return type(value)(items) if type(value) in (list, tuple) else copy.copy(value)
        if not hasattr(value, "__dict__"):
            raise _OutOfReach
        result = copy.copy(value)
        vars(result).update(copied(vars(value), depth))
        return result

    try:
        return copied(value, 0)
    except _OutOfReach:
        return Barred(name)


def _bound_to(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [getattr(function.func, "__self__", None), *function.args]
    cells = function.__closure__ if isinstance(function, FunctionType) else None
    return [held for cell in cells or () for held in gc.get_referents(cell)]


def contents(value: Any, depth: int = 0) -> Any:
    """Equal before and after a step unless the step has changed the value."""
    if type(value) is Barred:
        return tuple(vars(value).values())
    if depth > _DEEPEST + 1 or isinstance(value, torch.Tensor):
        return id(value)
    if isinstance(value, _ATOMS + _FUNCTIONS):
        return repr(value)
    if isinstance(value, MethodType):
        is_own = isinstance(value.__self__, torch.optim.Optimizer)
        return id(value.__func__) if is_own else contents(value.__self__, depth + 1)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict):
        return tuple((contents(k, depth + 1), contents(v, depth + 1)) for k, v in value.items())
    if isinstance(value, list | tuple | set | frozenset | deque):
        return tuple(contents(each, depth + 1) for each in value)
    return contents(vars(value), depth) if hasattr(value, "__dict__") else id(value)


class Watched(dict[str, Any]):
    """A dict that adds to `read` each key whose value is taken.

    If it `settles`, it gives out real bools, since a user's step may test one with `is`.
    """

    def __init__(self, values: dict[str, Any], read: set[str], settles: bool = False) -> None:
        super().__init__(values)
        self._read, self._settles = read, settles

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        value = super().__getitem__(key)
        return bool(value) if self._settles and isinstance(value, bool) else value

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self[key] if super().__contains__(key) else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def __iter__(self) -> Any:
        return super().__iter__()  # with this, `**` and `dict` go through __getitem__

    def copy(self) -> dict[str, Any]:
        return {key: self[key] for key in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()
