"""Build and verify an N-BEATS brick, then train it on real data in a process without torch."""

import argparse
import subprocess
import sys
from pathlib import Path

import firebrick

# Eight days of half hours give the next six hours.
OPTIONS = {"lookback": 384, "horizon": 12, "blocks": 9, "width": 256, "batch_size": 64}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for what it writes")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    brick = folder / "nbeats.brick"

    print(f"1. Building {brick}", flush=True)
    recipe = firebrick.models.recipe("nbeats", "paper", **OPTIONS)
    firebrick.build(recipe, brick)

    print("2. Verifying it against eager torch", flush=True)
    report = firebrick.verify(brick, recipe)
    print(report.summary())
    if not report.ok:
        return 1

    print("3. Training it in a new process", flush=True)
    script = Path(__file__).with_name("train.py")
    return subprocess.run([sys.executable, "-u", script, folder], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
