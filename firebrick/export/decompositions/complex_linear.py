"""Ops that treat the real and imaginary parts alike, and those that convert between dtypes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.decompositions.complex_table import decomposes_complex, joined, parts
from firebrick.export.decompositions.table import decomposes
from firebrick.export.ops import primitives
from firebrick.export.torch_compat import aten, schema_of

prims = torch.ops.prims

_LINEAR = """
    alias detach clone lift_fresh lift_fresh_copy reshape _unsafe_view _reshape_alias squeeze
    unsqueeze permute transpose t expand slice select flip roll repeat unfold unfold_backward
    diagonal diag_embed tril triu cat stack split split_with_sizes unbind constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d slice_scatter select_scatter diagonal_scatter index _unsafe_index index_select
    gather take embedding index_put _index_put_impl index_copy index_fill scatter.src scatter.value
    scatter_add masked_fill masked_scatter where.self full full_like new_full fill scalar_tensor
    zeros zeros_like new_zeros zero _efficientzerotensor empty empty_like new_empty empty_strided
    new_empty_strided empty_permuted neg sum mean cumsum trace
    view_of split_dim collapse collapse_view broadcast_in_dim rev copy_strided
"""
_NOT_VALUES = {"index", "indices", "mask", "condition", "pred"}
_FILLS = {"value", "fill_value", "s"}


def _on_each_part(op: Any, *args: Any, **kwargs: Any) -> Any:
    names = [argument.name for argument in schema_of(op).arguments]
    split = [_split(name, value) for name, value in zip(names, args, strict=False)]
    named = {name: _split(name, value) for name, value in kwargs.items()}
    real, imaginary = (
        op(*(pair[side] for pair in split), **{name: pair[side] for name, pair in named.items()})
        for side in (0, 1)
    )
    if isinstance(real, Tensor):
        return joined(real, imaginary)
    return list(map(joined, real, imaginary))


def _split(name: str, value: Any) -> tuple[Any, Any]:
    if isinstance(value, torch.dtype):
        return value.to_real(), value.to_real()
    if name in _NOT_VALUES:
        return value, value
    if isinstance(value, Tensor) or name in _FILLS:
        return parts(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        reals, imaginaries = zip(*map(parts, value), strict=True)
        return list(reals), list(imaginaries)
    return value, value


def _overloads(names: str) -> list[Any]:
    found = []
    for name, _, overload in (each.partition(".") for each in names.split()):
        for packet in (getattr(space, name) for space in (aten, prims) if hasattr(space, name)):
            chosen = [o for o in packet.overloads() if not overload or o == overload]
            found += [getattr(packet, each) for each in chosen]
    return found


for _op in (*_overloads(_LINEAR), prims.where.default, primitives.window):
    decomposes_complex(_op)(partial(_on_each_part, _op))


@decomposes_complex(aten.index_add.default)
def _index_add(old: Tensor, dim: int, index: Tensor, new: Tensor, alpha: complex = 1) -> Tensor:
    return _on_each_part(aten.index_add.default, old, dim, index, new * alpha)


decomposes_complex(aten.complex.default)(joined)


@decomposes_complex(aten.view_as_complex, aten.view_as_complex_copy)
def _view_as_complex(x: Tensor) -> Tensor:
    return joined(x[..., 0], x[..., 1])


@decomposes_complex(aten.view_as_real, aten.view_as_real_copy)
def _view_as_real(z: Tensor) -> Tensor:
    return torch.stack(parts(z), -1)


decomposes_complex(prims.real)(lambda z: parts(z)[0])
decomposes_complex(prims.imag)(lambda z: parts(z)[1])


# torch only sets a bit for these, but every op that follows honours it, so they act on values.
@decomposes_complex(aten._conj, aten._conj_copy, aten._conj_physical, aten.conj_physical)
@decomposes_complex(prims.conj, prims.conj_physical)
def _conjugate(z: Tensor | complex) -> Tensor:
    if not isinstance(z, Tensor):
        return torch.full((), z.conjugate(), dtype=torch.complex128)
    real, imaginary = parts(z)
    return joined(real, -imaginary)


@decomposes(aten._neg_view, aten._neg_view_copy)
@decomposes_complex(aten._neg_view, aten._neg_view_copy)
def _negated(x: Tensor) -> Tensor:
    return -x


@decomposes_complex(aten._to_copy, prims.convert_element_type)
def _convert(x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    dtype, (real, imaginary) = dtype or x.dtype, parts(x)
    if dtype.is_complex:
        return joined(real.to(dtype.to_real()), imaginary.to(dtype.to_real()))
    return (real != 0) | (imaginary != 0) if dtype == torch.bool else real.to(dtype)


@decomposes_complex(aten.copy.default)
def _copy(old: Tensor, new: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(new, Tensor):
        return torch.full_like(old, new)
    return _convert(new, old.dtype).expand(old.shape)


decomposes_complex(aten._assert_tensor_metadata)(lambda *args, **kwargs: None)
