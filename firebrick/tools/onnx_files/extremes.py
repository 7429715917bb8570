"""Batches of extreme values, on which another runtime's ops most often differ from torch's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.runtime.goldens import MASKING_SIZE

LARGER = 32


def extreme_batches(leaves: Sequence[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yields (description, batch), with one input changed in each batch.

    The description is a format string that takes the inputs' names.
    """
    for index, leaf in enumerate(leaves):
        for change, other in _extremes(torch.as_tensor(leaf)):
            value = other.item() if isinstance(leaf, float) else other
            yield change.format(f"{{{index}}}"), [*leaves[:index], value, *leaves[index + 1 :]]


def _extremes(x: Tensor) -> Iterator[tuple[str, Tensor]]:
    if not x.numel():
        return
    is_float = x.is_floating_point() or x.is_complex()
    are_flags = bool(((x == 0) | (x == 1)).all())
    may_hide = x.is_floating_point() and bool(((x == 0) | (x <= -MASKING_SIZE)).all())
    # These fills hide a whole row in a mask, or in the padding ids or lengths that give a mask.
    for fill in (0, *[1] * (are_flags or not is_float), *[-math.inf] * may_hide):
        yield f"{{}} filled with {fill}", torch.full_like(x, fill)
        if x.ndim > 1:
            changed = x.clone(memory_format=torch.contiguous_format)
            changed.flatten(0, -2)[0] = fill
            yield f"a row of {{}} filled with {fill}", changed
    if not (are_flags or may_hide) and x.dtype.is_signed:
        yield "{} negated", -x
        if is_float:
            yield f"{{}} times {LARGER}", x * LARGER
