"""What `jit` makes of a function or a method."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from firebrick.tools.jit.cache import JitStats, Options
from firebrick.tools.jit.steps.step_cache import StepCache

_BOUND = "_jitted_methods"


class JittedFunction:
    """What `jit` makes of a function. Call it like the function. In a class it is a method."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        self._cache, self._owners = StepCache(function, name, options), dict[Any, Any]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._cache.call(args, kwargs)

    @property
    def stats(self) -> JitStats:
        """How many calls ran compiled (`hits`), compiled (`misses`) or fell back to eager.

        Its `reasons` say why, and its `free` which sizes the compiled programs leave free.
        """
        return self._cache.stats

    def __get__(self, instance: Any, owner: type | None = None) -> "JittedFunction":
        """Each instance has programs of its own, which it keeps so that they die with it."""
        if instance is None or isinstance(self.__wrapped__, MethodType):
            return self
        table = self._owners  # of instances that have no attributes to keep it in
        if hasattr(instance, "__dict__"):
            bound = vars(instance).get(_BOUND)
            if bound is None or bound.owner is not instance:  # a shallow copy has another's
                bound = vars(instance)[_BOUND] = _Bound(instance)
            table = bound.methods
        if (key := (id(self), id(instance))) not in table:
            table[key] = JittedFunction(MethodType(self.__wrapped__, instance), self._cache.options)
        return table[key]

    def __reduce__(self) -> Any:
        """As for any function, a global one is pickled by name. Another compiles again."""
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (JittedFunction, (self.__wrapped__, self._cache.options))


class _Bound:
    """An instance's jitted methods. A copy of the instance starts with none."""

    def __init__(self, owner: Any = None) -> None:
        self.owner, self.methods = owner, dict[Any, JittedFunction]()

    def __reduce__(self) -> Any:
        return _Bound, ()
