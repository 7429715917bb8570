"""What stands behind torch's SymInt, SymFloat and SymBool in a trace.

torch's own node holds a sympy expression, and narrows the sizes to suit each question. This one
holds a `Size` or a `Formula`, which is many times faster, and leaves questions to `questions`.
"""

import builtins
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from firebrick.export.symbolic import questions
from firebrick.export.symbolic.formulas import (
    CACHED,
    MATH,
    Formula,
    dims_in,
    formula,
    negated,
    rounded,
    value_at,
)
from firebrick.export.torch_compat import SYMBOL_SOURCES, SymNode, ValueRanges
from firebrick.runtime import sizes
from firebrick.runtime.sizes import Size

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CLASSES = dict(zip((int, float, bool), SYMBOLIC, strict=True))


def size_of(size: Any) -> int:
    """An int or a SymInt, as an int or a `Size`. For a SymFloat or a SymBool, its `Formula`."""
    return size.node.value if isinstance(size, SYMBOLIC) else size


def shape_of(shape: Iterable[Any]) -> tuple[int, ...]:
    return tuple([size if type(size) is int else size_of(size) for size in shape])


def symint(size: int) -> Any:
    """An int or a `Size`, as an int or a SymInt."""
    return torch.SymInt(_node(size, int)) if isinstance(size, Size) else size


def symbolic(value: Any, kind: type) -> Any:
    """A `Formula` as the SymFloat or SymBool of that `kind`. A plain value stays as it is."""
    return _CLASSES[kind](_node(value, kind)) if isinstance(value, Formula | Size) else value


def is_symbolic(value: Any) -> bool:
    """Whether it has a free size: a number, a tensor's layout, or a tuple or list of those."""
    if isinstance(value, tuple | list):
        return any(map(is_symbolic, value))
    if isinstance(value, torch.Tensor):
        return is_symbolic((*value.shape, *value.stride(), value.storage_offset()))
    return isinstance(value, SYMBOLIC) and value.node.constant is None


def at_call(arguments: Any, call: Sequence[int]) -> Any:
    """Nested arguments, with each symbolic number's value in one call in its place."""

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, SYMBOLIC):
            return leaf
        return leaf.node.pytype(np.asarray(value_at(size_of(leaf), call)).item())

    return fx.node.map_aggregate(arguments, value)


class _Symbol(sympy.Dummy):
    """Some of torch's code looks for symbols, and passes them back."""

    node: "_Node"


class _Environment:
    """The part of a ShapeEnv that torch's functions on symbolic numbers call."""

    def evaluate_sym_node(
        self, node: "_Node", size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        if fallback_value is None or node.constant is not None:
            return node.evaluate()
        return questions.assume(node.value, fallback_value)

    def _maybe_evaluate_static(self, expression: Any, **_: Any) -> Any:
        return None if isinstance(expression, _Symbol) else expression

    def bound_sympy(self, expression: Any) -> Any:
        is_size = isinstance(expression, _Symbol) and expression.node.is_int()
        return (
            ValueRanges(*sizes.limits(expression.node.value)) if is_size else ValueRanges.unknown()
        )

    def is_unbacked_symint(self, symbol: Any) -> bool:
        return False


def _method(kind: type | None, function: Callable[..., Any]) -> Any:
    """A method that applies `function` to the nodes' values. Without a `kind`, it keeps theirs."""

    @lru_cache(CACHED)
    def method(*nodes: "_Node") -> "_Node":
        return _node(function(*(node.value for node in nodes)), kind or nodes[0].pytype)

    return method


def _arithmetic(name: str, on_sizes: Callable[..., Any] | None = None) -> Any:
    def apply(*values: Any) -> Any:
        if all(isinstance(value, int | Size) for value in values):
            return (on_sizes or getattr(operator, name))(*values)
        return formula(name, *values)

    return _method(None, apply)


def _of(kind: type, name: str) -> Any:
    return _method(kind, lambda *values: formula(name, *values))


def _comparison(condition: Callable[[Any, Any], Any]) -> Any:
    """The model gets a plain bool at once, since it may pass that on where torch takes no other."""
    method = _method(bool, condition)

    def compare(a: "_Node", b: "_Node") -> "_Node":
        result = method(a, b)
        if result.constant is None and not _is_called_natively() and questions.model_asks():
            return _node(result.bool_(), bool)
        return result

    return compare


def _is_called_natively() -> bool:
    """Whether the caller, a method of a node, was called by C++."""
    return sys._getframe(2).f_code.co_filename not in SYMBOL_SOURCES


def _rounding(name: str) -> Any:
    def apply(value: Any) -> int:
        if isinstance(value, int | Size):
            return value
        size = rounded(name, value) if isinstance(value, Formula) else None
        return int(questions.fixed_value(formula(name, value))) if size is None else size

    return _method(int, apply)


def _fixed(value: Any) -> Any:
    return questions.fixed_value(value) if isinstance(value, Size | Formula) else value


def _as_float(value: Any) -> Any:
    return formula("float", value)


def _quotient(a: int, b: int) -> int:
    """Unlike a `Size`, it also divides one that can be negative by another."""
    if sizes.limits(b)[0] < 0 < sizes.bound(b):
        questions.require(formula("lt", 0, b))
    if sizes.is_free(b) and sizes.limits(a)[0] < 0:
        whole = -sizes.limits(a)[0]
        return (a + whole * b) // b - whole
    return a // b


def _dividing(method: Any) -> Any:
    def divide(a: "_Node", b: "_Node") -> "_Node":
        questions.check_divisor(formula("eq", b.value, 0))
        return method(a, b)

    return divide


def _bitwise(function: Callable[[int, int], int]) -> Any:
    def apply(a: int, b: int) -> int:
        if function is operator.and_ and isinstance(b, int) and b >= 0 and not b & (b + 1):
            return a % (b + 1)
        return function(_fixed(a), _fixed(b))

    return _method(int, apply)


def _layout_test(order: Callable[[int], Sequence[int] | None], *, dense: bool = True) -> Any:
    """Whether strides rise along the axes in `order`, as they do where no free size is 0 or 1."""

    def method(_: "_Node", shape: Sequence["_Node"], strides: Sequence["_Node"]) -> "_Node":
        steps = [stride.value for stride in strides]
        axes = order(len(shape))
        axes = sorted(range(len(shape)), key=lambda a: strides[a].hint) if axes is None else axes
        holds, reach = len(axes) == len(shape), 1
        for axis in (axis for axis in axes if holds and shape[axis].value != 1):
            holds &= steps[axis] == reach if dense else strides[axis].hint >= sizes.bound(reach)
            reach = steps[axis] * shape[axis].value
        return _node(holds and (dense or steps[1] != 0), bool)

    return method


def _channels_last(rank: int) -> Callable[[int], Sequence[int]]:
    return lambda own: [1, *range(rank - 1, 1, -1), 0] if own == rank else [0] * (own + 1)


class _Node(SymNode):
    """Made by `_node`. torch's C++ and its symbolic numbers call these methods by name."""

    shape_env: Any = _Environment()
    fx_node = None

    def __init__(self, value: Any, kind: type) -> None:
        self.value, self.pytype = value, kind
        self.constant = None if isinstance(value, Size | Formula) else value

    @cached_property
    def expr(self) -> Any:
        if self.constant is not None:
            return sympy.sympify(self.constant)
        symbol = _Symbol("s")
        symbol.node = self
        return symbol

    @cached_property
    def hint(self) -> Any:
        at_bound = {dim.slot: dim.high for dim in dims_in(self.value)}
        return self.pytype(np.asarray(value_at(self.value, at_bound)).item())

    _expr: Any = property(lambda self: self.expr)
    _hint: Any = property(lambda self: self.hint)

    add, sub, mul, neg, abs, pos = map(_arithmetic, ("add", "sub", "mul", "neg", "abs", "pos"))
    mod = _dividing(_arithmetic("mod", lambda a, b: a - _quotient(a, b) * b))
    floordiv = int_floordiv = _dividing(_method(int, _quotient))
    sym_min, _maximum = _arithmetic("minimum", sizes.minimum), _arithmetic("maximum", sizes.maximum)
    pow_by_natural = _method(int, lambda a, b: math.prod([a] * _fixed(b)))
    lshift = _method(int, lambda a, b: a * 2 ** _fixed(b))
    rshift = _method(int, lambda a, b: a // 2 ** _fixed(b))
    bitwise_and, bitwise_or, bitwise_xor = map(
        _bitwise, (operator.and_, operator.or_, operator.xor)
    )

    sym_float = _method(float, _as_float)
    truediv = float_truediv = int_truediv = _dividing(_of(float, "truediv"))
    _power = _of(float, "pow")
    floor, ceil, trunc, _nearest = map(_rounding, ("floor", "ceil", "trunc", "rint"))
    sym_int = trunc
    is_integer = _method(bool, lambda a: formula("eq", a, formula("floor", a)))

    eq = _comparison(lambda a, b: formula("eq", a, b))
    ne = _comparison(lambda a, b: negated(formula("eq", a, b)))
    lt = _comparison(lambda a, b: formula("lt", a, b))
    le = _comparison(lambda a, b: formula("le", a, b))
    gt = _comparison(lambda a, b: formula("lt", b, a))
    ge = _comparison(lambda a, b: formula("le", b, a))
    and_ = sym_and = _of(bool, "and_")
    or_ = sym_or = _of(bool, "or_")
    sym_not = _method(bool, negated)

    is_contiguous = _layout_test(lambda rank: range(rank)[::-1])
    is_channels_last_contiguous_2d = _layout_test(_channels_last(4))
    is_channels_last_contiguous_3d = _layout_test(_channels_last(5))
    is_channels_last_strides_2d = _layout_test(_channels_last(4), dense=False)
    is_channels_last_strides_3d = _layout_test(_channels_last(5), dense=False)
    is_non_overlapping_and_dense = _layout_test(lambda rank: None)

    def sym_max(self, other: Any) -> Any:
        # torch keeps the strides of an empty tensor above 0, which would hide that it is dense.
        may_be_empty = other.constant == 1 and self.is_int() and sizes.limits(self.value)[0] == 0
        if may_be_empty and (
            _is_called_natively() or questions.is_about_layout(questions.asker().f_code.co_filename)
        ):
            return self
        return self._maximum(other)

    def float_pow(self, other: Any) -> Any:
        inverts = formula("lt", other.value, 0)
        questions.check_divisor(formula("and_", inverts, formula("eq", self.value, 0)))
        return self._power(other)

    def sym_sum(self, args: Any) -> Any:
        return reduce(_Node.add, args)

    def sym_ite(self, then_val: Any, else_val: Any) -> Any:
        return then_val if self.bool_() else else_val

    def round(self, ndigits: int | None = None) -> Any:
        if ndigits is None:
            return self._nearest()
        return _node(builtins.round(_fixed(self.value), ndigits), float)

    def wrap_int(self, num: int) -> "_Node":
        return _node(num, int)

    def wrap_float(self, num: float) -> "_Node":
        return _node(num, float)

    def wrap_bool(self, num: bool) -> "_Node":
        return _node(num, bool)

    def evaluate(self, size_oblivious: bool = False) -> Any:
        return self.bool_() if self.is_bool() else _fixed(self.value)

    def bool_(self) -> bool:
        if self.constant is not None:
            return bool(self.constant)
        return questions.answer(self.value if self.is_bool() else self.ne(_node(0, int)).value)

    def guard_bool(self, file: builtins.str, line: int) -> bool:
        return questions.answer(self.value, file) if self.constant is None else self.value

    guard_size_oblivious = guard_bool

    def guard_or_false(self, file: builtins.str, line: int) -> bool:
        return questions.assume(self.value, False) if self.constant is None else self.value

    def guard_or_true(self, file: builtins.str, line: int) -> bool:
        return questions.assume(self.value, True) if self.constant is None else self.value

    def statically_known_true(self, file: builtins.str, line: int) -> bool:
        return self.constant is True

    def expect_true(self, file: builtins.str, line: int) -> bool:
        return questions.require(self.value)

    def maybe_as_int(self) -> Any:
        return self.constant

    maybe_as_float = maybe_as_bool = maybe_as_int

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return self.constant is not None and self.pytype is not float

    def str(self) -> builtins.str:
        return repr(self.value)

    __repr__ = str


for _name in MATH:
    setattr(_Node, f"sym_{_name}", _of(float, _name))


@lru_cache(CACHED, typed=True)
def _node(value: Any, kind: type) -> _Node:
    return _Node(value, kind)
