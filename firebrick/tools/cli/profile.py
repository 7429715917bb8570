"""firebrick profile"""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError, ShapeError, needs_build_extra
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.execution.shapes import table_for
from firebrick.runtime.format.brick import Brick, read_brick
from firebrick.runtime.goldens import stored_calls
from firebrick.runtime.model import Model
from firebrick.runtime.report import in_columns
from firebrick.runtime.state.caches import ENCODE, follows_encode
from firebrick.runtime.system.detect import default_threads
from firebrick.runtime.system.files import replacing
from firebrick.tools.cli import options, predictions
from firebrick.tools.cli.output import Outcome, check_output, count, say

if TYPE_CHECKING:
    from firebrick.tools.profiling import Peak, Profile, Profiler, Timed

SUMMARY = "time every kernel of a model, against this machine's measured peak"
EXAMPLES = """examples:
  firebrick profile model.brick
  firebrick profile model.py:recipe --call predict --by origin
  firebrick profile encoder.brick --size rows=1 --size length=32
  firebrick profile model.brick --scaling            # predicts the speed-up on 2 to 64 threads
  firebrick profile model.brick --trace trace.json   # for ui.perfetto.dev"""

Examples = list[tuple[str, list[np.ndarray]]]
"""An entry point's name, and arrays for one of its programs."""

GROUPINGS = {"both": ("kernel", "origin"), "kernel": ("kernel",), "origin": ("origin",)}


class _Call(NamedTuple):
    """One program of an entry point, at the sizes in `table`."""

    label: str
    name: str  # of the entry point
    is_positional: bool
    program: manifest.Program
    table: manifest.Table

    @property
    def sizes(self) -> dict[str, int]:
        names = (dim["name"] for dim in self.program.get("dims", []))
        return dict(zip(names, self.table, strict=True))

    def run(self, arrays: list[np.ndarray]) -> Callable[[Model], Any]:
        given = {key: assemble(tree, arrays) for key, tree in self.program["arguments"].items()}
        args, kwargs = (tuple(given.values()), {}) if self.is_positional else ((), given)
        return partial(_call, self.name, args, kwargs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=f"a brick; {options.SOURCE_HELP}")
    add("--call", action="append", help="predict, or a method's or objective's name (default: all)")
    add(
        "--size",
        action="append",
        type=_named_size,
        metavar="NAME=N",
        help="a free dimension's value (default: the example's); can be repeated",
    )
    add("--by", choices=GROUPINGS, default="both", help="what a row sums over (default: both)")
    add("--top", type=options.at_least(1), default=20, metavar="N", help="rows (default: 20)")
    add("--seconds", type=options.at_least(0, float), default=2.0, help="for a call (default: 2)")
    add("--trace", metavar="FILE", help="write a Perfetto trace, in JSON")
    predictions.add_arguments(parser)
    options.add_threads(parser)
    options.add_source_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    if arguments.bandwidth and arguments.scaling is None:
        raise InputError("--bandwidth bounds a prediction. Give --scaling too.")
    if arguments.trace:
        check_output(arguments.trace, options.source_files(arguments.source))
    with needs_build_extra("firebrick profile"):
        from firebrick.tools.profiling import Profiler

    brick, examples = _prepared(arguments)
    calls = _calls(brick, arguments.call, dict(arguments.size or ()))
    threads = arguments.threads or default_threads()
    profiler = Profiler(brick, threads)
    profiles, timelines = {}, {}
    for call in calls:
        say(f"Timing {call.label}")
        first = _encoding(brick, call)
        function, profiles[call.label] = _profile(
            profiler, call, examples, arguments.seconds, first
        )
        if arguments.scaling is not None:
            timing = function, call.program, arguments.seconds, call.table
            timelines[call.label] = profiler.timeline(*timing)
    peak = profiler.peak
    if arguments.trace:
        with replacing(arguments.trace) as temporary:
            temporary.write_text(json.dumps({"traceEvents": list(_events(profiles, peak))}))
    facts = {
        call.label: {"sizes": call.sizes} | _report(profiles[call.label], peak, arguments.by)
        for call in calls
    }
    for label, timeline in timelines.items():
        bandwidth = arguments.bandwidth * 1e9 if arguments.bandwidth else peak.traffic
        facts[label]["scaling"] = predictions.report(
            timeline, profiler.overheads(), bandwidth, arguments.scaling
        )
    rates = {"gflops": peak.operations / 1e9, "gb_per_second": peak.traffic / 1e9}
    head = "Measured peak on {}: {gflops:.0f} GFLOP/s, {gb_per_second:.1f} GB/s of memory."
    texts = [_text(name, each, arguments.top) for name, each in facts.items()]
    text = "\n\n".join([head.format(count(threads, "thread"), **rates), *texts])
    return Outcome(text, {"threads": threads, "peak": rates, "calls": facts})


def _prepared(arguments: argparse.Namespace) -> tuple[Brick, Examples]:
    if options.is_brick(arguments.source):
        options.source_options(arguments)
        brick = read_brick(arguments.source)
        stored = stored_calls(brick.attachments) if "goldens" in brick.manifest else ()
        prefixes = {"train": "objective"}
        return brick, [
            (f"{prefixes.get(call['kind'], call['kind'])} {call['entry']}".strip(), arrays)
            for call, arrays in stored
        ]
    from firebrick.compile.pipeline import compile_recipe
    from firebrick.export.calls import loss_calls, method_calls, predict_calls

    recipe = options.recipe_to_time(arguments)
    say(f"Compiling {arguments.source}")
    calls = predict_calls(recipe)
    calls += (call for name in recipe.methods for call in method_calls(recipe, name))
    calls += (call for name in recipe.objectives for call in loss_calls(recipe, name, None))
    examples = [(c.name, [x.numpy(force=True) for x in c.arguments.tensors()]) for c in calls]
    return compile_recipe(recipe, ["cpu"]), examples


def _calls(brick: Brick, wanted: list[str] | None, sizes: dict[str, int]) -> list[_Call]:
    entries = {n: e for n, e in manifest.entries(brick.manifest).items() if n[:9] != "evaluate "}
    known = [name.split(" ", 1)[-1] for name in entries]
    if unknown := [name for name in wanted or () if name not in known]:
        raise InputError(f"There is no call named {unknown[0]!r}; choose from {known}.")
    calls = []
    for (name, entry), short in zip(entries.items(), known, strict=True):
        programs = entry["programs"] if short in (wanted or known) else []
        for number, program in enumerate(programs, 1):
            label = name + f" #{number}" * (len(programs) > 1)
            table = tuple(_value(label, dim, sizes) for dim in program.get("dims", []))
            calls.append(_Call(label, name, entry["positional"], program, table))
    free = list({name: None for call in calls for name in call.sizes})
    for name in (name for name in sizes if name not in free):
        advice = f"choose from {free}" if free else "all their shapes are fixed"
        raise InputError(f"These calls have no free dimension named {name!r}; {advice}.")
    return calls


def _named_size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+)=(\d+)", text)):
        raise argparse.ArgumentTypeError(f"got {text}; write it as in length=32")
    return match[1], int(match[2])


def _value(label: str, dim: manifest.FreeDim, sizes: dict[str, int]) -> int:
    value = sizes.get(name := dim["name"], dim["example"])
    if not dim["min"] <= value <= dim["max"]:
        raise ShapeError(f"In {label}, {name} is from {dim['min']} to {dim['max']}; got {value}.")
    return value


def _encoding(brick: Brick, call: _Call) -> Callable[[Model], Any]:
    """What gives a model its source, once, if the call is an encoder-decoder's that needs one."""
    if not follows_encode(brick.manifest, call.name.removeprefix("method ")):
        return lambda model: None
    encode = _calls(brick, [ENCODE], {})[0]
    slots = encode.program["inputs"]
    zeros = [np.zeros(manifest.shape_at(x, encode.table), x["dtype"]) for x in slots]
    return lru_cache(maxsize=1)(encode.run(zeros))


def _profile(
    profiler: "Profiler",
    call: _Call,
    examples: Examples,
    seconds: float,
    first: Callable[[Model], Any],
) -> tuple[Callable[[Model], Any], "Profile"]:
    """Returns the call on its inputs, and its profile.

    The inputs are the example nearest in size, which is cut or repeated along its free axes.
    """

    def on(arrays: list[np.ndarray]) -> tuple[Callable[[Model], Any], "Profile"]:
        run = call.run(arrays)

        def function(model: Model) -> Any:
            first(model)
            return run(model)

        return function, profiler.profile(function, call.program, seconds, call.table)

    program, table, fitting = call.program, call.table, dict[manifest.Table, Any]()
    shapes = [manifest.shape_at(slot, table) for slot in program["inputs"]]
    for arrays in (a for name, a in examples if name == call.name and len(a) == len(shapes)):
        with suppress(ShapeError):
            fitting.setdefault(table_for(program, [x.shape for x in arrays]), arrays)
    if table in fitting:
        return on(fitting[table])
    if fitting:
        nearest = fitting[min(fitting, key=lambda other: math.dist(other, table))]
        with suppress(InputError):  # as when an index points past an axis that has been cut
            return on(list(map(_resized, nearest, shapes)))
    say(f"The brick has no example for {call.name}{_at(call.sizes)}, so it gets zeros.")
    zeros = [np.zeros(s, slot["dtype"]) for s, slot in zip(shapes, program["inputs"], strict=True)]
    return on(zeros)


def _resized(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, length in enumerate(shape):
        array = array.take(range(length), axis, mode="wrap")
    return array


def _at(sizes: dict[str, int]) -> str:
    return " at " + ", ".join(f"{name}={n}" for name, n in sizes.items()) if sizes else ""


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], model: Model) -> Any:
    kind, _, entry = name.partition(" ")
    if kind == "objective":
        return model.objectives[entry].train_step(*args, **kwargs)
    return (model.methods[entry] if entry else model.predict)(*args, **kwargs)


def _report(profile: "Profile", peak: "Peak", by: str) -> dict[str, Any]:
    fields, rows = GROUPINGS[by], []
    for each in profile.grouped(attrgetter(*fields)):
        rows.append({name: getattr(each, name) for name in fields} | _rates(each, peak))
    operations = sum(each.operations for each in profile.dispatches)
    return {
        "seconds": profile.seconds,
        "kernel_seconds": sum(each.seconds for each in profile.dispatches),
        "gflops": operations / profile.seconds / 1e9,
        "share_of_peak": operations / profile.seconds / peak.operations,
        "kernels": rows,
    }


def _rates(timed: "Timed", peak: "Peak") -> dict[str, Any]:
    scale = 1e-9 / timed.seconds if timed.seconds else 0.0
    return {
        "count": timed.count,
        "seconds": timed.seconds,
        "gflops": timed.operations * scale,
        "gb_per_second": timed.traffic * scale,
        "share_of_peak": timed.share_of(peak),
    }


def _text(name: str, facts: dict[str, Any], top: int) -> str:
    total, rows = facts["kernel_seconds"], facts["kernels"]
    names = [key for key in ("kernel", "origin") if rows and key in rows[0]]
    cells = [["ms", "share", "count", "GFLOP/s", "GB/s", "of peak", *names]]
    for row in rows[:top]:
        cells.append(
            [
                f"{row['seconds'] * 1e3:.3f}",
                f"{row['seconds'] / (total or 1):.1%}",
                str(row["count"]),
                f"{row['gflops']:.0f}" if row["gflops"] else "",
                f"{row['gb_per_second']:.1f}",
                f"{row['share_of_peak']:.0%}",
                *(row[key] for key in names),
            ]
        )
    lines = [
        f"{name}{_at(facts['sizes'])}: {facts['seconds'] * 1e3:.3f} ms a call, at "
        f"{facts['share_of_peak']:.0%} of the peak in GFLOP/s. "
        f"Its kernels add up to {total * 1e3:.3f} ms.",
        in_columns(cells),
    ]
    if rest := rows[top:]:
        seconds = sum(row["seconds"] for row in rest)
        lines.append(f"and {count(len(rest), 'more row')}, of {seconds * 1e3:.3f} ms")
    if "scaling" in facts:
        lines += ["", predictions.text(facts["scaling"], top)]
    return "\n".join(lines)


def _events(profiles: dict[str, "Profile"], peak: "Peak") -> Iterator[dict[str, Any]]:
    """In the Trace Event Format: a track for each call, in microseconds."""
    for track, (name, profile) in enumerate(profiles.items(), 1):
        place = {"pid": 1, "tid": track}
        yield {"ph": "M", "name": "thread_name", "args": {"name": name}, **place}
        end = 0.0
        for each in profile.dispatches:
            # Medians need not add up, and events that overlap would be drawn as nested.
            start = max(each.start, end)
            end = start + each.seconds
            times = {"ts": start * 1e6, "dur": each.seconds * 1e6}
            facts = {"origin": each.origin, **_rates(each, peak)}
            yield {"ph": "X", "name": each.kernel, "args": facts, **times, **place}
