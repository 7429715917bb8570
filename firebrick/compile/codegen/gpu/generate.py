"""Picks the generator for a GPU kernel. The simple ones, with a thread for each index, are here."""

import math
from dataclasses import replace
from typing import assert_never

from firebrick.compile.codegen.cpu.elementwise import in_memory_order, in_order
from firebrick.compile.codegen.cpu.planes import Transform
from firebrick.compile.codegen.cpu.rows import one_row
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.gpu import attention
from firebrick.compile.codegen.gpu.bindings import Launch
from firebrick.compile.codegen.gpu.matmul import matmul
from firebrick.compile.codegen.gpu.reduction import reduction
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.sorting import sort_row
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import (
    AttentionGradients,
    AttentionOutput,
    AttentionParts,
    Cumulative,
    FromPlanes,
    Kernel,
    Matmul,
    Reduction,
    Repack,
    Rows,
    Scatter,
    Sort,
    ToPlanes,
)
from firebrick.runtime.manifest import aligned
from firebrick.runtime.sizes import bound

# Every GPU has 48 KiB of shared memory, and the stages' reductions need some of it.
SHARED_ROW_BYTES = 32 << 10
WORKSPACE_BYTES = 16 << 20


def generate(kernel: Workgroup, spec: Kernel, launch: Launch) -> Workgroup:
    """Emits the kernel.

    It takes the launch's bindings in order, then the workspace if it uses one.
    """
    memories: dict[Buffer, MemRef] = {}
    for binding in launch.bindings:
        views = kernel.views((buffer.dtype, buffer.size, at) for buffer, at in binding.items())
        memories.update(zip(binding, views, strict=True))
    if launch.workspace:
        size = workspace_bytes(spec)
        local = spec.main_op.local if isinstance(spec.main_op, Rows) and size else ()
        parts = [(buffer.dtype, size // buffer.dtype.itemsize, 0) for buffer in local]
        parts += [(buffer.dtype, buffer.size, at) for buffer, at in launch.staged.items()]
        memories.update(zip([*local, *launch.staged], kernel.views(parts), strict=True))
    if spec.sizes:
        kernel.read_sizes_from(memories[spec.sizes])
    _emit(kernel, memories, spec)
    return kernel


def workspace_bytes(spec: Kernel) -> int:
    """The workspace for a `Rows` kernel's local buffers, if they do not fit in shared memory.

    The arena has no place for local buffers.
    """
    row = _row_bytes(spec)
    return row * min(bound(spec.size), WORKSPACE_BYTES // row) if row > SHARED_ROW_BYTES else 0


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
        case Matmul():
            matmul(kernel, memories, spec, main_op)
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
        case Rows():
            _rows(kernel, memories, spec, main_op)
        case Repack():
            raise AssertionError("only a CPU's module packs weights")
        case _:
            assert_never(main_op)


def _rows(kernel: Workgroup, memories: MemRefs, spec: Kernel, main_op: Rows) -> None:
    """Each workgroup runs all the stages on one row, with a barrier after each stage."""
    if size := workspace_bytes(spec):
        kernel.groups = size // _row_bytes(spec)
        local = _in_workspace(kernel, memories, spec, main_op)
        numbers = kernel.each(kernel.group(), spec.size, kernel.groups)
    else:
        local = {each: kernel.shared(each.dtype, each.size // spec.size) for each in main_op.local}
        numbers = kernel.share(spec.size)
    for number in numbers:
        with kernel.alone():
            for stage in main_op.stages:
                _emit(kernel, *one_row(kernel, memories, local, stage, unravel(number, spec.shape)))
                kernel.barrier()


def _in_workspace(
    kernel: Workgroup, memories: MemRefs, spec: Kernel, main_op: Rows
) -> dict[Buffer, MemRef]:
    """Each workgroup's own row of the local buffers."""
    local, start = {}, kernel.group() * _row_bytes(spec)
    for buffer in main_op.local:
        local[buffer] = replace(memories[buffer], start=start // buffer.dtype.itemsize)
        start += _local_bytes(spec, buffer)
    return local


def _row_bytes(spec: Kernel) -> int:
    local = spec.main_op.local if isinstance(spec.main_op, Rows) else ()
    return sum(_local_bytes(spec, buffer) for buffer in local)


def _local_bytes(spec: Kernel, buffer: Buffer) -> int:
    """The room for one row of a local buffer, in any call."""
    return aligned(bound(buffer.size // spec.size) * buffer.dtype.itemsize)
