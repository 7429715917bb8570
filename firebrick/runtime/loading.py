"""From a path and the caller's choices to a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from firebrick.runtime.errors import (
    BrickError,
    InputError,
    MemoryLimitError,
    needs_mpi_extra,
    out_of_memory,
)
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.system.detect import MAX_THREADS, usable_cores
from firebrick.runtime.system.files import PathLike
from firebrick.runtime.system.iree import IREE_VERSION

if TYPE_CHECKING:  # importing it starts MPI
    from firebrick.runtime.training.process_group import ProcessGroup


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except MemoryLimitError:
        raise
    except MemoryError as error:
        raise out_of_memory(error) from error


@_explaining_memory()
def load(
    path: PathLike,
    *,
    device: str = "cpu",
    threads: int | None = None,
    seed: int | None = None,
    state: PathLike | None = None,
    memory_limit: int | str | None = None,
    lossy: bool | None = None,
    rungs: Sequence[str] | None = None,
    spill_dir: PathLike | None = None,
    optimizer_in_backward: str | None = None,
    communicator: Any = None,
) -> Model:
    """Open a brick, to serve or to train. It holds native code, so load only one that you trust.

    Each call on the model takes the fastest rungs of the memory ladder that fit `memory_limit`.

    Args:
        path: The brick. It is mapped, so replace a loaded one only by renaming another over it.
        device: "cpu", "cuda", or one GPU such as "cuda:1".
        threads: By default, the cores that this process may use, within its container's quota.
        seed: For dropout and the model's other random draws. By default, the saved one.
        state: A file from `Model.save_state`, to go on from.
        memory_limit: Bytes, or text such as "2GB". By default, what is available now. On a GPU, it
            limits the GPU's memory.
        lossy: True lets the ladder round the moments and split the batch before it pages. Moments
            that were saved rounded stay so, unless it is False.
        rungs: Pins exactly these, from "recompute", "micro-batch", "bf16-moments", "int8-moments"
            and "page". An empty list means none.
        spill_dir: Where the page rung keeps its file. By default the temporary folder, or another
            one if that is not on a disk.
        optimizer_in_backward: Updates the weights during the backward pass, so that all gradients
            never exist at once. "two-pass" is exact, and computes them twice. "one-pass" clips by
            the last step's norm, and after a failure in mid-step the model must be loaded again.
        communicator: One of mpi4py's. All of its ranks load the brick and train it together, each
            on its own batches. Those on one machine share its cores and memory, and a lossy rung
            has to be pinned.

    Returns:
        The model.

    Raises:
        FileError: A file cannot be read.
        BrickError: A file is damaged or not a brick, or the brick cannot run on this machine.
        StateError: `state` does not fit the brick.
        InputError: Another argument cannot be used, or two conflict.
        MemoryLimitError: None of the brick's calls fits the memory limit.
        MissingExtraError: `communicator` is given, and the `mpi` extra is not installed.
    """
    process_group = (
        None if communicator is None else _process_group(communicator, optimizer_in_backward)
    )
    if lossy not in (None, False, True):
        raise InputError(f"lossy is {lossy!r}; it must be True, False or None.")
    lossy = None if lossy is None else bool(lossy)
    cores = usable_cores()
    if process_group:
        cores = max(1, cores // process_group.on_these_cores)
        if rungs is None:  # left to the ladder, some ranks might round their moments and some not
            lossy = False
    threads = min(cores, MAX_THREADS) if threads is None else threads
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads!r}; it must be an integer from 1 to {MAX_THREADS}.")
    if seed is not None and not (isinstance(seed, int | np.integer) and 0 <= seed < 2**63):
        raise InputError(f"seed is {seed!r}; it must be an integer from 0 to 2**63 - 1.")
    brick = read_brick(path)
    built, installed = brick.manifest["iree_version"], IREE_VERSION
    if built != installed:
        raise BrickError(
            f"{path} was built for IREE {built}, but this is {installed}. "
            f"Compile it again, with its state kept: firebrick build {path} -o new.brick"
        )
    model = Model(
        brick,
        threads,
        device=str(device),
        memory_limit=memory_limit,
        lossy=lossy,
        rungs=rungs,
        spill_dir=spill_dir,
        optimizer_in_backward=optimizer_in_backward,
        process_group=process_group,
        state_file=state,
    )
    if seed is not None:
        session_of(model).seed = int(seed)
    return model


def _process_group(communicator: Any, in_backward: str | None) -> "ProcessGroup":
    if in_backward:
        raise InputError("Ranks add up whole gradients, which optimizer_in_backward never has.")
    with needs_mpi_extra("load(communicator=...)"):
        from firebrick.runtime.training.process_group import ProcessGroup
    return ProcessGroup.of(communicator)
