"""Memory against time, with each model in a process whose memory is read from outside.

python -m benchmarks.memory.ladder rungs     # every rung of the ladder, beside eager torch
python -m benchmarks.memory.ladder paging    # paged against unpaged, at width 2048
python -m benchmarks.memory.ladder billion   # a billion parameters; needs 25 GB of disk
python -m benchmarks.memory.ladder gpt2      # fine-tuning with and without a limit
python -m benchmarks.memory.ladder clones
python -m benchmarks.memory.ladder moments   # the loss with rounded moments
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import firebrick
from benchmarks.harness.rounds import print_heads, print_row
from benchmarks.harness.watching import Watched, in_own_process
from firebrick.runtime.system.detect import usable_cores

Options = Mapping[str, Any]
LADDER: dict[str, Options] = {
    "no rungs": {},
    "recompute": {"rungs": ["recompute"]},
    "micro-batch": {"rungs": ["micro-batch"]},
    "bf16-moments": {"rungs": ["bf16-moments"]},
    "int8-moments": {"rungs": ["int8-moments"]},
    "recompute + micro-batch + int8-moments": {
        "rungs": ["recompute", "micro-batch", "int8-moments"]
    },
    "page": {"rungs": ["page"]},
    "recompute + page": {"rungs": ["recompute", "page"]},
    "optimizer in backward, two-pass": {"optimizer_in_backward": "two-pass"},
    "optimizer in backward, one-pass": {"optimizer_in_backward": "one-pass"},
}
HEADS = ["contender", "peak MB", "less Python's", "planned MB", "seconds", "last loss"]

_models: list[firebrick.Model] = []


def _with_torch(function: str, *arguments: Any) -> Any:
    return getattr(import_module("benchmarks.harness.memory_models"), function)(*arguments)


def _load(path: Path, options: Options) -> None:
    warnings.filterwarnings("ignore", "The .* rung keeps")
    _models.append(firebrick.load(path, spill_dir=path.parent, **options))


def _call(name: str, batch: Any) -> tuple[float, float]:
    """The loss, if there is one, and the seconds."""
    call, start = getattr(_models[-1], name), time.perf_counter()
    result = call(**batch) if isinstance(batch, dict) else call(*batch)
    return getattr(result, "loss", np.nan), time.perf_counter() - start


def _plan() -> tuple[list[str], int]:
    return _models[-1].memory.rungs, _models[-1].memory.planned_peak


def compare(
    path: Path,
    contenders: Mapping[str, Options],
    batches: Sequence[Any],
    call: str = "train_step",
    eager: tuple[int, int, int] | None = None,
) -> dict[str, list[float]]:
    """They take each batch in turn. Prints a row for each, and returns their losses."""
    with ExitStack() as stack:
        processes = {name: stack.enter_context(Watched()) for name in contenders}
        steps = {name: partial(each.call, _call, call) for name, each in processes.items()}
        for each in processes.values():
            each.call(exec, "import firebrick")
        own = {name: each.resident() for name, each in processes.items()}
        for name, options in contenders.items():
            processes[name].call(_load, path, options)
        if eager:
            processes["eager"] = torch = stack.enter_context(Watched())
            torch.call(exec, "import benchmarks.harness.memory_models")
            own["eager"] = torch.resident()
            torch.call(_with_torch, "start_eager", eager, usable_cores())
            steps["eager"] = partial(torch.call, _with_torch, "eager_step")
        results = np.array([[step(batch) for step in steps.values()] for batch in batches])
        losses, seconds = results.transpose(2, 1, 0)
        for (name, process), loss, times in zip(processes.items(), losses, seconds, strict=True):
            rungs, planned = process.call(_plan) if name in contenders else ([], np.nan)
            taken = f" ({' + '.join(rungs)})" if "memory_limit" in contenders.get(name, ()) else ""
            sizes = process.peak(), process.peak() - own[name], planned
            cells = [f"{size / 1e6:.0f}" for size in sizes]
            cells += [f"{statistics.median(times[1:]):.3g}", f"{loss[-1]:.5f}"]
            print_row([name + taken, *(cell.replace("nan", "") for cell in cells)])
    return dict(zip(processes, losses.tolist(), strict=True))


def _random_tokens(vocabulary: int, count: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocabulary, size=(count, *shape))


def _english() -> str:
    """The language reference, as it ships with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _windows(tokens: np.ndarray, count: int, rows: int, length: int) -> np.ndarray:
    """Batches of (tokens, the tokens that follow them)."""
    starts = np.random.default_rng(0).integers(len(tokens) - length, size=(count, 1, rows, 1))
    return tokens[starts + np.arange(2)[:, None, None] + np.arange(length)].astype(np.int64)


def _build(path: Path, *arguments: Any) -> None:
    with Watched() as builder:
        start = time.perf_counter()
        count = builder.call(_with_torch, "build_transformer", path, *arguments)
        seconds, peak = time.perf_counter() - start, builder.peak()
    print(f"{count / 1e6:.1f}M parameters, built in {seconds:.0f} s and {peak / 1e6:.0f} MB.\n")
    print_heads(HEADS)


def rungs(path: Path, check: bool) -> None:
    _build(path, sizes := (384, 12, 8000), (8, 128), "cpu", check)
    compare(path, LADDER, _random_tokens(8000, 6, 2, 8, 128), eager=sizes)


def paging(path: Path, check: bool) -> None:
    _build(path, (2048, 2, 32_000), (1, 1024), "meta", check)
    contenders = {"no rungs": {}, "1 GB": {"memory_limit": "1GB"}}
    compare(path, contenders, _random_tokens(32_000, 4, 2, 1, 1024))


def billion(path: Path, check: bool) -> None:
    _build(path, (2048, 19, 32_000), (1, 1024), "meta", check)
    batches = _random_tokens(32_000, 1, 2, 1, 1024).repeat(2, 0)
    compare(path, {"predict in 512 MB": {"memory_limit": "512MB"}}, batches[:, :1], "predict")
    compare(path, {"train in 1 GB": {"memory_limit": "1GB"}}, batches)


def gpt2(path: Path, check: bool) -> None:
    in_own_process(_with_torch, "build_gpt2", path, 256, check)
    tokens = in_own_process(_with_torch, "gpt2_tokens", _english()[:100_000])
    batches = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
        for ids, _ in _windows(tokens, 8, 1, 256)
    ]
    print_heads(HEADS)
    contenders = {"no limit": {}, "800 MB": {"memory_limit": "800MB"}}
    unlimited, limited = compare(path, contenders, batches).values()
    print(f"\nThe largest difference in a loss is {np.abs(np.subtract(unlimited, limited)).max()}.")


def _clone(count: int) -> float:
    start = time.perf_counter()
    _models.extend([_models[0].clone() for _ in range(count)])
    return (time.perf_counter() - start) / count


def clones(path: Path, _: bool) -> None:
    in_own_process(_with_torch, "build_layers", path, 1024, 96)
    batch = [np.ones((8, 1024), np.float32)]
    with Watched() as process:
        process.call(_load, path, {})
        process.call(_call, "train_step", batch)
        sizes = [process.resident()]
        seconds = process.call(_clone, 100)
        sizes.append(process.resident())
        process.call(_call, "train_step", batch)
        cloning, training = np.diff([*sizes, process.resident()]) / 1e6
    print(f"100 clones of {path.stat().st_size / 1e6:.0f} MB add {cloning:.1f} MB,", end=" ")
    print(f"in {seconds * 1e3:.2f} ms each. Training one's head adds {training:.1f} MB.")


def moments(path: Path, check: bool) -> None:
    _build(path, (128, 2, 256), (8, 64), "cpu", check)
    batches = _windows(np.frombuffer(_english().encode(), np.uint8), 2000, 8, 64)
    names = ("no rungs", "bf16-moments", "int8-moments")
    losses = compare(path, {name: LADDER[name] for name in names}, batches)
    print(
        "\nMean of the last 200:", {n: f"{np.mean(each[-200:]):.4f}" for n, each in losses.items()}
    )


def main() -> None:
    tables = {each.__name__: each for each in (rungs, paging, billion, gpt2, clones, moments)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--no-check", dest="check", action="store_false", help="a quicker build")
    parser.add_argument("--folder", help="for the brick and the spill file; not one in memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        tables[options.table](Path(folder, "model.brick"), options.check)


if __name__ == "__main__":
    main()
