"""Serving any number of independent rows from programs built for fixed numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.entry import Entry
from firebrick.runtime.trees import assemble

Run = Callable[[manifest.Program, list[np.ndarray], int], list[np.ndarray]]
"""From a program's inputs, and the call counter that it draws from, to its outputs."""


def built_rows(inputs: Sequence[manifest.Tensor], axis: int) -> int | None:
    """The batch size: that of the first input which has the axis."""
    return next((slot["shape"][axis] for slot in inputs if len(slot["shape"]) > axis), None)


def batched(inputs: Sequence[manifest.Tensor], axis: int) -> list[bool]:
    """Which inputs have rows. The others are passed whole to every piece."""
    rows = built_rows(inputs, axis)
    return [slot["shape"][axis : axis + 1] == [rows] and not slot.get("shared") for slot in inputs]


def programs_by_rows(
    entry: Entry, axis: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[int, tuple[manifest.Program, list[np.ndarray], int]]:
    """Those that fit a call but for its rows, each with the call's arrays and number of rows."""
    candidates = entry.candidates(args, kwargs)
    fitting = {
        built_rows(program["inputs"], axis) or 0: (program, arrays, rows)
        for program, arrays in candidates
        if (rows := _given_rows(program["inputs"], arrays, axis)) is not None
    }
    if not fitting:
        raise entry.shape_error(candidates)
    return fitting


def predict_rows(
    run: Run, entry: Entry, axis: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    fitting = programs_by_rows(entry, axis, args, kwargs)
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
        # Steps and methods count up, so the pieces that draw numbers of their own count down.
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
