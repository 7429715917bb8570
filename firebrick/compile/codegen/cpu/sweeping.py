"""Prefetches for a kernel that goes through its buffers in order, but jumps about within an item.

The processor's own prefetchers cannot follow such jumps. So each buffer gets a cursor that moves at
an even pace, just beyond all that the current item can touch.
"""

import math
from collections.abc import Sequence

from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE
from firebrick.compile.codegen.evaluation import MemRefs, offset
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Load
from firebrick.runtime.sizes import bound, ceil_div, maximum

LARGE_BYTES = 96 << 10  # a smaller buffer is likely to be in cache
LEAD_BYTES = 2048
MOST_LINES = 8  # in one step


class Sweep:
    """The index space `whole` is visited as `items` boxes of `extents`, each in `steps`.

    A load's index may be the start of `whole` only, as an epilogue's is.
    """

    def __init__(
        self,
        memories: MemRefs,
        accesses: Sequence[Load],
        whole: Shape,
        extents: Shape,
        items: Shape,
        steps: Shape,
    ) -> None:
        self._items, self._steps = Affine.dense(items), Affine.dense(steps)
        self._cursors: dict[str, tuple[MemRef, int, int, int, int]] = {}
        for load in accesses:
            memory, rank = memories[load.buffer], len(load.address.strides)
            (first, last), (low, high) = (load.address.reach(x[:rank]) for x in (whole, extents))
            is_large = memory.size * memory.dtype.itemsize >= LARGE_BYTES
            # One item may be all that a stage sees of a buffer. Weights are whole in every item.
            is_swept = last - first != high - low or bound(last - first) * MOST_LINES < memory.size
            if load.indirect or not is_large or not is_swept:
                continue
            per_item = ceil_div(last + 1 - first, maximum(math.prod(items), 1))
            per_step = ceil_div(per_item, maximum(math.prod(steps), 1))
            length = ceil_div(bound(last + 1 - first), bound(math.prod(items + steps)))
            start = first + high - low + LEAD_BYTES // memory.dtype.itemsize
            if length * memory.dtype.itemsize <= MOST_LINES * CACHE_LINE:
                self._cursors[memory.name] = memory, start, per_item, per_step, length

    def prefetch(self, item: Sequence[Index], *step: Index) -> None:
        number, turn = offset(self._items, item), offset(self._steps, step)
        for memory, start, per_item, per_step, length in self._cursors.values():
            for line in range(0, length, CACHE_LINE // memory.dtype.itemsize):
                memory.prefetch(number * per_item + turn * per_step + (start + line))
