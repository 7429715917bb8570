"""The main loop of a tiled matmul, which multiplies one slice of K while later ones arrive."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import add

from firebrick.compile.codegen.gpu.hardware import WARP
from firebrick.compile.codegen.gpu.matmul.cores import Cores, CudaCores, TensorCores
from firebrick.compile.codegen.gpu.matmul.indices import cast
from firebrick.compile.codegen.gpu.matmul.slices import Slices
from firebrick.compile.codegen.gpu.matmul.sources import Source
from firebrick.compile.codegen.gpu.matmul.tiling import Tile, Tiling
from firebrick.compile.codegen.gpu.tensor_cores import commit_copies, wait_for_copies
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.values import Index, Value, least
from firebrick.compile.ir.expressions import INT64

# A sum's error grows with its length. One of more terms than this is made in runs, which takes
# twice the registers.
LONGEST_SUM, RUN_STEPS = 4096, 512


def is_summed_in_runs(tiling: Tiling, most_slices: int) -> bool:
    return most_slices * tiling.slice_k > LONGEST_SUM * tiling.ways


def multiply_tile(
    kernel: Workgroup, tiling: Tiling, sources: Sequence[Source], tile: Tile, most_slices: int
) -> tuple[Cores, Sequence[Value]]:
    """Gives each thread's sums, once the workgroup has no more use for the slices."""
    ahead = min(tiling.stages - 1, most_slices)
    is_refilled, slice_k = most_slices > ahead, tiling.slice_k
    stages, lengths = ahead + is_refilled, (tiling.height, tiling.width)
    left, right = (
        Slices(kernel, x, tiling, n, stages) for x, n in zip(sources, lengths, strict=True)
    )
    cores = (TensorCores if tiling.arithmetic.is_tensor else CudaCores)(kernel, tiling, left, right)
    copiers = [
        slices.copier(tile.matrix, first, tile.stop)
        for slices, first in ((left, tile.top), (right, tile.edge))
    ]

    def stage_of(number: Index) -> Index:
        return cast(number % stages, INT64) if stages > 1 else 0

    @contextmanager
    def copying(number: Index) -> Iterator[None]:
        """Copies a slice while the body runs. One past the end is zeros, which spares a branch."""
        finishes = [start(stage_of(number), tile.start + number * slice_k) for start in copiers]
        if kernel.gpu.tensor_cores:
            commit_copies(kernel)
        yield
        for finish in finishes:
            finish()

    def meet(pending: int) -> None:
        if kernel.gpu.tensor_cores:
            wait_for_copies(kernel, pending)
        kernel.barrier()

    def summed(first: Index, last: Index) -> Sequence[Value]:
        with kernel.loop(first, last, carry=zeros) as (number, sums):
            if is_refilled:
                meet(ahead - 1)
            with copying(number + ahead) if is_refilled else nullcontext():
                sums.update(cores.multiply(stage_of(number), sums))
        return sums

    height, width = tiling.warp_tile
    zeros = [kernel.constant(0, tiling.arithmetic.sums)] * (height * width // WARP)
    for _ in kernel.when(tile.start < tile.stop):  # an empty K has no address to fall back on
        for number in range(ahead):
            with copying(number):
                pass
    if not is_refilled:
        meet(0)
    count = (tile.stop - tile.start + (slice_k - 1)) // slice_k
    if not is_summed_in_runs(tiling, most_slices):
        sums = summed(0, count)
    else:
        run = RUN_STEPS * tiling.ways // slice_k
        with kernel.loop(0, count, run, carry=zeros) as (first, sums):
            sums.update(map(add, sums, summed(first, least(first + run, count))))
    meet(0)
    return cores, sums
