"""Stands in for a GradScaler that is enabled.

The program covers the steps whose gradients are finite. Any other fails its check, and so runs in
eager torch, which skips the update and lowers the scale.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.torch_compat import SCALER_STATE, aten
from firebrick.tools.jit.steps.context import Context
from firebrick.tools.jit.steps.optimizers import StandIn

OVERFLOW = "A scaled gradient is not finite"


class ScalerStandIn(StandIn):
    def __init__(self, context: Context, real: Any) -> None:
        """The scaler must have made its tensors."""
        super().__init__(context, real)
        tape, settings = context.tape, partial(_settings, real)
        self._factor, self._interval, _ = first = settings()
        tape.expect(tape.record(settings), (*first[:2], 0), "the GradScaler")
        self._scale, self._count = (
            context.state.locate(partial(getattr, real, name), "the GradScaler's state")
            for name in SCALER_STATE[:2]
        )
        self._unscaled: set[int] = set()
        context.before_finishing.append(self._require_updated)

    def is_enabled(self) -> bool:
        return True

    def get_scale(self) -> Any:
        return self._context.mode.item(self._scale)

    def scale(self, outputs: Any) -> Any:
        if not isinstance(outputs, Tensor):
            return type(outputs)(map(self.scale, outputs))
        with self._context.events.during("scaler", self._real):
            return outputs * self._scale.clone()

    def unscale_(self, optimizer: Any) -> None:
        if id(optimizer) in self._unscaled:
            self._tape.refuse("it unscales one optimizer's gradients twice.")
        self._unscaled.add(id(optimizer))
        with self._context.events.during("scaler", self._real), torch.no_grad():
            inverse = self._scale.double().reciprocal().float()
            for p in (p for group in optimizer.param_groups for p in group["params"]):
                if p.grad is not None:
                    aten._assert_async.msg(p.grad.isfinite().all(), OVERFLOW)
                    p.grad.mul_(inverse)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if id(optimizer) not in self._unscaled:
            self.unscale_(optimizer)
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: Any = None) -> None:
        if new_scale is not None or not self._unscaled:
            self._tape.refuse("it updates the GradScaler with a scale of its own, or with no step.")
        self._unscaled.clear()
        with self._context.events.during("scaler", self._real):
            is_due, grown = self._count + 1 == self._interval, self._scale * self._factor
            self._scale.copy_(torch.where(is_due & grown.isfinite(), grown, self._scale))
            self._count.copy_(torch.where(is_due, 0, self._count + 1))

    def _require_updated(self) -> None:
        if self._unscaled:
            self._tape.refuse("it leaves the GradScaler's update() to its caller. Move that in.")


def _settings(scaler: Any) -> tuple[float, int, int]:
    """The last is the number of optimizers that wait for an update."""
    waiting = len(getattr(scaler, SCALER_STATE[2]))
    return scaler.get_growth_factor(), scaler.get_growth_interval(), waiting
