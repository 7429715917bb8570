"""The record of a training run. It travels in the brick's metadata, so any brick can resume."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from firebrick.runtime.errors import InputError
from firebrick.runtime.manifest import Manifest

METADATA_KEY = "firebrick.train"


@dataclass(frozen=True)
class Settings:
    """Everything but the data that decides a run's result."""

    objective: str
    seed: int
    steps: int = 0
    shuffle: bool = True
    accumulate: int = 1
    lr: float | None = None
    warmup: int = 0
    schedule: str = "constant"
    ranks: int = 1
    batch_size: int | None = None

    def rate_factor(self, step: int) -> float:
        """What each group's rate is multiplied by, at a step counted from 0."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * (step - self.warmup) / (self.steps - self.warmup))) / 2
        return 1.0


@dataclass
class Epoch:
    number: int = 1
    steps: int = 0
    skipped: int = 0
    rows: float = 0  # the rows, or batch weights, of the steps that were not skipped
    loss_sum: float = 0.0
    validation_loss: float | None = None

    @property
    def loss(self) -> float:
        return self.loss_sum / self.rows if self.rows else math.nan


@dataclass
class Run:
    settings: Settings
    data: dict[str, str]
    """A fingerprint of each input."""
    step_count: int
    """The optimizer's step count, which shows whether anything else has trained the brick since."""
    step: int = 0
    """Steps taken, skipped ones included."""
    skipped: int = 0
    epoch: Epoch = field(default_factory=Epoch)
    """Only the latest, as a brick's header cannot grow without end."""

    def to_metadata(self) -> dict[str, Any]:
        return {METADATA_KEY: asdict(self)}

    @staticmethod
    def saved_in(manifest: Manifest) -> "Run | None":
        if not (saved := manifest["progress"]["metadata"].get(METADATA_KEY)):
            return None
        nested = {"settings": Settings(**saved["settings"]), "epoch": Epoch(**saved["epoch"])}
        return Run(**saved | nested)

    def continued_as(self, new: "Run") -> "Run":
        """This run with `new`'s settings. Raises unless `new` would have taken the same steps."""
        before, now = asdict(self.settings), asdict(new.settings)
        if self.settings.schedule == "constant" and new.settings.steps >= self.step:
            del now["steps"]  # no step's rate depends on the length
        problems = [
            f"{name} was {before[name]} and is now {value}"
            for name, value in now.items()
            if value != before[name]
        ]
        problems += [
            f"the data's {name} has changed"
            for name in {**self.data, **new.data}
            if self.data.get(name) != new.data.get(name)
        ]
        if self.step_count != new.step_count:
            problems.append(
                f"the optimizer has gone from {self.step_count} to {new.step_count} steps since"
            )
        if problems:
            raise InputError(
                f"This run cannot be resumed: {'; '.join(problems)}. Give the same data and "
                "settings, or leave out --resume to start a new run from these weights."
            )
        return replace(self, settings=new.settings)
