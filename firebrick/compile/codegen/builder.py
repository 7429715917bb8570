"""Builds one kernel as an MLIR function: its bindings, its stack and its workgroups."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Emitter, Value
from firebrick.compile.ir.expressions import INT32, INT64

# Spares IREE its tiling and bufferization, which would find nothing to do.
_SCHEDULED = "pipeline = #iree_codegen.no_pipeline"


class Builder(Emitter):
    """One kernel. `groups` copies of it run in parallel, each knowing its own `group()`."""

    translation = ""  # extra text for the function's translation_info

    def __init__(self) -> None:
        super().__init__()
        self.groups = 1
        self.shared_work = 0  # instructions on single elements that threads can divide
        self.stack_bytes = 0
        self.is_alone = False
        self._parameters: list[str] = []
        self._prologue: list[str] = []

    def function(self, name: str) -> str:
        body = "\n".join(self._prologue + self._lines)
        info = f"translation_info = #iree_codegen.translation_info<{_SCHEDULED}{self.translation}>"
        header = f"func.func @{name}({', '.join(self._parameters)}) attributes {{{info}}}"
        return f"{header} {{\n{body}\nreturn\n}}"

    def globals(self) -> str:
        """The globals that the function uses. Kernels share an executable only if these match."""
        return ""

    def binding(self, dtype: np.dtype, size: int) -> MemRef:
        """Adds a buffer to the function's parameters."""
        return self.views([(dtype, size, 0)])[0]

    def views(self, parts: Iterable[tuple[np.dtype, int, int]]) -> list[MemRef]:
        """Adds one buffer parameter that holds several arrays: (dtype, size, byte offset)."""
        self._parameters.append(f"{(binding := next(self._names))}: !stream.binding")
        memories = []
        for dtype, size, start in parts:
            memories.append(memory := MemRef(self, next(self._names), dtype, size))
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
        memory = MemRef(self, next(self._names), dtype, size)
        self.stack_bytes += size * dtype.itemsize + 64
        self._prologue.append(f"{memory.name} = memref.alloca() alignment = 64 : {memory.type}")
        return memory

    def group(self) -> Value:
        number = self.pure("stream.dispatch.workgroup.id[0] : index", INT64)
        return self.pure(f"arith.index_cast {number.name} : index to i64", INT64)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within this, generators do not divide work among workgroups: the caller already has."""
        before, self.is_alone = self.is_alone, True
        yield
        self.is_alone = before
