"""The arrays that a kernel loads from and stores to."""

from dataclasses import dataclass, replace

import numpy as np

from firebrick.compile.codegen.values import HALF_BITS, Emitter, Index, Masked, Value, select
from firebrick.compile.ir.expressions import BOOL, FLOATS_16_BIT

BYTE = np.dtype(np.uint8)  # how a bool is stored


@dataclass(frozen=True)
class MemRef:
    """A flat array, addressed in elements. A vector's lanes lie `stride` apart."""

    kernel: Emitter
    name: str
    dtype: np.dtype
    size: int
    start: Index = 0

    @property
    def type(self) -> str:
        return f"memref<{self.size}x{self.kernel.type_of(self._stored)}>"

    @property
    def _stored(self) -> np.dtype:
        return (
            BYTE if self.dtype == BOOL else HALF_BITS if self.dtype in FLOATS_16_BIT else self.dtype
        )

    def bits(self) -> "MemRef":
        return replace(self, dtype=self._stored)

    def load(self, at: Index, lanes: int | None = None, stride: int = 1) -> Value:
        """`at` may also be a vector of addresses."""
        kernel, stored = self.kernel, self._stored
        if self.dtype in FLOATS_16_BIT:
            return self.bits().load(at, lanes, stride).widened(self.dtype)
        if scattered := self._lane_addresses(at, lanes, stride):
            if isinstance(lanes, Masked):  # lanes past the end read the first one's element
                pairs = enumerate(scattered)
                scattered = [select(lanes.active > n, each, scattered[0]) for n, each in pairs]
            parts = ", ".join(self._load_scalar(address).name for address in scattered)
            text = f"vector.from_elements {parts} : {kernel.type_of(stored, len(scattered))}"
            return kernel.pure(text, stored, len(scattered)).cast(self.dtype)
        if lanes is None:
            return self._load_scalar(at).cast(self.dtype)
        vector = kernel.type_of(stored, lanes)
        if isinstance(lanes, Masked):
            mask, zeros = lanes.mask, kernel.constant(0, stored, int(lanes))
            types = f"{self.type}, {mask.type}, {vector} into {vector}"
            text = f"vector.maskedload {self._element(at)}, {mask.name}, {zeros.name} : {types}"
        else:
            text = f"vector.load {self._element(at)} : {self.type}, {vector}"
        return kernel.define(text, stored, int(lanes)).cast(self.dtype)

    def store(self, at: Index, value: Value, stride: int = 1, lanes: int | None = None) -> None:
        """`lanes` matters only if it is `Masked`."""
        is_half = self.dtype in FLOATS_16_BIT
        value = value.narrowed(self.dtype) if is_half else value.cast(self._stored)
        if scattered := self._lane_addresses(at, value.lanes, stride):
            for lane, address in enumerate(scattered):
                for _ in self.kernel.when(not isinstance(lanes, Masked) or lanes.active > lane):
                    self.bits().store(address, value.lane(lane))
        elif isinstance(lanes, Masked):
            operands = f"{self._element(at)}, {lanes.mask.name}, {value.name}"
            types = f"{self.type}, {lanes.mask.type}, {value.type}"
            self.kernel.write(f"vector.maskedstore {operands} : {types}")
        elif value.lanes is None:
            self.kernel.write(f"memref.store {value.name}, {self._element(at)} : {self.type}")
        else:
            types = f"{self.type}, {value.type}"
            self.kernel.write(f"vector.store {value.name}, {self._element(at)} : {types}")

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
        self.kernel.write(f"memref.prefetch {self._element(at)}, {hints} : {self.type}")

    def _lane_addresses(self, at: Index, lanes: int | None, stride: int) -> list[Index]:
        if isinstance(at, Value) and at.lanes is not None:
            return [at.lane(lane) + lane * stride for lane in range(at.lanes)]
        return [at + lane * stride for lane in range(lanes or 0)] if stride != 1 else []

    def _load_scalar(self, at: Index) -> Value:
        return self.kernel.define(f"memref.load {self._element(at)} : {self.type}", self._stored)

    def _element(self, at: Index) -> str:
        return f"{self.name}[{self.kernel.index(self.start + at)}]"
