"""One model's place on the memory ladder: choosing its rungs, and moving its state to suit."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

from humanfriendly import format_size

from firebrick.runtime.errors import NO_THREADS, MemoryLimitError
from firebrick.runtime.format.encodings import EXACT
from firebrick.runtime.format.storage import Mapped, Resident
from firebrick.runtime.memory.budget import Budget
from firebrick.runtime.memory.ladder import LOSSY, CallMode, Plan, Rungs
from firebrick.runtime.memory.workspace import Workspace, shape_of
from firebrick.runtime.state.mapping import MAPPED_FROM, Mapping
from firebrick.runtime.state.state import Loan, State
from firebrick.runtime.system.interrupts import stop_if_interrupted

log = logging.getLogger(__name__)


class Placement:
    """Plans for the modes that the model has been called in, so serving never pays for training."""

    def __init__(self, state: State, budget: Budget, groups: dict[str, Any]) -> None:
        self.modes: frozenset[CallMode] = frozenset()
        self.plan: Plan | None = None
        self.mapping: Mapping | None = None
        self._shape: Hashable = None
        self._settled_at: tuple[int, int] | None = None
        self._state, self._budget, self._groups = state, budget, groups

    def preview(self) -> Plan:
        """The plan that the next call would take, with the clones paged out if need be."""
        with self._budget.lock:
            ladder, limit = self._budget.ladder, self._budget.limit
            modes = self.modes or ladder.hardest(self._plans_alone, limit)
            with contextlib.suppress(MemoryLimitError):
                return ladder.choose(modes, self._preferred_plans, limit)
            return ladder.choose(modes, self._plans_alone, limit)

    def borrow(self, mode: CallMode, loan: Loan) -> Workspace | None:
        """The fast path: an idle workspace if the plan still holds, and otherwise None."""
        with self._budget.lock:
            return self._budget.lend(self._shape, self._state, loan) if self._holds(mode) else None

    def settle_and_borrow(self, mode: CallMode, loan: Loan) -> Workspace:
        with self._budget.lock:
            if not self._holds(mode):
                self.settle(mode)
            assert self.plan
            return self._budget.make_or_await(self.plan, self._state, loan)

    def settle(self, mode: CallMode | None = None) -> None:
        """Choose a plan that covers `mode` too, and move the state to suit it.

        The caller holds the budget's lock.
        """
        budget, state = self._budget, self._state
        self._settled_at = self.mapping = None
        modes, plan = self._fit(mode)
        self._announce(plan, modes)
        if plan.reserved != state.reserved:
            state.reserved = plan.reserved
            budget.generation += 1
        budget.trim(budget.limit - plan.peak if len(budget.members) > 1 else 0, plan)
        self.plan, self.modes, self._shape = plan, modes, shape_of(plan)
        self._move(plan)
        self._settled_at = budget.generation, state.generation

    def lower_limit(self, mode: CallMode, former: int, cause: str) -> None:
        """After an allocation has failed, lower the limit to force a smaller plan.

        If there is no smaller plan, restore the `former` limit and raise MemoryLimitError.
        """
        budget = self._budget
        with budget.lock:
            budget.trim()
            failed = self.plan.peak if self.plan else budget.limit
            real = budget.held() + budget.obtainable(failed)
            least = min(self._plans_alone(frozenset([mode])), key=lambda plan: plan.peak)
            if least.peak < failed:
                budget.set_limit(max(least.peak, min(real, failed - 1)))
                return
            budget.set_limit(former)
            if cause == NO_THREADS and real >= least.peak:
                raise MemoryLimitError(cause, least.peak, real)
            raise budget.ladder.limit_error([mode], least, min(real, least.peak - 1), is_found=True)

    def _holds(self, mode: CallMode) -> bool:
        now = self._budget.generation, self._state.generation
        return now == self._settled_at and mode in self.modes

    def _fit(self, mode: CallMode | None) -> tuple[frozenset[CallMode], Plan]:
        """Choose the modes to plan for, and their plan.

        Before it takes a last resort, it tries paging out the clones, and then planning for `mode`
        alone.
        """
        budget = self._budget
        together = self.modes | {mode} if mode else self.modes
        fewer = dict.fromkeys([together, frozenset([mode]) if mode else together])
        for plans, modes in itertools.product([self._preferred_plans, self._plans], fewer):
            for may_evict in (True, False):
                try:
                    return modes, budget.ladder.choose(modes, plans, budget.limit)
                except MemoryLimitError as error:
                    failure = error
                alone = min(plan.peak - plan.parts["clones"] for plan in plans(modes))
                if may_evict and alone <= budget.limit:
                    budget.page_out_others(self._state)
        raise failure

    def _preferred_plans(self, modes: frozenset[CallMode]) -> Iterator[Plan]:
        is_last_resort = self._budget.ladder.is_last_resort
        return (plan for plan in self._plans(modes) if not is_last_resort(plan.rungs))

    def _plans_alone(self, modes: frozenset[CallMode]) -> Iterator[Plan]:
        """The plans as they would be with the clones paged out."""
        return (plan.beside(clones=0) for plan in self._plans(modes))

    def _plans(self, modes: frozenset[CallMode]) -> Iterator[Plan]:
        """The ladder's plans, each with what else is in memory and has to stay there."""
        storages = self._state.storages
        theirs, reserved = self._budget.others(self._state)
        encodings = {storage.encoding for storage in self._state.moments().values()}
        for plan in self._budget.ladder.plans(modes, self._groups, encodings):
            unplanned = (
                () if plan.rungs.paged else storages.keys() - plan.reads - plan.reserved.keys()
            )
            shared = {storages[bucket] for bucket in plan.reads - plan.reserved.keys()}
            idle = {storages[key] for key in unplanned} - theirs
            yield plan.beside(
                unused=sum(storage.resident_size for storage in idle),
                clones=reserved + sum(storage.resident_size for storage in theirs - shared),
            )

    def _move(self, plan: Plan) -> None:
        """Page out what the plan does not keep in memory, then map or copy in what it does."""
        state = self._state
        for key in list(state.storages):
            if plan.rungs.paged and key not in plan.reads:
                if len(state.storages[key].holders) == 1 or not state.storages[key].is_writable:
                    self._budget.page_out(state, key)
            elif key in plan.reserved and state.storages[key].resident_size > plan.reserved[key]:
                # Converting a moment now makes the room that the gradients are about to take.
                state.writable(key, encoding=plan.rungs.encoding)
        read = [state.storages[bucket] for bucket in plan.reads - plan.reserved.keys()]
        mapped = [storage for storage in read if isinstance(storage, Mapped)]
        if not self._budget.may_map or sum(storage.size for storage in mapped) < MAPPED_FROM:
            mapped = []
        self.mapping, in_place = Mapping(mapped) if mapped else None, set(mapped)
        for bucket in plan.reads:
            stop_if_interrupted()
            storage = state.storages[bucket]
            if storage in in_place or (isinstance(storage, Resident) and storage.is_writable):
                continue
            if bucket in plan.reserved:
                state.writable(bucket)
            else:
                self._budget.page_in(state, bucket)

    def _announce(self, plan: Plan, modes: frozenset[CallMode]) -> None:
        """Log a change of rungs, and warn the first time that the moments are rounded."""
        budget, encoding = self._budget, plan.rungs.encoding
        if encoding != EXACT and encoding not in budget.warned and any(mode.kind for mode in modes):
            if all(storage.encoding != encoding for storage in self._state.moments().values()):
                warnings.warn(
                    f"The {LOSSY[encoding]} rung keeps the optimizer's moments in {encoding}, "
                    "as lossy=True or rungs= allows. That changes results slightly.",
                    stacklevel=2,
                )
            budget.warned.add(encoding)
        if plan.rungs != (before := self.plan.rungs if self.plan else Rungs()):
            log.log(
                logging.WARNING if self.plan and plan.rungs > before else logging.INFO,
                "Memory: stepping %s to %s, which needs %s of the limit of %s.",
                "down" if plan.rungs > before else "up",
                " + ".join(plan.rungs.names) or "no rungs",
                format_size(plan.peak),
                format_size(budget.limit),
            )
