"""What kernels need to know about a CPU."""

from dataclasses import dataclass

import numpy as np

CACHE_LINE = 64


@dataclass(frozen=True)
class VectorUnit:
    """A CPU's vector registers, and the matmul tile that fits in them beside the operands."""

    register_bytes: int
    tile_rows: int
    tile_vectors: int
    stack_bytes: int = 512 << 10  # for a kernel; a quarter of this stays in any L2 cache
    converts_float16: bool = True
    multiplies_bf16: bool = False

    def lanes(self, dtype: np.dtype) -> int:
        return self.register_bytes // max(dtype.itemsize, 4)


# SSE has no FMA, so each multiplication needs a register for its result.
SSE = VectorUnit(register_bytes=16, tile_rows=4, tile_vectors=2, converts_float16=False)
AVX2 = VectorUnit(register_bytes=32, tile_rows=6, tile_vectors=2)  # 12 of 16 registers
AVX512 = VectorUnit(register_bytes=64, tile_rows=6, tile_vectors=4)  # 24 of 32
AVX512_BF16 = VectorUnit(register_bytes=64, tile_rows=6, tile_vectors=4, multiplies_bf16=True)
NEON = VectorUnit(register_bytes=16, tile_rows=6, tile_vectors=4)  # 24 of 32
