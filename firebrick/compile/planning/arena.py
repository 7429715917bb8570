"""Plans a program's memory: cuts it into segments, and places its scratch buffers in the arena."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from firebrick.compile.ir.costs import operations
from firebrick.compile.ir.dispatches import Dispatch, shared_lifetimes
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Kernel
from firebrick.compile.ir.packed import PackedBucket
from firebrick.compile.ir.program import Program, dispatches_of
from firebrick.compile.passes.pass_list import Optimised
from firebrick.compile.planning.segments import SegmentFunctions, cut
from firebrick.runtime import manifest
from firebrick.runtime.execution.packing import pack
from firebrick.runtime.sizes import encode, is_free, limits

# A second schedule lengthens the build, so it has to save this many bytes.
LEAST_RECOMPUTE_SAVING = 64 << 10
# Each call wakes the thread pool and is woken by it, so short segments are also compiled as one.
# A long one takes about 2 ms on 64 cores.
MOST_JOINED_DISPATCHES, LONG_SEGMENT_OPERATIONS = 1024, 10**10
MOST_COMMIT_DISPATCHES = 512


@dataclass
class Plan:
    """A program's schedules, as the manifest has them."""

    schedule: manifest.Schedule
    recompute: manifest.Schedule | None
    reads: list[int]  # the buckets of state that it reads
    operations: int
    packed: manifest.Packed | None


def plan(optimised: Optimised, functions: SegmentFunctions) -> Plan:
    """Adds the program's segments to `functions`, which the brick's programs share."""
    fast, lean = _Arena(optimised.fast, joins=True), None
    if optimised.fast.trains and fast.size > LEAST_RECOMPUTE_SAVING:
        lean = _Arena(optimised.recomputing(), joins=False)
        lean = lean if lean.size <= fast.size - LEAST_RECOMPUTE_SAVING else None
    schedules = fast.schedule(functions), lean.schedule(functions) if lean else None
    work = sum(map(operations, optimised.fast.main))
    packed: manifest.Packed | None = None
    if program := optimised.packed:
        schedule = _Arena(program, joins=True).schedule(functions)
        packed = {"schedule": schedule, "reads": _reads(dispatches_of(program.main))}
    return Plan(*schedules, _reads(dispatches_of(optimised.fast.main)), work, packed)


def plan_packing(bucket: PackedBucket, functions: SegmentFunctions) -> manifest.PackedBucket:
    """Each buffer that is computed has a segment, which is the same in every layer."""
    segments, scratch_size = [], 0
    for dispatches in bucket.computed:
        blocks = shared_lifetimes([[dispatches]], [], [])
        offsets, size = pack(list(blocks.values()))
        segments.append(functions.call(dispatches, dict(zip(blocks, offsets, strict=True))))
        scratch_size = max(scratch_size, size)
    copies = [
        (weight.place[1], weight.place[2], weight.byte_size, copy.place[2])
        for weight, copy in bucket.copied
        if weight.place and copy.place
    ]
    read = _reads([each for dispatches in bucket.computed for each in dispatches])
    return {
        "size": bucket.size,
        "sources": sorted({*read, *(source for source, *_ in copies)}),
        "scratch_size": scratch_size,
        "segments": segments,
        "copies": copies,
    }


def _reads(dispatches: Sequence[Dispatch]) -> list[int]:
    places = (buffer.place for each in dispatches for buffer in each.reads)
    return sorted({place[1] for place in places if place and place[0] == manifest.STATE})


class _Arena:
    """With `joins`, the offsets also suit running all of `main` as one segment."""

    def __init__(self, program: Program, *, joins: bool) -> None:
        self._program, main = program, dispatches_of(program.main)
        # State that is written is never paged, so a commit is cut only to bound a function's size.
        commit, most = dispatches_of(program.commit), MOST_COMMIT_DISPATCHES
        self._fills = _zero_fills(main, program.marks) if joins else {}
        self._main = self._apart(segments := cut(main))
        self._commit = [commit[at : at + most] for at in range(0, len(commit), most)]
        self._joined: list[Sequence[Dispatch]] = []
        # A GPU's segment is only a list of launches, and each cut would be a barrier among them.
        if joins and (len(segments) > 1 if program.on_gpu else _is_worth_joining(segments)):
            self._joined = self._apart([main])
        ways = [way + self._commit for way in (self._main, self._joined) if way]
        blocks = shared_lifetimes(ways or [self._commit], program.filled, program.returned)
        self._offsets: dict[Buffer, int] = {}
        self.size = 0
        if program.on_gpu:
            filled = set(program.filled)
            assert all(filled.isdisjoint(each.writes) for each in main + commit), program.name
            self._append(program.filled)
            self._append([program.flags, *program.outputs])
        self._host_size = self.size
        others = {buffer: life for buffer, life in blocks.items() if buffer not in self._offsets}
        offsets, size = pack(list(others.values()))
        self._offsets |= {x: self.size + at for x, at in zip(others, offsets, strict=True)}
        self.size += size

    def _append(self, buffers: Iterable[Buffer]) -> None:
        """Gives them a range of their own. A call's copy of it can end with its last free array."""
        for buffer in sorted(buffers, key=lambda each: (is_free(each.size), each.byte_size)):
            self._offsets[buffer] = self.size
            self.size += manifest.aligned(max(buffer.byte_size, 1))

    def schedule(self, functions: SegmentFunctions) -> manifest.Schedule:
        offsets, program = self._offsets, self._program
        schedule: manifest.Schedule = {
            "scratch_size": self.size,
            "inputs": [offsets[buffer] for buffer in program.inputs],
            "outputs": [offsets[buffer] for buffer in program.outputs],
            "key": offsets[program.key] if program.key else None,
            "flags": offsets[program.flags],
            "segments": self._calls(functions, self._main),
            "joined": self._calls(functions, self._joined),
            "commit": self._calls(functions, self._commit),
        }
        if program.sizes:
            schedule["sizes"], schedule["extents"] = offsets[program.sizes], self._extents()
        if program.on_gpu:
            schedule["host_size"] = self._host_size
        return schedule

    def _apart(self, segments: Sequence[Sequence[Dispatch]]) -> list[Sequence[Dispatch]]:
        """Each fill becomes a segment of its own, which a whole step can leave out."""
        return [list(run) for x in segments for _, run in itertools.groupby(x, self._fills.get)]

    def _calls(
        self, functions: SegmentFunctions, segments: Sequence[Sequence[Dispatch]]
    ) -> list[manifest.Segment]:
        calls = functions.calls(segments, self._offsets)
        for call, (first, *_) in zip(calls, segments, strict=True):
            if marks := self._fills.get(first):
                call["marks"] = self._offsets[marks]
        return calls

    def _extents(self) -> list[tuple[manifest.Formula, list[int]]]:
        starts: dict[int, set[int]] = defaultdict(set)
        for buffer, offset in self._offsets.items():
            starts[buffer.size * buffer.dtype.itemsize].add(offset)
        return [(encode(length), sorted(offsets)) for length, offsets in starts.items()]


def _zero_fills(main: Sequence[Dispatch], marks: Mapping[Buffer, Buffer]) -> dict[Dispatch, Buffer]:
    """The dispatches that only fill a sparse gradient with zeros, each with that one's marks."""
    firsts = {buffer: each for each in reversed(main) for buffer in each.writes if buffer in marks}
    return {
        each: marks[buffer]
        for buffer, each in firsts.items()
        if each.writes == [buffer]
        and isinstance(each.statement, Kernel)
        and not each.statement.main_op
    }


def _is_worth_joining(segments: Sequence[Sequence[Dispatch]]) -> bool:
    statements = [each.statement for segment in segments for each in segment]
    is_few = len(segments) > 1 and len(statements) <= MOST_JOINED_DISPATCHES
    least = sum(limits(operations(statement))[0] for statement in statements)
    return is_few and least < len(segments) * LONG_SEGMENT_OPERATIONS
