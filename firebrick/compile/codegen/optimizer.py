"""Kernels over a chunk of any length: the squared norm, the sum, the optimizers and the average.

An optimizer's arithmetic is in `runtime.optimizers`. This wraps it in loops, loads and stores.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.elementwise import across_lanes
from firebrick.compile.codegen.cpu.reduction import PREFETCH_BYTES
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.moments import CODECS, Noise
from firebrick.compile.codegen.scalars import FUNCTIONS, maximum
from firebrick.compile.codegen.values import Index, Value, fma, least
from firebrick.compile.ir.expressions import FLOAT64
from firebrick.runtime.format import encodings
from firebrick.runtime.format.encodings import COEFFICIENTS, SQUARES, Density, density
from firebrick.runtime.manifest import ALIGNMENT, BLOCK_ELEMENTS
from firebrick.runtime.optimizers import (
    AVERAGE,
    AVERAGE_COEFFICIENT,
    MAX_COEFFICIENTS,
    OPTIMIZERS,
    Rule,
    update_function,
)

_OPS = SimpleNamespace(fma=fma, sqrt=FUNCTIONS["sqrt"], maximum=maximum)


@dataclass(frozen=True)
class ChunkKernel:
    """It takes its operands, then the chunk's length and offset. A workgroup runs each block."""

    name: str
    operands: list[tuple[Density, str]]  # each is "ro" or "rw"
    code: Builder
    block: int = BLOCK_ELEMENTS

    @property
    def summary(self) -> str:
        summaries = {"squares": "gradient norm", "add": "sum", AVERAGE: "moving average"}
        return summaries.get(self.name.split("_")[0], "update")


class Blocks:
    """How a CPU divides a chunk among workgroups.

    A `run` is a number of elements that one workgroup must take together, such as those that share
    the scale of an int8 moment.
    """

    builder = Builder

    def __init__(self, unit: VectorUnit) -> None:
        self._unit = unit

    def lanes(self, dtype: np.dtype) -> int:
        return self._unit.lanes(dtype)

    def size(self, run: int | None) -> int:
        """The number of elements in a workgroup's block."""
        return BLOCK_ELEMENTS

    def runs(
        self, kernel: Builder, length: Value, run: int | None
    ) -> Iterator[tuple[Index, Index]]:
        """The (start, stop) of each run in this workgroup's block; with no `run`, of the block."""
        stop = least((start := kernel.group() * BLOCK_ELEMENTS) + BLOCK_ELEMENTS, length)
        for first in kernel.each(start, stop, run) if run else [start]:
            yield first, least(first + run, stop) if run else stop

    def sum_squares(self, kernel: Builder, gradient: MemRef, sums: MemRef, length: Value) -> None:
        ((start, stop),), itemsize = self.runs(kernel, length, None), gradient.dtype.itemsize
        empty = kernel.constant(0, FLOAT64, lanes := ALIGNMENT // itemsize)
        with kernel.loop(start, stop, lanes, carry=[empty]) as (at, total):
            gradient.prefetch(at + PREFETCH_BYTES // itemsize)
            wide = gradient.load(at, lanes).cast(FLOAT64)
            total.update([fma(wide, wide, total[0])])
        sums.store(kernel.group(), across_lanes("add", total[0]))


def chunk_kernels(optimizer: str, dtype: np.dtype, blocks: Blocks) -> Iterator[ChunkKernel]:
    yield _squares(dtype, blocks)
    yield _add(dtype, blocks)
    rule, always, optional = OPTIMIZERS[optimizer]
    for count in range(len(optional) + 1):
        for moments in (always + chosen for chosen in itertools.combinations(optional, count)):
            usable = (encodings.usable(each, moments, dtype) for each in encodings.ENCODINGS)
            for encoding in dict.fromkeys(usable):
                name = update_function(optimizer, moments, dtype, encoding)
                yield _update(name, rule, moments, dtype, encoding, blocks)


def _squares(dtype: np.dtype, blocks: Blocks) -> ChunkKernel:
    """Sums each block's squares in float64, which overflows only if a gradient is not finite."""
    kernel, (gradient, sums), length, _ = _begin(blocks, dtype, FLOAT64)
    blocks.sum_squares(kernel, gradient, sums, length)
    return ChunkKernel(f"squares_{dtype}", [(density(dtype), "ro"), (SQUARES, "rw")], kernel)


def _add(dtype: np.dtype, blocks: Blocks) -> ChunkKernel:
    return _blend("add", 0, lambda total, term, factor: fma(term, factor, total), dtype, blocks)


def average_kernel(dtype: np.dtype, blocks: Blocks) -> ChunkKernel:
    def towards(average: Value, weight: Value, share: Value) -> Value:
        return fma(weight - average, share, average)

    return _blend(AVERAGE, AVERAGE_COEFFICIENT, towards, dtype, blocks)


def _blend(
    name: str, coefficient: int, rule: Callable[..., Value], dtype: np.dtype, blocks: Blocks
) -> ChunkKernel:
    """A kernel for total = rule(total, term, factor). `coefficient` is the factor's index."""
    kernel, (settings, term, total), length, _ = _begin(blocks, FLOAT64, dtype, dtype)
    factor = settings.load(coefficient).cast(dtype)
    for start, stop in blocks.runs(kernel, length, None):
        for at in kernel.each(start, stop, lanes := blocks.lanes(dtype)):
            total.store(at, rule(total.load(at, lanes), term.load(at, lanes), factor))
    operands = [(COEFFICIENTS, "ro"), (density(dtype), "ro"), (density(dtype), "rw")]
    return ChunkKernel(f"{name}_{dtype}", operands, kernel, blocks.size(None))


def _update(
    name: str, rule: Rule, moments: Sequence[str], dtype: np.dtype, encoding: str, blocks: Blocks
) -> ChunkKernel:
    codec, lanes = CODECS[encoding], blocks.lanes(dtype)
    kernel, (settings, gradient, weight, *memories), length, position = _begin(
        blocks, FLOAT64, dtype, dtype, *[codec.stored or dtype] * len(moments)
    )
    *loaded, salt = (settings.load(i) for i in range(MAX_COEFFICIENTS))
    loaded = [each.cast(dtype) for each in loaded]
    coefficients = rule(**dict(zip(rule._fields, loaded, strict=False)))
    held = {
        moment: codec(memory, moment, lanes, Noise(salt, position, number))
        for number, (moment, memory) in enumerate(zip(moments, memories, strict=True))
    }
    for first, last in blocks.runs(kernel, length, codec.group):
        for each in held.values():
            each.begin(first)
        for at in kernel.each(first, last, lanes):
            values = {moment: each.load(at) for moment, each in held.items()}
            new = coefficients.apply(_OPS, weight.load(at, lanes), gradient.load(at, lanes), values)
            weight.store(at, new)
            for moment, each in held.items():
                each.store(at, values[moment])
        for each in held.values():
            each.end(last)
    operands = [(COEFFICIENTS, "ro"), (density(dtype), "ro"), (density(dtype), "rw")]
    operands += [(density(dtype, encoding), "rw")] * len(moments)
    return ChunkKernel(name, operands, kernel, blocks.size(codec.group))


def _begin(blocks: Blocks, *dtypes: np.dtype) -> tuple[Builder, list[MemRef], Value, Value]:
    """Starts a chunk kernel. Returns its builder, its memrefs, and its length and offset."""
    kernel = blocks.builder()
    # The length is only known at run time, and nothing reads a memref's size.
    memories = [kernel.binding(dtype, 2**31) for dtype in dtypes]
    return kernel, memories, kernel.operand(), kernel.operand()
