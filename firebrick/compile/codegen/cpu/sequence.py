"""A run of small kernels as one, since a dispatch costs as much as 15,000 multiplications."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from firebrick.compile.codegen.bindings import Binding, Places
from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.fused_loop import work_of
from firebrick.compile.codegen.cpu.generate import builder_for, emit
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.ir.costs import operations, traffic
from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import Buffer, Load
from firebrick.compile.ir.kernel import MAX_BUFFERS, Kernel, Scatter

# Fewer save too little, and more would take long to compile, since equal ones share no code.
FEWEST_KERNELS, MOST_KERNELS = 4, 40
MOST_COPIES = 256  # which have so little code, as when a token's keys join each layer's cache


def as_one_kernel(
    dispatches: Sequence[Dispatch], places: Places, unit: VectorUnit, most_work: int
) -> tuple[Builder, Mapping[int, Binding]] | None:
    """The code for one thread, and its binding of each argument. None if they should stay apart.

    With free sizes they do, since a kernel that runs alone would choose other blocks.
    """
    specs = [each.statement for each in dispatches]
    kernels = [each for each in specs if isinstance(each, Kernel) and not each.sizes]
    copies = sum(map(_is_scattered_copy, kernels))
    is_short = len(kernels) - copies <= MOST_KERNELS and copies <= MOST_COPIES
    if len(kernels) != len(specs) or len(kernels) < FEWEST_KERNELS or not is_short:
        return None
    bindings: dict[int, dict[Buffer, int]] = defaultdict(dict)
    for buffer in (buffer for each in dispatches for buffer in each.buffers):
        argument, start = places[buffer]
        bindings[argument][buffer] = start
    work = sum(max(work_of(each), operations(each) // 8, traffic(each)) for each in kernels)
    if work > most_work or len(bindings) > MAX_BUFFERS:
        return None
    kernel = builder_for(unit)
    memories: dict[Buffer, MemRef] = {}
    for binding in bindings.values():
        views = kernel.views((buffer.dtype, buffer.size, at) for buffer, at in binding.items())
        memories.update(zip(binding, views, strict=True))
    for each, spec in zip(dispatches, kernels, strict=True):
        with kernel.alone():
            emit(kernel, {own: memories[given] for own, given in each.bound.items()}, spec, unit)
    return (kernel, bindings) if kernel.stack_bytes <= unit.stack_bytes else None


def _is_scattered_copy(kernel: Kernel) -> bool:
    return kernel.main_op == Scatter(None) and isinstance(kernel.epilogue[0].value, Load)
