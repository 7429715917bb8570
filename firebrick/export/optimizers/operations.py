"""An ATen op on traced values, as an expression.

Ops that take a Scalar are written in simpler ones, since here it may be a run-time value. Work on
scalars alone stays in the scalar half.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from firebrick.export.ops.autocast import FLOATS_16_BIT
from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.branches import RUN, NeedsValue, Untraceable
from firebrick.export.optimizers.expressions import Expression, pointwise
from firebrick.export.optimizers.numbers import Symbol, expression_of, kind_of
from firebrick.export.torch_compat import aten, schema_of

_LARGEST_SAMPLE = 4096  # up to this many elements, running an op is faster than its meta function
_COMPARED = dict(zip(("eq", "ne", "lt", "le", "gt", "ge"), ex.COMPARISONS, strict=True))
_FILLED = {"zeros": 0, "ones": 1, "empty": 0, "zero": 0, "empty_strided": 0}
_FILLED_WITH = {"full": "fill_value", "scalar_tensor": "s", "fill": "value"}


class Value:
    """A tensor's contents. In the scalar half they are a float64, rounded as `dtype` would."""

    __slots__ = ("dtype", "expression")

    def __init__(self, expression: Expression, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype or expression.dtype
        self.expression = ex.rounded(expression, self.dtype)

    def as_tensor(self) -> Expression:
        return ex.as_tensor(self.expression, self.dtype)

    def like(self, other: "Value") -> "Value":
        """In the other's dtype and shape, as after `other.copy_(self)`."""
        x, shape = ex.cast(self.expression, other.dtype), other.expression.shape
        return Value(ex.broadcast(ex.as_tensor(x, other.dtype), shape) if shape else x, other.dtype)


def _times(x: Expression, factor: Expression) -> Expression:
    if factor is ex.ONE:
        return x
    return pointwise(ex.MUL, factor, x) if x.is_scalar > factor.is_scalar else _product(x, factor)


def _product(a: Expression, b: Expression) -> Expression:
    return pointwise(ex.MUL, a, b)


def _divide(a: Expression, b: Expression) -> Expression:
    if b.is_scalar and not a.is_scalar:
        return _times(a, pointwise(ex.DIV, ex.ONE, b))
    return pointwise(ex.DIV, a, b)


def _power(x: Expression, exponent: Expression) -> Expression:
    if exponent.op is ex.CONSTANT:
        number = exponent.args[0]
        args = x, int(number) if float(number).is_integer() else number
        return ex.make(aten.pow.Tensor_Scalar, args, x.shape, x.dtype, x.is_scalar)
    return pointwise(aten.pow.Tensor_Tensor, x, exponent)


def _clamp(x: Expression, low: Expression | None, high: Expression | None = None) -> Expression:
    x = x if low is None else pointwise(aten.maximum.default, x, low)
    return x if high is None else pointwise(aten.minimum.default, x, high)


def _add_products(c: Any, a: Any, b: Any, beta: Any, alpha: Any, op: Any) -> Expression:
    shape = (*a.shape[:-1], *b.shape[-1:]) if len(b.shape) > 1 else a.shape[:-1]
    product = _times(ex.make(op, (a, b), shape, a.dtype), alpha)
    return product if beta is ex.ZERO else pointwise(ex.ADD, product, _times(c, beta))


_plus, _minus = partial(pointwise, ex.ADD), partial(pointwise, ex.SUB)
# Each takes the op's arguments in the order of its schema, all in the dtype that it computes in.
_FORMULAS: dict[str, Callable[..., Expression]] = {
    "add": lambda a, b, alpha: _plus(a, _times(b, alpha)),
    "sub": lambda a, b, alpha: _minus(a, _times(b, alpha)),
    "rsub": lambda a, b, alpha: _minus(b, _times(a, alpha)),
    "mul": lambda a, b: _times(b, a) if a.is_scalar else _times(a, b),
    "div": _divide,
    "neg": lambda x: _times(x, ex.constant(-1)),
    "addcmul": lambda x, a, b, value: _plus(x, _times(_times(a, value), b)),
    "addcdiv": lambda x, a, b, value: _plus(x, _divide(_times(a, value), b)),
    "lerp": lambda a, b, weight: _plus(a, _times(_minus(b, a), weight)),
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "maximum": _clamp,
    "minimum": lambda x, high: _clamp(x, None, high),
    "remainder": partial(pointwise, aten.remainder.Tensor),
    "floor_divide": partial(pointwise, aten.floor_divide.default),
    "where": ex.where,
    "masked_fill": lambda x, mask, value: ex.where(mask, value, x),
    "addmm": partial(_add_products, op=aten.mm.default),
    "addmv": partial(_add_products, op=aten.mv.default),
    "baddbmm": partial(_add_products, op=aten.bmm.default),
    **{name: partial(ex.compare, symbol) for name, symbol in _COMPARED.items()},
}


class Signature(NamedTuple):
    name: str
    defaults: dict[str, Any]  # of every argument, in order


@cache
def signature_of(op: Any) -> Signature:
    arguments = schema_of(op).arguments
    return Signature(op.overloadpacket.__name__, {a.name: a.default_value for a in arguments})


def is_pointwise(op: Any) -> bool:
    return isinstance(op, str) or op in _POINTWISE or torch.Tag.pointwise in op.tags


_POINTWISE = {ex.CAST, aten.floor_divide.default, aten.isfinite.default}


def apply(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a functional op on Values, Symbols and constants. Returns a Value, or several."""
    key = (op, *kwargs, *map(_identity, (*args, *kwargs.values())))
    if key not in (results := RUN.get().results):
        results[key] = _applied(op, args, kwargs)
    return results[key]


def _identity(operand: Any) -> Any:
    if type(operand) is Value:
        return operand.expression, operand.dtype
    if type(operand) is Symbol:
        return operand.value, operand.kind
    return tuple(map(_identity, operand)) if isinstance(operand, tuple | list) else repr(operand)


def _applied(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, defaults = signature_of(op)
    named = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Untraceable(f"draws random numbers, with {name}")
    if name in ("clone", "lift_fresh_copy"):
        return args[0]
    if name == "copy":
        return args[1].like(args[0])
    if name == "index_put" and _is_masked_fill(*args[1:3]) and not named["accumulate"]:
        x, (mask,), value = args[:3]
        if missing := len(x.expression.shape) - len(mask.expression.shape):
            mask = apply(aten.reshape.default, (mask, mask.expression.shape + (1,) * missing), {})
        return apply(aten.masked_fill.Tensor, (x, mask, value), {})
    if name == "_to_copy":
        dtype = named["dtype"] or args[0].dtype
        return Value(ex.cast(args[0].expression, dtype), dtype)
    if torch.Tag.dynamic_output_shape in op.tags and _has_mask_or_no_indices(name, args):
        raise Untraceable(f"makes a tensor whose shape depends on data, with {name}")
    result = _sample_result(op, args, kwargs)
    stem = name.removeprefix("new_").removesuffix("_like")
    if stem in _FILLED or stem in _FILLED_WITH:
        fill = _FILLED[stem] if stem in _FILLED else named[_FILLED_WITH[stem]]
        x = ex.cast(_expression(fill), result[1])
        follows_tensor = "size" not in named and "self" in named and not _is_scalar(args[0])
        if result[0] or follows_tensor:
            x = ex.broadcast(ex.as_tensor(x, result[1]), result[0])
        return Value(x, result[1])
    if name in _FORMULAS and "rounding_mode" not in named:
        return _by_formula(name, named, result[1])
    return _as_it_is(op, args, kwargs, result)


def _is_masked_fill(indices: Any, values: Value) -> bool:
    return len(indices) == 1 and indices[0].dtype is torch.bool and not values.expression.shape


def _has_mask_or_no_indices(name: str, args: Any) -> bool:
    return name != "index" or any(x is not None and x.dtype is torch.bool for x in args[1])


def _expression(operand: Any) -> Expression:
    return operand.expression if type(operand) is Value else expression_of(operand)


def _is_scalar(operand: Any) -> bool:
    return _expression(operand).is_scalar


def _by_formula(name: str, named: dict[str, Any], dtype: torch.dtype) -> Value:
    common = dtype
    if name in _COMPARED:
        common = torch.result_type(*(_sample(each, is_tiny=True) for each in named.values()))
    elif common in FLOATS_16_BIT:
        common = torch.float32

    def operand(key: str, value: Any) -> Expression | None:
        if value is None:
            return None
        return ex.cast(_expression(value), torch.bool if key in ("condition", "mask") else common)

    operands = [operand(*each) for each in named.items()]
    if all(x is None or x.is_scalar for x in operands):
        operands = [
            ex.rounded(x, common) if x and x.dtype is torch.float64 else x for x in operands
        ]
    elif not _is_scalar(named.get("condition", named.get("mask", 0))):
        # The mask may be the only tensor, and then nothing else would give the others their dtype.
        operands = [ex.as_tensor(x, common) if x and x.is_scalar else x for x in operands]
    return Value(ex.cast(_FORMULAS[name](*operands), dtype), dtype)


def _as_it_is(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    given = ex.leaves((args, kwargs))
    if symbols := [each.value for each in given if type(each) is Symbol]:
        raise NeedsValue(symbols)
    values = [each for each in given if type(each) is Value]
    is_scalar = is_pointwise(op) and "bitwise" not in op.__name__ and all(map(_is_scalar, values))

    def operand(each: Any) -> Any:
        if type(each) is not Value:
            return each
        return each.expression if is_scalar else each.as_tensor()

    args, kwargs = ex.mapped(operand, (args, kwargs))
    if type(result) is list:
        whole = ex.make(op, args, (-1,), torch.uint8, False, kwargs)
        return [Value(ex.make(ITEM, (whole, i), *each)) for i, each in enumerate(result)]
    shape, dtype = result
    held = torch.float64 if is_scalar and dtype is not torch.bool else dtype
    return Value(ex.make(op, args, shape, held, is_scalar, kwargs), dtype)


ITEM = "item"
"""The op that picks one of several results."""

_RESULTS: dict[Any, Any] = {}


def _sample_result(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The (shape, dtype) of the op's result, or a list of them."""

    def outline(each: Any) -> Any:
        if type(each) is Value:
            return each.expression.shape, each.dtype
        return each.kind if type(each) is Symbol else repr(each)

    given = ex.leaves((args, kwargs))
    key = (op, *kwargs, *map(outline, given), torch.get_default_dtype())
    if key not in _RESULTS:
        values = [each.expression for each in given if type(each) is Value]
        is_tiny = is_pointwise(op)
        is_small = is_tiny or all(math.prod(x.shape) <= _LARGEST_SAMPLE for x in values)
        is_small &= "linalg" not in op.__name__ and "device" not in signature_of(op).defaults
        sample = partial(_sample, is_tiny=is_tiny, device="cpu" if is_small else "meta")
        args, kwargs = ex.mapped(sample, (args, kwargs))
        if "device" in signature_of(op).defaults:
            kwargs |= {"device": "meta"}
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            _RESULTS[key] = ex.shape_of(values) if is_tiny else tuple(result.shape), result.dtype
        elif isinstance(result, tuple | list):
            _RESULTS[key] = [(tuple(each.shape), each.dtype) for each in result]
        else:
            raise Untraceable(f"calls {op}, which does not return a tensor")
        if any(dtype.is_complex for dtype in _dtypes(_RESULTS[key])):
            del _RESULTS[key]
            raise Untraceable(f"computes with complex numbers, in {op}")
    return _RESULTS[key]


def _dtypes(result: Any) -> list[torch.dtype]:
    return [each for each in ex.leaves(result) if isinstance(each, torch.dtype)]


def _sample(operand: Any, is_tiny: bool, device: str = "cpu") -> Any:
    if type(operand) is Value:
        shape = (1,) * len(operand.expression.shape) if is_tiny else operand.expression.shape
        fill = 0 if operand.dtype is torch.int64 and not is_tiny else 1  # 0 is a valid index
        return torch.full(shape, fill, dtype=operand.dtype, device=device)
    return kind_of(operand)(1) if type(operand) is Symbol else operand
