"""Fewer kernels in a loop's turn, where each dispatch is paid for many times and does little.

Beyond `fusion`, it joins kernels that are independent, and lets one overwrite what it reads.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import Expression, Load, NotLinearError, loads, rewrite, walk
from firebrick.compile.ir.kernel import (
    MAX_BUFFERS,
    Kernel,
    Matmul,
    Reduction,
    Statement,
    Store,
    reindex_stores,
    store_expressions,
)
from firebrick.compile.passes.fusion import MAX_NODES, conflict


def merge_neighbours(statements: Sequence[Statement]) -> list[Statement]:
    merged: list[Statement] = []
    for statement in statements:
        for at in reversed(range(len(merged))):
            depends = conflict(merged[at], statement)
            if both := _joined(merged[at], statement, depends):
                merged[at] = both
                break
            if depends:
                merged.append(statement)
                break
        else:
            merged.append(statement)
    return merged


def _joined(first: Statement, second: Statement, depends: bool) -> Kernel | None:
    """A kernel computes all of its values at an index before it stores any."""
    if (
        not isinstance(first, Kernel)
        or not isinstance(second, Kernel)
        or second.main_op is not None
    ):
        return None
    may_follow = depends and isinstance(first.main_op, Reduction | Matmul)
    if first.main_op is not None and not may_follow:
        return None
    if first.size != second.size or len({*first.buffers, *second.buffers}) > MAX_BUFFERS:
        return None
    try:
        stores = reindex_stores(second.epilogue, lambda a: a.reshaped(second.shape, first.shape))
    except NotLinearError:
        return None
    shape, own = first.shape, [store.value for store in first.epilogue]
    stored = {store.target: store.value for store in first.epilogue}
    read = loads(*own, *(s.target.indirect for s in first.epilogue if s.target.indirect))
    for target in (store.target for store in stores):
        if (
            target.buffer in replace(first, epilogue=()).reads
            or not all(_apart(target, other, shape) for other in stored)
            or not all(_apart(target, x, shape) or _same(target, x, shape) for x in read)
        ):
            return None
    forwarded = {}
    for load in loads(*(store.value for store in stores)):
        for target in (target for target in stored if not _apart(load, target, shape)):
            if not _same(load, target, shape):
                return None
            forwarded[load] = stored[target]

    def forward(node: Expression) -> Expression:
        return forwarded.get(node, node) if isinstance(node, Load) else node

    values = rewrite((store.value for store in stores), forward)
    both = (*first.epilogue, *map(Store, (store.target for store in stores), values))
    is_small = sum(1 for _ in walk(*store_expressions(both))) <= MAX_NODES
    return replace(first, epilogue=both) if is_small else None


def _same(a: Load, b: Load, shape: Shape) -> bool:
    is_direct = a.indirect is None and b.indirect is None
    return is_direct and a.address.normalised(shape) == b.address.normalised(shape)


def _apart(a: Load, b: Load, shape: Shape) -> bool:
    """Whether they have no element in common."""
    if a.buffer is not b.buffer:
        return True
    if a.indirect is not None or b.indirect is not None:
        return False
    memory = np.empty(a.buffer.size, np.uint8)
    views = [as_strided(memory[x.address.offset :], shape, x.address.strides) for x in (a, b)]
    return not np.shares_memory(views[0], views[1])
