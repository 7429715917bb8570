"""Searches for the blocks of a matmul with fixed sizes, which any number of threads share evenly.

Smaller blocks keep more threads busy, but each packs its operands again. Costs are in steps: the
time that one tile takes for one k.
"""

import math
from collections.abc import Iterator

from firebrick.compile.codegen.cpu.tiling import REREAD_BYTES, Blocks, Form, Tiling, packs_left
from firebrick.compile.codegen.matrices import Matrices

# For each k: of a panel of the right operand, and of a tile's rows of the left one.
TRANSPOSED_PANEL, COPIED_PANEL, READ_PANEL = 1.8, 1.4, 0.5
TRANSPOSED_ROWS, SPREAD_ROWS, COPIED_ROWS, DISTANT_ROWS, NEAR_ROWS = 0.85, 0.5, 0.2, 0.12, 0.03
BLOCK_STEPS = 50  # to start on a block
LATENESS = 0.25  # of a block, which the last thread ends after the others, as none start together
# How much each number of threads counts. Most programs have few.
THREADS = {2: 1.0, 16: 0.06, 64: 0.004}
MOST_LOSS = 1.06  # on two threads, for the sake of more
MOST_BLOCKS = 512  # or as many as the cache requires


def balanced(matrices: Matrices, tiling: Tiling, block_k: int) -> Blocks:
    """No choice changes a bit of the result, since K's blocks stay as they are."""
    batch, rows, columns = matrices.shape
    tiles, panels = math.ceil(rows / tiling.tile_rows), math.ceil(columns / tiling.panel)
    splits_k, times = matrices.k_size > tiling.most_k, {}
    for width in _parts(panels, max(tiling.room // max(block_k, tiling.tile_rows), 1)):
        left, right = _operand_steps(matrices, tiling, width)
        tallest = tiling.room // (tiling.tile_rows * width) if splits_k else tiles
        for height in _parts(tiles, tallest):
            count = batch * math.ceil(tiles / height) * math.ceil(panels / width)
            steps = (height * width + height * left + width * right) * matrices.k_size + BLOCK_STEPS
            times[height, width] = {
                n: (math.ceil(count / n) + LATENESS) * n * steps for n in THREADS
            }
            if count > MOST_BLOCKS:
                break
    slowest = MOST_LOSS * min(each[2] for each in times.values())
    allowed = (key for key, each in times.items() if each[2] <= slowest)
    best = min(allowed, key=lambda key: sum(times[key][n] * THREADS[n] for n in THREADS))
    return Blocks(*best, block_k)


def _parts(total: int, most: int) -> Iterator[int]:
    """The sizes that cut the total into nearly equal parts, from the largest down."""
    while most:
        yield (size := math.ceil(total / math.ceil(total / most)))
        most = size - 1


def _operand_steps(matrices: Matrices, tiling: Tiling, panels: int) -> tuple[float, float]:
    left, right = matrices.left, READ_PANEL
    if tiling.form is Form.PACKED:
        right = COPIED_PANEL if matrices.right.side.stride == 1 else TRANSPOSED_PANEL
    if left.is_side_contiguous:
        is_spread = panels > 1 and not packs_left(matrices, tiling, panels)
        return SPREAD_ROWS if is_spread else TRANSPOSED_ROWS, right
    if packs_left(matrices, tiling, panels):
        return COPIED_ROWS, right
    return DISTANT_ROWS if left.buffer.byte_size > REREAD_BYTES else NEAR_ROWS, right
