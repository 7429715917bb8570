"""Rules for ops that work element by element, and for those that make new tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from firebrick.compile.ir.expressions import (
    BOOL,
    FLOAT64,
    INT64,
    Apply,
    Constant,
    Expression,
    apply,
    cast,
)
from firebrick.compile.lowering.context import RULES, Schedule, Type, lowers
from firebrick.compile.lowering.scattering import add_sparse
from firebrick.compile.lowering.values import Array
from firebrick.export.dtypes import numpy_dtype, torch_dtype
from firebrick.export.ops import primitives

aten, prims = torch.ops.aten, torch.ops.prims


def elements(
    schedule: Schedule, shape: tuple[int, ...], dtype: np.dtype, *operands: Any
) -> list[Expression]:
    """Arrays and Python numbers, broadcast and promoted."""
    return [
        cast(schedule.broadcast(operand, shape).element, dtype)
        if isinstance(operand, Array)
        else Constant(operand, dtype)
        for operand in operands
    ]


def _arithmetic(function: str, schedule: Schedule, out: Type, *operands: Any) -> Array:
    return Array(out.shape, apply(function, *elements(schedule, out.shape, out.dtype, *operands)))


def _comparison(function: str, schedule: Schedule, out: Type, *operands: Any) -> Array:
    probes = [
        torch.empty(x.shape, dtype=torch_dtype(x.dtype), device="meta")
        if isinstance(x, Array)
        else x
        for x in operands
    ]
    dtype = numpy_dtype(torch.result_type(probes[0], probes[-1]))
    return Array(out.shape, apply(function, *elements(schedule, out.shape, dtype, *operands)))


def _division(function: str, schedule: Schedule, out: Type, a: Any, b: Any) -> Array:
    if out.dtype.kind != "f" and isinstance(b, Array):
        zero = Array(b.shape, apply("eq", cast(b.element, out.dtype), 0))
        schedule.refuse_where(zero, "An integer is divided by zero")
    elif out.dtype.kind != "f" and b == 0:
        raise NotImplementedError("it divides integers by zero")
    return _arithmetic(function, schedule, out, a, b)


def _register(family: Any, names: str, **renamed: str) -> None:
    for name, function in ({name: name for name in names.split()} | renamed).items():
        for namespace in (aten, prims):
            if hasattr(namespace, name):
                RULES[getattr(namespace, name)] = partial(family, function)


_register(
    _arithmetic,
    """mul pow neg abs maximum minimum copysign floor ceil trunc sqrt rsqrt reciprocal relu
    exp expm1 log log1p tanh sigmoid erf erfc sin cos tan atan atan2 gcd
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift""",
    logical_and="bitwise_and",
    logical_or="bitwise_or",
    logical_xor="bitwise_xor",
    logical_not="bitwise_not",
    shift_left="bitwise_left_shift",
    shift_right_arithmetic="bitwise_right_shift",
    __lshift__="bitwise_left_shift",
    __rshift__="bitwise_right_shift",
)
_register(_comparison, "eq ne lt le gt ge isnan signbit")
_register(_division, "fmod remainder floor_divide")
lowers(aten.round.default, prims.round)(partial(_arithmetic, "round"))


def _scaled_sum(
    function: str, schedule: Schedule, out: Type, a: Any, b: Any, alpha: Any = 1
) -> Array:
    first, second = elements(schedule, out.shape, out.dtype, a, b)
    if function == "add" and alpha == 1:
        terms = Array(out.shape, first), Array(out.shape, second)
        if total := add_sparse(schedule, *terms) or add_sparse(schedule, *reversed(terms)):
            return total
    scaled = second if alpha == 1 else apply("mul", alpha, second)
    return Array(out.shape, apply(function, first, scaled))


_register(_scaled_sum, "add sub")


@lowers(aten.rsub)
def _reversed_difference(schedule: Schedule, out: Type, a: Any, b: Any, alpha: Any = 1) -> Array:
    return _scaled_sum("sub", schedule, out, b, a, alpha)


@lowers(aten.clamp)
def _clamp(schedule: Schedule, out: Type, x: Array, min: Any = None, max: Any = None) -> Array:
    for function, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else _arithmetic(function, schedule, out, x, bound)
    return x


lowers(aten.clamp_min)(partial(_arithmetic, "maximum"))
lowers(aten.clamp_max)(partial(_arithmetic, "minimum"))


@lowers(aten.div, prims.div)
def _divide(
    schedule: Schedule, out: Type, a: Any, b: Any, rounding_mode: str | None = None
) -> Array:
    if rounding_mode is None and out.dtype.kind == "f":
        return _arithmetic("div", schedule, out, a, b)
    return _division(f"{rounding_mode or 'trunc'}_divide", schedule, out, a, b)


@lowers(aten.pow.Tensor_Scalar)
def _power(schedule: Schedule, out: Type, base: Array, exponent: float) -> Array:
    (x,) = elements(schedule, out.shape, out.dtype, base)
    if abs(exponent) == 0.5:
        return Array(out.shape, apply("sqrt" if exponent > 0 else "rsqrt", x))
    if exponent not in (-2, -1, 1, 2, 3, 4):
        return _arithmetic("pow", schedule, out, base, exponent)
    product = x
    for _ in range(int(abs(exponent)) - 1):
        product = apply("mul", product, x)
    return Array(out.shape, product if exponent > 0 else apply("reciprocal", product))


@lowers(aten.where.self, prims.where)
def _where(schedule: Schedule, out: Type, condition: Array, yes: Any, no: Any) -> Array:
    choices = elements(schedule, out.shape, out.dtype, yes, no)
    return Array(
        out.shape, apply("where", *elements(schedule, out.shape, BOOL, condition), *choices)
    )


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(schedule: Schedule, out: Type, x: Array, mask: Array, value: Any) -> Array:
    return _where(schedule, out, mask, value, x)


@lowers(primitives.gelu_slope)
def _gelu_slope(schedule: Schedule, out: Type, x: Array) -> Array:
    return _arithmetic("gelu_slope", schedule, out, x)


@lowers(primitives.gelu)
def _gelu(schedule: Schedule, out: Type, x: Array) -> Array:
    return _arithmetic("gelu", schedule, out, x)


@lowers(aten._to_copy, prims.convert_element_type)
def _convert(schedule: Schedule, out: Type, x: Array, *args: Any, **options: Any) -> Array:
    return x.cast(out.dtype)


@lowers(aten.view.dtype)
def _bitcast(schedule: Schedule, out: Type, x: Array, dtype: Any) -> Array:
    if x.dtype.itemsize != out.dtype.itemsize or BOOL in (x.dtype, out.dtype):
        raise NotImplementedError(f"{x.dtype} cannot be viewed as {out.dtype}")
    return Array(out.shape, Apply("bitcast", (x.element,), out.dtype))


@lowers(aten.copy.default)
def _copy(schedule: Schedule, out: Type, old: Array, new: Any, non_blocking: bool = False) -> Array:
    return Array(out.shape, elements(schedule, out.shape, out.dtype, new)[0])


@lowers(aten.full.default, aten.full_like.default, aten.fill.Scalar, prims.fill)
def _full(schedule: Schedule, out: Type, like: Any, value: float, **options: Any) -> Array:
    return Array.full(out.shape, value, out.dtype)


@lowers(aten.new_full.default)
def _new_full(schedule: Schedule, out: Type, like: Array, *args: Any, **options: Any) -> Array:
    return _full(schedule, out, *args)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def _ones(schedule: Schedule, out: Type, *args: Any, **options: Any) -> Array:
    return Array.full(out.shape, 1, out.dtype)


@lowers(aten.scalar_tensor, prims.scalar_tensor)
def _scalar(schedule: Schedule, out: Type, value: float, **options: Any) -> Array:
    return Array.full((), value, out.dtype)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
@lowers(aten.empty_permuted, prims.empty_strided, prims.empty_permuted)
def _zeros(schedule: Schedule, out: Type, *args: Any, **options: Any) -> Array:
    return Array.full(out.shape, 0, out.dtype)


@lowers(prims.iota)
def _iota(
    schedule: Schedule, out: Type, length: int, start: int, step: int, **options: Any
) -> Array:
    position = Array.positions(out.shape, 0).element
    if (start, step) != (0, 1):
        position = apply("add", apply("mul", position, step), Constant(start, INT64))
    return Array(out.shape, position).cast(out.dtype)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(schedule: Schedule, out: Type, *bounds: Any, **options: Any) -> Array:
    start, _, step = (*((0, *bounds) if len(bounds) == 1 else bounds), 1)[:3]
    if out.dtype.kind != "f" or (isinstance(start, int) and isinstance(step, int)):
        return _iota(schedule, out, out.shape[0], int(start), int(step))
    position = cast(Array.positions(out.shape, 0).element, FLOAT64)
    return Array(out.shape, apply("add", apply("mul", position, step), start)).cast(out.dtype)


@lowers(aten._assert_async)
def _assert(schedule: Schedule, out: Sequence[Type], holds: Array, message: str = "") -> None:
    fails = Array(holds.shape, apply("eq", holds.element, 0))
    problem = message or "An assertion failed"
    schedule.refuse_where(fails, problem, is_index=problem.startswith("An index"))
