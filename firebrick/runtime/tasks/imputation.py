"""Plausible values for the gaps in a series."""

from typing import Any

import numpy as np

from firebrick.runtime.tasks.fitting import SeriesTask
from firebrick.runtime.tasks.loop import check_integer
from firebrick.runtime.tasks.noise import NoiseSchedule
from firebrick.runtime.tasks.sampling import denoise
from firebrick.runtime.tasks.series import Arrays, checked, is_many
from firebrick.runtime.tasks.windows import Windows

SCHEDULE_KEY = "firebrick.schedule"


class Imputer(SeriesTask):
    """Trains a brick on series with or without gaps, and fills the gaps of others.

    Args:
        model: A loaded brick, built from one of the zoo's imputers, such as "csdi".

    Attributes:
        model: Holds all that is learned, so saving or cloning it is enough.
        settings: The brick's `lookback`, which is a window's length, `channels` and scaling.

    Raises:
        BrickError: The brick is for another task, or for none.
    """

    _task = "imputation"

    def impute(
        self, series: Any, samples: int = 20, *, steps: int | None = None, seed: int = 0
    ) -> np.ndarray | list[np.ndarray]:
        """Draw plausible values for the gaps, which are NaN or masked.

        Args:
            series: One series or a list of them. Each is a `Series`, or just its values.
            samples: How many times to fill each series.
            steps: How many denoising steps to take. By default, every timestep of the model.
            seed: For the noise.

        Returns:
            [samples, time], with a last axis of channels if there are several, or for a list of
            series a list of those. They equal the series wherever it has a value.

        Raises:
            InputError: A series is shorter than the lookback, or does not fit the model.
            StateError: The model scales its inputs by statistics that `fit` has yet to find.
        """
        check_integer("samples", samples, 1)
        check_integer("seed", seed, 0)
        generator, settings = np.random.default_rng(seed), self.settings
        filled = [
            self._impute(each, samples, steps, generator)
            for each in checked(series, settings, settings.lookback)
        ]
        return filled if is_many(series, settings) else filled[0]

    def _impute(
        self, series: Arrays, samples: int, steps: int | None, generator: np.random.Generator
    ) -> np.ndarray:
        """Fills one window at a time. Only the last overlaps another, to end with the series."""
        values, lookback = series["values"], self.settings.lookback
        schedule = NoiseSchedule(**self.model.metadata[SCHEDULE_KEY])
        windows, statistics = Windows([series], self.settings), self._statistics(series)
        filled, start = np.repeat(values[None], samples, 0), 0
        for end in *range(lookback, len(values), lookback), len(values):
            if (gaps := np.isnan(values[start:end])).any():
                batch = windows.cut(np.full(samples, end), statistics, future=False)

                def predict(sample: np.ndarray, at: float, given: Any = batch.arrays) -> np.ndarray:
                    return self.model.predict(sample=sample, timestep=[at] * samples, **given)

                noise = generator.standard_normal(batch.arrays["past"].shape)
                count = schedule.timesteps if steps is None else steps
                drawn = denoise(predict, noise, schedule, generator, steps=count, eta=1)
                drawn = drawn[:, start - end :] * batch.scale + batch.centre
                np.copyto(filled[:, start:end], drawn, where=gaps)
            start = end
        return filled if self.settings.channels > 1 else filled[..., 0]
