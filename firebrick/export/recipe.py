"""The classes with which a user says what goes into a brick."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, get_args

import torch
from torch.export import Dim
from torch.optim.lr_scheduler import LRScheduler

from firebrick.export.optimizers.combined import as_one, members_of
from firebrick.export.torch_compat import tree_leaves
from firebrick.runtime.errors import BuildError
from firebrick.runtime.privacy.accountant import Privacy

Example = Sequence[Any] | Mapping[str, Any]
"""A call's arguments: a tuple or list by position, or a mapping by keyword."""
DynamicShapes = Sequence[Any] | Mapping[str, Any]
"""An example's free axes, as `torch.export.export` takes them."""
Quantization = Literal["int4", "int8-dynamic", "int8", "qat"]


class FlexibleDim(Dim):
    """A Dim that Firebrick chose, and may narrow. `usual` is the size that always stays."""

    def __init__(self, name: str, low: int, high: int, usual: int) -> None:
        super().__init__(name, min=low, max=high)
        self.usual = usual


def is_flexible(dynamic_shapes: DynamicShapes | None) -> bool:
    """Whether the user has declared none of its axes free."""
    roots = (getattr(dim, "root", dim) for dim in tree_leaves(dynamic_shapes))
    return all(isinstance(root, FlexibleDim | None) for root in roots)


class Shapes:
    """Several examples in place of one. The brick gets a program for each.

    Each call runs the program whose shapes match its arguments. Use it wherever an example goes, as
    in `Recipe(model, Shapes((short,), (long,)))`. For sizes that vary freely, use `dynamic_shapes`.

    Args:
        *examples: The arguments of one call each: all tuples or lists, or all mappings.

    Raises:
        BuildError: There is no example.
    """

    def __init__(self, *examples: Example) -> None:
        if not examples:
            raise BuildError("Shapes needs at least one example.")
        self.examples = examples


@dataclass(frozen=True)
class Objective:
    """A loss to minimise, with its optimizer. It becomes a `Trainer` of the loaded brick.

    Args:
        loss: `loss(model, *batch)` returns a scalar loss, or `(loss, aux)`. It is traced in train
            mode for `train_step`, and in eval mode for `evaluate`.
        batch: An example batch, as a tuple or list of positional arguments or a mapping of keyword
            arguments, or `Shapes` of several.
        optimizer: Any torch optimizer whose step needs no closure, over parameters of the model, or
            a list of them over different parameters. The brick starts from its groups, rates and
            state, and trains only what it lists. A list acts as one optimizer with all the groups.
        clip_norm: The norm to which the gradient is clipped before each update, or None.
        batch_weight: `batch_weight(*batch)` or `batch_weight(model, *batch)` returns the loss's
            denominator, such as the number of rows or of labelled tokens. Accumulated batches are
            weighted by it, and it lets the runtime split a batch to save memory.
        average_decay: From 0 to 1. Each update then also moves an exponential average of the
            trained weights, which `Model.averaged()` serves.
        privacy: Trains by DP-SGD. `loss` is then called on each example as a batch of one.
        micro_batches: False leaves out the programs for a split batch, which shortens the build. It
            matters only with `batch_weight`.
        scheduler: A torch scheduler of `optimizer`, or a list with at most one for each optimizer.
            The build steps a copy of it and stores the values. With "manual", you set
            `model.param_groups[i]["lr"]` as you train. An optimizer that has a scheduler needs one
            or the other.
        total_steps: How many updates to store the scheduler's values for. The last values hold
            after that. A torch scheduler needs it.
        scheduler_interval: The number of updates for each call of the scheduler's `step()`.
        dynamic_shapes: The axes of `batch` whose sizes each step chooses, as for a `Recipe`.

    Raises:
        BuildError: An argument has the wrong type or is out of range, the scheduler belongs to
            another optimizer, two optimizers share a parameter, or `total_steps` or
            `scheduler_interval` comes without a torch scheduler.
    """

    loss: Callable[..., Any]
    batch: Example | Shapes
    optimizer: torch.optim.Optimizer | Any  # a list becomes one optimizer
    clip_norm: float | None = None
    _: KW_ONLY
    batch_weight: Callable[..., Any] | None = None
    average_decay: float | None = None
    privacy: Privacy | None = None
    micro_batches: bool = True
    scheduler: LRScheduler | Sequence[LRScheduler] | Literal["manual"] | None = None
    total_steps: int | None = None
    scheduler_interval: int = 1
    dynamic_shapes: DynamicShapes | None = None

    def __post_init__(self) -> None:
        _expect("Objective's loss", self.loss, Callable, "a function of the model and the batch")
        _expect_example("Objective's batch", self.batch)
        _expect_dynamic_shapes("Objective", self.dynamic_shapes)
        object.__setattr__(self, "optimizer", as_one(self.optimizer))
        _expect("batch_weight", self.batch_weight, Callable | None, "a function of the batch")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise BuildError(f"clip_norm is {self.clip_norm}; it must be positive, or None.")
        _expect("privacy", self.privacy, Privacy | None, "a firebrick.Privacy")
        _expect("average_decay", self.average_decay, Real | None, "a number")
        if self.average_decay is not None and not 0 <= self.average_decay <= 1:
            raise BuildError(f"average_decay is {self.average_decay}; it must be from 0 to 1.")
        if owners := [each.optimizer for each in schedulers_in(self)]:
            if not set(owners) <= set(members_of(self.optimizer)):
                raise BuildError("The scheduler belongs to another optimizer than the objective's.")
            if len(set(owners)) < len(owners):
                raise BuildError(
                    "Two of the schedulers have the same optimizer. Join them with "
                    "ChainedScheduler or SequentialLR."
                )
        elif self.scheduler not in (None, "manual"):
            raise BuildError(
                f'scheduler is {self.scheduler!r}; it must be a torch LRScheduler or "manual", '
                "or a list of schedulers."
            )
        elif (self.total_steps, self.scheduler_interval) != (None, 1):
            raise BuildError("total_steps and scheduler_interval need a torch scheduler.")
        if self.total_steps is not None:
            _expect_steps("total_steps", self.total_steps)
        _expect_steps("scheduler_interval", self.scheduler_interval)


@dataclass(frozen=True)
class Method:
    """An extra entry point, which the loaded brick offers as `model.methods[name](...)`.

    Unlike `predict`, a method keeps what it writes to the model's buffers, so it can hold state
    such as a KV cache from one call to the next.

    Args:
        fn: `fn(model, *inputs)` returns the method's result. It is traced in eval mode.
        inputs: Example arguments, as a tuple or list of positional ones or a mapping of keyword
            ones, or `Shapes` of several.
        dynamic_shapes: The axes of `inputs` whose sizes each call chooses, as for a `Recipe`.

    Raises:
        BuildError: `fn` is not callable, or another argument has the wrong type.
    """

    fn: Callable[..., Any]
    inputs: Example | Shapes
    _: KW_ONLY
    dynamic_shapes: DynamicShapes | None = None

    def __post_init__(self) -> None:
        _expect("Method's fn", self.fn, Callable, "a function of the model and the inputs")
        _expect_example("Method's inputs", self.inputs)
        _expect_dynamic_shapes("Method", self.dynamic_shapes)


@dataclass(frozen=True)
class Recipe:
    """A model, and the calls to compile for it. `build` turns it into a brick.

    It needs at least one of `inputs`, `train` and `methods`. Building never changes the model.

    An example is a tuple or list of positional arguments or a mapping of keyword arguments, nested
    freely in tuples, lists, dicts and dataclasses. Its tensors, numpy arrays and Python floats
    become inputs of that shape and dtype. Its integers, booleans, strings and None are compiled in
    as constants.

    Args:
        model: Any torch module. It may be on the meta device, and then gets its values from
            `weights`, or else from `seed` and `init`.
        inputs: An example for `predict`, which calls the model in eval mode, or `Shapes` of
            several.
        train: An `Objective`, or a mapping of several by name.
        methods: Extra entry points, by name.
        dynamic_shapes: The axes of `inputs` whose sizes each call chooses, in `torch.export`'s
            form: an entry for each argument, by position or by name, nested as the example is. A
            tensor's entry is None, or a `torch.export.Dim` with a `max` for each free axis, as in
            `({0: rows, 1: length},)`. Axes that share a `Dim` must be equal in every call.
        batch_axis: Declares that `predict`'s rows along this axis are independent, so that it can
            serve any number of them, in pieces of up to the example's. It pads a piece only if the
            model fixes its number of rows.
        weights: A safetensors file, a `.safetensors.index.json` of shards, or a folder with either.
            It replaces the model's values, and must match the model's keys.
        seed: Seeds the model's own initialisers, which fill its tensors on the meta device.
        init: `init(model)` runs after those initialisers, for meta tensors that they do not set.
        metadata: JSON data, with which the loaded model's `metadata` starts.
        assets: Files that travel with the brick, such as a tokenizer: their bytes by name. The
            loaded model has them in `assets`.
        precision: "bf16" or "fp16" runs every call as under `torch.autocast`. "tf32" lets a GPU's
            tensor cores multiply float32, with 10 bits of mantissa, and changes nothing on a CPU.
        quantize: "int8" stores the matrices that no objective trains as int8. "qat" also makes the
            trained ones act as they would in int8, with a straight-through gradient. "int4" and
            "int8-dynamic" store them in groups of 4 or 8 bits, and `predict` and the methods then
            round the activations that meet them to int8, which is faster.

    Raises:
        BuildError: An argument has the wrong type or value, there is nothing to build, `batch_axis`
            or `dynamic_shapes` comes without `inputs`, or `init` without a tensor on the meta
            device.
    """

    model: torch.nn.Module
    inputs: Example | Shapes | None = None
    train: Objective | Mapping[str, Objective] | None = None
    _: KW_ONLY
    methods: Mapping[str, Method] = field(default_factory=dict)
    dynamic_shapes: DynamicShapes | None = None
    batch_axis: int | None = None
    weights: str | os.PathLike[str] | None = None
    seed: int = 0
    init: Callable[[torch.nn.Module], Any] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    assets: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    precision: Literal["bf16", "fp16", "tf32"] | None = None
    quantize: Quantization | None = None

    def __post_init__(self) -> None:
        _expect("Recipe's model", self.model, torch.nn.Module, "a torch.nn.Module")
        if self.inputs is not None:
            _expect_example("Recipe's inputs", self.inputs)
        _expect_dynamic_shapes("Recipe", self.dynamic_shapes)
        if self.inputs is None and not is_flexible(self.dynamic_shapes):
            raise BuildError(
                "Recipe's dynamic_shapes describes its inputs, and it has none. An Objective and a "
                "Method each take their own."
            )
        _expect("Recipe's train", self.train, Objective | Mapping | None, "an Objective")
        _expect("Recipe's weights", self.weights, str | os.PathLike | None, "a path")
        _expect("Recipe's seed", self.seed, int, "an integer")
        if self.batch_axis is not None and type(self.batch_axis) is not int:
            raise BuildError(f"batch_axis is {self.batch_axis!r}; it must be an int, such as 0.")
        _expect("Recipe's init", self.init, Callable | None, "a function of the model")
        _expect("Recipe's metadata", self.metadata, dict, "a dict")
        _expect("Recipe's assets", self.assets, Mapping, "a dict of bytes by name")
        for name, content in self.assets.items():
            _expect(f"The asset's name {name!r}", name, str, "a string")
            _expect(f"The asset {name!r}", content, bytes, "bytes")
        if self.precision not in ("bf16", "fp16", "tf32", None):
            raise BuildError(
                f'precision is {self.precision!r}; it must be "bf16", "fp16", "tf32" or None.'
            )
        if self.quantize not in (*get_args(Quantization), None):
            choices = ", ".join(f'"{each}"' for each in get_args(Quantization))
            raise BuildError(f"quantize is {self.quantize!r}; it must be {choices} or None.")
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
        """The objectives by name. A single `Objective` is named "train"."""
        return {"train": self.train} if isinstance(self.train, Objective) else self.train or {}


def schedulers_in(objective: Objective) -> list[LRScheduler]:
    """The torch schedulers that it was given, as a list."""
    scheduler = objective.scheduler
    given = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    found = [each for each in given if isinstance(each, LRScheduler)]
    return found if len(found) == len(given) else []


def examples_of(example: Example | Shapes) -> Sequence[Example]:
    return example.examples if isinstance(example, Shapes) else [example]


def _expect(what: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise BuildError(f"{what} is a {type(value).__name__}; it must be {wanted}.")


def _expect_dynamic_shapes(owner: str, value: Any) -> None:
    wanted = "a tuple or dict with an entry for each argument, as in ({0: rows},)"
    _expect(f"{owner}'s dynamic_shapes", value, tuple | list | Mapping | None, wanted)


def _expect_steps(what: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise BuildError(f"{what} is {value!r}; it must be a number of steps, from 1 up.")


def _expect_example(what: str, example: Example | Shapes) -> None:
    examples = examples_of(example)
    for each in examples:
        _expect(what, each, tuple | list | Mapping, "a tuple of arguments, as in (x,), or a dict")
    if len({isinstance(each, Mapping) for each in examples}) > 1:
        raise BuildError(f"{what} mixes positional and keyword examples; use one kind.")
