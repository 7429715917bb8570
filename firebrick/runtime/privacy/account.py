"""What a model's state has cost in privacy. The account goes wherever the state does."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firebrick.runtime.privacy.accountant import epsilon_of


class Charge(NamedTuple):
    """A kind of private step. One whose batch was no Poisson sample has the sample rate 1."""

    run: str  # new for each load and each clone, so that a shared past is counted once
    objective: str
    noise_multiplier: float
    sample_rate: float


@dataclass
class Account:
    is_open: bool = False
    """Data has reached the state without noise."""
    steps: Counter[Charge] = field(default_factory=Counter)
    """It is replaced and never changed, so accounts may share it."""

    def __bool__(self) -> bool:
        return self.is_open or bool(self.steps)

    def include(self, other: "Account") -> None:
        """Adds the cost of a state that this one now depends on. A shared past counts once."""
        self.is_open, self.steps = self.is_open or other.is_open, self.steps | other.steps

    def spending(self, objective: str | None = None) -> Counter[tuple[float, float]]:
        """The steps of one objective or of all, by noise multiplier and sample rate."""
        found = Counter[tuple[float, float]]()
        for charge, count in self.steps.items():
            if objective in (None, charge.objective):
                found[charge.noise_multiplier, charge.sample_rate] += count
        return found

    def epsilon(self, delta: float, objective: str | None = None) -> float:
        spent = epsilon_of(self.spending(objective), delta)
        return math.inf if self.is_open else spent

    def saved(self) -> Any:
        """Returns it as a `manifest.Account`."""
        steps = [[*charge, count] for charge, count in self.steps.items()]
        return {"is_open": self.is_open, "steps": steps}

    @staticmethod
    def restored(saved: Mapping[str, Any]) -> "Account":
        steps = Counter({Charge(*charge): count for *charge, count in saved["steps"]})
        return Account(saved["is_open"], steps)


def account_in(progress: Mapping[str, Any]) -> Account:
    """The account in a file's progress. For a new brick or format 1, it is inferred from counts."""
    if "account" in progress:
        return Account.restored(progress["account"])
    trainers, metadata = progress["trainers"], progress["metadata"]
    steps = Counter(
        {
            Charge("format 1", name, noise, rate): count
            for name, trainer in trainers.items()
            for noise, rate, count in trainer.get("privacy", {}).get("spent", ())
        }
    )
    # Format 1 took every batch for a sample. Only Firebrick's own loops left a record that it was.
    batching = metadata.get("firebrick.task", {}).get("batching")
    if "firebrick.table" in metadata and batching in ("poisson", "teachers"):
        return Account(False, steps)
    updates = sum(trainer["step_count"] for trainer in trainers.values())
    is_open = max(progress["counter"], updates) > steps.total()
    is_sampled = metadata.get("firebrick.train", {}).get("step") == steps.total()
    return Account(is_open, steps if is_sampled else without_sampling(steps))


def without_sampling(steps: Mapping[Charge, int]) -> Counter[Charge]:
    """The same steps, each charged as if its batch had held every example."""
    found = Counter[Charge]()
    for charge, count in steps.items():
        found[charge._replace(sample_rate=1.0)] += count
    return found


def takes_no_data(described: Mapping[str, Any], objective: str) -> bool:
    """Whether the objective cannot see any data, as a GAN's generator beside a private critic.

    It must have no inputs, and the brick a private objective: only such a build checks that no loss
    closes over a data set.
    """
    objectives = described["objectives"]
    has_inputs = any(each["inputs"] for each in objectives[objective]["gradient"]["programs"])
    return not has_inputs and any("privacy" in each for each in objectives.values())
