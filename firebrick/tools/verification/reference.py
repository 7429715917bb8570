"""The user's own model and optimizer, run in eager torch on copies of their tensors."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from firebrick.export.capture import Call
from firebrick.export.optimizers import hyperparameters
from firebrick.export.randomness import counter_randomness
from firebrick.export.recipe import Objective
from firebrick.export.replica import ModelTensors, Replica
from firebrick.tools.verification.observation import Arrays, Observation, named_outputs

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class _Promotion(TorchDispatchMode):
    """Float64 op by op, so that a model's own .float() and constants follow too."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:
            return op(*args, **(kwargs or {}))
        kept = 1 if op._schema.is_mutable else 0
        rest, kwargs = tree_map(_widened, (args[kept:], kwargs or {}))
        result = op(*args[:kept], *rest, **kwargs)
        return result if kept else tree_map(_widened, result)


class Reference:
    def __init__(self, originals: ModelTensors, *, exact: bool) -> None:
        """`exact` runs everything in float64."""
        self._originals, self._exact = originals, exact
        copies = {name: self._own(tensor.detach()) for name, tensor in originals.by_name.items()}
        self._replica = Replica(originals, copies)

    def state(self) -> Arrays:
        """Views, which the next call changes."""
        return {name: t.numpy(force=True) for name, t in self._replica.tensors().items()}

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self._replica.tensors().items():
            tensor.grad = None
            tensor.data = self._own(torch.from_numpy(np.array(state[name])))

    def run(self, call: Call, leaves: Sequence[Any], seed: int, counter: int) -> Observation:
        leaves = [self._own(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        with (
            torch.inference_mode(False),
            self._replica.active(training=call.training) as model,
            _Promotion() if self._exact else nullcontext(),
            counter_randomness(torch.tensor([seed, counter])),
        ):
            result = call.run(model, leaves)
        tensors = self._replica.tensors()
        gradients = {
            name: gradient.to_dense().numpy(force=True)
            for name in call.parameters or ()
            if (gradient := tensors[name].grad) is not None
        }
        return Observation(named_outputs(call, result), self.state(), gradients)

    def optimizer(self, objective: Objective) -> torch.optim.Optimizer:
        """The user's optimizer, with its state, over this reference's parameters."""
        tensors, given = self._replica.tensors(), objective.optimizer
        swaps = {id(t): tensors[name] for name, t in self._originals.by_name.items()}
        optimizer = copy.deepcopy(given, swaps)
        for group in optimizer.param_groups:
            group.update(hyperparameters(group))
        for state in optimizer.state.values():
            state.update(
                {k: self._own(v) for k, v in state.items() if k != "step" and v is not None}
            )
        return optimizer

    def adopt_moments(
        self,
        optimizer: torch.optim.Optimizer,
        moments: Mapping[str, Arrays],
        steps: Mapping[str, int],
    ) -> None:
        """`moments` holds each parameter's moments by name."""
        tensors = self._replica.tensors()
        optimizer.state.clear()
        for name, arrays in moments.items():
            state = {key: self._own(torch.from_numpy(np.array(a))) for key, a in arrays.items()}
            optimizer.state[tensors[name]] = {"step": torch.tensor(float(steps[name])), **state}

    def step(
        self, optimizer: torch.optim.Optimizer, gradients: Arrays, clip_norm: float | None
    ) -> np.ndarray:
        """Clip and step with the given gradients, and return their norm."""
        tensors = self._replica.tensors()
        for name, tensor in tensors.items():
            tensor.grad = (
                self._own(torch.from_numpy(gradients[name])) if name in gradients else None
            )
        parameters = [tensors[name] for name in gradients]
        if clip_norm is None or clip_norm == math.inf:
            norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        else:
            norm = torch.nn.utils.clip_grad_norm_(parameters, clip_norm)
        optimizer.step()
        return norm.numpy()

    def _own(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return _widened(tensor) if self._exact else tensor
