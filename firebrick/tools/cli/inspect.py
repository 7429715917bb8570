"""firebrick inspect"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from humanfriendly import format_size

from firebrick.runtime import manifest
from firebrick.runtime.errors import needs_build_extra
from firebrick.runtime.format.assets import Assets
from firebrick.runtime.format.brick import Brick, read_brick
from firebrick.runtime.manifest import byte_size, chunk_ranges, entries
from firebrick.runtime.privacy.account import account_in
from firebrick.runtime.report import cost_in_words
from firebrick.runtime.sizes import is_free
from firebrick.runtime.state.caches import ENCODE
from firebrick.runtime.system.detect import missing_features
from firebrick.runtime.tasks.text.settings import (
    TOKENIZER,
    TOKENIZER_CONFIG,
    DecodingSettings,
    json_of,
)
from firebrick.runtime.training.dp_sgd import privacy_in
from firebrick.runtime.training.stepper import not_private
from firebrick.tools.cli import options
from firebrick.tools.cli.feeds import constants_of
from firebrick.tools.cli.output import Outcome, count
from firebrick.tools.cli.plans import plan_rows, plans_of
from firebrick.tools.cli.runs import Run

SUMMARY = "describe a brick without running its code, or plan a source's without building it"
EXAMPLES = """examples:
  firebrick inspect model.brick
  firebrick inspect model.brick --tensors
  firebrick inspect model.brick --memory-limit 2GB
  firebrick inspect zoo:flux --preset paper --memory-limit 16GB"""

Facts = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="BRICK", help=f"or a source: {options.SOURCE_HELP}")
    parser.add_argument("--tensors", action="store_true", help="list every weight and buffer too")
    options.add_delta(parser)
    options.add_threads(parser)
    options.add_memory_options(parser, training=True)
    options.add_source_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    brick = _brick(arguments)
    facts = _facts(brick, arguments.source, arguments.delta)
    facts["memory"] = plans_of(brick, arguments.threads, options.memory_options(arguments))
    rows = [*_rows(facts, tensors=arguments.tensors), *plan_rows(facts["memory"])]
    width = max(len(label) for label, _ in rows)
    return Outcome("\n".join(f"{label:{width}}  {text}" for label, text in rows), facts)


def _brick(arguments: argparse.Namespace) -> Brick:
    name = arguments.source
    if options.is_brick(name) or not (":" in name or name.endswith(options.SOURCE_SUFFIXES)):
        options.source_options(arguments)
        return read_brick(name)
    with needs_build_extra("Inspecting a source"):
        from firebrick.compile.pipeline import plan_recipe
        from firebrick.tools.narrowing import narrowing
    return narrowing(plan_recipe, options.recipe_of(arguments))


def facts_of(path: str, delta: float | None = None) -> Facts:
    return _facts(read_brick(path), path, delta)


def _facts(brick: Brick, path: str, delta: float | None) -> Facts:
    spec = brick.manifest
    if delta is not None and not any("privacy" in each for each in spec["objectives"].values()):
        raise not_private()
    trained = {u["span"] for objective in spec["objectives"].values() for u in objective["updated"]}
    # A decoder's cache is left out, since its size follows the sequence.
    buckets = {i: each for i, each in enumerate(spec["spans"]) if not each.get("grows")}
    slots = [(s, i in trained) for i, bucket in buckets.items() for s in bucket["tensors"]]
    return {
        "brick": path,
        "file_bytes": Path(path).stat().st_size if spec["modules"] else None,
        "iree_version": spec["iree_version"],
        "verification": spec["verification"],
        "precision": spec.get("precision"),
        "quantize": spec.get("quantize"),
        "quantization_cost": spec.get("quantization_cost", {}),
        "goldens": bool(spec.get("goldens")),
        "targets": [{"name": m["target"], "missing": missing_features(m)} for m in spec["modules"]],
        "calls": {name: _call(name, entry) for name, entry in entries(spec).items()},
        "objectives": {name: _objective(spec, name, delta) for name in spec["objectives"]},
        "adapter": _adapter(spec.get("adapter")),
        "assets": list(assets := Assets(brick.attachments)),
        "generates": _generation(assets, spec),
        "state": {
            "elements": sum(math.prod(slot["shape"]) for slot, _ in slots),
            "trained_elements": sum(math.prod(slot["shape"]) for slot, on in slots if on),
            "bytes": sum(byte_size(slot) for slot, _ in slots),
            "optimizer_bytes": sum(memory.size for memory in brick.moments.values()),
            "chunks": sum(
                len(chunk_ranges(s["size"], spec["chunk_size"])) for s in buckets.values()
            ),
            "tensors": [_array(slot) | {"trained": on} for slot, on in slots],
        },
        "run": (record := Run.saved_in(spec))
        and {"step": record.step, "steps": record.settings.steps},
    }


def _generation(assets: Assets, spec: manifest.Manifest) -> Facts | None:
    if not (settings := DecodingSettings.of(assets)):
        return None
    if reader := settings.has_encoder and spec["methods"].get(ENCODE, spec["predict"]):
        source = reader["programs"][0]["inputs"][0]
        if source["dtype"] != "int64":
            return {"context": settings.context, "prompts": [source["name"]]}
    prompts = ["text"] * (TOKENIZER in assets)
    prompts += ["messages"] * ("chat_template" in json_of(assets, TOKENIZER_CONFIG))
    return {"context": settings.context, "prompts": [*prompts, "token ids"]}


def _array(slot: manifest.Tensor) -> Facts:
    """`shape` is at the bound. With a free axis, `sizes` has its formula in words."""
    facts = {"name": slot["name"], "dtype": slot["dtype"], "shape": slot["shape"]}
    if "sizes" in slot:
        facts["sizes"] = [str(n) if is_free(n) else n for n in manifest.sizes_of(slot)]
    return facts


def _call(name: str, entry: manifest.Entry) -> Facts:
    def output(slot: manifest.Tensor) -> Facts:
        if name.startswith(("objective ", "evaluate ")):
            label = slot["name"].replace("output[0]", "loss", 1).replace("output[1]", "aux", 1)
            return _array(slot) | {"name": label}
        return _array(slot)

    signatures = [
        {
            "inputs": list(map(_array, program["inputs"])),
            "constants": constants_of(program),
            "dims": program.get("dims", []),
            "outputs": list(map(output, program["outputs"])),
        }
        for program in entry["programs"]
    ]
    return {"batch_axis": entry["batch_axis"], "signatures": signatures}


def _schedule(objective: manifest.Objective, progress: manifest.TrainerProgress) -> Facts | None:
    if (step := progress.get("schedule_step")) is None:
        return None
    return {"step": step, "steps": objective["scheduler"]["steps"]}


def _objective(spec: manifest.Manifest, name: str, delta: float | None) -> Facts:
    progress, kind = spec["progress"]["trainers"][name], spec["objectives"][name]["optimizer"]
    groups = progress["param_groups"]
    is_adamw = kind == "adam" and all(group.get("decoupled_weight_decay") for group in groups)
    return {
        "optimizer": "adamw" if is_adamw else kind,
        "param_groups": groups,
        "schedule": _schedule(spec["objectives"][name], progress),
        "clip_norm": progress["clip_norm"],
        "average_decay": progress.get("average_decay"),
        "privacy": _privacy(spec, name, delta),
        "step_count": progress["step_count"],
    }


def _privacy(spec: manifest.Manifest, name: str, delta: float | None) -> Facts | None:
    if not (settings := privacy_in(spec, name)):
        return None
    account = account_in(spec["progress"])
    budget = {} if delta is None else {"delta": delta, "epsilon": account.epsilon(delta)}
    return asdict(settings) | {"samples": account.spending(name).total()} | budget


def _adapter(adapter: manifest.Adapter | str | None) -> str | None:
    if not isinstance(adapter, dict):
        return adapter and f"not in peft's form: {adapter}"
    return f"{adapter['config']['peft_type']}, {count(len(adapter['keys']), 'tensor')}"


def _rows(facts: Facts, *, tensors: bool) -> Iterator[tuple[str, str]]:
    state = facts["state"]
    if (size := facts["file_bytes"]) is None:
        yield "source", f"{facts['brick']}, not built"
    else:
        yield "brick", f"{facts['brick']}, {format_size(size)}, IREE {facts['iree_version']}"
        goldens = "has" if facts["goldens"] else "no"
        yield "verification", f"{facts['verification']}, {goldens} goldens"
    yield from ((key, facts[key]) for key in ("precision", "quantize") if facts[key])
    if cost := facts["quantization_cost"]:
        yield "its cost", f"moves {cost_in_words(cost)}"
    for target in facts["targets"]:
        missing = ", ".join(target["missing"])
        yield "target", f"{target['name']} ({f'needs {missing}' if missing else 'runs here'})"
    if generates := facts["generates"]:
        limit = f", in a context of {generates['context']} tokens" if generates["context"] else ""
        yield "generates", f"from {' or '.join(generates['prompts'])}{limit}"
    if facts["assets"]:
        yield "assets", ", ".join(facts["assets"])
    for name, call in facts["calls"].items():
        axis = call["batch_axis"]
        rows = "" if axis is None else f" (any number of rows on axis {axis})"
        for signature in call["signatures"]:
            inputs = list(map(_typed, signature["inputs"]))
            inputs += [f"{key}={value!r}" for key, value in signature["constants"].items()]
            outputs = ", ".join(map(_typed, signature["outputs"]))
            yield name, f"{', '.join(inputs)} -> {outputs}{rows}"
            if dims := signature["dims"]:
                yield (
                    "  free",
                    ", ".join(f"{d['name']} from {d['min']} to {d['max']}" for d in dims),
                )
    for name, objective in facts["objectives"].items():
        clip = "" if objective["clip_norm"] is None else f", clip_norm {objective['clip_norm']:g}"
        steps = count(objective["step_count"], "step")
        yield f"optimizer {name}", f"{objective['optimizer']}{clip}, {steps} trained"
        if schedule := objective["schedule"]:
            yield "  schedule", f"at step {schedule['step']:,} of {schedule['steps']:,}"
        if (decay := objective["average_decay"]) is not None:
            yield "  average", f"of the weights, with decay {decay:g}"
        if privacy := objective["privacy"]:
            yield "  privacy", ", ".join(f"{key}={value:.6g}" for key, value in privacy.items())
        for number, group in enumerate(objective["param_groups"]):
            settings = [f"{k}={v}" for k, v in group.items() if k != "params" and v is not False]
            members = count(len(group["params"]), "tensor")
            yield f"  group {number}", f"{members}, {', '.join(settings)}"
    if (record := facts["run"]) and record["step"] < record["steps"]:
        yield "checkpoint", f"at step {record['step']} of {record['steps']}; see train --resume"
    if facts["adapter"]:
        yield "adapter", facts["adapter"]
    yield "parameters", f"{state['trained_elements']:,} trained, of {state['elements']:,} values"
    yield "state", f"{format_size(state['bytes'])} in {count(state['chunks'], 'chunk')}"
    yield "optimizer state", format_size(state["optimizer_bytes"])
    for tensor in state["tensors"] if tensors else ():
        yield "tensor", _typed(tensor) + ", trained" * tensor["trained"]


def _typed(array: Facts) -> str:
    shape = ", ".join(map(str, array.get("sizes") or array["shape"]))
    return f"{array['name']}: {array['dtype']}[{shape}]"
