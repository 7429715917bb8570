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
from firebrick.compile.lowering.context import RULES, LoweringContext, Type, lowers
from firebrick.compile.lowering.scattering import add_slices, add_sparse
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.dtypes import numpy_dtype, torch_dtype
from firebrick.export.ops import primitives
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import Size, bound, is_free, limits

prims = torch.ops.prims


def elements(
    context: LoweringContext, shape: tuple[int, ...], dtype: np.dtype, *operands: Any
) -> list[Expression]:
    """The operands, lazy values or Python numbers, as expressions of `shape` and `dtype`."""
    return [
        cast(context.broadcast(operand, shape).element, dtype)
        if isinstance(operand, LazyValue)
        else Constant(operand, dtype)
        for operand in operands
    ]


def _arithmetic(function: str, context: LoweringContext, out: Type, *operands: Any) -> LazyValue:
    return LazyValue(
        out.shape, apply(function, *elements(context, out.shape, out.dtype, *operands))
    )


def _comparison(function: str, context: LoweringContext, out: Type, *operands: Any) -> LazyValue:
    probes = [
        torch.empty([1] * x.rank, dtype=torch_dtype(x.dtype), device="meta")
        if isinstance(x, LazyValue)
        else bound(x)
        for x in operands
    ]
    dtype = numpy_dtype(torch.result_type(probes[0], probes[-1]))
    return LazyValue(out.shape, apply(function, *elements(context, out.shape, dtype, *operands)))


def _division(function: str, context: LoweringContext, out: Type, a: Any, b: Any) -> LazyValue:
    if out.dtype.kind != "f" and isinstance(b, Size) and limits(b)[0] <= 0:
        b = LazyValue.full((), b, INT64)
    if out.dtype.kind != "f" and isinstance(b, LazyValue):
        zero = LazyValue(b.shape, apply("eq", cast(b.element, out.dtype), 0))
        context.refuse_where(zero, "An integer is divided by zero")
    elif out.dtype.kind != "f" and b == 0:
        raise NotImplementedError("it divides integers by zero")
    return _arithmetic(function, context, out, a, b)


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
    function: str, context: LoweringContext, out: Type, a: Any, b: Any, alpha: Any = 1
) -> LazyValue:
    first, second = elements(context, out.shape, out.dtype, a, b)
    if function == "add" and alpha == 1:
        terms = LazyValue(out.shape, first), LazyValue(out.shape, second)
        if total := add_sparse(context, *terms) or add_sparse(context, *reversed(terms)):
            return total
        if total := add_slices(context, *terms):
            return total
    scaled = second if alpha == 1 else apply("mul", alpha, second)
    return LazyValue(out.shape, apply(function, first, scaled))


_register(_scaled_sum, "add sub")


@lowers(aten.rsub)
def _reversed_difference(
    context: LoweringContext, out: Type, a: Any, b: Any, alpha: Any = 1
) -> LazyValue:
    return _scaled_sum("sub", context, out, b, a, alpha)


@lowers(aten.clamp)
def _clamp(
    context: LoweringContext, out: Type, x: LazyValue, min: Any = None, max: Any = None
) -> LazyValue:
    for function, limit in (("maximum", min), ("minimum", max)):
        x = x if limit is None else _arithmetic(function, context, out, x, limit)
    return x


lowers(aten.clamp_min)(partial(_arithmetic, "maximum"))
lowers(aten.clamp_max)(partial(_arithmetic, "minimum"))


@lowers(aten.div, prims.div)
def _divide(
    context: LoweringContext, out: Type, a: Any, b: Any, rounding_mode: str | None = None
) -> LazyValue:
    if rounding_mode is None and out.dtype.kind == "f":
        return _arithmetic("div", context, out, a, b)
    return _division(f"{rounding_mode or 'trunc'}_divide", context, out, a, b)


@lowers(aten.pow.Tensor_Scalar)
def _power(context: LoweringContext, out: Type, base: LazyValue, exponent: float) -> LazyValue:
    (x,) = elements(context, out.shape, out.dtype, base)
    if abs(exponent) == 0.5:
        return LazyValue(out.shape, apply("sqrt" if exponent > 0 else "rsqrt", x))
    if exponent not in (-2, -1, 1, 2, 3, 4):
        return _arithmetic("pow", context, out, base, exponent)
    product = x
    for _ in range(int(abs(exponent)) - 1):
        product = apply("mul", product, x)
    return LazyValue(out.shape, product if exponent > 0 else apply("reciprocal", product))


@lowers(aten.where.self, prims.where)
def _where(
    context: LoweringContext, out: Type, condition: LazyValue, yes: Any, no: Any
) -> LazyValue:
    choices = elements(context, out.shape, out.dtype, yes, no)
    return LazyValue(
        out.shape, apply("where", *elements(context, out.shape, BOOL, condition), *choices)
    )


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(
    context: LoweringContext, out: Type, x: LazyValue, mask: LazyValue, value: Any
) -> LazyValue:
    return _where(context, out, mask, value, x)


@lowers(primitives.gelu_slope)
def _gelu_slope(context: LoweringContext, out: Type, x: LazyValue) -> LazyValue:
    return _arithmetic("gelu_slope", context, out, x)


@lowers(primitives.gelu)
def _gelu(context: LoweringContext, out: Type, x: LazyValue) -> LazyValue:
    return _arithmetic("gelu", context, out, x)


@lowers(aten._to_copy, prims.convert_element_type)
def _convert(
    context: LoweringContext, out: Type, x: LazyValue, *args: Any, **options: Any
) -> LazyValue:
    return x.cast(out.dtype)


@lowers(aten.view.dtype)
def _bitcast(context: LoweringContext, out: Type, x: LazyValue, dtype: Any) -> LazyValue:
    if x.dtype.itemsize != out.dtype.itemsize or BOOL in (x.dtype, out.dtype):
        raise NotImplementedError(f"{x.dtype} cannot be viewed as {out.dtype}")
    return LazyValue(out.shape, Apply("bitcast", (x.element,), out.dtype))


@lowers(aten.copy.default)
def _copy(
    context: LoweringContext, out: Type, old: LazyValue, new: Any, non_blocking: bool = False
) -> LazyValue:
    return LazyValue(out.shape, elements(context, out.shape, out.dtype, new)[0])


@lowers(aten.full.default, aten.full_like.default, aten.fill.Scalar, prims.fill)
def _full(
    context: LoweringContext, out: Type, like: Any, value: float, **options: Any
) -> LazyValue:
    return LazyValue.full(out.shape, value, out.dtype)


@lowers(aten.new_full.default)
def _new_full(
    context: LoweringContext, out: Type, like: LazyValue, *args: Any, **options: Any
) -> LazyValue:
    return _full(context, out, *args)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def _ones(context: LoweringContext, out: Type, *args: Any, **options: Any) -> LazyValue:
    return LazyValue.full(out.shape, 1, out.dtype)


@lowers(aten.scalar_tensor, prims.scalar_tensor)
def _scalar(context: LoweringContext, out: Type, value: float, **options: Any) -> LazyValue:
    return LazyValue.full((), value, out.dtype)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
@lowers(aten.empty_permuted, prims.empty_strided, prims.empty_permuted)
def _zeros(context: LoweringContext, out: Type, *args: Any, **options: Any) -> LazyValue:
    return LazyValue.full(out.shape, 0, out.dtype)


@lowers(prims.iota)
def _iota(
    context: LoweringContext, out: Type, length: int, start: int, step: int, **options: Any
) -> LazyValue:
    position = LazyValue.positions(out.shape, 0).element
    if (start, step) != (0, 1):
        position = apply("add", apply("mul", position, step), Constant(start, INT64))
    return LazyValue(out.shape, position).cast(out.dtype)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(context: LoweringContext, out: Type, *bounds: Any, **options: Any) -> LazyValue:
    start, _, step = (*((0, *bounds) if len(bounds) == 1 else bounds), 1)[:3]
    if out.dtype.kind != "f" or (isinstance(start, int | Size) and isinstance(step, int | Size)):
        whole = (number if is_free(number) else int(number) for number in (start, step))
        return _iota(context, out, out.shape[0], *whole)
    position = cast(LazyValue.positions(out.shape, 0).element, FLOAT64)
    return LazyValue(out.shape, apply("add", apply("mul", position, step), start)).cast(out.dtype)


@lowers(aten._assert_async)
def _assert(
    context: LoweringContext, out: Sequence[Type], holds: LazyValue, message: str = ""
) -> None:
    fails = LazyValue(holds.shape, apply("eq", holds.element, 0))
    problem = message or "An assertion failed"
    context.refuse_where(fails, problem, is_index=problem.startswith("An index"))
