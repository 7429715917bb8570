"""Finds the values of a program's free dimensions from the shapes of a call's inputs."""

from collections.abc import Sequence
from typing import NamedTuple

from firebrick.runtime import manifest, sizes
from firebrick.runtime.errors import ShapeError
from firebrick.runtime.manifest import Table

Shape = tuple[int, ...]
KEPT_SHAPES = 1024
"""A cache by a call's shapes has at most this many entries."""


class Recent(dict):
    """A cache by shapes, which forgets its oldest entry when it is full."""

    def keep(self, key: object, value: object) -> None:
        if len(self) >= KEPT_SHAPES:
            self.pop(next(iter(self.copy())), None)  # another thread may be adding to it
        self[key] = value


class Axis(NamedTuple):
    """An input's axis. It has one of the `lengths`, which a free one takes in step with `dim`."""

    size: int
    lengths: range
    dim: sizes.Dim | None

    @staticmethod
    def of(size: int) -> "Axis":
        """`size` is a number, or a multiple of one dimension plus a number."""
        if not sizes.is_free(size):
            return Axis(size, range(size, size + 1), None)
        (dim,) = sizes.dims_of(size)
        first, second = (sizes.evaluate(size, {dim.slot: dim.low + n}) for n in (0, 1))
        step = second - first
        return Axis(size, range(first, first + step * (dim.high - dim.low) + 1, step), dim)

    def fitting(self, length: int) -> int:
        """The shortest length that holds this many, or else the longest."""
        lengths = self.lengths
        return lengths[min(max(0, -((lengths.start - length) // lengths.step)), len(lengths) - 1)]


class InputShapes:
    """The shapes that one program takes."""

    def __init__(self, program: manifest.Program) -> None:
        self._names = [slot["name"] for slot in program["inputs"]]
        self.axes = [list(map(Axis.of, manifest.sizes_of(slot))) for slot in program["inputs"]]
        self._least = [dim["min"] for dim in program.get("dims", [])]

    def table(self, shapes: Sequence[Sequence[int]]) -> Table:
        """The dimensions' values in a call. Raises ShapeError if the shapes do not fit."""
        table = self._least.copy()
        first: dict[int, tuple[str, int, Axis]] = {}  # the axis that gave each slot its value
        for name, axes, shape in zip(self._names, self.axes, shapes, strict=False):
            if len(shape) != len(axes):
                raise ShapeError(f"{name} has {len(shape)} axes, and must have {len(axes)}.")
            for number, (axis, length) in enumerate(zip(axes, shape, strict=True)):
                place = f"axis {number} of {name}"
                if length not in axis.lengths:
                    raise ShapeError(f"The size of {place} is {length}, {_misfit(axis, length)}.")
                if dim := axis.dim:
                    value = dim.low + axis.lengths.index(length)
                    if dim.slot in first and value != table[dim.slot]:
                        raise _disagreement(first[dim.slot], (place, length, axis))
                    table[dim.slot] = value
                    first.setdefault(dim.slot, (place, length, axis))
        return tuple(table)


def table_for(program: manifest.Program, shapes: Sequence[Sequence[int]]) -> Table:
    """The table of sizes that these shapes of the inputs imply. Raises ShapeError if none does."""
    return InputShapes(program).table(shapes)


def _misfit(axis: Axis, length: int) -> str:
    if not axis.dim:
        return f"but it is fixed at {axis.size}"
    if length > axis.lengths[-1]:
        return f"but {axis.size} is at most {axis.lengths[-1]}"
    if length < axis.lengths[0]:
        return f"but {axis.size} is at least {axis.lengths[0]}"
    above = axis.fitting(length)
    return f"which is not of the form {axis.size}, as {above - axis.lengths.step} and {above} are"


def _disagreement(first: tuple[str, int, Axis], second: tuple[str, int, Axis]) -> ShapeError:
    (here, length, axis), (there, other, other_axis) = first, second
    if axis.size == other_axis.size:
        rule = f"Both are {axis.size}, so they must be equal."
    else:
        expected = other_axis.lengths[axis.lengths.index(length)]
        rule = f"They are {axis.size} and {other_axis.size}, so the second must be {expected}."
    return ShapeError(f"The size of {here} is {length}, and that of {there} is {other}. {rule}")
