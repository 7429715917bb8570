"""Orders a GPU's dispatches so that the chain of launches that wait for each other is short.

Each moves up into an earlier concurrent group, if that follows all that it depends on. So a
weight's gradient runs beside the next input's, and a copy of filters beside the layer before.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from firebrick.compile.ir.dispatches import Dispatch, lifetimes, writes_apart
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Loop
from firebrick.compile.ir.program import Program, dispatches_of
from firebrick.runtime.execution.packing import load_over_time

# A dispatch moves up by only a few groups, since paging follows the order of the weights. One with
# nothing but small buffers goes on to a round number, where it meets others to be merged with.
REACH, SMALL_BYTES = 4, 16 << 10
ROUND_WITH_STATE, ROUND_WITHOUT = 8, 256
# Results that are made early may add this share to the arena, or this many bytes.
GROWTH, FREE_BYTES = 1 / 8, 1 << 20


def schedule_launches(program: Program) -> Program:
    main = dispatches_of(program.main)
    blocks = lifetimes([[each] for each in main], program.filled, program.live_out)
    peak = int(load_over_time(list(blocks.values()), len(main)).max())
    levels = _Levels(max(int(GROWTH * peak), FREE_BYTES), program.filled)
    for each in main:
        levels.add(each)
    return replace(program, main=levels.in_order())


@dataclass
class _Uses:
    """A buffer's latest writers, which write different elements, and the levels around them."""

    writers: list[Dispatch] = field(default_factory=list)
    before: int = -1  # the last level that those writers had to follow
    written: int = -1
    read: int = -1  # since they wrote


class _Levels:
    """A level is a concurrent group, and then any loops, which run alone and in their order."""

    def __init__(self, budget: int, filled: Sequence[Buffer]) -> None:
        self._budget, self._existing = budget, set(filled)
        self._levels: list[list[Dispatch]] = [[]]
        self._early = [0]  # the bytes in each level that the first order would not have yet
        self._uses: dict[Buffer, _Uses] = defaultdict(_Uses)

    def add(self, dispatch: Dispatch) -> None:
        after = max([-1, *(self._uses[buffer].written for buffer in dispatch.reads)])
        for buffer in dispatch.writes:
            uses = self._uses[buffer]
            is_apart = uses.read < 0 and writes_apart(dispatch, uses.writers, buffer)
            if not is_apart or buffer in dispatch.reads:
                uses = self._uses[buffer] = _Uses(before=max(uses.written, uses.read))
            after = max(after, uses.before)
        level = self._level(dispatch, after)
        if level == len(self._levels):
            self._levels.append([])
            self._early.append(0)
        self._levels[level].append(dispatch)
        for uses in (self._uses[buffer] for buffer in dispatch.reads):
            uses.read = max(uses.read, level)
        for uses in (self._uses[buffer] for buffer in dispatch.writes):
            uses.writers.append(dispatch)
            uses.written = max(uses.written, level)

    def in_order(self) -> list[Dispatch]:
        return [
            each
            for level in self._levels
            for each in sorted(level, key=lambda each: isinstance(each.statement, Loop))
        ]

    def _level(self, dispatch: Dispatch, after: int) -> int:
        new = [each for each in dispatch.writes if not each.place and each not in self._existing]
        self._existing.update(new)
        level, size = len(self._levels) - 1, sum(each.byte_size for each in new)
        if isinstance(dispatch.statement, Loop):
            return level
        first = level - REACH
        if all(each.byte_size <= SMALL_BYTES for each in dispatch.buffers):
            has_state = any(each.place for each in dispatch.buffers)
            first -= first % (ROUND_WITH_STATE if has_state else ROUND_WITHOUT)
        first = max(first, after + 1)
        while level > first and self._early[level - 1] + size <= self._budget:
            level -= 1
            self._early[level] += size
        return max(level, first)
