"""Refuses a call that changes its arguments. A brick has copies, so the change would be lost."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from firebrick.export.recorder import current_tracer
from firebrick.export.tracing import view_base, written_arguments
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import Tree

_ADVICE = (
    "A brick never changes its arguments, so the caller would not see that. Work on a copy, as in "
    "{copy}, and return it if the caller needs it; or keep it in a buffer, and call a Method."
)


@contextmanager
def unwritten(leaves: Mapping[str, Any]) -> Iterator[None]:
    """Within a trace, none of these tensors may be written to."""
    tracer = current_tracer()
    nodes = {name: tracer.node_of(x) for name, x in leaves.items() if isinstance(x, Tensor)}
    names = {view_base(node): name for name, node in nodes.items() if node}
    yield
    for node in tracer.graph.nodes:
        for name in filter(None, map(names.get, map(view_base, written_arguments(node)))):
            advice = _ADVICE.format(copy=f"{name} = {name}.clone()")
            raise UnsupportedError(
                f"The call changes its argument {name} in place. {advice}\n"
                f"  at {node.meta['origin']}"
            )


def require_same(tree: Tree, before: Any, after: Any, path: str) -> None:
    """`after` is what the call has made of a copy of `before`. It may take keys out of a dict."""
    ((kind, content),) = tree.items()
    children: Sequence[Any] = ()
    if kind in ("array", "constant"):
        is_same = before is after or (kind == "constant" and _is_equal(before, after))
    elif type(before) is not type(after):
        is_same = False
    elif isinstance(before, tuple | list):
        trees = [child for _, child in content] if kind == "namedtuple" else content
        is_same = len(before) == len(after)
        pairs = enumerate(zip(trees, before, after, strict=False))
        children = [(*each, f"{path}[{number}]") for number, each in pairs]
    else:
        old, new = (
            each if isinstance(each, Mapping) else {key: getattr(each, key) for key, _ in content}
            for each in (before, after)
        )
        is_same = new.keys() <= old.keys()
        children = [(t, old[key], new[key], f"{path}.{key}") for key, t in content if key in new]
    if not is_same:
        advice = _ADVICE.format(copy="batch = dict(batch)")
        raise UnsupportedError(f"The call changes {path}, among its arguments. {advice}")
    for child in children:
        require_same(*child)


def _is_equal(before: Any, after: Any) -> bool:
    return type(before) is type(after) and bool(before == after)
