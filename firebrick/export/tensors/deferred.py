"""Tensors whose values are not in memory, and are read a range at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from firebrick.export.dtypes import numpy_dtype
from firebrick.runtime.format.container import TensorFile
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.goldens import digest_pieces
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.system.platform import OS

PIECE = 1 << 18
"""Tensors are read this many elements at a time, which keeps every temporary small."""
TEMPORARY = Spill(None)
"""Where a build keeps what it has no room for in memory."""


class DeferredTensor(ABC):
    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.size = tuple(shape), dtype, math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """The flat elements `start:stop` in a new array. Every read gives the same values."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(0, self.size).reshape(self.shape), dtype)


class Zeros(DeferredTensor):
    @staticmethod
    def like(tensor: Any) -> "Zeros":
        return Zeros(tensor.shape, numpy_dtype(tensor.dtype))

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.zeros(stop - start, self.dtype)


Values = np.ndarray | DeferredTensor


def ranges(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cuts `start:stop` into ranges at the multiples of `PIECE`."""
    for first in range(start - start % PIECE, stop, PIECE):
        yield max(first, start), min(first + PIECE, stop)


def read(values: Values, start: int, stop: int) -> np.ndarray:
    if isinstance(values, DeferredTensor):
        return values.read(start, stop)
    return values.reshape(-1)[start:stop]


def pieces(values: Values) -> Iterator[np.ndarray]:
    if isinstance(values, np.ndarray | np.generic) and 0 < values.size <= PIECE:
        return iter([np.ravel(values)])
    values = values if isinstance(values, DeferredTensor) else np.ravel(values)
    return (read(values, start, stop) for start, stop in ranges(0, values.size))


def digest_of(values: Values) -> np.ndarray:
    return digest_pieces(pieces(values), values.dtype)


def same_values(a: Values, b: Values) -> bool:
    """Whether the shapes and all the bits are equal."""
    if a is b:
        return True
    pairs = zip(pieces(a), pieces(b), strict=True)
    return a.shape == b.shape and all(x.tobytes() == y.tobytes() for x, y in pairs)


class StoredTensor(DeferredTensor):
    """A tensor in `source`, from byte `offset` on. It is read, not mapped, so never resident."""

    def __init__(
        self, shape: Sequence[int], dtype: np.dtype, source: Storage | TensorFile, offset: int = 0
    ) -> None:
        super().__init__(shape, dtype)
        self.source, self._offset = source, offset

    def read(self, start: int, stop: int) -> np.ndarray:
        trim_heap(stop - start)
        array = np.empty(stop - start, self.dtype)
        self.source.read(self._offset + start * array.itemsize, array.view(np.uint8))
        return array


def spilled(like: Any, parts: Iterable[np.ndarray]) -> StoredTensor:
    """Joins the parts in a temporary file. `like` has the whole's `shape` and `nbytes`."""
    storage, start = TEMPORARY.room(like.nbytes), 0
    for part in parts:
        storage.write(start, np.ravel(part).view(np.uint8))
        start += part.nbytes
        trim_heap(part.size)
    return StoredTensor(like.shape, part.dtype, storage)


def trim_heap(elements: float = math.inf) -> None:
    """Call it after freeing this many elements. Small parts do not repay it."""
    if elements > PIECE:
        OS.trim_heap()


def put_away(array: np.ndarray) -> StoredTensor:
    return spilled(array, [array])
