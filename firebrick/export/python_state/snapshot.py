"""What a model keeps in Python and not in its tensors: attributes, closures, globals, generators.

A trace freezes all of it. A snapshot tells when it has changed, and can put it back.
"""

import copy
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from firebrick.export.python_state.glance import Glance
from firebrick.export.python_state.outside import is_outside
from firebrick.export.python_state.places import SCALARS, Contents, Place, value_place
from firebrick.export.python_state.reach import parts_of, places_in
from firebrick.export.torch_compat import global_module_hooks

# Unless values are watched, anything longer is taken for a data set that happens to be in reach.
_MOST_ITEMS = 100_000

Walk = Callable[[str, Any], Iterable[tuple[str, Any]]]


class Snapshot:
    """The contents of every place that can be reached from `roots`. A root may itself be a place.

    With `values`, it also watches the values of loose tensors. That is for compiled code that stays
    in use while the model changes, as under `jit`. `walk` replaces `contained`, to choose what is
    entered, and then the caller sees to the tensors.
    """

    def __init__(
        self, roots: Mapping[str, Any], *, values: bool = False, walk: Walk | None = None
    ) -> None:
        self._walk = walk or partial(contained, values=values)
        self._watches_tensors = values and not walk
        self.contents: dict[Place, Contents] = {}
        self._values, self._seen, self._own = values, dict[int, Any](), set[int]()
        self.loose: list[Tensor] = []  # tensors that are not a root's parameters or buffers
        self.reaches_outside = False  # to state that cannot be restored, such as an iterator
        self._add(roots, [])

    def again(self, roots: Mapping[str, Any]) -> "Snapshot":
        """A new snapshot of the present state, with more roots. This one stays as it is."""
        new = copy.copy(self)
        new.update(roots)
        return new

    def update(self, roots: Mapping[str, Any]) -> None:
        """Records the present state, and adds `roots`. Only what has changed is walked."""
        # A shallow copy of this snapshot may share the old containers.
        self.contents, self._seen = dict(self.contents), dict(self._seen)
        self.loose = list(self.loose)
        self._add(roots, [item for place in self._suspects() for item in self._read(place)])

    def changes(self) -> dict[Place, list[Any]]:
        return {p: keys for p in self._suspects() if (keys := p.changed_keys(self.contents[p]))}

    def restore(self) -> dict[Place, Contents]:
        """Writes the recorded contents back, and returns the contents that it overwrote."""
        overwritten = {place: place.read() for place in self.changes()}
        for place in overwritten:
            place.write(self.contents[place])
        return overwritten

    def _add(self, roots: Mapping[str, Any], found: list[tuple[str, Any]]) -> None:
        for model in (root for root in roots.values() if isinstance(root, nn.Module)):
            self._own = self._own.union(map(id, (*model.parameters(), *model.buffers())))
        pending = deque([*roots.items(), *found])
        while pending:
            path, value = pending.popleft()
            if not isinstance(value, SCALARS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._enter(path, value)
        self._glance = Glance(self.contents)

    def _suspects(self) -> list[Place]:
        places = self._glance.others if self._glance.sees_no_change() else self.contents
        return [place for place in places if self._is_suspect(place)]

    def _is_suspect(self, place: Place) -> bool:
        before, now = self.contents[place], place.read() if place.mapping is None else place.mapping
        return bool(before or len(now)) and not _identical(now, before)

    def _read(self, place: Place) -> list[tuple[str, Any]]:
        """Records a place's contents, and returns the objects in it that have not been seen."""
        self.contents[place] = contents = place.read()
        return [
            (place.path_of(key), item)
            for key, item in (contents.items() if place.kind != "value" else ())
            if not isinstance(item, SCALARS) and id(item) not in self._seen
        ]

    def _enter(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Place):
            yield from self._read(value)
            return
        if not self._values and is_data_set(value):
            return
        self.reaches_outside |= is_outside(value)
        if isinstance(value, Tensor) and id(value) not in self._own:
            self.loose.append(value)
            if self._watches_tensors:
                self._read(value_place(path, lambda: Tensor.numpy(value, force=True), None))
        for inner, part in self._walk(path, value):
            yield from self._read(part) if isinstance(part, Place) else [(inner, part)]


def contained(path: str, value: Any, *, values: bool) -> Iterator[tuple[str, Any]]:
    """The places in an object, and the objects that it refers to, each with its path."""
    if isinstance(value, nn.Module):
        yield from ((f"{path}.{k}".lstrip("."), child) for k, child in value.named_children())
    yield from ((path, place) for place in places_in(path, value, values=values))
    yield from ((path, part) for part in parts_of(value))


def random_generators() -> dict[str, Any]:
    return {"random": random._inst, "numpy.random": np.random.mtrand._rand}


def global_hooks() -> dict[str, Any]:
    """The tables of the hooks that torch runs for every module, as a root for a snapshot."""
    return {"the global hooks": global_module_hooks()}


def is_data_set(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > _MOST_ITEMS
    return isinstance(value, dict | list | tuple | set | deque) and len(value) > _MOST_ITEMS


def _identical(a: Contents, b: Contents) -> bool:
    return list(dict.keys(a)) == list(b) and all(map(operator.is_, dict.values(a), b.values()))
