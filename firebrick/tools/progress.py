"""Shows a build's stages on a terminal: a line for each that lasts long enough to be noticed."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from firebrick.compile import events

DELAY = 1.0  # seconds before a stage's line appears
_TICK = 0.25
# Any other stage is one of the passes.
_STAGES = ("trace", "optimise", "plan", "generate", "compile", "check", "write")
_COUNTED = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
_UNCOUNTED = "{desc} {elapsed}{postfix}"


@contextmanager
def showing_progress(*, wanted: bool = True) -> Iterator[None]:
    """Does nothing unless stderr is a terminal, or if progress is being followed already."""
    if not wanted or events.is_followed() or not _is_terminal() or os.environ.get("TQDM_DISABLE"):
        yield
        return
    display = _Display()
    try:
        with events.following(display):
            yield
    finally:
        display.close()


def _is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # there is none, or it is closed
        return sys.stderr.isatty()
    return False


class _Display:
    def __init__(self) -> None:
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._bar: Any = None
        self._name = ""
        self._clock: threading.Thread | None = None

    def begin(self, name: str, subject: str) -> None:
        name = name if name in _STAGES else "optimise"
        with self._lock:
            if name != self._name:
                self._finish(completed=True)
                title = f"[{_STAGES.index(name) + 1}/{len(_STAGES)}] {name:8}"
                self._name, self._bar = name, _new_bar(title)
            self._bar.set_postfix_str(subject, refresh=False)
        if not self._clock:
            # A stage can be one long call, and its clock shows that the build is alive.
            self._clock = threading.Thread(target=self._tick, daemon=True)
            with suppress(RuntimeError):  # the process may be out of threads
                self._clock.start()

    def end(self, name: str, *, completed: bool) -> None:
        with self._lock:
            if name == self._name or not completed:
                self._finish(completed=completed)

    def expect(self, count: int) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.total, self._bar.bar_format = self._bar.n + count, _COUNTED

    def report(self, doing: str, done: int) -> None:
        with self._lock:
            if (bar := self._bar) is not None:
                bar.set_postfix_str(doing or bar.postfix or "", refresh=False)
                # A check that finds something doubtful takes more steps than it expected.
                bar.total = bar.total and max(bar.total, bar.n + done + 1)
                bar.update(done)

    def close(self) -> None:
        self._stop.set()
        if self._clock and self._clock.is_alive():
            self._clock.join()
        self._finish(completed=False)

    def _tick(self) -> None:
        while not self._stop.wait(_TICK):
            self.report("", 0)

    def _finish(self, *, completed: bool) -> None:
        if (bar := self._bar) is not None:
            if completed:
                bar.n, bar.postfix = bar.total or 0, None
            bar.close()
        self._name, self._bar = "", None


def _new_bar(title: str) -> Any:
    options: dict[str, Any] = {"delay": DELAY, "miniters": 0, "dynamic_ncols": True}
    return tqdm(desc=title, bar_format=_UNCOUNTED, file=sys.stderr, disable=False, **options)
