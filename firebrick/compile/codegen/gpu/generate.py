"""Picks the generator for a GPU kernel. The simple ones, with a thread for each index, are here."""

import math
from dataclasses import replace
from typing import assert_never

from firebrick.compile.codegen.cpu.elementwise import in_memory_order, in_order
from firebrick.compile.codegen.cpu.planes import Transform
from firebrick.compile.codegen.cpu.rows import one_row
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu import attention
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.matmul.generate import matmul
from firebrick.compile.codegen.gpu.reduction import reduction
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.sorting import sort_row
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import (
    AttentionGradients,
    AttentionOutput,
    AttentionParts,
    Cumulative,
    FromPlanes,
    Kernel,
    Loop,
    Matmul,
    Reduction,
    Repack,
    Rows,
    Scatter,
    Sort,
    Statement,
    ToPlanes,
)
from firebrick.runtime.manifest import aligned
from firebrick.runtime.sizes import bound

# Every GPU has 48 KiB of shared memory, and the stages' reductions need some of it.
SHARED_ROW_BYTES = 32 << 10
WORKSPACE_BYTES = 16 << 20


def generate(launches: Launches, statement: Statement) -> bool:
    """Adds the statement's kernels. False for a loop whose body has to be launched instead."""
    if isinstance(statement, Loop):
        return False
    match main_op := statement.main_op:
        case Matmul():
            matmul(launches, statement, main_op)
        case Rows():
            _rows(launches, statement, main_op)
        case _:
            _emit(*launches.begin(), statement)
    return True


def _emit(kernel: Workgroup, memories: MemRefs, spec: Kernel) -> None:
    match main_op := spec.main_op:
        case None:
            shape, stores = in_memory_order(spec)
            for item in kernel.spread(spec.size):
                Point(kernel, memories, unravel(item, shape), -1, None).run(stores)
        case Reduction():
            reduction(kernel, memories, spec, main_op)
        case Scatter() | Cumulative():
            free, run = in_order(kernel, memories, spec, main_op)
            for item in kernel.spread(free.size):
                run(unravel(item, free.shape), None)
        case ToPlanes() | FromPlanes():
            transform = Transform(kernel, memories, spec, main_op, 1, None)
            for item in kernel.spread(math.prod(transform.shape)):
                transform.emit(unravel(item, transform.shape))
        case AttentionParts():
            attention.parts(kernel, memories, spec, main_op)
        case AttentionOutput():
            attention.output(kernel, memories, spec, main_op)
        case AttentionGradients():
            attention.gradients(kernel, memories, spec, main_op)
        case Sort():
            for item in kernel.spread(spec.size):
                sort_row(kernel, memories, main_op, item)
        case Rows() | Matmul() | Repack():
            raise AssertionError(f"{type(main_op).__name__} is not a stage")
        case _:
            assert_never(main_op)


def _rows(launches: Launches, spec: Kernel, main_op: Rows) -> None:
    """Each workgroup runs all the stages on one row, with a barrier after each stage."""
    kernel, memories = launches.begin()
    if (row := _row_bytes(spec)) > SHARED_ROW_BYTES:
        kernel.groups, local = max(1, min(bound(spec.size), WORKSPACE_BYTES // row)), {}
        for buffer in main_op.local:
            size = _local_bytes(spec, buffer) // buffer.dtype.itemsize
            whole = memories[launches.scratch(buffer.dtype, size * kernel.groups)]
            local[buffer] = replace(whole, start=kernel.group() * size)
        numbers = kernel.each(kernel.group(), spec.size, kernel.groups)
    else:
        local = {each: kernel.shared(each.dtype, each.size // spec.size) for each in main_op.local}
        numbers = kernel.share(spec.size)
    for number in numbers:
        with kernel.alone():
            for stage in main_op.stages:
                row_index = unravel(number, spec.shape)
                with kernel.borrowing_shared():
                    _emit(kernel, *one_row(kernel, memories, local, stage, row_index))
                kernel.barrier()


def _row_bytes(spec: Kernel) -> int:
    local = spec.main_op.local if isinstance(spec.main_op, Rows) else ()
    return sum(_local_bytes(spec, buffer) for buffer in local)


def _local_bytes(spec: Kernel, buffer: Buffer) -> int:
    """The room for one row of a local buffer, in any call."""
    return aligned(bound(buffer.size // spec.size) * buffer.dtype.itemsize)
