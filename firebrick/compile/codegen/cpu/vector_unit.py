"""What kernels need to know about a CPU."""

from dataclasses import dataclass, replace

import numpy as np

from firebrick.compile.codegen import integer_dots
from firebrick.compile.codegen.amx import TileUnit
from firebrick.compile.codegen.bfloat16 import Dot
from firebrick.compile.codegen.integer_dots import IntegerDot

CACHE_LINE = 64


@dataclass(frozen=True)
class VectorUnit:
    """A CPU's vector registers, and the matmul tile that fits in them beside the operands."""

    register_bytes: int
    tile_rows: int
    tile_vectors: int
    stack_bytes: int = 512 << 10  # for a kernel; a quarter of this stays in any L2 cache
    converts_float16: bool = True
    integer_dot: IntegerDot = integer_dots.AVX2  # with which it multiplies quantized weights
    dot: Dot | None = None  # with which it multiplies bfloat16
    tiles: TileUnit | None = None  # with which it multiplies whole matrices of bfloat16

    def lanes(self, dtype: np.dtype) -> int:
        return self.register_bytes // max(dtype.itemsize, 4)


# SSE has no FMA, so each multiplication needs a register for its result.
SSE = VectorUnit(16, 4, 2, converts_float16=False, integer_dot=integer_dots.SSSE3)
AVX2 = VectorUnit(32, 6, 2, integer_dot=integer_dots.AVX2)  # its tile is 12 of 16 registers
AVX512 = VectorUnit(64, 6, 4, integer_dot=integer_dots.AVX512)  # 24 of 32
NEON = VectorUnit(16, 6, 4, integer_dot=integer_dots.NEON)  # 24 of 32

AVX_VNNI = replace(AVX2, integer_dot=integer_dots.AVX_VNNI)
AVX512_VNNI = replace(AVX512, integer_dot=integer_dots.AVX512_VNNI)
NEON_DOT = replace(NEON, integer_dot=integer_dots.SDOT)

_X86 = "llvm.x86.avx512bf16"
AVX512_BF16 = replace(AVX512_VNNI, dot=Dot(f"{_X86}.dpbf16ps.512", 16, f"{_X86}.cvtne2ps2bf16.512"))
AMX = replace(AVX512_BF16, tiles=TileUnit("llvm.x86.tdpbf16ps", side=16, block=2))
NEON_BF16 = replace(NEON_DOT, dot=Dot("llvm.aarch64.neon.bfdot", 4))
