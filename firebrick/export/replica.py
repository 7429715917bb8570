"""Runs the user's model on tensors of ours, and leaves no trace on it.

A deep copy would not do, because a loss often closes over the model's own modules.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import RESERVED_PREFIX


class ModelTensors:
    """A model's parameters and buffers, each once, under the name that a brick stores it by."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.by_name: dict[str, Tensor] = {}
        self.state_keys: dict[str, str] = {}
        self._names: dict[int, str] = {}
        for key, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise BuildError(f"{key} has no values yet. Run or load the model once first.")
        for key, tensor in model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor):
                raise BuildError(
                    f"state_dict holds a {type(tensor).__name__} at {key}, not a tensor."
                )
            self.state_keys[key] = self._add(key, tensor)
        for key, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            self._add(f"{RESERVED_PREFIX}unlisted/{key}", tensor)

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def _add(self, key: str, tensor: Tensor) -> str:
        name = self._names.setdefault(id(tensor), key)
        self.by_name[name] = tensor
        return name


class Replica:
    """The model's modules with attributes of their own, in which `tensors` stand in for its own."""

    def __init__(self, originals: ModelTensors, tensors: Mapping[str, Tensor]) -> None:
        self._originals, self._tensors = originals, dict(tensors)
        self._attributes: dict[nn.Module, dict[str, Any]] = {}
        self._homes: list[tuple[dict[str, Any], str, str]] = []
        for name, original in originals.by_name.items():
            if original.requires_grad:
                tensors[name].requires_grad_()
                for hook in (original._backward_hooks or {}).values():
                    tensors[name].register_hook(hook)
        for module in originals.model.modules():
            attributes = self._attributes[module] = {
                key: copy.copy(value) if isinstance(value, dict | list | set) else value
                for key, value in vars(module).items()
            }
            for home in (attributes["_parameters"], attributes["_buffers"]):
                for key, tensor in list(home.items()):
                    if tensor is not None and (stored := originals.name_of(tensor)):
                        home[key] = tensors[stored]
                        self._homes.append((home, key, stored))

    def tensors(self) -> dict[str, Tensor]:
        """As they are now: forward may have bound a buffer's name to a new tensor."""
        rebound = {n: home[k] for home, k, n in self._homes if home[k] is not self._tensors[n]}
        self._tensors |= rebound
        for home, key, name in self._homes:
            home[key] = self._tensors[name]
        return dict(self._tensors)

    def rebound_attributes(self) -> Iterator[tuple[str, Tensor]]:
        """The name and former value of each plain tensor attribute that forward has replaced."""
        for path, module in self._originals.model.named_modules():
            for key, value in vars(module).items():
                if isinstance(value, Tensor) and self._attributes[module].get(key) is not value:
                    yield f"{path}.{key}".lstrip("."), value

    @contextmanager
    def active(self, *, training: bool) -> Iterator[nn.Module]:
        model = self._originals.model
        saved = {module: vars(module) for module in self._attributes}
        try:
            for module, attributes in self._attributes.items():
                attributes["training"] = saved[module]["training"]
                object.__setattr__(module, "__dict__", attributes)
            # A model that is already training keeps the layers that its owner put in eval mode.
            if not (training and model.training):
                model.train(training)
            with _StandIns(self._originals, self._tensors):
                yield model
        finally:
            for module, attributes in saved.items():
                object.__setattr__(module, "__dict__", attributes)


class _StandIns(TorchFunctionMode):
    """Catches the parameters that code holds directly, not through their module."""

    def __init__(self, originals: ModelTensors, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._originals, self._tensors = originals, tensors

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, self._swap, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _swap(self, tensor: Tensor) -> Tensor:
        if name := self._originals.name_of(tensor):
            return self._tensors[name]
        # Another model's parameter, such as a teacher's, must not collect our gradients.
        if type(tensor) is nn.Parameter and tensor.requires_grad:
            with torch._C._DisableTorchDispatch():
                return tensor.detach()
        return tensor
