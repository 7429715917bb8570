"""`Rows` kernels. Part of a warp takes a short row, and a whole workgroup a long one."""

import math
from collections import ChainMap
from collections.abc import Hashable
from dataclasses import replace

from firebrick.compile.codegen.gpu.hardware import WARP
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.stages import UNROLLED_ELEMENTS, Stages, at_row, known
from firebrick.compile.codegen.gpu.teams import LARGEST_TEAM, MANY_THREADS, begin_teams, split
from firebrick.compile.codegen.gpu.vectors import main_accesses, power_from
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.ir.expressions import INT64, Buffer
from firebrick.compile.ir.kernel import Kernel, Reduction, Rows
from firebrick.runtime.manifest import aligned
from firebrick.runtime.sizes import bound, ceil_div, is_free, typical

SHARED_ROW_BYTES = 32 << 10
WORKSPACE_BYTES = 16 << 20


def rows(launches: Launches, spec: Kernel, main_op: Rows) -> None:
    cells = [Buffer(INT64, 1) for _ in spec.shape]
    specs = [at_row(stage, cells, main_op.local) for stage in main_op.stages]
    size = _team_size(typical(spec.size), max(bound(each.elements) for each in specs))
    is_across = _runs_across(spec, max(main_op.stages, key=lambda each: bound(each.elements)))
    teams, memories = begin_teams(launches, size, is_across)
    kernel, count, own = teams.kernel, teams.count, teams.number
    blocks = ceil_div(spec.size, count)

    def place_of(buffer: Buffer) -> Hashable:
        if buffer in cells:
            return None
        return buffer if buffer in main_op.local else memories[buffer].name

    stages = Stages(teams, specs, place_of, main_op.local)
    lengths = {
        buffer: aligned(bound(buffer.size // spec.size) * buffer.dtype.itemsize)
        // buffer.dtype.itemsize
        for buffer in main_op.local
        if stages.in_memory(buffer)
    }
    needed = count * sum(length * buffer.dtype.itemsize for buffer, length in lengths.items())
    local: dict[Buffer, MemRef] = {}
    if needed > SHARED_ROW_BYTES:
        kernel.groups = max(1, min(bound(blocks), WORKSPACE_BYTES // needed))
        numbers = kernel.each(kernel.group(), blocks, kernel.groups)
        for buffer, length in lengths.items():
            whole = memories[launches.scratch(buffer.dtype, length * count * kernel.groups)]
            local[buffer] = replace(whole, start=(kernel.group() * count + own) * length)
    else:
        numbers = kernel.share(blocks)
        for buffer, length in lengths.items():
            local[buffer] = replace(kernel.shared(buffer.dtype, length * count), start=own * length)
    for block in numbers:
        team, row = teams.with_item(block, spec.size)
        index = known(team, dict(zip(cells, split(row, spec.shape), strict=True)))
        views = ChainMap(index, local, stages.registers(), memories)  # type: ignore[arg-type]
        stages.fetch(team, views, [each for each in stages.held if each.is_given])
        stages.run(team, views)
        if (is_free(blocks) and kernel.shared_bytes) or needed > SHARED_ROW_BYTES:
            team.sync()


def _runs_across(spec: Kernel, stage: Kernel) -> bool:
    """Whether neighbouring rows lie side by side in what the stage reads, as columns do."""
    if not isinstance(stage.main_op, Reduction) or not spec.shape or spec.shape[-1] == 1:
        return False
    main = main_accesses([stage.main_op.operand], stage.shape + stage.extents)
    return bool(main) and main[0].address.strides[len(spec.shape) - 1] == 1


def _team_size(rows: int, length: int) -> int:
    """Enough threads to hold a row, and more while the rows are too few to fill the GPU."""
    size = max(power_from(length / UNROLLED_ELEMENTS), min(power_from(length / 4), 8))
    while rows * size < MANY_THREADS and math.ceil(length / size) > (1 if size < WARP else 4):
        size *= 2
    return min(size, LARGEST_TEAM)
