"""Raw series, and the checks that they fit a model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError, ShapeError
from firebrick.runtime.format.arrays import as_array
from firebrick.runtime.tasks.settings import SeriesSettings


@dataclass(frozen=True)
class Series:
    """One evenly spaced series with its covariates, for a task such as `Forecaster`.

    Give exactly the covariates that the model was built with. They can have no gaps.

    Attributes:
        values: [time] or [time, channel], in any units. NaN or a masked element is a gap.
        past: [time, covariate], known only as far as the values are.
        known: [time, covariate] from the same first step. To forecast, it must run on through the
            horizon.
        static: Numbers that describe the whole series.
        categories: Integers from 0 that describe the whole series.
    """

    values: Any
    _: KW_ONLY
    past: Any = None
    known: Any = None
    static: Any = None
    categories: Any = None


Arrays = dict[str, np.ndarray]
"""One series, under the names of `Series`' fields. It has only those that the model takes."""


def is_many(series: Any, settings: SeriesSettings) -> bool:
    """A list of numbers, or of rows of channels, is one series."""
    if not isinstance(series, list | tuple):
        return False
    if not series or isinstance(series[0], Series):
        return True
    return as_array(series[0], "series[0]").ndim > (settings.channels > 1)


def checked(series: Any, settings: SeriesSettings, least: int, ahead: int = 0) -> list[Arrays]:
    """Each series' arrays. It needs `least` steps, and known covariates for `ahead` more."""
    if not is_many(series, settings):
        return [_checked(series, "The series", settings, least, ahead)]
    if not series:
        raise InputError("The list of series is empty.")
    return [_checked(one, f"Series {n}", settings, least, ahead) for n, one in enumerate(series)]


def _checked(series: Any, name: str, settings: SeriesSettings, least: int, ahead: int) -> Arrays:
    series = series if isinstance(series, Series) else Series(series)
    arrays = {"values": _columns(series.values, f"{name}'s values", settings.channels)}
    if (length := len(arrays["values"])) < least:
        raise InputError(
            f"{name} has {length} steps, and one window needs {least}. "
            "Leave it out, or build the model with shorter windows."
        )
    expected = {
        "past": ("past_covariates", settings.past_covariates),
        "known": ("known_covariates", settings.known_covariates),
        "static": ("static_covariates", settings.static_covariates),
        "categories": ("categories", len(settings.categories)),
    }
    for field, (option, count) in expected.items():
        given, what = getattr(series, field), f"{name}'s {field}"
        if given is None and count:
            raise InputError(f"{name} needs {field}=, as the model has {count} {option}.")
        if given is not None and not count:
            raise InputError(f"{name} has {field}=, but the model was built with no {option}.")
        if count:
            read = _columns if field in ("past", "known") else _row
            arrays[field] = _finite(read(given, what, count), what)
    if len(arrays.get("past", arrays["values"])) != length:
        raise ShapeError(f"{name} has {length} values, but its past has {len(arrays['past'])}.")
    if "known" in arrays and len(arrays["known"]) < length + ahead:
        raise ShapeError(
            f"{name}'s known has {len(arrays['known'])} steps; it needs {length + ahead}, for its "
            f"{length} values{f' and the {ahead} steps after them' * bool(ahead)}."
        )
    if settings.categories:
        arrays["categories"] = _indices(arrays["categories"], settings.categories, name)
    if np.isinf(arrays["values"]).any():
        step = np.isinf(arrays["values"]).any(1).argmax()
        raise InputError(f"{name} is infinite at step {step}.")
    return arrays


def _numbers(value: Any, what: str) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if (array := as_array(value, what)).dtype.kind == "c":
        raise InputError(f"{what} must be real; got {array.dtype}.")
    return array.astype(np.float64)


def _columns(value: Any, what: str, count: int) -> np.ndarray:
    array = _numbers(value, what)
    if array.shape[1:] != (count,) and (array.ndim, count) != (1, 1):
        raise ShapeError(
            f"{what} has shape {list(array.shape)}; the model takes [time, {count}]. "
            "Give several series as a list of arrays."
        )
    return array.reshape(len(array), count)


def _row(value: Any, what: str, count: int) -> np.ndarray:
    if (array := np.atleast_1d(_numbers(value, what))).shape != (count,):
        raise ShapeError(f"{what} has shape {list(array.shape)}; the model takes [{count}].")
    return array


def _finite(array: np.ndarray, what: str) -> np.ndarray:
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise InputError(
            f"{what}{bad[0].tolist()} is {array[*bad[0]]}. Covariates cannot have gaps; fill it."
        )
    return array


def _indices(row: np.ndarray, sizes: Sequence[int], name: str) -> np.ndarray:
    for place, (value, size) in enumerate(zip(row, sizes, strict=True)):
        if not (0 <= value < size and value.is_integer()):
            raise InputError(
                f"{name}'s categories[{place}] is {value:g}; it must be an integer from 0 to "
                f"{size - 1}."
            )
    return row.astype(np.int64)
