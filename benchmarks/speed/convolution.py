"""Times 3x3 convolutions and a diffusion model's residual block against eager torch.

python -m benchmarks.speed.convolution --threads 2

Both take and return torch's usual layout, at batch 1 unless told otherwise, in alternating rounds.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import firebrick
from firebrick.runtime.system.detect import usable_cores

ROUND_SECONDS = 0.1
PAUSE_SECONDS = 0.1  # lets the last contender's spinning threads go to sleep
TIME_WIDTH = 1280


class ResidualBlock(nn.Module):
    """As in the U-Net of latent diffusion (Rombach et al., 2022)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)
            )
            for _ in range(2)
        )
        self.time = nn.Linear(TIME_WIDTH, channels)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return x + self.second(self.first(x) + self.time(F.silu(time))[..., None, None])


def _round(call: Callable[[], object]) -> list[float]:
    time.sleep(PAUSE_SECONDS)
    times: list[float] = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


@torch.no_grad()
def measure(
    name: str, module: nn.Module, inputs: tuple[Tensor, ...], threads: int, rounds: int
) -> float:
    """Prints a row of the table, and returns Firebrick's speed as a multiple of eager's."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.brick")
        firebrick.build(firebrick.Recipe(module.eval(), inputs), path, check=False, golden=False)
        model, arrays = firebrick.load(path, threads=threads), [x.numpy() for x in inputs]
        calls = (lambda: model.predict(*arrays), lambda: module(*inputs))
        torch.testing.assert_close(torch.from_numpy(calls[0]()), calls[1](), rtol=1e-4, atol=1e-4)
        times = [[_round(call) for call in calls] for _ in range(rounds)]
    ours, eager = (statistics.median(itertools.chain(*each)) for each in zip(*times, strict=True))
    print(f"| {name} | {ours * 1e3:.3g} | {eager * 1e3:.3g} | {eager / ours:.2f}x |", flush=True)
    return eager / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--channels", type=int, nargs="+", default=[64, 128, 256, 512, 1280])
    parser.add_argument("--sides", type=int, nargs="+", default=[8, 16, 32, 64])
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print("| work | firebrick ms | eager ms | speed |\n|" + " --- |" * 4)
    speeds = []
    for channels, side in itertools.product(options.channels, options.sides):
        module = nn.Conv2d(channels, channels, 3, padding=1)
        x, name = torch.randn(options.batch, channels, side, side), f"{channels} at side {side}"
        speeds.append(measure(name, module, (x,), options.threads, options.rounds))
    print(f"| geometric mean | | | {statistics.geometric_mean(speeds):.2f}x |")
    inputs = torch.randn(options.batch, 320, 32, 32), torch.randn(options.batch, TIME_WIDTH)
    name = "residual block, 320 at side 32"
    measure(name, ResidualBlock(320), inputs, options.threads, 3 * options.rounds)


if __name__ == "__main__":
    main()
