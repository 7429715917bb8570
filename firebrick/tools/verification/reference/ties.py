"""The allowance for activations that a brick rounds to int8.

An activation that is nearly half way between two integers goes either way on a difference of 1e-7,
which moves it by a whole step, and so tips others in later layers. Eager therefore runs again with
every such tie sent up, and with every one sent down. That tips whatever a correct brick can, and
more. Where nothing is near a tie it changes nothing, and the tolerance stays that of floats.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from firebrick.export.tensors.deferred import Values
from firebrick.tools.verification.observation import Key, Observation
from firebrick.tools.verification.reference.eager import EagerError, Situation
from firebrick.tools.verification.reference.precision import Promotion
from firebrick.tools.verification.tolerance import Verdict, judge

# In steps. The first is 256 roundings of float32 in a group's largest element, which is 127 steps.
TILTS = tuple(sign * size / 256 for size in (1, 0.5, 1.5) for sign in (1, -1))
FACTOR = 3


def other_roundings(situation: Situation) -> Iterator[Observation]:
    """Runs of eager that are as right as the plain one, the cheapest first."""
    for tilt in TILTS:
        with suppress(EagerError):
            yield replace(situation, tilt=tilt).run()
    with suppress(EagerError):
        yield situation.run(Promotion())


def across_ties(
    verdicts: Mapping[Key, Verdict], eager: Observation, others: Iterator[Observation]
) -> dict[Key, Verdict]:
    """Widens the failed `verdicts` by how far the `others` are from eager, until they pass."""
    found, scales = dict(verdicts), eager.least_scales()
    while (missed := _missed(found.items())) and (other := next(others, None)):
        for key in missed:
            theirs, ours = other.tensors.get(key), eager.tensors[key]
            moved = _distance(theirs, ours, scales.get(key[0], 0.0))
            if found[key].eager_error < moved < math.inf:
                allowed = verdicts[key].allowed + FACTOR * moved
                is_ok = found[key].error <= allowed
                found[key] = replace(found[key], ok=is_ok, eager_error=moved, allowed=allowed)
    return found


def _missed(verdicts: Iterable[tuple[Key, Verdict]]) -> list[Key]:
    return [key for key, each in verdicts if not each.ok and math.isfinite(each.error)]


def _distance(values: Values | None, eager: Values, least_scale: float) -> float:
    if values is not None and values.dtype != eager.dtype:  # of the float64 run
        values = np.asarray(values).astype(eager.dtype)
    return judge(values, eager, None, least_scale=least_scale).error
