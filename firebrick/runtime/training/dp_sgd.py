"""DP-SGD at run time: cuts a sample of any size into built batches, and charges for it.

The compiled program clips, sums and adds the noise; `export.dp_sgd` writes it. A sample that needs
several passes is accumulated, and only its first pass adds noise.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError, ShapeError
from firebrick.runtime.execution.pytrees import assemble, collect
from firebrick.runtime.execution.rows import Rows
from firebrick.runtime.execution.signatures import CallSizes
from firebrick.runtime.format.arrays import placed_like
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.ladder import ACCUMULATE, ADD, GRADIENTS, STEP
from firebrick.runtime.monitor import atomic, exclusive
from firebrick.runtime.privacy.account import Charge, without_sampling
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.runtime.privacy.witness import Witness
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.training.accumulated_step import WeighedBatch, accumulate
from firebrick.runtime.training.accumulation import Accumulated, copy_of_latest, total_keys
from firebrick.runtime.training.gradients import Take, named_gradients
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.stepper import Args, Kwargs, Stepper

SECRET_WORDS = 4
"""A pass's random key, in int64s. The first seeds the model's own draws, the others the noise."""


class Controls(NamedTuple):
    """A private program takes these as one array, after the batch and before the secret."""

    present: Any  # rows of the sample from this pass on; the mask hides those that follow
    limit: Any  # on the norm of each example's gradient
    deviation: Any  # of the noise
    gradient_factor: Any  # 1 / the expected batch size
    loss_factor: Any  # 1 / the sample's size


class Part(NamedTuple):
    """One pass over some of a sample. `rows` counts its real rows, without the padding."""

    program: manifest.Program
    arrays: list[np.ndarray]
    sizes: CallSizes
    rows: int


class PrivateStepper(Stepper):
    """Each batch is one sample of any size, with its own noise and its own cost."""

    privacy: Privacy

    def __init__(self, objective: ObjectiveState) -> None:
        super().__init__(objective)
        self.privacy = Privacy(**objective.spec["privacy"])
        self._witness = Witness(self.privacy)
        self._run = os.urandom(8).hex()

    def train_step(self, args: Args, kwargs: Kwargs) -> Step:
        objective, session, parts = self.objective, self._session, self._charged_parts(args, kwargs)
        if len(parts) > 1 or objective.accumulated or session.state.staged:
            return self._step_in_parts(parts)
        spec, arrays, sizes, _ = parts[0]
        step = session.run(self._modes[STEP], sizes, self._one_batch_step, objective, spec, arrays)
        step.aux = _joined(parts, [step.aux])
        return step

    @atomic
    def accumulate(self, args: Args, kwargs: Kwargs, weight: float | None = None) -> Evaluation:
        """Every sample counts alike, so `weight` has no effect."""
        parts = self._charged_parts(args, kwargs)
        with self._all_or_nothing() if len(parts) > 1 else nullcontext():
            return self._add_parts(parts)

    @exclusive
    def gradients(self, args: Args, kwargs: Kwargs, take: Take = Storage.whole) -> Gradients:
        sample = Rows(self._gradient, 0, args, kwargs)
        parts = _parts(sample, self.privacy, noise_multiplier=0)
        spec, arrays, sizes, rows = parts[0]
        if len(parts) > 1:
            raise ShapeError(
                f"gradients got {sum(each.rows for each in parts)} rows; it takes at most the "
                f"{rows} that were built. train_step and accumulate take any number."
            )
        mode = self._modes[GRADIENTS]
        result = self._session.run(mode, sizes, named_gradients, self.objective, spec, arrays, take)
        result.aux = _joined(parts, [result.aux])
        return result

    @exclusive
    def set_privacy(self, new: Privacy) -> None:
        if not isinstance(new, Privacy):
            raise InputError(f"privacy is a {type(new).__name__}; it must be a firebrick.Privacy.")
        size = new.expected_batch_size or self.privacy.expected_batch_size
        self.privacy = replace(new, expected_batch_size=size)
        self._witness.follow(self.privacy)

    def saved(self) -> manifest.TrainerProgress:
        return {**super().saved(), "privacy": {"settings": asdict(self.privacy)}}

    def resume(self, progress: manifest.TrainerProgress) -> None:
        super().resume(progress)
        if "privacy" in progress:
            self.set_privacy(Privacy(**progress["privacy"]["settings"]))

    def _charged_parts(self, args: Args, kwargs: Kwargs) -> list[Part]:
        """The batch's passes. Its cost falls due when the first of them changes the state."""
        sample = Rows(self._gradient, 0, args, kwargs)
        account, arrays = self._session.account, sample.arrays
        noise, rate = self.privacy.noise_multiplier, self._witness.sample_rate_of(arrays)
        charge = Charge(self._run, self.objective.name, noise, rate)
        if self._witness.is_misled:  # then this run's earlier steps lose their credit too
            own = Counter({key: n for key, n in account.steps.items() if key.run == self._run})
            account.steps = account.steps - own + without_sampling(own)
        self.objective.due = Counter({charge: account.steps[charge] + 1})
        return _parts(sample, self.privacy, noise)

    @atomic
    def _step_in_parts(self, parts: Sequence[Part]) -> Step:
        with self._all_or_nothing():
            self._add_parts(parts)
            return self.apply_gradients(1.0)

    def _add_parts(self, parts: Sequence[Part]) -> Evaluation:
        objective, session, counter = self.objective, self._session, self._session.counter
        results = []
        for program, arrays, sizes, _ in parts:
            # The counter is saved, and must not tell how large the samples were.
            session.counter = counter
            mode = self._modes[ADD if objective.accumulated else ACCUMULATE]
            batch = WeighedBatch(program, arrays)
            results.append(session.run(mode, sizes, accumulate, objective, self._reducer, batch))
        assert objective.accumulated
        objective.accumulated.aux = _joined(parts, [each.aux for each in results])
        return Evaluation(sum(each.loss for each in results), objective.accumulated.aux)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A part of a sample is no sample, so an error takes back its passes and their cost.

        The caller is `atomic`. The sum of earlier batches is copied to the spill file meanwhile.
        """
        objective, session, state = self.objective, self._session, self._session.state
        accumulated = objective.accumulated and replace(objective.accumulated)
        counter, steps = session.counter, session.account.steps
        staged = {bucket: copy_of_latest(state, bucket) for bucket in state.staged}
        totals = {}
        for key in total_keys(objective.name, accumulated or Accumulated()):
            totals[key] = state.zeros(state.storages[key].size, paged=True)
            state.storages[key].copy_to(totals[key])
        try:
            yield
        except BaseException:
            objective.accumulated, state.staged = accumulated, staged
            session.counter, session.account.steps = counter, steps
            state.replace(totals.items())
            raise


def privacy_in(described: manifest.Manifest, objective: str) -> Privacy | None:
    """The settings with which a saved brick would go on."""
    saved = described["progress"]["trainers"][objective].get("privacy")
    settings = saved["settings"] if saved else described["objectives"][objective].get("privacy")
    return Privacy(**settings) if settings else None


def _parts(sample: Rows, privacy: Privacy, noise_multiplier: float) -> list[Part]:
    """Cuts a sample into passes. An empty sample has one too, since it still gets noise."""
    parts = []
    total, start, limit = sample.count, 0, privacy.max_grad_norm
    factors = 1 / (privacy.expected_batch_size or 1), 1 / max(total, 1)
    while True:
        (program, arrays, sizes), rows = sample.piece(start)
        deviation = 0 if start else noise_multiplier * limit
        controls = np.array(Controls(total - start, limit, deviation, *factors), np.float64)
        # A known seed would tie each example's dropout to the presence of those before it.
        entropy = noise_multiplier and os.urandom(8 * SECRET_WORDS)
        secret = np.frombuffer(entropy, np.int64) if entropy else np.full(SECRET_WORDS, start)
        parts.append(Part(program, [*arrays, controls, secret], sizes, rows))
        start += rows
        if start == total:
            return parts


def _joined(parts: Sequence[Part], results: Sequence[Any]) -> Any:
    """The parts' aux as one, without the padding's rows."""
    if "constant" in (tree := parts[0].program["result"]["tuple"][1]):
        return results[0]
    columns: list[list[np.ndarray]] = []
    for part, aux in zip(parts, results, strict=True):
        leaves: list[np.ndarray] = []
        collect(tree, aux, "aux", leaves)
        columns.append([np.asarray(leaf)[: part.rows] for leaf in leaves])
    joined = [np.concatenate(each) for each in zip(*columns, strict=True)]
    return assemble(tree, [None, *placed_like(joined, leaves)])
