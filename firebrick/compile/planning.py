"""Gives each scratch buffer a place in the arena, reusing the bytes of dead ones."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from firebrick.compile.kernels.expressions import Buffer
from firebrick.compile.kernels.ir import Loop, Step
from firebrick.runtime.manifest import aligned

ARENA = "arena"


def plan_arena(steps: Sequence[Step], inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> int:
    """Set every scratch buffer's `place`, and return the arena's size."""
    first, last = dict.fromkeys(inputs, -1), dict.fromkeys(inputs, -1)
    end = _record_lifetimes(steps, 0, first, last)
    for buffer in outputs:
        first.setdefault(buffer, -1)
        last[buffer] = end
    born, dying = defaultdict(list), defaultdict(list)
    for buffer in first:
        if buffer.place is None:
            born[first[buffer]].append(buffer)
            dying[last[buffer]].append(buffer)
    taken: list[tuple[int, int]] = []
    extents, size = {}, 0
    for time in range(-1, end + 1):
        for buffer in born[time]:
            length = aligned(max(buffer.byte_size, 1))
            start = _tightest_gap(taken, length)
            buffer.place, extents[buffer] = (ARENA, start), (start, start + length)
            bisect.insort(taken, extents[buffer])
            size = max(size, start + length)
        for buffer in dying[time]:
            taken.remove(extents[buffer])
    return size


def collide(first: Step, second: Step) -> bool:
    """Whether either writes bytes that the other uses, now that buffers have their places."""
    return any(
        _overlap(written, used)
        for writer, user in ((first, second), (second, first))
        for written in writer.writes
        for used in user.reads | user.writes
    )


def _overlap(a: Buffer, b: Buffer) -> bool:
    assert a.place is not None and b.place is not None
    return a.place[0] == b.place[0] and -a.byte_size < a.place[1] - b.place[1] < b.byte_size


def _record_lifetimes(
    steps: Sequence[Step], time: int, first: dict[Buffer, int], last: dict[Buffer, int]
) -> int:
    for step in steps:
        start, touched = time, step.reads | step.writes
        if isinstance(step, Loop):
            # Every turn needs what existed before the loop; the body's own buffers die with a turn.
            touched = {buffer: None for buffer in touched if buffer in first}
            time = _record_lifetimes(step.body, time, first, last)
        for buffer in touched:
            first.setdefault(buffer, start)
            last[buffer] = time
        time += 1
    return time


def _tightest_gap(taken: Sequence[tuple[int, int]], length: int) -> int:
    best, end = None, 0
    for start, stop in taken:
        if start - end >= length and (best is None or start - end < best[0]):
            best = start - end, end
        end = stop
    return end if best is None else best[1]
