"""Complex products and elementary functions, in terms of real ones."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.complex_table import (
    decomposes_complex,
    is_complex,
    joined,
    parts,
)
from firebrick.export.decompositions.table import decomposes
from firebrick.export.torch_compat import aten

prims = torch.ops.prims


def bilinear(product: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Tensor:
    """A real operand costs half the products."""
    if not is_complex(a):
        return joined(*(product(a, part) for part in parts(b)))
    if not is_complex(b):
        return joined(*(product(part, b) for part in parts(a)))
    (p, q), (r, s) = parts(a), parts(b)
    return joined(product(p, r) - product(q, s), product(p, s) + product(q, r))


decomposes_complex(aten.mul, prims.mul)(partial(bilinear, operator.mul))
decomposes_complex(aten.mm.default)(partial(bilinear, torch.mm))
decomposes_complex(aten.bmm.default)(partial(bilinear, torch.bmm))


@decomposes_complex(aten.addmm.default, aten.baddbmm.default)
def _add_product(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


def _sum(combine: Callable[[Any, Any], Tensor], a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return joined(*map(combine, parts(a), parts(b if alpha == 1 else b * alpha)))


decomposes_complex(aten.add, prims.add)(partial(_sum, operator.add))
decomposes_complex(aten.sub, prims.sub)(partial(_sum, operator.sub))


@decomposes_complex(aten.div, prims.div)
def _divide(a: Any, b: Any, rounding_mode: None = None) -> Tensor:
    """Smith's method (1962), which does not overflow where the quotient does not."""
    if not is_complex(b):
        return joined(*(part / b for part in parts(a)))
    if not isinstance(b, Tensor):
        return a * (1 / b) if b else _divide(a, 0.0)
    (p, q), (r, s) = parts(a), parts(b.to(torch.result_type(a, b)))
    wide = r.abs() >= s.abs()
    larger, smaller = torch.where(wide, r, s), torch.where(wide, s, r)
    ratio = torch.where(larger == 0, 0, smaller / larger)
    size = larger + smaller * ratio
    of_r, of_s = torch.where(wide, 1, ratio), torch.where(wide, ratio, 1)
    return joined((p * of_r + q * of_s) / size, (q * of_r - p * of_s) / size)


decomposes_complex(aten.reciprocal, prims.reciprocal)(partial(_divide, 1.0))


@decomposes_complex(aten.abs, prims.abs)
def _abs(z: Tensor) -> Tensor:
    return torch.hypot(*parts(z))


@decomposes_complex(aten.angle)
def _angle(z: Tensor) -> Tensor:
    return torch.atan2(*reversed(parts(z)))


@decomposes(aten.angle)
def _real_angle(x: Tensor) -> Tensor:
    x = x if x.is_floating_point() else x.float()
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes_complex(aten.sgn)
def _sgn(z: Tensor) -> Tensor:
    size = z.abs()
    return z / torch.where(size == 0, 1, size)


@decomposes_complex(aten.polar)
def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return joined(size * angle.cos(), size * angle.sin())


@decomposes_complex(aten.exp, prims.exp)
def _exp(z: Tensor) -> Tensor:
    x, y = parts(z)
    size = x.exp()
    return joined(size * y.cos(), torch.where(y == 0, y, size * y.sin()))


@decomposes_complex(aten.expm1, prims.expm1)
def _expm1(z: Tensor) -> Tensor:
    x, y = parts(z)
    return joined(x.expm1() * y.cos() - 2 * (y / 2).sin() ** 2, x.exp() * y.sin())


@decomposes_complex(aten.log, prims.log)
def _log(z: Tensor) -> Tensor:
    # In float64, since near the unit circle the rounding of the size is all of the result.
    return joined(z.to(torch.cdouble).abs().log().to(z.dtype.to_real()), z.angle())


@decomposes_complex(aten.log1p, prims.log1p)
def _log1p(z: Tensor) -> Tensor:
    x, y = parts(z)
    near, far = (x * (2 + x) + y * y).log1p() / 2, torch.hypot(1 + x, y).log()
    return joined(torch.where(z.abs() < 0.5, near, far), torch.atan2(y, 1 + x))


decomposes_complex(aten.log2, prims.log2)(lambda z: z.log() / math.log(2))
decomposes_complex(aten.log10, prims.log10)(lambda z: z.log() / math.log(10))
decomposes_complex(aten.exp2, prims.exp2)(lambda z: 2.0**z)


@decomposes_complex(aten.sqrt, prims.sqrt)
def _sqrt(z: Tensor) -> Tensor:
    x, y = parts(z)
    larger = (z.abs() / 2 + x.abs() / 2).sqrt()
    smaller = torch.where(larger == 0, 0, y.abs() / (2 * larger))
    real, imaginary = torch.where(x >= 0, larger, smaller), torch.where(x >= 0, smaller, larger)
    return joined(real, imaginary.copysign(y))


decomposes_complex(aten.rsqrt, prims.rsqrt)(lambda z: z.sqrt().reciprocal())


@decomposes_complex(aten.pow, prims.pow)
def _power(base: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor) and not exponent.imag and is_complex(base):
        if abs(exponent) == 0.5:
            return base.sqrt() if exponent.real > 0 else base.rsqrt()
        if exponent in (-2, -1, 0, 1, 2, 3):
            product = torch.ones_like(base) if exponent == 0 else base
            for _ in range(int(abs(exponent)) - 1):
                product = product * base
            return product if exponent.real >= 0 else product.reciprocal()
    # The logarithm's error is multiplied by the exponent, so take it in float64.
    base, exponent = (
        x.to(torch.cdouble) if isinstance(x, Tensor) else torch.full((), x, dtype=torch.cdouble)
        for x in (base, exponent)
    )
    vanishes = (base == 0) & (parts(exponent)[0] > 0)
    return torch.where(vanishes, 0, (base.log() * exponent).exp())


def _quarter_turn(z: Tensor, sign: int) -> Tensor:
    x, y = parts(z)
    return joined(y * -sign, x * sign)


@decomposes_complex(aten.sinh, prims.sinh)
def _sinh(z: Tensor) -> Tensor:
    x, y = parts(z)
    return joined(x.sinh() * y.cos(), x.cosh() * y.sin())


@decomposes_complex(aten.cosh, prims.cosh)
def _cosh(z: Tensor) -> Tensor:
    x, y = parts(z)
    return joined(x.cosh() * y.cos(), x.sinh() * y.sin())


@decomposes_complex(aten.tanh, prims.tanh)
def _tanh(z: Tensor) -> Tensor:
    x, y = parts(z)
    slope, tangent = x.tanh(), y.tan()
    below = 1 + (slope * tangent) ** 2
    return joined(slope * (1 + tangent**2) / below, tangent / x.cosh() ** 2 / below)


decomposes_complex(aten.sin, prims.sin)(lambda z: _quarter_turn(_quarter_turn(z, 1).sinh(), -1))
decomposes_complex(aten.cos, prims.cos)(lambda z: _quarter_turn(z, 1).cosh())
decomposes_complex(aten.tan, prims.tan)(lambda z: _quarter_turn(_quarter_turn(z, 1).tanh(), -1))
decomposes_complex(aten.sigmoid)(lambda z: (1 + (-z).exp()).reciprocal())


@decomposes_complex(aten.eq, prims.eq)
def _equal(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b)
    return (p == r) & (q == s)


decomposes_complex(aten.ne, prims.ne)(lambda a, b: ~_equal(a, b))
decomposes_complex(aten.isnan)(lambda z: z != z)
decomposes_complex(aten.isinf)(lambda z: operator.or_(*map(torch.isinf, parts(z))))
decomposes_complex(prims.isfinite)(lambda z: operator.and_(*map(torch.isfinite, parts(z))))
decomposes_complex(aten.any)(lambda z, *args, **kwargs: (z != 0).any(*args, **kwargs))
decomposes_complex(aten.all)(lambda z, *args, **kwargs: (z != 0).all(*args, **kwargs))


@decomposes_complex(prims.var)
def _variance(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return operator.add(*(prims.var(part, *args, **kwargs) for part in parts(z)))


@decomposes_complex(aten.cumprod.default)
def _running_product(z: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Each round doubles the number of factors that an element has taken in."""
    row, reach = torch.atleast_1d(z.to(dtype or z.dtype)).movedim(dim, -1), 1
    while reach < row.shape[-1]:
        row = torch.cat([row[..., :reach], row[..., reach:] * row[..., :-reach]], -1)
        reach *= 2
    return row.movedim(-1, dim).reshape(z.shape)


@decomposes_complex(prims.prod)
def _product(z: Tensor, dims: list[int], **options: Any) -> Tensor:
    for dim in sorted(dims, reverse=True):
        z = z.cumprod(dim).select(dim, -1) if z.shape[dim] else z.sum(dim) + 1
    return z
