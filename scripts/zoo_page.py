"""The tables in docs/models/zoo.md, from the rows of scripts/zoo_results.jsonl."""

import re
from functools import partial
from unittest import mock

import torch

import firebrick
from benchmarks.harness.compiled_scan import replace_scan
from firebrick.models.base import call
from tests.support.zoo import CASES, PLANNED

START, END = "<!-- written by scripts/zoo_runs.py -->", "<!-- end of the table -->"
HEADS = ["model", "paper", "parameters", "verified", "timed size", "ms", "against eager"]
SCAN_HEADS = ["model", "ms", "eager", "torch.compile", "against eager's loop"]
SCAN_HEADS += ["against torch.compile"]
SCANS = "#models-with-a-scan"


def paper_of(model_class):
    """Its arXiv number or DOI, or else the authors and year that start the docstring."""
    text = " ".join(model_class.__doc__.split())
    found = re.search(r"arXiv:\d+\.\d+|doi:\S*\w", text) or re.match(r".*?\b(19|20)\d\d\b", text)
    return found[0]


def count(parameters):
    size, unit = (1e9, "B") if parameters >= 1e9 else (1e6, "M")
    return f"{parameters / size:.3g}{unit}"


def described(name):
    model_class = type(firebrick.models.recipe(name).model)
    with torch.device("meta"):
        model = model_class(model_class.presets["paper"])
    return [paper_of(model_class), count(sum(p.numel() for p in model.parameters()))]


def trains_with_a_scan(name):
    recipe, spy = firebrick.models.recipe(name), mock.Mock(wraps=firebrick.scan)
    with replace_scan(spy):
        for key, objective in recipe.objectives.items():
            call(partial(objective.loss, recipe.model), recipe.model.example_batch_for(key))
    return spy.called


def verdict(row):
    if "verified" not in row:
        return "not run"
    failed = ", ".join(test.removeprefix("test_").replace("_", " ") for test in row["failed"])
    return ("yes" if row["verified"] else "**no**") + (f"; **fails** {failed}" if failed else "")


def digits(milliseconds):
    return f"{float(f'{milliseconds:.3g}'):g}"


def measured(row, has_scan):
    if not (sized := row.get("sized")):
        timing = ["", "", ""]
    elif "eager_ms" not in sized:
        timing = [count(sized["parameters"]), "", "**fails** its build"]
    elif has_scan and "compared_ms" in row:
        timing = [count(sized["parameters"]), "", f"[below]({SCANS})"]
    else:
        speed = f"{sized['eager_ms'] / sized['firebrick_ms']:.2f}x"
        speed += f", [over a Python loop]({SCANS})" if has_scan else ""
        timing = [count(sized["parameters"]), digits(sized["firebrick_ms"]), speed]
    return [verdict(row), *timing]


def compared(times):
    """A peer's time is text where it has none, and says why."""
    own, peers = times["firebrick"], [times["eager"], times["torch.compile"]]
    cells = [each if isinstance(each, str) else digits(each) for each in (own, *peers)]
    return cells + ["" if isinstance(each, str) else f"{each / own:.2f}x" for each in peers]


def all_models(rows, with_scans):
    names, lines = firebrick.models.names(), []
    for name in names:
        has_scan = name in with_scans
        lines.append([f"`{name}`", *described(name), *measured(rows.get(name, {}), has_scan)])
        for case in CASES:
            if case.startswith(f"{name}/"):
                cells = measured(rows.get(case, {}), has_scan)
                lines.append([case.replace("/", ", "), "", "", *cells])
    missing = [name for name in PLANNED.split() if name not in names]
    return table(HEADS, lines + [[f"`{name}`", "", "", "missing", "", "", ""] for name in missing])


def scan_models(rows, with_scans):
    timed = [name for name in with_scans if "compared_ms" in rows.get(name, {})]
    text = table(SCAN_HEADS, [[f"`{n}`", *compared(rows[n]["compared_ms"])] for n in timed])
    others = ", ".join(f"`{name}`" for name in with_scans if name not in timed)
    return f"{text}\n\nNot timed against torch.compile: {others}." if others else text


def table(heads, lines):
    lines = [heads, ["---"] * len(heads), *lines]
    return "\n".join(re.sub(" +", " ", f"| {' | '.join(cells)} |") for cells in lines)


def write_tables(page, rows):
    with_scans = list(filter(trains_with_a_scan, firebrick.models.names()))
    first, *rest = page.read_text().split(START)
    tables = all_models(rows, with_scans), scan_models(rows, with_scans)
    parts = [
        f"\n\n{new}\n\n{END}{old.split(END)[1]}" for new, old in zip(tables, rest, strict=True)
    ]
    page.write_text(START.join([first, *parts]))
