"""The memory that a call works in. Clones take turns with it, so an idle clone has none."""

import threading
from collections.abc import Hashable, Iterable

from firebrick.runtime import manifest
from firebrick.runtime.devices.cpu import CpuDevice
from firebrick.runtime.execution.bound_program import BoundProgram, PagedProgram
from firebrick.runtime.execution.replay import Replay
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.flat_kernels import FlatKernels, StagingArea
from firebrick.runtime.memory.ladder import Ladder, Plan
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.state.state import Loan
from firebrick.runtime.system.iree import Executor
from firebrick.runtime.system.threads import Helpers


def shape_of(plan: Plan) -> Hashable:
    """Equal for plans that can use the same workspace."""
    return plan.rungs._replace(loss=0), plan.room[:2], plan.staging, plan.parts["gradients"]


class Workspace:
    def __init__(
        self, ladder: Ladder, plan: Plan, device: CpuDevice, executor: Executor, spill: Spill
    ) -> None:
        self.executor, self.rungs, self.written = executor, plan.rungs, ladder.written
        self.shape, self.size = shape_of(plan), plan.working
        self.device, self._ladder, self._spill = device, ladder, spill
        self._arena, self._window = device.zeros(plan.room.scratch), device.zeros(plan.room.window)
        self.loan: Loan = threading.Lock()  # the latest call's
        self.replays: dict[int, Replay] = {}  # each program's last step
        self._bound_programs: dict[int, BoundProgram] = {}
        self._gradients: dict[int, Storage] = {}
        threads = ladder.update_threads if plan.staging else 0
        stages = [StagingArea.of(device, plan.staging) for _ in range(threads)]
        # The caller takes one of the stages, which leaves two for reading and writing.
        self.helpers = (
            Helpers(threads + 1, device.attach_thread) if plan.windows_gradients else None
        )
        self.kernels = FlatKernels(ladder.manifest, device, executor, stages, self.helpers)

    @property
    def is_stale(self) -> bool:
        """A fork freezes the spill file."""
        return self.rungs.paged and not all(
            storage.is_writable for storage in self._gradients.values()
        )

    def bound_program(self, spec: manifest.Program) -> BoundProgram:
        if (bound_program := self._bound_programs.get(id(spec))) is None:
            window = self._ladder.window(spec, self.rungs)
            kind = self.device.paged_program if window else self.device.bound_program
            bound_program = kind(spec, self.rungs.schedule(spec), self._arena, self.executor)
            if window and self.helpers and isinstance(bound_program, PagedProgram):
                buckets = self._ladder.manifest["spans"]
                bound_program.page_through(window, self._window, buckets, self.helpers)
            self._bound_programs[id(spec)] = bound_program
        return bound_program

    def gradients(self, buckets: Iterable[int]) -> dict[int, Storage]:
        """With a store for each of these buckets, and perhaps for others."""
        for bucket in buckets:
            if bucket not in self._gradients:
                zeros = self._spill.zeros if self.rungs.paged else self.device.zeros
                self._gradients[bucket] = zeros(self._ladder.manifest["spans"][bucket]["size"])
        return self._gradients

    def close(self) -> None:
        """A traceback may still refer to it, so its memory is given up now."""
        if self.helpers:
            self.helpers.close()
        self.replays.clear()
        self._bound_programs.clear()
        self._gradients.clear()
        del self._arena, self._window, self.kernels
