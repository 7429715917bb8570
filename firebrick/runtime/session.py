"""What one model's entry points share: its state, its lock, and how a call gets its memory."""

import errno
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import MemoryLimitError, StateError
from firebrick.runtime.execution.bound_program import BoundProgram
from firebrick.runtime.execution.signatures import CallSizes
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.budget import Budget, as_limit
from firebrick.runtime.memory.ladder import CallMode
from firebrick.runtime.memory.placement import Placement
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.monitor import Monitor, atomic, exclusive, guard_forks
from firebrick.runtime.privacy.account import Account
from firebrick.runtime.state.edits import Edit
from firebrick.runtime.state.mapping import Mapping
from firebrick.runtime.state.state import State
from firebrick.runtime.system.interrupts import must_finish
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.system.platform import OS
from firebrick.runtime.system.platform.base import BeingWrittenError

T = TypeVar("T")

guard_forks()


class Session(Monitor):
    """Public methods enter it through `monitor.exclusive` or `monitor.atomic`."""

    def __init__(self, state: State, budget: Budget) -> None:
        self.state, self.budget = state, budget
        self.seed = self.counter = 0  # together they key a call's random draws
        self.edits = 0  # how often the state has been set from outside
        self.groups: dict[str, list[dict[str, Any]]] = {}  # each objective's param_groups
        self.account = Account()
        self.placement = Placement(state, budget, self.groups)
        self.closed = False
        self.is_torn = False  # an update has begun and not ended
        self._is_stranded = False  # on a GPU, in a forked child
        self._unverified: Mapping | None = None  # what the current run has read from a file
        super().__init__()
        # This also starts the thread for shielded work, while there is still memory for one.
        self.shielded(budget.join, state)

    def require_usable(self) -> None:
        if self.closed:
            raise StateError("This model is closed. Load its brick again.")
        if self.is_torn:
            self.budget.device.require_working()
            raise StateError(
                "A step failed after it had begun to update the weights, so they are part "
                "old and part new. Reload the model from its last saved brick or state."
            )
        if self._is_stranded:
            raise StateError(
                "This model is on a GPU, and CUDA does not work in a forked process. Start the "
                'process with multiprocessing\'s "spawn" method, and load the brick there.'
            )

    def after_fork(self) -> None:
        super().after_fork()
        self.state.catalogue.lock = threading.RLock()
        if self.budget.device.survives_fork:
            self.budget.after_fork()
        else:
            self._is_stranded = True

    def close(self) -> None:
        self.call(self.shielded, (self._close,), {}, even_if_unusable=True)

    def run(
        self,
        mode: CallMode,
        sizes: CallSizes | None,
        function: Callable[..., T],
        *arguments: Any,
        tokens: int = 0,
    ) -> T:
        """Call `function(workspace, ...)`, and again further down the ladder if memory runs out.

        `sizes` are those of the program that it runs, if any. It needs `tokens` of the cache.
        The workspace is lent for as long as `loan` is held, so no way out can fail to return it.
        """
        placement, former_limit = self.placement, None
        while True:
            try:
                with (loan := threading.Lock()):
                    workspace = placement.borrow(mode, sizes, loan, tokens)
                    if not workspace:
                        workspace = self.shielded(
                            placement.settle_and_borrow, mode, sizes, loan, tokens
                        )
                    if workspace.helpers:  # their locks are not safe from an interrupt
                        return self.shielded(self._guarded, workspace, function, arguments)
                    return self._guarded(workspace, function, arguments)
            except BeingWrittenError:
                self.shielded(self.budget.stop_mapping)
                continue
            except (MemoryError, OSError, RuntimeError) as error:
                if self.is_torn or not is_out_of_memory(error):
                    raise
                cause = str(error)
            # Outside the handler, whose traceback would keep the failed attempt's memory.
            former_limit = former_limit or self.budget.limit
            self.shielded(placement.lower_limit, mode, former_limit, cause)

    def execute(
        self,
        workspace: Workspace,
        spec: manifest.Program,
        arrays: Sequence[np.ndarray],
        counter: int = 0,
    ) -> BoundProgram:
        """Run a program that has no gradients."""
        bound_program = workspace.bound_program(spec)
        bound_program.fill(arrays, self.seed, counter)
        bound_program.run(self.state.storages)
        return bound_program

    def counting(self) -> DeferredCall:
        """The call that counts a run, so that the next one draws other random numbers."""
        return setattr, self, "counter", self.counter + 1

    def commit(self, bound_program: BoundProgram) -> list[DeferredCall]:
        """A new list of the calls that write a run's new buffer values into the state."""
        if not (writes := bound_program.spec["writes"]):
            return []
        return [*bound_program.commit({bucket: self.state.writable(bucket) for bucket in writes})]

    def change(self, workspace: Workspace, calls: list[DeferredCall]) -> None:
        """Make all of the calls that change the state. Should one fail, the model is torn."""
        if self._unverified:
            self._verify()
        must_finish()
        tearing, calls = (
            (setattr, self, "is_torn", True),
            [*calls, (setattr, self, "is_torn", False)],
        )
        if workspace.rungs.paged:  # copies come between its kernels
            workspace.executor.run([tearing, *calls])
        else:
            workspace.executor.change(tearing, calls)

    def edit(self) -> Edit:
        """Starts setting the state from outside. New values that do not fit are paged."""
        return self.call(self._edit, (), {})

    def _edit(self) -> Edit:
        budget, plan = self.budget, self.placement.plan
        self.edits += 1
        room = 0 if plan and plan.rungs.paged else budget.obtainable(budget.limit - budget.held())

        def allocate(size: int) -> Storage:
            nonlocal room
            room -= size
            return self.state.zeros(size, paged=room < 0)

        return Edit(self.state, allocate)

    def _guarded(self, workspace: Workspace, function: Callable[..., T], arguments: Any) -> T:
        if workspace.executor.uses_pool:
            function, arguments = OS.deferring_to_workers, (function, workspace, *arguments)
        else:
            arguments = (workspace, *arguments)
        self._unverified = mapping = self.placement.mapping
        if not mapping:
            return function(*arguments)
        result = mapping.leased(function, *arguments)
        self._verify()
        return result

    def _verify(self) -> None:
        """Raises if the mapped brick was overwritten during a run that held no lease on it."""
        if mapping := self._unverified:
            self._unverified = None
            mapping.verify()

    def _close(self) -> None:
        if not self.closed and not self._is_stranded:
            self.closed = True
            self.placement.mapping = self._unverified = None
            self.state.drop(self.state.storages)
            self.state.staged.clear()
            self.budget.leave(self.state)


class MemoryPlan:
    """How a model fits its memory limit. Get it from `model.memory`.

    It covers the kinds of call made so far, so serving does not pay for training. Before the first
    call, it covers all that can fit.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    @exclusive
    def rungs(self) -> list[str]:
        """The rungs of the ladder in use, cheapest first, such as ["recompute", "page"].

        With free sizes they are those of the latest call. Before the first they are those of the
        largest call, or of the smallest if the largest cannot fit.
        """
        return self._session.placement.preview().rungs.names

    @property
    @exclusive
    def planned_peak(self) -> int:
        """The most bytes that a call will need, with what clones hold, and without Python's own.

        With free sizes it is that of the largest call on `rungs`, or the limit if that is less.
        """
        return self._session.placement.peak()

    @property
    def limit(self) -> int:
        """The memory limit in bytes, which the model shares with its clones.

        Set it to a number or to text such as "500MB". Lowering it gives memory back at once.

        Raises:
            InputError: It is set to something that is not a positive size.
            MemoryLimitError: It is set lower than any rung can fit. The former limit stays.
        """
        return self._session.budget.limit

    @limit.setter
    @atomic
    def limit(self, limit: int | str) -> None:
        placement, budget = self._session.placement, self._session.budget
        with budget.lock:
            before = budget.limit
            budget.set_limit(as_limit(limit))
            try:
                if placement.modes:
                    placement.settle()
                else:
                    placement.preview()
            except BaseException:
                budget.set_limit(before)
                raise

    def __repr__(self) -> str:
        return (
            f"MemoryPlan(rungs={self.rungs}, planned_peak={self.planned_peak}, limit={self.limit})"
        )


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError):
        return "RESOURCE_EXHAUSTED" in str(error)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return not isinstance(error, MemoryLimitError)
