"""Plans the window: the memory that paged weights and passing gradients occupy, a few at a time."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from firebrick.runtime.execution.packing import Block, load_over_time, pack
from firebrick.runtime.manifest import GRADIENT, STATE, Bucket, Segment, aligned

# To read ahead and write behind, the window may double, but not beyond this.
ROOM_FOR_OVERLAP = 128 << 20
# In segments: how early a read may start, and how long bytes may wait for their next use.
LOOKAHEAD = 2


class Transfer(NamedTuple):
    """Bytes of a bucket, at `at` in the window. It must be over before segment `due` starts."""

    bucket: int
    start: int
    size: int
    at: int
    due: int


@dataclass
class SegmentTransfers:
    """What enters and leaves the window around one segment."""

    arguments: dict[int, int] = field(default_factory=dict)  # their offsets in the window
    reads: list[Transfer] = field(default_factory=list)  # to start before it
    opened: list[Transfer] = field(default_factory=list)  # gradients that it is first to touch
    finished: list[Transfer] = field(default_factory=list)  # gradients that are whole after it


@dataclass
class _Stay:
    """Some bytes of a bucket, which are in the window from segment `first` to `last`."""

    kind: str
    bucket: int
    start: int
    size: int
    first: int
    last: int
    uses: list[tuple[int, int, int]]  # (segment, argument, offset from `start`)


class WindowPlan:
    """When and where the `paged` buckets and all gradients lie in the window.

    With `after_weights`, a gradient counts as finished only after the last read of its weights, so
    that an update inside the backward pass cannot change weights that are still needed.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        buckets: Sequence[Bucket],
        paged: Collection[int],
        gradients: Collection[int],
        after_weights: bool,
    ) -> None:
        stays = _stays(segments, buckets, paged, gradients, after_weights)
        blocks = _stretched(stays, len(segments))
        offsets, self.size = pack(blocks) if blocks else ([], 0)
        self.transfers = [SegmentTransfers() for _ in segments]
        for stay, block, at in zip(stays, blocks, offsets, strict=True):
            for time, argument, offset in stay.uses:
                self.transfers[time].arguments[argument] = at + offset
            place = stay.bucket, stay.start, stay.size, at
            if stay.kind == STATE:
                self.transfers[block.first].reads.append(Transfer(*place, stay.first))
            else:
                transfer = Transfer(*place, block.last + 1)
                self.transfers[stay.first].opened.append(transfer)
                self.transfers[stay.last].finished.append(transfer)


def _stays(
    segments: Sequence[Segment],
    buckets: Sequence[Bucket],
    paged: Collection[int],
    gradients: Collection[int],
    after_weights: bool,
) -> list[_Stay]:
    end = len(segments)
    whole = {
        bucket: _Stay(GRADIENT, bucket, 0, buckets[bucket]["size"], end, 0, [])
        for bucket in gradients
    }
    ranges: dict[tuple[int, int, int], list[_Stay]] = defaultdict(list)
    for time, segment in enumerate(segments):
        for argument, (kind, bucket, start, size) in enumerate(segment["arguments"]):
            if bucket in whole and (kind == GRADIENT or (kind == STATE and after_weights)):
                whole[bucket].last = time
            if kind == GRADIENT:
                whole[bucket].first = min(whole[bucket].first, time)
                whole[bucket].uses.append((time, argument, start))
            elif kind == STATE and bucket in paged:
                earlier = ranges[bucket, start, size]
                if not earlier or time - earlier[-1].last > LOOKAHEAD:
                    earlier.append(_Stay(STATE, bucket, start, size, time, time, []))
                earlier[-1].last = time
                earlier[-1].uses.append((time, argument, 0))
    for stay in whole.values():
        stay.first = min(stay.first, stay.last)  # no kernel touches an empty tensor
    return [*whole.values(), *(stay for each in ranges.values() for stay in each)]


def _stretched(stays: Sequence[_Stay], end: int) -> list[Block]:
    """Reads start early and writes end late, wherever there is room."""
    blocks = [Block(aligned(stay.size), stay.first, stay.last) for stay in stays]
    load = load_over_time(blocks, end)
    most = max(load.max(), min(2 * load.max(), ROOM_FOR_OVERLAP))
    for _ in range(LOOKAHEAD):
        for number, (size, first, last) in enumerate(blocks):
            time = first - 1 if stays[number].kind == STATE else last + 1
            if 0 <= time < end and load[time] + size <= most:
                load[time] += size
                blocks[number] = Block(size, min(first, time), max(last, time))
    return blocks
