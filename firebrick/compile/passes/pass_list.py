"""Every pass over the kernel IR, in the order in which they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import partial

from firebrick.compile.events import stage
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import Constant, Load
from firebrick.compile.ir.kernel import Kernel, Loop, Statement, Store
from firebrick.compile.ir.program import Kind, Program, statements_of
from firebrick.compile.passes.buffer_reuse import reuse_buffers, reuse_buffers_in_loops
from firebrick.compile.passes.chunked_loss import chunk_losses
from firebrick.compile.passes.column_slices import split_column_slices
from firebrick.compile.passes.dce import remove_dead_code
from firebrick.compile.passes.early_slopes import save_slopes
from firebrick.compile.passes.fusion import fuse_epilogues
from firebrick.compile.passes.launch_merging import merge_launches
from firebrick.compile.passes.loop_fusion import fuse_loop_bodies
from firebrick.compile.passes.narrowing import merge_conversions, narrow_results
from firebrick.compile.passes.recompute import recompute_activations
from firebrick.compile.passes.reduction_fusion import fuse_reductions
from firebrick.compile.passes.rematerialisation import rematerialise
from firebrick.compile.passes.repacking import repack_weights
from firebrick.compile.passes.row_padding import pad_rows
from firebrick.compile.passes.scheduling import schedule_launches
from firebrick.compile.passes.small_kernels import hoist_small_results, merge_scalar_kernels
from firebrick.compile.passes.unread_rows import skip_unread_rows


class Variant(Flag):
    """What a program is optimised for."""

    FAST = auto()  # a brick's usual schedule
    RECOMPUTE = auto()  # a brick's schedule for the recompute rung
    PACKED = auto()  # a brick's schedule for weights that the runtime has packed
    STANDALONE = auto()  # an MLIR file over tensors, whose memory IREE plans
    BRICK = FAST | RECOMPUTE | PACKED
    ALL = BRICK | STANDALONE


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Program], Program]
    variants: Variant
    kinds: Kind = Kind.ANY


def clear_flags(program: Program) -> Program:
    """Adds a first kernel that clears the flags, since checks only ever set them."""
    flags = program.flags
    store = Store(Load(flags, Affine.dense((flags.size,))), Constant(False, flags.dtype))
    clearing = [Kernel((flags.size,), (store,))] if flags.size else []
    return replace(program, main=[*clearing, *statements_of(program.main)])


def bind_sizes(program: Program) -> Program:
    """Gives every kernel the table of sizes, so that the passes before need not carry it."""

    if not program.sizes:
        return program

    def with_table(statement: Statement) -> Statement:
        if isinstance(statement, Loop):
            return replace(statement, body=tuple(map(with_table, statement.body)))
        return replace(statement, sizes=program.sizes)

    main, commit = (list(map(with_table, statements_of(x))) for x in (program.main, program.commit))
    return replace(program, main=main, commit=commit)


def bind(program: Program) -> Program:
    """Turns statements into dispatches, so that later passes can change their buffers cheaply."""
    commit = program.structural_keys.dispatches(statements_of(program.commit))
    main = program.structural_keys.dispatches(statements_of(program.main))
    return replace(program, main=main, commit=commit)


PASSES = (
    Pass("loop-fusion", fuse_loop_bodies, Variant.ALL),
    Pass("dce", remove_dead_code, Variant.ALL),
    Pass("unread-rows", skip_unread_rows, Variant.BRICK),
    Pass("conversion-merging", merge_conversions, Variant.BRICK),
    Pass("chunked-loss", chunk_losses, Variant.BRICK),
    Pass("rematerialisation", rematerialise, Variant.BRICK),
    Pass("early-slopes", save_slopes, Variant.BRICK),
    Pass("epilogue-fusion", fuse_epilogues, Variant.ALL),
    Pass("dce-after-fusion", remove_dead_code, Variant.ALL),
    Pass("column-slices", split_column_slices, Variant.BRICK, Kind.GPU),
    Pass("narrowing", narrow_results, Variant.BRICK),
    Pass("loop-buffer-reuse", reuse_buffers_in_loops, Variant.BRICK),
    Pass("reduction-fusion", fuse_reductions, Variant.BRICK),
    Pass("row-padding", pad_rows, Variant.BRICK, Kind.CPU),
    Pass("scalar-merging", merge_scalar_kernels, Variant.BRICK, Kind.CPU),
    Pass("clear-flags", clear_flags, Variant.BRICK),
    Pass("bind-sizes", bind_sizes, Variant.ALL),
    Pass("bind", bind, Variant.BRICK),
    Pass("recompute", recompute_activations, Variant.RECOMPUTE),
    Pass("repack", repack_weights, Variant.PACKED, Kind.CPU),
    Pass("buffer-reuse", reuse_buffers, Variant.BRICK),
    Pass("hoisting", hoist_small_results, Variant.BRICK, Kind.CPU),
    Pass("scheduling", schedule_launches, Variant.FAST, Kind.GPU),
    Pass("launch-merging", merge_launches, Variant.BRICK, Kind.GPU),
)


@dataclass(frozen=True)
class Optimised:
    """A brick's program. The planner asks for the recomputing one only if it could save enough."""

    fast: Program
    recomputing: Callable[[], Program]
    packed: Program | None = None


def optimise(program: Program) -> Optimised:
    """Runs the passes of the program's kind. Those that its variants begin with run once."""
    fork = next(at for at, each in enumerate(PASSES) if Variant.BRICK not in each.variants)
    shared = _run(PASSES[:fork], program, Variant.BRICK)
    renamed = replace(shared, name=f"{program.name}.recompute")
    return Optimised(
        _run(PASSES[fork:], shared, Variant.FAST),
        partial(_run, PASSES[fork:], renamed, Variant.RECOMPUTE),
        _packed(PASSES[fork:], replace(shared, name=f"{program.name}.packed")),
    )


def _packed(passes: Sequence[Pass], program: Program) -> Program | None:
    """None if the variant's first pass finds too little to pack."""
    first, *others = (each for each in passes if Variant.PACKED in each.variants)
    changed = _run([first], program, Variant.PACKED) if program.frozen else program
    return None if changed is program else _run(others, changed, Variant.PACKED)


def optimise_standalone(program: Program) -> Program:
    return _run(PASSES, program, Variant.STANDALONE)


def _run(passes: Sequence[Pass], program: Program, variant: Variant) -> Program:
    for each in passes:
        if variant in each.variants and program.kind in each.kinds:
            with stage(each.name, program.name) as event:
                event.result = program = each.run(program)
    return program
