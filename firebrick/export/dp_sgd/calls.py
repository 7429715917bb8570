"""A private objective's call as eager torch makes it, one example after another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from firebrick.export.capture.call import Call
from firebrick.export.microbatch import shared_rows
from firebrick.export.pytrees import Arguments, flatten, refill
from firebrick.export.recipe import Objective, examples_of
from firebrick.export.replica import ModelTensors, active_tensors
from firebrick.export.source_location import SourceLocator
from firebrick.export.tensors.lazy import plain_torch
from firebrick.export.torch_compat import buffers_of
from firebrick.export.trace.fake_cache import is_fake
from firebrick.export.trace.rng import current_draws
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.privacy.accountant import Privacy

NORM_EPSILON = 1e-6  # as in Opacus
_BATCH_NORMS, _TRAINING_AT = (F.batch_norm, torch.batch_norm), 5


@dataclass(frozen=True, kw_only=True)
class PrivateCall(Call):
    """A loss under DP-SGD. Running it leaves the step's gradients, without the noise."""

    privacy: Privacy

    @property
    def rows(self) -> int:
        """The number of examples, which may be free."""
        rows_of(self.arguments)
        shapes = self.arguments.shapes
        rows = next(shape[0] for shape in shapes if shape)
        if any(shape[0] != rows for shape in shapes if shape):
            reason = "the arrays' first axes are not one Dim"
        else:
            reason = shared_rows(self.arguments, rows, list(map(bool, shapes)), 0)
        if reason:
            raise BuildError(f"With privacy, a sample can have any number of rows, but {reason}.")
        return rows

    def for_one_example(self) -> Call:
        example = self.arguments.call(lambda *a, **k: k or a, _row(self.arguments.tensors(), 0))
        shapes = [shape and (1, *shape[1:]) for shape in self.arguments.shapes]
        arguments = Arguments(example, list(self.arguments.trees))
        arguments = arguments.with_sizes(self.arguments.dims, shapes)
        function = partial(_without_batch_statistics, self.function)
        return Call(self.name, function, arguments, True, self.parameters, self.precision)

    def run(self, model: nn.Module, leaves: Sequence[Any], scale: Any = 1.0) -> Any:
        draws, totals, results = current_draws(), dict[str, Tensor](), []
        assert draws and self.privacy.expected_batch_size
        restore = _keeping_buffers(model)
        tensors = active_tensors() or ModelTensors(model).by_name
        keys = draws.iteration_keys(next(len(leaf) for leaf in leaves if _has_rows(leaf)))
        # In eager, clipping runs outside verification's modes, which would make it the slowest
        # part.
        unwatched = nullcontext if is_fake(keys) else plain_torch
        for row, key in enumerate(keys):
            restore()
            with draws.keyed(key):
                loss, aux = super().run(model, _row(leaves, row))
            tree = flatten(aux, "aux", found := dict[str, Any]())
            results.append([loss.detach(), *map(torch.as_tensor, found.values())])
            with unwatched():
                for name, gradient in self._clipped(tensors):
                    totals[name] = totals[name] + gradient if name in totals else gradient
        for name, total in totals.items():
            tensors[name].grad = total / self.privacy.expected_batch_size
        losses, *columns = map(torch.stack, zip(*results, strict=True))
        return losses.mean(), refill(tree, aux, map(as_rows, columns))

    def _clipped(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields one example's clipped gradients, and clears them from the tensors."""
        left = ((name, tensors[name].grad) for name in self.parameters or ())
        found = {name: gradient.to_dense() for name, gradient in left if gradient is not None}
        norm = torch.stack([each.square().sum() for each in found.values()]).sum().sqrt()
        factor = (self.privacy.max_grad_norm / (norm + NORM_EPSILON)).clamp(max=1)
        for name, gradient in found.items():
            tensors[name].grad = None
            yield name, torch.where(norm.isfinite(), gradient * factor, 0)


def private_calls(calls: Sequence[Call], objective: Objective) -> list[Call]:
    return [PrivateCall(**vars(call), privacy=settings_of(objective)) for call in calls]


def settings_of(objective: Objective) -> Privacy:
    """The objective's privacy settings, with the expected batch size's default filled in."""
    assert objective.privacy
    first = examples_of(objective.batch)[0]
    rows = rows_of(Arguments(first, [f"batch[{n}]" for n in range(len(first))]))
    return replace(
        objective.privacy, expected_batch_size=objective.privacy.expected_batch_size or rows
    )


def rows_of(arguments: Arguments) -> int:
    """The number of examples in the recipe's batch.

    Every array must have a row for each, since one that all examples saw whole would escape the
    clipping.
    """
    pairs = zip(arguments.leaves, arguments.tensors(), strict=True)
    lengths = {name: len(tensor) for name, tensor in pairs if tensor.ndim}
    if len(counts := set(lengths.values())) != 1 or 0 in counts:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise BuildError(
            "With privacy, every array of the batch needs one row for each example, on axis 0; "
            f"{found or 'there is none'}. Make a table that the examples share a buffer."
        )
    return counts.pop()


def as_rows(stacked: Tensor) -> Tensor:
    """The examples' results, without the axis that each has as a batch of one."""
    return stacked.squeeze(1) if stacked.ndim > 1 else stacked


def _row(leaves: Sequence[Any], row: int) -> list[Any]:
    return [leaf[row : row + 1].clone() if _has_rows(leaf) else leaf for leaf in leaves]


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def _keeping_buffers(model: nn.Module) -> Callable[[], None]:
    """Returns a function that resets the buffers, so that every example starts from the same."""
    homes = [buffers_of(module) for module in model.modules()]
    kept = [(h, key, t, t.clone()) for h in homes for key, t in h.items() if t is not None]

    def restore() -> None:
        for home, key, tensor, start in kept:
            home[key] = tensor
            tensor.detach().copy_(start)

    return restore


def _without_batch_statistics(
    function: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    with _NoBatchStatistics(SourceLocator(model)):
        return function(model, *args, **kwargs)


class _NoBatchStatistics(TorchFunctionMode):
    def __init__(self, find_location: SourceLocator) -> None:
        super().__init__()
        self._find_location = find_location

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _BATCH_NORMS and any([*args[_TRAINING_AT:][:1], kwargs.get("training")]):
            raise UnsupportedError(
                "BatchNorm cannot be trained with privacy: it mixes the examples of a batch, so "
                "clipping an example's gradient does not bound its influence. Use GroupNorm or "
                f"LayerNorm, or keep it in eval mode.\n  at {self._find_location()}"
            )
        return function(*args, **kwargs)
