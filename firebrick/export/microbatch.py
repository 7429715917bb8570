"""Exports `batch_weight`, and the loss on equal pieces of a batch for the micro-batch rung.

The pieces' gradients are weighted by the objective's `batch_weight`. That is exact if rows do not
affect each other, which the build goes on to check.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from firebrick.export.capture.call import Call
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.program import FlatProgram
from firebrick.export.pytrees import Arguments
from firebrick.export.recipe import Objective
from firebrick.export.torch_compat import BatchNorm
from firebrick.export.trace.rng import current_draws
from firebrick.runtime.errors import BuildError
from firebrick.runtime.execution.signatures import batched, built_rows

# A batch is split into at least this many pieces. Each count costs as much to compile as the whole
# batch, so there are only two.
LEAST_COUNTS = (4, 32)

Export = Callable[[Call, Diagnostics], FlatProgram | None]


@dataclass
class Split:
    count: int
    axis: int
    weight: FlatProgram
    gradient: FlatProgram


class UnsplittableError(Exception):
    """Says why a batch has to stay whole."""


def weight_calls(objective: Objective, losses: Sequence[Call]) -> list[Call]:
    """For each of the loss's calls, a call of `batch_weight` on its batch. None under privacy."""
    if objective.batch_weight is None or objective.privacy:
        return []
    weigh = partial(_weigh, objective.batch_weight)
    return [Call("batch_weight", weigh, call.arguments) for call in losses]


def splits_of(
    objective: Objective,
    model: nn.Module,
    call: Call,
    whole: FlatProgram,
    axis: int,
    export: Export,
) -> list[Split]:
    """The programs for `call`'s batch in pieces. `whole` is the program for the whole batch."""
    shapes: Any = [{"shape": list(leaf.shape)} for leaf in call.arguments.tensors()]
    rows = built_rows(shapes, axis) or 0
    require_splittable(objective, whole, rows, axis)
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and module.running_mean is None:
            raise UnsplittableError(f"{name} normalises by batch statistics")
    for name, node in zip(whole.signature.output_names[1:], whole.outputs[1:], strict=True):
        if node.meta["val"].shape[axis : axis + 1] != (rows,):
            aux = name.replace("output[1]", "aux", 1)
            raise UnsplittableError(f"{aux} is not one result for each row")
    draws = _draws(call, export) if whole.key.users else []
    assert objective.batch_weight
    pieces = _Pieces(call, objective.batch_weight, axis, batched(shapes, axis), draws, export)
    return [pieces.split(count, whole) for count in piece_counts(rows)]


def require_splittable(objective: Objective, whole: FlatProgram, rows: int, axis: int) -> None:
    if objective.batch_weight is None:
        raise UnsplittableError("the objective has no batch_weight")
    if not objective.micro_batches:
        raise UnsplittableError("the objective has micro_batches=False")
    if whole.writes:
        raise UnsplittableError(
            f"each batch writes {next(iter(whole.writes))}, as batch statistics do"
        )
    if rows < 2:
        raise UnsplittableError(f"the batch has fewer than two rows on axis {axis}")


def piece_counts(rows: int) -> list[int]:
    divisors = [n for n in range(1, rows) if rows % n == 0]
    return sorted({next((n for n in divisors if n >= least), rows) for least in LEAST_COUNTS})


def _draws(call: Call, export: Export) -> list[Sequence[int]]:
    """The shape of each random draw over the whole batch."""
    shapes: list[Sequence[int]] = []

    def recording(*args: Any, **kwargs: Any) -> Any:
        result = call.function(*args, **kwargs)
        draws = current_draws()
        assert draws
        shapes[:] = draws.shapes
        return result

    export(replace(call, function=recording), Diagnostics())
    return shapes


@dataclass
class _Pieces:
    call: Call
    batch_weight: Callable[..., Any]
    axis: int
    has_rows: list[bool]
    draws: list[Sequence[int]]
    export: Export

    def split(self, count: int, whole: FlatProgram) -> Split:
        pairs = zip(self.call.arguments.tensors(), self.has_rows, strict=True)
        leaves = [leaf.chunk(count, self.axis)[0].clone() if rows else leaf for leaf, rows in pairs]
        names = ["the piece's number", *self.call.arguments.leaves]
        arguments = Arguments([torch.tensor(0), *leaves], names)
        diagnostics = Diagnostics()
        weight = self.export(Call("batch_weight", self._weight, arguments), diagnostics)
        diagnostics.raise_if_any()
        assert weight
        try:
            loss = replace(self.call, function=self._loss, arguments=arguments)
            gradient = self.export(loss, diagnostics)
            diagnostics.raise_if_any()
        except BuildError as error:
            raise UnsplittableError(f"the loss fails on 1/{count} of the rows: {error}") from error
        if not gradient or gradient.writes or gradient.gradients.keys() != whole.gradients.keys():
            raise UnsplittableError(f"the loss trains other tensors on 1/{count} of the rows")
        for rows, all_rows in zip(gradient.outputs[1:], whole.outputs[1:], strict=True):
            if rows.meta["val"].numel() * count != all_rows.meta["val"].numel():
                raise UnsplittableError("aux is not one result for each row")
        return Split(count, self.axis, weight, gradient)

    def _loss(self, model: nn.Module, number: Tensor, *leaves: Tensor) -> Any:
        draws = current_draws()
        assert draws
        draws.as_piece(number, self.draws)
        return self.call.arguments.call(lambda *a, **k: self.call.function(model, *a, **k), leaves)

    def _weight(self, model: nn.Module, number: Tensor, *leaves: Tensor) -> Tensor:
        return self.call.arguments.call(partial(_weigh, self.batch_weight, model), leaves)


def _weigh(
    batch_weight: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
) -> Tensor:
    try:
        inspect.signature(batch_weight).bind(*args, **kwargs)
    except TypeError:
        args = (model, *args)
    weight = torch.as_tensor(batch_weight(*args, **kwargs))
    if weight.numel() != 1:
        raise BuildError(
            f"batch_weight returned shape {list(weight.shape)}; it must be one number."
        )
    return weight.reshape(()).double()
