"""Builds one kernel as an MLIR function: its bindings, its stack and its workgroups."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Emitter, Value, greatest
from firebrick.compile.ir.expressions import INT32, INT64
from firebrick.runtime.sizes import Dim, Factor, Positive, Size, bound, dims_of, maximum

# Spares IREE its tiling and bufferization, which would find nothing to do.
_SCHEDULED = "pipeline = #iree_codegen.no_pipeline"
_WORKGROUP = "stream.dispatch.workgroup.id[0] : index"


class Builder(Emitter):
    """One kernel. `groups` copies of it run in parallel, each knowing its own `group()`."""

    def __init__(self) -> None:
        super().__init__()
        self.groups = self.gap = 1  # see `space_out`
        self.shared_work = 0  # instructions on single elements that threads can divide
        self.stack_bytes = 0
        self.is_alone = False
        self.descends = False  # whether the first workgroup gets the last items
        self._parameters: list[str] = []
        self._numbering = [f"%group = {_WORKGROUP}"]
        self._prologue: list[str] = []
        self._table: MemRef | None = None
        self._size_lines: list[str] = []
        self._size_scope: dict[str, str] = {}
        self._own_sizes: dict[Dim, Value] = {}
        self._dims: dict[Dim, Value] = {}

    def function(self, name: str) -> str:
        body = "\n".join(self._numbering + self._prologue + self._size_lines + self._lines)
        info = f"translation_info = #iree_codegen.translation_info<{_SCHEDULED}>"
        header = f"func.func @{name}({', '.join(self._parameters)}) attributes {{{info}}}"
        return f"{header} {{\n{body}\nreturn\n}}"

    def globals(self) -> str:
        """The globals that the function uses. Kernels share an executable only if these match."""
        return ""

    @property
    def bindings(self) -> int:
        return sum(each.endswith("!stream.binding") for each in self._parameters)

    def binding(self, dtype: np.dtype, size: int) -> MemRef:
        """Adds a buffer to the function's parameters."""
        return self.views([(dtype, size, 0)])[0]

    def views(self, parts: Iterable[tuple[np.dtype, int, int]]) -> list[MemRef]:
        """Adds one buffer parameter that holds several arrays: (dtype, size, byte offset)."""
        self._parameters.append(f"{(binding := next(self._names))}: !stream.binding")
        memories = []
        for dtype, size, start in parts:
            memories.append(memory := MemRef(self, next(self._names), dtype, bound(size)))
            self.write(
                f"{memory.name} = stream.binding.subspan {binding}[{self.index(start)}]"
                f" : !stream.binding -> {memory.type}"
            )
        return memories

    def operand(self) -> Value:
        """Adds an integer to the function's parameters."""
        self._parameters.append(f"{(name := next(self._names))}: i32")
        return Value(self, name, INT32).cast(INT64)

    def stack(self, dtype: np.dtype, size: int) -> MemRef:
        memory = MemRef(self, next(self._names), dtype, bound(size))
        self.stack_bytes += memory.size * dtype.itemsize + 64
        self._prologue.append(f"{memory.name} = memref.alloca() alignment = 64 : {memory.type}")
        return memory

    def fence(self) -> None:
        """Orders this thread's stores, streamed ones included, before those that follow."""
        self.write("llvm.fence seq_cst")

    def group(self) -> Value:
        return self.pure("arith.index_cast %group : index to i64", INT64)

    def space_out(self, gap: int) -> None:
        """Puts `gap - 1` workgroups that do nothing after each of a finished kernel's own."""
        self._numbering = [
            f"%spaced = {_WORKGROUP}",
            f"%gap = arith.constant {gap} : index",
            "%group = arith.divui %spaced, %gap : index",
            "%place = arith.remui %spaced, %gap : index",
        ]
        body, self._lines, self._scopes = self._lines, [], [{}]
        for _ in self.when(self.define("arith.index_cast %place : index to i64", INT64).eq(0)):
            self._lines += body
        self.groups, self.gap = self.groups * gap, gap

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within this, generators do not divide work among workgroups: the caller already has."""
        before, self.is_alone = self.is_alone, True
        yield
        self.is_alone = before

    def read_sizes_from(self, table: MemRef) -> None:
        """Call this after the last binding, and before any other code."""
        self._table, self._size_scope = table, dict(self._scopes[0])
        self._size_lines, self._lines = self._lines, []

    @contextmanager
    def own_size(self, value: Value, most: int) -> Iterator[int]:
        """A size from 1 to `most` that the kernel has computed, such as the rows of its block."""
        dim = Dim("own", 1, most, -1 - len(self._own_sizes))
        self._own_sizes[dim] = value
        yield Size.of(dim)
        del self._own_sizes[dim]

    def free_size(self, size: Size) -> Value:
        """Computed once, at the top of the function, unless it depends on an `own_size`."""
        if dims_of(size)[0] in self._own_sizes:
            return self._polynomial(size)
        outer = self._lines, self._scopes
        self._lines, self._scopes = self._size_lines, [self._size_scope]
        value = self._polynomial(size)
        self._lines, self._scopes = outer
        return value

    def _polynomial(self, size: Size) -> Value:
        terms = (math.prod(map(self._factor, factors), start=n) for factors, n in size.terms)
        return self.unify(sum(terms))[0]

    def _factor(self, factor: Factor) -> Any:
        if isinstance(factor, Positive):
            return greatest(self.size(factor.operand), 0)
        if not isinstance(factor, Dim):
            return self.size(factor.dividend) // self.size(maximum(factor.divisor, 1))
        if factor in self._own_sizes:
            return self._own_sizes[factor]
        assert self._table, "a kernel with free sizes needs their table"
        if factor not in self._dims:
            self._dims[factor] = self._table.load(factor.slot)
        return self._dims[factor]
