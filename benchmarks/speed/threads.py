"""A training step's predicted speed-up on many threads, and a check on this machine's own.

python -m benchmarks.speed.threads [WORKLOAD ...]
"""

import statistics
import sys
import time
from typing import Any

from benchmarks.harness import contenders
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.model import Model
from firebrick.runtime.system.detect import default_threads
from firebrick.tools.cli import predictions
from firebrick.tools.profiling import Profiler
from firebrick.tools.scaling import predict

SECONDS, ROUNDS, TOP = 10, 5, 10


def measured_speed_up(brick: Any, batch: list[Any], threads: int) -> float:
    """One thread and `threads` take turns."""

    def seconds(model: Model) -> float:
        start = time.perf_counter()
        model.train_step(*batch)
        return time.perf_counter() - start

    with Model(brick, 1, rungs=[]) as one, Model(brick, threads, rungs=[]) as many:
        ratios = [seconds(one) / seconds(many) for _ in range(2 + ROUNDS)]
    return statistics.median(ratios[-ROUNDS:])


def show(name: str, threads: int) -> None:
    work = contenders.workload(name, {})
    brick = compile_recipe(contenders.recipe_of(work), ["cpu"])
    batch, profiler = [each.numpy() for each in work.batch], Profiler(brick, threads)
    (program,) = brick.manifest["objectives"]["train"]["gradient"]["programs"]
    timeline = profiler.timeline(lambda model: model.train_step(*batch), program, SECONDS)
    machine = profiler.overheads(), profiler.peak.traffic
    print(f"{name}\n{predictions.text(predictions.report(timeline, *machine), TOP)}")
    predicted = timeline.seconds / predict(timeline, threads, *machine).seconds
    measured = measured_speed_up(brick, batch, threads)
    print(f"On {threads} threads: {predicted:.2f}x predicted, {measured:.2f}x measured.\n")


if __name__ == "__main__":
    for workload in sys.argv[1:] or ("distilbert", "resnet50"):
        show(workload, default_threads())
