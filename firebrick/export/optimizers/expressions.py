"""The values of a traced step. Equal expressions are one object, so `is` compares them.

An expression is in the scalar half if it comes only from settings and counters. There it is a
float64 or a bool of rank 0, and a COEFFICIENT carries it into the tensor half.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from firebrick.export.torch_compat import aten

INPUT, CONSTANT, COEFFICIENT, BROADCAST = "input", "constant", "coefficient", "broadcast"
ADD, SUB, MUL, DIV = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
WHERE, CAST, NOT = aten.where.self, aten._to_copy.default, aten.logical_not.default
AND, OR = aten.logical_and.default, aten.logical_or.default
COMPARISONS = {
    "==": aten.eq.Tensor,
    "!=": aten.ne.Tensor,
    "<": aten.lt.Tensor,
    "<=": aten.le.Tensor,
    ">": aten.gt.Tensor,
    ">=": aten.ge.Tensor,
}
TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
TESTS |= {"!=": operator.ne, "==": operator.eq}
Shape = tuple[int, ...]


class Source(NamedTuple):
    """Where an input comes from. Owner 0 is the traced parameter, or its group."""

    place: str  # "group", "attribute", "state", "exists", "weight" or "gradient"
    key: str = ""
    position: int = 0
    owner: int = 0


@dataclass(eq=False, repr=False)
class Expression:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: Shape
    dtype: torch.dtype
    is_scalar: bool
    operands: tuple["Expression", ...]
    depth: int


_MADE: WeakValueDictionary[Any, Expression] = WeakValueDictionary()


def _key(value: Any) -> Any:
    """Hashable, and different for values that Python takes as equal, such as 1 and 1.0."""
    if type(value) is Expression or type(value) is Source:
        return value
    return tuple(map(_key, value)) if type(value) in (tuple, list) else repr(value)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Changes each leaf of nested tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)([mapped(change, each) for each in value])
    if type(value) is dict:
        return {key: mapped(change, each) for key, each in value.items()}
    return change(value)


def leaves(value: Any) -> list[Any]:
    found = []
    for each in value.values() if type(value) is dict else value:
        if type(each) in (tuple, list, dict):
            found += leaves(each)
        else:
            found.append(each)
    return found


def make(
    op: Any,
    args: Iterable[Any],
    shape: Shape,
    dtype: torch.dtype,
    is_scalar: bool = False,
    kwargs: dict[str, Any] | None = None,
) -> Expression:
    args, kwargs = tuple(args), kwargs or {}
    key = (op, _key(args), _key(list(kwargs.items())), shape, dtype)
    if (made := _MADE.get((key, is_scalar))) is None:
        operands = tuple(each for each in leaves((args, kwargs)) if type(each) is Expression)
        depth = 1 + max([each.depth for each in operands], default=0)
        made = Expression(op, args, kwargs, shape, dtype, is_scalar, operands, depth)
        _MADE[key, is_scalar] = made
    return made


def with_operands(like: Expression, operands: Iterable[Expression]) -> Expression:
    rest = iter(operands)
    args, kwargs = mapped(
        lambda each: next(rest) if type(each) is Expression else each, (like.args, like.kwargs)
    )
    return make(like.op, args, like.shape, like.dtype, like.is_scalar, kwargs)


def constant(value: Any) -> Expression:
    if isinstance(value, bool):
        return make(CONSTANT, (value,), (), torch.bool, True)
    return make(CONSTANT, (float(value),), (), torch.float64, True)


TRUE, FALSE, ZERO, ONE, NAN = map(constant, (True, False, 0, 1, float("nan")))


def scalar_input(source: Source) -> Expression:
    return make(INPUT, (source,), (), torch.float64, True)


def cast(x: Expression, dtype: torch.dtype) -> Expression:
    """The value in that dtype, in the same half. The scalar half holds any number in float64."""
    if x.is_scalar and dtype is not torch.bool:
        if not dtype.is_floating_point and x.dtype is torch.float64:
            return pointwise(aten.trunc.default, x)
        dtype = torch.float64
    if x.dtype is dtype:
        return x
    if x.op is CONSTANT:
        return constant(bool(x.args[0]) if dtype is torch.bool else float(x.args[0]))
    if dtype is torch.bool:
        return compare("!=", x, ZERO)
    if x.op is COEFFICIENT and x.args[0] is ZERO:
        return as_tensor(ZERO, dtype)
    if x.op is BROADCAST:
        return broadcast(cast(x.args[0], dtype), x.shape)
    return make(CAST, (x,), x.shape, dtype, x.is_scalar, {"dtype": dtype})


def rounded(x: Expression, dtype: torch.dtype) -> Expression:
    """A scalar as a tensor of that dtype would hold it. torch keeps NAdam's product in float32."""
    if not x.is_scalar or dtype is torch.float64 or not dtype.is_floating_point:
        return x
    is_small_integer = x.op is CONSTANT and x.args[0] in range(-256, 257)
    if is_small_integer or (x.op is CAST and x.args[0].dtype is dtype):
        return x
    narrow = make(CAST, (x,), (), dtype, True, {"dtype": dtype})
    return make(CAST, (narrow,), (), torch.float64, True, {"dtype": torch.float64})


def as_tensor(x: Expression, dtype: torch.dtype) -> Expression:
    """The value in that dtype, in the tensor half."""
    return make(COEFFICIENT, (cast(x, dtype),), (), dtype) if x.is_scalar else cast(x, dtype)


def broadcast(x: Expression, shape: Shape) -> Expression:
    return x if x.shape == shape else make(BROADCAST, (x,), shape, x.dtype)


def pointwise(op: Any, *operands: Expression, dtype: torch.dtype | None = None) -> Expression:
    """An op whose operands have one dtype, apart from scalars, which take that of the others."""
    tensors = [each for each in operands if not each.is_scalar]
    if not tensors:
        return make(op, operands, (), dtype or operands[0].dtype, True)
    common = tensors[0].dtype
    args = [as_tensor(each, common) for each in operands]
    return make(op, args, shape_of(tensors), dtype or common)


def shape_of(operands: Iterable[Expression]) -> Shape:
    shapes = {each.shape for each in operands} - {()}
    return tuple(torch.broadcast_shapes(*shapes)) if len(shapes) > 1 else next(iter(shapes), ())


def compare(comparison: str, a: Expression, b: Expression) -> Expression:
    if comparison == "==":
        return negation(compare("!=", a, b))
    if a.op is CONSTANT and b.op is CONSTANT:
        return constant(TESTS[comparison](a.args[0], b.args[0]))
    return pointwise(COMPARISONS[comparison], a, b, dtype=torch.bool)


def negation(x: Expression) -> Expression:
    if x.op is CONSTANT:
        return constant(not x.args[0])
    return x.args[0] if x.op is NOT else pointwise(NOT, x)


def both(a: Expression, b: Expression) -> Expression:
    if a is FALSE or b is FALSE or a is negation(b):
        return FALSE
    return a if b is TRUE or a is b else b if a is TRUE else pointwise(AND, a, b)


def either(a: Expression, b: Expression) -> Expression:
    if a is TRUE or b is TRUE or a is negation(b):
        return TRUE
    return a if b is FALSE or a is b else b if a is FALSE else pointwise(OR, a, b)


def where(condition: Expression, a: Expression, b: Expression) -> Expression:
    if a is b or condition is TRUE:
        return a
    if condition is FALSE:
        return b
    if condition.is_scalar and a.is_scalar and b.is_scalar:
        if a is TRUE or a is FALSE:
            return either(condition, b) if a is TRUE else both(negation(condition), b)
        if b is TRUE or b is FALSE:
            return either(negation(condition), a) if b is TRUE else both(condition, a)
        return make(WHERE, (condition, a, b), (), a.dtype, True)
    dtype = b.dtype if a.is_scalar else a.dtype
    args = as_tensor(condition, torch.bool), as_tensor(a, dtype), as_tensor(b, dtype)
    return make(WHERE, args, shape_of(args), dtype)


def in_order(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Each expression under the roots once, after its operands."""
    seen: set[Expression] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        x, is_ready = stack.pop()
        if is_ready:
            yield x
        elif x not in seen:
            seen.add(x)
            stack += [(x, True), *((each, False) for each in reversed(x.operands))]


def sources_of(roots: Iterable[Expression]) -> set[Source]:
    return {x.args[0] for x in in_order(roots) if x.op is INPUT}
