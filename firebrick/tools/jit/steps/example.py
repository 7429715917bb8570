"""One call of a jitted function, which can be made again with other leaves."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from firebrick.export.python_state.places import SCALARS
from firebrick.tools.jit.steps.structure import is_batch, unflatten
from firebrick.tools.jit.steps.variables import Reach


@dataclass
class Example:
    function: Callable[..., Any]
    leaves: list[Any]
    structure: Hashable

    def run(self, leaves: list[Any] | None = None) -> Any:
        args, kwargs = unflatten(self.structure, iter(self.leaves if leaves is None else leaves))
        return self.function(*args, **kwargs)

    def reach(self) -> Reach:
        objects = (x for x in self.leaves if not is_batch(x) and not isinstance(x, SCALARS))
        return Reach(self.function, {"an argument": tuple(objects)})

    def copied_leaves(self) -> list[Any]:
        return [leaf.clone() if is_batch(leaf) else leaf for leaf in self.leaves]
