"""Narrows the dimensions that Firebrick freed itself, until the model compiles with them."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from firebrick.compile.pipeline import plan_recipe
from firebrick.export.frontends.flexible import at_usual_sizes, flexible_dims, with_ranges
from firebrick.export.recipe import Recipe
from firebrick.export.symbolic.ranges import FreeSizeError, Ranges
from firebrick.runtime.errors import BuildError, VerificationError

Result = TypeVar("Result")
_MOST_NARROWINGS = 4  # of one dimension, before it is fixed


def narrowing(attempt: Callable[[Recipe], Result], recipe: Recipe) -> Result:
    """Calls `attempt` on the recipe, and if that is refused, again on a narrower one."""
    try:
        return attempt(recipe)
    except BuildError as error:
        if isinstance(error, VerificationError) or not flexible_dims(recipe):
            raise
        if (narrower := narrowed(recipe)) is recipe:
            raise
    return attempt(narrower)


def narrowed(recipe: Recipe) -> Recipe:
    """The widest recipe found that can be compiled. It warns of what it gives up."""
    dims = flexible_dims(recipe)
    if not dims:
        return recipe
    # A refusal's ranges lie around the example, and the usual sizes must stay within them.
    usual = at_usual_sizes(recipe, fixed=False)
    if not (first := _refusal(usual)):
        return recipe
    plan_recipe(at_usual_sizes(recipe, fixed=True))  # raises what no narrowing would mend
    ranges = _working_ranges(usual, first)
    warn_of_narrowing(ranges, first)
    return with_ranges(recipe, ranges)


def warn_of_narrowing(ranges: Ranges, refusal: BuildError) -> None:
    changes = " and ".join(
        f"{name} fixed at {low}" if low == high else f"{name} only from {low} to {high}"
        for name, (low, high) in ranges.items()
    )
    cause = (
        f"{refusal.reason}, at {refusal.location.brief}."
        if isinstance(refusal, FreeSizeError)
        else " ".join(str(refusal).splitlines()[:3])
    )
    warnings.warn(f"The model is built with {changes}. {' '.join(cause.split())}", stacklevel=2)


def _working_ranges(recipe: Recipe, refusal: BuildError | None) -> Ranges:
    dims, ranges, count = flexible_dims(recipe), Ranges(), 0
    fixed = {name: (dim.usual, dim.usual) for name, dim in dims.items()}
    while isinstance(refusal, FreeSizeError) and count < _MOST_NARROWINGS * len(dims):
        advised = {
            name: (low, high) if low <= dims[name].usual <= high else fixed[name]
            for name, (low, high) in refusal.ranges.items()
            if name in dims
        }
        if advised.items() <= ranges.items():
            break
        ranges, count = ranges | advised, count + 1
        refusal = _refusal(with_ranges(recipe, ranges))
    if not refusal:
        return ranges
    # The refusal does not say which dimension is at fault, so each is freed again in turn.
    found = fixed
    for name in dims:
        trial = {key: ends for key, ends in found.items() if key != name}
        trial |= {name: ranges[name]} if name in ranges else {}
        if trial not in (found, ranges) and not _refusal(with_ranges(recipe, trial)):
            found = trial
    return found


def _refusal(recipe: Recipe) -> BuildError | None:
    try:
        plan_recipe(recipe)
    except BuildError as error:
        return error
    return None
