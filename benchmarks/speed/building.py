"""What a checked build costs, each in a new process with no compile cache.

python -m benchmarks.speed.building depth      # 48 identical blocks against 6
python -m benchmarks.speed.building meta       # the builder's peak against the size of a meta model
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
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
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    sizes = f"| {blocks} x {width} | {weights / 1e6:.0f} | {peak / 1e6:.0f} "
    return sizes + f"| {sum(in_iree):.1f} | {wall:.1f} | {cpu:.1f} |"


def _cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=["depth", "meta"])
    device, rows = ("cpu", DEPTHS) if parser.parse_args().table == "depth" else ("meta", SIZES)
    print("| blocks | weights, MB | peak, MB | IREE, s | whole, s | CPU, s |")
    print("| --- " * 6 + "|")
    for row in rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as builder:
            print(builder.submit(measure, device, *row).result(), flush=True)


if __name__ == "__main__":
    main()
