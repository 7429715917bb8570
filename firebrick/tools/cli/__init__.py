"""The `firebrick` command. Each verb is a module that imports torch only when it needs it."""

import argparse
import json
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout

from firebrick import __version__
from firebrick.runtime.errors import FirebrickError, VerificationError
from firebrick.tools.blame import users_lines
from firebrick.tools.cli import (
    bench,
    build,
    export,
    generate,
    inspect,
    predict,
    profile,
    train,
    verify,
)
from firebrick.tools.cli.output import Outcome, Status, discard, encodable, plain, say
from firebrick.tools.exhaustion import explaining_exhaustion
from firebrick.tools.progress import showing_progress

VERBS = {
    "build": build,
    "train": train,
    "predict": predict,
    "generate": generate,
    "verify": verify,
    "inspect": inspect,
    "export": export,
    "profile": profile,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    if not sys.stderr.isatty():
        # transformers and huggingface_hub read this on import, and draw their bars even on pipes.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    arguments.stdout = sys.stdout  # for a verb that streams, since _run redirects sys.stdout
    outcome = _run(arguments)
    report = {"ok": outcome.status == Status.OK, **outcome.data}
    try:
        text = json.dumps(plain(report), indent=2) if arguments.json else outcome.text
        if text and outcome.is_printed:
            print(encodable(text, sys.stdout), flush=True)
    except OSError as error:
        discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # a reader such as head may close the pipe early
            say(f"firebrick {arguments.verb}: The report cannot be written: {error.strerror}.")
            return outcome.status or Status.BAD_INPUT
    return outcome.status


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The command's parser, and each verb's parser by name."""
    parser = argparse.ArgumentParser(
        prog="firebrick",
        description="Compile a PyTorch model into a brick, which trains and serves without torch.",
        epilog="Exit status: 0 for success, 1 for a failed check, 2 for bad input.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"firebrick {__version__}")
    verbs = parser.add_subparsers(title="verbs", metavar="VERB", required=True)
    for name, verb in VERBS.items():
        subparser = verbs.add_parser(
            name,
            help=verb.SUMMARY,
            description=f"{verb.SUMMARY[0].upper()}{verb.SUMMARY[1:]}.",
            epilog=verb.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        verb.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the report as JSON")
        subparser.set_defaults(verb=name)
    return parser, verbs.choices


def _parse(argv: list[str]) -> argparse.Namespace:
    parser, verbs = parsers()
    if argv and argv[0] in VERBS:
        # Only a parser without subparsers lets flags stand between positional arguments.
        return verbs[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _run(arguments: argparse.Namespace) -> Outcome:
    def failure(message: str, status: int, **report: object) -> Outcome:
        say(f"firebrick {arguments.verb}: {message}")
        return Outcome("", {**report, "error": message}, status)

    try:
        # Whatever a user's model prints must stay out of the report.
        with redirect_stdout(sys.stderr), warnings.catch_warnings(), explaining_exhaustion():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            with showing_progress(wanted=not getattr(arguments, "quiet", False)):
                return VERBS[arguments.verb].run(arguments)
    except VerificationError as error:
        report = {} if error.report is None else error.report.to_json()
        return failure(str(error), Status.FAILED_CHECK, **report)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return failure(message, Status.BAD_INPUT)
    except FirebrickError as error:
        return failure(str(error), Status.BAD_INPUT)
    except KeyboardInterrupt:
        return failure("Interrupted.", Status.INTERRUPTED)
    except (Exception, SystemExit) as error:
        if lines := users_lines(error):
            return failure(
                f"Your code raised {type(error).__name__}: {error}{lines}", Status.BAD_INPUT
            )
        # Python's own status would be 1, which scripts would take for a failed check.
        traceback.print_exc()
        return failure(f"This is a fault in Firebrick: {error!r}", Status.FAULT)
