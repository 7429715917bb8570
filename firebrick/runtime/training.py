"""The training step: a pure gradient program, the norm, then an update in place."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.device import Call
from firebrick.runtime.entry import Entry
from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.memory import Memory
from firebrick.runtime.program import Program
from firebrick.runtime.session import Session, run_uninterrupted
from firebrick.runtime.update import SpanUpdater

_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@dataclass(slots=True)
class Evaluation:
    """A batch's loss, and whatever else the loss function returned."""

    loss: float
    aux: Any


@dataclass(slots=True)
class Step(Evaluation):
    """`grad_norm` is taken before clipping. A step is `skipped` if a gradient is not finite."""

    grad_norm: float
    skipped: bool


@dataclass(slots=True)
class Gradients(Evaluation):
    """Unclipped gradients by parameter name, of the parameters that get one."""

    grad_norm: float
    gradients: dict[str, np.ndarray]


class Trainer:
    """Trains one objective of a model."""

    param_groups: list[dict[str, Any]]
    clip_norm: float | None
    step_count: int
    """Updates applied so far; skipped steps do not count."""

    def __init__(self, session: Session, name: str, spec: manifest.Objective) -> None:
        self._session = session
        self._gradient = Entry(session, f"objective {name}", spec["gradient"])
        evaluate = spec["evaluate"]
        self._evaluate = (
            evaluate if isinstance(evaluate, str) else Entry(session, "evaluate", evaluate)
        )
        self._groups = {updated["span"]: updated["group"] for updated in spec["updated"]}
        self._updaters = {
            index: SpanUpdater(session, name, spec["optimizer"], index) for index in self._groups
        }
        self._steps = dict.fromkeys(self._groups, 0)
        self._accumulated: Evaluation | None = None
        self._accumulated_spans: set[int] = set()

    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        """Differentiate one batch and update, together with any batches accumulated before."""
        session = self._session
        with session:
            if self._accumulated or session.state.staged:
                self.accumulate(*args, **kwargs)
                return self.apply_gradients()
            program, _ = self._differentiate(args, kwargs)
            loss, aux = program.loss_and_aux()
            spans = program.spec["gradients"]
            norm = self._norm(spans)
            finite = math.isfinite(norm)
            calls = program.commit() + self._update(spans, norm) if finite else []
            run_uninterrupted([*calls, (setattr, session, "counter", session.counter + 1)])
            return Step(loss, aux, norm, not finite)

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """Add one batch's gradient to those waiting for `apply_gradients`, as backward() does."""
        session, state = self._session, self._session.state
        with session:
            program, _ = self._differentiate(args, kwargs)
            loss, aux = program.loss_and_aux()
            spans, writes = program.spec["gradients"], program.spec["writes"]
            staged = {i: state.staged.get(i) or state.memories[i].copy() for i in writes}
            calls = program.commit_to(list(staged.values()))
            for index in self._accumulated_spans.intersection(spans):
                calls += self._updaters[index].add_spare()
            total = loss + (self._accumulated.loss if self._accumulated else 0.0)
            calls += [
                (state.staged.update, staged),
                (self._accumulated_spans.update, spans),
                (setattr, self, "_accumulated", Evaluation(total, aux)),
                (setattr, session, "counter", session.counter + 1),
            ]
            run_uninterrupted(calls)
            return Evaluation(loss, aux)

    def apply_gradients(self, *, scale: float = 1.0) -> Step:
        """Update with `scale` times the sum of the accumulated gradients. The loss is alike."""
        if not 0 < (scale := float(scale)) < math.inf:
            raise InputError(f"scale is {scale}; it must be positive.")
        state = self._session.state
        with self._session:
            if not (accumulated := self._accumulated):
                raise StateError("apply_gradients has no gradients; call accumulate first.")
            spans = sorted(self._accumulated_spans)
            norm = scale * self._norm(spans)
            finite = math.isfinite(norm)
            calls: list[Call] = []
            if finite:
                for index, memory in state.staged.items():
                    calls.append((np.positive, memory.data, state.writable(index).data))
                calls += self._update(spans, norm, scale)
            run_uninterrupted(calls + self._forget_accumulated())
            return Step(scale * accumulated.loss, accumulated.aux, norm, not finite)

    def gradients(self, /, *args: Any, **kwargs: Any) -> Gradients:
        """The gradients that the next step would compute for this batch. Changes nothing."""
        with self._session:
            program, memories = self._differentiate(args, kwargs)
            loss, aux = program.loss_and_aux()
            squares = 0.0
            arrays: dict[str, np.ndarray] = {}
            for index, memory in zip(program.spec["gradients"], memories, strict=True):
                updater = self._updaters[index]
                squares += updater.squared_norm(memory)
                arrays |= {s["name"]: memory.view(s).copy() for s in updater.span["tensors"]}
            ordered = {key: arrays[key] for key in self._session.state.manifest["state_keys"]
                       if key in arrays}  # fmt: skip
            return Gradients(loss, aux, math.sqrt(squares), ordered)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """The loss of one batch with the model in eval mode. Changes nothing."""
        with self._session:
            if isinstance(self._evaluate, str):
                raise BrickError(f"This loss was not built in eval mode: {self._evaluate}")
            program, arrays = self._evaluate.match(args, kwargs)
            program.run(arrays, 0)
            loss, aux = program.loss_and_aux()
            return Evaluation(loss, aux)

    def zero_grad(self) -> None:
        """Discard accumulated gradients, and the buffer writes that came with them."""
        with self._session:
            if self._accumulated:
                run_uninterrupted(self._forget_accumulated())

    def reset_optimizer(self) -> None:
        """Forget the moments and step counts, as a new optimizer would. Hyperparameters stay."""
        with self._session:
            for updater in self._updaters.values():
                updater.drop_moments()
            self._steps = dict.fromkeys(self._groups, 0)
            self.step_count = 0

    def _differentiate(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Program, list[Memory]]:
        program, arrays = self._gradient.match(args, kwargs)
        updaters, taken = self._updaters, self._accumulated_spans
        memories = [
            updaters[index].spare if index in taken else updaters[index].gradient
            for index in program.spec["gradients"]
        ]
        program.run(arrays, self._session.counter + 1, memories, self._session.state.staged)
        return program, memories

    def _norm(self, spans: Iterable[int]) -> float:
        squares = 0.0
        for index in spans:
            updater = self._updaters[index]
            squares += updater.squared_norm(updater.gradient)
        return math.sqrt(squares)

    def _update(self, spans: Iterable[int], norm: float, scale: float = 1.0) -> list[Call]:
        limit = self.clip_norm
        if limit is not None and not limit >= 0:
            raise StateError(f"clip_norm is {limit}; it must be None or at least 0.")
        scale *= 1.0 if limit is None else min(1.0, float(limit) / (norm + _CLIP_EPSILON))
        steps = {index: self._steps[index] + 1 for index in spans}
        calls: list[Call] = [
            (self._steps.update, steps),
            (setattr, self, "step_count", self.step_count + 1),
        ]
        for index, step in steps.items():
            group = self.param_groups[self._groups[index]]
            calls += self._updaters[index].update(group, step, scale)
        return calls

    def _forget_accumulated(self) -> list[Call]:
        return [
            (setattr, self, "_accumulated", None),
            (self._accumulated_spans.clear,),
            (self._session.state.staged.clear,),
        ]


def has_accumulated(trainer: Trainer) -> bool:
    return trainer._accumulated is not None


def progress_of(trainer: Trainer) -> manifest.TrainerProgress:
    return {
        "param_groups": [
            {key: np.asarray(value).tolist() for key, value in group.items()}
            for group in trainer.param_groups
        ],
        "clip_norm": None if trainer.clip_norm is None else float(trainer.clip_norm),
        "step_count": trainer.step_count,
        "steps": {
            slot["name"]: trainer._steps[index]
            for index, updater in trainer._updaters.items()
            for slot in updater.span["tensors"]
        },
    }


def resume(trainer: Trainer, progress: manifest.TrainerProgress) -> None:
    for index, updater in trainer._updaters.items():
        counts = {s["name"]: progress["steps"].get(s["name"]) for s in updater.span["tensors"]}
        count, *others = set(counts.values())
        if count is None or others:
            raise StateError(
                f"The state file's step counts are {counts}; this brick needs one count for "
                "these parameters. Use the brick that the state was saved from."
            )
        trainer._steps[index] = count
    trainer.param_groups = copy.deepcopy(progress["param_groups"])
    for group in trainer.param_groups:
        if "betas" in group:
            group["betas"] = tuple(group["betas"])
    trainer.clip_norm, trainer.step_count = progress["clip_norm"], progress["step_count"]
