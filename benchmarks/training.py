"""Times a training step in Firebrick, eager torch and torch.compile, in alternating rounds.

python -m benchmarks.training nbeats ffn --size rows=96
"""

import argparse
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contenders
from firebrick.runtime.machine import usable_cores

CONTENDERS = ("firebrick", "eager", "torch.compile")
DEFAULT_WORKLOADS = ("mlp", "nbeats", "ffn", "transformer", "cnn", "lstm")
ROUND_SECONDS = 0.4
PAUSE_SECONDS = 0.25  # lets the last contender's spinning threads go to sleep
WARM_UP_STEPS = 4

_step: contenders.Step
_numbers = itertools.count()


def _start(*arguments: Any) -> tuple[float, list[float]]:
    """In a contender's process. Returns the seconds of the first step, and the first losses."""
    global _step
    _step = contenders.make_step(*arguments)
    start = time.perf_counter()
    losses = [_step(next(_numbers))]
    seconds = time.perf_counter() - start
    return seconds, losses + [_step(next(_numbers)) for _ in range(WARM_UP_STEPS - 1)]


def _round() -> list[float]:
    _step(next(_numbers))  # the caches hold another contender's data
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < ROUND_SECONDS or len(marks) < 4:
        _step(next(_numbers))
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(name: str, sizes: dict[str, int], threads: int, rounds: int) -> list[list[str]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with _process() as builder:
            builds = builder.submit(contenders.prepare, name, sizes, folder).result()
        processes = {each: stack.enter_context(_process()) for each in CONTENDERS}
        started = {
            each: process.submit(_start, each, name, sizes, folder, threads).result()
            for each, process in processes.items()
        }
        for each, (_, losses) in started.items():
            np.testing.assert_allclose(losses, started["eager"][1], rtol=1e-3, err_msg=each)
        times: dict[str, list[float]] = {each: [] for each in CONTENDERS}
        for _, each in itertools.product(range(rounds), CONTENDERS):
            time.sleep(PAUSE_SECONDS)
            times[each] += processes[each].submit(_round).result()
        peaks = {each: p.submit(_peak_megabytes).result() for each, p in processes.items()}
    fastest_peer = min(np.median(times[each]) for each in CONTENDERS[1:])
    build_seconds = {
        "firebrick": f"{builds['cold']:.1f} (cached {builds['cached']:.1f})",
        "torch.compile": f"{started['torch.compile'][0]:.1f}",
    }
    rows = []
    for each in CONTENDERS:
        low, median, high = np.percentile(times[each], [25, 50, 75]) * 1e3
        speed = f"{fastest_peer * 1e3 / median:.2f}x"
        figures = [f"{median:.3g}", f"{low:.3g} to {high:.3g}", speed, f"{peaks[each]:.0f}"]
        rows.append([name, each, *figures, build_seconds.get(each, "")])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N")
    options = parser.parse_args()
    sizes = {name: int(size) for name, size in (text.split("=") for text in options.size)}
    heads = ["workload", "contender", "median ms", "quartiles", "speed", "peak MB", "build s"]
    print("|", " | ".join(heads), "|\n|" + " --- |" * len(heads))
    for name in options.workloads:
        for row in measure(name, sizes, options.threads, options.rounds):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
