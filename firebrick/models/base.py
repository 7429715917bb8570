"""What every model of the zoo provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from firebrick.export.recipe import Example, Objective, Recipe
from firebrick.export.torch_compat import factory_functions
from firebrick.models.options import Options
from firebrick.models.sizes import Axes, free, with_free_sizes
from firebrick.runtime.errors import InputError
from firebrick.runtime.model import Model

MOST_PARAMETERS_IN_MEMORY = 10**9
UNSEEN_BATCHES = 8
OptionsT = TypeVar("OptionsT", bound=Options)


def call(function: Callable[..., Any], example: Example) -> Any:
    return function(**example) if isinstance(example, Mapping) else function(*example)


class ZooModel(nn.Module, ABC, Generic[OptionsT]):
    """A subclass's docstring starts with its paper.

    Its modules set their tensors in `reset_parameters`, so that it builds from the meta device.
    """

    presets: ClassVar[Mapping[str, Options]]
    example_rounds: ClassVar[int] = 60
    least_rows: ClassVar[int] = 1
    """In a batch for a loss. Statistics or contrasts between rows need two."""

    def __init__(self, options: OptionsT) -> None:
        super().__init__()
        self.options = options

    @abstractmethod
    def example_batch(self) -> Example:
        """A fresh random batch of a task that the model can learn."""

    @abstractmethod
    def recipe(self) -> Recipe: ...

    def free_axes(self) -> dict[str, Axes]:
        """By the name of an argument of any call, its free axes besides the rows on axis 0."""
        return {}

    def loss_rows(self, most: int) -> Any:
        return free("rows" if self.least_rows == 1 else "batch", most, self.least_rows)

    def axes_of(self, name: str, example: Tensor, is_loss: bool) -> Axes:
        rows = self.loss_rows(len(example)) if is_loss else free("rows", len(example))
        return {0: rows} | self.free_axes().get(name, {})

    def example_batch_for(self, objective: str) -> Example:
        """For a model whose objectives take different batches."""
        return self.example_batch()

    def example_inputs(self) -> Example | None:
        """Fresh inputs for predict, or None if they are the matching part of a batch."""
        return None

    def example_schedule(self, objectives: Sequence[str]) -> list[str]:
        """The objective of each step in a short run that learns the example task."""
        return list(objectives) * self.example_rounds

    def example_error(self, model: Model) -> float:
        """How badly this model's loaded brick does the example task. Training lowers it.

        An adversarial loss says nothing of that, so such a model measures its samples instead.
        """
        return sum(
            call(trainer.evaluate, self.example_batch_for(name)).loss / UNSEEN_BATCHES
            for name, trainer in model.objectives.items()
            for _ in range(UNSEEN_BATCHES)
        )

    def objective(
        self,
        loss: Callable[..., Any],
        batch_weight: Callable[..., Tensor] | None = None,
        *,
        micro_batches: bool = True,
    ) -> Objective:
        return Objective(
            loss,
            self.example_batch(),
            self.optimizer(),
            self.options.clip_norm,
            batch_weight=batch_weight,
            micro_batches=micro_batches,
        )

    def optimizer(self) -> torch.optim.Optimizer:
        options = self.options
        return torch.optim.AdamW(self.parameters(), options.lr, weight_decay=options.weight_decay)

    @classmethod
    def make_recipe(
        cls, name: str, preset: str, changes: Mapping[str, Any], seed: int, meta: bool | None
    ) -> Recipe:
        if preset not in list(cls.presets):
            raise InputError(f"{name} has no preset {preset!r}; it has {', '.join(cls.presets)}.")
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise InputError(f"seed is {seed!r}; it must be an integer from 0 to 2**63 - 1.")
        options: Any = cls.presets[preset].overridden(name, changes)
        # torch may have cached its list of factories while transformers had patched linspace.
        factory_functions.cache_clear()
        with torch.random.fork_rng(devices=[]):
            with torch.device("meta"):
                model = cls(options)
            if meta is None:
                meta = sum(p.numel() for p in model.parameters()) > MOST_PARAMETERS_IN_MEMORY
            with torch.device("cpu"):
                torch.default_generator.manual_seed(seed)
                model = model if meta else cls(options)
                recipe = replace(model.recipe(), seed=seed)
        return with_free_sizes(recipe, model.axes_of) if options.free_sizes else recipe
