"""Turns the user's learning-rate scheduler into a table, by stepping a copy of it."""

import copy
import gc
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from firebrick.export.optimizers.combined import members_of
from firebrick.export.optimizers.imported import hyperparameters, plain
from firebrick.export.recipe import Objective, Recipe, schedulers_in
from firebrick.export.torch_compat import has_had_scheduler
from firebrick.runtime import manifest
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.optimizers import updates_of

_MANUAL = 'scheduler="manual", and set model.param_groups[i]["lr"] as you train'
_REPEATED_ROWS = 16


@dataclass
class Table:
    spec: manifest.Scheduler
    values: np.ndarray  # float64; a row for each call of the scheduler, after one for the present


def tables_of(recipe: Recipe) -> dict[str, Table]:
    """Each objective's table, by name. Raises for a scheduler that the brick would leave out."""
    tables, owners = {}, dict[int, str]()
    for name, objective in recipe.objectives.items():
        by_optimizer = {each.optimizer: each for each in schedulers_in(objective)}
        for member in members_of(objective.optimizer) if objective.scheduler != "manual" else ():
            _require_handed_over(name, member, by_optimizer.get(member), recipe.model)
        if table := tabulate(objective, recipe.model):
            tables[name] = table
        for scheduler in schedulers_in(objective):
            if (first := owners.setdefault(id(scheduler), name)) != name:
                raise UnsupportedError(
                    f"The objectives {first} and {name} share a scheduler, but each would count "
                    f"its own steps. Give each its own optimizer and scheduler, or pass {_MANUAL}."
                )
    return tables


def attach_tables(brick: Brick, tables: Mapping[str, Table]) -> None:
    for name, table in tables.items():
        _require_free_settings(brick.manifest["objectives"][name], table)
        brick.manifest["objectives"][name]["scheduler"] = table.spec
        brick.manifest["progress"]["trainers"][name]["schedule_step"] = 0
        brick.attachments[manifest.table_name(name)] = Memory.of(table.values.tobytes())


def _require_free_settings(objective: manifest.Objective, table: Table) -> None:
    rules = {(each.group, each.rule_number): each.rule for each in updates_of(objective)}
    start = 0
    for number, key, width in table.spec["columns"]:
        values, start = table.values[:, start : start + width], start + width
        for rule in (rule for (group, _), rule in rules.items() if group == number):
            is_written = any(x["key"] == key and x["written"] for x in rule["hyperparameters"])
            if is_written or (key in rule["fixed"] and (values != values[0]).any()):
                does = "changes it too" if is_written else "needs it as a plain Python number"
                raise UnsupportedError(
                    f"The scheduler sets {key}, and the step of {rule['optimizer']} {does}. "
                    "Change that step, or leave the scheduler out."
                )


def tabulate(objective: Objective, model: torch.nn.Module) -> Table | None:
    """The schedulers' table, or None without any. Schedulers and optimizer stay unchanged."""
    by_optimizer = {each.optimizer: each for each in schedulers_in(objective)}
    columns: dict[tuple[int, str], np.ndarray] = {}
    first = steps = 0
    for member in members_of(objective.optimizer):
        if member in by_optimizer:
            own_steps, own = _schedule(by_optimizer[member], objective, model)
            columns |= {(first + number, key): values for (number, key), values in own.items()}
            steps = max(steps, own_steps)
        first += len(member.param_groups)
    if not columns:
        return None
    described = [(*place, values.shape[1]) for place, values in columns.items()]
    interval = int(objective.scheduler_interval)
    # A schedule that ends before the others holds its last values.
    rows = np.arange(-(-steps // interval))
    table = np.hstack([values.take(rows, axis=0, mode="clip") for values in columns.values()])
    return Table(manifest.Scheduler(steps=steps, interval=interval, columns=described), table)


def _schedule(
    scheduler: LRScheduler, objective: Objective, model: torch.nn.Module
) -> tuple[int, dict[tuple[int, str], np.ndarray]]:
    """The number of updates that one scheduler covers, and its columns."""
    name, interval = type(scheduler).__name__, int(objective.scheduler_interval)
    if objective.total_steps is None:
        raise BuildError(f"The scheduler {name} needs total_steps, the number of updates to come.")
    steps = int(objective.total_steps)
    if isinstance(scheduler, OneCycleLR):  # which raises past its end
        steps = min(steps, max(1, scheduler.total_steps - scheduler.last_epoch) * interval)
    rows = -(-steps // interval)
    start = _columns(scheduler, model, min(rows, _REPEATED_ROWS))
    columns = _columns(scheduler, model, rows)
    for (number, key), values in columns.items():
        if len(bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)).all(1))):
            raise BuildError(
                f"{name} sets {key} of group {number} to {values[bad[0]].squeeze()} at step "
                f"{bad[0] * interval}. Mend the schedule, or lower total_steps."
            )
    if not all(np.array_equal(v, columns.get(key, v[:0])[: len(v)]) for key, v in start.items()):
        raise UnsupportedError(
            f"{name} gives other values each time that it is run, so it cannot be tabulated. "
            f"Make it a function of the step alone, or pass {_MANUAL}."
        )
    return steps, columns


def _columns(
    scheduler: LRScheduler, model: torch.nn.Module, rows: int
) -> dict[tuple[int, str], np.ndarray]:
    """The values of the rates, and of whatever else the scheduler changes, by (group, key)."""
    name, (twin, _) = type(scheduler).__name__, _copied(scheduler, model)
    groups, keys = twin.optimizer.param_groups, hyperparameters(twin.optimizer.defaults)
    places = [(number, key) for number, group in enumerate(groups) for key in keys if key in group]
    first = {(number, key): plain(groups[number][key]) for number, key in places}
    moved = {place: [value] for place, value in first.items() if place[1] == "lr"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # which never runs here
        for row in range(1, rows):
            try:
                twin.step()
            except Exception as error:
                raise BuildError(
                    f"{name}.step() fails at its call number {row}: {error!r}. Lower total_steps "
                    f"to where the schedule ends, or pass {_MANUAL}."
                ) from error
            for place, value in first.items():
                now = groups[place[0]][place[1]]
                if place in moved:
                    moved[place].append(plain(now))
                elif now is not value and plain(now) != value:
                    moved[place] = [value] * row + [plain(now)]
    for number, key in moved:
        if isinstance(first[number, key], bool | str | None):
            raise UnsupportedError(f"{name} changes {key}, which is not a number. Pass {_MANUAL}.")
    return {place: np.array(moved[place], np.float64).reshape(rows, -1) for place in sorted(moved)}


def _copied(scheduler: LRScheduler, model: torch.nn.Module) -> tuple[LRScheduler, set[int]]:
    """A deep copy of the scheduler, and the ids of all the schedulers that it is made of."""
    optimizer = scheduler.optimizer
    # Weights and moments can be large, and a scheduler has no use for them.
    shared = [model, *model.parameters(), *(p for g in optimizer.param_groups for p in g["params"])]
    memo: dict[int, Any] = {id(each): each for each in shared}
    memo[id(optimizer.state)] = defaultdict(dict)
    try:
        twin = copy.deepcopy(scheduler, memo)
    except Exception as error:
        raise UnsupportedError(
            f"{type(scheduler).__name__} cannot be copied ({error}), so it cannot be tabulated. "
            f"Pass {_MANUAL}."
        ) from error
    parts = {key: each for key, each in memo.items() if _is_scheduler(type(each))}
    _require_no_plateau(parts.values())
    return twin, set(parts)


def _require_handed_over(
    name: str,
    optimizer: torch.optim.Optimizer,
    scheduler: LRScheduler | None,
    model: torch.nn.Module,
) -> None:
    given = _copied(scheduler, model)[1] if isinstance(scheduler, LRScheduler) else set()
    if any(id(each) not in given for each in _schedulers_of(optimizer)):
        gc.collect()  # one that was dropped may linger in a cycle
        others = [each for each in _schedulers_of(optimizer) if id(each) not in given]
    else:
        others = []
    _require_no_plateau(others)
    if foreign := [each for each in others if not isinstance(each, LRScheduler)]:
        raise UnsupportedError(
            f"The optimizer of objective {name} has a {type(foreign[0]).__name__}, which the "
            f"brick would leave out. Hand over a torch LRScheduler in its place, or pass {_MANUAL}."
        )
    if given and others:
        raise UnsupportedError(
            f"The optimizer of objective {name} also has a {type(others[0]).__name__}, which the "
            "brick would leave out. Join the schedulers with ChainedScheduler or SequentialLR, "
            f"delete the one that is not in use, or pass {_MANUAL}."
        )
    if not given and (others or has_had_scheduler(optimizer)):
        raise UnsupportedError(
            f"The optimizer of objective {name} has a scheduler, which the brick would leave out. "
            f"Give the Objective scheduler=... and total_steps=..., or else {_MANUAL}."
        )


def _schedulers_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Finds an optimizer's schedulers through the garbage collector.

    The optimizer keeps no list of them, and ReduceLROnPlateau leaves no mark on it at all.
    """
    holders = gc.get_referrers(optimizer)
    # An object holds its attributes either itself or through its __dict__.
    if dicts := [each for each in holders if type(each) is dict and "__name__" not in each]:
        holders += gc.get_referrers(*dicts)
    return [each for each in holders if _is_scheduler(type(each))]


def _is_scheduler(kind: type) -> bool:
    """Recognises a scheduler class by its name and its `step` method.

    Those of timm, transformers' GreedyLR and many users' own do not derive from torch's.
    """
    is_named = any(re.search("Schedul|LR$", base.__name__) for base in kind.__mro__)
    return is_named and callable(getattr(kind, "step", None))


def _require_no_plateau(schedulers: Iterable[LRScheduler]) -> None:
    if any(isinstance(each, ReduceLROnPlateau) for each in schedulers):
        raise UnsupportedError(
            "The optimizer has a ReduceLROnPlateau, whose rates depend on results that a build "
            f"cannot know. Pass {_MANUAL}."
        )
