"""Helpers for the tests of a GPU's kernels: inputs, free sizes, and the stand-in's counts."""

from functools import cached_property

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import firebrick
from tests.support.compare import compiled
from tests.support.cuda import counted

SEEDS = {"sm_80": 0, "sm_70": 1}
on_each_target = pytest.mark.parametrize(
    "target", ["sm_80", pytest.param("sm_70", marks=pytest.mark.slow)]
)


def whole(*shape):
    """Small integers, so that any order of summing is exact."""
    return torch.randint(-4, 5, shape).float()


class FreeFunctions:
    """`cases` maps a name to (function, dynamic shapes, shapes to call it on)."""

    def __init__(self, cases, target):
        self.cases, self._target = cases, target

    @cached_property
    def model(self):
        methods = {
            name: firebrick.Method(
                lambda _, x, function=function: function(x), (whole(*first),), dynamic_shapes=free
            )
            for name, (function, free, (first, *_)) in self.cases.items()
        }
        recipe = firebrick.Recipe(torch.nn.Identity(), methods=methods)
        return compiled(recipe, targets=[self._target])

    def check(self, name):
        function, _, shapes = self.cases[name]
        for x in (whole(*shape) for shape in shapes):
            actual = tree_map_only(np.ndarray, torch.tensor, self.model.methods[name](x))
            torch.testing.assert_close(actual, function(x))


def launches_of(functions, name):
    method, (_, inputs) = functions.model.methods[name], functions.cases[name]
    with counted() as counts:
        method(*inputs)
    return counts.launches


def assert_coalesced(launches, slack=1.3):
    """A row that starts within a sector costs a warp five sectors in place of four."""
    for kind in "load", "store":
        taken, least = (
            sum(getattr(each, f"{prefix}{kind}_sectors") for each in launches)
            for prefix in ("", "least_")
        )
        assert taken <= slack * least + 256, kind
    assert 10 * sum(x.bank_conflicts for x in launches) <= sum(x.shared_requests for x in launches)
    assert not any(each.local_requests for each in launches)


def assert_repeats(functions, name):
    method, (_, inputs) = functions.model.methods[name], functions.cases[name]
    first, second = ([x.tobytes() for x in tree_leaves(method(*inputs))] for _ in range(2))
    assert first == second
