"""Times a jitted training step against a brick's, and the example scripts against eager torch.

python -m benchmarks.speed.own_loop
python -m benchmarks.speed.own_loop nbeats gpt --threads 1

The contenders alternate in one process. A gap is the largest relative difference from eager's loss:
in a script's first 20 steps, and in its mean over each tenth of the run. "All" includes compiling.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import firebrick
from benchmarks.harness import contenders, rounds
from benchmarks.harness.scripts import SCRIPTS, run_script
from benchmarks.harness.workloads import WORKLOADS
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.model import Model
from firebrick.runtime.system.detect import usable_cores

ROUND_SECONDS, FIRST_STEPS = 0.15, 20


def against_brick(name: str, sizes: dict[str, int], threads: int, count: int) -> list[str]:
    batches = [contenders.workload(name, sizes, seed).batch for seed in range(contenders.BATCHES)]
    arrays = [[tensor.numpy() for tensor in batch] for batch in batches]
    ours, theirs = (contenders.workload(name, sizes) for _ in range(2))
    step = firebrick.jit(contenders.torch_step(ours.model, ours.loss), threads=threads)
    brick = Model(compile_recipe(contenders.recipe_of(theirs), ["cpu"]), threads)
    steps: dict[str, Callable[[int], Any]] = {
        "jit": lambda number: step(batches[number % len(batches)]),
        "brick": lambda number: brick.train_step(*arrays[number % len(arrays)]).loss,
    }
    start = time.perf_counter()
    first = [steps["jit"](0)]
    compiling = time.perf_counter() - start
    first += map(steps["jit"], (1, 2))
    np.testing.assert_allclose(first, list(map(steps["brick"], range(3))), 1e-3)
    seconds: dict[str, list[float]] = {each: [] for each in steps}
    for _ in range(count):
        for each, run in steps.items():
            seconds[each] += rounds.timed(run, ROUND_SECONDS)
    assert not step.stats.reasons, step.stats
    jit, own = (float(np.median(each)) * 1e3 for each in seconds.values())
    least = min(seconds["jit"]) / min(seconds["brick"])
    return [
        name,
        f"{jit:.3g}",
        f"{own:.3g}",
        f"{jit / own:.2f}",
        f"{least:.2f}",
        f"{compiling:.1f}",
    ]


def against_eager(name: str) -> list[str]:
    eager, ours = (run_script(name, jitted=jitted) for jitted in (False, True))
    assert not ours.step.stats.reasons, ours.step.stats
    losses = [np.array(run.losses) for run in (ours, eager)]
    first = np.abs(losses[0][:FIRST_STEPS] / losses[1][:FIRST_STEPS] - 1).max()
    curves = [np.array([part.mean(0) for part in np.array_split(each, 10)]) for each in losses]
    gaps = [f"{first:.1e}", f"{np.abs(curves[0] / curves[1] - 1).max():.1e}"]
    fast, slow = (float(np.median(run.seconds)) * 1e3 for run in (ours, eager))
    times = [f"{fast:.3g}", f"{slow:.3g}", f"{slow / fast:.1f}x"]
    totals = [f"{sum(run.seconds):.1f}" for run in (ours, eager)]
    return [name, str(len(ours.losses)), *times, *totals, *gaps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=("nbeats", "transformer", "cnn", *SCRIPTS))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N")
    options = parser.parse_args()
    if unknown := set(options.names) - {*WORKLOADS, *SCRIPTS}:
        parser.error(f"{min(unknown)} is none of {[*WORKLOADS, *SCRIPTS]}")
    sizes = {name: int(size) for name, size in (text.split("=") for text in options.size)}
    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)  # as Firebrick does; they would only slow torch down
    if names := [name for name in options.names if name in WORKLOADS]:
        rounds.print_heads(["workload", "jit ms", "brick ms", "ratio", "of minima", "first call s"])
        for name in names:
            rounds.print_row(against_brick(name, sizes, options.threads, options.rounds))
        print()
    if names := [name for name in options.names if name in SCRIPTS]:
        heads = ["script", "steps", "jit ms", "eager ms", "speed", "jit s, all", "eager s, all"]
        rounds.print_heads([*heads, "gap at first", "gap of curve"])
        for name in names:
            rounds.print_row(against_eager(name))


if __name__ == "__main__":
    main()
