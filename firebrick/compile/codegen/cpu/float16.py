"""float16 conversions by integer arithmetic, for a CPU that has no instruction for them.

IREE's own fallback flushes float16's denormals to zero.
"""

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.values import FLOAT_BITS, HALF_BITS, Value, select
from firebrick.compile.ir.expressions import FLOAT32, INT32

_REBIAS = (127 - 15) << 23
_INFINITY, _NAN, _LEAST_NORMAL = 0x7C00, 0x7E00, 0x400


class WithoutFloat16(Builder):
    def to_float16(self, x: Value) -> Value:
        size = abs(x).bitcast(FLOAT_BITS)
        normal = (size - _REBIAS + (size >> 13 & 1) + 0xFFF) >> 13
        # After adding 0.5, a float32's last bit is worth 2 ** -24, the smallest float16 denormal.
        small = (abs(x) + 0.5).bitcast(FLOAT_BITS) - (126 << 23)
        finite = select(abs(x) < 2.0**-14, small, normal)
        bits = select(
            abs(x) < 2.0**16, finite, select(x.ne(x), self.constant(_NAN, FLOAT_BITS), _INFINITY)
        )
        return (bits | x.bitcast(FLOAT_BITS) >> 16 & 0x8000).cast(HALF_BITS)

    def from_float16(self, bits: Value) -> Value:
        wide = bits.cast(FLOAT_BITS)
        size = wide & 0x7FFF
        small = (size.cast(INT32).cast(FLOAT32) * 2.0**-24).bitcast(FLOAT_BITS)
        large = select(size < _INFINITY, (size << 13) + _REBIAS, size << 13 | 0xFF << 23)
        return (select(size < _LEAST_NORMAL, small, large) | (wide & 0x8000) << 16).bitcast(FLOAT32)
