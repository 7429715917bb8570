"""Eager torch that rounds the activations which meet a weight in groups, as a brick does."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from firebrick.export.ops.quantized import rounded_activations
from firebrick.export.overrides.grouped_weights import Plain, View, WeightUses
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import Values
from firebrick.runtime.format.quantized import GROUP_SUFFIXES


class RoundedActivations(WeightUses):
    """Multiplies in floats, with the model's own matmul, so it shares no kernel's arithmetic."""

    def __init__(
        self,
        originals: ModelTensors,
        seen: Mapping[str, Tensor],
        state: Mapping[str, Values],
        tilt: float,
    ) -> None:
        """`tilt` is added to each activation, in steps, before it is rounded."""
        super().__init__(originals, seen, originals.quantized)
        self._state, self._tilt = state, tilt

    def matmul(self, view: View, x: Tensor, bias: Tensor | None, plain: Plain) -> Tensor:
        scale = torch.tensor(np.asarray(self._state[view.name + GROUP_SUFFIXES[-1]]))
        fixed = x.detach()
        wide = fixed.to(torch.promote_types(x.dtype, torch.float32))
        rounded = rounded_activations(wide, scale.to(wide.dtype), self._tilt).to(x.dtype)
        return plain(rounded + (x - fixed) if x.requires_grad else rounded)
