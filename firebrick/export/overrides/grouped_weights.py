"""Finds the matmuls and lookups on weights that are quantized in groups.

The model sees each such weight dequantized, so any other use of it just works. A trace, the eager
reference and calibration all find the matmuls here, so they agree on which activations are rounded.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firebrick.export.ops.quantized import linear, quantized_rows
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.quantized import Form
from firebrick.export.torch_compat import in_func_transform, redispatch
from firebrick.runtime.format.quantized import GROUP_SUFFIXES, PANEL

_GETTERS: dict[str, Any] = {name: getattr(Tensor, name).__get__ for name in ("T", "mT", "data")}
_TURNS = {torch.t, Tensor.t, _GETTERS["T"], _GETTERS["mT"]}
_SWAPS = {torch.transpose, Tensor.transpose, torch.permute, Tensor.permute}
_COPIES = {Tensor.detach, Tensor.contiguous, Tensor.to, Tensor.float, Tensor.type_as}
_COPIES |= {_GETTERS["data"]}
_SPLITS = {torch.split, Tensor.split, torch.chunk, Tensor.chunk}
_MATMULS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm}
# torch suspends a mode inside the function that it handles. These reach matmuls, as autograd.grad
# does when it recomputes a checkpoint.
_TRANSPARENT = {F.multi_head_attention_forward, torch.autograd.grad}


@dataclass(frozen=True)
class View:
    """The outputs `start:stop` of a weight, which a tensor has along its `axis`."""

    name: str
    axis: int
    start: int
    stop: int


Plain = Callable[[Tensor], Tensor]
"""Runs the model's own matmul, on other activations."""


class WeightUses(TorchFunctionMode):
    """Hands `matmul` each product that sums over a weight's inputs, and `lookup` each embedding."""

    def __init__(
        self, originals: ModelTensors, seen: Mapping[str, Tensor], forms: Mapping[str, Form]
    ) -> None:
        """`seen` has the tensors as the running model has them."""
        super().__init__()
        # The tensors are held, so that their ids are not used again.
        self._views: dict[int, tuple[Tensor, View]] = {}
        for name, form in forms.items():
            if form.in_groups:
                whole = View(name, form.axis, 0, seen[name].shape[form.axis])
                self._add(seen[name], whole)
                self._add(originals.own[name], whole)

    def if_needed(self) -> AbstractContextManager[Any]:
        return self if self._views else nullcontext()

    def matmul(self, view: View, x: Tensor, bias: Tensor | None, plain: Plain) -> Tensor:
        """Returns x[..., inputs] @ weight.T + bias."""
        return plain(x)

    def transposed_matmul(self, view: View, x: Tensor, plain: Plain) -> Tensor:
        """Returns x[..., outputs] @ weight."""
        return plain(x)

    def lookup(self, view: View, ids: Tensor, plain: Plain) -> Tensor:
        return plain(ids)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _TRANSPARENT:
            with self:
                return redispatch(function, types, args, kwargs)
        is_used = any(id(each) in self._views for each in (*args, *kwargs.values()))
        if not is_used or in_func_transform():  # the ops have no rules for vmap or torch.func.grad
            return function(*args, **kwargs)
        if (result := self._product(function, args, kwargs)) is None:
            result = function(*args, **kwargs)
            if args and (view := self._view(args[0])):
                self._follow(view, function, args, result)
        return result

    def _product(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if function is F.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            return self._linear(named["input"], named["weight"], named.get("bias"))
        if function is F.embedding and kwargs.get("max_norm") is None:
            ids, table = args
            if (view := self._view(table)) and not view.axis:
                return self.lookup(view, ids, lambda ids: function(ids, table, **kwargs))
        if function in (torch.addmm, Tensor.addmm) and not kwargs and len(args) == 3:
            bias, x, weight = args
            if (view := self._view(weight)) and view.axis:
                return self.matmul(view, x, bias, lambda x: function(bias, x, weight))
        if function in _MATMULS and not kwargs:
            return self._either_side(function, *args)
        return None

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if not (view := self._view(weight)):
            return None
        if not view.axis:
            return self.matmul(view, x, bias, lambda x: F.linear(x, weight, bias))
        if bias is None:
            return self.transposed_matmul(view, x, lambda x: F.linear(x, weight))
        return None

    def _either_side(self, function: Any, left: Tensor, right: Tensor) -> Tensor | None:
        def turned(x: Tensor) -> Tensor:
            return x.mT if x.ndim > 1 else x

        if view := self._view(right):
            if view.axis:
                return self.matmul(view, left, None, lambda x: function(x, right))
            return self.transposed_matmul(view, left, lambda x: function(x, right))
        if (view := self._view(left)) and not view.axis:
            plain = lambda x: turned(function(left, turned(x)))  # noqa: E731
            return turned(self.matmul(view, turned(right), None, plain)).contiguous()
        return None

    def _follow(self, view: View, function: Any, args: Any, result: Any) -> None:
        """Notes a result that is the same weight again: turned, or cut between its outputs."""
        source = args[0]
        if function in _TURNS or (function in _SWAPS and result.stride() != source.stride()):
            self._add(result, replace(view, axis=1 - view.axis))
        elif function in _COPIES and result.dtype == source.dtype:
            self._add(result, view)
        elif function in _SPLITS:
            start, inputs = view.start, source.shape[1 - view.axis]
            for piece in (each for each in result if each.shape[1 - view.axis] == inputs):
                stop = start + piece.shape[view.axis]
                self._add(piece, replace(view, start=start, stop=stop))
                start = stop

    def _add(self, tensor: Tensor, view: View) -> None:
        if view.start < view.stop:
            self._views[id(tensor)] = tensor, view

    def _view(self, tensor: Any) -> View | None:
        return self._views[id(tensor)][1] if id(tensor) in self._views else None


class ExplicitOps(WeightUses):
    """Traces those uses as ops on the parts. With `rounds`, matmuls round their activations."""

    def __init__(
        self,
        originals: ModelTensors,
        seen: Mapping[str, Tensor],
        stored: Mapping[str, Tensor],
        *,
        rounds: bool,
    ) -> None:
        super().__init__(originals, seen, originals.quantized)
        self._forms, self._stored, self._rounds = originals.quantized, stored, rounds

    def matmul(self, view: View, x: Tensor, bias: Tensor | None, plain: Plain) -> Tensor:
        parts = self._parts(view)
        if self._is_whole(view):
            y = linear(x.float(), parts, self._rounds)
        else:
            first, last = view.start // PANEL, math.ceil(view.stop / PANEL)
            scale, start = parts[2][first * PANEL : view.stop], view.start - first * PANEL
            cut = parts[0][first:last], parts[1][first:last], scale, parts[3]
            y = linear(x.float(), cut, self._rounds)[..., start:].contiguous()
        return (y if bias is None else y + bias).to(_result_type(x))

    def transposed_matmul(self, view: View, x: Tensor, plain: Plain) -> Tensor:
        if not self._is_whole(view):
            return plain(x)
        return linear(x.float(), self._parts(view), False, transposed=True).to(_result_type(x))

    def lookup(self, view: View, ids: Tensor, plain: Plain) -> Tensor:
        if not self._is_whole(view):
            return plain(ids)
        return quantized_rows(ids, *self._parts(view)).to(self._forms[view.name].dtype)

    def _parts(self, view: View) -> list[Tensor]:
        return [self._stored[view.name + suffix] for suffix in GROUP_SUFFIXES]

    def _is_whole(self, view: View) -> bool:
        return view.stop - view.start == len(self._parts(view)[2])


def _result_type(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
