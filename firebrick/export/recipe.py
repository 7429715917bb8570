"""What users write to say what goes into a brick."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler

from firebrick.runtime.errors import BuildError
from firebrick.runtime.privacy.accountant import Privacy

Example = Sequence[Any] | Mapping[str, Any]
"""A call's arguments: a tuple or list by position, or a mapping by keyword."""


class Shapes:
    """Stands in place of an example, and builds a program for each of several."""

    def __init__(self, *examples: Example) -> None:
        if not examples:
            raise BuildError("Shapes needs at least one example.")
        self.examples = examples


@dataclass(frozen=True)
class Objective:
    """Something to minimise. `loss(model, *batch)` returns a loss, or `(loss, aux)`.

    `batch_weight(*batch)`, or `batch_weight(model, *batch)`, gives the loss's denominator, such as
    its number of rows or of targets that count. Accumulated batches are weighed by it. A batch can
    then also be split to save memory, unless `micro_batches=False` spares the time to build that.

    A `scheduler` of the optimizer is tabulated for the next `total_steps` updates, with one call of
    its `step()` after every `scheduler_interval` of them. The last values then hold. With
    `scheduler="manual"`, the program that trains the brick sets the rates.

    With `average_decay`, each step also updates a moving average of the weights that it trains.
    With `privacy`, the loss is called on each example as a batch of one, for DP-SGD.
    """

    loss: Callable[..., Any]
    batch: Example | Shapes
    optimizer: torch.optim.Optimizer
    clip_norm: float | None = None
    _: KW_ONLY
    batch_weight: Callable[..., Any] | None = None
    average_decay: float | None = None
    privacy: Privacy | None = None
    micro_batches: bool = True
    scheduler: LRScheduler | Literal["manual"] | None = None
    total_steps: int | None = None
    scheduler_interval: int = 1

    def __post_init__(self) -> None:
        _expect("Objective's loss", self.loss, Callable, "a function of the model and the batch")
        _expect_example("Objective's batch", self.batch)
        _expect("Objective's optimizer", self.optimizer, torch.optim.Optimizer, "a torch optimizer")
        _expect("batch_weight", self.batch_weight, Callable | None, "a function of the batch")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise BuildError(f"clip_norm is {self.clip_norm}; it must be positive, or None.")
        _expect("privacy", self.privacy, Privacy | None, "a firebrick.Privacy")
        _expect("average_decay", self.average_decay, Real | None, "a number")
        if self.average_decay is not None and not 0 <= self.average_decay <= 1:
            raise BuildError(f"average_decay is {self.average_decay}; it must be from 0 to 1.")
        if isinstance(self.scheduler, LRScheduler):
            if self.scheduler.optimizer is not self.optimizer:
                raise BuildError("The scheduler belongs to another optimizer than the objective's.")
        elif self.scheduler not in (None, "manual"):
            raise BuildError(
                f'scheduler is {self.scheduler!r}; it must be a torch LRScheduler or "manual".'
            )
        elif (self.total_steps, self.scheduler_interval) != (None, 1):
            raise BuildError("total_steps and scheduler_interval need a torch scheduler.")
        if self.total_steps is not None:
            _expect_steps("total_steps", self.total_steps)
        _expect_steps("scheduler_interval", self.scheduler_interval)


@dataclass(frozen=True)
class Method:
    """An entry point `fn(model, *inputs)`, run in eval mode, whose buffer writes last."""

    fn: Callable[..., Any]
    inputs: Example | Shapes

    def __post_init__(self) -> None:
        _expect("Method's fn", self.fn, Callable, "a function of the model and the inputs")
        _expect_example("Method's inputs", self.inputs)


@dataclass(frozen=True)
class Recipe:
    """A model, and the calls to compile for it. Building never changes the model.

    `inputs` is an example for predict. `batch_axis` declares that predict's rows along that axis
    are independent, so that it can serve any number of them.

    The model may be on the meta device. Its values then come from `weights`: a safetensors file, an
    index of shards or a folder. Without those they come from `seed`, by the model's own
    initialisers and then by `init(model)`.

    `metadata` is JSON, with which the loaded model's `metadata` starts.

    With `precision` "bf16" or "fp16", every call runs as under `torch.autocast`.

    With `quantize="int8"`, the matrices that no objective trains are stored as int8. "qat" also
    makes the trained ones act as they would in int8, with a straight-through gradient.
    """

    model: torch.nn.Module
    inputs: Example | Shapes | None = None
    train: Objective | Mapping[str, Objective] | None = None
    _: KW_ONLY
    methods: Mapping[str, Method] = field(default_factory=dict)
    batch_axis: int | None = None
    weights: str | os.PathLike[str] | None = None
    seed: int = 0
    init: Callable[[torch.nn.Module], Any] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    precision: Literal["bf16", "fp16"] | None = None
    quantize: Literal["int8", "qat"] | None = None

    def __post_init__(self) -> None:
        _expect("Recipe's model", self.model, torch.nn.Module, "a torch.nn.Module")
        if self.inputs is not None:
            _expect_example("Recipe's inputs", self.inputs)
        _expect("Recipe's train", self.train, Objective | Mapping | None, "an Objective")
        _expect("Recipe's weights", self.weights, str | os.PathLike | None, "a path")
        _expect("Recipe's seed", self.seed, int, "an integer")
        if self.batch_axis is not None and type(self.batch_axis) is not int:
            raise BuildError(f"batch_axis is {self.batch_axis!r}; it must be an int, such as 0.")
        _expect("Recipe's init", self.init, Callable | None, "a function of the model")
        _expect("Recipe's metadata", self.metadata, dict, "a dict")
        if self.precision not in ("bf16", "fp16", None):
            raise BuildError(f'precision is {self.precision!r}; it must be "bf16", "fp16" or None.')
        if self.quantize not in ("int8", "qat", None):
            raise BuildError(f'quantize is {self.quantize!r}; it must be "int8", "qat" or None.')
        try:
            json.dumps(self.metadata)
        except (TypeError, ValueError) as error:
            raise BuildError(f"Recipe's metadata must be JSON: {error}.") from error
        if self.init and not any(
            t.is_meta for t in (*self.model.parameters(), *self.model.buffers())
        ):
            raise BuildError("init is for tensors on the meta device, and this model has none.")
        for kind, named in ((Objective, self.objectives), (Method, self.methods)):
            for name, value in named.items():
                _expect(f"The name {name!r}", name, str, "a string")
                _expect(f"The entry {name!r}", value, kind, f"a firebrick.{kind.__name__}")
        if self.inputs is None and not self.objectives and not self.methods:
            raise BuildError("The recipe has nothing to build; give it inputs, train or methods.")
        if self.batch_axis is not None and (self.inputs is None or self.batch_axis < 0):
            raise BuildError("batch_axis must be at least 0, and needs the recipe's inputs.")

    @property
    def objectives(self) -> Mapping[str, Objective]:
        """A lone objective is named "train"."""
        return {"train": self.train} if isinstance(self.train, Objective) else self.train or {}


def examples_of(example: Example | Shapes) -> Sequence[Example]:
    return example.examples if isinstance(example, Shapes) else [example]


def _expect(what: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise BuildError(f"{what} is a {type(value).__name__}; it must be {wanted}.")


def _expect_steps(what: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise BuildError(f"{what} is {value!r}; it must be a number of steps, from 1 up.")


def _expect_example(what: str, example: Example | Shapes) -> None:
    examples = examples_of(example)
    for each in examples:
        _expect(what, each, tuple | list | Mapping, "a tuple of arguments, as in (x,), or a dict")
    if len({isinstance(each, Mapping) for each in examples}) > 1:
        raise BuildError(f"{what} mixes positional and keyword examples; use one kind.")
