"""as_strided and its scatter, with the memory layout that they refer to passed in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from firebrick.export.ops.primitives import window

Ints = Sequence[int]


def read(
    base: Tensor,
    layout: Ints,
    base_offset: int,
    own_offset: int,
    size: Ints,
    stride: Ints,
    storage_offset: int | None = None,
) -> Tensor:
    start = own_offset if storage_offset is None else storage_offset
    return window(
        _memory(base, layout, base_offset, _end(size, stride, start)), size, stride, start
    )


def write(
    base: Tensor,
    layout: Ints,
    base_offset: int,
    own_offset: int,
    new: Tensor,
    size: Ints,
    stride: Ints,
    storage_offset: int | None = None,
) -> Tensor:
    start = own_offset if storage_offset is None else storage_offset
    memory = _memory(base, layout, base_offset, _end(size, stride, start))
    return window(_put(memory, size, stride, start, new), base.shape, layout, base_offset)


def write_at(base: Tensor, layout: Ints, offset: int, places: Tensor, new: Tensor) -> Tensor:
    """`places` count from the start of the memory, and are within the base."""
    memory = _memory(base, layout, offset, 0).index_put((places,), new)
    return window(memory, base.shape, layout, offset)


def _end(size: Ints, stride: Ints, start: int) -> int:
    return start + 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))


def _put(memory: Tensor, size: Ints, stride: Ints, start: int, values: Tensor) -> Tensor:
    places = window(torch.arange(memory.numel()), size, stride, start)
    return memory.index_put((places,), values.to(memory.dtype).expand(size))


def _memory(base: Tensor, layout: Ints, offset: int, needed: int) -> Tensor:
    """The tensor's storage as one row, with zeros where the tensor has no element."""
    order = sorted(range(base.ndim), key=lambda axis: -layout[axis])
    length = max(needed, _end(base.shape, layout, offset))
    if (
        length == base.numel()
        and torch.empty_strided(base.shape, layout).permute(order).is_contiguous()
    ):
        return base.permute(order).reshape(-1)
    return _put(base.new_zeros(length), base.shape, layout, offset, base)
