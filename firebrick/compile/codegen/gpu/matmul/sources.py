"""Reads a matmul's operand from global memory, in the widest vectors that its addresses allow."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES, Gpu
from firebrick.compile.codegen.gpu.matmul.indices import offset_in
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.matrices import Operand
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.quantized import QuantizedWeight
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.expressions import FLOAT32, FLOAT64, FLOATS_16_BIT
from firebrick.runtime.format.quantized import GROUP, PANEL, RUN, ZERO_UNIT
from firebrick.runtime.sizes import bound, multiple_of

SECTOR_BYTES = 32  # the least that a GPU reads from memory
LEAST_ASYNC_BYTES = 4


class Source(ABC):
    """A matrix of sides, which are the result's rows or columns, by steps of K.

    Fetching is apart from decoding, so that a kernel can work while its loads are under way.
    """

    sides: int
    is_along_k: bool  # whether its vectors run along K, or else along the sides
    lanes: int  # of a vector, which starts at a multiple of this and never straddles the end
    stacked = 1  # neighbouring lines whose vectors lie together in memory

    @abstractmethod
    def origin(self, matrix: Index, side: Value) -> Index:
        """The part of an address that does not change along K."""

    @abstractmethod
    def fetch(self, origin: Index, k: Value) -> list[Value]: ...

    @abstractmethod
    def decode(self, fetched: Sequence[Value], origin: Index, k: Value) -> Value:
        """The vector as floats. It is zeros if all that was fetched is."""

    @property
    def vector(self) -> int | None:
        return self.lanes if self.lanes > 1 else None


class Strided(Source):
    def __init__(self, memory: MemRef, operand: Operand, most_lanes: int) -> None:
        self.memory, self.operand, self.sides = aligned(memory), operand, operand.side.size
        self.is_along_k = is_along_k(operand)
        self.lanes = math.gcd(vector_lanes(operand), most_lanes)

    def origin(self, matrix: Index, side: Value) -> Index:
        operand = self.operand
        return offset_in(operand.side, side) + offset_in(operand.batch, matrix) + operand.start

    def at(self, origin: Index, k: Value) -> Index:
        return origin + offset_in(self.operand.k, k)

    def fetch(self, origin: Index, k: Value) -> list[Value]:
        return [self.memory.bits().load(self.at(origin, k), self.vector)]

    def decode(self, fetched: Sequence[Value], origin: Index, k: Value) -> Value:
        (value,), stored, rounding = fetched, self.memory.dtype, self.operand.rounding
        if stored in FLOATS_16_BIT:
            value = value.widened(stored)
        elif stored != FLOAT64:
            value = value.cast(FLOAT32)
        return value.rounded(rounding) if rounding else value


class Dequantizing(Source):
    """A weight that is quantized in groups. A vector is a run of one output's inputs."""

    stacked = SECTOR_BYTES // RUN

    def __init__(self, weight: QuantizedWeight, *, transposed: bool) -> None:
        self._weight, self.is_along_k = weight, not transposed
        self.sides = (weight.input_scale if transposed else weight.scale).size
        self.lanes = math.gcd(RUN, weight.input_scale.size)

    def origin(self, matrix: Index, side: Value) -> Index:
        return side

    def fetch(self, origin: Index, k: Value) -> list[Value]:
        weight, (output, first) = self._weight, self._position(origin, k)
        panel, column, group = output // PANEL, output % PANEL, first // GROUP
        line = weight.line_at(panel, group, first // RUN % weight.lines)
        steps = weight.steps_at(panel, group) + column
        return [
            aligned(weight.integers).load(line + column * RUN + first % RUN, self.vector),
            aligned(weight.input_scale).load(first, self.vector),
            weight.scale.load(output),
            *(weight.groups.load(steps + at) for at in range(0, PANEL * 8 // weight.bits, PANEL)),
        ]

    def decode(self, fetched: Sequence[Value], origin: Index, k: Value) -> Value:
        integers, input_scale, scale, step, *zero = fetched
        if zero:
            _, first = self._position(origin, k)
            shift = (first // (GROUP // 2) % 2 * 4).cast(integers.dtype)
            levels = (integers >> shift & 15).cast(FLOAT32) - zero[0].cast(FLOAT32) / ZERO_UNIT
        else:
            levels = integers.cast(FLOAT32)
        return levels * (step.cast(FLOAT32) * scale) * input_scale

    def _position(self, origin: Index, k: Value) -> list[Value]:
        """The output, and the first input."""
        return k.kernel.unify(*((origin, k) if self.is_along_k else (k, origin)))


def is_async(operand: Operand, dtype: np.dtype, gpu: Gpu) -> bool:
    """Whether it can go straight to shared memory that holds `dtype`, and not through registers."""
    is_copied = operand.buffer.dtype == dtype and (operand.rounding or dtype) == dtype
    is_wide = vector_lanes(operand) * dtype.itemsize >= LEAST_ASYNC_BYTES
    return gpu.tensor_cores and is_copied and is_wide


def is_along_k(operand: Operand) -> bool:
    if operand.is_side_contiguous or operand.has_k_runs:
        return not operand.is_side_contiguous
    side, k = (bound(abs(walk.address.strides[-1])) for walk in (operand.side, operand.k))
    return k <= side


def vector_lanes(operand: Operand) -> int:
    """The most elements that are sure to be adjacent and aligned, in every call."""
    own, other = (operand.k, operand.side) if is_along_k(operand) else (operand.side, operand.k)
    *outer, stride = own.address.strides
    steps = operand.start, own.shape[-1], *outer, *other.address.strides
    most = VECTOR_BYTES // operand.buffer.dtype.itemsize if stride == 1 else 1
    return math.gcd(most, *map(multiple_of, (*steps, *operand.batch.address.strides)))
