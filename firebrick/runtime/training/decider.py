"""Runs `control.decide` for one objective, in one workspace's memory."""

import itertools
from functools import partial

import numpy as np

from firebrick.runtime import format1
from firebrick.runtime.format.storage import Resident
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.optimizers import coefficient_bytes
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training.control import (
    SCHEDULE_STEP,
    STATUS,
    UNDECIDED,
    Arrays,
    ControlLayout,
    Numbers,
    decide,
    numbers_of,
)
from firebrick.runtime.training.scheduler import Schedule


class Decider:
    """Clones share it with the workspace, so it keeps nothing of theirs between steps."""

    def __init__(self, workspace: Workspace, layout: ControlLayout) -> None:
        self._layout, self._squares = layout, workspace.kernels.squares
        self.memory = workspace.device.zeros(layout.bytes)
        self.on_host = workspace.device.on_host(self.memory)
        self.coefficients = workspace.device.zeros(layout.coefficient_bytes)
        numbers = numbers_of(self.on_host)
        parts = (numbers[start:stop] for start, stop in itertools.pairwise(layout.starts))
        self._old, self.new, self._inputs, self._table = parts
        self._rows = range(0)  # those of the schedule that `_table` holds
        self.by_bucket: dict[int, Resident] = {
            each.bucket: self.coefficients.part(
                each.position * layout.coefficient_stride, coefficient_bytes(each.rule)
            )
            for each in layout.updates
        }
        self._call: DeferredCall = ()
        if function := layout.spec.get("decide"):
            memories = self.memory, self._squares, self.coefficients
            buffers = [each.buffer(0, each.size) for each in memories]
            # The last buffer stands in for the program's flags, which Python has looked at.
            arguments = [*buffers, self._squares.buffer(0, 1), 1, 0]
            self._call = workspace.executor.prepare(function, arguments)

    def fill(self, block: Numbers, inputs: Numbers, schedule: Schedule | None) -> None:
        self._old[:], self._inputs[:], self.new[STATUS] = block, inputs, UNDECIDED
        if schedule and (row := schedule.row_of(int(block[SCHEDULE_STEP]) + 1)) not in self._rows:
            self._rows, values = range(0), schedule.rows(row, self._layout.table_rows)
            self._table[0], self._table[1 : 1 + values.size] = row, values.data
            self._rows = range(row, row + self._layout.table_rows)

    def run(self) -> float:
        """Returns the status."""
        if self._call:
            self.memory.write(0, self.on_host)
            run_uninterrupted([self._call])
            self.memory.read(0, self.on_host)
        else:
            self._interpret()
        return self.new[STATUS]

    def _interpret(self) -> None:
        squares, coefficients = (np.zeros(x.size // 8) for x in (self._squares, self.coefficients))
        self._squares.read(0, squares.view(np.uint8))
        arrays = Arrays(self._old, self.new, self._inputs, self._table, squares.data, coefficients)
        half = partial(format1.scalar_half, self._layout.spec["optimizer"])
        decide(format1.INTERPRETER, self._layout, arrays, [([0], half)])
        self.coefficients.write(0, coefficients.view(np.uint8))
