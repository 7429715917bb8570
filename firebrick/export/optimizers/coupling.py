"""Refuses a step in which one parameter's update depends on the others.

A rule is traced on a parameter alone. Each path is run again with others before and after it, and
must give the very same expressions, whether the others take the same branches or the opposite ones.
"""

from functools import partial

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.branches import NeedsValue, Run, Untraceable
from firebrick.export.optimizers.expressions import Expression
from firebrick.export.optimizers.paths import Company, Path, avoid, explain
from firebrick.export.optimizers.stand_in import StandIn, Subject, describe

_ADVICE = "A brick updates each parameter from its own weight, gradient and state"


def company_of(subject: Subject, has_idle: bool) -> Company:
    """As many other parameters and groups as it takes to show what the real ones would."""
    groups = subject.optimizer.param_groups
    own: tuple[int, ...] = (1, 0, 2) if any(len(group["params"]) > 1 for group in groups) else (0,)
    own += (-1,) * has_idle
    return ((3,), own, (4,)) if len(groups) > 1 else (own,)


def require_independence(subject: Subject, paths: list[Path], company: Company) -> None:
    for path in paths:
        try:
            if path.outcome and _compare(subject, path, company, is_contrary=False):
                _compare(subject, path, company, is_contrary=True)
        except Untraceable:
            avoid(subject, path.run)
            raise


def _compare(subject: Subject, path: Path, company: Company, is_contrary: bool) -> bool:
    """Raises if the company makes a difference. Returns whether it has branches of its own."""
    assert path.outcome is not None
    run = Run(partial(_answer, path.run.decisions, is_contrary), subject.results)
    try:
        outcome = StandIn(subject, path.layout, company).step(run)
    except (Exception, NeedsValue) as error:
        if is_contrary:
            return True  # the others were led into a branch that raises
        raise Untraceable(f"fails on several parameters, with {explain(error)}") from error
    if outcome.touches_idle:
        raise Untraceable(f"changes parameters that have no gradient. {_ADVICE}")
    for slot in sorted(outcome.slots.keys() | path.outcome.slots.keys(), key=_shared_first):
        if outcome.slots.get(slot) != path.outcome.slots.get(slot):
            raise Untraceable(
                f"couples the parameters: {describe(slot)} depends on the others, or on how many "
                f"there are. {_ADVICE}"
            )
    if outcome.weight is not path.outcome.weight:
        raise Untraceable(
            "couples the parameters: a weight's update depends on the others, as with a global "
            f"norm. {_ADVICE}"
        )
    return run.decisions.keys() != path.run.decisions.keys()


def _shared_first(slot: tuple[str, str]) -> tuple[bool, str]:
    return slot[0] == "state", slot[1]


def _answer(decisions: dict[Expression, bool], is_contrary: bool, question: Expression) -> bool:
    if question in decisions:
        return decisions[question]
    own: dict[Expression, Expression] = {}
    for x in ex.in_order([question]):
        if x.op is ex.INPUT:
            own[x] = ex.make(x.op, (x.args[0]._replace(owner=0),), x.shape, x.dtype, x.is_scalar)
        else:
            own[x] = ex.with_operands(x, [own[each] for each in x.operands])
    return decisions.get(own[question], False) != is_contrary
