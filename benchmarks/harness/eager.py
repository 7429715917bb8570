"""A recipe's own module in eager torch, behind the calls of a loaded brick."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map

import firebrick


def use_threads(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # as Firebrick does; they would only slow torch down


def _tensor(array: Any) -> torch.Tensor:
    tensor = torch.as_tensor(array)
    return tensor.float() if tensor.is_floating_point() else tensor


class EagerTrainer:
    """The objective's own optimizer, fused where torch can."""

    def __init__(self, module: torch.nn.Module, objective: firebrick.Objective) -> None:
        self.module, self.objective = module, objective
        self.loss: Callable[..., Any] = objective.loss
        groups = [dict(group) for group in objective.optimizer.param_groups]
        for group in groups:
            if "fused" in group:
                group["fused"] = True
        self.optimizer = type(objective.optimizer)(groups)
        self.param_groups, self.step_count = self.optimizer.param_groups, 0
        self.parameters = [p for group in groups for p in group["params"] if p.requires_grad]

    def train_step(self, *args: Any, **kwargs: Any) -> SimpleNamespace:
        args, kwargs = tree_map(_tensor, (args, kwargs))
        self.optimizer.zero_grad()
        loss = self.loss(self.module, *args, **kwargs)
        loss = loss[0] if isinstance(loss, tuple) else loss
        loss.backward(inputs=self.parameters)
        if self.objective.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.objective.clip_norm)
        self.optimizer.step()
        self.step_count += 1
        return SimpleNamespace(loss=loss.item())


class EagerModel:
    def __init__(self, recipe: firebrick.Recipe) -> None:
        self.module, self.metadata = recipe.model, copy.deepcopy(recipe.metadata)
        self.objectives = {
            name: EagerTrainer(recipe.model, each) for name, each in recipe.objectives.items()
        }

    def __getattr__(self, name: str) -> Any:
        """As in a brick, a lone objective's calls are the model's too."""
        (trainer,) = self.objectives.values()
        return getattr(trainer, name)

    @torch.no_grad()
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map(_tensor, (args, kwargs))
        results = self.module.eval()(*args, **kwargs)
        self.module.train()
        return tree_map(torch.Tensor.numpy, results)
