"""Exports a whole recipe: every call as a flat graph, and every tensor's values."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from firebrick.export.batch_axis import check_rows, with_free_rows
from firebrick.export.calls import loss_calls, method_calls, predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.capture.capture import Capture, capture
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dp_sgd.calls import PrivateCall, settings_of
from firebrick.export.dp_sgd.data_sets import refuse_data_sets
from firebrick.export.dp_sgd.programs import private_program
from firebrick.export.dropped_writes import check_dropped_writes
from firebrick.export.microbatch import (
    Split,
    UnsplittableError,
    require_splittable,
    splits_of,
    weight_calls,
)
from firebrick.export.narrowing import with_working_ranges
from firebrick.export.ops.autocast import is_half
from firebrick.export.optimizers.combined import members_of
from firebrick.export.optimizers.imported import ImportedOptimizer
from firebrick.export.passes.decompose import Traces
from firebrick.export.program import FlatProgram, flatten_capture
from firebrick.export.recipe import Objective, Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import Values, Zeros
from firebrick.export.trace.fake_cache import sharing_results
from firebrick.export.weights.decoder_caches import cache_buffers
from firebrick.export.weights.peft import adapter_of
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.manifest import Adapter, TrainerProgress
from firebrick.runtime.optimizers import variant_for
from firebrick.runtime.privacy.accountant import Privacy


@dataclass
class ExportedEntry:
    programs: list[FlatProgram]
    positional: bool
    batch_axis: int | None = None
    has_freed_rows: bool = False  # for `batch_axis`, and not because the recipe says so
    splits: dict[int, list[Split]] = field(default_factory=dict)  # by the program's position
    weights: list[FlatProgram] = field(default_factory=list)  # each program's batch_weight


@dataclass
class ExportedObjective:
    gradient: ExportedEntry
    evaluate: ExportedEntry | str  # or why there is none
    optimizer: ImportedOptimizer
    clip_norm: float | None
    unsplit: str  # why a program has no splits, if one has none
    average_decay: float | None
    privacy: Privacy | None

    def __post_init__(self) -> None:
        self.trained = {name: None for flat in self.gradient.programs for name in flat.gradients}
        self.optimizer.trace(self.trained)
        self.rules = list(dict.fromkeys(self.optimizer.rules.values()))

    def progress(self) -> TrainerProgress:
        steps = {name: self.optimizer.steps[name] for name in self.trained}
        return {
            "param_groups": self.optimizer.groups,
            "clip_norm": None if self.clip_norm is None else float(self.clip_norm),
            "step_count": max(steps.values(), default=0),
            "last_norm": None,
            "steps": steps,
            "scalars": dict(self.optimizer.scalars),
            "attributes": self.optimizer.attributes,
            "average_decay": None if self.average_decay is None else float(self.average_decay),
        }


@dataclass
class Exported:
    tensors: dict[str, Values]  # in order of first use
    state_keys: dict[str, str]
    predict: ExportedEntry | None
    methods: dict[str, ExportedEntry]
    objectives: dict[str, ExportedObjective]
    adapter: Adapter | str | None

    def programs(self) -> list[FlatProgram]:
        objectives = self.objectives.values()
        entries = [o.gradient for o in objectives] + [self.predict, *self.methods.values()]
        entries += [o.evaluate for o in objectives if not isinstance(o.evaluate, str)]
        splits = [
            split for o in objectives for each in o.gradient.splits.values() for split in each
        ]
        pieces = [flat for split in splits for flat in (split.weight, split.gradient)]
        pieces += [flat for o in objectives for flat in o.gradient.weights]
        return [flat for entry in entries if entry for flat in entry.programs] + pieces


@sharing_results()
def export_recipe(
    recipe: Recipe,
    keep: Callable[[Any], bool],
    diagnostics: Diagnostics,
    *,
    free_rows: bool = False,
    begin: Callable[[str], None] = lambda name: None,
) -> Exported:
    """Exports the recipe. Ops for which `keep` is false are decomposed, or get a diagnostic.

    With `free_rows`, predict's rows along the batch axis are free, if the model allows that.
    `begin` is told the name of each entry point before that is traced.
    """
    exporter = _Exporter(recipe, keep, diagnostics, begin)
    arrays = _arrays(exporter.tensors)
    exported = Exported(
        tensors={},
        state_keys=exporter.tensors.state_keys,
        objectives={name: exporter.objective(name) for name in recipe.objectives},
        predict=exporter.predict(free_rows=free_rows),
        adapter=adapter_of(exporter.tensors),
        methods={name: exporter.method(name) for name in recipe.methods},
    )
    _check_one_average(exported.objectives)
    _check_own_moments(recipe, exported.objectives)
    programs = exported.programs()
    if exported.predict:
        check_dropped_writes(exporter.tensors, exported.predict.programs, programs, diagnostics)
    _check_no_overlap(arrays, {name for flat in programs for name in flat.gradients | flat.writes})
    for flat in programs:
        exported.tensors |= {
            name: arrays[name] if name in arrays else flat.constants[name] for name in flat.state
        }
    exported.tensors |= arrays
    return exported


class _Exporter:
    def __init__(
        self,
        recipe: Recipe,
        keep: Callable[[Any], bool],
        diagnostics: Diagnostics,
        begin: Callable[[str], None],
    ) -> None:
        self.tensors = tensors_of(recipe)
        self._recipe, self._keep, self._diagnostics = recipe, keep, diagnostics
        self._begin = begin
        self._traces: Traces = {}

    def entry(
        self, calls: Sequence[Call], diagnostics: Diagnostics, *, commits: bool
    ) -> ExportedEntry:
        export = partial(self._program, commits=commits)
        flats = [with_working_ranges(export, call, diagnostics) for call in calls]
        return ExportedEntry(list(filter(None, flats)), calls[0].arguments.positional)

    def _program(
        self, call: Call, diagnostics: Diagnostics, *, commits: bool
    ) -> FlatProgram | None:
        if not (captured := capture(self.tensors, call, diagnostics)):
            return None
        if any(objective.privacy for objective in self._recipe.objectives.values()):
            refuse_data_sets(captured, self.tensors)
        return flatten_capture(captured, self._keep, self._traces, diagnostics, commits=commits)

    def method(self, name: str) -> ExportedEntry:
        self._begin(f"method {name}")
        return self.entry(method_calls(self._recipe, name), self._diagnostics, commits=True)

    def predict(self, *, free_rows: bool) -> ExportedEntry | None:
        if not (calls := predict_calls(self._recipe)):
            return None
        self._begin("predict")
        axis = self._recipe.batch_axis
        entry = ExportedEntry([], calls[0].arguments.positional, axis)
        for call in calls:
            if free_rows and axis is not None and (flat := self._with_free_rows(call, axis)):
                entry.programs.append(flat)
                entry.has_freed_rows = True
            else:
                entry.programs += self.entry([call], self._diagnostics, commits=False).programs
        if axis is not None:
            for flat in entry.programs:
                check_rows(flat, axis)
        return entry

    def _with_free_rows(self, call: Call, axis: int) -> FlatProgram | None:
        """None if the model fixes its rows. The runtime then pads them."""
        for guess in with_free_rows(call, axis):
            with suppress(BuildError):
                flat = self._program(guess, found := Diagnostics(), commits=False)
                if flat and not found and not flat.dropped_writes:
                    check_rows(flat, axis)
                    return flat
        return None

    def objective(self, name: str) -> ExportedObjective:
        self._begin(f"objective {name}")
        objective, before = self._recipe.objectives[name], len(self._diagnostics)
        optimizer = ImportedOptimizer(objective.optimizer, self.tensors)
        calls = loss_calls(self._recipe, name, list(optimizer.group_of))
        privacy = objective.privacy and settings_of(objective)
        if privacy:
            splits = objective.batch_weight is not None and objective.micro_batches
            gradient = self._private(calls, splits=splits)
        else:
            gradient = self.entry(calls, self._diagnostics, commits=True)
        _check_master_weights(self.tensors, gradient)
        if len(self._diagnostics) == before and not all(
            flat.gradients for flat in gradient.programs
        ):
            raise BuildError(
                f"The loss of objective {name} gives no gradient to any of its optimizer's "
                "parameters. They are frozen, or the loss is detached from them."
            )
        unsplit = (
            self._split(objective, calls, gradient) if len(self._diagnostics) == before else ""
        )
        evaluate = self._evaluation(name)
        if weighing := weight_calls(objective, calls):
            gradient.weights = self.entry(weighing, self._diagnostics, commits=False).programs
        if not isinstance(evaluate, str):
            evaluate.weights = gradient.weights
        return ExportedObjective(
            gradient,
            evaluate,
            optimizer,
            objective.clip_norm,
            unsplit,
            objective.average_decay,
            privacy,
        )

    def _private(self, calls: Sequence[Any], *, splits: bool) -> ExportedEntry:
        def export(call: Call) -> FlatProgram | None:
            found = self.entry([call], self._diagnostics, commits=True).programs
            return None if self._diagnostics else found[0]

        def flatten(made: Capture) -> FlatProgram | None:
            return flatten_capture(made, self._keep, self._traces, self._diagnostics, commits=True)

        found = list(
            filter(None, (private_program(c, export, flatten, splits=splits) for c in calls))
        )
        entry = ExportedEntry([flat for flat, _ in found], calls[0].arguments.positional)
        entry.splits = {number: pieces for number, (_, pieces) in enumerate(found) if pieces}
        return entry

    def _split(self, objective: Objective, calls: Sequence[Call], entry: ExportedEntry) -> str:
        def export(call: Call, diagnostics: Diagnostics) -> FlatProgram | None:
            return next(iter(self.entry([call], diagnostics, commits=call.is_loss).programs), None)

        model, axis, reason = self._recipe.model, self._recipe.batch_axis or 0, ""
        for number, (call, whole) in enumerate(zip(calls, entry.programs, strict=True)):
            try:
                if isinstance(call, PrivateCall):  # `_private` has already made its splits
                    require_splittable(objective, whole, call.rows, 0)
                else:
                    entry.splits[number] = splits_of(objective, model, call, whole, axis, export)
            except UnsplittableError as error:
                reason = str(error)
        return reason

    def _evaluation(self, name: str) -> ExportedEntry | str:
        """The loss in eval mode, or why it cannot be built. Training can do without it."""
        self._begin(f"evaluate {name}")
        diagnostics = Diagnostics()
        try:
            entry = self.entry(loss_calls(self._recipe, name, None), diagnostics, commits=False)
        except BuildError as error:
            return str(error)
        return diagnostics.report() if diagnostics else entry


def _arrays(tensors: ModelTensors) -> dict[str, Values]:
    """A decoder's cache starts empty, whatever the model's holds."""
    arrays, caches = {}, set(map(tensors.name_of, cache_buffers(tensors.model)))
    for name, tensor in tensors.by_name.items():
        try:
            arrays[name] = Zeros.like(tensor) if name in caches else tensors.values(name)
        except (NotImplementedError, TypeError) as error:
            raise UnsupportedError(f"Firebrick cannot hold {name}: {error}") from error
    return arrays


def _check_master_weights(tensors: ModelTensors, gradient: ExportedEntry) -> None:
    for name in (name for flat in gradient.programs for name in flat.gradients):
        if is_half(weight := tensors.by_name[name]):
            raise UnsupportedError(
                f"{name} is trained and is {weight.dtype}, in which small updates are lost. "
                'Make it float32, and give the Recipe precision="bf16" or "fp16".'
            )


def _check_no_overlap(tensors: dict[str, Values], changing: set[str]) -> None:
    """Rejects two tensors over the same memory if one changes, as a brick would copy each."""
    arrays = {name: each for name, each in tensors.items() if isinstance(each, np.ndarray)}
    by_address = sorted(arrays, key=lambda name: arrays[name].ctypes.data)
    for first, second in itertools.pairwise(name for name in by_address if arrays[name].size):
        if changing & {first, second} and np.shares_memory(arrays[first], arrays[second]):
            raise UnsupportedError(
                f"{first} and {second} are different tensors over the same memory. "
                "Tie them by assigning the parameter itself: a.weight = b.weight."
            )


def _check_own_moments(recipe: Recipe, objectives: dict[str, ExportedObjective]) -> None:
    for first, second in itertools.combinations(objectives, 2):
        own, other = (members_of(recipe.objectives[each].optimizer) for each in (first, second))
        shared = [member in other for member in own for _ in member.param_groups]
        optimizer = objectives[first].optimizer
        for name in sorted(objectives[first].trained.keys() & objectives[second].trained.keys()):
            rule, group = optimizer.rules[name], optimizer.groups[optimizer.group_of[name]]
            variant = rule.variants[variant_for([each.when for each in rule.variants], group)]
            counts = any(each.first is not None for each in rule.hyperparameters)
            has_state = variant.moments or rule.scalars or rule.attributes or counts
            if has_state and shared[optimizer.group_of[name]]:
                raise UnsupportedError(
                    f"The objectives {first} and {second} share an optimizer, but each would keep "
                    f"its own moments of {name}. Give each its own optimizer, or make them one "
                    "objective."
                )


def _check_one_average(objectives: dict[str, ExportedObjective]) -> None:
    averaging = [name for name, each in objectives.items() if each.average_decay is not None]
    for first, second in itertools.combinations(averaging, 2):
        if both := objectives[first].trained.keys() & objectives[second].trained.keys():
            raise UnsupportedError(
                f"The objectives {first} and {second} would each keep an average of {min(both)}. "
                "Give average_decay to one of them."
            )
