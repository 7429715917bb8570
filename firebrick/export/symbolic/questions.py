"""Answers a question about free sizes on which the calls disagree. That depends on who asks it.

An op's own code mostly asks in order to choose a layout or a short cut, and its general path is
right for every size. The model's code gets the answer of one call, and is then traced for others.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from firebrick.export.source_location import SourceLocation, is_model_code
from firebrick.export.symbolic.formulas import (
    CACHED,
    Formula,
    dims_in,
    is_exhaustive,
    is_periodic,
    negated,
    only_value,
    value_at,
)
from firebrick.export.symbolic.ranges import FreeSizeError, needing
from firebrick.export.torch_compat import LAYOUT_SOURCES, SIZE_VALIDATIONS, SYMBOL_SOURCES
from firebrick.runtime import sizes
from firebrick.runtime.manifest import FreeDim

_LOOPS = re.compile(r"\b(for|while|range|unbind)\b")
_MOST_BRANCHES = 256  # a loop on a size would go on to ask for ever


@dataclass
class Inquiry:
    """What one trace has taken for granted. The model's questions are answered as for `call`."""

    dims: Sequence[FreeDim]
    call: Sequence[int]
    branches: dict[Formula, SourceLocation] = field(default_factory=dict)  # the model's
    doubts: dict[Formula, SourceLocation] = field(default_factory=dict)  # ops', that fail often
    assumed: list[Formula] = field(default_factory=list)  # by ops
    check: Callable[[Formula, str], None] | None = None  # makes a brick raise unless that holds
    converts: bool = False  # the model calls float() or int() on sizes, which slows its trace
    in_plain_ops: bool = False  # see `overrides.second_derivatives`
    locate: Callable[[], SourceLocation] | None = None
    refusal: FreeSizeError | None = None  # kept, since the model might catch it

    def holds_for_example(self, condition: Formula) -> bool:
        """A size of 1 is too special to go by, so it counts as 2."""
        return bool(value_at(condition, [max(dim["example"], 2) for dim in self.dims]))


_inquiry = ContextVar[Inquiry | None]("inquiry", default=None)


@contextmanager
def inquiring(dims: Sequence[FreeDim], call: Sequence[int] | None = None) -> Iterator[Inquiry]:
    """`call` has a value for each dimension, which is its bound unless given."""
    inquiry = Inquiry(dims, call or [dim["max"] for dim in dims])
    token = _inquiry.set(inquiry)
    try:
        yield inquiry
    finally:
        _inquiry.reset(token)


def current_inquiry() -> Inquiry | None:
    return _inquiry.get()


def answer(condition: Formula, source: str = "") -> bool:
    """The truth of a condition that code branches on. `source` is the file that asks, if C++."""
    frame = None if source else asker()
    source = frame.f_code.co_filename if frame else source
    if frame and model_asks() and (inquiry := current_inquiry()):
        return _branch(condition, inquiry, frame)
    general = _general_answer(condition)
    if general is None and is_about_layout(source):
        return bool(value_at(condition, {dim.slot: dim.high for dim in condition.dims}))
    if general is None:
        if (known := only_value(condition)) is not None:
            return known
        as_example = _dims_and_example(condition)[1]
        raise _refusal("An op takes another path unless", _as_at(condition, as_example))
    if frame and frame.f_code in SIZE_VALIDATIONS and (inquiry := current_inquiry()):
        fact = condition if general else negated(condition)
        (inquiry.check or _required)(fact, f"{SIZE_VALIDATIONS[frame.f_code]}: it needs {fact}")
    if (inquiry := current_inquiry()) and inquiry.check and not is_about_layout(source):
        fact = condition if general else negated(condition)
        if fact not in inquiry.doubts and is_periodic(fact):
            inquiry.doubts[fact] = _location()
    return assume(condition, general)


def take_branch(fact: Any) -> None:
    """Notes that the trace goes on as if `fact` held, and that eager would not where it fails."""
    if isinstance(fact, Formula) and (inquiry := current_inquiry()) and inquiry.check:
        inquiry.branches.setdefault(fact, _location())


def assume(condition: Formula, truth: bool) -> bool:
    if inquiry := current_inquiry():
        inquiry.assumed.append(condition if truth else negated(condition))
    return truth


def require(condition: Any) -> bool:
    """Whether a condition without which an op fails holds. It must be the same in every call."""
    if (known := only_value(condition) if isinstance(condition, Formula) else condition) is None:
        raise _refusal("The model fails unless", condition)
    return known


def check_divisor(is_zero: Any) -> None:
    """Where the model's Python would raise ZeroDivisionError, makes the brick raise too."""
    if is_zero is not False and model_asks() and (inquiry := current_inquiry()):
        if is_zero is True:
            raise ZeroDivisionError("division by zero")
        if only_value(is_zero) is not False:
            (inquiry.check or _required)(negated(is_zero), f"A division by zero: {is_zero}")


def fixed_value(value: Any) -> Any:
    """The one value that a size or a float has, for code that needs a plain number."""
    if (known := only_value(value)) is not None and is_exhaustive(dims_in(value)):
        return known
    reason = f"The model needs a fixed number here, and {value} is free"
    if _LOOPS.search(str(_location()).rpartition("\n")[2]):
        reason += ". For a loop of any length, use firebrick.scan"
    if (inquiry := current_inquiry()) and {"float", "int"} & set(asker().f_code.co_names):
        inquiry.converts = True
    dims, example = _dims_and_example(value)
    is_same = Formula("eq", (value, np.asarray(value_at(value, example)).item()))
    raise _noted(needing(reason, _location(), is_same, dims))


def refuse_shape() -> NoReturn:
    """For C++ code that reads a tensor's shape as plain numbers."""
    if inquiry := current_inquiry():
        inquiry.in_plain_ops = True
    reason = "torch's code for this op, or for a derivative of it, needs fixed sizes"
    raise _noted(FreeSizeError(reason, _location(), {}))


def model_asks() -> bool:
    """Only the trace of a whole call explores other answers. A user's decomposition is op code."""
    inquiry = current_inquiry()
    return bool(inquiry and inquiry.check) and is_model_code(asker().f_code.co_filename)


def asker() -> FrameType:
    """The frame whose code has put a question to a symbolic number."""
    frame: Any = sys._getframe(1)
    while _passes_on(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@cache
def is_about_layout(source: str) -> bool:
    return any(part in source.replace(os.sep, "/") for part in LAYOUT_SOURCES)


@cache
def _passes_on(file: str) -> bool:
    return file in SYMBOL_SOURCES or os.path.dirname(file) == os.path.dirname(__file__)


def _branch(condition: Formula, inquiry: Inquiry, frame: FrameType) -> bool:
    if (known := only_value(condition)) is not None and is_exhaustive(condition.dims):
        return known
    fact = _as_at(condition, inquiry.call)
    inquiry.branches.setdefault(fact, SourceLocation(frame.f_code.co_filename, frame.f_lineno))
    if len(inquiry.branches) > _MOST_BRANCHES:
        fixed_value(sizes.Size.of(condition.dims[0]))
    return fact is condition


def _required(fact: Formula, problem: str) -> None:
    require(fact)


def _as_at(condition: Formula, call: Any) -> Formula:
    return condition if value_at(condition, call) else negated(condition)


@lru_cache(CACHED)
def _general_answer(condition: Formula) -> bool | None:
    """The answer where sizes are neither 0 nor 1, nor equal by chance. None if that is open."""
    function, operands = condition.function, condition.operands
    if function in ("logical_not", "and_", "or_"):
        answers = set(map(_general_answer, operands))
        if function == "logical_not":
            return None if None in answers else False in answers
        decisive = function == "or_"
        return decisive if decisive in answers else None if None in answers else not decisive
    if function == "eq":
        return False
    if not all(isinstance(each, int | sizes.Size) for each in operands):
        return None
    a, b = operands
    low, high = sizes.limits(a - b)
    if 0 in (low, high):
        return high == 0
    if not sizes.is_free(b) and b + (function == "le") <= 2 and sizes.limits(a)[0] >= 0:
        return False
    if not sizes.is_free(a) and a + (function == "lt") <= 2 and sizes.limits(b)[0] >= 0:
        return True
    return None


def _dims_and_example(value: Any) -> tuple[Any, Any]:
    """Both by slot. Outside an inquiry, the bound serves as the example."""
    if inquiry := current_inquiry():
        return inquiry.dims, [dim["example"] for dim in inquiry.dims]
    known = {dim.slot: dim for dim in dims_in(value)}
    slots = [known.get(slot, sizes.Dim("", 1, 1, slot)) for slot in range(max(known) + 1)]
    dims = [FreeDim(name=d.name, min=d.low, max=d.high, example=d.high) for d in slots]
    return dims, [dim.high for dim in slots]


def _refusal(reason: str, condition: Formula) -> FreeSizeError:
    dims = _dims_and_example(condition)[0]
    return _noted(needing(f"{reason} {condition}", _location(), condition, dims))


def _noted(refusal: FreeSizeError) -> FreeSizeError:
    if (inquiry := current_inquiry()) and inquiry.check:
        inquiry.refusal = inquiry.refusal or refusal
    return refusal


def _location() -> SourceLocation:
    inquiry = current_inquiry()
    return inquiry.locate() if inquiry and inquiry.locate else SourceLocation()
