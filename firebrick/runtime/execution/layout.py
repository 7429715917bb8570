"""Where one call's arrays lie in the arena, and how much of the arena it touches."""

import math
import mmap
import struct
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest, sizes
from firebrick.runtime.manifest import Table

KEY, SCALED_KEY = struct.Struct("<QQ"), struct.Struct("<QQd")

Bytes = Callable[[int, int, bool], np.ndarray]
"""From an offset in the arena, a size and whether it is an input, to where Python reaches it."""


class Elsewhere(NamedTuple):
    """In place of the view of an array that stays on a GPU. Filling it does nothing."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __setitem__(self, index: Any, array: Any) -> None:
        pass


class Layout(NamedTuple):
    """Dense views at a call's own sizes."""

    inputs: list[Any]
    outputs: list[Any]
    flags: memoryview
    key: memoryview | None
    sizes: memoryview | None  # where `table` goes
    table: bytes
    transfers: Any = None  # if the views are of a mirror, the copies to the arena and from it


class Layouts:
    """Makes the layouts of one schedule."""

    def __init__(self, program: manifest.Program, schedule: manifest.Schedule) -> None:
        self._program, self._schedule = program, schedule
        self._inputs, self._outputs = (
            [
                (at, np.dtype(tensor["dtype"]), manifest.sizes_of(tensor))
                for at, tensor in zip(offsets, tensors, strict=True)
            ]
            for offsets, tensors in (
                (schedule["inputs"], manifest.all_inputs(program)),
                (schedule["outputs"], program["outputs"]),
            )
        )

    def at(
        self,
        table: Table,
        reach: Bytes,
        but_inputs: Container[int] = (),
        but_outputs: Container[int] = (),
    ) -> Layout:
        """The inputs and outputs with the last two arguments' numbers are `Elsewhere`."""

        def view(is_input: bool, number: int, at: int, dtype: np.dtype, free: Sequence[int]) -> Any:
            shape = [sizes.evaluate(size, table) for size in free]
            if number in (but_inputs if is_input else but_outputs):
                return Elsewhere(tuple(shape), dtype)
            return np.ndarray(shape, dtype, reach(at, math.prod(shape) * dtype.itemsize, is_input))

        program, schedule = self._program, self._schedule
        key, key_size = schedule["key"], (SCALED_KEY if program["scales_loss"] else KEY).size
        packed = struct.pack(f"<{len(table)}q", *table)
        return Layout(
            [view(True, n, *each) for n, each in enumerate(self._inputs)],
            [view(False, n, *each) for n, each in enumerate(self._outputs)],
            reach(schedule["flags"], len(program["checks"]), False).data,
            None if key is None else reach(key, key_size, True).data,
            reach(schedule["sizes"], len(packed), True).data if "sizes" in schedule else None,
            packed,
        )


class Footprints:
    """Finds the pages of the arena that a schedule touches in a call."""

    def __init__(self, schedule: manifest.Schedule) -> None:
        extents = schedule.get("extents", [(schedule["scratch_size"], [0])])
        self._lengths = [sizes.decode(length) for length, _ in extents]
        self._counts = [len(offsets) for _, offsets in extents]
        self._starts = np.array([at for _, offsets in extents for at in offsets], np.int64)

    def at(self, table: Table) -> np.ndarray:
        """Ranges of whole pages, as rows of (first byte, end)."""
        lengths = np.array([sizes.evaluate(length, table) for length in self._lengths], np.int64)
        stops = self._starts + lengths.repeat(self._counts)
        pages = np.stack([self._starts // mmap.PAGESIZE, -(-stops // mmap.PAGESIZE)], 1)
        return union(pages[stops > self._starts] * mmap.PAGESIZE)


def union(*ranges: np.ndarray) -> np.ndarray:
    """The same bytes as ranges that are in order and apart."""
    joined = np.concatenate(ranges)
    starts, stops = joined[joined[:, 0].argsort()].T
    stops = np.maximum.accumulate(stops)
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return np.stack(
        [np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])], 1
    )


def total(ranges: np.ndarray) -> int:
    return int((ranges[:, 1] - ranges[:, 0]).sum())
