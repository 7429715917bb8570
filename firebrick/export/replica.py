"""Runs the user's model with other tensors swapped in, and restores it afterwards.

A deep copy would not do, because a loss often closes over the model's own modules.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from firebrick.export.dtypes import to_numpy
from firebrick.export.exclusion import exclusive
from firebrick.export.python_state.entropy import noting_entropy
from firebrick.export.python_state.outside import Outside
from firebrick.export.python_state.places import Contents, Place
from firebrick.export.python_state.snapshot import Snapshot, global_hooks, random_generators
from firebrick.export.tensors.deferred import DeferredTensor, Values
from firebrick.export.tensors.int8 import fake_quantized
from firebrick.export.tensors.quantized import Form
from firebrick.export.torch_compat import (
    PARAMETER_MARK,
    RNN_WEIGHT_CACHES,
    buffers_of,
    function_modes,
    no_dispatch,
    parameters_of,
    tree_map_only,
    version_of,
)
from firebrick.export.trace.aliasing import Sharing
from firebrick.export.trace.gradient_hooks import GradientHooks
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.manifest import UNLISTED

MOST_LOADED = 32 << 20


class ModelTensors:
    """A model's parameters and buffers, each once, under the name that a brick stores it by."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.by_name: dict[str, Tensor] = {}
        self.state_keys: dict[str, str] = {}
        self.deferred: dict[str, DeferredTensor] = {}  # values that the model itself does not hold
        self.quantized: dict[str, Form] = {}  # stored as integers and scales
        self.dequantized: dict[int, Tensor] = {}  # kept between eager runs, by the id of `own`
        self.fake_quantized: dict[str, int] = {}  # trained as if int8; the output channels' axis
        self._names: dict[int, str] = {}
        self._keys: dict[int, list[str]] = {}
        # The calls that have been captured, and those of them that change something in Python.
        self.captured: list[Any] = []
        self.python_writers: dict[Hashable, Any] = {}
        self.retraceable: dict[int, Any] = {}  # a `TracedCall` for some of them, by the call's id
        self.sharing = Sharing()
        own = dict(
            itertools.chain(
                model.named_parameters(remove_duplicate=False),
                model.named_buffers(remove_duplicate=False),
            )
        )
        for key, tensor in own.items():
            if nn.parameter.is_lazy(tensor):
                raise BuildError(f"{key} has no values yet. Run or load the model once first.")
        identities = set(map(id, own.values()))
        for key, entry in model.state_dict(keep_vars=True).items():
            if id(entry) in identities or key in own:
                self.state_keys[key] = self._add(
                    key, entry if id(entry) in identities else own[key]
                )
            elif not key.endswith("_extra_state"):
                raise BuildError(
                    f"state_dict holds a {type(entry).__name__} at {key} that is none of the "
                    "model's parameters or buffers, so a brick could not keep it up to date."
                )
        for key, tensor in own.items():
            self._add(UNLISTED + key, tensor)
        self.own = dict(self.by_name)  # the model's own tensors, some of which `put` replaces
        self.loose_on_meta = {
            id(value): f"{path}.{key}".lstrip(".")
            for path, module in model.named_modules()
            for key, value in vars(module).items()
            if isinstance(value, Tensor) and value.is_meta
        }

    @cached_property
    def snapshot(self) -> Snapshot:
        """The model's Python state. Every call starts from this, since walking a model is slow."""
        hooks = tuple(hook for each in self.hooks.values() for hook in (*each.before, *each.after))
        return Snapshot({"": self.model, "a hook": hooks, **global_hooks(), **random_generators()})

    @cached_property
    def hooks(self) -> dict[str, GradientHooks]:
        """The gradient hooks of each tensor that requires a gradient, by name."""
        return {name: GradientHooks.of(x) for name, x in self.by_name.items() if x.requires_grad}

    def homes(self) -> list[tuple[Any, str, str]]:
        """Where the modules hold their tensors: (a module's dict, the key in it, stored name)."""
        return [
            (home, key, name)
            for module in self.model.modules()
            for home in (parameters_of(module), buffers_of(module))
            for key, tensor in home.items()
            if tensor is not None and (name := self.name_of(tensor))
        ]

    def functions_behind(self, call: Any) -> tuple[Any, ...]:
        """The call's function, and that of the first captured call with its name.

        A derived call, such as that for a piece of the batch, wraps the user's function out of a
        snapshot's sight.
        """
        first = next((each for each in self.captured if each.name == call.name), call)
        return call.function, first.function

    @property
    def is_large(self) -> bool:
        """Whether eager torch must run out of core, without ever loading all the weights."""
        return sum(x.nbytes for name, x in self.own.items() if name in self.deferred) > MOST_LOADED

    @property
    def has_groups(self) -> bool:
        """Whether a weight is quantized in groups, so that inference rounds activations."""
        return any(form.in_groups for form in self.quantized.values())

    def values(self, name: str) -> Values:
        return self.deferred[name] if name in self.deferred else to_numpy(self.by_name[name])

    def keys_of(self, name: str) -> list[str]:
        """All the model's names for a tensor: its state_dict keys, or else its attribute paths."""
        return self._keys[id(self.by_name[name])]

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def put(self, name: str, tensor: Tensor) -> None:
        """Stores `tensor` under `name`, in place of any tensor that has that name."""
        self._keys[id(tensor)] = self.keys_of(name) if name in self.by_name else [name]
        self.by_name[name] = tensor

    def decoded(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The quantized weights as the model sees them, computed from their `stored` form."""
        found = {n: fake_quantized(stored[n], axis) for n, axis in self.fake_quantized.items()}
        for name, form in self.quantized.items():
            found[name] = form.decoded([stored[name + suffix] for suffix in form.suffixes])
        return found

    def _add(self, key: str, tensor: Tensor) -> str:
        name = self._names.setdefault(id(tensor), key)
        self.by_name[name] = tensor
        keys, key = self._keys.setdefault(id(tensor), []), key.removeprefix(UNLISTED)
        keys += [key] * (key not in keys)
        return name


class Change(NamedTuple):
    place: Place
    key: Any

    @property
    def name(self) -> str:
        return self.place.name(self.key)


class Replica:
    """The model with `tensors` standing in for its own, and with Python state of its own."""

    def __init__(self, originals: ModelTensors, tensors: Mapping[str, Tensor]) -> None:
        self.originals, self._tensors = originals, dict(tensors)
        self._first = dict(tensors)
        self._modes: dict[nn.Module, bool] = {}  # modes that its training calls have switched
        self.carried: dict[Place, Contents] = {}  # Python state that one call leaves for the next
        self.changes: list[Change] = []  # what the last call changed
        self.start = Snapshot({})  # the Python state as the last call began
        self.seen: Mapping[str, Tensor] = {}  # the tensors as the active model has them
        self.held: set[str] = set()  # tensors that code has used other than through their module
        self.untied: list[str] = []  # those whose names the last call bound to different tensors
        # Each stand-in's internal attributes, by the id of its dict. They are not the model's
        # state.
        self._workings = {id(vars(tensor)): set(vars(tensor)) for tensor in tensors.values()}
        for name, original in originals.by_name.items():
            marks = {PARAMETER_MARK: True} if isinstance(original, nn.Parameter) else {}
            attributes = vars(tensors[name])
            attributes |= marks | vars(original) | attributes
            if original.requires_grad:
                originals.hooks[name].give_to(tensors[name].requires_grad_(), name)
        self._homes = originals.homes()

    def tensors(self) -> dict[str, Tensor]:
        """The tensors as the last call left them. It may have rebound a buffer's name."""
        return dict(self._tensors)

    def unbind(self) -> None:
        """Goes back to the tensors that it was made with."""
        self._tensors = dict(self._first)

    @contextmanager
    def watched(self, outside: Outside) -> Iterator[None]:
        """Records in `outside` what the call reads from there. It must be inside `active`."""
        places = self.start.contents if self.start.reaches_outside else {}
        with noting_entropy(outside), outside.standing_in(places):
            yield

    def _changes(self, seen: Mapping[str, Tensor]) -> list[Change]:
        """What has changed, other than the model's own tensors."""
        stand_ins = set(map(id, seen.values()))
        homes = {id(home) for home, _, _ in self._homes}
        return [
            Change(place, key)
            for place, keys in self.start.changes().items()
            for key in keys
            if RNN_WEIGHT_CACHES.isdisjoint(place.name(key).split("."))
            if key not in self._workings.get(id(place.mapping), ())
            if id(place.mapping) not in homes
            or id(self.start.contents[place].get(key)) not in stand_ins
        ]

    @contextmanager
    def active(self, *, training: bool, function: Any = None) -> Iterator[nn.Module]:
        """Yields the model with the replica's tensors and Python state, and then restores it.

        Whatever `function`, or a tuple of functions, closes over is restored too.
        """
        with exclusive(), self._active(training, function) as model:
            yield model

    @contextmanager
    def _active(self, training: bool, function: Any) -> Iterator[nn.Module]:
        model = self.originals.model
        before = self.originals.snapshot.again({"the function": function})
        flags = {module: module.training for module in model.modules()}
        # An earlier call's function may have reached what this one's does not.
        unreached = {place: place.read() for place in self.carried}
        decoded = self.originals.decoded(self._tensors)
        versions = [version_of(tensor) for tensor in decoded.values()]
        self.seen = seen = self._tensors | decoded
        try:
            for place, contents in self.carried.items():
                place.write(contents)
            for home, key, name in self._homes:
                home[key] = seen[name]
            for module, flag in (flags | self._modes).items():
                module.training = flag
            # A model that is already training keeps the layers that its owner put in eval mode.
            if not (training and model.training):
                model.train(training)
            self.start, modes = before.again({}), {module: module.training for module in flags}
            with _StandIns(self.originals, seen, self._tensors, self.held):
                yield model
            self.changes = self._changes(seen)
            if training:
                self._modes |= {m: m.training for m, was in modes.items() if m.training != was}
            own = {id(self.originals.by_name[name]): each for name, each in seen.items()}
            # A scripted module's tables have no `get`.
            bound = [(name, home[key] if key in home else None) for home, key, name in self._homes]  # noqa: SIM401
            bound = [(name, own.get(id(new), new)) for name, new in bound]
            rebound: dict[str, Any] = {name: new for name, new in bound if new is not seen[name]}
            self.untied = [name for name, new in bound if new is not rebound.get(name, new)]
            for (name, tensor), version in zip(decoded.items(), versions, strict=True):
                if name in rebound or version_of(tensor) != version:
                    raise UnsupportedError(f"The model writes to {name}, which is quantized.")
            self._tensors |= rebound
        finally:
            self.seen = {}
            self.carried = {place: place.read() for place in unreached} | before.restore()
            for place, contents in unreached.items():
                place.write(contents)


def active_tensors() -> Mapping[str, Tensor] | None:
    """The active replica's tensors in their stored form, where gradients arrive, or None."""
    modes = reversed(function_modes())
    return next((mode.stored for mode in modes if isinstance(mode, _StandIns)), None)


class _StandIns(TorchFunctionMode):
    """Swaps in the stand-in for a parameter that code holds directly, not through its module."""

    def __init__(
        self,
        originals: ModelTensors,
        tensors: Mapping[str, Tensor],
        stored: Mapping[str, Tensor],
        held: set[str],
    ) -> None:
        super().__init__()
        self._originals, self._tensors, self.stored = originals, tensors, stored
        self._held = held

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = {key: self._swap(value) for key, value in (kwargs or {}).items()}
        return function(*map(self._swap, args), **named)

    def _swap(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            is_nest = isinstance(tensor, tuple | list | dict) and type(tensor) is not torch.Size
            return tree_map_only(Tensor, self._swap, tensor) if is_nest else tensor
        if name := self._originals.name_of(tensor):
            self._held.add(name)
            return self._tensors[name]
        if name := self._originals.loose_on_meta.get(id(tensor)):
            raise BuildError(
                f"{name} is a plain attribute on the meta device, so its values cannot be known. "
                'Make it with device="cpu".'
            )
        # Another model's parameter, such as a teacher's, must not collect our gradients.
        if type(tensor) is nn.Parameter and tensor.requires_grad:
            with no_dispatch():
                return tensor.detach()
        return tensor
