"""The whole build. A recipe flows one way, and each stage takes only what those before it gave.

trace      the model's calls, as graphs of ATen ops              firebrick.export
lower      each graph, as a program in the kernel IR             lowering/
optimise   each program, by the passes of each kind of target    passes/pass_list.py
plan       its segments, and its buffers' places in the arena    planning/
generate   MLIR for each target                                  codegen/, iree/module.py
compile    native code, by IREE                                  iree/compiler.py
check      the brick against eager torch                         firebrick.tools.verification
write      the file                                              firebrick.runtime.format
"""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from firebrick.compile.assembly import add_state, assemble
from firebrick.compile.events import expect, report, stage
from firebrick.compile.ir.program import Kind, Program
from firebrick.compile.iree import native
from firebrick.compile.lowering.graph import is_primitive
from firebrick.compile.lowering.optimizers import lower_rules
from firebrick.compile.lowering.program import lower_recipe, named_graphs
from firebrick.compile.passes.repacking import may_be_packed
from firebrick.compile.planning.layout import frozen_buckets, layout_of
from firebrick.compile.targets import Target, resolve_targets
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.exclusion import exclusive
from firebrick.export.export import Exported, ExportedEntry, export_recipe
from firebrick.export.program import FlatProgram
from firebrick.export.recipe import Recipe
from firebrick.export.schedulers import Table, attach_tables, tables_of
from firebrick.export.tensors.deferred import Zeros
from firebrick.export.weights.sources import cache_precision
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.format.brick import Brick, write_brick
from firebrick.runtime.manifest import TF32
from firebrick.runtime.sizes import UndecidedError
from firebrick.runtime.system.files import PathLike


class _Options(NamedTuple):
    targets: Sequence[Target]
    cache: bool = True
    packed: bool = True
    portable: bool = False


def build_brick(
    recipe: Recipe,
    path: PathLike,
    targets: Sequence[str],
    check: Callable[[Brick], None],
    *,
    cache: bool,
) -> None:
    """All the stages. `check` is passed in because it compiles variants of the recipe itself."""
    with _rare_collections():
        brick = compile_recipe(recipe, targets, cache=cache, portable=True)
    with stage("check"):
        check(brick)
    with stage("write"):
        write_brick(path, brick)


def compile_recipe(
    recipe: Recipe,
    targets: Sequence[str],
    *,
    cache: bool = True,
    packed: bool = True,
    portable: bool = False,
) -> Brick:
    """The stages up to compile: a brick in memory, not yet compared with anything.

    Unless `packed`, each tensor has a bucket of its own, so that it can stay where torch keeps it.
    A `portable` brick also holds its lowered programs, which retargeting plans anew.
    """
    return _compiled(recipe, _Options(resolve_targets(targets), cache, packed, portable))


def plan_recipe(recipe: Recipe) -> Brick:
    """The stages up to plan: a brick with no native code. No meta tensor is given its values."""
    return _compiled(recipe, _Options([], cache=False))


@exclusive()
def compile_program(flat: FlatProgram) -> Brick:
    """The stages from lower to compile, for a graph whose state its caller keeps.

    The graph becomes the method "call". Each tensor has a bucket of its own, in which only the
    constants have their values.
    """
    tensors = {name: Zeros.like(node.meta["val"]) for name, node in flat.writes.items()}
    tensors |= {name: Zeros.like(node.meta["val"]) for name, node in flat.state.items()}
    methods = {"call": ExportedEntry([flat], positional=True)}
    exported = Exported({**tensors, **flat.constants}, {}, None, methods, {}, None)
    recipe, options = Recipe(nn.Module(), ()), _Options(resolve_targets(["cpu"]), packed=False)
    with _rare_collections():
        return _from_graphs(recipe, exported, {}, Diagnostics(), options)


@exclusive()
def _compiled(recipe: Recipe, options: _Options, free_rows: bool = True) -> Brick:
    diagnostics = Diagnostics()

    with stage("trace") as event, cache_precision(recipe):
        tables = tables_of(recipe)
        expect(2 * len(recipe.objectives) + len(recipe.methods) + (recipe.inputs is not None))
        exported = export_recipe(
            recipe, is_primitive, diagnostics, free_rows=free_rows, begin=_tracing()
        )
        event.result = named_graphs(exported)

    try:
        return _from_graphs(recipe, exported, tables, diagnostics, options)
    except (UnsupportedError, UndecidedError):
        if not (exported.predict and exported.predict.has_freed_rows):
            raise
    # An op may need a fixed number of rows. The runtime then pads them.
    return _compiled(recipe, options, free_rows=False)


def _from_graphs(
    recipe: Recipe,
    exported: Exported,
    tables: dict[str, Table],
    diagnostics: Diagnostics,
    options: _Options,
) -> Brick:
    layout = layout_of(exported, packed=options.packed)
    frozen = frozen_buckets(exported, layout) if options.packed else {}
    frozen = {key: each for key, each in frozen.items() if may_be_packed(each, layout.buckets)}
    lowered = lower_recipe(
        exported, layout.places, frozen, diagnostics, tf32=recipe.precision == TF32
    )
    rules = lower_rules(exported)
    lowered += [program for rule in rules.values() for program in rule.programs]

    def programs(kind: Kind) -> list[Program]:
        return [each.program if kind is Kind.CPU else each.for_gpu() for each in lowered]

    brick = assemble(recipe, exported, layout, lowered, rules)
    objectives = exported.objectives.items()
    native.attach_rules(brick, {n: [rules[x].code for x in o.rules] for n, o in objectives})
    attach_tables(brick, tables)
    if options.portable:
        native.attach_programs(brick, programs)
    native.build_targets(brick, programs, options.targets, cache=options.cache)

    add_state(brick, exported, layout)
    return brick


def _tracing() -> Callable[[str], None]:
    """Reports each entry point as its trace begins, which is when the one before it is done."""
    done = itertools.chain([0], itertools.repeat(1))
    return lambda name: report(name, done=next(done))


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """A deep model's graphs are a million objects, which Python would walk again and again."""
    young, *older = gc.get_threshold()
    gc.set_threshold(200 * young, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
