"""Scales a series model's raw windows as `fit` does, so that commands work in the data's units."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.runtime.tasks.fitting import STATISTICS_KEY
from firebrick.runtime.tasks.forecasting import in_own_units
from firebrick.runtime.tasks.raw_windows import scaled_windows, window_statistics
from firebrick.runtime.tasks.settings import METADATA_KEY, SeriesSettings
from firebrick.runtime.tasks.windows import Statistics
from firebrick.tools.cli.batches import Batches
from firebrick.tools.cli.feeds import Feed
from firebrick.tools.cli.runs import METADATA_KEY as RUN_KEY

MOST_ROWS = 1 << 14  # the statistics come from this many rows, evenly spread


@dataclass(frozen=True)
class Scaler:
    settings: SeriesSettings
    statistics: Statistics

    def predicting(self, predict: Callable[..., Any]) -> Callable[..., Any]:
        """`predict` for raw windows, with forecasts in their units."""

        def raw_predict(**arguments: Any) -> Any:
            batch = scaled_windows(arguments, self.settings, self.statistics)
            results = predict(**batch.arrays)
            is_forecast = self.settings.task == "forecasting"
            return in_own_units(results, batch.centre, batch.scale) if is_forecast else results

        return raw_predict

    def scaling(self, feed: Feed) -> Feed:
        return _ScaledFeed(**vars(feed), scaler=self)


@dataclass(frozen=True)
class _ScaledFeed(Feed):
    scaler: Scaler

    def arguments(self, rows: np.ndarray | slice) -> dict[str, Any]:
        scaler = self.scaler
        return scaled_windows(super().arguments(rows), scaler.settings, scaler.statistics).arrays


def scaler_of(metadata: Mapping[str, Any], training: Feed | None = None) -> Scaler | None:
    """The model's scaler, or None. Without saved statistics, `training` gives them."""
    if "lookback" not in (task := metadata.get(METADATA_KEY, {})):
        return None
    settings = SeriesSettings(**task)
    if STATISTICS_KEY in metadata:
        return Scaler(settings, metadata[STATISTICS_KEY])
    if RUN_KEY in metadata:  # a run of format 1 trained on the windows as they came
        return None
    if not training:
        return Scaler(settings, {})
    rows = slice(None, None, 1 + training.rows // MOST_ROWS)
    return Scaler(settings, window_statistics(training.arguments(rows), settings))


def scale_batches(
    metadata: Mapping[str, Any], training: Batches, validation: Batches | None
) -> dict[str, Any]:
    """Makes the batches give scaled windows, if the model scales. Returns metadata to add."""
    # Statistics of private data would be saved with no noise.
    if not (scaler := scaler_of(metadata, None if training.is_private else training.smallest)):
        return {}
    for batches in [training] if validation is None else [training, validation]:
        batches.change_feeds(scaler.scaling)
    return {STATISTICS_KEY: scaler.statistics}
