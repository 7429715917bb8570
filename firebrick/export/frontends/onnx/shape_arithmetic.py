"""Follows a graph's arithmetic on shapes that have free sizes, element by element.

An integer element is an int or a `Size`, and so is a bool, as 0 or 1. A float is a `Formula`.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from firebrick.export.frontends.onnx.table import Op, Reading
from firebrick.export.frontends.onnx.values import Formulas, Value, on_host, value_of
from firebrick.export.symbolic.formulas import Formula, formula, rounded
from firebrick.runtime import sizes

_MOST_ELEMENTS = 64
# The positions of the inputs whose elements these ops only move.
_MOVES = dict.fromkeys(
    (
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
        *("Slice", "Split", "Gather", "GatherElements", "GatherND"),
    ),
    range(1),
)
_MOVES |= {"Concat": range(_MOST_ELEMENTS), "ScatterND": range(0, 3, 2)}
_MOVES |= dict.fromkeys(("Scatter", "ScatterElements"), range(0, 3, 2))


class _UnfollowedError(Exception):
    """No formula is known for the result, so the brick computes it as a tensor."""


def is_less(a: int, b: int) -> int:
    """1 in the calls where `a < b`, and 0 in the others."""
    return sizes.minimum(sizes.maximum(b - a, 0), 1)


def _is_equal(a: int, b: int) -> int:
    return 1 - is_less(a, b) - is_less(b, a)


def _truncated(a: int, b: int) -> int:
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


def _chosen(condition: int, yes: Any, no: Any) -> Any:
    if not sizes.is_free(condition):
        return yes if condition else no
    if isinstance(yes, Formula | float):
        raise _UnfollowedError
    return no + condition * (yes - no)


def _power(a: int, b: int) -> int:
    if sizes.is_free(b) or not 0 <= b < _MOST_ELEMENTS or b % 1:
        raise _UnfollowedError
    return math.prod([a] * int(b))


def _of_all(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *elements: functools.reduce(function, elements)


def _of_floats(name: str) -> Callable[..., Any]:
    return functools.partial(formula, name)


_SHARED = {"Add": "add", "Sub": "sub", "Mul": "mul", "Neg": "neg", "Abs": "abs"}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{kind: getattr(operator, name) for kind, name in _SHARED.items()},
    "Div": _truncated,
    "Mod": operator.mod,
    "Pow": _power,
    "Min": _of_all(sizes.minimum),
    "Max": _of_all(sizes.maximum),
    "Equal": _is_equal,
    "Less": is_less,
    "Greater": lambda a, b: is_less(b, a),
    "LessOrEqual": lambda a, b: 1 - is_less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - is_less(a, b),
    "Not": lambda a: 1 - a,
    "And": sizes.minimum,
    "Or": sizes.maximum,
    "Xor": lambda a, b: abs(a - b),
    "Where": _chosen,
    "Clip": lambda x, low=None, high=None: sizes.minimum(
        (raised := x if low is None else sizes.maximum(x, low)), raised if high is None else high
    ),
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{kind: _of_floats(name) for kind, name in _SHARED.items()},
    "Div": _of_floats("truediv"),
    "Sqrt": _of_floats("sqrt"),
    "Reciprocal": lambda a: formula("truediv", 1.0, a),
    "Floor": lambda a: formula("float", _whole("floor", a)),
    "Ceil": lambda a: formula("float", _whole("ceil", a)),
    "Round": lambda a: formula("float", _whole("rint", a)),
}
_REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}


def followed(
    kind: str, op: Op, keywords: Mapping[str, Any], inputs: Sequence[Value | None]
) -> list[Value] | None:
    """The results of an op on free sizes and small constants. None for any other op."""
    read = [x for at, x in enumerate(inputs) if x and op.reading(at) is not Reading.TYPE]
    if not any(isinstance(x, Formulas) for x in read) or not all(map(_is_small_and_known, read)):
        return None
    try:
        if kind in _MOVES and keywords.get("reduction", "none") == "none":
            return _moved(_MOVES[kind], op, keywords, inputs)
        return [_computed(kind, op, keywords, inputs)]
    except (_UnfollowedError, sizes.UndecidedError, ZeroDivisionError):
        return None


def selected(condition: Value, yes: Value, no: Value) -> Value | None:
    """One of two values that have the same shape, as formulas. None if they have none."""
    if not all(map(_is_small_and_known, (condition, yes, no))) or yes.content.is_floating_point():
        return None
    chosen = functools.partial(_chosen, condition.elements().item())
    return value_of(_each(chosen, yes.elements(), no.elements()), yes.content.dtype)


def _is_small_and_known(x: Value) -> bool:
    is_known = isinstance(x, Formulas) or (not x.sources and isinstance(x.content, torch.Tensor))
    return is_known and x.content.numel() <= _MOST_ELEMENTS


def _moved(
    moving: range, op: Op, keywords: Mapping[str, Any], inputs: Sequence[Any]
) -> list[Value]:
    """Runs the op on the elements' numbers."""
    pool: list[Any] = []
    arguments = []
    with on_host():
        for at, x in enumerate(inputs):
            if at in moving:
                arguments.append(len(pool) + torch.arange(x.content.numel()).view(x.content.shape))
                pool += list(x.elements().flat)
            elif isinstance(x, Formulas):
                raise _UnfollowedError
            else:
                arguments.append(
                    x and (x.numbers() if op.reading(at) is Reading.LIST else x.content)
                )
        results = op.function(*arguments, **keywords)
        numbers = [x.numpy() for x in (results if isinstance(results, tuple) else [results])]
    return [value_of(_each(pool.__getitem__, x), inputs[0].content.dtype) for x in numbers]


def _computed(kind: str, op: Op, keywords: Mapping[str, Any], inputs: Sequence[Any]) -> Value:
    first = inputs[0]
    if kind in ("Cast", "CastLike"):
        with on_host():
            dtype = op.function(*(x.content for x in inputs), **keywords).dtype
        return _stored(_each(functools.partial(_cast, dtype), first.elements()), dtype)
    table = _ON_FLOATS if first.content.is_floating_point() else _ON_INTEGERS
    if kind in _REDUCTIONS and table is _ON_INTEGERS and first.content.ndim == 1:
        axes = keywords.get("axes") or (inputs[1].numbers() if inputs[1:] else [])
        if not axes and keywords.get("noop_with_empty_axes"):
            return first
        total = functools.reduce(table[_REDUCTIONS[kind]], first.elements())
        return _stored(np.full([1] * keywords["keepdims"], total, object), first.content.dtype)
    is_fmod = keywords.get("fmod") and any(
        sizes.limits(n)[0] < 0 for x in inputs for n in x.elements().flat
    )
    if kind not in table or is_fmod:
        raise _UnfollowedError
    is_test = kind.startswith(("Equal", "Less", "Greater"))
    dtype = torch.bool if is_test else inputs[kind == "Where"].content.dtype
    return _stored(_each(table[kind], *(x and x.elements() for x in inputs)), dtype)


def _each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """Applies it elementwise. numpy's own loops would ask a `Size` for its value."""
    together = np.broadcast_arrays(*(np.asarray(array, object) for array in arrays))
    result = np.empty(together[0].shape, object)
    for place in np.ndindex(result.shape):
        result[place] = function(*(array[place] for array in together))
    return result


def _cast(dtype: torch.dtype, element: Any) -> Any:
    is_float = isinstance(element, Formula | float)
    if dtype.is_floating_point:
        return element if is_float else formula("float", element)
    if dtype is not torch.bool:
        return _whole("trunc", element) if is_float else element
    if is_float:
        raise _UnfollowedError
    return 1 - _is_equal(element, 0)


def _whole(rounding: str, element: Any) -> int:
    if not isinstance(element, Formula):
        if not math.isfinite(element):
            raise _UnfollowedError
        return int(getattr(np, rounding)(element))
    if element.function == "float":
        return element.operands[0]
    if (size := rounded(rounding, element)) is None:
        raise _UnfollowedError
    return size


def in_float32(element: Any) -> Any:
    """Rounded as a float32 op's result is, which may change the size that it is cut down to."""
    is_whole = isinstance(element, Formula) and element.function == "float"
    if is_whole and max(map(abs, sizes.limits(element.operands[0]))) <= 1 << 24:
        return element
    return formula("float32", element)


def _stored(elements: np.ndarray, dtype: torch.dtype) -> Value:
    if dtype is torch.float32:
        elements = _each(in_float32, elements)
    elif not dtype.is_floating_point and dtype is not torch.bool:
        ends = [end for element in elements.flat for end in sizes.limits(element)]
        if not all(torch.iinfo(dtype).min <= end <= torch.iinfo(dtype).max for end in ends):
            raise _UnfollowedError
    return value_of(elements, dtype)
