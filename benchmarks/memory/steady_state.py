"""Shows whether 10,000 steps of the mlp grow the process.

python -m benchmarks.memory.steady_state
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.harness import contenders

STEPS = 10_000


def usage() -> dict[str, int]:
    process = psutil.Process()
    return {
        "resident bytes": process.memory_info().rss,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        with ProcessPoolExecutor(1) as builder:
            builder.submit(contenders.prepare, "mlp", {}, Path(name)).result()
        step = contenders.make_step("firebrick", "mlp", {}, Path(name), threads=2)
        for number in range(100):
            step(number)
        usage()  # psutil's own first call allocates
        before = usage()
        for number in range(STEPS):
            step(number)
        for what, after in usage().items():
            print(f"{what}: {before[what]} before, {after - before[what]:+} after {STEPS} steps")


if __name__ == "__main__":
    main()
