"""Helpers that compile many functions into one module, and compare each with eager torch."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import firebrick
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.model import Model


def compiled(recipe, threads=2, targets=("cpu",)):
    """A model that no verification has seen, for tests that do their own comparing."""
    return Model(compile_recipe(recipe, targets), threads)


def with_gradients(function):
    """Returns the function's results, then the gradients of a weighted sum of them."""

    def run(*inputs):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            results = tree_leaves(function(*leaves))
            terms = [
                (result * (torch.arange(result.numel()).reshape(result.shape) % 7 - 2.5)).sum()
                for result in results
                if result.requires_grad
            ]
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            found = torch.autograd.grad(sum(terms), wanted, allow_unused=True) if terms else []
        return [*results, *(gradient for gradient in found if gradient is not None)]

    return run


class Functions:
    """`cases` maps a name to (function, *inputs). All are compiled together, on first use."""

    def __init__(self, cases, *, gradients=True, targets=("cpu",)):
        wrap = with_gradients if gradients else lambda function: function
        self.cases = {name: (wrap(function), inputs) for name, (function, *inputs) in cases.items()}
        self._targets, self._model = targets, None

    def __iter__(self):
        return iter(self.cases)

    @property
    def model(self):
        if self._model is None:
            methods = {
                name: firebrick.Method(lambda _, *args, function=function: function(*args), inputs)
                for name, (function, inputs) in self.cases.items()
            }
            recipe = firebrick.Recipe(torch.nn.Identity(), methods=methods)
            self._model = compiled(recipe, targets=self._targets)
        return self._model

    def check(self, name, rtol=1e-4, atol=1e-5):
        function, inputs = self.cases[name]
        actual = self.model.methods[name](*inputs)
        actual = tree_map_only(lambda leaf: hasattr(leaf, "shape"), torch.from_numpy, actual)
        expected = function(*(x.clone() for x in inputs))
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
