"""Compares a decoder's method in the middle of a sequence, where it has a cache to read."""

from collections.abc import Sequence

import torch

from firebrick.runtime.errors import InputError
from firebrick.runtime.model import Model
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.compare import CallComparison
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.reference.eager import EagerError

# The sequences that are tried, until the context has room for one. The first passes a block of keys
# in every kernel, and ends inside a vector.
_LENGTHS = 83, 11, 3


def compare_later(comparison: CallComparison, start: Model, others: Sequence[EntryPoint]) -> None:
    """The brick alone reads the earlier tokens, since eager starts each step from its state."""
    entry_point, methods = (
        comparison.entry_point,
        {x.entry: x for x in others if x.kind == "method"},
    )
    prefill, names = methods.get("prefill"), list(entry_point.call.arguments.leaves)
    if comparison.miss or not prefill or entry_point.kind != "method" or "position" not in names:
        return
    if list(prefill.call.arguments.leaves)[1:] != ["position", "count"]:
        return
    tokens, leaves = (
        example_leaves(prefill.call.arguments)[0],
        example_leaves(entry_point.call.arguments),
    )
    for length in _LENGTHS:
        leaves[names.index("position")] = torch.tensor(length)
        try:
            model = entry_point.prepared(start).clone()
            for position in range(0, length, width := tokens.shape[-1]):
                count = torch.tensor(min(length - position, width))
                prefill.observe(
                    model, [tokens.roll(length - position, -1), torch.tensor(position), count]
                )
            comparison.go_on_from(model)
            situation = comparison.situation(leaves)
            eager = situation.run()
        except (InputError, EagerError):
            continue
        return comparison.step(situation, eager)
