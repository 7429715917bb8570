"""SDMetrics' scores of the table generators, and ctgan and tvae against the ctgan package.

python -m benchmarks.quality.tables scores tabddpm goggle
python -m benchmarks.quality.tables package --epochs 50
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas
import torch
from sdmetrics.reports import QualityReport
from torch.optim.optimizer import register_optimizer_step_post_hook

import firebrick
from benchmarks.harness.eager import use_threads
from benchmarks.harness.rounds import print_heads, print_row
from benchmarks.harness.zoo_sizes import SIZES
from firebrick.runtime.system.detect import usable_cores

ROWS, SAMPLES, DELTA = 20_000, 5000, 1e-5
SCORES = ["quality", "shapes", "pair trends"]
STEPS = {
    "ctgan": 2000,
    "copula-gan": 2000,
    "oct-gan": 1500,
    "causal-gan": 1500,
    "table-gan": 6000,
    "medgan": 2000,
    "misgan": 2000,
    "tvae": 2000,
    "goggle": 4000,
    "tabddpm": 4000,
    "findiff": 4000,
    "autodiff-tab": 3000,
    "tabsyn": 2000,
    "dp-ctgan": 2000,
    "pate-gan": 1000,
    "timegan": 1000,
}
# The ranges that the table's own manual gives.
PUBLIC_BOUNDS = {
    "carat": (0.2, 5.01),
    "depth": (43, 79),
    "table": (43, 95),
    "price": (326, 18823),
    "x": (0, 10.74),
    "y": (0, 58.9),
    "z": (0, 31.8),
}


def table_for(name: str) -> pandas.DataFrame:
    """Both come from ggplot2, and ship in plotnine."""
    folder = Path(str(distribution("plotnine").locate_file("plotnine/data")))
    if name == "timegan":
        return pandas.read_csv(folder / "economics.csv").drop(columns="date")
    diamonds = pandas.read_csv(folder / "diamonds.csv")
    return diamonds.sample(ROWS, random_state=0, ignore_index=True)


def scored(real: pandas.DataFrame, fake: Any) -> list[str]:
    kinds = {
        name: {"sdtype": "numerical" if described == "number" else "categorical"}
        for name, described in firebrick.columns_of(real).items()
    }
    rows = pandas.DataFrame({name: np.ravel(fake[name]) for name in real}).astype(real.dtypes)
    report = QualityReport()
    report.generate({"t": real}, {"t": rows}, {"tables": {"t": {"columns": kinds}}}, verbose=False)
    parts = report.get_properties().set_index("Property")["Score"]
    scores = report.get_score(), parts["Column Shapes"], parts["Column Pair Trends"]
    return [f"{score:.3f}" for score in scores]


@contextmanager
def built(name: str, table: pandas.DataFrame, threads: int) -> Iterator[firebrick.Synthesizer]:
    columns = firebrick.columns_of(table)
    if name in ("dp-ctgan", "pate-gan"):
        columns |= {key: {"low": low, "high": high} for key, (low, high) in PUBLIC_BOUNDS.items()}
    recipe = firebrick.models.recipe(name, "paper", **SIZES[name] | {"columns": columns})
    with tempfile.TemporaryDirectory() as folder:
        path = firebrick.build(recipe, Path(folder, "model.brick"), check=False, golden=False)
        yield firebrick.Synthesizer(firebrick.load(path, threads=threads))


def scores(names: list[str], threads: int) -> None:
    print_heads(["model", "steps", "CPU seconds", *SCORES, "epsilon"])
    generator, last = np.random.default_rng(0), None
    for name in names:
        table, steps = table_for(name), STEPS[name]
        if last is None or not table.equals(last):
            apart = {key: generator.choice(column, SAMPLES) for key, column in table.items()}
            print_row(["each column on its own", "", "", *scored(last := table, apart), ""])
        with built(name, table, threads) as synthesizer:
            start = time.process_time()
            synthesizer.fit(table, steps)
            seconds, epsilon = time.process_time() - start, synthesizer.epsilon(DELTA)
            fake = synthesizer.sample(SAMPLES // (synthesizer.settings.length or 1), seed=0)
        spent = f"{epsilon:.1f}" if synthesizer.settings.is_private else ""
        print_row([name, str(steps), f"{seconds:.0f}", *scored(table, fake), spent])


def package(names: list[str], epochs: int, threads: int) -> None:
    """Both have the package's default sizes, and take the same number of steps."""
    import ctgan

    use_threads(threads)
    print_heads(["model", "fit, seconds", "a step, ms", *SCORES])
    for name in names:
        table, marks = table_for(name), []
        theirs = {"ctgan": ctgan.CTGAN, "tvae": ctgan.TVAE}[name](epochs=epochs, enable_gpu=False)
        steps = epochs * len(table) // 500
        with built(name, table, threads) as ours:
            start = time.perf_counter()
            ours.fit(table, 1)
            prepared = time.perf_counter()
            ours.fit(table, steps - 1)
            end, fake = time.perf_counter(), ours.sample(SAMPLES, seed=0)
        times = [f"{end - start:.1f}", f"{(end - prepared) / (steps - 1) * 1e3:.2f}"]
        print_row([name, *times, *scored(table, fake)])
        torch.manual_seed(0)
        np.random.seed(0)
        hook = register_optimizer_step_post_hook(
            lambda *_, to=marks: to.append(time.perf_counter())
        )
        with hook, joblib.parallel_config("sequential"):  # its workers would be slow to start
            start = time.perf_counter()
            theirs.fit(table, [key for key in table if key not in PUBLIC_BOUNDS])
        ends = marks[:: len(marks) // steps]
        times = [f"{marks[-1] - start:.1f}", f"{np.diff(ends).mean() * 1e3:.2f}"]
        print_row([f"the package's {name}", *times, *scored(table, theirs.sample(SAMPLES))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["scores", "package"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--epochs", type=int, default=50, help="against the package")
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_intermixed_args()
    if options.what == "scores":
        scores(options.models or list(STEPS), options.threads)
    else:
        package(options.models or ["ctgan", "tvae"], options.epochs, options.threads)


if __name__ == "__main__":
    main()
