"""Cuts programs into segments, and compiles equal segments once.

A segment is one call from the runtime, which can move state in and out between two of them.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import kernels
from firebrick.runtime import manifest

# The weights and gradients that a segment may use, unless one kernel alone has more. Paging has to
# keep that much in memory.
MAX_STATE_BYTES = 4 << 20
# Segments that repeat have at least this many dispatches, since each call has a cost.
SHORTEST = 16
LEAST_REPEATS = 3
_CONTEXT = 4

Place = tuple[str, int, int]
"""(arena, state or gradient; bucket; byte offset)"""


def cut(dispatches: Sequence[Dispatch]) -> list[Sequence[Dispatch]]:
    """Repeated blocks are cut alike. Between them, segments are as long as they may be."""
    bounds = itertools.pairwise(
        [0, *_anchors([each.structural_key for each in dispatches]), len(dispatches)]
    )
    pieces = [piece for start, stop in bounds for piece in _capped(dispatches[start:stop])]
    signatures = [_signature(piece)[0] for piece in pieces]
    counts = Counter(signatures)
    segments: list[Sequence[Dispatch]] = []
    pairs = zip(pieces, signatures, strict=True)
    for repeats, run in itertools.groupby(pairs, lambda pair: counts[pair[1]] >= LEAST_REPEATS):
        members = [piece for piece, _ in run]
        segments += members if repeats else _capped(list(itertools.chain(*members)))
    return segments


def _anchors(structural_keys: Sequence[int]) -> Iterator[int]:
    """Cut points that depend only on nearby kernels, so that a repeated block is cut alike."""
    ranks = [hash(tuple(structural_keys[at : at + _CONTEXT])) for at in range(len(structural_keys))]
    previous = 0
    for at in range(SHORTEST, len(structural_keys) - SHORTEST):
        if at - previous >= SHORTEST and ranks[at] == min(ranks[at - SHORTEST : at + SHORTEST]):
            yield (previous := at)


def _capped(dispatches: Sequence[Dispatch]) -> list[list[Dispatch]]:
    pieces: list[list[Dispatch]] = []
    used: set[Buffer] = set()
    for each in dispatches:
        own = {buffer for buffer in each.buffers if buffer.place}
        if not pieces or (own - used and used and _size(own | used) > MAX_STATE_BYTES):
            pieces.append([])
            used = set()
        pieces[-1].append(each)
        used |= own
    return pieces


def _size(buffers: set[Buffer]) -> int:
    return sum(buffer.byte_size for buffer in buffers)


def _signature(dispatches: Sequence[Dispatch]) -> tuple[Hashable, list[Buffer]]:
    """Equal for segments that differ only in their buffers, which are listed by first use."""
    numbers: dict[Buffer, int] = {}
    signature = tuple(
        (
            each.structural_key,
            *[numbers.setdefault(buffer, len(numbers)) for buffer in each.buffers],
        )
        for each in dispatches
    )
    return signature, list(numbers)


@dataclass
class SegmentFunction:
    """The function that a set of equal segments share, and each call of it."""

    name: str
    dispatches: Sequence[Dispatch]
    buffers: list[Buffer]
    calls: list[tuple[manifest.Segment, list[Place]]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # of its arguments
    places: dict[Buffer, tuple[int, int]] = field(default_factory=dict)  # (argument, offset)
    is_whole: bool = False  # whether it is all of some program's `main` or `commit`

    def choose_arguments(self) -> None:
        """Each argument costs time, so buffers that keep their distance in all calls share one."""
        _, first = self.calls[0]
        together = defaultdict(list)
        for number, (_, _, start) in enumerate(first):
            moves = (places[number] for _, places in self.calls)
            together[tuple((kind, bucket, at - start) for kind, bucket, at in moves)].append(number)
        for moves, numbers in together.items():  # type: ignore[assignment]
            base, size = min(first[number][2] for number in numbers), 0
            for number in numbers:
                buffer, offset = self.buffers[number], first[number][2] - base
                self.places[buffer] = len(self.sizes), offset
                size = max(size, offset + max(buffer.byte_size, 1))
            self.sizes.append(size)
            for (segment, _), (kind, bucket, move) in zip(self.calls, moves, strict=True):
                segment["arguments"].append((kind, bucket, base + move, size))


class SegmentFunctions:
    """The distinct segments of a whole brick, for one kind of target."""

    def __init__(self, locations: dict[str, int]) -> None:
        self.locations = locations  # it gains the model's source lines, numbered in order
        self._by_signature: dict[Hashable, SegmentFunction] = {}

    def calls(
        self, segments: Sequence[Sequence[Dispatch]], arena: Mapping[Buffer, int]
    ) -> list[manifest.Segment]:
        """The manifest's entries for segments that run in turn. `finish` adds their arguments."""
        return [self.call(each, arena, is_whole=len(segments) == 1) for each in segments]

    def call(
        self, dispatches: Sequence[Dispatch], arena: Mapping[Buffer, int], *, is_whole: bool = False
    ) -> manifest.Segment:
        signature, buffers = _signature(dispatches)
        new = SegmentFunction(f"segment{len(self._by_signature)}", dispatches, buffers)
        function = self._by_signature.setdefault(signature, new)
        function.is_whole |= is_whole
        named = (
            next((k.location for k in kernels([d.statement]) if k.location), "") for d in dispatches
        )
        locations = [self.locations.setdefault(location, len(self.locations)) for location in named]
        segment: manifest.Segment = {
            "function": function.name,
            "arguments": [],
            "origins": locations,
        }
        places = [buffer.place or (manifest.ARENA, 0, arena[buffer]) for buffer in buffers]
        function.calls.append((segment, places))
        return segment

    def finish(self) -> list[SegmentFunction]:
        for function in self._by_signature.values():
            function.choose_arguments()
        return list(self._by_signature.values())
