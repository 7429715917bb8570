"""A digest of the Python objects that eager's results can depend on, equal from process to process.

It covers what capture's snapshots reach: attributes, closures, globals and hooks, with the values
of tensors and the code of functions. Anything that is unstable only costs a repeated check.
"""

import hashlib
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import fields
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from firebrick.export.python_state.places import SCALARS, Place
from firebrick.export.python_state.reach import is_users
from firebrick.export.python_state.snapshot import contained, global_hooks, is_data_set
from firebrick.export.recipe import Method, Objective, Recipe, Shapes, examples_of
from firebrick.export.torch_compat import tree_leaves

# A larger tensor that is neither the model's nor an example's is taken for a data set within reach.
# If the call does use it, the brick holds its values.
_MOST_BYTES = 256 << 20
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# For a dtype, a path or an enum. Another library's object may print a whole model, as ONNX's do.
_SHORT_REPRS = {"torch", "numpy", *sys.stdlib_module_names}
# A snapshot does not enter these, since no call changes them.
_SETTINGS = (Objective, Method, Shapes, Optimizer, LRScheduler)


def fingerprint(recipe: Recipe) -> bytes:
    settings = {each.name: getattr(recipe, each.name) for each in fields(Recipe)}
    examples = [recipe.inputs, *(x.batch for x in recipe.objectives.values())]
    examples += [x.inputs for x in recipe.methods.values()]
    given = tree_leaves([examples_of(each) for each in examples if each is not None])
    own = {*map(id, (*recipe.model.parameters(), *recipe.model.buffers(), *given))}
    return _Walk(own).digest([settings, global_hooks()])


class _Walk:
    """Numbers each object as it is first met, so that the digest also covers which are the same."""

    def __init__(self, own: set[int]) -> None:
        self._own, self._hash = own, hashlib.sha256()
        self._numbers: dict[int, tuple[int, Any]] = {}  # holding each keeps its id unique
        self._pending: deque[Any] = deque()

    def digest(self, root: Any) -> bytes:
        self._token(root)
        while self._pending:
            self._hash.update(ascii([*self._described(self._pending.popleft())]).encode())
        return self._hash.digest()

    def _token(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return (value,)
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbers), value
            self._pending.append(value)
        return self._numbers[id(value)][0]

    def _described(self, value: Any) -> Iterator[Any]:
        yield self._token(type(value))
        if isinstance(value, Tensor | np.ndarray):
            yield from self._values(value)
        elif isinstance(value, FunctionType):
            yield _code(value.__code__), _installed(value.__code__.co_filename, value)
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, set | frozenset):
            # The order of a set of strings differs in each process.
            plain = sorted(ascii(each) for each in value if type(each) in SCALARS)
            yield plain, [self._token(each) for each in value if type(each) not in SCALARS]
            return
        elif isinstance(value, _SETTINGS):
            yield self._token(vars(value))
        if isinstance(value, np.ndarray) or (is_data_set(value) and id(value) not in self._own):
            return
        found = [part for _, part in contained("", value, values=False)]
        places = sorted((x for x in found if isinstance(x, Place)), key=lambda place: place.path)
        for place in places:
            yield [(self._token(key), self._token(item)) for key, item in place.read().items()]
        yield [self._token(part) for part in found if not isinstance(part, Place)]
        is_described = found or isinstance(value, (Tensor, FunctionType, type, *_SETTINGS))
        if not is_described and type(value).__module__.partition(".")[0] in _SHORT_REPRS:
            yield _ADDRESS.sub("", repr(value))

    def _values(self, value: Tensor | np.ndarray) -> Iterator[Any]:
        yield str(value.dtype), tuple(value.shape)
        is_own = id(value) in self._own
        if isinstance(value, Tensor):
            yield value.requires_grad, str(value.device)
            if value.is_meta:  # its values are those in the brick
                return
            value = value.detach().to_dense()
        if is_own or value.nbytes <= _MOST_BYTES:
            yield hashlib.sha256(_bytes_of(value)).digest()

    def _class(self, kind: type) -> Iterator[Any]:
        module = sys.modules.get(kind.__module__)
        yield kind.__module__, kind.__qualname__
        if isinstance(module, ModuleType) and not is_users(kind):
            yield _installed(vars(module).get("__file__"), kind)
        if issubclass(kind, nn.Module | Optimizer | LRScheduler):
            # The user may have replaced a method of a library's class.
            methods = (x for x in vars(kind).items() if isinstance(x[1], FunctionType))
            yield [(name, self._token(each)) for name, each in methods if is_users(each)]
            yield [self._token(base) for base in kind.__bases__]


def _bytes_of(value: Tensor | np.ndarray) -> Any:
    if isinstance(value, np.ndarray):
        return ascii(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    flat = value.resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    return flat.view(torch.uint8).numpy() if flat.numel() else b""


def _code(code: CodeType) -> Any:
    constants = [
        _code(each)
        if isinstance(each, CodeType)
        else sorted(map(ascii, each))
        if isinstance(each, frozenset)
        else each
        for each in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _installed(file: str | None, owner: FunctionType | type) -> Any:
    """A library's code is not walked. Another release of it has other files."""
    if not file or is_users(owner) or not os.path.isfile(file):
        return None
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns
