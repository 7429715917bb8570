"""Picks a matmul's tiling, as the one with the least estimated time on an H100.

Times are in a multiprocessor's cycles. The rates are round figures, and none has been measured.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from firebrick.compile.codegen.gpu.hardware import MULTIPROCESSORS, VECTOR_BYTES, WARP, Gpu
from firebrick.compile.codegen.gpu.matmul.sources import is_async, vector_lanes
from firebrick.compile.codegen.gpu.matmul.tiling import (
    GEMV_COLUMNS,
    LANES,
    SUMS_PADDING,
    WARPS,
    Arithmetic,
    Tiling,
)
from firebrick.compile.codegen.gpu.vectors import power_from, power_up_to
from firebrick.compile.codegen.matrices import Matrices
from firebrick.runtime.format.quantized import PANEL, RUN
from firebrick.runtime.sizes import bound, ceil_div, dims_of, evaluate, multiple_of

SIDES = 128, 64, 32, 16
PARTS = 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 44, 52, 64, 88, 128
RESIDENT = 2  # workgroups that share a multiprocessor, so that each works while the other waits
MOST_GEMV_ROWS = 8
GEMV_LOADS = 4  # of 16 bytes, which each thread has under way
STAGE_BYTES, FMA_STAGES, MMA_STAGES = 20 << 10, 3, 4
MOST_SUMS_BYTES = 256  # of a thread
MOST_SCRATCH_BYTES = 32 << 20

LAUNCH, LATENCY = 3500, 600  # of a kernel that waits for the one before it, and of a load
FMA_BYTES, MMA_BYTES = 512, 4096  # multiplications in a cycle, times the size of an operand
L2_BYTES, MEMORY_BYTES = 24, 14  # in a cycle

# With free sizes, a kernel holds other tilings for smaller calls, where they gain this much.
MOST_VARIANTS, VARIANT_GAIN, SAMPLES = 4, 1.4, 6


class Variant(NamedTuple):
    """A tiling, for the calls that have at most so many results and steps of K."""

    tiling: Tiling
    results: int
    k_size: int


def variants(matrices: Matrices, gpu: Gpu) -> list[Variant]:
    """The first takes any call, and each of the others takes smaller ones from that before it."""
    sizes = (*matrices.shape, matrices.k_size)
    dims, found = dims_of(*sizes), list[tuple[Tiling, Call]]()
    for sample in range(SAMPLES + 1 if dims else 1):
        share = sample / SAMPLES
        table = {x.slot: round(x.high ** (1 - share) * max(x.low, 1) ** share) for x in dims}
        values = (evaluate(size, table) if sample else bound(size) for size in sizes)
        call = Call(matrices, gpu, *(max(int(each), 1) for each in values))
        best = min(call.tilings(), key=call.time)
        if not found or call.time(found[-1][0]) > VARIANT_GAIN * call.time(best):
            found.append((best, call))
    while len(found) > MOST_VARIANTS:
        pairs = itertools.pairwise(found)
        gains = [call.time(before) / call.time(own) for (before, _), (own, call) in pairs]
        del found[1 + gains.index(min(gains))]
    return [Variant(tiling, call.results, call.k_size) for tiling, call in found]


@dataclass(frozen=True)
class Call:
    matrices: Matrices
    gpu: Gpu
    batch: int
    rows: int
    columns: int
    k_size: int

    @property
    def results(self) -> int:
        return self.batch * self.rows * self.columns

    def tilings(self) -> Iterator[Tiling]:
        # The parts' sums take no more memory than the operands do.
        operands = sum(x.buffer.byte_size for x in (self.matrices.left, self.matrices.right))
        room = min(operands, MOST_SCRATCH_BYTES) // (self.results * self.matrices.dtype.itemsize)
        for tiling in list(self._gemvs()) or self._tiled():
            most = max(min(room, tiling.slices(self.k_size)), 1)
            yield from (replace(tiling, parts=parts) for parts in PARTS if parts <= most)

    def time(self, tiling: Tiling) -> float:
        groups = math.prod(tiling.tiles((self.batch, self.rows, self.columns))) * tiling.parts
        turns, slices = ceil_div(groups, MULTIPROCESSORS), tiling.slices(self.k_size)
        size, area = tiling.arithmetic.sums.itemsize, tiling.height * tiling.width
        storing = area * size * (1 / L2_BYTES + tiling.ways / 64)
        busy = turns * (slices * self._slice_time(tiling) + storing)
        waits = 2 + slices / max(tiling.stages - 1, 1)
        exposed, rounds = (turns, turns) if tiling.is_alone else (1, ceil_div(turns, RESIDENT))
        time = LAUNCH + max(busy + 2 * exposed * LATENCY, rounds * waits * LATENCY)
        if tiling.parts == 1:
            return time
        reading = self.results * size / (L2_BYTES * MULTIPROCESSORS)
        return time + LAUNCH + tiling.parts * (reading + LATENCY / 8)

    def _slice_time(self, tiling: Tiling) -> float:
        arithmetic, (height, width) = tiling.arithmetic, tiling.warp_tile
        left, right = (x.buffer.dtype.itemsize for x in (self.matrices.left, self.matrices.right))
        area, size = tiling.height * tiling.width, arithmetic.operands.itemsize
        if not tiling.stages:
            # An input takes as long to load as to multiply, and a weight thrice that to convert.
            working = (2 * area + 3 * tiling.width) * size / FMA_BYTES
            return tiling.slice_k * max(working, tiling.width * right / MEMORY_BYTES)
        if arithmetic.is_tensor:  # shared memory gives 128 bytes in a cycle
            working = area * size * max(1 / MMA_BYTES, (1 / height + 1 / width) / 128)
        else:
            working = area * size / FMA_BYTES * (1 + 1.5 * (LANES[0] / height + LANES[1] / width))
        loading = (tiling.height * left + tiling.width * right) / L2_BYTES
        return tiling.slice_k * math.hypot(working, loading)  # they overlap, though not wholly

    def _tiled(self) -> Iterator[Tiling]:
        arithmetic = Arithmetic.of(self.matrices, self.gpu)
        size, sums = arithmetic.operands.itemsize, arithmetic.sums.itemsize
        operands = self.matrices.left, self.matrices.right
        # A copy through registers is only ever one slice ahead.
        are_async = all(is_async(each, arithmetic.operands, self.gpu) for each in operands)
        most_stages = (MMA_STAGES if arithmetic.is_tensor else FMA_STAGES) if are_async else 2
        for height, width in itertools.product(SIDES, SIDES):
            warp_tile = min(height, 32), min(width, 64 if height == width == SIDES[0] else 32)
            ways = WARPS * math.prod(warp_tile) // (height * width)
            longest = power_up_to(STAGE_BYTES / ((height + width) * size))
            shortest = max(ways * arithmetic.step, 2 * arithmetic.lanes)
            slice_k = max(min(longest, power_from(self.k_size)), shortest)
            stage = sum(_slice_bytes(arithmetic, side, slice_k) for side in (height, width))
            stages = min(most_stages, self.gpu.shared_bytes // stage)
            if (
                math.prod(warp_tile) * sums <= MOST_SUMS_BYTES * WARP
                and ways * height * (width + SUMS_PADDING) * sums <= self.gpu.shared_bytes
            ):
                yield Tiling(arithmetic, height, width, warp_tile, slice_k, stages)

    def _gemvs(self) -> Iterator[Tiling]:
        matrices, height = self.matrices, power_from(self.rows)
        left, right, quantized = matrices.left, matrices.right, matrices.quantized
        # The tensor cores take 16 rows at no cost.
        most = MOST_GEMV_ROWS // (2 if Arithmetic.of(matrices, self.gpu).is_tensor else 1)
        if height > most or not left.is_k_contiguous:
            return
        if quantized and not (quantized.transposed or multiple_of(matrices.k_size) % RUN):
            columns, runs = PANEL, 2 if right.buffer.dtype.kind == "u" else 1
            steps = WARP * GEMV_COLUMNS // PANEL * RUN * runs
            loads = max(GEMV_LOADS * 2 // max(height, 2), 2)
        elif not quantized and right.is_k_contiguous:
            columns, steps, loads = GEMV_COLUMNS, WARP * vector_lanes(right), 1
        else:
            return
        arithmetic = Arithmetic(matrices.dtype, matrices.dtype, is_tensor=False)
        for ways in 1, 2, 4, 8:
            slice_k = ways * steps * min(loads, ceil_div(self.k_size, ways * steps))
            yield Tiling(arithmetic, height, columns * WARPS // ways, (height, columns), slice_k, 0)


def _slice_bytes(arithmetic: Arithmetic, side: int, slice_k: int) -> int:
    """With its padding, whichever way it lies."""
    padding = max(side * VECTOR_BYTES, slice_k * arithmetic.padding(is_along_k=False, stacked=2))
    return side * slice_k * arithmetic.operands.itemsize + padding
