"""IREE's runtime on the CPU. Only this file and `devices.gpu.format1` talk to it."""

import atexit
import contextlib
import ctypes
import errno
import operator
import os
import re
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import starmap
from typing import Any

import iree.runtime as iree
import numpy as np
from iree.runtime import _binding, version

from firebrick.runtime import sizes
from firebrick.runtime.errors import NO_THREADS, FileError
from firebrick.runtime.system.platform import OS

# A release still calls itself by its candidate's name, such as 3.14.0rc1. importlib.metadata has
# the plain version, but is slow to import.
IREE_VERSION = version.VERSION.partition("rc")[0]
WORKER_STACK_SIZE = 1 << 20  # kernels pack their operands on the stack
_NO_DESCRIPTORS = re.compile(rf"Too many open files|\(({errno.EMFILE}|{errno.ENFILE})\)")

DeferredCall = tuple[Any, ...]
"""A function of IREE's followed by its arguments, ready for `operator.call`."""


def fork_safe(lock: threading.Lock) -> threading.Lock:
    """Make every fork wait for `lock`. A child could otherwise find it held, and never released."""
    OS.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


_creation = fork_safe(threading.Lock())
# Devices live until the process ends, so IREE's report of objects alive at exit is noise.
atexit.register(_binding.disable_leak_checker)


@cache
def _instance() -> Any:
    return iree.VmInstance()


@contextlib.contextmanager
def _outside_mpi() -> Iterator[None]:
    """Hide mpirun's variables, which make a new IREE device load an MPI library of its own."""
    names = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPIEXEC_HOSTNAME")
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@cache
def _pool(threads: int, process: int | None) -> Any:
    """One device for each thread count and process, since workers do not survive a fork."""
    if threads > 1:
        # The pool's size can only be set by flag, and the public get_driver keeps its first pool.
        iree.flags.parse_flags(
            f"--task_topology_group_count={threads}",
            f"--task_worker_stack_size={WORKER_STACK_SIZE}",
        )
    return create_device("local-task" if threads > 1 else "local-sync")


def create_device(name: str, index: int | None = None) -> Any:
    """A device of the IREE driver `name`, which lives until the process ends."""
    _instance()
    OS.limit_thread_heaps()
    try:
        driver = _binding.create_hal_driver(name)
        with _outside_mpi():
            if index is None:
                device = driver.create_default_device()
            else:
                device = driver.create_device(driver.query_available_devices()[index]["device_id"])
    except RuntimeError as error:
        if "thread creation failed" in str(error):
            raise MemoryError(NO_THREADS) from error
        if _NO_DESCRIPTORS.search(str(error)):
            problem = "The process has too many open files. Close some, or raise ulimit -n."
            raise FileError(errno.EMFILE, problem) from error
        raise
    # Destroying a device joins its threads, which would hang a forked process as it exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))
    return device


def _device(threads: int) -> Any:
    with _creation:
        _instance()
        return _pool(threads, os.getpid() if threads > 1 else None)


def import_buffer(data: np.ndarray) -> Any:
    """An IREE buffer over aligned bytes. The caller keeps them alive for as long as it is used."""
    # IREE asks for a writable object, which a read-only map is not.
    raw = (ctypes.c_char * max(data.size, 1)).from_address(data.ctypes.data)
    return _device(1).allocator.import_host_allocation(
        raw,
        iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE,
        iree.BufferUsage.DEFAULT | iree.BufferUsage.MAPPING,
    )


class Executor:
    """An instance of a compiled module, for one thread at a time."""

    def __init__(
        self,
        code: np.ndarray,
        threads: int,
        threaded: Collection[str],
        gains: Mapping[str, Any] | None = None,
    ) -> None:
        """`threaded` and `gains` are those of a `manifest.Module`."""
        self.code, self.uses_pool = code, False
        self.threads, self._threaded = threads, threaded
        self._formulas = gains or {}
        self._gains: dict[str, int] = {}  # those that have been decoded
        self._loaded: dict[int, tuple[Any, Any]] = {}

    def load(self, function: str) -> None:
        """Load its code now, so that its first call cannot fail for want of memory or threads."""
        self._load(self.threads)

    def threaded(self, functions: Iterable[str], table: Sequence[int]) -> frozenset[str]:
        """Those of the functions that should run on the pool, in a call with this table of sizes.

        Waking the pool takes longer than a small function does.
        """
        found = {name for name in functions if name in self._threaded and self.threads > 1}
        for name in found & self._formulas.keys() - self._gains.keys():
            self._gains[name] = sizes.decode(self._formulas[name])
        gains = self._gains
        return frozenset(name for name in found if sizes.evaluate(gains.get(name, 1), table) > 0)

    def prepare(
        self, function: str, arguments: Iterable[Any], threaded: bool = False
    ) -> DeferredCall:
        """Bind a function to its buffers and integers. If `threaded`, it runs on the pool."""
        context, module = self._load(self.threads if threaded else 1)
        bound = iree.VmVariantList(8)
        for argument in arguments:
            if isinstance(argument, int):
                bound.push_int(argument)
            else:
                bound.push_ref(argument)
        return context.invoke, module.lookup_function(function), bound, iree.VmVariantList(0)

    def run(self, calls: Iterable[DeferredCall]) -> None:
        """Makes calls, some of which it has prepared, with no bytecode between them."""
        deque(starmap(operator.call, calls), maxlen=0)

    def change(self, beginning: DeferredCall, calls: Sequence[DeferredCall]) -> None:
        """As `run`, for calls that change the state. None has done so before `beginning` is made.

        The others among them only keep the books, so its own may overtake them.
        """
        deque(starmap(operator.call, [beginning, *calls]), maxlen=0)

    def forget(self) -> None:
        """Frees what it keeps for the calls that it has prepared. None of them is made again."""

    def _load(self, threads: int) -> tuple[Any, Any]:
        if threads not in self._loaded:
            device = self._device(threads)
            module = iree.VmModule.copy_buffer(_instance(), self.code.data)
            context = iree.VmContext(
                _instance(), [iree.create_hal_module(_instance(), device), module]
            )
            self._loaded[threads] = context, module
            self.uses_pool |= threads > 1
        return self._loaded[threads]

    def _device(self, threads: int) -> Any:
        return _device(threads)
