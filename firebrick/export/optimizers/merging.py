"""Joins the two sides of a branch into one expression, so that what they share is computed once."""

import torch

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.expressions import Expression


class Merger:
    """Anti-unification: the same op on both sides is kept, and its operands are merged."""

    def __init__(self) -> None:
        self._merged: dict[tuple[Expression, ...], Expression] = {}

    def __call__(self, condition: Expression, a: Expression, b: Expression) -> Expression:
        if a is b:
            return a
        if (condition, a, b) not in self._merged:
            self._merged[condition, a, b] = self._merge(condition, a, b)
        return self._merged[condition, a, b]

    def _merge(self, condition: Expression, a: Expression, b: Expression) -> Expression:
        if not condition.is_scalar and (a.is_scalar or b.is_scalar or a.op is ex.COEFFICIENT):
            return ex.where(condition, a, b)
        if _contains(a, b):
            return self._optional(condition, a, b)
        if _contains(b, a):
            return self._optional(ex.negation(condition), b, a)
        if not _are_alike(a, b):
            return ex.where(condition, a, b)
        pairs = zip(a.operands, b.operands, strict=True)
        return ex.with_operands(a, [self(condition, *pair) for pair in pairs])

    def _optional(self, condition: Expression, whole: Expression, part: Expression) -> Expression:
        """Merges a value with one that is computed from it."""
        if whole.op is ex.MUL and whole.args[0] is part and whole.args[1].op is ex.COEFFICIENT:
            factor = self(condition, whole.args[1], ex.as_tensor(ex.ONE, part.dtype))
            return ex.with_operands(whole, (part, factor))
        if whole.op is ex.WHERE and part in whole.args[1:]:
            inner, a, b = whole.args
            inner = inner.args[0] if inner.op is ex.COEFFICIENT else inner
            other, inner = (a, inner) if b is part else (b, ex.negation(inner))
            return ex.where(ex.both(condition, inner), other, part)
        return ex.where(condition, whole, part)


def _contains(whole: Expression, part: Expression) -> bool:
    stack, seen = [whole], {whole}
    while stack:
        x = stack.pop()
        if x is part:
            return True
        if x.depth > part.depth:
            stack += [each for each in x.operands if each not in seen]
            seen.update(x.operands)
    return False


def _are_alike(a: Expression, b: Expression) -> bool:
    return a.op is b.op and bool(a.operands) and _outline(a) == _outline(b)


def _outline(x: Expression) -> tuple[object, torch.dtype]:
    def blank(each: object) -> object:
        return (each.shape, each.dtype) if type(each) is Expression else repr(each)

    return ex.mapped(blank, (x.args, x.kwargs)), x.dtype
