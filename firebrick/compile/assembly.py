"""Puts a lowered recipe together as a brick that has no plans and no native code yet."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from torch import fx

from firebrick.compile.iree.compiler import IREE_VERSION
from firebrick.compile.lowering.optimizers import LoweredRule
from firebrick.compile.lowering.program import Lowered
from firebrick.compile.planning.layout import CHUNK_SIZE, Layout, filled_bucket
from firebrick.compile.rule_assembly import describe_rule
from firebrick.export.dtypes import numpy_dtype
from firebrick.export.export import Exported, ExportedEntry, ExportedObjective
from firebrick.export.optimizers.rule import Rule
from firebrick.export.recipe import Recipe
from firebrick.export.symbolic import shape_of
from firebrick.runtime import manifest
from firebrick.runtime.format.assets import as_attachments
from firebrick.runtime.format.brick import Brick, possible_moments
from firebrick.runtime.optimizers import variants_in_use
from firebrick.runtime.privacy.provenance import first_account
from firebrick.runtime.sizes import bounds, encode, is_free

_Programs = Mapping[int, manifest.Program]
"""By the id of the graph that each was lowered from."""


def assemble(
    recipe: Recipe,
    exported: Exported,
    layout: Layout,
    lowered: Sequence[Lowered],
    rules: Mapping[Rule, LoweredRule],
) -> Brick:
    """`lowered` has all programs, in the order in which they are planned and stored."""
    numbers = {each: number for number, each in enumerate(lowered)}
    updates = {program for rule in rules.values() for program in rule.programs}
    programs = {id(x.flat): _program(x, numbers[x], layout) for x in lowered if x not in updates}
    objectives = exported.objectives.items()
    described = {
        rule: describe_rule(rule, each, n, numbers) for n, (rule, each) in enumerate(rules.items())
    }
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
        "objectives": {
            name: _objective(each, n, programs, described, layout)
            for n, (name, each) in enumerate(objectives)
        },
        "adapter": exported.adapter,
        "origins": [],
        "progress": progress,
        "verification": "unverified",
        "precision": recipe.precision,
        "quantize": recipe.quantize,
    }
    return Brick(description, [], {}, as_attachments(recipe.assets))


def add_state(brick: Brick, exported: Exported, layout: Layout) -> None:
    """Copies in the model's tensors, and the moments that its optimizers have so far."""
    brick.buckets = [filled_bucket(bucket, exported.tensors) for bucket in layout.buckets]
    kinds = possible_moments(brick.manifest)
    brick.moments = {
        (name, moment, index): filled_bucket(kinds[name, moment, index].layout, tensors)
        for name, objective in exported.objectives.items()
        for moment, tensors in objective.optimizer.moments.items()
        for index in {layout.places[p][0] for p in objective.trained if p in tensors}
    }


def _objective(
    objective: ExportedObjective,
    number: int,
    programs: _Programs,
    rules: Mapping[Rule, manifest.Rule],
    layout: Layout,
) -> manifest.Objective:
    members = {layout.places[name][0]: name for name in objective.trained}  # one of each bucket
    optimizer, evaluate = objective.optimizer, objective.evaluate
    described: manifest.Objective = {
        "gradient": _entry(objective.gradient, programs),
        "evaluate": evaluate if isinstance(evaluate, str) else _entry(evaluate, programs),
        "unsplit": objective.unsplit,
        "optimizer": "+".join(dict.fromkeys(rule.optimizer.lower() for rule in objective.rules)),
        "rules": [rules[rule] for rule in objective.rules],
        "decide": f"decide_{number}",
        "updated": [
            {
                "span": bucket,
                "group": optimizer.group_of[name],
                "rule": objective.rules.index(optimizer.rules[name]),
            }
            for bucket, name in sorted(members.items())
        ],
        "averages": objective.average_decay is not None,
    }
    if objective.privacy:
        described["privacy"] = asdict(objective.privacy)
    described["variants"] = list(variants_in_use(described, optimizer.groups))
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


def _program(lowered: Lowered, number: int, layout: Layout) -> manifest.Program:
    flat = lowered.flat
    taken = _types(flat.signature.input_names, flat.inputs)
    given = len(taken) - flat.controls
    program: manifest.Program = {  # type: ignore[typeddict-item]
        "arguments": flat.signature.arguments,
        "inputs": taken[:given],
        "controls": taken[given:],
        "result": flat.signature.result,
        "outputs": _types(flat.signature.output_names, flat.outputs),
        "gradients": sorted({layout.places[name][0] for name in flat.gradients}),
        "writes": sorted({layout.places[name][0] for name in flat.writes}),
        "checks": lowered.checks,
        "lowered": number,
        "splits": [],
        "half": flat.half,
        "scales_loss": flat.scales_loss,
    }
    if flat.dims:
        program["dims"] = flat.dims
    return program


def _types(names: Sequence[str], nodes: Sequence[fx.Node]) -> list[manifest.Tensor]:
    tensors: list[manifest.Tensor] = []
    for name, value in zip(names, (node.meta["val"] for node in nodes), strict=True):
        shape, dtype = shape_of(value.shape), numpy_dtype(value.dtype).name
        tensors.append({"name": name, "dtype": dtype, "shape": list(bounds(shape))})
        if is_free(*shape):
            tensors[-1]["sizes"] = list(map(encode, shape))
    return tensors
