"""A whole scan as one kernel, in which a team takes one row through all the iterations.

A row's state stays in registers or shared memory, and small weights in registers. What an iteration
reads of its inputs is loaded during those before it.
"""

import math
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from firebrick.compile.codegen.evaluation import MemRefs, cost
from firebrick.compile.codegen.gpu.hardware import MULTIPROCESSORS
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.scatter import FEW_STORES, collisions
from firebrick.compile.codegen.gpu.stages import Held, Stages, at_row, known
from firebrick.compile.codegen.gpu.teams import (
    LARGEST_TEAM,
    UNROLLED_COST,
    Team,
    begin_teams,
    split,
)
from firebrick.compile.codegen.gpu.vectors import power_from, power_up_to
from firebrick.compile.codegen.loop_rows import row_axes_of, stages_of
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, least
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import (
    INT64,
    Apply,
    Buffer,
    Constant,
    Load,
    apply,
    cast,
    loads,
    rounded,
)
from firebrick.compile.ir.kernel import Kernel, Loop, Matmul, Reduction, Scatter, Statement
from firebrick.runtime.sizes import bound, ceil_div, is_free, typical

# In cycles of one multiprocessor. A launch in a graph takes about 2 microseconds.
LAUNCH_CYCLES, STAGE_CYCLES = 3500, 300
INSTRUCTIONS_PER_CYCLE, WEIGHTS_PER_CYCLE = 64, 16  # the second from L2
HELD_WEIGHTS = 64  # of one thread
SHARED_STATE_BYTES = 32 << 10
MOST_AHEAD, AHEAD_VALUES = 8, 32  # iterations, and one thread's values for all of those


@dataclass(frozen=True)
class FusedLoop:
    rows: Shape
    stages: tuple[Kernel, ...]  # with the rows as their first axes
    row_sizes: Mapping[Buffer, int]  # of the buffers that are nothing but a part for each row
    step: int  # of the counter


def fused_form(loop: Loop) -> FusedLoop | None:
    """None if a launch for each stage is faster, or if some stage needs one."""
    match loop.body[-1]:
        case Kernel(epilogue=(last,)) if last.target.buffer is loop.counter:
            match last.value:
                case Apply("add", (Load(), Constant(int() as step))):
                    found = _divided(loop, step) if all(map(_is_stage, loop.body)) else None
                    return found if found and _is_faster(found) else None
    return None


def _is_stage(statement: Statement) -> bool:
    if not isinstance(statement, Kernel):
        return False
    if isinstance(main_op := statement.main_op, Scatter):
        return collisions(statement) <= FEW_STORES
    return main_op is None or type(main_op) in (Reduction, Matmul)


def _divided(loop: Loop, step: int) -> FusedLoop | None:
    """Divides it along every axis along which rows never meet."""
    if not (stages := stages_of(loop)):
        return None
    heaviest = max(stages, key=lambda stage: bound(stage.elements))
    rows: list[int] = []
    taken: list[tuple[int, ...]] = []
    sizes = {buffer: buffer.size for buffer in loop.writes if buffer in loop.reads}
    for count in (heaviest.shape[x] for x in heaviest.epilogue[0].target.address.slowest_first()):
        if bound(count) > 1 and (found := row_axes_of(loop, count, taken)):
            rows, taken, strides = [*rows, count], [*taken, found[0]], found[1]
            sizes = {
                x: strides[x] for x, size in sizes.items() if strides.get(x, 0) * count == size
            }
    for load in loads(*(each for stage in stages for each in stage.expressions)):
        if load.indirect or load.buffer is loop.counter:
            sizes.pop(load.buffer, None)
    sizes.pop(loop.counter, None)  # type: ignore[arg-type]
    moved = (
        _rows_first(_as_reduction(stage), rows, [axes[number] for axes in taken])
        for number, stage in enumerate(stages)
    )
    return FusedLoop(tuple(rows), tuple(moved), sizes, step)


def _as_reduction(stage: Kernel) -> Kernel:
    """With one row at a time, a matmul is a vector times a matrix."""
    if not isinstance(main_op := stage.main_op, Matmul):
        return stage
    right = cast(main_op.right, main_op.left.dtype)
    right = rounded(right, main_op.rounding) if main_op.rounding else right
    product = apply("mul", right, main_op.left)
    return replace(stage, main_op=Reduction("add", main_op.extents, product))


def _rows_first(stage: Kernel, rows: Sequence[int], axes: Sequence[int]) -> Kernel:
    rest = list(stage.shape)
    for axis, count in zip(axes, rows, strict=True):
        rest[axis] //= count

    def change(address: Affine) -> Affine:
        own = Affine(address.offset, address.strides[: len(rest)]).normalised(tuple(rest)).strides
        leading = (address.strides[axis] * rest[axis] for axis in axes)
        return Affine(address.offset, (*leading, *own, *address.strides[len(rest) :]))

    return replace(stage.reindexed(change), shape=(*rows, *rest))


def _is_faster(form: FusedLoop) -> bool:
    """Compares one iteration with the launches of its stages, and of the counter's."""
    rows = max(typical(math.prod(form.rows)), 1)
    fused, launched = 0.0, float(LAUNCH_CYCLES)
    for stage in form.stages:
        terms, results = typical(stage.elements) / rows, typical(stage.size) / rows
        cycles = (terms + results * cost(*stage.expressions)) / INSTRUCTIONS_PER_CYCLE
        launched += LAUNCH_CYCLES + cycles * rows / MULTIPROCESSORS
        if stage.extents and terms > HELD_WEIGHTS * LARGEST_TEAM / 2:
            cycles = max(cycles, terms / WEIGHTS_PER_CYCLE)
        fused += STAGE_CYCLES + cycles * math.ceil(rows / MULTIPROCESSORS)
    return fused <= launched


def fused_loop(launches: Launches, loop: Loop, form: FusedLoop) -> None:
    rows, rank = math.prod(form.rows), len(form.rows)
    shapes = [(stage.shape[rank:], stage.extents) for stage in form.stages]
    size = min(max(_threads_for(*each) for each in shapes), LARGEST_TEAM)
    teams, memories = begin_teams(launches, size)
    kernel, cells, counter = teams.kernel, [Buffer(INT64, 1) for _ in form.rows], loop.counter
    assert counter
    kernel.resident = 1  # which lets ptxas take all the registers that it needs
    shared = _shared_state(teams, form)

    def place_of(buffer: Buffer) -> Hashable:
        return None if buffer in cells or buffer is counter else memories[buffer].name

    specs = [at_row(stage, cells, shared) for stage in form.stages]
    stages = Stages(teams, specs, place_of, repeats=True)
    blocks = ceil_div(rows, teams.count)
    for block in kernel.share(blocks):
        team, row = teams.with_item(block, rows)
        index = known(team, dict(zip(cells, split(row, form.rows), strict=True)))
        views = ChainMap(index, shared, stages.registers(), memories)  # type: ignore[arg-type]
        _copy_state(team, form, row, memories, shared)
        for _ in kernel.when(kernel.size(loop.count) > 0):
            instructions = sum(cost(*spec.expressions) for spec in specs)
            _iterate(team, views, stages, loop, form.step, instructions)
        team.sync()
        _copy_state(team, form, row, shared, memories, is_in=False)


def _threads_for(results: Shape, terms: Shape) -> int:
    """A thread for each element, or for each `HELD_WEIGHTS` terms of several results."""
    count, elements = bound(math.prod(results)), bound(math.prod(results + terms))
    return power_from(elements if count == 1 else max(count, elements / HELD_WEIGHTS))


def _shared_state(teams: Team, form: FusedLoop) -> dict[Buffer, MemRef]:
    """Shared memory for each team's part of what the stages pass on, as far as that fits."""
    found, room = {}, SHARED_STATE_BYTES
    for buffer, size in form.row_sizes.items():
        # A team's part starts where a vector may, unless it is too short to hold one.
        length = bound(size) + -bound(size) % min(power_up_to(bound(size)), 16)
        if (needed := length * teams.count * buffer.dtype.itemsize) <= room:
            whole = teams.kernel.shared(buffer.dtype, length * teams.count)
            found[buffer], room = replace(whole, start=teams.number * length), room - needed
    return found


def _copy_state(
    team: Team, form: FusedLoop, row: Index, source: MemRefs, target: MemRefs, is_in: bool = True
) -> None:
    """Between the whole buffers and this row's parts in shared memory."""
    for buffer in target if is_in else source:
        size = form.row_sizes[buffer]
        for at in team.kernel.each(team.member, team.limit(size), team.size):
            places = (row * size + at, at) if is_in else (at, row * size + at)
            target[buffer].store(places[1], source[buffer].load(places[0]))
    team.sync()


def _iterate(
    team: Team, views: MemRefs, stages: Stages, loop: Loop, step: int, instructions: int
) -> None:
    kernel, counter, count = team.kernel, loop.counter, loop.count
    assert counter
    first = views[counter].load(0)

    def at(iteration: Index, registers: MemRefs | None = None) -> MemRefs:
        now = known(team, {counter: first + iteration * step})
        return ChainMap(now, registers or {}, views)  # type: ignore[arg-type]

    def is_input(held: Held) -> bool:
        return any(load.buffer is counter for load in loads(held.load))

    given = [each for each in stages.held if each.is_given]
    inputs = list(filter(is_input, given))
    stages.fetch(team, views, [each for each in given if not is_input(each)])
    values = sum(each.buffer.size for each in inputs)
    if not 0 < values <= AHEAD_VALUES:
        for iteration in kernel.each(0, count):
            stages.fetch(team, at(iteration), inputs)
            stages.run(team, at(iteration))
        return
    # A short iteration hides little latency, so several are written out, with a set of inputs each.
    most = (
        1 if stages.waits else min(MOST_AHEAD, AHEAD_VALUES / values, UNROLLED_COST / instructions)
    )
    ahead = [stages.registers(inputs) for _ in range(power_up_to(min(most, bound(count))))]
    for number, registers in enumerate(ahead):
        stages.fetch(team, at(least(number, count - 1), registers), inputs)
    for start in kernel.each(0, count, len(ahead)):
        for number, registers in enumerate(ahead):
            is_whole = not number or not (is_free(count) or count % len(ahead))
            for _ in kernel.when(is_whole or start + number < kernel.size(count)):
                for buffer, memory in registers.items():
                    for place in range(memory.size):
                        views[buffer].store(place, memory.load(place))
                later = least(start + number + len(ahead), kernel.size(count) - 1)
                stages.fetch(team, at(later, registers), inputs)
                stages.run(team, at(start + number))
