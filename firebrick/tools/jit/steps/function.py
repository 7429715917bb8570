"""What `jit` makes of a function or a method."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, Literal

from torch.optim.lr_scheduler import LRScheduler

from firebrick.runtime.system.files import PathLike
from firebrick.tools.jit.cache import JitStats, Options
from firebrick.tools.jit.steps.saving import save_step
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

    def save(
        self,
        path: PathLike,
        targets: Sequence[str] = ("cpu",),
        *,
        scheduler: LRScheduler | Sequence[LRScheduler] | Literal["manual"] | None = None,
        total_steps: int | None = None,
        scheduler_interval: int = 1,
    ) -> Path:
        """Builds the step as a checked brick, which trains on from here without torch.

        The brick's `train_step` takes the function's arguments that hold tensors, and the floats
        that the loss uses. A step with several updates, as in a GAN, gets an objective for each.

        Args:
            path: The brick to write. It is left as it was if anything fails.
            targets: The processors to compile for, as for `build`.
            scheduler: As for an `Objective`. The default is any that the function itself steps.
            total_steps: How many updates to store a scheduler's values for.
            scheduler_interval: The number of updates for each call of the scheduler's `step()`.

        Returns:
            `path`, as a Path.

        Raises:
            StateError: The function has not been called yet.
            UnsupportedError: It does something that a brick's step does not. The message says what.
            InputError: `scheduler` belongs to none of the step's optimizers.
            BuildError: The build or its check fails.
        """
        with self._cache.lock:
            entry = self._cache.training_entry()
            schedule = scheduler, total_steps, scheduler_interval
            return save_step(entry.compiled.trace, entry.form, path, targets, schedule)

    def __get__(self, instance: Any, owner: type | None = None) -> "JittedFunction":
        """Each instance has programs of its own, which it keeps so that they die with it."""
        if instance is None or not isinstance(self.__wrapped__, FunctionType):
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
