"""A GPU kernel's arrays are LLVM's pointers, so that a load can state its space and alignment."""

from dataclasses import dataclass, replace

from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES
from firebrick.compile.codegen.memory import Access, MemRef
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.expressions import INT64

GENERIC, GLOBAL, SHARED = "!llvm.ptr", "!llvm.ptr<1>", "!llvm.ptr<3>"


@dataclass(frozen=True)
class Pointers(Access):
    type: str
    written: set[str]  # the kernel's record of the arrays that it stores to
    is_aligned: bool = False
    has_masks = False

    def load(self, memory: MemRef, at: Index, lanes: int | None) -> Value:
        kernel, stored = memory.kernel, memory.stored
        operand = f"{address(memory, at)} {self._alignment(memory, lanes)}"
        text = f"llvm.load {operand} : {self.type} -> {kernel.type_of(stored, lanes)}"
        return kernel.define(text, stored, lanes)

    def store(self, memory: MemRef, at: Index, value: Value) -> None:
        self.written.add(memory.name)
        operands = f"{value.name}, {address(memory, at)} {self._alignment(memory, value.lanes)}"
        memory.kernel.write(f"llvm.store {operands} : {value.type}, {self.type}")

    def _alignment(self, memory: MemRef, lanes: int | None) -> str:
        size = memory.stored.itemsize * ((lanes or 1) if self.is_aligned else 1)
        return f"<alignment = {min(size & -size, VECTOR_BYTES)}>"


def aligned(memory: MemRef) -> MemRef:
    """The same array, with a promise that each vector starts at a multiple of its size, up to 16.

    Such a vector is one instruction. A broken promise is a fault on a GPU.
    """
    assert isinstance(memory.access, Pointers)
    return replace(memory, access=replace(memory.access, is_aligned=True))


def address(memory: MemRef, at: Index) -> str:
    """The name of a pointer to an element. `at` may be of any integer type."""
    assert isinstance(memory.access, Pointers)
    kernel, kind, pointer = memory.kernel, memory.access.type, memory.name
    for step in memory.start, at:
        if type(step) is not int or step:
            (index,) = kernel.unify(step)
            types = f"({kind}, {index.type}) -> {kind}, {kernel.type_of(memory.stored)}"
            text = f"llvm.getelementptr {pointer}[{index.name}] : {types}"
            pointer = kernel.define(text, INT64).name
    return pointer
