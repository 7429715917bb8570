"""Serves a call with any number of rows, in pieces that the built programs take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import ShapeError
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.execution.shapes import Axis
from firebrick.runtime.execution.signatures import CallSizes, Match, Signatures, batched
from firebrick.runtime.format.arrays import placed_like

Run = Callable[[Match, int], list[np.ndarray]]
"""From a program's inputs, and the call counter that it draws from, to its outputs."""
Rank = Callable[[CallSizes], float]
"""How far down the memory ladder such a call would run."""


class _Option(NamedTuple):
    """A program that fits a call but for its number of rows."""

    whole: Match  # with the call's arrays, and the sizes that they would have at the bound of rows
    rows: Axis
    has_rows: list[bool]


class Rows:
    """A call's rows along an axis. Raises ShapeError if its other sizes fit no program."""

    def __init__(
        self, signatures: Signatures, axis: int, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._signatures, self._axis, self._options = signatures, axis, []
        candidates, reasons = signatures.candidates(args, kwargs), []
        for program, arrays in candidates:
            try:
                self._options.append(self._option(program, arrays))
            except ShapeError as error:
                reasons.append(str(error))
        if not self._options:
            raise signatures.shape_error(candidates, reasons)
        self._largest = largest = max(self._options, key=lambda option: option.rows.lengths[-1])
        self.program, self.arrays, self.sizes = largest.whole
        self.count: int = self.arrays[largest.has_rows.index(True)].shape[axis]
        self.most: int = largest.rows.lengths[-1]
        self.are_free = largest.rows.dim is not None

    def piece(self, start: int, most: int | None = None) -> tuple[Match, int]:
        """The next rows from `start`, up to `most` of them if they are free, and how many.

        It pads them only if no program takes that number.
        """
        wanted, before = min(self.count - start, most or self.most), (slice(None),) * self._axis
        option = min(
            (each for each in self._options if each.rows.lengths[-1] >= wanted),
            key=lambda each: each.rows.fitting(wanted),
            default=self._largest,
        )
        size = option.rows.fitting(wanted)
        count = min(size, self.count - start)

        def cut(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
            if count == size:
                return array[*before, start : start + size]
            if count:  # padding repeats a real row, as zeros could be an invalid index
                rows = np.minimum(np.arange(size), count - 1)
                padded = np.asarray(array[*before, start:]).take(rows, self._axis)
            else:
                padded = np.zeros(_with(shape, self._axis, size), array.dtype)
            return placed_like([padded], [array])[0]

        program, arrays, whole = option.whole
        triples = zip(arrays, whole.shapes, option.has_rows, strict=True)
        arrays = [cut(array, shape) if has_rows else array for array, shape, has_rows in triples]
        sizes = self._signatures.sizes(program, tuple(array.shape for array in arrays))
        return Match(program, arrays, sizes), count

    def _option(self, program: manifest.Program, arrays: list[np.ndarray]) -> _Option:
        axis, has_rows = self._axis, batched(program["inputs"], self._axis)
        if not any(has_rows):
            raise ShapeError(f"No input has the batch axis {axis}.")
        built = self._signatures.shapes(program).axes
        rows = built[has_rows.index(True)][axis]
        shapes, counts = [], dict[int, str]()
        for slot, axes, array, is_cut in zip(
            program["inputs"], built, arrays, has_rows, strict=True
        ):
            shape = array.shape
            if is_cut and array.ndim == len(axes):
                counts.setdefault(shape[axis], slot["name"])
                if not shape[axis]:  # the longest of no rows has the length 0
                    shape = tuple(
                        n or (x.lengths[0] if x.dim else 0)
                        for n, x in zip(shape, axes, strict=True)
                    )
                shape = _with(shape, axis, rows.lengths[-1])
            shapes.append(shape)
        sizes = self._signatures.sizes(program, tuple(shapes))
        if len(counts) > 1:
            (count, name), (other, other_name), *_ = counts.items()
            raise ShapeError(
                f"The size of axis {axis} of {name} is {count}, and that of axis {axis} of "
                f"{other_name} is {other}. Both are the rows, so they must be equal."
            )
        return _Option(Match(program, arrays, sizes), rows, has_rows)


def predict_rows(run: Run, rows: Rows, axis: int, rank: Rank) -> Any:
    """Runs a call of any number of rows in pieces, and joins their results."""
    before, start, most = (slice(None),) * axis, 0, _most_rows(rows, rank)
    results = [
        np.empty(_with(manifest.shape_at(slot, rows.sizes.table), axis, rows.count), slot["dtype"])
        for slot in rows.program["outputs"]
    ]
    while start < rows.count:
        piece, count = rows.piece(start, most)
        # Each piece needs its own random draws. Steps use the counters from 1 up, so go down.
        outputs = run(piece, -start % 2**63 if piece.program.get("rows_draw") else 0)
        for result, output in zip(results, outputs, strict=True):
            result[*before, start : start + count] = np.asarray(output)[*before, :count]
        start += count
    return assemble(rows.program["result"], placed_like(results, rows.arrays))


def _most_rows(rows: Rows, rank: Rank) -> int:
    """The largest piece among those that run highest on the ladder.

    Random draws follow the pieces, and a memory limit must not change them.
    """
    ranks = {(count := min(rows.count, rows.most)): 0.0}
    while rows.are_free and count and not rows.program.get("rows_draw"):
        ranks[count] = rank(rows.piece(0, count)[0].sizes)
        count = -(-count // 2) if ranks[count] and count > 1 else 0
    return min(ranks, key=ranks.__getitem__)


def _with(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return *shape[:axis], length, *shape[axis + 1 :]
