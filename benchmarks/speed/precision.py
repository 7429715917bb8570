"""Mixed precision against the float32 brick, and against eager torch under autocast.

python -m benchmarks.speed.precision ffn transformer
python -m benchmarks.speed.precision ffn --target x86-64-v3  # the code for a CPU without bfloat16
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import contenders, rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.system.detect import usable_cores

PRECISIONS = {"float32": None, "bf16": "bf16", "fp16": "fp16"}


def prepare(name: str, sizes: dict[str, int], folder: Path, target: str) -> None:
    import firebrick

    recipe = contenders.recipe_with_batches(name, sizes, folder)
    for label, precision in PRECISIONS.items():
        # The race compares the losses.
        built = replace(recipe, precision=precision)
        firebrick.build(built, folder / label, [target], check=False, golden=False)


def make_step(label: str, name: str, sizes: dict[str, int], folder: Path, threads: int) -> Any:
    batches = contenders.read_batches(folder)
    if label in PRECISIONS:
        import firebrick

        model = firebrick.load(folder / label, threads=threads)
        return lambda number: model.train_step(*batches[number % len(batches)]).loss
    import torch

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    work = contenders.workload(name, sizes)
    step = contenders.torch_step(work.model, torch.autocast("cpu", torch.bfloat16)(work.loss))
    return lambda number: step(map(torch.from_numpy, batches[number % len(batches)]))


def scratch_size(path: Path) -> int:
    (program,) = read_brick(path).manifest["objectives"]["train"]["gradient"]["programs"]
    return program["schedule"]["scratch_size"]


def measure(subject: tuple[str, dict[str, int], Path], threads: int, count: int) -> None:
    (name, _, folder), labels = subject, [*PRECISIONS, "eager"]
    records = rounds.race(make_step, labels, (*subject, threads), count, atol=0.02)
    plain = np.median(records["float32"].seconds), scratch_size(folder / "float32")
    for label, times, quartiles, *_ in rounds.figures(records):
        speed = f"{plain[0] / np.median(records[label].seconds):.2f}x"
        size = scratch_size(folder / label) if label in PRECISIONS else 0
        kept = f"{size / 1e6:.1f} ({size / plain[1]:.0%})" if size else ""
        rounds.print_row(
            [name, label.replace("eager", "eager bf16"), times, quartiles, speed, kept]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["ffn"])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N")
    options = parser.parse_args()
    sizes = {name: int(size) for name, size in (text.split("=") for text in options.size)}
    rounds.print_heads(["workload", *rounds.HEADS[:3], "against float32", "activations MB"])
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            in_own_process(prepare, name, sizes, Path(folder), options.target)
            measure((name, sizes, Path(folder)), options.threads, options.rounds)


if __name__ == "__main__":
    main()
