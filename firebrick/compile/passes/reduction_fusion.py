"""Joins the kernels of a norm or a softmax, so that each row is read from memory once.

For a BatchNorm, whose sums go down columns, a row is a block of pixels. A GPU takes one row at a
time, in a warp or a workgroup, and leaves sums down columns to kernels of their own.
"""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from firebrick.compile.codegen.cpu.fused_loop import division_of
from firebrick.compile.codegen.cpu.reduction import FAR_ROWS_FROM_BYTES, leading_load
from firebrick.compile.codegen.cpu.sliding import Window
from firebrick.compile.codegen.gpu.fused_loop import fused_form
from firebrick.compile.codegen.gpu.scatter import FEW_STORES, collisions
from firebrick.compile.ir.affine import Affine, Shape, reordered
from firebrick.compile.ir.expressions import Buffer, Load, NotLinearError, Result, loads, reindex
from firebrick.compile.ir.kernel import (
    MAX_FUSED_BUFFERS,
    Kernel,
    Loop,
    Matmul,
    Reduction,
    Rows,
    Scatter,
    Statement,
    Store,
    kernels,
)
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.passes import column_groups
from firebrick.compile.passes.row_groups import Group, Member, by_rows, crossed_buffers, gather
from firebrick.runtime.sizes import bound, multiple_of

WINDOW = 24  # how many statements ahead a group may reach
# Short rows go several at a time, so that the latencies of their reductions overlap.
BLOCK_ELEMENTS = 1 << 11
SUMMED_ROWS = 16  # in a block that also sums its columns
LONGEST_ROW = 1 << 16  # a longer one would leave the cache, and is worth sharing among threads
STACK_BYTES, SHARED_BYTES = 256 << 10, 32 << 10
# One workgroup gets through this many elements in the time of a launch. Longer rows have to be
# enough to occupy a GPU, and short enough that those at work stay in its L2.
LAUNCH_ELEMENTS, FEWEST_GPU_ROWS, LONGEST_GPU_ROW = 1 << 13, 64, 1 << 18
FEW_TERMS = 1 << 17  # a GPU's sums of no more than these in all need not be coalesced


def fuse_reductions(program: Program) -> Program:
    statements = statements_of(program.main)
    users = Counter(buffer for kernel in kernels(statements) for buffer in kernel.buffers)
    users.update(set(program.live_out))
    return replace(program, main=list(_fused(statements, users, program.on_gpu)))


def _fused(
    statements: Sequence[Statement], users: Counter[Buffer], on_gpu: bool
) -> Iterator[Statement]:
    waiting, member = deque(statements), cache(_gpu_member if on_gpu else _member)
    ways_of, is_fused = (_gpu_ways, fused_form) if on_gpu else (_ways, division_of)
    blocks, block_member = cache(column_groups.blocks), cache(column_groups.member)
    while waiting:
        nearby = list(itertools.takewhile(_is_kernel, itertools.islice(waiting, WINDOW)))
        run = list(itertools.takewhile(_is_plain, nearby))
        ways: dict[Shape, set[Buffer]] = defaultdict(set)
        for buffer, rows in (way for statement in run for way in ways_of(statement)):
            ways[rows].add(buffer)
        choices = [(run, rows, frozenset(wanted), member) for rows, wanted in ways.items()]
        for rows, wanted in filter(None, map(blocks, nearby, () if on_gpu else nearby[1:])):
            choices.append((nearby, rows, wanted, block_member))
        groups = [
            (group, rows)
            for reach, rows, wanted, as_member in choices
            if not wanted.isdisjoint(reach[0].reads | reach[0].writes)
            and (group := gather(reach, wanted, partial(as_member, rows=rows, wanted=wanted)))
            and _is_worthwhile(group, reach[0])
        ]
        if not groups:
            # A loop that will be one kernel has its rows in cache already.
            if isinstance(statement := waiting.popleft(), Loop) and not is_fused(statement):
                statement = replace(statement, body=tuple(_fused(statement.body, users, on_gpu)))
            yield statement
            continue
        group, rows = max(groups, key=lambda pair: len(pair[0].members))
        # What follows the last member stays where it is.
        taken = [waiting.popleft() for _ in range(nearby.index(group.members[-1].statement) + 1)]
        before, after = ([s for s in part if s in taken] for part in (group.before, group.after))
        rest = [kernel for each in group.members for kernel in each.rest]
        joined = _joined(group.members, rows, users, SHARED_BYTES if on_gpu else STACK_BYTES)
        waiting.extendleft(reversed([*before, joined, *rest, *after]))


def _is_kernel(statement: Statement) -> bool:
    return isinstance(statement, Kernel)


def _is_plain(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and isinstance(
        statement.main_op, Reduction | Scatter | None
    )


def _ways(statement: Statement) -> Iterator[tuple[Buffer, Shape]]:
    """For a reduction of contiguous rows, yields their buffer with each way to block the rows."""
    if not isinstance(statement, Kernel) or not isinstance(main_op := statement.main_op, Reduction):
        return
    leading = leading_load(main_op.operand, statement.shape + main_op.extents)
    if leading and 1 in leading.address.strides[len(statement.shape) :]:
        shape = reordered(statement.shape, statement.epilogue[0].target.address.slowest_first())
        *outer, last = [size for size in shape if size != 1] or [1]
        short = max(1, BLOCK_ELEMENTS // bound(math.prod(main_op.extents)))
        for most in (short, 1, max(short, SUMMED_ROWS)):
            block = next(size for size in range(most, 0, -1) if not multiple_of(last) % size)
            yield leading.buffer, (*outer, last // block)


def _gpu_ways(statement: Statement) -> Iterator[tuple[Buffer, Shape]]:
    """A row for each of a reduction's results, or one row for all of a small reduction."""
    if not isinstance(statement, Kernel) or not isinstance(main_op := statement.main_op, Reduction):
        return
    target = statement.epilogue[0].target
    shape = reordered(statement.shape, target.address.slowest_first())
    rows = tuple(size for size in shape if size != 1) or (1,)
    leading = leading_load(main_op.operand, statement.shape + main_op.extents)
    if leading and 1 in leading.address.strides[len(statement.shape) :]:
        yield leading.buffer, rows
    elif bound(statement.elements) <= FEW_TERMS:
        yield target.buffer, rows
    if leading and bound(statement.elements) <= BLOCK_ELEMENTS:
        yield leading.buffer, (1,)


def _gpu_member(statement: Kernel, rows: Shape, wanted: frozenset[Buffer]) -> Member | None:
    count, elements = bound(math.prod(rows)), bound(statement.elements)
    longest = LONGEST_GPU_ROW if count >= FEWEST_GPU_ROWS else LAUNCH_ELEMENTS
    if elements > longest * count or not (found := by_rows(statement, rows)):
        return None
    if isinstance(statement.main_op, Scatter) and collisions(statement) > FEW_STORES:
        return None
    if isinstance(main_op := statement.main_op, Reduction):
        leading = leading_load(main_op.operand, statement.shape + main_op.extents)
        if leading and elements > LAUNCH_ELEMENTS and _is_gemv(statement, main_op, leading):
            return None
        if leading and elements > FEW_TERMS and leading.buffer in found.crossed:
            return None
    return found if wanted.isdisjoint(found.crossed) else None


def _member(statement: Kernel, rows: Shape, wanted: frozenset[Buffer]) -> Member | None:
    # A few pixels at a time would leave a sliding window nothing to reuse.
    if bound(statement.elements) > LONGEST_ROW * bound(math.prod(rows)) or Window.of(statement):
        return None
    found, main_op = by_rows(statement, rows), statement.main_op
    if isinstance(main_op, Reduction):
        leading = leading_load(main_op.operand, statement.shape + main_op.extents)
        is_large = bound(statement.elements) * main_op.operand.dtype.itemsize >= FAR_ROWS_FROM_BYTES
        if leading and is_large and _is_gemv(statement, main_op, leading):
            return None
        if leading and (not found or leading.buffer in found.crossed):
            found = _down_columns(statement, main_op, leading, rows)
    return found if found and wanted.isdisjoint(found.crossed) else None


def _is_gemv(statement: Kernel, main_op: Reduction, matrix: Load) -> bool:
    """Whether it multiplies stored weights by a vector, which is twice as fast on its own."""
    whole, rank = statement.shape + main_op.extents, len(statement.shape)
    strides = (load.address.normalised(whole).strides for load in loads(main_op.operand))
    has_vector = any(any(each[rank:]) and not any(each[:rank]) for each in strides)
    return has_vector and matrix.buffer.place is not None


def _down_columns(
    statement: Kernel, main_op: Reduction, leading: Load, rows: Shape
) -> Member | None:
    """Splits a sum over rows, such as the gradient of a norm's gain, in two.

    The sum of each block of rows can join the group, and a later kernel adds up those sums.
    """
    whole, rank, blocks = statement.shape + main_op.extents, len(statement.shape), math.prod(rows)
    order = [axis for axis in leading.address.slowest_first() if whole[axis] != 1]
    kept, reduced = [a for a in order if a < rank], [a for a in order if a >= rank]
    if not kept or order != [*kept[:-1], *reduced, kept[-1]]:
        return None
    *outer, width = reordered(whole, kept)
    height, parts = statement.elements // width // blocks, blocks // math.prod(outer)
    if (
        2 * bound(height) < SUMMED_ROWS
        or height * parts != math.prod(main_op.extents)
        or blocks % math.prod(outer)
    ):
        return None
    last = len(rows)

    def change(address: Affine) -> Affine | None:
        split = address.select_axes(order).reshaped(reordered(whole, order), (*rows, height, width))
        return split and split.select_axes([*range(last), last + 1, last])

    try:
        (operand,) = reindex([main_op.operand], change)
    except NotLinearError:
        return None
    sums = Buffer(operand.dtype, blocks * width)
    store = Store(Load(sums, Affine.dense((*rows, width))), Result(sums.dtype))
    stage = Kernel(
        (*rows, width),
        (store,),
        Reduction(main_op.function, (height,), operand),
        statement.location,
    )
    axes = [*kept[:-1], rank, kept[-1]]
    places = [axes.index(axis) if axis in axes else None for axis in range(rank + 1)]
    again = Load(sums, Affine.dense((*outer, parts, width)).select_axes(places))
    rest = replace(statement, main_op=Reduction(main_op.function, (parts,), again))
    return Member(statement, stage, {*crossed_buffers(stage, range(last)), *rest.buffers}, (rest,))


def _is_worthwhile(group: Group, first: Statement) -> bool:
    stages = [each.stage for each in group.members]
    buffers = {buffer for stage in stages for buffer in stage.buffers}
    reduces = any(isinstance(stage.main_op, Reduction) for stage in stages)
    is_group = len(stages) > 1 and group.members[0].statement is first
    return is_group and reduces and len(buffers) <= MAX_FUSED_BUFFERS


def _joined(members: Sequence[Member], rows: Shape, users: Counter[Buffer], stack: int) -> Kernel:
    inside = Counter(buffer for each in members for buffer in each.stage.buffers)
    crossed = {buffer for each in members for buffer in each.crossed}
    main_op = Rows(tuple(each.stage for each in members), ())
    # A matmul needs the stack for itself.
    multiplies = any(isinstance(stage.main_op, Matmul) for stage in main_op.stages)
    local, room = [], 0 if multiplies else stack
    for buffer in main_op.made:
        is_private = inside[buffer] == users[buffer] and buffer.place is None
        row_bytes = bound(buffer.size // math.prod(rows)) * buffer.dtype.itemsize
        if is_private and buffer not in crossed and row_bytes <= room:
            local.append(buffer)
            room -= row_bytes
    return Kernel(rows, (), replace(main_op, local=tuple(local)), main_op.stages[-1].location)
