"""A sample of the op database with free sizes, and an interpreter that stands in for a brick."""

import contextlib
import copy
import random

import torch
from torch import fx
from torch.export import Dim
from torch.utils._pytree import tree_map_only

from firebrick.export.symbolic import size_of
from firebrick.runtime import sizes
from scripts.op_db_samples import Sample

AXES = {"leading": slice(1), "last": slice(-1, None), "all": slice(None)}
"""Which axes of a sample's first tensor are set free."""
_GROWTH = 4  # how far past the sample's own size a Dim goes


class FreeSample(Sample):
    """Axes of one size share a Dim, whose range is that in which eager torch runs the sample."""

    def __init__(self, op, sample, axes):
        super().__init__(op, sample)
        self.inputs, self.ranges = self.inputs[: self._count], {}
        dense = all(x.layout == torch.strided for x in self._tensors) and not self._view
        shape = self._tensors[0].shape if self._tensors and dense else ()
        for size in sorted(set(shape[AXES[axes]]) - {0, 1}):
            low = high = size
            while low > 1 and self._runs({size: low - 1}):
                low -= 1
            while high < size + _GROWTH and self._runs({size: high + 1}):
                high += 1
            if low < high:
                self.ranges[size] = low, high
        dims = {size: Dim(f"n{size}", min=a, max=b) for size, (a, b) in self.ranges.items()}
        self.dynamic_shapes = tuple(
            {axis: dims[size] for axis, size in enumerate(x.shape) if size in dims} or None
            for x in self._tensors
        )

    def __str__(self):
        return f"{super().__str__()} in {self.ranges}"

    def calls(self):
        """The sample at its smallest sizes, at the bound, and at two calls between."""
        rng = random.Random(0)
        for choose in min, max, rng.randint, rng.randint:
            chosen = {size: choose(*ends) for size, ends in self.ranges.items()}
            if self._runs(chosen):
                yield self._at(chosen)

    def _cotangents(self, outputs, given):
        steps = (torch.arange(x.numel()).reshape(x.shape) * 37 % 11 - 4.5 for x in outputs)
        return [(step / 4).to(x.dtype) for step, x in zip(steps, outputs, strict=True)]

    def _at(self, chosen):
        resized, generator = copy.copy(self), torch.Generator().manual_seed(0)
        every = sorted({size for x in self._tensors for size in x.shape})
        resized.inputs = [
            _resized(x, own.shape, chosen, every, generator)
            for x, own in zip(self.inputs, self._tensors, strict=True)
        ]
        resized.ranges = chosen
        return resized

    def _runs(self, chosen):
        with contextlib.suppress(Exception):
            return bool(self._at(chosen).eager(0))
        return False


def _resized(x, shape, chosen, every, generator):
    """A longer axis repeats its values, a little smaller so that there are no ties."""
    for axis, size in enumerate(shape):
        places = torch.arange(chosen.get(size, size))
        x = x.index_select(axis, places % size) if size else x
        if x.is_floating_point() and len(places) > size:
            tail = x.narrow(axis, size, len(places) - size)
            tail *= 1 - torch.rand(tail.shape, generator=generator) / 4
    if x.dtype == torch.int64 and x.numel():
        # These may be indices into the shortest axis that holds them all.
        size = next((size for size in every if size > x.max()), None)
        x = x.fmod(chosen[size]) if size in chosen else x
    return x


def interpreted(program, inputs, counter):
    """The results of a FlatProgram, with each of its primitives run by eager torch."""
    table = {}
    for node, x in zip(program.inputs, inputs, strict=True):
        for free, size in zip(map(size_of, node.meta["val"].shape), x.shape, strict=True):
            for dim in sizes.dims_of(free):
                values = range(dim.low, dim.high + 1)
                table[dim.slot] = next(
                    n for n in values if sizes.evaluate(free, {dim.slot: n}) == size
                )
    values = dict(zip(program.inputs, inputs, strict=True))
    values[program.key] = torch.tensor([0, counter])
    values |= {node: torch.tensor(program.constants[name]) for name, node in program.state.items()}

    def plain(argument):
        if isinstance(argument, torch.SymInt):
            return sizes.evaluate(size_of(argument), table)
        return values[argument] if isinstance(argument, fx.Node) else argument

    for node in program.graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), plain)
            result = node.target(*args, **kwargs)
            values[node] = tree_map_only(torch.Tensor, torch.Tensor.contiguous, result)
    return [values[node] for node in program.outputs]
