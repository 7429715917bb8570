"""Trains an objective that was built with `privacy`, and keeps count of what that spends."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError, ShapeError
from firebrick.runtime.execution.pytrees import assemble, collect
from firebrick.runtime.execution.signatures import Match, Signatures, programs_by_rows
from firebrick.runtime.memory.ladder import ACCUMULATE, ADD
from firebrick.runtime.monitor import atomic, exclusive
from firebrick.runtime.privacy.account import Charge, without_sampling
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.runtime.privacy.witness import Witness
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.session import Session
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training.trainer import Trainer, not_private

SECRET_WORDS = 4
"""The first is mixed into the model's own draws, and the others key the noise."""

Sample = dict[int, tuple[manifest.Program, list[np.ndarray], int]]
"""The programs that suit a batch, by their rows, each with its arrays and its number of rows."""


class Controls(NamedTuple):
    """A private program takes these as one array, after the batch and before the secret."""

    present: Any  # rows of the sample from this pass on; the mask hides those that follow
    limit: Any
    deviation: Any
    gradient_factor: Any
    loss_factor: Any


class Part(NamedTuple):
    program: manifest.Program
    arrays: list[np.ndarray]
    rows: int


class PrivateSignatures(Signatures):
    privacy: Privacy

    def match(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match:
        """Without noise."""
        part, *others = self.parts(self.sample(args, kwargs), noise_multiplier=0)
        if others:
            raise ShapeError(
                f"gradients got {sum(each.rows for each in (part, *others))} rows; it takes at "
                f"most the {part.rows} that were built. train_step and accumulate take any number."
            )
        return part.program, part.arrays

    def sample(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample:
        return programs_by_rows(self, 0, args, kwargs)

    def parts(self, fitting: Sample, noise_multiplier: float) -> list[Part]:
        """At least one. Only the first adds noise."""
        parts = []
        total, start, limit = fitting[max(fitting)][2], 0, self.privacy.max_grad_norm
        factors = 1 / (self.privacy.expected_batch_size or 1), 1 / max(total, 1)
        while True:
            size = min((size for size in fitting if size >= total - start), default=max(fitting))
            (program, arrays, _), rows = fitting[size], min(size, total - start)
            deviation = 0 if start else noise_multiplier * limit
            controls = np.array(Controls(total - start, limit, deviation, *factors), np.float64)
            # A known seed would tie each example's dropout to the presence of those before it.
            entropy = noise_multiplier and os.urandom(8 * SECRET_WORDS)
            secret = np.frombuffer(entropy, np.int64) if entropy else np.full(SECRET_WORDS, start)
            padded = [_padded(array, start, size) for array in arrays]
            parts.append(Part(program, [*padded, controls, secret], rows))
            if (start := start + rows) == total:
                return parts


def _padded(array: np.ndarray, start: int, size: int) -> np.ndarray:
    if not array.ndim:
        return array
    if len(rows := array[start : start + size]) == size:
        return rows
    padded = np.empty((size, *rows.shape[1:]), rows.dtype)
    # A real row is a surer index than 0.
    padded[: len(rows)], padded[len(rows) :] = rows, rows[0] if len(rows) else 0
    return padded


class PrivateTrainer(Trainer):
    """Each batch is one sample of any size, with its own noise and its own cost."""

    _gradient: PrivateSignatures

    def __init__(self, session: Session, name: str, spec: manifest.Objective) -> None:
        super().__init__(session, name, spec)
        self._gradient = PrivateSignatures(self._gradient.name, spec["gradient"])
        self._gradient.privacy = Privacy(**spec["privacy"])
        self._witness = Witness(self._gradient.privacy)
        self._run = os.urandom(8).hex()
        self._due = Counter[Charge]()  # the latest charge's count, with that batch

    @property
    def privacy(self) -> Privacy | None:
        return self._gradient.privacy

    @privacy.setter
    @exclusive
    def privacy(self, new: Privacy) -> None:
        if not isinstance(new, Privacy):
            raise InputError(f"privacy is a {type(new).__name__}; it must be a firebrick.Privacy.")
        size = new.expected_batch_size or self._gradient.privacy.expected_batch_size
        self._gradient.privacy = replace(new, expected_batch_size=size)
        self._witness.follow(self._gradient.privacy)

    def epsilon(self, delta: float) -> float:
        return self._session.account.epsilon(delta, self._name)

    @exclusive
    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        parts = self._charged_parts(args, kwargs)
        if len(parts) > 1 or self._accumulated or self._session.state.staged:
            return self._step_in_parts(parts)
        step = self._train(*parts[0][:2])
        step.aux = _joined(parts, [step.aux])
        return step

    @atomic
    def accumulate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        parts = self._charged_parts(args, kwargs)
        with self._all_or_nothing() if len(parts) > 1 else nullcontext():
            return self._add_parts(parts)

    def gradients(self, /, *args: Any, **kwargs: Any) -> Gradients:
        """Clipped, summed and divided, but without noise."""
        result = super().gradients(*args, **kwargs)
        parts = self._gradient.parts(self._gradient.sample(args, kwargs), noise_multiplier=0)
        result.aux = _joined(parts, [result.aux])
        return result

    def _charged_parts(self, args: Any, kwargs: Any) -> list[Part]:
        """The batch's passes. Its cost falls due when the first of them changes the state."""
        sample, noise = self._gradient.sample(args, kwargs), self._gradient.privacy.noise_multiplier
        account, (_, arrays, _) = self._session.account, sample[max(sample)]
        charge = Charge(self._run, self._name, noise, self._witness.sample_rate_of(arrays))
        if self._witness.is_misled:
            own = Counter({key: n for key, n in account.steps.items() if key.run == self._run})
            account.steps = account.steps - own + without_sampling(own)
        self._due = Counter({charge: account.steps[charge] + 1})
        return self._gradient.parts(sample, noise)

    def _exposure(self) -> list[DeferredCall]:
        account = self._session.account
        return [(setattr, account, "steps", account.steps | self._due)]

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A part of a sample is no sample, so an error takes back its passes and their cost."""
        account = self._session.account
        steps = account.steps
        try:
            with self._accumulating_together():
                yield
        except BaseException:
            account.steps = steps
            raise

    @atomic
    def _step_in_parts(self, parts: Sequence[Part]) -> Step:
        with self._all_or_nothing():
            self._add_parts(parts)
            return self.apply_gradients()

    def _add_parts(self, parts: Sequence[Part]) -> Evaluation:
        session, counter, results = self._session, self._session.counter, []
        for program, arrays, _ in parts:
            # The counter is saved, and must not tell how large the samples were.
            session.counter = counter
            mode = self._modes[ADD if self._accumulated else ACCUMULATE]
            results.append(session.run(mode, self._accumulate, program, arrays))
        assert self._accumulated
        self._accumulated.aux = _joined(parts, [each.aux for each in results])
        return Evaluation(sum(each.loss for each in results), self._accumulated.aux)


def add_ledgers(progress: manifest.Progress, trainers: Mapping[str, Trainer]) -> manifest.Progress:
    for name, trainer in trainers.items():
        if trainer.privacy:
            progress["trainers"][name]["privacy"] = {"settings": asdict(trainer.privacy)}
    return progress


def resume_ledger(trainer: Trainer, progress: manifest.TrainerProgress) -> None:
    if trainer.privacy and "privacy" in progress:
        trainer.privacy = Privacy(**progress["privacy"]["settings"])


def privacy_in(described: manifest.Manifest, objective: str) -> Privacy | None:
    """The settings with which a saved brick would go on."""
    saved = described["progress"]["trainers"][objective].get("privacy")
    settings = saved["settings"] if saved else described["objectives"][objective].get("privacy")
    return Privacy(**settings) if settings else None


def joint_epsilon(trainers: Sequence[Trainer], delta: float) -> float:
    if not any(each.privacy for each in trainers):
        raise not_private()
    return trainers[0]._session.account.epsilon(delta)


def _joined(parts: Sequence[Part], results: Sequence[Any]) -> Any:
    """The parts' aux as one, without the padding's rows."""
    if "constant" in (tree := parts[0].program["result"]["tuple"][1]):
        return results[0]
    columns: list[list[np.ndarray]] = []
    for part, aux in zip(parts, results, strict=True):
        collect(tree, aux, "aux", leaves := list[np.ndarray]())
        columns.append([leaf[: part.rows] for leaf in leaves])
    return assemble(tree, [None, *map(np.concatenate, zip(*columns, strict=True))])
