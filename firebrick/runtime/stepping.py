"""The training step: a pure gradient program, the norm, then an update in place."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.device import Call
from firebrick.runtime.differentiation import differentiate
from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.ladder import ACCUMULATE, KINDS, ONE_PASS, STEP, Use
from firebrick.runtime.repeat import Repeat
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.routes import Route, Stores, StreamingRoute
from firebrick.runtime.scaling import LossScale, chosen_scale
from firebrick.runtime.session import Session
from firebrick.runtime.state import TOTAL
from firebrick.runtime.stores import Resident, Store
from firebrick.runtime.threads import run_uninterrupted
from firebrick.runtime.update import Optimizer, clipping, norm_of
from firebrick.runtime.workspace import Workspace

Arrays = Sequence[np.ndarray]
Take = Callable[[Store, manifest.Slot], np.ndarray]


class Stepper:
    """Every way to take a step, on inputs that have been matched with a program."""

    clip_norm: float | None
    step_count: int
    """Updates applied so far; skipped steps do not count."""

    def __init__(self, session: Session, name: str, spec: manifest.Objective) -> None:
        self._session, self._name = session, name
        self._uses = {kind: Use(f"objective {name}", kind) for kind in KINDS}
        self._optimizer = Optimizer(session.state, name, spec)
        self._mark = object()  # stands for it in workspaces, which outlive it
        self._last_norm: float | None = None
        self._accumulated: Evaluation | None = None
        self._accumulated_spans: set[int] = set()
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
        return self._rescaled(session.run(self._uses[STEP], step, spec, arrays))

    def _rescaled(self, step: Step) -> Step:
        self._scale = self._scale and self._scale.after(skipped=step.skipped)
        return step

    def _step(self, workspace: Workspace, spec: manifest.Program, arrays: Arrays) -> Step:
        session, spans = self._session, spec["gradients"]
        repeat = workspace.repeats.get(id(spec))
        is_valid = repeat and repeat.stamp == (self._mark, session.state.generation)
        if repeat and is_valid and (repeated := self._repeat(workspace, repeat, arrays)):
            return repeated
        gradients = workspace.gradients(spans)
        route, loss, aux, squares = differentiate(
            session, workspace, spec, arrays, gradients, self.loss_scale
        )
        norm = norm_of(workspace, spans, gradients, squares)
        step = Step(loss, aux, norm, skipped=not math.isfinite(norm))
        if step.skipped:
            session.counter += 1
        else:
            calls = session.commit(route) + self._update(workspace, spans, gradients, norm)
            session.change(workspace, calls)
            if not workspace.helpers:
                workspace.repeats[id(spec)] = self._remembered(workspace, route, gradients)
        return step

    def _remembered(self, workspace: Workspace, route: Route, gradients: Stores) -> Repeat:
        state, spans = self._session.state, route.spec["gradients"]
        norms = [workspace.chunks.squaring(span, gradients[span]) for span in spans]
        return Repeat(
            (self._mark, state.generation),
            route,
            route.calls(state.stores, gradients) + [call for calls, _ in norms for call in calls],
            [squares for _, squares in norms],
            route.commit({span: state.stores[span] for span in route.spec["writes"]}),
            [self._optimizer.latest[span] for span in spans],
        )

    def _repeat(self, workspace: Workspace, repeat: Repeat, arrays: Arrays) -> Step | None:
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
        step = Step(*repeat.route.loss_and_aux(), norm, False)
        calls = [(setattr, session, "counter", counter), *repeat.commit, *self._count(norm)]
        session.change(workspace, calls + updates)
        return step

    def _step_in_backward(
        self, workspace: Workspace, spec: manifest.Program, arrays: Arrays
    ) -> Step:
        """Each span is updated as soon as its gradient is whole, and that gradient is dropped.

        A first pass finds the norm. One pass alone clips by the last step's, if there was one.
        """
        session, spans, norm = self._session, spec["gradients"], self._last_norm
        if norm is None or session.budget.ladder.choices.in_backward != ONE_PASS:
            _, loss, aux, squares = differentiate(
                session, workspace, spec, arrays, None, self.loss_scale
            )
            if not math.isfinite(norm := norm_of(workspace, spans, {}, squares)):
                session.counter += 1
                return Step(loss, aux, norm, skipped=True)
        route, scale = workspace.route(spec), clipping(self.clip_norm, norm)
        assert isinstance(route, StreamingRoute) and workspace.helpers
        updates = {
            span: self._optimizer.update(workspace, self.param_groups, span, gradient, scale)
            for span, gradient in route.gradients.items()
        }
        commit, squares = session.commit(route), {}

        def update(span: int, gradient: Resident) -> None:
            route.check()
            squares[span] = workspace.chunks.squared_norm(span, gradient)
            if math.isfinite(sum(squares.values())):
                run_uninterrupted([(setattr, session, "is_torn", True), *updates[span]])
            elif session.is_torn:
                raise StateError(
                    "A gradient is not finite, and a one-pass step cannot be skipped once it has "
                    "begun to update the weights. Reload the model."
                )

        def run() -> Step:
            route.fill(arrays, session.seed, session.counter + 1, self.loss_scale)
            route.run(session.state.stores, update)
            norm = norm_of(workspace, spans, {}, squares)
            step = Step(*route.loss_and_aux(), norm, skipped=not math.isfinite(norm))
            if step.skipped:
                session.counter += 1
            else:
                run_uninterrupted(
                    [*commit, *self._count(norm), (setattr, session, "is_torn", False)]
                )
            return step

        return workspace.helpers.shielded(run)

    def _accumulate(
        self, workspace: Workspace, spec: manifest.Program, arrays: Arrays, factor: float = 1.0
    ) -> Evaluation:
        session, state, spans = self._session, self._session.state, spec["gradients"]
        totals, again = self._totals(workspace, spans), self._accumulated_spans.intersection(spans)
        into = totals | {span: workspace.gradients([span])[span] for span in again}
        route, loss, aux, _ = differentiate(session, workspace, spec, arrays, into, self.loss_scale)
        for span in spans if factor != 1 else ():
            for piece in into[span].changing():
                values = piece.view(workspace.chunks.dtype(span))
                values[:] = factor and factor * values
        staged = {span: state.staged.get(span) or state.copy(span) for span in spec["writes"]}
        calls = list(route.commit(staged))
        for span in again:
            calls += workspace.chunks.add(span, totals[span], into[span])
        total = loss + (self._accumulated.loss if self._accumulated else 0.0)
        calls += [
            (state.staged.update, staged),
            (self._accumulated_spans.update, spans),
            (setattr, self, "_accumulated", Evaluation(total, aux)),
            (setattr, session, "counter", session.counter + 1),
        ]
        session.change(workspace, calls)
        return Evaluation(loss, aux)

    def _apply_accumulated(self, accumulated: Evaluation, scale: float) -> Step:
        return self._session.run(self._uses[ACCUMULATE], self._apply, accumulated, scale)

    def _apply(self, workspace: Workspace, accumulated: Evaluation, scale: float) -> Step:
        state, spans = self._session.state, sorted(self._accumulated_spans)
        workspace.host.attach_thread()
        totals = self._totals(workspace, spans)
        norm = scale * norm_of(workspace, spans, totals, {})
        step = Step(scale * accumulated.loss, accumulated.aux, norm, not math.isfinite(norm))
        calls: list[Call] = []
        if not step.skipped:
            for span, new in state.staged.items():
                old = state.writable(span)
                assert isinstance(old, Resident)
                calls += old.becoming(new)
            calls += self._update(workspace, spans, totals, norm, scale)
        self._session.change(workspace, calls + self._forget_accumulated())
        return step

    def _gradients(
        self, workspace: Workspace, spec: manifest.Program, arrays: Arrays, take: Take
    ) -> Gradients:
        state, spans = self._session.state, spec["gradients"]
        stores = workspace.gradients(spans)
        _, loss, aux, squares = differentiate(
            self._session, workspace, spec, arrays, stores, self.loss_scale
        )
        slots = {s["name"]: (span, s) for span in spans for s in state.spans[span]["tensors"]}
        named = {key: slots[key] for key in state.manifest["state_keys"] if key in slots}
        gradients = {key: take(stores[span], slot) for key, (span, slot) in named.items()}
        return Gradients(loss, aux, norm_of(workspace, spans, stores, squares), gradients)

    def _totals(self, workspace: Workspace, spans: Iterable[int]) -> dict[int, Store]:
        state, totals = self._session.state, {}
        for span in spans:
            if (key := (self._name, TOTAL, span)) not in state.stores:
                state.replace([(key, Store(state.spans[span]["size"]))])
            totals[span] = state.writable(key, paged=workspace.rungs.paged)
        return totals

    def _update(
        self,
        workspace: Workspace,
        spans: Iterable[int],
        gradients: Stores,
        norm: float,
        scale: float = 1.0,
    ) -> list[Call]:
        scale *= clipping(self.clip_norm, norm)
        calls, groups = self._count(norm), self.param_groups
        for span in spans:
            calls += self._optimizer.update(workspace, groups, span, gradients[span], scale)
        return calls

    def _count(self, norm: float) -> list[Call]:
        state = self._session.state
        return [
            (setattr, state, "revision", state.revision + 1),
            (setattr, self, "step_count", self.step_count + 1),
            (setattr, self, "_last_norm", norm),
        ]

    def _forget_accumulated(self) -> list[Call]:
        return [
            (setattr, self, "_accumulated", None),
            (self._accumulated_spans.clear,),
            (self._session.state.staged.clear,),
        ]
