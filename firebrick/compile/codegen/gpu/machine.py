"""The deciding kernel as one workgroup, whose threads take a bucket each.

All of them compute what lies between the loops over buckets, and the first one stores it.
"""

from collections.abc import Iterator

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.gpu.teams import Team, batch, either
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.machine import KernelMachine, Numbers
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import FLOAT64
from firebrick.runtime.training.control import (
    BLOCKS,
    IS_ACTIVE,
    SQUARES_AT,
    STATUS,
    UPDATED,
    Arrays,
    ControlLayout,
)

IN_FLIGHT = 16


class _NewBlock(Numbers):
    """Each thread has a status of its own, and the worst of them is stored at the end."""

    def __init__(self, machine: KernelMachine, memory: MemRef, start: int) -> None:
        super().__init__(machine, memory, start)
        assert isinstance(memory.kernel, Builder)
        self._status = memory.kernel.stack(FLOAT64, 1)
        self[STATUS] = UPDATED

    def __getitem__(self, at: Index) -> Value:
        return self._status.load(0) if at == STATUS else super().__getitem__(at)

    def __setitem__(self, at: Index, value: Value | float) -> None:
        if at == STATUS:
            self._status.store(0, self._machine.real(value))
        else:
            super().__setitem__(at, value)

    def store_status(self, team: Team) -> None:
        super().__setitem__(STATUS, team.combine("maximum", self[STATUS]))


class WorkgroupMachine(KernelMachine):
    def __init__(self, kernel: Builder) -> None:
        assert isinstance(kernel, Workgroup)
        super().__init__(kernel)
        self._team, self._is_spread = Team(kernel, kernel.threads), False
        kernel.resident = 1  # or ptxas spills, to make room for others that never come
        self.summing = self._sum_squares

    def arrays(self, layout: ControlLayout, control: MemRef, *others: MemRef) -> Arrays:
        self._new = _NewBlock(self, control, layout.starts[1])
        return super().arrays(layout, control, *others)._replace(new=self._new)

    def store(self, memory: MemRef, at: Index, value: Value) -> None:
        for _ in self.when(True) if self._is_spread else self._team.leader():
            memory.store(at, value)

    def spread(self, start: Index, stop: Index) -> Iterator[Index]:
        self._is_spread = True
        yield from self.each(self._team.member + start, stop, self._team.size)
        self._is_spread = False
        self._team.sync()

    def _sum_squares(self, layout: ControlLayout, arrays: Arrays) -> Value:
        kernel, size, count = self._team.kernel, self._team.size, len(layout.updates)
        sums, zero = kernel.shared(FLOAT64, size), self.real(0.0)
        with kernel.loop(0, count, size, carry=[zero]) as (first, total):
            for _ in self.when(kernel.thread + first < count):
                own = layout.inputs_at(kernel.thread + first)
                start, blocks = (self.integer(arrays.inputs[own + x]) for x in (SQUARES_AT, BLOCKS))
                stop = select(arrays.inputs[own + IS_ACTIVE] > 0, start + blocks, start)
                with kernel.loop(start, stop, IN_FLIGHT, carry=[zero]) as (block, partial):
                    for at, is_inside in batch(block, 1, IN_FLIGHT, stop):
                        partial.update([partial[0] + either(is_inside, arrays.squares[at], 0)])
                sums.store(kernel.thread, partial[0])
            kernel.barrier()
            with kernel.loop(0, least(count - first, size), carry=total) as (at, running):
                running.update([running[0] + sums.load(at)])
            total.update(running)
            kernel.barrier()
        return total[0]

    def finish(self) -> None:
        self._new.store_status(self._team)
