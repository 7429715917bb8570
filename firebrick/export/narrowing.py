"""Finds the ranges that would work, for a call that cannot be exported with its free sizes.

A refusal names only the first obstacle, so the call is exported again with narrower ranges, until
it passes. An error that remains with the example's own sizes is reported as it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from firebrick.export.capture.call import Call
from firebrick.export.capture.data_dependent import first_line
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.source_location import location_of_error
from firebrick.export.symbolic.ranges import FreeSizeError, Ranges
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import FreeDim

Result = TypeVar("Result")
_MOST_STEPS = 24


def with_working_ranges(
    export: Callable[[Call, Diagnostics], Result], call: Call, diagnostics: Diagnostics
) -> Result:
    """`export(call, diagnostics)`, but a fault that is due to free sizes is a FreeSizeError."""
    if not (dims := call.arguments.dims):
        return export(call, diagnostics)
    results: list[Result] = []

    def obstacle(ranges: Ranges) -> FreeSizeError | None:
        """Its `ranges` are empty if the cause is not known."""
        narrowed = replace(call, arguments=call.arguments.with_sizes(_narrowed(dims, ranges)))
        try:
            results.append(export(narrowed, found := Diagnostics()))
        except FreeSizeError as error:
            return error
        except BuildError as error:
            cause = error.__cause__ or error
            reason = f"This needs fixed sizes ({first_line(cause).rstrip('.')})"
            refusal = FreeSizeError(reason, location_of_error(cause), {})
            refusal.__cause__ = error
            return refusal
        return FreeSizeError(*found.first(), {}) if found else None

    if not (first := obstacle({})):
        return results[0]
    before = len(diagnostics)
    result = export(replace(call, arguments=call.arguments.fixed()), diagnostics)
    if len(diagnostics) > before:
        return result
    examples = {dim["name"]: (dim["example"],) * 2 for dim in dims}
    ranges: Ranges = {}
    refusals: list[FreeSizeError] = []
    refusal: FreeSizeError | None = first
    while refusal and ranges != examples:
        refusals.append(refusal)
        if len(refusals) < _MOST_STEPS and ranges | refusal.ranges != ranges:
            ranges |= refusal.ranges
            refusal = obstacle(ranges)
        else:
            trials = (ranges | {name: size} for name, size in examples.items())
            ranges = next(
                (each for each in trials if each != ranges and not obstacle(each)), examples
            )
            break
    raise FreeSizeError.joining(refusals, ranges) from first.__cause__


def _narrowed(dims: Sequence[FreeDim], ranges: Ranges) -> list[FreeDim]:
    found = []
    for dim in dims:
        low, high = ranges.get(dim["name"], (dim["min"], dim["max"]))
        example = min(max(dim["example"], low), high)
        found.append(FreeDim(name=dim["name"], min=low, max=high, example=example))
    return found
