"""The kinds of object in which Python keeps state, and how each is read and put back."""

import array
import ctypes
import dis
import functools
import gc
import os
import pickle
import random
import re
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from firebrick.export.origins import is_model_code, is_user_code

Contents = dict[Any, Any]
_Names = tuple[set[str], ...]

MISSING = object()
SCALARS = (bool, int, float, str, bytes, type(None))
_LIBRARIES = {"torch", "firebrick", "numpy", *sys.stdlib_module_names}
# The parts of those libraries whose objects hold a model's settings, and not their own workings.
_HOLDERS = ("types", "argparse", "collections", "configparser", "torch.distributions")
# What a call takes from outside the model comes through these modules' functions.
_OUTSIDE = {"time", "timeit", "datetime", "os", "uuid"}
_BUFFERS = (bytearray, array.array, ctypes.Array, ctypes._SimpleCData)
_VIEWS = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_HOME = re.compile(r"\b_(parameters|buffers)\.")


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

    def changed_keys(self, before: Contents) -> list[Any]:
        now = self.read()
        return [k for k in before | now if not _same(before.get(k, MISSING), now.get(k, MISSING))]

    def name(self, key: Any) -> str:
        return _HOME.sub("", self.path_of(key))

    def path_of(self, key: Any) -> str:
        return f"{self.path}.{key}".lstrip(".") if self.kind == "names" else self.path


def places_in(path: str, value: Any, *, values: bool) -> Iterator[Place]:
    """With `values`, also those that only code outside a call would change."""
    if isinstance(value, dict):
        yield _dict_place(path, value, container=value)
    elif isinstance(value, list | deque | set):
        read, write = lambda: dict(enumerate(value)), partial(_refill, value)
        yield Place(path, "items", read, write, container=value)
    elif isinstance(value, Tensor):
        # A list of data can hold thousands of tensors, which have neither hooks nor attributes.
        if value.requires_grad or vars(value) or _HOME.search(path):
            yield _dict_place(path, vars(value))
            yield from () if values else [_autograd_place(path, value)]
        return
    elif isinstance(value, FunctionType):
        yield from _function_places(value, values)
    elif isinstance(value, type):
        yield from [_class_place(value)] if is_users(value) else ()
        return
    elif isinstance(value, ModuleType):
        yield from [some_of(path, vars(value), _data_in(value))] if is_users(value) else ()
        return
    elif isinstance(value, ContextVar):
        yield _context_place(value)
    elif isinstance(value, threading.local):
        yield _thread_place(path, value)
        return
    elif values and isinstance(value, threading.Event):
        yield Place(path, "items", lambda: {0: value.is_set()}, _read_only)
    elif values and isinstance(value, functools._lru_cache_wrapper):
        yield Place(path, "items", lambda: dict(enumerate(_cached_by(value))), _read_only)
    elif access := _access(value):
        yield value_place(path, *access)
    if isinstance(value, nn.Module) or _is_entered(type(value), values):
        if isinstance(value, nn.Module) or type(value).__dictoffset__:
            yield _dict_place(path, vars(value))
        if slots := _slots_of(type(value)):
            yield _slots_place(path, value, slots)
    if isinstance(value, torch.jit.RecursiveScriptModule):
        yield _script_place(path, value._c)


def parts_of(value: Any) -> list[Any]:
    """What a value holds for good."""
    if isinstance(value, tuple | frozenset):
        return [*value, *_users_classes(type(value))]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, BuiltinMethodType | MethodWrapperType):
        return [] if isinstance(value.__self__, ModuleType) else [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, FunctionType):
        return [getattr(value, "__wrapped__", None)]
    if isinstance(value, functools._lru_cache_wrapper):
        return [value.__wrapped__, *_cached_by(value)]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, _VIEWS):
        # The dict behind a class's attributes may only be written through the class.
        return [each for each in gc.get_referents(value) if "__module__" not in each]
    if isinstance(value, type):
        return _users_classes(value)
    if type(value) is OrderedDict:
        return []
    if _is_entered(type(value), False) or isinstance(value, nn.Module | Tensor | ModuleType):
        return _users_classes(type(value))
    # A library's object is its own business, but for the models and tensors that it wraps.
    attributes = vars(value).values() if type(value).__dictoffset__ else ()
    return [each for each in attributes if isinstance(each, nn.Module | Tensor)]


def is_users(value: FunctionType | type | ModuleType) -> bool:
    if isinstance(value, FunctionType):
        return is_user_code(value.__code__.co_filename)
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    module = value if isinstance(value, ModuleType) else sys.modules.get(name)
    if file := getattr(module, "__dict__", {}).get("__file__"):
        return is_user_code(file)
    return name.partition(".")[0] not in _LIBRARIES


def value_place(path: str, get: Callable[[], Any], put: Callable[[Any], Any] | None) -> Place:
    """Holds its value as bytes, which both copies it and compares it."""

    def write(contents: Contents) -> None:
        if put:
            put(pickle.loads(contents[path]))

    return Place(path, "value", lambda: {path: pickle.dumps(get())}, write)


def some_of(path: str, scope: Any, names: Iterable[str]) -> Place:
    """These names in a module's or a class's dict. Modules among them have places of their own."""
    names = [name for name in names if not isinstance(scope.get(name), ModuleType)]

    def write(contents: Contents) -> None:
        for name in set(names) - contents.keys():
            scope.pop(name, None)
        scope.update(contents)

    return Place(path, "names", lambda: {n: scope[n] for n in names if n in scope}, write)


def environment_place(names: Iterable[str]) -> Place:
    def read() -> Contents:
        return {name: os.environ[name] for name in watched if name in os.environ}

    watched = sorted(names)
    return _named_place("os.environ", read, os.environ.__setitem__, os.environ.__delitem__)


def global_places(codes: Iterable[CodeType], scope: Contents, *, values: bool) -> Iterator[Place]:
    """The globals that code uses, and what it reads of the modules that it names or imports."""
    names, attributes, imports = _joined(map(names_in, codes))
    yield some_of("", scope, names)
    if "environ" in attributes and not values:
        yield environment_place(name for name in attributes if name.isupper())
    package = scope.get("__package__")
    imported = [sys.modules.get(n) for name in imports for n in _imported_as(name, package)]
    modules, seen = [*map(scope.get, names), *imported], set()
    for module in modules:
        if isinstance(module, ModuleType) and module not in seen:
            seen.add(module)
            name, own = module.__name__, vars(module)
            present = attributes & own.keys()
            modules += [own[attribute] for attribute in present]
            if is_users(module):
                yield some_of(name, own, attributes)
            elif name in _OUTSIDE or (values and name != "sys"):
                yield some_of(name, own, present)


@cache
def names_in(code: CodeType) -> _Names:
    """The globals, all the names, and the imports of code and of the functions inside it."""
    operations = list(dis.get_instructions(code))
    strings = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    names = {op.argval for op in operations if op.opname.endswith("_GLOBAL")}
    own = (
        names | strings if "globals" in names else names,
        {*code.co_names, *strings},
        {op.argval for op in operations if op.opname == "IMPORT_NAME"},
    )
    return _joined([own, *(names_in(x) for x in code.co_consts if isinstance(x, CodeType))])


def _joined(parts: Iterable[_Names]) -> _Names:
    return tuple(set().union(*sets) for sets in zip(*parts, strict=True))


def _imported_as(name: str, package: str | None) -> list[str]:
    """The modules that an import of this name can bind, whether it is absolute or relative."""
    parts = package.split(".") if package else []
    parents = (".".join(parts[:length]) for length in range(len(parts) + 1))
    return [name.partition(".")[0], *(f"{parent}.{name}".strip(".") for parent in parents)]


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, SCALARS) and a == b)


def _read_only(_: Contents) -> None:
    """For what is watched, and never put back."""


@lru_cache(maxsize=256)
def _users_classes(kind: type) -> list[Any]:
    return list(filter(is_users, kind.__mro__))


@lru_cache(maxsize=1024)
def _is_entered(kind: type, values: bool) -> bool:
    if kind is OrderedDict:  # each module has a dozen
        return False
    module = str(kind.__module__)
    is_shared = values and module == "multiprocessing.sharedctypes"
    is_holder = module.startswith(_HOLDERS) or is_shared
    return is_holder or module.partition(".")[0] not in _LIBRARIES or is_users(kind)


@lru_cache(maxsize=1024)
def _slots_of(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    }


def _data_in(module: ModuleType) -> list[str]:
    return [name for name in vars(module) if not name.startswith("__")]


def _cached_by(function: Any) -> list[Any]:
    """The results in one of the user's cached functions, which may be objects that change."""
    if not (isinstance(function.__wrapped__, FunctionType) and is_users(function.__wrapped__)):
        return []
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    tables = [each for each in held if isinstance(each, dict)]
    if function.cache_parameters()["maxsize"] is None:
        return [result for table in tables for result in table.values()]
    # A bounded cache holds its results directly, beside a table of links that must not be touched.
    links = (t for t in tables if all("_lru_" in type(each).__name__ for each in t.values()))
    left_out = set(map(id, links))
    return sorted((each for each in held if id(each) not in left_out), key=id)


def _access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and put the value of an array or a random generator."""
    if isinstance(value, np.ndarray):
        return lambda: value, partial(np.copyto, value)
    if isinstance(value, _BUFFERS):
        return lambda: bytes(memoryview(value)), partial(_put_bytes, value)  # type: ignore[arg-type]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return partial(value.get_state, legacy=False), value.set_state
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        return lambda: bits.state, partial(setattr, bits, "state")
    if isinstance(value, np.random.SeedSequence):
        return lambda: value.state, lambda state: value.__init__(**state)  # type: ignore[misc]
    if isinstance(value, torch.Generator) and value is not torch._C.default_generator:
        return partial(state_of, value), partial(_put_state, value)
    return None


def state_of(generator: torch.Generator) -> bytes:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return generator.get_state().numpy().tobytes()


def _put_state(generator: torch.Generator, state: bytes) -> None:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _put_bytes(buffer: Any, data: bytes) -> None:
    if isinstance(buffer, bytearray | array.array):
        buffer[:] = array.array(buffer.typecode, data) if isinstance(buffer, array.array) else data  # type: ignore[assignment]
    else:
        ctypes.memmove(ctypes.addressof(buffer), data, len(data))


def _refill(items: Any, contents: Contents) -> None:
    items.clear()
    (items.update if isinstance(items, set) else items.extend)(contents.values())


def _dict_place(path: str, mapping: Contents, container: Any = None) -> Place:
    def write(contents: Contents) -> None:
        for key in mapping.keys() - contents.keys():
            del mapping[key]
        for key, value in contents.items():
            mapping[key] = value

    return Place(path, "names", lambda: dict(dict.items(mapping)), write, mapping, container)


def _named_place(
    path: str,
    read: Callable[[], Contents],
    put: Callable[[Any, Any], Any],
    delete: Callable[[Any], Any],
) -> Place:
    """One that is written name by name."""

    def write(contents: Contents) -> None:
        for key in place.changed_keys(contents):
            put(key, contents[key]) if key in contents else delete(key)

    place = Place(path, "names", read, write)
    return place


def _slots_place(path: str, owner: Any, slots: Mapping[str, Any]) -> Place:
    def read() -> Contents:
        contents = {}
        for name, slot in slots.items():
            with suppress(AttributeError):  # it is not assigned yet
                contents[name] = slot.__get__(owner)
        return contents

    return _named_place(
        path,
        read,
        lambda n, new: slots[n].__set__(owner, new),
        lambda n: slots[n].__delete__(owner),
    )


def _class_place(kind: type) -> Place:
    def read() -> Contents:
        items = vars(kind).items()
        return {k: v for k, v in items if not k.startswith("__") or isinstance(v, FunctionType)}

    return _named_place(kind.__name__, read, partial(setattr, kind), partial(delattr, kind))


def _thread_place(path: str, local: threading.local) -> Place:
    """Its dict is another one in each thread."""
    return _named_place(
        path, lambda: dict(vars(local)), partial(setattr, local), partial(delattr, local)
    )


def _context_place(variable: ContextVar[Any]) -> Place:
    def read() -> Contents:
        with suppress(LookupError):
            return {variable.name: variable.get()}
        return {}

    # Only the code that set a variable can unset it.
    return _named_place("", read, lambda _, new: variable.set(new), lambda _: None)


def _autograd_place(path: str, tensor: Tensor) -> Place:
    def read() -> Contents:
        contents: Contents = {"requires_grad": tensor.requires_grad}
        for table in _HOOKS:
            if hooks := getattr(tensor, table):
                contents |= {(table, key): hook for key, hook in hooks.items()}
        return contents

    def write(contents: Contents) -> None:
        if tensor.is_leaf:
            tensor.requires_grad_(contents["requires_grad"])
        for table in _HOOKS:
            if (hooks := getattr(tensor, table)) is not None:
                hooks.clear()
                hooks.update({key[1]: hook for key, hook in contents.items() if key[0] == table})

    return Place(path, "autograd", read, write)


def _script_place(path: str, script: Any) -> Place:
    """TorchScript keeps a module's attributes in C++."""

    def read() -> Contents:
        attributes = torch._C._jit_debug_module_iterators(script)["named_attributes"]  # type: ignore[attr-defined]
        return {key: value for key, value in attributes if isinstance(value, (*SCALARS, Tensor))}

    def write(contents: Contents) -> None:
        for key, value in contents.items():
            script.setattr(key, value)

    return Place(path, "names", read, write)


def _function_places(function: FunctionType, values: bool) -> Iterator[Place]:
    """What it closes over. For the user's own, also its attributes, defaults and globals."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if cells and is_model_code(code.co_filename) and not _is_ours(function):
        yield _cells_place(cells)
    if is_users(function):
        yield _dict_place(function.__name__, vars(function))
        if function.__defaults__ or function.__kwdefaults__:
            yield _named_place(
                function.__name__,
                lambda: {n: getattr(function, n) for n in ("__defaults__", "__kwdefaults__")},
                partial(setattr, function),
                partial(delattr, function),
            )
        yield from global_places([code], function.__globals__, values=values)


def _is_ours(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "firebrick"


def _cells_place(cells: Mapping[str, Any]) -> Place:
    def read() -> Contents:
        contents = {}
        for name, cell in cells.items():
            with suppress(ValueError):  # it is not assigned yet
                contents[name] = cell.cell_contents
        return contents

    return _named_place(
        "",
        read,
        lambda name, new: setattr(cells[name], "cell_contents", new),
        lambda name: delattr(cells[name], "cell_contents"),
    )
