"""Detects Python and numpy generators that a call seeds from the operating system.

They are made and dropped within the call, so no snapshot holds them. Running the call again would
not show them either, if they only decide something rare.
"""

import gc
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

from firebrick.export.exclusion import in_this_thread
from firebrick.export.python_state.outside import Outside, Use
from firebrick.export.source_location import SourceLocation, is_model_code


@contextmanager
def noting_entropy(outside: Outside) -> Iterator[None]:
    """Adds to `outside` each generator that the block makes and leaves without an explicit seed."""
    # Where each generator was seeded, and whether that seed still holds. The key is its id, or None
    # for one that cannot be found.
    unseeded: dict[int | None, tuple[SourceLocation, Callable[[], bool]]] = {}
    seed, urandom = random.Random.seed, random._urandom  # type: ignore[attr-defined]

    def noting_seed(generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
        unseeded.pop(id(generator), None)
        if a is None and (location := _asking_line()):
            unseeded[id(generator)] = location, lambda: generator is not None
        seed(generator, a, *args, **kwargs)

    def noting_urandom(count: int) -> bytes:
        if None not in unseeded and (location := _asking_line()):
            bits = _unfinished_twister()
            unseeded[bits and id(bits)] = location, lambda: not bits or bits.seed_seq is not None
        return urandom(count)

    with (
        patch.object(random.Random, "seed", in_this_thread(noting_seed, seed)),
        patch.object(random, "_urandom", in_this_thread(noting_urandom, urandom)),
    ):
        try:
            yield
        finally:
            locations = [location for location, holds in unseeded.values() if holds()]
            outside.uses += [Use("entropy", "a generator with no seed", each) for each in locations]


def _asking_line() -> SourceLocation | None:
    """The model's line that asks for entropy.

    None if a library asks for its own ends, as it does to copy a generator or while it is imported.
    """
    frame: Any = sys._getframe(3)
    while frame.f_globals.get("__name__") in ("random", "secrets"):
        frame = frame.f_back
    code, is_numpys = frame.f_code, frame.f_globals.get("__name__", "").startswith("numpy.")
    if is_numpys or code.co_name == "<module>" or not is_model_code(code.co_filename):
        return None
    return SourceLocation(code.co_filename, frame.f_lineno)


def _unfinished_twister() -> Any:
    """The newest MT19937 that is still being constructed, or None.

    `RandomState(0)` first seeds its bit generator from the system, and then replaces that seed.
    That happens in compiled code, so the bit generator has to be found through the garbage
    collector.
    """
    youngest_first = itertools.chain.from_iterable(map(gc.get_objects, range(3)))
    twisters = (each for each in youngest_first if type(each) is np.random.MT19937)
    return next((each for each in twisters if not each.state["state"]["key"].any()), None)
