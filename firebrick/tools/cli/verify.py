"""firebrick verify"""

import argparse

from firebrick.runtime.brick import read_brick
from firebrick.runtime.errors import needs_build_extra
from firebrick.tools.cli import options
from firebrick.tools.cli.output import Outcome, Status

SUMMARY = "compare a brick with eager torch"
EXAMPLES = """examples:
  firebrick verify model.brick model.py:recipe"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("brick", metavar="BRICK")
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument(
        "--steps", type=options.at_least(1), metavar="N", help="batches for each call (default: 3)"
    )
    parser.add_argument("--seed", type=options.at_least(0), help="of those batches (default: 0)")
    options.add_threads(parser)
    options.add_source_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    read_brick(arguments.brick)  # a wrong path should not wait for torch
    with needs_build_extra("firebrick verify with a source"):
        from firebrick.tools.verification.verify import verify

    given = {
        name: value
        for name in ("steps", "seed", "threads")
        if (value := getattr(arguments, name)) is not None
    }
    report = verify(arguments.brick, options.recipe_of(arguments), **given)
    return Outcome(str(report), report.to_json(), Status.OK if report.ok else Status.FAILED_CHECK)
