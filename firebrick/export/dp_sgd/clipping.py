"""Per-example gradients of one parameter: their norms, and their weighted sum.

One example's gradient of a matrix is usually a sum of a few outer products. Its norm then follows
from the factors' inner products (Goodfellow, 2015; Li, Tramèr, Liang and Hashimoto, 2022), and the
weighted sum is one more matmul, so no example's gradient is ever formed.

The outer products may be huge and nearly cancel. The rounding errors of both the norm and the sum
then follow the products' size and not the gradient's, and `Gradients` allows for that.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firebrick.export.dp_sgd.vmap import RESHAPES, ZEROS, Vmap, is_among
from firebrick.export.dp_sgd.window_rules import patches
from firebrick.export.ops import autocast, primitives
from firebrick.export.symbolic import size_of
from firebrick.export.torch_compat import aten
from firebrick.runtime.sizes import bound

prims = torch.ops.prims

_ROUNDINGS = {autocast.rounded, autocast.may_round}
_CASTS = {aten._to_copy, prims.convert_element_type, *_ROUNDINGS}
MOST_CANCELLATION = 1024
"""A gradient counts as no smaller than its outer products' norms, added up and divided by this.

float32's errors in the weighted sum then stay near a ten-thousandth of the bound.
"""


class Outer(NamedTuple):
    """For example n, the sum over t of the outer product of left[n, t] and right[n, t].

    A factor of integers has no last axis: it stands for one-hot vectors.
    """

    left: Tensor
    right: Tensor
    shape: tuple[int, int]

    def transposed(self) -> "Outer":
        return Outer(self.right, self.left, self.shape[::-1])


class Gradients:
    def __init__(self, node: fx.Node, values: Mapping[fx.Node, Any], rows: Vmap) -> None:
        self._values, self._rows, self._example = values, rows, node.meta["val"]
        self._whole = rows.of(values[node])
        terms = self._terms_of(node)
        self._terms = terms if terms and _is_smaller(terms) else []
        self._may_cancel = _most_products(self._terms) > 1

    def squared_norms(self) -> Tensor:
        if not self._terms:
            return self._whole.square().unsqueeze(-1).sum(list(range(1, self._whole.ndim + 1)))
        if not self._may_cancel:
            return _squared_sizes(self._terms[0])[:, 0]
        # Inner products square the cancellation, which would leave float32 no correct digit.
        wide = [Outer(_wide(left), _wide(right), shape) for left, right, shape in self._terms]
        parts = [
            (_inner(a.left, b.left) * _inner(a.right, b.right)).sum((1, 2)) * (1 + (i != j))
            for (i, a), (j, b) in itertools.combinations_with_replacement(enumerate(wide), 2)
        ]
        return sum(parts[1:], parts[0]).clamp(min=0).to(self._example.dtype)

    def squared_floors(self) -> Tensor | None:
        """The least squared norms to which `weighted_sum` is accurate. None if it always is."""
        if not self._may_cancel:
            return None
        first, *others = (_squared_sizes(term).sqrt().sum(1) for term in self._terms)
        return (sum(others, first) / MOST_CANCELLATION).square()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """An example whose weight is 0 adds nothing, even if its gradient is not finite."""
        weights = weights.to(self._example.dtype)
        if not self._terms:
            return _weighted(self._whole, weights).sum(0)
        # One-hot terms come last, as they are added into the others.
        terms = sorted(self._terms, key=lambda term: not all(map(_is_dense, term[:2])))
        total = None
        for term in terms:
            total = _added(total, term, weights)
        assert total is not None
        return total.reshape(self._example.shape)

    def _terms_of(self, node: Any) -> list[Outer] | None:
        """Outer products whose sum has the node's elements in order, or None if there are none."""
        op, args = node.target, node.args
        if node.op != "call_function":
            return None
        if is_among(op, RESHAPES | _CASTS):
            return self._terms_of(args[0])
        if op is aten.copy.default and _shape(args[1]) == _shape(node):
            return self._terms_of(args[1])
        if (order := _order(node)) is not None:
            return _permuted(self._terms_of(args[0]), _shape(args[0]), order)
        if is_among(op, {aten.add, prims.add}) and not node.kwargs and len(args) == 2:
            parts = [self._terms_of(x) if _shape(x) == _shape(node) else None for x in args]
            first, second = parts
            return (
                first + second if first and second and first[0].shape == second[0].shape else None
            )
        term = self._matmul(node) or self._lookup(node) or self._convolution(node)
        return [term] if term else None

    def _matmul(self, node: Any) -> Outer | None:
        is_matmul = node.target in (aten.mm.default, aten.bmm.default)
        if not is_matmul or math.prod((shape := _shape(node))[:-2]) != 1:
            return None
        left, right = (self._factor(each).flatten(1, -2) for each in node.args)
        return Outer(left.mT, right, (shape[-2], shape[-1]))

    def _lookup(self, node: Any) -> Outer | None:
        """The gradient of an embedding: whole rows, added into zeros."""
        if node.target is not primitives.scatter or len(shape := _shape(node)) != 2:
            return None
        old, dim, index, new, function = node.args
        is_by_row = index.target is aten.expand.default and _shape(index.args[0])[-1:] == (1,)
        if (dim, function, _shape(new)[1]) != (0, "add", shape[1]) or not is_by_row:
            return None
        positions = self._rows.of(self._values[index])[:, :, 0]
        return (
            Outer(positions, self._factor(new), shape)
            if is_among(_unrounded(old).target, ZEROS)
            else None
        )

    def _convolution(self, node: Any) -> Outer | None:
        source: Any
        source, at = (*node.args, None, None)[:2]
        if getattr(source, "target", None) is not aten.convolution_backward.default or at != 1:
            return None
        gradient, x, _, _, stride, padding, dilation, transposed, _, groups, _ = source.args
        if groups != 1:
            return None
        gradient, x = (x, gradient) if transposed else (gradient, x)
        outputs, (channels, *window) = self._factor(gradient), _shape(node)[1:]
        right = patches(self._factor(x), outputs.shape[3:], window, stride, padding, dilation)
        shape = _shape(node)[0], channels * math.prod(window)
        return Outer(outputs.movedim(2, -1).flatten(1, -2), right, shape)

    def _factor(self, node: fx.Node) -> Tensor:
        """The node's value for each example.

        An optional rounding is forced, so that the norm and the sum see the same values.
        """
        rows = self._rows.of(self._values[node]).to(self._example.dtype)
        return autocast.rounded(rows, node.args[1]) if node.target in _ROUNDINGS else rows


def _unrounded(node: Any) -> Any:
    return _unrounded(node.args[0]) if node.target in _ROUNDINGS else node


def _shape(node: Any) -> Any:
    return tuple(node.meta["val"].shape) if isinstance(node, fx.Node) else ()


def _order(node: Any) -> list[int] | None:
    """The permutation of the axes, or None if the node is not one."""
    if is_among(node.target, {aten.permute, prims.transpose}):
        return [dim % len(node.args[1]) for dim in node.args[1]]
    if node.target not in (aten.t.default, aten.transpose.int) or not _shape(node):
        return None
    order, (a, b) = list(range(len(_shape(node)))), node.args[1:] or (0, -1)
    order[a], order[b] = order[b], order[a]
    return order


def _permuted(terms: list[Outer] | None, shape: Sequence[int], order: list[int]) -> Any:
    order = [axis for axis in order if bound(size_of(shape[axis])) > 1]
    if not terms or order == sorted(order):
        return terms
    cut = order.index(min(order))
    is_swap = order[cut:] + order[:cut] == sorted(order)
    if is_swap and math.prod(shape[axis] for axis in order[cut:]) == terms[0].shape[0]:
        return [term.transposed() for term in terms]
    return None


def _is_dense(factor: Tensor) -> bool:
    return factor.is_floating_point()


def _wide(factor: Tensor) -> Tensor:
    return factor.double() if _is_dense(factor) else factor


def _squared_sizes(term: Outer) -> Tensor:
    """Each outer product's squared norm, as [example, t], with an allowance for underflow."""
    first, *others = (
        factor.square().sum(-1) + factor.shape[-1] * torch.finfo(factor.dtype).tiny
        for factor in (term.left, term.right)
        if _is_dense(factor)
    )
    return math.prod(others, start=first)


def _most_products(terms: Sequence[Outer]) -> int:
    """How many outer products one example can have."""
    return sum(bound(size_of(term.left.shape[1])) for term in terms)


def _is_smaller(terms: Sequence[Outer]) -> bool:
    """Whether the factors and their inner products are smaller than the gradient itself."""
    size = sum(bound(size_of(math.prod(x.shape[1:]))) for term in terms for x in term[:2])
    return max(size, _most_products(terms) ** 2) < math.prod(terms[0].shape)


def _inner(a: Tensor, b: Tensor) -> Tensor:
    """The inner products of two factors' vectors, as [example, a's t, b's t]."""
    if not _is_dense(a):
        return _inner(b, a).mT if _is_dense(b) else a.unsqueeze(2) == b.unsqueeze(1)
    if not _is_dense(b):
        return a.gather(2, b.long().unsqueeze(1).expand(-1, a.shape[1], -1))
    return a @ b.mT


def _weighted(rows: Tensor, weights: Tensor) -> Tensor:
    weights = weights.reshape(-1, *[1] * (rows.ndim - 1))
    return torch.where(weights > 0, rows * weights, 0)


def _added(total: Tensor | None, term: Outer, weights: Tensor) -> Tensor:
    if not _is_dense(term.right):
        return _added(None if total is None else total.t(), term.transposed(), weights).t()
    right = _weighted(term.right, weights).flatten(0, 1)
    if not _is_dense(term.left):
        total = right.new_zeros(term.shape) if total is None else total
        return total.index_add(0, term.left.flatten(), right)
    left = torch.where(weights.reshape(-1, 1, 1) > 0, term.left, 0).flatten(0, 1)
    return left.t() @ right if total is None else total + left.t() @ right
