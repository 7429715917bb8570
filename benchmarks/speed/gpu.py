"""Times training steps and decoding on a GPU, against eager and torch.compile in a CUDA graph.

python -m benchmarks.speed.gpu build/gpu-kit --build     # needs the build extra, and no GPU
python -m benchmarks.speed.gpu build/gpu-kit mlp nbeats  # needs a GPU, and a torch that can use it

Nobody uses TF32. Each model has a process for its contenders, which alternate in short rounds.
The processes warm up side by side, since torch.compile takes most of the time, and then are timed
one at a time.
"""

import argparse
import gzip
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil

import firebrick
from benchmarks.harness import on_gpu, rounds
from benchmarks.harness.on_gpu import COMPILED, EAGER, WORK
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

OURS = "firebrick"
PROCESS_BYTES = 6 << 30
ROUNDS, ROUND_SECONDS, WARM_UP_STEPS = 5, 0.2, 5

_steps: dict[str, on_gpu.Step] = {}


def build(name: str, kit: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.brick")
        firebrick.build(WORK[name].recipe(), path, ["cuda"], check=False, golden=False)
        with path.open("rb") as source, gzip.open(kit / f"{name}.brick.gz", "wb") as target:
            shutil.copyfileobj(source, target)


def warm_up(name: str, kit: Path, folder: Path, peers: Sequence[str], device: str) -> list[str]:
    """Makes the contenders ready. Returns what went wrong with any, which is then not timed."""
    work, path, problems = WORK[name], folder / f"{name}.brick", []
    with gzip.open(kit / f"{name}.brick.gz") as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
    on_gpu.use_float32()
    expected = None
    for each in (*peers, OURS):
        try:
            step = (
                work.ours(on_gpu.loaded(work, path)) if each == OURS else work.theirs(each, device)
            )
            # After Adam's first step, which follows each gradient's sign, rounding grows quickly.
            results = np.array([step(number) for number in range(WARM_UP_STEPS)][:2])
            expected = results if expected is None else expected
            np.testing.assert_allclose(results, expected, 0, work.tolerance * abs(expected).max())
            _steps[each] = step
        except Exception as error:
            problems.append(f"{name}, {each}: {type(error).__name__}: {str(error)[:1500]}")
    return problems


def race(count: int) -> list[list[str]]:
    records = {each: rounds.Record(0, []) for each in _steps}
    for _ in range(count):
        for each, step in _steps.items():
            records[each].seconds += rounds.timed(step, ROUND_SECONDS)
    return [row[:-1] for row in rounds.figures(records)] if records.keys() - {OURS} else []


def measure(names: Sequence[str], options: argparse.Namespace, deadline: float) -> list[str]:
    """Prints the rows of these models, and returns the problems."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spawning = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(spawning.Pool(1)) for name in names}
        arguments = options.kit, folder, options.peers, options.torch_device
        warming = {
            x: process.apply_async(warm_up, (x, *arguments)) for x, process in processes.items()
        }
        problems = []
        for name, result in warming.items():
            result.wait(max(0, deadline - time.monotonic()))
            problems += result.get() if result.ready() else [f"{name} was not ready in time"]
            if not result.ready():
                processes.pop(name).terminate()
        for name, process in processes.items():
            for row in process.apply(race, (options.rounds,)):
                rounds.print_row([name, *row])
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("models", nargs="*", default=list(WORK))
    parser.add_argument("--build", action="store_true")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--peers", nargs="+", choices=[EAGER, COMPILED], default=[EAGER, COMPILED])
    parser.add_argument("--torch-device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=450, help="for all to warm up")
    options = parser.parse_intermixed_args()
    if options.build:
        options.kit.mkdir(parents=True, exist_ok=True)
        for name in options.models:
            in_own_process(build, name, options.kit)
        return
    # A pool's workers may not start processes, as torch.compile otherwise would.
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    at_once = max(1, min(usable_cores(), psutil.virtual_memory().available // PROCESS_BYTES))
    deadline, problems = time.monotonic() + options.seconds, []
    rounds.print_heads(["model", *rounds.HEADS[:-1]])
    for first in range(0, len(options.models), at_once):
        problems += measure(options.models[first : first + at_once], options, deadline)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
