"""Runs a step along each of its paths, from each layout that its state can have.

A layout is the set of slots that exist. What a run finds out, such as that an attribute is a
counter, may make the earlier runs wrong, and then the exploration starts again.
"""

import dis
import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.branches import (
    ANY_SHAPE,
    NeedsValue,
    Run,
    Untraceable,
    as_condition,
)
from firebrick.export.optimizers.expressions import Expression
from firebrick.export.optimizers.numbers import kind_of
from firebrick.export.optimizers.stand_in import (
    Kind,
    Outcome,
    Slot,
    StandIn,
    Subject,
    describe,
    is_number,
)
from firebrick.export.source_location import location_of_error

Layout = frozenset[Slot]
Company = tuple[tuple[int, ...], ...]
ALONE: Company = ((0,),)
_MOST_PATHS = 1500
_WIDTHS = (bool, int, float, Tensor)


class Again(Exception):
    """The subject has changed, so the runs so far are void."""


class NeedsShape(Exception):
    """The step depends on the parameter's shape, and was given a made-up one."""


@dataclass(eq=False)
class Path:
    layout: Layout
    run: Run
    outcome: Outcome | None  # None if the step raises
    error: Exception | None = None


def explore(subject: Subject, states: list[dict[str, Any]], is_probe: bool) -> list[Path]:
    """Every path. `states` are real ones, whose layouts a new optimizer may never come to."""
    own = [frozenset(), *(_layout_of(subject, state) for state in states)]
    present = {("group", key) for key in subject.settings}
    present |= {("attribute", name) for name in vars(subject.optimizer)}
    shared = [frozenset(present & subject.kinds.keys())]
    shared.append(shared[0] - {slot for slot in shared[0] if is_made_by_step(subject, slot)})
    paths: list[Path] = []
    done: set[Layout] = set()
    while pending := [a | b for a, b in itertools.product(own, shared) if a | b not in done]:
        done.add(pending[0])
        for path in _paths_from(subject, pending[0], is_probe, _MOST_PATHS - len(paths)):
            paths.append(path)
            after = frozenset(path.outcome.slots if path.outcome else path.layout)
            state = frozenset(slot for slot in after if slot[0] == "state")
            own += [state] * (state not in own)
            shared += [after - state] * (after - state not in shared)
    return paths


def is_made_by_step(subject: Subject, slot: Slot) -> bool:
    """Whether a new optimizer may lack this counter of a group's."""
    return slot[0] == "group" and slot[1] not in subject.optimizer.defaults


def _layout_of(subject: Subject, state: dict[str, Any]) -> Layout:
    slots = {subject.slot_of(key, value): value for key, value in state.items()}
    for slot, value in slots.items():
        key = slot[1]
        if slot in subject.constants:
            kind = Kind(int)
        elif isinstance(value, Tensor):
            is_scalar = value.ndim == 0 and (subject.shape != () or key == "step")
            kind = Kind(Tensor, value.dtype, None if is_scalar else tuple(value.shape))
        elif is_number(value):
            kind = Kind(kind_of(value))
        else:
            found = type(value).__name__
            raise Untraceable(f"keeps a {found} in state[{key!r}], and not a number or a tensor")
        subject.kinds.setdefault(slot, kind)
    return frozenset(slots)


def _paths_from(subject: Subject, layout: Layout, is_probe: bool, most: int) -> list[Path]:
    paths: list[Path] = []
    pending: list[dict[Expression, bool]] = [{}]
    while pending:
        if len(paths) >= most:
            _pin_switches(subject)
        forced = pending.pop()
        run = Run(partial(_answer, subject, forced), subject.results)
        try:
            paths.append(_follow(subject, layout, run, is_probe))
        except Untraceable:
            avoid(subject, run)
            raise
        taken = list(run.decisions.items())
        if taken[: len(forced)] != list(forced.items()):
            raise Untraceable("takes other branches each time that it runs on the same values")
        for i in range(len(forced), len(taken)):
            pending.append(dict([*taken[:i], (taken[i][0], not taken[i][1])]))
    return paths


def _follow(subject: Subject, layout: Layout, run: Run, is_probe: bool) -> Path:
    try:
        try:
            outcome = StandIn(subject, layout, ALONE).step(run)
        finally:
            if is_probe and run.holds_for != ANY_SHAPE:
                raise NeedsShape
    except NeedsValue as need:
        _pin(subject, need)
        raise Again from None
    except NeedsShape:
        raise
    except Exception as error:
        if _is_deliberate(error):
            return Path(layout, run, None, error)
        if is_probe:
            raise NeedsShape from None
        raise Untraceable(f"fails when it is traced, with {explain(error)}") from error
    for slot, (_, kind) in outcome.slots.items():
        note(subject, slot, kind)
    return Path(layout, run, outcome)


def explain(error: BaseException) -> str:
    location = location_of_error(error)
    return f"{error!r}" + (f" at {location}" if location.file else "")


def _is_deliberate(error: Exception) -> bool:
    """Whether the real step raises too, as opposed to failing on a symbolic value."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    assert last is not None
    is_raised = last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raised or isinstance(error, KeyError)


def note(subject: Subject, slot: Slot, kind: Kind) -> None:
    """Records that the step can leave this kind of value in the slot."""
    if kind.shape is not None and slot[0] != "state":
        raise Untraceable(
            f"keeps a value from one parameter's tensors in {describe(slot)}, which others share"
        )
    kind = kind._replace(type=Tensor) if kind.shape is not None else kind
    known = subject.kinds.get(slot)
    if slot[0] == "group" and slot[1] in subject.settings and not subject.numbers(slot[1]):
        raise Untraceable(f"changes {describe(slot)}, which cannot be a run-time number")
    if slot[0] == "attribute" and not is_number(vars(subject.optimizer).get(slot[1], 0)):
        raise Untraceable(f"changes {describe(slot)}, which is not a number")
    if known is not None and known.shape and kind.shape and known != kind:
        raise Untraceable(f"changes the shape or dtype of {describe(slot)}")
    widest = max((known or kind, kind), key=_width)
    subject.kinds[slot] = widest
    # A bool is a constant only until it turns out to be computed.
    switches = [k for k, v in subject.constants.items() if v[0] == slot[1] and type(v[1]) is bool]
    for each in switches:
        del subject.constants[each]
        subject.kinds.pop(each, None)
    if switches or (widest != known and (known is not None or slot[0] != "state")):
        raise Again


def _width(kind: Kind) -> tuple[int, ...]:
    is_float = kind.dtype is not None and kind.dtype.is_floating_point
    rank = -1 if kind.shape is None else len(kind.shape)
    return rank, _WIDTHS.index(kind.type), is_float


def _answer(subject: Subject, forced: dict[Expression, bool], x: Expression) -> bool:
    return forced[x] if x in forced else _present_answer(subject, x)


def _present_answer(subject: Subject, x: Expression) -> bool:
    """The first path follows the group's present settings."""
    condition = as_condition(x, True)
    numbers = condition and subject.numbers(condition[0])
    if not condition or not numbers:
        return False
    return ex.TESTS[condition[2]](float(numbers[condition[1]]), condition[3])


def avoid(subject: Subject, run: Run) -> None:
    """Makes a setting a constant, if that keeps the step off a path that cannot be traced."""
    for x, answer in reversed(run.decisions.items()):
        condition = as_condition(x, True)
        is_setting = condition and ("group", condition[0]) not in subject.kinds
        if condition and is_setting and answer != _present_answer(subject, x):
            subject.pinned.add(condition[0])
            raise Again


def _pin(subject: Subject, need: NeedsValue) -> None:
    sources = ex.sources_of(need.values)
    if not sources or any(x.place != "group" or x[:2] in subject.kinds for x in sources):
        where = location_of_error(need)
        raise Untraceable(
            "needs a counter or a tensor's value as a plain Python number"
            + (f", at {where}" if where.file else "")
        )
    subject.pinned |= {each.key for each in sources}


def _pin_switches(subject: Subject) -> None:
    switches = {key for key, value in subject.settings.items() if isinstance(value, bool)}
    switches -= subject.pinned | {key for place, key in subject.kinds if place == "group"}
    if not switches:
        raise Untraceable(f"has more than {_MOST_PATHS} paths through its branches")
    subject.pinned |= switches
    raise Again


def final_value(subject: Subject, slot: Slot, x: Expression) -> Expression:
    """What a path leaves in a slot, in the slot's own shape and dtype."""
    kind = subject.kinds[slot]
    if kind.shape is None or kind.dtype is None:
        return ex.cast(x, torch.float64)
    return ex.broadcast(ex.as_tensor(x, kind.dtype), kind.shape)
