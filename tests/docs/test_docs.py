"""The README's and the guide's code runs."""

import re
from pathlib import Path

import pytest

from firebrick.export.decompositions import table

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide/guide.md",
        "docs/reference/average.md",
        "docs/reference/privacy.md",
        "docs/reference/precision.md",
        "docs/reference/quantization.md",
    ],
)
def test_a_pages_code_trains_and_saves(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "_USERS", {})
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, names)
    assert names["firebrick"].load("tuned.brick").step_count > 0


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "code", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
