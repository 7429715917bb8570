"""Lets one thread at a time trace or check a model, and hides its patches from other threads.

Tracing changes switches that torch holds for the whole process, and swaps the tensors in the user's
modules. Two threads that did so at once would each restore what the other had set.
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
    """Makes a new lock in a forked child, where the thread that held the old one does not exist."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
