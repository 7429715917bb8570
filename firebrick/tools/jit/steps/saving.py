"""Makes a recipe of a traced step, so that a training script becomes a brick."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from firebrick.export.ops.autocast import PRECISIONS
from firebrick.export.pytrees import Fixed, parameter_names
from firebrick.export.recipe import Objective, Recipe
from firebrick.export.torch_compat import buffers_of, has_had_scheduler
from firebrick.runtime.errors import BuildError, InputError
from firebrick.runtime.system.files import PathLike
from firebrick.tools.build import build
from firebrick.tools.jit.forms import Form
from firebrick.tools.jit.steps.loss import StepLoss, Stop
from firebrick.tools.jit.steps.phases import Phase, phases_of, refuse
from firebrick.tools.jit.steps.structure import flatten, is_batch, leaves_of, unflatten
from firebrick.tools.jit.steps.trace import Trace


def save_step(
    trace: Trace, form: Form, path: PathLike, targets: Sequence[str], schedule: tuple[Any, Any, int]
) -> Path:
    """`schedule` is Objective's scheduler, total_steps and scheduler_interval."""
    phases, call = phases_of(trace), _Call(trace, form)
    model = _model_of(trace)
    _require_no_variables(trace, model)
    own = {id(table) for each in model.modules() for table in (vars(each), buffers_of(each))}
    variables = [each for each in trace.written if id(each.place.mapping) not in own]
    followed = [each for each, _ in trace.reach.followed]
    objectives, first = dict[str, Objective](), 0
    for phase, options in zip(phases, _schedules(trace, phases, *schedule), strict=True):
        backwards = range(first, first := first + len(phase.backwards))
        loss = StepLoss(call, call.names, backwards, followed, variables)
        name = _name(dict(trace.reach.followed)[phase.optimizers[0]], "train", objectives)
        objectives[name] = Objective(
            loss, call.batch, phase.optimizers, phase.clip_norm, dynamic_shapes=call.free, **options
        )
    train = objectives if len(objectives) > 1 else next(iter(objectives.values()))
    precision: Any = next(
        (k for k, v in PRECISIONS.items() if v == trace.context.mode.autocast), None
    )
    recipe = Recipe(model, train=train, precision=precision)
    with _in_modes(trace.modes):
        if isinstance(train, Objective) and (predict := call.inputs_of(model, train.loss)):
            # Training can do without a predict that cannot be built.
            with suppress(BuildError):
                return build(replace(recipe, **predict), path, targets)
        return build(recipe, path, targets)


class _Call:
    """Calls the function with a batch: those of its arguments that the loss can take anew."""

    def __init__(self, trace: Trace, form: Form) -> None:
        self._function, self._autocast = trace.example.function, trace.autocast
        used, leaves = trace.tape.origins(value for value, _ in trace.context.state.inputs), []
        for position, leaf in enumerate(trace.example.leaves):
            if position in used and not isinstance(leaf, float):
                refuse("it computes with an integer argument. Pass that as a tensor or a float.")
            is_fixed = isinstance(leaf, float) and position not in used
            leaves.append(Fixed(leaf) if is_fixed else leaf)
        args, kwargs = unflatten(trace.example.structure, iter(leaves))
        self._count = len(args)
        self._values = dict(zip(parameter_names(self._function, len(args)), args, strict=True))
        self._values |= kwargs
        self.names = [k for k, v in self._values.items() if any(map(_is_input, leaves_of(v)))]
        self.batch = tuple(self._values[name] for name in self.names)
        tensors = list(filter(is_batch, trace.example.leaves))
        axes = form.dynamic_shapes([each.ndim for each in tensors]) or []
        self._axes = {id(x): dict(enumerate(y)) for x, y in zip(tensors, axes, strict=False) if y}
        self.free = self._free(self.batch)

    def __call__(self, *batch: Any) -> Any:
        items = list((self._values | dict(zip(self.names, batch, strict=True))).items())
        args = [value for _, value in items[: self._count]]
        # The function's own autocast decides, and not the recipe's.
        with torch.autocast("cpu", self._autocast or None, enabled=bool(self._autocast)):
            return self._function(*args, **dict(items[self._count :]))

    def inputs_of(self, model: nn.Module, loss: Any) -> dict[str, Any] | None:
        """The recipe's options for a predict, which takes what the step first gives the model."""
        found: list[Any] = []

        def note(_: Any, args: Any, kwargs: Any) -> None:
            found.append(args if not kwargs else None if args else kwargs)
            raise Stop

        if not isinstance(model, nn.ModuleDict):
            with (
                model.register_forward_pre_hook(note, with_kwargs=True),
                torch.random.fork_rng([]),
                _in_modes(dict.fromkeys(model.modules(), False)),
                suppress(IndexError),  # the stop leaves it with no loss
            ):
                loss(model, *self.batch)
        if not found or not found[0]:
            return None
        return {"inputs": found[0], "dynamic_shapes": self._free(found[0])}

    def _free(self, value: Any) -> Any:
        structure = flatten(value, leaves := list[Any]())
        axes = [self._axes.get(id(leaf)) for leaf in leaves]
        return unflatten(structure, iter(axes)) if any(axes) else None


def _is_input(leaf: Any) -> bool:
    return is_batch(leaf) or (isinstance(leaf, float) and not isinstance(leaf, Fixed))


def _model_of(trace: Trace) -> nn.Module:
    """The modules that the step changes. Any others, such as a teacher, become constants."""
    changed = {id(slot.real) for slot in trace.changed}
    holders = [
        module
        for module in trace.reach.modules
        if not changed.isdisjoint(map(id, (*module.parameters(), *module.buffers())))
    ]
    inner = {each for module in holders for each in module.modules() if each is not module}
    roots: dict[str, nn.Module] = {}
    for module in (each for each in holders if each not in inner):
        roots[_name(trace.reach.modules[module], "model", [*roots, *dir(nn.ModuleDict())])] = module
    held = {id(x) for module in roots.values() for x in (*module.parameters(), *module.buffers())}
    for slot in trace.changed:
        if id(slot.real) not in held and not slot.moves:
            refuse(f"it trains {slot.name}, which is not in a module that the function reaches.")
    return next(iter(roots.values())) if len(roots) == 1 else nn.ModuleDict(roots)


def _require_no_variables(trace: Trace, model: nn.Module) -> None:
    """A counter may be left behind only if it has no bearing on the training."""
    tape, state = trace.tape, trace.context.state
    used = tape.origins([*tape.conditions, *(value for value, _ in state.inputs)])
    used |= tape.origins(source.value for source in state.sources)
    buffers = {id(buffers_of(each)) for each in model.modules()}
    for variable in trace.written:
        if variable.identity in used and id(variable.place.mapping) not in buffers:
            refuse(f"it uses and changes {variable.name}, in Python. Keep that in a buffer.")


def _schedules(
    trace: Trace, phases: list[Phase], scheduler: Any, total_steps: int | None, interval: int
) -> Iterator[dict[str, Any]]:
    """Each objective's options. By default it gets the schedulers that the function steps."""
    events = trace.context.events
    stepped = [event.subject for event in events if event.kind == "schedule"]
    given = stepped if scheduler is None else scheduler
    given = [given] if isinstance(given, LRScheduler) else given
    if given == "manual":
        yield from ({"scheduler": "manual"} for _ in phases)
        return
    optimizers = [each for phase in phases for each in phase.optimizers]
    is_list = isinstance(given, list | tuple) and all(isinstance(x, LRScheduler) for x in given)
    if not is_list or not all(each.optimizer in optimizers for each in given):
        raise InputError(
            f"scheduler is {scheduler!r}; it must be a torch scheduler of an optimizer that the "
            'function steps, a list of them, or "manual".'
        )
    manual = 'scheduler="manual" to set the rates through the loaded model\'s param_groups'
    for event in (each for each in events if each.kind == "setting"):
        refuse(f"it sets its optimizer's {event.subject}. Give save() {manual}.")
    for phase in phases:
        own = [each for each in given if each.optimizer in phase.optimizers]
        if (own and total_steps is None) or (
            not own and any(map(has_had_scheduler, phase.optimizers))
        ):
            options = "total_steps=" if own else "scheduler= and total_steps="
            refuse(f"it has a scheduler. Give save() {options} to store the schedule, or {manual}.")
        options_of_own = {
            "scheduler": own,
            "total_steps": total_steps,
            "scheduler_interval": interval,
        }
        yield options_of_own if own else {}


def _name(path: str, default: str, taken: Any) -> str:
    """The variable's own name, if it has one that is still free."""
    name = re.sub(r"\W", "_", path.rpartition(".")[2])
    name = default if path.endswith(("argument", "function")) or not name else name
    return next(x for n in range(len(taken) + 1) if (x := name + f"_{n}" * bool(n)) not in taken)


@contextmanager
def _in_modes(modes: dict[nn.Module, bool]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, training in modes.items():
            stack.callback(setattr, module, "training", module.training)
            module.training = training
        yield
