"""Compiled inference and training for people who stay in torch."""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Self, overload

import torch
from torch import Tensor, nn

from firebrick.export.torch_compat import tree_flatten
from firebrick.runtime.errors import InputError, MemoryLimitError
from firebrick.runtime.memory.budget import as_limit
from firebrick.tools.jit.cache import (
    MOST_RECOMPILES,
    Cache,
    Eager,
    Entry,
    JitStats,
    Options,
    lengths_of,
    named_ranges,
    named_tensors,
    tensor_signature,
    widest,
)
from firebrick.tools.jit.forms import Form
from firebrick.tools.jit.specialisation import Specialisation
from firebrick.tools.jit.steps.function import JittedFunction

_NEEDS_GRADIENTS = (
    "gradients are needed. For inference, call it under torch.no_grad(). For training, put jit on "
    "the function that makes the whole step."
)
_CONSTANTS = (bool, int, str, type(None))


@overload
def jit(module: nn.Module, **options: Any) -> "Jitted": ...
@overload
def jit(module: Callable[..., Any], **options: Any) -> JittedFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JittedFunction]: ...
def jit(  # type: ignore[misc]
    module: Callable[..., Any] | None = None,
    *,
    cache_size: int = 8,
    threads: int | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """Stands in for a module's inference, or for a training function, and runs it compiled.

    A function may call `zero_grad`, `backward` and `optimizer.step`. It changes torch's own
    parameters, buffers, gradients and optimizer state in place. A call that no compiled program
    takes compiles one, which is compared with eager torch. Once a size has been seen to change it
    is compiled free, up to a bound. A call that cannot be compiled exactly runs in eager torch, and
    the reason is logged once.

    Args:
        module: A torch module, or a function or method. Later changes to the weights and settings
            that it uses are followed. Without it, the result is a decorator with these options.
        cache_size: How many compiled programs to keep. The least recently used goes first.
        threads: How many threads compiled code uses. The default is `torch.get_num_threads()`.
        memory_limit: The most bytes, as a number or text such as "2GB", for a compiled call's
            tensors and working memory. A training step recomputes activations to fit, and a call
            that cannot fit raises MemoryLimitError.

    Returns:
        For a module, a callable with the module's attributes, and also `module`, `warm_up` and
        `stats`. For a function, a callable with `stats` and `save`.

    Raises:
        InputError: `module` is not callable, a count is not a positive integer, or the memory limit
            is not a positive size.
    """
    for name, count in {"cache_size": cache_size, "threads": threads or 1}.items():
        if not isinstance(count, int) or count < 1:
            raise InputError(f"{name} is {count!r}; it must be a positive integer.")
    limit = None if memory_limit is None else as_limit(memory_limit)
    options = Options(cache_size, threads, limit)
    return partial(_jitted, options=options) if module is None else _jitted(module, options)


def _jitted(target: Any, options: Options) -> "Jitted | JittedFunction":
    if isinstance(target, nn.Module):
        return Jitted(target, _ModuleCache(target, type(target).__name__, options))
    if not callable(target) or isinstance(target, type):
        found = "class" if isinstance(target, type) else type(target).__name__
        raise InputError(f"jit takes a torch.nn.Module or a function; got a {found}.")
    return JittedFunction(target, options)


class Jitted:
    """What `jit` makes of a module. Call it like the module, whose attributes it reads and sets."""

    module: nn.Module
    _cache: "_ModuleCache"

    def __init__(self, module: nn.Module, cache: "_ModuleCache") -> None:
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

        Its `reasons` say why, and its `free` which sizes the compiled programs leave free.
        """
        return self._cache.stats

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
        return _unpickled, (self.module, *self._cache.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Jitted":
        return _unpickled(*copy.deepcopy(self.__reduce__()[1], memo))


def _unpickled(module: nn.Module, size: int, threads: int | None, limit: int | None = None) -> Any:
    return _jitted(module, Options(size, threads, limit))


class _ModuleCache(Cache):
    target: nn.Module

    def compiled_call(self, args: Any, kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        self._check_context(leaves)
        key = structure, self.target.training, torch.get_default_dtype(), *map(_signature, leaves)
        kind = self.kinds.get(key)
        if kind is None or not (taking := kind.taking(lengths_of(leaves))):
            return self._compile(key, None, leaves, structure)
        self.entries.move_to_end(entry := taking[0])
        if isinstance(entry.compiled, str):
            raise Eager(entry.compiled)
        if change := entry.compiled.outdated_by():
            if entry.recompiles < MOST_RECOMPILES:
                return self._compile(key, entry, leaves, structure)
            entry.compiled = f"{change} keeps changing; make it a buffer or an argument."
            raise Eager(entry.compiled)
        if torch.is_grad_enabled() and entry.compiled.uses_trainable_tensors():
            raise Eager(_NEEDS_GRADIENTS)
        if mode := entry.compiled.other_mode():
            raise Eager(f"it depends on torch.{mode}(). Call it under torch.no_grad().")
        try:
            result = entry.compiled.run(leaves)
        except InputError as error:
            # Eager then raises its own error, or knows what to do with such a value.
            raise Eager("an input failed one of the compiled code's checks.") from error
        self.counts.hits += 1
        return result

    def _check_context(self, leaves: list[Any]) -> None:
        if torch.is_autocast_enabled("cpu"):
            raise Eager("autocast is on.")
        if torch.is_grad_enabled() and any(
            getattr(each, "requires_grad", False) for each in (*leaves, *self.target.parameters())
        ):
            raise Eager(_NEEDS_GRADIENTS)

    def _compile(
        self, key: Hashable, outdated: Entry | None, leaves: list[Any], structure: Any
    ) -> Any:
        """Runs the call in eager, which also fills the module's caches, and then compiles it."""
        examples = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = structure.unflatten(leaves)
        result = self.target(*args, **kwargs)
        lengths = lengths_of(examples)
        kind = self.kind_with(key, lengths)
        build = partial(Specialisation, self.target, examples, structure, self.options)
        compiled: Specialisation | str
        try:
            form, compiled = widest(build, kind.history, lengths)
            self.counts.misses += 1
        except Exception as error:  # whatever it was, eager can do the call
            if isinstance(error, MemoryLimitError) and self.options.memory_limit:
                raise
            kind.history.stays_fixed |= bool(kind.history.form(lengths).free)
            form, compiled = Form.fixed(lengths), str(error) or type(error).__name__
            self.fall_back(compiled)
        for old in kind.entries:
            if old is outdated or (form.covers(old.form) and not isinstance(old.compiled, str)):
                self.drop(old)
        free = named_ranges(
            form, named_tensors(self.target.forward, *structure.unflatten(examples))
        )
        self.keep(
            kind, Entry(key, form, compiled, free, outdated.recompiles + 1 if outdated else 0)
        )
        return result


def _signature(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return tensor_signature(leaf)
    if type(leaf) in _CONSTANTS:
        return type(leaf), leaf
    if type(leaf) is not float:
        raise Eager(f"an argument is a {type(leaf).__name__}.")
    return float
