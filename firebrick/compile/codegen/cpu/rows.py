"""Runs several fused kernels on one row after another, so that each row stays in cache."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.columns import are_siblings, columns
from firebrick.compile.codegen.cpu.prefetching import PREFETCH_FROM_BYTES, Span
from firebrick.compile.codegen.cpu.vector_unit import CACHE_LINE, VectorUnit
from firebrick.compile.codegen.evaluation import MemRefs, cost, offset
from firebrick.compile.codegen.iteration import shared_indices
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import INT64, Buffer, Expression, Load, Position, apply, loads
from firebrick.compile.ir.kernel import Kernel, Rows
from firebrick.runtime.sizes import bound


def rows(
    kernel: Builder,
    memories: MemRefs,
    spec: Kernel,
    main_op: Rows,
    unit: VectorUnit,
    emit: Callable[..., None],
) -> None:
    """Emits a `Rows` kernel. `emit` generates one stage."""
    runs = _runs(main_op.stages)
    if len(runs) == 1 and not main_op.local:  # one loop can divide its work more finely
        columns(kernel, memories, main_op.stages, unit)
        return
    local = {each: kernel.stack(each.dtype, each.size // spec.size) for each in main_op.local}
    given = {buffer: memories[buffer] for buffer in main_op.reads}
    costs = [stage.elements * cost(*stage.expressions) for stage in main_op.stages]
    slowest = main_op.stages[costs.index(max(costs, key=bound))]
    for index in shared_indices(kernel, spec.shape, sum(costs)):
        number = offset(Affine.dense(spec.shape), index)
        with kernel.alone():
            for run in runs:
                views: dict[Buffer, MemRef] = {}
                parts: list[Kernel] = []
                for stage in run:
                    own, alone = one_row(kernel, memories, local, stage, index)
                    if stage is slowest:
                        own |= _looking_ahead(memories, own, alone, number + 1, spec.size)
                    views, parts = views | own, [*parts, alone]
                if len(parts) > 1 and all(are_siblings(parts[0], each) for each in parts[1:]):
                    columns(kernel, views, parts, unit)
                else:
                    later = main_op.stages[main_op.stages.index(run[-1]) + 1 :]
                    spans = _spans(given, later, number, spec.size)
                    for part in parts:
                        emit(views, part, spans=spans)


def _spans(memories: MemRefs, later: Sequence[Kernel], row: Index, count: int) -> list[Span]:
    """This row of each large buffer that the `later` stages read, for a matmul to prefetch."""
    read = (b for stage in later for b in stage.reads if b.size == stage.elements)
    return [
        (replace(memories[buffer], start=row * (buffer.size // count)), buffer.size // count)
        for buffer in dict.fromkeys(read)
        if buffer.byte_size >= PREFETCH_FROM_BYTES and buffer in memories
    ]


def _runs(stages: Sequence[Kernel]) -> list[list[Kernel]]:
    """Groups the neighbouring stages that can share a loop."""
    runs: list[list[Kernel]] = []
    for stage in stages:
        if runs and all(are_siblings(each, stage) for each in runs[-1]):
            runs[-1].append(stage)
        else:
            runs.append([stage])
    return runs


@dataclass(frozen=True)
class _Prefetching(MemRef):
    """A memory whose vector loads also prefetch the same offset in `others`."""

    others: tuple[MemRef, ...] = ()

    def load(self, at: Index, lanes: int | None = None, stride: int = 1) -> Value:
        for other in self.others if lanes and stride == 1 else ():
            for line in range(0, lanes or 0, CACHE_LINE // other.dtype.itemsize):
                other.prefetch(at + line)
        return super().load(at, lanes, stride)


def _looking_ahead(
    memories: MemRefs, views: MemRefs, stage: Kernel, row: Index, count: int
) -> MemRefs:
    """Returns a view that makes the stage prefetch `row` of the large buffers as it loads.

    The stage's arithmetic then hides the memory latency.
    """
    size = stage.elements * count
    large = (
        m for b, m in memories.items() if b.size == size and b.byte_size >= PREFETCH_FROM_BYTES
    )
    others = tuple(replace(memory, start=row * stage.elements) for memory in large)
    read = (x.buffer for x in loads(*stage.expressions) if x.buffer.size == size and not x.indirect)
    return {
        b: _Prefetching(**vars(views[b]), others=others)
        for b in itertools.islice((b for b in read if b not in stage.writes), 1)
    }


def one_row(
    kernel: Builder, memories: MemRefs, local: MemRefs, stage: Kernel, row: Sequence[Index]
) -> tuple[dict[Buffer, MemRef], Kernel]:
    """Restricts a stage to one row.

    Returns memories that start at the row, and the stage without the row's axes.
    """
    views, stage = shifted(kernel, memories, stage, row, local)
    stage = stage.reindexed(lambda address: Affine(address.offset, address.strides[len(row) :]))
    return {**views, **local}, replace(stage, shape=stage.shape[len(row) :])


def shifted(
    kernel: Builder,
    memories: MemRefs,
    stage: Kernel,
    start: Sequence[Index],
    unmoved: Collection[Buffer] = (),
) -> tuple[dict[Buffer, MemRef], Kernel]:
    """Moves a stage's origin to `start` on its first axes.

    Returns the offset memories, and a stage that reads them. Buffers in `unmoved` keep their
    addresses.
    """
    views: dict[Buffer, MemRef] = {}

    def within(node: Expression) -> Expression:
        if not isinstance(node, Load | Position) or getattr(node, "buffer", None) in unmoved:
            return node
        first = offset(Affine(0, node.address.strides[: len(start)]), start)
        if isinstance(node, Load):
            whole = memories[node.buffer]
            view = replace(node.buffer)
            views[view] = replace(whole, start=first + whole.start)
            return replace(node, buffer=view)
        cell = Buffer(INT64, 1)
        views[cell] = kernel.stack(INT64, 1)
        views[cell].store(0, kernel.unify(first)[0])
        return apply("add", node, Load(cell, Affine(0, (0,) * len(node.address.strides))))

    return views, stage.rewritten(within)
