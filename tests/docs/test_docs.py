"""Pages that stand alone run, and what any page points to exists."""

import re

import pytest

from firebrick.export.decompositions import table
from tests.support.cli import ROOT
from tests.support.pages import FENCE, PAGES

# A changelog may name what has since moved.
CURRENT = [page for page in PAGES if page.name != "CHANGELOG.md"]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/reference/api.md",
        "docs/reference/average.md",
        pytest.param("docs/reference/optimizers.md", marks=pytest.mark.slow),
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


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """Each link within the repository, as its file and its anchor."""
    for target in re.findall(r"\]\((?!http)([^)]+)\)", re.sub(r"`[^`]*`", "code", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def named(pattern):
    found = [(page, name) for page in CURRENT for name in re.findall(pattern, page.read_text())]
    assert found
    return found


def test_links_lead_to_files_and_headings():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken, "\n".join(broken)


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(index.parent.rglob("*.md")) - {path for path, _ in links(index)} <= {index}


def test_named_paths_exist():
    """A path starts at the repository's root, or at any folder of the package."""
    package = ROOT / "firebrick"
    folders = [ROOT, package, *(path.parent for path in package.rglob("__init__.py"))]
    starts = {folder.name for folder in folders[1:]}
    starts |= {"benchmarks", "docs", "examples", "scripts", "tests"}
    # A file of source or of text, or a folder that ends in a slash.
    path = r"(?<![\w/.~-])((?:\w+/)+(?:[\w-]+\.(?:py|md|sh|jsonl)\b|(?![\w{*.-])))"
    missing = [
        f"{page.name}: {name}"
        for page, name in named(path)
        if (name.split("/")[0] in starts or name.endswith(".py"))
        and not any((folder / name).exists() for folder in [page.parent, *folders])
    ]
    assert not missing, "\n".join(missing)


def test_named_modules_can_be_run():
    missing = []
    for page, module in named(
        r"python -m ((?:benchmarks|firebrick|scripts|tests)\b[\w.]*\w|firebrick)"
    ):
        path = ROOT.joinpath(*module.split("."))
        script = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
        if not script.exists() or '"__main__"' not in script.read_text():
            missing.append(f"{page.name}: {module}")
    assert not missing, "\n".join(missing)


def test_named_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {name for _, name in named(r"(?m)(?:^|`)make ([\w-]+)(?:`|$| +#)")} <= set(targets)
