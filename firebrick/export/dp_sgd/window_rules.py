"""Batches convolutions and pooling.

Examples that share a weight join its batch. With a weight each, they become groups of channels. A
convolution's groups are fixed, so free rows take a matmul on patches of the input instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.decompositions.convolution import per_axis
from firebrick.export.dp_sgd.examples import Each, Examples
from firebrick.export.ops import primitives
from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import aten, tree_map_only

Value = Each | Tensor


def patches(x: Tensor, places: Sequence[int], window: Sequence[int], *settings: Any) -> Tensor:
    """From [example, batch, channel, *space] to [example, batch * places, channel * window].

    `settings` are the stride, the padding and the dilation.
    """
    rank = len(window)
    stride, padding, dilation = (per_axis(each, rank) for each in settings)
    x = F.pad(x, [size for size in reversed(padding) for _ in range(2)])
    for axis in range(rank):
        x = x.unfold(3 + axis, dilation[axis] * (window[axis] - 1) + 1, stride[axis])
        x = x.narrow(3 + axis, 0, places[axis])[..., :: dilation[axis]]
    return x.movedim(2, 2 + rank).flatten(2 + rank).flatten(1, -2)


def _in_batch(rows: Examples, value: Value) -> Tensor:
    return rows.of(value).flatten(0, 1)


def _in_channels(rows: Examples, value: Value) -> Tensor:
    return rows.of(value).transpose(0, 1).flatten(1, 2)


def _by_group(matrix: Tensor, groups: int) -> Tensor:
    """From [example, place, channel] to [example, group, place, the group's channel]."""
    return matrix.unflatten(2, (groups, -1)).transpose(1, 2)


def _pool(op: Any, rows: Examples, out: Any, *args: Any) -> Any:
    results = op(*tree_map_only(Each | Tensor, partial(_in_batch, rows), args))
    return tree_map_only(Tensor, lambda x: x.unflatten(0, (rows.count, -1)), results)


def _unpool(rank: int, rows: Examples, out: Tensor, gradient: Value, *others: Any) -> Tensor:
    """Adds each gradient where its maximum was. The last argument has those places."""
    new, places = (rows.of(each).flatten(-rank) for each in (gradient, others[-1]))
    zeros = new.new_zeros(rows.count, *out.shape).flatten(-rank)
    return rows.like(primitives.scatter(zeros, zeros.ndim - 1, places, new, "add"), out)


def _convolution(
    rows: Examples, out: Tensor, x: Value, weight: Value, bias: Value | None, *settings: Any
) -> Tensor:
    if not isinstance(weight, Each) and not isinstance(bias, Each):
        return rows.like(aten.convolution(_in_batch(rows, x), weight, bias, *settings), out)
    if not isinstance(weight, Each):
        result = _convolution(rows, out, x, weight, None, *settings)
    elif is_symbolic(rows.count):
        result = _on_patches(rows.of(x), weight.rows, out, *settings)
    else:
        *others, groups = settings
        operands = _in_channels(rows, x), _in_batch(rows, weight), None
        result = aten.convolution(*operands, *others, groups * rows.count)
        result = result.unflatten(1, (rows.count, -1)).transpose(0, 1)
    if bias is None:
        return result
    return result + rows.of(bias).reshape(rows.count, 1, -1, *[1] * (out.ndim - 2))


def _on_patches(x: Tensor, weight: Tensor, out: Tensor, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = settings
    window, places = weight.shape[3:], out.shape[2:]
    weight = weight.unflatten(1, (groups, -1))
    if transposed:
        x = _spaced(x, places, window, stride, padding, dilation)
        weight = weight.transpose(2, 3).flip(list(range(4, weight.ndim)))
        stride, padding = [1], [0]
    left = _by_group(patches(x, places, window, stride, padding, dilation), groups)
    result = (left @ weight.flatten(3).mT).transpose(1, 2)
    return result.reshape(x.shape[0], out.shape[0], *places, out.shape[1]).movedim(-1, 2)


def _spaced(x: Tensor, places: Sequence[int], window: Sequence[int], *settings: Any) -> Tensor:
    """A transposed convolution's input, with the zeros that make it a plain convolution's."""
    stride, padding, dilation = (per_axis(each, len(window)) for each in settings)
    for axis in range(len(window)):
        x = F.pad(x.movedim(3 + axis, -1).unsqueeze(-1), [0, stride[axis] - 1]).flatten(-2)
        reach = dilation[axis] * (window[axis] - 1)
        x = F.pad(x, [reach, places[axis] + padding[axis]])
        x = x.narrow(-1, padding[axis], places[axis] + reach).movedim(-1, 3 + axis)
    return x


def _convolution_backward(
    rows: Examples, out: Any, gradient: Value, x: Value, weight: Value, _: Any, *settings: Any
) -> list[Tensor | None]:
    *options, wanted = settings
    places = list(range(3, rows.of(gradient).ndim))
    parts: list[Callable[[], Tensor]] = [
        partial(_input_gradient, rows, out[0], gradient, x, weight, options),
        partial(_weight_gradient, rows, out[1], gradient, x, options),
        lambda: rows.of(gradient).sum([1, *places]),
    ]
    return [part() if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True)]


def _input_gradient(
    rows: Examples, out: Tensor, gradient: Value, x: Value, weight: Value, options: Sequence[Any]
) -> Tensor:
    *others, transposed, output_padding, groups = options
    if not isinstance(weight, Each):
        operands = _in_batch(rows, gradient), _in_batch(rows, x), weight, None
        return rows.like(aten.convolution_backward(*operands, *options, _only(0))[0], out)
    if is_symbolic(rows.count):
        settings = *others, not transposed, output_padding, groups
        return _on_patches(rows.of(gradient), weight.rows, out, *settings)
    result = _grouped_gradient(rows, gradient, x, _in_batch(rows, weight), options, 0)
    return result.unflatten(1, (rows.count, -1)).transpose(0, 1)


def _weight_gradient(
    rows: Examples, out: Tensor, gradient: Value, x: Value, options: Sequence[Any]
) -> Tensor:
    stride, padding, dilation, transposed, _, groups = options
    if not is_symbolic(rows.count):
        unread = torch.zeros((), dtype=out.dtype).expand(rows.count * out.shape[0], *out.shape[1:])
        return rows.like(_grouped_gradient(rows, gradient, x, unread, options, 1), out)
    outputs, inputs = map(rows.of, (x, gradient) if transposed else (gradient, x))
    right = patches(inputs, outputs.shape[3:], out.shape[2:], stride, padding, dilation)
    left = outputs.movedim(2, -1).flatten(1, -2)
    return rows.like(_by_group(left, groups).mT @ _by_group(right, groups), out)


def _grouped_gradient(
    rows: Examples, gradient: Value, x: Value, weight: Tensor, options: Sequence[Any], at: int
) -> Tensor:
    *others, groups = options
    operands = _in_channels(rows, gradient), _in_channels(rows, x), weight, None
    return aten.convolution_backward(*operands, *others, groups * rows.count, _only(at))[at]


def _only(at: int) -> list[bool]:
    return [number == at for number in range(3)]


_POOLS = [aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward]
_POOLS += [aten.max_pool3d_with_indices, aten.max_pool3d_with_indices_backward]
WINDOW_RULES: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    **{op: partial(_pool, op) for op in _POOLS},
    aten.adaptive_max_pool2d_backward: partial(_unpool, 2),
    aten.adaptive_max_pool3d_backward: partial(_unpool, 3),
    aten.fractional_max_pool2d_backward: partial(_unpool, 2),
    aten.fractional_max_pool3d_backward: partial(_unpool, 3),
}
