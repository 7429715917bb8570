"""Trades time for memory: forget what the backward pass needs, and compute it again there.

The forward pass is cut into groups, at the places where the least is passed on. Only what crosses
a cut is kept, so memory grows as the square root of depth (Chen, Xu, Zhang and Guestrin, 2016).
Kernels are pure and random draws are counter-based, so the second run gives the same bits.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from firebrick.compile.ir.dispatches import Dispatch, lifetimes
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.program import Program, dispatches_of
from firebrick.runtime.execution.packing import Block, load_over_time

# A finer cut repeats more work, so it has to save at least this share.
LEAST_GAIN = 0.03


def recompute_activations(program: Program) -> Program:
    """Tries ever finer cuts, and keeps the one with the lowest peak of live bytes."""
    dispatches, loss = dispatches_of(program.main), program.outputs[0]
    inputs, kept = program.filled, program.live_out

    def peak(candidate: Sequence[Dispatch]) -> int:
        blocks = lifetimes([[each] for each in candidate], inputs, kept)
        return int(load_over_time(list(blocks.values()), len(candidate)).max())

    timeline = _Timeline(dispatches, loss, kept)
    best, least, misses, groups = list(dispatches), peak(dispatches), 0, 2.0
    while misses < 3:
        candidate = timeline.replaying(timeline.cuts(round(groups)))
        misses, groups = misses + 1, groups * 1.4
        if (size := peak(candidate)) < (1 - LEAST_GAIN) * least:
            best, least, misses = candidate, size, 0
    return replace(program, main=best)


class _Timeline:
    """A training program's dispatches. The backward pass starts once the loss is written."""

    def __init__(
        self, dispatches: Sequence[Dispatch], loss: Buffer, kept: Sequence[Buffer]
    ) -> None:
        self._dispatches = dispatches
        self._last_write = {b: time for time, each in enumerate(dispatches) for b in each.writes}
        self._backward = backward = self._last_write[loss] + 1
        self._forward = lifetimes([[each] for each in dispatches[:backward]], [], [])
        self._first_use_after: dict[Buffer, int] = {}
        for time in reversed(range(backward, len(dispatches))):
            self._first_use_after |= dict.fromkeys(dispatches[time].buffers, time)
        self._kept = set(kept)
        # A scalar weighs nothing, and would only break ties between cuts at random.
        blocks = [(buffer, life) for buffer, life in self._forward.items() if buffer.size != 1]
        saved = [
            Block(s.size, s.first + 1, backward) for b, s in blocks if b in self._first_use_after
        ]
        self._saved_before = load_over_time(saved, backward)
        crossing = [life._replace(first=life.first + 1) for _, life in blocks]
        self._crossing = load_over_time(crossing, backward)

    def cuts(self, groups: int) -> list[int]:
        """Where the groups start. They are cut from the end, as the last is never recomputed."""
        saved, cuts = self._saved_before, [self._backward]
        budget = saved[-1] / groups
        while saved[stop := cuts[-1]] > budget:
            low, high = np.searchsorted(saved, saved[stop] - np.array([budget, budget / 2]))
            low = min(low, stop - 1)
            cuts.append(int(low + self._crossing[low : min(high + 1, stop)].argmin()))
        return [0, *reversed(cuts[1:])]

    def replaying(self, cuts: Sequence[int]) -> list[Dispatch]:
        replays: dict[int, list[Dispatch]] = defaultdict(list)
        again: dict[Buffer, Buffer] = {}
        for start, stop in itertools.pairwise(cuts):
            forgotten = self._forgettable(start, stop)
            if wanted := forgotten & self._first_use_after.keys():
                again |= {buffer: Buffer(buffer.dtype, buffer.size) for buffer in forgotten}
                time = min(self._first_use_after[buffer] for buffer in wanted)
                replays[time] += self._replay(start, stop, wanted, forgotten, again)
        result = list(self._dispatches[: self._backward])
        for time in range(self._backward, len(self._dispatches)):
            result += [*replays[time], self._dispatches[time].renamed(again)]
        return result

    def _forgettable(self, start: int, stop: int) -> set[Buffer]:
        """The group's own buffers, if everything that they are made from is still as it was."""
        group = list(enumerate(self._dispatches[start:stop], start))
        found = {
            buffer
            for _, each in group
            for buffer in each.writes
            if (life := self._forward.get(buffer)) and buffer not in self._kept
            if start <= life.first and max(life.last, self._last_write[buffer]) < stop
        }
        count = -1
        while count != (count := len(found)):
            for time, each in group:
                if any(self._last_write.get(b, -1) >= time and b not in found for b in each.reads):
                    found.difference_update(each.writes)
        return found

    def _replay(
        self,
        start: int,
        stop: int,
        wanted: set[Buffer],
        forgotten: set[Buffer],
        again: dict[Buffer, Buffer],
    ) -> list[Dispatch]:
        needed, replay = set(wanted), []
        for each in reversed(self._dispatches[start:stop]):
            if not needed.isdisjoint(each.writes):
                needed.update(forgotten.intersection(each.reads))
                # Its other results were kept, and may have been added to since.
                unused = {b: Buffer(b.dtype, b.size) for b in each.writes}
                replay.append(
                    each.renamed(unused | {b: again[b] for b in each.buffers if b in forgotten})
                )
        return replay[::-1]
