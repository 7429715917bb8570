"""Loads and stores optimizer moments in an update kernel, for each of their encodings.

`runtime.format.encodings` defines those. Rounding is stochastic, since a second moment that is
rounded to nearest would never decay at beta2 = 0.999.
"""

from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.builder import Builder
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
    """Random bits for stochastic rounding.

    They depend on the step's salt and the element's position in its bucket, but not on how the
    bucket is cut into chunks.
    """

    salt: Value
    position: Value
    stream: int

    def bits(self, at: Index, lanes: int) -> Value:
        """16 random bits for each lane, from MurmurHash3's finaliser."""
        first = (self.position + at).cast(UINT32) + self.salt.cast(UINT32) * (2 * self.stream + 1)
        x = first + first.kernel.constant(range(lanes), UINT32, lanes)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ (x >> shift)) * factor
        return x >> 16


class Exact:
    """A moment that is stored without rounding, and the base of the other codecs.

    The update calls `begin` and `end` around the loads and stores of each group of elements.
    """

    stored: np.dtype | None = None
    group: int | None = None  # the elements in a group, if the encoding fixes that

    def __init__(self, memory: MemRef, rounding: str, lanes: int, noise: Noise) -> None:
        self._memory, self._rounding, self._lanes, self._noise = memory, rounding, lanes, noise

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
    """One byte for each element, and a float32 scale for each group.

    New values wait on the stack until `end`, when the group's largest gives the scale.
    """

    stored, group = BYTE, GROUP

    def begin(self, first: Index) -> None:
        kernel = self._memory.kernel
        assert isinstance(kernel, Builder)
        self._pending = kernel.stack(FLOAT32, GROUP)
        self._locate(first)
        self._load_scale()

    def load(self, at: Index) -> Value:
        codes = self._memory.load(self._start + (at - self._first), self._lanes)
        codes = codes.bitcast(INT8_TYPE) if self._power == 2 else codes
        return self._decoded(codes.cast(FLOAT32)) * self._scale

    def store(self, at: Index, value: Value) -> None:
        self._pending.store(at - self._first, value)

    def end(self, last: Index) -> None:
        kernel, lanes, count = self._memory.kernel, self._lanes, last - self._first
        with kernel.loop(0, count, lanes, carry=[kernel.constant(0, FLOAT32, lanes)]) as (at, most):
            size = abs(self._pending.load(at, lanes))
            most.update([select(size > most[0], size, most[0])])
        scale = self._scale_for(across_lanes("maximum", most[0]))
        self._store_scale(scale)
        inverse = self._inverse(scale)
        for at in kernel.each(0, count, lanes):
            value = self._pending.load(at, lanes)
            self._memory.store(self._start + at, self._codes(value, inverse, self._first + at))

    def _locate(self, first: Index) -> None:
        """Starts the group that begins with this element."""
        self._first, self._start = first, first // GROUP * density(FLOAT32, INT8).size
        self._top, self._power = curve(self._rounding)
        self._shifts = self._memory.kernel.constant(_BYTE_SHIFTS, UINT32, len(_BYTE_SHIFTS))

    def _load_scale(self) -> None:
        parts = self._memory.load(self._start + GROUP, len(_BYTE_SHIFTS)).cast(UINT32)
        self._scale = across_lanes("bitwise_or", parts << self._shifts).bitcast(FLOAT32)

    def _store_scale(self, scale: Value) -> None:
        self._memory.store(self._start + GROUP, scale.bitcast(UINT32) >> self._shifts)

    def _scale_for(self, largest: Value) -> Value:
        return FUNCTIONS["minimum"](*largest.kernel.unify(largest, 1e37))

    def _inverse(self, scale: Value) -> Value:
        return select(scale > 1e-37, 1 / scale, 0.0)

    def _decoded(self, codes: Value) -> Value:
        """The value that each code stands for, as a fraction of the group's scale."""
        fraction = codes * (1 / self._top)
        square = fraction * abs(fraction)
        return square if self._power == 2 else square * square

    def _codes(self, value: Value, inverse: Value, at: Index) -> Value:
        fraction = abs(value) * inverse
        root = FUNCTIONS["sqrt"](fraction)
        place = (root if self._power == 2 else FUNCTIONS["sqrt"](root)) * self._top
        below = FUNCTIONS["floor"](select(place < self._top - 1, place, self._top - 1))
        low, high = self._decoded(below), self._decoded(below + 1)
        chance = (self._noise.bits(at, self._lanes).bitcast(INT32).cast(FLOAT32) + 0.5) / 2**16
        codes = select(chance * (high - low) < fraction - low, below + 1, below)
        if self._power == 2:
            return select(value < 0, -codes, codes).cast(INT32)
        # A second moment that rounded to zero would make the next step divide by epsilon alone.
        return select((codes < 1) & (value > 0), 1.0, codes).cast(INT32)


CODECS = {EXACT: Exact, BF16: Bf16, INT8: Int8}
