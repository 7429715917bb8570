"""Picks the generator for a kernel."""

from collections.abc import Sequence
from functools import partial

from firebrick.compile.codegen.bfloat16 import WithBfloat16
from firebrick.compile.codegen.bindings import Binding
from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu import attention, attention_parts, elementwise
from firebrick.compile.codegen.cpu.columns import columns, is_streamed
from firebrick.compile.codegen.cpu.float16 import WithoutFloat16
from firebrick.compile.codegen.cpu.fused_loop import division_of, emit_loop
from firebrick.compile.codegen.cpu.matmul import matmul
from firebrick.compile.codegen.cpu.packing import repack
from firebrick.compile.codegen.cpu.planes import transform
from firebrick.compile.codegen.cpu.prefetching import Span
from firebrick.compile.codegen.cpu.quantized.integer_matmul import integer_matmul
from firebrick.compile.codegen.cpu.reduction import reduction
from firebrick.compile.codegen.cpu.rows import rows
from firebrick.compile.codegen.cpu.sliding import Window, sliding
from firebrick.compile.codegen.cpu.tile_matmul import suits_tiles, tile_matmul
from firebrick.compile.codegen.cpu.transposition import crossing, transposing
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.sorting import heapsort
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import (
    MAX_BUFFERS,
    AttentionGradients,
    AttentionOutput,
    AttentionParts,
    Cumulative,
    FromPlanes,
    Kernel,
    Loop,
    Matmul,
    QuantizedMatmul,
    Reduction,
    Repack,
    Rows,
    Scatter,
    Sort,
    ToPlanes,
)


def generate(spec: Kernel, unit: VectorUnit, kernel: Builder | None = None) -> Builder:
    """The code takes `spec.buffers`, in order. It is written into `kernel`, if one is given."""
    kernel = kernel or builder_for(unit)
    memories = {buffer: kernel.binding(buffer.dtype, buffer.size) for buffer in spec.buffers}
    if spec.sizes:
        kernel.read_sizes_from(memories[spec.sizes])
    emit(kernel, memories, spec, unit)
    return kernel


def generate_loop(loop: Loop, unit: VectorUnit, bindings: Sequence[Binding]) -> Builder | None:
    """A whole loop as one kernel, or None if that is not possible or not worthwhile."""
    if len(bindings) > MAX_BUFFERS or not (division := division_of(loop)):
        return None
    kernel = builder_for(unit)
    memories: dict[Buffer, MemRef] = {}
    for binding in bindings:
        views = kernel.views((buffer.dtype, buffer.size, at) for buffer, at in binding.items())
        memories.update(zip(binding, views, strict=True))
    if loop.sizes:
        kernel.read_sizes_from(memories[loop.sizes])
    emit_loop(kernel, memories, loop, division, partial(emit, kernel, unit=unit))
    return kernel if kernel.stack_bytes <= unit.stack_bytes else None


def builder_for(unit: VectorUnit) -> Builder:
    if unit.dot:
        return WithBfloat16(unit.dot)
    return Builder() if unit.converts_float16 else WithoutFloat16()


def emit(
    kernel: Builder, memories: MemRefs, spec: Kernel, unit: VectorUnit, spans: Sequence[Span] = ()
) -> None:
    match spec.main_op:
        case None if axes := crossing(spec):
            transposing(kernel, memories, spec, axes, unit)
        case None:
            elementwise.elementwise(kernel, memories, spec, unit)
        case Reduction() if window := Window.of(spec):
            sliding(kernel, memories, spec, window, unit)
        case Reduction() if is_streamed(spec):
            columns(kernel, memories, [spec], unit)
        case Reduction():
            reduction(kernel, memories, spec, spec.main_op, unit)
        case Scatter() | Cumulative():
            elementwise.ordered(kernel, memories, spec, spec.main_op, unit)
        case QuantizedMatmul(rounds=True):
            integer_matmul(kernel, memories, spec, spec.main_op, unit)
        case Matmul() if matrices := suits_tiles(spec, spec.main_op, unit):
            tile_matmul(kernel, memories, matrices, spec.main_op.panels, unit)
        case Matmul():
            matmul(kernel, memories, spec, spec.main_op, unit, spans)
        case ToPlanes() | FromPlanes():
            transform(kernel, memories, spec, spec.main_op, unit)
        case Repack():
            repack(kernel, memories, spec, spec.main_op, unit)
        case AttentionParts():
            attention_parts.parts(kernel, memories, spec, spec.main_op, unit)
        case AttentionOutput():
            attention.output(kernel, memories, spec, spec.main_op, unit)
        case AttentionGradients():
            attention.gradients(kernel, memories, spec, spec.main_op, unit)
        case Sort():
            heapsort(kernel, memories, spec, spec.main_op)
        case Rows():
            rows(kernel, memories, spec, spec.main_op, unit, partial(emit, kernel, unit=unit))
