"""Chooses how many rows a workgroup owns, and how the other side's rows pass through it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from firebrick.compile.codegen.gpu.hardware import MULTIPROCESSORS, VECTOR_BYTES, WARP, Gpu
from firebrick.compile.codegen.gpu.workgroup import SHARED_ALIGNMENT
from firebrick.compile.ir.expressions import FLOAT32, FLOATS_16_BIT, Load
from firebrick.compile.ir.kernel import Attention
from firebrick.runtime.sizes import bound, ceil_div

STEP = 16  # widths are padded to a multiple of this, and no tile has fewer columns
SIDE, WARPS = 64, 4  # the most in a tile, but the tensor cores may take twice the rows
CHUNKS = 256, 128, 64
# A thread's registers for sums and scores. Without tensor cores, operands take more of the rest.
MMA_REGISTERS, FMA_REGISTERS = 160, 128
COSTLY_SCORES = 16  # the most in a thread, if each needs an address, a hash or a tanh of its own
WEIGHT_PADDING = 8  # puts the weights of a warp's four rows in different banks


class Operand(NamedTuple):
    width: int
    loads: Sequence[Load]  # where its rows come from


@dataclass(frozen=True)
class Tiling:
    """A tile of scores is `rows` by `columns`. Rows are queries, or for keys' gradients, keys."""

    dtype: np.dtype  # of the sums
    mma: np.dtype | None  # what the tensor cores multiply, if they are used
    rows: int = SIDE
    columns: int = SIDE
    chunk: int = CHUNKS[0]  # shared memory holds at most this much of a row
    stages: int = 1  # with 2, the next tile is copied while this one is multiplied

    @property
    def warps(self) -> int:
        return min(WARPS, self.rows // self.fewest_rows)

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def warp_rows(self) -> int:
        return self.rows // self.warps

    @property
    def fewest_rows(self) -> int:
        return 16 if self.mma else 4

    def held(self, width: int) -> int:
        """How many of a row's elements a tile has room for."""
        return min(ceil_div(width, STEP) * STEP, self.chunk)

    def shared_dtype(self, operand: Operand) -> np.dtype:
        """The stored type where possible, since an asynchronous copy cannot convert."""
        first, *others = {load.buffer.dtype for load in operand.loads}
        return self.mma or (self.dtype if others else first)

    def stride(self, operand: Operand) -> int:
        """An odd number of 16 bytes, which spreads eight rows over all the banks."""
        return self.held(operand.width) + VECTOR_BYTES // self.shared_dtype(operand).itemsize


@dataclass(frozen=True)
class Job:
    """Each `own` operand is multiplied with the `passing` one at its place, to give a tile."""

    attention: Attention
    heads: int
    rows: int
    columns: int
    own: Sequence[Operand]
    passing: Sequence[Operand]
    results: Sequence[int]  # the widths of the sums that a row has

    @property
    def is_plain(self) -> bool:
        """Whether a score takes few registers beside its own."""
        return not (self.attention.bias or self.attention.dropout or self.attention.softcap)

    @property
    def widest(self) -> int:
        return max(each.width for each in self.passing)


def choose(gpu: Gpu, *jobs: Job, is_decoding: bool = False) -> Tiling:
    """The largest tile that fits all the jobs, among those that leave few multiprocessors idle."""
    candidates = _candidates(gpu, max(jobs, key=lambda job: bound(job.rows)), is_decoding)
    return next(each for each in candidates if all(_fits(gpu, job, each) for job in jobs))


def _candidates(gpu: Gpu, job: Job, is_decoding: bool) -> Iterator[Tiling]:
    loads = [load for operand in (*job.own, *job.passing) for load in operand.loads]
    dtype, (stored, *others) = loads[0].dtype, {load.buffer.dtype for load in loads}
    mma = None
    if gpu.tensor_cores and not is_decoding:
        is_half = stored in FLOATS_16_BIT and not others
        mma = stored if is_half else FLOAT32 if gpu.tf32 and dtype == FLOAT32 else None
    tiling = Tiling(dtype, mma)
    rows = _halvings(job.rows, tiling.fewest_rows)
    if is_decoding:
        # All the queries stay together, and short tiles give many workgroups a share of the keys.
        columns = _halvings(min(STEP * ceil_div(rows[0], 8), bound(job.columns)), STEP)
    else:
        columns = _halvings(job.columns, STEP)
        while rows[0] > (32 if mma else 16) and _is_sparse(job, rows[0]):
            del rows[0]
        # Two blocks of rows in a warp halve its reads of shared memory, which bound the speed.
        if mma and job.is_plain and bound(job.rows) > SIDE and not _is_sparse(job, 4 * SIDE):
            rows.insert(0, 2 * SIDE)
    # A tile's products grow with its area, and what it reads with its sides.
    sides = sorted(itertools.product(rows, columns), key=lambda x: 1 / x[0] + 1 / x[1])
    for chunk in CHUNKS[job.widest > CHUNKS[0] :]:
        for height, length in sides:
            overlaps = gpu.tensor_cores and job.widest <= chunk and bound(job.columns) > length
            for stages in (2, 1) if overlaps else (1,):
                yield replace(tiling, rows=height, columns=length, chunk=chunk, stages=stages)


def _halvings(size: int, least: int) -> list[int]:
    """Powers of two, from the first that holds `size` down to `least`."""
    sides = (SIDE >> n for n in range(SIDE.bit_length()))
    return [side for side in sides if side == least or least < side < 2 * bound(size)]


def _is_sparse(job: Job, rows: int) -> bool:
    return bound(job.heads * ceil_div(job.rows, rows)) < MULTIPROCESSORS * 3 // 4


def _fits(gpu: Gpu, job: Job, tiling: Tiling) -> bool:
    if not job.is_plain and tiling.rows * tiling.columns > COSTLY_SCORES * tiling.threads:
        return False

    def row_bytes(operands: Sequence[Operand]) -> list[int]:
        return [tiling.stride(x) * tiling.shared_dtype(x).itemsize for x in operands]

    arrays = [tiling.rows * size for size in row_bytes(job.own)]
    arrays += [tiling.stages * tiling.columns * size for size in row_bytes(job.passing)]
    if not tiling.mma:
        arrays.append(tiling.rows * (tiling.columns + WEIGHT_PADDING) * tiling.dtype.itemsize)
    shared = sum(size + -size % SHARED_ALIGNMENT for size in arrays)
    row = sum(map(tiling.held, job.results)) + len(job.own) * tiling.columns
    registers = tiling.rows * row * tiling.dtype.itemsize // (4 * tiling.threads)
    most = MMA_REGISTERS if tiling.mma else FMA_REGISTERS
    return shared <= gpu.shared_bytes and registers <= most
