"""Times a training step in Firebrick, eager torch and torch.compile, in alternating rounds.

python -m benchmarks.speed.training nbeats ffn --size rows=96
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import contenders, rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

CONTENDERS = ("firebrick", "eager", "torch.compile")
DEFAULT_WORKLOADS = ("mlp", "nbeats", "ffn", "transformer", "cnn", "lstm")


def measure(name: str, sizes: dict[str, int], threads: int, count: int) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        subject = name, sizes, Path(folder)
        builds = in_own_process(contenders.prepare, *subject)
        records = rounds.race(contenders.make_step, CONTENDERS, (*subject, threads), count)
    build_seconds = {
        "firebrick": f"{builds['cold']:.1f} (cached {builds['cached']:.1f})",
        "torch.compile": f"{records['torch.compile'].first_seconds:.1f}",
    }
    return [[name, *row, build_seconds.get(row[0], "")] for row in rounds.figures(records)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N")
    options = parser.parse_args()
    sizes = {name: int(size) for name, size in (text.split("=") for text in options.size)}
    rounds.print_heads(["workload", *rounds.HEADS, "build s"])
    for name in options.workloads:
        for row in measure(name, sizes, options.threads, options.rounds):
            rounds.print_row(row)


if __name__ == "__main__":
    main()
