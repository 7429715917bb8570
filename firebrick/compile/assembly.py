"""Puts a planned recipe together as a brick that has no native code yet: its manifest and state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from torch import fx

from firebrick.compile.iree.compiler import IREE_VERSION
from firebrick.compile.lowering.program import Lowered
from firebrick.compile.planning.arena import Plan
from firebrick.compile.planning.layout import CHUNK_SIZE, Layout
from firebrick.export.dtypes import numpy_dtype
from firebrick.export.export import Exported, ExportedEntry, ExportedObjective
from firebrick.export.recipe import Recipe
from firebrick.export.symbolic import shape_of
from firebrick.runtime import manifest
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.privacy.provenance import first_account
from firebrick.runtime.sizes import bounds, encode, is_free

_Programs = Mapping[int, manifest.Program]
"""By the id of the graph that each was lowered from."""


def assemble(
    recipe: Recipe,
    exported: Exported,
    layout: Layout,
    plans: Mapping[Lowered, Plan],
    locations: Iterable[str],
) -> Brick:
    """`locations` are the model's source lines, in the order in which segments number them."""
    programs = {id(each.flat): _program(each, plan, layout) for each, plan in plans.items()}
    objectives = exported.objectives.items()
    progress: manifest.Progress = {
        "seed": 0,
        "counter": 0,
        "trainers": {name: objective.progress() for name, objective in objectives},
        "metadata": recipe.metadata,
    }
    progress["account"] = first_account(progress, recipe.weights, recipe.model.parameters())
    description: manifest.Manifest = {
        "iree_version": IREE_VERSION,
        "modules": [],
        "chunk_size": CHUNK_SIZE,
        "spans": layout.buckets,
        "state_keys": exported.state_keys,
        "predict": _entry(exported.predict, programs) if exported.predict else None,
        "methods": {name: _entry(each, programs) for name, each in exported.methods.items()},
        "objectives": {name: _objective(each, programs, layout) for name, each in objectives},
        "adapter": exported.adapter,
        "origins": list(locations),
        "progress": progress,
        "verification": "unverified",
        "precision": recipe.precision,
        "quantize": recipe.quantize,
    }
    return Brick(description, [], {}, {})


def add_state(brick: Brick, exported: Exported, layout: Layout) -> None:
    """Copies in the model's tensors, and the moments that its optimizers have so far."""
    brick.buckets = [layout.pack(index, exported.tensors) for index in range(len(layout.buckets))]
    brick.moments = {
        (name, moment, index): layout.pack(index, tensors)
        for name, objective in exported.objectives.items()
        for moment, tensors in objective.optimizer.moments.items()
        for index in {layout.places[p][0] for p in objective.trained if p in tensors}
    }


def _objective(
    objective: ExportedObjective, programs: _Programs, layout: Layout
) -> manifest.Objective:
    groups = {layout.places[p][0]: objective.optimizer.group_of[p] for p in objective.trained}
    evaluate = objective.evaluate
    described: manifest.Objective = {
        "gradient": _entry(objective.gradient, programs),
        "evaluate": evaluate if isinstance(evaluate, str) else _entry(evaluate, programs),
        "unsplit": objective.unsplit,
        "optimizer": objective.optimizer.kind,
        "updated": [{"span": bucket, "group": groups[bucket]} for bucket in sorted(groups)],
        "averages": objective.average_decay is not None,
    }
    if objective.privacy:
        described["privacy"] = asdict(objective.privacy)
    return described


def _entry(entry: ExportedEntry, programs: _Programs) -> manifest.Entry:
    described = [programs[id(flat)] for flat in entry.programs]
    for number, program in enumerate(described):
        program["splits"] = [
            manifest.Split(
                count=split.count,
                axis=split.axis,
                weight=programs[id(split.weight)],
                gradient=programs[id(split.gradient)],
            )
            for split in entry.splits.get(number, ())
        ]
        if entry.weights:
            program["weight"] = programs[id(entry.weights[number])]
    return {"positional": entry.positional, "batch_axis": entry.batch_axis, "programs": described}


def _program(lowered: Lowered, plan: Plan, layout: Layout) -> manifest.Program:
    flat = lowered.flat
    taken = _types(flat.signature.input_names, flat.inputs)
    given = len(taken) - flat.controls
    program: manifest.Program = {
        "arguments": flat.signature.arguments,
        "inputs": taken[:given],
        "controls": taken[given:],
        "result": flat.signature.result,
        "outputs": _types(flat.signature.output_names, flat.outputs),
        "reads": plan.reads,
        "gradients": sorted({layout.places[name][0] for name in flat.gradients}),
        "writes": sorted({layout.places[name][0] for name in flat.writes}),
        "checks": lowered.checks,
        "schedule": plan.schedule,
        "recompute": plan.recompute,
        "splits": [],
        "half": flat.half,
        "scales_loss": flat.scales_loss,
    }
    if flat.dims:
        program["dims"], program["operations"] = flat.dims, encode(plan.operations)
    return program


def _types(names: Sequence[str], nodes: Sequence[fx.Node]) -> list[manifest.Tensor]:
    tensors: list[manifest.Tensor] = []
    for name, value in zip(names, (node.meta["val"] for node in nodes), strict=True):
        shape, dtype = shape_of(value.shape), numpy_dtype(value.dtype).name
        tensors.append({"name": name, "dtype": dtype, "shape": list(bounds(shape))})
        if is_free(*shape):
            tensors[-1]["sizes"] = list(map(encode, shape))
    return tensors
