"""Cuts series into scaled windows. Scaling is done in float64, so a high level loses no detail."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.tasks.series import Arrays
from firebrick.runtime.tasks.settings import SeriesSettings

# A window's scale is at least this share of its series' deviation so far. A flat window would
# otherwise blow up what follows it.
LEAST_SCALE = 0.05
Statistics = dict[str, list[list[float]]]
"""The means and the deviations of each field's columns."""


class Batch(NamedTuple):
    """Scaled values are (value - centre) / scale. Both are [rows, 1, channel]."""

    arrays: dict[str, np.ndarray]
    centre: np.ndarray
    scale: np.ndarray


def fitted_fields(series: Arrays, settings: SeriesSettings) -> list[str]:
    """The fields that are scaled by their statistics over the training data."""
    fields = ["values"] * (settings.scaling == "global") + ["past", "known", "static"]
    return [field for field in fields if field in series]


def statistics_of(series: Sequence[Arrays], settings: SeriesSettings) -> Statistics:
    found = {}
    for field in fitted_fields(series[0], settings):
        rows = np.vstack([each[field] for each in series])
        if (empty := np.isnan(rows).all(0)).any():
            raise InputError(f"Channel {empty.argmax()} has only gaps; leave it out.")
        mean, deviation = moments(rows, axis=0)
        found[field] = [mean[0].tolist(), _first_usable(mean, deviation)[0].tolist()]
    return found


def scaled(
    raw: Arrays, spread: np.ndarray, settings: SeriesSettings, statistics: Statistics
) -> Batch:
    """The model's arguments, from the same in their own units and with NaN for a gap.

    `spread` is the deviation of each window's series so far, as [rows, 1, channel].
    """
    centre, scale = _scaling(raw["past"], LEAST_SCALE * spread, settings, statistics)
    parts: list[str] = [part for part in raw if part in ("past", "future")]
    arrays = {part: (raw[part] - centre) / scale for part in parts}
    for part in parts if settings.gaps else []:
        arrays[f"{part}_observed"] = observed = ~np.isnan(arrays[part])
        arrays[part] = np.where(observed, arrays[part], 0)
    for field in "past", "known", "static":
        if (name := f"{field}_covariates") in raw:
            mean, deviation = statistics[field]
            arrays[name] = (raw[name] - mean) / deviation
    return Batch(arrays, centre, scale)


def _scaling(
    past: np.ndarray, least: np.ndarray, settings: SeriesSettings, statistics: Statistics
) -> tuple[np.ndarray, np.ndarray]:
    if settings.scaling == "global":
        centre, scale = np.array(statistics["values"])[:, None, None]
        return centre, scale
    if settings.scaling == "mean":
        size, _ = moments(np.abs(past), axis=1)
        return np.zeros_like(size), _first_usable(size, np.maximum(size, least))
    mean, deviation = moments(past, axis=1)
    return mean, _first_usable(mean, np.maximum(deviation, least))


class Windows:
    """Series end to end. A window is named by its origin, the index of its first future step."""

    def __init__(self, series: Sequence[Arrays], settings: SeriesSettings) -> None:
        self.settings, self._series = settings, series
        self.lengths = np.array([len(each["values"]) for each in series])
        # Each series is followed by room for one forecast.
        sizes = self.lengths + settings.horizon
        self.starts = sizes.cumsum() - sizes
        self._steps = {
            field: np.vstack([_resized(s[field], n) for s, n in zip(series, sizes, strict=True)])
            for field in series[0].keys() & {"values", "past", "known"}
        }
        self._rows = {
            field: np.stack([each[field] for each in series])
            for field in series[0].keys() & {"static", "categories"}
        }
        pairs = zip(series, sizes, strict=True)
        self._spread = np.vstack([_resized(_running_deviation(s["values"]), n) for s, n in pairs])
        missing = np.isnan(self._steps["values"])
        self._seen = np.append(0, (~(missing.all(1) if settings.gaps else missing.any(1))).cumsum())

    def training_origins(self) -> np.ndarray:
        """The origin of every whole window; with gaps, of those with a value on each side of it."""
        lookback, horizon = self.settings.lookback, self.settings.horizon
        pairs = zip(self.starts, self.lengths, strict=True)
        origins = np.concatenate(
            [np.arange(at + lookback, at + n - horizon + 1) for at, n in pairs]
        )
        if not self.settings.gaps:
            self._refuse_gaps(origins - lookback, origins + horizon)
            return origins
        usable = self._count(origins - lookback, origins) > 0
        usable &= self._count(origins, origins + horizon) >= min(horizon, 1)
        if not usable.any():
            raise InputError("No window has values in both its lookback and its horizon.")
        return origins[usable]

    def check_lookbacks(self, origins: np.ndarray) -> None:
        starts = origins - self.settings.lookback
        if not self.settings.gaps:
            self._refuse_gaps(starts, origins)
        if len(empty := starts[self._count(starts, origins) == 0]):
            name, step = self._describe(empty[0])
            raise InputError(
                f"{name} has only gaps in the {self.settings.lookback} steps from step {step}, so "
                "there is nothing to forecast from."
            )

    def cut(self, origins: np.ndarray, statistics: Statistics, *, future: bool) -> Batch:
        """The model's arguments. `future` adds the targets."""
        settings, owners = self.settings, self._owners(origins)
        behind = origins[:, None] + np.arange(-settings.lookback, 0)
        ahead = origins[:, None] + np.arange(settings.horizon)
        raw = {"past": self._steps["values"][behind]}
        if future and settings.horizon:
            raw["future"] = self._steps["values"][ahead]
        places = {"past": behind, "known": np.hstack([behind, ahead]), "static": owners}
        for field in places.keys() & self._series[0].keys():
            raw[f"{field}_covariates"] = (self._steps | self._rows)[field][places[field]]
        batch = scaled(raw, self._spread[origins - 1, None], settings, statistics)
        if settings.categories:
            batch.arrays["categories"] = self._rows["categories"][owners]
        return batch

    def _count(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._seen[stops] - self._seen[starts]

    def _owners(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, places - 1, side="right") - 1

    def _describe(self, place: int) -> tuple[str, int]:
        number = int(np.searchsorted(self.starts, place, side="right")) - 1
        name = f"Series {number}" if len(self.starts) > 1 else "The series"
        return name, place - self.starts[number]

    def _refuse_gaps(self, starts: np.ndarray, stops: np.ndarray) -> None:
        if len(broken := starts[self._count(starts, stops) < stops - starts]):
            gap = broken[0] + np.isnan(self._steps["values"][broken[0] :]).any(1).argmax()
            name, step = self._describe(gap)
            raise InputError(
                f"{name} has a gap (NaN) at step {step}, and this model takes none. Fill it, cut "
                "the series there, or build deepar, tft or mqcnn with gaps=True."
            )


def _resized(steps: np.ndarray, length: int) -> np.ndarray:
    missing = np.full((max(length - len(steps), 0), steps.shape[1]), np.nan)
    return np.vstack([steps[:length], missing])


def moments(x: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    seen = ~np.isnan(x)
    return x.mean(axis, keepdims=True, where=seen), x.std(axis, keepdims=True, where=seen)


def _first_usable(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """The deviation as a scale. A constant's is only rounding error, so it gets its size, or 1."""
    return np.where(deviation > 1e-13 * np.abs(mean), deviation, np.where(mean, np.abs(mean), 1))


def _running_deviation(values: np.ndarray) -> np.ndarray:
    """The deviation of all steps up to each one, so that no window's scale sees its future."""
    seen = ~np.isnan(values)
    shifted = np.where(seen, values - values[seen.argmax(0), np.arange(values.shape[1])], 0)
    counts = np.maximum(seen.cumsum(0), 1)
    variance = (shifted**2).cumsum(0) / counts - (shifted.cumsum(0) / counts) ** 2
    return np.sqrt(np.maximum(variance, 0))
