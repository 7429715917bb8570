"""Runs the user's own model in eager on the brick's state, and restores it afterwards.

Capture runs on a replica. A reference on a replica too would miss whatever that drops from the
brick. Here the modules, parameters, buffers and hooks are the user's objects, and only their memory
is swapped.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from firebrick.export.capture.out_of_core import stand_in
from firebrick.export.dtypes import as_numpy, from_numpy, numpy_dtype
from firebrick.export.python_state.places import Contents, Place
from firebrick.export.replica import ModelTensors, Replica
from firebrick.export.tensors.deferred import DeferredTensor, Values, same_values
from firebrick.export.tensors.int8 import fake_quantized
from firebrick.export.tensors.quantized import Dequantized
from firebrick.export.torch_compat import preserving_versions
from firebrick.runtime.format.arrays import is_inexact
from firebrick.tools.verification.mapped_memory import empty_like
from firebrick.tools.verification.reference.precision import widened

_SEEN = object()


@dataclass(frozen=True)
class Past:
    """What earlier calls have left in the model, beyond the state that a brick has too."""

    python: Mapping[Place, Contents] = field(default_factory=dict)
    changed: tuple[str, ...] = ()
    """The names of the Python attributes among those."""
    memory: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """Each tensor's data. It is refilled in place, so that aliases made by a call survive."""
    written: Mapping[str, Values] = field(default_factory=dict)
    """The values of the tensors whose writes a brick drops."""


class OwnModel:
    """The user's model for one call. After `active` it has the call's `past` and `gradients`."""

    def __init__(
        self, originals: ModelTensors, state: Mapping[str, Values], past: Past, *, wide: bool
    ) -> None:
        """If `wide`, the tensors are float64."""
        self.past, self._originals, self._wide = past, originals, wide
        self.gradients: dict[str, Tensor] = {}
        self._state = {**state, **past.written}
        self._homes = originals.homes()
        self._own: dict[str, Tensor] = {name: home[key] for home, key, name in self._homes}
        self.tensors: list[tuple[str, Tensor]] = list(self._own.items())
        """What each name is bound to. A tied tensor comes once for each distinct binding."""
        self.seen: Mapping[str, Tensor] = self._own
        """The tensors as the active model has them."""

    @contextmanager
    def active(self, *, training: bool | None, function: Any = None) -> Iterator[nn.Module]:
        """`training=None` is for an optimizer: modes stay, and no trained weight is rounded."""
        model, pristine = self._originals.model, self._originals.snapshot
        with ExitStack() as undo:
            for place, contents in self.past.python.items():
                undo.callback(place.write, place.read())
                place.write(contents)
            start = pristine.again({"the function": function})
            undo.callback(start.restore)
            # A teacher that the loss closes over must not keep our gradients.
            for tensor in (*self._own.values(), *start.loose):
                if tensor.is_leaf and tensor.requires_grad:
                    undo.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None
            lent = self._lend(undo, self._decoded(fakes=training is not None))
            # A model that is already training keeps the layers that its owner put in eval mode.
            if training is not None and not (training and model.training):
                model.train(training)
            yield model
            changes, bindings = start.changes(), self._bindings()
            self.tensors = [(name, tensor.data) for name, tensor in bindings]
            self.gradients = {n: t.grad for n, t in self._own.items() if t.grad is not None}
            homes = {id(home) for home, _, _ in self._homes}
            names = (p.name(k) for p in changes if id(p.mapping) not in homes for k in changes[p])
            self.past = replace(
                self.past,
                python={**self.past.python, **{place: place.read() for place in changes}},
                changed=tuple(name for name in names if name.rpartition(".")[2] != "training"),
                memory={t: t.data for t in (*lent, *(tensor for _, tensor in bindings))},
            )

    def _bindings(self) -> list[tuple[str, Tensor]]:
        # A ScriptModule's homes are no dicts, and have no get.
        bound = ((name, home[key]) for home, key, name in self._homes if key in home)
        found = {(name, id(tensor)): tensor for name, tensor in bound}
        return [(name, tensor) for (name, _), tensor in found.items() if tensor is not None]

    def _lend(self, undo: ExitStack, decoded: dict[str, Values]) -> list[Tensor]:
        """Gives each tensor memory of ours, with the state's values. Returns those tensors."""
        values, bound = self._state | decoded, self._bindings()
        dequantized = self._originals.dequantized
        lent = {tensor: name for name, tensor in (*self._own.items(), *bound)}
        # The user may have a backward pass still to run, which a new version would forbid.
        undo.enter_context(preserving_versions(tuple(lent)))
        for tensor, name in lent.items():
            data = self.past.memory.get(tensor)
            if self._is_as_built(name):
                if (data := dequantized.get(id(tensor))) is None:
                    data = dequantized[id(tensor)] = from_numpy(np.asarray(values[name]))
            else:
                if data is None or self._wide or name in self._originals.quantized:
                    dtype = widened(tensor.dtype) if self._wide else tensor.dtype
                    data = empty_like(tensor.data, dtype)
                np.copyto(as_numpy(data), values[name])
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = data
        return list(lent)

    def _is_as_built(self, name: str) -> bool:
        """Whether it is a quantized weight that the check has not changed. Only scales can be."""
        if self._wide or not (form := self._originals.quantized.get(name)):
            return False
        scales = (name + suffix for suffix in form.suffixes[-2:])
        return all(same_values(self._state[x], self._originals.values(x)) for x in scales)

    def _decoded(self, *, fakes: bool) -> dict[str, Values]:
        """The quantized weights as the model sees them. Their gradients pass straight through."""
        found: dict[str, Values] = {}
        for name, axis in self._originals.fake_quantized.items() if fakes else ():
            found[name] = as_numpy(fake_quantized(_stand_in(self._state[name], self._wide), axis))
        for name, form in self._originals.quantized.items():
            parts = [self._state[name + suffix] for suffix in form.suffixes]
            dtype = numpy_dtype(widened(form.dtype) if self._wide else form.dtype)
            found[name] = Dequantized(parts, dtype, form.axis)
        return found


class StandInModel:
    """`OwnModel` for a model whose own tensors cannot take the values, as on meta."""

    def __init__(
        self, originals: ModelTensors, state: Mapping[str, Values], past: Past, *, wide: bool
    ) -> None:
        self.past, self._originals = past, originals
        self.gradients: dict[str, Tensor] = {}
        self._stand_ins = {n: _stand_in(x, wide) for n, x in {**state, **past.written}.items()}
        self.seen: Mapping[str, Tensor] = {}
        self.tensors = list(self._stand_ins.items())

    @contextmanager
    def active(self, *, training: bool, function: Any = None) -> Iterator[nn.Module]:
        replica = Replica(self._originals, self._stand_ins)
        replica.carried = dict(self.past.python)
        with replica.active(training=training, function=function) as model:
            self.seen = replica.seen
            yield model
        self.tensors = list(replica.tensors().items())
        self.gradients = {n: t.grad for n, t in self._stand_ins.items() if t.grad is not None}
        # The next call has other stand-ins, which it finds through the model's own tensors.
        own = {id(each): self._originals.by_name[name] for name, each in self._stand_ins.items()}
        python = {
            place: {key: own.get(id(value), value) for key, value in contents.items()}
            for place, contents in replica.carried.items()
        }
        changed = tuple(change.name for change in replica.changes)
        self.past = replace(self.past, python=python, changed=changed)


def can_lend(originals: ModelTensors, state: Mapping[str, Values]) -> bool:
    """Whether the model's own tensors can be given these values."""
    tensors = (*originals.model.parameters(), *originals.model.buffers())
    in_memory = not any(isinstance(values, DeferredTensor) for values in state.values())
    return in_memory and all(each.is_cpu and not each.is_inference() for each in tensors)


def can_widen(originals: ModelTensors) -> bool:
    """Whether the model's own parameters can become float64 without losing a hook.

    A new dtype gives a parameter a new gradient accumulator, and DistributedDataParallel hooks the
    old one. An accumulator lives only while someone holds it, so a mark that survives shows that
    one is held.
    """
    trained = [each for each in originals.model.parameters() if each.requires_grad]

    def notes(parameter: Tensor) -> Any:
        return get_gradient_edge(parameter).node.metadata

    with torch.inference_mode(False), torch.enable_grad():
        for each in trained:
            notes(each)[_SEEN] = True
        held = [notes(each).pop(_SEEN, False) for each in trained]
    return not any(held)


def _stand_in(values: Values, wide: bool) -> Tensor:
    is_widened = wide and is_inexact(values.dtype)
    return stand_in(values, np.promote_types(values.dtype, np.float64) if is_widened else None)
