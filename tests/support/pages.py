"""The manual's pages, and their code blocks."""

import re

from tests.support.cli import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language="python"):
    """The code in that language, of a page under docs/ that is named as in "guide/fine-tune"."""
    return [code for kind, code in fences(page) if kind == language]


def fences(page):
    """Every block's language and code, in order."""
    (path,) = (ROOT / "docs").rglob(f"{page}.md")
    return FENCE.findall(path.read_text())
