"""firebrick build"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from humanfriendly import format_size

from firebrick.runtime.errors import needs_build_extra
from firebrick.runtime.report import cost_in_words
from firebrick.tools.cli import options
from firebrick.tools.cli.inspect import facts_of
from firebrick.tools.cli.output import Outcome, check_output, say

SUMMARY = "compile a model into a brick, and check it against eager torch"
EXAMPLES = """examples:
  firebrick build model.py:recipe -o model.brick
  firebrick build model.py:recipe -o model.brick --target x86-64-v3 --target aarch64
  firebrick build trained.brick -o arm.brick --target aarch64
  firebrick build zoo:nhits -o nhits.brick --preset paper --option horizon=48
  firebrick build hf:distilbert/distilgpt2 -o gpt2.brick --train --batch-size 4 --length 64
  firebrick build hf:distilbert/distilgpt2 -o small.brick --quantize int8
  firebrick build model.onnx -o model.brick --shape pixels=1..8,3,224,224"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help=f"{options.SOURCE_HELP}; or a brick, to retarget"
    )
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the brick to write")
    parser.add_argument(
        "--target",
        action="append",
        help="cpu (this machine's; the default), x86-64-v2, x86-64-v3, x86-64-v4, aarch64, cuda, "
        "or a processor such as znver4; repeat it to put several in one brick",
    )
    parser.add_argument("--no-check", action="store_true", help="do not compare with eager torch")
    parser.add_argument(
        "--no-golden", action="store_true", help="leave out the goldens and their made-up batches"
    )
    parser.add_argument("--no-cache", action="store_true", help="compile and check afresh")
    parser.add_argument("-q", "--quiet", action="store_true", help="do not show the stages")
    parser.add_argument(
        "--dump-ir",
        metavar="FOLDER",
        help="write the IR after each pass, each target's MLIR, and the time of each, into FOLDER",
    )
    options.add_source_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    source, output = arguments.source, arguments.output
    check_output(output, [*options.source_files(source), *filter(None, [arguments.weights])])
    with needs_build_extra("firebrick build"):
        from firebrick.compile.targets import resolve_targets
        from firebrick.tools.dump_ir import dumping_ir

        targets = [target.name for target in resolve_targets(arguments.target or ["cpu"])]
        build, built_from = _builder(arguments)
    if not arguments.quiet:
        say(f"Compiling {source} for {', '.join(targets)}")
    with dumping_ir(arguments.dump_ir) if arguments.dump_ir else nullcontext():
        build(
            built_from,
            output,
            targets,
            check=not arguments.no_check,
            golden=not arguments.no_golden,
            cache=not arguments.no_cache,
        )
    facts = facts_of(output)
    text = f"Wrote {output}: {format_size(facts['file_bytes'])}, {facts['verification']}."
    if cost := facts["quantization_cost"]:
        text += f" On the example, quantizing moves {cost_in_words(cost)}."
    return Outcome(text, facts)


def _builder(arguments: argparse.Namespace) -> tuple[Callable[..., Path], Any]:
    """The function to call, and what it builds from. A brick needs no torch."""
    if options.is_brick(arguments.source):
        from firebrick.tools.retargeting import retarget

        options.source_options(arguments)
        return retarget, arguments.source
    from firebrick.tools.build import build

    return partial(build, progress=not arguments.quiet), options.recipe_of(arguments)
