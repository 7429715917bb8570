"""How a matmul is divided among workgroups, warps and threads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES, WARP, Gpu
from firebrick.compile.codegen.gpu.workgroup import THREADS
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import FLOAT32, FLOATS_16_BIT
from firebrick.runtime.sizes import ceil_div

WARPS = THREADS // WARP
LANES = 4, 8  # of a warp on the CUDA cores, down and across its part of the tile
GEMV_COLUMNS = 4  # of a thread, which all use each input that it loads
SUMS_PADDING = 8  # so that the rows that a warp stores at once fall in different banks


@dataclass(frozen=True)
class Arithmetic:
    operands: np.dtype  # as they lie in shared memory
    sums: np.dtype
    is_tensor: bool

    @staticmethod
    def of(matrices: Matrices, gpu: Gpu) -> "Arithmetic":
        kinds = {each.rounding or each.buffer.dtype for each in (matrices.left, matrices.right)}
        kind, *others = kinds - {np.dtype(np.int8)}  # which is exact in any float
        if gpu.tensor_cores and kind in FLOATS_16_BIT and not (others or matrices.quantized):
            return Arithmetic(kind, matrices.dtype, is_tensor=True)
        is_tf32 = gpu.tf32 and matrices.dtype == FLOAT32
        return Arithmetic(matrices.dtype, matrices.dtype, is_tensor=is_tf32)

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.operands.itemsize

    @property
    def step(self) -> int:
        """The steps of K that a warp multiplies at once."""
        return self.lanes * (2 if self.is_tensor else 1)

    def padding(self, *, is_along_k: bool, stacked: int) -> int:
        """The bytes after each line of a slice, with which a warp reads it without a conflict."""
        if is_along_k:
            return VECTOR_BYTES
        if self.is_tensor:  # TF32 reads 8 words from each of 4 lines
            return VECTOR_BYTES * (2 if self.operands == FLOAT32 else 1)
        return VECTOR_BYTES if stacked > 1 else 0


@dataclass(frozen=True)
class Tiling:
    arithmetic: Arithmetic
    height: int
    width: int
    warp_tile: tuple[int, int]
    slice_k: int  # the steps of K in one turn of the main loop
    stages: int  # the most slices that shared memory holds; a GEMV has none
    parts: int = 1  # workgroups that divide one tile's K, and whose sums a second launch adds

    @property
    def ways(self) -> int:
        """How many warps divide each slice's steps of K."""
        return WARPS * math.prod(self.warp_tile) // (self.height * self.width)

    @property
    def is_alone(self) -> bool:
        """Cells of 8 by 8 on the CUDA cores take over half of a multiprocessor's registers."""
        return self.has_most_sums and not self.arithmetic.is_tensor

    @property
    def has_most_sums(self) -> bool:
        return math.prod(self.warp_tile) >= 64 * WARP

    def tiles(self, shape: Shape) -> tuple[int, int, int]:
        batch, rows, columns = shape
        return batch, ceil_div(rows, self.height), ceil_div(columns, self.width)

    def slices(self, k_size: int) -> int:
        """Of each part."""
        return ceil_div(k_size, self.slice_k * self.parts)


class Tile(NamedTuple):
    """A workgroup's work: where its results begin, and its steps of K."""

    matrix: Index
    top: Value
    edge: Value
    start: Value
    stop: Value
