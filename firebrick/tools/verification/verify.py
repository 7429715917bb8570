"""`verify`, and the order of the checks that it shares with `build`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from firebrick.compile import events
from firebrick.export.exclusion import exclusive
from firebrick.export.frontends.flexible import as_built
from firebrick.export.recipe import Example, Recipe
from firebrick.export.weights.sources import resolved, take_parts, tensors_of
from firebrick.runtime.errors import InputError
from firebrick.runtime.execution.signatures import signature
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.loading import load
from firebrick.runtime.manifest import FreeDim
from firebrick.runtime.model import Model, session_of, uses_tf32
from firebrick.runtime.report import Finding, Report
from firebrick.runtime.system.detect import default_device
from firebrick.runtime.system.files import PathLike
from firebrick.tools.exhaustion import explaining_exhaustion
from firebrick.tools.status import notes_on
from firebrick.tools.verification.batches import example_leaves, fitted
from firebrick.tools.verification.checks import behaviour, privacy
from firebrick.tools.verification.checks.batch_axis import ROWS, RowCheck
from firebrick.tools.verification.checks.free_sizes import SizeCheck
from firebrick.tools.verification.checks.identity import check_identity
from firebrick.tools.verification.checks.positions import compare_later
from firebrick.tools.verification.checks.quantization_cost import quantization_cost
from firebrick.tools.verification.compare import CallComparison, Miss
from firebrick.tools.verification.diagnosis.diagnosis import OTHER_RECIPE, diagnose
from firebrick.tools.verification.entry_points import EntryPoint, entry_points_of
from firebrick.tools.verification.sequence import CallSequence
from firebrick.tools.verification.short_caches import short_caches
from firebrick.tools.verification.size_plan import SizePlan
from firebrick.tools.verification.states import (
    is_paged,
    mapped,
    memory_for,
    options_for,
    poisoned,
    weights_of,
)

# With less than this many bytes of weights and scratch, more steps cost next to nothing.
SMALL = 1 << 20
# `verify` spends this many times as much as a build on a call's largest sizes.
VERIFY_ALLOWANCE = 16


@explaining_exhaustion()
@exclusive()
def verify(
    brick: PathLike,
    recipe: Recipe,
    *,
    steps: int = 3,
    seed: int = 0,
    device: str | None = None,
    threads: int | None = None,
    batches: Iterable[Example] = (),
    reproducer: PathLike | None = None,
) -> Report:
    """Compares a brick with its recipe running in eager torch, and reports the differences.

    Every call is compared at every built shape: its outputs, loss, gradients, buffer writes and
    updated weights. It gets the recipe's example, then those of `batches` that fit it, then batches
    made from the example. A call with free sizes also gets odd sizes, the smallest and the largest,
    which `report.sizes` lists. A brick that has been trained is checked from its own state. The
    brick and the recipe are left as they were.

    Args:
        brick: The path of the brick.
        recipe: The recipe that it was built from.
        steps: The least number of batches for each call.
        seed: Seeds the batches that are made from the example.
        device: Where the brick runs, as in `load`. The default is the CPU, or a GPU if the brick
            has no code for this machine's CPU.
        threads: The brick's threads, as in `load`.
        batches: Real batches, as tuples or dicts. Each goes to every call whose shapes it fits, at
            any free sizes within their ranges.
        reproducer: The folder for a script that reproduces a mismatch. The default is a new
            temporary folder.

    Returns:
        A `Report`. A mismatch does not raise: `report.ok` is then False, and `report.finding` says
        where it comes from. `report.doubts` lists any reasons why a fault could have passed.

    Raises:
        InputError: `recipe` is not a `Recipe`, `steps` is below 1, or a batch fits no call.
        FileError: The brick cannot be opened.
        BrickError: It is damaged, or cannot run on this machine.
        MemoryLimitError: This machine has too little memory for the check.
    """
    if not isinstance(recipe, Recipe):
        raise InputError(f"verify takes a firebrick.Recipe; got a {type(recipe).__name__}.")
    if not isinstance(steps, int) or steps < 1:
        raise InputError(f"steps is {steps!r}; it must be an integer, at least 1.")
    manifest = read_brick(brick).manifest
    recipe = as_built(resolved(recipe), manifest)
    take_parts(recipe, brick)
    options = options_for(manifest, originals := tensors_of(recipe))
    device = device or default_device(manifest["modules"])
    with (
        events.stage("check"),
        short_caches(recipe.model, manifest),
        memory_for(manifest, originals),
        load(brick, device=device, threads=threads, **options) as model,
    ):
        run = Verification(model, recipe, seed, quick=is_paged(model))
        run.report.notes += notes_on(manifest)
        if is_paged(model):
            run.report.notes.append("The model is large, so the brick is paged and eager streams.")
        run.compare(steps, list(batches))
        if run.report.ok:
            run.report.comparisons += behaviour.saving(run.model, run.entry_points)
        run.explain(reproducer, just_built=False)
    return run.report


class Verification:
    """One run of the checks on a loaded brick. They add to `report`."""

    def __init__(self, model: Model, recipe: Recipe, seed: int = 0, *, quick: bool = False) -> None:
        """With `quick`, eager runs in float64 only where a verdict depends on it."""
        self.report, self._quick = Report(), quick
        self.entry_points: list[EntryPoint] = []
        self.model = poisoned(mapped(model))
        self._recipe, self._originals = recipe, tensors_of(recipe)
        self._generator = torch.Generator().manual_seed(seed)
        self._miss: Miss | None = None
        self._trained = session_of(model).counter > 0

    def compare(self, steps: int, batches: Sequence[Example] = ()) -> None:
        report, model, originals = self.report, self.model, self._originals
        if self._trained:
            report.notes.append("The brick has been trained, so eager starts from its state.")
        check_identity(report, model, self._recipe, originals, trained=self._trained)
        if not report.ok:
            return
        self.model = model = privacy.without_noise(model, self._recipe)
        model.zero_grad()  # a saved brick may hold accumulated gradients
        self.entry_points += entry_points_of(
            self._recipe, originals, session_of(model).state.manifest, tf32=uses_tf32(model)
        )
        given = self._batches_by_entry_point(batches)
        # Each call's goldens, or its part in saving and loading, cost about one more batch.
        events.expect(sum(x.effort * (self._batch_count(x, steps) + 1) for x in self.entry_points))
        reached: set[str] = set()
        # Calls that commit nothing also run on this model, which has taken training steps, since
        # freshly initialised zeros and ones (an adapter, running statistics) hide faults.
        stepped: Model | None = None
        for entry_point in self.entry_points:
            comparison = self._comparison(entry_point)
            later = (
                partial(comparison.go_on_from, stepped)
                if stepped and not entry_point.commits
                else None
            )
            repeats = self._repeats(entry_point, steps)
            CallSequence(comparison, self._generator).run(repeats, given[entry_point], later)
            if entry_point.kind == "train" and not comparison.miss:
                stepped = comparison.model.clone()
                stepped.reset_optimizer()
            odd = self._other_sizes(comparison)
            compare_later(comparison, self.model, self.entry_points)
            leaves = odd or example_leaves(entry_point.call.arguments)
            if not comparison.miss:
                report.doubts += comparison.coverage.doubts()
            axis = self._recipe.batch_axis
            if entry_point.kind == "predict" and axis is not None and not comparison.miss:
                report.doubts += RowCheck(comparison, axis, self._generator).run()
            self._record(comparison)
            reached |= comparison.got_gradient
            if entry_point.kind == "train" and not comparison.miss:
                self._check_recompute(entry_point, leaves, None if odd else comparison.first)
                report.comparisons += privacy.noise(model, entry_point)
            if not comparison.miss:
                report.comparisons += behaviour.packing(model, entry_point, leaves)
            if entry_point.kind == "predict" and not comparison.miss:
                report.comparisons += behaviour.predicting(model, entry_point, leaves)
        if self._recipe.objectives:
            report.without_gradient = [
                name
                for name, t in originals.by_name.items()
                if t.requires_grad and name not in reached
            ]
        if half := next((each.half for each in self.entry_points if each.half), None):
            report.notes.append(f"The brick rounds to {half}, and the tolerances allow for that.")
        if self._recipe.quantize and report.ok:
            events.report("the cost of quantizing")
            costs = quantization_cost(model, self._recipe, originals, self.entry_points)
            report.quantization_cost = costs

    def compare_on(self, entry_point: EntryPoint, leaves: Sequence[Any]) -> None:
        """Compares one more batch, starting from the brick's initial state."""
        comparison = self._comparison(entry_point)
        situation = comparison.situation(leaves)
        comparison.step(situation, situation.run())
        self._record(comparison)

    def _repeats(self, entry_point: EntryPoint, steps: int) -> int:
        """The number of batches at the example's sizes. Steps at other sizes replace some."""
        if not (self._quick and entry_point.call.arguments.dims):
            return steps
        # Only two results of one shape show that the inputs reach them, but a gradient shows it.
        return min(steps, 1 if entry_point.kind == "train" else 2)

    def _batch_count(self, entry_point: EntryPoint, steps: int) -> int:
        """A guess, for showing progress. Free sizes add an odd batch, and each end of the range."""
        return self._repeats(entry_point, steps) + 3 * bool(entry_point.call.arguments.dims)

    def _other_sizes(self, comparison: CallComparison) -> Sequence[Any] | None:
        """Compares a call at other sizes. Returns a batch of odd sizes, if it had one."""
        entry_point = comparison.entry_point
        dims, built = entry_point.call.arguments.dims, entry_point.program.get("dims", [])
        if [*map(_range, dims)] != [*map(_range, built)]:
            comparison.notes.append(
                f"{entry_point.label} is checked at the recipe's sizes, {_signature(entry_point)}; "
                f"the brick has {signature(entry_point.program)}."
            )
        if not dims or comparison.miss:
            return None
        weights = weights_of(session_of(self.model).state.manifest)
        check = SizeCheck(
            comparison,
            SizePlan(entry_point, 1 if self._quick else VERIFY_ALLOWANCE),
            entry_point.prepared(self.model),
            self._generator,
            thorough=not self._quick or weights < SMALL,
        )
        self.report.doubts += check.run()
        return check.odd_batch

    def _comparison(self, entry_point: EntryPoint) -> CallComparison:
        return CallComparison(
            entry_point.prepared(self.model),
            self._recipe,
            self._originals,
            entry_point,
            self._generator,
            trained=self._trained,
            quick=self._quick,
        )

    def _record(self, comparison: CallComparison) -> None:
        notes = self.report.notes
        self.report.comparisons += comparison.comparisons
        notes += [note for note in dict.fromkeys(comparison.notes) if note not in notes]
        self._miss = self._miss or comparison.miss

    def explain(self, reproducer: PathLike | None, *, just_built: bool) -> None:
        """After a failure, sets the report's `finding` to where the first mismatch comes from."""
        if self.report.ok:
            return
        first = self.report.failures[0]
        if self._miss:
            finding = diagnose(self._miss, self._recipe, reproducer, just_built=just_built)
        elif first.kind == "identity":
            finding = Finding("recipe", f"{OTHER_RECIPE}.")
        elif first.kind == ROWS:
            reason = (
                "It has a batch_axis, but a row's result depends on the rows that come with it."
            )
            finding = Finding("recipe", reason)
        else:
            finding = Finding("runtime", "The brick disagrees with itself: a fault in Firebrick.")
        self.report.finding = finding

    def _check_recompute(
        self, entry_point: EntryPoint, leaves: Sequence[Any], known: behaviour.FirstResults | None
    ) -> None:
        events.report(f"{entry_point.label}: the recompute rung")
        try:
            self.report.comparisons += behaviour.recomputing(self.model, entry_point, leaves, known)
        except MemoryError:
            label = entry_point.label
            note = f"Only the recompute rung of {label} fits here, so only that is checked."
            self.report.notes.append(note)

    def _batches_by_entry_point(
        self, batches: Sequence[Example]
    ) -> dict[EntryPoint, list[list[Any]]]:
        given: dict[EntryPoint, list[list[Any]]] = {
            entry_point: [] for entry_point in self.entry_points
        }
        for number, batch in enumerate(batches):
            if not isinstance(batch, tuple | list | Mapping):
                raise InputError(
                    f"batches[{number}] is a {type(batch).__name__}; each batch must be a tuple "
                    "of arguments or a dict, as in batches=[(x, y)]."
                )
            fits = {
                entry_point: fitted(entry_point.call.arguments, batch)
                for entry_point in self.entry_points
            }
            if all(leaves is None for leaves in fits.values()):
                takes = "; ".join(f"{each.label} takes {_signature(each)}" for each in fits)
                raise InputError(f"batches[{number}] fits none of the recipe's calls: {takes}.")
            for entry_point, leaves in fits.items():
                given[entry_point] += [] if leaves is None else [leaves]
        return given


def _signature(entry_point: EntryPoint) -> str:
    arguments = entry_point.call.arguments
    pairs = zip(arguments.leaves, arguments.shapes, strict=True)
    inputs = ", ".join(f"{name}{list(shape)}" for name, shape in pairs)
    ranges = ", ".join(f"{dim['name']} from {dim['min']} to {dim['max']}" for dim in arguments.dims)
    return f"{inputs} ({ranges})" if ranges else inputs


def _range(dim: FreeDim) -> tuple[int, int]:
    return dim["min"], dim["max"]
