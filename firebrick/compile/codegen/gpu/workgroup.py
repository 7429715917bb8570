"""The builder of a GPU kernel. As in CUDA C, the code is that of one thread."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.gpu.hardware import MOST_THREADS, WARP, Gpu
from firebrick.compile.codegen.gpu.pointers import GENERIC, Pointers
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.expressions import BOOL, FLOAT64, INT32, INT64
from firebrick.runtime.sizes import bound, ceil_div, is_free, multiple_of

THREADS = 256
# For a free number of items. That fills any GPU twice, and a small call starts few idle ones.
MAX_GROUPS = 2048
SHARED_ALIGNMENT = 128  # one row of the banks

Shuffle = Literal["idx", "up", "down", "bfly"]


class Workgroup(Builder, ABC):
    """Every thread of the workgroup must reach a `barrier`, and every lane of a warp a `shuffle`.

    So neither belongs in `spread`, or under a branch or a loop that differs between those threads.
    """

    keeps_denormals = True
    spaces: tuple[str, str]  # the types of pointers to global and to shared memory

    def __init__(self, gpu: Gpu, threads: int = THREADS) -> None:
        assert not threads % WARP and threads <= MOST_THREADS
        super().__init__()
        self.gpu, self.threads, self.shared_bytes = gpu, threads, 0
        self.resident = 0  # if set, the workgroups that a multiprocessor's registers must hold
        self.thread = Value(self, "%thread", INT64)
        self._pointers: list[str] = []
        self._operands: list[str] = []
        self._written: set[str] = set()
        self._shared_end = 0

    @property
    def lane(self) -> Value:
        return self.thread % WARP

    @property
    def warp(self) -> Value:
        return self.thread // WARP

    def group(self) -> Value:
        return Value(self, "%group", INT64)

    def share(self, items: int) -> Iterator[Index]:
        """Gives each workgroup one item, or of a free number, none or several.

        So if their number is free, an item that uses shared memory must end with a barrier.
        """
        if is_free(items):
            if self.groups == 1:  # a kernel's other variants stride over the first one's grid
                self.groups = max(1, min(bound(items), MAX_GROUPS))
            return self.each(self.group(), items, self.groups)
        self.groups = max(1, items)
        return iter([self.group()] * bool(items))

    def spread(self, items: int) -> Iterator[Value]:
        """Gives each thread one item."""
        for block in self.share(ceil_div(items, self.threads)):
            item = self.thread + block * self.threads
            for _ in self.when(not multiple_of(items) % self.threads or item < items):
                yield item

    @abstractmethod
    def barrier(self) -> None:
        """Waits for the workgroup, whose stores to shared and global memory are then visible."""

    @abstractmethod
    def warp_barrier(self) -> None:
        """The same, among the lanes of a warp."""

    def shuffle(self, value: Value, how: Shuffle, by: Index) -> Value:
        """The scalar of lane `by`, lane - `by`, lane + `by` or lane ^ `by`.

        A lane that would look past either end of the warp gets its own value.
        """
        if value.is_float:
            bits = value.bitcast(INT64 if value.dtype == FLOAT64 else INT32)
            return self.shuffle(bits, how, by).bitcast(value.dtype)
        if value.dtype.itemsize == 8:
            low, high = (self.shuffle(x.cast(INT32), how, by) for x in (value, value >> 32))
            return (high.cast(INT64) << 32 | low.cast(INT64) & 0xFFFFFFFF).cast(value.dtype)
        by = self.unify(by)[0].cast(INT32)
        return self._shuffle_word(value.cast(INT32), how, by).cast(value.dtype)

    @abstractmethod
    def _shuffle_word(self, word: Value, how: Shuffle, by: Value) -> Value: ...

    def intrinsic(
        self, name: str, *operands: Value | tuple[str, str], results: Sequence[np.dtype] = ()
    ) -> list[Value]:
        """Calls `llvm.NAME`. An operand that is no `Value` is given as its name and type."""
        pairs = [(x.name, x.type) if isinstance(x, Value) else x for x in operands]
        names, types = (", ".join(pair[n] for pair in pairs) for n in (0, 1))
        call = f'llvm.call_intrinsic "llvm.{name}"({names}) : ({types}) ->'
        given = ", ".join(map(self.type_of, results))
        if not results:
            self.write(f"{call} ()")
            return []
        if len(results) == 1:
            return [self.define(f"{call} {given}", results[0])]
        struct = f"!llvm.struct<({given})>"
        whole = self.define(f"{call} {struct}", BOOL).name
        parts = (f"llvm.extractvalue {whole}[{n}] : {struct}" for n in range(len(results)))
        return list(map(self.define, parts, results))

    def views(self, parts: Iterable[tuple[np.dtype, int, int]]) -> list[MemRef]:
        self._pointers.append(name := next(self._names))
        access = Pointers(self.spaces[0], self._written)
        return [
            MemRef(self, name, dtype, bound(size), at // dtype.itemsize, access)
            for dtype, size, at in parts
        ]

    def operand(self) -> Value:
        self._operands.append(name := next(self._names))
        return Value(self, name, INT32).cast(INT64)

    def stack(self, dtype: np.dtype, size: int) -> MemRef:
        """A thread's own array. It stays in registers if every index into it is a constant."""
        memory = self._array(dtype, size, GENERIC)
        self._prologue += self._allocation(memory.name, memory.size * dtype.itemsize)
        return memory

    def shared(self, dtype: np.dtype, size: int) -> MemRef:
        memory, start, kind = (
            self._array(dtype, size, self.spaces[1]),
            self._shared_end,
            self.spaces[1],
        )
        self._prologue.append(
            f"{memory.name} = llvm.getelementptr %shared[{start}] : ({kind}) -> {kind}, i8"
        )
        rows = math.ceil(memory.size * dtype.itemsize / SHARED_ALIGNMENT)
        self._shared_end += rows * SHARED_ALIGNMENT
        self.shared_bytes = max(self.shared_bytes, self._shared_end)
        assert self.shared_bytes <= self.gpu.shared_bytes, "too much shared memory"
        return memory

    @contextmanager
    def borrowing_shared(self) -> Iterator[None]:
        """Later arrays may overlap those that are made in this, so end it with a barrier."""
        end = self._shared_end
        yield
        self._shared_end = end

    def guard(self, expected: float) -> None:
        """Gives a finished kernel one more binding, two float64, and one more operand.

        If that operand is 1 or 2 and the first or second is not `expected`, the kernel does
        nothing. Only one of two neighbours is aligned as a binding has to be.
        """
        body, self._lines, self._scopes = self._lines, [], [dict(self._size_scope)]
        words, which = self.binding(FLOAT64, 2), self.operand()
        with self.loop(0, which, carry=[self.constant(True, BOOL)]) as (n, runs):
            runs.update([words.load(n).eq(expected)])
        for _ in self.when(runs[0]):
            self._lines += body

    def fused(self, a: Value, b: Value, c: Value) -> Value:
        return self._exactly("fma", a, b, c)

    def unary(self, op: str, x: Value) -> Value:
        # IREE's math.sqrt is approximate on a GPU.
        return self._exactly("sqrt", x) if op == "math.sqrt" else super().unary(op, x)

    def _exactly(self, intrinsic: str, *operands: Value) -> Value:
        names, x = ", ".join(each.name for each in operands), operands[0]
        types = f"({', '.join([x.type] * len(operands))}) -> {x.type}"
        call = f'llvm.call_intrinsic "llvm.{intrinsic}"({names}) : {types}'
        return self.pure(call, x.dtype, x.lanes)

    def _array(self, dtype: np.dtype, size: int, kind: str) -> MemRef:
        access = Pointers(kind, self._written)
        return MemRef(self, next(self._names), dtype, bound(size), access=access)

    @abstractmethod
    def _allocation(self, name: str, size: int) -> list[str]:
        """The lines that give each thread `size` bytes under this name."""


def allocation(name: str, size: int) -> list[str]:
    """The lines that put `size` bytes on the stack."""
    return [
        f"{name}_size = arith.constant {max(size, 1)} : i64",
        f"{name} = llvm.alloca {name}_size x i8 {{alignment = 16 : i64}} : (i64) -> {GENERIC}",
    ]
