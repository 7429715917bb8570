"""A matmul's launches: one that multiplies, and if it divides K, one that adds up the parts."""

import math
from collections.abc import Sequence

from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.gpu.hardware import MULTIPROCESSORS, VECTOR_BYTES
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.matmul import results
from firebrick.compile.codegen.gpu.matmul.gemv import quantized_gemv, strided_gemv
from firebrick.compile.codegen.gpu.matmul.indices import cast, index_type
from firebrick.compile.codegen.gpu.matmul.results import SharedSums, Writer
from firebrick.compile.codegen.gpu.matmul.rule import RESIDENT, Variant, variants
from firebrick.compile.codegen.gpu.matmul.sources import Dequantizing, Source, Strided
from firebrick.compile.codegen.gpu.matmul.tiled import is_summed_in_runs, multiply_tile
from firebrick.compile.codegen.gpu.matmul.tiling import SUMS_PADDING, Tile, Tiling
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.quantized import QuantizedWeight
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import BOOL
from firebrick.compile.ir.kernel import Kernel, Matmul
from firebrick.runtime.sizes import bound, bounds, ceil_div, is_free

# With free sizes, workgroups stride over the tiles. There are only as many as can run at once,
# since an idle one would hold up the next.
TILED_GROUPS, GEMV_GROUPS = RESIDENT * MULTIPROCESSORS, 6 * MULTIPROCESSORS


def matmul(launches: Launches, spec: Kernel, main_op: Matmul) -> None:
    matrices = Matrices.of(spec, main_op)
    chosen = variants(matrices, launches.gpu)
    room = max(each.tiling.parts * each.results * (each.tiling.parts > 1) for each in chosen)
    scratch = launches.scratch(matrices.dtype, room) if room else None
    kernel, memories = launches.begin()
    kernel.resident = _resident(chosen)
    items = [math.prod(x.tiling.tiles(matrices.shape)) * x.tiling.parts for x in chosen]
    is_fixed = len(chosen) == 1 and not is_free(items[0])
    most = TILED_GROUPS if chosen[0].tiling.stages else GEMV_GROUPS
    kernel.groups = max(items[0] if is_fixed else min(max(bounds(items)), most), 1)
    taken = _taken(kernel, matrices, chosen)
    for (tiling, _, k_size), count, is_taken in zip(chosen, items, taken, strict=True):
        if scratch and tiling.parts > 1:
            write = _to_scratch(memories[scratch], matrices)
            lanes = results.column_lanes(matrices)
        else:
            write = results.epilogue(kernel, memories, matrices)
            lanes = results.epilogue_lanes(matrices)
        for _ in kernel.when(is_taken):
            first = kernel.group().cast(index_type(matrices))
            for item in [first] if is_fixed else kernel.each(first, count, kernel.groups):
                number, tile = _tile(kernel, matrices, tiling, item)
                with kernel.borrowing_shared():
                    sums = _multiply(kernel, memories, matrices, tiling, tile, k_size)
                    for row, column, total in sums.vectors(matrices, tile.top, tile.edge, lanes):
                        write(number, row, column, total)
                if not is_fixed:
                    kernel.barrier()
    if scratch:
        kernel, memories = launches.begin()
        _add_parts(kernel, memories, matrices, chosen, memories[scratch])


def _resident(chosen: Sequence[Variant]) -> int:
    """Left to itself, ptxas spills to make room for more workgroups than the rule counts on."""
    (tiling, _, k_size), *others = chosen
    slices = tiling.slices(k_size)
    if others or not tiling.stages or tiling.is_alone or is_summed_in_runs(tiling, slices):
        return 1
    # The largest tiles only just fit twice. A spill would count for much beside a short K.
    return 1 if tiling.has_most_sums and slices <= tiling.stages else RESIDENT


def _taken(kernel: Workgroup, matrices: Matrices, chosen: Sequence[Variant]) -> list[Value | bool]:
    """For each variant, whether this call takes it."""
    if len(chosen) == 1:
        return [bool(math.prod(matrices.shape))]
    count, k_size = kernel.unify(math.prod(matrices.shape), matrices.k_size)
    is_open, taken = kernel.constant(True, BOOL), list[Value | bool]()
    for each in chosen[:0:-1]:
        fits = (count <= each.results) & (k_size <= each.k_size)
        is_open, taken = is_open & ~fits, [is_open & fits, *taken]
    return [is_open, *taken]


def _tile(kernel: Workgroup, matrices: Matrices, tiling: Tiling, item: Index) -> tuple[Index, Tile]:
    """A workgroup's work, and the number of its matrix among those of all the parts."""
    batch, *sides = tiling.tiles(matrices.shape)
    # The shorter side runs fastest, so that the tiles that run together share both operands in L2.
    order = 1 if bound(sides[1]) <= bound(sides[0]) else -1
    number, *position = unravel(item, (tiling.parts * batch, *sides[::order]))
    part, matrix = unravel(number, (tiling.parts, batch))
    (down, across), word = position[::order], index_type(matrices)
    k_size = kernel.constant(matrices.k_size, word)
    span = tiling.slices(matrices.k_size) * tiling.slice_k
    ends = (0, k_size) if tiling.parts == 1 else (least((part + n) * span, k_size) for n in (0, 1))
    return number, Tile(matrix, *kernel.unify(down * tiling.height, across * tiling.width, *ends))


def _multiply(
    kernel: Workgroup,
    memories: MemRefs,
    matrices: Matrices,
    tiling: Tiling,
    tile: Tile,
    most_k: int,
) -> SharedSums:
    """Leaves the tile's sums in shared memory. No call that takes this tiling has a longer K."""
    lanes = tiling.arithmetic.lanes if tiling.stages else VECTOR_BYTES
    right: Source
    if quantized := matrices.quantized:
        weight = QuantizedWeight.of(memories, quantized)
        right = Dequantizing(weight, transposed=quantized.transposed)
    else:
        right = Strided(memories[matrices.right.buffer], matrices.right, lanes)
    lanes = lanes if tiling.stages else right.lanes
    left = Strided(memories[matrices.left.buffer], matrices.left, lanes)
    if tiling.stages:
        most_slices = tiling.slices(min(most_k, bound(matrices.k_size)))
        with kernel.borrowing_shared():
            cores, own = multiply_tile(kernel, tiling, (left, right), tile, most_slices)
    padding = cores.sums_padding if tiling.stages else SUMS_PADDING
    sums = SharedSums(kernel, tiling, padding)  # where the slices were
    if tiling.stages:
        cores.store(own, sums)
    elif quantized:
        quantized_gemv(kernel, tiling, left, weight, tile, sums)
    else:
        strided_gemv(kernel, tiling, left, right, tile, sums)
    kernel.barrier()
    return sums


def _to_scratch(scratch: MemRef, matrices: Matrices) -> Writer:
    _, rows, columns = matrices.shape
    return lambda number, row, column, sums: aligned(scratch).store(
        (number * rows + row) * columns + column, sums
    )


def _add_parts(
    kernel: Workgroup,
    memories: MemRefs,
    matrices: Matrices,
    chosen: Sequence[Variant],
    scratch: MemRef,
) -> None:
    """Always in the same order, so that runs repeat bit for bit."""
    parts: Index = chosen[0].tiling.parts
    for each, is_taken in zip(chosen, _taken(kernel, matrices, chosen), strict=True):
        parts = select(is_taken, each.tiling.parts, parts) if isinstance(is_taken, Value) else parts
    count, most = math.prod(matrices.shape), max(x.results for x in chosen if x.tiling.parts > 1)
    # Vectors would leave most of the GPU without a thread.
    lanes = results.epilogue_lanes(matrices) if most >= 4 * MULTIPROCESSORS * kernel.threads else 1
    kernel.groups, vector = ceil_div(most, lanes * kernel.threads), lanes if lanes > 1 else None
    first = (kernel.group() * kernel.threads + kernel.thread) * lanes
    for _ in kernel.when((first < count) & (parts > 1)):
        start = [aligned(scratch).load(first, vector)]
        with kernel.loop(1, parts, carry=start) as (part, total):
            total.update([total[0] + aligned(scratch).load(first + part * count, vector)])
        matrix, row, column = unravel(cast(first, index_type(matrices)), matrices.shape)
        results.epilogue(kernel, memories, matrices)(matrix, row, column, total[0])
