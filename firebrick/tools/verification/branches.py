"""Makes eager take the same branch as the brick at every ReLU, clamp and maximum.

In a deep ReLU network, rounding flips some units in any float32 run, eager's included. The
gradients then differ so much that a real fault could hide among the differences. So a second build,
the probe, returns the input of each such op, and eager runs again with those values in place of its
own.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firebrick.compile.pipeline import compile_recipe
from firebrick.export.dp_sgd.calls import PrivateCall, settings_of
from firebrick.export.recipe import Objective, Recipe
from firebrick.export.tensors.lazy import plain_torch
from firebrick.runtime.errors import BuildError
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.model import Model
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.observation import Observation
from firebrick.tools.verification.reference.eager import Situation
from firebrick.tools.verification.states import in_state_of
from firebrick.tools.verification.tolerance import largest

# A value is replaced only if it is this near the brick's, relative to its tensor's largest.
NEAR = 1e-4
_NONSMOOTH_OPS = re.compile(
    r"((leaky_|p)?relu6?|hard(tanh|swish|sigmoid)|threshold|cl(amp|ip)(_min|_max)?|abs|l1_loss"
    r"|a?(max|min)|(max|min)imum|(adaptive_)?max_pool\dd(_with_indices)?)_?"
)


@dataclass
class Probe:
    """A second build of an objective, which returns the inputs of its non-differentiable ops.

    Unless it is `whole`, it has only the forward pass, which compiles faster.
    """

    recipe: Recipe
    entry_point: EntryPoint
    whole: bool

    def run(self, model: Model, situation: Situation) -> tuple[Situation, Observation] | None:
        """Returns the situation with the brick's branches imposed, and the probe's own results.

        None if the probe cannot be built.
        """
        if not self._brick:
            return None
        probe = in_state_of(model, self._brick, situation.state)
        seen = replace(self.entry_point, entry="train").observe(probe, situation.leaves)
        arrays = list(map(np.asarray, seen.named("output").values()))
        # A private loss is called once for each example.
        is_private = isinstance(situation.call, PrivateCall)
        inputs = _Inputs(itertools.cycle(zip(*arrays, strict=True) if is_private else [arrays]))
        call = replace(situation.call, function=partial(inputs.impose, situation.call.function))
        return replace(situation, call=call), seen

    @cached_property
    def _brick(self) -> Brick | None:
        assert self.entry_point.objective
        arguments = self.entry_point.call.arguments
        batch = arguments.call(lambda *a, **k: k or a, example_leaves(arguments))
        loss = partial(self._loss, self.entry_point.call.function)
        optimizer = self.entry_point.objective.optimizer
        privacy = self.entry_point.objective.privacy and settings_of(self.entry_point.objective)
        free = self.entry_point.objective.dynamic_shapes
        if isinstance(free, Mapping) and arguments.positional:  # this loss has other names
            free = [free.get(name) for name in arguments.trees]
        objective = Objective(
            loss, batch, optimizer, privacy=privacy, scheduler="manual", dynamic_shapes=free
        )
        unused: dict[str, Any] = dict.fromkeys(["inputs", "dynamic_shapes", "batch_axis"])
        recipe = replace(self.recipe, train=objective, methods={}, **unused)
        try:
            return compile_recipe(recipe, ["cpu"])
        except BuildError:  # it has no such ops, or their inputs cannot be returned
            return None

    def _loss(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Tensor] = []
        with _AtNonsmoothOps(lambda x: inputs.append(x.detach().clone())):
            result = function(*args, **kwargs)
        if not inputs:
            raise BuildError("There are no kinks.")
        if self.whole:
            return result[0] if isinstance(result, tuple) else result, inputs
        assert self.entry_point.objective
        groups = self.entry_point.objective.optimizer.param_groups
        trained = (p for group in groups for p in group["params"] if p.requires_grad)
        return min(trained, key=Tensor.numel).sum(), inputs


@dataclass
class _Inputs:
    """The probe's recorded inputs, as one sequence for each call of the loss."""

    calls: Iterator[Sequence[np.ndarray]]

    def impose(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        supply = iter(next(self.calls))

        def visit(x: Tensor) -> None:
            array = next(supply, None)
            if array is not None and array.size == x.numel() and x.grad_fn and 0 not in x.stride():
                with plain_torch():
                    theirs, own = torch.tensor(array, dtype=x.dtype).view(x.shape), x.data
                    own.copy_(theirs.where((own - theirs).abs() <= NEAR * largest(array), own))

        with _AtNonsmoothOps(visit):
            return function(*args, **kwargs)


class _AtNonsmoothOps(TorchFunctionMode):
    def __init__(self, visit: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._visit = visit

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_nonsmooth = args and _NONSMOOTH_OPS.fullmatch(getattr(function, "__name__", ""))
        if is_nonsmooth and isinstance(args[0], Tensor) and args[0].requires_grad:
            self._visit(args[0])
        return function(*args, **(kwargs or {}))
