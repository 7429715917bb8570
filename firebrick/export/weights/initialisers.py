"""Runs a model's own initialisers on stand-ins, for the tensors that have no values."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from firebrick.export.dtypes import numpy_dtype
from firebrick.export.python_state.snapshot import random_generators
from firebrick.export.replica import ModelTensors, Replica
from firebrick.export.source_location import location_of_error
from firebrick.export.tensors.lazy import History, LazyTensor, seed_of
from firebrick.export.torch_compat import (
    RESET_METHODS,
    parameters_of,
    version_of,
    wrapping_truncated_normal,
)
from firebrick.export.weights.constructors import traceless_writes
from firebrick.export.weights.peft_keys import require_independent_of_base
from firebrick.runtime.errors import BuildError, FirebrickError
from firebrick.runtime.state.edits import some

_SCHEMES = ("_init_weights", "init_weights")


def initial_values(
    tensors: ModelTensors,
    wanted: Collection[str],
    seed: int,
    init: Callable[[nn.Module], Any] | None,
) -> dict[str, History]:
    """The values of those `wanted` tensors that the initialisers set in full.

    The model is not changed.
    """
    histories = {
        name: History(tensor.shape, numpy_dtype(tensor.dtype), f"{seed}/{name}")
        if name in wanted
        else History.of(tensors.values(name))
        for name, tensor in tensors.by_name.items()
    }
    stand_ins = {name: LazyTensor(history) for name, history in histories.items()}
    replica = Replica(tensors, stand_ins)
    modules = _children_first(tensors.model, {id(tensors.by_name[name]) for name in wanted})
    with (
        replica.active(training=tensors.model.training, function=init) as model,
        torch.no_grad(),
        torch.device("cpu"),
        _Assignments(),
        _recording_truncated_normals(),
    ):
        seen: set[int] = set()
        for module, path in modules.items():
            with _without_ties(module, seen):
                _run(_method(module, RESET_METHODS), f"{seed}/reset/{path}", path)
        for module, path in modules.items():
            _run(_scheme(model, module, path), f"{seed}/scheme/{path}", path)
        counts = {name: histories[name].write_count for name in wanted}
        _run(init and partial(init, model), f"{seed}/init", "")
    for name, final in replica.tensors().items():
        if name in wanted and final is not stand_ins[name]:
            _assign(stand_ins[name], final)
    known = {name: histories[name] for name in wanted if histories[name].is_known}
    unchosen = {
        name: history
        for name, history in known.items()
        if not init or history.write_count == counts[name]
    }
    _require_repeated(tensors, modules, unchosen, chosen=known.keys() - unchosen.keys())
    return known


def _require_repeated(
    tensors: ModelTensors,
    modules: Iterable[nn.Module],
    unchosen: Mapping[str, History],
    chosen: Collection[str],
) -> None:
    """Refuses if a constructor set tensors in ways that the initialisers do not repeat."""
    advice = "Move that into reset_parameters, or repeat it in the Recipe's init=function."
    # Each write in place raises a tensor's version, even on the meta device.
    if lost := [
        n for n, each in unchosen.items() if version_of(tensors.by_name[n]) > each.write_count
    ]:
        raise BuildError(
            f"The model's constructor wrote to {some(lost)} in ways that cannot be repeated from "
            f"the meta device. {advice}"
        )
    for module in modules:
        if hasattr(module, "base_layer") and hasattr(module, "adapter_layer_names"):
            # peft's layers write to their base only for the adapters that this refuses.
            require_independent_of_base(tensors.model, "The recipe's seed")
            continue
        for place, targets in traceless_writes(module, RESET_METHODS + _SCHEMES):
            names = [tensors.name_of(each) or "" for each in targets]
            if (lost := [n for n in names if n in unchosen]) and not any(
                n in chosen for n in names
            ):
                raise BuildError(
                    f"The constructor of {type(module).__name__} sets initial values that the meta "
                    f"device drops, among {some(lost)}. {advice}\n  at {place}"
                )


def _children_first(model: nn.Module, wanted: set[int]) -> dict[nn.Module, str]:
    """The modules that hold a wanted tensor, in the order in which their constructors ended."""
    paths = {module: path for path, module in model.named_modules()}
    order: list[nn.Module] = []
    model.apply(order.append)
    return {
        module: paths[module]
        for module in order
        if not wanted.isdisjoint(map(id, (*module.parameters(), *module.buffers())))
    }


def _method(module: nn.Module, names: tuple[str, ...], *args: Any) -> Callable[[], Any] | None:
    """The module's first method among `names` that takes exactly `args`, bound to them."""
    for method in filter(callable, (getattr(module, name, None) for name in names)):
        parameters = inspect.signature(method).parameters.values()
        if sum(each.default is each.empty for each in parameters) == len(args):
            return partial(method, *args)
    return None


def _scheme(model: nn.Module, module: nn.Module, path: str) -> Callable[[], Any] | None:
    """The nearest `_init_weights(module)` above it, as in transformers, or else its own."""
    parts = path.split(".") if path else []
    for length in range(len(parts), -1, -1):
        owner = model.get_submodule(".".join(parts[:length]))
        if found := _method(owner, _SCHEMES, module):
            return found
        if owner is module and (found := _method(module, _SCHEMES)):
            return found
    return None


def _run(initialiser: Callable[[], Any] | None, key: str, path: str) -> None:
    if initialiser is None:
        return
    # Seed the draws that are not recorded but run at once. The replica restores Python's
    # generators.
    for generator in random_generators().values():
        generator.seed(seed_of(key))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_of(key))
            initialiser()
    except FirebrickError:
        raise
    except Exception as error:
        raise BuildError(
            f"Initialising {path or 'the model'} failed with {type(error).__name__}: {error}\n"
            f"  at {location_of_error(error)}"
        ) from error


@contextmanager
def _without_ties(module: nn.Module, seen: set[int]) -> Iterator[None]:
    """A tied weight keeps what its first module gave it, as after `head.weight = table.weight`."""
    own: dict[str, Any] = parameters_of(module)
    ties = {key: tensor for key, tensor in own.items() if id(tensor) in seen}
    seen.update(id(tensor) for tensor in own.values() if tensor is not None)
    for key, tensor in ties.items():
        if tensor.history.is_known:
            own[key] = LazyTensor(History(tensor.shape, tensor.history.dtype))
    yield
    own.update(ties)


def _assign(tensor: LazyTensor, value: Any) -> None:
    if isinstance(value, Tensor) and value.shape == tensor.shape and not value.is_meta:
        tensor.detach().copy_(value.detach())
    else:
        raise BuildError(
            f"An initialiser replaces a tensor of shape {list(tensor.shape)} by {value}."
        )


class _Assignments(TorchFunctionMode):
    """Turns `tensor.data = x` into a copy, since the assignment never reaches the dispatcher."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == Tensor.data.__set__ and isinstance(args[0], LazyTensor):  # type: ignore[attr-defined]
            return _assign(*args)
        return function(*args, **(kwargs or {}))


@contextmanager
def _recording_truncated_normals() -> Iterator[None]:
    """Records trunc_normal_ as one elementwise write. torch's own loops on the drawn values."""

    def record(draw: Any, tensor: Tensor, *bounds: float, generator: Any = None) -> Tensor:
        if generator is not None or not isinstance(tensor, LazyTensor) or not tensor.is_dense:
            return draw(tensor, *bounds, generator=generator)

        def write(part: Tensor, generator: torch.Generator) -> None:
            draw(part, *bounds, generator=generator)

        return tensor.record(write, overwrites=True, is_random=True)

    with wrapping_truncated_normal(lambda draw: partial(record, draw)):
        yield
