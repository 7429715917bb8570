"""Times a step of DP-SGD in Firebrick and in Opacus, with its hooks and with ghost clipping.

python -m benchmarks.speed.privacy mlp nbeats --poisson
"""

import argparse
import math
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import contenders, rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

CONTENDERS = {"firebrick": "firebrick", "eager": "Opacus", "ghost": "Opacus, ghost clipping"}
ROWS = {"mlp": 256, "nbeats": 64, "cnn": 32, "transformer": 16}
# Drawing it costs the same at any size, and so little leaves the first losses comparable.
NOISE, LIMIT, RATE = 1e-6, 1.0, 0.01
SAMPLE_RATE, SAMPLES = 1 / 16, 16


def _workload(name: str, rows: int) -> Any:
    from opacus.validators import ModuleValidator

    work = contenders.workload(name, {"rows": rows})
    return ModuleValidator.fix(work.model), work.loss, work.batch


def _samples(name: str, folder: Path, poisson: bool) -> list[list[np.ndarray]]:
    """The same for every contender."""
    data, generator = list(np.load(folder / f"{name}.npz").values()), np.random.default_rng(0)
    draws = generator.random((SAMPLES, len(data[0])))
    chosen = draws < SAMPLE_RATE if poisson else draws.argsort(1)[:, : ROWS[name]]
    return [[array[rows] for array in data] for rows in chosen]


def prepare(name: str, folder: Path, poisson: bool) -> None:
    import torch

    import firebrick

    rows = ROWS[name]
    np.savez(folder / f"{name}.npz", *_workload(name, round(rows / SAMPLE_RATE))[2])
    model, loss, batch = _workload(name, rows + poisson * math.ceil(1.5 * math.sqrt(rows)))
    privacy = firebrick.Privacy(
        noise_multiplier=NOISE,
        max_grad_norm=LIMIT,
        sample_rate=SAMPLE_RATE,
        expected_batch_size=rows,
    )
    objective = firebrick.Objective(
        loss, batch, torch.optim.SGD(model.parameters(), RATE), privacy=privacy
    )
    firebrick.build(firebrick.Recipe(model, train=objective), _brick(name, folder, poisson))


def _brick(name: str, folder: Path, poisson: bool) -> Path:
    return folder / f"{name}{'-poisson' * poisson}.brick"


def make_step(contender: str, name: str, folder: Path, poisson: bool, threads: int) -> Any:
    samples = _samples(name, folder, poisson)
    if contender == "firebrick":
        import firebrick

        brick = firebrick.load(_brick(name, folder, poisson), threads=threads)
        return lambda number: brick.train_step(*samples[number % SAMPLES]).loss

    import torch

    warnings.filterwarnings("ignore", "Full backward hook")
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    optimizer, loss_of = _opacus(name, ghost=contender == "ghost")

    def step(number: int) -> float:
        optimizer.zero_grad()
        (loss := loss_of(*map(torch.from_numpy, samples[number % SAMPLES]))).backward()
        optimizer.step()
        return loss.item()

    return step


def _opacus(name: str, *, ghost: bool) -> tuple[Any, Any]:
    import opacus
    import torch
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    model, loss, _ = _workload(name, 1)
    settings = {
        "noise_multiplier": NOISE,
        "max_grad_norm": LIMIT,
        "expected_batch_size": ROWS[name],
    }
    plain = torch.optim.SGD(model.parameters(), RATE)
    if not ghost:
        hooked = opacus.GradSampleModule(model)
        return opacus.optimizers.DPOptimizer(plain, **settings), lambda *batch: loss(hooked, *batch)
    hooked = opacus.grad_sample.GradSampleModuleFastGradientClipping(model, max_grad_norm=LIMIT)
    optimizer = opacus.optimizers.DPOptimizerFastGradientClipping(plain, **settings)

    def loss_of(x: Any, y: Any) -> Any:
        if y.is_floating_point():
            each = (hooked(x) - y).square()
        else:
            logits = hooked(x).flatten(0, -2)
            each = torch.nn.functional.cross_entropy(logits, y.flatten(), reduction="none")
        return DPTensorFastGradientClipping(hooked, optimizer, each.reshape(len(x), -1).mean(1))

    return optimizer, loss_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(ROWS))
    parser.add_argument("--poisson", action="store_true", help="samples of varying size")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--folder", type=Path, help="keep the bricks here, and use them again")
    options = parser.parse_args()
    rounds.print_heads(["workload", *rounds.HEADS])
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.workloads:
            subject = name, options.folder or Path(temporary), options.poisson
            if not _brick(*subject).exists():
                in_own_process(prepare, *subject)
            arguments = *subject, options.threads
            records = rounds.race(make_step, list(CONTENDERS), arguments, options.rounds)
            for contender, *cells in rounds.figures(records):
                rounds.print_row([name, CONTENDERS[contender], *cells])


if __name__ == "__main__":
    main()
