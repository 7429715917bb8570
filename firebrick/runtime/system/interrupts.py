"""Keeps Ctrl-C out of work that must not be cut short, with no signal handler.

Python runs signal handlers only on the main thread, and only as a function starts, a loop repeats
or a call returns. So work is safe on another thread, or as native calls with no bytecode between
them. Cleanup is safe if it is a native `__exit__`, or a `finally` that makes one native call.
"""

import _thread
import contextvars
import ctypes
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from itertools import starmap
from queue import SimpleQueue
from typing import Any, TypeVar

from firebrick.runtime.errors import NO_THREADS, MemoryLimitError
from firebrick.runtime.system.platform import OS

T = TypeVar("T")


def _c_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# Unlike a wait for one of `threading`'s locks, a wait for one of these runs no signal handler.
_allocate_lock = _c_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _c_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _c_api("PyThread_release_lock", None, ctypes.c_void_p)


class AbandonedError(Exception):
    """Ends shielded work early. The thread that waits for it raises the interrupt instead."""


class _Job:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.is_interrupted = self.must_finish = False
        self.result: Any = None
        self.errors: list[BaseException] = []
        self.unfinished = threading.Lock()
        self.unfinished.acquire()


class _Current(threading.local):
    job: _Job | None = None


_current = _Current()


class _Worker:
    """The thread that runs shielded work while the main thread waits for it."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._working = _allocate_lock()
        try:
            OS.prepare_for_thread()
            # `threading.Thread.start` is itself not safe from an interrupt.
            _thread.start_new_thread(self._serve, ())
        except (MemoryError, RuntimeError) as error:
            raise MemoryLimitError(NO_THREADS) from error

    def run(self, job: _Job) -> Any:
        # After an interrupt, these wait for the job in native code, out of reach of a second one.
        waiting = starmap(operator.call, [(_acquire, self._working, 1), (_release, self._working)])
        try:
            self._jobs.put(job)
            job.unfinished.acquire()
        except BaseException:
            job.is_interrupted = True  # if it has not begun, it now never will
            deque(waiting, maxlen=0)
            raise
        if job.errors:
            raise job.errors.pop()
        return job.result

    def _serve(self) -> None:
        OS.commit_stack()
        while True:
            self._work(self._jobs.get())

    def _work(self, job: _Job) -> None:
        _acquire(self._working, 1)
        _current.job = job
        try:
            stop_if_interrupted()
            job.result = job.function()
        except BaseException as error:
            if not job.is_interrupted:
                job.errors.append(error)
        _current.job = None
        del job.function  # it refers to memory that the caller may want to free at once
        _release(self._working)
        job.unfinished.release()


_worker = cache(_Worker)
OS.register_at_fork(after_in_child=_worker.cache_clear)


def shielded(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` where no interrupt reaches it, and raise any interrupt once it has ended.

    Long work ends early by calling `stop_if_interrupted` wherever it has changed nothing yet.
    """
    # Other threads are frozen while the interpreter is being finalised.
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return function(*arguments)
    return _worker().run(_Job(partial(contextvars.copy_context().run, function, *arguments)))


def is_shielded() -> bool:
    return _current.job is not None


def stop_if_interrupted() -> None:
    """Abandon shielded work if its caller has been interrupted, unless `must_finish` was called."""
    if (job := _current.job) and job.is_interrupted and not job.must_finish:
        raise AbandonedError


def must_finish() -> None:
    """Shielded work is about to change the state, so from now on it does not stop early."""
    if job := _current.job:
        job.must_finish = True
