"""Times a training step in Firebrick, eager torch, torch.compile and JAX, in alternating rounds.

python -m benchmarks.speed.training nbeats ffn --size rows=96
python -m benchmarks.speed.training --contenders backend torch.compile

"firebrick" is a brick, "torch.compile" is inductor, and "backend" is torch.compile with Firebrick's
backend. Eager torch always runs, since the others' results are compared with its own. "jax" needs
the bench extra, and takes every core that the process may use, so limit those with taskset.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import contenders, rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

CONTENDERS = ("firebrick", "backend", "eager", "torch.compile", "jax")
DEFAULT_WORKLOADS = ("mlp", "nbeats", "ffn", "transformer", "cnn", "lstm")


def measure(
    name: str, sizes: dict[str, int], threads: int, count: int, chosen: Sequence[str] = CONTENDERS
) -> list[list[str]]:
    racing = [each for each in CONTENDERS if each in chosen or each == "eager"]
    with tempfile.TemporaryDirectory() as folder:
        subject = name, sizes, Path(folder)
        prepare = contenders.prepare if "firebrick" in racing else contenders.write_batches
        builds = in_own_process(prepare, *subject)
        records = rounds.race(contenders.make_step, racing, (*subject, threads), count)
    seconds = {each: f"{record.first_seconds:.1f}" for each, record in records.items()}
    seconds["eager"] = ""
    if builds:
        seconds["firebrick"] = f"{builds['cold']:.1f} (cached {builds['cached']:.1f})"
    return [[name, *row, seconds[row[0]]] for row in rounds.figures(records)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = parser.parse_args()
    sizes = {name: int(size) for name, size in (text.split("=") for text in options.size)}
    rounds.print_heads(["workload", *rounds.HEADS, "build s"])
    for name in options.workloads:
        for row in measure(name, sizes, options.threads, options.rounds, options.contenders):
            rounds.print_row(row)


if __name__ == "__main__":
    main()
