"""Reads the table of hyperparameters that a build made of the user's scheduler."""

from collections.abc import Iterator

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.format.storage import Storage

Setting = tuple[int, str, float | tuple[float, ...]]
"""(parameter group, hyperparameter, value)"""


class Schedule:
    def __init__(self, spec: manifest.Scheduler, table: Storage) -> None:
        self._spec, self._table, self.steps = spec, table, spec["steps"]
        self._rows, self._width = manifest.table_shape(spec)

    def row_of(self, step: int) -> int:
        """The row that holds once this many updates have been made."""
        return min(step, self.steps - 1) // self._spec["interval"]

    def rows(self, first: int, most: int) -> np.ndarray:
        """The numbers of up to `most` rows, one after another."""
        values = np.empty(min(most, self._rows - first) * self._width, np.float64)
        self._table.read(first * self._width * values.itemsize, values.view(np.uint8))
        return values

    def settings_at(self, step: int) -> Iterator[Setting]:
        values = self.rows(self.row_of(step), 1).tolist()
        for number, key, width in self._spec["columns"]:
            yield number, key, values[0] if width == 1 else tuple(values[:width])
            del values[:width]
