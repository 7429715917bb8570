"""Reads `dynamic_shapes`, which says in torch.export's form which axes of an example are free."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.export import Dim

from firebrick.runtime import sizes
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import FreeDim, Tree

Shape = tuple[int, ...]


def free_shapes(
    dynamic_shapes: Any, trees: Mapping[str, Tree], examples: Mapping[str, Shape]
) -> tuple[list[FreeDim], list[Shape]]:
    """A call's free dimensions, and each input's shape in terms of them.

    `trees` has how each argument nests, and `examples` each input's shape, by its path.
    """
    paths, shapes = list(examples), list(examples.values())
    arguments: Tree = {"dict": list(trees.items())}
    dims = _Dims()
    for number, axes in _leaves(dynamic_shapes, arguments, ""):
        shape = list(shapes[number])
        for axis, dim in _by_axis(axes, paths[number], len(shape)).items():
            shape[axis] = dims.size(dim, shape[axis], f"axis {axis} of {paths[number]}")
        shapes[number] = tuple(shape)
    return dims.found, shapes


def size_at(dim: FreeDim, slot: int) -> int:
    return sizes.Size.of(sizes.Dim(dim["name"], dim["min"], dim["max"], slot))


def _leaves(given: Any, tree: Tree, path: str) -> Iterator[tuple[int, Any]]:
    """The number of each input that has an entry, and that entry."""
    ((kind, content),) = tree.items()
    what = f"dynamic_shapes for {path}" if path else "dynamic_shapes"
    if given is None:
        return
    if kind == "array":
        yield content, given
        return
    if kind == "constant":
        if not _is_static(given):
            raise BuildError(f"{what} must be None, as that is a constant and not a tensor.")
        return
    children: dict[Any, Any] = dict(enumerate(content) if kind in ("tuple", "list") else content)
    if kind == "record" and not isinstance(given, Mapping | tuple | list):
        given = {key: getattr(given, key) for key in children if hasattr(given, key)} or given
    if isinstance(given, tuple | list):
        if len(given) != len(children):
            raise BuildError(
                f"{what} has {len(given)} entries; it needs one for each of {list(children)}. "
                "Give None for one with no free axis."
            )
        given = dict(zip(children, given, strict=True))
    if not isinstance(given, Mapping):
        raise BuildError(
            f"{what} is {given!r}; it must be a tuple, list or dict with entries for "
            f"{list(children)}."
        )
    if unknown := [key for key in given if key not in children]:
        raise BuildError(
            f"{what} has the key {unknown[0]!r}, which is not among {list(children)}. It needs an "
            "entry for each argument, nested as the example is, such as ({0: rows},)."
        )
    for key, child in children.items():
        inner = f"{path}[{key}]" if kind in ("tuple", "list") else f"{path}.{key}" if path else key
        yield from _leaves(given.get(key), child, inner)


def _by_axis(axes: Any, path: str, rank: int) -> dict[int, Any]:
    if isinstance(axes, tuple | list) and len(axes) == rank:
        return dict(enumerate(axes))
    if not isinstance(axes, Mapping):
        raise BuildError(
            f"dynamic_shapes for {path} is {axes!r}; it must be None, a dict from axis to Dim, or "
            f"a tuple with an entry for each of its {rank} axes."
        )
    for axis in axes:
        if type(axis) is not int or not -rank <= axis < rank:
            raise BuildError(
                f"dynamic_shapes names axis {axis!r} of {path}, which has {rank} axes."
            )
        if axis < 0 and axis + rank in axes:
            raise BuildError(f"dynamic_shapes names axis {axis + rank} of {path} twice.")
    return dict(sorted((axis % rank, dim) for axis, dim in axes.items()))


def _is_static(dim: Any) -> bool:
    return dim is None or (type(dim) is type(Dim.STATIC) and dim.type == Dim.STATIC.type)


class _Dims:
    """Gives each Dim a slot, in order of first use."""

    def __init__(self) -> None:
        self.found: list[FreeDim] = []
        self._first: dict[str, tuple[int, str]] = {}  # by name: the slot, and where it was seen

    def size(self, dim: Any, example: int, where: str) -> int:
        if type(dim) is int and dim != example:
            raise BuildError(f"dynamic_shapes fixes {where} at {dim}; the example has {example}.")
        if type(dim) is int or _is_static(dim):
            return example
        if not isinstance(dim, Dim):
            raise BuildError(
                f"dynamic_shapes has {dim!r} for {where}. A brick plans its memory for the largest "
                'size, so a free axis needs a torch.export.Dim("name", max=...).'
            )
        root: Any = getattr(dim, "root", dim)
        derive = getattr(dim, "fn", lambda size: size)
        name, low, high = root.__name__, max(root.min, 1), root.max
        if type(high) is not int:
            raise BuildError(
                f"The Dim {name}, at {where}, has no max. A brick plans its memory for the largest "
                f'size, so give one, as in Dim("{name}", max={max(example, 512)}).'
            )
        if derive(low) < 0:
            raise BuildError(f"{dim.__name__}, at {where}, can be negative. Raise {name}'s min.")
        value, rest = divmod(example - derive(0), derive(1) - derive(0))
        if rest or not low <= value <= high:
            raise BuildError(
                f"The example has {example} at {where}, which is not a value of {dim.__name__} "
                f"for {name} from {low} to {high}."
            )
        own = FreeDim(name=name, min=low, max=high, example=value)
        return derive(size_at(own, self._slot(own, where))) if low < high else example

    def _slot(self, dim: FreeDim, where: str) -> int:
        slot, first = self._first.setdefault(dim["name"], (len(self.found), where))
        if slot == len(self.found):
            self.found.append(dim)
        known = self.found[slot]
        if _range(known) != _range(dim):
            raise BuildError(
                f"Two Dims are called {dim['name']}: one from {_range(known)} at {first}, and one "
                f"from {_range(dim)} at {where}. Use one Dim, or rename one."
            )
        if known != dim:
            raise BuildError(
                f"The example makes {dim['name']} {known['example']} at {first}, and "
                f"{dim['example']} at {where}. Axes that can differ need a Dim each."
            )
        return slot


def _range(dim: FreeDim) -> str:
    return f"{dim['min']} to {dim['max']}"


def with_dims(shapes: Sequence[Shape], dims: Sequence[FreeDim]) -> list[Shape]:
    """The same shapes over other ranges of their dimensions."""
    table = [size_at(dim, slot) for slot, dim in enumerate(dims)]
    return [tuple(sizes.evaluate(size, table) for size in shape) for shape in shapes]
