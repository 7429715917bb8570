"""Takes the real step of the user's optimizer class on one parameter, from a brick's state."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from firebrick.export.dtypes import from_numpy, to_numpy
from firebrick.export.exclusion import in_this_thread
from firebrick.export.optimizers.own_step import is_torchs_own
from firebrick.export.optimizers.restoring import put_saved_attributes, saved_scalars
from firebrick.export.optimizers.rule import Rule
from firebrick.export.optimizers.stand_in import constructed_state, marks_of, settings_of
from firebrick.export.optimizers.state import moments_of, put_state, scalars_of, twin_of
from firebrick.export.torch_compat import aten
from firebrick.runtime.format.arrays import is_inexact
from firebrick.runtime.manifest import TrainerProgress
from firebrick.tools.verification.reference.precision import (
    JITTER_ROUNDINGS,
    Float32Matmuls,
    Promotion,
    widened,
)

WEIGHT = "the weight"
Arrays = dict[str, np.ndarray]
"""The WEIGHT, and each moment that exists."""
Counters = dict[str, float]
"""Each number that a step writes, by a name for messages. One that does not exist is NaN."""


class _Promotion(Promotion):
    """A step may write to `p.float()`, which for a float32 weight is the weight itself."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_float = op is aten._to_copy.default and kwargs.get("dtype") is torch.float32
        if is_float and args[0].dtype is torch.float64:
            return args[0].detach()
        return super().__torch_dispatch__(op, types, args, kwargs)


def _limits_of(dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Adafactor takes an epsilon from the weight's dtype, which must not change in float64."""
    finfo = torch.finfo
    narrow = in_this_thread(
        lambda *kind: finfo(*(dtype if x is torch.float64 else x for x in kind)), finfo
    )
    return mock.patch.object(torch, "finfo", narrow)


@dataclass
class OneParameter:
    name: str
    parameter: Tensor
    optimizer: Optimizer  # never a list of them
    group: int  # among all of the objective's
    rule: Rule

    def __post_init__(self) -> None:
        # A user's step may look at the shape even if its rule is elementwise.
        self.takes_parts = self.rule.shape is None and is_torchs_own(self.optimizer)

    def step(
        self,
        settings: Mapping[str, Any],
        progress: TrainerProgress,
        old: Arrays,
        gradient: Tensor,
        *,
        wide: bool,
    ) -> tuple[Arrays, Counters]:
        """Everything after one step, which is in float64 if `wide`."""
        moments = {key: from_numpy(np.array(array)) for key, array in old.items()}
        moments = {key: widened(each) for key, each in moments.items()} if wide else moments
        weight = torch.nn.Parameter(moments.pop(WEIGHT))
        weight.grad = gradient.to(weight.dtype, copy=True)
        vars(weight).update(marks_of(self.parameter))
        group = settings_of(self.optimizer, dict(settings)) | {"params": [weight]}
        twin = twin_of(self.optimizer, [group])
        put_saved_attributes(twin, progress, self.rule)
        put_state(twin, weight, self.rule, saved_scalars(progress, self.name, self.rule), moments)
        mode = _Promotion() if wide else Float32Matmuls()
        with nullcontext() if self.takes_parts else mode, _limits_of(self.rule.dtype):
            if self.rule.is_constructed and weight not in twin.state:
                twin.state.update(constructed_state(twin, twin.defaults, [weight]))
            twin.step()
        new = {WEIGHT: weight.detach(), **moments_of(twin, weight, self.rule, wide=wide)}
        attributes = {
            each.key: getattr(twin, each.key.rpartition(".")[2], math.nan)
            for each in self.rule.attributes
        }
        counters = self._counters(scalars_of(twin, weight, self.rule), attributes, group)
        return {key: x.numpy() if wide else to_numpy(x) for key, x in new.items()}, counters

    def counters_in(self, progress: TrainerProgress) -> Counters:
        scalars = saved_scalars(progress, self.name, self.rule)
        group = progress["param_groups"][self.group]
        return self._counters(scalars, progress.get("attributes", {}), group)

    def _counters(
        self, scalars: Counters, attributes: Mapping[str, Any], group: Mapping[str, Any]
    ) -> Counters:
        counters = {f"state[{key!r}]": value for key, value in scalars.items()}
        for each in self.rule.attributes:
            counters[f"self.{each.key}"] = float(attributes.get(each.key, math.nan))
        for each in (x for x in self.rule.hyperparameters if x.first is not None):
            for i, value in enumerate(np.ravel(group.get(each.key, math.nan))):
                counters[f"group[{each.key!r}]" + f"[{i}]" * bool(each.width)] = float(value)
        return counters


class Steps:
    """The real optimizer's step on one part, at each precision that a verdict turns out to need."""

    def __init__(
        self,
        step: Callable[..., tuple[Arrays, Counters]],
        old: Arrays,
        gradient: Tensor,
        clip_norm: float | None,
        norms: tuple[Tensor, Tensor],
    ) -> None:
        self.old, self._step, self._gradient = old, step, gradient
        self._clip_norm, self._norms = clip_norm, norms
        self.eager = self._run(gradient, wide=False)

    @cached_property
    def exact(self) -> Arrays:
        return self._run(widened(self._gradient), wide=True)[0]

    @cached_property
    def moved(self) -> list[Arrays]:
        """From gradients that are a few roundings larger, and smaller."""
        off = JITTER_ROUNDINGS * torch.finfo(self._gradient.dtype).eps
        return [self._run(widened(self._gradient) * x, wide=True)[0] for x in (1 + off, 1 - off)]

    def bounds(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value that any of the runs gives each real number."""
        runs = [self.eager[0], self.exact, *self.moved]
        stacked = np.stack([_reals(each.get(key, self.eager[0][key])) for each in runs])
        return stacked.min(0), stacked.max(0)

    def excused(self, key: str, actual: np.ndarray) -> np.ndarray:
        """The exact result, plus whatever of the brick's lies outside those bounds."""
        if not is_inexact(actual.dtype) or actual.shape != self.eager[0][key].shape:
            return actual
        excess = _reals(actual) - np.clip(_reals(actual), *self.bounds(key))
        exact = self.exact[key]
        return np.asarray(exact + excess.view(exact.dtype).reshape(exact.shape), actual.dtype)

    def _run(self, gradient: Tensor, *, wide: bool) -> tuple[Arrays, Counters]:
        holder = torch.empty_like(gradient)
        holder.grad = gradient.clone()
        if self._clip_norm not in (None, math.inf):
            torch.nn.utils.clip_grads_with_norm_([holder], self._clip_norm, self._norms[wide])
        return self._step(self.old, holder.grad, wide=wide)


def _reals(array: np.ndarray) -> np.ndarray:
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    return array.astype(wide).reshape(-1).view(np.float64)
