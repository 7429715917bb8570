"""Times a data-parallel step in Firebrick on MPI, and in torch's DistributedDataParallel on gloo.

mpirun -n 2 python -m benchmarks.speed.distributed nbeats ffn

Every rank has one thread and its own batch of the workload's size. On several machines, TMPDIR
must be a folder that they share.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from mpi4py import MPI

import firebrick
from benchmarks.harness import contenders, rounds

WORLD = MPI.COMM_WORLD
DEFAULT_WORKLOADS = ("mlp", "nbeats", "ffn", "transformer", "cnn", "lstm")


def make_steps(name: str, folder: Path) -> dict[str, Callable[[], float]]:
    """The mean of their losses over the ranks is the same."""
    batches, first = contenders.read_batches(folder), WORLD.rank % contenders.BATCHES
    ours = itertools.cycle(batches := batches[first:] + batches[:first])
    theirs = itertools.cycle([list(map(torch.from_numpy, batch)) for batch in batches])
    model = firebrick.load(folder / "model.brick", threads=1, communicator=WORLD)
    work = contenders.workload(name, {})
    shared = torch.nn.parallel.DistributedDataParallel(work.model, gradient_as_bucket_view=True)
    step = contenders.torch_step(shared, work.loss)
    return {
        "firebrick": lambda: model.train_step(*next(ours)).loss,
        "DDP on gloo": lambda: step(next(theirs)),
    }


def timed(step: Callable[[], float], count: int) -> list[float]:
    WORLD.Barrier()
    marks = [time.perf_counter()]
    for _ in range(count):
        step()
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()


def measure(name: str, folder: Path, count: int) -> list[list[str]]:
    steps = make_steps(name, folder)
    losses = [
        [WORLD.allreduce(step()) / WORLD.size for _ in range(rounds.WARM_UP_STEPS)]
        for step in steps.values()
    ]
    np.testing.assert_allclose(*losses, rtol=1e-3)
    records = {each: rounds.Record(0, []) for each in steps}
    lengths = {
        each: WORLD.bcast(max(3, round(rounds.ROUND_SECONDS / min(timed(step, 2)))))
        for each, step in steps.items()
    }
    for _, each in itertools.product(range(count), steps):
        records[each].seconds += timed(steps[each], lengths[each] + 1)[1:]
    return [[name, *row[:-1]] for row in rounds.figures(records)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=6)
    options, is_first = parser.parse_args(), WORLD.rank == 0
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as own:
        root = Path(WORLD.bcast(own))
        torch.distributed.init_process_group(
            "gloo", (root / "peers").as_uri(), rank=WORLD.rank, world_size=WORLD.size
        )
        if is_first:
            rounds.print_heads(["workload", *rounds.HEADS[:-1]])
        for name in options.workloads:
            if is_first:
                (root / name).mkdir()
                recipe = contenders.recipe_with_batches(name, {}, root / name)
                firebrick.build(recipe, root / name / "model.brick", check=False, golden=False)
            WORLD.Barrier()
            for row in measure(name, root / name, options.rounds) * is_first:
                rounds.print_row(row)
        torch.distributed.destroy_process_group()
        WORLD.Barrier()


if __name__ == "__main__":
    main()
