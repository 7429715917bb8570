"""The `runtime.training.control.Machine` that writes a kernel for one thread."""

from collections.abc import Callable, Iterator
from typing import Any

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.scalars import FUNCTIONS
from firebrick.compile.codegen.values import Index, Value, select
from firebrick.compile.ir.expressions import FLOAT64, INT64
from firebrick.runtime.training.control import Arrays, ControlLayout


class Numbers:
    """Part of a binding of float64, indexed like a list."""

    def __init__(self, machine: "KernelMachine", memory: MemRef, start: int = 0) -> None:
        self._machine, self._memory, self._start = machine, memory, start

    def __getitem__(self, at: Index) -> Value:
        return self._memory.load(at + self._start)

    def __setitem__(self, at: Index, value: Value | float) -> None:
        self._machine.store(self._memory, at + self._start, self._machine.real(value))


class KernelMachine:
    def __init__(self, kernel: Builder) -> None:
        self._kernel, self.each, self.when = kernel, kernel.each, kernel.when
        self.sqrt = FUNCTIONS["sqrt"]
        self.summing: Callable[[ControlLayout, Arrays], Value] | None = None  # see `decide`

    def arrays(self, layout: ControlLayout, control: MemRef, *others: MemRef) -> Arrays:
        parts = [Numbers(self, control, start) for start in layout.starts[:-1]]
        return Arrays(*parts, *(Numbers(self, memory) for memory in others))

    def store(self, memory: MemRef, at: Index, value: Value) -> None:
        memory.store(at, value)

    def spread(self, start: Index, stop: Index) -> Iterator[Index]:
        return self.each(start, stop)

    def unless(self, condition: Value) -> Iterator[None]:
        return self.when(~condition)

    def select(self, condition: Value, yes: Any, no: Any) -> Value:
        return select(condition, self.real(yes), self.real(no))

    def integer(self, number: Value) -> Value:
        return number.cast(INT64)

    def real(self, number: Value | float) -> Value:
        is_value = isinstance(number, Value)
        return number.cast(FLOAT64) if is_value else self._kernel.constant(number, FLOAT64)  # type: ignore[union-attr]

    def finish(self) -> None:
        """Ends the kernel."""
