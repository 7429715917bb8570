"""The processes that run one `firebrick train`: just this one, or those that mpirun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any

from firebrick.runtime.errors import InputError, needs_mpi_extra
from firebrick.runtime.training.sync_points import SyncPoint
from firebrick.tools.cli.output import Status

# How Open MPI, MPICH and its kin, and Slurm tell a process the number of ranks.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Job:
    rank, size = 0, 1
    communicator: Any = None

    def gather(self, value: float) -> list[float]:
        """Every rank's `value`, in order of rank."""
        return [value]


class _MpiJob(Job):
    def __init__(self, launched: int) -> None:
        with needs_mpi_extra(f"Training on {launched} ranks"):
            from firebrick.runtime.training import process_group

        self._module, self.communicator = process_group, process_group.MPI.COMM_WORLD
        self.rank, self.size = self.communicator.rank, self.communicator.size
        if self.size != launched:
            raise InputError(
                f"{launched} processes were started, but MPI has joined {self.size}. Use the "
                "mpirun of the MPI library that mpi4py loads, or give srun its --mpi option. "
                "To train each process on its own, pass --no-mpi."
            )

    def abort(self) -> None:
        self._module.abort_at_exit(Status.BAD_INPUT)

    def gather(self, value: float) -> list[float]:
        return self._module.ProcessGroup.of(self.communicator).meet(SyncPoint.COMPARING, value)[0]


@contextmanager
def joined(*, use_mpi: bool) -> Iterator[Job]:
    """Yields the job.

    Only rank 0 writes to stderr, but an error on any rank ends them all. That error is reported,
    whichever rank it comes from.
    """
    launched = next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)
    if launched == 1 or not use_mpi:
        yield Job()
        return
    job = _MpiJob(launched)
    try:
        with open(os.devnull, "w") as void, redirect_stderr(void) if job.rank else nullcontext():
            yield job
    except BaseException:
        job.abort()
        raise
