"""Chooses which sizes of a call to leave free, from the sizes that such calls have had."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

Lengths = tuple[int, ...]
"""The length of every axis of a call's tensors, one tensor after another."""

# A bound is this many times the largest length so far, rounded up to a power of two. The plan
# grows with the product of the bounds, so many dimensions get less room each.
_HEADROOM, _HEADROOM_OF_MANY, _FEW = 4, 2, 2
_LEAST_BOUND = 16


def bound_for(largest: int, dimensions: int, *, tight: bool = False) -> int:
    """The bound of one of so many free dimensions. A `tight` one has no headroom."""
    headroom = _HEADROOM if dimensions <= _FEW else _HEADROOM_OF_MANY
    room = largest if tight else max(headroom * largest, _LEAST_BOUND)
    return 1 << (room - 1).bit_length()


class Span(NamedTuple):
    """The lengths that an axis may have. It must equal the axis numbered `leader`."""

    low: int
    high: int
    leader: int


class Form(tuple[Span, ...]):
    """The calls that one program takes, as a span for each axis."""

    @staticmethod
    def fixed(lengths: Lengths) -> "Form":
        return Form(Span(length, length, axis) for axis, length in enumerate(lengths))

    @staticmethod
    def any(lengths: Lengths) -> "Form":
        """Takes every call with as many axes."""
        return Form(Span(0, sys.maxsize, axis) for axis in range(len(lengths)))

    @property
    def free(self) -> dict[int, Span]:
        """The spans that hold several lengths, by axis."""
        return {axis: span for axis, span in enumerate(self) if span.low < span.high}

    def takes(self, lengths: Lengths) -> bool:
        pairs = zip(self, lengths, strict=True)
        return all(low <= n <= high and n == lengths[leader] for (low, high, leader), n in pairs)

    def covers(self, other: "Form") -> bool:
        """Whether it takes every call that `other` does."""

        def identity(span: Span) -> object:
            return span if span.low < span.high else span.low

        return all(
            ours.low <= theirs.low
            and theirs.high <= ours.high
            and identity(theirs) == identity(other[ours.leader])
            for ours, theirs in zip(self, other, strict=True)
        )

    def narrowed(self, ranges: Mapping[str, tuple[int, int]], lengths: Lengths) -> "Form":
        """With a refusal's ranges. An axis whose range leaves out its length is fixed at that."""

        def spans() -> Iterator[Span]:
            for axis, (span, length) in enumerate(zip(self, lengths, strict=True)):
                low, high = ranges.get(_name(span), (span.low, span.high))
                is_free = low < high and low <= length <= high
                yield Span(low, high, span.leader) if is_free else Span(length, length, axis)

        return Form(spans())

    def dynamic_shapes(self, ranks: Sequence[int]) -> list[Any] | None:
        """As a recipe takes them, for inputs with these numbers of axes."""
        if not self.free:
            return None
        dims = (
            torch.export.Dim(_name(span), min=span.low, max=span.high)
            if axis in self.free
            else None
            for axis, span in enumerate(self)
        )
        return [[next(dims) for _ in range(rank)] or None for rank in ranks]


class History:
    """What is known of the sizes of one kind of call."""

    def __init__(self, lengths: Lengths) -> None:
        self._least = self._most = lengths
        self._leaders = _leaders(lengths)
        self._refused: set[int] = set()
        self.stays_fixed = False
        """Set once free sizes have failed in a way that no other ranges would mend."""

    def add(self, lengths: Lengths) -> None:
        self._least = tuple(map(min, self._least, lengths))
        self._most = tuple(map(max, self._most, lengths))
        leaders = _leaders(list(zip(self._leaders, lengths, strict=True)))
        if leaders != self._leaders:  # an axis may have been refused only for what it was tied to
            self._leaders, self._refused = leaders, set()

    def note_refusal(self, ranges: Mapping[str, tuple[int, int]], form: Form) -> None:
        """Remembers the axes that the model fixes. Treating only a 1 apart does not count."""
        for axis, span in form.free.items():
            low, high = ranges.get(_name(span), (span.low, span.high))
            self._refused |= {axis} if 1 < low == high else set()

    def form(self, lengths: Lengths, *, tight: bool = False) -> Form:
        """The form to compile for this call. If `tight`, its bounds leave the least room."""
        pairs = enumerate(zip(self._least, self._most, strict=True))
        free = {axis for axis, (least, most) in pairs if least < most and not self.stays_fixed}
        free -= self._refused
        count = len({self._leaders[axis] for axis in free})

        def span(axis: int) -> Span:
            return Span(1, bound_for(self._most[axis], count, tight=tight), self._leaders[axis])

        fixed = Form.fixed(lengths)
        return Form(span(axis) if axis in free else own for axis, own in enumerate(fixed))


def _leaders(values: Sequence[object]) -> list[int]:
    return [values.index(value) for value in values]


def _name(span: Span) -> str:
    return f"size{span.leader}"
