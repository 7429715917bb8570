"""The memory limit that a model and its clones share, and the workspaces that they borrow."""

import contextlib
import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

import numpy as np
from humanfriendly import InvalidSize, parse_size

from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.errors import InputError
from firebrick.runtime.execution.signatures import CallSizes
from firebrick.runtime.format.storage import Mapped, Resident, Storage
from firebrick.runtime.memory.ladder import Ladder, Plan
from firebrick.runtime.memory.workspace import Workspace, shape_of
from firebrick.runtime.state.growing import Folded, Growing
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.state.state import Key, Loan, State
from firebrick.runtime.system.interrupts import stop_if_interrupted
from firebrick.runtime.system.iree import Executor

_PATIENCE = 0.05  # seconds that a waiting call takes to notice an interrupt
_MARGIN = 64 << 20  # of what can be allocated, left to Python, IREE and thread stacks


def as_limit(limit: Any) -> int:
    """A limit in bytes, from a number or from text such as "2GB" or "512 MiB"."""
    with contextlib.suppress(InvalidSize, ValueError, OverflowError):
        is_number = isinstance(limit, int | float | np.number) and not isinstance(limit, bool)
        if (size := parse_size(limit) if isinstance(limit, str) else is_number and int(limit)) > 0:
            return size
    raise InputError(f'The memory limit is {limit!r}; give a number of bytes, or text like "2GB".')


class Budget:
    """The limit that a model and its clones share. Their states are its `members`.

    Whoever plans or borrows holds `lock`, even while waiting, so that later calls queue up. A call
    that has borrowed a workspace never needs `lock` before it ends, so this cannot deadlock.
    """

    def __init__(
        self, ladder: Ladder, limit: int, spill: Spill, device: CpuDevice, threads: int
    ) -> None:
        self.ladder, self.limit, self.spill, self.threads = ladder, limit, spill, threads
        self.lock = threading.RLock()
        self.members: WeakSet[State] = WeakSet()
        # Advances when the limit or a reservation changes, so that every member plans again.
        self.generation = 0
        self.warned: set[str] = set()  # the lossy encodings that have been announced
        self.device = device
        # Plans then count what a call touches of the arena, and not all of it.
        self.plans_by_size = self.may_plan_by_size = (
            ladder.has_free_sizes and device.pages_on_demand
        )
        self.may_map = True  # kernels may read the brick in place
        self.poisons = False  # see `BoundProgram.poisons`
        self.executors: list[Executor] = []  # idle ones, for the next workspace
        self._workspaces: list[Workspace] = []
        self._parents_executors: list[Executor] = []

    def set_limit(self, limit: int) -> None:
        with self.lock:
            self.limit = limit
            self.generation += 1

    def stop_mapping(self) -> None:
        with self.lock:
            self.may_map = False
            self.generation += 1

    def after_fork(self) -> None:
        """Drop the workspaces in a child, which has none of their threads."""
        self.lock = threading.RLock()
        self.spill.after_fork()
        self.generation += 1
        # Destroying an executor could wait forever for its pool's threads, so they are kept.
        self._parents_executors += self.executors + [each.executor for each in self._workspaces]
        for workspace in self._workspaces:
            if not workspace.loan.locked():
                workspace.close()
        self.executors, self._workspaces = [], []

    def join(self, state: State) -> None:
        with self.lock:
            self.members.add(state)

    def leave(self, state: State) -> None:
        with self.lock:
            self.members.discard(state)
            self.generation += bool(state.reserved)
            if not self.members:
                self.trim()

    def others(self, state: State) -> tuple[set[Storage], int]:
        """The resident storages of the other members, and the bytes that they have reserved."""
        storages: set[Storage] = set()
        reserved = 0
        for member in self.members:
            if member is not state:
                own = member.storages.copy()
                storages.update(map(own.__getitem__, own.keys() - member.reserved.keys()))
                reserved += sum(member.reserved.values())
        return {storage for storage in storages if storage.resident_size}, reserved

    def held(self) -> int:
        """The bytes in memory now."""
        with self.lock:
            storages = {
                storage for member in self.members for storage in member.storages.copy().values()
            }
            working = sum(workspace.size for workspace in self._workspaces)
        return working + sum(storage.resident_size for storage in storages)

    def obtainable(self, most: int) -> int:
        """How much more the process can really get, which `ulimit` may put below the limit."""
        return max(0, self.device.allocatable(most + _MARGIN) - _MARGIN)

    def lend(
        self, shape: Hashable, state: State, loan: Loan, sizes: CallSizes | None = None
    ) -> Workspace | None:
        """Lend an idle workspace of that shape for as long as `loan` is held, if there is one.

        With `sizes`, it must be one that has admitted such a call.
        """
        for workspace in self._workspaces:
            if sizes and sizes not in workspace.admitted:
                continue
            if workspace.shape == shape and not workspace.loan.locked() and not workspace.is_stale:
                workspace.loan = state.loan = loan
                return workspace
        return None

    def make_or_await(self, plan: Plan, state: State, loan: Loan) -> Workspace:
        """Lend a workspace, making one if it fits and otherwise waiting for one.

        A plan counts one workspace, so clones' calls overlap only while the limit has room for
        more.
        """
        while not (workspace := self.lend(shape_of(plan), state, loan)):
            busy = [each for each in self._workspaces if each.loan.locked()]
            headroom = self.limit - plan.peak - sum(each.size for each in busy)
            if headroom < 0 and busy:
                _await_return(busy[0].loan)
                continue
            self.trim(headroom if len(self.members) > 1 else 0)
            executor = (
                self.executors.pop() if self.executors else self.device.executor(self.threads)
            )
            self._workspaces.append(Workspace(self.ladder, plan, self.device, executor, self.spill))
            self._workspaces[-1].poisons = self.poisons
        if plan.sizes:
            self._admit(workspace, plan)
        return workspace

    def make_room(self, plan: Plan) -> None:
        """Give back what idle workspaces hold beyond the room that a new plan leaves them."""
        spare = self.limit - plan.peak
        self.trim(spare if len(self.members) > 1 else 0, plan)
        is_over = sum(each.size for each in self._workspaces) > plan.workspace_size + spare
        for workspace in self._workspaces:
            workspace.admitted.clear()
            if is_over and not workspace.loan.locked():
                workspace.release()

    def _admit(self, workspace: Workspace, plan: Plan) -> None:
        """Let a lent workspace grow for a call, once the other workspaces leave room for it."""
        while True:
            others = [each for each in self._workspaces if each is not workspace]
            busy = [each for each in others if each.loan.locked()]
            spare = self.limit - plan.peak - sum(each.size for each in others)
            if spare >= 0 or not others:
                return workspace.admit(plan, max(spare, 0))
            if len(busy) == len(others):
                _await_return(busy[0].loan)
            else:
                self.trim(self.limit - plan.peak - sum(each.size for each in busy))

    def trim(self, headroom: int = 0, plan: Plan | None = None) -> None:
        """Close the idle workspaces that do not fit in `headroom`, but keep one for `plan`."""
        idle = [each for each in self._workspaces if not each.loan.locked()]
        suitable = [each for each in idle if plan and each.shape == shape_of(plan)][:1]
        for workspace in [each for each in reversed(idle) if each not in suitable]:
            if workspace.is_stale or (headroom := headroom - workspace.size) < 0:
                self._workspaces.remove(workspace)
                self.executors[:] = [workspace.executor]
                workspace.close()

    def page_out_others(self, state: State) -> None:
        """Move what the other members hold to the spill file, once their calls have ended."""
        others = [member for member in self.members if member is not state]
        for member in others:
            _await_return(member.loan)
        self.generation += 1
        for member in others:
            for key in list(member.storages):
                self.page_out(member, key)
            member.reserved = {}

    def page_in(self, member: State, bucket: int) -> None:
        """Bring a bucket into memory, to be read.

        Idle members that shared a read-only storage go on to share its copy.
        """
        old = member.storages[bucket]
        new = member.writable(bucket)
        for holder in () if old.is_writable else member.sharers(old):
            if holder in self.members and not holder.loan.locked():
                holder.exchange(old, new)

    def page_out(self, member: State, key: Key) -> None:
        """Take a storage out of memory, for every state that shares it."""
        stop_if_interrupted()
        if isinstance(storage := member.storages.get(key), Mapped):
            storage.release()
        elif storage and key in self.ladder.packed:
            for holder in member.sharers(storage):
                holder.drop([key])
        elif isinstance(storage, Resident) and storage.size:
            spilled: Storage
            if isinstance(storage, Growing):
                spilled = Folded(member.layout(key), storage, self.spill)
            else:
                spilled = self.spill.zeros(storage.size)
                storage.copy_to(spilled)
            for holder in member.sharers(storage):
                holder.exchange(storage, spilled)


def _await_return(loan: Loan) -> None:
    while not loan.acquire(timeout=_PATIENCE):
        stop_if_interrupted()
    loan.release()
