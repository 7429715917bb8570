"""Checks what `batch_axis` declares: that a row's result does not depend on the other rows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from firebrick.export.calls import predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.recipe import Recipe
from firebrick.export.trace.fast_paths import OnePath
from firebrick.export.trace.rng import current_draws
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime.execution.signatures import batched
from firebrick.runtime.manifest import Manifest
from firebrick.runtime.model import Model
from firebrick.runtime.report import Comparison
from firebrick.runtime.sizes import is_free
from firebrick.tools.verification.batches import example_leaves, variants
from firebrick.tools.verification.compare import CallComparison
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.made_up import made_up_batches
from firebrick.tools.verification.observation import Observation
from firebrick.tools.verification.reference.eager import (
    EagerError,
    EagerRun,
    Situation,
    initial_state,
)
from firebrick.tools.verification.tolerance import judge, largest

ROWS = "rows"
"""The `kind` of this check's comparisons in a report."""
_ADVICE = "rows affect each other; drop batch_axis"
# How many subsets of the inputs to try, in search of those that have rows.
_MOST_TRIED = 32


def mark_rows(manifest: Manifest, recipe: Recipe) -> None:
    """Records in the manifest which of predict's inputs and random draws have rows.

    An input may be as long as the batch only by chance, as a square attention mask is. One draw may
    serve all rows, so that no row depends on its position.
    """
    if (axis := recipe.batch_axis) is None or not manifest["predict"]:
        return
    for call, program in zip(predict_calls(recipe), manifest["predict"]["programs"], strict=True):
        usual, found = batched(program["inputs"], axis), inputs_with_rows(recipe, call)
        for slot, is_long, has_rows in zip(program["inputs"], usual, found, strict=True):
            if is_long and not has_rows:
                slot["shared"] = True
        if program["schedule"]["key"] is not None:
            program["rows_draw"] = _draws_grow(recipe, call, found)


def _draws_grow(recipe: Recipe, call: Call, split: Sequence[bool]) -> bool:
    """Whether the random draws' shapes depend on the number of rows.

    They are assumed to if eager runs only at the built number.
    """
    shapes: list[list[Sequence[int]]] = []

    def recording(*args: Any, **kwargs: Any) -> Any:
        result = call.function(*args, **kwargs)
        shapes.append(draws.shapes if (draws := current_draws()) else [])
        return result

    originals, example = tensors_of(recipe), example_leaves(call.arguments)
    state = initial_state(originals, out_of_core=originals.is_large)
    axis = recipe.batch_axis or 0
    for leaves in example, with_rows([example], split, axis, _rows_of(example, split, axis) + 1):
        _tried(Situation(originals, replace(call, function=recording), state, leaves, (0, 0)))
    return len(shapes) < 2 or shapes[0] != shapes[1]


def _rows_of(leaves: Sequence[Any], split: Sequence[bool], axis: int) -> int:
    return next((leaf.shape[axis] for leaf in itertools.compress(leaves, split)), 0)


def _has_free_rows(call: Call, split: Sequence[bool], axis: int) -> bool:
    return is_free(*(shape[axis] for shape in itertools.compress(call.arguments.shapes, split)))


def inputs_with_rows(recipe: Recipe, call: Call) -> list[bool]:
    """For each input, whether it has rows along the batch axis.

    That is all those as long as the batch, unless eager accepts another number of rows only in a
    subset of them. Where the rows are free, it is all those that share their dimension.
    """
    axis, leaves = recipe.batch_axis or 0, example_leaves(call.arguments)
    slots: Any = [{"shape": list(shape)} for shape in call.arguments.shapes]
    if sum(usual := batched(slots, axis)) < 2 or _has_free_rows(call, usual, axis):
        return usual
    sizes = {size for leaf in leaves for size in np.shape(leaf)}
    count = next(number for number in itertools.count(2) if number not in sizes)
    originals, long = tensors_of(recipe), [i for i, is_long in enumerate(usual) if is_long]
    state = initial_state(originals, out_of_core=originals.is_large)
    choices = (c for size in range(len(long), 0, -1) for c in itertools.combinations(long, size))
    for chosen in itertools.islice(choices, _MOST_TRIED):
        split = [index in chosen for index in range(len(leaves))]
        batch = with_rows([leaves], split, axis, count)
        if _has_rows(_tried(Situation(originals, call, state, batch, (0, 0))), axis, count):
            return split
    return usual


def with_rows(
    sources: Sequence[Sequence[Any]], split: Sequence[bool], axis: int, count: int
) -> list[Any]:
    """A batch of `count` rows, taken from each of `sources` in rotation.

    The inputs that are not `split` come from the first.
    """

    def joined(index: int) -> torch.Tensor:
        leaves = itertools.cycle(source[index] for source in sources)
        places = zip(leaves, (number // len(sources) for number in range(count)), strict=False)
        return torch.cat([x.narrow(axis, row % x.shape[axis], 1) for x, row in places], axis)

    return [joined(index) if split[index] else leaf for index, leaf in enumerate(sources[0])]


@dataclass(frozen=True, eq=False, kw_only=True)
class _InPieces(EntryPoint):
    """A predict that gives the brick the last row apart from the others, and joins the results."""

    axis: int
    split: Sequence[bool]

    def observe(self, model: Model, leaves: Sequence[Any]) -> Observation:
        pieces = (
            leaf.tensor_split([leaf.shape[self.axis] - 1], self.axis) if has_rows else (leaf, leaf)
            for leaf, has_rows in zip(leaves, self.split, strict=True)
        )
        first, last = (EntryPoint.observe(self, model, each) for each in zip(*pieces, strict=True))
        for key, values in last.tensors.items():
            both = np.asarray(first.tensors[key]), np.asarray(values)
            first.tensors[key] = np.concatenate(both, self.axis)
        return first


class RowCheck:
    """Runs predict on other numbers of rows, and adds the results to its `CallComparison`."""

    def __init__(self, comparison: CallComparison, axis: int, generator: torch.Generator) -> None:
        self._comparison, self._axis = comparison, axis
        inputs = comparison.entry_point.program["inputs"]
        self._split = batched(inputs, axis)
        self._example = example_leaves(comparison.entry_point.call.arguments)
        self._built = _rows_of(self._example, self._split, axis)
        self._are_free = _has_free_rows(comparison.entry_point.call, self._split, axis)
        self._variant = [next(iter(variants(x, 1, generator)), x) for x in self._example]

    def run(self) -> list[str]:
        """Returns the reasons why the check could not have shown a fault, if any."""
        count = max(3, self._built + 1)
        sources, eager = next(self._accepted(count), (None, None))
        if sources is None or eager is None:  # the model is written for the built number alone
            count = self._built
            sources, _ = next(self._accepted(count), ([self._example], None))
        if count == 1:
            return []
        if self._comparison.entry_point.program.get("rows_draw"):
            self._check_draws(sources, count)
        elif eager and self._are_free:
            self._step_in_pieces(self._situation(sources, count), eager)
        elif eager:
            self._step(self._situation(sources, count), eager)
            self._check_one_row(sources)
        else:
            self._check_last_row_alone(self._situation(sources, count).leaves)
        leaves = itertools.compress(self._situation(sources, count).leaves, self._split)
        if all((leaf == leaf.narrow(self._axis, 0, 1)).all() for leaf in leaves):
            label = self._comparison.entry_point.label
            return [f"The rows of {label} were all alike, so it is not known that they stay apart."]
        return []

    def _accepted(self, count: int) -> Iterator[tuple[list[list[Any]], EagerRun]]:
        """Yields sources of rows that eager accepts, the most varied first, with eager's run."""
        made_up = itertools.islice(made_up_batches(self._example), 1, 3)
        options = [[self._example, each, self._variant] for each in made_up]
        without_variant = [sources[:2] for sources in options]
        for sources in (*options, [self._example, self._variant], *without_variant):
            with OnePath():
                eager = _tried(self._situation(sources, count))
            if eager and not eager.has_nan():
                yield sources, eager
        if eager := _tried(self._situation([self._example], count)):
            yield [self._example], eager

    def _situation(self, sources: Sequence[Sequence[Any]], count: int) -> Situation:
        return self._comparison.situation(with_rows(sources, self._split, self._axis, count))

    def _check_one_row(self, sources: Sequence[Sequence[Any]]) -> None:
        """Models often special-case one row. A `squeeze()` that drops the axis is harmless."""
        if self._built > 1:
            situation = self._situation(sources, 1)
            eager = _tried(situation)
            if eager and _has_rows(eager, self._axis, 1):
                self._step(situation, eager)

    def _step(self, situation: Situation, eager: EagerRun) -> None:
        """The call has passed at the built size, so a mismatch here is blamed on the rows."""
        comparison, known = self._comparison, len(self._comparison.comparisons)
        comparison.step(situation, eager)
        comparison.miss = None
        comparison.comparisons[known:] = [
            replace(each, step=1, kind=ROWS, sizes={}, remark=each.remark if each.ok else _ADVICE)
            for each in comparison.comparisons[known:]
        ]

    def _step_in_pieces(self, situation: Situation, eager: EagerRun) -> None:
        """Free rows are split only past their bound, which may cost far more than the example."""
        whole = self._comparison.entry_point
        self._comparison.entry_point = _InPieces(**vars(whole), axis=self._axis, split=self._split)
        try:
            self._step(situation, eager)
        finally:
            self._comparison.entry_point = whole

    def _check_last_row_alone(self, leaves: Sequence[Any]) -> None:
        """Compares the last row's result in the batch with its result alone.

        The brick pads a single row with copies of itself, so any effect of the other rows shows.
        """
        comparison, pairs = self._comparison, zip(leaves, self._split, strict=True)
        last = [leaf.narrow(self._axis, -1, 1) if split else leaf for leaf, split in pairs]
        whole, alone = (
            comparison.entry_point.observe(comparison.model, x).named("output")
            for x in (leaves, last)
        )
        for name, values in alone.items():
            self._compare(name, values, whole[name], -1)

    def _check_draws(self, sources: list[list[Any]], count: int) -> None:
        """Checks in eager that a row's result stays the same when the other rows change.

        The brick cannot be compared here, since it draws afresh for each piece of a call.
        """
        first = self._situation(sources, count)
        expected = first.run().named("output")
        for row in (0, count - 1):
            rest = with_rows([self._variant], self._split, self._axis, count)
            for leaf, kept in itertools.compress(zip(rest, first.leaves, strict=True), self._split):
                leaf.select(self._axis, row).copy_(kept.select(self._axis, row))
            mixed = zip(rest, first.leaves, self._split, strict=True)
            leaves = [new if split else old for new, old, split in mixed]
            found = _tried(replace(first, leaves=leaves))
            for name, values in found.named("output").items() if found else ():
                self._compare(name, np.take(values, [row], self._axis), expected[name], row)

    def _compare(self, name: str, alone: Any, among_others: Any, row: int) -> None:
        scale = largest(among_others) if alone.dtype.kind in "fc" else 0.0
        expected, half = np.take(among_others, [row], self._axis), self._comparison.entry_point.half
        verdict = judge(alone, expected, None, least_scale=scale, half=half)
        self._add(name, **asdict(replace(verdict, remark="" if verdict.ok else _ADVICE)))

    def _add(self, name: str, **verdict: Any) -> None:
        self._comparison.comparisons.append(
            Comparison(self._comparison.entry_point.label, 1, ROWS, name, **verdict)
        )


def _tried(situation: Situation) -> EagerRun | None:
    try:
        return situation.run()
    except EagerError:
        return None


def _has_rows(eager: EagerRun | None, axis: int, count: int) -> bool:
    outputs = eager.named("output").values() if eager else ()
    return bool(eager) and all(each.shape[axis : axis + 1] == (count,) for each in outputs)
