"""GPU kernels have a barrier wherever their threads exchange values through shared memory.

The emulated GPU finishes each phase before it starts the next, so it cannot show a missing one.
"""

import itertools
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.iree import compiler, native
from firebrick.compile.pipeline import compile_recipe
from tests.support.target_models import free_kernels, kernels


class Access(NamedTuple):
    array: str
    phase: int
    writes: bool


class RecordingWorkgroup(Workgroup):
    """Lists its accesses to shared memory in the order in which they run. None is a barrier."""

    def __init__(self):
        super().__init__()
        self.events, self.arrays, self.phase = [], set(), 0

    def shared(self, dtype, size):
        memory = super().shared(dtype, size)
        self.arrays.add(memory.name)
        return memory

    def threads(self):
        self.phase += 1
        return super().threads()

    def barrier(self):
        self.events.append(None)
        super().barrier()

    @contextmanager
    def loop(self, *args, **kwargs):
        start = len(self.events)
        with super().loop(*args, **kwargs) as (counter, carried):
            yield counter, carried
        # The end of one iteration meets the start of the next. A loop of one has a fixed counter.
        if not isinstance(counter, int):
            self.events += self.events[start:]

    def races(self):
        """Pairs of accesses from different phases, with a write among them and no barrier."""
        runs = itertools.groupby(self.events, lambda event: event is None)
        return [
            (a, b)
            for is_barrier, run in runs
            for a, b in itertools.combinations(() if is_barrier else set(run), 2)
            if a.array == b.array and a.phase != b.phase and (a.writes or b.writes)
        ]


@pytest.mark.parametrize("recipe", [kernels, free_kernels])
def test_a_barrier_separates_the_phases_that_share_an_array(recipe, monkeypatch):
    users = set()

    def recording(access, *, writes):
        def record(memory, *args, **kwargs):
            if memory.name in (kernel := memory.kernel).arrays:
                kernel.events.append(Access(memory.name, kernel.phase, writes))
                users.add(kernel)
            return access(memory, *args, **kwargs)

        return record

    monkeypatch.setattr(native, "Workgroup", RecordingWorkgroup)
    monkeypatch.setattr(MemRef, "load", recording(MemRef.load, writes=False))
    monkeypatch.setattr(MemRef, "store", recording(MemRef.store, writes=True))
    monkeypatch.setattr(compiler, "compile_module", lambda *_, **__: b"unused")
    compile_recipe(recipe(), ["cuda"])
    assert len(users) > 10
    assert [race for kernel in users for race in kernel.races()] == []
