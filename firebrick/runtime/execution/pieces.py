"""Cuts a batch into the pieces of a micro-batch split."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from firebrick.runtime import manifest, sizes
from firebrick.runtime.execution.signatures import batched


class Piece(NamedTuple):
    place: np.ndarray  # the first argument of the split's programs; see `manifest.Split`
    rows: tuple[slice, ...]  # the index of its part of an array that has rows
    row_count: int


def splits_of(program: manifest.Program) -> list[manifest.Split]:
    """The ways to split its batch, from the fewest pieces to the most.

    With free rows one pair of programs serves them all, and each has twice the pieces of the last.
    """
    splits = list(program["splits"])
    if splits and sizes.is_free(rows := _rows(program, splits[0]["axis"])):
        while splits[-1]["count"] < sizes.bound(rows):
            splits.append({**splits[-1], "count": 2 * splits[-1]["count"]})
    return splits


def pieces_of(
    program: manifest.Program, split: manifest.Split, shapes: Sequence[Sequence[int]]
) -> list[Piece]:
    """The pieces of a batch with these shapes. Their numbers of rows differ by one at most."""
    axis, built = split["axis"], _rows(program, split["axis"])
    total = shapes[batched(program["inputs"], axis).index(True)][axis]
    is_free = sizes.is_free(built)
    count = min(split["count"], total // sizes.limits(built)[0]) if is_free else split["count"]
    edges = itertools.pairwise(total * number // count for number in range(count + 1))
    return [
        Piece(
            np.array([start, total, count] if is_free else number),
            (*[slice(None)] * axis, slice(start, stop)),
            stop - start,
        )
        for number, (start, stop) in enumerate(edges)
    ]


def arguments_of(
    program: manifest.Program, axis: int, piece: Piece, arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The piece's place, and then its rows of the arrays. DP-SGD's controls are passed whole."""
    pairs = itertools.zip_longest(arrays, batched(program["inputs"], axis))
    return [piece.place, *(array[piece.rows] if has_rows else array for array, has_rows in pairs)]


def _rows(program: manifest.Program, axis: int) -> int:
    first = next(slot for slot in program["inputs"] if len(slot["shape"]) > axis)
    return manifest.sizes_of(first)[axis]
