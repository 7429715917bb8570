"""Loads a matmul's operands, which may be stored in fewer bits than they are multiplied in."""

from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.matrices import Operand
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import HALF_BITS, Index, Masked, Value, fma
from firebrick.compile.ir.expressions import BFLOAT16, FLOAT32, INT32

_BF16 = "llvm.x86.avx512bf16"
_LANES = 16  # float32 lanes in an AVX-512 bfloat16 instruction


@dataclass(frozen=True)
class Reader:
    """Loads an operand as the words that are multiplied: floats, or bfloat16 pairs in an int32."""

    memory: MemRef
    operand: Operand
    dtype: np.dtype

    def load(self, at: Index, lanes: int | None = None, stride: int = 1) -> Value:
        if self.operand.pair_gap is None:
            value, rounding = self.memory.load(at, lanes, stride), self.operand.rounding
            return value.rounded(rounding) if rounding else value.cast(self.dtype)
        count = lanes or 1
        if self.operand.pair_gap == 1 and (stride == 2 or count == 1):
            pairs = self._as_bf16(self._raw(at, _doubled(count), 1))
        else:
            first, second = (self._raw(at + k, count, stride) for k in (0, self.operand.pair_gap))
            both = self._as_bf16(first.shuffle(second, range(2 * count)))
            pairs = both.shuffle(both, (i + k for i in range(count) for k in (0, count)))
        words = pairs.reinterpreted(INT32)
        return words if lanes else words.lane(0)

    def _raw(self, at: Index, lanes: int, stride: int) -> Value:
        if self.memory.dtype == BFLOAT16:
            return self.memory.bits().load(at, lanes, stride)
        return self.memory.load(at, lanes, stride).cast(FLOAT32)

    def _as_bf16(self, values: Value) -> Value:
        if values.dtype == HALF_BITS:
            return values
        if values.lanes != 2 * _LANES:
            return values.narrowed(BFLOAT16)
        low, high = (values.shuffle(values, range(at, at + _LANES)) for at in (0, _LANES))
        pairs, kernel = f"vector<{values.lanes}xbf16>", values.kernel
        call = f'llvm.call_intrinsic "{_BF16}.cvtne2ps2bf16.512"({high.name}, {low.name})'
        result = kernel.pure(f"{call} : ({low.type}, {low.type}) -> {pairs}", BFLOAT16)
        text = f"arith.bitcast {result.name} : {pairs} to vector<{values.lanes}xi16>"
        return kernel.pure(text, HALF_BITS, values.lanes)


def _doubled(lanes: int) -> int:
    return Masked(2 * lanes, 2 * lanes.active) if isinstance(lanes, Masked) else 2 * lanes


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """total + a * b for a `Reader`'s words. For bfloat16 pairs, a * b is their dot product."""
    if a.is_float:
        return fma(a, b, total)
    kernel, pairs = a.kernel, f"vector<{2 * _LANES}xbf16>"
    left, right = (
        kernel.pure(f"vector.bitcast {x.name} : {x.type} to {pairs}", BFLOAT16).name
        for x in kernel.unify(a, b)
    )
    call = f'llvm.call_intrinsic "{_BF16}.dpbf16ps.512"({total.name}, {left}, {right})'
    return kernel.pure(
        f"{call} : ({total.type}, {pairs}, {pairs}) -> {total.type}", FLOAT32, _LANES
    )
