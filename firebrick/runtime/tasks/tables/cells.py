"""Reads a user's table: a dict of columns, a data frame or a structured array."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.tasks.tables.columns import Column, is_label, parsed, plain
from firebrick.runtime.tasks.tables.identifiers import identifying_labels, identifying_numbers

FEW_NUMBERS = 10  # that a category may have among its labels, as in "1", "2" and "3+"
_BLANKS = {
    "",
    "-",
    "--",
    "?",
    ".",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "none",
    "null",
    "missing",
    "unknown",
}
Cells = dict[str, np.ndarray]
"""By column, in float64: a number or a label's place in its list, and NaN where it is missing."""


def columns_of(table: Any, categorical: Collection[str] = ()) -> dict[str, Any]:
    """Describe a table's columns, for the option `columns` of the zoo's table generators.

    Text and booleans are categories, and other columns are numbers. A category's labels are stored
    in the brick and come back in its samples, so read them before you share it.

    Args:
        table: A dict of columns, a data frame or a structured array.
        categorical: Columns to take as categories whatever they hold, identifiers included.

    Returns:
        Plain data that you may edit. For each column it has "number", {"missing": True} for a
        number with gaps, or a list of labels, which ends in None if some are missing.

    Raises:
        InputError: A column is empty or of another type, such as dates. Or it is not named in
            `categorical`, and looks like an identifier or like numbers with some text.
    """
    arrays, described = _arrays(table), dict[str, Any]()
    categorical = [categorical] if isinstance(categorical, str) else list(categorical)
    if unknown := [name for name in categorical if name not in arrays]:
        raise InputError(f"categorical has {unknown[0]!r}; the table has {list(arrays)}.")
    for name, (values, absent) in arrays.items():
        if absent.all():
            raise InputError(f"Column {name!r} has no values; drop it.")
        is_category = name in categorical or str(getattr(table[name], "dtype", "")) == "category"
        if _are_numbers(values[~absent]) and not is_category:
            _refuse_identifier(name, identifying_numbers(name, values[~absent].tolist()))
            described[name] = {"missing": True} if absent.any() else "number"
            continue
        cells = _labels(name, values[~absent])
        if name not in categorical:
            _refuse_stray_text(name, cells, np.flatnonzero(~absent))
            _refuse_identifier(name, identifying_labels(name, cells))
        labels = sorted(set(cells), key=lambda x: (isinstance(x, str), x))
        described[name] = labels + [None] * bool(absent.any())
    parsed(described)
    return described


def _refuse_identifier(name: str, reason: str | None) -> None:
    if reason:
        raise InputError(
            f"Column {name!r} looks like an identifier: {reason}. The brick and its samples could "
            "give the real ones away. Drop it, or convert it to numbers if it holds amounts. If "
            "its values are public, name it in categorical."
        )


def _refuse_stray_text(name: str, cells: Sequence[Any], rows: np.ndarray) -> None:
    """Refuses text among numbers, since one such cell would turn every number into a label."""
    counts = Counter(cells)
    numbers = {cell for cell in counts if _reads_as_number(cell)}
    if not numbers or not (texts := counts.keys() - numbers):
        return
    blanks = {cell for cell in texts if str(cell).strip().lower() in _BLANKS}
    in_numbers, in_words = (sum(counts[x] for x in part) for part in (numbers, texts - blanks))
    is_scale = len(numbers) <= FEW_NUMBERS and all(counts[cell] > 1 for cell in texts - blanks)
    if in_numbers > in_words and not (in_words and is_scale):
        place = next(place for place, cell in enumerate(cells) if cell in texts)
        raise InputError(
            f"Column {name!r} has {cells[place]!r} in row {rows[place]}, among numbers. Convert "
            "the column to numbers, with NaN or None where one is missing. If they are labels, "
            "name it in categorical."
        )


def _reads_as_number(cell: Any) -> bool:
    if not isinstance(cell, str):
        return _is_number(cell)
    try:
        return math.isfinite(float(cell))
    except ValueError:
        return False


def cells_of(table: Any, columns: Sequence[Column]) -> Cells:
    arrays, names = _arrays(table), [column.name for column in columns]
    if set(arrays) != set(names):
        raise InputError(f"The table has the columns {list(arrays)}; this brick has {names}.")
    return {column.name: _cells(column, *arrays[column.name]) for column in columns}


def _cells(column: Column, values: np.ndarray, absent: np.ndarray) -> np.ndarray:
    def refuse(is_bad: np.ndarray, reason: str) -> None:
        if is_bad.any():
            row = int(is_bad.argmax())
            found = "no value" if absent[row] else repr(plain(values[row]))
            raise InputError(f"Column {column.name!r} has {found} in row {row}; {reason}.")

    if not column.missing:
        how = "None among its labels" if column.labels else "{'missing': True} for it"
        refuse(absent, f"drop that row, or build with {how}")
    cells = np.full(len(values), np.nan)
    if column.labels:
        places = {label: place for place, label in enumerate(column.labels)}
        cells[~absent] = [places.get(label, -1) for label in _labels(column.name, values[~absent])]
        refuse(cells < 0, "the brick was not built with that label")
        return cells
    if not _are_numbers(values[~absent]):
        refuse(~absent & ~np.array([_is_number(x) for x in values]), "it must hold numbers")
    cells[~absent] = values[~absent]
    refuse(np.isinf(cells), "numbers must be finite")
    if column.low is not None:
        refuse(cells < column.low, f"its low is {column.low}")
    if column.high is not None:
        refuse(cells > column.high, f"its high is {column.high}")
    return cells


def _arrays(table: Any) -> dict[Any, tuple[np.ndarray, np.ndarray]]:
    """Each column's values, and which of them are missing."""
    names = table if isinstance(table, Mapping) else getattr(table, "columns", None)
    if isinstance(table, np.ndarray):
        names = table.dtype.names
    if names is None:
        raise InputError(
            "A table is a dict of columns, a data frame or a structured array; got a "
            f"{type(table).__name__}."
        )
    arrays = {name: _array(name, table[name]) for name in names}
    lengths = {name: len(values) for name, (values, _) in arrays.items()}
    if len(set(lengths.values())) != 1 or not any(lengths.values()):
        raise InputError(f"The columns have the lengths {lengths}; they need one, above zero.")
    return arrays


def _array(name: Any, column: Any) -> tuple[np.ndarray, np.ndarray]:
    # numpy would turn a list of text and NaN into text.
    values = np.asarray(column, object if isinstance(column, list | tuple) else None)
    if values.ndim != 1:
        raise InputError(f"Column {name!r} has the shape {list(values.shape)}; it needs one axis.")
    if values.dtype.kind not in "biufUTO":
        raise InputError(f"Column {name!r} holds {values.dtype}; convert it to numbers or text.")
    if hasattr(column, "isna"):  # pandas' NA refuses to be compared
        return values, np.asarray(column.isna())
    absent = np.ma.getmaskarray(column) if np.ma.isMA(column) else np.zeros(len(values), bool)
    if values.dtype.kind == "O":
        return values, absent | [x is None or (_is_number(x) and x != x) for x in values]
    return values, absent | (values != values)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _are_numbers(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" or all(map(_is_number, values))


def _labels(name: str, values: np.ndarray) -> list[Any]:
    labels = [plain(value) for value in values.tolist()]
    if odd := [label for label in labels if not is_label(label)]:
        raise InputError(f"Column {name!r} has {odd[0]!r}; convert it to finite numbers or text.")
    return labels
