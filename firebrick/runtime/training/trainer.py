"""The calls that train one objective, and what of it is saved. `stepping` does the work."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

from firebrick.runtime import manifest
from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.execution.signatures import Signatures
from firebrick.runtime.format.brick import STAGED, TOTAL, MomentKey
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.ladder import ACCUMULATE, ADD, GRADIENTS, CallMode
from firebrick.runtime.monitor import atomic, exclusive
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.session import Session
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training.accumulation import Accumulated, copy_of_latest, total_keys
from firebrick.runtime.training.averaging import new_share
from firebrick.runtime.training.gradients import batch_weight
from firebrick.runtime.training.loss_scale import LossScale
from firebrick.runtime.training.scheduler import Scheduler
from firebrick.runtime.training.step import Arrays, Stepper, Take

T = TypeVar("T")


class Trainer(Stepper):
    """Trains one objective of a model."""

    def __init__(self, session: Session, name: str, spec: manifest.Objective) -> None:
        super().__init__(session, name, spec)
        self._gradient = Signatures(f"objective {name}", spec["gradient"])
        evaluate = spec["evaluate"]
        self._evaluate = evaluate if isinstance(evaluate, str) else Signatures("evaluate", evaluate)
        # A private objective divides by its expected batch size, whatever a batch holds.
        programs = spec["gradient"]["programs"]
        self._is_weighted = "privacy" not in spec and all(map(manifest.weight_program, programs))

    @property
    def is_scheduled(self) -> bool:
        """Whether a built-in schedule sets the next update's hyperparameters."""
        return bool(self._scheduler and self._scheduler.is_running)

    @property
    def schedule_step(self) -> int | None:
        """The updates that the built-in schedule has covered, or None if there is none.

        Setting it moves to that step's values. None ends the schedule, and keeps the present ones.
        """
        return self._scheduler.step if self._scheduler else None

    @schedule_step.setter
    @exclusive
    def schedule_step(self, step: int | None) -> None:
        if step is None:
            if self._scheduler:
                self._scheduler.step = None
        elif not self._scheduler:
            raise BrickError("This objective has no schedule. Build it with scheduler=....")
        elif isinstance(step, Integral) and 0 <= step < 2**63:
            run_uninterrupted(self._scheduler.moving(self.param_groups, int(step)))
        else:
            raise InputError(f"schedule_step is {step!r}; give an integer from 0 up, or None.")

    @property
    def average_decay(self) -> float | None:
        """Of the weights' moving average, or None if the objective keeps none."""
        return self._optimizer.average_decay

    @average_decay.setter
    def average_decay(self, decay: float) -> None:
        if not self._optimizer.averages:
            raise BrickError("This objective keeps no average. Build it with average_decay=....")
        new_share(decay, is_first=False)
        self._optimizer.average_decay = float(decay)

    @property
    def privacy(self) -> Privacy | None:
        """DP-SGD's settings for the steps to come, or None if the objective is not private."""
        return None

    @privacy.setter
    def privacy(self, new: Privacy) -> None:
        raise not_private()

    def epsilon(self, delta: float) -> float:
        """The privacy budget that this objective has spent."""
        raise not_private()

    @exclusive
    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        """Differentiate one batch and update, together with any batches accumulated before."""
        if self._accumulated or self._session.state.staged:
            return self._weighed_run(ADD, self._last_batch, args, kwargs)
        return self._train(*self._gradient.match(args, kwargs))

    @exclusive
    def accumulate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """Add one batch's gradient to those waiting for `apply_gradients`, as backward() does.

        With the objective's `batch_weight`, each batch counts by its weight over their mean weight.
        """
        return self._accumulate_as(None, args, kwargs)

    @exclusive
    def apply_gradients(self, scale: float = 1.0) -> Step:
        """Update with `scale` times the sum of the accumulated gradients. The loss is alike.

        After n batches, 1 / n gives the step of one batch that holds all of their rows.
        """
        if not (accumulated := self._accumulated):
            raise StateError("apply_gradients has no gradients; call accumulate first.")
        return self._session.run(
            self._modes[ACCUMULATE], self._apply, accumulated, _positive(scale)
        )

    def gradients(self, /, *args: Any, **kwargs: Any) -> Gradients:
        """The gradients that the next step would compute for this batch. Changes nothing."""
        return gradients_through(self, Storage.whole, *args, **kwargs)

    @exclusive
    def evaluate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """The loss of one batch with the model in eval mode. Changes nothing."""
        session = self._session
        if isinstance(self._evaluate, str):
            raise BrickError(f"This loss was not built in eval mode: {self._evaluate}")
        spec, arrays = self._evaluate.match(args, kwargs)
        return session.run(
            CallMode(f"evaluate {self._name}"),
            lambda room: Evaluation(*session.execute(room, spec, arrays).loss_and_aux()),
        )

    @exclusive
    def zero_grad(self) -> None:
        """Discard accumulated gradients, and the buffer writes that came with them."""
        if self._accumulated:
            run_uninterrupted(self._forget_accumulated())

    @atomic
    def reset_optimizer(self) -> None:
        """Forget the moments, the moving average and the step counts.

        The hyperparameters stay, and so does the position in a schedule.
        """
        self._optimizer.reset()
        self.step_count, self._last_norm = 0, None

    @exclusive
    def _accumulate_as(self, weight: float | None, args: Any, kwargs: Any) -> Evaluation:
        kind = ADD if self._accumulated else ACCUMULATE
        return self._weighed_run(kind, self._accumulate, args, kwargs, weight)

    def _weighed_run(
        self,
        kind: str,
        function: Callable[..., T],
        args: Any,
        kwargs: Any,
        weight: float | None = None,
    ) -> T:
        """`weight` is for an objective that has none of its own."""
        mode, (spec, arrays) = self._modes[kind], self._gradient.match(args, kwargs)
        if (own := self._weight(mode, spec, arrays)) is not None:
            weight = own
        return self._session.run(mode, function, spec, arrays, *self._joint_weight(weight))

    def _joint_weight(self, weight: float | None) -> tuple[float | None, float]:
        """The mean of the ranks' weights, and this rank's over that."""
        return weight, 1.0

    @contextmanager
    def _accumulating_together(self) -> Iterator[None]:
        """If it ends in an error, the batches that were accumulated inside it are taken back.

        The caller is `atomic`. Earlier batches are copied to the spill file meanwhile.
        """
        session, state = self._session, self._session.state
        accumulated, counter = self._accumulated and replace(self._accumulated), session.counter
        staged = {bucket: copy_of_latest(state, bucket) for bucket in state.staged}
        totals = {}
        for key in total_keys(self._name, accumulated or Accumulated()):
            totals[key] = state.zeros(state.storages[key].size, paged=True)
            state.storages[key].copy_to(totals[key])
        try:
            yield
        except BaseException:
            self._accumulated, session.counter, state.staged = accumulated, counter, staged
            state.replace(totals.items())
            raise

    @exclusive
    def _gradients_through(self, take: Take, args: Any, kwargs: Any) -> Gradients:
        match = self._gradient.match(args, kwargs)
        return self._session.run(self._modes[GRADIENTS], self._gradients, *match, take)

    @exclusive
    def _weight(self, mode: CallMode, spec: manifest.Program, arrays: Arrays) -> float | None:
        if self._is_weighted and manifest.weight_program(spec):
            return self._session.run(mode, batch_weight, self._session, spec, arrays)
        return None

    def _pending(self) -> dict[MomentKey, Storage]:
        """The stores in which accumulated batches wait."""
        if not self._accumulated:
            return {}
        state, name = self._session.state, self._name
        written = {bucket for each in self._gradient.spec["programs"] for bucket in each["writes"]}
        totals = {key: state.storages[key] for key in total_keys(name, self._accumulated)}
        return totals | {(name, STAGED, i): state.staged[i] for i in written & state.staged.keys()}


def _positive(scale: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 < float(scale) < math.inf:
            return float(scale)
    raise InputError(f"scale is {scale!r}; it must be a positive number.")


def not_private() -> BrickError:
    return BrickError("This training is not private. Build it with Objective(privacy=...).")


def gradients_through(trainer: Trainer, take: Take, /, *args: Any, **kwargs: Any) -> Gradients:
    """`Trainer.gradients`, with what `take` makes of each gradient where it is kept."""
    return trainer._gradients_through(take, args, kwargs)


def weight_of(trainer: Trainer, kind: str, /, *args: Any, **kwargs: Any) -> float | None:
    """A batch's `batch_weight`, if there is one, in the memory of that kind of call on it.

    `kind` is one of the ladder's, or empty for `evaluate`.
    """
    if not trainer._is_weighted:
        return None
    entry = trainer._gradient if kind else trainer._evaluate
    assert isinstance(entry, Signatures)
    mode = trainer._modes[kind] if kind else CallMode(f"evaluate {trainer._name}")
    return trainer._weight(mode, *entry.match(args, kwargs))


def accumulate_as(trainer: Trainer, weight: float, /, *args: Any, **kwargs: Any) -> Evaluation:
    """`Trainer.accumulate` with this weight, unless the objective has a `batch_weight`."""
    return trainer._accumulate_as(weight, args, kwargs)


def discard_accumulated(trainers: Mapping[str, Trainer]) -> None:
    """`zero_grad` for all of them at once."""
    waiting = [each for each in trainers.values() if each._accumulated]
    run_uninterrupted([call for each in waiting for call in each._forget_accumulated()])


def pending_storages(trainers: Mapping[str, Trainer]) -> dict[MomentKey, Storage]:
    """Accumulated gradients and staged buffers, under the keys that they have in a file."""
    return {key: storage for each in trainers.values() for key, storage in each._pending().items()}


def copy_accumulated(source: Trainer, clone: Trainer) -> None:
    """A clone also gets what `progress_of` keeps out of files."""
    if accumulated := source._accumulated:
        clone._accumulated = replace(accumulated, aux=copy.deepcopy(accumulated.aux))


def attach_schedule(trainer: Trainer, attachments: Mapping[str, Storage]) -> None:
    if spec := trainer._session.state.manifest["objectives"][trainer._name].get("scheduler"):
        trainer._scheduler = Scheduler(spec, attachments[manifest.table_name(trainer._name)])


def progress_of(trainer: Trainer) -> manifest.TrainerProgress:
    progress: manifest.TrainerProgress = {
        "loss_scale": trainer._scale,
        "param_groups": [
            {key: _plain(value) for key, value in group.items()} for group in trainer.param_groups
        ],
        "clip_norm": None if trainer.clip_norm is None else float(trainer.clip_norm),
        "step_count": trainer.step_count,
        "skipped": trainer._skipped,
        "last_norm": trainer._last_norm,
        "steps": trainer._optimizer.steps_by_name(),
        "average_decay": trainer.average_decay,
    }
    if trainer._scheduler:
        progress["schedule_step"] = trainer.schedule_step
    if accumulated := trainer._accumulated:
        progress["accumulated"] = {
            "loss": math.nan if trainer.privacy else accumulated.loss,  # it has no noise
            "batches": accumulated.batches,
            "unit": accumulated.unit,
            "weight": accumulated.weight,
        }
    return progress


def _plain(value: Any) -> Any:
    """A copy as JSON would give it back."""
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)


def resume(trainer: Trainer, progress: manifest.TrainerProgress) -> None:
    trainer._optimizer.resume(progress["steps"])
    if trainer._scale and (scale := progress.get("loss_scale")):
        trainer._scale = LossScale(*scale)
    trainer.param_groups = copy.deepcopy(progress["param_groups"])
    for group in trainer.param_groups:
        if "betas" in group:
            group["betas"] = tuple(group["betas"])
    trainer.clip_norm, trainer.step_count = progress["clip_norm"], progress["step_count"]
    trainer._last_norm = progress["last_norm"]
    if trainer._optimizer.averages and (decay := progress.get("average_decay")) is not None:
        trainer.average_decay = decay
    trainer._skipped = progress.get("skipped", 0)
    if trainer._scheduler:
        trainer._scheduler.resume(progress["schedule_step"])
    trainer._accumulated = None
    if saved := progress.get("accumulated"):
        keys = (key for key in trainer._session.state.storages if isinstance(key, tuple))
        buckets = frozenset(key[2] for key in keys if key[:2] == (trainer._name, TOTAL))
        weights = saved["batches"], saved["unit"], saved["weight"]
        trainer._accumulated = Accumulated(saved["loss"], None, buckets, *weights)
