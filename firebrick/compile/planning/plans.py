"""Optimises and plans all of a brick's programs, for CPUs, for GPUs or for both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from firebrick.compile.events import stage
from firebrick.compile.ir.dispatches import StructuralKeys
from firebrick.compile.ir.packed import PackedBuckets
from firebrick.compile.ir.program import Kind, Program
from firebrick.compile.passes.pass_list import optimise
from firebrick.compile.planning.arena import Plan, plan, plan_packing
from firebrick.compile.planning.segments import SegmentFunction, SegmentFunctions
from firebrick.runtime import manifest
from firebrick.runtime.format.plans import PLAN_KEYS, planned_parts
from firebrick.runtime.manifest import Manifest
from firebrick.runtime.sizes import encode
from firebrick.runtime.training.whole_step import step_arguments

# IREE passes arguments on its stack. Beside a step with this many, a few more calls cost nothing.
MOST_STEP_ARGUMENTS = 512


class Planned(NamedTuple):
    """What one kind's modules are generated from."""

    segments: Sequence[SegmentFunction]
    keys: StructuralKeys


def plan_programs(
    described: Manifest, lowered: Mapping[Kind, Sequence[Program]]
) -> dict[Kind, Planned]:
    """Writes each kind's plans into the manifest, in place of any that it has."""
    described.pop("packed", None)
    for part in planned_parts(described):
        for key in PLAN_KEYS:
            part.pop(key, None)  # type: ignore[misc]
    locations: dict[str, int] = {}
    planned = {
        kind: _planned(described, lowered[kind], kind, locations, is_only=len(lowered) == 1)
        for kind in Kind
        if kind in lowered
    }
    described["origins"] = list(locations)
    return planned


def _planned(
    described: Manifest,
    programs: Sequence[Program],
    kind: Kind,
    locations: dict[str, int],
    *,
    is_only: bool,
) -> Planned:
    keys, functions = StructuralKeys(), SegmentFunctions(locations)
    packing = PackedBuckets(len(described["spans"]), described["chunk_size"])
    optimised = [
        optimise(replace(each.for_kind(kind), structural_keys=keys, packed=packing))
        for each in programs
    ]

    def holder(part: Any) -> Any:
        return part if is_only or kind is Kind.CPU else part.setdefault("gpu", {})

    with stage("plan"):
        plans = [plan(each, functions) for each in optimised]
        if packed := [plan_packing(bucket, functions) for bucket in packing.buckets]:
            described["packed"] = packed
        segments = functions.finish()
        part: Any
        for part in planned_parts(described):
            own = plans[part["lowered"]]
            holder(part).update(_of_program(own) if "outputs" in part else _of_update(own))
            if "dims" in part and holder(part) is part:
                part["operations"] = encode(own.operations)
        for number, objective in enumerate(described["objectives"].values()):
            for shape, part in enumerate(objective["gradient"]["programs"]):
                step = {"function": f"step_{number}_{shape}", "variants": objective["variants"]}
                whole: Any = {**part, "step": step}
                if kind is Kind.GPU or len(step_arguments(objective, whole)) <= MOST_STEP_ARGUMENTS:
                    holder(part)["step"] = step
    return Planned(segments, keys)


def _of_program(own: Plan) -> dict[str, Any]:
    found = {"reads": own.reads, "schedule": own.schedule, "recompute": own.recompute}
    return found | ({"packed": own.packed} if own.packed else {})


def _of_update(own: Plan) -> dict[str, manifest.TensorUpdate]:
    segments = manifest.fastest_segments(own.schedule) + own.schedule["commit"]
    return {"program": {"scratch_size": own.schedule["scratch_size"], "segments": segments}}
