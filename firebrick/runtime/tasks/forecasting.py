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
    """Each array is [horizon], after an axis of series or origins if there are several of those.

    A model of several channels adds an axis of them at the end.
    """

    point: np.ndarray
    """The median, if the model gives quantiles."""
    quantiles: dict[float, np.ndarray]
    """By level. They never cross."""
    components: dict[str, np.ndarray]
    """The trend and the seasonality, if the model tells them apart. They add up to `point`."""


class Forecaster(SeriesTask):
    """Trains a forecasting brick on raw series, and forecasts them."""

    _task = "forecasting"

    def forecast(self, series: Any) -> Forecast:
        """The steps that follow one series, or each of a list."""
        settings = self.settings
        arrays = checked(series, settings, settings.lookback, ahead=settings.horizon)
        windows = Windows(arrays, settings)
        origins = windows.starts + windows.lengths
        return self._forecast(arrays[0], windows, origins, is_many(series, settings))

    def backtest(self, series: Any, origins: Any) -> Forecast:
        """For each of `origins`, the forecast of one series from its steps before that one."""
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
