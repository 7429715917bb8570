"""Batches the ops that name axes: views, reductions, scans and indexing.

torch.vmap has such rules too, but they take no free sizes. A rule gets the examples, one example's
result, and the op's arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.dp_sgd.examples import Each, Examples
from firebrick.export.ops import primitives
from firebrick.export.torch_compat import aten

prims = torch.ops.prims

Indices = Sequence[Each | Tensor | None]


def _with_axis(rows: Examples, value: Each | Tensor) -> Tensor:
    """Ops take a scalar to have one axis."""
    tensor = rows.of(value)
    return tensor if tensor.ndim > 1 else tensor.unsqueeze(1)


def _shifted(tensor: Tensor, dim: int) -> int:
    return dim % (tensor.ndim - 1) + 1


def _along(
    op: Any, rows: Examples, out: Tensor, x: Each, dim: int = 0, *args: Any, **named: Any
) -> Tensor:
    tensor = _with_axis(rows, x)
    return rows.like(op(tensor, _shifted(tensor, dim), *args, **named), out)


def _sort(rows: Examples, out: Any, x: Each, dim: int = -1, **named: Any) -> list[Tensor]:
    tensor = _with_axis(rows, x)
    results = aten.sort.stable(tensor, dim=_shifted(tensor, dim), **named)
    return [rows.like(result, out[0]) for result in results]


def _flip(rows: Examples, out: Tensor, x: Each, dims: Sequence[int]) -> Tensor:
    tensor = _with_axis(rows, x)
    return rows.like(tensor.flip([_shifted(tensor, dim) for dim in dims]), out)


def _permute(rows: Examples, out: Tensor, x: Each, dims: Sequence[int]) -> Tensor:
    return x.rows.permute(0, *(_shifted(x.rows, dim) for dim in dims))


def _transpose(rows: Examples, out: Tensor, x: Each, first: int = 0, second: int = -1) -> Tensor:
    if not out.ndim:
        return x.rows
    return x.rows.transpose(_shifted(x.rows, first), _shifted(x.rows, second))


def _diagonal(
    rows: Examples, out: Tensor, x: Each, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    return x.rows.diagonal(offset, _shifted(x.rows, dim1), _shifted(x.rows, dim2))


def spread(rows: Examples, out: Tensor, value: Each | Tensor, *_: Any, **__: Any) -> Tensor:
    """Broadcasts each example to the result's shape."""
    return rows.aligned(value, out.ndim).expand(rows.count, *out.shape)


def _broadcast(rows: Examples, out: Tensor, x: Each, shape: Any, axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x.rows.shape[1:], strict=True))
    tensor = x.rows.reshape(rows.count, *(sizes.get(axis, 1) for axis in range(out.ndim)))
    return tensor.expand(rows.count, *out.shape)


def _cat(rows: Examples, out: Tensor, tensors: Sequence[Each | Tensor], dim: int = 0) -> Tensor:
    # An empty vector joins tensors of any rank.
    parts = [part for part in map(rows.of, tensors) if part.ndim == out.ndim + 1]
    return torch.cat(parts, _shifted(parts[0], dim))


def _reduce(
    function: Any,
    rows: Examples,
    out: Tensor,
    x: Each,
    dim: Sequence[int] | int | None = None,
    keepdim: bool = False,
    **_: Any,
) -> Tensor:
    tensor = _with_axis(rows, x).to(out.dtype)
    dims = [dim] if isinstance(dim, int) else dim or range(tensor.ndim - 1)
    return rows.like(function(tensor, [_shifted(tensor, each) for each in dims]), out)


def _reduce_listed(
    function: Any, rows: Examples, out: Tensor, x: Each, dims: Any, **_: Any
) -> Tensor:
    """In prims, an empty list of axes means none of them, and not all."""
    return _reduce(function, rows, out, x, dims) if dims is None or dims else x.rows


def _product(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in sorted(dims, reverse=True):
        tensor = tensor.prod(dim)
    return tensor


def _gather(rows: Examples, out: Tensor, x: Any, dim: int, index: Any, **_: Any) -> Tensor:
    tensor = _with_axis(rows, x)
    return rows.like(tensor.gather(_shifted(tensor, dim), _with_axis(rows, index)), out)


def _index_select(rows: Examples, out: Tensor, x: Any, dim: int, index: Any) -> Tensor:
    tensor = _with_axis(rows, x)
    dim = _shifted(tensor, dim)
    if not isinstance(index, Each):
        return rows.like(tensor.index_select(dim, index), out)
    index = _with_axis(rows, index).long()
    shape = [rows.count, *[1] * (tensor.ndim - 1)]
    shape[dim], whole = index.shape[1], list(tensor.shape)
    whole[dim] = index.shape[1]
    return rows.like(tensor.gather(dim, index.reshape(shape).expand(whole)), out)


class _Indexing:
    """One example's indices. They give `rank` axes, which start at axis `at` of what they pick."""

    def __init__(self, rows: Examples, indices: Indices) -> None:
        self._rows, self._indices = rows, indices
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        self.count, self.rank = len(given), max(rows.of(x).ndim - 1 for x in given.values())
        is_adjacent = max(given) - min(given) < len(given)
        self.at = min(given) if is_adjacent else 0
        self.axes = list(range(1, 1 + self.rank))
        self.moved_axes = [axis + self.at for axis in self.axes]
        self.keep_order = is_adjacent and not any(isinstance(x, Each) for x in indices)
        """Whether they serve as they are, after a slice of all the examples."""

    def by_example(self) -> list[Tensor | None]:
        return [
            x if not isinstance(x, Each) else self._rows.aligned(x, self.rank)
            for x in self._indices
        ]

    def with_examples(self) -> list[Tensor | None]:
        """Led by an index of the examples. What they pick then has the `axes` first."""
        own = torch.arange(self._rows.count).reshape(self._rows.count, *[1] * self.rank)
        return [own, *self.by_example()]


def _index(rows: Examples, out: Tensor, x: Each | Tensor, indices: Indices) -> Tensor:
    found = _Indexing(rows, indices)
    if not isinstance(x, Each):
        return aten.index(x, found.by_example()).movedim(found.at, 0)
    if found.keep_order:
        return aten.index(x.rows, [None, *indices])
    return aten.index(x.rows, found.with_examples()).movedim(found.axes, found.moved_axes)


def _index_put(
    rows: Examples, out: Tensor, x: Any, indices: Indices, values: Any, accumulate: bool = False
) -> Tensor:
    found = _Indexing(rows, indices)
    rank, new = out.ndim - found.count + found.rank, rows.of(values)
    # The values may have more axes than they fill, if those have the size 1.
    new = rows.aligned(Each(new.reshape(rows.count, *new.shape[max(1, new.ndim - rank) :])), rank)
    if found.keep_order:
        return aten.index_put(rows.of(x), [None, *indices], new, accumulate)
    new = new.movedim(found.moved_axes, found.axes)
    return aten.index_put(rows.of(x), found.with_examples(), new, accumulate)


def _uniform(rows: Examples, out: Tensor, key: Each, site: int, shape: Sequence[int]) -> Tensor:
    words = key.rows.t().reshape(-1, rows.count, *[1] * len(shape))
    return primitives.uniform_from_key(words, site, shape)


_REDUCTIONS = {"sum": torch.sum, "prod": _product, "amax": torch.amax, "amin": torch.amin}
AXIS_RULES: dict[Any, Callable[..., Any]] = {
    **{
        op: partial(_along, op)
        for op in (aten.slice, aten.select, aten.unfold, aten.cumsum, aten.cumprod)
    },
    aten.sort.stable: _sort,
    **dict.fromkeys([aten.flip, prims.rev], _flip),
    **dict.fromkeys([aten.permute, prims.transpose], _permute),
    **dict.fromkeys([aten.transpose, aten.t], _transpose),
    aten.diagonal: _diagonal,
    aten.expand: spread,
    prims.broadcast_in_dim: _broadcast,
    aten.repeat: lambda rows, out, x, counts: rows.aligned(x, out.ndim).repeat(1, *counts),
    **dict.fromkeys([aten.cat, prims.cat], _cat),
    aten.constant_pad_nd: lambda rows, out, x, *args: aten.constant_pad_nd(x.rows, *args),
    aten.view_as_real: lambda rows, out, x: torch.view_as_real(x.rows),
    aten.view_as_complex: lambda rows, out, x: torch.view_as_complex(x.rows.contiguous()),
    **{getattr(aten, name): partial(_reduce, each) for name, each in _REDUCTIONS.items()},
    **{getattr(prims, name): partial(_reduce_listed, each) for name, each in _REDUCTIONS.items()},
    aten.mean: partial(_reduce, torch.mean),
    aten.max.default: partial(_reduce, torch.amax),
    aten.min.default: partial(_reduce, torch.amin),
    aten.gather: _gather,
    aten.index_select: _index_select,
    **dict.fromkeys([aten.index, aten._unsafe_index], _index),
    **dict.fromkeys([aten.index_put, aten._unsafe_index_put], _index_put),
    primitives.uniform: _uniform,
}
