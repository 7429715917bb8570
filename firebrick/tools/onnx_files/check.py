"""Compares an ONNX file with eager on ordinary batches, extreme ones and other batch sizes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from firebrick.export.replica import ModelTensors
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.report import Report
from firebrick.tools.onnx_files.compare import OnnxComparison, OnnxFile
from firebrick.tools.onnx_files.extremes import extreme_batches
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.checks.batch_axis import with_rows
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.made_up import made_up_batches
from firebrick.tools.verification.reference.eager import EagerError
from firebrick.tools.verification.sequence import CallSequence

STEPS = 4
# More bytes of input than this could take minutes, or all memory.
MOST_INPUT = 32 << 20


@dataclass(frozen=True)
class DynamicAxis:
    """The file's batch axis, which inputs have it, and the row counts to try."""

    axis: int
    split: Sequence[bool]
    counts: Collection[int]


class OnnxCheck:
    def __init__(self, path: Path, originals: ModelTensors) -> None:
        self.report = Report()
        self.wrong_counts: list[int] = []
        self._file, self._originals = OnnxFile(path), originals
        self._generator = torch.Generator().manual_seed(0)

    def run(self, entry_points: Sequence[EntryPoint], rows: DynamicAxis | None) -> None:
        """Compares each entry point.

        They differ only in their number of rows, so only the first gets every kind of batch.
        """
        for entry_point in entry_points:
            comparison = OnnxComparison(self._file, self._originals, entry_point, self._generator)
            CallSequence(comparison, self._generator).run(STEPS, (), None)
            if entry_point is entry_points[0]:
                self._go_further(comparison, rows)
            self.report.comparisons += comparison.comparisons
            self.report.doubts += [] if comparison.miss else comparison.coverage.doubts()

    def _go_further(self, comparison: OnnxComparison, rows: DynamicAxis | None) -> None:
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
        if rows:
            self._try_rows(comparison, sources, rows)

    def _try_rows(
        self, comparison: OnnxComparison, sources: list[list[Any]], rows: DynamicAxis
    ) -> None:
        example = sources[0]
        sizes = [(x.nbytes, x.shape[rows.axis]) for x in compress(example, rows.split)]
        built, most = sizes[0][1], MOST_INPUT // max(sum(size // n for size, n in sizes), 1)
        for count in sorted(rows.counts):
            if count > max(most, built + 1, 3):
                raise UnsupportedError(
                    f"The model branches at {count} rows, which are too many to try, and the file "
                    "would hold one side. If it will get fewer, pass check=False, or --no-check."
                )
            known, options = len(comparison.comparisons), (sources[::-1], [example])
            batches = (with_rows(each, rows.split, rows.axis, count) for each in options)
            _step(comparison, f"{count} row{'s' * (count > 1)}", batches)
            if not all(each.ok for each in comparison.comparisons[known:]):
                self.wrong_counts.append(count)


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
