"""Lazy values: tensors that are only an index expression until something needs them in memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from firebrick.compile.ir import expressions
from firebrick.compile.ir.affine import Affine, Shape, reordered
from firebrick.compile.ir.expressions import Buffer, Constant, Expression, Load, Position
from firebrick.runtime.sizes import UndecidedError


@dataclass(frozen=True)
class LazyValue:
    """A tensor of `shape`, whose `element` gives its value at each index."""

    shape: Shape
    element: Expression
    half: np.dtype | None = None  # the 16-bit type that it may be rounded to if it is stored

    @staticmethod
    def over(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> "LazyValue":
        return LazyValue(shape, Load(buffer, Affine.dense(shape, order)))

    @staticmethod
    def full(shape: Shape, value: float, dtype: np.dtype) -> "LazyValue":
        return LazyValue(shape, Constant(value, dtype))

    @staticmethod
    def positions(shape: Shape, axis: int) -> "LazyValue":
        """Each element's index along one axis."""
        return LazyValue(
            shape, Position(Affine(0, tuple(int(a == axis) for a in range(len(shape)))))
        )

    @property
    def dtype(self) -> np.dtype:
        return self.element.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.element, Load) and self.element.indirect is None

    @property
    def is_compact(self) -> bool:
        """Whether it is stored, and in 16 bits if `half` allows that."""
        return self.is_stored and (self.half is None or self.load.buffer.dtype.itemsize == 2)

    @property
    def load(self) -> Load:
        assert isinstance(self.element, Load)
        return self.element

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def view(self, shape: Sequence[int], change: Callable[[Affine], Affine | None]) -> "LazyValue":
        return LazyValue(tuple(shape), expressions.reindex([self.element], change)[0], self.half)

    def permute(self, order: Sequence[int]) -> "LazyValue":
        return self.view(reordered(self.shape, order), lambda address: address.select_axes(order))

    def narrow(self, axis: int, start: int, size: int, step: int = 1) -> "LazyValue":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.view(shape, lambda address: address.sliced(axis, start, step))

    def place(self, shape: Shape, axes: Sequence[int]) -> "LazyValue":
        """Broadcasts to `shape`. `axes` says where each of this value's axes goes."""
        own = {new: old for old, new in enumerate(axes) if self.shape[old] != 1}
        for new, old in own.items():
            # Some of torch's formulas for shapes leave this to the kernel.
            if self.shape[old] != shape[new]:
                raise UndecidedError(
                    f"it needs the sizes {self.shape[old]} and {shape[new]} to match"
                )
        sources = [own.get(axis) for axis in range(len(shape))]
        return self.view(shape, lambda address: address.select_axes(sources))

    def cast(self, dtype: np.dtype) -> "LazyValue":
        return LazyValue(self.shape, expressions.cast(self.element, dtype))
