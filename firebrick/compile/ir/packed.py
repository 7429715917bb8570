"""The buckets that the runtime computes from a brick's weights, once for all calls."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import Buffer
from firebrick.runtime.manifest import STATE, aligned


@dataclass
class PackedBucket:
    size: int = 0
    computed: list[Sequence[Dispatch]] = field(default_factory=list)  # a list for each buffer
    copied: list[tuple[Buffer, Buffer]] = field(default_factory=list)  # (weight, its copy)


class PackedBuckets:
    """A brick's programs share these, so a weight that several pack alike is packed once.

    They are numbered from `first`, after the buckets of the model's own tensors.
    """

    def __init__(self, first: int, most_bytes: int) -> None:
        self.buckets: list[PackedBucket] = []
        self._first, self._most_bytes, self._is_open = first, most_bytes, False
        self._known: dict[Hashable, Buffer] = {}

    def start_bucket(self) -> None:
        """Call it for each program, so that those before it need not hold what it adds."""
        self._is_open = False

    def computed(self, buffer: Buffer, dispatches: Sequence[Dispatch]) -> Buffer:
        """The packed buffer that holds what these dispatches leave in a scratch one."""
        if (key := identity(buffer, dispatches)) not in self._known:
            self._known[key] = placed = self._placed(buffer)
            self.buckets[-1].computed.append([x.renamed({buffer: placed}) for x in dispatches])
        return self._known[key]

    def copied(self, weight: Buffer) -> Buffer:
        if weight.place not in self._known:
            self._known[weight.place] = placed = self._placed(weight)
            self.buckets[-1].copied.append((weight, placed))
        return self._known[weight.place]

    def _placed(self, buffer: Buffer) -> Buffer:
        size = aligned(max(buffer.byte_size, 1))
        if not self._is_open or self.buckets[-1].size + size > self._most_bytes:
            self.buckets.append(PackedBucket())
        self._is_open, bucket = True, self.buckets[-1]
        place = STATE, self._first + len(self.buckets) - 1, bucket.size
        bucket.size += size
        return replace(buffer, place=place)


def identity(buffer: Buffer, dispatches: Sequence[Dispatch]) -> Hashable:
    """Equal for buffers that the same kernels compute from the same weights."""
    numbers = {buffer: 0}
    return tuple(
        (x.structural_key, *[b.place or numbers.setdefault(b, len(numbers)) for b in x.buffers])
        for x in dispatches
    )
