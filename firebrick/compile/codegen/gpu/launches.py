"""What one statement of the IR becomes on a GPU: kernels that run in turn, and their scratch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from firebrick.compile.codegen.gpu.hardware import Gpu
from firebrick.compile.codegen.gpu.workgroup import THREADS, Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.ir.expressions import Buffer
from firebrick.runtime.sizes import bound

SCRATCH_ALIGNMENT = 256


class Bindings(Mapping[Buffer, MemRef]):
    """A kernel's arrays. A buffer becomes one of its parameters when it is first looked up.

    Buffers that lie in one place share a parameter, since LLVM takes any two for separate memory.
    """

    def __init__(self, kernel: Workgroup, firsts: Mapping[Buffer, Buffer]) -> None:
        self._kernel, self._firsts = kernel, firsts
        self.parameters: dict[Buffer, MemRef] = {}

    def __getitem__(self, buffer: Buffer) -> MemRef:
        if (first := self._firsts[buffer]) not in self.parameters:
            self.parameters[first] = self._kernel.binding(first.dtype, first.size)
        return replace(self.parameters[first], dtype=buffer.dtype, size=bound(buffer.size))

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._firsts)

    def __len__(self) -> int:
        return len(self._firsts)


class Launches:
    def __init__(
        self,
        gpu: Gpu,
        builder: Callable[[Gpu, int], Workgroup],
        firsts: Mapping[Buffer, Buffer],
        sizes: Buffer | None,
    ) -> None:
        """`firsts` maps each of the statement's buffers to the first that lies where it does."""
        self.gpu, self._builder, self._firsts, self._sizes = gpu, builder, dict(firsts), sizes
        self.kernels: list[tuple[Workgroup, Bindings]] = []
        self.offsets: dict[Buffer, int] = {}  # of the scratch buffers
        self.scratch_bytes = 0

    def begin(self, threads: int = THREADS) -> tuple[Workgroup, Bindings]:
        """Starts a kernel, which runs once those before it have finished."""
        kernel = self._builder(self.gpu, threads)
        self.kernels.append((kernel, memories := Bindings(kernel, self._firsts)))
        if self._sizes:
            kernel.read_sizes_from(memories[self._sizes])
        return kernel, memories

    def scratch(self, dtype: np.dtype, size: int) -> Buffer:
        """A buffer in the workspace, which lasts through these kernels and starts as garbage."""
        buffer = Buffer(dtype, size)
        self._firsts[buffer], self.offsets[buffer] = buffer, self.scratch_bytes
        end = self.scratch_bytes + max(buffer.byte_size, 1)
        self.scratch_bytes = end + -end % SCRATCH_ALIGNMENT
        return buffer
