"""firebrick export"""

import argparse

from firebrick.runtime.brick import read_brick
from firebrick.runtime.state import State
from firebrick.runtime.tensorfile import write_tensors
from firebrick.tools.cli.output import Outcome, check_output

SUMMARY = "write a brick's weights as safetensors"
EXAMPLES = """examples:
  firebrick export tuned.brick -o weights.safetensors"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a brick")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the file to write")


def run(arguments: argparse.Namespace) -> Outcome:
    check_output(arguments.output, [arguments.source])
    _write_weights(arguments.source, arguments.output)
    return Outcome(f"Wrote {arguments.output}.", {"output": arguments.output})


def _write_weights(brick: str, output: str) -> None:
    state = State(read_brick(brick))
    tensors = {key: state.tensor(name) for key, name in state.manifest["state_keys"].items()}
    # Widest first, so that every tensor is aligned for readers that map the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    write_tensors(output, ordered, {"format": "pt"})
