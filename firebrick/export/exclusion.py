"""Lets one thread at a time trace or check a model, and keeps its patches from the others.

Tracing changes switches that torch holds for the whole process, and puts stand-ins into the user's
modules. Two threads that did so at once would each put back what the other had set.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    """Waits for other threads' builds. It can be nested, and `@exclusive()` decorates."""
    with _lock:
        yield


def in_this_thread(replacement: Callable[..., Any], original: Callable[..., Any]) -> Any:
    """A function that is `replacement` for this thread, and `original` for all others."""
    owner = threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == owner else original)(*args, **kwargs)

    return choose


def _renew() -> None:
    """The thread that held the lock does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
