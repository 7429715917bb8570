"""What the tasks on series share: training on random windows, and running on some."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from firebrick.runtime.errors import StateError
from firebrick.runtime.model import Model
from firebrick.runtime.tasks.loop import take_steps
from firebrick.runtime.tasks.series import Arrays, checked
from firebrick.runtime.tasks.settings import SeriesSettings, saved_settings
from firebrick.runtime.tasks.windows import Statistics, Windows, fitted_fields, statistics_of

STATISTICS_KEY = "firebrick.statistics"
MOST_WINDOWS = 4096  # that are cut at a time for predict


class SeriesTask:
    """The base of the tasks on series. A subclass names its task in `_task`."""

    _task: ClassVar[str]

    def __init__(self, model: Model) -> None:
        self.model = model
        self.settings = SeriesSettings(**saved_settings(model, self._task))

    def fit(self, series: Any, steps: int, *, seed: int = 0, anneal: bool = True) -> np.ndarray:
        """Train on random windows of the series.

        The first fit also finds the statistics that scale the covariates, and later ones keep them.
        Steps whose gradient is not finite are skipped, with a warning.

        Args:
            series: One series or a list of them. Each is a `Series`, or just its values.
            steps: How many batches to train on.
            seed: With the model's step count, it decides which windows are drawn.
            anneal: Whether the learning rate falls to zero along a cosine, and is then put back.
                A brick with its own schedule follows that instead.

        Returns:
            Each step's loss.

        Raises:
            InputError: A series is shorter than one window, is infinite, has a gap that the model
                does not take, or has other covariates than the model.
            StateError: Every step was skipped.
        """
        model, settings = self.model, self.settings
        arrays = checked(series, settings, settings.lookback + settings.horizon)
        windows = Windows(arrays, settings)
        origins = windows.training_origins()
        statistics = model.metadata.get(STATISTICS_KEY) or statistics_of(arrays, settings)

        def step(generator: np.random.Generator) -> float:
            chosen = generator.choice(origins, settings.batch_size)
            loss = model.train_step(**windows.cut(chosen, statistics, future=True).arrays).loss
            model.metadata[STATISTICS_KEY] = statistics
            return loss

        return take_steps(model, step, steps, seed, anneal)

    def _statistics(self, series: Arrays) -> Statistics:
        if fitted_fields(series, self.settings) and STATISTICS_KEY not in self.model.metadata:
            raise StateError("This model scales its inputs as in its training; call fit first.")
        return self.model.metadata.get(STATISTICS_KEY, {})

    def _predictions(
        self, windows: Windows, origins: np.ndarray, statistics: Statistics
    ) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]]:
        """The model's results on runs of the windows, with their centres and scales."""
        windows.check_lookbacks(origins)
        for start in range(0, len(origins), MOST_WINDOWS):
            batch = windows.cut(origins[start : start + MOST_WINDOWS], statistics, future=False)
            yield self.model.predict(**batch.arrays), batch.centre, batch.scale
