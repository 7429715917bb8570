"""Rules of the source's layout that import-linter cannot hold."""

import ast
from pathlib import Path

import firebrick

PACKAGE = Path(firebrick.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_own(node):
    """Whether an attribute is read from self, cls or super()."""
    return ast.unparse(node.value) in ("self", "cls", "super()")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def reaches(sources):
    """Each use of a private name that another of these modules defines."""
    trees = {name: ast.parse(text) for name, text in sources.items()}
    defined = {name: set(filter(is_private, defined_in(tree))) for name, tree in trees.items()}
    anywhere = set().union(*defined.values()) - {"_fields", "_replace"}  # public in any named tuple
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("firebrick"):
                yield from (f"{name}: {x.name}" for x in node.names if is_private(x.name))
            elif (
                isinstance(node, ast.Attribute)
                and node.attr in anywhere - defined[name]
                and not is_own(node)
                and not ast.unparse(node).startswith(("aten.", "np.", "torch."))
            ):
                yield f"{name}: {ast.unparse(node)}"


def test_no_module_reaches_into_anothers_private_names():
    sources = {
        str(path.relative_to(PACKAGE)): path.read_text(encoding="utf-8")
        for path in PACKAGE.rglob("*.py")
    }
    assert len(sources) > 100
    assert list(reaches(sources)) == []


def test_a_reach_is_found():
    owner = "class A:\n  def f(self, other):\n    self._kept = other._kept"
    sources = {"owner": owner, "reader": "a._kept", "importer": "from firebrick.a import _b"}
    assert list(reaches(sources)) == ["reader: a._kept", "importer: _b"]
