"""The whole build, stage by stage."""

from collections.abc import Hashable, Sequence
from dataclasses import asdict

from firebrick.compile.iree.compiler import IREE_VERSION
from firebrick.compile.iree.native import add_modules
from firebrick.compile.lowering.graph import is_primitive
from firebrick.compile.planning import serialize
from firebrick.compile.planning.layout import CHUNK_SIZE, Layout
from firebrick.compile.program import Programs
from firebrick.compile.targets import Target, resolve_targets
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.exclusion import exclusive
from firebrick.export.export import Exported, ExportedEntry, export_recipe
from firebrick.export.microbatch import Split
from firebrick.export.recipe import Recipe
from firebrick.export.schedulers import attach_tables, tables_of
from firebrick.runtime import manifest
from firebrick.runtime.format.brick import Brick, MomentKey
from firebrick.runtime.format.storage import Memory, Storage
from firebrick.runtime.privacy.provenance import first_account


def compile_recipe(
    recipe: Recipe, targets: Sequence[str], *, cache: bool = True, packed: bool = True
) -> Brick:
    """A brick in memory, not yet compared with anything.

    Unless `packed`, each tensor has a bucket of its own, so that it can stay where torch keeps it.
    """
    return _compiled(recipe, resolve_targets(targets), cache, packed)


def plan_recipe(recipe: Recipe) -> Brick:
    """A brick with its memory plans and no native code. No meta tensor is given its values."""
    return _compiled(recipe, [], cache=False, packed=True)


@exclusive()
def _compiled(recipe: Recipe, chosen: Sequence[Target], cache: bool, packed: bool) -> Brick:
    diagnostics, tables = Diagnostics(), tables_of(recipe)
    exported = export_recipe(recipe, is_primitive, diagnostics)
    layout = Layout(exported.tensors, _kinds(exported) if packed else {})
    programs = Programs(layout)
    description = _describe(exported, layout, programs, diagnostics)
    diagnostics.raise_if_any()
    description["progress"]["metadata"] = recipe.metadata
    description["progress"]["account"] = first_account(
        description["progress"], recipe.weights, recipe.model.parameters()
    )
    description["precision"], description["quantize"] = recipe.precision, recipe.quantize
    description["origins"] += programs.functions.locations
    segments = programs.functions.finish()
    brick = Brick(description, [], {}, {serialize.ATTACHMENT: Memory.of(serialize.dumps(segments))})
    attach_tables(brick, tables)
    add_modules(brick, segments, programs.structural_keys, chosen, cache)
    brick.buckets = [layout.pack(index, exported.tensors) for index in range(len(layout.buckets))]
    brick.moments = _moments(exported, layout)
    return brick


def _kinds(exported: Exported) -> dict[str, Hashable]:
    """Everything that decides what a step does to each tensor."""
    programs = exported.programs()
    return {
        name: (
            tensor.dtype,
            tuple((name in flat.gradients, name in flat.writes) for flat in programs),
            tuple(
                objective.optimizer.treatment(name)
                for objective in exported.objectives.values()
                if name in objective.trained
            ),
        )
        for name, tensor in exported.tensors.items()
    }


def _describe(
    exported: Exported, layout: Layout, programs: Programs, diagnostics: Diagnostics
) -> manifest.Manifest:
    objectives: dict[str, manifest.Objective] = {}
    for name, objective in exported.objectives.items():
        groups = {layout.places[p][0]: objective.optimizer.group_of[p] for p in objective.trained}
        objectives[name] = {
            "gradient": _entry(objective.gradient, programs, diagnostics),
            "evaluate": _optional_entry(objective.evaluate, programs),
            "unsplit": objective.unsplit,
            "optimizer": objective.optimizer.kind,
            "updated": [{"span": bucket, "group": groups[bucket]} for bucket in sorted(groups)],
            "averages": objective.average_decay is not None,
        }
        if objective.privacy:
            objectives[name]["privacy"] = asdict(objective.privacy)
    trainers = {name: objective.progress() for name, objective in exported.objectives.items()}
    return {
        "iree_version": IREE_VERSION,
        "modules": [],
        "chunk_size": CHUNK_SIZE,
        "spans": layout.buckets,
        "state_keys": exported.state_keys,
        "predict": _entry(exported.predict, programs, diagnostics) if exported.predict else None,
        "methods": {name: _entry(e, programs, diagnostics) for name, e in exported.methods.items()},
        "objectives": objectives,
        "adapter": exported.adapter,
        "origins": [],
        "progress": {"seed": 0, "counter": 0, "trainers": trainers, "metadata": {}},
        "verification": "unverified",
    }


def _entry(entry: ExportedEntry, programs: Programs, diagnostics: Diagnostics) -> manifest.Entry:
    def lowered(split: Split) -> manifest.Split | None:
        weight, gradient = (programs.lower(f, diagnostics) for f in (split.weight, split.gradient))
        if weight and gradient:
            return manifest.Split(
                count=split.count, axis=split.axis, weight=weight, gradient=gradient
            )
        return None

    specs = []
    for number, flat in enumerate(entry.programs):
        if spec := programs.lower(flat, diagnostics):
            spec["splits"] = list(filter(None, map(lowered, entry.splits.get(number, ()))))
            for weighing in entry.weights[number : number + 1]:
                if weight := programs.lower(weighing, diagnostics):
                    spec["weight"] = weight
            specs.append(spec)
    return {"positional": entry.positional, "batch_axis": entry.batch_axis, "programs": specs}


def _optional_entry(entry: ExportedEntry | str, programs: Programs) -> manifest.Entry | str:
    if isinstance(entry, str):
        return entry
    added = _entry(entry, programs, diagnostics := Diagnostics())
    return diagnostics.report() if diagnostics else added


def _moments(exported: Exported, layout: Layout) -> dict[MomentKey, Storage]:
    return {
        (name, moment, index): layout.pack(index, tensors)
        for name, objective in exported.objectives.items()
        for moment, tensors in objective.optimizer.moments.items()
        for index in {layout.places[p][0] for p in objective.trained if p in tensors}
    }
