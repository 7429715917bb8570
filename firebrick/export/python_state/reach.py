"""The steps of a snapshot's walk: the mutable places in an object, and the objects it refers to."""

import dis
import functools
import gc
import logging
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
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

import torch
from torch import Tensor, nn

from firebrick.export.python_state.places import (
    HOME,
    Contents,
    Place,
    access_to,
    autograd_place,
    cells_place,
    class_place,
    context_place,
    dict_place,
    environment_place,
    items_place,
    named_place,
    script_place,
    slots_place,
    some_of,
    thread_place,
    value_place,
    watched_place,
)
from firebrick.export.source_location import is_model_code, is_user_code
from firebrick.export.torch_compat import script_object_of

_Names = tuple[set[str], ...]
_LIBRARIES = {"torch", "firebrick", "numpy", *sys.stdlib_module_names}
# The walk enters these parts of those libraries, whose objects hold a model's settings.
_HOLDERS: tuple[str, ...] = (
    "types",
    "argparse",
    "collections",
    "configparser",
    "torch.distributions",
)
_HOLDERS += ("multiprocessing.sharedctypes",)
# With `values` nothing is restored, so the walk enters all the standard library but these.
_BUSY = {"builtins", "enum", "functools", "io", "_io", "logging", "os", "pathlib", "re", "typing"}
# What a call takes from outside the model comes through these modules' functions.
_OUTSIDE = {"time", "timeit", "datetime", "os", "uuid"}
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))


def places_in(path: str, value: Any, *, values: bool) -> Iterator[Place]:
    """The mutable places in `value`.

    With `values`, also those that only code outside a call would change.
    """
    kind: Any = type(value)
    if isinstance(value, dict):
        yield dict_place(path, value, container=value)
    elif isinstance(value, list | deque | set):
        yield items_place(path, value)
    elif isinstance(value, Tensor):
        # A list of data can hold thousands of tensors, which have neither hooks nor attributes.
        if value.requires_grad or vars(value) or HOME.search(path):
            yield dict_place(path, vars(value))
            yield from () if values else [autograd_place(path, value)]
        return
    elif isinstance(value, FunctionType):
        yield from _function_places(value, values)
    elif isinstance(value, type):
        yield from [class_place(value)] if is_users(value) else ()
        return
    elif isinstance(value, ModuleType):
        yield from [some_of(path, vars(value), _data_in(value))] if is_users(value) else ()
        return
    elif isinstance(value, ContextVar):
        yield context_place(value)
    elif isinstance(value, threading.local):
        yield thread_place(path, value)
        return
    elif values and isinstance(value, logging.Logger):
        yield watched_place(path, lambda: [value.getEffectiveLevel()])
    elif values and isinstance(value, functools._lru_cache_wrapper):
        yield watched_place(path, partial(_cached_by, value))
    elif access := access_to(value):
        yield value_place(path, *access)
    if isinstance(value, nn.Module) or _is_entered(kind, values):
        if isinstance(value, nn.Module) or kind.__dictoffset__:
            yield dict_place(path, vars(value))
        if slots := _slots_of(kind):
            yield slots_place(path, value, slots)
    if isinstance(value, torch.jit.RecursiveScriptModule):
        yield script_place(path, script_object_of(value))


def parts_of(value: Any) -> list[Any]:
    """The objects that `value` refers to through references that cannot be reassigned."""
    kind: Any = type(value)
    if isinstance(value, tuple | frozenset):
        return [*value, *_users_classes(kind)]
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
    if _is_entered(kind, False) or isinstance(value, dict | nn.Module | Tensor | ModuleType):
        return _users_classes(kind)
    # A library's object is not entered, except for the modules and tensors that it wraps.
    attributes = vars(value).values() if kind.__dictoffset__ else ()
    return [each for each in attributes if isinstance(each, nn.Module | Tensor)]


def is_users(value: FunctionType | type | ModuleType) -> bool:
    if isinstance(value, FunctionType):
        return is_user_code(value.__code__.co_filename)
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    module = value if isinstance(value, ModuleType) else sys.modules.get(name)
    if file := getattr(module, "__dict__", {}).get("__file__"):
        return is_user_code(file)
    return name.partition(".")[0] not in _LIBRARIES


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
            elif name in _OUTSIDE or values:
                yield some_of(name, own, present - {"modules"})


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


@lru_cache(maxsize=256)
def _users_classes(kind: type) -> list[Any]:
    return list(filter(is_users, kind.__mro__))


@lru_cache(maxsize=1024)
def _is_entered(kind: type, values: bool) -> bool:
    if kind is OrderedDict:  # each module has a dozen
        return False
    module = str(kind.__module__)
    package = module.partition(".")[0]
    if values and package in sys.stdlib_module_names and package not in _BUSY:
        return True
    return module.startswith(_HOLDERS) or package not in _LIBRARIES or is_users(kind)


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


def _function_places(function: FunctionType, values: bool) -> Iterator[Place]:
    """A function's closure, and for a user's function its attributes, defaults and globals."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if cells and is_model_code(code.co_filename) and not _is_ours(function):
        yield cells_place(cells)
    if is_users(function):
        yield dict_place(function.__name__, vars(function))
        if function.__defaults__ or function.__kwdefaults__:
            yield named_place(
                function.__name__,
                lambda: {n: getattr(function, n) for n in ("__defaults__", "__kwdefaults__")},
                partial(setattr, function),
                partial(delattr, function),
            )
        yield from global_places([code], function.__globals__, values=values)


def _is_ours(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "firebrick"
