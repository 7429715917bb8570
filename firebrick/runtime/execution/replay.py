"""A step's native calls, recorded so that the next step can make them again.

Looking them up anew would take as long as a small model's kernels do.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime.execution.bound_program import BoundProgram, BoundSegments
from firebrick.runtime.system.iree import DeferredCall


class BoundUpdate(NamedTuple):
    """One bucket's update kernels, bound to these moments. They read `coefficients` as they run."""

    bucket: int
    moments: tuple[str, ...]
    coefficients: memoryview
    calls: list[DeferredCall]


class Replay(NamedTuple):
    stamp: Hashable  # the objective and the generation of its state for which this is valid
    bound_program: BoundProgram
    gradient: BoundSegments
    squaring: list[DeferredCall]  # each bucket's sums of squares
    squares: list[memoryview]  # where those sums land
    commit: BoundSegments
    updates: list[BoundUpdate]

    def differentiate(
        self, arrays: Sequence[np.ndarray], seed: int, counter: int, loss_scale: float
    ) -> tuple[float, Any]:
        """Returns the loss and its aux."""
        bound_program = self.bound_program
        bound_program.fill(arrays, seed, counter, loss_scale)
        for invoke, function, arguments, results in self.gradient[bound_program.threaded]:
            invoke(function, arguments, results)
        for invoke, function, arguments, results in self.squaring:
            invoke(function, arguments, results)
        bound_program.check()
        return bound_program.loss_and_aux()

    def norm(self) -> float:
        """Sums in the order of `training.optimizer.norm_of`, and so gives the same bits."""
        total = 0.0
        for squares in self.squares:
            total += sum(squares)
        return math.sqrt(total)
