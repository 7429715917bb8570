"""How a GPU divides a chunk among its threads, for the norm and the optimizers."""

from collections.abc import Callable, Iterator

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.gpu.machine import WorkgroupMachine
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.teams import Team, batch, either, lanes_of, tree
from firebrick.compile.codegen.gpu.workgroup import THREADS, Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.moments import CODECS, Int8
from firebrick.compile.codegen.optimizer import Blocks
from firebrick.compile.codegen.scalars import FUNCTIONS
from firebrick.compile.codegen.values import Index, Value, fma, greatest, least, select
from firebrick.compile.ir.expressions import FLOAT32, FLOAT64, INT32
from firebrick.runtime.format.encodings import GROUP, INT8
from firebrick.runtime.manifest import BLOCK_ELEMENTS

LANES = 4  # a chunk's length is a multiple of this
NORM_THREADS, NORM_IN_FLIGHT = 512, 8
MANTISSA_BITS, EXPONENT_BIAS = 23, 127  # of float32


class _TeamInt8(Int8):
    """Two warps share a group, and each of their threads has one vector of it, or none."""

    def begin(self, first: Index) -> None:
        kernel = self._memory.kernel
        assert isinstance(kernel, Workgroup)
        self._team, self._own = Team(kernel, GROUP // LANES), first
        self._pending = kernel.stack(FLOAT32, LANES)
        self._pending.store(0, kernel.constant(0, FLOAT32, LANES))
        self._locate(first - first % GROUP)

    def load(self, at: Index) -> Value:
        self._load_scale()
        return super().load(at)

    def store(self, at: Index, value: Value) -> None:
        self._pending.store(0, value)

    def end(self, last: Index) -> None:
        value = self._pending.load(0, LANES)
        sizes = lanes_of(select(abs(value) > 0, abs(value), 0))  # which leaves out NaN
        scale = self._scale_for(self._team.combine("maximum", tree(FUNCTIONS["maximum"], sizes)))
        for _ in self._team.kernel.when(self._own < last):
            for _ in self._team.leader():
                self._store_scale(scale)
            codes = self._codes(value, self._inverse(scale), self._own)
            self._memory.store(self._start + (self._own - self._first), codes)


class Threads(Blocks):
    """Each thread updates one vector, so a warp's accesses are 512 contiguous bytes."""

    machine = WorkgroupMachine
    codecs = CODECS | {INT8: _TeamInt8}

    def __init__(self, builder: Callable[[], Workgroup]) -> None:
        self._builder = builder

    def builder(self) -> Workgroup:  # type: ignore[override]
        kernel = self._builder()
        kernel.groups = 0  # each launch has its own number
        return kernel

    def binding(self, kernel: Builder, dtype: np.dtype) -> MemRef:
        return aligned(super().binding(kernel, dtype))

    def lanes(self, dtype: np.dtype) -> int:
        return LANES

    def size(self, run: int | None) -> int:
        return THREADS * LANES

    def runs(
        self, kernel: Builder, length: Value, run: int | None
    ) -> Iterator[tuple[Index, Index]]:
        assert isinstance(kernel, Workgroup)
        first = (kernel.group() * THREADS + kernel.thread) * LANES
        yield first, select(first < length, first + 1, first)

    def sum_squares(self, kernel: Builder, gradient: MemRef, sums: MemRef, length: Value) -> None:
        assert isinstance(kernel, Workgroup)
        kernel.threads, step = NORM_THREADS, NORM_THREADS * LANES
        start, count = (
            kernel.group() * BLOCK_ELEMENTS,
            NORM_IN_FLIGHT * 4 // gradient.dtype.itemsize,
        )
        first, stop = start + kernel.thread * LANES, least(start + BLOCK_ELEMENTS, length)
        zero = kernel.constant(0, FLOAT64)
        with kernel.loop(first, stop, step * count, carry=[zero]) as (at, total):
            places = batch(at, step, count, stop)
            values = [either(inside, gradient.load(x, LANES), 0) for x, inside in places]
            total.update([total[0] + _sum_of_squares(values)])
        team = Team(kernel, NORM_THREADS)
        whole = team.combine("add", total[0])
        for _ in team.leader():
            sums.store(kernel.group(), whole)


def _sum_of_squares(vectors: list[Value]) -> Value:
    """In float64, at which most GPUs are slow.

    So float32 is summed as it is, after a power of two has brought the largest value near to 1.
    """
    unit = vectors[0].kernel.constant(1, FLOAT64)
    if vectors[0].dtype == FLOAT32:
        sizes = (abs(x).bitcast(INT32) for each in vectors for x in lanes_of(each))
        largest = tree(greatest, list(sizes)) >> MANTISSA_BITS  # type: ignore[arg-type]
        exponent = least(greatest(largest, 1), 2 * EXPONENT_BIAS - 1)
        down, up = (x << MANTISSA_BITS for x in (2 * EXPONENT_BIAS - exponent, exponent))
        vectors = [each * down.bitcast(FLOAT32) for each in vectors]  # type: ignore[union-attr]
        unit = up.bitcast(FLOAT32).cast(FLOAT64)  # type: ignore[union-attr]
    total = vectors[0] * vectors[0]
    for each in vectors[1:]:
        total = fma(each, each, total)
    return tree(FUNCTIONS["add"], lanes_of(total)).cast(FLOAT64) * (unit * unit)
