"""A sample of torch's op database as a function of tensors, and the judging of its results."""

import contextlib
import copy
import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from firebrick.export.trace.rng import counter_randomness
from firebrick.tools.verification.tolerance import judge
from scripts.op_db_rules import UNAMBIGUOUS


def _real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Sample:
    """Every tensor is a run-time input, and so are the cotangents of the results."""

    dynamic_shapes = None

    def __init__(self, op, sample):
        self._op, self._sample = op, sample
        self._leaves, self._structure = tree_flatten(
            (sample.input, sample.args, sample.kwargs),
            is_leaf=lambda leaf: isinstance(leaf, torch.Size),
        )
        self._tensors = _tensors(self._leaves)
        self._view = None
        if op.name == "as_strided":
            # It reads beyond its input, so the brick gets the whole storage and takes the view.
            (x,) = self._tensors
            self._view = x.shape, x.stride(), x.storage_offset()
            whole = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
            self._tensors = [whole.requires_grad_(x.requires_grad)]
        self.inputs = [
            _real(x.detach()).clone(memory_format=torch.contiguous_format)
            if x.layout == torch.strided
            else x.detach()
            for x in self._tensors
        ]
        self._count = len(self.inputs)
        _, results = self._forward(self.inputs)
        self.inputs += [torch.randn(x.shape, dtype=x.dtype) for x in self._differentiable(results)]

    def __str__(self):
        return " ".join(self._sample.summary().split())[:240]

    def __call__(self, _, *inputs):
        leaves, results = self._forward(inputs[: self._count])
        wanted, gradients = [leaf for leaf in leaves if leaf.requires_grad], []
        if wanted and (outputs := self._differentiable(results)):
            cotangents = self._cotangents(outputs, inputs[self._count :])
            gradients = torch.autograd.grad(outputs, wanted, cotangents, materialize_grads=True)
        return [_real(x).detach() for x in _tensors(results)], list(gradients)

    def calls(self):
        """The samples on which the one compiled method is tried."""
        return [self]

    def miss(self, actual, counter):
        """How the brick's answer is wrong, if it is. Eager gets the same random draws."""
        eager, exact = self.eager(counter), None
        with contextlib.suppress(RuntimeError):  # where a float32 argument is not a tensor
            exact = self.eager(counter, torch.float64)
        # A gradient that cancels to nothing keeps the roundings of its cotangents, of size 1.
        for part, (kind, least_scale) in enumerate([("value", 0), ("gradient", 1)]):
            if len(actual[part]) != len(eager[part]):
                return f"{len(actual[part])} {kind}s in place of {len(eager[part])}"
            for i, got in enumerate(actual[part]):
                wide = exact and exact[part][i]
                verdict = judge(np.asarray(got), eager[part][i], wide, least_scale=least_scale)
                if not verdict.ok:
                    sizes = f"error {verdict.error:.1e}, allowed {verdict.allowed:.1e}"
                    return f"{kind} {i}: {verdict.remark or sizes}"
        return None

    def eager(self, counter, dtype=torch.float32):
        inputs = [x.to(dtype) if x.dtype == torch.float32 else x for x in self.inputs]
        promoted = copy.copy(self)
        promoted._leaves = [dtype if leaf is torch.float32 else leaf for leaf in self._leaves]
        with counter_randomness(torch.tensor([0, counter])):
            parts = promoted(None, *(x.clone() for x in inputs))
        return [[x.numpy(force=True) for x in part] for part in parts]

    def _cotangents(self, outputs, given):
        return given

    def _forward(self, inputs):
        pairs = list(zip(inputs, self._tensors, strict=True))
        leaves = [x.detach().requires_grad_(own.requires_grad) for x, own in pairs]
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            supply = (
                torch.view_as_complex(x) if own.is_complex() else x
                for x, own in zip(leaves, self._tensors, strict=True)
            )
            # Some ops write to an argument, which a brick's own arguments do not allow.
            filled = [next(supply).clone() if torch.is_tensor(x) else x for x in self._leaves]
            first, args, kwargs = tree_unflatten(filled, self._structure)
            first = first.as_strided(*self._view) if self._view else first
            results = self._op(first, *args, **kwargs)
            if rule := UNAMBIGUOUS.get(self._op.name):
                return leaves, rule(results, first, *args, **kwargs)
            if isinstance(results, bool | int | float):
                results = torch.tensor(results)
            return leaves, results

    def _differentiable(self, results):
        with torch.enable_grad():
            if self._op.name not in UNAMBIGUOUS and any(x.requires_grad for x in _tensors(results)):
                results = self._sample.output_process_fn_grad(results)
            return [_real(x) for x in _tensors(results) if x.requires_grad]
