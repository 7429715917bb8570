"""The arrays that a kernel loads from and stores to."""

from dataclasses import dataclass, replace

import numpy as np

from firebrick.compile.codegen.values import (
    HALF_BITS,
    Emitter,
    Index,
    Masked,
    Value,
    select,
    vector_of,
)
from firebrick.compile.ir.expressions import BOOL, FLOATS_16_BIT

BYTE = np.dtype(np.uint8)  # how a bool is stored


class Access:
    """How contiguous elements are read and written: through MLIR's memrefs."""

    has_masks = True

    def load(self, memory: "MemRef", at: Index, lanes: int | None) -> Value:
        kernel, element = memory.kernel, memory.element(at)
        if lanes is None:
            return kernel.define(f"memref.load {element} : {memory.type}", memory.stored)
        types = f"{memory.type}, {kernel.type_of(memory.stored, lanes)}"
        return kernel.define(f"vector.load {element} : {types}", memory.stored, lanes)

    def store(self, memory: "MemRef", at: Index, value: Value) -> None:
        operands = f"{value.name}, {memory.element(at)} : {memory.type}"
        is_scalar = value.lanes is None
        memory.kernel.write(
            f"memref.store {operands}" if is_scalar else f"vector.store {operands}, {value.type}"
        )


_MEMREFS = Access()


@dataclass(frozen=True)
class MemRef:
    """A flat array, addressed in elements. A vector's lanes lie `stride` apart."""

    kernel: Emitter
    name: str
    dtype: np.dtype
    size: int
    start: Index = 0
    access: Access = _MEMREFS

    @property
    def type(self) -> str:
        return f"memref<{self.size}x{self.kernel.type_of(self.stored)}>"

    @property
    def stored(self) -> np.dtype:
        return (
            BYTE if self.dtype == BOOL else HALF_BITS if self.dtype in FLOATS_16_BIT else self.dtype
        )

    def bits(self) -> "MemRef":
        return replace(self, dtype=self.stored)

    def load(self, at: Index, lanes: int | None = None, stride: int = 1) -> Value:
        """`at` may also be a vector of addresses."""
        kernel, stored = self.kernel, self.stored
        if self.dtype in FLOATS_16_BIT:
            return self.bits().load(at, lanes, stride).widened(self.dtype)
        if scattered := self._lane_addresses(at, lanes, stride):
            if isinstance(lanes, Masked):  # lanes past the end read the first one's element
                pairs = enumerate(scattered)
                scattered = [select(lanes.active > n, each, scattered[0]) for n, each in pairs]
            return vector_of([self.access.load(self, x, None) for x in scattered]).cast(self.dtype)
        if not isinstance(lanes, Masked):
            return self.access.load(self, at, lanes).cast(self.dtype)
        vector = kernel.type_of(stored, lanes)
        mask, zeros = lanes.mask, kernel.constant(0, stored, int(lanes))
        types = f"{self.type}, {mask.type}, {vector} into {vector}"
        text = f"vector.maskedload {self.element(at)}, {mask.name}, {zeros.name} : {types}"
        return kernel.define(text, stored, int(lanes)).cast(self.dtype)

    def store(self, at: Index, value: Value, stride: int = 1, lanes: int | None = None) -> None:
        """`lanes` matters only if it is `Masked`."""
        is_half = self.dtype in FLOATS_16_BIT
        value = value.narrowed(self.dtype) if is_half else value.cast(self.stored)
        if scattered := self._lane_addresses(
            at, lanes if isinstance(lanes, Masked) else value.lanes, stride
        ):
            for lane, address in enumerate(scattered):
                for _ in self.kernel.when(not isinstance(lanes, Masked) or lanes.active > lane):
                    self.bits().store(address, value.lane(lane))
        elif isinstance(lanes, Masked):
            operands = f"{self.element(at)}, {lanes.mask.name}, {value.name}"
            types = f"{self.type}, {lanes.mask.type}, {value.type}"
            self.kernel.write(f"vector.maskedstore {operands} : {types}")
        else:
            self.access.store(self, at, value)

    def stream(self, at: Index, value: Value) -> None:
        """Stores a vector, at a multiple of its size, without first reading its line into cache.

        Other threads are sure to see it only after a `Builder.fence`.
        """
        assert value.lanes and value.dtype == self.dtype
        operands = f"{value.name}, {self.name}, {self.kernel.index(self.start + at)}"
        hints = f"nontemporal = true, alignment = {value.lanes * self.dtype.itemsize} : i64"
        types = f"({value.type}, {self.type}, index) -> ()"
        self.kernel.write(f'"vector.store"({operands}) <{{{hints}}}> : {types}')

    def prefetch(self, at: Index, *, is_due: bool = False) -> None:
        """Ask for a cache line, in L1 if it `is_due`. The address may lie outside the array."""
        hints = f"read, locality<{2 + is_due}>, data"
        self.kernel.write(f"memref.prefetch {self.element(at)}, {hints} : {self.type}")

    def _lane_addresses(self, at: Index, lanes: int | None, stride: int) -> list[Index]:
        if isinstance(at, Value) and at.lanes is not None:
            return [at.lane(lane) + lane * stride for lane in range(at.lanes)]
        is_apart = stride != 1 or (isinstance(lanes, Masked) and not self.access.has_masks)
        return [at + lane * stride for lane in range(lanes or 0)] if is_apart else []

    def element(self, at: Index) -> str:
        return f"{self.name}[{self.kernel.index(self.start + at)}]"
