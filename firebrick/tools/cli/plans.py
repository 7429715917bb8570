"""The memory plans that `firebrick inspect` shows. Nothing runs, and no weight is read."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from humanfriendly import format_size

from firebrick.runtime.errors import MemoryLimitError
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.manifest import CPU
from firebrick.runtime.memory.budget import as_limit
from firebrick.runtime.memory.ladder import Choices, Ladder, Plan
from firebrick.runtime.system.detect import available_memory, default_threads


def plans_of(brick: Brick, threads: int | None, options: dict[str, Any]) -> dict[str, Any]:
    """What `load` would choose for each entry point, if only that one were called."""
    limit = as_limit(options.get("memory_limit") or available_memory())
    lossy, rungs, in_backward = map(options.get, ("lossy", "rungs", "optimizer_in_backward"))
    packs = any(module["device"] == CPU for module in brick.manifest["modules"])
    choices = Choices(lossy, rungs, in_backward, packs)
    ladder = Ladder(brick, choices, threads or default_threads(), grows=True)
    trainers = brick.manifest["progress"]["trainers"]
    plans = partial(
        ladder.plans,
        groups={name: trainer["param_groups"] for name, trainer in trainers.items()},
        encodings={storage.encoding for storage in brick.moments.values()},
    )
    calls = {}
    for mode in ladder.usual_modes():
        least = min(plans(modes := frozenset([mode])), key=lambda plan: plan.peak)
        try:
            calls[mode.entry] = _facts(ladder.choose(modes, plans, limit), least, fits=True)
        except MemoryLimitError:
            calls[mode.entry] = _facts(least, least, fits=False)
    return {"limit": limit, "at_bound": ladder.has_free_sizes, "calls": calls}


def _facts(plan: Plan, least: Plan, *, fits: bool) -> dict[str, Any]:
    return {
        "fits": fits,
        "rungs": plan.rungs.names,
        "planned_peak": plan.peak,
        "parts": {name: count for name, count in plan.parts.items() if count},
        "least_limit": least.peak,
    }


def plan_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield (
        "memory limit",
        format_size(facts["limit"]) + "; plans at the largest sizes" * facts["at_bound"],
    )
    for name, plan in facts["calls"].items():
        parts = ", ".join(f"{part} {format_size(count)}" for part, count in plan["parts"].items())
        rungs = " + ".join(plan["rungs"]) or "no rungs"
        need = f"{format_size(plan['planned_peak'])} with {rungs} ({parts})"
        least = f"; the least is {format_size(plan['least_limit'])}"
        yield f"  {name}", need + least if plan["fits"] else f"does not fit: it needs {need}"
