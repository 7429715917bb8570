"""Matches a call's arguments with the program that was built for their shapes.

`Signatures` finds an exact match. The functions after it serve a call with any number of rows, by
cutting and padding it to the built batch sizes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import ArgumentError, ShapeError
from firebrick.runtime.execution.pytrees import assemble, collect
from firebrick.runtime.format.arrays import as_array
from firebrick.runtime.manifest import describe

Match = tuple[manifest.Program, list[np.ndarray]]
"""A program, and the call's arrays in the order of its inputs."""
Run = Callable[[manifest.Program, list[np.ndarray], int], list[np.ndarray]]
"""From a program's inputs, and the call counter that it draws from, to its outputs."""


class Signatures:
    """One entry point of a brick, such as predict, with a program for each built shape."""

    def __init__(self, name: str, spec: manifest.Entry) -> None:
        self.name, self.spec = name, spec
        # The usual call, plain arrays by position, needs no walk through its arguments.
        self._plain: dict[tuple[Any, ...], manifest.Program] = {
            tuple((np.dtype(s["dtype"]), tuple(s["shape"])) for s in program["inputs"]): program
            for program in reversed(spec["programs"])
            if spec["positional"] and all("array" in t for t in program["arguments"].values())
        }

    def match(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match:
        types = tuple([type(a) is np.ndarray and (a.dtype, a.shape) for a in args])
        if not kwargs and (plain := self._plain.get(types)):
            return plain, list(args)
        candidates = self.candidates(args, kwargs)
        for program, arrays in candidates:
            if [list(array.shape) for array in arrays] == [s["shape"] for s in program["inputs"]]:
                return program, arrays
        raise self.shape_error(candidates)

    def candidates(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Match]:
        """The programs whose arguments nest as the call's do, whatever their shapes."""
        found, errors = [], []
        for program in self.spec["programs"]:
            try:
                found.append((program, self._arrays(program, args, kwargs)))
            except ArgumentError as error:
                errors.append(str(error))
        if not found:
            raise ArgumentError(" Or: ".join(dict.fromkeys(errors)))
        return found

    def shape_error(self, candidates: list[Match]) -> ShapeError:
        program, arrays = candidates[0]
        slots = program["inputs"]
        got = ", ".join(
            f"{slot['name']}: {describe(array.dtype, array.shape)}"
            for slot, array in zip(slots, arrays, strict=True)
        )
        built = "; or ".join(signature(other) for other, _ in candidates)
        only_rows_differ = all(
            list(array.shape[1:]) == slot["shape"][1:] and array.ndim == len(slot["shape"])
            for slot, array in zip(slots, arrays, strict=True)
        )
        if self.name == "predict" and self.spec["batch_axis"] is None and only_rows_differ:
            advice = "Build with Recipe(batch_axis=0) to serve any batch size."
        else:
            advice = "Build with firebrick.Shapes(...) to add shapes."
        return ShapeError(f"{self.name} got {got}; this brick has {built}.\n{advice}")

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
        return [as_array(leaf, slot["name"]) for leaf, slot in zip(leaves, slots, strict=True)]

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


def signature(program: manifest.Program) -> str:
    """The program's inputs in words, for messages."""
    return ", ".join(
        f"{slot['name']}: {describe(slot['dtype'], slot['shape'])}" for slot in program["inputs"]
    )


def built_rows(inputs: Sequence[manifest.Tensor], axis: int) -> int | None:
    """The batch size: that of the first input which has the axis."""
    return next((slot["shape"][axis] for slot in inputs if len(slot["shape"]) > axis), None)


def batched(inputs: Sequence[manifest.Tensor], axis: int) -> list[bool]:
    """Which inputs have rows. The others are passed whole to every piece."""
    rows = built_rows(inputs, axis)
    return [slot["shape"][axis : axis + 1] == [rows] and not slot.get("shared") for slot in inputs]


def programs_by_rows(
    signatures: Signatures, axis: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[int, tuple[manifest.Program, list[np.ndarray], int]]:
    """The programs that fit a call but for its number of rows, by their own number.

    Each comes with the call's arrays and the call's number of rows.
    """
    candidates = signatures.candidates(args, kwargs)
    fitting = {
        built_rows(program["inputs"], axis) or 0: (program, arrays, rows)
        for program, arrays in candidates
        if (rows := _given_rows(program["inputs"], arrays, axis)) is not None
    }
    if not fitting:
        raise signatures.shape_error(candidates)
    return fitting


def predict_rows(
    run: Run, signatures: Signatures, axis: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Runs a call of any number of rows in built batches, and joins their results."""
    fitting = programs_by_rows(signatures, axis, args, kwargs)
    program, arrays, rows = fitting[max(fitting)]
    before = (slice(None),) * axis
    results = [
        np.empty([*slot["shape"][:axis], rows, *slot["shape"][axis + 1 :]], slot["dtype"])
        for slot in program["outputs"]
    ]
    start = 0
    while start < rows:
        size = min((size for size in fitting if size >= rows - start), default=max(fitting))
        program, arrays, _ = fitting[size]
        stop = min(start + size, rows)
        # Padding repeats a real row, as zeros could be an invalid index.
        chosen = np.minimum(np.arange(start, start + size), rows - 1)
        pairs = zip(arrays, batched(program["inputs"], axis), strict=True)
        piece: Any = (*before, chosen)
        inputs = [array[piece] if split else array for array, split in pairs]
        # Each piece needs its own random draws. Steps use the counters from 1 up, so go down.
        outputs = run(program, inputs, -start % 2**63 if program.get("rows_draw") else 0)
        for result, output in zip(results, outputs, strict=True):
            result[*before, start:stop] = output[*before, : stop - start]
        start = stop
    return assemble(program["result"], results)


def _given_rows(inputs: list[manifest.Tensor], arrays: list[np.ndarray], axis: int) -> int | None:
    """The call's number of rows, if its shapes are the built ones but for that."""
    counts = set()
    for slot, array, split in zip(inputs, arrays, batched(inputs, axis), strict=True):
        shape = list(array.shape)
        if split and len(shape) > axis:
            counts.add(shape[axis])
            shape[axis] = slot["shape"][axis]
        if shape != slot["shape"]:
            return None
    return counts.pop() if len(counts) == 1 else None
