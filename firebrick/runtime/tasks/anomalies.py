"""An anomaly score for each step of a series."""

from typing import Any

import numpy as np

from firebrick.runtime.tasks.fitting import SeriesTask
from firebrick.runtime.tasks.series import Arrays, checked, is_many
from firebrick.runtime.tasks.windows import Windows


class AnomalyDetector(SeriesTask):
    """Trains a brick on normal series, and scores how strange the steps of others are.

    Args:
        model: A loaded brick, built from one of the zoo's detectors, such as "lstm-vae".

    Attributes:
        model: Holds all that is learned, so saving or cloning it is enough.
        settings: The brick's `lookback`, `channels` and scaling.

    Raises:
        BrickError: The brick is for another task, or for none.
    """

    _task = "anomaly detection"

    def score(self, series: Any) -> np.ndarray | list[np.ndarray]:
        """Score each step by its negative log-likelihood, so that higher is stranger.

        Choose a threshold from the scores of normal data.

        Args:
            series: One series or a list of them. Each is a `Series`, or just its values.

        Returns:
            An array of [time], or for a list of series a list of them.

        Raises:
            InputError: A series is shorter than the lookback, or does not fit the model.
            StateError: The model scales its inputs by statistics that `fit` has yet to find.
        """
        scores = list(map(self._score, checked(series, self.settings, self.settings.lookback)))
        return scores if is_many(series, self.settings) else scores[0]

    def _score(self, series: Arrays) -> np.ndarray:
        """Windows overlap by half, and a step is scored by the first that holds it."""
        length, lookback = len(series["values"]), self.settings.lookback
        ends = np.append(np.arange(lookback, length, max(lookback // 2, 1)), length)
        runs = self._predictions(Windows([series], self.settings), ends, self._statistics(series))
        scores = np.concatenate([results["scores"] for results, _, _ in runs])
        return scores[np.arange(lookback, 0, -1) <= np.diff(ends, prepend=0)[:, None]]
