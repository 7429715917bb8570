"""A loop that stays a loop when it is compiled."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from firebrick.export.loops.body_tracer import Iteration, is_recording
from firebrick.export.loops.gradients import repeat
from firebrick.export.ops.autocast import is_half
from firebrick.export.symbolic import shape_of, size_of
from firebrick.export.symbolic.questions import require
from firebrick.export.torch_compat import (
    keystr,
    outside_func_transforms,
    tree_flatten_with_path,
    tree_unflatten,
)
from firebrick.export.trace.rng import Draws, current_draws
from firebrick.runtime.errors import ArgumentError
from firebrick.runtime.sizes import is_free

Body = Callable[[Any, Any], tuple[Any, Any]]
Step = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]]
"""A body on flat lists of tensors."""
_Type = tuple[torch.dtype, tuple[int, ...]]


def scan(
    body: Body,
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = body(carry, x)` for each slice x of `xs` along `dim`, starting from `init`.

    In eager torch this is a Python loop. In a brick the body is compiled once, whatever the length.
    The carry, `xs` and y may each be a tensor, a number, None, or tuples, lists and dicts of them.

    Args:
        body: Takes the carry and one slice, and returns `(carry, y)`. The carry must keep its
            nesting, shapes and dtypes, and so must y. It may read tensors from outside, such as
            weights, which get their gradients, but a build refuses a body that writes to one.
        init: The first carry. Under autocast, a 16-bit carry is kept in float32.
        xs: What to slice. All its tensors have the same size along `dim`.
        dim: The axis along which `xs` is sliced and the ys are stacked.
        reverse: Whether the last slice comes first.
        length: The number of iterations. It is needed only if `xs` holds no tensor.

    Returns:
        The last carry, and the ys stacked along `dim` in the order of `xs`.

    Raises:
        ArgumentError: The lengths disagree or none is given, a tensor has no axis `dim`, a leaf has
            another type, or `body` returns no pair or changes the form of the carry or of y.
    """
    return _scan(body, init, xs, dim, reverse, length, current_draws())


def scan_without_draws(
    body: Body,
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Any, Any]:
    """For overrides. It uses up no random key, so later draws match those of the eager run."""
    return _scan(body, init, xs, dim, reverse, length, None)


def _scan(
    body: Body, init: Any, xs: Any, dim: int, reverse: bool, length: int | None, draws: Draws | None
) -> tuple[Any, Any]:
    start, slices = _Tree("init", init), _Tree("xs", xs)
    length = _length(slices, dim, length)
    start.widen_under_autocast()
    first: list[_Tree] = []

    def step(carry: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # With copies, a body that works in place changes neither `init`, `xs` nor an earlier y.
        carry = _copies(carry)
        before = _Tree("carry", start.rebuild(carry)).types()
        with draws.keyed(x[-1]) if draws else nullcontext():
            result = body(start.rebuild(carry), slices.rebuild(_copies(x[: len(slices.names)])))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError(
                f"The body of a scan returned a {type(result).__name__}; it must return the pair "
                "(carry, y), where y may be None."
            )
        new, y = _Tree("carry", result[0], copy=True), _Tree("y", result[1], copy=True)
        new.widen_under_autocast()
        first[:] = first or [y]
        _check_same(before, new.types())
        _check_same(first[0].types(), y.types())
        return new.tensors, y.tensors

    rows = [x.movedim(dim, 0) for x in slices.tensors]
    if draws:
        with outside_func_transforms():  # vmap would take this for the model's draw
            rows.append(draws.iteration_keys(length))
    is_long = is_free(size_of(length)) or length > 1
    run = _traced_loop if is_long and is_recording() else _python_loop
    carry, ys = run(step, start.tensors, rows, length, reverse)
    for name, y in zip(first[0].names, ys, strict=True):
        if not -y.dim() <= dim < y.dim():
            raise ArgumentError(
                f"scan cannot stack {name} of shape {list(y.shape[1:])} along dim {dim}. "
                "Give it more axes with unsqueeze."
            )
    return start.rebuild(carry), first[0].rebuild([y.movedim(0, dim) for y in ys])


def _traced_loop(
    step: Step, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int, reverse: bool
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    iteration = Iteration()
    iteration.carry = [iteration.input(each.shape, each.dtype) for each in carry]
    iteration.x = [iteration.input(each.shape[1:], each.dtype) for each in xs]
    with iteration.recording(), iteration.isolated():
        iteration.new_carry, iteration.y = step(iteration.carry, iteration.x)
    return repeat(iteration, carry, xs, length, reverse)


def _python_loop(
    step: Step, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int, reverse: bool
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if length == 0:
        # Only running the body tells what y looks like.
        _, y = step(carry, [x.new_zeros(x.shape[1:]) for x in xs])
        return _copies(carry), [each.new_zeros(0, *each.shape) for each in y]
    slices = [x.unbind() for x in xs]
    rows: list[Any] = [None] * length
    for iteration in reversed(range(length)) if reverse else range(length):
        carry, rows[iteration] = step(carry, [x[iteration] for x in slices])
    stacks = [torch.stack(ys) for ys in zip(*rows, strict=True)]
    return carry, [_reaching(y, carry) for y in stacks] if length == 1 else stacks


def _reaching(y: Tensor, carry: Sequence[Tensor]) -> Tensor:
    """Gives what is behind the carry a gradient of zero, where it would have none.

    An optimizer skips a weight that has none, which a loop compiled for any length cannot follow.
    """
    for each in carry if y.is_floating_point() else ():
        if each.requires_grad:
            y = torch.where(torch.ones((), dtype=torch.bool), y, each.sum().real.to(y.dtype))
    return y


class _Tree:
    """Nested tensors and Nones. Numbers become tensors."""

    def __init__(self, name: str, value: Any, *, copy: bool = False) -> None:
        leaves, self._structure = tree_flatten_with_path(value)
        self._present = [leaf is not None for _, leaf in leaves]
        named = {name + keystr(path): leaf for path, leaf in leaves if leaf is not None}
        for path, leaf in named.items():
            if not isinstance(leaf, Tensor | bool | int | float | torch.SymInt | torch.SymFloat):
                raise ArgumentError(
                    f"scan got a {type(leaf).__name__} as {path}; it takes tensors, numbers and "
                    "None, in tuples, lists and dicts."
                )
        tensors = [x if isinstance(x, Tensor) else torch.full((), x) for x in named.values()]
        self.names, self.tensors = list(named), _copies(tensors) if copy else tensors

    def widen_under_autocast(self) -> None:
        """A carry accumulates and must keep its dtype, so a 16-bit one becomes float32."""
        if torch.is_autocast_enabled("cpu"):
            self.tensors = [x.float() if is_half(x) else x for x in self.tensors]

    def rebuild(self, tensors: Sequence[Tensor]) -> Any:
        supply = iter(tensors)
        leaves = [next(supply) if present else None for present in self._present]
        return tree_unflatten(leaves, self._structure)

    def types(self) -> dict[str, _Type]:
        """The names are in the order of `tensors`."""
        return {
            name: (x.dtype, shape_of(x.shape))
            for name, x in zip(self.names, self.tensors, strict=True)
        }


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _check_same(before: dict[str, _Type], after: dict[str, _Type]) -> None:
    if list(before) != list(after):
        raise ArgumentError(
            f"The body of a scan returned {', '.join(after) or 'no tensor'} in place of "
            f"{', '.join(before) or 'no tensor'}. Keep the same nesting and order throughout."
        )
    for name in before:
        if before[name] != after[name]:
            old, new = (
                f"{str(dtype).removeprefix('torch.')}{list(shape)}"
                for dtype, shape in (before[name], after[name])
            )
            raise ArgumentError(
                f"The body of a scan turns {name} from {old} into {new}. It must "
                "keep its shape and dtype: start from a value like the one that the body returns."
            )


def _length(xs: _Tree, dim: int, length: int | None) -> int:
    lengths = {} if length is None else {"length": length}
    for name, x in zip(xs.names, xs.tensors, strict=True):
        if not -x.dim() <= dim < x.dim():
            raise ArgumentError(f"scan runs along dim {dim}, but {name} has shape {list(x.shape)}.")
        lengths[name] = x.shape[dim]
    if not lengths:
        raise ArgumentError("scan got no tensor in xs. Give the number of iterations as length.")
    if len(set(shape_of(lengths.values()))) > 1:
        found = ", ".join(f"{size} from {name}" for name, size in lengths.items())
        raise ArgumentError(f"scan needs one length along dim {dim}, and got {found}.")
    length = next(iter(lengths.values()))
    if not isinstance(length, int | torch.SymInt) or not require(size_of(length >= 0)):
        raise ArgumentError(f"scan got length {length!r}; it must be an int, and at least 0.")
    return length
