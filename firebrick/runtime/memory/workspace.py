"""The memory that a call works in. Clones borrow it for each call, so an idle one has none."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any

from firebrick.runtime import manifest
from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.execution.bound_program import BoundProgram, PagedProgram
from firebrick.runtime.execution.shapes import Recent
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.arena import SparseArena
from firebrick.runtime.memory.flat_kernels import FlatKernels, StagingArea
from firebrick.runtime.memory.ladder import Ladder, Plan
from firebrick.runtime.memory.tensor_updates import TensorUpdates
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.state.state import Loan
from firebrick.runtime.system.iree import Executor
from firebrick.runtime.system.threads import Helpers


def shape_of(plan: Plan) -> Hashable:
    """A key that is equal for plans that can use the same workspace."""
    rungs = plan.rungs._replace(lossiness=0)
    parts = plan.parts["gradients"], plan.parts["optimizer"]
    return rungs, plan.room[:2], plan.staging, parts, plan.sizes is None


class Workspace:
    """The arena, window, gradients and threads of one plan, with the programs bound to them."""

    def __init__(
        self, ladder: Ladder, plan: Plan, device: CpuDevice, executor: Executor, spill: Spill
    ) -> None:
        self.executor, self.rungs, self.written = executor, plan.rungs, ladder.written
        self.shape, self._size = shape_of(plan), plan.workspace_size
        self.device, self._ladder, self._spill = device, ladder, spill
        self._sparse = SparseArena(plan.room.scratch) if plan.sizes else None
        self._arena = self._sparse.memory if self._sparse else device.arena(plan.room.scratch)
        self._window = device.zeros(plan.room.window)
        self.admitted = Recent()  # the sizes of the calls whose memory `size` counts already
        self._outputs = 0  # the most bytes that one of them returns
        if self._sparse:
            self._size -= plan.parts["scratch"] + plan.parts["outputs"]
        self.poisons = False
        self.loan: Loan = threading.Lock()  # that of the latest call
        self.steps: dict[Hashable, Any] = {}  # what training has bound to this workspace
        self._bound_programs: dict[int, BoundProgram] = {}
        self._gradients: dict[int, Storage] = {}
        threads = ladder.update_threads if plan.staging else 0
        areas = [
            StagingArea.of(device, plan.staging, ladder.staged_operands) for _ in range(threads)
        ]
        # The caller works in one staging area, which leaves two helpers to read and write.
        self.helpers = Helpers(threads + 1) if plan.windows_gradients else None
        self.kernels = FlatKernels(ladder.manifest, device, executor, areas, self.helpers)
        self.tensor_updates = TensorUpdates(device.zeros(plan.parts["optimizer"]), executor)

    @property
    def size(self) -> int:
        """The most bytes that it holds. With a sparse arena, that is for the admitted calls."""
        return self._size + (self._sparse.held + self._outputs if self._sparse else 0)

    def admit(self, plan: Plan, spare: int) -> None:
        """Count the memory of the call that `plan` is sized for.

        What earlier calls have touched stays, as long as it takes no more than `spare` bytes.
        """
        assert self._sparse and plan.demand
        outputs, pages = plan.parts["outputs"], plan.demand.pages
        room = plan.parts["scratch"] + spare
        if not self._sparse.admit(pages, room - max(0, self._outputs - outputs)):
            self.release()
            self._sparse.admit(pages, room)
        self._outputs = max(self._outputs, outputs)
        self.admitted.keep(plan.sizes, True)

    def release(self) -> None:
        """Give back what calls have touched of a sparse arena."""
        if self._sparse:
            self.admitted.clear()
            self._sparse.release()
            self._outputs = 0

    @property
    def is_stale(self) -> bool:
        """Whether its gradients are in a spill file that a fork has made read-only."""
        return self.rungs.paged and not all(
            storage.is_writable for storage in self._gradients.values()
        )

    def bound_program(self, spec: manifest.Program) -> BoundProgram:
        if (bound_program := self._bound_programs.get(id(spec))) is None:
            window = self._ladder.window(spec, self.rungs)
            kind = self.device.paged_program if window else self.device.bound_program
            bound_program = kind(spec, self.rungs.schedule(spec), self._arena, self.executor)
            bound_program.poisons = self.poisons
            if window and self.helpers and isinstance(bound_program, PagedProgram):
                buckets = self._ladder.manifest["spans"]
                bound_program.page_through(window, self._window, buckets, self.helpers)
            self._bound_programs[id(spec)] = bound_program
        return bound_program

    def gradients(self, buckets: Iterable[int]) -> dict[int, Storage]:
        """The gradients' storages by bucket, after allocating those of `buckets` that it lacks."""
        for bucket in buckets:
            if bucket not in self._gradients:
                zeros = self._spill.zeros if self.rungs.paged else self.device.zeros
                self._gradients[bucket] = zeros(self._ladder.manifest["spans"][bucket]["size"])
        return self._gradients

    def close(self) -> None:
        """Free its memory now, since a traceback may keep the workspace itself alive."""
        if self.helpers:
            self.helpers.close()
        self.steps.clear()
        self._bound_programs.clear()
        self._gradients.clear()
        self.executor.forget()
        self._sparse = None
        del self._arena, self._window, self.kernels, self.tensor_updates
