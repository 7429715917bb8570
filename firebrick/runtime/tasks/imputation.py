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
    """Trains a brick on series with or without gaps, and fills the gaps of others."""

    _task = "imputation"

    def impute(
        self, series: Any, samples: int = 20, *, steps: int | None = None, seed: int = 0
    ) -> np.ndarray | list[np.ndarray]:
        """That many whole series, which agree with the given one where it has values.

        `steps` is by default every timestep of the model. A list of series gives a list of arrays.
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
        """The windows lie end to end, but for the last, and each is filled on its own."""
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
