"""Stands in for optimizers and schedulers during a trace, and records what is asked of them."""

import operator
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from firebrick.export.optimizers.tracing import rules_of
from firebrick.export.python_state.places import MISSING, SCALARS
from firebrick.export.torch_compat import (
    OPTIMIZER_HAS_STEPPED,
    parts_of_scheduler,
    step_hook_tables,
)
from firebrick.runtime.errors import UnsupportedError
from firebrick.tools.jit.steps.context import Context
from firebrick.tools.jit.steps.effects import unwatched
from firebrick.tools.jit.steps.numbers import StepNumber
from firebrick.tools.jit.steps.state import untraced
from firebrick.tools.jit.steps.tape import UNDO, Mismatch, Phase, Undo, Value
from firebrick.tools.jit.steps.updates import (
    Cohort,
    cohort_key,
    mark_stepped,
    restorer,
    trace_update,
)

_SET_CLASS = vars(object)["__class__"].__set__


class StandIn:
    """Answers for an object. Its public methods take the place of the object's own."""

    def __init__(self, context: Context, real: Any) -> None:
        self._context, self._tape, self._real, self._kind = context, context.tape, real, type(real)

    @contextmanager
    def _active(self) -> Iterator[None]:
        """The object changes its class, so that every reference to it leads here."""

        def get(_: Any, name: str) -> Any:
            if name == "__class__":
                return self._kind
            is_ours = not name.startswith("_") and hasattr(type(self), name)
            return getattr(self, name) if is_ours else self._attribute(name)

        def put(_: Any, name: str, value: Any) -> None:
            self._tape.refuse(f"it sets {self._kind.__name__}.{name}.")

        self._mask = type("StandIn", (), {"__getattribute__": get, "__setattr__": put})
        _SET_CLASS(self._real, self._mask)
        try:
            yield
        finally:
            _SET_CLASS(self._real, self._kind)

    @contextmanager
    def _itself(self) -> Iterator[Any]:
        _SET_CLASS(self._real, self._kind)
        try:
            with unwatched(), untraced():
                yield self._real
        finally:
            _SET_CLASS(self._real, self._mask)

    def _phase(self) -> Phase:
        return Phase.EARLY

    def _attribute(self, name: str) -> Any:
        with self._itself() as real:
            sample = getattr(real, name)
        if not isinstance(sample, SCALARS):
            self._tape.refuse(f"it uses {self._kind.__name__}.{name}, which cannot be compiled.")
        return self._read(partial(getattr, self._real, name), sample, name)

    def _read(self, get: Callable[[], Any], sample: Any, name: str) -> Any:
        return self._seen(self._tape.record(get, phase=self._phase()), sample, name)

    def _seen(self, value: Value, sample: Any, name: str) -> Any:
        if isinstance(sample, Tensor):
            self._tape.refuse(f"it uses {self._kind.__name__}'s {name}, which is a tensor.")
        if type(sample) not in (tuple, list):
            return self._context.numbers.read(value, sample, f"{self._kind.__name__}'s {name}")
        items = (self._tape.record(operator.getitem, value, i) for i in range(len(sample)))
        return type(sample)(map(partial(self._seen, name=name), items, sample))


def standing_in(stand_in: StandIn) -> Any:
    return stand_in._active()


class OptimizerStandIn(StandIn):
    def __init__(self, context: Context, real: Optimizer) -> None:
        super().__init__(context, real)
        self._groups = [_Group(self, i, dict(group)) for i, group in enumerate(real.param_groups)]
        self._is_guarded = False

    @property
    def param_groups(self) -> list[Any]:
        if not self._is_guarded:
            members = [list(group["params"]) for group in self._groups]
            self._tape.record(_require_members, self._real, members)
            self._is_guarded = True
        return list(self._groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._itself() as real:
            is_torchs = getattr(real.zero_grad, "__func__", None) is Optimizer.zero_grad
        if not is_torchs:
            self._tape.refuse(f"{self._kind.__name__} has a zero_grad of its own.")
        self._context.mode.zero_grad(self._parameters(), set_to_none)

    def step(self, *args: Any, **kwargs: Any) -> None:
        context = self._context
        if any(each is not None for each in (*args, *kwargs.values())):
            self._tape.refuse(f"it gives {self._kind.__name__}.step a closure or an argument.")
        if context.gradients.are_settled or self._phase() is Phase.LATE:
            return self._step_in_eager("Its settings depend on the step's own results.")
        trained = [p for p in self._parameters() if p.grad is not None]
        try:
            with self._itself() as real:
                cohorts = self._cohorts(real, trained)
        except UnsupportedError as error:
            return self._step_in_eager(str(error))
        with context.events.during("step", self._real):
            with self._itself() as real:
                written = {each.key for cohort in cohorts for each in cohort.rule.attributes}
                describe = partial(_description, real, written, step_hook_tables(real))
                self._tape.expect(self._tape.record(describe), describe(), self._kind.__name__)
            with unwatched():
                trace_update(self._tape, context.state, cohorts)
        self._tape.record(mark_stepped, self._real, phase=Phase.EARLY)
        context.gradients.after_update()
        return None

    def _cohorts(self, real: Optimizer, trained: list[Tensor]) -> list[Cohort]:
        rules = dict(zip(map(id, trained), rules_of(real, trained), strict=True))
        cohorts: dict[Any, Cohort] = {}
        for number, group in enumerate(self._groups):
            for p in (each for each in group["params"] if id(each) in rules):
                if (key := (number, cohort_key(real, p, rules[id(p)]))) not in cohorts:
                    cohorts[key] = Cohort(real, number, rules[id(p)], group.samples)
                cohorts[key].parameters.append(p)
        return list(cohorts.values())

    def _step_in_eager(self, reason: str) -> None:
        context = self._context
        with context.events.during("step", self._real):
            context.events.settle(reason)
        context.gradients.are_settled = True
        context.gradients.after_update()
        context.events.eager.append(self._real)
        self._tape.record(operator.methodcaller("step"), self._real, phase=Phase.LATE)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _phase(self) -> Phase:
        return self._context.phase_of(self._real)


class _Group(MutableMapping[str, Any]):
    """One of `param_groups`. `samples` are its values at this point of the traced call."""

    def __init__(self, owner: OptimizerStandIn, number: int, samples: dict[str, Any]) -> None:
        self._owner, self._number, self.samples = owner, number, samples

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return list(self.samples[key])
        get = partial(_setting, self._owner._real, self._number, key)
        if (value := self._owner._read(get, self.samples.get(key, MISSING), key)) is MISSING:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        owner, context = self._owner, self._owner._context
        items = value if type(value) is tuple else (value,)
        if not all(isinstance(item, SCALARS) or type(item) is StepNumber for item in items):
            owner._tape.refuse(f"it sets a group's {key} to a {type(value).__name__}.")
        samples = tuple(x.sample if type(x) is StepNumber else x for x in items)
        self.samples[key] = samples if type(value) is tuple else samples[0]
        new = context.on_tape(value)
        if isinstance(new, Value) and new.phase is Phase.LATE:
            context.late.add(id(owner._real))
        with context.events.during("setting", key):
            owner._tape.record(
                _set, owner._real, self._number, key, new, UNDO, phase=owner._phase()
            )

    def __delitem__(self, key: str) -> None:
        self._owner._tape.refuse(f"it removes {key} from a group.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.samples)

    def __len__(self) -> int:
        return len(self.samples)


class SchedulerStandIn(StandIn):
    """Each step calls the scheduler itself, so it may be of any kind."""

    def __init__(self, context: Context, real: LRScheduler) -> None:
        super().__init__(context, real)
        self._optimizer = real.optimizer

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    def step(self, *args: Any, **kwargs: Any) -> None:
        context = self._context
        given = context.on_tape((args, kwargs), finished=False)
        if given.phase is Phase.LATE:
            context.late.add(id(self._optimizer))
        if self._phase() is Phase.LATE:
            context.events.eager.append(self._real)
        with context.events.during("schedule", self._real):
            self._tape.record(_step_scheduler, self._real, given, UNDO, phase=self._phase())

    def get_last_lr(self) -> Any:
        with self._itself() as real:
            get, sample = real.get_last_lr, real.get_last_lr()
        return self._read(get, sample, "rate")

    def _phase(self) -> Phase:
        return self._context.phase_of(self._optimizer)


def scheduler_restorers(scheduler: Any) -> Undo:
    nested = [each for part in parts_of_scheduler(scheduler) for each in scheduler_restorers(part)]
    return [restorer(vars(scheduler)), *nested]


def _step_scheduler(scheduler: LRScheduler, given: Any, undo: Undo) -> None:
    undo += scheduler_restorers(scheduler)
    for group in scheduler.optimizer.param_groups:
        undo.append(restorer(group))
        undo += [partial(x.copy_, x.clone()) for x in group.values() if type(x) is Tensor]
    scheduler.step(*given[0], **given[1])


def _setting(optimizer: Optimizer, group: int, key: str) -> Any:
    return optimizer.param_groups[group].get(key, MISSING)


def _set(optimizer: Optimizer, number: int, key: str, value: Any, undo: Undo) -> None:
    undo.append(restorer(group := optimizer.param_groups[number]))
    group[key] = value


def _require_members(optimizer: Optimizer, members: list[list[Tensor]]) -> None:
    for group, old in zip(optimizer.param_groups, members, strict=True):
        if len(group["params"]) != len(old) or not all(map(operator.is_, group["params"], old)):
            raise Mismatch(f"the list of {type(optimizer).__name__}'s parameters")


def _description(optimizer: Optimizer, written: set[str], hooks: list[dict[int, Any]]) -> Any:
    """What a rule depends on, apart from the groups."""
    own = {k: v for k, v in vars(optimizer).items() if isinstance(v, SCALARS) and k not in written}
    own.pop(OPTIMIZER_HAS_STEPPED, None)
    return own, vars(optimizer).get("step"), [tuple(table) for table in hooks]
