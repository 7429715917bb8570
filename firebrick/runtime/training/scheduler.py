"""Follows the table of hyperparameters that a build made of the user's scheduler."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import StateError
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.system.iree import DeferredCall

Groups = Sequence[dict[str, Any]]
Setting = tuple[int, str, float | tuple[float, ...]]
"""(parameter group, hyperparameter, value)"""


class Scheduler:
    """One objective's position in its table. `step` is None once the user has taken over."""

    def __init__(self, spec: manifest.Scheduler, table: Storage) -> None:
        self._spec, self._table = spec, table
        self._row_bytes = manifest.table_shape(spec)[1] * np.dtype(np.float64).itemsize
        self.step: int | None = None
        self._settings: list[Setting] = []  # those of `step`

    @property
    def is_running(self) -> bool:
        return self.step is not None and self.step < self._spec["steps"]

    def resume(self, step: int | None) -> None:
        """Goes to a saved step, whose values the saved parameter groups hold already."""
        self.step, self._settings = step, [] if step is None else list(self._settings_at(step))

    def moving(self, groups: Groups, step: int) -> list[DeferredCall]:
        """The calls that go to this step, and put its values into the groups."""
        settings = list(self._settings_at(step))
        calls: list[DeferredCall] = [
            (setattr, self, "step", step),
            (setattr, self, "_settings", settings),
        ]
        return calls + [(groups[number].__setitem__, key, new) for number, key, new in settings]

    def advancing(self, groups: Groups) -> list[DeferredCall]:
        """The calls that follow an update. Refuses to overwrite a value that the user has set."""
        if self.step is None or not self.is_running:
            return []
        for number, key, value in self._settings:
            found: Any = groups[number].get(key)
            if found is not value and not np.array_equal(found, value):
                raise StateError(
                    f"{key} of group {number} is {found}, but the brick's schedule has {value} at "
                    f"step {self.step}. To set it yourself, first end the schedule with "
                    f"schedule_step = None. To follow it, set schedule_step = {self.step}."
                )
        return self.moving(groups, self.step + 1)

    def _settings_at(self, step: int) -> Iterator[Setting]:
        row = min(step, self._spec["steps"] - 1) // self._spec["interval"]
        data = np.empty(self._row_bytes, np.uint8)
        self._table.read(row * self._row_bytes, data)
        values = data.view(np.float64).tolist()
        for number, key, width in self._spec["columns"]:
            yield number, key, values[0] if width == 1 else tuple(values[:width])
            del values[:width]
