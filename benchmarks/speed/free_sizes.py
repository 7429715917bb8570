"""Times each workload's step with free rows and length against its own fixed-shape brick.

Both run at the workload's usual size. The free sizes are bounded at `--headroom` times that.

python -m benchmarks.speed.free_sizes transformer lstm --headroom 1
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import contenders, rounds
from benchmarks.harness.watching import in_own_process
from benchmarks.speed.training import DEFAULT_WORKLOADS
from firebrick.runtime.system.detect import usable_cores

CONTENDERS = ("fixed", "free")
WITH_LENGTH = ("transformer", "lstm")


def prepare(contender: str, name: str, headroom: int, folder: Path) -> float:
    """Writes the batches and the brick. Returns the seconds of a cold, checked build."""
    import torch

    import firebrick

    (folder := folder / contender).mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    recipe = contenders.recipe_with_batches(name, {}, folder)
    if contender == "free":
        names = ["rows", "length"] if name in WITH_LENGTH else ["rows"]
        sizes = zip(names, recipe.train.batch[0].shape, strict=False)
        free = dict(enumerate(torch.export.Dim(dim, max=headroom * n) for dim, n in sizes))
        recipe = replace(recipe, train=replace(recipe.train, dynamic_shapes=(free, free)))
    start = time.perf_counter()
    firebrick.build(recipe, folder / "model.brick")
    return time.perf_counter() - start


def make_step(contender: str, name: str, folder: Path, threads: int) -> contenders.Step:
    return contenders.make_step("firebrick", name, {}, folder / contender, threads)


def measure(name: str, headroom: int, threads: int, count: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        builds = [
            in_own_process(prepare, each, name, headroom, Path(folder)) for each in CONTENDERS
        ]
        subject = name, Path(folder), threads
        fixed, free = rounds.race(make_step, CONTENDERS, subject, count, atol=None).values()
    np.testing.assert_allclose(free.first_results, fixed.first_results, 1e-3)
    steps = [float(np.median(each.seconds)) * 1e3 for each in (fixed, free)]
    speed, cost = steps[0] / steps[1], builds[1] / builds[0]
    figures = [*(f"{x:.3g}" for x in steps), f"{speed:.2f}x", *(f"{x:.1f}" for x in builds)]
    return [name, *figures, f"{cost:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--headroom", type=int, default=2)
    options = parser.parse_args()
    builds = ["fixed build s", "free build s", "build time"]
    rounds.print_heads(["workload", "fixed ms", "free ms", "speed", *builds])
    for name in options.workloads:
        rounds.print_row(measure(name, options.headroom, options.threads, options.rounds))


if __name__ == "__main__":
    main()
