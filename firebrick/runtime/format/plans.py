"""Chooses between the plans of a brick that has modules for both CPUs and GPUs.

Such a brick's programs have a CPU's plan in their own keys, and a GPU's under "gpu".
"""

from collections.abc import Iterator
from typing import Any

from firebrick.runtime import manifest
from firebrick.runtime.manifest import CPU, Entry, Manifest, Objective, Program, Variant

PLAN_KEYS = "schedule", "recompute", "packed", "reads", "step", "program", "gpu"
"""All that planning gives a program, or the variant of a tensor-wise update."""


def planned_for(described: Manifest, device: str) -> Manifest:
    """The manifest as if the brick had been built for that device alone. It is not for saving."""
    if device == CPU or not any("gpu" in each for each in planned_parts(described)):
        return described
    own = described.copy()
    own.pop("packed", None)
    own["predict"] = described["predict"] and _entry(described["predict"])
    own["methods"] = {name: _entry(each) for name, each in described["methods"].items()}
    own["objectives"] = {name: _objective(each) for name, each in described["objectives"].items()}
    return own


def planned_parts(described: Manifest) -> Iterator[Program | Variant]:
    """Every program, at any depth, and each variant of a tensor-wise update."""
    waiting = [x for entry in manifest.entries(described).values() for x in entry["programs"]]
    while waiting:
        yield (program := waiting.pop())
        waiting += (x for split in program["splits"] for x in (split["weight"], split["gradient"]))
        waiting += filter(None, [program.get("weight")])
    for objective in described["objectives"].values():
        for rule in objective.get("rules", []):
            yield from () if rule["elementwise"] else rule["variants"]


def _on_gpu(part: Any, schema: type) -> Any:
    """It takes only the keys of the `schema`, since no others have been checked."""
    if "gpu" not in part:
        return part
    plan = {key: each for key, each in part["gpu"].items() if key in schema.__annotations__}
    return {key: each for key, each in part.items() if key not in PLAN_KEYS} | plan


def _program(program: Program) -> Program:
    own: Program = _on_gpu(program, manifest.GpuPlan)
    own["splits"] = [
        {**split, "weight": _program(split["weight"]), "gradient": _program(split["gradient"])}
        for split in program["splits"]
    ]
    if weight := program.get("weight"):
        own["weight"] = _program(weight)
    return own


def _entry(entry: Entry) -> Entry:
    return {**entry, "programs": list(map(_program, entry["programs"]))}


def _objective(objective: Objective) -> Objective:
    evaluate = objective["evaluate"]
    return {
        **objective,
        "gradient": _entry(objective["gradient"]),
        "evaluate": evaluate if isinstance(evaluate, str) else _entry(evaluate),
        "rules": [
            {**rule, "variants": [_on_gpu(each, manifest.GpuUpdate) for each in rule["variants"]]}
            for rule in objective.get("rules", [])
        ],
    }
