"""Runs models through the invariant suite, times them, and writes the zoo's tables from the runs.

python -m scripts.zoo_runs resnet tft/covariates    # the suite, at `tiny`
python -m scripts.zoo_runs --sized resnet           # a checked build and the timing, at a real size
python -m scripts.zoo_runs --unrun --page docs/models/zoo.md
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import firebrick
from benchmarks.harness.eager import EagerModel, use_threads
from benchmarks.harness.zoo_sizes import SIZES, sized_recipe
from scripts.zoo_page import write_tables
from tests.support.zoo import CASES, call

SCRIPTS = Path(__file__).parent

VERIFY = "test_verify_passes"
ROUNDS = 4
ROUND_SECONDS = 0.05


def step_milliseconds(recipe, brick):
    """Medians of the CPU time that one step of every objective takes, in alternating rounds."""
    batches = {name: recipe.model.example_batch_for(name) for name in recipe.objectives}
    sides = {
        "firebrick": firebrick.load(brick, threads=1, lossy=False),
        "eager": EagerModel(recipe),
    }
    seconds = {side: [] for side in sides}

    def step(side):
        for name, batch in batches.items():
            call(sides[side].objectives[name].train_step, batch)
        return time.process_time()

    for side in sides:
        step(side)
    for side in list(sides) * ROUNDS:
        marks = [time.process_time()]
        while marks[-1] - marks[0] < ROUND_SECONDS:
            marks.append(step(side))
        seconds[side] += np.diff(marks).tolist()
    return {f"{side}_ms": float(f"{np.median(each) * 1e3:.4g}") for side, each in seconds.items()}


def append(results, row):
    with results.open("a") as file:
        print(json.dumps(row), file=file)
    print("", json.dumps(row), flush=True)


def run_sized(case, results):
    """True if the brick equals eager."""
    recipe = sized_recipe(case)
    sized = {"parameters": sum(p.numel() for p in recipe.model.parameters())}
    with tempfile.TemporaryDirectory() as folder:
        try:
            brick = firebrick.build(recipe, Path(folder, "model.brick"), golden=False)
        except firebrick.BuildError as error:
            print(error)
        else:
            sized |= step_milliseconds(recipe, brick)
    append(results, {"case": case, "sized": sized})
    return "eager_ms" in sized


class Recorder:
    """A pytest plugin. It appends a case's row as soon as the suite is done with that case."""

    def __init__(self, cases, results):
        self.cases, self.results = cases, results
        self.waiting, self.failed = {}, {case: [] for case in cases}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        for case in self.cases:
            self.waiting[case] = [item for item in items if item.callspec.params["built"] == case]
        items[:] = [item for case in self.cases for item in self.waiting[case]]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self):
        torch.manual_seed(0)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report, case = (yield), item.callspec.params["built"]
        if report.failed:
            self.failed[case].append(item.originalname)
        is_over = report.when == "call" or (report.when == "setup" and not report.passed)
        if is_over and item is self.waiting[case][-1]:
            failed = self.failed[case]
            append(self.results, {"case": case, "verified": VERIFY not in failed, "failed": failed})
        return report


def read_rows(results):
    """Each case's rows as one, in which later runs override earlier ones."""
    lines = results.read_text().splitlines() if results.exists() else []
    rows = {}
    for row in map(json.loads, lines):
        rows[row["case"]] = rows.get(row["case"], {}) | row
    return {case: rows[case] for case in CASES if case in rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cases", nargs="*", help="models' names, or the variants in tests/support/zoo.py"
    )
    parser.add_argument(
        "--sized", action="store_true", help="as in benchmarks/harness/zoo_sizes.py"
    )
    parser.add_argument("--unrun", action="store_true", help="add the cases that have no row")
    parser.add_argument("--results", type=Path, default=SCRIPTS / "zoo_results.jsonl")
    parser.add_argument("--page", type=Path, help="rewrite the tables there, and drop old rows")
    options, status = parser.parse_args(), 0
    known = [case for case in CASES if case in SIZES or not options.sized]
    if unknown := [case for case in options.cases if case not in known]:
        parser.error(f"there is no case {', '.join(unknown)}; there are {', '.join(known)}")
    rows, mark = read_rows(options.results), "sized" if options.sized else "verified"
    unrun = [case for case in known if options.unrun and mark not in rows.get(case, {})]
    cases = list(dict.fromkeys(options.cases + unrun))
    use_threads(1)
    if options.sized:
        status = [run_sized(case, options.results) for case in cases].count(False)
    elif cases:
        # Without conftest.py, builds keep to the user's compile cache, so a second run is short.
        flags = ["-q", "-s", "-m", "", "--noconftest", "--tb=short", "--durations=6"]
        plugins = [Recorder(cases, options.results)]
        status = pytest.main(
            [*flags, str(SCRIPTS.parent / "tests" / "models" / "test_zoo.py")], plugins
        )
    if options.page:
        rows = read_rows(options.results)
        options.results.write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
        write_tables(options.page, rows)
    return status


if __name__ == "__main__":
    sys.exit(main())
