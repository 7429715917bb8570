"""Windows that the user has cut, in the series' own units, as the command line takes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.tasks.series import Arrays
from firebrick.runtime.tasks.settings import SeriesSettings
from firebrick.runtime.tasks.windows import Batch, Statistics, moments, scaled, statistics_of

_FIELDS = {
    "past": "values",
    "future": "values",
    "past_covariates": "past",
    "known_covariates": "known",
    "static_covariates": "static",
}


def scaled_windows(
    arguments: Mapping[str, Any], settings: SeriesSettings, statistics: Statistics
) -> Batch:
    """Each row is a series of its own. A field without statistics is left as it is."""
    raw = _with_gaps(arguments, settings)
    unchanged = {field: [[0.0], [1.0]] for field in _FIELDS.values()}
    batch = scaled(raw, moments(raw["past"], axis=1)[1], settings, unchanged | statistics)
    return batch._replace(arrays={**arguments, **batch.arrays})


def window_statistics(arguments: Mapping[str, Any], settings: SeriesSettings) -> Statistics:
    """The statistics of the windows' steps, each as often as it occurs, without the targets."""
    raw = _with_gaps(arguments, settings)
    steps = {
        _FIELDS[name]: x.reshape(-1, x.shape[-1]) for name, x in raw.items() if name != "future"
    }
    return statistics_of([steps], settings)


def _with_gaps(arguments: Mapping[str, Any], settings: SeriesSettings) -> Arrays:
    """The arrays that are scaled, in float64, with NaN where a step was not observed."""
    raw = {name: np.asarray(arguments[name], np.float64) for name in _FIELDS if name in arguments}
    for name, array in raw.items():
        if (observed := arguments.get(f"{name}_observed")) is not None:
            raw[name] = array = np.where(observed, array, np.nan)
        if (bad := ~np.isfinite(array) if observed is None else np.isinf(array)).any():
            raise InputError(f"{name} holds {array[bad][0]}; this model takes only finite values.")
    if settings.scaling != "global" and np.isnan(raw["past"]).all((1, 2)).any():
        raise InputError("A window of past has only gaps, so nothing gives its scale.")
    return raw
