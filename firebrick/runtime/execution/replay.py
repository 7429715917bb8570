"""A step's calls, kept as they were bound. Finding them takes as long as a small model's step."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from firebrick.runtime.execution.bound_program import BoundProgram
from firebrick.runtime.system.iree import DeferredCall


class Update(NamedTuple):
    """One bucket's calls, for these moments. They read the `coefficients`."""

    bucket: int
    moments: tuple[str, ...]
    coefficients: memoryview
    calls: list[DeferredCall]


class Replay(NamedTuple):
    """It holds for one trainer and one generation of its state, which `stamp` names."""

    stamp: Hashable
    bound_program: BoundProgram
    gradient: list[DeferredCall]  # the norm's too
    squares: list[memoryview]
    commit: list[DeferredCall]
    updates: list[Update]

    def differentiate(
        self, arrays: Sequence[np.ndarray], seed: int, counter: int, loss_scale: float
    ) -> float:
        """Returns the gradient's norm, summed in the order of `update.norm_of`."""
        self.bound_program.fill(arrays, seed, counter, loss_scale)
        for invoke, function, arguments, results in self.gradient:
            invoke(function, arguments, results)
        self.bound_program.check()
        total = 0.0
        for squares in self.squares:
            total += sum(squares)
        return math.sqrt(total)
