"""Learns a table, and makes up rows like its own."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from numbers import Real
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError, StateError
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.tasks.loop import check_integer, take_steps
from firebrick.runtime.tasks.settings import saved_settings
from firebrick.runtime.tasks.tables.batches import Batches, Conditional, Sequences, one_hot
from firebrick.runtime.tasks.tables.cells import cells_of
from firebrick.runtime.tasks.tables.encoding import decode, encode
from firebrick.runtime.tasks.tables.phases import Phase
from firebrick.runtime.tasks.tables.poisson import Poisson
from firebrick.runtime.tasks.tables.scales import Scale
from firebrick.runtime.tasks.tables.scores import sample_scores
from firebrick.runtime.tasks.tables.settings import TASK, TableSettings
from firebrick.runtime.tasks.tables.teachers import Teachers, epsilon_of

LEARNED_KEY = "firebrick.table"
MOST_BATCHES = 8  # that are sampled at a time


class Synthesizer:
    """Learns a table, and makes up rows like its own.

    Only "dp-ctgan" and "pate-gan" protect the rows. Any other model's weights can give them away.

    Args:
        model: A loaded brick, built from one of the zoo's table generators, such as "tvae".

    Attributes:
        model: Holds all that is learned, so saving or cloning it is enough.
        settings: The brick's `columns`, its training `phases`, and how it encodes rows.

    Raises:
        BrickError: The brick is for another task, or for none.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.settings = TableSettings.restored(saved_settings(model, TASK))

    def fit(
        self, table: Any, steps: int | Sequence[int], *, seed: int = 0
    ) -> dict[str, np.ndarray]:
        """Train on a table, in each of the model's phases in turn.

        The first fit also finds the numbers' ranges and transforms, and later ones keep them.

        Args:
            table: A dict of columns, a data frame or a structured array, with the brick's columns.
                A model of sequences also takes a list of tables.
            steps: How many steps each phase takes, or a list with a number for each.
            seed: With the model's step counts, it decides which rows are drawn. A private model
                draws its rows from the operating system's entropy.

        Returns:
            Each objective's losses, by its name.

        Raises:
            InputError: The columns are not the brick's, or a cell is missing, unknown or out of
                range where the brick does not allow that. The message names the column and the row.
            StateError: Every step of a phase was skipped, as no gradient was finite.
        """
        phases = self.settings.phases
        counts: Any = steps if isinstance(steps, list | tuple) else [steps] * len(phases)
        if len(counts) != len(phases):
            raise InputError(f"steps has {len(counts)} numbers; this model's phases are {phases}.")
        for count in counts:
            check_integer("steps", count, least=0 if counts is steps else 1)
        check_integer("steps", sum(counts), least=1)
        check_integer("seed", seed, least=0)
        batches = self._batches(table, seed)
        self.model.metadata[LEARNED_KEY] = batches.learned
        losses: dict[str, list[float]] = {name: [] for name in self.model.objectives}
        with batches.training():
            for objectives, count in zip(phases, counts, strict=True):
                if count:
                    phase = Phase(objectives, batches, losses)
                    take_steps(phase, phase.step, count, seed, self.settings.anneal)
        return {name: np.array(each) for name, each in losses.items()}

    def sample(self, rows: int, *, seed: int | None = None) -> dict[str, np.ndarray]:
        """Make up new rows.

        Args:
            rows: How many rows, or for a model of sequences, how many of those.
            seed: The same one gives the same rows. Without it, they differ every time.

        Returns:
            An array for each column, in the table's own units and labels: [rows], or for sequences
            [rows, length]. A missing number is NaN, and a missing label None.

        Raises:
            InputError: `rows` or `seed` is not an integer in range.
            StateError: The model has not been fitted, or its output is not finite.
        """
        check_integer("rows", rows, least=1)
        if seed is not None:
            check_integer("seed", seed, least=0)
        if not (learned := self.model.metadata.get(LEARNED_KEY)):
            raise StateError("This model has not seen a table; call fit first.")
        settings, generator = self.settings, np.random.default_rng(seed)
        most, pieces = MOST_BATCHES * settings.batch_size, []
        for start in range(0, rows, most):
            scores = self._scores(min(most, rows - start), learned, generator)
            if not np.isfinite(scores).all():
                raise StateError("The model's rows are not finite; train a new one at a lower lr.")
            pieces.append(decode(scores.reshape(-1, settings.width), _scales(learned), settings))
        shape = (rows, settings.length) if settings.length else (rows,)
        return {
            name: np.concatenate([p[name] for p in pieces]).reshape(shape) for name in pieces[0]
        }

    def epsilon(self, delta: float) -> float:
        """Work out the privacy budget that fitting has spent so far.

        Args:
            delta: The chance with which the guarantee may fail, between 0 and 1.

        Returns:
            An upper bound on epsilon. It is infinite if the model is not private, or if data has
            reached it without noise.

        Raises:
            InputError: `delta` is out of range.
            MissingExtraError: The model trains by DP-SGD, and the `privacy` extra is not installed.
        """
        if not (isinstance(delta, Real) and 0 < float(delta) < 1):
            raise InputError(f"delta is {delta!r}; it must lie between 0 and 1.")
        settings, learned = self.settings, self.model.metadata.get(LEARNED_KEY, {})
        if settings.batching == "poisson":
            return self.model.epsilon(delta) + settings.count_epsilon * ("chances" in learned)
        if settings.batching == "teachers" and not session_of(self.model).account.is_open:
            return epsilon_of(learned["log_moments"], delta) if "log_moments" in learned else 0.0
        return math.inf

    def _batches(self, table: Any, seed: int) -> Batches:
        model, settings = self.model, self.settings
        tables = table if settings.length and isinstance(table, list) and table else [table]
        parts = [cells_of(each, settings.columns) for each in tables]
        cells = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        learned = dict(model.metadata.get(LEARNED_KEY, {}))
        if not learned:
            found = {
                each.name: Scale.found(each, cells[each.name], settings)
                for each in settings.numbers
            }
            learned["scales"] = {name: asdict(scale) for name, scale in found.items()}
        generator = np.random.default_rng(
            [seed, *(t.step_count for t in model.objectives.values())]
        )
        kinds = {"windows": Sequences, "teachers": Teachers, "poisson": Poisson}
        kind = kinds.get(settings.batching, Conditional if settings.condition_width else Batches)
        encoded = encode(cells, _scales(learned), settings, generator)
        lengths = [len(part[settings.columns[0].name]) for part in parts]
        return kind(model, settings, encoded, lengths, learned, generator)

    def _scores(
        self, rows: int, learned: dict[str, Any], generator: np.random.Generator
    ) -> np.ndarray:
        given = {}
        if width := self.settings.condition_width:
            given["condition"] = one_hot(generator.choice(width, rows, p=learned["chances"]), width)
        return sample_scores(self.model, self.settings, rows, generator, **given)


def _scales(learned: dict[str, Any]) -> dict[str, Scale]:
    return {name: Scale(**saved) for name, saved in learned["scales"].items()}
