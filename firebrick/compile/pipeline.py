"""The whole build, stage by stage."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from firebrick.compile.compiler import IREE_VERSION, compile_module
from firebrick.compile.kernels.updates import chunk_kernels
from firebrick.compile.layout import CHUNK_SIZE, Layout
from firebrick.compile.lowering.graph import is_primitive
from firebrick.compile.module import Module
from firebrick.compile.program import LoweredProgram, lower_program
from firebrick.compile.targets import Target, resolve_targets
from firebrick.export.exported import Exported, ExportedEntry, export_recipe
from firebrick.export.recipe import Recipe
from firebrick.export.refusals import Refusals
from firebrick.runtime import manifest
from firebrick.runtime.brick import Brick, MomentKey, module_name
from firebrick.runtime.memory import Memory


def compile_recipe(
    recipe: Recipe, targets: Sequence[str], *, cache: bool = True, packed: bool = True
) -> Brick:
    """A brick in memory, not yet compared with anything.

    Unless `packed`, each tensor has a span of its own, so that it can stay where torch keeps it.
    """
    chosen = resolve_targets(targets)
    refusals = Refusals()
    exported = export_recipe(recipe, is_primitive, refusals)
    kinds = {name: _kind(exported, name) if packed else name for name in exported.tensors}
    layout = Layout(exported.tensors, kinds)
    programs = _Programs(layout)
    description = _describe(exported, layout, programs, refusals, chosen)
    refusals.raise_if_any()
    modules = {
        module_name(target.name): Memory.of(
            compile_module(_module_text(description, layout, programs, target), target, cache=cache)
        )
        for target in chosen
    }
    spans = [layout.pack(index, exported.tensors) for index in range(len(layout.spans))]
    return Brick(description, spans, _moments(exported, layout), modules)


class _Programs(list[LoweredProgram]):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def add_entry(self, entry: ExportedEntry, refusals: Refusals) -> manifest.Entry:
        specs = []
        for flat in entry.programs:
            if program := lower_program(f"program{len(self)}", flat, self._layout, refusals):
                self.append(program)
                specs.append(program.spec)
        return {"positional": entry.positional, "batch_axis": entry.batch_axis, "programs": specs}

    def add_optional_entry(self, entry: ExportedEntry | str) -> manifest.Entry | str:
        if isinstance(entry, str):
            return entry
        added = self.add_entry(entry, refusals := Refusals())
        return refusals.report() if refusals else added


def _kind(exported: Exported, name: str) -> Hashable:
    """Everything that decides what a step does to a tensor."""
    programs = exported.programs()
    return (
        exported.tensors[name].dtype,
        tuple((name in flat.gradients, name in flat.writes) for flat in programs),
        tuple(
            objective.optimizer.treatment(name)
            for objective in exported.objectives.values()
            if name in objective.trained
        ),
    )


def _describe(
    exported: Exported,
    layout: Layout,
    programs: _Programs,
    refusals: Refusals,
    targets: Sequence[Target],
) -> manifest.Manifest:
    objectives: dict[str, manifest.Objective] = {}
    for name, objective in exported.objectives.items():
        groups = {layout.places[p][0]: objective.optimizer.group_of[p] for p in objective.trained}
        objectives[name] = {
            "gradient": programs.add_entry(objective.gradient, refusals),
            "evaluate": programs.add_optional_entry(objective.evaluate),
            "optimizer": objective.optimizer.kind,
            "updated": [{"span": span, "group": groups[span]} for span in sorted(groups)],
        }
    trainers = {name: objective.progress() for name, objective in exported.objectives.items()}
    return {
        "iree_version": IREE_VERSION,
        "modules": [target.module for target in targets],
        "chunk_size": CHUNK_SIZE,
        "spans": layout.spans,
        "state_keys": exported.state_keys,
        "predict": programs.add_entry(exported.predict, refusals) if exported.predict else None,
        "methods": {name: programs.add_entry(e, refusals) for name, e in exported.methods.items()},
        "objectives": objectives,
        "progress": {"seed": 0, "counter": 0, "trainers": trainers, "metadata": {}},
        "verification": "unverified",
    }


def _module_text(
    description: manifest.Manifest, layout: Layout, programs: _Programs, target: Target
) -> str:
    module = Module(target.unit)
    for program in programs:
        program.spec["threaded"] |= program.add_to(module, layout)
    updates = {
        (objective["optimizer"], layout.spans[updated["span"]]["tensors"][0]["dtype"])
        for objective in description["objectives"].values()
        for updated in objective["updated"]
    }
    kernels = {
        kernel.name: kernel
        for optimizer, dtype in sorted(updates)
        for kernel in chunk_kernels(optimizer, np.finfo(dtype).dtype, target.unit)
    }
    for kernel in kernels.values():
        module.add_chunk_function(kernel)
    return module.text()


def _moments(exported: Exported, layout: Layout) -> dict[MomentKey, Memory]:
    packed = {}
    for name, objective in exported.objectives.items():
        moments: Mapping[str, Mapping[str, np.ndarray]] = objective.optimizer.moments
        for moment, tensors in moments.items():
            for index in {layout.places[p][0] for p in objective.trained if p in tensors}:
                packed[name, moment, index] = layout.pack(index, tensors)
    return packed
