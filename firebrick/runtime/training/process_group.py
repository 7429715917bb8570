"""The ranks that train one model. This is the only file of the runtime that talks to MPI."""

import atexit
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from firebrick.runtime.errors import InputError, RankError
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.system.platform import OS
from firebrick.runtime.training.sync_points import SyncPoint

_REPORT_LENGTH = 4
_KEY = MPI.Comm.Create_keyval()
_working: list["ProcessGroup"] = []


class ProcessGroup:
    """Ranks meet before they move any tensor, so none waits for one that has failed or left."""

    def __init__(self, communicator: Any) -> None:
        self._communicator = own = communicator.Dup()
        self.rank, self.size = own.rank, own.size
        self._report, self._reports = np.zeros(_REPORT_LENGTH), np.zeros((own.size, _REPORT_LENGTH))
        machine = own.Split_type(MPI.COMM_TYPE_SHARED)
        cores = set(OS.cores())
        self.local_rank, self.on_this_machine = machine.rank, machine.size
        self.on_these_cores = sum(bool(cores & theirs) for theirs in machine.allgather(cores))
        machine.Free()
        _working.append(self)

    @staticmethod
    def of(communicator: Any) -> "ProcessGroup":
        """Models share one group, as each takes a communicator and MPI has only so many."""
        if not isinstance(communicator, MPI.Intracomm) or communicator == MPI.COMM_NULL:
            raise InputError(
                f"communicator is {communicator!r}; give one of mpi4py's, such as MPI.COMM_WORLD."
            )
        if (process_group := communicator.Get_attr(_KEY)) is None:
            process_group = ProcessGroup(communicator)
            communicator.Set_attr(_KEY, process_group)
        return process_group  # type: ignore[return-value]

    def meet(self, point: SyncPoint, *values: float) -> list[list[float]]:
        """Waits for all ranks, and returns a list of every rank's for each of `values`.

        Raises RankError if another rank has failed, has exited, or is at a different point.
        """
        if self not in _working:
            raise RankError("A rank has left this job, so it cannot go on. Start it again.")
        self.post(point, values).Wait()
        points, *columns = self._reports.T.tolist()
        if SyncPoint.EXITING in points:
            _working.remove(self)
            raise RankError(f"Rank {points.index(SyncPoint.EXITING)} exited while others train on.")
        if point != SyncPoint.FAILING and points.count(point) < self.size:
            if SyncPoint.FAILING in points:
                raise RankError(
                    f"Rank {points.index(SyncPoint.FAILING)} raised an error in this call."
                )
            doing = ", ".join(
                f"{n} is {SyncPoint(int(s)).name.lower()}" for n, s in enumerate(points)
            )
            raise RankError(f"Every rank must make the same training calls, but rank {doing}.")
        return columns[: len(values)]

    @contextmanager
    def before_meeting(self) -> Iterator[None]:
        """An error in here is raised here, and as a RankError on the other ranks."""
        try:
            yield
        except RankError:  # every rank has it already
            raise
        except Exception:
            self.meet(SyncPoint.FAILING)
            raise

    def add_up(self, storage: Storage, dtype: np.dtype) -> None:
        with self._moving():
            for piece in storage.changing():
                self._communicator.Allreduce(MPI.IN_PLACE, piece.view(dtype))

    def broadcast(self, storage: Storage) -> None:
        with self._moving():
            for piece in storage.changing():
                self._communicator.Bcast(piece)

    @contextmanager
    def _moving(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            abort_at_exit(1)  # the others wait inside MPI, where no meeting reaches them
            raise

    def post(self, point: SyncPoint, values: tuple[float, ...] = ()) -> Any:
        """Starts a meeting without waiting for it. Returns MPI's request."""
        self._report[: 1 + len(values)] = point, *values
        return self._communicator.Iallgather(self._report, self._reports)


def abort_at_exit(status: int) -> None:
    """End the whole job when this process ends. MPI would otherwise wait for the other ranks."""
    _working.clear()
    set_abort_status(status)


@atexit.register
def _leave() -> None:
    if MPI.Is_finalized() or all(process_group.size == 1 for process_group in _working):
        return
    if hasattr(sys, "last_value"):  # an exception that nothing caught
        abort_at_exit(1)
    else:
        MPI.Request.Waitall([process_group.post(SyncPoint.EXITING) for process_group in _working])
