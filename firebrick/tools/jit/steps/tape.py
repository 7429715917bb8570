"""What a training function does in Python, as a list of calls that each compiled step repeats.

The trace records arithmetic on numbers, the branches that it took on them, and its effects on
optimizers and variables. A branch that goes the other way is a Mismatch, and needs another program.
"""

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn

from firebrick.export.source_location import SourceLocation, is_model_code
from firebrick.runtime.errors import UnsupportedError

Undo = list[Callable[[], Any]]
"""What takes back a step's effects so far, in the order in which they were made."""


class Phase(IntEnum):
    PURE = 0  # reads only what the step began with
    EARLY = 1  # runs before the program, in the function's order, and can be undone
    LATE = 2  # runs once the program has changed the state


@dataclass(frozen=True)
class Value:
    """A value on the tape."""

    index: int
    phase: Phase


ARGUMENTS, SIZES = Value(0, Phase.PURE), Value(1, Phase.PURE)
UNDO, OUTPUTS = Value(2, Phase.EARLY), Value(3, Phase.LATE)


class Mismatch(Exception):
    """Something is not as it was in the trace. The message names it."""


class Tape:
    def __init__(self) -> None:
        self._first: list[Any] = [None] * 4  # the constants, and room for all other values
        self._calls: list[list[tuple[int, Callable[..., Any], list[int]]]] = [[] for _ in Phase]
        self.conditions: list[Value] = []  # the values that are expected, other than types
        self._origins: dict[int, frozenset[Hashable]] = {}
        self.refusal: UnsupportedError | None = None  # kept, since the function might catch it

    def record(
        self, function: Callable[..., Any], *operands: Any, phase: Phase = Phase.PURE
    ) -> Value:
        """Adds a call, in `phase` or as late as its operands. All but `Value`s are constants."""
        values = [x if type(x) is Value else self._new(x, Phase.PURE) for x in operands]
        result = self._new(None, max([phase, *(value.phase for value in values)]))
        self._calls[result.phase].append((result.index, function, [x.index for x in values]))
        self._origins[result.index] = frozenset(self.origins(values))
        return result

    def mark(self, value: Value, origin: Hashable) -> Value:
        """Names where the value comes from: an argument's position, or a variable's identity."""
        self._origins[value.index] = frozenset([origin])
        return value

    def origins(self, values: Iterable[Value]) -> set[Hashable]:
        return {origin for value in values for origin in self._origins.get(value.index, ())}

    def expect_type(self, value: Value, kind: type, name: str) -> None:
        self.record(_require_type, value, kind, name)

    def expect(self, value: Value, expected: Any, name: str) -> None:
        """Makes the program hold only while `value` equals `expected`."""
        if value.phase is Phase.LATE:
            self.refuse(
                "Python needs a number here that is not known until the step has run, as for `if` "
                "or a format. Choose with torch.where, or do this outside the function."
            )
        self.conditions.append(value)
        self.record(_require_equal, value, expected, name)

    def refuse(self, reason: str) -> NoReturn:
        where = here()
        self.refusal = self.refusal or UnsupportedError(
            reason + f"\n  at {where}" * bool(where.file)
        )
        raise self.refusal

    def start(self, arguments: list[Any], sizes: Any) -> list[Any]:
        """The values of one step, after its pure calls. Raises Mismatch."""
        values = self._first.copy()
        values[:3] = arguments, sizes, []
        self.run(Phase.PURE, values)
        return values

    def run(self, phase: Phase, values: list[Any]) -> None:
        """Before the late phase any error is a Mismatch, so that eager torch gets to raise it."""
        take = values.__getitem__
        try:
            for index, function, operands in self._calls[phase]:
                values[index] = function(*map(take, operands))
        except Exception as error:
            if phase is Phase.LATE or isinstance(error, Mismatch):
                raise
            raise Mismatch(f"a value that raises {error!r}") from error

    def _new(self, constant: Any, phase: Phase) -> Value:
        self._first.append(constant)
        return Value(len(self._first) - 1, phase)


def undo(values: list[Any]) -> None:
    while values[UNDO.index]:
        values[UNDO.index].pop()()


def here() -> SourceLocation:
    """The line of the user's that is running."""
    frame: Any = sys._getframe(1)
    while frame and not is_theirs(frame):
        if frame.f_code.co_name == "compiled_call":
            return SourceLocation()
        frame = frame.f_back
    return SourceLocation(frame.f_code.co_filename, frame.f_lineno) if frame else SourceLocation()


def is_theirs(frame: Any) -> bool:
    """Whether the frame's code is neither Firebrick's, torch's nor the standard library's."""
    return is_model_code(frame.f_code.co_filename)


def _require_type(value: Any, kind: type, name: str) -> None:
    if type(value) is not kind:
        raise Mismatch(name)


def _require_equal(value: Any, expected: Any, name: str) -> None:
    if value is not expected and value != expected:
        raise Mismatch(name)
