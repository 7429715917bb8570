"""Matches a call's arguments with the program that was built for their shapes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import ArgumentError, ShapeError
from firebrick.runtime.execution.pytrees import collect
from firebrick.runtime.execution.shapes import InputShapes, Recent, Shape
from firebrick.runtime.format.arrays import as_array
from firebrick.runtime.manifest import describe

Candidate = tuple[manifest.Program, list[np.ndarray]]
"""A program, and the call's arrays in the order of its inputs."""

_FREEING = 'Build with dynamic_shapes= to free a size, as in {0: torch.export.Dim("rows", max=64)}'


@dataclass(frozen=True, eq=False, slots=True)
class CallSizes:
    """A program at the sizes of a call. Calls of one shape share it, so it keys caches cheaply."""

    program: manifest.Program
    shapes: tuple[Shape, ...]  # of its inputs
    table: manifest.Table

    @staticmethod
    def smallest(program: manifest.Program) -> "CallSizes":
        table = manifest.table_at(program, "min")
        shapes = tuple(manifest.shape_at(slot, table) for slot in program["inputs"])
        return CallSizes(program, shapes, table)

    def __str__(self) -> str:
        pairs = zip(self.program.get("dims", []), self.table, strict=True)
        return ", ".join(f"{dim['name']}={value}" for dim, value in pairs)


class Match(NamedTuple):
    program: manifest.Program
    arrays: list[np.ndarray]
    sizes: CallSizes


class Signatures:
    """One entry point of a brick, such as predict, with a program for each range of shapes."""

    def __init__(
        self, name: str, spec: manifest.Entry, as_input: Callable[[Any, str], Any] = as_array
    ) -> None:
        self.name, self.spec, self._as_input = name, spec, as_input
        self._programs = sorted(spec["programs"], key=lambda each: bool(each.get("dims")))
        self._shapes: dict[int, InputShapes] = {}
        self._sizes = Recent()
        self._plain = Recent()  # the usual call, plain arrays by position, needs no walk

    def match(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match:
        """Raises ShapeError if no program takes these shapes. Fixed programs are tried first."""
        if match := self.find(args, kwargs):
            return match
        candidates, reasons = self.candidates(args, kwargs), []
        for program, arrays in candidates:
            try:
                self.sizes(program, tuple(array.shape for array in arrays))
            except ShapeError as error:
                reasons.append(str(error))
        raise self.shape_error(candidates, reasons)

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match | None:
        """As `match`, but None if only the shapes do not fit."""
        types = tuple([type(a) is np.ndarray and (a.dtype, a.shape) for a in args])
        if not kwargs and (sizes := self._plain.get(types)):
            return _new(Match, (sizes.program, list(args), sizes))
        for program, arrays in self.candidates(args, kwargs):
            with suppress(ShapeError):
                sizes = self.sizes(program, tuple([array.shape for array in arrays]))
                if not kwargs and len(args) == len(arrays) and all(map(_is_plain, args, arrays)):
                    self._plain.keep(types, sizes)
                return Match(program, arrays, sizes)
        return None

    def shapes(self, program: manifest.Program) -> InputShapes:
        if id(program) not in self._shapes:
            self._shapes[id(program)] = InputShapes(program)
        return self._shapes[id(program)]

    def sizes(self, program: manifest.Program, shapes: tuple[Shape, ...]) -> CallSizes:
        """Raises ShapeError, with the reason alone, if the program does not take these shapes."""
        if (sizes := self._sizes.get(key := (id(program), shapes))) is None:
            sizes = CallSizes(program, shapes, self.shapes(program).table(shapes))
            self._sizes.keep(key, sizes)
        return sizes

    def candidates(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Candidate]:
        """The programs whose arguments nest as the call's do, whatever their shapes."""
        found, errors = [], []
        for program in self._programs:
            try:
                found.append((program, self._arrays(program, args, kwargs)))
            except ArgumentError as error:
                errors.append(str(error))
        if not found:
            raise ArgumentError(" Or: ".join(dict.fromkeys(errors)))
        return found

    def shape_error(self, candidates: list[Candidate], reasons: Sequence[str]) -> ShapeError:
        """`reasons` says why each candidate does not fit."""
        program, arrays = candidates[-1]
        got = ", ".join(
            f"{slot['name']}: {describe(array.dtype, array.shape)}"
            for slot, array in zip(program["inputs"], arrays, strict=True)
        )
        built = "; or ".join(signature(other) for other, _ in candidates)
        # Among several fixed shapes, no one's reason says more than the list does.
        reason = reasons[-1] if len(candidates) == 1 or program.get("dims") else ""
        advice = " ".join(filter(None, [reason, self._advice(program, arrays)]))
        return ShapeError(f"{self.name} got {got}; this brick has {built}.\n{advice}".rstrip())

    def _advice(self, program: manifest.Program, arrays: Sequence[np.ndarray]) -> str:
        pairs = list(zip(self.shapes(program).axes, arrays, strict=True))
        if any(len(axes) != array.ndim for axes, array in pairs):
            return "Build with firebrick.Shapes(...) to add shapes."
        misfits = [
            (number, axis, length)
            for axes, array in pairs
            for number, (axis, length) in enumerate(zip(axes, array.shape, strict=True))
            if length not in axis.lengths
        ]
        advice = []
        if any(not axis.dim for _, axis, _ in misfits):
            advice.append(f"{_FREEING}, or with firebrick.Shapes(...) to add shapes.")
        elif any(length > axis.lengths[-1] for _, axis, length in misfits):
            advice.append("Nothing was cut short. For more, build with a larger max.")
        only_rows = {number for number, _, _ in misfits} == {0}
        if self.name == "predict" and self.spec["batch_axis"] is None and only_rows:
            advice.append("Recipe(batch_axis=0) serves any batch size.")
        return " ".join(advice)

    def _arrays(
        self, program: manifest.Program, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[np.ndarray]:
        trees = program["arguments"]
        if kwargs or len(args) != len(trees) or not self.spec["positional"]:
            args = self._in_order(list(trees), args, kwargs)
        leaves: list[Any] = []
        for (name, tree), value in zip(trees.items(), args, strict=True):
            collect(tree, value, name, leaves)
        slots = program["inputs"]
        return [
            self._as_input(leaf, slot["name"]) for leaf, slot in zip(leaves, slots, strict=True)
        ]

    def _in_order(
        self, names: list[str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        by_position = len(names) if self.spec["positional"] else 0
        if len(args) > by_position or kwargs.keys() != set(names[len(args) :]):
            keywords = f" and the keywords {', '.join(kwargs)}" if kwargs else ""
            how = "" if self.spec["positional"] else " by keyword"
            raise ArgumentError(
                f"{self.name} got {len(args)} positional argument{'s' * (len(args) != 1)}"
                f"{keywords}; this brick takes {len(names)}{how}: {', '.join(names)}."
            )
        return [*args, *(kwargs[name] for name in names[len(args) :])]


_new = tuple.__new__  # skips a named tuple's constructor, which is written in Python


def _is_plain(given: Any, array: np.ndarray) -> bool:
    return type(given) is np.ndarray and given is array


def signature(program: manifest.Program) -> str:
    """The program's inputs in words, for messages."""
    inputs = ", ".join(
        f"{slot['name']}: {describe(slot['dtype'], manifest.sizes_of(slot))}"
        for slot in program["inputs"]
    )
    dims = (f"{dim['name']} from {dim['min']} to {dim['max']}" for dim in program.get("dims", []))
    return f"{inputs} ({ranges})" if (ranges := ", ".join(dims)) else inputs


def built_rows(inputs: Sequence[manifest.Tensor], axis: int) -> int | None:
    """The batch size, or its bound: that of the first input which has the axis."""
    return next((slot["shape"][axis] for slot in inputs if len(slot["shape"]) > axis), None)


def batched(inputs: Sequence[manifest.Tensor], axis: int) -> list[bool]:
    """Which inputs have rows. The others are passed whole to every piece."""
    lengths = [slot.get("sizes", slot["shape"])[axis : axis + 1] for slot in inputs]
    rows = next(filter(None, lengths), None)
    pairs = zip(inputs, lengths, strict=True)
    return [length == rows and not slot.get("shared") for slot, length in pairs]
