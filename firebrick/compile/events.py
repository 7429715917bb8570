"""Reports each stage and pass of a build to whoever observes it, such as `--dump-ir` and the tests.

A follower, such as the display on a terminal, also hears how far the current stage has come.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass
class Event:
    """A stage or a pass that has ended."""

    name: str
    subject: str = ""  # the program or the target that it worked on, if just one
    result: Any = None  # a Program, a module's MLIR, or the traced graphs by name
    seconds: float = 0.0
    within: str = ""  # the outermost stage that it is a part of, if any


Observer = Callable[[Event], None]


class Follower(Protocol):
    """It hears only of outermost stages."""

    def begin(self, name: str, subject: str) -> None: ...
    def end(self, name: str, *, completed: bool) -> None: ...
    def expect(self, count: int) -> None: ...
    def report(self, doing: str, done: int) -> None: ...


_OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())
_OUTERMOST: ContextVar[str] = ContextVar("outermost_stage", default="")
_FOLLOWER: ContextVar[Follower | None] = ContextVar("follower", default=None)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Within this, and on this thread, `observer` is called after every stage and pass."""
    token = _OBSERVERS.set((*_OBSERVERS.get(), observer))
    try:
        yield
    finally:
        _OBSERVERS.reset(token)


@contextmanager
def following(follower: Follower | None) -> Iterator[None]:
    token = _FOLLOWER.set(follower)
    try:
        yield
    finally:
        _FOLLOWER.reset(token)


def is_followed() -> bool:
    return _FOLLOWER.get() is not None


def expect(count: int) -> None:
    """Says that the current stage has about this many more parts."""
    if follower := _FOLLOWER.get():
        follower.expect(count)


def report(doing: str = "", *, done: int = 0) -> None:
    """Says what the current stage does now, or that more of its parts are done."""
    if follower := _FOLLOWER.get():
        follower.report(doing, done)


@contextmanager
def stage(name: str, subject: str = "") -> Iterator[Event]:
    """Times its body, which may set the event's result. A body that raises reports nothing."""
    event, start = Event(name, subject, within=_OUTERMOST.get()), time.perf_counter()
    token = _OUTERMOST.set(event.within or name)
    follower, completed = None if event.within else _FOLLOWER.get(), False
    try:
        if follower:
            follower.begin(name, subject)
        with following(follower):
            yield event
        completed = True
    finally:
        _OUTERMOST.reset(token)
        if follower:
            follower.end(name, completed=completed)
    event.seconds = time.perf_counter() - start
    for observer in _OBSERVERS.get():
        observer(event)
