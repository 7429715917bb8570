"""Places blocks of bytes with known lifetimes in one run of memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from firebrick.runtime.manifest import aligned


class Block(NamedTuple):
    """In use from time `first` to time `last`, both included."""

    size: int
    first: int
    last: int


def load_over_time(blocks: Sequence[Block], end: int) -> np.ndarray:
    """The bytes in use at each time up to `end`, which is the least that any packing needs."""
    sizes, firsts, lasts = np.array(blocks, np.int64).reshape(-1, 3).T
    change = np.zeros(end + 2, np.int64)
    np.add.at(change, firsts, sizes)
    np.add.at(change, lasts + 1, -sizes)
    return change.cumsum()[:-1]


def pack(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """Each block's offset, and the total. The largest go first, each into the lowest gap."""
    order = sorted(range(len(blocks)), key=lambda number: -blocks[number].size)
    offsets = [0] * len(blocks)
    firsts, lasts, starts, stops = np.zeros((4, len(blocks)), np.int64)
    for count, number in enumerate(order):
        size, first, last = blocks[number]
        size = aligned(max(size, 1))
        rivals = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first))
        rivals = rivals[starts[rivals].argsort()]
        free_from = np.maximum.accumulate(np.append(0, stops[rivals]))
        fits = np.append(starts[rivals] - free_from[:-1] >= size, True)
        offsets[number] = start = int(free_from[fits.argmax()])
        firsts[count], lasts[count], starts[count], stops[count] = first, last, start, start + size
    return offsets, int(stops.max(initial=0))
