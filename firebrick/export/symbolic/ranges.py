"""The refusal of a model that needs more of its free sizes than their ranges promise."""

from collections.abc import Iterator, Sequence

import numpy as np

from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic.formulas import Formula, grid, value_at
from firebrick.runtime import sizes
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import FreeDim

Ranges = dict[str, tuple[int, int]]
_LONGEST_PERIOD = 4096


class FreeSizeError(UnsupportedError):
    """The model fixes a size that was declared free, or works for only a part of its range.

    Attributes:
        ranges: The min and max that would work, for each Dim that has to change, by name. The two
            are equal if it has to be fixed. They include the example's size, unless that is 1.
        reason: What the model does.
        location: Where it does that.
        relation: Advice that would keep more of the sizes free than `ranges` does, or "".
    """

    def __init__(
        self, reason: str, location: SourceLocation, ranges: Ranges, relation: str = ""
    ) -> None:
        super().__init__(reason, location, ranges, relation)
        self.reason, self.location, self.ranges, self.relation = reason, location, ranges, relation
        self._others: Sequence[FreeSizeError] = ()

    @classmethod
    def joining(cls, refusals: Sequence["FreeSizeError"], ranges: Ranges) -> "FreeSizeError":
        """One error for several obstacles, all of which `ranges` avoid."""
        first, *others = {each.location.brief: each for each in refusals}.values()
        relation = refusals[-1].relation if len(refusals) == 1 else ""
        joined = cls(first.reason, first.location, ranges, relation)
        joined._others = others
        return joined

    def __str__(self) -> str:
        changes = " and ".join(
            f"{name} fixed at {low} (leave it out of dynamic_shapes)"
            if low == high
            else f'Dim("{name}", min={low}, max={high})'
            for name, (low, high) in self.ranges.items()
        )
        advice = f"{self.relation}, or with {changes}" if self.relation else changes
        causes = (f"{each.reason}.\n  at {each.location}\n" for each in (self, *self._others))
        return f"{''.join(causes)}It would work with {advice}."


def fixing(
    reason: str, location: SourceLocation, used: Sequence[sizes.Dim], dims: Sequence[FreeDim]
) -> FreeSizeError:
    """The refusal of a model that works only where the `used` dimensions are the example's."""
    ranges = {dims[dim.slot]["name"]: (dims[dim.slot]["example"],) * 2 for dim in used}
    return FreeSizeError(reason, location, ranges)


def needing(
    reason: str, location: SourceLocation, condition: Formula, dims: Sequence[FreeDim]
) -> FreeSizeError:
    """The refusal of a model that works only where `condition` holds."""
    example = [dim["example"] for dim in dims]
    if not value_at(condition, example):
        example = [max(value, 2) for value in example]
    if not value_at(condition, example):
        return fixing(reason, location, condition.dims, dims)
    box = [dim._replace(low=example[dim.slot], high=example[dim.slot]) for dim in condition.dims]
    # Small sizes come first, so that a limit on a product lowers a max and raises no min.
    for end in "low", "high":
        for place, dim in enumerate(condition.dims):
            box[place] = _widened(condition, box, place, end, getattr(dim, end))
    ranges = {
        dims[new.slot]["name"]: (new.low, new.high)
        for new, old in zip(box, condition.dims, strict=True)
        if new != old
    }
    if not ranges:  # the calls were too many to try
        return fixing(reason, location, condition.dims, dims)
    is_fixed = any(low == high for low, high in ranges.values())
    relation = next(_relations(condition, example), "") if is_fixed else ""
    return FreeSizeError(reason, location, ranges, relation)


def _widened(
    condition: Formula, box: Sequence[sizes.Dim], place: int, end: str, limit: int
) -> sizes.Dim:
    """One side of the box, moved towards `limit` for as long as the condition holds within."""
    good = getattr(box[place], end)
    while good != limit:
        step = 1 if limit > good else -1
        middle = (good + limit + (step > 0)) // 2
        trial = [*box[:place], box[place]._replace(**{end: middle}), *box[place + 1 :]]
        if np.all(value_at(condition, grid(trial, 1 << 18))):
            good = middle
        else:
            limit = middle - step
    return box[place]._replace(**{end: good})


def _relations(condition: Formula, example: Sequence[int]) -> Iterator[str]:
    """Ways to derive one dimension, such that the condition holds."""
    whole = grid(condition.dims, 1 << 16)
    for dim in condition.dims:
        own = example[dim.slot]
        for other in (each for each in condition.dims if each != dim):
            root = example[other.slot]
            for factor in sorted({1, max(own // root, 1)}):
                derived = factor * sizes.Size.of(other) + own - factor * root
                table = whole | {dim.slot: sizes.evaluate(derived, whole)}
                if own >= root and np.all(value_at(condition, table)):
                    yield f"{derived} in place of {dim.name}"
    for dim in condition.dims:
        own, others = example[dim.slot], grid([d for d in condition.dims if d != dim], 1 << 8)
        for period in range(2, min(dim.high - dim.low, _LONGEST_PERIOD) + 1):
            values = np.arange(own % period + period, dim.high + 1, period)[:_LONGEST_PERIOD]
            table = others | {dim.slot: values.reshape(-1, *[1] * len(others))}
            if len(values) > 1 and np.all(value_at(condition, table)):
                rest = f" + {own % period}" if own % period else ""
                new = f'Dim("n", max={(dim.high - own % period) // period})'
                yield f"{period} * {new}{rest} in place of {dim.name}"
