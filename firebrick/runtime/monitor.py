"""One call at a time on each model, whatever interrupts it or forks the process."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from firebrick.runtime.errors import MemoryLimitError, out_of_memory
from firebrick.runtime.system.interrupts import is_shielded, shielded
from firebrick.runtime.system.platform import OS

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_monitors: "WeakValueDictionary[int, Monitor]" = WeakValueDictionary()
_forking = threading.Lock()
_HANDED_OVER = -1  # the caller while work passes to the worker thread; no thread has this id


def exclusive(method: Method) -> Method:
    """Make a method run under the lock of `self._session`, on the caller's thread.

    Ctrl-C can end it anywhere, so it must change the model in one statement or one
    `Session.change`.
    """

    @wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._session.call(method, (self, *args), kwargs)

    return cast(Method, call)


def atomic(method: Method) -> Method:
    """`exclusive` for a method that changes several things: Ctrl-C leaves all changed or none.

    On the main thread this costs a switch to another thread and back.
    """

    @wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        return session.call(session.shielded, (partial(method, self, *args, **kwargs),), {})

    return cast(Method, call)


class Monitor:
    """Owns a model's lock. Calls may nest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._caller: int | None = None  # the thread that is making a call now
        _monitors[id(self)] = self

    def call(
        self,
        function: Callable[..., T],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        even_if_unusable: bool = False,
    ) -> T:
        """Call `function` under the lock. While the process forks, new calls wait for that."""
        if OS.commits_stack_lazily:
            OS.commit_stack()
        thread = threading.get_ident()
        while self._caller != thread:
            with self._lock:
                if (interrupted := self._caller) is not None:
                    shielded(bool)  # a signal handler waits for the work that it interrupted
                try:
                    self._caller = thread
                    if not _forking.locked() or interrupted or self._is_inside_another(thread):
                        if not even_if_unusable:
                            self.require_usable()
                        return function(*args, **kwargs)
                except MemoryLimitError:
                    raise
                except MemoryError as error:
                    raise out_of_memory(error) from error
                finally:
                    self._caller = interrupted
            with _forking:
                pass
        return function(*args, **kwargs)

    def shielded(self, function: Callable[..., T], *arguments: Any) -> T:
        """`interrupts.shielded` inside a call. The worker counts as the caller meanwhile."""

        def as_caller() -> T:
            self._caller = threading.get_ident()
            return function(*arguments)

        caller = self._caller
        try:
            self._caller = _HANDED_OVER
            return shielded(as_caller)
        finally:
            self._caller = caller

    def require_usable(self) -> None:
        """Raises if the model can take no more calls."""

    def after_fork(self) -> None:
        """Reset the lock in a child, which has only the thread that forked."""
        self._lock = threading.RLock()
        if self._caller != threading.get_ident():
            self._caller = None

    def is_called_by(self, thread: int) -> bool:
        return self._caller == thread

    def wait_until_idle(self) -> None:
        with self._lock:
            pass

    def _is_inside_another(self, thread: int) -> bool:
        """Whether the thread is in another model's call.

        A fork waits for that call to end, so this one would deadlock if it waited for the fork.
        """
        return is_shielded() or any(
            each.is_called_by(thread) for each in _all_monitors() if each is not self
        )


def _all_monitors() -> list[Monitor]:
    # Unlike iteration, this is safe while other threads add to it.
    monitors = [reference() for reference in _monitors.valuerefs()]
    return [each for each in monitors if each is not None]


def _before_fork() -> None:
    """Holds new calls back and waits for those under way, so that the child gets whole models."""
    _forking.acquire()
    for monitor in _all_monitors():
        monitor.wait_until_idle()


def _after_fork_in_child() -> None:
    for monitor in _all_monitors():
        monitor.after_fork()
    _forking.release()


def guard_forks() -> None:
    """Register the fork handlers. Call it once, after importing everything that a call uses.

    Before a fork, handlers run from the newest to the oldest, and ours must be first: those of
    `logging` and `concurrent.futures` take locks that a call needs, and the spill file's makes it
    read-only.
    """
    OS.register_at_fork(
        before=_before_fork, after_in_parent=_forking.release, after_in_child=_after_fork_in_child
    )
