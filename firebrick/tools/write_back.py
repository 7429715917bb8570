"""The way back from a brick to the torch module and optimizer that it was built from."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from firebrick.export.dtypes import from_numpy, numpy_dtype
from firebrick.export.optimizers.combined import as_one, members_of
from firebrick.export.optimizers.restoring import (
    put_saved_attributes,
    saved_scalars,
    with_saved_settings,
)
from firebrick.export.optimizers.stand_in import constructed_state
from firebrick.export.optimizers.state import put_state, twin_of
from firebrick.export.optimizers.tracing import rules_of
from firebrick.export.tensors.quantized import Dequantized
from firebrick.export.weights.quantize import output_axes
from firebrick.runtime.errors import BuildError, StateError
from firebrick.runtime.format.quantized import part_names
from firebrick.runtime.manifest import TrainerProgress, describe
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.optimizers import family_of, updates_of
from firebrick.runtime.privacy.provenance import label
from firebrick.runtime.state.edits import some
from firebrick.runtime.state.state import State
from firebrick.runtime.training.trainer import stepper_of
from firebrick.tools.jit.jitted import Jitted

Optimizers = Optimizer | Sequence[Optimizer]


def write_back(
    model: Model,
    module: nn.Module | Jitted,
    optimizer: Optimizers | Mapping[str, Optimizers] | None = None,
) -> None:
    """Copies a loaded brick's weights and buffers into a torch module, in place.

    Everything is checked first, so if the module or an optimizer does not fit, all stay unchanged.
    A quantized weight is dequantized.

    Args:
        model: A model from `load`.
        module: The module that the brick was built from, another with the same `state_dict` layout,
            or a module that `jit` has wrapped.
        optimizer: An optimizer over the module's parameters, of the brick's class and with the same
            groups. It gets the brick's moments, counters and hyperparameters, so that training can
            go on in torch. It may be a list, as in an `Objective`. With several objectives, give a
            mapping by their names.

    Raises:
        StateError: A key, shape or dtype differs, the module is on the meta device, an optimizer is
            not like the brick's, or the model is closed.
    """
    if optimizer is None:
        return _write_tensors(model, module)
    with model.clone() as snapshot:  # another thread may be training the model
        writes = [
            write
            for name, each in _by_objective(snapshot, optimizer).items()
            for write in _optimizer_writes(snapshot, name, module, each)
        ]
        _write_tensors(snapshot, module)
    for write in writes:
        write()


def _write_tensors(model: Model, module: nn.Module | Jitted) -> None:
    trained, current = model.state_dict(), module.state_dict()
    axes, own = output_axes(module), module.state_dict(keep_vars=True)
    for key in [key for key in trained if key in current]:
        if (names := part_names(key, trained)) and current.keys().isdisjoint(names[1:]):
            parts = [trained[key], *map(trained.pop, names[1:])]
            dtype, axis = numpy_dtype(current[key].dtype), axes.get(id(own[key]), 0)
            trained[key] = np.asarray(Dequantized(parts, dtype, axis))
    ours = {key: describe(array.dtype, array.shape) for key, array in trained.items()}
    theirs = {
        key: describe(str(tensor.dtype).removeprefix("torch."), tensor.shape)
        for key, tensor in current.items()
        if not key.endswith("_extra_state")
    }
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise StateError(
                f"The brick has {key}: {ours.get(key, 'nothing')}; the module has "
                f"{theirs.get(key, 'nothing')}. Give the module that the brick was built from."
            )
    if blank := next((key for key in theirs if current[key].is_meta), None):
        raise StateError(
            f"{blank} is on the meta device, which holds no values. "
            'Call module.to_empty(device="cpu") first.'
        )
    current.update({key: from_numpy(array.copy()) for key, array in trained.items()})
    module.load_state_dict(current)
    # A later build from this module must know the privacy budget that its weights have spent.
    label(module.parameters(), session_of(model).account)


def _by_objective(model: Model, given: Any) -> dict[str, Optimizer]:
    names = list(model.objectives)
    if not isinstance(given, Mapping) and len(names) == 1:
        given = {names[0]: given}
    if not isinstance(given, Mapping) or given.keys() - names:
        raise StateError(
            f"The brick's objectives are {names}. Give a dict of optimizers by those names."
            if names
            else "The brick has no objective, and so no optimizer to write back."
        )
    try:
        return {name: as_one(each, "write_back's optimizer") for name, each in given.items()}
    except BuildError as error:
        raise StateError(str(error)) from None


def _optimizer_writes(
    model: Model, objective: str, module: Any, optimizer: Optimizer
) -> list[Callable[[], Any]]:
    """The calls that give the optimizer the brick's state. None of them can fail."""
    progress = stepper_of(model.objectives[objective]).saved()
    parameters = _matched(model, progress, module, optimizer)
    try:
        rules = dict(zip(parameters, rules_of(optimizer, parameters.values()), strict=True))
    except BuildError as error:
        raise StateError(f"The optimizer cannot take the brick's state. {error}") from error
    owners = [member for member in members_of(optimizer) for _ in member.param_groups]
    spec, state = session_of(model).state.manifest["objectives"][objective], session_of(model).state
    built = {update.bucket: update.rule for update in updates_of(spec)}
    writes: list[Callable[[], Any]] = []
    pairs = zip(optimizer.param_groups, progress["param_groups"], owners, strict=True)
    for number, (group, saved, member) in enumerate(pairs):
        names = [name for name in saved["params"] if name in rules]
        twin = twin_of(member, [])
        for name in names:
            p, rule, ours = parameters[name], rules[name], built[state.places[name][0]]
            is_alike = ours["moments"].keys() <= rule.moments.keys()
            if family_of(ours["optimizer"]) != family_of(rule.optimizer) or not is_alike:
                raise StateError(
                    f"In group {number}, the brick has {ours['optimizer']} with "
                    f"{list(ours['moments'])}; the optimizer is {rule.optimizer} with "
                    f"{list(rule.moments)}. Give one like the brick's."
                )
            moments = {
                key: _moment(state, name, (objective, key)).to(p.device)
                for key in ours["moments"]
                if state.place(name, (objective, key))[0] in state.storages
            }
            put_state(twin, p, rule, saved_scalars(progress, name, rule), moments)
            if rule.is_constructed and p not in twin.state:
                twin.state.update(constructed_state(member, member.defaults, [p]))
            writes.append(partial(member.state.pop, p, None))
        if group.get("fused") or group.get("capturable"):  # these count on the weight's device
            for p, own in twin.state.items():
                own.update({k: x.to(p.device) for k, x in own.items() if isinstance(x, Tensor)})
        own_rules = list(dict.fromkeys(rules[name] for name in names))
        settings = with_saved_settings(group, saved, own_rules, only_counters=False)
        writes += [group.clear, partial(group.update, settings)]
        writes.append(partial(member.state.update, twin.state))
        writes += [partial(put_saved_attributes, member, progress, rule) for rule in own_rules]
    return writes


def _matched(
    model: Model, progress: TrainerProgress, module: Any, optimizer: Optimizer
) -> dict[str, Tensor]:
    """The parameters that the brick trains, by its names. Raises unless the groups are the same."""
    stored = session_of(model).state.manifest["state_keys"]
    names = {id(x): stored.get(key) for key, x in module.state_dict(keep_vars=True).items()}
    groups, saved = optimizer.param_groups, progress["param_groups"]
    if len(groups) != len(saved):
        raise StateError(f"The brick has {len(saved)} groups; the optimizer has {len(groups)}.")
    found: dict[str, Tensor] = {}
    for number, (group, ours) in enumerate(zip(groups, saved, strict=True)):
        theirs = {names.get(id(p)) or "a tensor outside the module": p for p in group["params"]}
        if differing := theirs.keys() ^ set(ours["params"]):
            raise StateError(
                f"Group {number} of the brick and of the optimizer differ in "
                f"{some(sorted(differing))}. Make the optimizer from this module, with the groups "
                "that the brick was built with."
            )
        found |= theirs
    return {name: found[name] for name in progress["steps"]}


def _moment(state: State, name: str, moment: tuple[str, str]) -> Tensor:
    shape = state.place(name, moment)[1]["shape"]
    return from_numpy(state.read(name, 0, math.prod(shape), moment).reshape(shape).copy())
