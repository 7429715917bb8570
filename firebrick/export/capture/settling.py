"""Shows from traces alone that a side effect is harmless, which spares many runs of eager torch.

Libraries often note a setting on the first call, as transformers does the kind of its labels. If a
trace assigns only plain values, no input or weight decided them. So it is enough that the next call
assigns nothing new, and that each call has the same graph with those values as without them.
"""

from collections.abc import Callable
from typing import Any

from firebrick.export.capture.branches import Traced, outline
from firebrick.export.python_state.places import MISSING, SCALARS, Contents, Place
from firebrick.export.replica import Change, Replica

Assignments = frozenset[tuple[Change, str, Any]]
"""Each attribute with its new value, and with that value's repr, since 1 equals True."""
Outcome = tuple[Traced, Assignments | None]


def assignments_of(replica: Replica) -> Assignments | None:
    """What its last call changed. None unless that only gave the model plain values."""
    found = set()
    for change in replica.changes:
        place, key = change
        value = replica.carried.get(place, {}).get(key, MISSING)
        is_models = place.kind == "names" and place in replica.originals.snapshot.contents
        # A replica sets each module's mode anew, so that could not be carried to the next trace.
        if not is_models or key == "training" or type(value) not in SCALARS:
            return None
        found.add((change, repr(value), value))
    return frozenset(found)


def contents_with(assignments: Assignments) -> dict[Place, Contents]:
    contents: dict[Place, Contents] = {}
    for (place, key), _, value in assignments:
        contents.setdefault(place, place.read())[key] = value
    return contents


class TracedCall:
    def __init__(self, first: Outcome, retrace: Callable[[Assignments], Outcome | None]) -> None:
        """`retrace` traces the call again after those assignments. It gives None on a failure."""
        self._outline, self._assignments, self._retrace = _outline(first[0]), first[1], retrace
        self._later: dict[Assignments, tuple[bool, Assignments | None]] = {}

    def cannot_affect(self, reader: "TracedCall") -> bool:
        if (made := self._assignments) is None:
            return False
        return self._after(made) == (True, frozenset()) and reader._after(made)[0]

    def _after(self, made: Assignments) -> tuple[bool, Assignments | None]:
        """Whether its graph stays the same, and what it then assigns."""
        if made not in self._later:
            found = self._retrace(made)
            self._later[made] = (
                (_outline(found[0]) == self._outline, found[1]) if found else (False, None)
            )
        return self._later[made]


def _outline(traced: Traced) -> Any:
    return outline(traced), list(traced.branches)
