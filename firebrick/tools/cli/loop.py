"""The loop of `firebrick train`."""

import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tqdm import tqdm

from firebrick.runtime.errors import InputError
from firebrick.runtime.memory.ladder import ACCUMULATE, STEP
from firebrick.runtime.model import Model
from firebrick.runtime.results import Step
from firebrick.runtime.system.platform import OS
from firebrick.runtime.training.trainer import accumulate_as, weight_of
from firebrick.tools.cli.batches import Batch, Batches
from firebrick.tools.cli.job import Job
from firebrick.tools.cli.losses import Losses, Total
from firebrick.tools.cli.output import count, discard
from firebrick.tools.cli.runs import Epoch, Run

_SIGPIPE = 13  # for the exit status; Windows does not define it


def steps_per_epoch(batches: Batches, accumulate: int) -> int:
    return math.ceil(len(batches) / accumulate)


@dataclass
class TrainingLoop:
    """Trains for a run's steps, with validation, checkpoints and a progress bar.

    A step's batches and rate follow from its number alone, so a run can resume at any step.
    """

    model: Model
    run: Run
    training: Batches
    validation: Batches | None
    checkpoint: str
    checkpoint_every: int | None
    job: Job = field(default_factory=Job)
    stopped_by: int | None = None

    def __post_init__(self) -> None:
        self.epochs: list[Epoch] = []
        self._signal = 0
        self._trainer = self.model.objectives[self.run.settings.objective]
        self._rates = [group["lr"] for group in self._trainer.param_groups]
        self._is_scheduled = self._trainer.is_scheduled
        self._per_epoch = steps_per_epoch(self.training, self.run.settings.accumulate)

    def train(self) -> None:
        """Trains until the last step, or until a signal arrives."""
        step, steps = self.run.step, self.run.settings.steps
        last = math.ceil(steps / self._per_epoch)
        try:
            with tqdm(
                total=steps, initial=step, unit="step", leave=False, mininterval=1, disable=None
            ) as bar:
                # Start in the latest epoch, of which at least the validation may be unfinished.
                for number in range(self.run.epoch.number, last + 1):
                    bar.set_description(f"epoch {number}/{last}", refresh=False)
                    self._epoch(number, bar)
                    if self._stops():
                        return
                    _report(f"epoch {number}/{last}: {summary(self.run.epoch)}")
        except BrokenPipeError:
            # Ctrl-C also ends the tee that reads our output, and must still leave a checkpoint.
            self.stopped_by = self._signal or _SIGPIPE

    def save(self, path: str) -> None:
        """Saves with the base learning rates, so that later training does not start decayed."""
        self._scale_rates(1.0)
        self.run.step_count = self._trainer.step_count
        record, epoch = self.run, self.run.epoch
        if self.training.is_private:  # losses and sample sizes have no noise, so they would leak
            record = replace(record, epoch=Epoch(epoch.number, epoch.steps))
        self.model.metadata |= record.to_metadata()
        if not self.job.rank:
            self.model.save(path)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM wait for the end of the step."""

        def stop(number: int, frame: object) -> None:
            self._signal = number

        former = {number: signal.signal(number, stop) for number in OS.stop_signals}
        try:
            yield
        finally:
            for number, handler in former.items():
                signal.signal(number, handler)

    def _stops(self) -> bool:
        """A signal to any rank stops all of them after the same step."""
        self.stopped_by = int(max(self.job.gather(self._signal))) or None
        return bool(self.stopped_by)

    def _epoch(self, number: int, bar: tqdm) -> None:
        settings, training, size = self.run.settings, self.training, self.run.settings.accumulate
        shuffle = settings.shuffle
        batches = training.shuffled(settings.seed, number) if shuffle else training.in_order()
        if number != self.run.epoch.number:
            self.run.epoch = Epoch(number)
        epoch, first = self.run.epoch, (number - 1) * self._per_epoch
        self.epochs.append(epoch)
        for index in range(epoch.steps, min(self._per_epoch, settings.steps - first)):
            if self._stops():
                return
            self._step(batches[index * size : (index + 1) * size], epoch)
            bar.set_postfix_str(f"loss {epoch.loss:.4g}", refresh=False)
            bar.update()
            if self.checkpoint_every and self.run.step % self.checkpoint_every == 0:
                self.save(self.checkpoint)
        if self.validation:
            epoch.validation_loss = self._validate(self.validation)

    def _step(self, batches: Sequence[Batch], epoch: Epoch) -> None:
        self._scale_rates(self.run.settings.rate_factor(self.run.step))
        try:
            update, total = self._update(batches)
        except InputError as error:
            raise InputError(
                f"Step {self.run.step + 1} failed, and training has stopped: {error}"
            ) from error
        self.run.step += 1
        epoch.steps += 1
        epoch.validation_loss = None
        if update.skipped:
            self.run.skipped += 1
            epoch.skipped += 1
        else:
            epoch.rows += total.weight
            epoch.loss_sum += total.loss

    def _update(self, batches: Sequence[Batch]) -> tuple[Step, Total]:
        """Makes one update from `batches`. Each is weighted by `batch_weight`, or by its rows."""
        trainer, job, total, empty_rows = self._trainer, self.job, Total(), 0
        lengths = {len(share) for batch in batches for share in batch.shares}
        is_uneven = len(lengths) > 1 and not self.training.is_private
        is_alone = len(batches) == 1 and not is_uneven
        weigh = partial(weight_of, trainer, STEP if is_alone else ACCUMULATE)
        for batch in batches:
            feed, own = batch.feed, batch.shares[job.rank]
            function: Callable[..., Any] = trainer.train_step if is_alone else trainer.accumulate
            if is_uneven:
                function = partial(accumulate_as, trainer, len(own))
            result = feed.call(function, own)
            if (weight := feed.call(weigh, own)) is not None:
                total = total.plus(Total.of(result.loss, sum(job.gather(weight))))
            elif not math.isnan(result.loss):
                total = total.plus(Total.of(result.loss, batch.size))
            elif job.size == 1 and not self.training.is_private:
                empty_rows += batch.size  # unless the step is skipped, it is a mean over no labels
        if is_alone:
            return result, total
        stretch = 1 + empty_rows / total.weight if total.weight else 1
        return trainer.apply_gradients(stretch / len(batches)), total

    def _validate(self, validation: Batches) -> float | None:
        total, job, batches = Total(), self.job, validation.in_order()
        losses = Losses(self._trainer)
        for first in range(0, len(batches), job.size):
            if self._stops():
                return None
            for feed, (rows,) in batches[first + job.rank : first + job.rank + 1]:
                total = total.plus(losses.of_batch(feed, rows))
        if validation.rest and not job.rank:
            total = total.plus(losses.of_last_rows(validation.smallest, validation.rest))
        return Total(sum(job.gather(total.loss)), sum(job.gather(total.weight))).mean

    def _scale_rates(self, factor: float) -> None:
        if self._is_scheduled:
            return
        for group, rate in zip(self._trainer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor


def _report(line: str) -> None:
    """Logs a line. A full log does not stop the run, but a closed pipe does, as for any command."""
    try:
        tqdm.write(line, file=sys.stderr)
    except OSError as error:
        discard(sys.stderr)
        if isinstance(error, BrokenPipeError):
            raise


def summary(epoch: Epoch) -> str:
    text = f"loss {epoch.loss:.6g}"
    if epoch.validation_loss is not None:
        text += f", validation loss {epoch.validation_loss:.6g}"
    if epoch.skipped:
        text += f", {count(epoch.skipped, 'step')} skipped for a gradient that is not finite"
    return text
