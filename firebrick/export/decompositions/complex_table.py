"""Where the decomposition of an op on complex values comes from.

The decompose pass holds a complex tensor as two real ones, and knows only `parts` and `joined`.
Every other op must come down to those two and real arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.table import Function, registered, registering
from firebrick.export.ops.primitives import primitive
from firebrick.export.torch_compat import can_decompose, decomposition_table

_COMPLEX: dict[Any, Callable[..., Any]] = {}


@primitive("(Tensor z) -> (Tensor, Tensor)")
def complex_parts(z: Tensor) -> tuple[Tensor, Tensor]:
    return z.real.clone(), z.imag.clone()


@primitive("(Tensor real, Tensor imaginary) -> Tensor")
def complex_from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    """Both have one shape and one dtype."""
    return torch.view_as_complex(torch.stack([real, imaginary], -1).contiguous())


def is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex())


def parts(x: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of a tensor or a number, complex or not."""
    if not isinstance(x, Tensor):
        return float(x.real), float(x.imag)
    return complex_parts(x) if x.is_complex() else (x, torch.zeros_like(x))


def joined(real: Tensor, imaginary: Tensor) -> Tensor:
    dtype = torch.result_type(real, imaginary)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    return complex_from_parts(*torch.broadcast_tensors(real.to(dtype), imaginary.to(dtype)))


def decomposes_complex(*ops: Any) -> Callable[[Function], Function]:
    """Entries that apply when an argument or a result is complex."""
    return registering(_COMPLEX, ops)


def complex_decompositions_for(op: Any) -> list[Callable[..., Any]]:
    """Firebrick's other entries are left out, since they may take values to be real."""
    found = registered(_COMPLEX, op)
    found += [decomposition_table[op]] if op in decomposition_table else []
    return [*found, op.decompose] if can_decompose(op) else found
