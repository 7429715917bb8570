"""Batches that are like the example in kind, and hold none of its values.

An example is usually real data, and a brick is given away. All that a made-up batch takes from it
is each input's kind (ids, a mask, probabilities, sorted or symmetric) and its rough range.
"""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

# An additive mask hides an element with a value at or below minus this.
HIDING = 1e4
# This avoids drawing the user's example again, if that was drawn after manual_seed(0).
_UNUSUAL_SEED = 0x9E3779B9


class _Range(Enum):
    """Where the values lie. Each is tried if the model has rejected those before it."""

    USUAL = auto()  # floats of size 1, and integers up to the example's power of two
    SMALL = auto()  # floats between 0 and 1, and the least integers
    ROUGH = auto()  # between the powers of two that lie within the example's range
    INSIDE = auto()  # strictly between the example's least and greatest


def made_up_batches(example: Sequence[Any], seed: int = 0) -> Iterator[list[Any]]:
    """Yields candidates for a valid batch. The first ones reveal least about the example."""
    generator = torch.Generator().manual_seed(_UNUSUAL_SEED + seed)
    for extent in (_Range.USUAL, *_Range):
        yield [_like(leaf, extent, generator) for leaf in example]


def _like(leaf: Any, extent: _Range, generator: torch.Generator) -> Any:
    if isinstance(leaf, float):
        number = torch.tensor(leaf, dtype=torch.float64)
        return _floats(number, extent, generator).float().item()
    if not leaf.numel() or leaf.is_complex():
        return torch.randn(leaf.shape, generator=generator, dtype=torch.complex64).to(leaf.dtype)
    x = leaf.double()
    is_float = leaf.is_floating_point()
    if is_float and not x.nan_to_num().any():  # a dummy, which says nothing of its kind
        made = _floats(x, _Range.SMALL, generator)
    elif ((x == 0) | (x == 1)).all():
        made = _flags(x.bool(), generator)
    elif is_float and ((x == 0) | (x <= -HIDING)).all():
        made = torch.where(_flags(x < 0, generator), leaf.min(), 0)
    elif (x == x.round()).all() and x.isfinite().all():
        made = _in_order_of(x, _integers(x, extent, generator))
    else:
        made = _in_order_of(x, _structured(x, _floats(x, extent, generator)))
    return made.to(leaf.dtype).contiguous()


def _flags(x: Tensor, generator: torch.Generator) -> Tensor:
    """Random booleans like `x`. A mask's rows start as the example's do, so none is all hidden."""
    # A constant reveals nothing, and another value may be invalid, as for a token type or a length.
    if not x.any() or (x.all() and x.ndim < 2):
        return x.clone()
    if x.shape[-1] == 1:
        return torch.rand(x.shape, generator=generator) < 0.5
    width = x.shape[-1]
    if x.ndim > 1 and (x.sum(-1) == 1).all():
        chosen = torch.randint(width, (*x.shape[:-1], 1), generator=generator)
        return torch.arange(width) == chosen
    lengths = torch.randint(max(1, width // 2), width, (*x.shape[:-1], 1), generator=generator)
    first = x[..., 0].double().mean() >= 0.5
    return (torch.arange(width) < lengths) == first


def _integers(x: Tensor, extent: _Range, generator: torch.Generator) -> Tensor:
    """Ids, labels and lengths stay valid by being no larger than one that the example has."""
    least, most = (int(each) for each in x.clamp(-(2**61), 2**61).aminmax())
    # A single negative value among the others is an ignore index.
    if least < 0 < most and (x[x < 0] == least).all():
        least = 0
    low = min(1, least) if least >= 0 else -_power_below(-least)
    high = _power_below(most) if most > 0 else -_power_above(-most)
    width = x.shape[-1] if x.ndim else 1
    is_distinct = width > 1 and bool((x.sort().values.diff() > 0).all())
    first = low if low + width - 1 <= most else least
    if extent is _Range.SMALL:
        high = min(high, low + 1)
    elif extent is not _Range.USUAL:
        low = _power_above(least) if least > 0 else low
    if extent is _Range.INSIDE and most - least > 1:
        low, high = least + 1, most - 1
    low = min(low, high)
    made = torch.randint(low, high + 1, x.shape, generator=generator)
    if is_distinct:  # positions, a permutation or rows to write to
        low = low if low + width - 1 <= most else first
        steps = max(1, (high - low + 1) // width)
        ranks = torch.rand(x.shape, generator=generator).argsort()
        made = low + ranks * steps + made % steps
    return made


def _floats(x: Tensor, extent: _Range, generator: torch.Generator) -> Tensor:
    finite = x[x.isfinite()]
    least, most = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    low, high = -1.0 if least < 0 else 0.0, 1.0 if most > 0 or least == 0 else 0.0
    if extent is _Range.SMALL:
        low, high = 0.0, 1.0
    elif extent is _Range.INSIDE and least < most:
        low, high = least, most
    elif extent is not _Range.USUAL and (size := max(-least, most)):
        size = 2.0 ** math.floor(math.log2(size))
        low, high = low * size, high * size
    uniform = 0.05 + 0.9 * torch.rand(x.shape, generator=generator, dtype=torch.float64)
    return low + (high - low) * uniform


def _structured(x: Tensor, made: Tensor) -> Tensor:
    """Gives `made` the structure of `x`: probabilities, or a symmetric or triangular matrix.

    The matrices get a strong diagonal, so that they have an inverse.
    """
    if x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1:
        identity = torch.eye(x.shape[-1], dtype=made.dtype)
        if torch.allclose(x, x.mT):
            return made @ made.mT / len(identity) + identity
        for triangle in (torch.tril, torch.triu):
            if torch.equal(x, triangle(x)):
                return triangle(made) / len(identity) + identity
    for axis in reversed(range(x.ndim)):
        if x.shape[axis] > 1 and x.min() >= 0 and ((x.sum(axis) - 1).abs() < 1e-4).all():
            return made / made.sum(axis, keepdim=True)
    return made


def _in_order_of(x: Tensor, made: Tensor) -> Tensor:
    """Sorts `made` if `x` is sorted, as times, offsets and lengths may have to be.

    If `x` rises from 0, as offsets do, so does the result.
    """
    if not x.ndim or x.shape[-1] < 2:
        return made
    if (x.diff() <= 0).all():
        return made.sort(descending=True).values
    if (x.diff() >= 0).all():
        made = made.sort().values
        if not x[..., 0].any():
            made[..., 0] = 0
    return made


def _power_below(number: int) -> int:
    return 1 << number.bit_length() - 1


def _power_above(number: int) -> int:
    return number and 1 << (number - 1).bit_length()
