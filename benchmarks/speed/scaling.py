"""How time grows: from a new process to its first prediction, and with ten times the work.

python -m benchmarks.speed.scaling
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import firebrick
from benchmarks.harness.rounds import print_heads, print_row
from benchmarks.harness.workloads import WORKLOADS, Workload

ROUNDS, ROUND_SECONDS = 7, 0.2
FIRST_PREDICTION = (
    "import sys, numpy, firebrick; firebrick.load(sys.argv[1]).predict(numpy.ones((32, 64), 'f'))"
)
GROWTH = [
    ("mlp", "rows", 32),
    ("nbeats", "rows", 64),
    ("ffn", "rows", 128),
    ("ffn", "layers", 3),
    ("transformer", "rows", 4),
    ("cnn", "rows", 8),
    ("lstm", "rows", 32),
]


def _build(work: Workload, path: Path, *, predicts: bool = False) -> Path:
    optimizer = torch.optim.AdamW(work.model.parameters())
    objective = firebrick.Objective(work.loss, work.batch, optimizer, clip_norm=1.0)
    recipe = firebrick.Recipe(work.model, work.batch[:1] if predicts else None, objective)
    return firebrick.build(recipe, path, check=False, golden=False)


def _medians(calls: list[Callable[[], object]]) -> list[float]:
    """They take turns."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, seconds, strict=True):
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                times.append(time.perf_counter() - start)
    return list(map(statistics.median, seconds))


def _step(work: Workload, path: Path) -> Callable[[], object]:
    model, batch = firebrick.load(_build(work, path)), [x.numpy() for x in work.batch]
    model.train_step(*batch)
    return lambda: model.train_step(*batch)


def start(folder: Path) -> None:
    path = _build(WORKLOADS["mlp"](), folder / "small.brick", predicts=True)
    commands = [[sys.executable, "-c", code, path] for code in (FIRST_PREDICTION, "import numpy")]
    ours, bare = _medians([lambda c=each: subprocess.run(c, check=True) for each in commands])
    print(f"A first prediction takes {ours:.2f} s, of which Python and numpy take {bare:.2f} s.\n")


def growth(folder: Path) -> None:
    print_heads(["workload", "grows", "from ms", "to ms", "ratio"])
    for name, size, count in GROWTH:
        works = [WORKLOADS[name](**{size: each}) for each in (count, 10 * count)]
        small, large = _medians([_step(w, folder / f"{n}.brick") for n, w in enumerate(works)])
        times = f"{small * 1e3:.3g}", f"{large * 1e3:.4g}", f"{large / small:.1f}"
        print_row([name, f"{size}, {count} to {10 * count}", *times])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        start(Path(name))
        growth(Path(name))
