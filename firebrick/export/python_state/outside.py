"""Detects reads of state that no snapshot holds: iterators, queues, clocks and optimizers.

While a call is traced or tried, each of these is replaced, where the model holds it, by a proxy
that records its use. So a build never advances the user's iterator.
"""

import datetime
import io
import itertools
import operator
import os
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from types import BuiltinMethodType, MethodType, MethodWrapperType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from firebrick.export.python_state.places import Contents, Place
from firebrick.export.python_state.unknowns import Unknown
from firebrick.export.source_location import SourceLocation, is_model_code
from firebrick.export.torch_compat import SCHEDULER_STEP_COUNT

_STREAM_METHODS = {"__next__", "send", "throw", "get", "get_nowait", "qsize", "empty", "full"}
_STREAM_METHODS |= {"read", "readline", "readlines", "readinto"}
_STREAMS = (queue.Queue, queue.SimpleQueue, io.IOBase)
# By id, how many of each clock's units make a second.
_CLOCKS = {
    id(getattr(time, name + suffix)): units
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time")
    for suffix, units in (("", 1), ("_ns", 10**9))
}
_CALENDARS = {id(each) for each in (time.localtime, time.gmtime, time.ctime, time.strftime)}
_DATES = (datetime.datetime, datetime.date)
_ENTROPY = {id(each) for each in (os.urandom, uuid.uuid1, uuid.uuid4)}
_SOURCES = {*_CLOCKS, *_CALENDARS, *_ENTROPY, *map(id, (*_DATES, torch.default_generator))}


class Use(NamedTuple):
    kind: str  # "stream", "counter", "rate", "clock" or "entropy"
    name: str
    location: SourceLocation


def is_outside(value: Any) -> bool:
    kind: Any = type(value)
    return id(value) in _SOURCES or _is_stream(kind) or issubclass(kind, Optimizer | LRScheduler)


@lru_cache(maxsize=1024)
def _is_stream(kind: type) -> bool:
    """Whether it is an iterator, queue or file whose position a snapshot cannot see.

    A snapshot does see the position of an iterator that is written in Python.
    """
    is_native = isinstance(getattr(kind, "__next__", None), WrapperDescriptorType)
    is_torchs = hasattr(kind, "__next__") and str(kind.__module__).startswith("torch.")
    return is_native or is_torchs or issubclass(kind, _STREAMS)


class Outside:
    """Records a call's `uses` of such state.

    Each clock reading is shifted by a further `delay` seconds, to show whether a result depends on
    the time.
    """

    def __init__(self, delay: float = 0.0) -> None:
        self.uses: list[Use] = []
        self._delay, self._shift = delay, 0.0
        self.thread: int | None = None

    def first(self, *kinds: str) -> Use | None:
        return next((use for use in self.uses if use.kind in kinds), None)

    def note(self, kind: str, name: str) -> None:
        frame: Any = sys._getframe()
        while frame.f_back and not is_model_code(frame.f_code.co_filename):
            frame = frame.f_back
        self.uses.append(Use(kind, name, SourceLocation(frame.f_code.co_filename, frame.f_lineno)))

    @contextmanager
    def standing_in(self, places: Mapping[Place, Contents]) -> Iterator[None]:
        """Swaps in proxies for the sources in `places`, which are a snapshot's contents."""
        replaced: dict[Place, Contents] = {}
        originals: dict[int, Any] = {}
        for place, contents in places.items():
            for key, old in contents.items():
                if (new := self._stand_in(place, key, old)) is not old:
                    replaced.setdefault(place, {})[key], originals[id(new)] = new, old
        self.thread = threading.get_ident()
        try:
            for place, stand_ins in replaced.items():
                place.write(place.read() | stand_ins)
            yield
        finally:
            self.thread = None
            for place in replaced:
                place.write({key: originals.get(id(x), x) for key, x in place.read().items()})

    def _stand_in(self, place: Place, key: Any, value: Any) -> Any:
        """A proxy if `value` is a source, or is a method, partial or tuple of one; else `value`."""
        inner = partial(self._stand_in, place, key)
        if value is torch.default_generator:
            return torch.default_generator  # the call's own
        if isinstance(value, Optimizer | LRScheduler):
            return _Progress(value, self, place.name(key))
        if is_outside(value):
            return _StandIn(value, self, place.name(key))
        if isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            is_bound = is_outside(value.__self__)
            return getattr(inner(value.__self__), value.__name__) if is_bound else value
        if isinstance(value, partial):
            old = (value.func, *value.args)
            return value if (new := inner(old)) is old else partial(*new, **value.keywords)
        if isinstance(value, tuple) and any(
            map(operator.is_not, value, new := [*map(inner, value)])
        ):
            return tuple.__new__(type(value), new)
        return value

    def use(self, source: Any, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        function = source if method == "__call__" else getattr(source, method)
        if threading.get_ident() != self.thread:
            return function(*args, **kwargs)
        if _is_stream(source.__class__):
            return self.from_stream(source, name)
        caller: Any = sys._getframe(1)
        caller = caller.f_back if caller.f_code.co_filename == __file__ else caller
        is_constructor = source in _DATES and method == "__call__"
        if is_constructor or not is_model_code(caller.f_code.co_filename):
            return function(*args, **kwargs)
        if id(source) in _ENTROPY:
            self.note("entropy" if source.__name__ == "urandom" else "clock", name)
            return function(*args, **kwargs)
        self.note("clock", name)
        self._shift += self._delay
        return _later(function, self._shift, args, kwargs)

    def from_stream(self, source: Any, name: str) -> Any:
        """A counter never ends and gives only numbers, so a call that just logs them is sound."""
        if isinstance(source, itertools.count):
            self.note("counter", name)
            return Unknown()
        self.note("stream", name)
        raise NotImplementedError(f"{name} has no value during a build")


def _later(clock: Callable[..., Any], seconds: float, args: Any, kwargs: Any) -> Any:
    if units := _CLOCKS.get(id(clock)):
        return (now := clock()) + type(now)(seconds * units)
    if id(clock) not in _CALENDARS:
        return clock(*args, **kwargs) + datetime.timedelta(seconds=seconds)
    if clock.__name__ == "strftime":
        return clock(*(*args, time.localtime(time.time() + seconds))[:2])
    return clock(*(args or [time.time() + seconds]))


class _StandIn:
    """A proxy for a source. It intercepts what reads a value, and forwards everything else."""

    def __init__(self, source: Any, outside: Outside, name: str) -> None:
        self._source, self._use = source, partial(outside.use, source, name)

    def __getattr__(self, name: str) -> Any:
        is_stream = _is_stream(self._source.__class__)
        takes = name in (_STREAM_METHODS if is_stream else ("now", "utcnow", "today"))
        return partial(self._use, name) if takes else getattr(self._source, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._use("__call__", *args, **kwargs)

    def __iter__(self) -> "_StandIn":
        return self

    def __next__(self) -> Any:
        return self._use("__next__")

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._source)

    def __mro_entries__(self, _: Any) -> tuple[Any]:
        return (self._source,)


class _Progress:
    """Stands in for an optimizer or a scheduler. A brick steps these, and no trace sees that."""

    def __init__(self, source: Any, outside: Outside, name: str) -> None:
        vars(self).update(_source=source, _outside=outside, _name=name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)

    def __getattr__(self, name: str) -> Any:
        value, note = getattr(self._source, name), partial(self._outside.note, name=self._name)
        if threading.get_ident() != self._outside.thread:
            return value
        if name in ("state", "state_dict", "step"):
            return self._outside.from_stream(self._source, f"{self._name}.{name}")
        if name in ("last_epoch", SCHEDULER_STEP_COUNT):
            note("counter")
            return Unknown()
        if name in ("get_last_lr", "get_lr"):
            note("counter")
            return lambda: [Unknown() for _ in self._source.optimizer.param_groups]
        if name == "param_groups":
            # torch's schedulers leave initial_lr in the groups that they drive.
            note("counter" if any("initial_lr" in group for group in value) else "rate")
            return [
                group | {"lr": Unknown()} if "initial_lr" in group else group for group in value
            ]
        return _Progress(value, self._outside, self._name) if name == "optimizer" else value
