"""Optimises the body of each scan, where a dispatch does little and is paid for many times.

Beyond `fusion`, it merges kernels that are independent, lets one overwrite what it reads, and
packs a matmul's weights once, before the loop.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from firebrick.compile.codegen.cpu.tiling import WIDEST_PANEL
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import (
    Buffer,
    Expression,
    Load,
    NotLinearError,
    loads,
    rewrite,
    rounded,
    walk,
)
from firebrick.compile.ir.kernel import (
    MAX_FUSED_BUFFERS,
    Kernel,
    Loop,
    Matmul,
    Reduction,
    Statement,
    Store,
    reindex_stores,
    store_expressions,
)
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.passes.fusion import MAX_NODES, conflict, fuse
from firebrick.runtime.sizes import (
    always,
    bound,
    bounds,
    is_free,
)


def fuse_loop_bodies(program: Program) -> Program:
    panel = 1 if program.on_gpu else WIDEST_PANEL  # a GPU reads no further than a row's end
    return replace(program, main=_with_fused_loops(statements_of(program.main), panel))


def _with_fused_loops(statements: Sequence[Statement], panel: int) -> list[Statement]:
    """Inner loops go first, so that what they hoist is fused and hoisted with the outer body."""
    result: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Loop) and statement.counter:
            *body, advance = statement.body
            body = [*_merge_neighbours(fuse(_with_fused_loops(body, panel))), advance]
            hoisted: list[Kernel] = []
            body = [_packed_once(each, statement, hoisted, panel) for each in body]
            # The kernel that starts the counter also starts the lifetimes of the loop's outputs.
            start = len(result) - 1
            while statement.counter not in result[start].writes:
                start -= 1
            result[start:start] = hoisted
            statement = replace(statement, body=tuple(body))
        result.append(statement)
    return result


def _packed_once(statement: Statement, loop: Loop, hoisted: list[Kernel], panel: int) -> Statement:
    """Gives a matmul a copy of its right operand that needs no packing, if that is loop-invariant.

    The copy has contiguous rows, and room to read past the last. Its kernel is added to `hoisted`.
    """
    if not isinstance(statement, Kernel) or type(statement.main_op) is not Matmul:
        return statement
    matmul, right = statement.main_op, statement.main_op.right
    *_, column = axes = range(len(statement.shape))
    is_ready = right.address.strides[column] == 1 and not statement.shape[column] % panel
    if right.buffer in loop.writes or right.indirect or is_ready:
        return statement
    whole = statement.shape + matmul.extents
    own = right.address.distinct(whole)
    order = [*axes[:-1], *range(len(axes), len(whole)), column]
    packed = Load(Buffer(right.dtype, math.prod(own) + panel), Affine.dense(own, order))
    values = rounded(right, matmul.rounding) if matmul.rounding else right
    hoisted.append(Kernel(own, (Store(packed, values),), None, statement.location))
    return replace(statement, main_op=replace(matmul, right=packed, rounding=None))


def _merge_neighbours(statements: Sequence[Statement]) -> list[Statement]:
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
    """Both as one kernel, if possible. At an index, a kernel loads everything before it stores."""
    if (
        not isinstance(first, Kernel)
        or not isinstance(second, Kernel)
        or second.main_op is not None
    ):
        return None
    may_follow = depends and isinstance(first.main_op, Reduction | Matmul)
    if first.main_op is not None and not may_follow:
        return None
    if first.size != second.size or len({*first.buffers, *second.buffers}) > MAX_FUSED_BUFFERS:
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
    if any(is_free(x.address.offset, *x.address.strides) for x in (a, b)):
        (a_first, a_last), (b_first, b_last) = a.address.reach(shape), b.address.reach(shape)
        return always(a_last, operator.lt, b_first) or always(b_last, operator.lt, a_first)
    memory, most = np.empty(bound(a.buffer.size), np.uint8), bounds(shape)
    views = [as_strided(memory[x.address.offset :], most, x.address.strides) for x in (a, b)]
    return not np.shares_memory(views[0], views[1])
