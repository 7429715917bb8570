"""Compiles many functions with free sizes into one module, and compares each at random sizes."""

import random
from collections import namedtuple

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import firebrick
from firebrick.runtime.model import poison_arenas
from tests.support.compare import TARGET, Functions

# With `below`, it holds integers from 0 up to that, which may be a Dim too.
Input = namedtuple("Input", "shape below")


def floats(*shape):
    return Input(shape, None)


def integers(*shape, below):
    return Input(shape, below)


def _root(size):
    return getattr(size, "root", size)


def _value(size, chosen):
    if not isinstance(size, Dim):
        return size
    value = chosen[_root(size).__name__]
    return size.fn(value) if _root(size) is not size else value


def _ranges(inputs):
    dims = (_root(size) for each in inputs for size in each.shape if isinstance(size, Dim))
    return {dim.__name__: (max(dim.min, 1), dim.max) for dim in dims}


def tensors(inputs, chosen):
    """Random inputs, with each Dim at the value that `chosen` gives its name."""
    shapes = ([_value(size, chosen) for size in each.shape] for each in inputs)
    return tuple(
        torch.randint(_value(each.below, chosen), shape) if each.below else torch.randn(shape)
        for each, shape in zip(inputs, shapes, strict=True)
    )


def dynamic_shapes(inputs):
    return tuple(
        {axis: size for axis, size in enumerate(each.shape) if isinstance(size, Dim)} or None
        for each in inputs
    )


def calls(ranges, seed, count):
    """The bound, the smallest sizes, and random ones that favour the small."""
    rng = random.Random(seed)
    yield {name: high for name, (_, high) in ranges.items()}
    yield {name: low for name, (low, _) in ranges.items()}
    for _ in range(count):
        yield {
            name: rng.randint(low, rng.choice([high, high, min(high, low + 8)]))
            for name, (low, high) in ranges.items()
        }


class Ragged(Functions):
    """Its inputs are `Input`s, which may have free sizes."""

    def __init__(self, cases, *, gradients=True, targets=(TARGET,), **options):
        super().__init__(cases, gradients=gradients, targets=targets)
        self._options = options

    @property
    def recipe(self):
        methods = {name: _method(*case) for name, case in self.cases.items()}
        return firebrick.Recipe(torch.nn.Identity(), methods=methods, **self._options)

    def _prepare(self, model):
        poison_arenas(model)

    def check(self, name, count=8, tolerance=2e-5):
        """The tolerance is relative to each result's largest element."""
        function, inputs = self.cases[name]
        for chosen in calls(_ranges(inputs), name, count):
            given = tensors(inputs, chosen)
            actual = tree_leaves(self.model.methods[name](*given))
            for got, wanted in zip(actual, tree_leaves(function(*given)), strict=True):
                wanted = torch.as_tensor(wanted).detach()
                scale = wanted.double().nan_to_num(0, 0, 0).abs().max() if wanted.numel() else 0
                torch.testing.assert_close(
                    torch.as_tensor(got),
                    wanted,
                    rtol=0,
                    atol=tolerance * max(float(scale), 1) if wanted.is_floating_point() else 0,
                    equal_nan=True,
                    msg=lambda text, chosen=chosen: f"{name} at {chosen}: {text}",
                )


def _method(function, inputs):
    example = tensors(inputs, {name: (a + b + 1) // 2 for name, (a, b) in _ranges(inputs).items()})
    return firebrick.Method(
        lambda _, *args: function(*args), example, dynamic_shapes=dynamic_shapes(inputs)
    )
