"""The builder of a GPU kernel: a workgroup of threads, which work in phases between barriers.

An emulated workgroup is the same code for a CPU, with each phase as a loop over the threads.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.expressions import INT64
from firebrick.runtime.manifest import aligned
from firebrick.runtime.sizes import bound, ceil_div, is_free, multiple_of

THREADS = 256
# For a free number of items. That fills any GPU twice, and a small call starts few idle ones.
MAX_GROUPS = 2048
# Sizes of the shared memory pool. Every GPU has the largest, and a smaller one lets more workgroups
# run at once.
SHARED_SIZES = (4 << 10, 18 << 10, 48 << 10)
_SPACE = "#gpu.address_space<workgroup>"


@dataclass(frozen=True)
class _Shared(MemRef):
    @property
    def type(self) -> str:
        return f"{super().type[:-1]}, {_SPACE}>"


class Workgroup(Builder):
    """Builds a GPU kernel.

    Code outside `threads` must be uniform across the threads, and must not touch shared memory.
    """

    keeps_denormals = True
    translation = f" workgroup_size = [{THREADS}, 1, 1]"

    def __init__(self) -> None:
        super().__init__()
        self._exchanges: dict[np.dtype, MemRef] = {}
        self._shared: list[tuple[MemRef, int]] = []  # with their byte offsets
        self._shared_bytes = 0

    def function(self, name: str) -> str:
        header, _, body = super().function(name).partition("\n")
        lines = [f"%shared = memref.get_global @shared : {self._pool()}"] if self._shared else []
        for number, (memory, start) in enumerate(self._shared):
            lines += [
                f"%start{number} = arith.constant {start} : index",
                f"{memory.name} = memref.view %shared[%start{number}][]"
                f" : {self._pool()} to {memory.type}",
            ]
        return "\n".join([header, *lines, body])

    def globals(self) -> str:
        """Declares the shared memory as one global pool.

        With an allocation in each kernel, IREE would launch every kernel with the sum of its
        executable's allocations.
        """
        return f'memref.global "private" @shared : {self._pool()}' if self._shared else ""

    def _pool(self) -> str:
        size = min(size for size in SHARED_SIZES if size >= self._shared_bytes)
        return f"memref<{size}xi8, {_SPACE}>"

    def views(self, parts: Iterable[tuple[np.dtype, int, int]]) -> list[MemRef]:
        """IREE drops a subspan's offset on CUDA, so each array carries its own."""
        arrays = [(dtype, size, at // dtype.itemsize) for dtype, size, at in parts]
        whole = super().views((dtype, start + size, 0) for dtype, size, start in arrays)
        return [replace(view, start=start) for view, (*_, start) in zip(whole, arrays, strict=True)]

    def threads(self) -> Iterator[Value]:
        """Runs the body of the `for` in every thread, as one phase.

        Python runs the body once. A `barrier` orders it before the next phase.
        """
        number = self.pure("gpu.thread_id x", INT64)
        yield self.pure(f"arith.index_cast {number.name} : index to i64", INT64)

    def barrier(self) -> None:
        self.write("gpu.barrier")

    def shared(self, dtype: np.dtype, size: int) -> MemRef:
        memory = _Shared(self, next(self._names), dtype, bound(size))
        self._shared.append((memory, self._shared_bytes))
        self._shared_bytes += aligned(memory.size * dtype.itemsize)
        return memory

    def registers(self, dtype: np.dtype, size: int) -> Callable[[Value], MemRef]:
        """A per-thread array that lasts across phases. One from `stack` lasts for one phase."""
        memory = self.stack(dtype, size)
        return lambda thread: memory

    def exchange(self, dtype: np.dtype) -> MemRef:
        """A shared array with an element for each thread, reused by all the kernel's stages."""
        if dtype not in self._exchanges:
            self._exchanges[dtype] = self.shared(dtype, THREADS)
        return self._exchanges[dtype]

    def share(self, items: int) -> Iterator[Index]:
        """Gives each workgroup one item, or of a free number, none or several.

        Inside `alone`, this workgroup loops over them all. So an item that uses shared memory must
        end with a barrier.
        """
        if self.is_alone:
            return self.each(0, items)
        if is_free(items):
            if self.groups == 1:  # a kernel's other variants stride over the first one's grid
                self.groups = min(bound(items), MAX_GROUPS)
            return self.each(self.group(), items, self.groups)
        self.groups = items
        return iter([self.group()])

    def spread(self, items: int) -> Iterator[Value]:
        """Gives each thread one item."""
        for block in self.share(ceil_div(items, THREADS)):
            for thread in self.threads():
                item = thread + block * THREADS
                for _ in self.when(not multiple_of(items) % THREADS or item < items):
                    yield item

    def fused(self, a: Value, b: Value, c: Value) -> Value:
        return self.pure(f"math.fma {a.name}, {b.name}, {c.name} : {a.type}", a.dtype, a.lanes)

    def unary(self, op: str, x: Value) -> Value:
        if op != "math.sqrt":
            return super().unary(op, x)
        # IREE's math.sqrt is approximate on a GPU. A thread's vectors have one lane.
        one = x.lane(0)
        call = f'llvm.call_intrinsic "llvm.sqrt.{one.type}"({one.name})'
        return self.pure(f"{call} : ({one.type}) -> {one.type}", x.dtype).broadcast(x.lanes)


class EmulatedWorkgroup(Workgroup):
    translation = ""

    def threads(self) -> Iterator[Value]:
        # Threads run in a shuffled order, so that a race within a phase shows in the results.
        for iteration in self.each(0, THREADS):
            yield self.unify((iteration * 77 + 13) % THREADS)[0]

    def barrier(self) -> None:
        pass

    def shared(self, dtype: np.dtype, size: int) -> MemRef:
        return self.stack(dtype, size)

    def registers(self, dtype: np.dtype, size: int) -> Callable[[Value], MemRef]:
        memory = self.stack(dtype, THREADS * size)
        return lambda thread: replace(memory, start=thread * size)
