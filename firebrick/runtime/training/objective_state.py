"""What an objective remembers between steps, how a step moves it on, and how it is saved."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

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
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training import control
from firebrick.runtime.training.accumulation import Accumulated
from firebrick.runtime.training.control import SCHEDULE_STEP, ControlLayout
from firebrick.runtime.training.decider import Decider
from firebrick.runtime.training.hyperparameters import Groups, Hyperparameters, as_json, unusable
from firebrick.runtime.training.optimizer import Optimizer
from firebrick.runtime.training.scheduler import Schedule

_NO_SCHEDULE = -1.0
_ALL = slice(None)


class ObjectiveState:
    """The methods that return deferred calls change nothing themselves. `resume` completes it."""

    clip_norm: float | None
    average_decay: float | None = None

    def __init__(self, session: Session, name: str, attachments: Mapping[str, Storage]) -> None:
        self.session, self.name = session, name
        self.spec = spec = session.state.manifest["objectives"][name]
        self.token = object()  # identifies it in workspaces, which must not keep it alive
        self.layout = layout = ControlLayout(spec)
        self.block: control.Numbers = control.numbers_of(np.zeros(layout.size))
        self.block[control.LOSS_SCALE] = control.FIRST_SCALE if layout.scales_loss else 1
        self.schedule: Schedule | None = None
        if schedule := spec.get("scheduler"):
            self.schedule = Schedule(schedule, attachments[manifest.table_name(name)])
        self.optimizer = Optimizer(session.state, name, layout, self.block)
        self.hyperparameters = Hyperparameters(layout, self.block, self.schedule)
        self.is_ahead = False  # of `param_groups`, since an update has yet to be pulled into them
        self.public_data = takes_no_data(session.state.manifest, name)
        self.accumulated: Accumulated | None = None
        # Under DP-SGD, what the account's count will be once the present batch is used.
        self.due = Counter[Charge]() if "privacy" in spec else None
        if layout.scales_loss and session.budget.ladder.choices.in_backward == ONE_PASS:
            raise InputError(
                'precision="fp16" skips a step that overflows, which optimizer_in_backward='
                '"one-pass" cannot do. Use "two-pass".'
            )

    @property
    def loss_scale(self) -> float:
        return self.block[control.LOSS_SCALE]

    @property
    def step_count(self) -> int:
        return int(self.block[control.STEP_COUNT])

    @property
    def last_norm(self) -> float | None:
        return None if math.isnan(norm := self.block[control.LAST_NORM]) else norm

    @property
    def schedule_step(self) -> int | None:
        return None if (step := self.block[SCHEDULE_STEP]) == _NO_SCHEDULE else int(step)

    @property
    def param_groups(self) -> Groups:
        """The session holds them, since the memory plan depends on which moments they turn on."""
        self.catch_up()
        return self.session.groups[self.name]

    def catch_up(self) -> None:
        """Shows in `param_groups` what the latest update has done to them."""
        if self.is_ahead:
            self.hyperparameters.pull(self.session.groups[self.name])
            self.is_ahead = False

    def set_average_decay(self, decay: float) -> None:
        if not self.optimizer.averages:
            raise BrickError("This objective keeps no average. Build it with average_decay=....")
        if decay is None or not 0 <= decay <= 1:
            raise StateError(f"average_decay is {decay}; it must be a number from 0 to 1.")
        self.block[control.AVERAGE_DECAY] = self.average_decay = float(decay)

    def set_loss_scale(self, value: float) -> None:
        if not self.layout.scales_loss:
            raise BrickError('Only a brick that is built with precision="fp16" scales its loss.')
        if not control.LEAST_SCALE <= value <= control.MOST_SCALE:
            raise InputError(f"loss_scale is {value}; it must be from 2**-64 to 2**64.")
        self.block[control.LOSS_SCALE], self.block[control.CLEAN_STEPS] = float(value), 0

    def set_schedule_step(self, step: int | None) -> None:
        """Goes to that step's hyperparameters. None ends the schedule."""
        groups, calls = self.param_groups, list[DeferredCall]()
        if self.schedule and step is not None:
            calls += [
                (groups[n].__setitem__, *rest) for n, *rest in self.schedule.settings_at(step)
            ]
        self.hyperparameters.forget()
        position = _NO_SCHEDULE if step is None else float(step)
        run_uninterrupted([*calls, (self.block.__setitem__, SCHEDULE_STEP, position)])

    def reset_optimizer(self) -> None:
        groups = self.param_groups
        self.optimizer.reset()
        for number, setting in self.hyperparameters.written:
            key, first = setting["key"], setting.get("first")
            if isinstance(first, float) and math.isnan(first):
                groups[number].pop(key, None)
            elif first is not None:
                groups[number][key] = _restored(key, first)
        self.block[control.STEP_COUNT], self.block[control.LAST_NORM] = 0, math.nan

    def push(self) -> None:
        """Puts the user's settings into the block. Raises StateError if one cannot be used."""
        self.hyperparameters.push(self.param_groups)
        if (limit := self.clip_norm) is not None and not limit >= 0:
            raise StateError(f"clip_norm is {limit}; it must be None or at least 0.")
        self.block[control.CLIP_NORM] = math.inf if limit is None else float(limit)

    def decider(self, workspace: Workspace) -> Decider:
        if (decider := workspace.steps.get(self.name)) is None:
            decider = workspace.steps[self.name] = Decider(workspace, self.layout)
        return decider

    def variant(self, bucket: int) -> manifest.Variant:
        """The one that updates this bucket, with the hyperparameters as they were last pushed."""
        update = self.optimizer.updates[bucket]
        return update.rule["variants"][self.hyperparameters.variants[update.position]]

    def updates(
        self, workspace: Workspace, buckets: Iterable[int], gradients: Storages
    ) -> list[DeferredCall]:
        """The calls that update these buckets, with the coefficients that have been decided."""
        calls, coefficients = [], self.decider(workspace).by_bucket
        for each in buckets:
            operands = self.variant(each), coefficients[each], gradients[each]
            calls += self.optimizer.update(workspace, self.session.placement.rungs, each, *operands)
        return calls

    def charging(self) -> list[DeferredCall]:
        """The calls that tell the privacy account that a batch has reached the state."""
        account = self.session.account
        if self.due is not None:
            return [(setattr, account, "steps", account.steps | self.due)]
        return [] if self.public_data else [(setattr, account, "is_open", True)]

    def keeping(self, decider: Decider) -> DeferredCall:
        """The call that keeps the counts, the loss scale and the schedule as they were decided."""
        return self.block.__setitem__, _ALL, decider.new

    def advancing(self) -> list[DeferredCall]:
        """The calls that note an update outside the block."""
        state, calls = self.session.state, self.charging()
        calls.append((setattr, state, "revision", state.revision + 1))
        return calls + self.moving()

    def moving(self) -> list[DeferredCall]:
        return [(setattr, self, "is_ahead", True)] * self.hyperparameters.can_move

    def refusal(self, status: float, loss: float) -> StateError:
        """The error for a step that was neither made nor skipped."""
        if status == control.BAD_HYPERPARAMETERS:
            return unusable(self.param_groups, "the optimizer's step gives no finite result.")
        advice = " To go on, first call zero_grad()." if self.accumulated else ""
        return StateError(
            f"No gradient has been finite for {control.MOST_SKIPPED} steps in a row, so the model "
            f"is not training. The last loss is {loss:g}. Look for NaN or infinity in the "
            "data and the weights, and for an infinite slope in the loss, such as that of sqrt "
            f"at 0; gradients() shows which parameters are affected.{advice}"
        )

    def discarding(self) -> list[DeferredCall]:
        """The calls that forget the accumulated batches, and the buffer writes they staged."""
        return [(setattr, self, "accumulated", None), (self.session.state.staged.clear,)]

    def saved(self) -> manifest.TrainerProgress:
        block, groups = self.block, self.param_groups
        names = {each.group: each.rule["optimizer"] for each in self.layout.updates}
        scale = block[control.LOSS_SCALE], int(block[control.CLEAN_STEPS])
        progress: manifest.TrainerProgress = {
            "loss_scale": scale if self.layout.scales_loss else None,
            "param_groups": [{key: as_json(x) for key, x in group.items()} for group in groups],
            "optimizers": [names.get(number, "") for number in range(len(groups))],
            "clip_norm": None if self.clip_norm is None else float(self.clip_norm),
            "step_count": self.step_count,
            "skipped": int(block[control.SKIPPED_IN_A_ROW]),
            "last_norm": self.last_norm,
            "steps": {},
            "average_decay": self.average_decay,
        }
        self.optimizer.save(progress)
        if self.schedule:
            progress["schedule_step"] = self.schedule_step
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
        block = self.block
        self.optimizer.resume(progress)
        if self.layout.scales_loss and (scale := progress.get("loss_scale")):
            block[control.LOSS_SCALE], block[control.CLEAN_STEPS] = scale
        self.session.groups[self.name] = [
            {key: _restored(key, value) for key, value in group.items()}
            for group in progress["param_groups"]
        ]
        self.hyperparameters.forget()
        self.is_ahead, self.clip_norm = False, progress["clip_norm"]
        block[control.STEP_COUNT], norm = progress["step_count"], progress["last_norm"]
        block[control.LAST_NORM] = math.nan if norm is None else norm
        if self.optimizer.averages and (decay := progress.get("average_decay")) is not None:
            self.set_average_decay(decay)
        block[control.SKIPPED_IN_A_ROW] = progress.get("skipped", 0)
        step = progress["schedule_step"] if self.schedule else None
        block[SCHEDULE_STEP] = _NO_SCHEDULE if step is None else step
        self.accumulated = None
        if saved := progress.get("accumulated"):
            keys = (key for key in self.session.state.storages if isinstance(key, tuple))
            buckets = frozenset(key[2] for key in keys if key[:2] == (self.name, TOTAL))
            weights = saved["batches"], saved["unit"], saved["weight"]
            self.accumulated = Accumulated(saved["loss"], None, buckets, *weights)


def _restored(key: str, value: Any) -> Any:
    """JSON has turned tuples, such as Adam's betas, into lists."""
    copied = copy.deepcopy(value)
    return tuple(copied) if isinstance(copied, list) and key != "params" else copied
