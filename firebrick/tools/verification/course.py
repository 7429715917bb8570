"""Takes one call through its batches, and says what they could not show."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from firebrick.runtime.errors import InputError, VerificationError
from firebrick.runtime.model import Model
from firebrick.tools.verification import batches
from firebrick.tools.verification.reference import EagerError, EagerRun, Situation
from firebrick.tools.verification.trial import Trial

# A Python counter is also tried this many steps on, past any warm-up.
FAR_STEPS = 10**6


class Course:
    def __init__(self, trial: Trial, generator: torch.Generator) -> None:
        self._trial, self._generator, self._label = trial, generator, trial.subject.label
        self._example = batches.example_leaves(trial.subject.call.arguments)
        self._unvaried = {i for i, x in enumerate(self._example) if torch.as_tensor(x).numel()}
        self._has_nan = self._draws = False
        self.frozen: list[str] = []
        """What forward does in Python, and the brick therefore never does."""

    def run(self, steps: int, given: Sequence[Sequence[Any]], later: Model | None) -> None:
        """The example, the given batches, then made ones. `later` has weights for the made ones."""
        trial = self._trial
        try:
            eager = (situation := trial.situation(self._example)).run()
        except EagerError as error:
            problem = f"Eager torch fails on the example of {self._label}: {error}"
            raise VerificationError(problem) from error
        self._has_nan = eager.has_nan()
        self._step(situation, eager)
        for leaves in given:
            try:
                self._step(situation := trial.situation(leaves), situation.run())
            except EagerError as error:
                problem = f"Eager torch fails on a batch given for {self._label}: {error}"
                raise InputError(problem) from error
        made = range(1 + len(given), steps)
        if later and made:
            trial.model = later.clone()
        for number in made:
            if not trial.miss:
                self._made_step(number)
        if not trial.miss:
            self._look_ahead()
            self._note_gaps(tried_others=steps > 1 or bool(given))

    def _step(self, situation: Situation, eager: EagerRun) -> None:
        self._draws |= eager.drew_in_python
        pairs = enumerate(zip(situation.leaves, self._example, strict=True))
        self._unvaried -= {i for i, pair in pairs if not torch.equal(*map(torch.as_tensor, pair))}
        self._trial.step(situation, eager)

    def _made_step(self, number: int) -> None:
        options = [batches.variants(leaf, number, self._generator) for leaf in self._example]
        pairs = zip(options, self._example, strict=True)
        found = self._accepted([each[0] if each else leaf for each, leaf in pairs])
        if not found:
            # Some input has rules of its own, so change one at a time and keep what eager takes.
            leaves = list(self._example)
            for index, each in enumerate(options):
                attempts = ([*leaves[:index], option, *leaves[index + 1 :]] for option in each)
                if accepted := next(filter(None, map(self._accepted, attempts)), None):
                    found, leaves = accepted, list(accepted[0].leaves)
        if found := found or self._accepted(self._example):
            self._step(*found)
        else:
            self._trial.notes.append(f"Eager fails or gives NaN on a later call of {self._label}.")

    def _accepted(self, leaves: Sequence[Any]) -> tuple[Situation, EagerRun] | None:
        try:
            eager = (situation := self._trial.situation(leaves)).run()
        except EagerError:
            return None
        return None if eager.has_nan() and not self._has_nan else (situation, eager)

    def _look_ahead(self) -> None:
        if len(history := self._trial.attributes) < 3:
            return
        before, now = history[-2:]
        counters = {
            place: value + FAR_STEPS * (value - before[place])
            for place, value in now.items()
            if {type(value), type(before.get(place))} <= {int, float} and value != before[place]
        }
        if not counters:
            return
        names = ", ".join(f"{path}.{name}".lstrip(".") for path, name in counters)
        self.frozen.append(
            f"{self._label} keeps changing the Python attribute {names}, which a brick cannot do. "
            "If any result depends on it, make it a buffer with register_buffer."
        )
        situation = replace(self._trial.situation(self._example), attributes={**now, **counters})
        try:
            eager = situation.run()
        except EagerError:
            return
        self._step(situation, eager)

    def _note_gaps(self, *, tried_others: bool) -> None:
        if self._draws:
            self.frozen.append(
                f"{self._label} draws from Python's or numpy's generator, and a brick repeats one "
                "such draw for ever. If any result depends on it, draw with torch."
            )
        notes = self._trial.notes
        notes += self.frozen
        if self._has_nan:
            notes.append(f"Eager gives NaN on the example of {self._label}, which shows little.")
        if self._unvaried and tried_others:
            names = list(self._trial.subject.call.arguments.leaves)
            notes.append(
                f"{', '.join(names[i] for i in sorted(self._unvaried))} of {self._label} never "
                "differed from the example, so a baked-in copy would not show. "
                "Give verify real batches."
            )
