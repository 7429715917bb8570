"""Keeps `param_groups`, which are the user's to change, and the control block in step."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from firebrick.runtime.errors import StateError
from firebrick.runtime.manifest import KINDS, Rule, Setting
from firebrick.runtime.optimizers import variants_in_use
from firebrick.runtime.state.edits import some
from firebrick.runtime.training.control import SCHEDULE_STEP, ControlLayout, Numbers
from firebrick.runtime.training.scheduler import Schedule

Groups = list[dict[str, Any]]


class Hyperparameters:
    """`push` comes before a step, and `pull` after it."""

    def __init__(self, layout: ControlLayout, block: Numbers, schedule: Schedule | None) -> None:
        self._layout, self._block, self._schedule = layout, block, schedule
        self.pushed: Groups | None = None  # a copy of the groups whose numbers the block has
        self.variants: list[int] = []  # those in use with these groups, by updated bucket
        self._rules = {(each.group, each.rule_number): each.rule for each in layout.updates}
        self.written = [
            (group, setting)
            for (group, _), rule in self._rules.items()
            for setting in rule["hyperparameters"]
            if setting["written"]
        ]
        self._scheduled = [
            (
                group,
                Setting(key=key, kind="float", width=width if width > 1 else None, written=True),
            )
            for group, key, width in layout.columns
        ]
        variants = (variant for rule in layout.rules for variant in rule["variants"])
        deciding = {key for each in variants for all_of in each["when"] for key, *_ in all_of}
        self._moves_variants = any(x["key"] in deciding for _, x in self.written + self._scheduled)
        self._pulled_at = block[SCHEDULE_STEP]
        self.can_move = bool(self.written or self._scheduled)  # a step may change some of them

    def forget(self) -> None:
        """Make the next `push` look at all of the groups."""
        self.pushed = None

    def push(self, groups: Groups) -> None:
        """Raises StateError if a value cannot be used, or is not the one that a schedule has."""
        with suppress(ValueError, RuntimeError):  # an array has no truth value
            if groups == self.pushed:
                return
        self.pushed = None
        self._require_schedule(groups)
        for (number, _), rule in self._rules.items():
            group = groups[number] if number < len(groups) else {}
            try:
                self._pack(group, rule, self._layout.group_at(number))
            except (KeyError, TypeError, ValueError) as error:
                raise unusable([group], repr(error)) from error
        self.variants = list(variants_in_use(self._layout.spec, groups))
        self._pulled_at = self._block[SCHEDULE_STEP]
        self.pushed = [{key: _frozen(key, value) for key, value in x.items()} for x in groups]

    def pull(self, groups: Groups) -> None:
        """Copies what the latest update has changed into the groups."""
        block, layout, step = self._block, self._layout, self._block[SCHEDULE_STEP]
        for number, setting in self.written + self._scheduled * (step != self._pulled_at):
            key, at = setting["key"], layout.group_at(number) + layout.keys[setting["key"]]
            for each in filter(None, (groups, self.pushed)) if not math.isnan(block[at]) else ():
                each[number][key] = _read(block, at, setting)
        self._pulled_at = step
        if self._moves_variants:
            self.forget()

    def _pack(self, group: Mapping[str, Any], rule: Rule, start: int) -> None:
        for key, value in rule["fixed"].items():
            if as_json(group.get(key)) != as_json(value):
                raise ValueError(
                    f"{key} was {value!r} at the build, and only a build can change it"
                )
        for setting in rule["hyperparameters"]:
            key = setting["key"]
            if key not in group and setting["written"]:  # the step makes it on first use
                self._block[start + self._layout.keys[key]] = math.nan
                continue
            numbers = list(_numbers(group[key], setting))
            if any(map(math.isnan, numbers)) or (key == "lr" and not 0 <= numbers[0] < math.inf):
                raise ValueError(f"{key} is negative or not finite")
            for offset, number in enumerate(numbers, start + self._layout.keys[key]):
                self._block[offset] = number

    def _require_schedule(self, groups: Groups) -> None:
        step = int(self._block[SCHEDULE_STEP])
        if self._schedule and 0 <= step < self._schedule.steps:
            for number, key, value in self._schedule.settings_at(step):
                if not np.array_equal(found := groups[number].get(key), value):  # type: ignore[arg-type]
                    raise StateError(
                        f"{key} of group {number} is {found}, but the brick's schedule has {value} "
                        f"at step {step}. To set it yourself, first end the schedule with "
                        f"schedule_step = None. To follow it, set schedule_step = {step}."
                    )


def _read(block: Sequence[float], at: int, setting: Setting) -> Any:
    kind, width = KINDS[setting["kind"]], setting["width"]
    return kind(block[at]) if width is None else tuple(map(kind, block[at : at + width]))


def unusable(groups: Groups, reason: str) -> StateError:
    settings = (str({key: x for key, x in group.items() if key != "params"}) for group in groups)
    return StateError(f"The hyperparameters {some(settings, 4)} cannot be used: {reason}")


def as_json(value: Any) -> Any:
    """A copy of a hyperparameter, in the types that it would have after a trip through JSON."""
    if isinstance(value, tuple | list):
        return list(map(as_json, value))
    return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)


def _numbers(value: Any, setting: Setting) -> Iterator[float]:
    values = [value] if setting["width"] is None else list(value)
    if setting["width"] not in (None, len(values)):
        raise ValueError(f"{setting['key']} must have {setting['width']} numbers")
    return (float(bool(each) if setting["kind"] == "bool" else each) for each in values)


def _frozen(key: str, value: Any) -> Any:
    """A value that stops being equal to this one when the user changes that, even in place."""
    if key == "params" or isinstance(value, float | int | str | None):
        return value
    return copy.deepcopy(value)
