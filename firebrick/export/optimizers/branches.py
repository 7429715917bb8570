"""One run of a step follows one path. Each question that Python asks of a value is a branch."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from types import FrameType
from typing import Any

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.expressions import TESTS, Expression
from firebrick.export.optimizers.rule import Condition

_MOST_BRANCHES = 200
_SYMBOLS = {op: symbol for symbol, op in ex.COMPARISONS.items()}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "!=": "!="}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "!=": "==", "==": "!="}
ANY_SHAPE, ONE_RANK, ONE_SHAPE = range(3)


# These are no Exceptions, so that a step's own `except` lets them through.
class Untraceable(BaseException):
    """Its text completes "its step ..."."""


class NeedsValue(BaseException):
    """The step needs a plain number, as for `range(n)`."""

    def __init__(self, values: Iterable[Expression]) -> None:
        self.values = list(values)


@dataclass
class Run:
    choose: Callable[[Expression], bool]  # asked about a branch that the earlier ones leave open
    results: dict[Any, Any]  # of ops, which the runs of one step share since they mostly repeat
    decisions: dict[Expression, bool] = field(default_factory=dict)
    fails: Expression = ex.FALSE  # where Python's arithmetic would raise
    holds_for: int = ANY_SHAPE
    outermost: FrameType | None = None  # the frame that calls the step, while that runs

    def decide(self, condition: Expression) -> bool:
        if condition.op is ex.CONSTANT:
            return condition.args[0]
        if condition.op is ex.NOT:
            return not self.decide(condition.args[0])
        if condition not in self.decisions:
            if (implied := self._implied(condition)) is not None:
                return implied
            if len(self.decisions) >= _MOST_BRANCHES:
                raise Untraceable("loops for a number of times that is known only when it runs")
            self.decisions[condition] = self.choose(condition)
        return self.decisions[condition]

    def _implied(self, condition: Expression) -> bool | None:
        """The answer, if earlier comparisons of the same setting leave only one."""
        if (asked := as_condition(condition, True)) is None:
            return None
        known = [each for each in conditions_of(self.decisions) if each[:2] == asked[:2]]
        if not known:
            return None
        if not can_hold([*known, asked]):
            return False
        return None if can_hold([*known, opposite(asked)]) else True


RUN: ContextVar[Run] = ContextVar("run")


def as_condition(x: Expression, answer: bool) -> Condition | None:
    """The branch as a comparison of one of the group's numbers with a constant, if it is that."""
    if x.op not in _SYMBOLS:
        return None
    (a, b), symbol = x.args, _SYMBOLS[x.op]
    if a.op is ex.CONSTANT:
        a, b, symbol = b, a, _MIRRORED[symbol]
    if a.op is not ex.INPUT or b.op is not ex.CONSTANT:
        return None
    source = a.args[0]
    if source.place != "group" or source.owner:
        return None
    condition: Condition = (source.key, source.position, symbol, b.args[0])  # type: ignore[assignment]
    return condition if answer else opposite(condition)


def conditions_of(decisions: dict[Expression, bool]) -> list[Condition]:
    return [found for each in decisions.items() if (found := as_condition(*each))]


def opposite(condition: Condition) -> Condition:
    key, position, symbol, value = condition
    return key, position, _OPPOSITES[symbol], value  # type: ignore[return-value]


def can_hold(conditions: list[Condition]) -> bool:
    """Whether some settings meet all the conditions."""
    for number in {each[:2] for each in conditions}:
        tests = [each[2:] for each in conditions if each[:2] == number]
        edges = sorted({value for _, value in tests})
        between = [(low + high) / 2 for low, high in pairwise(edges)]
        samples = [-float("inf"), *edges, *between, float("inf")]
        if not any(all(TESTS[symbol](x, value) for symbol, value in tests) for x in samples):
            return False
    return True
