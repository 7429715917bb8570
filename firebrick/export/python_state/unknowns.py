"""Symbolic values for Python state that changes between calls, to find out whether it matters."""

import builtins
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import numpy as np

from firebrick.export.python_state.places import Contents, Place
from firebrick.export.source_location import is_model_code

_LONG_HISTORY = 50_000
_MOST_CALLS = 1 << 17
# A loop that trims a list takes another path at every length, so the search has to stop.
_MOST_PATHS = 8


class Unknown:
    """Replaces a value that keeps changing.

    It can be incremented and stored, but reading raises.
    """

    def _stays_unknown(self, *_: Any) -> "Unknown":
        return self

    def _used(self, *_: Any) -> Any:
        raise TypeError("its value is needed")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _stays_unknown
    __bool__ = __eq__ = __ne__ = __hash__ = _used

    def __format__(self, _: str) -> str:
        return "?"


def make_unknown(changes: Iterable[tuple[Place, Any]]) -> None:
    """Puts an `Unknown` under each of these keys."""
    keys: dict[Place, list[Any]] = {}
    for place, key in changes:
        keys.setdefault(place, []).append(key)
    for place, changed in keys.items():
        if place.kind == "items":
            # The history is long, to reach code that waits until it has collected enough.
            with suppress(TypeError):  # a set cannot hold it
                place.write(dict.fromkeys(range(_LONG_HISTORY), Unknown()))
        elif place.kind == "names":
            place.write(place.read() | dict.fromkeys(changed, Unknown()))


class Lengths:
    """Finds the lengths of growing and shrinking containers at which a call takes another path.

    Inside `at`, `len` returns an int that also holds every future length, 0, 1, 2 or more items
    later. Each comparison of that int then tells which of those lengths take the same path.
    """

    def __init__(self, growth: Mapping[Place, int]) -> None:
        """`growth` is 1 for a container that grows, and -1 for one that shrinks."""
        self._growth, self._later = growth, np.arange(_MOST_CALLS)
        self._alike = np.ones(_MOST_CALLS, bool)

    def distances(self) -> Iterator[int]:
        """Yields how many items ahead to look, once for each distinct path, starting with 0.

        The caller must run the call under `at` for each before it asks for the next.
        """
        untried = np.ones(_MOST_CALLS, bool)
        for _ in range(_MOST_PATHS):
            if untried.any():
                self._alike[:] = True
                yield (distance := int(untried.argmax()))
                untried &= ~self._alike
                untried[distance] = False
        # Code can see that a container is empty without asking for its length.
        if -1 in self._growth.values():
            yield _MOST_CALLS - 1

    @contextmanager
    def at(self, distance: int) -> Iterator[None]:
        for place, step in self._growth.items():
            place.write(_resized(place, step * distance))
        steps = {id(place.container): step for place, step in self._growth.items()}

        def length(sized: Any) -> int:
            if id(sized) in steps and is_model_code(sys._getframe(1).f_code.co_filename):
                later = plain(sized) + steps[id(sized)] * (self._later - distance)
                return _Length(plain(sized), later.clip(min=0), self._alike)
            return plain(sized)

        plain = len
        with patch.object(builtins, "len", length):
            yield


def _resized(place: Place, change: int) -> Contents:
    """Its contents without the last items, or with the last one repeated under other keys."""
    items = list((contents := place.read()).items())
    if change <= 0 or not items:
        return dict(items[: max(0, len(items) + change)])
    keys = itertools.islice((n for n in itertools.count() if n not in contents), change)
    is_set = isinstance(place.container, set)
    return contents | {key: object() if is_set else items[-1][1] for key in keys}


def _arithmetic(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Returns the method for `operation`, and its reflected form."""

    def method(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        now = operation(*(getattr(each, "now", each) for each in (left, right)))
        with np.errstate(all="ignore"):
            later = operation(*(getattr(each, "later", each) for each in (left, right)))
        alike = next(each.alike for each in (left, right) if isinstance(each, _Futures))
        if isinstance(now, bool):
            alike &= later == now
            return now
        return (_Length if isinstance(now, int) else _Ratio)(now, later, alike)

    return method, lambda right, left: method(left, right)


class _Futures:
    now: Any
    later: np.ndarray
    alike: np.ndarray  # the futures in which every comparison so far had the same outcome

    def __new__(cls, now: Any, later: np.ndarray, alike: np.ndarray) -> Any:
        self = super().__new__(cls, now)  # type: ignore[call-arg]
        self.now, self.later, self.alike = now, later, alike
        return self

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __and__, __rand__ = _arithmetic(operator.and_)
    __lt__, __gt__ = _arithmetic(operator.lt)
    __le__, __ge__ = _arithmetic(operator.le)
    __eq__, __ne__ = _arithmetic(operator.eq)[0], _arithmetic(operator.ne)[0]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        """A lookup compares against unseen keys, so every other length may take another path."""
        self.alike &= self.later == self.now
        return hash(self.now)


class _Length(_Futures, int):
    pass


class _Ratio(_Futures, float):
    pass
