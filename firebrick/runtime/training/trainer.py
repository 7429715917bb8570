"""The public interface to one objective's training. Its `Stepper` does the work."""

from numbers import Integral
from typing import Any

from firebrick.runtime.errors import BrickError, InputError
from firebrick.runtime.monitor import atomic, exclusive
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training.control import STEP_COUNT
from firebrick.runtime.training.stepper import Stepper, not_private


class Trainer:
    """Trains one objective of a model. Get one from `model.objectives[name]`.

    Each objective has its own optimizer, schedule and counts, and all share the model's weights
    and its lock. If a brick has only one objective, `Model` has most of these members itself.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._objective = stepper, stepper.objective
        self._session = stepper.objective.session

    @exclusive
    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        """Differentiate the loss on one batch, clip the gradient, and update the weights.

        Batches that were accumulated before join this one in the update. If the gradient is not
        finite, the step is skipped: it changes no weight, moment, buffer or step count. After
        Ctrl-C the step has been made whole or not at all, and `step_count` says which.

        Args:
            *args: The batch, nested as the objective's example was. Arrays may be numpy's or
                anything with DLPack. With `privacy`, a batch may have any number of rows.
            **kwargs: The batch's arguments by name.

        Returns:
            The loss before the update, its `aux`, the gradient's norm, and whether it was skipped.

        Raises:
            ArgumentError: The arguments, their nesting or their constants are not those built.
            ShapeError: No program was built for these shapes.
            IndexRangeError: An index in the batch lies outside its tensor.
            StateError: A hyperparameter cannot be used, or was set by hand under a schedule; or
                this is the 50th step in a row to be skipped.
            MemoryLimitError: No rung of the ladder fits the memory limit.
            RankError: Under MPI, another rank has failed or made a different call.
        """
        return self._stepper.train_step(args, kwargs)

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """Add one batch's gradient to the sum that waits for an update, as `backward()` does.

        With the objective's `batch_weight`, each batch counts by its weight over their mean weight.
        What the batch writes to buffers waits too, until `apply_gradients` or `train_step`.

        Args:
            *args: The batch, as for `train_step`.
            **kwargs: The batch's arguments by name.

        Returns:
            This batch's loss and `aux`.

        Raises:
            InputError: The batch does not fit the brick, as for `train_step`, or its
                `batch_weight` is negative or not finite. The sum is then unchanged.
        """
        return self._stepper.accumulate(args, kwargs)

    @exclusive
    def apply_gradients(self, scale: float = 1.0) -> Step:
        """Update the weights with the accumulated gradients, and empty their sum.

        Args:
            scale: Multiplies the sum before it is clipped. After n batches, 1 / n gives the step
                of one batch that holds all of their rows.

        Returns:
            The step. Its loss is `scale` times the summed loss, and its `aux` the last batch's.

        Raises:
            InputError: `scale` is not a finite, positive number.
            StateError: Nothing has been accumulated, or for a reason that `train_step` gives.
        """
        return self._stepper.apply_gradients(scale)

    def gradients(self, /, *args: Any, **kwargs: Any) -> Gradients:
        """Compute the gradients that the next step would compute for a batch. Changes nothing.

        With `privacy`, they are clipped for each example, summed and divided, but have no noise.

        Args:
            *args: The batch, as for `train_step`. With `privacy`, at most the built number of rows.
            **kwargs: The batch's arguments by name.

        Returns:
            The gradients by parameter name, before `clip_norm`, with their norm, loss and `aux`.

        Raises:
            InputError: The batch does not fit the brick, as for `train_step`.
        """
        return self._stepper.gradients(args, kwargs)

    @exclusive
    def evaluate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """Compute the loss of one batch, with the model in eval mode. Changes nothing.

        Args:
            *args: The batch, as for `train_step`, in one of the built shapes.
            **kwargs: The batch's arguments by name.

        Returns:
            The loss and its `aux`.

        Raises:
            InputError: The batch does not fit the brick, as for `train_step`.
            BrickError: The loss could not be built in eval mode. The message says why.
        """
        return self._stepper.evaluate(args, kwargs)

    @exclusive
    def zero_grad(self) -> None:
        """Discard the accumulated gradients, and the buffer writes that came with them."""
        if self._objective.accumulated:
            run_uninterrupted(self._objective.discarding())

    @atomic
    def reset_optimizer(self) -> None:
        """Forget the moments, the moving average and the step counts.

        The hyperparameters stay, and so does the position in a schedule.
        """
        self._objective.reset_optimizer()

    def epsilon(self, delta: float) -> float:
        """Work out the privacy budget that this objective's steps have spent.

        Args:
            delta: The chance with which the guarantee may fail, between 0 and 1.

        Returns:
            An upper bound on epsilon. It is infinite if data has reached the model without noise.

        Raises:
            BrickError: The objective was built without `privacy`.
            InputError: `delta` is out of range.
            MissingExtraError: The `privacy` extra is not installed.
        """
        if not self.privacy:
            raise not_private()
        return self._session.account.epsilon(delta, self._objective.name)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The optimizer's hyperparameters, as in torch, but with names under "params".

        Change them in place between steps: `trainer.param_groups[0]["lr"] = 1e-4`. To change one
        that a schedule sets, first end that with `schedule_step = None`.
        """
        return self._objective.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._objective.catch_up()
        self._session.groups[self._objective.name] = groups

    @property
    def clip_norm(self) -> float | None:
        """The norm down to which a larger gradient is scaled, or None. You may set it."""
        return self._objective.clip_norm

    @clip_norm.setter
    def clip_norm(self, limit: float | None) -> None:
        self._objective.clip_norm = limit

    @property
    def step_count(self) -> int:
        """The number of updates applied so far. Skipped steps do not count."""
        return self._objective.step_count

    @step_count.setter
    def step_count(self, count: int) -> None:
        self._objective.block[STEP_COUNT] = count

    @property
    def loss_scale(self) -> float:
        """The factor that keeps float16 gradients from underflowing; 1 at any other precision.

        It halves when a step is skipped, and doubles after 2000 that are not. You may set it.

        Raises:
            BrickError: It is set, and the brick was not built with `precision="fp16"`.
            InputError: It is set to a value outside 2**-64 to 2**64.
        """
        return self._objective.loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._objective.set_loss_scale(value)

    @property
    def is_scheduled(self) -> bool:
        """Whether the brick's schedule will set the hyperparameters after the next update."""
        schedule, step = self._objective.schedule, self._objective.schedule_step
        return bool(schedule and step is not None and step < schedule.steps)

    @property
    def schedule_step(self) -> int | None:
        """The number of updates that the brick's schedule has covered, or None without one.

        Setting it moves to that step's hyperparameters. None ends the schedule, and keeps the
        present ones.

        Raises:
            BrickError: It is set to a number, and the objective was built without a `scheduler`.
            InputError: It is set to neither None nor an integer from 0 up.
        """
        return self._objective.schedule_step

    @schedule_step.setter
    @exclusive
    def schedule_step(self, step: int | None) -> None:
        if step is None:
            self._objective.set_schedule_step(None)
        elif not self._objective.schedule:
            raise BrickError("This objective has no schedule. Build it with scheduler=....")
        elif isinstance(step, Integral) and 0 <= step < 2**63:
            self._objective.set_schedule_step(min(int(step), 2**53))
        else:
            raise InputError(f"schedule_step is {step!r}; give an integer from 0 up, or None.")

    @property
    def average_decay(self) -> float | None:
        """The decay of the weights' moving average, or None if there is none. You may set it.

        Each update ends with `average += (1 - decay) * (weight - average)`.

        Raises:
            BrickError: It is set, and the objective was built without `average_decay`.
            StateError: It is set to a value outside 0 to 1.
        """
        return self._objective.average_decay

    @average_decay.setter
    def average_decay(self, decay: float) -> None:
        self._objective.set_average_decay(decay)

    @property
    def privacy(self) -> Privacy | None:
        """DP-SGD's settings for the steps to come, or None if the objective is not private.

        You may assign another `Privacy` between steps. One that has no `expected_batch_size`
        takes the present one.

        Raises:
            BrickError: It is set, and the objective was built without `privacy`.
            InputError: It is set to something other than a `Privacy`.
        """
        return self._stepper.privacy

    @privacy.setter
    def privacy(self, new: Privacy) -> None:
        self._stepper.set_privacy(new)

    @property
    def public_data(self) -> bool:
        """Set it to True if this objective's batches hold nothing private.

        Its steps then leave the model's `epsilon` finite, though they have no noise. The setting
        is neither saved nor cloned, and an objective with `privacy` ignores it.
        """
        return self._objective.public_data

    @public_data.setter
    def public_data(self, is_public: bool) -> None:
        self._objective.public_data = is_public


def stepper_of(trainer: Trainer) -> Stepper:
    """The way past the public interface, for Firebrick's own tools."""
    return trainer._stepper


def weight_of(trainer: Trainer, kind: str, /, *args: Any, **kwargs: Any) -> float | None:
    """`Stepper.weight`, with the batch passed as it is to a trainer."""
    return stepper_of(trainer).weight(kind, args, kwargs)


def accumulate_as(trainer: Trainer, weight: float, /, *args: Any, **kwargs: Any) -> Evaluation:
    """`Trainer.accumulate` with this weight, unless the objective has a `batch_weight`."""
    return stepper_of(trainer).accumulate(args, kwargs, weight)
