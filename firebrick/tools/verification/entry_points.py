"""Pairs each call of a recipe with the brick's program for it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.export.batch_axis import with_free_rows
from firebrick.export.calls import loss_calls, method_calls, predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.overrides.recurrent import NONE_IS_FULL
from firebrick.export.recipe import Objective, Recipe
from firebrick.export.replica import ModelTensors
from firebrick.runtime.errors import InputError
from firebrick.runtime.format.brick import TOTAL
from firebrick.runtime.goldens import callable_of
from firebrick.runtime.manifest import TF32, Manifest, Program, Table, entries, sizes_of
from firebrick.runtime.model import Model
from firebrick.runtime.state.caches import ENCODE, follows_encode
from firebrick.tools.verification.batches import example_leaves, table_of
from firebrick.tools.verification.mapped_memory import give_back_heap, kept
from firebrick.tools.verification.observation import Observation
from firebrick.tools.verification.short_caches import LONGEST_CALL, is_shortened
from firebrick.tools.verification.states import is_paged, moment_of

_ENTRY_NAMES = {
    "train": "objective {}",
    "evaluate": "evaluate {}",
    "method": "method {}",
    "predict": "predict",
}


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """One call at one range of shapes. `entry` is the name of its method or objective."""

    label: str
    kind: str  # predict, method, evaluate or train
    call: Call
    program: Program
    entry: str = ""
    objective: Objective | None = None
    after: "EntryPoint | None" = None
    """The call that must come first: `encode`, for an encoder-decoder's other methods."""
    longest: float = math.inf
    """The most that a free dimension can be in the check."""
    tf32: bool = False
    """Whether the brick runs on a GPU that rounds to TF32."""

    @property
    def half(self) -> str | None:
        """The format that the call rounds to, if it does: one of 16 bits, or TF32."""
        return self.program["half"] or (TF32 if self.tf32 else None)

    @property
    def commits(self) -> bool:
        return self.kind in ("method", "train")

    @property
    def effort(self) -> int:
        """Roughly what a batch of it takes to check, in batches of a call that does not train."""
        return 6 if self.kind == "train" else 1

    def named(self, table: Table) -> dict[str, int]:
        dims = self.call.arguments.dims
        return {dim["name"]: value for dim, value in zip(dims, table, strict=True)}

    def sizes_in(self, leaves: Sequence[Any]) -> dict[str, int]:
        """The free dimensions' values in a batch, by name. Empty if it has more rows than fit."""
        table = table_of(self.call.arguments, leaves) if self.call.arguments.dims else None
        return self.named(table) if table else {}

    def random_key(self, seed: int, counter: int) -> tuple[int, int]:
        """The key of the call's random numbers, in a model with this seed and call counter."""
        return seed, counter + 1 if self.commits else 0

    def observe(self, model: Model, leaves: Sequence[Any]) -> Observation:
        """Runs the call, and returns its outputs and gradients. Only a method changes the model."""
        if self.kind == "train" and is_paged(model):
            return self._accumulated(model.clone(), leaves)
        result = self.call.arguments.call(callable_of(model, self.kind, self.entry), leaves)
        if not self.call.is_loss:
            return Observation.of(self.call, result)
        found = Observation.of(self.call, (np.array(result.loss), result.aux))
        gradients = getattr(result, "gradients", {})
        found.add("gradient", {name: kept(gradients.pop(name)) for name in list(gradients)})
        give_back_heap()
        return found

    def prepared(self, model: Model) -> Model:
        """The model, or a clone on which the call that must come first has run on its example."""
        if self.after:
            model = model.clone()
            self.after.observe(model, example_leaves(self.after.call.arguments))
        return model

    def is_past_limit(self, model: Model, leaves: Sequence[Any]) -> bool:
        """Whether the brick refuses the batch by design, so that it is useless for a comparison."""
        try:
            if any(NONE_IS_FULL in check["message"] for check in self.program["checks"]):
                self.observe(model.clone(), leaves)
        except InputError as error:
            return NONE_IS_FULL in str(error)
        return False

    def _accumulated(self, model: Model, leaves: Sequence[Any]) -> Observation:
        """`observe` for a paged model. It accumulates, so the gradients stay in the spill file."""
        result = self.call.arguments.call(model.objectives[self.entry].accumulate, leaves)
        found = Observation.of(self.call, (np.array(result.loss), result.aux))
        totals = {
            name: moment_of(model, name, self.entry, TOTAL) for name in self.call.parameters or ()
        }
        found.add("gradient", {name: total for name, total in totals.items() if total is not None})
        return found

    def train(self, model: Model, leaves: Sequence[Any]) -> Any:
        return self.call.arguments.call(model.objectives[self.entry].train_step, leaves)


def entry_points_of(
    recipe: Recipe, originals: ModelTensors, manifest: Manifest, *, tf32: bool = False
) -> Iterator[EntryPoint]:
    """Training comes first, so that the other calls can also be tried on trained weights."""
    groups = []
    for name, objective in recipe.objectives.items():
        tensors = (p for group in objective.optimizer.param_groups for p in group["params"])
        parameters = list(filter(None, map(originals.name_of, tensors)))
        groups.append(("train", name, loss_calls(recipe, name, parameters)))
    for name in recipe.objectives:
        if not isinstance(manifest["objectives"][name]["evaluate"], str):
            groups.append(("evaluate", name, loss_calls(recipe, name, None)))
    if recipe.inputs is not None:
        groups.append(("predict", "", predict_calls(recipe)))
    methods = sorted(recipe.methods, key=lambda name: name != ENCODE)
    groups += [("method", name, method_calls(recipe, name)) for name in methods]
    encode = None
    for kind, name, calls in groups:
        objective_of = recipe.objectives[name] if kind == "train" else None
        label = kind if kind != "method" and name in ("", "train") else f"{kind} {name}"
        built = entries(manifest)[_ENTRY_NAMES[kind].format(name)]
        for number, call in enumerate(calls, 1):
            numbered = f"{label} #{number}" if len(calls) > 1 else label
            axis = built["batch_axis"]
            fitting = (
                (form, program)
                for form in (call, *(() if axis is None else with_free_rows(call, axis)))
                for program in built["programs"]
                if list(map(sizes_of, program["inputs"])) == form.arguments.shapes
            )
            form, program = next(fitting, (call, built["programs"][0]))
            after = encode if kind == "method" and follows_encode(manifest, name) else None
            longest = LONGEST_CALL if is_shortened(manifest, program) else math.inf
            found = EntryPoint(
                numbered, kind, form, program, name, objective_of, after, longest, tf32
            )
            encode = found if (kind, name) == ("method", ENCODE) else encode
            yield found
