"""The kinds of object in which Python keeps state, and how each is read and put back."""

import array
import ctypes
import os
import pickle
import random
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import (
    FunctionType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.torch_compat import (
    BUFFERS_KEY,
    PARAMETERS_KEY,
    accumulation_hooks_of,
    gradient_hooks_of,
    no_dispatch,
    no_function_modes,
    script_attributes,
)

Contents = dict[Any, Any]

MISSING = object()
SCALARS = (bool, int, float, str, bytes, type(None))
_BUFFERS = (bytearray, array.array, ctypes.Array, ctypes._SimpleCData)
_HOOKS = {"gradient hooks": gradient_hooks_of, "accumulation hooks": accumulation_hooks_of}
HOME = re.compile(rf"\b({PARAMETERS_KEY}|{BUFFERS_KEY})\.")


@dataclass(eq=False)
class Place:
    """Something whose contents can change."""

    path: str
    # "names", "items", "autograd", or "value" for what changes without a Python assignment
    kind: str
    read: Callable[[], Contents]
    write: Callable[[Contents], None]
    mapping: Any = None  # if the contents are all of one dict
    container: Any = None  # the list, set, deque or dict, if the model can ask for its length
    scope: Any = None  # if the contents are some of one mapping: that, and their names

    def changed_keys(self, before: Contents) -> list[Any]:
        now = self.read()
        return [k for k in before | now if not _same(before.get(k, MISSING), now.get(k, MISSING))]

    def name(self, key: Any) -> str:
        return HOME.sub("", self.path_of(key))

    def path_of(self, key: Any) -> str:
        return f"{self.path}.{key}".lstrip(".") if self.kind == "names" else self.path


def value_place(path: str, get: Callable[[], Any], put: Callable[[Any], Any] | None) -> Place:
    """A place whose value is pickled, since bytes serve both to copy it and to compare it."""

    def write(contents: Contents) -> None:
        if put:
            put(pickle.loads(contents[path]))

    return Place(path, "value", lambda: {path: pickle.dumps(get())}, write)


def some_of(path: str, scope: Any, names: Iterable[str]) -> Place:
    """A place for these `names` in a module's or class's dict, apart from imported modules."""
    names = sorted(name for name in names if not isinstance(scope.get(name), ModuleType))

    def write(contents: Contents) -> None:
        for name in set(names) - contents.keys():
            scope.pop(name, None)
        scope.update(contents)

    def read() -> Contents:
        return {name: scope[name] for name in names if name in scope}

    return Place(path, "names", read, write, scope=(scope, names))


def environment_place(names: Iterable[str]) -> Place:
    def read() -> Contents:
        return {name: os.environ[name] for name in watched if name in os.environ}

    watched = sorted(names)
    return named_place("os.environ", read, os.environ.__setitem__, os.environ.__delitem__)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, SCALARS) and a == b)


def watched_place(path: str, get: Callable[[], Iterable[Any]]) -> Place:
    """A place that is watched for changes, but never restored."""
    return Place(path, "items", lambda: dict(enumerate(get())), lambda _: None)


def access_to(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and put the value of an array or a random generator."""
    if isinstance(value, np.ndarray):
        return lambda: value, partial(np.copyto, value)
    if isinstance(value, _BUFFERS):
        return lambda: bytes(memoryview(value)), partial(_put_bytes, value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return partial(value.get_state, legacy=False), value.set_state
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        return lambda: bits.state, partial(setattr, bits, "state")
    if isinstance(value, np.random.SeedSequence):
        return lambda: value.state, lambda state: value.__init__(**state)  # type: ignore[misc]
    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return partial(state_of, value), partial(_put_state, value)
    return None


def state_of(generator: torch.Generator) -> bytes:
    with no_dispatch(), no_function_modes():
        return generator.get_state().numpy().tobytes()


def _put_state(generator: torch.Generator, state: bytes) -> None:
    with no_dispatch(), no_function_modes():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _put_bytes(buffer: Any, data: bytes) -> None:
    if isinstance(buffer, bytearray | array.array):
        buffer[:] = array.array(buffer.typecode, data) if isinstance(buffer, array.array) else data  # type: ignore[assignment]
    else:
        ctypes.memmove(ctypes.addressof(buffer), data, len(data))


def items_place(path: str, items: Any) -> Place:
    def write(contents: Contents) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(contents.values())

    return Place(path, "items", lambda: dict(enumerate(items)), write, container=items)


def dict_place(path: str, mapping: Contents, container: Any = None) -> Place:
    def write(contents: Contents) -> None:
        for key in mapping.keys() - contents.keys():
            del mapping[key]
        for key, value in contents.items():
            mapping[key] = value

    return Place(path, "names", lambda: dict(dict.items(mapping)), write, mapping, container)


def named_place(
    path: str,
    read: Callable[[], Contents],
    put: Callable[[Any, Any], Any],
    delete: Callable[[Any], Any],
) -> Place:
    """A place that is restored one changed name at a time, through `put` and `delete`."""

    def write(contents: Contents) -> None:
        for key in place.changed_keys(contents):
            put(key, contents[key]) if key in contents else delete(key)

    place = Place(path, "names", read, write)
    return place


def slots_place(path: str, owner: Any, slots: Mapping[str, Any]) -> Place:
    def read() -> Contents:
        contents = {}
        for name, slot in slots.items():
            with suppress(AttributeError):  # it is not assigned yet
                contents[name] = slot.__get__(owner)
        return contents

    return named_place(
        path,
        read,
        lambda n, new: slots[n].__set__(owner, new),
        lambda n: slots[n].__delete__(owner),
    )


def class_place(kind: type) -> Place:
    def read() -> Contents:
        items = vars(kind).items()
        return {k: v for k, v in items if not k.startswith("__") or isinstance(v, FunctionType)}

    return named_place(kind.__name__, read, partial(setattr, kind), partial(delattr, kind))


def thread_place(path: str, local: threading.local) -> Place:
    """A place for a thread local. It is read by name, as its dict differs in each thread."""
    return named_place(
        path, lambda: dict(vars(local)), partial(setattr, local), partial(delattr, local)
    )


def context_place(variable: ContextVar[Any]) -> Place:
    def read() -> Contents:
        with suppress(LookupError):
            return {variable.name: variable.get()}
        return {}

    # Only the code that set a variable can unset it.
    return named_place("", read, lambda _, new: variable.set(new), lambda _: None)


def autograd_place(path: str, tensor: Tensor) -> Place:
    def read() -> Contents:
        contents: Contents = {"requires_grad": tensor.requires_grad}
        for table, hooks_of in _HOOKS.items():
            if hooks := hooks_of(tensor):
                contents |= {(table, key): hook for key, hook in hooks.items()}
        return contents

    def write(contents: Contents) -> None:
        if tensor.is_leaf:
            tensor.requires_grad_(contents["requires_grad"])
        for table, hooks_of in _HOOKS.items():
            if (hooks := hooks_of(tensor)) is not None:
                hooks.clear()
                hooks.update({key[1]: hook for key, hook in contents.items() if key[0] == table})

    return Place(path, "autograd", read, write)


def script_place(path: str, script: Any) -> Place:
    """A place for a TorchScript module's attributes, which are kept in C++."""

    def read() -> Contents:
        attributes = script_attributes(script)
        return {key: value for key, value in attributes if isinstance(value, (*SCALARS, Tensor))}

    def write(contents: Contents) -> None:
        for key, value in contents.items():
            script.setattr(key, value)

    return Place(path, "names", read, write)


def cells_place(cells: Mapping[str, Any]) -> Place:
    def read() -> Contents:
        contents = {}
        for name, cell in cells.items():
            with suppress(ValueError):  # it is not assigned yet
                contents[name] = cell.cell_contents
        return contents

    return named_place(
        "",
        read,
        lambda name, new: setattr(cells[name], "cell_contents", new),
        lambda name: delattr(cells[name], "cell_contents"),
    )
