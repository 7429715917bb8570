"""Compiled inference for people who stay in torch."""

import copy
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from firebrick.export.exclusion import exclusive
from firebrick.export.pytrees import parameter_names
from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.export.torch_compat import (
    dispatch_mode_count,
    function_mode_count,
    in_forward_mode,
    in_func_transform,
    tree_flatten,
)
from firebrick.runtime.errors import InputError
from firebrick.tools.jit.forms import Form, History, Lengths
from firebrick.tools.jit.specialisation import Specialisation

_log = logging.getLogger(__name__)

# A module that is changed this often would spend longer compiling than it could gain.
MOST_RECOMPILES = 8
_MOST_NARROWINGS = 4
_NEEDS_GRADIENTS = "gradients are needed. For inference, call it under torch.no_grad()."
_CONSTANTS = (bool, int, str, type(None))


@dataclass
class JitStats:
    """Counts of calls. Each call is a hit, a miss or a fallback.

    `free` has an entry for each kept program with free sizes: the least and the greatest length of
    each free axis, under a name such as "x.shape[0]". Axes that must be equal share one name.
    """

    hits: int = 0  # ran compiled code
    misses: int = 0  # compiled it
    fallbacks: int = 0  # ran eager torch
    free: list[dict[str, tuple[int, int]]] = field(default_factory=list, compare=False)


@dataclass(eq=False)
class _Entry:
    kind: Hashable
    form: Form
    compiled: Specialisation | str  # or why not
    recompiles: int
    free: dict[str, tuple[int, int]]


@dataclass
class _Kind:
    """The calls that differ only in their sizes."""

    history: History
    fixed: dict[Lengths, _Entry] = field(default_factory=dict)
    free: list[_Entry] = field(default_factory=list)

    def find(self, lengths: Lengths) -> _Entry | None:
        taking = (entry for entry in reversed(self.free) if entry.form.takes(lengths))
        return self.fixed.get(lengths) or next(taking, None)


class _Eager(Exception):
    """Why a call is left to torch."""


def jit(module: nn.Module, *, cache_size: int = 8, threads: int | None = None) -> "Jitted":
    """Stands in for `module`, and runs calls that need no gradients as compiled code.

    A call that no compiled program takes runs in eager torch, and compiles one. Once a size has
    been seen to change it is compiled free, up to a bound, so that other lengths need no new
    program. A call that needs gradients, runs under autocast or a tracer, or cannot be compiled,
    runs in eager torch, and the reason is logged once.

    Args:
        module: The torch module. Later changes to its weights and attributes are followed.
        cache_size: How many compiled programs to keep. The least recently used goes first.
        threads: How many threads compiled code uses. The default is `torch.get_num_threads()`.

    Returns:
        A callable with the module's attributes, and also `module`, `warm_up` and `stats`.

    Raises:
        InputError: `module` is not a torch module, or a count is not a positive integer.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"jit takes a torch.nn.Module; got a {type(module).__name__}.")
    for name, count in {"cache_size": cache_size, "threads": threads or 1}.items():
        if not isinstance(count, int) or count < 1:
            raise InputError(f"{name} is {count!r}; it must be a positive integer.")
    return Jitted(module, _Cache(module, cache_size, threads))


class Jitted:
    """What `jit` returns. Call it like the module, whose attributes it reads and sets."""

    module: nn.Module
    _cache: "_Cache"

    def __init__(self, module: nn.Module, cache: "_Cache") -> None:
        vars(self).update(module=module, _cache=cache)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._cache.call(args, kwargs)

    forward = __call__

    def warm_up(self, /, *args: Any, **kwargs: Any) -> bool:
        """Makes the call now, without gradients, so that later ones need not compile.

        Args:
            *args: The module's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            Whether such calls will run compiled.
        """
        before = self.stats.fallbacks
        with torch.no_grad():
            self(*args, **kwargs)
        return self.stats.fallbacks == before

    @property
    def stats(self) -> JitStats:
        """How many calls ran compiled (`hits`), compiled (`misses`) or fell back to eager.

        Its `free` says which sizes the compiled programs leave free.
        """
        return replace(self._cache.stats, free=self._cache.free_sizes())

    def train(self, mode: bool = True) -> Self:
        """Sets the module's training mode, and returns this wrapper."""
        self.module.train(mode)
        return self

    def eval(self) -> Self:
        """Puts the module in eval mode, and returns this wrapper."""
        return self.train(False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.module, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles again."""
        return _unpickled, (self.module, self._cache.size, self._cache.threads)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Jitted":
        return _unpickled(*copy.deepcopy(self.__reduce__()[1], memo))


def _unpickled(module: nn.Module, cache_size: int, threads: int | None) -> Jitted:
    return jit(module, cache_size=cache_size, threads=threads)


class _Cache:
    def __init__(self, module: nn.Module, size: int, threads: int | None) -> None:
        self.size, self.threads, self.stats = size, threads, JitStats()
        self._module, self._lock = module, threading.RLock()
        self._kinds: dict[Hashable, _Kind] = {}
        self._entries: OrderedDict[_Entry, None] = OrderedDict()  # the least recently used first
        self._logged: set[str] = set()

    def free_sizes(self) -> list[dict[str, tuple[int, int]]]:
        return [dict(entry.free) for entry in list(self._entries) if entry.free]

    def call(self, args: Any, kwargs: Any) -> Any:
        if _is_transformed():
            # Avoid the cache's lock: a build that traces this call holds `exclusive`, for which the
            # thread that has the cache's lock may be waiting.
            with exclusive():
                self._fall_back("the call is being traced or transformed.")
                return self._module(*args, **kwargs)
        with self._lock:
            try:
                return self._compiled_call(args, kwargs)
            except _Eager as reason:
                self._fall_back(str(reason))
            # Under the lock, as the module holds stand-ins while another thread compiles it.
            return self._module(*args, **kwargs)

    def _compiled_call(self, args: Any, kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        self._check_context(leaves)
        key = (
            structure,
            self._module.training,
            torch.get_default_dtype(),
            *map(_signature, leaves),
        )
        kind = self._kinds.get(key)
        if kind is None or (entry := kind.find(_lengths(leaves))) is None:
            return self._compile(key, None, leaves, structure)
        self._entries.move_to_end(entry)
        if isinstance(entry.compiled, str):
            raise _Eager(entry.compiled)
        if change := entry.compiled.outdated_by():
            if entry.recompiles < MOST_RECOMPILES:
                return self._compile(key, entry, leaves, structure)
            entry.compiled = f"{change} keeps changing; make it a buffer or an argument."
            raise _Eager(entry.compiled)
        if torch.is_grad_enabled() and entry.compiled.uses_trainable_tensors():
            raise _Eager(_NEEDS_GRADIENTS)
        if mode := entry.compiled.other_mode():
            raise _Eager(f"it depends on torch.{mode}(). Call it under torch.no_grad().")
        try:
            result = entry.compiled.run(leaves)
        except InputError as error:
            # Eager then raises its own error, or knows what to do with such a value.
            raise _Eager("an input failed one of the compiled code's checks.") from error
        self.stats.hits += 1
        return result

    def _check_context(self, leaves: list[Any]) -> None:
        if torch.is_autocast_enabled("cpu"):
            raise _Eager("autocast is on.")
        if torch.is_grad_enabled() and any(
            getattr(each, "requires_grad", False) for each in (*leaves, *self._module.parameters())
        ):
            raise _Eager(_NEEDS_GRADIENTS)

    def _compile(
        self, key: Hashable, outdated: _Entry | None, leaves: list[Any], structure: Any
    ) -> Any:
        """Runs the call in eager, which also fills the module's caches, and then compiles it."""
        examples = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = structure.unflatten(leaves)
        result = self._module(*args, **kwargs)
        lengths = _lengths(examples)
        kind = self._kinds.get(key) or _Kind(History(lengths))
        kind.history.add(lengths)
        threads = self.threads or torch.get_num_threads()
        build = partial(Specialisation, self._module, examples, structure, threads)
        compiled: Specialisation | str
        try:
            form, compiled = _widest(build, kind.history, lengths)
            self.stats.misses += 1
        except Exception as error:  # whatever it was, eager can do the call
            form, compiled = Form.fixed(lengths), str(error) or type(error).__name__
            self._fall_back(compiled)
        free = _named(form, self._module, *structure.unflatten(examples))
        recompiles = outdated.recompiles + 1 if outdated else 0
        self._keep(kind, _Entry(key, form, compiled, recompiles, free), outdated)
        return result

    def _keep(self, kind: _Kind, new: _Entry, outdated: _Entry | None) -> None:
        """Adds the entry, and drops the programs that it replaces or that no longer fit."""
        for old in (*kind.fixed.values(), *kind.free):
            is_covered = new.form.covers(old.form) and not isinstance(old.compiled, str)
            if old is outdated or is_covered:
                self._drop(old)
        self._kinds[new.kind], self._entries[new] = kind, None
        if new.free:
            kind.free.append(new)
        else:
            kind.fixed[tuple(span.low for span in new.form)] = new
        if len(self._entries) > self.size:
            self._drop(next(iter(self._entries)))

    def _drop(self, entry: _Entry) -> None:
        kind = self._kinds[entry.kind]
        del self._entries[entry]
        kind.fixed = {lengths: each for lengths, each in kind.fixed.items() if each is not entry}
        kind.free = [each for each in kind.free if each is not entry]
        if not kind.fixed and not kind.free:
            del self._kinds[entry.kind]

    def _fall_back(self, reason: str) -> None:
        self.stats.fallbacks += 1
        if reason not in self._logged:
            self._logged.add(reason)
            _log.warning("%s runs in eager torch: %s", type(self._module).__name__, reason)


def _widest(
    build: Callable[[Form], Specialisation], history: History, lengths: Lengths
) -> tuple[Form, Specialisation]:
    """Compiles with as many free sizes as the model allows. Raises if fixed ones fail too."""
    form, tight = history.form(lengths), history.form(lengths, tight=True)
    for _ in range(_MOST_NARROWINGS):
        if not form.free:
            break
        try:
            return form, build(form)
        except Exception as error:
            _log.info("These free sizes are not compiled: %s", error)
            if isinstance(error, FreeSizeError):
                history.note_refusal(error.ranges, form)
                form = form.narrowed(error.ranges, lengths)
            elif isinstance(error, MemoryError) and not tight.covers(form):
                form = tight
            else:
                break
    history.stays_fixed |= bool(form.free)
    return Form.fixed(lengths), build(Form.fixed(lengths))


def _named(form: Form, module: nn.Module, args: Any, kwargs: Any) -> dict[str, tuple[int, int]]:
    """The ranges of the form's free axes, by their names in the call."""
    if not form.free:
        return {}
    try:
        names = parameter_names(module.forward, len(args))
    except (TypeError, ValueError):  # a builtin has no signature
        names = [f"arg{number}" for number in range(len(args))]
    axes = []
    for name, value in (*zip(names, args, strict=True), *kwargs.items()):
        tensors = [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]
        for number, tensor in enumerate(tensors):
            label = name if tensor is value else f"{name}[{number}]"
            axes += [f"{label}.shape[{axis}]" for axis in range(tensor.ndim)]
    free = form.free
    return {
        " = ".join(axes[other] for other in free if free[other] == span): (span.low, span.high)
        for span in free.values()
    }


def _lengths(leaves: list[Any]) -> Lengths:
    return tuple([length for leaf in leaves if isinstance(leaf, Tensor) for length in leaf.shape])


def _is_transformed() -> bool:
    return bool(
        dispatch_mode_count()
        or function_mode_count()
        or in_func_transform()
        or in_forward_mode()
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()
    )


def _signature(leaf: Any) -> object:
    if type(leaf) in (Tensor, nn.Parameter):
        if not leaf.is_cpu or leaf.layout != torch.strided or leaf.is_nested:
            raise _Eager("an argument is not a dense tensor on the CPU.")
        # A free size is at least 1, so calls with an empty axis are a kind of their own.
        return leaf.dtype, *map(bool, leaf.shape)
    if type(leaf) in _CONSTANTS:
        return type(leaf), leaf
    if type(leaf) is not float:
        raise _Eager(f"an argument is a {type(leaf).__name__}.")
    return float
