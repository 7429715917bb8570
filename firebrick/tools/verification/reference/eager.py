"""One call of the user's model in eager torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from firebrick.export.capture.call import Call
from firebrick.export.capture.out_of_core import for_eager, running_out_of_core, values_of
from firebrick.export.replica import ModelTensors
from firebrick.export.source_location import SourceLocator
from firebrick.export.tensors.deferred import Values, same_values
from firebrick.export.tensors.lazy import History
from firebrick.export.trace.rng import counter_randomness
from firebrick.export.trace.unsafe_ops import CheckedOperands
from firebrick.runtime.errors import SpillError
from firebrick.runtime.manifest import TF32
from firebrick.tools.verification.mapped_memory import give_back_heap, kept, saving_activations
from firebrick.tools.verification.observation import Observation
from firebrick.tools.verification.reference.activations import RoundedActivations
from firebrick.tools.verification.reference.own_model import (
    OwnModel,
    Past,
    StandInModel,
    can_lend,
    can_widen,
)
from firebrick.tools.verification.reference.precision import (
    Float32Matmuls,
    Jitter,
    Promotion,
    Tf32Matmuls,
    widened,
)
from firebrick.tools.verification.reference.smoothness import Smoothness

Watcher = Callable[[SourceLocator, Mapping[str, Tensor]], AbstractContextManager[Any]]
_REFUSES_HOOKS = "saved tensor hooks"  # as torch.func's transforms do


class EagerError(Exception):
    """Eager torch itself rejects a batch."""


@dataclass
class EagerRun(Observation):
    past: Past = field(default_factory=Past)
    """The Python state and memory that this call leaves for the next."""
    untied: list[str] = field(default_factory=list)
    """Tensors that the model has under several names, which now hold different values."""
    is_smooth: bool = False
    """Whether the run is known to have met no non-differentiable or discontinuous op."""


@dataclass(frozen=True)
class Situation:
    """A call with its inputs, state and random key. Running it changes nothing."""

    originals: ModelTensors
    call: Call
    state: Mapping[str, Values]
    leaves: Sequence[Any]
    key: tuple[int, int]
    past: Past = field(default_factory=Past)
    half: str | None = None
    loss_scale: float = 1.0
    tilt: float | None = 0.0  # as in `RoundedActivations`; None leaves activations in floats

    @property
    def rounds(self) -> bool:
        """Whether the call rounds activations to int8."""
        return self.originals.has_groups and not self.call.is_loss and self.tilt is not None

    def without_overflow(self, loss_scale: float) -> "Situation":
        """Sets `loss_scale`, lowered until the gradients are finite even at twice the scale."""
        while self.call.scales_loss and loss_scale > 1:
            if replace(self, loss_scale=2 * loss_scale).run().is_finite("gradient"):
                break
            loss_scale /= 16
        return replace(self, loss_scale=loss_scale)

    def run(
        self,
        precision: Promotion | None = None,
        watch: Watcher | None = None,
        *,
        smooth: bool = False,
        stand_ins: bool = False,
    ) -> EagerRun:
        """Runs the call in eager torch. The run's buffers are the state tensors that it wrote.

        With `smooth`, it also works out `is_smooth`. With `stand_ins`, it runs on a replica and
        leaves the model's own tensors alone. Raises EagerError if the model raises.
        """
        run = partial(self._run, precision, watch, smooth=smooth, stand_ins=stand_ins)
        try:
            # Activations in float64 are several times the weights.
            with saving_activations() if precision else nullcontext():
                return run()
        except EagerError as error:
            if not precision or _REFUSES_HOOKS not in str(error):
                raise
        return run()

    def _run(
        self, precision: Promotion | None, watch: Watcher | None, *, smooth: bool, stand_ins: bool
    ) -> EagerRun:
        call, smoothness = self.call, Smoothness(slopes=self.call.training) if smooth else None
        own = widened if precision else lambda tensor: tensor
        is_own = can_lend(self.originals, self.state) and not stand_ins
        kind = OwnModel if is_own and (not precision or can_widen(self.originals)) else StandInModel
        sees_ops = bool(watch) or isinstance(precision, Jitter)
        with torch.inference_mode(False):
            leaves = [own(_copy(x)) if isinstance(x, Tensor) else x for x in self.leaves]
            lender = kind(self.originals, self.state, self.past, wide=bool(precision))
            tensors, find_location = dict(lender.tensors), SourceLocator(self.originals.model)
            try:
                with lender.active(training=call.training, function=call.function) as model:
                    with (
                        running_out_of_core(tensors.values()),
                        self._rounding(lender.seen),
                        precision or (_in_fewer_bits(self.half) if self.half else nullcontext()),
                        CheckedOperands(),
                        # Under any such mode nn.Transformer runs in plain ops, not nested tensors.
                        BaseTorchFunctionMode() if sees_ops else nullcontext(),
                        watch(find_location, tensors) if watch else nullcontext(),
                        counter_randomness(torch.tensor(self.key)),
                        smoothness or nullcontext(),
                    ):
                        result = call.run(model, leaves, self.loss_scale)
                    seen = Observation.of(call, result)
            except (MemoryError, SpillError):
                raise
            except Exception as error:
                raise EagerError(f"{type(error).__name__}: {error}") from error
        run = EagerRun(seen.tensors, seen.layout, lender.past)
        run.is_smooth = bool(smoothness and smoothness.holds)
        for name in call.parameters or ():
            if (gradient := lender.gradients.pop(name, None)) is not None:
                unscaled = gradient / self.loss_scale if call.scales_loss else gradient
                run.tensors["gradient", name] = kept(values_of(unscaled))
        give_back_heap()
        self._add_writes(run, lender.tensors, tensors)
        return run

    def _rounding(self, seen: Mapping[str, Tensor]) -> AbstractContextManager[Any]:
        if not self.rounds:
            return nullcontext()
        return RoundedActivations(self.originals, seen, self.state, self.tilt or 0.0)

    def _add_writes(
        self, run: EagerRun, final: Sequence[tuple[str, Tensor]], first: Mapping[str, Tensor]
    ) -> None:
        seen: dict[str, Values] = {}
        for name, tensor in final:
            now = values_of(tensor)
            is_unread = isinstance(now, History) and tensor is first[name] and not now.write_count
            # Capture refuses a write to a quantized weight.
            if is_unread or name in self.originals.quantized | self.originals.fake_quantized:
                continue
            if not same_values(seen.setdefault(name, now), now):
                run.untied.append(name)
            if not same_values(now, np.asarray(self.state[name], now.dtype)):
                # The next run fills the same memory.
                run.tensors["buffer", name] = now.copy() if isinstance(now, np.ndarray) else now


def initial_state(originals: ModelTensors, *, out_of_core: bool) -> dict[str, Values]:
    """The values that the recipe starts with."""
    return {
        name: for_eager(originals, name, originals.values(name), out_of_core=out_of_core)
        for name in originals.by_name
    }


@contextmanager
def _in_fewer_bits(half: str) -> Iterator[None]:
    matmuls = Tf32Matmuls() if half == TF32 else Float32Matmuls()
    # oneDNN's recurrent layers hide their matmuls, and fail in 16 bits on most CPUs.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), matmuls:
        yield


def _copy(value: Tensor) -> Tensor:
    return value.detach().cpu().clone(memory_format=torch.contiguous_format)
