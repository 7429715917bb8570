"""A private step's sample, of any size, as calls of programs that were built for fixed ones."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.batching import programs_by_rows
from firebrick.runtime.entry import Entry, Match
from firebrick.runtime.errors import ShapeError
from firebrick.runtime.privacy import Privacy

SECRET_WORDS = 4
"""The first is mixed into the model's own draws, and the others key the noise."""

Sample = dict[int, tuple[manifest.Program, list[np.ndarray], int]]
"""The programs that suit a batch, by their rows, each with its arrays and its number of rows."""


class Controls(NamedTuple):
    """A private program takes these as one array, after the batch and before the secret."""

    present: Any  # rows of the sample from this pass on; the mask hides those that follow
    limit: Any
    deviation: Any
    gradient_factor: Any
    loss_factor: Any


class Part(NamedTuple):
    program: manifest.Program
    arrays: list[np.ndarray]
    rows: int


class PrivateEntry(Entry):
    privacy: Privacy

    def match(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match:
        """Without noise."""
        part, *others = self.parts(self.sample(args, kwargs), noise_multiplier=0)
        if others:
            raise ShapeError(
                f"gradients got {sum(each.rows for each in (part, *others))} rows; it takes at "
                f"most the {part.rows} that were built. train_step and accumulate take any number."
            )
        return part.program, part.arrays

    def sample(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample:
        return programs_by_rows(self, 0, args, kwargs)

    def parts(self, fitting: Sample, noise_multiplier: float) -> list[Part]:
        """At least one. Only the first adds noise."""
        parts = []
        total, start, limit = fitting[max(fitting)][2], 0, self.privacy.max_grad_norm
        factors = 1 / (self.privacy.expected_batch_size or 1), 1 / max(total, 1)
        while True:
            size = min((size for size in fitting if size >= total - start), default=max(fitting))
            (program, arrays, _), rows = fitting[size], min(size, total - start)
            deviation = 0 if start else noise_multiplier * limit
            controls = np.array(Controls(total - start, limit, deviation, *factors), np.float64)
            # A known seed would tie each example's dropout to the presence of those before it.
            entropy = noise_multiplier and os.urandom(8 * SECRET_WORDS)
            secret = np.frombuffer(entropy, np.int64) if entropy else np.full(SECRET_WORDS, start)
            padded = [_padded(array, start, size) for array in arrays]
            parts.append(Part(program, [*padded, controls, secret], rows))
            if (start := start + rows) == total:
                return parts


def _padded(array: np.ndarray, start: int, size: int) -> np.ndarray:
    if not array.ndim:
        return array
    if len(rows := array[start : start + size]) == size:
        return rows
    padded = np.empty((size, *rows.shape[1:]), rows.dtype)
    # A real row is a surer index than 0.
    padded[: len(rows)], padded[len(rows) :] = rows, rows[0] if len(rows) else 0
    return padded
