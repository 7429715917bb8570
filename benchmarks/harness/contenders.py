"""The ways to take a training step. Each runs in its own process, so torch is imported late."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

BATCHES = 8
COMPILE_BACKENDS = {"torch.compile": "inductor", "backend": "firebrick"}
Step = Callable[[int], float]
"""Trains on the batch with that number, and returns the loss."""


def workload(name: str, sizes: dict[str, int], seed: int = 0) -> Any:
    import torch

    from benchmarks.harness.workloads import WORKLOADS

    if not (build := WORKLOADS.get(name)):
        from benchmarks.harness.published import PUBLISHED

        build = PUBLISHED[name]
    torch.manual_seed(seed)
    return build(**sizes)


def _optimizer(model: Any) -> Any:
    import torch

    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01, fused=True)


def write_batches(name: str, sizes: dict[str, int], folder: Path) -> None:
    for number in range(BATCHES):
        np.savez(folder / f"{number}.npz", *workload(name, sizes, number).batch)


def read_batches(folder: Path) -> list[list[np.ndarray]]:
    return [list(np.load(folder / f"{number}.npz").values()) for number in range(BATCHES)]


def recipe_with_batches(name: str, sizes: dict[str, int], folder: Path) -> Any:
    """The batches are written to the folder."""
    write_batches(name, sizes, folder)
    return recipe_of(workload(name, sizes))


def recipe_of(work: Any) -> Any:
    import firebrick

    objective = firebrick.Objective(work.loss, work.batch, _optimizer(work.model), clip_norm=1.0)
    return firebrick.Recipe(work.model, train=objective)


def prepare(name: str, sizes: dict[str, int], folder: Path) -> dict[str, float]:
    """Write the batches and the brick. Returns the seconds of a cold and of a repeated build."""
    import firebrick

    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    recipe, seconds = recipe_with_batches(name, sizes, folder), {}
    for kind in ("cold", "cached"):
        start = time.perf_counter()
        firebrick.build(recipe, folder / "model.brick")
        seconds[kind] = time.perf_counter() - start
    return seconds


def make_step(contender: str, name: str, sizes: dict[str, int], folder: Path, threads: int) -> Step:
    if contender == "firebrick":
        import firebrick

        model, arrays = (
            firebrick.load(folder / "model.brick", threads=threads),
            read_batches(folder),
        )
        return lambda number: model.train_step(*arrays[number % BATCHES]).loss
    if contender == "jax":
        from benchmarks.harness import in_jax

        return in_jax.make_step(workload(name, sizes), read_batches(folder))

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["XDG_CACHE_HOME"] = str(folder / contender)
    import torch

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # as Firebrick does; they would only slow torch down
    work = workload(name, sizes)
    backend = COMPILE_BACKENDS.get(contender)
    loss_of = torch.compile(work.loss, backend=backend) if backend else work.loss
    step = torch_step(work.model, loss_of)
    batches = [list(map(torch.from_numpy, batch)) for batch in read_batches(folder)]
    return lambda number: step(batches[number % BATCHES])


def torch_step(model: Any, loss_of: Callable[..., Any]) -> Callable[[Any], float]:
    """Trains on a batch, and returns the loss."""
    import torch

    optimizer, parameters = _optimizer(model), list(model.parameters())

    def step(batch: Any) -> float:
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item()

    return step
