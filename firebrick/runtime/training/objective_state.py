"""What an objective remembers between steps, how a step moves it on, and how it is saved."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from firebrick.runtime import manifest
from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.execution.bound_program import Storages
from firebrick.runtime.format.brick import TOTAL
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.ladder import ONE_PASS
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.privacy.account import Charge, takes_no_data
from firebrick.runtime.session import Session
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training.accumulation import Accumulated
from firebrick.runtime.training.averaging import new_share
from firebrick.runtime.training.loss_scale import LossScale
from firebrick.runtime.training.optimizer import Optimizer
from firebrick.runtime.training.scheduler import Scheduler

MOST_SKIPPED = 50
"""So many skipped steps in a row are an error, and no longer a run of bad batches."""


class ObjectiveState:
    """The methods that return deferred calls change nothing themselves. `resume` completes it."""

    clip_norm: float | None
    step_count: int

    def __init__(self, session: Session, name: str, attachments: Mapping[str, Storage]) -> None:
        self.session, self.name = session, name
        self.spec = spec = session.state.manifest["objectives"][name]
        self.token = object()  # identifies it in workspaces, which must not keep it alive
        self.optimizer = Optimizer(session.state, name, spec)
        self.public_data = takes_no_data(session.state.manifest, name)
        self.last_norm: float | None = None
        self.skipped_in_a_row = 0
        self.accumulated: Accumulated | None = None
        # Under DP-SGD, what the account's count will be once the present batch is used.
        self.due = Counter[Charge]() if "privacy" in spec else None
        self.scheduler: Scheduler | None = None
        if schedule := spec.get("scheduler"):
            self.scheduler = Scheduler(schedule, attachments[manifest.table_name(name)])
        self.scaler = LossScale() if spec["gradient"]["programs"][0]["scales_loss"] else None
        if self.scaler and session.budget.ladder.choices.in_backward == ONE_PASS:
            raise InputError(
                'precision="fp16" skips a step that overflows, which optimizer_in_backward='
                '"one-pass" cannot do. Use "two-pass".'
            )

    @property
    def loss_scale(self) -> float:
        return self.scaler.value if self.scaler else 1.0

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The session holds them, since the memory plan depends on which moments they turn on."""
        return self.session.groups[self.name]

    def set_average_decay(self, decay: float) -> None:
        if not self.optimizer.averages:
            raise BrickError("This objective keeps no average. Build it with average_decay=....")
        new_share(decay, is_first=False)  # raises if it is out of range
        self.optimizer.average_decay = float(decay)

    def updates(
        self, workspace: Workspace, buckets: Iterable[int], gradients: Storages, scale: float
    ) -> list[DeferredCall]:
        """The calls that update these buckets with `scale` times their gradients."""
        calls, groups = [], self.param_groups
        for bucket in buckets:
            calls += self.optimizer.update(workspace, groups, bucket, gradients[bucket], scale)
        return calls

    def charging(self) -> list[DeferredCall]:
        """The calls that tell the privacy account that a batch has reached the state."""
        account = self.session.account
        if self.due is not None:
            return [(setattr, account, "steps", account.steps | self.due)]
        return [] if self.public_data else [(setattr, account, "is_open", True)]

    def advancing(self) -> list[DeferredCall]:
        """The calls that count an update, and move the loss scale and the schedule on."""
        state, calls = self.session.state, self.charging()
        calls += (
            (setattr, state, "revision", state.revision + 1),
            (setattr, self, "step_count", self.step_count + 1),
        )
        if self.skipped_in_a_row:
            calls.append((setattr, self, "skipped_in_a_row", 0))
        if self.scaler:
            calls.append((setattr, self, "scaler", self.scaler.after(skipped=False)))
        if self.scheduler:
            calls += self.scheduler.advancing(self.param_groups)
        return calls

    def skipping(self, loss: float) -> list[DeferredCall]:
        """The calls that count a skipped step, and halve the loss scale."""
        # Overflow is expected for as long as the loss scale is above 1, so it does not count.
        skipped = self.skipped_in_a_row + (self.loss_scale <= 1)
        if skipped >= MOST_SKIPPED:
            advice = " To go on, first call zero_grad()." if self.accumulated else ""
            raise StateError(
                f"No gradient has been finite for {MOST_SKIPPED} steps in a row, so the model is "
                f"not training. The last loss is {loss:g}. Look for NaN or infinity in the "
                "data and the weights, and for an infinite slope in the loss, such as that of sqrt "
                f"at 0; gradients() shows which parameters are affected.{advice}"
            )
        scaler = self.scaler and self.scaler.after(skipped=True)
        return [(setattr, self, "skipped_in_a_row", skipped), (setattr, self, "scaler", scaler)]

    def discarding(self) -> list[DeferredCall]:
        """The calls that forget the accumulated batches, and the buffer writes they staged."""
        return [(setattr, self, "accumulated", None), (self.session.state.staged.clear,)]

    def saved(self) -> manifest.TrainerProgress:
        progress: manifest.TrainerProgress = {
            "loss_scale": self.scaler,
            "param_groups": [
                {key: _as_json(value) for key, value in group.items()}
                for group in self.param_groups
            ],
            "clip_norm": None if self.clip_norm is None else float(self.clip_norm),
            "step_count": self.step_count,
            "skipped": self.skipped_in_a_row,
            "last_norm": self.last_norm,
            "steps": self.optimizer.steps_by_name(),
            "average_decay": self.optimizer.average_decay,
        }
        if self.scheduler:
            progress["schedule_step"] = self.scheduler.step
        if accumulated := self.accumulated:
            progress["accumulated"] = {
                # The loss has no noise, so a private objective keeps it out of files.
                "loss": math.nan if "privacy" in self.spec else accumulated.loss,
                "batches": accumulated.batches,
                "unit": accumulated.unit,
                "weight": accumulated.weight,
            }
        return progress

    def resume(self, progress: manifest.TrainerProgress) -> None:
        """The inverse of `saved`. The session's state must hold that file's tensors already."""
        self.optimizer.resume(progress["steps"])
        if self.scaler and (scale := progress.get("loss_scale")):
            self.scaler = LossScale(*scale)
        self.session.groups[self.name] = copy.deepcopy(progress["param_groups"])
        for group in self.param_groups:
            if "betas" in group:
                group["betas"] = tuple(group["betas"])
        self.clip_norm, self.step_count = progress["clip_norm"], progress["step_count"]
        self.last_norm = progress["last_norm"]
        if self.optimizer.averages and (decay := progress.get("average_decay")) is not None:
            self.set_average_decay(decay)
        self.skipped_in_a_row = progress.get("skipped", 0)
        if self.scheduler:
            self.scheduler.resume(progress["schedule_step"])
        self.accumulated = None
        if saved := progress.get("accumulated"):
            keys = (key for key in self.session.state.storages if isinstance(key, tuple))
            buckets = frozenset(key[2] for key in keys if key[:2] == (self.name, TOTAL))
            weights = saved["batches"], saved["unit"], saved["weight"]
            self.accumulated = Accumulated(saved["loss"], None, buckets, *weights)


def _as_json(value: Any) -> Any:
    """A copy of a hyperparameter, in the types that it would have after a trip through JSON."""
    if isinstance(value, tuple | list):
        return list(map(_as_json, value))
    return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)
