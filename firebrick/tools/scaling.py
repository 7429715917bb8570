"""Predicts a call's time on any number of threads, from the time of each workgroup on one.

It follows IREE's task executor, in `hal/drivers/local_task/block_processor.c` and `task/tuning.h`.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from firebrick.compile.codegen.iteration import CLAIM

SPIN_SECONDS = 10e-6  # a thread that waits longer at a barrier sleeps


class Work(NamedTuple):
    """One dispatch, with the bytes that it moves and the seconds of each workgroup."""

    kernel: str
    origin: str
    traffic: int
    workgroups: Sequence[float]
    gap: int = 1  # of this many workgroups only the first has work; see `claim_singly`


class Submission(NamedTuple):
    """Groups of concurrent dispatches, with a barrier between any two."""

    groups: list[list[Work]]
    is_pooled: bool  # or else it is too small to repay the threads, and runs on the caller's


class Overheads(NamedTuple):
    """What the thread pool adds to each of these, in seconds."""

    submission: float
    barrier: float
    dispatch: float


@dataclass(frozen=True)
class Timeline:
    """One call on one thread. `python` is its seconds outside compiled code."""

    submissions: Sequence[Submission]
    python: float

    @property
    def dispatches(self) -> Iterator[Work]:
        return (work for each in self.submissions for group in each.groups for work in group)

    @property
    def seconds(self) -> float:
        return self.python + sum(sum(work.workgroups) for work in self.dispatches)


@dataclass
class Prediction:
    """`losses` and `overheads` are the seconds that the call takes beyond perfect scaling."""

    threads: int
    seconds: float = 0.0
    bounded_seconds: float = 0.0  # if all traffic is bounded by the memory's bandwidth
    losses: list[tuple[Work, float]] = field(default_factory=list)
    overheads: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def predict(timeline: Timeline, threads: int, costs: Overheads, bandwidth: float) -> Prediction:
    """`bandwidth` is in bytes a second, for all threads together."""
    found, starved = Prediction(threads), 0.0
    overheads = found.overheads
    overheads["python"] = timeline.python * (1 - 1 / threads)
    for groups, is_pooled in timeline.submissions:
        if not is_pooled or threads == 1:
            dispatches = (work for group in groups for work in group)
            found.losses += [(x, sum(x.workgroups) * (1 - 1 / threads)) for x in dispatches]
            continue
        overheads["submissions"] += costs.submission
        overheads["barriers"] += costs.barrier * (len(groups) - 1)
        overheads["dispatches"] += costs.dispatch * sum(map(len, groups))
        starts = [0.0] * threads
        for group in groups:
            ends, last = _run(group, starts)
            busy = sum(sum(work.workgroups) for work in group)
            seconds = max(ends)
            found.losses.append((last, seconds - busy / threads))
            moving = min(sum(work.traffic for work in group) / bandwidth, busy)
            starved += max(moving - seconds, 0)
            # A submission wakes the pool and then the caller, so one waking is half of it. The
            # first thread to run out of work keeps watch, and never sleeps.
            waits = sorted(seconds - end for end in ends)
            starts = [0.0, *(costs.submission / 2 * (x > SPIN_SECONDS) for x in waits[:-1])]
    lost = sum(seconds for _, seconds in found.losses) + sum(overheads.values())
    found.seconds = timeline.seconds / threads + lost
    found.bounded_seconds = found.seconds + starved
    return found


def _run(group: Sequence[Work], starts: Sequence[float]) -> tuple[list[float], Work]:
    """When each thread ends, and the dispatch that ends last.

    A thread that starts only after the others have claimed everything is not waited for.
    """
    free, ends = sorted((start, n) for n, start in enumerate(starts)), [0.0] * len(starts)
    last, latest = group[0], 0.0
    for work in group:
        claim = CLAIM if len(work.workgroups) >= CLAIM * len(starts) else 1
        for first in range(0, len(work.workgroups), claim):
            start, thread = free[0]
            ends[thread] = start + sum(work.workgroups[first : first + claim])
            heapq.heapreplace(free, (ends[thread], thread))
            if ends[thread] > latest:
                last, latest = work, ends[thread]
    return ends, last
