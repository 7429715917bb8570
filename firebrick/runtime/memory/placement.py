"""One model's place on the memory ladder: choosing its rungs, and moving its state to suit."""

import itertools
import logging
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from humanfriendly import format_size

from firebrick.runtime.errors import NO_THREADS, MemoryLimitError
from firebrick.runtime.execution.shapes import Recent
from firebrick.runtime.execution.signatures import CallSizes
from firebrick.runtime.format.encodings import EXACT
from firebrick.runtime.format.storage import Mapped, Resident
from firebrick.runtime.memory.budget import Budget
from firebrick.runtime.memory.ladder import LOSSY, CallMode, Plan, Plans, Rungs
from firebrick.runtime.memory.workspace import Workspace, shape_of
from firebrick.runtime.state.growing import Growing, planned_tokens
from firebrick.runtime.state.mapping import MAPPED_FROM, Mapping
from firebrick.runtime.state.packed import borrow_packed, pack
from firebrick.runtime.state.state import Loan, State
from firebrick.runtime.system.interrupts import stop_if_interrupted

log = logging.getLogger(__name__)

Sizing = Callable[[Plan, frozenset[CallMode]], Plan]
"""From the plan that some modes have at the bound, to the one for the call that is in mind."""


class Placement:
    """Plans for the modes that the model has been called in, so serving never pays for training.

    Where the budget plans by size, the rungs are the fastest that fit the latest call.
    """

    def __init__(self, state: State, budget: Budget, groups: dict[str, Any]) -> None:
        self.modes: frozenset[CallMode] = frozenset()
        self.plan: Plan | None = None
        self.mapping: Mapping | None = None
        self._shape: Hashable = None
        self._faster: list[Plan] = []  # those that did not fit when `plan` was chosen
        self._taken = {Rungs()}
        self._ranks = Recent()
        self._settled_at: tuple[int, int] | None = None
        self._state, self._budget, self._groups = state, budget, groups

    @property
    def rungs(self) -> Rungs:
        """Those of the latest call. A workspace's own do not say how the moments are rounded."""
        return self.plan.rungs if self.plan else Rungs()

    @property
    def _tokens(self) -> int:
        return self.plan.tokens if self.plan else 0

    def preview(self) -> Plan:
        """The plan that the next call would take, with the clones paged out if need be.

        That call is taken to be like the latest, or at first the largest. If it would not fit, it
        is taken to be the smallest.
        """
        with self._budget.lock:
            ladder, limit = self._budget.ladder, self._budget.limit
            for sizing in self._usual_sizings():
                plans = partial(self._plans, sizing, self._tokens)
                modes = self.modes or ladder.hardest(partial(_alone, plans), limit)
                for choice in (self._preferred, _alone):
                    try:
                        return ladder.choose(modes, partial(choice, plans), limit)
                    except MemoryLimitError as error:
                        failure = error
            raise failure

    def peak(self) -> int:
        """The most that calls of any size can hold on the rungs of `preview`."""
        with self._budget.lock:
            plan = self.preview()
            return min(max(plan.peak, plan.peak_at_bound), self._budget.limit)

    def rank(self, mode: CallMode, sizes: CallSizes, tokens: int = 0) -> float:
        """How many plans are too large for such a call: 0 if it runs on the top rung."""
        budget = self._budget
        if not budget.plans_by_size:
            return 0
        key = mode, sizes, planned_tokens(tokens), self.modes, budget.generation
        if (rank := self._ranks.get(key)) is None:
            with budget.lock:
                at_sizes = partial(self._plans, self._at(sizes), key[2])
                # As in `_fit`, the other modes are given up if no plan covers them too.
                choices = self.modes | {mode}, frozenset([mode])
                every = (plan for modes in choices for plan in _alone(at_sizes, modes))
                plans = (plan for plan in every if plan.rungs.unpacked)
                fitting = (n for n, plan in enumerate(plans) if plan.peak <= budget.limit)
                self._ranks.keep(key, rank := next(fitting, math.inf))
        return rank

    def borrow(
        self, mode: CallMode, sizes: CallSizes | None, loan: Loan, tokens: int
    ) -> Workspace | None:
        """The fast path: an idle workspace if the plan still holds, and otherwise None."""
        budget = self._budget
        with budget.lock:
            if not self._holds(mode, tokens):
                return None
            return budget.lend(
                self._shape, self._state, loan, sizes if budget.plans_by_size else None
            )

    def settle_and_borrow(
        self, mode: CallMode, sizes: CallSizes | None, loan: Loan, tokens: int
    ) -> Workspace:
        with self._budget.lock:
            if not self._holds(mode, tokens) or not self._resize(sizes):
                self.settle(mode, sizes, planned_tokens(tokens))
            assert self.plan
            workspace = self._budget.make_or_await(self.plan, self._state, loan)
            if missing := sorted(self.plan.reads - self._state.storages.keys()):
                pack(self._state, missing, workspace.executor)
                self._settled_at = self._budget.generation, self._state.generation
            return workspace

    def settle(
        self, mode: CallMode | None = None, sizes: CallSizes | None = None, tokens: int = 0
    ) -> None:
        """Choose a plan that covers `mode` too, and move the state to suit it.

        `sizes` are those of the call, if it runs a program, and `tokens` the room that it needs in
        the cache. The caller holds the budget's lock.
        """
        budget, state = self._budget, self._state
        self._settled_at = self.mapping = None
        borrow_packed(state, budget.members)
        modes, plan = self._fit(mode, sizes, tokens)
        plan = self._beside_cache(plan)
        self._announce(plan, modes)
        if plan.reserved != state.reserved:
            state.reserved = plan.reserved
            budget.generation += 1
        budget.make_room(plan)
        self.plan, self.modes, self._shape = plan, modes, shape_of(plan)
        self._move(plan)
        if plan.sizes:
            plans = self._plans(_at_bound, tokens, modes)
            faster = itertools.takewhile(lambda each: each.rungs != plan.rungs, plans)
            # Packing again and again, as sizes come and go, would cost more than it saves.
            self._faster = [each for each in faster if each.rungs.unpacked]
        if plan.reads <= state.storages.keys():
            self._settled_at = budget.generation, state.generation

    def lower_limit(self, mode: CallMode, former: int, cause: str) -> None:
        """After an allocation has failed, lower the limit to force a smaller plan.

        What has run out is address space, or memory that is promised whether it is touched or not.
        So plans count the whole arena from now on. If there is no smaller plan, restore the
        `former` limit and raise MemoryLimitError.
        """
        budget = self._budget
        with budget.lock:
            budget.trim()
            failed = self.plan.peak_at_bound if self.plan else budget.limit
            real = budget.held() + budget.obtainable(failed)
            plans = _alone(partial(self._plans, _at_bound, self._tokens), frozenset([mode]))
            least = min(plans, key=lambda plan: plan.peak)
            if least.peak < failed and least.peak <= budget.limit:
                budget.plans_by_size = False
                budget.set_limit(max(least.peak, min(real, failed - 1, budget.limit)))
                return
            budget.plans_by_size = budget.may_plan_by_size
            budget.set_limit(former)
            if cause == NO_THREADS and real >= least.peak:
                raise MemoryLimitError(cause, least.peak, real)
            raise budget.ladder.limit_error([mode], least, min(real, least.peak - 1), is_found=True)

    def _holds(self, mode: CallMode, tokens: int) -> bool:
        now, plan = (self._budget.generation, self._state.generation), self.plan
        if not plan or now != self._settled_at or mode not in self.modes or tokens > plan.tokens:
            return False
        # With a shorter cache, faster rungs may fit.
        return not plan.tokens or not plan.rungs.names or planned_tokens(tokens) == plan.tokens

    def _own_cache(self) -> Growing | None:
        """The growing bucket, if it is in memory and no clone shares it."""
        index = self._budget.ladder.growing
        storage = None if index is None else self._state.storages.get(index)
        return storage if isinstance(storage, Growing) and len(storage.holders) == 1 else None

    def _beside_cache(self, plan: Plan) -> Plan:
        """Trims the cache to the plan. One that the call does not use stays only if it fits."""
        if not (cache := self._own_cache()):
            return plan
        cache.trim(plan.tokens)
        if plan.tokens:
            return plan
        if plan.peak + (size := cache.resident_size) <= self._budget.limit:
            return plan.beside(unused=plan.parts["unused"] + size)
        self._budget.page_out(self._state, self._budget.ladder.growing or 0)
        return plan

    def _resize(self, sizes: CallSizes | None) -> bool:
        """Keep the rungs for a call of these sizes, if they are the fastest that fit it."""
        ladder, limit = self._budget.ladder, self._budget.limit
        if not (sizes and self.plan and self.plan.sizes):
            return True
        plan = ladder.sized(self.plan, sizes)
        if plan.peak > limit or any(ladder.sized(x, sizes).peak <= limit for x in self._faster):
            return False
        self.plan = plan
        return True

    def _at(self, sizes: CallSizes) -> Sizing:
        return lambda plan, _: self._budget.ladder.sized(plan, sizes)

    def _usual_sizings(self) -> list[Sizing]:
        if not self._budget.plans_by_size:
            return [_at_bound]
        latest = self.plan and self.plan.sizes
        return [self._at(latest) if latest else _at_bound, self._budget.ladder.smallest]

    def _fit(
        self, mode: CallMode | None, sizes: CallSizes | None, tokens: int
    ) -> tuple[frozenset[CallMode], Plan]:
        """Choose the modes to plan for, and their plan.

        Before it takes a last resort, it tries paging out the clones, and then planning for `mode`
        alone.
        """
        budget = self._budget
        together = self.modes | {mode} if mode else self.modes
        fewer = dict.fromkeys([together, frozenset([mode]) if mode else together])
        sizings = self._usual_sizings()
        if budget.plans_by_size:
            sizings = [self._at(sizes)] if sizes else [x for x in sizings if x is not _at_bound]
        for sizing, is_preferred, modes in itertools.product(sizings, (True, False), fewer):
            every = partial(self._plans, sizing, tokens)
            plans = partial(self._preferred, every) if is_preferred else every
            for may_evict in (True, False):
                try:
                    return modes, budget.ladder.choose(modes, plans, budget.limit)
                except MemoryLimitError as error:
                    failure = error
                alone = min(plan.peak - plan.parts["clones"] for plan in plans(modes))
                if may_evict and alone <= budget.limit:
                    budget.page_out_others(self._state)
        raise failure

    def _preferred(self, plans: Plans, modes: frozenset[CallMode]) -> Iterator[Plan]:
        is_last_resort = self._budget.ladder.is_last_resort
        return (plan for plan in plans(modes) if not is_last_resort(plan.rungs))

    def _plans(self, sizing: Sizing, tokens: int, modes: frozenset[CallMode]) -> Iterator[Plan]:
        """The ladder's plans, each with what else is in memory and has to stay there."""
        storages = self._state.storages
        theirs, reserved = self._budget.others(self._state)
        encodings = {storage.encoding for storage in self._state.moments().values()}
        ladder = self._budget.ladder
        for each in ladder.plans(modes, self._groups, encodings):
            plan = ladder.with_cache(each, tokens)
            unplanned = (
                () if plan.rungs.paged else storages.keys() - plan.reads - plan.reserved.keys()
            )
            shared = {storages.get(bucket) for bucket in plan.reads - plan.reserved.keys()}
            freed = {*ladder.packed, *self._replaced(plan)}
            idle = {storages[key] for key in unplanned if key not in freed} - theirs
            idle -= {self._own_cache()}
            yield sizing(plan, modes).beside(
                unused=sum(storage.resident_size for storage in idle),
                clones=reserved + sum(storage.resident_size for storage in theirs - shared),
            )

    def _move(self, plan: Plan) -> None:
        """Page out what the plan does not keep in memory, then map or copy in what it does."""
        state, packed = self._state, self._budget.ladder.packed.keys()
        if unwanted := (packed & state.storages.keys()) - plan.reads:
            state.drop(unwanted)
        for bucket in self._replaced(plan):
            self._budget.page_out(state, bucket)
        for key in list(state.storages):
            if plan.rungs.paged and key not in plan.reads:
                if len(state.storages[key].holders) == 1 or not state.storages[key].is_writable:
                    self._budget.page_out(state, key)
            elif (
                isinstance(key, tuple)
                and key in plan.reserved
                and state.storages[key].resident_size > plan.reserved[key]
            ):
                # Converting a moment now makes the room that the gradients are about to take.
                state.writable(key, encoding=plan.rungs.encoding)
        read = [state.storages[bucket] for bucket in plan.reads - plan.reserved.keys() - packed]
        mapped = [storage for storage in read if isinstance(storage, Mapped)]
        if not self._budget.may_map or sum(storage.size for storage in mapped) < MAPPED_FROM:
            mapped = []
        self.mapping, in_place = Mapping(mapped) if mapped else None, set(mapped)
        for bucket in plan.reads - packed:
            stop_if_interrupted()
            storage = state.storages[bucket]
            if storage in in_place or (isinstance(storage, Resident) and storage.is_writable):
                continue
            if bucket in plan.reserved:
                state.writable(bucket)
            else:
                self._budget.page_in(state, bucket)

    def _replaced(self, plan: Plan) -> set[int]:
        """The mapped buckets that the plan's packed ones stand in for."""
        packed, storages = self._budget.ladder.packed, self._state.storages
        sources = {each for n in plan.reads & packed.keys() for each in packed[n]["sources"]}
        return {each for each in sources if isinstance(storages[each], Mapped)}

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
        if plan.rungs.names != (before := self.rungs).names or plan.rungs.level != before.level:
            # Batches of changing size go up and down all the time, which is news only once.
            is_news = self.plan and not (plan.sizes and plan.rungs in self._taken)
            self._taken.add(plan.rungs)
            log.log(
                logging.WARNING if is_news and plan.rungs > before else logging.INFO,
                "Memory: stepping %s to %s, which needs %s of the limit of %s.",
                "down" if plan.rungs > before else "up",
                " + ".join(plan.rungs.names) or "no rungs",
                format_size(plan.peak),
                format_size(budget.limit),
            )


def _at_bound(plan: Plan, modes: frozenset[CallMode]) -> Plan:
    return plan


def _alone(plans: Plans, modes: frozenset[CallMode]) -> Iterator[Plan]:
    """The plans as they would be with the clones paged out."""
    return (plan.beside(clones=0) for plan in plans(modes))
