"""Runs a step's compiled program on torch's tensors, within a memory limit."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from humanfriendly import format_size
from torch import Tensor

from firebrick.compile.pipeline import compile_program
from firebrick.export.program import FlatProgram
from firebrick.runtime import manifest
from firebrick.runtime.devices.choice import choose_device
from firebrick.runtime.errors import MemoryLimitError
from firebrick.runtime.execution.bound_program import BoundProgram, BoundSegments
from firebrick.runtime.execution.layout import Footprints, total
from firebrick.runtime.execution.shapes import InputShapes, Recent
from firebrick.runtime.format.storage import Memory, Storage
from firebrick.runtime.memory.arena import SparseArena
from firebrick.runtime.memory.ladder import RECOMPUTE
from firebrick.runtime.system.platform import OS
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.tools.jit.binding import Binding, Use
from firebrick.tools.jit.cache import Eager, Options
from firebrick.tools.jit.steps.state import Slot

_UNLIMITED = 1 << 62


class Workspace:
    """The one arena in which all of a function's programs run."""

    def __init__(self) -> None:
        self.arena = SparseArena(manifest.ALIGNMENT)
        self._admitted: set[Any] = set()

    def admit(self, key: Any, size: int, pages: np.ndarray, room: int) -> Memory:
        """Makes room for a call that touches these pages, by giving back what others touched."""
        if key not in self._admitted:
            if size > self.arena.memory.size:
                self.arena, self._admitted = SparseArena(size), set()
            if not self.arena.admit(pages, room):
                self.arena.release()
                self._admitted.clear()
                self.arena.admit(pages, room)
            self._admitted.add(key)
        return self.arena.memory


class _Bound(NamedTuple):
    program: BoundProgram
    main: BoundSegments
    commit: BoundSegments


class Program:
    def __init__(
        self, flat: FlatProgram, slots: Sequence[Slot], options: Options, workspace: Workspace
    ) -> None:
        brick = compile_program(flat)
        (self.spec,) = brick.manifest["methods"]["call"]["programs"]
        device = choose_device(brick, manifest.CPU)[0]
        self._new_executor, self._process = partial(device.executor, options.thread_count), 0
        self._limit, self._workspace = options.memory_limit, workspace
        spans = brick.manifest["spans"]
        buckets = {span["tensors"][0]["name"]: number for number, span in enumerate(spans)}
        self.uses = [
            Use(
                slot.name,
                tuple(slot.fake.shape),
                slot.fake.dtype,
                buckets.get(f"state{number}"),
                f"state{number}" in flat.writes,
                slot.moves,
                slot.is_steady,
            )
            for number, slot in enumerate(slots)
        ]
        self.binding = Binding(self.uses, widens=True)
        self._written = [
            use.is_written and not slot.is_new for use, slot in zip(self.uses, slots, strict=True)
        ]
        constants = (buckets[name] for name in flat.constants)
        self._constants: dict[int, Storage] = {each: brick.buckets[each] for each in constants}
        self._state_size = sum(span["size"] for span in spans)
        self._shapes, self._plans, self._tables = InputShapes(self.spec), Recent(), Recent()
        self._bindings: dict[bool, _Bound] = {}  # by whether it recomputes
        self.rungs: list[str] = []
        self.poisons, self._serial = False, object()

    def table(self, batch: Sequence[Tensor]) -> manifest.Table:
        if not self.spec.get("dims"):
            return ()
        if (table := self._tables.get(shapes := tuple([x.shape for x in batch]))) is None:
            self._tables.keep(shapes, table := self._shapes.table(shapes))
        return table

    def plan(self, table: manifest.Table) -> tuple[bool, np.ndarray, int]:
        """Whether to recompute, the pages that the call touches, and the arena's room."""
        if (plan := self._plans.get(table)) is None:
            self._plans.keep(table, plan := self._plan(table))
        return plan

    def bind(self, table: manifest.Table, tensors: list[Tensor], batch: list[Tensor]) -> None:
        """Prepares a run, and changes nothing but the version counters."""
        recomputes, pages, room = self.plan(table)
        schedule = (recomputes and self.spec["recompute"]) or self.spec["schedule"]
        arena = self._workspace.admit((self._serial, table), schedule["scratch_size"], pages, room)
        if self._process != os.getpid():  # the pool's threads do not survive a fork
            self._executor, self._process, self._bindings = self._new_executor(), os.getpid(), {}
        if self.binding.follow(tensors):
            self._bindings.clear()
        if any(map(self.binding.writes_to, batch)):
            raise Eager("an argument shares memory with a tensor that the step changes.")
        if (bound := self._bindings.get(recomputes)) is None or bound.program.arena is not arena:
            program = BoundProgram(self.spec, schedule, arena, self._executor)
            storages = self._constants | self.binding.memories
            written = {bucket: storages[bucket] for bucket in self.spec["writes"]}
            bound = _Bound(program, program.segments(storages, None), program.commits(written))
            self._bindings[recomputes] = bound
        self._bound, self.rungs = bound, [RECOMPUTE] * recomputes
        # Now, while the tensors are in the processor's cache.
        torch.autograd.graph.increment_version(list(compress(tensors, self._written)))

    def run(self, arrays: list[np.ndarray], tensors: list[Tensor], done: Any) -> list[np.ndarray]:
        """Changes all the tensors and calls `done`, or raises and spoils only new gradients."""
        if self._executor.uses_pool:
            return OS.deferring_to_workers(self._run, arrays, tensors, done)
        return self._run(arrays, tensors, done)

    def _run(self, arrays: list[np.ndarray], tensors: list[Tensor], done: Any) -> list[np.ndarray]:
        program, main, commit = self._bound
        program.poisons = self.poisons
        program.fill(arrays, 0, 0)
        for invoke, function, arguments, results in main[program.threaded]:
            invoke(function, arguments, results)
        program.check()
        outputs = program.outputs()
        run_uninterrupted([*commit[program.threaded], *self.binding.copies_back(tensors), (done,)])
        return outputs

    def _plan(self, table: manifest.Table) -> tuple[bool, np.ndarray, int]:
        arrays = (*self.spec["controls"], *self.spec["outputs"])
        parts = {
            "weights, gradients and optimizer state": self._state_size,
            "draws and results": sum(manifest.byte_size(each, table) for each in arrays),
        }
        limit = self._limit or _UNLIMITED
        room = limit - sum(parts.values())
        schedules = filter(None, (self.spec["schedule"], self.spec["recompute"]))
        footprints = [Footprints(schedule).at(table) for schedule in schedules]
        for recomputes, pages in enumerate(footprints):
            if total(pages) <= room:
                return bool(recomputes), pages, room
        parts["scratch"] = min(map(total, footprints))
        needed = sum(parts.values())
        listed = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items())
        raise MemoryLimitError(
            f"The step needs at least {format_size(needed)} ({needed} bytes: {listed}) with "
            f"{RECOMPUTE if len(footprints) > 1 else 'no rungs'}, but the memory limit is "
            f"{format_size(limit)} ({limit} bytes). Raise the limit, give a smaller batch, or save "
            "the step as a brick, which can also page its weights.",
            needed,
            limit,
        )
