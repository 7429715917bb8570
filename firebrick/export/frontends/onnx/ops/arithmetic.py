"""Elementwise ops and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.frontends.onnx.table import Like, Operand, choose, dtype_of, op
from firebrick.export.torch_compat import aten

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def signed(x: Tensor, *, ordered: bool = True) -> Tensor:
    """Converts uint16 to uint64 to int64, since torch has few ops for them.

    With `ordered`, a value that would wrap to a negative one fails a run-time check.
    """
    if x.dtype not in _WIDE_UNSIGNED:
        return x
    if ordered and x.dtype is torch.uint64:
        aten._assert_async.msg(
            (x.long() >= 0).all(), "A uint64 of 2 ** 63 or more is not supported"
        )
    return x.long()


def _elementwise(function: Callable[..., Tensor], *, ordered: bool) -> Callable[..., Tensor]:
    def apply(*inputs: Tensor) -> Tensor:
        result = function(*(signed(x, ordered=ordered) for x in inputs))
        return result if result.dtype is torch.bool else result.to(inputs[0].dtype)

    return apply


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


def divide(a: Tensor, b: Tensor | int) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg "
    "Reciprocal Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh Add Sub Mul"
)
_WRAPPING: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{n}": getattr(torch, f"bitwise_{n.lower()}") for n in ("And", "Or", "Xor", "Not")},
    "Equal": torch.eq,
    "Sum": _folded(torch.add),
    "Mean": lambda *inputs: _folded(torch.add)(*inputs) / len(inputs),
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
}
_ORDERED: dict[str, Callable[..., Tensor]] = {
    "Abs": _WRAPPING.pop("Abs"),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": _folded(torch.maximum),
    "Min": _folded(torch.minimum),
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()),
}
for _name, _function in (_WRAPPING | _ORDERED).items():
    op(_name)(_elementwise(_function, ordered=_name in _ORDERED))
op("Div", harmless=1)(_elementwise(divide, ordered=True))


@op("Mod", harmless=1)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    result = (torch.fmod if fmod else torch.remainder)(signed(a), signed(b)).to(a.dtype)
    # ONNX gives a zero the divisor's sign too.
    return result.copysign(b) if a.is_floating_point() and not fmod else result


@op("Pow")
def power(x: Tensor, y: Operand) -> Tensor:
    if x.is_floating_point():
        return x ** (signed(y).to(x.dtype) if isinstance(y, Tensor) else y)
    exponent = signed(torch.as_tensor(y))
    exact = x ** exponent.clamp(min=0).to(x.dtype)
    is_exact = (exponent >= 0) & (exponent == exponent.long())
    return torch.where(is_exact, exact, (x.double() ** exponent.double()).to(x.dtype))


@op("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    wide, count, bits = x.long(), y.long(), 8 * x.dtype.itemsize
    is_valid = (count >= 0) & (count < bits)
    if choose("direction", direction, {"LEFT": True, "RIGHT": False}):
        return torch.where(is_valid, wide << (count & 63), 0).to(x.dtype)
    if x.dtype.is_signed:
        return (wide >> torch.where(is_valid, count, 63)).to(x.dtype)
    halved = (wide >> 1) & (2**63 - 1)
    shifted = torch.where(count == 0, wide, halved >> ((count - 1) & 63))
    return torch.where(is_valid, shifted, 0).to(x.dtype)


@op("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    result = signed(x)
    for bound, limit in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            result = limit(result, signed(torch.as_tensor(bound, dtype=x.dtype)))
    return result.to(x.dtype)


@op("Where")
def where(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    chosen = torch.where(condition, signed(yes, ordered=False), signed(no, ordered=False))
    return chosen.to(yes.dtype)


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


# saturate and round_mode bear only on float8, which is refused.
@op("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.to(dtype_of(to))


@op("CastLike")
def cast_like(x: Tensor, target: Like, *, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.to(target.dtype)


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    if dtype_of(to).itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype_of(to)} differ in width")
    return x.to(dtype_of(to)) if torch.bool in (x.dtype, dtype_of(to)) else x.view(dtype_of(to))


@op("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return F.gelu(x, approximate=approximate)


@op("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return F.elu(x, alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return F.celu(x, alpha)


@op("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * F.elu(x, alpha)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return torch.where(x > alpha, x, 0)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)
