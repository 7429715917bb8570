"""Times each optimizer's traced update against torch's, and AdamW's against the rule of format 1.

python -m benchmarks.speed.optimizers AdamW Muon --width 128

A step has one row, so that the norm and the update are most of it.
"""

import argparse
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import firebrick
from benchmarks.harness import rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

OPTIMIZERS = "AdamW SGD RMSprop Adagrad Adadelta Adamax NAdam RAdam ASGD Rprop Adafactor Muon"
LAYERS = 8


def _batch(width: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).normal(size=(2, 1, width)).astype("f4"))


def _recipe(name: str, width: int) -> Any:
    import torch

    from benchmarks.harness.workloads import Residual, mse

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(Residual(torch.nn.Linear(width, width, bias=False)) for _ in range(LAYERS))
    )
    kind = getattr(torch.optim, name)
    fastest = [x for x in ("fused", "foreach") if x in inspect.signature(kind).parameters][:1]
    optimizer = kind(model.parameters(), lr=1e-5, **dict.fromkeys(fastest, True))
    batch = tuple(map(torch.from_numpy, _batch(width)))
    return firebrick.Recipe(model, train=firebrick.Objective(mse, batch, optimizer, 1.0))


def prepare(name: str, width: int, folder: Path) -> None:
    from firebrick.compile.iree.native import retargeted
    from firebrick.compile.targets import resolve_targets
    from firebrick.runtime.format.brick import read_brick, write_brick

    brick = read_brick(firebrick.build(_recipe(name, width), folder / "firebrick"))
    if name == "AdamW":  # described as in format 1, it gets that format's kernels
        objective: Any = brick.manifest["objectives"]["train"]
        objective["optimizer"] = "adam"
        del objective["rules"], objective["decide"], objective["gradient"]["programs"][0]["step"]
        write_brick(folder / "written", retargeted(brick, resolve_targets(["cpu"]), cache=True))


def make_step(
    contender: str, name: str, width: int, folder: Path, threads: int
) -> Callable[[int], float]:
    model: Any
    if contender == "eager":
        from benchmarks.harness.eager import EagerModel, use_threads

        use_threads(threads)
        model = EagerModel(_recipe(name, width))
    else:
        model = firebrick.load(folder / contender, threads=threads)
    batch = _batch(width)
    return lambda number: model.train_step(*batch).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizers", nargs="*", default=OPTIMIZERS.split())
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    rounds.print_heads(["optimizer", "contender", "median ms", "quartiles"])
    for name in options.optimizers:
        contenders = ["firebrick", "eager", *["written"] * (name == "AdamW")]
        with tempfile.TemporaryDirectory() as folder:
            subject = name, options.width, Path(folder)
            in_own_process(prepare, *subject)
            records = rounds.race(
                make_step, contenders, (*subject, options.threads), options.rounds
            )
        for row in rounds.figures(records):
            rounds.print_row([name, *row[:3]])


if __name__ == "__main__":
    main()
