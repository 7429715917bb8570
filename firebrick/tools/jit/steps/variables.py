"""The Python state that a training function reaches, and the variables in it that change.

A number or a tensor that the function or its caller replaces, such as `self.count`, is read from
its place on each step. Everything else has to stay the same object.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from firebrick.export.python_state.places import HOME, MISSING, SCALARS, Contents, Place
from firebrick.export.python_state.reach import is_users
from firebrick.export.python_state.snapshot import (
    Snapshot,
    contained,
    global_hooks,
    random_generators,
)
from firebrick.export.torch_compat import RNN_WEIGHT_CACHES
from firebrick.tools.jit.dependencies import Dependencies
from firebrick.tools.jit.steps.numbers import NUMBERS
from firebrick.tools.jit.steps.tape import Mismatch

# The tape follows these objects' state, so it may change from step to step.
FOLLOWED = (Optimizer, LRScheduler, GradScaler)
_MODULE_ATTRIBUTES = set(vars(nn.Module()))
# Half of a module's tables serve only its state_dict, or say more about hooks in another table.
_IDLE = {name for name in _MODULE_ATTRIBUTES if re.search("state_dict|persistent|hooks_", name)}


@dataclass(frozen=True, eq=False)
class Variable:
    place: Place
    key: Any

    @property
    def name(self) -> str:
        return self.place.name(self.key if isinstance(self.key, SCALARS) else "an item")

    @property
    def identity(self) -> tuple[Any, Any]:
        """It is the same in every snapshot."""
        place = self.place
        owner = place.container if place.mapping is None else place.mapping
        return place.path if owner is None else id(owner), _key_identity(self.key)

    def get(self) -> Any:
        place = self.place
        return (place.read() if place.mapping is None else place.mapping).get(self.key, MISSING)

    def set(self, value: Any) -> None:
        if self.place.mapping is None:
            self.place.write(self.place.read() | {self.key: value})
        else:
            self.place.mapping[self.key] = value


def can_vary(value: Any) -> bool:
    return type(value) is Tensor or (isinstance(value, NUMBERS) and not isinstance(value, bool))


def changes_in(snapshot: Snapshot) -> Iterator[tuple[Variable, Any]]:
    """Each variable that has changed, with the value that it had."""
    for place, keys in snapshot.changes().items():
        for key in keys:
            if RNN_WEIGHT_CACHES.isdisjoint((variable := Variable(place, key)).name.split(".")):
                yield variable, snapshot.contents[place].get(key, MISSING)


class Reach:
    """All that a call can reach, as it is now. `snapshot` can put it back."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self.roots = {"the function": function, **arguments}
        self.modules: dict[nn.Module, str] = {}
        self.followed: list[tuple[Any, str]] = []
        self.names: dict[int, str] = {}  # of the tensors, by id
        self._objects: set[int] = set()
        self.generators = [torch.default_generator]
        roots = self.roots | global_hooks() | random_generators()
        self.snapshot = Snapshot(roots, walk=self._walk)

    def of_type(self, kind: Any) -> list[Any]:
        return [each for each, _ in self.followed if isinstance(each, kind)]

    def variables(self) -> Iterator[tuple[Variable, Any]]:
        for place, contents in self.snapshot.contents.items():
            if place.kind in ("names", "items"):
                yield from ((Variable(place, key), value) for key, value in contents.items())

    def holds(self, value: Any) -> bool:
        return id(value) in self._objects

    def behind_the_tape(self) -> Snapshot:
        """The state of the schedulers and the scalers, which `snapshot` leaves out."""

        def walk(path: str, value: Any) -> Iterator[tuple[str, Any]]:
            if isinstance(value, LRScheduler | GradScaler):
                yield path, vars(value)
            elif not isinstance(value, Optimizer) and not self.holds(value):
                yield from _contained(path, value, values=False)

        return Snapshot({"": tuple(self.of_type(LRScheduler | GradScaler))}, walk=walk)

    def _walk(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        self._objects.add(id(value))
        if isinstance(value, nn.Module):
            self.modules[value] = path
        elif isinstance(value, Tensor):
            self.names[id(value)] = HOME.sub("", path)
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
            return
        elif isinstance(value, FOLLOWED):
            self.followed.append((value, path))
            if isinstance(value, LRScheduler):
                yield f"{path}.optimizer", value.optimizer
            return
        yield from _contained(path, value, values=False)


class Guard:
    """Watches what the code that ran could read, apart from the `varying` variables."""

    def __init__(self, reach: Reach, dependencies: Dependencies, varying: set[Any]) -> None:
        self._varying, self._ran = varying, dependencies.code()
        self._names = dependencies.users_attributes()
        self._saves = any("state_dict" in code.co_names for code in self._ran)
        self._idle: set[int] = set()
        self._whole: dict[Place, Place] = {}  # by the part of it that is watched
        places = dependencies.places(nn.ModuleList(reach.modules))
        flags = (x for place, x in reach.snapshot.contents.items() if place.kind == "autograd")
        roots = reach.roots | global_hooks() | {"a global": tuple(map(self._narrowed, places))}
        roots["a hook"] = tuple(hook for each in flags for hook in each.values())
        self._snapshot = Snapshot(roots, values=True, walk=self._walk)

    def check(self, varying: set[Hashable]) -> None:
        """Raises Mismatch after a change, and adds to `varying` what the next trace can follow."""
        names = []
        for variable, old in changes_in(self._snapshot):
            variable = replace(variable, place=self._whole.get(variable.place, variable.place))
            if can_vary(old) and can_vary(variable.get()):
                varying.add(variable.identity)
            names.append(variable.name or "the function")
        if names:
            raise Mismatch(names[0])

    def _walk(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, (*FOLLOWED, torch.Generator)) or id(value) in self._idle:
            return
        if isinstance(value, FunctionType) and is_users(value) and value.__code__ not in self._ran:
            return
        if isinstance(value, nn.Module) and not self._saves:
            self._idle.update(id(table) for name, table in vars(value).items() if name in _IDLE)
        for inner, part in _contained(path, value, values=True):
            yield inner, self._narrowed(part, value) if isinstance(part, Place) else part

    def _narrowed(self, place: Place, owner: Any = None) -> Place:
        own = Variable(place, None).identity[0]
        left_out = {key for holder, key in self._varying if holder == own}
        if some := self._attributes_read(place, owner) or (left_out and place.scope):
            scope, names = some[0], [name for name in some[1] if name not in left_out]
            read = partial(_named, scope, names)
            narrow = Place(place.path, place.kind, read, place.write, scope=(scope, names))
        elif left_out:
            narrow = Place(place.path, place.kind, partial(_without, place, left_out), place.write)
        else:
            return place
        self._whole[narrow] = place
        return narrow

    def _attributes_read(self, place: Place, owner: Any) -> Any:
        """The object's dict and the names that matter in it, or None if all of them do.

        A trainer also holds its logs and its data, which the step never looks at.
        """
        kind = type(owner)
        if not self._names or place.mapping is None or isinstance(owner, dict | FunctionType):
            return None
        if not is_users(kind) or place.mapping is not vars(owner):
            return None
        names = self._names | _MODULE_ATTRIBUTES
        if isinstance(owner, nn.Module) and names.issuperset(place.mapping):
            return None  # a whole dict is quicker to watch
        return place.mapping, sorted(names.intersection(dir(kind)) | (names & place.mapping.keys()))


def _named(scope: Any, names: list[str]) -> Contents:
    return {name: scope[name] for name in names if name in scope}


def _without(place: Place, left_out: set[Any]) -> Contents:
    return {k: v for k, v in place.read().items() if _key_identity(k) not in left_out}


def _key_identity(key: Any) -> Any:
    return key if isinstance(key, SCALARS) else id(key)


def _contained(path: str, value: Any, *, values: bool) -> Iterator[tuple[str, Any]]:
    yield from contained(path, value, values=values)
    if type(value).__module__.startswith("firebrick.tools.jit"):
        yield path, vars(value).get("__wrapped__")
