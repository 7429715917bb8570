"""Loads a matmul's operands, which may be stored in fewer bits than they are multiplied in."""

from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.bfloat16 import WithBfloat16
from firebrick.compile.codegen.matrices import Operand
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import HALF_BITS, Index, Masked, Value, fma
from firebrick.compile.ir.expressions import BFLOAT16, FLOAT32, INT32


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
            words = as_pairs(self.raw(at, _doubled(count), 1))
        else:
            first, second = (self.raw(at + k, count, stride) for k in (0, self.operand.pair_gap))
            words = interleaved(first, second)
        return words if lanes else words.lane(0)

    def raw(self, at: Index, lanes: int, stride: int = 1) -> Value:
        """Elements for `as_pairs` or `interleaved`."""
        if self.memory.dtype == BFLOAT16:
            return self.memory.bits().load(at, lanes, stride)
        return self.memory.load(at, lanes, stride).cast(FLOAT32)


def as_pairs(values: Value) -> Value:
    """Words of neighbouring lanes. `values` are float32, or the bits of bfloat16."""
    return _bfloat16(values).reinterpreted(INT32)


def interleaved(first: Value, second: Value) -> Value:
    """Words that pair each lane of `first` with the same lane of `second`."""
    both, count = _bfloat16(first.joined(second)), first.lanes or 1
    return as_pairs(both.shuffle(both, (i + k for i in range(count) for k in (0, count))))


def _bfloat16(values: Value) -> Value:
    return values if values.dtype == HALF_BITS else values.narrowed(BFLOAT16)


def _doubled(lanes: int) -> int:
    return Masked(2 * lanes, 2 * lanes.active) if isinstance(lanes, Masked) else 2 * lanes


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """total + a * b for a `Reader`'s words. For bfloat16 pairs, a * b is their dot product."""
    if a.is_float:
        return fma(a, b, total)
    a, b = a.kernel.unify(a, b)
    assert isinstance(a.kernel, WithBfloat16)
    return a.kernel.dot.multiply_add(a, b, total)
