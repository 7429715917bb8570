"""Finds the kernels that can go block by block with two sums down columns, such as a BatchNorm's.

They are those that make what the sums read, which is then still in cache.
"""

import math

from firebrick.compile.codegen.cpu.columns import are_siblings, down_columns
from firebrick.compile.codegen.cpu.sliding import FEW_TAPS
from firebrick.compile.ir.affine import Shape, reordered
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Kernel, Matmul
from firebrick.compile.passes.row_groups import Member, by_rows
from firebrick.runtime.sizes import bound

LARGEST_BLOCK = 1 << 16  # elements; a larger one would leave the cache
# A kernel that joins is divided no further than into blocks, and a GPU needs many for a matmul.
FEWEST_BLOCKS, FEWEST_MATMUL_BLOCKS = 16, 64
# A matmul packs its right operand again for each block.
MOST_WEIGHTS, FEWEST_PIXELS = 1 << 14, 48


def blocks(first: Kernel, second: Kernel) -> tuple[Shape, frozenset[Buffer]] | None:
    """For two sums down the same blocks of columns: the blocks, and what both read."""
    if not are_siblings(first, second):
        return None
    shape = reordered(first.shape, first.epilogue[0].target.address.slowest_first())
    rows = tuple(size for size in shape if size != 1)[:-1]
    shared = frozenset(b for b in first.reads if b in second.reads and b.size == first.elements)
    return (rows, shared) if rows and shared else None


def member(kernel: Kernel, rows: Shape, wanted: frozenset[Buffer]) -> Member | None:
    """The sums themselves, or a kernel that makes a `wanted` buffer."""
    count, main_op = bound(math.prod(rows)), kernel.main_op
    fits = count >= FEWEST_BLOCKS and bound(kernel.size) <= LARGEST_BLOCK * count
    if wanted.isdisjoint(kernel.writes):
        may_join = not wanted.isdisjoint(kernel.reads) and bool(down_columns(kernel))
    elif isinstance(main_op, Matmul):
        may_join = fits and count >= FEWEST_MATMUL_BLOCKS and _is_light(kernel, main_op, count)
    else:
        may_join = fits and bound(math.prod(kernel.extents)) <= FEW_TAPS
    found = by_rows(kernel, rows) if may_join else None
    return found if found and wanted.isdisjoint(found.crossed) else None


def _is_light(kernel: Kernel, main_op: Matmul, count: int) -> bool:
    """Whether its rows are the pixels, its columns the channels, and its weights few."""
    *pixels, columns = kernel.shape
    return (
        columns != 1
        and type(main_op) is Matmul
        and kernel.epilogue[0].target.address.strides[-1] == 1
        and bound(main_op.right.buffer.size) <= MOST_WEIGHTS
        and not any(main_op.right.address.strides[: len(pixels)])
        and bound(math.prod(pixels)) >= FEWEST_PIXELS * count
    )
