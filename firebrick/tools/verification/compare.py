"""Runs one call on the brick and on the user's own model, step by step, and compares them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from firebrick.compile import events
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import Values, same_values
from firebrick.runtime.errors import InputError
from firebrick.runtime.format.arrays import is_inexact
from firebrick.runtime.manifest import CPU
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.report import Comparison
from firebrick.runtime.results import Step
from firebrick.runtime.state.edits import some
from firebrick.tools.verification import batches
from firebrick.tools.verification.branches import Probe
from firebrick.tools.verification.coverage import Coverage
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.observation import Arrays, FirstResults, Key, Observation
from firebrick.tools.verification.reference.eager import EagerError, EagerRun, Situation
from firebrick.tools.verification.reference.nonsmooth import Attempt, excused
from firebrick.tools.verification.reference.own_model import Past, can_lend, can_widen
from firebrick.tools.verification.reference.own_optimizer import (
    OWN_STEP,
    OwnOptimizer,
    judge_change,
)
from firebrick.tools.verification.reference.precision import Promotion
from firebrick.tools.verification.reference.ties import across_ties, other_roundings
from firebrick.tools.verification.short_caches import in_sequence
from firebrick.tools.verification.states import put_state, state_of
from firebrick.tools.verification.tolerance import DOUBTFUL, Verdict, judge
from firebrick.tools.verification.update import UpdateCheck

Verdicts = dict[Key, Verdict]
THE_CALL = ("behaviour", "the call")
TIES = ("behaviour", "tied tensors")
EAGER_REPEATS = ("behaviour", "eager repeats")
REFUSAL = ("behaviour", "refuses as eager does")


@dataclass
class Miss:
    """The first step that failed, with all that the diagnosis needs to replay it."""

    entry_point: EntryPoint
    situation: Situation
    verdicts: Verdicts  # only those that failed
    update: UpdateCheck | None
    start: Model  # owns the memory that the situation views


class CallComparison:
    """Steps a clone of the brick alongside the user's model and optimizer, as in a training loop.

    Once a value has passed, eager continues from the brick's rounding of it. Otherwise Adam and the
    non-differentiable points would drive two correct runs apart within a few steps, and no
    tolerance could be tight.
    """

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        originals: ModelTensors,
        entry_point: EntryPoint,
        generator: torch.Generator,
        *,
        trained: bool,
        quick: bool = False,
    ) -> None:
        """If `quick`, float64 runs only where it could change a verdict."""
        self.quick, self.coverage = quick, Coverage(entry_point)
        self._probes = [Probe(recipe, entry_point, whole) for whole in (False, True)]
        self.model, self.entry_point, self._originals = model.clone(), entry_point, originals
        self.comparisons: list[Comparison] = []
        self.notes: list[str] = []
        self.got_gradient: set[str] = set()
        self.miss: Miss | None = None
        self.began_with_nan = False
        self.first: FirstResults | None = None
        self._past = Past()
        self._steps = 0
        self._generator, self._has_float64 = generator, True
        self._update: UpdateCheck | None = None
        self._compares_updates, self._has_repeated = True, False
        self._optimizer: OwnOptimizer | None = None
        if entry_point.objective:
            self._update = UpdateCheck(entry_point, originals, model, trained=trained, quick=quick)
            # The user's optimizer does not hold the state of a brick that has been trained.
            if not trained:
                is_elementwise = all(x.rule.shape is None for x in self._update.parameters.values())
                self._optimizer = OwnOptimizer(entry_point.objective, is_elementwise)

    def go_on_from(self, model: Model) -> None:
        """Continues with that model's weights, as if the user had just loaded them."""
        self.model, self._past = model.clone(), Past()
        self.coverage.new_weights()

    def trust_updates(self) -> None:
        """Stops comparing the optimizer's update, which is slow and does not depend on sizes."""
        self._compares_updates = False

    def shake(self) -> None:
        """Perturbs each tensor that holds one value, since a new head's zeros hide all faults."""
        shaken = {
            name: batches.Shaken(values)
            for name, values in state_of(self.model, self._originals).items()
            if is_inexact(values.dtype) and batches.holds_one_value(values)
        }
        put_state(self.model, shaken)
        if not self.entry_point.objective:
            self.go_on_from(self.model)

    def situation(self, leaves: Sequence[Any], *, scaled: bool = True) -> Situation:
        """The next step's inputs and state. Its views of the state last until that step runs.

        If `scaled`, eager runs to find a loss scale, where the call needs one.
        """
        self._report("eager")
        session = session_of(model := self.model)
        key = self.entry_point.random_key(session.seed, session.counter)
        state = state_of(model, self._originals)
        call, half = self.entry_point.call, self.entry_point.half
        situation = Situation(self._originals, call, state, leaves, key, self._past, half)
        if model.device != CPU:  # a GPU multiplies float activations
            situation = replace(situation, tilt=None)
        if call.scales_loss and scaled:
            trainer = model.objectives[self.entry_point.entry]
            situation = situation.without_overflow(trainer.loss_scale)
            trainer.loss_scale = situation.loss_scale
        return situation

    def step(self, situation: Situation, eager: EagerRun) -> None:
        if not self._steps and self.entry_point.call.arguments.dims:
            self.began_with_nan = eager.has_nan()
        # A step copies any memory that a clone shares, so this keeps the situation's views valid.
        start = self.model.clone()
        self.got_gradient.update(eager.named("gradient"))
        self.coverage.add_results(eager)
        if self.entry_point.kind == "method":
            self._past = eager.past
        elif self.entry_point.kind == "predict":  # evaluate promises to drop what it writes
            self._past = replace(eager.past, written=eager.named("buffer"))
        try:
            verdicts = self._verdicts(start, situation, eager)
        except InputError as error:
            verdicts = {THE_CALL: Verdict(False, math.inf, remark=str(error))}
        self.coverage.add_verdicts(verdicts, rounds=situation.rounds)
        self.add(situation, verdicts, start)
        events.report(done=self.entry_point.effort)

    def compare_nans(self, leaves: Sequence[Any]) -> None:
        """Compares only where the results are NaN, and takes no step, which would spread them."""
        situation = self.situation(leaves, scaled=False)
        eager = situation.run()
        try:
            actual = self.entry_point.observe(self.model.clone(), leaves)
        except InputError:
            return
        _match_types(actual, eager)
        keys = [key for key in eager.tensors if key[0] in ("loss", "output")]
        verdicts = compare(actual, eager, eager, keys)
        if missed := {key: v for key, v in verdicts.items() if v.error == math.inf}:
            self.add(situation, missed)

    def add(self, situation: Situation, verdicts: Verdicts, start: Model | None = None) -> None:
        """Records a step's verdicts. `start` is the model before it, if the step has changed it."""
        self._steps += 1
        label, sizes = self.entry_point.label, self.entry_point.sizes_in(situation.leaves)
        self.comparisons += [
            Comparison(label, self._steps, *key, **asdict(verdict), sizes=sizes)
            for key, verdict in verdicts.items()
        ]
        if (missed := {key: v for key, v in verdicts.items() if not v.ok}) and not self.miss:
            start = start or self.model.clone()
            self.miss = Miss(self.entry_point, situation, missed, self._update, start)

    def _report(self, doing: str) -> None:
        events.report(f"{self.entry_point.label}, batch {self._steps + 1}: {doing}")

    def _verdicts(self, start: Model, situation: Situation, eager: EagerRun) -> Verdicts:
        attempt, step = self._attempt(self.model, situation, eager)
        verdicts = attempt.verdicts
        if not self._repeats(situation, eager, attempt):
            return verdicts | {EAGER_REPEATS: Verdict(False, remark="it does not")}
        verdicts |= excused(situation, attempt, lambda: self._retry(start, situation))
        verdicts |= _layout_verdicts(attempt.actual.layout, eager.layout)
        if eager.untied and self.entry_point.commits:
            verdicts[TIES] = Verdict(False, math.inf, remark=f"eager unties {some(eager.untied)}")
        if step and self._update:
            gradients, written = attempt.actual.named("gradient"), eager.named("buffer")
            is_finite = attempt.actual.is_finite("gradient")
            attempt.exact.tensors.clear()
            eager.tensors.clear()
            if step.skipped == is_finite:
                remark = f"skipped is {step.skipped}"
                verdicts["norm", "grad_norm"] = Verdict(False, math.inf, remark=remark)
            elif step.skipped:
                self.notes.append(
                    f"A batch of {self.entry_point.label} has gradients that are not finite, "
                    "so its step is skipped and shows little."
                )
            elif not self._compares_updates:
                self._past = eager.past
            else:
                self._report("the optimizer")
                verdicts |= self._update.compare(start, self.model, gradients, written, step)
                self._past = eager.past
                if _all_ok(verdicts):
                    verdicts |= self._own_step(start, situation, gradients, written)
        return verdicts

    def _own_step(
        self, start: Model, situation: Situation, gradients: Arrays, written: Arrays
    ) -> Verdicts:
        """Compares the new weights with a step of the user's optimizer object.

        It returns only the failures, since `UpdateCheck` has a tighter verdict on each weight.
        """
        if (
            not self._optimizer
            or not self._update
            or not can_lend(self._originals, situation.state)
        ):
            return {}
        before = {**situation.state, **written}
        expected, self._past = self._optimizer.step(self._originals, before, self._past, gradients)
        state = state_of(self.model, self._originals)
        missed = {}
        for name, new in expected:
            verdict = judge_change(before[name], state[name], new)
            if not verdict.ok and name in gradients:
                uncertainty = self._update.uncertainty(start, gradients, before[name], name)
                verdict = judge_change(before[name], state[name], new, uncertainty)
            if not verdict.ok:
                missed[OWN_STEP, name] = verdict
        return missed

    def _attempt(
        self, model: Model, situation: Situation, eager: EagerRun
    ) -> tuple[Attempt, Step | None]:
        """Runs the call on `model`, and judges each of its tensors against eager's."""
        self._report("the brick")
        start, actual = model.clone(), self.entry_point.observe(model, situation.leaves)
        if self.entry_point.objective and not (self.first or situation.call.scales_loss):
            self.first = FirstResults(dict(actual.tensors), model.memory.rungs)
        step = (
            self.entry_point.train(model, situation.leaves) if self.entry_point.objective else None
        )
        _match_types(actual, eager)
        commits = self.entry_point.commits and not (step and step.skipped)
        kept = {}  # each compared buffer's old value, for where eager has not written it
        for name, array in state_of(model, self._originals).items():
            key, before = ("buffer", name), situation.state[name]
            if commits and ("gradient", name) in actual.tensors:
                continue
            if (commits and key in eager.tensors) or not same_values(array, before):
                actual.tensors[key], kept[key] = array, before
        keys = [key for key in eager.tensors if key[0] != "buffer"] + list(actual.tensors)

        def completed(run: Observation) -> Observation:
            return Observation(
                in_sequence(model, kept | run.tensors if commits else run.tensors | kept)
            )

        actual.tensors = in_sequence(model, actual.tensors)
        eager.tensors = completed(eager).tensors
        half = self.entry_point.half
        if situation.rounds:
            others = map(completed, other_roundings(situation))
            verdicts = across_ties(compare(actual, eager, eager, keys, half), eager, others)
            return Attempt(actual, completed(eager), verdicts), step
        if self.quick and _all_ok(verdicts := compare(actual, eager, eager, keys, half)):
            return Attempt(actual, completed(eager), verdicts), step
        exact = completed(self._exact(situation, eager))
        attempt = Attempt(actual, exact, compare(actual, eager, exact, keys, half))
        if not half:  # 16 bits flip too many branches, by too much, for a probe to find
            self._rejudge_gradients(start, situation, eager, attempt)
        return attempt, step

    def _rejudge_gradients(
        self, start: Model, situation: Situation, eager: EagerRun, attempt: Attempt
    ) -> None:
        """Judges doubtful gradients again, with eager on the brick's branches.

        Those are the ones that fail, or that pass only because their tolerance is wide.
        """
        actual, verdicts = attempt.actual, attempt.verdicts
        keys = [
            key
            for key, verdict in verdicts.items()
            if key[0] == "gradient" and (DOUBTFUL if verdict.ok else 0) < verdict.error < math.inf
        ]
        for key, near in compare(actual, eager, eager, keys).items():
            if verdicts[key].ok and near.error <= DOUBTFUL:
                verdicts[key] = replace(near, ok=True, allowed=DOUBTFUL, remark="against float32")
                keys.remove(key)
        for probe in self._probes if keys else ():
            if not (found := probe.run(start, situation)):
                return
            imposed, probed = found
            try:
                same_branches = imposed.run()
                exact = self._exact(imposed, same_branches)
            except EagerError:
                return
            again = {
                key: _on_same_branches(verdict, was_ok=verdicts[key].ok)
                for key, verdict in compare(actual, same_branches, exact, keys).items()
            }
            # A failure counts only if the probe is known to take the same branches as the brick.
            if _all_ok(again) or (probe.whole and _all_ok(compare(probed, actual, actual, keys))):
                verdicts |= again
                attempt.exact.tensors |= {k: exact.tensors[k] for k in keys if k in exact.tensors}
                return

    def _exact(self, situation: Situation, eager: EagerRun) -> Observation:
        """The float64 reference, or eager's own results if the model does not run in float64."""
        try:
            if self._has_float64:
                self._report("eager in float64")
                self._require_faithful_stand_ins(situation, eager)
                exact = situation.run(Promotion())
                wide = {k: a for k, a in exact.tensors.items() if _fits(a, eager.tensors.get(k))}
                return Observation(eager.tensors | wide)
        except EagerError as error:
            self._has_float64 = False
            self.notes.append(f"The model does not run in float64 ({error}), so float32 stands in.")
        return Observation(dict(eager.tensors))

    def _require_faithful_stand_ins(self, situation: Situation, eager: EagerRun) -> None:
        """Raises unless a replica of the model gives the same results as the model.

        If only the float64 run uses a replica, whatever that drops would pass for float32's error.
        """
        if can_lend(self._originals, situation.state) and not can_widen(self._originals):
            other = situation.run(stand_ins=True)
            keys = [key for key in other.tensors if key in eager.tensors]
            if not _all_ok(compare(other, eager, eager, keys)):
                raise EagerError("a copy of it gives other results")

    def _repeats(self, situation: Situation, eager: EagerRun, attempt: Attempt) -> bool:
        """Whether a second eager run gives the same results where they are in doubt.

        If not, float32 and float64 differ too, and the tolerance would allow anything.
        """
        doubtful = [key for key, v in attempt.verdicts.items() if v.eager_error > 1e-5 or not v.ok]
        # Ties put nearly every step in doubt, and one repeat settles it for those that pass.
        is_settled = situation.rounds and self._has_repeated and _all_ok(attempt.verdicts)
        if not doubtful or is_settled:
            return True
        self._has_repeated = True
        self._report("eager again")
        try:
            if _agree(situation.run(), eager, doubtful):
                return True
            # torch's sums depend on where their operands lie, which is enough to tip a tie.
            plain = replace(situation, tilt=None)
            return situation.rounds and _agree(plain.run(), plain.run(), doubtful)
        except EagerError:
            return False

    def _retry(self, start: Model, situation: Situation) -> Attempt:
        """Runs the step again with perturbed inputs and weights.

        The weights are needed since a model that takes only ids has no input to perturb.
        """
        leaves, phase = batches.nudged_batch(situation.leaves, self._generator)
        weights = {
            name: batches.Nudged(array, phase)
            for name, array in situation.state.items()
            if isinstance(self._originals.by_name[name], torch.nn.Parameter)
            and array.dtype.itemsize > 2
        }
        nearby = start.clone()
        put_state(nearby, weights)
        state = state_of(nearby, self._originals)
        moved = replace(situation, state=state, leaves=leaves, past=Past())
        return self._attempt(nearby.clone(), moved, moved.run())[0]


def compare(
    actual: Observation,
    eager: Observation,
    exact: Observation,
    keys: Sequence[Key],
    half: str | None = None,
) -> Verdicts:
    """Judges the brick's tensors `keys`, given eager's results and the `exact` ones in float64."""
    scales = exact.least_scales()
    return {
        key: judge(
            *(each.tensors.get(key) for each in (actual, eager, exact)),
            least_scale=scales.get(key[0], 0.0),
            half=half,
        )
        for key in dict.fromkeys(keys)
    }


def _agree(a: Observation, b: Observation, keys: Sequence[Key]) -> bool:
    return _all_ok(compare(a, b, b, [key for key in keys if key in a.tensors and key in b.tensors]))


def _match_types(actual: Observation, eager: Observation) -> None:
    """Gives both the same types where one of them has a Python float."""
    eager.floats_as_in(actual)
    if (loss := ("loss", "loss")) in eager.tensors:
        actual.tensors[loss] = np.asarray(actual.tensors[loss], eager.tensors[loss].dtype)


def _all_ok(verdicts: Verdicts) -> bool:
    return all(verdict.ok for verdict in verdicts.values())


def _on_same_branches(verdict: Verdict, *, was_ok: bool) -> Verdict:
    allowed = max(verdict.allowed, DOUBTFUL * was_ok)
    remark = verdict.remark or "on the brick's side of each kink"
    return replace(verdict, ok=verdict.error <= allowed, allowed=allowed, remark=remark)


def _fits(array: Values, like: Values | None) -> bool:
    return like is not None and array.shape == like.shape


def _layout_verdicts(actual: dict[str, str], eager: dict[str, str]) -> Verdicts:
    verdicts = {}
    for path in actual | eager:
        got, wanted = (layout.get(path, "an array or nothing") for layout in (actual, eager))
        if got != wanted:
            verdicts["layout", path] = Verdict(False, remark=f"{got} in place of {wanted}")
    return verdicts
