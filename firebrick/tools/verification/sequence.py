"""Chooses the sequence of batches on which one call is compared, and notes what they missed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from firebrick.runtime.errors import InputError, VerificationError
from firebrick.tools.verification import batches
from firebrick.tools.verification.coverage import Coverage
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.made_up import made_up_batches
from firebrick.tools.verification.reference.eager import EagerError, EagerRun, Situation


class Steps(Protocol):
    """The step-by-step comparison of one call with eager, for a brick or an exported file."""

    entry_point: EntryPoint
    coverage: Coverage
    notes: list[str]

    @property
    def miss(self) -> object: ...
    def situation(self, leaves: Sequence[Any]) -> Situation: ...
    def step(self, situation: Situation, eager: EagerRun) -> None: ...
    def shake(self) -> None: ...


class CallSequence:
    def __init__(self, comparison: Steps, generator: torch.Generator) -> None:
        self._comparison, self._generator = comparison, generator
        self._label = comparison.entry_point.label
        self._example = batches.example_leaves(comparison.entry_point.call.arguments)
        self._unvaried = {i for i, x in enumerate(self._example) if torch.as_tensor(x).numel()}
        self._has_nan = False

    def run(
        self, steps: int, given: Sequence[Sequence[Any]], later: Callable[[], None] | None
    ) -> None:
        """Compares on the example, on the `given` batches, then on variants of the example.

        `later` is called before the variants, to switch to other weights.
        """
        comparison = self._comparison
        self._example_step()
        for leaves in given:
            self._given_step(leaves)
        made = range(1 + len(given), steps)
        if later and made:
            later()
        for number in made:
            if not comparison.miss:
                self._variant_step(number)
        self._try_harder(max(steps, 1 + len(given)))
        if not comparison.miss:
            self._note_gaps(tried_others=steps > 1 or bool(given))

    def _try_harder(self, number: int) -> None:
        """While the results are NaN or constant, tries other batches and then other weights."""
        comparison = self._comparison
        if comparison.coverage.is_blank and not comparison.miss:
            with contextlib.suppress(EagerError):
                comparison.coverage.contrast(comparison.situation(self._example))
        attempts = (
            lambda: self._variant_step(number),
            lambda: self._made_up_step(1),
            lambda: self._made_up_step(2),
            comparison.shake,
            lambda: self._variant_step(number),
            lambda: self._made_up_step(3),
            lambda: self._made_up_step(4),
        )
        for attempt in attempts:
            if comparison.coverage.is_blank and not comparison.miss:
                attempt()

    def _step(self, situation: Situation, eager: EagerRun) -> None:
        pairs = enumerate(zip(situation.leaves, self._example, strict=True))
        self._unvaried -= {i for i, pair in pairs if not torch.equal(*map(torch.as_tensor, pair))}
        self._comparison.step(situation, eager)

    def _example_step(self) -> None:
        try:
            situation = self._comparison.situation(self._example)
            eager = situation.run()
        except EagerError as error:
            problem = f"Eager torch fails on the example of {self._label}: {error}"
            raise VerificationError(problem) from error
        self._has_nan = eager.has_nan()
        self._step(situation, eager)

    def _given_step(self, leaves: Sequence[Any]) -> None:
        try:
            situation = self._comparison.situation(leaves)
            eager = situation.run()
        except EagerError as error:
            problem = f"Eager torch fails on a batch given for {self._label}: {error}"
            raise InputError(problem) from error
        self._step(situation, eager)

    def _variant_step(self, number: int) -> None:
        options = [batches.variants(leaf, number, self._generator) for leaf in self._example]
        pairs = zip(options, self._example, strict=True)
        found = self._accepted([each[0] if each else leaf for each, leaf in pairs])
        if not found:
            # Some input has constraints, so change one at a time and keep what eager accepts.
            leaves = list(self._example)
            for index, each in enumerate(options):
                attempts = ([*leaves[:index], option, *leaves[index + 1 :]] for option in each)
                if accepted := next(filter(None, map(self._accepted, attempts)), None):
                    found, leaves = accepted, list(accepted[0].leaves)
        if found := found or self._accepted(self._example):
            self._step(*found)
        else:
            self._comparison.notes.append(
                f"Eager fails or gives NaN on a later call of {self._label}."
            )

    def _made_up_step(self, seed: int) -> None:
        for leaves in made_up_batches(self._example, seed):
            if (found := self._accepted(leaves)) and not found[1].has_nan():
                self._step(*found)
                return

    def _accepted(self, leaves: Sequence[Any]) -> tuple[Situation, EagerRun] | None:
        try:
            situation = self._comparison.situation(leaves)
            eager = situation.run()
        except EagerError:
            return None
        return None if eager.has_nan() and not self._has_nan else (situation, eager)

    def _note_gaps(self, *, tried_others: bool) -> None:
        notes = self._comparison.notes
        if self._has_nan:
            notes.append(f"Eager gives NaN on the example of {self._label}, which shows little.")
        if self._unvaried and tried_others:
            names = list(self._comparison.entry_point.call.arguments.leaves)
            notes.append(
                f"{', '.join(names[i] for i in sorted(self._unvaried))} of {self._label} never "
                "differed from the example, so a baked-in copy would not show. "
                "Give verify real batches."
            )
