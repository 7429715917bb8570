"""firebrick profile"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError, needs_build_extra
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.format.brick import Brick, read_brick
from firebrick.runtime.goldens import stored_calls
from firebrick.runtime.model import Model
from firebrick.runtime.report import in_columns
from firebrick.runtime.system.detect import default_threads
from firebrick.runtime.system.files import replacing
from firebrick.tools.cli import options
from firebrick.tools.cli.output import Outcome, check_output, count, say

if TYPE_CHECKING:
    from firebrick.tools.profiling import Peak, Profile, Timed

SUMMARY = "time every kernel of a model, against this machine's measured peak"
EXAMPLES = """examples:
  firebrick profile model.brick
  firebrick profile model.py:recipe --call predict --by origin
  firebrick profile model.brick --trace trace.json   # for ui.perfetto.dev"""

Examples = list[tuple[str, list[np.ndarray]]]
"""An entry point's name, and arrays for one of its programs."""

GROUPINGS = {"both": ("kernel", "origin"), "kernel": ("kernel",), "origin": ("origin",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=f"a brick; {options.SOURCE_HELP}")
    add("--call", action="append", help="predict, or a method's or objective's name (default: all)")
    add("--by", choices=GROUPINGS, default="both", help="what a row sums over (default: both)")
    add("--top", type=options.at_least(1), default=20, metavar="N", help="rows (default: 20)")
    add("--seconds", type=options.at_least(0, float), default=2.0, help="for a call (default: 2)")
    add("--trace", metavar="FILE", help="write a Perfetto trace, in JSON")
    options.add_threads(parser)
    options.add_source_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    if arguments.trace:
        check_output(arguments.trace, options.source_files(arguments.source))
    with needs_build_extra("firebrick profile"):
        from firebrick.tools.profiling import Profiler

    brick, examples = _prepared(arguments)
    calls = list(_calls(brick, examples, arguments.call))
    threads = arguments.threads or default_threads()
    profiler = Profiler(brick, threads)
    profiles = {}
    for name, call, program in calls:
        say(f"Timing {name}")
        profiles[name] = profiler.profile(call, program, arguments.seconds)
    peak = profiler.peak
    if arguments.trace:
        with replacing(arguments.trace) as temporary:
            temporary.write_text(json.dumps({"traceEvents": list(_events(profiles, peak))}))
    facts = {name: _report(each, peak, arguments.by) for name, each in profiles.items()}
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

    recipe = options.recipe_of(arguments)
    say(f"Compiling {arguments.source}")
    calls = predict_calls(recipe)
    calls += (call for name in recipe.methods for call in method_calls(recipe, name))
    calls += (call for name in recipe.objectives for call in loss_calls(recipe, name, None))
    examples = [(c.name, [x.numpy(force=True) for x in c.arguments.tensors()]) for c in calls]
    return compile_recipe(recipe, ["cpu"]), examples


def _calls(
    brick: Brick, examples: Examples, wanted: list[str] | None
) -> Iterator[tuple[str, Callable[[Model], Any], manifest.Program]]:
    entries = {n: e for n, e in manifest.entries(brick.manifest).items() if n[:9] != "evaluate "}
    known = [name.split(" ", 1)[-1] for name in entries]
    if unknown := [name for name in wanted or () if name not in known]:
        raise InputError(f"There is no call named {unknown[0]!r}; choose from {known}.")
    for (name, entry), short in zip(entries.items(), known, strict=True):
        for number, program in enumerate(
            entry["programs"] if short in (wanted or known) else (), 1
        ):
            shapes = [slot["shape"] for slot in program["inputs"]]
            fitting = (a for n, a in examples if n == name and [list(x.shape) for x in a] == shapes)
            if (arrays := next(fitting, None)) is None:
                say(f"The brick has no example for {name}, so it gets zeros.")
                arrays = [np.zeros(slot["shape"], slot["dtype"]) for slot in program["inputs"]]
            given = {key: assemble(tree, arrays) for key, tree in program["arguments"].items()}
            args, kwargs = (tuple(given.values()), {}) if entry["positional"] else ((), given)
            label = name + f" #{number}" * (len(entry["programs"]) > 1)
            yield label, partial(_call, name, args, kwargs), program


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
        f"{name}: {facts['seconds'] * 1e3:.3f} ms a call, at {facts['share_of_peak']:.0%} of the "
        f"peak in GFLOP/s. Its kernels add up to {total * 1e3:.3f} ms.",
        in_columns(cells),
    ]
    if rest := rows[top:]:
        seconds = sum(row["seconds"] for row in rest)
        lines.append(f"and {count(len(rest), 'more row')}, of {seconds * 1e3:.3f} ms")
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
