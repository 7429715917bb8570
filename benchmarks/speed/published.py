"""Times a training step of published architectures, against torch at its best.

python -m benchmarks.speed.published distilbert resnet18 --size rows=16
python -m benchmarks.speed.published --bf16  # torch then runs under autocast

torch runs eagerly, eagerly in channels_last, and under torch.compile, which gets channels_last too.
Compiled code is kept in each one's usual cache, so only the first run waits for it.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import contenders, rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

TEXT_MODELS = ("distilbert", "gpt2")
MODELS = (*TEXT_MODELS, "vit_small", "resnet18", "resnet50", "mobilenet_v2", "convnext_tiny")
CONTENDERS = ("firebrick", "eager", "channels_last", "torch.compile")
TOLERANCES = {False: 2e-3, True: 3e-2}  # by whether the step is in bfloat16


def prepare(name: str, sizes: dict[str, int], folder: Path, bf16: bool) -> None:
    import firebrick

    recipe = contenders.recipe_with_batches(name, sizes, folder)
    recipe = replace(recipe, precision="bf16" if bf16 else None)
    firebrick.build(recipe, folder / "model.brick", check=False, golden=False)


def make_step(
    contender: str, name: str, sizes: dict[str, int], folder: Path, bf16: bool, threads: int
) -> contenders.Step:
    if contender == "firebrick":
        return contenders.make_step(contender, name, sizes, folder, threads)
    import torch

    from benchmarks.harness.eager import use_threads

    use_threads(threads)
    work = contenders.workload(name, sizes)
    layout = torch.contiguous_format if contender == "eager" else torch.channels_last
    batches = [
        [x.to(memory_format=layout) if x.ndim == 4 else x for x in map(torch.from_numpy, batch)]
        for batch in contenders.read_batches(folder)
    ]
    loss_of = torch.compile(work.loss) if contender == "torch.compile" else work.loss
    loss_of = torch.autocast("cpu", torch.bfloat16, enabled=bf16)(loss_of)
    step = contenders.torch_step(work.model.to(memory_format=layout), loss_of)
    return lambda number: step(batches[number % len(batches)])


def require_same_losses(records: dict[str, rounds.Record], tolerance: float) -> None:
    """Compares the losses before and after one update.

    Adam's first step follows the sign of each gradient, however small, so after it torch's own
    contenders can differ by a percent. Firebrick has to be near one of them.
    """
    before, after = ({x: each.first_results[n] for x, each in records.items()} for n in (0, 1))
    np.testing.assert_allclose([*before.values()], before["eager"], tolerance, err_msg=str(before))
    ours = after.pop("firebrick")
    nearest = min(after.values(), key=lambda loss: abs(loss - ours))
    np.testing.assert_allclose(ours, nearest, tolerance, err_msg=str(after))


def measure(name: str, options: argparse.Namespace) -> float:
    """Prints the model's rows, and returns Firebrick's speed."""
    sizes = {key: int(size) for key, size in (text.split("=") for text in options.size)}
    racing = [each for each in CONTENDERS if each != "channels_last" or name not in TEXT_MODELS]
    with tempfile.TemporaryDirectory() as folder:
        subject = name, sizes, Path(folder), options.bf16
        in_own_process(prepare, *subject)
        arguments = *subject, options.threads
        records = rounds.race(make_step, racing, arguments, options.rounds, atol=None)
    for row in rounds.figures(records):
        rounds.print_row([name, *row])
    if not sizes.get("dropout"):
        require_same_losses(records, TOLERANCES[options.bf16])
    return rounds.speed(records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    rounds.print_heads(["model", *rounds.HEADS])
    speeds = [measure(name, options) for name in options.models]
    print(f"\nGeometric mean: {statistics.geometric_mean(speeds):.2f}x")


if __name__ == "__main__":
    main()
