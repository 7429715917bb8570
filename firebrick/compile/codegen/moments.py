"""Reading and writing moments inside an update, in the forms of `runtime.format.encodings`.

Rounding is stochastic: to nearest, a second moment would never decay at beta2 = 0.999.
"""

from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.cpu.elementwise import across_lanes
from firebrick.compile.codegen.memory import BYTE, MemRef
from firebrick.compile.codegen.scalars import FUNCTIONS
from firebrick.compile.codegen.values import Index, Value, select
from firebrick.compile.ir.expressions import FLOAT32, INT32
from firebrick.runtime.format.encodings import BF16, EXACT, GROUP, INT8, curve, density

INT8_TYPE, UINT16, UINT32 = np.dtype(np.int8), np.dtype(np.uint16), np.dtype(np.uint32)
_BYTE_SHIFTS = [0, 8, 16, 24]


@dataclass(frozen=True)
class Noise:
    """A function of the step's salt and an element's place in its span, however that is cut up."""

    salt: Value
    position: Value
    stream: int

    def bits(self, at: Index, lanes: int) -> Value:
        """16 for each lane, from MurmurHash3's finaliser."""
        first = (self.position + at).cast(UINT32) + self.salt.cast(UINT32) * (2 * self.stream + 1)
        x = first + first.kernel.constant(range(lanes), UINT32, lanes)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ (x >> shift)) * factor
        return x >> 16


class Exact:
    """One moment. The update runs over a `group` of elements between `begin` and `end`."""

    stored: np.dtype | None = None
    group: int | None = None  # if its size matters

    def __init__(self, memory: MemRef, moment: str, lanes: int, noise: Noise) -> None:
        self._memory, self._moment, self._lanes, self._noise = memory, moment, lanes, noise

    def begin(self, first: Index) -> None:
        pass

    def load(self, at: Index) -> Value:
        return self._memory.load(at, self._lanes)

    def store(self, at: Index, value: Value) -> None:
        self._memory.store(at, value)

    def end(self, last: Index) -> None:
        pass


class Bf16(Exact):
    stored = UINT16

    def load(self, at: Index) -> Value:
        return (super().load(at).cast(UINT32) << 16).bitcast(FLOAT32)

    def store(self, at: Index, value: Value) -> None:
        super().store(at, (value.bitcast(UINT32) + self._noise.bits(at, self._lanes)) >> 16)


class Int8(Exact):
    """New values wait on the stack until the largest of their group is known."""

    stored, group = BYTE, GROUP

    def begin(self, first: Index) -> None:
        kernel = self._memory.kernel
        self._first, self._start = first, first // GROUP * density(FLOAT32, INT8).size
        self._top, self._power = curve(self._moment)
        self._waiting = kernel.stack(FLOAT32, GROUP)
        self._shifts = kernel.constant(_BYTE_SHIFTS, UINT32, len(_BYTE_SHIFTS))
        parts = self._memory.load(self._start + GROUP, len(_BYTE_SHIFTS)).cast(UINT32)
        self._scale = across_lanes("bitwise_or", parts << self._shifts).bitcast(FLOAT32)

    def load(self, at: Index) -> Value:
        codes = self._memory.load(self._start + (at - self._first), self._lanes)
        codes = codes.bitcast(INT8_TYPE) if self._power == 2 else codes
        return self._share(codes.cast(FLOAT32)) * self._scale

    def store(self, at: Index, value: Value) -> None:
        self._waiting.store(at - self._first, value)

    def end(self, last: Index) -> None:
        kernel, lanes, count = self._memory.kernel, self._lanes, last - self._first
        with kernel.loop(0, count, lanes, carry=[kernel.constant(0, FLOAT32, lanes)]) as (at, most):
            size = abs(self._waiting.load(at, lanes))
            most.update([select(size > most[0], size, most[0])])
        scale = FUNCTIONS["minimum"](*kernel.unify(across_lanes("maximum", most[0]), 1e37))
        self._memory.store(self._start + GROUP, scale.bitcast(UINT32) >> self._shifts)
        inverse = select(scale > 1e-37, 1 / scale, 0.0)
        for at in kernel.each(0, count, lanes):
            value = self._waiting.load(at, lanes)
            self._memory.store(self._start + at, self._codes(value, inverse, self._first + at))

    def _share(self, codes: Value) -> Value:
        share = codes * (1 / self._top)
        square = share * abs(share)
        return square if self._power == 2 else square * square

    def _codes(self, value: Value, inverse: Value, at: Index) -> Value:
        share = abs(value) * inverse
        root = FUNCTIONS["sqrt"](share)
        place = (root if self._power == 2 else FUNCTIONS["sqrt"](root)) * self._top
        below = FUNCTIONS["floor"](select(place < self._top - 1, place, self._top - 1))
        low, high = self._share(below), self._share(below + 1)
        chance = (self._noise.bits(at, self._lanes).bitcast(INT32).cast(FLOAT32) + 0.5) / 2**16
        codes = select(chance * (high - low) < share - low, below + 1, below)
        if self._power == 2:
            return select(value < 0, -codes, codes).cast(INT32)
        # A square that became zero would make the next step divide by epsilon.
        return select((codes < 1) & (value > 0), 1.0, codes).cast(INT32)


CODECS = {EXACT: Exact, BF16: Bf16, INT8: Int8}
