"""The race check agrees, on random kernels, with comparing every pair of accesses."""

from collections import defaultdict
from itertools import combinations
from random import Random

import numpy as np
import pytest

from tests.support import cuda

pytestmark = pytest.mark.standin

BARRIER, WARP_BARRIER = "bar.sync 0;", "bar.warp.sync -1;"
THREADS = 40


def random_kernel(random, space):
    """A body of three accesses, the barrier before each, and who touches each byte and how."""
    body, barriers, touches = "mov.u32 %r5, tile;", [], defaultdict(list)
    for step in range(3):
        size, writes = random.choice([1, 2, 4, 16]), random.random() < 0.5
        stride, shift = random.choice([0, 1, 1, 1, 3]), random.choice([0, 0, 1, 32, 100])
        first, count = random.choice([0, 1, 33]), random.choice([1, 1, 2, 32, THREADS])
        apart = random.choice([0, 4096, 4096]) if space == "global" else 0
        barriers.append(random.choice(["", WARP_BARRIER, BARRIER]))
        kind, data = ("v4.u32", "{%r1, %r3, %r4, %r6}") if size == 16 else (f"u{8 * size}", "%r1")
        place = "[%d0]" if space == "global" else "[%r0]"
        access = f"st.{space}.{kind} {place}, {data}"
        if not writes:
            access = f"ld.{space}.{kind} {data}, {place}"
        # No two stores have a byte in common, since writing what is already there is no race.
        body += f"""{barriers[-1]} mad.lo.u32 %r1, %b, {THREADS}, %t;
            add.u32 %r1, %r1, {2 * THREADS * step + 1}; mul.lo.u32 %r1, %r1, 0x01010101;
            mov.b32 %r3, %r1; mov.b32 %r4, %r1; mov.b32 %r6, %r1;
            mad.lo.u32 %r0, %t, {stride * size}, {shift * size}; mad.lo.u32 %r0, %b, {apart}, %r0;
            mad.wide.u32 %d0, %r0, 1, %x0; add.u32 %r0, %r0, %r5;
            sub.u32 %r2, %t, {first}; setp.lt.u32 %p0, %r2, {count}; @%p0 {access};"""
        for block in range(2 if space == "global" else 1):
            for thread in range(first, min(first + count, THREADS)):
                start = block * apart + (thread * stride + shift) * size
                for byte in range(start, start + size):
                    touches[byte].append((step, block, thread, writes))
    return body, barriers, touches


def race(barriers, earlier, later):
    steps, blocks, threads, writes = zip(earlier, later, strict=True)
    between = barriers[steps[0] + 1 : steps[1] + 1]
    one_warp = threads[0] // 32 == threads[1] // 32
    ordered = threads[0] == threads[1] or BARRIER in between or (one_warp and any(between))
    return any(writes) and not (ordered and blocks[0] == blocks[1])


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("trials", [50, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_race_is_found_if_and_only_if_there_is_one(host, space, trials):
    random, verdicts = Random(0), set()
    for _ in range(trials):
        body, barriers, touches = random_kernel(random, space)
        with cuda.faults() as found:
            host.run(host.kernel(body), np.zeros(2048, np.uint32), grid=2, block=THREADS)
        pairs = (pair for each in touches.values() for pair in combinations(each, 2))
        assert bool(found) == any(race(barriers, *pair) for pair in pairs), body
        verdicts.add(bool(found))
    assert verdicts == {True, False}
