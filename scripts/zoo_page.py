"""The table of all models in docs/models/zoo.md, from the rows of scripts/zoo_runs.py."""

import re

import torch

import firebrick
from tests.support.zoo import CASES, PLANNED

START, END = "<!-- written by scripts/zoo_runs.py -->", "<!-- end of the table -->"
HEADS = ["model", "paper", "parameters", "verified", "timed size", "ms", "speed"]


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


def verdict(row):
    if "verified" not in row:
        return "not run"
    failed = ", ".join(test.removeprefix("test_").replace("_", " ") for test in row["failed"])
    return ("yes" if row["verified"] else "**no**") + (f"; **fails** {failed}" if failed else "")


def measured(row):
    if not (sized := row.get("sized")):
        timing = ["", "", ""]
    elif "eager_ms" not in sized:
        timing = [count(sized["parameters"]), "", "**fails** its build"]
    else:
        milliseconds = float(f"{sized['firebrick_ms']:.3g}")
        speed = sized["eager_ms"] / sized["firebrick_ms"]
        timing = [count(sized["parameters"]), f"{milliseconds:g}", f"{speed:.2f}x"]
    return [verdict(row), *timing]


def table(rows):
    names, lines = firebrick.models.names(), [HEADS, ["---"] * len(HEADS)]
    for name in names:
        lines.append([f"`{name}`", *described(name), *measured(rows.get(name, {}))])
        for case in CASES:
            if case.startswith(f"{name}/"):
                lines.append([case.replace("/", ", "), "", "", *measured(rows.get(case, {}))])
    missing = [name for name in PLANNED.split() if name not in names]
    lines += [[f"`{name}`", "", "", "missing", "", "", ""] for name in missing]
    return "\n".join(re.sub(" +", " ", f"| {' | '.join(cells)} |") for cells in lines)


def write_table(page, rows):
    before, rest = page.read_text().split(START)
    _, after = rest.split(END)
    page.write_text(f"{before}{START}\n\n{table(rows)}\n\n{END}{after}")
