"""The whole build. A recipe flows one way, and each stage takes only what those before it gave.

trace      the model's calls, as graphs of ATen ops              firebrick.export
lower      each graph, as a program in the kernel IR             lowering/
optimise   each program, after the list of passes                passes/pass_list.py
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
from dataclasses import replace

from torch import nn

from firebrick.compile.assembly import add_state, assemble
from firebrick.compile.events import expect, report, stage
from firebrick.compile.ir.dispatches import StructuralKeys
from firebrick.compile.ir.packed import PackedBuckets
from firebrick.compile.iree import native
from firebrick.compile.lowering.graph import is_primitive
from firebrick.compile.lowering.optimizers import lower_rules
from firebrick.compile.lowering.program import lower_recipe, named_graphs
from firebrick.compile.passes.pass_list import optimise
from firebrick.compile.passes.repacking import may_be_packed
from firebrick.compile.planning.arena import plan, plan_packing
from firebrick.compile.planning.layout import CHUNK_SIZE, frozen_buckets, layout_of
from firebrick.compile.planning.segments import SegmentFunctions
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
from firebrick.runtime.sizes import UndecidedError
from firebrick.runtime.system.files import PathLike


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
        brick = compile_recipe(recipe, targets, cache=cache)
    with stage("check"):
        check(brick)
    with stage("write"):
        write_brick(path, brick)


def compile_recipe(
    recipe: Recipe, targets: Sequence[str], *, cache: bool = True, packed: bool = True
) -> Brick:
    """The stages up to compile: a brick in memory, not yet compared with anything.

    Unless `packed`, each tensor has a bucket of its own, so that it can stay where torch keeps it.
    """
    return _compiled(recipe, resolve_targets(targets), cache, packed)


def plan_recipe(recipe: Recipe) -> Brick:
    """The stages up to plan: a brick with no native code. No meta tensor is given its values."""
    return _compiled(recipe, [], cache=False, packed=True)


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
    recipe, targets = Recipe(nn.Module(), ()), resolve_targets(["cpu"])
    with _rare_collections():
        return _from_graphs(recipe, exported, {}, Diagnostics(), targets, cache=True, packed=False)


@exclusive()
def _compiled(
    recipe: Recipe, targets: Sequence[Target], cache: bool, packed: bool, free_rows: bool = True
) -> Brick:
    diagnostics = Diagnostics()

    with stage("trace") as event, cache_precision(recipe):
        tables = tables_of(recipe)
        expect(2 * len(recipe.objectives) + len(recipe.methods) + (recipe.inputs is not None))
        exported = export_recipe(
            recipe, is_primitive, diagnostics, free_rows=free_rows, begin=_tracing()
        )
        event.result = named_graphs(exported)

    try:
        return _from_graphs(recipe, exported, tables, diagnostics, targets, cache, packed)
    except (UnsupportedError, UndecidedError):
        if not (exported.predict and exported.predict.has_freed_rows):
            raise
    # An op may need a fixed number of rows. The runtime then pads them.
    return _compiled(recipe, targets, cache, packed, free_rows=False)


def _from_graphs(
    recipe: Recipe,
    exported: Exported,
    tables: dict[str, Table],
    diagnostics: Diagnostics,
    targets: Sequence[Target],
    cache: bool,
    packed: bool,
) -> Brick:
    keys, functions = StructuralKeys(), SegmentFunctions()
    layout = layout_of(exported, packed=packed)
    frozen = frozen_buckets(exported, layout) if packed else {}
    frozen = {key: each for key, each in frozen.items() if may_be_packed(each, layout.buckets)}
    lowered = lower_recipe(exported, layout.places, frozen, keys, diagnostics)
    rules = lower_rules(exported, keys)
    lowered += [program for rule in rules.values() for program in rule.programs]

    packing = PackedBuckets(len(layout.buckets), CHUNK_SIZE)
    optimised = {
        x: optimise(replace(x.program, packed=packing, frozen=frozen.get(id(x.flat), frozenset())))
        for x in lowered
    }

    with stage("plan"):
        plans = {x: plan(optimised[x], functions, trains=x.flat.trains) for x in lowered}
        packed_buckets = [plan_packing(bucket, functions) for bucket in packing.buckets]
        segments = functions.finish()
        brick = assemble(recipe, exported, layout, plans, rules, functions.locations)
        if packed_buckets:
            brick.manifest["packed"] = packed_buckets
        objectives = exported.objectives.items()
        native.attach_ir(
            brick, segments, {n: [rules[x].code for x in o.rules] for n, o in objectives}
        )
        attach_tables(brick, tables)

    for target in native.needed_targets(brick, segments, targets):
        module = native.generate_module(brick, segments, keys, target)
        native.compile_into(brick, module, cache=cache)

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
