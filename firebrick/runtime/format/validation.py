"""Checks that a manifest's parts fit each other and the file, before anything relies on them."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from firebrick.runtime import format1, manifest, optimizers, sizes
from firebrick.runtime.errors import StateError
from firebrick.runtime.format.container import DTYPE_NAMES, MAX_AXES, Type
from firebrick.runtime.format.plans import planned_for, planned_parts
from firebrick.runtime.format.schema import MisfitError, conform
from firebrick.runtime.manifest import ALIGNMENT, ARENA, GRADIENT, STATE, Manifest, byte_size

MAX_BYTES = 1 << 44  # of a program's scratch, or of any one array
_MOST_NUMBERS = 1 << 16  # in one hyperparameter, or among a rule's coefficients
_TRAINABLE = ("float32", "float64", "complex64")


def check_manifest(described: Manifest, stored: Mapping[str, Type]) -> None:
    conform(described, Manifest)
    names = {name for bucket in described["spans"] for name in _bucket(bucket, stored)}
    _require(names.issuperset(described["state_keys"].values()), "state_keys", "name no tensor")
    _require(bool(described["modules"]), "modules", "are missing")
    for module in described["modules"]:
        is_gpu, features = module["device"] == manifest.CUDA, module["features"]
        has_capability = len(features) == 1 and features[0].removeprefix("sm_").isdecimal()
        _require(not is_gpu or has_capability, "a GPU's module", "has no compute capability")
        for gain in module.get("gains", {}).values():
            _size("a module", gain)
    _plans(described, stored)
    has_two = {"gpu" in part for part in planned_parts(described)}
    _require(len(has_two) < 2, "a program", "has no plan for a GPU")
    if any(has_two):
        _plans(planned_for(described, manifest.CUDA), stored)


def _plans(described: Manifest, stored: Mapping[str, Type]) -> None:
    for number, packed in manifest.packed_buckets(described).items():
        _packed_bucket(number, packed, described["spans"])
    for name, entry in manifest.entries(described).items():
        _require(bool(entry["programs"]), name, "has no program")
        for program in entry["programs"]:
            _program(name, program, described)
    trainers = described["progress"]["trainers"]
    _require(trainers.keys() == described["objectives"].keys(), "progress", "has other objectives")
    for name, objective in described["objectives"].items():
        _objective(f"objective {name}", objective, trainers[name], described["spans"])
        if "scheduler" in objective:
            table = stored.get(manifest.table_name(name))
            _scheduler(f"the schedule of {name}", objective["scheduler"], trainers[name], table)
        is_placed = "schedule_step" in trainers[name]
        _require(is_placed == ("scheduler" in objective), name, "lacks a schedule or its step")


def check_progress(progress: Any) -> None:
    conform(progress, manifest.Progress)
    for name, trainer in progress["trainers"].items():
        for group in trainer["param_groups"]:
            _require("params" in group, f"a parameter group of {name}", "has no params")
            conform(group["params"], list[str])
            _require(isinstance(group.get("betas", []), list), f"betas of {name}", "is no list")
        if accumulated := trainer.get("accumulated"):
            unit, weight = accumulated["unit"], accumulated["weight"]
            is_sound = 0 < unit <= weight < math.inf or unit == weight == 0
            _require(is_sound, f"the accumulation of {name}", "has impossible weights")


def require_loadable(progress: manifest.Progress) -> None:
    """Raise StateError if `load` would refuse this progress, much of which the user can set.

    A save must not replace a good file by one that cannot be opened.
    """
    try:
        check_progress(json.loads(json.dumps(progress)))
    except MisfitError as error:
        raise StateError(f"The model cannot be saved: {error}.") from error
    except (TypeError, ValueError) as error:
        raise StateError(f"The model's metadata and param_groups must be JSON: {error}") from error


def _bucket(bucket: manifest.Bucket, stored: Mapping[str, Type]) -> Iterable[str]:
    """Check a bucket's layout against the file's entries, and yield its tensors' names."""
    _require(bool(bucket["tensors"]), "a bucket", "is empty")
    end = 0
    for slot in bucket["tensors"]:
        name, found = slot["name"], stored.get(slot["name"])
        is_same = found and (found.dtype.name, list(found.shape)) == (slot["dtype"], slot["shape"])
        if bucket.get("unstored"):
            _array("a bucket", slot)
            is_same = name.startswith(manifest.UNLISTED) and not found
        _require(bool(is_same), name, "is not the tensor that the file holds")
        _require(not bucket.get("grows") or len(slot["shape"]) == 4, name, "has no axis of tokens")
        _require(slot["offset"] == end, name, "is out of place")
        end += max(manifest.aligned(byte_size(slot)), ALIGNMENT)
        yield name
    _require(bucket["size"] == end, f"the bucket of {name}", "is not the size of its tensors")


def _packed_bucket(
    number: int, packed: manifest.PackedBucket, buckets: list[manifest.Bucket]
) -> None:
    name, size, scratch = "a packed bucket", packed["size"], packed["scratch_size"]
    _require(all(each < len(buckets) for each in packed["sources"]), name, "lacks a source")
    _require(max(size, scratch) <= MAX_BYTES, name, "is too large")
    rooms = {(STATE, each): buckets[each]["size"] for each in packed["sources"]}
    for source, start, length, at in packed["copies"]:
        fits = start + length <= rooms.get((STATE, source), -1) and at + length <= size
        _require(fits, name, "reaches outside its memory")
    rooms |= {(STATE, number): size, (ARENA, 0): scratch}
    for segment in packed["segments"]:
        for kind, bucket, start, length in segment["arguments"]:
            fits = start + length <= rooms.get((kind, bucket), -1)
            _require(fits, name, "reaches outside its memory")


def _program(name: str, program: manifest.Program, described: Manifest) -> None:
    buckets, inputs = described["spans"], manifest.all_inputs(program)
    for tensor in inputs + program["outputs"]:
        _array(name, tensor)
    used = {STATE: {*program["reads"], *program["writes"]}, GRADIENT: {*program["gradients"]}}
    _require(all(n < len(buckets) for each in used.values() for n in each), name, "lacks a bucket")
    _trees(name, list(program["arguments"].values()), len(program["inputs"]))
    _trees(name, [program["result"]], len(program["outputs"]))
    _free_sizes(name, program)
    rooms = [each["size"] for each in buckets] + [x["size"] for x in described.get("packed", [])]
    for schedule in manifest.schedules_of(program):
        if (packed := program.get("packed")) and schedule is packed["schedule"]:
            _require(all(n < len(rooms) for n in packed["reads"]), name, "lacks a bucket")
            used[STATE] = {*packed["reads"], *program["writes"]}
        size, key = schedule["scratch_size"], schedule["key"]
        _require(size <= MAX_BYTES, name, f"needs {size} bytes of scratch, beyond 2**44")
        counts = len(schedule["inputs"]), len(schedule["outputs"])
        _require(counts == (len(inputs), len(program["outputs"])), name, "lacks an array's place")
        places = zip(
            schedule["inputs"] + schedule["outputs"], inputs + program["outputs"], strict=True
        )
        key_size = 0 if key is None else 24 if program["scales_loss"] else 16
        ends = [at + byte_size(tensor) for at, tensor in places]
        ends += [schedule["flags"] + len(program["checks"]), key_size + (key or 0)]
        sized = schedule.get("sizes", 0) + 8 * len(program.get("dims", []))
        is_inside = max(*ends, sized) <= schedule.get("host_size", size) <= size
        _require(is_inside, name, "has an array outside its scratch")
        for bucket, at in manifest.marks_of(schedule).items():
            _require(bucket in program["gradients"], name, "uses an unlisted bucket")
            ends.append(at + buckets[bucket]["size"] // ALIGNMENT)
        _require(max(ends) <= size, name, "has an array outside its scratch")
        for segment in schedule["segments"] + schedule["joined"] + schedule["commit"]:
            for kind, bucket, start, length in segment["arguments"]:
                _require(
                    kind == ARENA or bucket in used.get(kind, ()), name, "uses an unlisted bucket"
                )
                room = size if kind == ARENA else rooms[bucket]
                _require(start + length <= room, name, "reaches outside its memory")
    if weight := program.get("weight"):
        _program(name, weight, described)
        types = [
            [(each["dtype"], each["shape"]) for each in p["inputs"]] for p in (program, weight)
        ]
        fits = types[0] == types[1] and [each["shape"] for each in weight["outputs"]] == [[]]
        _require(fits, name, "has a batch weight that does not fit it")
    for split in program["splits"]:
        _require(split["count"] > 0, name, "is split into no pieces")
        _program(name, split["weight"], described)
        _program(name, split["gradient"], described)


def _free_sizes(name: str, program: manifest.Program) -> None:
    """Kernels trust the table of sizes, so a shape that a call may have must fit its place."""
    described = program.get("dims", [])
    _require(all(0 < dim["min"] <= dim["max"] for dim in described), name, "has an empty range")
    dims = {sizes.Dim(dim["name"], dim["min"], dim["max"], n) for n, dim in enumerate(described)}
    largest = manifest.table_at(program, "max")

    def own(formula: manifest.Formula) -> int:
        size = _size(name, formula)
        _require(dims.issuperset(sizes.dims_of(size)), name, "uses a size that it does not have")
        return size

    for tensor in manifest.all_inputs(program) + program["outputs"]:
        shape = sizes.bounds(map(own, tensor.get("sizes", tensor["shape"])))
        _require(list(shape) == tensor["shape"], f"{tensor['name']} of {name}", "has two shapes")
    for size in (size for tensor in program["inputs"] for size in manifest.sizes_of(tensor)):
        match sizes.encode(size):
            case int():
                pass
            case [[step, ["dim", *_]]] | [[step, ["dim", *_]], [_]] if step > 0:
                pass
            case _:
                raise MisfitError(f"has an input of the size {size}, which gives no Dim", name)
    for schedule in manifest.schedules_of(program):
        _require(("sizes" in schedule) == bool(dims), name, "lacks a table of sizes")
        ends = [schedule.get("sizes", 0) + 8 * len(dims)]
        for length, offsets in schedule.get("extents", []):
            ends.append(max(offsets, default=0) + sizes.evaluate(own(length), largest))
        _require(max(ends) <= schedule["scratch_size"], name, "has an extent outside its scratch")


def _size(name: str, formula: manifest.Formula) -> int:
    try:
        return sizes.decode(formula)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise MisfitError("has a size that is no formula", name) from error


def _trees(name: str, trees: list[Any], arrays: int) -> None:
    """Check the pytrees of arguments or results, whose leaves index `arrays` arrays."""
    while trees:
        match trees.pop():
            case {"array": int(index), **more} if not more and 0 <= index < arrays:
                pass
            case {"constant": _, **more} if not more:
                pass
            case {"tuple": list(children), **more} | {"list": list(children), **more} if not more:
                trees += children
            case dict(tree) if len(tree) == 1 and tree.keys() < {"dict", "record", "namedtuple"}:
                conform(fields := next(iter(tree.values())), list[tuple[Any, Any]])
                _require(all(isinstance(k, str | int) for k, _ in fields), name, "has an odd key")
                trees += [child for _, child in fields]
            case _:
                raise MisfitError("has arguments or results that nest wrongly", name)


def _objective(
    name: str,
    objective: manifest.Objective,
    progress: manifest.TrainerProgress,
    buckets: list[manifest.Bucket],
) -> None:
    is_known = (
        "decide" in objective if "rules" in objective else objective["optimizer"] in format1.KINDS
    )
    _require(is_known, name, "has an unknown optimizer")
    rules = optimizers.rules_of(objective)
    updated = {each["span"] for each in objective["updated"]}
    trained = {bucket for each in objective["gradient"]["programs"] for bucket in each["gradients"]}
    is_same = updated == trained and len(updated) == len(objective["updated"])
    _require(is_same, name, "updates other buckets than it differentiates")
    for each in objective["updated"]:
        _require(each["group"] < len(progress["param_groups"]), name, "lacks a parameter group")
        for slot in buckets[each["span"]]["tensors"]:
            is_trained = slot["dtype"] in _TRAINABLE and slot["name"] in progress["steps"]
            _require(is_trained, name, f"cannot train {slot['name']}")
        _require(each.get("rule", 0) < len(rules), name, "lacks a rule")
        _rule(f"a rule of {name}", rules[each.get("rule", 0)], buckets[each["span"]])


def _rule(name: str, rule: manifest.Rule, bucket: manifest.Bucket) -> None:
    settings = rule["hyperparameters"] + rule["attributes"]
    counts = [rule["coefficients"], *(each["width"] or 0 for each in settings)]
    _require(max(counts) <= _MOST_NUMBERS, name, "has too many numbers")
    _require(all(each["kind"] in manifest.KINDS for each in settings), name, "has an odd setting")
    _require(bool(rule["variants"]), name, "has no variant")
    for kind in filter(None, rule["moments"].values()):
        _array(name, kind)
        _require(not rule["elementwise"], name, "has a moment of another shape")
    for variant in rule["variants"]:
        is_known = rule["moments"].keys() >= variant["moments"].keys()
        is_known &= set(optimizers.ROUNDINGS).issuperset(variant["moments"].values())
        is_known &= all(x[2] in optimizers.COMPARISONS for each in variant["when"] for x in each)
        is_known &= variant.keys() & {"function", "program"} == {
            "function" if rule["elementwise"] else "program"
        }
        _require(is_known, name, "has an odd variant")
        if program := variant.get("program"):
            layouts = optimizers.operand_layouts(bucket, rule, variant)
            rooms = [optimizers.coefficient_bytes(rule)]
            rooms += [min(max(byte_size(x), 1) for x in each["tensors"]) for each in layouts]
            known = {(STATE, number): room for number, room in enumerate(rooms)}
            known[ARENA, 0] = program["scratch_size"]
            _require(program["scratch_size"] <= MAX_BYTES, name, "needs too much scratch")
            for segment in program["segments"]:
                for place, operand, start, size in segment["arguments"]:
                    is_inside = start + size <= known.get((place, operand), -1)
                    _require(is_inside, name, "reaches outside its memory")


def _array(name: str, tensor: manifest.Tensor) -> None:
    is_known = tensor["dtype"] in DTYPE_NAMES and len(tensor["shape"]) <= MAX_AXES
    fits = is_known and math.prod(filter(None, tensor["shape"])) <= MAX_BYTES
    _require(fits, f"{tensor['name']} of {name}", "has an impossible dtype or shape")


def _scheduler(
    name: str,
    scheduler: manifest.Scheduler,
    progress: manifest.TrainerProgress,
    table: Type | None,
) -> None:
    _require(scheduler["steps"] > 0 and scheduler["interval"] > 0, name, "has no steps")
    for group, _, width in scheduler["columns"]:
        _require(group < len(progress["param_groups"]) and width > 0, name, "has an odd column")
    size = 8 * math.prod(manifest.table_shape(scheduler))
    _require(table is not None and table.nbytes == size, name, "does not fit its table")


def _require(holds: bool, subject: str, problem: str) -> None:
    if not holds:
        raise MisfitError(problem, subject)
