"""Weights in the form that kernels read, which are computed once and shared by clones.

A state holds a packed bucket only for as long as its sources keep their values.
"""

from collections.abc import Iterable

from firebrick.runtime.format.storage import Memory
from firebrick.runtime.manifest import ARENA, STATE, PackedBucket, Segment, aligned
from firebrick.runtime.state.state import State
from firebrick.runtime.system.interrupts import stop_if_interrupted
from firebrick.runtime.system.iree import Executor


def working_bytes(number: int, packed: PackedBucket) -> int:
    """What `pack` needs beside the bucket itself: scratch, and a copy of one segment's weights."""
    copies = (sum(map(aligned, _source_sizes(each, number))) for each in packed["segments"])
    return aligned(packed["scratch_size"]) + max(copies, default=0)


def borrow_packed(state: State, others: Iterable[State]) -> None:
    """Share the packed buckets that other states have made from the same storages."""
    with state.catalogue.lock:
        wanted = {n: each for n, each in state.catalogue.packed.items() if n not in state.storages}
        for other in others if wanted else ():
            for number in wanted.keys() & other.storages.keys():
                if all(
                    state.storages[n] is other.storages.get(n) for n in wanted[number]["sources"]
                ):
                    state.replace([(number, other.storages[number])])
                    del wanted[number]


def pack(state: State, numbers: list[int], executor: Executor) -> None:
    """Compute these packed buckets. Their sources are copied, so a file's are never mapped."""
    described = state.catalogue.packed
    working = Memory.zeros(max(working_bytes(number, described[number]) for number in numbers))
    for number in numbers:
        packed = described[number]
        target = Memory.zeros(packed["size"])
        for source, start, size, at in packed["copies"]:
            target.fetch(at, state.storages[source], start, size)
        threaded = executor.threaded((each["function"] for each in packed["segments"]), ())
        for segment in packed["segments"]:
            stop_if_interrupted()
            buffers, free = [], aligned(packed["scratch_size"])
            for kind, bucket, start, size in segment["arguments"]:
                if kind == ARENA or bucket == number:
                    buffers.append((working if kind == ARENA else target).buffer(start, size))
                else:
                    working.fetch(free, state.storages[bucket], start, size)
                    buffers.append(working.buffer(free, size))
                    free += aligned(size)
            function = segment["function"]
            invoke, *arguments = executor.prepare(function, buffers, function in threaded)
            invoke(*arguments)
        state.replace([(number, target)])


def _source_sizes(segment: Segment, number: int) -> list[int]:
    return [size for kind, n, _, size in segment["arguments"] if kind == STATE and n != number]
