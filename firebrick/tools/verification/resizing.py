"""Batches at other sizes, made from one batch so that the model is likely to take them.

Each free axis is stretched or thinned evenly, and keeps both of its ends. So inputs stay aligned
with each other, padding stays where it was, and what was sorted stays sorted. Nothing says whether
an integer is an id or points into a free axis, so each input has several options for eager to try.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firebrick.export.pytrees import Arguments
from firebrick.runtime import sizes
from firebrick.runtime.manifest import Table
from firebrick.tools.verification.batches import distinct, is_constant, is_whole, variants
from firebrick.tools.verification.made_up import HIDING, made_up_batches

MOST_BATCHES = 12


class _Axis(NamedTuple):
    """A free size, with its length in the batch that is given and in the one that is made."""

    size: int
    old: int
    new: int


def resized_batches(
    arguments: Arguments,
    leaves: Sequence[Any],
    table: Table,
    generator: torch.Generator,
    most: int = MOST_BATCHES,
) -> Iterator[list[Any]]:
    """Yields up to `most` candidates at the sizes in `table`, from the most varied to the safest.

    `leaves` are a batch for `arguments`, at any sizes.
    """
    owns = [
        {
            number: _Axis(size, leaf.shape[number], sizes.evaluate(size, table))
            for number, size in enumerate(shape)
            if sizes.is_free(size)
        }
        for leaf, shape in zip(leaves, arguments.shapes, strict=True)
    ]
    axes = list(dict.fromkeys(axis for own in owns for axis in own.values()))
    options = [
        _options(str(name).lower(), leaf, own, axes, generator)
        for name, leaf, own in zip(arguments.leaves, leaves, owns, strict=True)
    ]
    *bolder, safest = dict.fromkeys(_choices([len(each) - 1 for each in options]))
    for choice in (*bolder[: most - 1], safest):
        yield [each[number] for each, number in zip(options, choice, strict=True)]


def _choices(lasts: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Each input's option. One input falls back at a time, so that the others stay varied."""
    for level in range(max(lasts, default=0) + 1):
        levels = [min(level, last) for last in lasts]
        for index, own in enumerate(levels):
            if levels.count(0) < len(levels) - 1:
                yield tuple(own * (other == index) for other in range(len(levels)))
        yield tuple(levels)


def _options(
    name: str, leaf: Any, own: dict[int, _Axis], axes: Sequence[_Axis], generator: torch.Generator
) -> list[Any]:
    if isinstance(leaf, float):
        return [*variants(leaf, 1, generator)[:1], leaf]
    shape = [own[number].new if number in own else size for number, size in enumerate(leaf.shape)]
    if not leaf.numel() or 0 in shape:
        return distinct([leaf.new_ones(shape), leaf.new_zeros(shape)])
    plain = _stretched(leaf, own)
    if _is_mask(leaf):
        visible = _visible(leaf, own)
        found = [_one_unpadded(_none_hidden(plain, leaf, own, visible), leaf, own, visible)]
    elif is_whole(leaf) and leaf.double().abs().max() < 2**31:
        found = list(_integers(name, leaf, plain, own, axes, generator))
    else:
        found = [*variants(plain, 1, generator)[:1], plain, *next(made_up_batches([plain]))]
    varied = variants(found[0], 1, generator)[:1] if is_constant(leaf) else []
    found = [each.contiguous() for each in (*varied, *found)]
    options = distinct(found)
    return options if torch.equal(options[-1], found[-1]) else [*options, found[-1]]


def _stretched(leaf: Tensor, own: dict[int, _Axis]) -> Tensor:
    for number, axis in own.items():
        places = torch.linspace(0, axis.old - 1, axis.new, dtype=torch.float64)
        is_real = leaf.is_floating_point() and not is_whole(leaf)
        if is_real and axis.old > 1 and (leaf.diff(dim=number) > 0).all():  # times must still rise
            below, above = (leaf.index_select(number, x.long()) for x in (places, places.ceil()))
            weights = places.frac().to(leaf.dtype).view(-1, *[1] * (leaf.ndim - number - 1))
            leaf = below.lerp(above, weights)
        else:
            leaf = leaf.index_select(number, places.round().long())
    return leaf


def _is_mask(leaf: Tensor) -> bool:
    is_additive = leaf.is_floating_point() and bool(((leaf == 0) | (leaf <= -HIDING)).all())
    return is_additive or bool(((leaf == 0) | (leaf == 1)).all())


def _visible(mask: Tensor, own: dict[int, _Axis]) -> Tensor:
    """Where a mask shows a token. That may be 0 or 1, and the padding may be at either end."""
    rows = _rows(mask, max(own)) if own else mask.reshape(1, -1)
    unpadded = rows[(rows == rows[:, :1]).all(-1)]
    value = unpadded[0, 0] if len(unpadded) else rows[0, 0 if is_constant(rows[:, 0]) else -1]
    return mask == value


def _none_hidden(made: Tensor, leaf: Tensor, own: dict[int, _Axis], counts: Tensor) -> Tensor:
    """Gives each row that has lost all the elements which count one such element of `leaf`."""
    if not own or (max(own) == 0 and leaf.ndim > 1) or not counts.any():
        return made
    made, axis = made.clone(), max(own)
    is_lost = ~_stretched(counts, own).any(axis)
    made.select(axis, -1).masked_fill_(is_lost, leaf[counts][0])
    return made


def _one_unpadded(made: Tensor, mask: Tensor, own: dict[int, _Axis], visible: Tensor) -> Tensor:
    """A batch that was padded only to its longest row keeps one row without padding."""
    if mask.ndim != 2 or 0 not in own or not visible.all(1).any():
        return made
    if not _stretched(visible, own).all(1).any():
        made = torch.cat([mask[visible][0].expand(1, made.shape[1]), made[1:]])
    return made


def _rows(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])


def _integers(
    name: str,
    leaf: Tensor,
    plain: Tensor,
    own: dict[int, _Axis],
    axes: Sequence[_Axis],
    generator: torch.Generator,
) -> Iterator[Tensor]:
    """Options for ids, labels, positions, indices and lengths. Negative ones are left alone."""
    values, plain = leaf.long(), plain.long()
    least, most = (int(each) for each in values.aminmax())
    plain = _none_hidden(plain, values, own, values >= 0)
    mixed = _mixed(plain, values, own, generator)
    # The axes that the values could point into, the likeliest first.
    holding = sorted(
        (axis for axis in axes if 0 < most <= axis.old),
        key=lambda axis: (axis.old != most, axis in own.values(), axis.old, axis.new),
    )
    found = list(_positions(name, values, plain, own, generator))
    for axis in holding[:1]:
        if (most == axis.old and axis not in own.values()) or "len" in name:
            found += [_as_lengths(each, axis, fills=most == axis.old) for each in (mixed, plain)]
        elif most == axis.old - 1:
            found.append(_as_indices(mixed, axis))
        elif least > 0 and most > axis.new:
            found.append(_as_lengths(mixed, axis))
    shrunk = [axis for axis in holding if axis.new <= most]
    found.append(_as_indices(mixed, holding[0]) if set(holding[:1]) & set(shrunk) else mixed)
    found.append(plain.clamp(max=min((max(axis.new - 1, 0) for axis in shrunk), default=most)))
    found.append(torch.full_like(plain, least > 0))
    limit = torch.iinfo(torch.int64 if leaf.is_floating_point() else leaf.dtype).max
    return (each.clamp(max=limit).to(leaf.dtype) for each in found)


def _mixed(
    plain: Tensor, leaf: Tensor, own: dict[int, _Axis], generator: torch.Generator
) -> Tensor:
    """Draws each element from elsewhere along the free axes, so that repeated rows differ.

    Zeros and negative values stay in place, as they are often padding. So does anything sorted.
    """
    steps = [leaf.diff(dim=number) for number, axis in own.items() if axis.old > 2]
    if not own or any(x.any() and ((x >= 0).all() or (x <= 0).all()) for x in steps):
        return plain
    places = [
        torch.randint(size, plain.shape, generator=generator)
        if number in own
        else torch.arange(size).view(-1, *[1] * (leaf.ndim - number - 1))
        for number, size in enumerate(leaf.shape)
    ]
    drawn = leaf[tuple(places)]
    return torch.where((plain > 0) & (drawn > 0), drawn, plain)


def _positions(
    name: str, leaf: Tensor, plain: Tensor, own: dict[int, _Axis], generator: torch.Generator
) -> Iterator[Tensor]:
    """Continues values that count along a free axis, or that are a permutation of it."""
    for number, axis in reversed(own.items()):
        if axis.old < 2 and "pos" not in name:
            continue
        counting = torch.arange(axis.new).view(-1, *[1] * (leaf.ndim - number - 1))
        if (leaf.diff(dim=number) == 1).all():
            yield plain.narrow(number, 0, 1) + counting
            yield counting.expand_as(plain)
        elif (_rows(leaf, number).sort().values == torch.arange(axis.old)).all():
            yield torch.rand(plain.shape, generator=generator).argsort(number)


def _as_lengths(values: Tensor, axis: _Axis, *, fills: bool = False) -> Tensor:
    """With `fills`, the longest is the whole axis, even if the row that had that length is gone."""
    whole = max(int(values.max()), 1) if fills else axis.old
    scaled = (values * axis.new // whole).clamp(min=min(axis.new, 1))
    return torch.where(values > 0, scaled, values)


def _as_indices(values: Tensor, axis: _Axis) -> Tensor:
    last = max(axis.new - 1, 0)
    return torch.where(values > 0, (values * last // max(axis.old - 1, 1)).clamp(max=last), values)
