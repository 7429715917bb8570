"""Stands for a hyperparameter, a counter or the result of `item()` while a step is traced.

The `Number` of a float argument records through fake tensors, which is too slow for a step that
runs once for each of its paths.
"""

import builtins
import dis
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from itertools import pairwise
from types import CodeType
from typing import Any

import numpy as np
import torch

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.branches import RUN, NeedsValue
from firebrick.export.optimizers.expressions import Expression
from firebrick.export.source_location import is_model_code
from firebrick.export.torch_compat import aten

_PLAIN = (bool, int, float, np.integer, np.floating, np.bool_)
_POWER, _REMAINDER = aten.pow.Tensor_Tensor, aten.remainder.Tensor
_FLOOR_DIVIDE = aten.floor_divide.default


def kind_of(number: Any) -> type:
    """bool, int or float."""
    if isinstance(number, bool | np.bool_):
        return bool
    return int if isinstance(number, int | np.integer) else float


def expression_of(number: Any) -> Expression:
    return number.value if type(number) is Symbol else ex.constant(kind_of(number)(number))


def _wide(number: Any) -> Expression:
    return ex.cast(expression_of(number), torch.float64)


def _fails_if(condition: Expression, error: type[Exception] = ValueError) -> None:
    """Python's arithmetic would raise. That is a branch only if the step may catch it."""
    run, frame = RUN.get(), sys._getframe(1)
    while frame.f_back and frame is not run.outermost and not _catches(frame.f_code):
        frame = frame.f_back
    if frame is not run.outermost:
        if run.decide(condition):
            raise error
    elif condition.is_scalar:
        run.fails = ex.either(run.fails, condition)


@cache
def _catches(code: CodeType) -> bool:
    """Whether it is a function of the user's with a `try`."""
    if not is_model_code(code.co_filename):
        return False
    names = (each.opname for each in dis.get_instructions(code))
    return any(a == "PUSH_EXC_INFO" and b != "WITH_EXCEPT_START" for a, b in pairwise(names))


def _arithmetic(op: Any, left: Any, right: Any) -> "Symbol":
    a, b = _wide(left), _wide(right)
    if op in (ex.DIV, _FLOOR_DIVIDE, _REMAINDER) and (b.op is not ex.CONSTANT or b is ex.ZERO):
        _fails_if(ex.compare("==", b, ex.ZERO), ZeroDivisionError)
    is_float = op is ex.DIV or float in (kind_of(left), kind_of(right))
    is_float |= op is _POWER and not (b.op is ex.CONSTANT and b.args[0] >= 0)
    if op is _POWER and b is ex.constant(0.5):
        return Symbol(ex.pointwise(aten.sqrt.default, a), float)
    return Symbol(ex.pointwise(op, a, b), float if is_float else int)


def _operators(op: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(self: "Symbol", other: Any) -> Any:
        return _arithmetic(op, self, other) if isinstance(other, _PLAIN) else NotImplemented

    def reflected(self: "Symbol", other: Any) -> Any:
        return _arithmetic(op, other, self) if isinstance(other, _PLAIN) else NotImplemented

    return forward, reflected


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, _PLAIN):
            return NotImplemented
        return Symbol(ex.compare(symbol, _wide(self), _wide(other)), bool)

    return method


def _logical(join: Callable[..., Expression]) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, _PLAIN):
            return NotImplemented
        if self.kind is not bool or kind_of(other) is not bool:
            raise NeedsValue(map(expression_of, (self, other)))
        return Symbol(join(*(ex.cast(expression_of(x), torch.bool) for x in (self, other))), bool)

    return method


def _unary(op: Any, kind: type | None = None) -> Callable[..., Any]:
    return lambda self: Symbol(ex.pointwise(op, _wide(self)), kind or self.kind)


class Symbol:
    __slots__ = ("kind", "value")
    __array_priority__ = 1000  # numpy's scalars then leave arithmetic to this class

    def __init__(self, value: Expression, kind: type) -> None:
        self.value, self.kind = value, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance. A real subclass of float would hand its value to any C function."""
        return self.kind

    __add__, __radd__ = _operators(ex.ADD)
    __sub__, __rsub__ = _operators(ex.SUB)
    __mul__, __rmul__ = _operators(ex.MUL)
    __truediv__, __rtruediv__ = _operators(ex.DIV)
    __floordiv__, __rfloordiv__ = _operators(_FLOOR_DIVIDE)
    __mod__, __rmod__ = _operators(_REMAINDER)
    __pow__, __rpow__ = _operators(_POWER)
    __and__ = __rand__ = _logical(ex.both)
    __or__ = __ror__ = _logical(ex.either)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))
    __neg__, __abs__ = _unary(aten.neg.default), _unary(aten.abs.default)
    __floor__, __ceil__ = _unary(aten.floor.default, int), _unary(aten.ceil.default, int)
    __trunc__ = _unary(aten.trunc.default, int)

    def __round__(self, digits: int | None = None) -> "Symbol":
        if digits is not None:
            raise NeedsValue([self.value])
        return Symbol(ex.pointwise(aten.round.default, _wide(self)), int)

    def __bool__(self) -> bool:
        return RUN.get().decide(ex.cast(self.value, torch.bool))

    def __float__(self) -> Any:
        if self.value.op is ex.CONSTANT:
            return float(self.value.args[0])
        raise NeedsValue([self.value])

    def __int__(self) -> int:
        return int(bool(self) if self.kind is bool else float(self))

    def __hash__(self) -> int:
        return hash(bool(self) if self.kind is bool else float(self))

    def __pos__(self, memo: Any = None) -> "Symbol":
        return self

    __copy__ = __deepcopy__ = __pos__

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return "<a number>"

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        """With this, torch's functions accept a Symbol. The tracer's mode then takes the call."""
        return NotImplemented


def as_symbol(value: Any) -> Any:
    """A traced tensor of one element as a number. Anything else is returned as it is."""
    return value.item() if isinstance(value, torch.Tensor) else value


def _math(name: str) -> Callable[..., Any]:
    plain, op = getattr(math, name), getattr(aten, name).default

    def function(x: Any, /, *base: Any) -> Any:
        x, *rest = map(as_symbol, (x, *base))
        if Symbol not in map(type, (x, *rest)):
            return plain(x, *rest)
        if rest:
            return function(x) / function(*rest)
        if name.startswith("is"):
            return Symbol(ex.pointwise(op, _wide(x), dtype=torch.bool), bool)
        if name == "sqrt":
            _fails_if(ex.compare("<", _wide(x), ex.ZERO))
        elif name.startswith("log"):
            _fails_if(ex.compare("<=", _wide(x), ex.constant(-1 if name == "log1p" else 0)))
        return Symbol(ex.pointwise(op, _wide(x)), float)

    return function


def _extreme(plain: Callable[..., Any], beats: str) -> Callable[..., Any]:
    """`min` or `max`, as a selection. Python's own would branch, and so double the paths."""

    def better(best: Any, other: Any) -> Symbol:
        a, b = _wide(other), _wide(best)
        kind = float if float in (kind_of(best), kind_of(other)) else int
        return Symbol(ex.where(ex.compare(beats, a, b), a, b), kind)

    def extreme(*args: Any, **options: Any) -> Any:
        if options or Symbol not in map(type, args) or not all(isinstance(x, _PLAIN) for x in args):
            return plain(*args, **options)
        return reduce(better, args)

    return extreme


def _power(x: Any, y: Any, /, plain: Callable[..., float] = math.pow) -> Any:
    x, y = as_symbol(x), as_symbol(y)
    return as_float(x) ** as_float(y) if Symbol in (type(x), type(y)) else plain(x, y)


def as_float(*args: Any) -> Any:
    args = tuple(map(as_symbol, args))
    return Symbol(_wide(args[0]), float) if Symbol in map(type, args) else float(*args)


def _as_int(*args: Any, **kwargs: Any) -> Any:
    args = tuple(map(as_symbol, args))
    return math.trunc(args[0]) if Symbol in map(type, args) else int(*args, **kwargs)


def _type(*args: Any, **kwargs: Any) -> Any:
    return args[0].kind if type(args[0]) is Symbol else type(*args, **kwargs)


_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh")
_MATH = {name: _math(name) for name in (*_FUNCTIONS, "atan", "erf", "isnan", "isinf", "isfinite")}
_MATH |= {"pow": _power}
_BY_ORIGINAL = {id(getattr(math, name)): function for name, function in _MATH.items()}
_BUILTINS = {"min": _extreme(min, "<"), "max": _extreme(max, ">")}
CONVERSIONS = {"float": as_float, "int": _as_int, "type": _type}

# numpy's functions call these methods of an object.
for _name in _FUNCTIONS:
    setattr(Symbol, _name, _MATH[_name])
# torch's parser tries this on any argument, so it is asked for only where nothing else fits.
Symbol.__index__ = Symbol.__int__  # type: ignore[attr-defined]


@contextmanager
def taking_symbols(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Lets `min`, `max` and `math` take Symbols. `namespaces` may have imported from `math`."""
    changes: list[tuple[dict[str, Any], Any]] = [(vars(builtins), _BUILTINS), (vars(math), _MATH)]
    for names in namespaces:
        aliases = {k: _BY_ORIGINAL[id(v)] for k, v in names.items() if id(v) in _BY_ORIGINAL}
        changes.append((names, aliases))
    with ExitStack() as stack:
        for names, new in changes:
            stack.callback(names.update, {name: names[name] for name in new})
            names.update(new)
        yield
