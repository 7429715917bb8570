"""The results of ops whose arguments have free sizes.

torch's formulas take a size for neither 0 nor 1, and leave some checks to kernels that a brick does
not run. So the common views are worked out here, and other ops are tried at the ranges' ends too.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.symbolic import questions, shape_of, size_of, symint
from firebrick.export.symbolic.formulas import Formula, formula, negated, value_at
from firebrick.export.symbolic.nodes import at_call
from firebrick.export.torch_compat import aten, tree_leaves, tree_map_only
from firebrick.runtime import sizes

Layout = tuple[Sequence[int], Sequence[int], int]
"""A shape, its strides and its offset."""
Compute = Callable[[Any, Any, Any], Any]

_SLICES = {aten.slice.Tensor: 1, aten.slice_copy.Tensor: 1, aten.slice_scatter.default: 2}
_SELECTS = {aten.select.int: 1, aten.select_copy.int: 1, aten.select_scatter.default: 2}
_SQUEEZES = {aten.squeeze, aten.squeeze_, aten.squeeze_copy}


def normalised(op: Any, args: Any) -> tuple[Any, Any]:
    """The same op in a form that is the same for every size.

    The indices of a slice or a select count from 0 and are in range, and a squeeze names its axes.
    """
    if (place := _SLICES.get(op)) is not None:
        defaults = 0, None, None, 1
        dim, start, end, step = shape_of((*args[place:], *defaults[len(args) - place :]))
        if args[0].ndim and sizes.is_free(size := size_of(args[0].shape[dim]), start, end):
            start = _clamped(start or 0, size)
            end = size if end is None else sizes.maximum(start, _clamped(end, size))
            return op, (*args[:place], dim, symint(start), symint(end), symint(step))
    elif (place := _SELECTS.get(op)) is not None and args[0].ndim:
        dim, index = shape_of(args[place:])
        if sizes.is_free(size := size_of(args[0].shape[dim]), index):
            is_inside = formula("and_", formula("le", -size, index), formula("lt", index, size))
            if not questions.require(is_inside):
                raise IndexError(f"index {index} is out of range for an axis of size {size}")
            return op, (*args[:place], dim, symint(_wrapped(index, size)))
    elif op in (aten.max.default, aten.min.default):  # only their kernels reject an empty tensor
        questions.require(formula("lt", 0, size_of(args[0].numel())))
    elif getattr(op, "overloadpacket", None) in _SQUEEZES:
        shape = shape_of(args[0].shape)
        axes = tree_leaves(args[1]) if args[1:] and shape else range(len(shape))
        if sizes.is_free(*(shape[axis] for axis in axes)):
            for axis in axes:
                questions.take_branch(negated(formula("eq", shape[axis], 1)))
            return op.overloadpacket.dims, (args[0], [axis for axis in axes if shape[axis] == 1])
    return op, args


def _wrapped(index: int, size: int) -> int:
    return index + size * sizes.minimum(sizes.maximum(-index, 0), 1)


def _clamped(index: int, size: int) -> int:
    if not sizes.is_free(index):  # it may be the largest int64, which no formula should hold
        index = max(-sizes.bound(size) - 1, min(index, sizes.bound(size)))
    return sizes.minimum(sizes.maximum(_wrapped(index, size), 0), size)


def view_layout(op: Any, x: Tensor, *args: Any) -> Layout | None:
    """The layout of a view whose arguments are `normalised`. None leaves it to torch."""
    shape, strides = list(shape_of(x.shape)), list(shape_of(x.stride()))
    offset = size_of(x.storage_offset())
    if (
        op is aten.slice.Tensor
        and len(args) == 4
        and sizes.is_free(shape[args[0]], *shape_of(args))
    ):
        dim, start, end, step = shape_of(args)
        if not questions.require(formula("lt", 0, step)):
            return None
        offset += start * strides[dim]
        shape[dim], strides[dim] = sizes.ceil_div(end - start, step), strides[dim] * step
    elif op is aten.select.int and sizes.is_free(shape[args[0]], size_of(args[1])):
        offset += size_of(args[1]) * strides.pop(args[0])
        del shape[args[0]]
    elif op in (aten.view.default, aten._unsafe_view.default):
        if (new := _inferred(shape_of(args[0]), math.prod(shape))) is None:
            return None
        if (steps := _view_strides(shape, strides, new)) is None:
            return None
        shape, strides = new, steps
    else:
        return None
    return list(map(symint, shape)), list(map(symint, strides)), symint(offset)


def _inferred(shape: Sequence[int], count: int) -> list[int] | None:
    """The shape with its -1 filled in. None if it cannot hold `count` elements."""
    given = [size for size in shape if size != -1]
    known = math.prod(given)
    if len(given) < len(shape) - 1 or not all(
        questions.require(formula("le", 0, n)) for n in given
    ):
        return None
    if len(given) < len(shape) and not questions.require(formula("lt", 0, known)):
        return None
    filled = [count // known if size == -1 else size for size in shape]
    return filled if questions.require(formula("eq", math.prod(filled), count)) else None


def _view_strides(old: list[int], strides: list[int], new: list[int]) -> list[int] | None:
    """Each run of axes that is evenly spaced in memory can be split anew."""
    runs: list[list[int]] = []  # a count and a stride each, the innermost first
    for size, stride in zip(reversed(old), reversed(strides), strict=True):
        if size != 1 and runs and stride == math.prod(runs[-1]):
            runs[-1][0] *= size
        elif size != 1:
            runs.append([size, stride])
    steps, (count, stride), taken = [], runs.pop(0) if runs else (1, 1), 1
    for size in reversed(new):
        if taken == count and size != 1 and runs:
            (count, stride), taken = runs.pop(0), 1
        steps.append(stride * taken)
        taken *= size
    return None if runs else steps[::-1]


def checked_result(op: Any, args: Any, kwargs: Any, compute: Compute) -> Any:
    """The op's result. Raises if it would fail, or have another shape, at an end of a range."""
    if not (inquiry := questions.current_inquiry()):
        return compute(op, args, kwargs)
    before, given = len(inquiry.assumed), tree_map_only(Tensor, _Type, (args, kwargs))
    result = compute(op, args, kwargs)
    assumed = inquiry.assumed[before:]
    if not assumed or torch.Tag.pointwise in op.tags:
        return result

    def works(call: Sequence[int]) -> bool:
        if all(value_at(fact, call) for fact in assumed):
            return True
        expected = [[sizes.evaluate(n, call) for n in shape] for shape in _shapes(result)]
        try:
            own = tree_map_only(_Type, lambda each: each.tensor(call), at_call(given, call))
            return expected == _shapes(op(*own[0], **own[1]))
        except ZeroDivisionError:  # torch's formulas divide by sizes where its kernels do not
            return True
        except Exception:
            return False

    dims = {dim for fact in assumed for dim in fact.dims}
    for condition in _working_ranges(works, inquiry, sorted(dims, key=lambda dim: dim.slot)):
        questions.require(condition)
    return result


class _Type:
    """A tensor's shape and dtype, taken before an op can change them."""

    def __init__(self, x: Tensor) -> None:
        self._shape, self._dtype = shape_of(x.shape), x.dtype

    def tensor(self, call: Sequence[int]) -> Tensor:
        return torch.empty([sizes.evaluate(n, call) for n in self._shape], dtype=self._dtype)


def _shapes(result: Any) -> list[list[int]]:
    return [list(shape_of(x.shape)) for x in tree_leaves(result) if isinstance(x, Tensor)]


def _working_ranges(
    works: Callable[[Sequence[int]], bool], inquiry: questions.Inquiry, dims: Sequence[sizes.Dim]
) -> Iterator[Formula]:
    """The conditions under which it works, if it fails at the least or the greatest sizes."""
    for end, step in ("min", 1), ("max", -1):
        corner = [dim[end] for dim in inquiry.dims]  # type: ignore[literal-required]
        if works(corner):
            continue
        call = [max(dim["example"], min(2, dim["max"])) for dim in inquiry.dims]
        if not works(call):
            return  # the fault lies with the formula for fixed sizes
        condition: Any = True
        for dim in dims:
            values = range(corner[dim.slot], call[dim.slot] + step, step)
            place = bisect.bisect(
                values,
                False,
                key=lambda n: works([*call[: dim.slot], n, *call[dim.slot + 1 :]]),
            )
            call[dim.slot] = values[place]
            sides = values[place], sizes.Size.of(dim)
            condition = formula("and_", condition, formula("le", *sides[::step]))
        yield condition
