"""Checks that a brick comes from this recipe: its calls, weights, optimizer and schedule."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from firebrick.export.dp_sgd.calls import settings_of
from firebrick.export.optimizers.imported import ImportedOptimizer
from firebrick.export.optimizers.restoring import saved_scalars
from firebrick.export.optimizers.state import plain
from firebrick.export.recipe import Objective, Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.schedulers import tabulate
from firebrick.export.tensors.deferred import same_values
from firebrick.runtime.manifest import describe, entries, table_name
from firebrick.runtime.model import Model, brick_of, session_of
from firebrick.runtime.optimizers import family_of
from firebrick.runtime.report import Comparison, Report
from firebrick.runtime.training.trainer import stepper_of
from firebrick.tools.verification.states import moment_of, stored

Problems = Iterator[tuple[str, str]]
_ABSENT = "the brick has none"


def check_identity(
    report: Report, model: Model, recipe: Recipe, originals: ModelTensors, *, trained: bool
) -> None:
    """Adds a failure to `report` for each difference.

    In a `trained` brick, whatever its own calls can change may differ.
    """
    ours = {"predict"} if session_of(model).state.manifest["predict"] else set()
    ours |= _entry_names(model.objectives, model.methods)
    theirs = {"predict"} if recipe.inputs is not None else set()
    theirs |= _entry_names(recipe.objectives, recipe.methods)
    if unchecked := sorted(ours - theirs):
        report.notes.append(f"Not checked, since the recipe has none: {', '.join(unchecked)}.")
    problems = [(name, _ABSENT) for name in sorted(theirs - ours)]
    for key in ("precision", "quantize"):
        if (built := session_of(model).state.manifest.get(key)) != getattr(recipe, key):
            problems.append((key, f"{built} in place of {getattr(recipe, key)}"))
    problems += _tensors(model, originals, trained=trained)
    for name, objective in recipe.objectives.items() if not problems else ():
        optimizer = ImportedOptimizer(objective.optimizer, originals)
        if bool(objective.privacy) != bool(model.objectives[name].privacy):
            problems.append(
                (
                    f"privacy of {name}",
                    "the recipe has none" if model.objectives[name].privacy else _ABSENT,
                )
            )
        elif unlike := list(_optimizer(model, name, optimizer)):
            problems += unlike
        elif trained:
            settings = [*_settings(model, name, objective, optimizer)]
            settings += _schedule(model, name, recipe)
            report.notes += [f"The brick's own {key} is used: {text}." for key, text in settings]
        else:
            problems += [*_settings(model, name, objective, optimizer)]
            problems += _schedule(model, name, recipe)
            problems += _moments(model, name, optimizer)
    report.comparisons += [
        Comparison("recipe", 0, "identity", name, False, remark=text) for name, text in problems
    ]


def _entry_names(objectives: Mapping[str, Any], methods: Mapping[str, Any]) -> set[str]:
    return {f"objective {name}" for name in objectives} | {f"method {name}" for name in methods}


def _tensors(model: Model, originals: ModelTensors, *, trained: bool) -> Problems:
    state = session_of(model).state
    programs = [each for entry in entries(state.manifest).values() for each in entry["programs"]]
    free = {i for each in programs for i in each["writes"] + each["gradients"] if trained}
    for key in state.manifest["state_keys"].keys() - originals.state_keys.keys():
        yield key, "the model has none"
    for name in originals.by_name:
        if name not in state.places:
            yield name, _ABSENT
            continue
        ours, theirs = stored(model, name), originals.values(name)
        got, wanted = (describe(array.dtype, array.shape) for array in (ours, theirs))
        if got != wanted:
            yield name, f"{got} in place of {wanted}"
        elif state.places[name][0] not in free and not same_values(ours, theirs):
            yield name, "its values are not the model's; does the recipe seed its initialisation?"


def _optimizer(model: Model, name: str, optimizer: ImportedOptimizer) -> Problems:
    saved = stepper_of(model.objectives[name]).saved()
    if [x["params"] for x in saved["param_groups"]] != [x["params"] for x in optimizer.groups]:
        yield f"optimizer of {name}", "its groups hold other parameters"
        return
    optimizer.trace(saved["steps"])
    pairs = ((saved["optimizers"][optimizer.group_of[p]], x) for p, x in optimizer.rules.items())
    for ours, theirs in dict.fromkeys((kind, rule.optimizer) for kind, rule in pairs):
        if family_of(ours) != family_of(theirs):
            yield f"optimizer of {name}", f"{ours} in place of {theirs}"


def _settings(
    model: Model, name: str, objective: Objective, optimizer: ImportedOptimizer
) -> Problems:
    trainer = model.objectives[name]
    objective = replace(objective, privacy=objective.privacy and settings_of(objective))
    for key in ("clip_norm", "average_decay", "privacy"):
        if (got := getattr(trainer, key)) != (wanted := getattr(objective, key)):
            yield f"{key} of {name}", f"{got} in place of {wanted}"
    for number, (ours, theirs) in enumerate(
        zip(trainer.param_groups, optimizer.groups, strict=True)
    ):
        for key, wanted in theirs.items():
            if _comparable(ours.get(key)) != _comparable(wanted):
                yield f"{key} of {name}, group {number}", f"{ours.get(key)} in place of {wanted}"


def _comparable(setting: Any) -> Any:
    """The description of an object, such as a function, has its address in that process."""
    return re.sub(" at 0x[0-9a-fA-F]+", "", setting) if isinstance(setting, str) else plain(setting)


def _schedule(model: Model, name: str, recipe: Recipe) -> Problems:
    brick, theirs = brick_of(model), tabulate(recipe.objectives[name], recipe.model)
    ours, label = brick.manifest["objectives"][name].get("scheduler"), f"schedule of {name}"
    if not ours or not theirs:
        if ours or theirs:
            yield label, "the recipe has none" if ours else _ABSENT
    elif json.dumps(ours) != json.dumps(theirs.spec):
        yield label, f"{ours} in place of {theirs.spec}"
    elif model.objectives[name].schedule_step != 0:
        yield label, f"it is at step {model.objectives[name].schedule_step}"
    else:
        table = b"".join(bytes(piece) for _, piece in brick.attachments[table_name(name)].pieces())
        if table != theirs.values.tobytes():
            yield label, "its values are not the scheduler's"


def _moments(model: Model, name: str, optimizer: ImportedOptimizer) -> Problems:
    saved = stepper_of(model.objectives[name]).saved()
    for key, value in optimizer.attributes.items():
        if (got := saved.get("attributes", {}).get(key)) != value:
            yield f"{key} of the optimizer of {name}", f"{got} in place of {value}"
    for parameter, count in saved["steps"].items():
        for key, own in saved_scalars(saved, parameter, optimizer.rules[parameter]).items():
            value = optimizer.scalars[key].get(parameter, math.nan)
            if key != "step" and not np.array_equal(own, value, equal_nan=True):
                yield f"{key} of {parameter}", f"{own} in place of {value}"
        if count != (wanted := optimizer.steps[parameter]):
            yield f"step count of {parameter}", f"{count} in place of {wanted}"
        for moment, arrays in optimizer.moments.items():
            ours = moment_of(model, parameter, name, moment)
            if parameter in arrays and (ours is None or not same_values(ours, arrays[parameter])):
                yield f"{moment} of {parameter}", "its values are not the optimizer's"
