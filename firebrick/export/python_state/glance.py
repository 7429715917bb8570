"""Tells quickly that a snapshot's places are unchanged. jit asks before every call."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from firebrick.export.python_state.places import MISSING, Place
from firebrick.export.torch_compat import dict_version

_chain = itertools.chain.from_iterable


class Glance:
    """Compares places all together, with no Python for each. It leaves out the `others`."""

    def __init__(self, places: Iterable[Place]) -> None:
        self.others: list[Place] = []
        empty, plain, ordered, lists = (list[Any]() for _ in range(4))
        self._getters, self._names = list[Any](), list[str]()
        for place in places:
            whole = place.container if place.mapping is None else place.mapping
            if place.scope:
                self._getters += [place.scope[0].get] * len(place.scope[1])
                self._names += place.scope[1]
            elif whole is None:
                self.others.append(place)
            elif not len(whole):
                empty.append(whole)
            else:
                kind = lists if place.mapping is None else plain if type(whole) is dict else ordered
                kind.append(whole)
        self._empty, self._plain = empty, _Contents(plain, [])
        self._rest, self._dicts = _Contents(ordered, lists), plain
        self._versions, self._named = self._present_versions(), list(self._present_names())

    def sees_no_change(self) -> bool:
        # A step leaves the processor's caches cold. Copying a list touches its items in a tight
        # loop, so that their cache misses overlap.
        if any(self._empty.copy()) or not self._rest.are_same():
            return False
        if not all(map(operator.is_, self._present_names(), self._named)):
            return False
        versions = self._present_versions()
        if versions is None or versions != self._versions:
            if not self._plain.are_same():
                return False
            self._versions = versions  # as after model.eval() and then model.train()
        return True

    def _present_versions(self) -> list[int] | None:
        return list(map(dict_version, self._dicts.copy())) if dict_version else None

    def _present_names(self) -> Iterable[Any]:
        return map(operator.call, self._getters, self._names, itertools.repeat(MISSING))


class _Contents:
    """The very objects that some dicts and other containers hold."""

    def __init__(self, dicts: list[Any], others: list[Any]) -> None:
        self._dicts, self._all = dicts, dicts + others
        self._sizes, self._items = list(map(len, self._all)), list(self._present())

    def are_same(self) -> bool:
        is_as_long = self._sizes == list(map(len, self._all))
        return is_as_long and all(map(operator.is_, self._items, self._present()))

    def _present(self) -> Iterable[Any]:
        return itertools.chain(_chain(self._all), _chain(map(dict.values, self._dicts)))
