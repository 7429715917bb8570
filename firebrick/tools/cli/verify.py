"""firebrick verify"""

import argparse
from pathlib import Path
from typing import Any

from firebrick.runtime.errors import InputError, needs_build_extra
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.loading import load
from firebrick.runtime.manifest import Manifest, entries
from firebrick.runtime.report import Report
from firebrick.tools.cli import options
from firebrick.tools.cli.data import Data
from firebrick.tools.cli.feeds import feeds_for, rows_axis
from firebrick.tools.cli.output import Outcome, Status, count, say
from firebrick.tools.status import notes_on

SUMMARY = "compare a brick with eager torch or, without a source, with its own goldens"
EXAMPLES = """examples:
  firebrick verify model.brick model.py:recipe
  firebrick verify model.brick model.py:recipe --data train.npz --reproducer miss
  firebrick verify model.brick"""

STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("brick", metavar="BRICK")
    add("source", nargs="?", metavar="SOURCE", help=options.SOURCE_HELP)
    add("--steps", type=options.at_least(1), metavar="N", help=f"for each call (default: {STEPS})")
    add("--seed", type=options.at_least(0), help="of the batches that are made up (default: 0)")
    add("--data", action="extend", nargs="+", help="also compare on this data's first batches")
    add("--reproducer", metavar="FOLDER", help="for a miss's script (default: a temporary one)")
    options.add_device(parser)
    options.add_threads(parser)
    options.add_source_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    report = _against_eager(arguments) if arguments.source else _against_goldens(arguments)
    return Outcome(str(report), report.to_json(), Status.OK if report.ok else Status.FAILED_CHECK)


def _against_goldens(arguments: argparse.Namespace) -> Report:
    options.source_options(arguments)
    if given := options.given_flags(arguments, "steps", "seed", "data", "reproducer"):
        raise InputError(f"--{next(iter(given))} needs a SOURCE to compare with; give one.")
    if "goldens" not in (manifest := read_brick(arguments.brick).manifest):
        raise InputError(
            f"{arguments.brick} has no goldens: it was built with --no-golden, is too large for "
            "them, takes no made-up batch, or has been trained since. Give its SOURCE to compare "
            "it with torch, or verify the brick as it was built. "
            f"It is marked {manifest['verification']}."
        )
    with load(arguments.brick, **options.given_flags(arguments, "device", "threads")) as model:
        report = model.check()
    report.notes += notes_on(manifest)
    return report


def _against_eager(arguments: argparse.Namespace) -> Report:
    manifest, steps = read_brick(arguments.brick).manifest, arguments.steps or STEPS
    batches = _real_batches(manifest, Data(arguments.data), steps) if arguments.data else []
    if arguments.reproducer and Path(arguments.reproducer).is_file():
        raise InputError(f"{arguments.reproducer} is a file; --reproducer takes a folder.")
    with needs_build_extra("firebrick verify with a source"):
        from firebrick.tools.verification.verify import verify

    given = options.given_flags(arguments, "seed", "device", "threads", "reproducer")
    recipe = options.recipe_of(arguments)
    return verify(arguments.brick, recipe, steps=steps, batches=batches, **given)


def _real_batches(manifest: Manifest, data: Data, most: int) -> list[dict[str, Any]]:
    """The first whole batches of the data, for each call that it fits."""
    batches, problems = [], []
    for name, entry in entries(manifest).items():
        if name.startswith("evaluate "):
            continue  # it takes its objective's batches
        try:
            feeds = feeds_for(entry, data, rows_axis(manifest, entry), "")
        except InputError as error:
            problems.append(f"{name}: {error}")
            continue
        found = [
            feed.arguments(slice(number * feed.batch_size, (number + 1) * feed.batch_size))
            for feed in feeds
            for number in range(min(most, feed.rows // feed.batch_size))
        ]
        if found:
            say(f"{name} gets {count(len(found), 'batch', 'batches')} of the data.")
        else:
            problems.append(f"{name}: {feeds[-1].rows} rows, of a batch of {feeds[-1].batch_size}.")
        batches += found
    if not batches:
        raise InputError("\n".join(["The data fits none of the brick's calls.", *problems]))
    for problem in problems:
        say(f"The data does not fit {problem}")
    return batches
