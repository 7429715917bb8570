"""The training step: a pure gradient program, the norm, then an update in place."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.execution.bound_program import BoundProgram, PagedProgram, Storages
from firebrick.runtime.execution.replay import Replay
from firebrick.runtime.format.brick import TOTAL
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.memory.ladder import KINDS, ONE_PASS, STEP, CallMode
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.privacy.account import takes_no_data
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.session import Session
from firebrick.runtime.system.interrupts import must_finish
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training.accumulation import Accumulated, copy_of_latest, multiply
from firebrick.runtime.training.gradients import differentiate
from firebrick.runtime.training.loss_scale import LossScale, chosen_scale
from firebrick.runtime.training.optimizer import Optimizer, clipping, norm_of
from firebrick.runtime.training.scheduler import Scheduler

Arrays = Sequence[np.ndarray]
Take = Callable[[Storage, manifest.Slot], np.ndarray]

MOST_SKIPPED = 50
"""So many skipped steps in a row are an error, and no longer a run of bad batches."""


class Stepper:
    """Every way to take a step, on inputs that have been matched with a program."""

    clip_norm: float | None
    step_count: int
    """Updates applied so far; skipped steps do not count."""
    public_data: bool
    """Set it if the batches hold nothing private, so that training leaves epsilon finite."""

    def __init__(self, session: Session, name: str, spec: manifest.Objective) -> None:
        self._session, self._name = session, name
        self._modes = {kind: CallMode(f"objective {name}", kind) for kind in KINDS}
        self._optimizer = Optimizer(session.state, name, spec)
        self.public_data = takes_no_data(session.state.manifest, name)
        self._is_private = "privacy" in spec
        self._mark = object()  # stands for it in workspaces, which outlive it
        self._last_norm: float | None = None
        self._skipped = 0
        self._accumulated: Accumulated | None = None
        self._scheduler: Scheduler | None = None
        self._scale = LossScale() if spec["gradient"]["programs"][0]["scales_loss"] else None
        if self._scale and session.budget.ladder.choices.in_backward == ONE_PASS:
            raise InputError(
                'precision="fp16" skips a step that overflows, which optimizer_in_backward='
                '"one-pass" cannot do. Use "two-pass".'
            )

    @property
    def loss_scale(self) -> float:
        """It halves when a float16 step is skipped, and doubles after 2000 that are not."""
        return self._scale.value if self._scale else 1.0

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        if not self._scale:
            raise BrickError('Only a brick that is built with precision="fp16" scales its loss.')
        self._scale = chosen_scale(value)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._session.groups[self._name]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._session.groups[self._name] = groups

    def _train(self, spec: manifest.Program, arrays: Arrays) -> Step:
        session = self._session
        step = self._step_in_backward if session.budget.ladder.choices.in_backward else self._step
        return session.run(self._modes[STEP], step, spec, arrays)

    def _step(self, workspace: Workspace, spec: manifest.Program, arrays: Arrays) -> Step:
        session, buckets = self._session, spec["gradients"]
        repeat = workspace.replays.get(id(spec))
        is_valid = repeat and repeat.stamp == (self._mark, session.state.generation)
        if repeat and is_valid and (repeated := self._repeat(workspace, repeat, arrays)):
            return repeated
        gradients = workspace.gradients(buckets)
        bound_program, loss, aux, squares = differentiate(
            session, workspace, spec, arrays, gradients, self.loss_scale
        )
        norm = norm_of(workspace, buckets, gradients, squares)
        step = Step(loss, aux, norm, skipped=not math.isfinite(norm))
        if step.skipped:
            self._skip(workspace, step)
        else:
            calls = session.commit(bound_program) + self._update(
                workspace, buckets, gradients, norm
            )
            if not workspace.helpers:
                repeat = self._remembered(workspace, bound_program, gradients)
                calls.append((workspace.replays.__setitem__, id(spec), repeat))
            session.change(workspace, calls)
        return step

    def _remembered(
        self, workspace: Workspace, bound_program: BoundProgram, gradients: Storages
    ) -> Replay:
        state, buckets = self._session.state, bound_program.spec["gradients"]
        norms = [workspace.kernels.squaring(bucket, gradients[bucket]) for bucket in buckets]
        return Replay(
            (self._mark, state.generation),
            bound_program,
            bound_program.calls(state.storages, gradients)
            + [call for calls, _ in norms for call in calls],
            [squares for _, squares in norms],
            bound_program.commit(
                {bucket: state.storages[bucket] for bucket in bound_program.spec["writes"]}
            ),
            [self._optimizer.latest[bucket] for bucket in buckets],
        )

    def _repeat(self, workspace: Workspace, repeat: Replay, arrays: Arrays) -> Step | None:
        """The same step with less Python. None, with nothing changed, for anything unusual."""
        session = self._session
        norm = repeat.differentiate(
            arrays, session.seed, counter := session.counter + 1, self.loss_scale
        )
        if not math.isfinite(norm):
            return None
        scale = clipping(self.clip_norm, norm)
        if (updates := self._optimizer.repeat(repeat.updates, self.param_groups, scale)) is None:
            return None
        step = Step(*repeat.bound_program.loss_and_aux(), norm, False)
        calls = [(setattr, session, "counter", counter), (setattr, self, "_last_norm", norm)]
        session.change(workspace, [*calls, *repeat.commit, *self._count(), *updates])
        return step

    def _step_in_backward(
        self, workspace: Workspace, spec: manifest.Program, arrays: Arrays
    ) -> Step:
        """Each bucket is updated as soon as its gradient is whole, and that gradient is dropped.

        A first pass finds the norm. One pass alone clips by the last step's, if there was one.
        """
        session, buckets, norm = self._session, spec["gradients"], self._last_norm
        if norm is None or session.budget.ladder.choices.in_backward != ONE_PASS:
            _, loss, aux, squares = differentiate(
                session, workspace, spec, arrays, None, self.loss_scale
            )
            if not math.isfinite(norm := norm_of(workspace, buckets, {}, squares)):
                step = Step(loss, aux, norm, skipped=True)
                self._skip(workspace, step)
                return step
        bound_program, scale = workspace.bound_program(spec), clipping(self.clip_norm, norm)
        assert isinstance(bound_program, PagedProgram) and workspace.helpers
        updates = {
            bucket: self._optimizer.update(workspace, self.param_groups, bucket, gradient, scale)
            for bucket, gradient in bound_program.gradients.items()
        }
        commit, count, squares = session.commit(bound_program), self._count(), {}

        def update(bucket: int, gradient: Resident) -> None:
            bound_program.check()
            squares[bucket] = workspace.kernels.squared_norm(bucket, gradient)
            if math.isfinite(sum(squares.values())):
                run_uninterrupted([(setattr, session, "is_torn", True), *updates[bucket]])
            elif session.is_torn:
                raise StateError(
                    "A gradient is not finite, and a one-pass step cannot be skipped once it has "
                    "begun to update the weights. Reload the model."
                )

        must_finish()
        bound_program.fill(arrays, session.seed, session.counter + 1, self.loss_scale)
        bound_program.run(session.state.storages, update)
        norm = norm_of(workspace, buckets, {}, squares)
        step = Step(*bound_program.loss_and_aux(), norm, skipped=not session.is_torn)
        if step.skipped:
            self._skip(workspace, step)
        else:
            session.change(workspace, [*commit, *count, (setattr, self, "_last_norm", norm)])
        return step

    def _accumulate(
        self,
        workspace: Workspace,
        spec: manifest.Program,
        arrays: Arrays,
        weight: float | None = None,
        share: float = 1.0,
    ) -> Evaluation:
        """`share` is this rank's part of a `weight` that is the mean over several ranks."""
        session, state, buckets = self._session, self._session.state, spec["gradients"]
        before = (self._accumulated or Accumulated()).weighed(weight)
        factor = share * before.factor(weight)
        totals, again = self._totals(workspace, buckets), before.buckets.intersection(buckets)
        into = totals | {bucket: workspace.gradients([bucket])[bucket] for bucket in again}
        bound_program, loss, aux, _ = differentiate(
            session, workspace, spec, arrays, into, self.loss_scale
        )
        staged = {
            bucket: state.staged.get(bucket) or state.copy(bucket) for bucket in spec["writes"]
        }
        calls = list(bound_program.commit(staged))
        for bucket in buckets:
            if bucket not in again:
                multiply(totals[bucket], workspace.kernels.dtype(bucket), factor)
            elif factor:  # a batch with no weight may have the gradient 0 / 0
                calls += workspace.kernels.add(bucket, totals[bucket], into[bucket], factor)
        batch = Evaluation(self._joint_loss(loss, share), aux)
        calls += [
            *self._exposure(),
            (state.staged.update, staged),
            (setattr, self, "_accumulated", before.plus(batch, buckets, weight)),
            (setattr, session, "counter", session.counter + 1),
        ]
        session.change(workspace, calls)
        return batch

    def _last_batch(
        self,
        workspace: Workspace,
        spec: manifest.Program,
        arrays: Arrays,
        weight: float | None = None,
        share: float = 1.0,
    ) -> Step:
        """`_accumulate` and `_apply` as one change. The sum is made beside the accumulated one."""
        session, state, buckets = self._session, self._session.state, spec["gradients"]
        before = (self._accumulated or Accumulated()).weighed(weight)
        totals, own = self._totals(workspace, before.buckets), workspace.gradients(buckets)
        bound_program, loss, aux, _ = differentiate(
            session, workspace, spec, arrays, own, self.loss_scale
        )
        written = {bucket: copy_of_latest(state, bucket) for bucket in spec["writes"]}
        run_uninterrupted(bound_program.commit(written))
        for bucket in buckets:
            multiply(own[bucket], workspace.kernels.dtype(bucket), share * before.factor(weight))
            if bucket in totals:
                run_uninterrupted(workspace.kernels.add(bucket, own[bucket], totals[bucket]))
        after = before.plus(Evaluation(self._joint_loss(loss, share), aux), buckets, weight)
        totals |= {bucket: own[bucket] for bucket in buckets}
        step, calls = self._conclusion(workspace, after, totals, state.staged | written, 1.0)
        session.change(workspace, [*calls, (setattr, session, "counter", session.counter + 1)])
        return step

    def _apply(self, workspace: Workspace, accumulated: Accumulated, scale: float) -> Step:
        session = self._session
        workspace.device.attach_thread()
        totals = self._totals(workspace, accumulated.buckets)
        step, calls = self._conclusion(workspace, accumulated, totals, session.state.staged, scale)
        session.change(workspace, calls)
        return step

    def _conclusion(
        self,
        workspace: Workspace,
        accumulated: Accumulated,
        totals: Storages,
        staged: Mapping[int, Resident],
        scale: float,
    ) -> tuple[Step, list[DeferredCall]]:
        """The calls that end an accumulation, with an update or as a skipped step."""
        state, buckets = self._session.state, sorted(accumulated.buckets)
        with self._pooled(totals, staged, scale) as ranks:
            factor = scale / ranks * accumulated.correction
            norm = factor * norm_of(workspace, buckets, totals, {})
            loss = scale * accumulated.corrected_loss
            step = Step(loss, accumulated.aux, norm, skipped=not math.isfinite(norm))
            calls: list[DeferredCall] = []
            if step.skipped:
                calls += self._skipping(step)
            else:
                for bucket, new in staged.items():
                    old = state.writable(bucket)
                    assert isinstance(old, Resident)
                    calls += old.becoming(new)
                calls += self._update(workspace, buckets, totals, norm, factor)
        return step, calls + self._forget_accumulated()

    def _joint_loss(self, loss: float, share: float) -> float:
        """Of the batches that all ranks have just differentiated."""
        return loss

    def _pooled(
        self, totals: Storages, staged: Mapping[int, Resident], scale: float
    ) -> AbstractContextManager[int]:
        """Inside it, the totals are summed over the ranks. It gives their number."""
        return nullcontext(1)

    def _gradients(
        self, workspace: Workspace, spec: manifest.Program, arrays: Arrays, take: Take
    ) -> Gradients:
        state, buckets = self._session.state, spec["gradients"]
        storages = workspace.gradients(buckets)
        _, loss, aux, squares = differentiate(
            self._session, workspace, spec, arrays, storages, self.loss_scale
        )
        slots = {
            s["name"]: (bucket, s) for bucket in buckets for s in state.buckets[bucket]["tensors"]
        }
        named = {key: slots[key] for key in state.manifest["state_keys"] if key in slots}
        gradients = {key: take(storages[bucket], slot) for key, (bucket, slot) in named.items()}
        return Gradients(loss, aux, norm_of(workspace, buckets, storages, squares), gradients)

    def _totals(self, workspace: Workspace, buckets: Iterable[int]) -> dict[int, Storage]:
        state, totals = self._session.state, {}
        for bucket in buckets:
            if (key := (self._name, TOTAL, bucket)) not in state.storages:
                state.replace([(key, Storage(state.buckets[bucket]["size"]))])
            totals[bucket] = state.writable(key, paged=workspace.rungs.paged)
        return totals

    def _update(
        self,
        workspace: Workspace,
        buckets: Iterable[int],
        gradients: Storages,
        norm: float,
        scale: float = 1.0,
    ) -> list[DeferredCall]:
        scale *= clipping(self.clip_norm, norm)
        calls, groups = [*self._count(), (setattr, self, "_last_norm", norm)], self.param_groups
        for bucket in buckets:
            calls += self._optimizer.update(workspace, groups, bucket, gradients[bucket], scale)
        return calls

    def _exposure(self) -> list[DeferredCall]:
        """The calls that record that a batch reaches the state without noise."""
        is_safe = self._is_private or self.public_data
        return [] if is_safe else [(setattr, self._session.account, "is_open", True)]

    def _count(self) -> list[DeferredCall]:
        """The calls that record an update, and move the loss scale and the schedule on."""
        state = self._session.state
        calls: list[DeferredCall] = [
            *self._exposure(),
            (setattr, state, "revision", state.revision + 1),
            (setattr, self, "step_count", self.step_count + 1),
        ]
        if self._skipped:
            calls.append((setattr, self, "_skipped", 0))
        if self._scale:
            calls.append((setattr, self, "_scale", self._scale.after(skipped=False)))
        if self._scheduler:
            calls += self._scheduler.advancing(self.param_groups)
        return calls

    def _skip(self, workspace: Workspace, step: Step) -> None:
        counting = (setattr, self._session, "counter", self._session.counter + 1)
        self._session.change(workspace, [*self._skipping(step), counting])

    def _skipping(self, step: Step) -> list[DeferredCall]:
        """The calls that record a skipped step. A loss scale above 1 is still settling."""
        skipped = self._skipped + (self.loss_scale <= 1)
        if skipped >= MOST_SKIPPED:
            advice = " To go on, first call zero_grad()." if self._accumulated else ""
            raise StateError(
                f"No gradient has been finite for {MOST_SKIPPED} steps in a row, so the model is "
                f"not training. The last loss is {step.loss:g}. Look for NaN or infinity in the "
                "data and the weights, and for an infinite slope in the loss, such as that of sqrt "
                f"at 0; gradients() shows which parameters are affected.{advice}"
            )
        scale = self._scale and self._scale.after(skipped=True)
        return [(setattr, self, "_skipped", skipped), (setattr, self, "_scale", scale)]

    def _forget_accumulated(self) -> list[DeferredCall]:
        return [(setattr, self, "_accumulated", None), (self._session.state.staged.clear,)]
