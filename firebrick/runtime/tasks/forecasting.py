"""Forecasts in a series' own units."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.format.arrays import as_array
from firebrick.runtime.tasks.fitting import SeriesTask
from firebrick.runtime.tasks.series import Arrays, checked, is_many
from firebrick.runtime.tasks.windows import Windows


@dataclass(frozen=True)
class Forecast:
    """What a `Forecaster` predicts, in the series' own units.

    Each array is [horizon], after an axis of series or origins if there are several of those. A
    model of several channels adds an axis of them at the end.

    Attributes:
        point: The forecast. It is the median, if the model gives quantiles.
        quantiles: An array for each level, such as 0.9, if the model gives them. They never cross.
        components: "trend" and "seasonality", if the model has them. They add up to `point`.
    """

    point: np.ndarray
    quantiles: dict[float, np.ndarray]
    components: dict[str, np.ndarray]


class Forecaster(SeriesTask):
    """Trains a forecasting brick on raw series, and forecasts them in their own units.

    Args:
        model: A loaded brick, built from one of the zoo's forecasters, such as "nbeats".

    Attributes:
        model: Holds all that is learned, so saving or cloning it is enough.
        settings: The brick's `lookback`, `horizon`, `quantiles`, covariates and scaling.

    Raises:
        BrickError: The brick is for another task, or for none.
    """

    _task = "forecasting"

    def forecast(self, series: Any) -> Forecast:
        """Predict the `horizon` steps that follow each series.

        Args:
            series: One series or a list of them. Each is a `Series`, or just its values.
                Known covariates must run on through the horizon.

        Returns:
            The forecast. For a list, its arrays have a first axis of series.

        Raises:
            InputError: A series is shorter than the lookback, or does not fit the model.
            StateError: The model scales its inputs by statistics that `fit` has yet to find.
        """
        settings = self.settings
        arrays = checked(series, settings, settings.lookback, ahead=settings.horizon)
        windows = Windows(arrays, settings)
        origins = windows.starts + windows.lengths
        return self._forecast(arrays[0], windows, origins, is_many(series, settings))

    def backtest(self, series: Any, origins: Any) -> Forecast:
        """Forecast one series from several points in its past, to compare with what followed.

        Args:
            series: A `Series`, or just its values.
            origins: The first step of each forecast, from `lookback` up. Each sees only the values
                before it.

        Returns:
            The forecast, whose arrays have a first axis of origins.

        Raises:
            InputError: An origin is out of range, or the series does not fit the model.
            StateError: The model scales its inputs by statistics that `fit` has yet to find.
        """
        settings, places = self.settings, as_array(origins, "origins")
        if is_many(series, settings):
            raise InputError("backtest takes one series, and got a list.")
        if places.ndim != 1 or not places.size or places.dtype.kind not in "iu":
            raise InputError("origins must be a list of one or more integers.")
        places = places.astype(np.int64)
        (arrays,) = checked(series, settings, settings.lookback)
        last = len(arrays["values"])
        if "known" in arrays:
            last = min(last, len(arrays["known"]) - settings.horizon)
        if len(bad := places[(places < settings.lookback) | (places > last)]):
            raise InputError(
                f"origins has {bad[0]}; this series can be forecast from {settings.lookback} to "
                f"{last}."
            )
        return self._forecast(arrays, Windows([arrays], settings), places, many=True)

    def _forecast(
        self, series: Arrays, windows: Windows, origins: np.ndarray, many: bool
    ) -> Forecast:
        runs = self._predictions(windows, origins, self._statistics(series))
        pieces = [in_own_units(*run) for run in runs]
        results = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        rows = slice(None) if many else 0
        if levels := self.settings.quantiles:
            ordered = np.moveaxis(results["quantiles"][rows], -1, 0)
            quantiles = dict(zip(levels, ordered, strict=True))
            return Forecast(quantiles[0.5], quantiles, {})
        channels = slice(None) if self.settings.channels > 1 else 0
        results = {name: x[rows, :, channels] for name, x in results.items()}
        return Forecast(results.pop("point"), {}, results)


def in_own_units(results: Arrays, centre: np.ndarray, scale: np.ndarray) -> Arrays:
    """A model's results, with quantiles that never cross. The level belongs to the trend."""
    found = {
        name: _unscaled(x, scale, centre * (name != "seasonality")) for name, x in results.items()
    }
    return {name: np.sort(x) if name == "quantiles" else x for name, x in found.items()}


def _unscaled(x: np.ndarray, scale: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Quantiles of several channels have one more axis, of levels."""
    return x * scale[..., None] + centre[..., None] if x.ndim == 4 else x * scale + centre
