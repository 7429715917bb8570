"""Counts what the backend has done in this process."""

import copy
from dataclasses import dataclass, field


@dataclass
class BackendStats:
    """Totals over all the graphs that `torch.compile` has given to Firebrick.

    Attributes:
        programs: How often a graph was compiled, or was compiled again for other sizes.
        forward_calls: Forward passes that ran compiled code.
        backward_calls: Backward passes that ran compiled code.
        eager_calls: Passes of either kind that ran in eager torch.
        reasons: Why they did, once for each graph.
    """

    programs: int = 0
    forward_calls: int = 0
    backward_calls: int = 0
    eager_calls: int = 0
    reasons: list[str] = field(default_factory=list)


STATS = BackendStats()


def backend_stats() -> BackendStats:
    """Returns a copy of the counts of `torch.compile(..., backend="firebrick")` so far."""
    return copy.deepcopy(STATS)
