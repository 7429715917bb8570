"""Reports each stage and pass of a build to whoever observes it: `--dump-ir`, and the tests."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass
class Event:
    """A stage or a pass that has ended."""

    name: str
    subject: str = ""  # the program or the target that it worked on, if just one
    result: Any = None  # a Program, a module's MLIR, or the traced graphs by name
    seconds: float = 0.0
    within: str = ""  # the outermost stage that it is a part of, if any


Observer = Callable[[Event], None]

_OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())
_OUTERMOST: ContextVar[str] = ContextVar("outermost_stage", default="")


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Within this, and on this thread, `observer` is called after every stage and pass."""
    token = _OBSERVERS.set((*_OBSERVERS.get(), observer))
    try:
        yield
    finally:
        _OBSERVERS.reset(token)


@contextmanager
def stage(name: str, subject: str = "") -> Iterator[Event]:
    """Times its body, which may set the event's result. A body that raises reports nothing."""
    event, start = Event(name, subject, within=_OUTERMOST.get()), time.perf_counter()
    token = _OUTERMOST.set(event.within or name)
    try:
        yield event
    finally:
        _OUTERMOST.reset(token)
    event.seconds = time.perf_counter() - start
    for observer in _OBSERVERS.get():
        observer(event)
