"""What a checked build costs, each in a new process that starts with no compile cache.

python -m benchmarks.speed.building depth      # 48 identical blocks against 6
python -m benchmarks.speed.building meta       # the builder's peak against the size of a meta model
python -m benchmarks.speed.building bert       # BERT-base for training, and the same build again
"""

import argparse
import filecmp
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import firebrick
from benchmarks.harness.workloads import CausalAttention, feed_forward
from firebrick.compile.iree import compiler

# Width, blocks, vocabulary and tokens.
DEPTHS = [(128, 6, 1000, 128), (128, 48, 1000, 128)]
SIZES = [(64, 2, 1000, 128), (768, 11, 32_000, 256), (2048, 19, 32_000, 1024)]
BERT = "google-bert/bert-base-uncased"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), CausalAttention(width, width // 64))
        self.think = nn.Sequential(nn.LayerNorm(width), *feed_forward(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(x)
        return x + self.think(x)


def next_token_loss(model: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


def measure(device: str, width: int, blocks: int, vocabulary: int, length: int) -> str:
    torch.manual_seed(0)
    with torch.device(device):
        table, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        head.weight = table.weight
        layers = (Block(width) for _ in range(blocks))
        model = nn.Sequential(table, *layers, nn.LayerNorm(width), head)
    tokens, targets = torch.randint(vocabulary, (2, 1, length))
    optimizer = torch.optim.AdamW(model.parameters())
    objective = firebrick.Objective(next_token_loss, (tokens, targets), optimizer, clip_norm=1.0)
    recipe, build = firebrick.Recipe(model, (tokens,), objective), firebrick.build
    compile_module, in_iree = compiler.compile_module, []

    def timed(*args: Any, **kwargs: Any) -> bytes:
        start, code = time.perf_counter(), compile_module(*args, **kwargs)
        in_iree.append(time.perf_counter() - start)
        return code

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(compiler, "compile_module", timed),
    ):
        wall, cpu = time.perf_counter(), _cpu_seconds()
        build(recipe, Path(folder) / "model.brick", cache=False)
        wall, cpu = time.perf_counter() - wall, _cpu_seconds() - cpu
    weights = sum(parameter.nbytes for parameter in model.parameters())
    sizes = f"| {blocks} x {width} | {weights / 1e6:.0f} | {_peak() / 1e6:.0f} "
    return sizes + f"| {sum(in_iree):.1f} | {wall:.1f} | {cpu:.1f} |"


def measure_bert(folder: Path, name: str) -> tuple[float, float]:
    """The seconds of the build, and the whole process's peak resident size over the weights."""
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT).train()
    tokens, mask = torch.randint(1000, 30_000, (8, 128)), torch.ones(8, 128, dtype=torch.int64)
    mask[1, 100:] = 0
    batch = tokens, mask, torch.randint(2, (8,))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    objective = firebrick.Objective(classification_loss, batch, optimizer, clip_norm=1.0)
    recipe, build = firebrick.Recipe(model, train=objective), firebrick.build
    os.environ["XDG_CACHE_HOME"] = str(folder)  # only now, since transformers' cache is there too
    start = time.perf_counter()
    build(recipe, folder / name)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return time.perf_counter() - start, _peak() / weights


def classification_loss(model: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def bert_table() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cold, peak = _in_new_process(measure_bert, folder, "cold.brick")
        again, _ = _in_new_process(measure_bert, folder, "again.brick")
        is_same = filecmp.cmp(folder / "cold.brick", folder / "again.brick", shallow=False)
    print("| cold, s | again, s | again over cold | peak over weights | the same brick |")
    print("| --- " * 5 + "|")
    print(f"| {cold:.1f} | {again:.1f} | {again / cold:.0%} | {peak:.1f} | {is_same} |")


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as builder:
        return builder.submit(function, *arguments).result()


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=["depth", "meta", "bert"])
    if (table := parser.parse_args().table) == "bert":
        bert_table()
        return
    device, rows = ("cpu", DEPTHS) if table == "depth" else ("meta", SIZES)
    print("| blocks | weights, MB | peak, MB | IREE, s | whole, s | CPU, s |")
    print("| --- " * 6 + "|")
    for row in rows:
        print(_in_new_process(measure, device, *row), flush=True)


if __name__ == "__main__":
    main()
