"""The instructions with which CPUs multiply small integers. Their names are LLVM's.

Each int32 lane sums for one output. It multiplies a *word* of that output's weights by a word of
activations, which all lanes share. A word has four bytes, or two int16.
"""

from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.values import Value
from firebrick.compile.ir.expressions import INT32

INT8, INT16, UINT16 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.uint16)


def call(intrinsic: str, dtype: np.dtype, lanes: int, *operands: Value) -> Value:
    kernel = operands[0].kernel
    names, types = (", ".join(getattr(x, part) for x in operands) for part in ("name", "type"))
    text = f'llvm.call_intrinsic "{intrinsic}"({names}) : ({types}) -> '
    return kernel.pure(text + kernel.type_of(dtype, lanes), dtype, lanes)


@dataclass(frozen=True)
class IntegerDot:
    """Multiplies bytes, and adds each four products to an int32, in one instruction."""

    intrinsic: str
    lanes: int
    signed: bool = True  # whether the weights may be negative; the activations always may

    def word(self, bits: int) -> np.dtype:
        """The type that weights of this many bits, and their activations, are multiplied in."""
        return INT8

    def offset(self, bits: int) -> int:
        """What `words` adds to each weight."""
        return 0 if self.signed or bits == 4 else 128

    def words(self, line: Value, bits: int) -> list[Value]:
        """The operands in a vector of stored bytes: its runs in order, each in one word or two."""
        if bits == 8:
            return [line ^ -128 if self.offset(bits) else line]
        pairs = line.reinterpreted(UINT16)
        return [(each & 0x0F0F).reinterpreted(INT8) for each in (pairs, pairs >> 4)]

    def multiply_add(self, weights: Value, activations: Value, total: Value | None) -> Value:
        """`total` is None at the start of a group, and may hold no more than one."""
        total = weights.kernel.constant(0, INT32, self.lanes) if total is None else total
        return call(self.intrinsic, INT32, self.lanes, total, weights, activations)

    def sums(self, total: Value) -> Value:
        return total


@dataclass(frozen=True)
class WideningDot(IntegerDot):
    """Multiplies int16, and adds each two products to an int32.

    A run becomes a word of its even inputs and a word of its odd ones, since shifts make those.
    """

    def word(self, bits: int) -> np.dtype:
        return INT16

    def words(self, line: Value, bits: int) -> list[Value]:
        pairs = line.reinterpreted(INT16)
        if bits == 8:
            return [pairs << 8 >> 8, pairs >> 8]
        return [pairs >> shift & 15 for shift in (0, 8, 4, 12)]

    def multiply_add(self, weights: Value, activations: Value, total: Value | None) -> Value:
        products = self.pairs(weights, activations)
        return products if total is None else total + products

    def pairs(self, a: Value, b: Value) -> Value:
        return call(self.intrinsic, INT32, self.lanes, a * b)


@dataclass(frozen=True, kw_only=True)
class X86Dot(WideningDot):
    """pmaddwd, and for 4 bits pmaddubsw, which multiplies twice as many at a time.

    pmaddubsw sums in int16. That holds half a group at 15 * 127 each, but not even two products of
    8 bits.
    """

    bytes_intrinsic: str

    def word(self, bits: int) -> np.dtype:
        return INT8 if bits == 4 else INT16

    def words(self, line: Value, bits: int) -> list[Value]:
        return (IntegerDot if bits == 4 else WideningDot).words(self, line, bits)

    def multiply_add(self, weights: Value, activations: Value, total: Value | None) -> Value:
        if weights.dtype == INT16:
            return super().multiply_add(weights, activations, total)
        products = call(self.bytes_intrinsic, INT16, 2 * self.lanes, weights, activations)
        return products if total is None else total + products

    def pairs(self, a: Value, b: Value) -> Value:
        return call(self.intrinsic, INT32, self.lanes, a, b)

    def sums(self, total: Value) -> Value:
        if total.dtype == INT32:
            return total
        return self.pairs(total, total.kernel.constant(1, INT16, total.lanes))


SSSE3 = X86Dot("llvm.x86.sse2.pmadd.wd", 4, bytes_intrinsic="llvm.x86.ssse3.pmadd.ub.sw.128")
AVX2 = X86Dot("llvm.x86.avx2.pmadd.wd", 8, bytes_intrinsic="llvm.x86.avx2.pmadd.ub.sw")
AVX512 = X86Dot(
    "llvm.x86.avx512.pmaddw.d.512", 16, bytes_intrinsic="llvm.x86.avx512.pmaddubs.w.512"
)
AVX_VNNI = IntegerDot("llvm.x86.avx512.vpdpbusd.256", 8, signed=False)
AVX512_VNNI = IntegerDot("llvm.x86.avx512.vpdpbusd.512", 16, signed=False)
NEON = WideningDot("llvm.aarch64.neon.saddlp", 4)
SDOT = IntegerDot("llvm.aarch64.neon.sdot", 4)
