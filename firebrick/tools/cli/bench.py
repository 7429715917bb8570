"""firebrick bench"""

import argparse
import tempfile
import time
from itertools import chain
from pathlib import Path
from typing import Any

from firebrick.runtime.errors import InputError, needs_build_extra
from firebrick.runtime.loading import load
from firebrick.runtime.report import in_columns
from firebrick.runtime.system.detect import default_threads
from firebrick.tools.cli import options
from firebrick.tools.cli.output import Outcome, count, say

SUMMARY = "build a model, and time its calls against eager torch and torch.compile"
EXAMPLES = """examples:
  firebrick bench model.py:recipe
  firebrick bench hf:distilbert/distilgpt2 --train --length 64 --no-torch-compile --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=options.SOURCE_HELP)
    add("--rounds", type=options.at_least(1), default=5, metavar="N", help="default: 5")
    add("--no-torch-compile", action="store_true", help="compare with eager torch alone")
    add("--no-check", action="store_true", help="do not compare the results with eager torch")
    options.add_threads(parser)
    options.add_source_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    with needs_build_extra("firebrick bench"):
        import torch

        from firebrick.tools.bench import bench
        from firebrick.tools.build import build

    recipe, threads = options.recipe_to_time(arguments), arguments.threads or default_threads()
    if any(each.is_meta for each in chain(recipe.model.parameters(), recipe.model.buffers())):
        raise InputError("The model is on the meta device, where torch cannot run it.")
    calls = {}
    with tempfile.TemporaryDirectory() as folder:
        say(f"Compiling {arguments.source}")
        start = time.perf_counter()
        path = build(
            recipe, Path(folder, "model.brick"), check=not arguments.no_check, golden=False
        )
        seconds = time.perf_counter() - start
        torch.set_num_threads(threads)
        with load(path, threads=threads, lossy=False) as model:
            timed = bench(
                recipe, model, arguments.rounds, with_compile=not arguments.no_torch_compile
            )
            for name, timings in timed:
                say(f"Timed {name}")
                calls[name] = _facts(timings)
    rows = [[call, name, *_cells(each)] for call in calls for name, each in calls[call].items()]
    text = in_columns([["call", "contender", "median ms", "quartiles", "speed", "first s"], *rows])
    text += f"\nOn {count(threads, 'thread')}. Speed is against the faster torch."
    text += f" The build took {seconds:.1f} s."
    return Outcome(text, {"threads": threads, "build_seconds": seconds, "calls": calls})


def _facts(timings: dict[str, Any]) -> dict[str, Any]:
    _, *peers = (each.quartiles[1] for each in timings.values() if not each.error)
    return {
        name: {"error": each.error}
        if each.error
        else {
            "median_seconds": each.quartiles[1],
            "quartile_seconds": each.quartiles[::2],
            "first_call_seconds": each.first,
            "speed": min(peers) / each.quartiles[1],
        }
        for name, each in timings.items()
    }


def _cells(facts: dict[str, Any]) -> list[str]:
    if "error" in facts:
        return ["failed", "", "", facts["error"]]
    low, high = (f"{seconds * 1e3:.4g}" for seconds in facts["quartile_seconds"])
    median, first = f"{facts['median_seconds'] * 1e3:.4g}", f"{facts['first_call_seconds']:.2f}"
    return [median, f"{low} to {high}", f"{facts['speed']:.2f}x", first]
