"""The ways to draw a table's rows for training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.model import Model
from firebrick.runtime.results import Step
from firebrick.runtime.tasks.tables.encoding import Encoded
from firebrick.runtime.tasks.tables.settings import TableSettings

Arrays = dict[str, np.ndarray]


@dataclass
class Batches:
    """Draws every row with the same chance. Subclasses draw in other ways."""

    model: Model
    settings: TableSettings
    table: Encoded
    lengths: Sequence[int]
    """The rows of each table that was joined into `table`."""
    learned: dict[str, Any]
    """What the model's metadata keeps of its tables."""
    generator: np.random.Generator

    def __post_init__(self) -> None:
        self.prepare()

    def prepare(self) -> None:
        pass

    @contextmanager
    def training(self) -> Iterator[None]:
        """A private model's batches are covered by its own account, so they count as public."""
        trainers = list(self.model.objectives.values()) if self.settings.is_private else []
        former = [trainer.public_data for trainer in trainers]
        try:
            for trainer in trainers:
                trainer.public_data = True
            yield
        finally:
            for trainer, was_public in zip(trainers, former, strict=True):
                trainer.public_data = was_public

    def train(self, objective: str) -> Step:
        names = self.settings.arguments[objective]
        arrays = self.draw(names) if names else {}
        return self.model.objectives[objective].train_step(**{n: arrays[n] for n in names})

    def draw(self, names: Sequence[str]) -> Arrays:
        places = self.generator.integers(len(self.table), size=self.settings.batch_size)
        return {"rows": self.table.rows(places), "observed": self.table.observed.take(places, 0)}


class Sequences(Batches):
    """Runs of consecutive rows, none of which crosses from one table to the next."""

    def prepare(self) -> None:
        length, ends = self.settings.length, np.cumsum(self.lengths)
        if (shortest := min(self.lengths)) < length:
            raise InputError(f"A table has {shortest} rows; this brick's sequences have {length}.")
        pairs = zip(ends, self.lengths, strict=True)
        self._starts = np.concatenate([np.arange(end - n, end - length + 1) for end, n in pairs])

    def draw(self, names: Sequence[str]) -> Arrays:
        starts = self.generator.choice(self._starts, (self.settings.batch_size, 1))
        return {"rows": self.table.rows(starts + np.arange(self.settings.length))}


class Conditional(Batches):
    """CTGAN's: a column, then a label by the logarithm of its count, then a row that has it."""

    def prepare(self) -> None:
        conditions = self.conditions_of_rows()
        self._counts = self.count(conditions)
        self._members = np.argsort(conditions, axis=None, kind="stable") // conditions.shape[1]
        self._firsts = self._counts.cumsum() - self._counts
        self._chances = chances(np.log1p(self._counts), self.settings)
        self.learned["chances"] = chances(self._counts, self.settings).tolist()

    def conditions_of_rows(self) -> np.ndarray:
        first = self.settings.first_category
        return self.table.slots[:, first:] - self.settings.starts[first]

    def count(self, conditions: np.ndarray) -> np.ndarray:
        return np.bincount(conditions.ravel(), minlength=self.settings.condition_width)

    def draw(self, names: Sequence[str]) -> Arrays:
        width = self.settings.condition_width
        chosen = self.generator.choice(width, self.settings.batch_size, p=self._chances)
        arrays = {"condition": one_hot(chosen, width)}
        if "rows" in names:
            members = self._firsts[chosen] + self.generator.integers(self._counts[chosen])
            arrays["rows"] = self.table.rows(self._members[members])
        return arrays


def chances(weights: np.ndarray, settings: TableSettings) -> np.ndarray:
    """Each condition's chance, if a column is drawn evenly and then its label by `weights`."""
    sizes = [group.size for group in settings.groups[settings.first_category :]]
    totals = np.add.reduceat(weights, np.cumsum(sizes) - sizes)
    return weights / np.repeat(totals, sizes) / len(sizes)


def one_hot(chosen: np.ndarray, width: int) -> np.ndarray:
    rows = np.zeros((len(chosen), width), np.float32)
    rows[np.arange(len(chosen)), chosen] = 1
    return rows
