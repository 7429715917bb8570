"""Lets `len`, `min`, `max`, `divmod`, `format` and the functions of `math` take free sizes.

Python's own would ask for a plain number, or compare. On anything else these are the originals.
"""

import builtins
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch

from firebrick.export.source_location import is_model_code
from firebrick.export.symbolic import questions
from firebrick.export.symbolic.formulas import MATH, formula
from firebrick.export.symbolic.nodes import SYMBOLIC, size_of, symbolic
from firebrick.export.torch_compat import FakeTensor

_SYMBOLIC = frozenset(SYMBOLIC)
_NUMBERS = _SYMBOLIC | {int, float}
_LEAST = {"sqrt": ("le", 0), "log": ("lt", 0), "log2": ("lt", 0), "log10": ("lt", 0)}
_LEAST |= {"log1p": ("lt", -1)}
_plain_len, _plain_pow = len, math.pow


def _len(sized: Any, /) -> Any:
    return sized.shape[0] if type(sized) is FakeTensor and sized.ndim else _plain_len(sized)


def _extreme(plain: Callable[..., Any], of_two: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        if "key" in options:
            return plain(*args, **options)
        if _plain_len(args) == 1:
            values = tuple(args[0])
            args = (values,)
        else:
            values = args
        if _SYMBOLIC.isdisjoint(map(type, values)) or not _NUMBERS.issuperset(map(type, values)):
            return plain(*args, **options)
        return reduce(of_two, values)

    return extreme


def _math(name: str) -> Callable[..., Any]:
    plain = getattr(math, name)

    def function(x: Any, /, *base: Any) -> Any:
        if _SYMBOLIC.isdisjoint(map(type, (x, *base))):
            return plain(x, *base)
        if base:
            return function(x) / function(*base)
        if name in _LEAST and not questions.require(formula(*_LEAST[name], size_of(x))):
            raise ValueError("math domain error")
        return symbolic(formula(name, size_of(torch.sym_float(x))), float)

    return function


def _pow(x: Any, y: Any, /) -> Any:
    if _SYMBOLIC.isdisjoint((type(x), type(y))):
        return _plain_pow(x, y)
    return torch.sym_float(x) ** torch.sym_float(y)


def _isinstance(value: Any, kinds: Any, /) -> bool:
    is_symbolic = type(value) in _SYMBOLIC
    return isinstance(value, kinds) or (is_symbolic and issubclass(value.node.pytype, kinds))


_BUILTINS = {"len": _len, "min": _extreme(min, torch.sym_min), "max": _extreme(max, torch.sym_max)}
_MATH = {name: _math(name) for name in MATH} | {"pow": _pow}
# numpy's functions call these methods of an object.
_METHODS = {name: _MATH[name] for name in MATH} | {
    "__format__": lambda self, specification: repr(self),
    "__divmod__": lambda a, b: (a // b, a % b),
    "__rdivmod__": lambda b, a: (a // b, a % b),
}
_BY_ORIGINAL = {id(getattr(math, name)): function for name, function in _MATH.items()}


@contextmanager
def symbolic_len() -> Iterator[None]:
    """Only `len`, which also suits the sizes of torch's own exporter."""
    with ExitStack() as stack:
        stack.callback(setattr, builtins, "len", builtins.len)
        builtins.len = _len
        yield


@contextmanager
def taking_free_sizes(namespaces: Iterable[dict[str, Any]] = ()) -> Iterator[None]:
    """`namespaces` are the globals of the model's modules.

    They may have done `from math import sqrt`, and to their `isinstance` a free size is an int.
    """
    changes: list[tuple[dict[str, Any], Any]] = [(vars(builtins), _BUILTINS), (vars(math), _MATH)]
    for names in (each for each in namespaces if is_model_code(each.get("__file__") or "")):
        aliases = {k: _BY_ORIGINAL[id(v)] for k, v in names.items() if id(v) in _BY_ORIGINAL}
        changes.append((names, aliases | {"isinstance": names.get("isinstance", _isinstance)}))
    with ExitStack() as stack:
        for kind in () if hasattr(torch.SymInt, "sqrt") else (torch.SymInt, torch.SymFloat):
            for name in _METHODS.keys() - vars(kind).keys():
                setattr(kind, name, _METHODS[name])
                stack.callback(delattr, kind, name)
        for names, new in changes:
            for name, function in new.items():
                if name in names:
                    stack.callback(names.__setitem__, name, names[name])
                else:
                    stack.callback(names.pop, name)
                names[name] = function
        yield
