"""Exports `batch_weight`, and the loss on pieces of a batch for the micro-batch rung.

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
from firebrick.export.symbolic import shape_of, symint
from firebrick.export.symbolic.dynamic_shapes import Shape, size_at
from firebrick.export.torch_compat import BatchNorm
from firebrick.export.trace.rng import current_draws
from firebrick.runtime import sizes
from firebrick.runtime.errors import BuildError
from firebrick.runtime.execution.signatures import batched, built_rows
from firebrick.runtime.manifest import FreeDim

# A batch is split into at least this many pieces. Each count costs as much to compile as the whole
# batch, so there are only two. With free rows, the first one's programs serve every higher count.
LEAST_COUNTS = (4, 32)

_PLAIN_LEN = len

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
    slots: Any = [{"shape": list(shape)} for shape in call.arguments.shapes]
    rows, has_rows = built_rows(slots, axis) or 0, batched(slots, axis)
    require_splittable(objective, whole, rows, axis)
    if reason := shared_rows(call.arguments, rows, has_rows, axis):
        raise UnsplittableError(reason)
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and module.running_mean is None:
            raise UnsplittableError(f"{name} normalises by batch statistics")
    for name, node in zip(whole.signature.output_names[1:], whole.outputs[1:], strict=True):
        shape = shape_of(node.meta["val"].shape)
        if shape[axis : axis + 1] != (rows,) or _depends(_with(shape, axis, 1), rows):
            aux = name.replace("output[1]", "aux", 1)
            raise UnsplittableError(f"{aux} is not one result for each row")
    draws = _draws(call, export) if whole.key.users else []
    assert objective.batch_weight
    pieces = _Pieces(call, objective.batch_weight, axis, rows, has_rows, draws, export)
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
    if sizes.bound(rows) < 2:
        raise UnsplittableError(f"the batch has fewer than two rows on axis {axis}")


def shared_rows(arguments: Arguments, rows: int, has_rows: Sequence[bool], axis: int) -> str:
    """Why free rows cannot change on their own, if they cannot."""
    if sizes.is_free(rows) and rows != sizes.Size.of(sizes.dims_of(rows)[0]):
        return f"the number of rows is {rows}, and not a Dim itself"
    for name, shape, is_cut in zip(arguments.leaves, arguments.shapes, has_rows, strict=True):
        if _depends(_with(shape, axis, 1) if is_cut else shape, rows):
            return f"the number of rows also sets another axis of {name}"
    return ""


def piece_of(dims: Sequence[FreeDim], rows: int, count: int) -> tuple[list[FreeDim], int]:
    """The free dimensions and the rows of one of `count` pieces; see `runtime.execution.pieces`.

    A GPU holds the whole arena, so it saves memory only because a piece has a lower bound.
    """
    if not sizes.is_free(rows):
        return list(dims), rows // count
    (dim,), own = sizes.dims_of(rows), list(dims)
    most = min(dim.high, max(sizes.ceil_div(dim.high, count), 2 * dim.low))
    own[dim.slot] = {**dims[dim.slot], "max": most, "example": min(dims[dim.slot]["example"], most)}
    return own, size_at(own[dim.slot], dim.slot)


def place_example(rows: int) -> Tensor:
    """The first argument of a split's programs; see `manifest.Split`."""
    return torch.tensor([0, 1, 1] if sizes.is_free(rows) else 0)


def piece_counts(rows: int) -> list[int]:
    if sizes.is_free(rows):
        return [LEAST_COUNTS[0]]
    divisors = [n for n in range(1, rows) if rows % n == 0]
    return sorted({next((n for n in divisors if n >= least), rows) for least in LEAST_COUNTS})


def _depends(shape: Shape, rows: int) -> bool:
    return not set(sizes.dims_of(*shape)).isdisjoint(sizes.dims_of(rows))


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def _draws(call: Call, export: Export) -> list[Sequence[int]]:
    """The shape of each random draw over the whole batch."""
    shapes: list[Sequence[int]] = []

    def recording(*args: Any, **kwargs: Any) -> Any:
        result = call.function(*args, **kwargs)
        draws = current_draws()
        assert draws
        shapes[:] = map(shape_of, draws.shapes)
        return result

    export(replace(call, function=recording), Diagnostics())
    return shapes


@dataclass
class _Pieces:
    call: Call
    batch_weight: Callable[..., Any]
    axis: int
    rows: int
    has_rows: list[bool]
    draws: list[Sequence[int]]
    export: Export

    def split(self, count: int, whole: FlatProgram) -> Split:
        dims, rows = piece_of(self.call.arguments.dims, self.rows, count)
        arguments = self._arguments(dims, rows)
        diagnostics = Diagnostics()
        weight = self.export(Call("batch_weight", self._weight, arguments), diagnostics)
        diagnostics.raise_if_any()
        assert weight
        try:
            loss = replace(
                self.call, function=partial(self._loss, count, rows), arguments=arguments
            )
            gradient = self.export(loss, diagnostics)
            diagnostics.raise_if_any()
        except BuildError as error:
            raise UnsplittableError(f"the loss fails on 1/{count} of the rows: {error}") from error
        if not gradient or gradient.writes or gradient.gradients.keys() != whole.gradients.keys():
            raise UnsplittableError(f"the loss trains other tensors on 1/{count} of the rows")
        for part, every in zip(gradient.outputs[1:], whole.outputs[1:], strict=True):
            expected = _with(shape_of(every.meta["val"].shape), self.axis, rows)
            if shape_of(part.meta["val"].shape) != expected:
                raise UnsplittableError("aux is not one result for each row")
        return Split(count, self.axis, weight, gradient)

    def _arguments(self, dims: list[FreeDim], rows: int) -> Arguments:
        whole, place = self.call.arguments, place_example(rows)
        example = sizes.evaluate(rows, [dim["example"] for dim in dims])
        leaves, shapes = [place], [tuple(place.shape)]
        for leaf, shape, is_cut in zip(whole.tensors(), whole.shapes, self.has_rows, strict=True):
            leaves.append(leaf.narrow(self.axis, 0, example).clone() if is_cut else leaf)
            shapes.append(_with(shape, self.axis, rows) if is_cut else shape)
        return Arguments(leaves, ["the piece's number", *whole.leaves]).with_sizes(dims, shapes)

    def _loss(self, count: int, rows: int, model: nn.Module, place: Tensor, *leaves: Tensor) -> Any:
        draws = current_draws()
        assert draws
        table = [size_at(dim, slot) for slot, dim in enumerate(self.call.arguments.dims)]
        for dim in sizes.dims_of(rows):
            table[dim.slot] = 2 * rows
        wholes = [[symint(sizes.evaluate(size, table)) for size in each] for each in self.draws]
        if sizes.is_free(rows):
            draws.as_piece(place[0], symint(rows), place[1], wholes)
        else:
            draws.as_piece(place, 1, count, wholes)
        return self.call.arguments.call(lambda *a, **k: self.call.function(model, *a, **k), leaves)

    def _weight(self, model: nn.Module, place: Tensor, *leaves: Tensor) -> Tensor:
        return self.call.arguments.call(partial(_weigh, self.batch_weight, model), leaves)


def _weigh(
    batch_weight: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
) -> Tensor:
    if batch_weight is _PLAIN_LEN:
        batch_weight = len  # in a trace this name has a function that takes free sizes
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
