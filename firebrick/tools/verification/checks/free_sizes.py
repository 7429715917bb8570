"""Compares a call with eager at odd sizes, at the smallest and at the largest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from firebrick.export.capture.capture import capture
from firebrick.export.diagnostics import Diagnostics
from firebrick.runtime.errors import BuildError, InputError
from firebrick.runtime.manifest import Table
from firebrick.runtime.model import Model
from firebrick.runtime.report import sizes_in_words
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.compare import REFUSAL, CallComparison
from firebrick.tools.verification.reference.eager import EagerError, Situation
from firebrick.tools.verification.resizing import MOST_BATCHES, resized_batches
from firebrick.tools.verification.size_plan import SizePlan, shapes_at
from firebrick.tools.verification.tolerance import Verdict

# Each eager run of a large model takes long at any size, so it tries fewer batches.
_FEW_BATCHES = 4
_LARGE_SHARE = 0.7


class SizeCheck:
    """Adds steps at changing sizes to its `CallComparison`. Unless `thorough`, it takes fewer."""

    def __init__(
        self,
        comparison: CallComparison,
        plan: SizePlan,
        start: Model,
        generator: torch.Generator,
        *,
        thorough: bool,
    ) -> None:
        self._comparison, self._plan, self._start = comparison, plan, start
        self._generator, self._thorough = generator, thorough
        self._entry_point = comparison.entry_point
        self._arguments = comparison.entry_point.call.arguments
        self._example = example_leaves(self._arguments)
        self._was_compared = {plan.example: True}
        self._has_untried = False  # sizes that the model might take with other values
        self.odd_batch: Sequence[Any] | None = None
        """The first batch that was compared, which has odd sizes if eager takes those."""

    def run(self) -> list[str]:
        """Returns the reasons why the check could not have shown a fault, if any."""
        plan, label = self._plan, self._entry_point.label
        more = [*plan.least_of_each(), plan.odd(_LARGE_SHARE)] if self._thorough else []
        # The largest come last, since a summed loss takes a step there that may ruin the weights.
        for table in (plan.odd(), plan.smallest, *more, *(largest := plan.largest())):
            if not self._compared(table):
                any(map(self._compared, plan.neighbours(table)))
        if self._comparison.miss:
            return []
        self._note_costs(largest)
        if self.odd_batch is None and self._has_untried:
            return [
                f"Eager takes no batch that was made for {label} at other sizes, so only the "
                "sizes that were given are checked."
            ]
        return []

    def _compared(self, table: Table) -> bool:
        """Compares at these sizes, unless that was tried. After a miss, nothing more is."""
        if table not in self._was_compared and not self._comparison.miss:
            self._was_compared[table] = self._compare(table)
        return bool(self._comparison.miss) or self._was_compared[table]

    def _compare(self, table: Table) -> bool:
        comparison, most = self._comparison, MOST_BATCHES if self._thorough else _FEW_BATCHES
        spoiled, problem = None, ""
        batches = list(
            resized_batches(self._arguments, self._example, table, self._generator, most)
        )
        for attempt in range(1 + (self._entry_point.kind == "method")):
            if attempt:  # the earlier calls may have filled a cache
                comparison.go_on_from(self._start)
            for leaves in batches:
                try:
                    situation = comparison.situation(leaves)
                    eager = situation.run()
                except EagerError as error:
                    problem = str(error).partition("\n")[0]
                    continue
                if self._entry_point.is_past_limit(comparison.model, leaves):
                    problem = "no sequence is as long as the input"
                    continue
                if eager.has_nan() and not comparison.began_with_nan:
                    spoiled = spoiled or leaves
                    continue
                comparison.step(situation, eager)
                self.odd_batch = self.odd_batch or leaves
                if not self._thorough:
                    comparison.trust_updates()
                return True
        where = f"{self._entry_point.label} at {sizes_in_words(self._entry_point.named(table))}"
        if spoiled:
            comparison.notes.append(f"Eager gives NaN for {where}, so only that is compared there.")
            comparison.compare_nans(spoiled)
            self._has_untried = True
        else:
            self._refused(table, batches[-1], where, problem)
        return False

    def _refused(self, table: Table, leaves: Sequence[Any], where: str, problem: str) -> None:
        """Eager has raised on every batch. If the sizes are to blame, the brick must raise too."""
        comparison = self._comparison
        situation = comparison.situation(leaves, scaled=False)
        try:
            self._entry_point.observe(comparison.model.clone(), leaves)
        except InputError:
            comparison.notes.append(f"Eager and the brick both refuse {where} ({problem}).")
            if self.odd_batch is None and not self._has_untried:
                self._has_untried = not _fails_without_values(situation, table)
            return
        if _fails_without_values(situation, table):
            remark = f"the brick returns numbers where eager raises {problem}"
            comparison.add(situation, {REFUSAL: Verdict(False, remark=remark)})
        else:
            self._has_untried = True
            comparison.notes.append(f"Eager takes no batch that was made for {where} ({problem}).")

    def _note_costs(self, largest: Sequence[Table]) -> None:
        plan, label, notes = self._plan, self._entry_point.label, self._comparison.notes
        if plan.bound not in largest and len(plan.bound) > 1:
            notes.append(
                f"All the bounds of {label} at once cost too much to check, so each dimension is "
                "taken to its own with the others small."
            )
        is_short = self._entry_point.longest < max(plan.bound)
        cause = "Eager's short cache" if is_short else "The memory here"
        for slot, dim in enumerate(self._arguments.dims):
            if (most := max(table[slot] for table in (*largest, plan.example))) < dim["max"]:
                notes.append(
                    f"{cause} lets {label} be checked up to {dim['name']}={most}, of {dim['max']}."
                )


def _fails_without_values(situation: Situation, table: Table) -> bool:
    """Whether the call raises on tensors that have these sizes and no values."""
    arguments = situation.call.arguments
    fixed = arguments.with_sizes([], shapes_at(arguments.shapes, table))
    try:
        capture(situation.originals, replace(situation.call, arguments=fixed), Diagnostics())
    except BuildError as error:
        return type(error) is BuildError and error.__cause__ is not None
    return False
