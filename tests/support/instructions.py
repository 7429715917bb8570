"""Stand-ins for instructions that this machine may lack."""

from dataclasses import replace

from firebrick.compile.codegen.bfloat16 import Dot
from firebrick.compile.codegen.values import Emitter, fma
from firebrick.compile.ir.expressions import FLOAT32


class SpelledOut(Dot):
    """x86's vdpbf16ps in plain vector ops: it adds the upper halves' product, then the lower's."""

    def multiply_add(self, a, b, total):
        assert a.lanes == b.lanes == total.lanes == self.lanes
        total = fma((a & -65536).bitcast(FLOAT32), (b & -65536).bitcast(FLOAT32), total)
        return fma((a << 16).bitcast(FLOAT32), (b << 16).bitcast(FLOAT32), total)

    def narrowed(self, x):
        assert x.dtype == FLOAT32 and x.lanes in (self.lanes, 2 * self.lanes)
        return Emitter.to_bfloat16(x.kernel, x)


def emulated(unit):
    return replace(unit, dot=unit.dot and SpelledOut(**vars(unit.dot)))
