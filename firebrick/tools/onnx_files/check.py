"""Compares an ONNX file with eager on ordinary batches, extreme ones and other sizes."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from firebrick.export.pytrees import Arguments
from firebrick.export.replica import ModelTensors
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import Table
from firebrick.runtime.report import Report
from firebrick.tools.onnx_files.compare import OnnxComparison, OnnxFile
from firebrick.tools.onnx_files.extremes import extreme_batches
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.made_up import made_up_batches
from firebrick.tools.verification.reference.eager import EagerError
from firebrick.tools.verification.resizing import resized_batches
from firebrick.tools.verification.sequence import CallSequence
from firebrick.tools.verification.size_plan import SizePlan, shapes_at

STEPS = 4
# More bytes of input than this could take minutes, or all memory.
MOST_INPUT = 32 << 20


@dataclass(frozen=True)
class DynamicAxes:
    """The call with the file's dynamic axes as its free sizes, and more sizes to try.

    `rows` is the slot of the dimension that `batch_axis` leaves without a bound.
    """

    arguments: Arguments
    rows: int | None
    edges: Collection[Table]


class OnnxCheck:
    def __init__(self, path: Path, originals: ModelTensors) -> None:
        self.report = Report()
        self.wrong_tables: list[Table] = []
        self._file, self._originals = OnnxFile(path), originals
        self._generator = torch.Generator().manual_seed(0)

    def run(self, entry_points: Sequence[EntryPoint], axes: DynamicAxes) -> None:
        """Compares each entry point.

        They differ only in their number of rows, so only the first gets every kind of batch.
        """
        for entry_point in entry_points:
            comparison = OnnxComparison(self._file, self._originals, entry_point, self._generator)
            CallSequence(comparison, self._generator).run(STEPS, (), None)
            if entry_point is entry_points[0]:
                self._go_further(comparison, axes)
            self.report.comparisons += comparison.comparisons
            self.report.doubts += [] if comparison.miss else comparison.coverage.doubts()

    def _go_further(self, comparison: OnnxComparison, axes: DynamicAxes) -> None:
        example = example_leaves(comparison.entry_point.call.arguments)
        made_up = (
            None
            if comparison.miss
            else _step(comparison, "a made-up batch", made_up_batches(example))
        )
        sources = [example, made_up] if made_up else [example]
        if not comparison.draws:
            names = list(comparison.entry_point.call.arguments.leaves)
            # An example may be a dummy of zeros, which stays one when it is negated or scaled.
            for source in sources:
                for change, leaves in extreme_batches(source):
                    if not comparison.miss:
                        _step(comparison, change.format(*names), [leaves])
        if axes.arguments.dims:
            self._try_sizes(comparison, sources, axes)

    def _try_sizes(
        self, comparison: OnnxComparison, sources: list[list[Any]], axes: DynamicAxes
    ) -> None:
        dims = axes.arguments.dims
        for table in _tables(comparison.entry_point, axes):
            known = len(comparison.comparisons)
            batches = (
                batch
                for source in reversed(sources)
                for batch in resized_batches(axes.arguments, source, table, self._generator)
            )
            words = [
                f"{size} row{'s' * (size > 1)}" if slot == axes.rows else f"{dim['name']}={size}"
                for slot, (dim, size) in enumerate(zip(dims, table, strict=True))
            ]
            _step(comparison, " and ".join(words), batches)
            if not all(each.ok for each in comparison.comparisons[known:]):
                self.wrong_tables.append(table)


def _tables(entry_point: EntryPoint, axes: DynamicAxes) -> list[Table]:
    """The smallest sizes, odd ones, the bounds, a few numbers of rows, and the edges."""
    example, tables = tuple(dim["example"] for dim in axes.arguments.dims), []
    if own := len(entry_point.call.arguments.dims):
        plan = SizePlan(entry_point)
        planned = plan.smallest, *plan.least_of_each(), plan.odd(), plan.odd(0.5), *plan.largest()
        tables += [(*table, *example[own:]) for table in planned]
    if (slot := axes.rows) is not None:
        counts = 1, 2, 3, example[slot] + 1
        tables += [(*example[:slot], count, *example[slot + 1 :]) for count in counts]

    def input_bytes(table: Table) -> int:
        pairs = zip(axes.arguments.tensors(), shapes_at(axes.arguments.shapes, table), strict=True)
        return sum(x.itemsize * math.prod(shape) for x, shape in pairs)

    most = max(MOST_INPUT, *map(input_bytes, tables))
    for table in (table for table in sorted(axes.edges) if input_bytes(table) > most):
        slot = next(slot for slot, size in enumerate(table) if size > max(example[slot], 2))
        name = "rows" if slot == axes.rows else f"for {axes.arguments.dims[slot]['name']}"
        raise UnsupportedError(
            f"The model branches at {table[slot]} {name}, which are too many to try, and the file "
            "would hold one side. If it will get fewer, pass check=False, or --no-check."
        )
    return sorted({*tables, *axes.edges})


def _step(comparison: OnnxComparison, batch: str, options: Iterable[list[Any]]) -> list[Any] | None:
    """Compares on the first of `options` that eager accepts without NaN, and returns it."""
    comparison.batch = batch
    for leaves in options:
        try:
            situation = comparison.situation(leaves)
            eager = situation.run()
        except EagerError:
            continue
        if not eager.has_nan():
            comparison.step(situation, eager)
            return leaves
    return None
