"""What one model's entry points share: its state, module, scratch arena and lock."""

import operator
import threading
from collections import deque
from collections.abc import Iterable
from itertools import starmap

from firebrick.runtime.device import Call, Executor, defer_to_workers, stop_deferring
from firebrick.runtime.errors import StateError
from firebrick.runtime.manifest import Entry, Manifest
from firebrick.runtime.memory import Memory
from firebrick.runtime.state import State


class Session:
    """Entering it serialises a call."""

    def __init__(self, state: State, executor: Executor) -> None:
        self.state, self.executor = state, executor
        self.seed = self.counter = 0
        self._working: list[Memory] = []
        self.arena = self.allocate(scratch_size(state.manifest))
        self.closed = False
        self._deferring: list[bool] = []  # for each of the calls that are nested now
        self.lock = threading.RLock()

    def allocate(self, size: int) -> Memory:
        """Working memory, which lasts until the session is closed."""
        self._working.append(Memory.zeros(size))
        return self._working[-1]

    def close(self) -> None:
        self.closed = True
        self.state.drop(self.state.memories)
        self.state.staged.clear()
        for memory in self._working:
            memory.release()

    def __enter__(self) -> None:
        self.lock.acquire()
        if self.closed:
            self.lock.release()
            raise StateError("This model is closed. Load its brick again.")
        self._deferring.append(self.executor.uses_pool and defer_to_workers())

    def __exit__(self, *error: object) -> None:
        if self._deferring.pop():
            stop_deferring()
        self.lock.release()


def run_uninterrupted(calls: Iterable[Call]) -> None:
    """Make native calls with no bytecode between them, so that Ctrl-C waits for the last."""
    deque(starmap(operator.call, calls), maxlen=0)


def entries(manifest: Manifest) -> dict[str, Entry]:
    """Every entry point, under the name that messages use."""
    found = {"predict": manifest["predict"]} if manifest["predict"] else {}
    found |= {f"method {name}": entry for name, entry in manifest["methods"].items()}
    for name, objective in manifest["objectives"].items():
        found[f"objective {name}"] = objective["gradient"]
        if not isinstance(objective["evaluate"], str):
            found[f"evaluate {name}"] = objective["evaluate"]
    return found


def scratch_size(manifest: Manifest) -> int:
    programs = (program for entry in entries(manifest).values() for program in entry["programs"])
    return max(program["scratch_size"] for program in programs)
