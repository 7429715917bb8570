"""How a model wants a table encoded, batched and sampled. See docs/models/tables.md."""

import itertools
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from firebrick.runtime.tasks.settings import METADATA_KEY
from firebrick.runtime.tasks.tables.columns import Column

TASK = "synthetic tables"
Scaling = Literal["range", "quantiles", "modes", "copula"]
Batching = Literal["even", "masked", "conditional", "windows", "teachers", "poisson"]


class Group(NamedTuple):
    """The slots of an encoded row that hold one choice, one-hot."""

    column: Column
    holds: Literal["mode", "label", "absence"]
    size: int


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """An encoded row is a slot for each number, and then the groups."""

    task: str = TASK
    columns: tuple[Column, ...]
    batch_size: int
    scaling: Scaling
    batching: Batching
    anneal: bool
    phases: list[list[str]] = field(default_factory=list)
    """The objectives that one step of each phase runs."""
    arguments: dict[str, list[str]] = field(default_factory=dict)
    """What each objective takes."""
    draws: dict[str, list[int]] = field(default_factory=dict)
    """The random arguments of predict, and their shapes for one row."""
    modes: int = 0
    length: int = 0
    sampling_steps: int = 0
    teachers: int = 0
    teacher_rows: int = 0
    vote_noise: float = 0.0
    count_epsilon: float = 0.0

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        columns = [Column(**each | {"labels": tuple(each["labels"])}) for each in saved["columns"]]
        return replace(cls(**saved), columns=tuple(columns))

    def metadata(self) -> dict[str, Any]:
        return {METADATA_KEY: json.loads(json.dumps(asdict(self)))}

    @property
    def is_private(self) -> bool:
        return self.batching in ("teachers", "poisson")

    @cached_property
    def numbers(self) -> list[Column]:
        return [column for column in self.columns if not column.labels]

    @cached_property
    def groups(self) -> list[Group]:
        """Modes come first. Groups of one size are neighbours, so that one kernel takes them."""
        modes = [Group(column, "mode", self.modes) for column in self.numbers if self.modes]
        choices = []
        for column in self.columns:
            tells_absence = column.missing and self.batching != "masked"
            if column.labels:
                choices.append(Group(column, "label", len(column.labels) + tells_absence))
            elif tells_absence:
                choices.append(Group(column, "absence", 2))
        return modes + sorted(choices, key=lambda group: group.size)

    @cached_property
    def starts(self) -> list[int]:
        """The first slot of each group, and then the row's width."""
        sizes = [group.size for group in self.groups]
        return list(itertools.accumulate(sizes, initial=len(self.numbers)))

    @property
    def width(self) -> int:
        return self.starts[-1]

    @property
    def first_category(self) -> int:
        """The first group that is not a number's modes."""
        return len(self.numbers) if self.modes else 0

    @property
    def condition_width(self) -> int:
        is_conditional = self.batching in ("conditional", "poisson")
        return (self.width - self.starts[self.first_category]) * is_conditional

    @property
    def owners(self) -> list[int]:
        """Each slot's column."""
        groups = (group.column for group in self.groups for _ in range(group.size))
        places = {column.name: place for place, column in enumerate(self.columns)}
        return [places[column.name] for column in (*self.numbers, *groups)]
